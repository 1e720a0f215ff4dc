"""ggml-nd explain: a rewrite, its proof and its code, as text."""
