// [width, a few rows, count] as [width, count]. ggml_sum_rows would need a transposed copy.
$head
    struct ggml_tensor * sum = ggml_view_2d(ctx, x, x->ne[0], x->ne[2], x->nb[2], 0);
    for (int64_t i = 1; i < x->ne[1]; i++) {
        sum = ggml_add(ctx, sum, ggml_view_2d(ctx, x, x->ne[0], x->ne[2], x->nb[2], i*x->nb[1]));
    }
    return sum;
}
