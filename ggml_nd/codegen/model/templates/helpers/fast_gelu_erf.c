// ggml_gelu_erf to within 4e-6, and on the CPU twice as fast: x*sigmoid(x*q), for a polynomial q of x^2.
$head
    struct ggml_tensor * square = ggml_clamp(ctx, ggml_sqr(ctx, x), 0.0f, 28.09f);
    struct ggml_tensor * q = ggml_scale_bias(ctx, square, 2.22526424e-06f, -6.09344114e-05f);
    q = ggml_scale_bias(ctx, ggml_mul(ctx, q, square), 1.0f, -2.50952324e-04f);
    q = ggml_scale_bias(ctx, ggml_mul(ctx, q, square), 1.0f, 7.29398614e-02f);
    q = ggml_scale_bias(ctx, ggml_mul(ctx, q, square), 1.0f, 1.59565515f);
    return ggml_div(ctx, ggml_silu(ctx, ggml_mul(ctx, x, q)), q);
}
