//
// flash_attn_ext without a mask, which rounds differently from ggml
//
// For a block of queries whose scores stay in the cache: product.h, soft_max.h, and product.h again.
//

#if defined(GGML_ND_I_AVX2) && defined(__OPTIMIZE__)

#define GGML_ND_I_SCORES (1 << 17)  // in a block

// Some rows of one matrix of x.
static inline struct ggml_tensor ggml_nd_i_matrix(const struct ggml_tensor * x, char * data, int64_t rows, size_t stride) {
    struct ggml_tensor matrix = *x;
    matrix.data  = data;
    matrix.ne[1] = rows;
    matrix.nb[1] = stride;
    matrix.ne[2] = matrix.ne[3] = 1;
    return matrix;
}

GGML_ND_I_KERNEL(attention) {
    const struct ggml_tensor * q = dst->src[0], * k = dst->src[1], * v = dst->src[2];
    const int64_t queries = q->ne[1], keys = k->ne[1], total = ggml_nrows(q), end = ggml_nd_i_share(total, ith + 1, nth);
    const int64_t block = ggml_nd_i_ceil_div(queries, ggml_nd_i_ceil_div(queries, ggml_nd_i_max(GGML_ND_I_SCORES/keys, 96)));
    const size_t  stride = (size_t) (ggml_nd_i_ceil_div(keys, 16) | 1)*GGML_ND_I_LINE;  // odd, to use every set of the cache
    char * memory = (char *) malloc((size_t) block*stride + GGML_ND_I_LINE);
    GGML_ASSERT(memory && "ggml_nd: out of memory");
    for (int64_t at = ggml_nd_i_share(total, ith, nth), count; at < end; at += count) {
        const int64_t first = at % queries, head = at/queries % q->ne[2], i3 = at/queries/q->ne[2];
        count = ggml_nd_i_min(block, ggml_nd_i_min(queries - first, end - at));
        struct ggml_tensor some_q = ggml_nd_i_matrix(q, ggml_nd_i_at(q, first, head, i3), count, q->nb[1]);
        struct ggml_tensor some_k = ggml_nd_i_matrix(
            k, ggml_nd_i_at(k, 0, head/(q->ne[2]/k->ne[2]), i3/(q->ne[3]/k->ne[3])), keys, k->nb[1]);
        struct ggml_tensor turned_v = ggml_nd_i_matrix(
            v, ggml_nd_i_at(v, 0, head/(q->ne[2]/v->ne[2]), i3/(q->ne[3]/v->ne[3])), v->ne[0], v->nb[0]);
        struct ggml_tensor scores = ggml_nd_i_matrix(dst, memory + GGML_ND_I_LINE - (uintptr_t) memory % GGML_ND_I_LINE, count, stride);
        struct ggml_tensor result = ggml_nd_i_matrix(dst, ggml_nd_i_at(dst, head, first, i3), count, dst->nb[2]);
        turned_v.ne[0] = scores.ne[0] = keys;
        turned_v.nb[0] = v->nb[1];

        scores.src[0] = &some_k;
        scores.src[1] = &some_q;
        ggml_nd_i_product(&scores, 0, 1, NULL);
        scores.src[0] = &scores;  // and its first parameter is still the scale
        scores.src[1] = NULL;
        GGML_ND_I_WIDEST(ggml_nd_i_soft_max)(&scores, 0, 1, NULL);
        result.src[0] = &turned_v;
        result.src[1] = &scores;
        ggml_nd_i_product(&result, 0, 1, NULL);
    }
    free(memory);
    GGML_UNUSED(userdata);
}

#endif

static inline ggml_custom_op_t ggml_nd_i_for_attention(const struct ggml_tensor * node) {
    const struct ggml_tensor * q = node->src[0], * k = node->src[1], * v = node->src[2];
    const int32_t * params = node->op_params;  // scale, ALiBi, a cap on the scores, and the least precision
    const bool is_plain = !node->src[3] && !node->src[4] && params[1] == 0 && params[2] == 0 && !ggml_nd_i_has_params_from(node, 4);
    if (!GGML_ND_I_IS_STRICT || !is_plain || !ggml_nd_i_has_f32_rows(q) || !ggml_nd_i_has_float_rows(k) || !ggml_nd_i_has_float_rows(v) ||
        ggml_is_empty(k) || v->ne[1] != k->ne[1] || q->ne[2] % v->ne[2] != 0 || q->ne[1] < 24 || k->ne[1] < 32 ||
        k->ne[1] > GGML_ND_I_LONGEST_SOFT_MAX) {
        return NULL;
    }
#if defined(GGML_ND_I_AVX2) && defined(__OPTIMIZE__)
    return GGML_ND_I_HAS_AVX2 ? ggml_nd_i_attention : NULL;
#else
    return NULL;
#endif
}
