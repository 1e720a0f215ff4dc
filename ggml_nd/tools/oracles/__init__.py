"""The NumPy oracle, and comparisons against it."""
