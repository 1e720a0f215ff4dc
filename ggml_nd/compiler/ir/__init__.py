"""The N-d graph: values of any rank, their primitives, and the passes over them."""
