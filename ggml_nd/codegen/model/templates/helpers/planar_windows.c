// The elements under each window of [width, height, channels, batch]. ggml_im2col reads only its kernel's shape, and
// on Vulkan aborts if that is a quantized weight, so it gets a stand-in.
$head
    struct ggml_tensor * kernel = ggml_arange(ctx, 0, kernel_w*kernel_h*x->ne[2], 1);
    kernel = ggml_reshape_3d(ctx, kernel, kernel_w, kernel_h, x->ne[2]);
    return ggml_im2col(ctx, kernel, x, stride_w, stride_h, padding_w, padding_h, dilation_w, dilation_h, true, GGML_TYPE_F32);
}
