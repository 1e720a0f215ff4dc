"""Rewrite rules: each is a pattern and the few lines that build its replacement."""
