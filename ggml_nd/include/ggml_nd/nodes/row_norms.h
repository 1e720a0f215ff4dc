//
// norm and rms_norm, whose sums run in vectors of floats, and so round differently from ggml's
//

#define GGML_ND_I_DEFINE_ROW_NORM(TARGET, bits)                                                                   \
    /* Centring on the row's first number keeps the mean exact where that drowns the rest. */                     \
    TARGET static inline void ggml_nd_i_normalize_##bits(float * y, const float * x, int64_t length, bool is_centred, float eps) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        const float share = 1/(float) length;                                                                     \
        float mean = 0, lanes_on[2*lanes];                                                                        \
        GGML_ND_I_FOR(k, 2*lanes) { lanes_on[k] = k < lanes ? 1.0f : 0.0f; }                                      \
        vector sum = GGML_ND_I_ALL(0.0f), squares = sum;                                                          \
        if (is_centred) {                                                                                         \
            GGML_ND_I_ALONG(length, sum += ggml_nd_i_load_##bits(x + i, n) - x[0]**(const vector *) (lanes_on + lanes - n)) \
            mean = x[0] + ggml_nd_i_sum_lanes_##bits(sum)*share;                                                  \
        }                                                                                                         \
        GGML_ND_I_ALONG(length,                                                                                   \
            const vector d = ggml_nd_i_load_##bits(x + i, n) - mean**(const vector *) (lanes_on + lanes - n);     \
            squares += d*d)                                                                                       \
        const float factor = 1/sqrtf(ggml_nd_i_sum_lanes_##bits(squares)*share + eps);                            \
        GGML_ND_I_ALONG(length, ggml_nd_i_store_##bits(y + i, (ggml_nd_i_load_##bits(x + i, n) - mean)*factor, n)) \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_ROW_NORM)

static inline void ggml_nd_i_normalize_rows(struct ggml_tensor * dst, int ith, int nth, const void * fusion, bool is_centred) {
    const int64_t length = dst->ne[0], together = ggml_nd_i_ceil_div(GGML_ND_I_PIECE, length);
    int64_t row = ggml_nd_i_share(ggml_nrows(dst), ith, nth), finished = row;
    GGML_ND_I_EACH_ROW(r, dst->ne) {
        GGML_ND_I_WIDEST(ggml_nd_i_normalize)(
            ggml_nd_i_row(dst, r.i1, r.i2, r.i3), ggml_nd_i_row(dst->src[0], r.i1, r.i2, r.i3), length, is_centred, ggml_nd_i_float_param(dst, 0));
        if (++row - finished == together || r.left == 1) {
            ggml_nd_i_finish(dst, (const struct ggml_nd_i_fusion *) fusion, ggml_nd_i_span(finished, row), ggml_nd_i_span(0, length));
            finished = row;
        }
    }
}

GGML_ND_I_KERNEL(layer_norm) {
    ggml_nd_i_normalize_rows(dst, ith, nth, userdata, true);
}

GGML_ND_I_KERNEL(rms_norm) {
    ggml_nd_i_normalize_rows(dst, ith, nth, userdata, false);
}

// Longer rows need ggml's doubles.
static inline ggml_custom_op_t ggml_nd_i_for_row_norm(const struct ggml_tensor * node) {
    const bool suits = ggml_nd_i_has_f32_rows(node->src[0]) && ggml_is_contiguous(node) && ggml_nd_i_has_rows(node) &&
                       node->ne[0] <= 1 << 14 && !ggml_nd_i_has_params_from(node, 1);
    return !suits || !ggml_nd_i_has_fast_products() ? NULL : node->op == GGML_OP_NORM ? ggml_nd_i_layer_norm : ggml_nd_i_rms_norm;
}
