//
// Parts of vectors, and rows of floats: copied, widened from another type, or transposed
//

// Both move `count` floats, or a whole vector if `count` is more. A load fills the other lanes with zeros.
GGML_ND_I_INLINE ggml_nd_i_f128 ggml_nd_i_load_128(const float * from, int64_t count) {
    GGML_ND_I_WITH_VECTORS(128);
    if (count >= lanes) {
        return *(const vector *) from;
    }
    float part[4] = { 0, 0, 0, 0 };
    GGML_ND_I_FOR(k, 3) { part[k] = k < count ? from[k] : 0; }
    return *(const vector *) part;
}

GGML_ND_I_INLINE void ggml_nd_i_store_128(float * to, ggml_nd_i_f128 v, int64_t count) {
    GGML_ND_I_WITH_VECTORS(128);
    float part[4] = { 0, 0, 0, 0 };
    *(vector *) (count >= lanes ? to : part) = v;
    for (int k = 0; count < lanes && k < count; k++) {
        to[k] = part[k];
    }
}

#ifdef GGML_ND_I_AVX2
#define GGML_ND_I_FIRST_256(count) _mm256_cmpgt_epi32(_mm256_set1_epi32((int) (count)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))

GGML_ND_I_AVX2 GGML_ND_I_INLINE ggml_nd_i_f256 ggml_nd_i_load_256(const float * from, int64_t count) {
    return count >= 8 ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, GGML_ND_I_FIRST_256(count));
}

GGML_ND_I_AVX2 GGML_ND_I_INLINE void ggml_nd_i_store_256(float * to, ggml_nd_i_f256 v, int64_t count) {
    count >= 8 ? _mm256_storeu_ps(to, v) : _mm256_maskstore_ps(to, GGML_ND_I_FIRST_256(count), v);
}
#endif

#ifdef GGML_ND_I_AVX512
GGML_ND_I_AVX512 GGML_ND_I_INLINE ggml_nd_i_f512 ggml_nd_i_load_512(const float * from, int64_t count) {
    return count >= 16 ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps((__mmask16) ((1u << count) - 1), from);
}

GGML_ND_I_AVX512 GGML_ND_I_INLINE void ggml_nd_i_store_512(float * to, ggml_nd_i_f512 v, int64_t count) {
    count >= 16 ? _mm512_storeu_ps(to, v) : _mm512_mask_storeu_ps(to, (__mmask16) ((1u << count) - 1), v);
}
#endif

// Runs a statement for each vector of a row. `i` is its first float, and `n` is constant except in the last.
#define GGML_ND_I_ALONG(length, ...)                                                                              \
    {                                                                                                             \
        int64_t i = 0;                                                                                            \
        for (const int64_t n = lanes; i + lanes <= (length); i += n) { __VA_ARGS__; }                             \
        if (i < (length)) { const int64_t n = ((length) - i) % lanes; __VA_ARGS__; }                              \
    }

// Transposes a square of floats, which is an array of vectors.
#if GGML_ND_VECTOR_BYTES
#    define GGML_ND_I_TURN_SQUARE(square, bits, n)                                                                \
        {                                                                                                         \
            ggml_nd_i_i##bits units[n];                                                                           \
            GGML_ND_I_FOR(r, n) { units[r] = (ggml_nd_i_i##bits) (square)[r]; }                                   \
            GGML_ND_I_FOR(g, n/4) { GGML_ND_I_RIFFLE(units + 4*g, 1, 4, GGML_ND_I_ZIP_INSIDE, n, 4) }             \
            GGML_ND_I_FOR(c, 4) { GGML_ND_I_RIFFLE(units + c, 4, n/4, GGML_ND_I_ZIP_LANES, n, 4) }                \
            GGML_ND_I_FOR(r, n) { (square)[r] = (ggml_nd_i_f##bits) units[r]; }                                   \
        }
#    define GGML_ND_I_DEFINE_TURN_SQUARE(TARGET, bits, n)                                                         \
        TARGET GGML_ND_I_INLINE void ggml_nd_i_turn_square_##bits(ggml_nd_i_f##bits * square) {                   \
            typedef ggml_nd_i_i##bits vector;                                                                     \
            GGML_ND_I_TURN_SQUARE(square, bits, n)                                                                \
        }
GGML_ND_I_DEFINE_TURN_SQUARE(GGML_ND_I_ANY_CPU, 128, 4)
#    ifdef GGML_ND_I_AVX2
GGML_ND_I_DEFINE_TURN_SQUARE(GGML_ND_I_AVX2, 256, 8)
#    endif
#    ifdef GGML_ND_I_AVX512
GGML_ND_I_DEFINE_TURN_SQUARE(GGML_ND_I_AVX512, 512, 16)
#    endif
#else
#    define ggml_nd_i_turn_square_128(square) ((void) (square))
#endif

// Rows of floats. A stride counts floats.
struct ggml_nd_i_sheet {
    float * data;
    int64_t stride;
};

static inline struct ggml_nd_i_sheet ggml_nd_i_sheet_at(const void * data, int64_t stride) {
    const struct ggml_nd_i_sheet sheet = { (float *) (uintptr_t) data, stride };
    return sheet;
}

#define GGML_ND_I_DEFINE_ROWS(TARGET, bits)                                                                       \
    TARGET GGML_ND_I_INLINE ggml_nd_i_f##bits ggml_nd_i_zeros_##bits(void) {                                      \
        typedef ggml_nd_i_f##bits vector;                                                                         \
        const vector zeros = GGML_ND_I_ALL(0.0f);                                                                 \
        return zeros;                                                                                             \
    }                                                                                                             \
    TARGET GGML_ND_I_INLINE float ggml_nd_i_sum_lanes_##bits(ggml_nd_i_f##bits v) {                               \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        ggml_nd_i_f128 parts[sizeof(vector)/sizeof(ggml_nd_i_f128)];                                              \
        float last[4] = { 0, 0, 0, 0 };                                                                           \
        memcpy(parts, &v, sizeof(v));                                                                             \
        GGML_ND_I_FOR(k, lanes/4 - 1) { parts[0] += parts[k + 1]; }                                               \
        memcpy(last, parts, sizeof(parts[0]));                                                                    \
        return (last[0] + last[2]) + (last[1] + last[3]);                                                         \
    }                                                                                                             \
    /* It fills each row up to whole vectors with zeros. Without a source, all are zeros. */                      \
    TARGET static inline void ggml_nd_i_copy_rows_##bits(                                                         \
            struct ggml_nd_i_sheet to, struct ggml_nd_i_sheet from, int64_t rows, int64_t length) {               \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        for (int64_t row = 0; row < rows; row++) {                                                                \
            float * y = to.data + row*to.stride;                                                                  \
            const float * x = from.data ? from.data + row*from.stride : NULL;                                     \
            GGML_ND_I_ALONG(length, *(vector *) (y + i) = x ? ggml_nd_i_load_##bits(x + i, n) : ggml_nd_i_zeros_##bits()) \
        }                                                                                                         \
    }                                                                                                             \
    /* The source's rows become columns, which zeros fill up to whole vectors. */                                 \
    TARGET static inline void ggml_nd_i_turn_##bits(                                                              \
            struct ggml_nd_i_sheet to, struct ggml_nd_i_sheet from, int64_t rows, int64_t length) {               \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        for (int64_t row = 0; row < rows; row += lanes) {                                                         \
            GGML_ND_I_ALONG(length,                                                                               \
                vector square[lanes];                                                                             \
                GGML_ND_I_FOR(r, lanes) {                                                                         \
                    square[r] = row + r < rows ? ggml_nd_i_load_##bits(from.data + (row + r)*from.stride + i, n) : ggml_nd_i_zeros_##bits(); \
                }                                                                                                 \
                ggml_nd_i_turn_square_##bits(square);                                                             \
                GGML_ND_I_FOR(r, lanes) { if (r < n) { *(vector *) (to.data + (i + r)*to.stride + row) = square[r]; } }) \
        }                                                                                                         \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_ROWS)

#ifdef GGML_ND_I_AVX2
// Returns how many it has converted.
GGML_ND_I_AVX2 static inline int64_t ggml_nd_i_widen_halves(float * to, const char * from, int64_t count) {
    for (int64_t i = 0; count >= 8 && i < count; i += 8) {
        const int64_t at = ggml_nd_i_min(i, count - 8);
        _mm256_storeu_ps(to + at, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *) (const void *) (from + 2*at))));
    }
    return count >= 8 ? count : 0;
}
#elif GGML_ND_VECTOR_BYTES && defined(__aarch64__)
static inline int64_t ggml_nd_i_widen_halves(float * to, const char * from, int64_t count) {
    for (int64_t i = 0; i + 4 <= count; i += 4) {
        vst1q_f32(to + i, vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *) from + 2*i))));
    }
    return count - count % 4;
}
#endif

static inline bool ggml_nd_i_can_widen(enum ggml_type type) {
    return type == GGML_TYPE_F32 || ggml_get_type_traits(type)->to_float != NULL;
}

static inline void ggml_nd_i_widen(float * to, enum ggml_type type, const char * from, int64_t count) {
    int64_t done = 0;
#ifdef GGML_ND_I_AVX2
    done = type == GGML_TYPE_F16 && GGML_ND_I_HAS_AVX2 ? ggml_nd_i_widen_halves(to, from, count) : 0;
#elif GGML_ND_VECTOR_BYTES && defined(__aarch64__)
    done = type == GGML_TYPE_F16 ? ggml_nd_i_widen_halves(to, from, count) : 0;
#endif
    if (type == GGML_TYPE_F32) {
        memcpy(to, from, (size_t) count*sizeof(float));
    } else if (done < count) {
        ggml_get_type_traits(type)->to_float(from + 2*done, to + done, count - done);
    }
}

// One block of memory, of which a kernel takes aligned parts. They are more than some threads' stacks hold.
struct ggml_nd_i_scratch {
    char * memory, * next;
};

static inline struct ggml_nd_i_scratch ggml_nd_i_new_scratch(int64_t floats) {
    const size_t most_parts = 16;
    char * memory = (char *) malloc((size_t) floats*sizeof(float) + most_parts*GGML_ND_I_LINE);
    GGML_ASSERT(memory && "ggml_nd: out of memory");
    const struct ggml_nd_i_scratch scratch = { memory, memory };
    return scratch;
}

static inline float * ggml_nd_i_take(struct ggml_nd_i_scratch * scratch, int64_t floats) {
    char * part = scratch->next + (0 - (uintptr_t) scratch->next) % GGML_ND_I_LINE;
    scratch->next = part + (size_t) floats*sizeof(float);
    return (float *) (void *) part;
}

static inline const float * ggml_nd_i_take_zeros(struct ggml_nd_i_scratch * scratch, int64_t floats) {
    return (const float *) memset(ggml_nd_i_take(scratch, floats), 0, (size_t) floats*sizeof(float));
}
