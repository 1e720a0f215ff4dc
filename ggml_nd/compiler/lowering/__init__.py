"""The ggml calls for each kind of op, on operands whose place in memory is known. Nothing here sees the graph."""
