// [n_cols, n_rows], with 1 where column - row lies from `first` to `last`, and 0 elsewhere.
$head
    struct ggml_tensor * columns = ggml_repeat_4d(ctx, ggml_arange(ctx, 0, n_cols, 1), n_cols, n_rows, 1, 1);
    struct ggml_tensor * rows = ggml_reshape_2d(ctx, ggml_arange(ctx, 0, n_rows, 1), 1, n_rows);
    struct ggml_tensor * centres = ggml_scale_bias(ctx, rows, 1.0f, (first + last)/2.0f);
    struct ggml_tensor * distances = ggml_abs(ctx, ggml_sub(ctx, columns, centres));
    return ggml_step(ctx, ggml_scale_bias(ctx, distances, -1.0f, (last - first + 1)/2.0f));
}
