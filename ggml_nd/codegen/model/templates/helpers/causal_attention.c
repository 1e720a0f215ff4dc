// Queries beyond the mask's rows go through in pieces. Each piece has the mask's lower right corner as its own.
$head
    const int64_t n_queries = q->ne[2], n_rows = mask->ne[1];
    if (n_queries == n_rows) {
        return attention(ctx, q, k, v, mask, scale$settings);
    }
    struct ggml_tensor * result = NULL;
    for (int64_t start = 0; start < n_queries; start += n_rows) {
        const int64_t count = n_queries - start < n_rows ? n_queries - start : n_rows;
        const int64_t n_later = n_queries - start - count, n_keys = k->ne[2] - n_later;
        const size_t corner = (n_rows - count)*mask->nb[1] + n_later*mask->nb[0];
        struct ggml_tensor * piece = attention(ctx,
                ggml_cont(ctx, ggml_view_4d(ctx, q, q->ne[0], q->ne[1], count, q->ne[3], q->nb[1], q->nb[2], q->nb[3], start*q->nb[2])),
                ggml_view_4d(ctx, k, k->ne[0], k->ne[1], n_keys, k->ne[3], k->nb[1], k->nb[2], k->nb[3], 0),
                ggml_view_4d(ctx, v, v->ne[0], v->ne[1], n_keys, v->ne[3], v->nb[1], v->nb[2], v->nb[3], 0),
                ggml_cont(ctx, ggml_view_2d(ctx, mask, n_keys, count, mask->nb[1], corner)), scale$settings);
        result = result ? ggml_concat(ctx, result, piece, 2) : piece;
    }
    return result;
}
