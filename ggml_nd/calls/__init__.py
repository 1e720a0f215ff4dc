"""ggml calls as frozen data, and ggml's rules for them."""
