// Pools [channels, width, height, batch] along one axis at a time, since ggml_pool_2d would mix the channels.
$head
    struct ggml_tensor * cur = ggml_reshape_3d(ctx, x, x->ne[0], x->ne[1], x->ne[2]*x->ne[3]);
    cur = ggml_pool_2d(ctx, cur, kind, 1, kernel_w, 1, stride_w, 0, padding_w);
    const int64_t width = cur->ne[1];
    cur = ggml_reshape_3d(ctx, cur, x->ne[0]*width, x->ne[2], x->ne[3]);
    cur = ggml_pool_2d(ctx, cur, kind, 1, kernel_h, 1, stride_h, 0, padding_h);
    return ggml_reshape_4d(ctx, cur, x->ne[0], width, cur->ne[1], x->ne[3]);
}
