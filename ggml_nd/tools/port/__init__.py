"""ggml-nd port: a PyTorch model to a saved port that was compared with it."""
