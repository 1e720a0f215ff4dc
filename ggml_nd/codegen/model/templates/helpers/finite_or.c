// x, with `value` for each infinity and NaN. Backends disagree on which integer those convert to.
$head
    struct ggml_tensor * is_finite = safe_step(ctx, ggml_scale_bias(ctx, ggml_abs(ctx, ggml_sub(ctx, x, x)), 1.0f, 1.0f));
    return where(ctx, is_finite, x, ggml_fill(ctx, x, value));
}
