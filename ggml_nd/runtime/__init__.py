"""The ctypes binding, and calls to a computed graph."""
