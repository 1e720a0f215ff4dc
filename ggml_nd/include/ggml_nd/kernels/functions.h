//
// Functions of a vector, each within a few units in the last place of 1 or of its result
//

#if GGML_ND_VECTOR_BYTES

#define GGML_ND_I_WITH_MASKS(bits) typedef ggml_nd_i_i##bits mask __attribute__((unused))

#define GGML_ND_I_WHERE(test, a, b) ((vector) (((mask) (a) & (mask) (test)) | ((mask) (b) & ~(mask) (test))))
#define GGML_ND_I_ABS(x)            ((vector) ((mask) (x) & 0x7fffffff))

// a > b ? a : b, and a < b ? a : b. With a NaN both give b, as x86's instructions do.
#ifdef __SSE2__
#    define GGML_ND_I_MAX_128(a, b) ((vector) _mm_max_ps(a, b))
#    define GGML_ND_I_MIN_128(a, b) ((vector) _mm_min_ps(a, b))
#else
#    define GGML_ND_I_MAX_128(a, b) GGML_ND_I_WHERE((a) > (b), a, b)
#    define GGML_ND_I_MIN_128(a, b) GGML_ND_I_WHERE((a) < (b), a, b)
#endif
#define GGML_ND_I_MAX_256(a, b) ((vector) _mm256_max_ps(a, b))
#define GGML_ND_I_MIN_256(a, b) ((vector) _mm256_min_ps(a, b))
#define GGML_ND_I_MAX_512(a, b) ((vector) _mm512_maskz_max_ps(0xffff, a, b))
#define GGML_ND_I_MIN_512(a, b) ((vector) _mm512_maskz_min_ps(0xffff, a, b))

#define GGML_ND_I_FUNCTION(TARGET, bits, name, ...)                                                               \
    TARGET GGML_ND_I_INLINE ggml_nd_i_f##bits ggml_nd_i_##name##_##bits(ggml_nd_i_f##bits x) {                    \
        typedef ggml_nd_i_f##bits vector;                                                                         \
        GGML_ND_I_WITH_MASKS(bits);                                                                               \
        __VA_ARGS__                                                                                               \
    }

// Defines p as a polynomial of x, whose coefficients start with the highest power's.
#define GGML_ND_I_POLYNOMIAL(bits, p, x, ...)                                                                     \
    const float terms[] = { __VA_ARGS__ };                                                                        \
    vector p = GGML_ND_I_ALL(terms[0]);                                                                           \
    GGML_ND_I_FOR(k, (int) (sizeof(terms)/sizeof(float)) - 1) { p = GGML_ND_I_FMA_##bits(p, x, GGML_ND_I_ALL(terms[k + 1])); }

#define GGML_ND_I_DEFINE_FUNCTIONS(TARGET, bits)                                                                  \
    /* Of x up to 128, as 2^whole * 2^rest. Adding `shift` leaves the exponent of 2^whole in a float's last bits. */ \
    GGML_ND_I_FUNCTION(TARGET, bits, exp2,                                                                        \
        typedef uint32_t words __attribute__((vector_size(bits/8)));                                              \
        const float  shift = (3 << 22) + 127;                                                                     \
        const vector power = GGML_ND_I_MAX_##bits(GGML_ND_I_ALL(-127.0f), x);  /* which gives 0 */                \
        const vector whole = power + shift, rest = power - (whole - shift);                                       \
        GGML_ND_I_POLYNOMIAL(bits, p, rest, 1.32647426e-3f, 9.67151801e-3f, 5.55073376e-2f, 0.24022242f, 0.693146978f, 1) \
        return p*(vector) ((words) whole << 23);)                                                                 \
    /* Of x <= 0. */                                                                                              \
    GGML_ND_I_FUNCTION(TARGET, bits, exp, return ggml_nd_i_exp2_##bits(x*GGML_ND_I_ALL(1.44269504f));)            \
    /* For a softmax, whose smaller weights would make slow subnormals in the products that follow. */            \
    GGML_ND_I_FUNCTION(TARGET, bits, weight,                                                                      \
        return ggml_nd_i_exp_##bits(GGML_ND_I_WHERE(x < -60.0f, GGML_ND_I_ALL(-INFINITY), x));)                   \
    GGML_ND_I_FUNCTION(TARGET, bits, over_sigmoid,                                                                \
        return 1.0f + ggml_nd_i_exp2_##bits(GGML_ND_I_MIN_##bits(GGML_ND_I_ALL(128.0f), x*-1.44269504f));)        \
    GGML_ND_I_FUNCTION(TARGET, bits, tanh,                                                                        \
        const vector size = GGML_ND_I_ABS(x), e = ggml_nd_i_exp_##bits(-2.0f*size), square = x*x;                 \
        GGML_ND_I_POLYNOMIAL(bits, p, square, 62.0f/2835, -17.0f/315, 2.0f/15, -1.0f/3, 1)                        \
        const vector found = GGML_ND_I_WHERE(size < 0.3f, size*p, (1.0f - e)/(1.0f + e));                         \
        return (vector) ((mask) found | ((mask) x ^ (mask) size));)                                               \
    GGML_ND_I_FUNCTION(TARGET, bits, elu,                                                                         \
        GGML_ND_I_POLYNOMIAL(bits, p, x, 1.0f/720, 1.0f/120, 1.0f/24, 1.0f/6, 0.5f, 1)                            \
        const vector below = GGML_ND_I_WHERE(x > -0.3f, x*p, ggml_nd_i_exp_##bits(-GGML_ND_I_ABS(x)) - 1.0f);     \
        return GGML_ND_I_WHERE(x > 0.0f, x, below);)                                                              \
    /* gelu(x) = max(x, 0) - |x|*Phi(-|x|). The eighth root of 2*Phi(-a) is smooth enough for one polynomial, */  \
    /* fitted up to a = 5.7, where the second term is 3e-8 and is dropped. */                                     \
    GGML_ND_I_FUNCTION(TARGET, bits, gelu,                                                                        \
        const vector a = GGML_ND_I_ABS(x);                                                                        \
        GGML_ND_I_POLYNOMIAL(bits, p, a, -3.1482064e-7f, 8.03866201e-6f, -6.49959223e-5f, 3.51352342e-5f,         \
                             1.64453295e-3f, -7.3676145e-4f, -3.48157221e-2f, -9.97355191e-2f, 1)                 \
        GGML_ND_I_FOR(k, 3) { p *= p; }                                                                           \
        const vector tail = (vector) ((mask) (0.5f*a*p) & (mask) (a < 5.7f));                                     \
        const mask nan = (mask) (x < -3.4028235e38f);  /* as ggml and PyTorch give for -inf */                    \
        return (vector) (((mask) x & ~(mask) (x < 0.0f)) | nan) - tail;)                                          \
    /* Of |x| up to GGML_ND_I_SINE_REACH. Pi comes in parts whose multiples are exact. */                         \
    GGML_ND_I_FUNCTION(TARGET, bits, sin,                                                                         \
        typedef uint32_t words __attribute__((vector_size(bits/8)));                                              \
        const float  shift = 3 << 22;                                                                             \
        const vector shifted = x*0.318309886f + shift, turns = shifted - shift;                                   \
        const vector rest = ((x - turns*3.140625f) - turns*9.67502593994140625e-4f) - turns*1.50995799e-7f;       \
        const vector square = rest*rest;                                                                          \
        GGML_ND_I_POLYNOMIAL(bits, p, square, -2.3889859e-8f, 2.7525562e-6f, -1.9840874e-4f, 8.3333310e-3f, -0.16666667f, 1) \
        return (vector) ((mask) (rest*p) ^ (mask) ((words) shifted << 31));)                                      \
    TARGET GGML_ND_I_INLINE float ggml_nd_i_largest_lane_##bits(ggml_nd_i_f##bits v) {                            \
        typedef ggml_nd_i_f128 vector;                                                                            \
        GGML_ND_I_WITH_MASKS(128);                                                                                \
        vector parts[bits/128];                                                                                   \
        memcpy(parts, &v, sizeof(v));                                                                             \
        vector most = parts[0];                                                                                   \
        GGML_ND_I_FOR(k, bits/128 - 1) { most = GGML_ND_I_MAX_128(parts[k + 1], most); }                          \
        const float low = most[0] > most[1] ? most[0] : most[1], high = most[2] > most[3] ? most[2] : most[3];    \
        return low > high ? low : high;                                                                           \
    }

#define GGML_ND_I_SINE_REACH 8192.0f

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_FUNCTIONS)

#endif
