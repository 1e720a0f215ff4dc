// GELU by its tanh formula, as x*sigmoid(x*q). On the CPU, ggml_gelu looks it up in a table of f16, with 3 digits.
$head
    struct ggml_tensor * square = ggml_clamp(ctx, ggml_sqr(ctx, x), 0.0f, 100.0f);
    struct ggml_tensor * q = ggml_scale_bias(ctx, square, 0.0713548163f, 1.59576912f);
    return ggml_div(ctx, ggml_silu(ctx, ggml_mul(ctx, x, q)), q);
}
