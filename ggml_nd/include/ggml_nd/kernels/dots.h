//
// mul_mat of f16 or f32, with the sums of ggml's dot product
//
// Unless it is built with GGML_LLAMAFILE, ggml makes a matrix product of separate dot products, each of which loads and
// converts both of its rows. On x86 a dot product deals its vectors out to four running sums, adds those in a fixed
// tree, and adds what is left of an f16 row in a double. Here a tile of products shares the loads, and takes the four
// sums in four passes. Each number thus comes from the same operations in the same order.
//
// ggml 1.0 has a second order for f16, which we call `paired`: its trees differ, and whole vectors that are left over
// join the first sum.
//

#if defined(GGML_ND_I_AVX2) && defined(__OPTIMIZE__)
#define GGML_ND_I_HAS_DOTS

#define GGML_ND_I_DOT_ROWS    4          // of a, in a tile
#define GGML_ND_I_DOT_COLUMNS 6          // rows of b, in the widest tile
#define GGML_ND_I_DOT_CHUNK   2048       // bytes of each row, which stay in the first cache through the four passes
#define GGML_ND_I_DOT_BLOCK   (1 << 18)  // bytes of a, which stay in the second cache while b goes by

struct ggml_nd_i_dots {
    const char * a[GGML_ND_I_DOT_ROWS], * b[GGML_ND_I_DOT_COLUMNS];
    bool         is_paired;
    int64_t      length;
    int64_t      ahead;  // from b to a row that is needed soon
    float        sums[GGML_ND_I_DOT_COLUMNS][GGML_ND_I_DOT_ROWS];
};

#define GGML_ND_I_LOAD_f32_256(p) _mm256_loadu_ps((const float *) (const void *) (p))
#define GGML_ND_I_LOAD_f32_512(p) _mm512_loadu_ps((const float *) (const void *) (p))
#define GGML_ND_I_LOAD_f16_256(p) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *) (const void *) (p)))
#define GGML_ND_I_LOAD_f16_512(p) _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i *) (const void *) (p)))

// The sum of the lanes of each of four vectors.
GGML_ND_I_AVX2 GGML_ND_I_INLINE __m128 ggml_nd_i_add_lanes_256(const __m256 * v, bool is_paired) {
    __m128 half[4];
    GGML_ND_I_FOR(i, 4) {
        half[i] = _mm256_castps256_ps128(v[i]) + _mm256_extractf128_ps(v[i], 1);
        half[i] = is_paired ? _mm_shuffle_ps(half[i], half[i], 0xd8) : half[i];
    }
    return _mm_hadd_ps(_mm_hadd_ps(half[0], half[1]), _mm_hadd_ps(half[2], half[3]));
}

#ifdef GGML_ND_I_AVX512
GGML_ND_I_AVX512 GGML_ND_I_INLINE __m128 ggml_nd_i_add_lanes_512(const __m512 * v, bool is_paired) {
    GGML_UNUSED(is_paired);
#define GGML_ND_I_FOLD(a, b, low, high) \
    (_mm512_maskz_shuffle_f32x4(0xffff, a, b, low) + _mm512_maskz_shuffle_f32x4(0xffff, a, b, high))
    const __m512 first = GGML_ND_I_FOLD(v[0], v[1], 0x44, 0xee), second = GGML_ND_I_FOLD(v[2], v[3], 0x44, 0xee);
    __m512 sums = GGML_ND_I_FOLD(first, second, 0x88, 0xdd);
    sums += _mm512_maskz_permute_ps(0xffff, sums, 0x4e);
    sums += _mm512_maskz_permute_ps(0xffff, sums, 0xb1);
    return _mm512_maskz_extractf32x4_ps(0xf, _mm512_maskz_compress_ps(0x1111, sums), 0);
}
#endif

// The product of two halves is exact, in a float as in a double.
GGML_ND_I_AVX2 static inline void ggml_nd_i_add_leftovers(struct ggml_nd_i_dots * t, int columns, int64_t first) {
    const int64_t count = t->length - first;
    __m256d a[64];
    for (int64_t k = 0; k < count; k++) {
        short halves[GGML_ND_I_DOT_ROWS];
        GGML_ND_I_FOR(i, GGML_ND_I_DOT_ROWS) { memcpy(&halves[i], t->a[i] + 2*(first + k), 2); }
        a[k] = _mm256_cvtps_pd(_mm_cvtph_ps(_mm_setr_epi16(halves[0], halves[1], halves[2], halves[3], 0, 0, 0, 0)));
    }
    double  b[GGML_ND_I_DOT_COLUMNS][64];
    __m256d sums[GGML_ND_I_DOT_COLUMNS];
    GGML_ND_I_FOR(j, GGML_ND_I_DOT_COLUMNS) {
        // In fours that end with the row, so the first may start early.
        const char * end = t->b[j % columns] + 2*t->length;
        for (int64_t back = 4; back < count + 4; back += 4) {
            const __m128i halves = _mm_loadl_epi64((const __m128i *) (const void *) (end - 2*back));
            _mm256_storeu_pd(&b[j][64 - back], _mm256_cvtps_pd(_mm_cvtph_ps(halves)));
        }
        sums[j] = _mm256_cvtps_pd(_mm_loadu_ps(t->sums[j % columns]));
    }
    for (int64_t k = 0; k < count; k++) {
        GGML_ND_I_FOR(j, GGML_ND_I_DOT_COLUMNS) { sums[j] = _mm256_fmadd_pd(a[k], _mm256_set1_pd(b[j][64 - count + k]), sums[j]); }
    }
    GGML_ND_I_FOR(j, GGML_ND_I_DOT_COLUMNS) { _mm_storeu_ps(t->sums[j], _mm256_cvtpd_ps(sums[j])); }
}

#define GGML_ND_I_EACH_DOT(columns) GGML_ND_I_FOR(j, columns) GGML_ND_I_FOR(i, GGML_ND_I_DOT_ROWS)

#define GGML_ND_I_ADD_PRODUCTS(bits, columns, type, at)                                                           \
    __m##bits b[columns];                                                                                         \
    GGML_ND_I_FOR(j, columns) { b[j] = GGML_ND_I_LOAD_##type##_##bits(t->b[j] + at); }                            \
    GGML_ND_I_FOR(i, GGML_ND_I_DOT_ROWS) {                                                                        \
        __m##bits a = GGML_ND_I_LOAD_##type##_##bits(t->a[i] + at);                                               \
        __asm__("" : "+v"(a));  /* loaded once, not by each product */                                            \
        GGML_ND_I_FOR(j, columns) { sum[j][i] = _mm##bits##_fmadd_ps(a, b[j], sum[j][i]); }                       \
    }

#define GGML_ND_I_DEFINE_DOTS(TARGET, bits, columns, type, unit)                                                  \
    TARGET static inline void ggml_nd_i_dots_##type##_##bits(struct ggml_nd_i_dots * t) {                         \
        const int64_t vector = bits/32*unit, step = 4*vector, bytes = t->length*unit/step*step;                   \
        const int64_t in_vectors = t->is_paired ? t->length*unit/vector*vector : bytes;                           \
        __m##bits passes[4][columns][GGML_ND_I_DOT_ROWS], sum[columns][GGML_ND_I_DOT_ROWS];                       \
        for (int64_t begin = 0, end; begin < bytes; begin = end) {                                                \
            end = bytes - begin < GGML_ND_I_DOT_CHUNK*3/2 ? bytes : begin + GGML_ND_I_DOT_CHUNK;                  \
            for (int pass = 3; pass >= 0; pass--) {                                                               \
                GGML_ND_I_EACH_DOT(columns) { sum[j][i] = begin ? passes[pass][j][i] : _mm##bits##_setzero_ps(); }\
                const int64_t stop = pass == 0 && end == bytes ? in_vectors : end;                                \
                for (int64_t at = begin + pass*vector; at < stop; at += at < bytes ? step : vector) {             \
                    GGML_ND_I_PREFETCH(t->b[0] + at, t->ahead);                                                   \
                    GGML_ND_I_ADD_PRODUCTS(bits, columns, type, at)                                               \
                }                                                                                                 \
                GGML_ND_I_EACH_DOT(columns) { passes[pass][j][i] = sum[j][i]; }                                   \
            }                                                                                                     \
        }                                                                                                         \
        const int partner = t->is_paired ? 1 : 2;                                                                 \
        GGML_ND_I_EACH_DOT(columns) {                                                                             \
            sum[j][i] = (passes[0][j][i] + passes[partner][j][i]) + (passes[3 - partner][j][i] + passes[3][j][i]);\
        }                                                                                                         \
        GGML_ND_I_FOR(j, columns) { _mm_storeu_ps(t->sums[j], ggml_nd_i_add_lanes_##bits(sum[j], t->is_paired)); }\
        if (unit == 2 && in_vectors < t->length*unit) {                                                           \
            ggml_nd_i_add_leftovers(t, columns, in_vectors/unit);                                                 \
        }                                                                                                         \
    }

#define GGML_ND_I_DEFINE_MUL_MAT(name, tile, columns, is_paired)                                                  \
    GGML_ND_I_KERNEL(name) {                                                                                      \
        const struct ggml_nd_i_tiler tiler = { ggml_nd_i_dots_##tile, columns, is_paired };                       \
        ggml_nd_i_dots_share(dst, tiler, ith, nth);                                                               \
        GGML_UNUSED(userdata);                                                                                    \
    }

struct ggml_nd_i_tiler {
    void (*tile)(struct ggml_nd_i_dots *);
    int  columns;
    bool is_paired;
};

// The products of rows [rows.begin, rows.end) of one matrix of a. A tile at an edge repeats the last row.
static inline void ggml_nd_i_dots_block(struct ggml_tensor * dst, struct ggml_nd_i_tiler tiler, struct ggml_nd_i_range rows, int64_t batch) {
    const int columns = tiler.columns;
    const struct ggml_tensor * a = dst->src[0], * b = dst->src[1];
    const int64_t i2 = batch % dst->ne[2], i3 = batch/dst->ne[2];
    const char * matrix = ggml_nd_i_at(a, 0, i2/(b->ne[2]/a->ne[2]), i3/(b->ne[3]/a->ne[3]));
    struct ggml_nd_i_dots t;
    t.length    = a->ne[0];
    t.is_paired = tiler.is_paired;
    for (int64_t column = 0; column < dst->ne[1]; column += columns) {
        for (int j = 0; j < columns; j++) {
            t.b[j] = ggml_nd_i_at(b, ggml_nd_i_min(column + j, dst->ne[1] - 1), i2, i3);
        }
        for (int64_t row = rows.begin, turn = 0; row < rows.end; row += GGML_ND_I_DOT_ROWS, turn++) {
            for (int i = 0; i < GGML_ND_I_DOT_ROWS; i++) {
                t.a[i] = matrix + ggml_nd_i_min(row + i, rows.end - 1)*(int64_t) a->nb[1];
            }
            t.ahead = turn < columns ? (columns + turn)*(int64_t) b->nb[1] : 0;
            tiler.tile(&t);
            for (int j = 0; j < ggml_nd_i_min(columns, dst->ne[1] - column); j++) {
                float * y = ggml_nd_i_row(dst, column + j, i2, i3) + row;
                if (rows.end - row >= GGML_ND_I_DOT_ROWS) {
                    memcpy(y, t.sums[j], sizeof(t.sums[j]));
                } else {
                    memcpy(y, t.sums[j], (size_t) (rows.end - row)*sizeof(float));
                }
            }
        }
    }
}

static inline void ggml_nd_i_dots_share(struct ggml_tensor * dst, struct ggml_nd_i_tiler tiler, int ith, int nth) {
    const int64_t row_bytes = (int64_t) ggml_row_size(dst->src[0]->type, dst->src[0]->ne[0]);
    const int64_t per_block = ggml_nd_i_max(GGML_ND_I_DOT_BLOCK/row_bytes/GGML_ND_I_DOT_ROWS, 4);
    const int64_t per_matrix = ggml_nd_i_ceil_div(dst->ne[0], GGML_ND_I_DOT_ROWS), tiles = per_matrix*dst->ne[2]*dst->ne[3];
    for (int64_t at = ggml_nd_i_share(tiles, ith, nth), end = ggml_nd_i_share(tiles, ith + 1, nth); at < end; ) {
        const int64_t first = at % per_matrix, count = ggml_nd_i_min(per_block, ggml_nd_i_min(per_matrix - first, end - at));
        const struct ggml_nd_i_range rows = {
            first*GGML_ND_I_DOT_ROWS, ggml_nd_i_min((first + count)*GGML_ND_I_DOT_ROWS, dst->ne[0]) };
        ggml_nd_i_dots_block(dst, tiler, rows, at/per_matrix);
        at += count;
    }
}

#define GGML_ND_I_DEFINE_ORDERS(TARGET, bits, columns)                      \
    GGML_ND_I_DEFINE_DOTS(TARGET, bits, columns, f16, 2)                    \
    GGML_ND_I_DEFINE_DOTS(TARGET, bits, columns, f32, 4)                    \
    GGML_ND_I_DEFINE_MUL_MAT(mul_mat_f32_##bits, f32_##bits, columns, false) \
    GGML_ND_I_DEFINE_MUL_MAT(mul_mat_f16_##bits, f16_##bits, columns, false) \
    GGML_ND_I_DEFINE_MUL_MAT(mul_mat_paired_##bits, f16_##bits, columns, true)
#define GGML_ND_I_PICK_ORDER(bits) \
    (type == GGML_TYPE_F32 ? ggml_nd_i_mul_mat_f32_##bits : order & GGML_ND_I_PAIRED ? ggml_nd_i_mul_mat_paired_##bits : ggml_nd_i_mul_mat_f16_##bits)

GGML_ND_I_DEFINE_ORDERS(GGML_ND_I_AVX2, 256, 3)
#ifdef GGML_ND_I_AVX512
GGML_ND_I_DEFINE_ORDERS(GGML_ND_I_AVX512, 512, 6)
#endif

#endif // GGML_ND_I_HAS_DOTS

// An order of sums is one of the widths, and perhaps paired.
enum { GGML_ND_I_PAIRED = 1, GGML_ND_I_256_BITS = 2, GGML_ND_I_512_BITS = 4, GGML_ND_I_ORDERS = 6 };

// The kernel that sums in this order, if this CPU can run it.
static inline ggml_custom_op_t ggml_nd_i_dots_kernel(enum ggml_type type, int order) {
#ifdef GGML_ND_I_HAS_DOTS
    if (order & GGML_ND_I_256_BITS && GGML_ND_I_HAS_AVX2) {
        return GGML_ND_I_PICK_ORDER(256);
    }
#    ifdef GGML_ND_I_AVX512
    if (order & GGML_ND_I_512_BITS && GGML_ND_I_HAS_AVX512) {
        return GGML_ND_I_PICK_ORDER(512);
    }
#    endif
#endif
    GGML_UNUSED(type);
    GGML_UNUSED(order);
    return NULL;
}

// How ggml sums the leftovers of an f32 row is up to its compiler, so there must be none.
static inline bool ggml_nd_i_suits_dots(const struct ggml_tensor * node) {
    const struct ggml_tensor * a = node->src[0], * b = node->src[1];
    const bool has_length = a->type == GGML_TYPE_F16 ? a->ne[0] >= 64 : a->type == GGML_TYPE_F32 && a->ne[0] >= 64 && a->ne[0] % 64 == 0;
    return has_length && a->type == b->type && ggml_nd_i_has_rows(a) && ggml_nd_i_has_rows(b) && ggml_nd_i_has_f32_rows(node) &&
           !ggml_nd_i_has_params_from(node, 1) && node->ne[0] >= 32 && node->ne[1] >= 3;
}
