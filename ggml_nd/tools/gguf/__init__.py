"""ggml-nd gguf: listing, folding and rearranging the tensors of a file."""
