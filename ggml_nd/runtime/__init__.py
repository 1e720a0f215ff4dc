"""Loading ggml, and running, printing and saving programs."""
