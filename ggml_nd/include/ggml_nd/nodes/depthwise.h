//
// conv_2d_dw_direct with the channels innermost
//
// ggml sums the taps of one pixel in turn, and each product waits for the last. Several pixels at a time fill those
// waits, and share the load of a tap.
//

#define GGML_ND_I_DEPTHWISE_PIXELS 7

#if GGML_ND_VECTOR_BYTES

#define GGML_ND_I_DEFINE_DEPTHWISE(TARGET, bits)                                                                       \
    TARGET GGML_ND_I_KERNEL(depthwise_##bits) {                                                                        \
        typedef ggml_nd_i_f##bits vector;                                                                              \
        const struct ggml_tensor * kernel = dst->src[0], * x = dst->src[1];                                            \
        const int32_t * step = ggml_nd_i_params(dst), * pad = step + 2, * dilation = step + 4;                         \
        const int64_t channels = x->ne[2], line = x->ne[0]*channels, taps = kernel->ne[0];                             \
        const int64_t apart = step[0]*channels, next_tap = dilation[0]*channels;                                       \
        const int64_t lines[] = { 1, dst->ne[1], 1, dst->ne[3] };                                                      \
        GGML_ND_I_EACH_ROW(r, lines) {                                                                                 \
            const int64_t top = r.i1*step[1] - pad[1];                                                                 \
            const struct ggml_nd_i_range inside = ggml_nd_i_inside(top, dilation[1], kernel->ne[1], x->ne[1]);         \
            float * y = (float *) dst->data + (r.i3*dst->ne[1] + r.i1)*dst->ne[0]*channels;                            \
            for (int64_t c = 0; c < channels; c += bits/32) {                                                          \
                for (int64_t first = 0; first < dst->ne[0]; first += GGML_ND_I_DEPTHWISE_PIXELS) {                     \
                    vector sums[GGML_ND_I_DEPTHWISE_PIXELS];                                                           \
                    GGML_ND_I_FOR(p, GGML_ND_I_DEPTHWISE_PIXELS) { sums[p] = GGML_ND_I_ALL(0.0f); }                    \
                    for (int64_t row = inside.begin; row < inside.end; row++) {                                        \
                        const float * from = (const float *) x->data + (r.i3*x->ne[1] + top + row*dilation[1])*line + c; \
                        const float * weights = (const float *) kernel->data + row*taps*channels + c;                  \
                        for (int64_t tap = 0, at = first*apart - pad[0]*channels; tap < taps; tap++, at += next_tap) { \
                            const vector weight = *(const vector *) (weights + tap*channels);                          \
                            GGML_ND_I_FOR(p, GGML_ND_I_DEPTHWISE_PIXELS) {                                             \
                                if ((uint64_t) (at + p*apart) < (uint64_t) line) {                                     \
                                    sums[p] = GGML_ND_I_FMA_##bits(weight, *(const vector *) (from + (at + p*apart)), sums[p]); \
                                }                                                                                      \
                            }                                                                                          \
                        }                                                                                              \
                    }                                                                                                  \
                    GGML_ND_I_FOR(p, GGML_ND_I_DEPTHWISE_PIXELS) {                                                     \
                        if (first + p < dst->ne[0]) {                                                                  \
                            *(vector *) (y + (first + p)*channels + c) = sums[p];                                      \
                        }                                                                                              \
                    }                                                                                                  \
                }                                                                                                      \
            }                                                                                                          \
        }                                                                                                              \
        GGML_UNUSED(userdata);                                                                                         \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_DEPTHWISE)

#endif

static inline ggml_custom_op_t ggml_nd_i_depthwise_kernel(void) {
#if GGML_ND_VECTOR_BYTES && defined(__OPTIMIZE__)
    return GGML_ND_I_WIDEST(ggml_nd_i_depthwise);
#else
    return NULL;
#endif
}

static inline bool ggml_nd_i_has_dense_pixels(const struct ggml_tensor * x) {
    const size_t pixel = (size_t) x->ne[2]*sizeof(float), line = (size_t) x->ne[0]*pixel;
    return x->type == GGML_TYPE_F32 && x->nb[2] == sizeof(float) && x->nb[0] == pixel && x->nb[1] == line &&
           (x->ne[3] == 1 || x->nb[3] == (size_t) x->ne[1]*line);
}

static inline bool ggml_nd_i_has_channels_innermost(const struct ggml_tensor * node) {
    const struct ggml_tensor * kernel = node->src[0], * x = node->src[1];
    const int32_t * params = node->op_params;
    const size_t pixel = (size_t) x->ne[2]*sizeof(float);
    const bool has_kernel = kernel->type == GGML_TYPE_F32 && kernel->nb[3] == sizeof(float) &&
                            (kernel->ne[0] == 1 || kernel->nb[0] == pixel) &&
                            (kernel->ne[1] == 1 || kernel->nb[1] == (size_t) kernel->ne[0]*pixel);
    return has_kernel && ggml_nd_i_has_dense_pixels(x) && ggml_nd_i_has_dense_pixels(node) && !ggml_is_empty(x) &&
           params[0] > 0 && params[1] > 0 && params[4] > 0 && params[5] > 0 &&
           !ggml_nd_i_has_params_from(node, 6);
}

// How ggml sums the channels that fill no vector is up to its compiler, so there must be none.
static inline bool ggml_nd_i_suits_depthwise(const struct ggml_tensor * node) {
    return ggml_nd_i_has_channels_innermost(node) && node->ne[2] % 16 == 0 && node->ne[0] >= 4;
}
