//
// Rounding f32 to f16, to the nearest and ties to even
//
// A NaN becomes quiet. ggml keeps the top of its payload where it converts with the CPU's instruction, and drops it
// where it does not, so the caller says which.
//

#define GGML_ND_I_HALF_STEP 16  // counts are multiples of this

static inline uint32_t ggml_nd_i_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof(bits));
    return bits;
}

// By its bits, which -ffast-math leaves alone.
static inline bool ggml_nd_i_is_finite(float value) {
    return (ggml_nd_i_bits(value) & 0x7f800000) != 0x7f800000;
}

// Without branches, so that compilers can vectorize a loop of it.
static inline uint16_t ggml_nd_i_to_half(uint32_t bits, uint32_t payload_mask) {
    const uint32_t size = bits & 0x7fffffff;
    float value;
    memcpy(&value, &size, sizeof(value));
    // A subnormal f16 counts steps of 2^-24, as the last bits of a float near 0.5 do.
    const uint32_t subnormal = ggml_nd_i_bits(value + 0.5f) - 0x3f000000;
    const uint32_t normal    = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t is_tiny   = 0 - (uint32_t) ((int32_t) size < (127 - 14) << 23);
    const uint32_t is_huge   = 0 - (uint32_t) ((int32_t) size >= (127 + 16) << 23);
    const uint32_t is_nan    = 0 - (uint32_t) ((int32_t) size > 0x7f800000);
    return (uint16_t) ((bits >> 16 & 0x8000) | (subnormal & is_tiny) | (normal & ~(is_tiny | is_huge)) | (0x7c00 & is_huge) |
                       ((0x200 | (size >> 13 & payload_mask)) & is_nan));
}

#ifdef GGML_ND_I_AVX2
GGML_ND_I_AVX2 static inline void ggml_nd_i_to_halves_avx2(char * data, int64_t count, bool keeps_payload) {
    const __m256 dropped = _mm256_castsi256_ps(_mm256_set1_epi32(keeps_payload ? 0 : 0x3fe000));
    for (int64_t i = 0; i < count; i += 8) {
        const __m256 x = _mm256_loadu_ps((const float *) (const void *) (data + 4*i));
        // Setting a bit that f16 has no room for keeps it a NaN.
        const __m256 is_nan = _mm256_cmp_ps(x, x, _CMP_UNORD_Q), low_bit = _mm256_castsi256_ps(_mm256_set1_epi32(1));
        const __m256 y = _mm256_or_ps(_mm256_andnot_ps(_mm256_and_ps(is_nan, dropped), x), _mm256_and_ps(is_nan, low_bit));
        _mm_storeu_si128((__m128i *) (void *) (data + 2*i), _mm256_cvtps_ph(y, _MM_FROUND_TO_NEAREST_INT));
    }
}
#endif

// In place: the halves end up at the start.
static inline void ggml_nd_i_to_halves(char * data, int64_t count, bool keeps_payload) {
#ifdef GGML_ND_I_AVX2
    if (GGML_ND_I_HAS_AVX2) {
        ggml_nd_i_to_halves_avx2(data, count, keeps_payload);
        return;
    }
#endif
    for (int64_t i = 0; i < count; i += GGML_ND_I_HALF_STEP) {
        uint32_t floats[GGML_ND_I_HALF_STEP];
        uint16_t halves[GGML_ND_I_HALF_STEP];
        memcpy(floats, data + 4*i, sizeof(floats));
        for (int k = 0; k < GGML_ND_I_HALF_STEP; k++) {
            halves[k] = ggml_nd_i_to_half(floats[k], keeps_payload ? 0x1ff : 0);
        }
        memcpy(data + 2*i, halves, sizeof(halves));
    }
}
