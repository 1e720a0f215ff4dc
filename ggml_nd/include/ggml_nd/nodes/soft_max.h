//
// soft_max, which rounds differently from ggml
//
// ggml finds a row's maximum, and the exponentials of what fills no vector, one element at a time. Here a row's last
// vector overlaps the one before it.
//

#define GGML_ND_I_LONGEST_SOFT_MAX 4096  // rows are summed in floats, where ggml takes a double

#if GGML_ND_VECTOR_BYTES && defined(__OPTIMIZE__)

#define GGML_ND_I_DEFINE_SOFT_MAX(TARGET, bits)                                                                   \
    TARGET GGML_ND_I_KERNEL(soft_max_##bits) {                                                                    \
        typedef ggml_nd_i_f##bits vector;                                                                         \
        GGML_ND_I_WITH_MASKS(bits);                                                                               \
        const struct ggml_tensor * bias = dst->src[1];                                                            \
        const float   scale = ggml_nd_i_float_param(dst, 0);                                                      \
        const int64_t last = dst->ne[0] - bits/32, overlap = (bits/32 - last % (bits/32)) % (bits/32);            \
        mask  is_new = (mask) GGML_ND_I_ALL(0.0f);                                                                \
        for (int k = (int) overlap; k < bits/32; k++) {                                                           \
            is_new[k] = -1;                                                                                       \
        }                                                                                                         \
        GGML_ND_I_EACH_ROW(r, dst->ne) {                                                                          \
            const float * x = ggml_nd_i_row(dst->src[0], r.i1, r.i2, r.i3);                                       \
            const float * z = !bias ? NULL :                                                                      \
                ggml_nd_i_row(bias, r.i1, ggml_nd_i_wrap(r.i2, bias->ne[2]), ggml_nd_i_wrap(r.i3, bias->ne[3]));  \
            float * y = ggml_nd_i_row(dst, r.i1, r.i2, r.i3);                                                     \
            vector tail = *(const vector *) (x + last)*scale;                                                     \
            if (z) {                                                                                              \
                tail += *(const vector *) (z + last);                                                             \
            }                                                                                                     \
            vector most = tail;                                                                                   \
            for (int64_t i = 0; i < last; i += bits/32) {                                                         \
                vector v = *(const vector *) (x + i)*scale;                                                       \
                if (z) {                                                                                          \
                    v += *(const vector *) (z + i);                                                               \
                }                                                                                                 \
                *(vector *) (y + i) = v;                                                                          \
                most = GGML_ND_I_MAX_##bits(v, most);                                                             \
            }                                                                                                     \
            const float top = ggml_nd_i_largest_lane_##bits(most);                                                \
            tail = ggml_nd_i_exp_##bits(tail - top);                                                              \
            vector sums = (vector) ((mask) tail & is_new);                                                        \
            for (int64_t i = 0; i < last; i += bits/32) {                                                         \
                sums += *(vector *) (y + i) = ggml_nd_i_exp_##bits(*(vector *) (y + i) - top);                    \
            }                                                                                                     \
            const float share = 1/ggml_nd_i_sum_lanes_##bits(sums);                                               \
            for (int64_t i = 0; i < last; i += bits/32) {                                                         \
                *(vector *) (y + i) *= share;                                                                     \
            }                                                                                                     \
            *(vector *) (y + last) = tail*share;                                                                  \
        }                                                                                                         \
        GGML_UNUSED(userdata);                                                                                    \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_SOFT_MAX)

#endif

static inline ggml_custom_op_t ggml_nd_i_for_soft_max(const struct ggml_tensor * node) {
    const struct ggml_tensor * bias = node->src[1];
    const bool is_plain = !node->src[2] && !ggml_nd_i_has_params_from(node, 1);  // without sinks and ALiBi
    if (!GGML_ND_I_IS_STRICT || !is_plain || node->ne[0] < 16 || node->ne[0] > GGML_ND_I_LONGEST_SOFT_MAX || !ggml_nd_i_has_f32_rows(node->src[0]) ||
        !ggml_is_contiguous(node) || (bias && (!ggml_nd_i_has_f32_rows(bias) || ggml_nd_i_may_overlap(node, bias)))) {
        return NULL;
    }
#if GGML_ND_VECTOR_BYTES && defined(__OPTIMIZE__)
    return GGML_ND_I_WIDEST(ggml_nd_i_soft_max);
#else
    return NULL;
#endif
}
