"""Hand-written ggml code, run against what it should do."""
