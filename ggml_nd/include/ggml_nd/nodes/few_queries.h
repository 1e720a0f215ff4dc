//
// flash_attn_ext for the few queries of one new token, which rounds differently from ggml
//
// Panels would cost more than they save, so the keys and values are read as they lie. Heads that share them take turns
// on a chunk that stays in the first cache.
//

#ifdef GGML_ND_I_HAS_STEPS

#define GGML_ND_I_FEW_KEYS      96
#define GGML_ND_I_SHARING_ROWS  8

#if defined(__aarch64__)
#    define GGML_ND_I_HALVES_128(at) vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *) (at))))
#else
#    define GGML_ND_I_HALVES_128(at) ggml_nd_i_zeros_128()  // never run, as such a CPU has no fast products
#endif
#define GGML_ND_I_HALVES_256(at) GGML_ND_I_LOAD_f16_256(at)
#define GGML_ND_I_HALVES_512(at) GGML_ND_I_LOAD_f16_512(at)

#define GGML_ND_I_DEFINE_FEW_QUERIES(TARGET, bits)                                                                \
    TARGET GGML_ND_I_INLINE ggml_nd_i_f##bits ggml_nd_i_load_any_##bits(const char * row, int64_t i, bool is_half) { \
        if (is_half) {                                                                                            \
            return GGML_ND_I_HALVES_##bits(row + 2*i);                                                            \
        }                                                                                                         \
        return *(const ggml_nd_i_f##bits *) (const void *) (row + 4*i);                                           \
    }                                                                                                             \
    /* A vector's worth of keys at a time, whose sums come from one transposed square. */                         \
    TARGET GGML_ND_I_INLINE void ggml_nd_i_score_keys_##bits(float * scores, const float * query, struct ggml_nd_i_matrix keys, \
            int64_t count, int64_t size, int64_t ahead, bool is_half) {                                           \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        for (int64_t first = 0; first < count; first += lanes) {                                                  \
            vector square[lanes];                                                                                 \
            GGML_ND_I_FOR(r, lanes) { square[r] = GGML_ND_I_ALL(0.0f); }                                          \
            for (int64_t i = 0; i < size; i += lanes) {                                                           \
                const char * row = keys.data + first*keys.stride;                                                 \
                GGML_ND_I_FOR(r, lanes) {                                                                         \
                    GGML_ND_I_PREFETCH(row + (is_half ? 2 : 4)*i, ahead);                                         \
                    square[r] = GGML_ND_I_FMA_##bits(*(const vector *) (query + i), ggml_nd_i_load_any_##bits(row, i, is_half), square[r]); \
                    row += first + r + 1 < count ? keys.stride : 0;                                               \
                }                                                                                                 \
            }                                                                                                     \
            ggml_nd_i_turn_square_##bits(square);                                                                 \
            GGML_ND_I_FOR(r, lanes - 1) { square[0] += square[r + 1]; }                                           \
            *(vector *) (scores + first) = square[0];                                                             \
        }                                                                                                         \
    }                                                                                                             \
    /* A value without weight is not read, since that of a hidden key may be anything. */                         \
    TARGET GGML_ND_I_INLINE void ggml_nd_i_add_values_##bits(float * y, float factor, const float * weights,      \
            struct ggml_nd_i_matrix values, int64_t count, int64_t first, int vectors, int64_t ahead, bool is_half) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        vector sums[4];                                                                                           \
        GGML_ND_I_FOR(v, vectors) { sums[v] = *(const vector *) (y + first + v*lanes)*factor; }                   \
        for (int64_t key = 0; key < count; key++) {                                                               \
            const char * row = values.data + key*values.stride;                                                   \
            if (ggml_nd_i_bits(weights[key]) != 0) {                                                              \
                GGML_ND_I_FOR(v, vectors) {                                                                       \
                    GGML_ND_I_PREFETCH(row + (is_half ? 2 : 4)*(first + v*lanes), ahead);                         \
                    sums[v] = GGML_ND_I_FMA_##bits(GGML_ND_I_ALL(weights[key]), ggml_nd_i_load_any_##bits(row, first + v*lanes, is_half), sums[v]); \
                }                                                                                                 \
            }                                                                                                     \
        }                                                                                                         \
        GGML_ND_I_FOR(v, vectors) { *(vector *) (y + first + v*lanes) = sums[v]; }                                \
    }                                                                                                             \
    TARGET GGML_ND_I_INLINE void ggml_nd_i_attend_as_##bits(const struct ggml_nd_i_head * h, int64_t count, bool is_half) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        float scores[GGML_ND_I_FEW_KEYS], room[GGML_ND_I_FEW_KEYS];                                               \
        ggml_nd_i_score_keys_##bits(scores, h->queries.data, h->keys, count, h->key_size, GGML_ND_I_FEW_KEYS*h->keys.stride, is_half); \
        const float * added = h->hides ? ggml_nd_i_floats_of(h->mask, 1, count, room).data : NULL;                \
        const float factor = ggml_nd_i_weigh_##bits(scores, added, h->hides, count, h->scale, h->tallies);        \
        for (int64_t i = 0, ahead = GGML_ND_I_FEW_KEYS*h->values.stride; i < h->value_size; i += h->value_size - i >= 4*lanes ? 4*lanes : lanes) { \
            h->value_size - i >= 4*lanes ? ggml_nd_i_add_values_##bits(h->y.data, factor, scores, h->values, count, i, 4, ahead, is_half) \
                                         : ggml_nd_i_add_values_##bits(h->y.data, factor, scores, h->values, count, i, 1, ahead, is_half); \
        }                                                                                                         \
    }                                                                                                             \
    TARGET static inline void ggml_nd_i_attend_one_##bits(const struct ggml_nd_i_head * h, int64_t count) {       \
        h->keys.type == GGML_TYPE_F16 ? ggml_nd_i_attend_as_##bits(h, count, true) : ggml_nd_i_attend_as_##bits(h, count, false); \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_FEW_QUERIES)

GGML_ND_I_KERNEL(few_queries) {
    const int64_t keys = dst->src[1]->ne[1], end = ggml_nd_i_share(ggml_nrows(dst), ith + 1, nth);
    struct ggml_nd_i_head  heads[GGML_ND_I_SHARING_ROWS];
    struct ggml_nd_i_tally tallies[GGML_ND_I_SHARING_ROWS];
    for (int64_t at = ggml_nd_i_share(ggml_nrows(dst), ith, nth), count; at < end; at += count) {
        count = ggml_nd_i_min(GGML_ND_I_SHARING_ROWS, end - at);
        for (int64_t k = 0; k < count; k++) {
            memset(&heads[k], 0, sizeof(heads[k]));
            ggml_nd_i_choose_queries(&heads[k], dst, at + k);
            memset(heads[k].y.data, 0, (size_t) dst->ne[0]*sizeof(float));
            heads[k].tallies = &tallies[k];
            tallies[k].most  = -INFINITY;
            tallies[k].sum   = 0;
        }
        for (int64_t start = 0; start < keys; start += GGML_ND_I_FEW_KEYS) {
            const int64_t length = ggml_nd_i_min(GGML_ND_I_FEW_KEYS, keys - start);
            for (struct ggml_nd_i_head * h = heads; h < heads + count; h++) {
                if (start > 0) {
                    h->keys.data   += GGML_ND_I_FEW_KEYS*h->keys.stride;
                    h->values.data += GGML_ND_I_FEW_KEYS*h->values.stride;
                    h->mask.data    = h->hides ? h->mask.data + 2*GGML_ND_I_FEW_KEYS : NULL;
                }
                if (!h->hides || ggml_nd_i_visible(h->mask, 1, length).begin < length) {
                    GGML_ND_I_WIDEST(ggml_nd_i_attend_one)(h, length);
                }
            }
        }
        for (int64_t k = 0; k < count; k++) {
            GGML_ND_I_WIDEST(ggml_nd_i_scale_row)(heads[k].y.data, heads[k].y.data, dst->ne[0], tallies[k].sum == 0 ? 0 : 1/tallies[k].sum);
        }
    }
    GGML_UNUSED(userdata);
}

#endif

static inline ggml_custom_op_t ggml_nd_i_for_attention(const struct ggml_tensor * node) {
    if (!ggml_nd_i_has_fast_products() || !ggml_nd_i_is_plain_attention(node)) {
        return NULL;
    }
#ifdef GGML_ND_I_HAS_STEPS
    const struct ggml_tensor * k = node->src[1], * v = node->src[2];
    const int64_t lanes = GGML_ND_I_WIDEST(ggml_nd_i_lanes);
    if (node->src[0]->ne[1] < 8 && k->type == v->type && k->ne[0] % lanes == 0 && v->ne[0] % lanes == 0) {
        return ggml_nd_i_few_queries;
    }
#endif
    return node->src[0]->ne[1] >= 4 ? ggml_nd_i_attention : NULL;
}
