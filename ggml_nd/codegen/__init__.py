"""ggml calls to a tree of statements, and that tree to C or Python."""
