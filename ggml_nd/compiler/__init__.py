"""The N-d graph and its way to ggml calls. `pipeline.py` lists the steps."""
