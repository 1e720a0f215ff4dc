//
// flash_attn_ext, which rounds differently from ggml
//
// For a block of queries whose scores stay in the cache: product.h, soft_max.h, and product.h again. Keys that a mask
// hides from the whole block, at either end, are left out.
//

#define GGML_ND_I_FEWEST_KEYS 32

#if defined(GGML_ND_I_AVX2) && defined(__OPTIMIZE__)

#define GGML_ND_I_SCORES (1 << 17)  // in a block
#define GGML_ND_I_HIDDEN 0xfc00     // minus infinity in f16

// Some rows of one matrix of x.
static inline struct ggml_tensor ggml_nd_i_matrix(const struct ggml_tensor * x, char * data, int64_t rows, size_t stride) {
    struct ggml_tensor matrix = *x;
    matrix.data  = data;
    matrix.ne[1] = rows;
    matrix.nb[1] = stride;
    matrix.ne[2] = matrix.ne[3] = 1;
    return matrix;
}

static inline const uint16_t * ggml_nd_i_mask_row(const struct ggml_tensor * mask, int64_t query, int64_t head, int64_t i3) {
    return (const uint16_t *) (const void *) ggml_nd_i_at(mask, query, head % mask->ne[2], i3 % mask->ne[3]);
}

// Widens [*from, *to) to hold each key that this row of a mask leaves visible.
static inline void ggml_nd_i_add_visible(const uint16_t * row, int64_t keys, int64_t * from, int64_t * to) {
    int64_t first = 0, end = keys;
    while (first < *from && row[first] == GGML_ND_I_HIDDEN) {
        first++;
    }
    while (end > *to && row[end - 1] == GGML_ND_I_HIDDEN) {
        end--;
    }
    *from = first;
    *to   = end;
}

// Scales a row of scores and adds the mask. As in ggml, a hidden score is minus infinity whatever it was.
GGML_ND_I_AVX2 static inline void ggml_nd_i_add_mask(float * scores, const uint16_t * row, int64_t keys, float scale) {
    const float hidden = ggml_fp16_to_fp32(GGML_ND_I_HIDDEN);
    int64_t i = 0;
    for (; i + 8 <= keys; i += 8) {
        const __m256 added = GGML_ND_I_LOAD_f16_256(row + i);
        const __m256 sum   = _mm256_fmadd_ps(_mm256_loadu_ps(scores + i), _mm256_set1_ps(scale), added);
        _mm256_storeu_ps(scores + i, _mm256_blendv_ps(sum, added, _mm256_cmp_ps(added, _mm256_set1_ps(hidden), _CMP_EQ_OQ)));
    }
    for (; i < keys; i++) {
        scores[i] = row[i] == GGML_ND_I_HIDDEN ? hidden : scores[i]*scale + ggml_fp16_to_fp32(row[i]);
    }
}

GGML_ND_I_KERNEL(attention) {
    const struct ggml_tensor * q = dst->src[0], * k = dst->src[1], * v = dst->src[2], * mask = dst->src[3];
    const int64_t queries = q->ne[1], keys = k->ne[1], total = ggml_nrows(q), end = ggml_nd_i_share(total, ith + 1, nth);
    const int64_t block = ggml_nd_i_ceil_div(queries, ggml_nd_i_ceil_div(queries, ggml_nd_i_max(mask ? 0 : GGML_ND_I_SCORES/keys, 96)));
    const size_t  stride = (size_t) (ggml_nd_i_ceil_div(keys, 16) | 1)*GGML_ND_I_LINE;  // odd, to use every set of the cache
    char * memory = (char *) malloc((size_t) block*stride + GGML_ND_I_LINE);
    GGML_ASSERT(memory && "ggml_nd: out of memory");
    for (int64_t at = ggml_nd_i_share(total, ith, nth), count; at < end; at += count) {
        const int64_t first = at % queries, head = at/queries % q->ne[2], i3 = at/queries/q->ne[2];
        count = ggml_nd_i_min(block, ggml_nd_i_min(queries - first, end - at));
        int64_t from = mask ? keys : 0, to = mask ? 0 : keys;
        for (int64_t i = 0; mask && i < count; i++) {
            ggml_nd_i_add_visible(ggml_nd_i_mask_row(mask, first + i, head, i3), keys, &from, &to);
        }
        from = ggml_nd_i_min(from, keys - GGML_ND_I_FEWEST_KEYS);
        const int64_t seen = ggml_nd_i_max(to - from, GGML_ND_I_FEWEST_KEYS);

        struct ggml_tensor some_q = ggml_nd_i_matrix(q, ggml_nd_i_at(q, first, head, i3), count, q->nb[1]);
        struct ggml_tensor some_k = ggml_nd_i_matrix(
            k, ggml_nd_i_at(k, from, head/(q->ne[2]/k->ne[2]), i3/(q->ne[3]/k->ne[3])), seen, k->nb[1]);
        struct ggml_tensor turned_v = ggml_nd_i_matrix(
            v, ggml_nd_i_at(v, from, head/(q->ne[2]/v->ne[2]), i3/(q->ne[3]/v->ne[3])), v->ne[0], v->nb[0]);
        struct ggml_tensor scores = ggml_nd_i_matrix(dst, memory + GGML_ND_I_LINE - (uintptr_t) memory % GGML_ND_I_LINE, count, stride);
        struct ggml_tensor result = ggml_nd_i_matrix(dst, ggml_nd_i_at(dst, head, first, i3), count, dst->nb[2]);
        turned_v.ne[0] = scores.ne[0] = seen;
        turned_v.nb[0] = v->nb[1];

        scores.src[0] = &some_k;
        scores.src[1] = &some_q;
        ggml_nd_i_product(&scores, 0, 1, NULL);
        for (int64_t i = 0; mask && i < count; i++) {
            const uint16_t * row = ggml_nd_i_mask_row(mask, first + i, head, i3) + from;
            ggml_nd_i_add_mask(ggml_nd_i_row(&scores, i, 0, 0), row, seen, ggml_nd_i_float_param(dst, 0));
        }
        const float scale = mask ? 1.0f : ggml_nd_i_float_param(dst, 0);
        memcpy((void *) ggml_nd_i_params(&scores), &scale, sizeof(scale));
        scores.src[0] = &scores;
        scores.src[1] = NULL;
        GGML_ND_I_WIDEST(ggml_nd_i_soft_max)(&scores, 0, 1, NULL);
        result.src[0] = &turned_v;
        result.src[1] = &scores;
        ggml_nd_i_product(&result, 0, 1, NULL);
        for (int64_t i = 0; mask && i < count; i++) {  // ggml gives 0 for a query that sees no key
            const uint16_t * row = ggml_nd_i_mask_row(mask, first + i, head, i3) + from;
            int64_t hidden = 0;
            while (hidden < seen && row[hidden] == GGML_ND_I_HIDDEN) {
                hidden++;
            }
            if (hidden == seen) {
                memset(ggml_nd_i_row(&result, i, 0, 0), 0, (size_t) dst->ne[0]*sizeof(float));
            }
        }
    }
    free(memory);
    GGML_UNUSED(userdata);
}

#endif

static inline ggml_custom_op_t ggml_nd_i_for_attention(const struct ggml_tensor * node) {
    const struct ggml_tensor * q = node->src[0], * k = node->src[1], * v = node->src[2];
    const int32_t * params = node->op_params;  // scale, ALiBi, a cap on the scores, and the least precision
    const struct ggml_tensor * mask = node->src[3];
    const bool has_plain_mask = !mask || (mask->type == GGML_TYPE_F16 && ggml_is_contiguous(mask) && mask->ne[0] == k->ne[1] &&
                                          mask->ne[1] >= q->ne[1]);
    const bool is_plain = has_plain_mask && !node->src[4] && params[1] == 0 && params[2] == 0 && !ggml_nd_i_has_params_from(node, 4);
    if (!GGML_ND_I_IS_STRICT || !is_plain || !ggml_nd_i_has_f32_rows(q) || !ggml_nd_i_has_float_rows(k) || !ggml_nd_i_has_float_rows(v) ||
        ggml_is_empty(k) || v->ne[1] != k->ne[1] || q->ne[2] % v->ne[2] != 0 || q->ne[1] < 24 || k->ne[1] < GGML_ND_I_FEWEST_KEYS ||
        k->ne[1] > GGML_ND_I_LONGEST_SOFT_MAX) {
        return NULL;
    }
#if defined(GGML_ND_I_AVX2) && defined(__OPTIMIZE__)
    return GGML_ND_I_HAS_AVX2 ? ggml_nd_i_attention : NULL;
#else
    return NULL;
#endif
}
