// Unless the mean is subtracted first, ggml_norm gives NaN on a constant row on CUDA and Vulkan.
$head
    return ggml_norm(ctx, ggml_sub(ctx, x, ggml_mean(ctx, x)), eps);
}
