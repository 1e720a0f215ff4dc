//
// pool_2d down the rows alone, which is how an image is pooled whose channels lie innermost
//

#ifdef GGML_ND_I_HAS_STEPS

#define GGML_ND_I_DEFINE_POOLS(TARGET, bits)                                                                      \
    TARGET static inline void ggml_nd_i_largest_of_columns_##bits(float * y, struct ggml_nd_i_sheet x, int64_t rows, int64_t width) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        GGML_ND_I_WITH_MASKS(bits);                                                                               \
        GGML_ND_I_ALONG(width,                                                                                    \
            vector most = GGML_ND_I_ALL(-FLT_MAX);                                                                \
            for (int64_t row = 0; row < rows; row++) {                                                            \
                const vector v = ggml_nd_i_load_##bits(x.data + row*x.stride + i, n);                             \
                most = GGML_ND_I_MAX_##bits(most, v);                                                             \
            }                                                                                                     \
            ggml_nd_i_store_##bits(y + i, most, n))                                                               \
    }                                                                                                             \
    TARGET static inline void ggml_nd_i_mean_of_columns_##bits(float * y, struct ggml_nd_i_sheet x, int64_t rows, int64_t width, float share) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        for (int64_t first = 0; first == 0 || first < rows; first += GGML_ND_I_SUMMED_ROWS) {                     \
            const int64_t end = ggml_nd_i_min(first + GGML_ND_I_SUMMED_ROWS, rows);                               \
            GGML_ND_I_ALONG(width,                                                                                \
                vector sum = GGML_ND_I_ALL(0.0f);                                                                 \
                for (int64_t row = first; row < end; row++) { sum += ggml_nd_i_load_##bits(x.data + row*x.stride + i, n); } \
                ggml_nd_i_store_##bits(y + i, (first ? ggml_nd_i_load_##bits(y + i, n) : ggml_nd_i_zeros_##bits()) + sum*share, n)) \
        }                                                                                                         \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_POOLS)

GGML_ND_I_KERNEL(pool_rows) {
    const struct ggml_tensor * x = dst->src[0];
    const int32_t * params = ggml_nd_i_params(dst), taps = params[2], step = params[4], pad = params[6];
    const struct ggml_nd_i_part own = ggml_nd_i_own_part(ggml_nrows(dst), ggml_nd_i_ceil_div(dst->ne[0], 16), 4, 0, ith, nth);
    const struct ggml_nd_i_range columns = ggml_nd_i_columns_in(own.columns, 16, dst->ne[0]);
    for (int64_t row = own.rows.begin; row < own.rows.end; row++) {
        const int64_t top = row % dst->ne[1]*step - pad, first = ggml_nd_i_min(ggml_nd_i_max(top, 0), x->ne[1] - 1);
        const int64_t count = ggml_nd_i_max(ggml_nd_i_min(top + taps, x->ne[1]) - ggml_nd_i_max(top, 0), 0);
        const struct ggml_nd_i_sheet from = ggml_nd_i_sheet_at((const float *) x->data + (row/dst->ne[1]*x->ne[1] + first)*x->ne[0] + columns.begin, x->ne[0]);
        float * y = (float *) dst->data + row*dst->ne[0] + columns.begin;
        params[0] == GGML_OP_POOL_MAX ? GGML_ND_I_WIDEST(ggml_nd_i_largest_of_columns)(y, from, count, columns.end - columns.begin)
                                      : GGML_ND_I_WIDEST(ggml_nd_i_mean_of_columns)(y, from, count, columns.end - columns.begin, 1/(float) taps);
    }
    GGML_UNUSED(userdata);
}

#endif

static inline ggml_custom_op_t ggml_nd_i_for_pool_rows(const struct ggml_tensor * node) {
    const int32_t * params = node->op_params;
    if (!ggml_nd_i_suits_pool_2d(node) || params[1] != 1 || params[3] != 1 || params[5] != 0 || ggml_is_empty(node->src[0])) {
        return NULL;
    }
#ifdef GGML_ND_I_HAS_STEPS
    return ggml_nd_i_pool_rows;
#else
    return NULL;
#endif
}
