"""Text to requests: patterns, PyTorch lines and hand-written ggml calls."""
