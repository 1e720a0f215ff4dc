//
// norm, with ggml's sums
//
// For the mean, ggml adds a row's elements to a double one by one, and rounds that to a float. Any order gives the same
// float unless the sum lies within its own error of a tie, so only such rows are summed in ggml's order. For the
// variance, ggml adds the squares of each vector in a tree, which depends on the vectors' width.
//

#ifdef GGML_ND_I_HAS_DOTS

// `near` is the sum in some order, and `size` about the sum of the magnitudes.
static inline float ggml_nd_i_settled_sum(const float * x, int64_t length, double near, double size) {
    const double error = 4*DBL_EPSILON*(double) length*size;
    if ((float) (near - error) == (float) (near + error)) {
        return (float) near;
    }
    double sum = 0;
    for (int64_t i = 0; i < length; i++) {
        sum += (double) x[i];
    }
    return (float) sum;
}

// Of a row whose length is a multiple of 8.
GGML_ND_I_AVX2 GGML_ND_I_INLINE float ggml_nd_i_row_sum(const float * x, int64_t length) {
    __m256d low = _mm256_setzero_pd(), high = low;
    __m256  size = _mm256_setzero_ps();
    for (int64_t i = 0; i < length; i += 8) {
        low  += _mm256_cvtps_pd(_mm_loadu_ps(x + i));
        high += _mm256_cvtps_pd(_mm_loadu_ps(x + i + 4));
        size += _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + i));
    }
    const __m256d sums = low + high;
    const __m128  sizes = _mm256_castps256_ps128(size) + _mm256_extractf128_ps(size, 1);
    return ggml_nd_i_settled_sum(x, length, (sums[0] + sums[2]) + (sums[1] + sums[3]), (double) ((sizes[0] + sizes[2]) + (sizes[1] + sizes[3])));
}

// Four rows at a time share the trees' shuffles. A thread's last four may repeat a row.
#define GGML_ND_I_DEFINE_NORM(TARGET, bits)                                                                       \
    TARGET GGML_ND_I_KERNEL(norm_##bits) {                                                                        \
        typedef ggml_nd_i_f##bits vector;                                                                         \
        const int64_t length = dst->ne[0];                                                                        \
        for (struct ggml_nd_i_rows r = ggml_nd_i_first_row(dst->ne, ith, nth); r.left > 0; ) {                    \
            const int64_t count = ggml_nd_i_min(r.left, 4);                                                       \
            const float * x[4];                                                                                   \
            float       * y[4], mean[4];                                                                          \
            for (int k = 0; k < 4; k++) {                                                                         \
                x[k] = k < count ? ggml_nd_i_row(dst->src[0], r.i1, r.i2, r.i3) : x[0];                           \
                y[k] = k < count ? ggml_nd_i_row(dst, r.i1, r.i2, r.i3) : NULL;                                   \
                mean[k] = k < count ? ggml_nd_i_row_sum(x[k], length)/(float) length : 0;                         \
                if (k < count) {                                                                                  \
                    ggml_nd_i_next_row(dst->ne, &r);                                                              \
                }                                                                                                 \
            }                                                                                                     \
            __m256d sums = _mm256_setzero_pd();                                                                   \
            for (int64_t i = 0; i < length; i += bits/32) {                                                       \
                __m##bits squares[4];                                                                             \
                GGML_ND_I_FOR(k, 4) {                                                                             \
                    const vector centred = *(const vector *) (x[k] + i) - mean[k];                                \
                    squares[k] = centred*centred;                                                                 \
                }                                                                                                 \
                sums += _mm256_cvtps_pd(ggml_nd_i_add_lanes_##bits(squares, true));                               \
            }                                                                                                     \
            const __m128 variance = _mm256_cvtpd_ps(sums/(double) length);                                        \
            const __m128 scale = 1.0f/_mm_sqrt_ps(variance + ggml_nd_i_float_param(dst, 0));                      \
            for (int k = 0; k < count; k++) {                                                                     \
                const float centre = mean[k], factor = scale[k];                                                  \
                for (int64_t i = 0; i < length; i += bits/32) {                                                   \
                    *(vector *) (y[k] + i) = (*(const vector *) (x[k] + i) - centre)*factor;                      \
                }                                                                                                 \
            }                                                                                                     \
        }                                                                                                         \
        GGML_UNUSED(userdata);                                                                                    \
    }

GGML_ND_I_DEFINE_NORM(GGML_ND_I_AVX2, 256)
#ifdef GGML_ND_I_AVX512
GGML_ND_I_DEFINE_NORM(GGML_ND_I_AVX512, 512)
#endif

#endif // GGML_ND_I_HAS_DOTS

// The kernel that sums in one of dots.h's orders, if this CPU can run it.
static inline ggml_custom_op_t ggml_nd_i_norm_kernel(int order) {
#ifdef GGML_ND_I_HAS_DOTS
    if (order == GGML_ND_I_256_BITS && GGML_ND_I_HAS_AVX2) {
        return ggml_nd_i_norm_256;
    }
#    ifdef GGML_ND_I_AVX512
    if (order == GGML_ND_I_512_BITS && GGML_ND_I_HAS_AVX512) {
        return ggml_nd_i_norm_512;
    }
#    endif
#endif
    GGML_UNUSED(order);
    return NULL;
}

static inline bool ggml_nd_i_suits_norm(const struct ggml_tensor * node) {
    return ggml_nd_i_has_f32_rows(node->src[0]) && ggml_nd_i_has_f32_rows(node) && node->ne[0] % 16 == 0 && node->ne[0] <= 1 << 20 &&
           ggml_nrows(node) >= 16 && !ggml_nd_i_has_params_from(node, 1) && !ggml_nd_i_may_overlap_itself(node);
}
