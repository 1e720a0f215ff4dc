"""`ggml-nd diff`: finds the first module at which a recorded run of any ggml program leaves PyTorch."""
