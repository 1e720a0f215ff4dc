"""An interpreter for the understood forms of Python, in which sizes may be open and tensors have no data."""
