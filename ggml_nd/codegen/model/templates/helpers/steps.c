// `width` columns of a matrix, from the element `first` on.
static struct ggml_tensor * columns(struct ggml_context * ctx, struct ggml_tensor * x, int64_t width, int64_t first) {
    return ggml_cont(ctx, ggml_view_2d(ctx, x, width, x->ne[1], x->nb[1], first*sizeof(float)));
}

// Joins the steps' results by halves, so that each is copied only a few times.
static struct ggml_tensor * stacked(struct ggml_context * ctx, struct ggml_tensor * const rows[], int64_t count) {
    const int64_t half = count/2;
    return half ? ggml_concat(ctx, stacked(ctx, rows, half), stacked(ctx, rows + half, count - half), 2) : rows[0];
}
