// An LSTM's steps. `gates` is the input's share, [4*width, batch, steps]. It gives each step's h, and then the last c.
$head
    const int64_t width = h->ne[0], n_steps = gates->ne[2];
    struct ggml_tensor * rows[$most_steps + 1];
    for (int64_t t = 0; t < n_steps; t++) {
        struct ggml_tensor * cur = ggml_mul_mat(ctx, weight, h);
        cur->op_params[0] = GGML_PREC_F32; // or GPUs sum in f16
        cur = ggml_add(ctx, cur, columns(ctx, gates, 4*width, t*gates->ne[0]*gates->ne[1]));
        struct ggml_tensor * in     = ggml_sigmoid(ctx, columns(ctx, cur, width, 0));
        struct ggml_tensor * forget = ggml_sigmoid(ctx, columns(ctx, cur, width, width));
        struct ggml_tensor * cell   = ggml_tanh   (ctx, columns(ctx, cur, width, 2*width));
        struct ggml_tensor * out    = ggml_sigmoid(ctx, columns(ctx, cur, width, 3*width));
        c = ggml_add(ctx, ggml_mul(ctx, forget, c), ggml_mul(ctx, in, cell));
        rows[t] = h = ggml_mul(ctx, out, ggml_tanh(ctx, c));
    }
    rows[n_steps] = c;
    return stacked(ctx, rows, n_steps + 1);
}
