"""The N-d graph to ggml calls, for a target."""
