//
// The product kernel in integers
//
// As in ggml, each block of x is rounded to bytes with a scale of its own. A lane of a panel holds four bytes of one row
// of weights, so a tile is outer.h's with four steps in one. Its sums are scaled to floats after each block.
//

// Rows in blocks. A stride counts groups of four bytes, or blocks.
struct ggml_nd_i_rounded {
    struct ggml_nd_i_sheet bytes, scales;
    struct ggml_nd_i_sheet starts;  // integers that cancel the offset of the weights' bytes
    struct ggml_nd_i_sheet sums;    // of each block's values, which the weights' minima multiply
};

struct ggml_nd_i_integers {
    void (* round)(const struct ggml_nd_i_rounded * to, struct ggml_nd_i_sheet from, int64_t rows, int64_t length, int64_t block, int offset);
    // The panel has a row for each four of the depth, and then one of scales for each block. `row` is the first of x.
    void (* outer)(struct ggml_nd_i_outer * t, const struct ggml_nd_i_rounded * x, int64_t row, int64_t block);
    int     offset;
};

#ifdef GGML_ND_I_INTEGERS

// Takes `lanes` blocks at a time, so that their largest values and their sums come from one transposed square.
#define GGML_ND_I_DEFINE_ROUNDING(TARGET, bits)                                                                   \
    TARGET GGML_ND_I_INLINE void ggml_nd_i_round_blocks_##bits(                                                   \
            const struct ggml_nd_i_rounded * to, int64_t row, const float * x, int64_t first, int64_t count, int block, int offset) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        GGML_ND_I_WITH_MASKS(bits);                                                                               \
        vector square[lanes];                                                                                     \
        for (int b = 0; b < lanes; b++) {                                                                         \
            mask most = { 0 };  /* compared as integers, so that a NaN wins */                                    \
            for (int i = 0; b < count && i < block; i += lanes) {                                                 \
                most = GGML_ND_I_MOST_##bits(most, *(const mask *) (x + b*block + i) & 0x7fffffff);               \
            }                                                                                                     \
            square[b] = (vector) most;                                                                            \
        }                                                                                                         \
        ggml_nd_i_turn_square_##bits(square);                                                                     \
        mask most = (mask) GGML_ND_I_ALL(1e-30f);                                                                 \
        GGML_ND_I_FOR(b, lanes) { most = GGML_ND_I_MOST_##bits(most, (mask) square[b]); }                         \
        const vector scales = (vector) most*(1.0f/127);                                                           \
        float factors[lanes];                                                                                     \
        *(vector *) factors = 127.0f/(vector) most;                                                               \
        int8_t * bytes = (int8_t *) (to->bytes.data + row*to->bytes.stride) + first*block;                        \
        for (int b = 0; b < count; b++) {                                                                         \
            mask sum = { 0 };                                                                                     \
            for (int i = b*block; i < (b + 1)*block; i += lanes) {                                                \
                sum += ggml_nd_i_store_bytes_##bits(bytes + i, *(const vector *) (x + i)*factors[b]);             \
            }                                                                                                     \
            square[b] = (vector) sum;                                                                             \
        }                                                                                                         \
        ggml_nd_i_turn_square_##bits(square);                                                                     \
        typedef uint32_t words __attribute__((vector_size(bits/8)));  /* which may wrap in the unused lanes */    \
        words sums = (words) square[0];                                                                           \
        GGML_ND_I_FOR(b, lanes - 1) { sums += (words) square[b + 1]; }                                            \
        ggml_nd_i_store_##bits(to->scales.data + row*to->scales.stride + first, scales, count);                   \
        ggml_nd_i_store_##bits(to->starts.data + row*to->starts.stride + first, (vector) (sums*(uint32_t) -offset), count); \
        ggml_nd_i_store_##bits(to->sums.data + row*to->sums.stride + first, GGML_ND_I_FLOATS_##bits(sums)*scales, count); \
    }                                                                                                             \
    TARGET static inline void ggml_nd_i_round_##bits(                                                             \
            const struct ggml_nd_i_rounded * to, struct ggml_nd_i_sheet from, int64_t rows, int64_t length, int64_t block, int offset) { \
        const int64_t blocks = length/block;                                                                      \
        for (int64_t row = 0; row < rows; row++) {                                                                \
            for (int64_t first = 0; first < blocks; first += bits/32) {                                           \
                const float * x = from.data + row*from.stride + first*block;                                      \
                const int64_t count = ggml_nd_i_min(bits/32, blocks - first);                                     \
                block == 32 ? ggml_nd_i_round_blocks_##bits(to, row, x, first, count, 32, offset)                 \
                            : ggml_nd_i_round_blocks_##bits(to, row, x, first, count, 16, offset);                \
            }                                                                                                     \
        }                                                                                                         \
    }

typedef int32_t ggml_nd_i_four_bytes __attribute__((may_alias));

// The floats wait in memory, as the integers fill the registers.
#define GGML_ND_I_INTEGER_TILE(bits, height, vectors)                                                             \
    {                                                                                                             \
        const float * panel = t->panel.data, * scales = panel + t->depth/4*panel_stride, * x_scales = x->scales.data; \
        const ggml_nd_i_four_bytes * fours[height];                                                               \
        int64_t places[height];                                                                                   \
        GGML_ND_I_FOR(j, height) {                                                                                \
            fours[j]  = (const ggml_nd_i_four_bytes *) x->bytes.data + (first + row + ggml_nd_i_min(j, count - 1))*x->bytes.stride; \
            places[j] = (first + row + ggml_nd_i_min(j, count - 1))*x->scales.stride;                             \
        }                                                                                                         \
        GGML_ND_I_START_SUMS(bits, height, vectors, t)                                                            \
        for (int64_t b = 0, k = 0; b < blocks; b++, scales += panel_stride) {                                     \
            ggml_nd_i_fetch_ahead(&t->ahead, k >> 2);                                                             \
            mask dots[height][vectors];                                                                           \
            GGML_ND_I_EACH_SUM(height, vectors, dots[j][v] = ((const ggml_nd_i_four_bytes *) x->starts.data)[places[j] + b] + none) \
            for (const int64_t end = k + block/4; k < end; k++, panel += panel_stride) {                          \
                mask weights[vectors];                                                                            \
                GGML_ND_I_FOR(v, vectors) {                                                                       \
                    weights[v] = ((const mask *) panel)[v];                                                       \
                    GGML_ND_I_IN_REGISTER(weights[v]);                                                            \
                }                                                                                                 \
                GGML_ND_I_EACH_SUM(height, vectors, dots[j][v] = add_dots(dots[j][v], weights[v], fours[j][k] + none)) \
            }                                                                                                     \
            vector of_weights[vectors];                                                                           \
            GGML_ND_I_FOR(v, vectors) { of_weights[v] = ((const vector *) scales)[v]; }                           \
            __asm__("" : "+m"(sums));                                                                             \
            GGML_ND_I_FOR(j, height) {                                                                            \
                const float of_x = x_scales[places[j] + b];                                                       \
                GGML_ND_I_FOR(v, vectors) {                                                                       \
                    sums[j][v] = GGML_ND_I_FMA_##bits(GGML_ND_I_FLOATS_##bits(dots[j][v]), of_weights[v]*of_x, sums[j][v]); \
                }                                                                                                 \
            }                                                                                                     \
            __asm__("" : "+m"(sums));                                                                             \
        }                                                                                                         \
        GGML_ND_I_STORE_SUMS(bits, height, vectors, t)                                                            \
    }

#define GGML_ND_I_DEFINE_INTEGERS(TARGET, bits, name, height)                                                     \
    TARGET static inline void ggml_nd_i_outer_##name(                                                             \
            struct ggml_nd_i_outer * t, const struct ggml_nd_i_rounded * x, int64_t first, int64_t block) {       \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        GGML_ND_I_WITH_MASKS(bits);                                                                               \
        mask (* const add_dots)(mask, mask, mask) = ggml_nd_i_add_dots_##name;                                    \
        const mask none = { 0 };                                                                                  \
        const int64_t width = ggml_nd_i_ceil_div(t->columns, lanes), last = t->columns - (width - 1)*lanes;       \
        const int64_t rows = t->rows, blocks = t->depth/block, panel_stride = t->panel.stride;                    \
        GGML_ND_I_EACH_TILE(rows, height,                                                                         \
            if (count == height) { GGML_ND_I_BY_VECTORS(GGML_ND_I_INTEGER_TILE, bits, height) }                   \
            else                 { GGML_ND_I_BY_VECTORS(GGML_ND_I_INTEGER_TILE, bits, height - 1) }               \
            ggml_nd_i_move_ahead(&t->ahead);)                                                                     \
    }

#ifdef GGML_ND_I_AVX2

#define GGML_ND_I_MOST_256(a, b) ((ggml_nd_i_i256) _mm256_max_epi32((__m256i) (a), (__m256i) (b)))
#define GGML_ND_I_FLOATS_256(v)  _mm256_cvtepi32_ps((__m256i) (v))

// Stores the nearest bytes, and returns them as integers.
GGML_ND_I_AVX2 GGML_ND_I_INLINE ggml_nd_i_i256 ggml_nd_i_store_bytes_256(int8_t * to, ggml_nd_i_f256 v) {
    const __m256i whole = _mm256_cvtps_epi32(v);
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storel_epi64((__m128i *) (void *) to, _mm_packs_epi16(shorts, shorts));
    return (ggml_nd_i_i256) whole;
}

// For weights below 128 without a sign, since two products are summed in 16 bits.
GGML_ND_I_AVX2 static inline ggml_nd_i_i256 ggml_nd_i_add_dots_narrow(ggml_nd_i_i256 sum, ggml_nd_i_i256 w, ggml_nd_i_i256 x) {
    return (ggml_nd_i_i256) _mm256_add_epi32((__m256i) sum, _mm256_madd_epi16(_mm256_maddubs_epi16((__m256i) w, (__m256i) x), _mm256_set1_epi16(1)));
}

GGML_ND_I_AVX2 static inline ggml_nd_i_i256 ggml_nd_i_add_dots_signed(ggml_nd_i_i256 sum, ggml_nd_i_i256 w, ggml_nd_i_i256 x) {
    return ggml_nd_i_add_dots_narrow(sum, (ggml_nd_i_i256) _mm256_abs_epi8((__m256i) w), (ggml_nd_i_i256) _mm256_sign_epi8((__m256i) x, (__m256i) w));
}

GGML_ND_I_DEFINE_ROUNDING(GGML_ND_I_AVX2, 256)
GGML_ND_I_DEFINE_INTEGERS(GGML_ND_I_AVX2, 256, narrow, 5)
GGML_ND_I_DEFINE_INTEGERS(GGML_ND_I_AVX2, 256, signed, 4)

#ifdef GGML_ND_I_VNNI

#define GGML_ND_I_MOST_512(a, b) ((ggml_nd_i_i512) _mm512_maskz_max_epi32(0xffff, (__m512i) (a), (__m512i) (b)))
#define GGML_ND_I_FLOATS_512(v)  _mm512_maskz_cvtepi32_ps(0xffff, (__m512i) (v))

GGML_ND_I_VNNI GGML_ND_I_INLINE ggml_nd_i_i512 ggml_nd_i_store_bytes_512(int8_t * to, ggml_nd_i_f512 v) {
    const __m512i whole = _mm512_maskz_cvtps_epi32(0xffff, v);
    _mm_storeu_si128((__m128i *) (void *) to, _mm512_maskz_cvtepi32_epi8(0xffff, whole));
    return (ggml_nd_i_i512) whole;
}

// In assembly, since GCC copies the sum before and after its intrinsic.
GGML_ND_I_VNNI static inline ggml_nd_i_i512 ggml_nd_i_add_dots_vnni(ggml_nd_i_i512 sum, ggml_nd_i_i512 w, ggml_nd_i_i512 x) {
    __asm__("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}

GGML_ND_I_DEFINE_ROUNDING(GGML_ND_I_VNNI, 512)
GGML_ND_I_DEFINE_INTEGERS(GGML_ND_I_VNNI, 512, vnni, 6)

#endif

#else

#define GGML_ND_I_MOST_128(a, b) ((ggml_nd_i_i128) vmaxq_s32((int32x4_t) (a), (int32x4_t) (b)))
#define GGML_ND_I_FLOATS_128(v)  vcvtq_f32_s32((int32x4_t) (v))

GGML_ND_I_INLINE ggml_nd_i_i128 ggml_nd_i_store_bytes_128(int8_t * to, ggml_nd_i_f128 v) {
    const int32x4_t whole = vcvtnq_s32_f32(v);
    const int8x8_t  bytes = vmovn_s16(vcombine_s16(vmovn_s32(whole), vmovn_s32(whole)));
    memcpy(to, &bytes, 4);
    return (ggml_nd_i_i128) whole;
}

static inline ggml_nd_i_i128 ggml_nd_i_add_dots_neon(ggml_nd_i_i128 sum, ggml_nd_i_i128 w, ggml_nd_i_i128 x) {
    return (ggml_nd_i_i128) vdotq_s32((int32x4_t) sum, (int8x16_t) w, (int8x16_t) x);
}

GGML_ND_I_DEFINE_ROUNDING(GGML_ND_I_ANY_CPU, 128)
GGML_ND_I_DEFINE_INTEGERS(GGML_ND_I_ANY_CPU, 128, neon, 6)

#endif

#endif // GGML_ND_I_INTEGERS

// The kernels for weights of this type, or NULL. AVX-512 without VNNI has none, as its floats are as fast.
static inline const struct ggml_nd_i_integers * ggml_nd_i_integers_for(enum ggml_type type) {
    const struct ggml_nd_i_integers * found = NULL;
#if defined(GGML_ND_I_INTEGERS) && defined(GGML_ND_I_AVX2)
    static const struct ggml_nd_i_integers narrow = { ggml_nd_i_round_256, ggml_nd_i_outer_narrow, 32 };
    static const struct ggml_nd_i_integers with_sign = { ggml_nd_i_round_256, ggml_nd_i_outer_signed, 0 };
    found = GGML_ND_I_WIDEST(ggml_nd_i_lanes) != 8 ? NULL : type == GGML_TYPE_Q8_0 ? &with_sign : &narrow;
#    ifdef GGML_ND_I_VNNI
    static const struct ggml_nd_i_integers vnni = { ggml_nd_i_round_512, ggml_nd_i_outer_vnni, 128 };
    found = GGML_ND_I_HAS_VNNI ? &vnni : found;
#    endif
#elif defined(GGML_ND_I_INTEGERS)
    static const struct ggml_nd_i_integers neon = { ggml_nd_i_round_128, ggml_nd_i_outer_neon, 0 };
    found = &neon;
#endif
    return ggml_nd_i_block_of(type) ? found : NULL;
}
