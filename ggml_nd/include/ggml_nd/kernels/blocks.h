//
// ggml's quantized types, read as bytes with a scale and a minimum for each block
//

// How many values share a scale, or 0 for a type that is not read here.
static inline int64_t ggml_nd_i_block_of(enum ggml_type type) {
    if (type == GGML_TYPE_Q2_K || type == GGML_TYPE_Q3_K || type == GGML_TYPE_Q6_K) {
        return 16;
    }
    return type == GGML_TYPE_Q8_0 || type == GGML_TYPE_Q4_0 || type == GGML_TYPE_Q4_1 || type == GGML_TYPE_Q5_0 ||
           type == GGML_TYPE_Q5_1 || type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q5_K ? 32 : 0;
}

static inline bool ggml_nd_i_has_minima(enum ggml_type type) {
    return type == GGML_TYPE_Q4_1 || type == GGML_TYPE_Q5_1 || type == GGML_TYPE_Q2_K || type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q5_K;
}

// A row's value is its signed byte times its block's scale, plus its block's minimum.
struct ggml_nd_i_blocks {
    uint8_t * bytes;
    float   * scales, * minima;
};

#if defined(__OPTIMIZE__) && defined(GGML_ND_I_AVX2)
#    define GGML_ND_I_INTEGERS GGML_ND_I_AVX2
#    define GGML_ND_I_FROM_HALF(bits) _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(bits)))
#elif defined(__OPTIMIZE__) && GGML_ND_VECTOR_BYTES && defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#    define GGML_ND_I_INTEGERS
#    define GGML_ND_I_FROM_HALF(bits) vgetq_lane_f32(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits))), 0)
#endif

#ifdef GGML_ND_I_INTEGERS

typedef uint8_t ggml_nd_i_bytes __attribute__((vector_size(16)));

GGML_ND_I_INTEGERS GGML_ND_I_INLINE float ggml_nd_i_half_at(const uint8_t * at) {
    uint16_t bits;
    memcpy(&bits, at, sizeof(bits));
    return GGML_ND_I_FROM_HALF(bits);
}

// Of each of 16 bytes, `width` bits from bit `first` on.
GGML_ND_I_INTEGERS GGML_ND_I_INLINE ggml_nd_i_bytes ggml_nd_i_field(const uint8_t * at, int first, int width) {
    typedef uint16_t pairs __attribute__((vector_size(16), aligned(1), may_alias));
    return (ggml_nd_i_bytes) (*(const pairs *) at >> first) & (uint8_t) ((1 << width) - 1);
}

// 16 where each of the 16 bits of two bytes is set.
GGML_ND_I_INTEGERS GGML_ND_I_INLINE ggml_nd_i_bytes ggml_nd_i_fifth_bits(const uint8_t * at) {
    typedef uint64_t halves __attribute__((vector_size(16)));
    const halves repeated = { at[0]*0x0101010101010101u, at[1]*0x0101010101010101u };
    return (ggml_nd_i_bytes) ((ggml_nd_i_bytes) (repeated & 0x8040201008040201u) != 0) & 16;
}

// Scale or minimum j of q4_k and q5_k, each of which has six bits.
GGML_ND_I_INLINE float ggml_nd_i_six_bits(const uint8_t * packed, int j, int is_minimum) {
    const uint8_t * own = packed + 4*is_minimum;
    return (float) (j < 4 ? own[j] & 63 : (packed[j + 4] >> 4*is_minimum & 15) | own[j - 4] >> 6 << 4);
}

// Values [16*s, 16*s + 16) of one of ggml's blocks.
GGML_ND_I_INTEGERS GGML_ND_I_INLINE ggml_nd_i_bytes ggml_nd_i_sixteen(
        enum ggml_type type, const uint8_t * b, int s, float * scale, float * minimum) {
    const int odd = s % 2*16, of_two_bits = s/8*32 + odd, quarter = s % 8/2*2;
    if (type == GGML_TYPE_Q2_K) {
        *scale   = ggml_nd_i_half_at(b + 80)*(float) (b[s] & 15);
        *minimum = -ggml_nd_i_half_at(b + 82)*(float) (b[s] >> 4);
        return ggml_nd_i_field(b + 16 + of_two_bits, quarter, 2);
    }
    if (type == GGML_TYPE_Q3_K) {
        *scale = ggml_nd_i_half_at(b + 108)*(float) (((b[96 + s % 8] >> s/8*4 & 15) | (b[104 + s % 4] >> s/4*2 & 3) << 4) - 32);
        return (ggml_nd_i_field(b + 32 + of_two_bits, quarter, 2) | ggml_nd_i_field(b + odd, s/2, 1) << 2) - 4;
    }
    if (type == GGML_TYPE_Q6_K) {
        *scale = ggml_nd_i_half_at(b + 208)*(float) (int8_t) b[192 + s];
        return (ggml_nd_i_field(b + s/8*64 + s % 4*16, s % 8/4*4, 4) | ggml_nd_i_field(b + 128 + of_two_bits, quarter, 2) << 4) - 32;
    }
    *scale = ggml_nd_i_half_at(b);
    if (type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q5_K) {
        *scale  *= ggml_nd_i_six_bits(b + 4, s/2, 0);
        *minimum = -ggml_nd_i_half_at(b + 2)*ggml_nd_i_six_bits(b + 4, s/2, 1);
        const ggml_nd_i_bytes low = ggml_nd_i_field(b + (type == GGML_TYPE_Q4_K ? 16 : 48) + s/4*32 + odd, s/2 % 2*4, 4);
        return type == GGML_TYPE_Q4_K ? low : low | ggml_nd_i_field(b + 16 + odd, s/2, 1) << 4;
    }
    if (type == GGML_TYPE_Q4_1 || type == GGML_TYPE_Q5_1) {
        *minimum = ggml_nd_i_half_at(b + 2);
        return type == GGML_TYPE_Q4_1 ? ggml_nd_i_field(b + 4, 4*s, 4) : ggml_nd_i_field(b + 8, 4*s, 4) | ggml_nd_i_fifth_bits(b + 4 + 2*s);
    }
    if (type == GGML_TYPE_Q5_0) {
        return (ggml_nd_i_field(b + 6, 4*s, 4) | ggml_nd_i_fifth_bits(b + 2 + 2*s)) - 16;
    }
    return type == GGML_TYPE_Q4_0 ? ggml_nd_i_field(b + 2, 4*s, 4) - 8 : ggml_nd_i_field(b + 2 + 16*s, 0, 8);
}

#define GGML_ND_I_READ_BLOCKS(TYPE, values, size)                                                                 \
    for (int64_t first = 0; type == GGML_TYPE_##TYPE && first < count; first += values, from += size) {           \
        const int64_t block = ggml_nd_i_block_of(GGML_TYPE_##TYPE);                                               \
        GGML_ND_I_FOR(s, values/16) {                                                                             \
            float scale, minimum = 0;                                                                             \
            const ggml_nd_i_bytes bytes = ggml_nd_i_sixteen(GGML_TYPE_##TYPE, from, s, &scale, &minimum) + offset; \
            memcpy(to.bytes + first + 16*s, &bytes, sizeof(bytes));                                               \
            if (16*s % block == 0) {                                                                              \
                to.scales[(uint64_t) (first + 16*s)/(uint64_t) block] = scale;                                    \
            }                                                                                                     \
            if (16*s % block == 0 && ggml_nd_i_has_minima(GGML_TYPE_##TYPE)) {                                    \
                to.minima[(uint64_t) (first + 16*s)/(uint64_t) block] = minimum;                                  \
            }                                                                                                     \
        }                                                                                                         \
    }

// Adds `offset` to each byte, for instructions that take one operand without a sign.
GGML_ND_I_INTEGERS static inline void ggml_nd_i_read_blocks(
        struct ggml_nd_i_blocks to, enum ggml_type type, const uint8_t * from, int64_t count, uint8_t offset) {
    GGML_ND_I_READ_BLOCKS(Q8_0, 32, 34)
    GGML_ND_I_READ_BLOCKS(Q4_0, 32, 18)
    GGML_ND_I_READ_BLOCKS(Q4_1, 32, 20)
    GGML_ND_I_READ_BLOCKS(Q5_0, 32, 22)
    GGML_ND_I_READ_BLOCKS(Q5_1, 32, 24)
    GGML_ND_I_READ_BLOCKS(Q2_K, 256, 84)
    GGML_ND_I_READ_BLOCKS(Q3_K, 256, 110)
    GGML_ND_I_READ_BLOCKS(Q4_K, 256, 144)
    GGML_ND_I_READ_BLOCKS(Q5_K, 256, 176)
    GGML_ND_I_READ_BLOCKS(Q6_K, 256, 210)
}

#endif
