// For the rows on which a backend's own norm fails: 65,536 or more on Vulkan, and some lengths on Metal before 0.20.
$head
    return ggml_div(ctx, x, ggml_sqrt(ctx, ggml_scale_bias(ctx, ggml_mean(ctx, ggml_sqr(ctx, x)), 1.0f, eps)));
}
