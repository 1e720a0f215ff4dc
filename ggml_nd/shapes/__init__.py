"""Sizes, element types, strided layouts and the moves that change them."""
