"""Layouts to copies: block moves, search and cost models."""
