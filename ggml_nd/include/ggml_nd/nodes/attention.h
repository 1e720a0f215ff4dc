//
// Attention: flash_attn_ext, which here rounds differently from ggml, and ggml_nd_attention
//
// A chunk of keys and values is put in panels, and a few queries at a time go through it: a product, a softmax against
// the largest score so far, and a product again. Keys that a mask hides from all of those queries, at either end of the
// chunk, are left out.
//

#define GGML_ND_I_CHUNK_KEYS 512
#define GGML_ND_I_QUERIES    12
#define GGML_ND_I_HIDDEN     0xfc00  // minus infinity in f16

// A query's largest score so far, and the sum of its weights relative to that.
struct ggml_nd_i_tally {
    float most, sum;
};

#define GGML_ND_I_DEFINE_WEIGHING(TARGET, bits)                                                                   \
    /* Turns scores into weights, and returns the factor on the earlier ones. The row has room for whole vectors. */ \
    TARGET static inline float ggml_nd_i_weigh_##bits(                                                            \
            float * scores, const float * added, bool hides, int64_t count, float scale, struct ggml_nd_i_tally * tally) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        GGML_ND_I_WITH_MASKS(bits);                                                                               \
        const vector hidden = GGML_ND_I_ALL(-INFINITY);                                                           \
        int32_t lanes_on[2*lanes];                                                                                \
        GGML_ND_I_FOR(k, 2*lanes) { lanes_on[k] = k < lanes ? -1 : 0; }                                           \
        vector most = GGML_ND_I_ALL(tally->most), sum = GGML_ND_I_ALL(0.0f);                                      \
        GGML_ND_I_ALONG(count,                                                                                    \
            vector v = ggml_nd_i_load_##bits(scores + i, n)*scale;                                                \
            if (added) {                                                                                          \
                const vector offset = ggml_nd_i_load_##bits(added + i, n);                                        \
                v += offset;                                                                                      \
                if (hides) { v = GGML_ND_I_WHERE(offset == hidden, hidden, v); }                                  \
            }                                                                                                     \
            if (n < lanes) { v = GGML_ND_I_WHERE(*(const mask *) (lanes_on + lanes - n), v, hidden); }            \
            *(vector *) (scores + i) = v;                                                                         \
            most = GGML_ND_I_MAX_##bits(v, most))                                                                 \
        const float before = tally->most, now = ggml_nd_i_largest_lane_##bits(most), top = now == -INFINITY ? 0 : now; \
        for (int64_t i = 0; i < count; i += lanes) {                                                              \
            sum += *(vector *) (scores + i) = ggml_nd_i_weight_##bits(*(vector *) (scores + i) - top);            \
        }                                                                                                         \
        const float factor = before == now ? 1 : before == -INFINITY ? 0 : ggml_nd_i_weight_##bits(GGML_ND_I_ALL(before - top))[0]; \
        tally->most = now;                                                                                        \
        tally->sum  = tally->sum*factor + ggml_nd_i_sum_lanes_##bits(sum);                                        \
        return factor;                                                                                            \
    }

#if GGML_ND_VECTOR_BYTES
GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_WEIGHING)
#endif

// The same for any compiler. One that reorders arithmetic would undo the rounding that the vectors' exponential relies on.
static inline float ggml_nd_i_weigh(float * scores, const float * added, bool hides, int64_t count, float scale, struct ggml_nd_i_tally * tally) {
#if GGML_ND_VECTOR_BYTES
    if (GGML_ND_I_IS_STRICT) {
        return GGML_ND_I_WIDEST(ggml_nd_i_weigh)(scores, added, hides, count, scale, tally);
    }
#endif
    const float before = tally->most = ggml_nd_i_is_finite(tally->most) ? tally->most : -FLT_MAX;
    for (int64_t i = 0; i < count; i++) {
        scores[i]   = hides && added[i] < -FLT_MAX ? added[i] : scores[i]*scale + (added ? added[i] : 0);
        tally->most = scores[i] > tally->most ? scores[i] : tally->most;
    }
    const float top = tally->most, factor = expf(before - top);
    tally->sum *= factor;
    for (int64_t i = 0; i < count; i++) {
        tally->sum += scores[i] = expf(scores[i] - top);
    }
    return factor;
}

#define GGML_ND_I_DEFINE_SCALING(TARGET, bits)                                                                    \
    TARGET static inline void ggml_nd_i_scale_row_##bits(float * to, const float * from, int64_t count, float factor) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        GGML_ND_I_ALONG(count, ggml_nd_i_store_##bits(to + i, ggml_nd_i_load_##bits(from + i, n)*factor, n))      \
    }                                                                                                             \
    TARGET static inline bool ggml_nd_i_are_finite_##bits(const float * x, int64_t count) {                       \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        vector zeros = GGML_ND_I_ALL(0.0f);                                                                       \
        GGML_ND_I_ALONG(count, zeros += ggml_nd_i_load_##bits(x + i, n)*0.0f)                                     \
        return ggml_nd_i_is_finite(ggml_nd_i_sum_lanes_##bits(zeros));                                            \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_SCALING)

// Some queries of one head.
struct ggml_nd_i_head {
    struct ggml_nd_i_matrix  keys, values, mask;  // the mask may have no data
    bool                     hides;               // as in ggml, what an f16 mask hides never counts, not even a NaN
    struct ggml_nd_i_sheet   queries, y, sums, scores;
    int64_t                  key_size, value_size;
    float                    scale;
    float                  * key_panels, * value_panels, * stage;
    struct ggml_nd_i_tally * tallies;
};

// Whether all of the next 16 keys are hidden.
static inline bool ggml_nd_i_hides_sixteen(const char * mask) {
    uint64_t words[4], hidden = GGML_ND_I_HIDDEN*0x0001000100010001u;
    memcpy(words, mask, sizeof(words));
    return !((words[0] ^ hidden) | (words[1] ^ hidden) | (words[2] ^ hidden) | (words[3] ^ hidden));
}

// A range of the `count` keys that holds each one that these rows of a mask leave visible. It starts with a whole vector.
static inline struct ggml_nd_i_range ggml_nd_i_visible(struct ggml_nd_i_matrix mask, int64_t rows, int64_t count) {
    struct ggml_nd_i_range seen = ggml_nd_i_span(count, 0);
    for (const char * row = mask.data; rows-- > 0; row += rows ? mask.stride : 0) {
        int64_t begin = 0, end = count;
        while (begin < seen.begin && begin + 16 <= count && ggml_nd_i_hides_sixteen(row + 2*begin)) {
            begin += 16;
        }
        while (end > seen.end && end >= 16 && ggml_nd_i_hides_sixteen(row + 2*(end - 16))) {
            end -= 16;
        }
        seen = ggml_nd_i_span(ggml_nd_i_min(begin, seen.begin), ggml_nd_i_max(end, seen.end));
    }
    return seen;
}

// The product of `all`, without the rows of the panel whose weight is 0.
static inline void ggml_nd_i_add_weighted_rows(const struct ggml_nd_i_outer * all) {
    struct ggml_nd_i_outer t = *all;
    t.rows = 1;
    for (int64_t row = 0; row < all->rows; row++, t.start.data = t.y.data += t.y.stride) {
        const float * weights = all->x.data + row*all->x.stride;
        for (int64_t key = 0; key < all->depth; key += t.depth + 1) {
            for (t.depth = 0; key + t.depth < all->depth && weights[key + t.depth] != 0; ) {
                t.depth++;
            }
            t.x     = ggml_nd_i_sheet_at(weights + key, 0);
            t.panel = ggml_nd_i_sheet_at(all->panel.data + key*all->panel.stride, all->panel.stride);
            GGML_ND_I_WIDEST(ggml_nd_i_outer)(&t);
        }
    }
}

// `rows` queries from `first` on meet the chunk of `count` keys from `start` on, which lies in the panels. With
// `skips_hidden`, a hidden key's value is not read.
static inline void ggml_nd_i_attend(const struct ggml_nd_i_head * h, int64_t first, int64_t rows, int64_t start, int64_t count, bool skips_hidden) {
    const struct ggml_nd_i_matrix mask = h->mask.data ? ggml_nd_i_corner(h->mask, first, start) : h->mask;
    const struct ggml_nd_i_range seen = h->hides ? ggml_nd_i_visible(mask, rows, count) : ggml_nd_i_span(0, count);
    const int64_t length = seen.end - seen.begin;
    if (length <= 0) {
        return;
    }
    struct ggml_nd_i_outer t = {
        h->scores, { NULL, 0 }, { h->queries.data + first*h->queries.stride, h->queries.stride }, { NULL, 0 }, rows, 0, h->key_size, { 0, 0, 0, 0, 0 }, NULL, NULL };
    for (int64_t key = seen.begin; key < seen.end; key += t.columns, t.y.data += t.columns) {
        t.columns = ggml_nd_i_rest_of_panel(key, seen.end);
        t.panel   = ggml_nd_i_panel_at(h->key_panels, count, h->key_size, key, 0);
        GGML_ND_I_WIDEST(ggml_nd_i_outer)(&t);
    }
    for (int64_t row = 0; row < rows; row++) {
        const float * added = mask.data ? ggml_nd_i_floats_of(ggml_nd_i_corner(mask, row, seen.begin), 1, length, h->stage).data : NULL;
        const float factor = ggml_nd_i_weigh(
            h->scores.data + row*h->scores.stride, added, h->hides, length, h->scale, &h->tallies[first + row]);
        float * sums = h->sums.data + (first + row)*h->sums.stride;
        if (start > 0 && factor != 1) {
            GGML_ND_I_WIDEST(ggml_nd_i_scale_row)(sums, sums, h->value_size, factor);
        }
    }
    t.x     = h->scores;
    t.depth = length;
    for (int64_t column = 0; column < h->value_size; column += t.columns) {
        t.columns = ggml_nd_i_rest_of_panel(column, h->value_size);
        t.panel   = ggml_nd_i_panel_at(h->value_panels, h->value_size, count, column, seen.begin);
        t.y = t.start = ggml_nd_i_sheet_at(h->sums.data + first*h->sums.stride + column, h->sums.stride);
        skips_hidden ? ggml_nd_i_add_weighted_rows(&t) : GGML_ND_I_WIDEST(ggml_nd_i_outer)(&t);
    }
}

static inline void ggml_nd_i_attend_head(const struct ggml_nd_i_head * h, int64_t queries, int64_t keys) {
    const struct ggml_nd_i_tally none = { -INFINITY, 0 };
    const int64_t chunk = ggml_nd_i_even_part(keys, GGML_ND_I_CHUNK_KEYS, 64);
    memset(h->sums.data, 0, (size_t) (queries*h->sums.stride)*sizeof(float));
    for (int64_t query = 0; query < queries; query++) {
        h->tallies[query] = none;
    }
    for (int64_t start = 0; start < keys; start += chunk) {
        const int64_t count = ggml_nd_i_min(chunk, keys - start);
        ggml_nd_i_pack_whole(h->key_panels, ggml_nd_i_corner(h->keys, start, 0), count, h->key_size, h->stage);
        for (int64_t column = 0, columns; column < h->value_size; column += columns) {
            const struct ggml_nd_i_sheet panel = ggml_nd_i_panel_at(h->value_panels, h->value_size, count, column, 0);
            const struct ggml_nd_i_matrix values = ggml_nd_i_corner(h->values, start, column);
            columns = ggml_nd_i_rest_of_panel(column, h->value_size);
            if (columns < panel.stride) {
                memset(panel.data, 0, (size_t) (count*panel.stride)*sizeof(float));
            }
            for (int64_t key = 0; key < count; key++) {
                ggml_nd_i_widen(panel.data + key*panel.stride, values.type, values.data + key*values.stride, columns);
            }
        }
        const bool may_hide_nan = h->hides && !GGML_ND_I_WIDEST(ggml_nd_i_are_finite)(h->value_panels, ggml_nd_i_packed_floats(h->value_size, count));
        for (int64_t first = 0; first < queries; first += GGML_ND_I_QUERIES) {
            ggml_nd_i_attend(h, first, ggml_nd_i_min(GGML_ND_I_QUERIES, queries - first), start, count, may_hide_nan);
        }
    }
    for (int64_t query = 0; query < queries; query++) {  // a query that sees no key gives 0 in ggml, and NaN in a softmax
        const float sum = h->tallies[query].sum;
        GGML_ND_I_WIDEST(ggml_nd_i_scale_row)(h->y.data + query*h->y.stride, h->sums.data + query*h->sums.stride, h->value_size, sum == 0 && h->hides ? 0 : 1/sum);
    }
}

// Sets the operands for the queries from row `at` of q on.
static inline void ggml_nd_i_choose_queries(struct ggml_nd_i_head * h, const struct ggml_tensor * dst, int64_t at) {
    const struct ggml_tensor * q = dst->src[0], * k = dst->src[1], * v = dst->src[2], * mask = dst->src[3];
    const int64_t first = at % q->ne[1], head = at/q->ne[1] % q->ne[2], i3 = at/q->ne[1]/q->ne[2];
    h->hides      = mask && mask->type == GGML_TYPE_F16;
    h->key_size   = k->ne[0];
    h->value_size = v->ne[0];
    h->scale      = ggml_nd_i_float_param(dst, 0);
    h->queries    = ggml_nd_i_sheet_at(ggml_nd_i_row(q, first, head, i3), (int64_t) q->nb[1]/4);
    h->y          = ggml_nd_i_sheet_at(ggml_nd_i_row(dst, head, first, i3), (int64_t) dst->nb[2]/4);
    h->keys       = ggml_nd_i_matrix_of(k, head/(q->ne[2]/k->ne[2]), i3/(q->ne[3]/k->ne[3]));
    h->values     = ggml_nd_i_matrix_of(v, head/(q->ne[2]/v->ne[2]), i3/(q->ne[3]/v->ne[3]));
    h->mask       = mask ? ggml_nd_i_corner(ggml_nd_i_matrix_of(mask, head % mask->ne[2], i3 % mask->ne[3]), first, 0) : h->mask;
}

GGML_ND_I_KERNEL(attention) {
    const struct ggml_tensor * q = dst->src[0], * k = dst->src[1], * v = dst->src[2];
    const int64_t queries = q->ne[1], total = ggml_nrows(q), block = ggml_nd_i_even_part(queries, 768, GGML_ND_I_QUERIES);
    const int64_t chunk = ggml_nd_i_min(GGML_ND_I_CHUNK_KEYS, ggml_nd_i_round_up(k->ne[1], 64)), width = ggml_nd_i_round_up(v->ne[0], 16);
    struct ggml_nd_i_scratch scratch = ggml_nd_i_new_scratch(
        chunk*(k->ne[0] + width) + block*(width + 2) + GGML_ND_I_QUERIES*(chunk + 16) + GGML_ND_I_STAGE);
    struct ggml_nd_i_head h;
    memset(&h, 0, sizeof(h));
    h.key_panels   = ggml_nd_i_take(&scratch, chunk*k->ne[0]);
    h.value_panels = ggml_nd_i_take(&scratch, chunk*width);
    h.sums         = ggml_nd_i_sheet_at(ggml_nd_i_take(&scratch, block*width), width);
    h.scores       = ggml_nd_i_sheet_at(ggml_nd_i_take(&scratch, GGML_ND_I_QUERIES*(chunk + 16)), chunk + 16);
    h.stage        = ggml_nd_i_take(&scratch, GGML_ND_I_STAGE);
    h.tallies      = (struct ggml_nd_i_tally *) (void *) ggml_nd_i_take(&scratch, 2*block);
    for (int64_t at = ggml_nd_i_share(total, ith, nth), end = ggml_nd_i_share(total, ith + 1, nth), count; at < end; at += count) {
        count = ggml_nd_i_min(block, ggml_nd_i_min(queries - at % queries, end - at));
        ggml_nd_i_choose_queries(&h, dst, at);
        ggml_nd_i_attend_head(&h, count, k->ne[1]);
    }
    free(scratch.memory);
    GGML_UNUSED(userdata);
}

static inline bool ggml_nd_i_is_plain_attention(const struct ggml_tensor * node) {
    const struct ggml_tensor * q = node->src[0], * k = node->src[1], * v = node->src[2];
    const int32_t * params = node->op_params;  // scale, ALiBi, a cap on the scores, and the least precision
    const struct ggml_tensor * mask = node->src[3];
    const bool has_plain_mask = !mask || (mask->type == GGML_TYPE_F16 && ggml_is_contiguous(mask) && mask->ne[0] == k->ne[1] &&
                                          mask->ne[1] >= q->ne[1]);
    const bool is_plain = has_plain_mask && !node->src[4] && params[1] == 0 && params[2] == 0 && !ggml_nd_i_has_params_from(node, 4);
    return GGML_ND_I_IS_STRICT && is_plain && q->type == GGML_TYPE_F32 && ggml_nd_i_has_float_rows(q) && ggml_nd_i_has_float_rows(k) &&
           ggml_nd_i_has_float_rows(v) && !ggml_is_empty(k) && v->ne[1] == k->ne[1] && q->ne[2] % v->ne[2] == 0;
}

GGML_ND_I_KERNEL(biased_attention) {
    struct ggml_tensor node = *dst, operands[4];
    for (int k = 0; k < 4; k++) {
        const struct ggml_tensor * x = dst->src[k];
        *(node.src[k] = &operands[k]) = *x;
        for (int dim = 1; k < 3 && dim <= 2; dim++) {
            operands[k].ne[dim] = x->ne[3 - dim];
            operands[k].nb[dim] = x->nb[3 - dim];
        }
    }
    operands[3].nb[1] = operands[3].ne[1] == 1 ? 0 : operands[3].nb[1];
    if (!ggml_is_empty(dst)) {
        ggml_nd_i_attention(&node, ith, nth, userdata);
    }
}

// soft_max(q*k*scale + bias)*v without storing the scores, for a bias that f16 would round. For the CPU only.
//
// q, k, v and the result are [size, heads, tokens, batch]. q is f32, and k and v are f32 or f16, with any gaps between
// rows. They may have fewer heads than q. The bias is f32 of [keys, queries or 1, heads, batch], whose last two may repeat.
static inline struct ggml_tensor * ggml_nd_attention(
        struct ggml_context * ctx, struct ggml_tensor * q, struct ggml_tensor * k, struct ggml_tensor * v, struct ggml_tensor * bias, float scale) {
    GGML_ASSERT(q->type == GGML_TYPE_F32 && ggml_nd_i_has_float_rows(q) && ggml_nd_i_has_float_rows(k) && ggml_nd_i_has_float_rows(v) &&
                bias->type == GGML_TYPE_F32 && ggml_nd_i_has_float_rows(bias) && "ggml_nd_attention: an operand has another type, or gaps in its rows");
    GGML_ASSERT(!ggml_is_empty(k) && q->ne[0] == k->ne[0] && q->ne[1] % k->ne[1] == 0 && q->ne[3] == k->ne[3] &&
                k->ne[1] == v->ne[1] && k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3] && "ggml_nd_attention: q, k and v do not fit each other");
    GGML_ASSERT(bias->ne[2] > 0 && bias->ne[3] > 0 && bias->ne[0] == k->ne[2] && (bias->ne[1] == 1 || bias->ne[1] == q->ne[2]) &&
                q->ne[1] % bias->ne[2] == 0 && q->ne[3] % bias->ne[3] == 0 && "ggml_nd_attention: the bias does not fit the scores");
    struct ggml_tensor * sources[] = { q, k, v, bias };
    return ggml_nd_i_own_op(ggml_custom_4d(ctx, GGML_TYPE_F32, v->ne[0], q->ne[1], q->ne[2], q->ne[3], sources, 4,
                                           ggml_nd_i_biased_attention, GGML_N_TASKS_MAX, NULL), GGML_ND_I_ATTENTION, &scale, sizeof(scale));
}
