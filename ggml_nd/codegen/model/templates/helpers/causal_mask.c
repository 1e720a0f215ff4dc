// The mask for causal_attention. Each query sees `window` keys up to its own, or all of those if that is 0.
// A long sequence gets only the rows of its last queries, so that memory does not grow with its square.
$head
    const int64_t most_rows = 512 + n_queries/32, n_rows = n_queries < most_rows ? n_queries : most_rows;
    const int64_t length = n_keys + n_rows;
    struct ggml_tensor * line = band(ctx, length, 1, window ? n_keys - window : 0, n_keys - 1);
    line = ggml_scale_bias(ctx, line, 1e38f, -1e38f); // 0, and what is -inf in f16
    // Each row reads the line from one place earlier than the row above.
    struct ggml_tensor * cur = ggml_repeat_4d(ctx, line, length, n_rows, 1, 1);
    cur = ggml_view_2d(ctx, cur, n_keys, n_rows, (length - 1)*sizeof(float), (n_rows - 1)*sizeof(float));
    return ggml_cast(ctx, ggml_cont(ctx, cur), GGML_TYPE_F16);
}
