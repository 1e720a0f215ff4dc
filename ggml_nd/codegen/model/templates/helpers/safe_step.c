// 1 above 0, and 0 elsewhere. Vulkan's ggml_step may give 1 at 0.
$head
    return ggml_relu(ctx, ggml_sgn(ctx, x));
}
