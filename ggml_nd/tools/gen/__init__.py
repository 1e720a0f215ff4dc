"""ggml-nd gen: named patterns to one verified header."""
