"""Patterns, shapes and sizes as users type them, read into requests."""
