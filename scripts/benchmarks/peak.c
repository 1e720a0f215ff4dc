// The most arithmetic that one core does: multiply-adds that wait for nothing. Each function returns its operations.

#include "ggml_nd.h"

enum { SUMS = 12, ROUNDS = 200000 };

#define DEFINE_PEAK(TARGET, name, type, per_lane, step)                        \
    TARGET static double name(void) {                                          \
        type sums[SUMS], a, b;                                                 \
        memset(&a, 0, sizeof(a));                                              \
        b = a;                                                                 \
        GGML_ND_I_FOR(k, SUMS) { sums[k] = a; }                                \
        for (int round = 0; round < ROUNDS; round++) {                         \
            GGML_ND_I_FOR(k, SUMS) {                                           \
                type sum = sums[k];                                            \
                __asm__ volatile("" : REGISTER(sum), REGISTER(a), REGISTER(b)); \
                sums[k] = step;                                                \
            }                                                                  \
        }                                                                      \
        return 2.0*ROUNDS*SUMS*per_lane*(double) (sizeof(type)/4);             \
    }

#ifdef __aarch64__
#    define REGISTER "+w"
#else
#    define REGISTER "+v"
#endif

#define DEFINE_FLOATS(TARGET, bits) DEFINE_PEAK(TARGET, floats_##bits, ggml_nd_i_f##bits, 1, GGML_ND_I_FMA_##bits(a, b, sum))
GGML_ND_I_EACH_WIDTH(DEFINE_FLOATS)

double peak_in_floats(void) {
    return GGML_ND_I_WIDEST(floats)();
}

#ifdef GGML_ND_I_VNNI
DEFINE_PEAK(GGML_ND_I_VNNI, with_vnni, ggml_nd_i_i512, 4, ggml_nd_i_add_dots_vnni(sum, a, b))
DEFINE_PEAK(GGML_ND_I_AVX2, with_avx2, ggml_nd_i_i256, 4, ggml_nd_i_add_dots_narrow(sum, a, b))

double peak_in_integers(void) {
    return GGML_ND_I_HAS_VNNI ? with_vnni() : ggml_nd_i_integers_for(GGML_TYPE_Q8_0) ? with_avx2() : peak_in_floats();
}
#elif defined(GGML_ND_I_INTEGERS)
DEFINE_PEAK(GGML_ND_I_ANY_CPU, with_neon, ggml_nd_i_i128, 4, ggml_nd_i_add_dots_neon(sum, a, b))

double peak_in_integers(void) {
    return with_neon();
}
#else
double peak_in_integers(void) {
    return peak_in_floats();
}
#endif
