"""Reading C and C++, and running it with numbers for its sizes."""
