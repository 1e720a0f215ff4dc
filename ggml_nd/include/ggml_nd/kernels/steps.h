//
// Elementwise steps on a piece of a tensor that lies in the first cache
//

enum ggml_nd_i_step_op {
    GGML_ND_I_NO_STEP,
    GGML_ND_I_ADD, GGML_ND_I_SUB, GGML_ND_I_MUL, GGML_ND_I_DIV, GGML_ND_I_SWIGLU, GGML_ND_I_GEGLU, GGML_ND_I_REGLU,
    GGML_ND_I_SPREAD,  // one number for each row, over the whole row
    GGML_ND_I_SCALE, GGML_ND_I_CLAMP, GGML_ND_I_LEAKY_RELU, GGML_ND_I_RELU, GGML_ND_I_SQR, GGML_ND_I_HARDSIGMOID,
    GGML_ND_I_HARDSWISH, GGML_ND_I_SIGMOID, GGML_ND_I_SILU, GGML_ND_I_TANH, GGML_ND_I_ELU, GGML_ND_I_GELU, GGML_ND_I_SIN,
};

struct ggml_nd_i_step {
    enum ggml_nd_i_step_op op;
    float   numbers[2];
    uint8_t to, a, b;  // among the sheets; a step of one operand has it twice
};

#if GGML_ND_VECTOR_BYTES && defined(__OPTIMIZE__)
#define GGML_ND_I_HAS_STEPS

// Runs a step of GGML_ND_I_CLAMP or GGML_ND_I_RELU, if there is one, on `count` vectors in registers. `kth` names the one for k.
#define GGML_ND_I_BOUND(bits, step, count, kth)                                                                   \
    if (step) {                                                                                                   \
        GGML_ND_I_WITH_MASKS(bits);                                                                               \
        const bool   clamps = (step)->op == GGML_ND_I_CLAMP;                                                      \
        const vector least = GGML_ND_I_ALL(clamps ? (step)->numbers[0] : 0.0f), most = GGML_ND_I_ALL((step)->numbers[1]); \
        if (clamps) { GGML_ND_I_FOR(k, count) { kth = GGML_ND_I_MIN_##bits(kth, most); } }                        \
        GGML_ND_I_FOR(k, count) { kth = GGML_ND_I_MAX_##bits(kth, least); }                                       \
    }

#define GGML_ND_I_STEP_CASE(bits, op, expression)                                                                 \
    case GGML_ND_I_##op:                                                                                          \
        for (int64_t row = 0; row < count; row++) {                                                               \
            float * y = to.data + row*to.stride;                                                                  \
            const float * from_a = first.data + row*first.stride, * from_b = second.data + row*second.stride;     \
            GGML_ND_I_ALONG(width,                                                                                \
                const vector a = ggml_nd_i_load_##bits(from_a + i, n), b = ggml_nd_i_load_##bits(from_b + i, n);  \
                GGML_UNUSED(b);                                                                                   \
                ggml_nd_i_store_##bits(y + i, expression, n))                                                     \
        }                                                                                                         \
        break;

// The comparisons are ggml's, so that a NaN fares as it does there.
#define GGML_ND_I_DEFINE_STEPS(TARGET, bits)                                                                      \
    GGML_ND_I_FUNCTION(TARGET, bits, hardsigmoid,                                                                 \
        const vector line = (x + 3.0f)*(1.0f/6), above = GGML_ND_I_MAX_##bits(line, GGML_ND_I_ALL(0.0f));         \
        return GGML_ND_I_MIN_##bits(above, GGML_ND_I_ALL(1.0f));)                                                 \
    TARGET static inline bool ggml_nd_i_is_in_reach_##bits(struct ggml_nd_i_sheet x, int64_t rows, int64_t length) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        GGML_ND_I_WITH_MASKS(bits);                                                                               \
        vector most = GGML_ND_I_ALL(0.0f);                                                                        \
        for (int64_t row = 0; row < rows; row++) {                                                                \
            GGML_ND_I_ALONG(length,                                                                               \
                const vector size = GGML_ND_I_ABS(ggml_nd_i_load_##bits(x.data + row*x.stride + i, n));           \
                most = GGML_ND_I_MAX_##bits(size, most))                                                          \
        }                                                                                                         \
        return ggml_nd_i_largest_lane_##bits(most) <= GGML_ND_I_SINE_REACH;                                       \
    }                                                                                                             \
    TARGET static inline void ggml_nd_i_run_steps_##bits(                                                         \
            const struct ggml_nd_i_step * steps, int n_steps, const struct ggml_nd_i_sheet * sheets, int64_t rows, int64_t length) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        GGML_ND_I_WITH_MASKS(bits);                                                                               \
        for (const struct ggml_nd_i_step * step = steps; step < steps + n_steps; step++) {                        \
            const struct ggml_nd_i_sheet to = sheets[step->to], first = sheets[step->a], second = sheets[step->b]; \
            const vector zero = GGML_ND_I_ALL(0.0f), k0 = GGML_ND_I_ALL(step->numbers[0]), k1 = GGML_ND_I_ALL(step->numbers[1]); \
            const bool is_one_run = to.stride == length && first.stride == length && second.stride == length;     \
            const int64_t count = is_one_run ? 1 : rows, width = is_one_run ? rows*length : length;               \
            if (step->op == GGML_ND_I_SIN && !ggml_nd_i_is_in_reach_##bits(first, count, width)) {                \
                for (int64_t i = 0; i < count*width; i++) {                                                       \
                    to.data[i/width*to.stride + i % width] = sinf(first.data[i/width*first.stride + i % width]);  \
                }                                                                                                 \
                continue;                                                                                         \
            }                                                                                                     \
            switch (step->op) {                                                                                   \
                GGML_ND_I_STEP_CASE(bits, ADD,         a + b)                                                     \
                GGML_ND_I_STEP_CASE(bits, SUB,         a - b)                                                     \
                GGML_ND_I_STEP_CASE(bits, MUL,         a*b)                                                       \
                GGML_ND_I_STEP_CASE(bits, DIV,         a/b)                                                       \
                GGML_ND_I_STEP_CASE(bits, SWIGLU,      a/ggml_nd_i_over_sigmoid_##bits(a)*b)                      \
                GGML_ND_I_STEP_CASE(bits, GEGLU,       ggml_nd_i_gelu_##bits(a)*b)                                \
                GGML_ND_I_STEP_CASE(bits, REGLU,       GGML_ND_I_WHERE(a > zero, a*b, zero))                      \
                GGML_ND_I_STEP_CASE(bits, SCALE,       a*k0 + k1)                                                 \
                GGML_ND_I_STEP_CASE(bits, CLAMP,       GGML_ND_I_MAX_##bits(GGML_ND_I_MIN_##bits(a, k1), k0))     \
                GGML_ND_I_STEP_CASE(bits, LEAKY_RELU,  GGML_ND_I_MAX_##bits(a, zero) + k0*GGML_ND_I_MIN_##bits(a, zero)) \
                GGML_ND_I_STEP_CASE(bits, RELU,        GGML_ND_I_MAX_##bits(a, zero))                             \
                GGML_ND_I_STEP_CASE(bits, SQR,         a*a)                                                       \
                GGML_ND_I_STEP_CASE(bits, HARDSIGMOID, ggml_nd_i_hardsigmoid_##bits(a))                           \
                GGML_ND_I_STEP_CASE(bits, HARDSWISH,   a*ggml_nd_i_hardsigmoid_##bits(a))                         \
                GGML_ND_I_STEP_CASE(bits, SIGMOID,     1.0f/ggml_nd_i_over_sigmoid_##bits(a))                     \
                GGML_ND_I_STEP_CASE(bits, SILU,        a/ggml_nd_i_over_sigmoid_##bits(a))                        \
                GGML_ND_I_STEP_CASE(bits, TANH,        ggml_nd_i_tanh_##bits(a))                                  \
                GGML_ND_I_STEP_CASE(bits, ELU,         ggml_nd_i_elu_##bits(a))                                   \
                GGML_ND_I_STEP_CASE(bits, GELU,        ggml_nd_i_gelu_##bits(a))                                  \
                GGML_ND_I_STEP_CASE(bits, SIN,         ggml_nd_i_sin_##bits(a))                                   \
                case GGML_ND_I_SPREAD:                                                                            \
                    for (int64_t row = 0; row < rows; row++) {                                                    \
                        const vector number = GGML_ND_I_ALL(first.data[row*first.stride]);                        \
                        GGML_ND_I_ALONG(length, ggml_nd_i_store_##bits(to.data + row*to.stride + i, number, n))   \
                    }                                                                                             \
                    break;                                                                                        \
                case GGML_ND_I_NO_STEP:                                                                           \
                    break;                                                                                        \
            }                                                                                                     \
        }                                                                                                         \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_STEPS)

#else
#define GGML_ND_I_BOUND(bits, step, count, kth)
#endif
