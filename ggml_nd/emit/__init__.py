"""Calls to C, Python, JSON and the explanation."""
