// The mask for causal_attention. Each query sees `window` keys up to its own, or all of those if that is 0.
// A long sequence gets only the rows of its last queries, so that memory does not grow with its square.
$head
    const int64_t most_rows = 2048 + n_queries/32, n_rows = n_queries < most_rows ? n_queries : most_rows;
    const int64_t n_past = n_keys - n_rows;
    struct ggml_tensor * visible = band(ctx, n_keys, n_rows, n_past + 1 - (window ? window : n_keys), n_past);
    return ggml_cast(ctx, ggml_scale_bias(ctx, visible, 1e38f, -1e38f), GGML_TYPE_F16); // 0 and -inf
}
