// The pixels under each window of [channels, width, height, batch], as [channels*taps, width, height, batch].
// ggml_im2col runs on an image of pixel numbers, so that ggml_get_rows can copy whole pixels.
$head
    if (kernel_w*kernel_h*stride_w*stride_h == 1 && padding_w + padding_h == 0) {
        return x;
    }
    const int64_t n_pixels = ggml_nrows(x), first = padding_w + padding_h > 0;
    struct ggml_tensor * pixels = ggml_reshape_2d(ctx, x, x->ne[0], n_pixels);
    if (first) { // pixel 0 is the padding
        pixels = ggml_concat(ctx, ggml_repeat_4d(ctx, scalar(ctx, 0.0f), x->ne[0], 1, 1, 1), pixels, 1);
    }
    struct ggml_tensor * numbers = ggml_arange(ctx, first, first + n_pixels, 1);
    numbers = ggml_reshape_4d(ctx, numbers, x->ne[1], x->ne[2], 1, x->ne[3]);
    struct ggml_tensor * kernel = ggml_reshape_2d(ctx, ggml_arange(ctx, 0, kernel_w*kernel_h, 1), kernel_w, kernel_h);
    struct ggml_tensor * places = ggml_im2col(
            ctx, kernel, numbers, stride_w, stride_h, padding_w, padding_h, dilation_w, dilation_h, true, GGML_TYPE_F32);
    places = ggml_cast(ctx, places, GGML_TYPE_I32);
    struct ggml_tensor * cur = ggml_get_rows(ctx, pixels, ggml_reshape_1d(ctx, places, ggml_nelements(places)));
    return ggml_reshape_4d(ctx, cur, x->ne[0]*places->ne[0], places->ne[1], places->ne[2], places->ne[3]);
}
