// `a` where the condition is 1, and `b` where it is 0. A lookup leaves out an infinity or NaN that is not chosen.
$head
    const int64_t n = ggml_nelements(a);
    struct ggml_tensor * pairs = ggml_concat(ctx, ggml_reshape_3d(ctx, b, 1, 1, n), ggml_reshape_3d(ctx, a, 1, 1, n), 1);
    struct ggml_tensor * places = ggml_reshape_2d(ctx, ggml_cast(ctx, condition, GGML_TYPE_I32), 1, n);
    return ggml_reshape(ctx, ggml_get_rows(ctx, pairs, places), a);
}
