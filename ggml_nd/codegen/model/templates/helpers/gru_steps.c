// A GRU's steps. `gates` is the input's share, [3*width, batch, steps]. It gives each step's h.
$head
    const int64_t width = h->ne[0], n_steps = gates->ne[2];
    struct ggml_tensor * rows[$most_steps] = { NULL };
    for (int64_t t = 0; t < n_steps; t++) {
        const int64_t first = t*gates->ne[0]*gates->ne[1];
        struct ggml_tensor * own = ggml_mul_mat(ctx, weight, h);
        own->op_params[0] = GGML_PREC_F32; // or GPUs sum in f16
        own = ggml_add(ctx, own, bias);
        struct ggml_tensor * reset  = ggml_add(ctx, columns(ctx, gates, width, first), columns(ctx, own, width, 0));
        struct ggml_tensor * update = ggml_add(ctx, columns(ctx, gates, width, first + width), columns(ctx, own, width, width));
        struct ggml_tensor * cur = ggml_mul(ctx, ggml_sigmoid(ctx, reset), columns(ctx, own, width, 2*width));
        cur = ggml_tanh(ctx, ggml_add(ctx, columns(ctx, gates, width, first + 2*width), cur));
        rows[t] = h = ggml_add(ctx, cur, ggml_mul(ctx, ggml_sigmoid(ctx, update), ggml_sub(ctx, h, cur)));
    }
    return stacked(ctx, rows, n_steps);
}
