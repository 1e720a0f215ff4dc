//
// Convolutions whose groups are narrower than a vector, depthwise ones above all
//
// A strip is a few pixels of one line of the result, and is computed for one vector of channels after another. With
// several inputs to a group it takes a pass for each, in which every lane picks that input of its own group.
//

#define GGML_ND_I_STRIP_PIXELS 8

// The taps of a row of the kernel are taken `together` at a time, and those share their loads.
struct ggml_nd_i_strip {
    const struct ggml_nd_i_windows * windows;
    const struct ggml_nd_i_step    * bound;   // or NULL
    const float  * zeros, * weights, * bias;  // the weights are packed
    const float ** pixels;                    // for each such batch of taps, the pixels that it reads
    int64_t        together, shift;           // the shift is added to each pixel's address
    float        * y;
    int64_t        count;
    struct ggml_nd_i_range batches, columns;  // batches above or below the image are left out
};

#if GGML_ND_VECTOR_BYTES
static inline ggml_nd_i_f128 ggml_nd_i_pick_128(ggml_nd_i_f128 v, const int32_t * lane) {
    const ggml_nd_i_f128 picked = { v[lane[0]], v[lane[1]], v[lane[2]], v[lane[3]] };
    return picked;
}
#else
#    define ggml_nd_i_pick_128(v, lane) ((void) (lane), (v))
#endif
#define ggml_nd_i_pick_256(v, lane) _mm256_permutevar8x32_ps(v, _mm256_loadu_si256((const __m256i *) (const void *) (lane)))
#define ggml_nd_i_pick_512(v, lane) _mm512_maskz_permutexvar_ps(0xffff, _mm512_loadu_si512(lane), v)

#define GGML_ND_I_DEFINE_STRIP(TARGET, bits)                                                                      \
    /* Taps that are taken together read whole vectors, also past the last channel. */                            \
    TARGET GGML_ND_I_INLINE void ggml_nd_i_slide_##bits(const struct ggml_nd_i_strip * s, int together, int stride, bool picks) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        const struct ggml_nd_i_windows * w = s->windows;                                                          \
        const int     span = (GGML_ND_I_STRIP_PIXELS - 1)*stride + together, group_in = picks ? (int) w->group_in : 1; \
        const int64_t channels = w->groups*w->group_out, length = w->group_in*w->kernel[0]*w->kernel[1], count = s->count; \
        int32_t lane[lanes];                                                                                      \
        for (int64_t column = s->columns.begin, first = column, end = s->columns.end; column < end; first = column += lanes) { \
            const struct ggml_nd_i_sheet panel = ggml_nd_i_panel_in(s->weights, channels, length, column, lanes, ggml_nd_i_panel_width_##bits); \
            if (picks) { first = ggml_nd_i_lanes_of_groups(lane, lanes, w, column); }                             \
            const int64_t at = s->shift + first, n = together > 1 ? (int64_t) lanes : w->channels - first;        \
            vector sums[GGML_ND_I_STRIP_PIXELS];                                                                  \
            const vector bias = s->bias ? ggml_nd_i_load_##bits(s->bias + column, end - column) : ggml_nd_i_zeros_##bits(); \
            GGML_ND_I_FOR(p, GGML_ND_I_STRIP_PIXELS) { sums[p] = bias; }                                          \
            for (int input = 0; input < group_in; input++) {                                                      \
                const float * weight = panel.data + (s->batches.begin*together*group_in + input)*panel.stride;    \
                const float * const * pixels = s->pixels;                                                         \
                for (int64_t batch = s->batches.begin; batch < s->batches.end; batch++, pixels += span) {         \
                    vector taps[7];                                                                               \
                    GGML_ND_I_FOR(k, together) { taps[k] = *(const vector *) weight; weight += group_in*panel.stride; } \
                    GGML_ND_I_FOR(j, span) {                                                                      \
                        vector v = ggml_nd_i_load_##bits(pixels[j] + at, n);                                      \
                        if (picks) { v = ggml_nd_i_pick_##bits(v, lane); }                                        \
                        GGML_ND_I_IN_REGISTER(v);                                                                 \
                        GGML_ND_I_FOR(k, together) {                                                              \
                            const int p = (j - k)/stride;                                                         \
                            if (j >= k && p*stride == j - k && p < GGML_ND_I_STRIP_PIXELS) { sums[p] = GGML_ND_I_FMA_##bits(taps[k], v, sums[p]); } \
                        }                                                                                         \
                    }                                                                                             \
                }                                                                                                 \
                for (int k = 0; picks && k < lanes; k++) { lane[k]++; }                                           \
            }                                                                                                     \
            GGML_ND_I_BOUND(bits, s->bound, GGML_ND_I_STRIP_PIXELS, sums[k])                                      \
            float * y = s->y + column;                                                                            \
            GGML_ND_I_FOR(p, GGML_ND_I_STRIP_PIXELS) { if (p < count) { ggml_nd_i_store_##bits(y + p*channels, sums[p], end - column); } } \
        }                                                                                                         \
    }                                                                                                             \
    TARGET static inline void ggml_nd_i_strip_##bits(const struct ggml_nd_i_strip * s) {                          \
        const bool is_strided = s->windows->stride[0] > 1;                                                        \
        if (s->windows->group_out > 1) {                                                                          \
            s->together == 3 ? ggml_nd_i_slide_##bits(s, 3, 1, true) : ggml_nd_i_slide_##bits(s, 1, 1, true);     \
        } else if (s->together == 3) {                                                                            \
            is_strided ? ggml_nd_i_slide_##bits(s, 3, 2, false) : ggml_nd_i_slide_##bits(s, 3, 1, false);         \
        } else {                                                                                                  \
            s->together == 5 ? ggml_nd_i_slide_##bits(s, 5, 1, false) :                                           \
            s->together == 7 ? ggml_nd_i_slide_##bits(s, 7, 1, false) : ggml_nd_i_slide_##bits(s, 1, 1, false);   \
        }                                                                                                         \
    }

// For a vector of results from `column` on: returns the first channel that it reads, and sets each lane to where its group starts.
GGML_ND_I_INLINE int64_t ggml_nd_i_lanes_of_groups(int32_t * lane, int lanes, const struct ggml_nd_i_windows * w, int64_t column) {
    int64_t place = column % w->group_out;
    for (int32_t k = 0, start = 0; k < lanes; k++, place++) {
        start  += place == w->group_out ? (int32_t) w->group_in : 0;
        place   = place == w->group_out ? 0 : place;
        lane[k] = start;
    }
    return column/w->group_out*w->group_in;
}

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_STRIP)

// How many taps the kernel above can take together.
static inline int64_t ggml_nd_i_taps_together(const struct ggml_nd_i_windows * w) {
    const int32_t taps = w->kernel[0], stride = w->stride[0];
    const bool is_known = (taps == 3 && stride == 1) || (w->group_out == 1 && (stride == 1 ? taps == 5 || taps == 7 : stride == 2 && taps == 3));
    return is_known && w->dilation[0] == 1 ? taps : 1;
}

// The inputs of a vector of results must lie within one vector.
static inline bool ggml_nd_i_is_channelwise(const struct ggml_nd_i_windows * w) {
    const int64_t lanes = GGML_ND_I_WIDEST(ggml_nd_i_lanes);
    return w->groups > 1 && (w->group_in == 1 || (w->group_in <= w->group_out && w->group_out < lanes && lanes % w->group_out == 0));
}

// Lists the pixels for the strip that starts at `left` in this line. Returns whether none lies left of the image.
static inline bool ggml_nd_i_aim_strip(struct ggml_nd_i_strip * s, int64_t line, int64_t left, int64_t together) {
    const struct ggml_nd_i_windows * w = s->windows;
    const int64_t top = line % w->out_height*w->stride[1] - w->pad[1], start = left*w->stride[0] - w->pad[0], across = w->kernel[0]/together;
    const int64_t step = together > 1 ? 1 : w->stride[0], span = (GGML_ND_I_STRIP_PIXELS - 1)*(w->stride[0]/step) + together;
    const struct ggml_nd_i_range rows = ggml_nd_i_inside(top, w->dilation[1], w->kernel[1], w->height);
    const float ** to = s->pixels;
    for (int64_t row = rows.begin, first = line/w->out_height*w->height + top; row < rows.end; row++) {
        for (int64_t tap = 0; tap < across; tap++, to += span) {
            ggml_nd_i_list_pixels(to, w, first + row*w->dilation[1], start + tap*w->dilation[0], step, span, s->zeros);
        }
    }
    s->together = together;
    s->shift    = 0;
    s->batches  = ggml_nd_i_span(rows.begin*across, rows.end*across);
    return start >= 0;
}

// Computes a thread's strips, which lie line after line.
static inline void ggml_nd_i_run_strips(
        const struct ggml_tensor * dst, const struct ggml_nd_i_fusion * fusion, struct ggml_nd_i_strip * s, struct ggml_nd_i_range strips) {
    const struct ggml_nd_i_windows * w = s->windows;
    const int64_t across = ggml_nd_i_ceil_div(w->out_width, GGML_ND_I_STRIP_PIXELS), together = ggml_nd_i_taps_together(w);
    const int64_t reach = (GGML_ND_I_STRIP_PIXELS - 1)*(int64_t) w->stride[0] + (int64_t) (w->kernel[0] - 1)*w->dilation[0] - w->pad[0];
    // The pixels that start within a vector of the tensor's end, which a whole vector could overrun.
    const bool    has_whole_vectors = w->group_in == w->group_out && w->channels % GGML_ND_I_WIDEST(ggml_nd_i_lanes) == 0;
    const int64_t last_pixels = has_whole_vectors ? 0 : ggml_nd_i_ceil_div(GGML_ND_I_MOST_LANES, w->channels);
    int64_t line = strips.begin/across, left = strips.begin % across*GGML_ND_I_STRIP_PIXELS, pixel = line*w->out_width + left;
    bool can_shift = false;
    for (int64_t strip = strips.begin, finished = pixel; strip < strips.end; strip++) {
        const int64_t right = left*w->stride[0] + reach;
        if (can_shift && right < w->width - last_pixels) {
            s->shift += w->channels*w->stride[0]*GGML_ND_I_STRIP_PIXELS;
        } else {
            const int64_t bottom = line % w->out_height*w->stride[1] - w->pad[1] + (int64_t) (w->kernel[1] - 1)*w->dilation[1];
            const int64_t last = (line/w->out_height*w->height + ggml_nd_i_min(bottom, w->height - 1))*w->width + ggml_nd_i_min(right, w->width - 1);
            can_shift = ggml_nd_i_aim_strip(s, line, left, last < w->images*w->height*w->width - last_pixels ? together : 1);
        }
        s->y     = (float *) dst->data + pixel*w->groups*w->group_out;
        s->count = ggml_nd_i_min(GGML_ND_I_STRIP_PIXELS, w->out_width - left);
        GGML_ND_I_WIDEST(ggml_nd_i_strip)(s);
        pixel += s->count;
        if ((left += s->count) == w->out_width) {
            can_shift = false;
            left = 0;
            line++;
        }
        if ((pixel - finished)*(s->columns.end - s->columns.begin) >= GGML_ND_I_PIECE || strip + 1 == strips.end) {
            ggml_nd_i_finish(dst, fusion, ggml_nd_i_span(finished, pixel), s->columns);
            finished = pixel;
        }
    }
}

// The weights are packed, or are rows of `matrix`, or with `is_turned` its columns.
static inline void ggml_nd_i_channelwise(const struct ggml_tensor * dst, const struct ggml_nd_i_fusion * fusion,
        const struct ggml_nd_i_windows * w, struct ggml_nd_i_matrix matrix, bool is_turned, int ith, int nth) {
    const int64_t lanes = GGML_ND_I_WIDEST(ggml_nd_i_lanes), channels = w->groups*w->group_out, taps = (int64_t) w->kernel[0]*w->kernel[1];
    const int64_t length = w->group_in*taps, strips = w->images*w->out_height*ggml_nd_i_ceil_div(w->out_width, GGML_ND_I_STRIP_PIXELS);
    const struct ggml_nd_i_part own = ggml_nd_i_own_part(strips, ggml_nd_i_ceil_div(channels, lanes), 4, 0.25, ith, nth);
    const bool    is_packed = fusion && fusion->packed;
    const int64_t room = is_packed ? 0 : ggml_nd_i_packed_floats(channels, length), table = 2*GGML_ND_I_STRIP_PIXELS*taps;
    struct ggml_nd_i_scratch scratch = ggml_nd_i_new_scratch(room + table + w->channels + lanes + GGML_ND_I_STAGE);
    float * weights = ggml_nd_i_take(&scratch, room), * stage = ggml_nd_i_take(&scratch, GGML_ND_I_STAGE);
    const float * zeros = ggml_nd_i_take_zeros(&scratch, w->channels + lanes);
    struct ggml_nd_i_strip s = {
        w, ggml_nd_i_sole_bound(fusion), zeros, is_packed ? fusion->packed : weights, ggml_nd_i_bias_of(dst, fusion),
        (const float **) (void *) ggml_nd_i_take(&scratch, table), 0, 0, NULL, 0, { 0, 0 }, ggml_nd_i_columns_in(own.columns, lanes, channels) };
    for (int64_t column = s.columns.begin, count; !is_packed && column < s.columns.end; column += count) {
        const struct ggml_nd_i_sheet panel = ggml_nd_i_panel_at(weights, channels, length, column, 0);
        count = ggml_nd_i_rest_of_panel(column, s.columns.end);
        is_turned ? GGML_ND_I_WIDEST(ggml_nd_i_copy_rows)(panel, ggml_nd_i_sheet_at(matrix.data + 4*column, channels), length, count)
                  : ggml_nd_i_pack(panel, ggml_nd_i_corner(matrix, column, 0), count, length, stage);
    }
    ggml_nd_i_run_strips(dst, s.bound ? NULL : fusion, &s, own.rows);
    free(scratch.memory);
}

//
// conv_2d_dw_direct with the channels innermost
//

static inline struct ggml_nd_i_windows ggml_nd_i_depthwise_windows(const struct ggml_tensor * node, const int32_t * params, int32_t * kernel) {
    const struct ggml_tensor * x = node->src[1];
    const struct ggml_nd_i_windows w = {
        (const float *) x->data, x->ne[2], x->ne[0], x->ne[1], x->ne[3], x->ne[2], 1, 1, node->ne[0], node->ne[1],
        kernel, params, params + 2, params + 4 };
    kernel[0] = (int32_t) node->src[0]->ne[0];
    kernel[1] = (int32_t) node->src[0]->ne[1];
    return w;
}

GGML_ND_I_KERNEL(depthwise_in_strips) {
    int32_t kernel[2];
    const struct ggml_nd_i_windows w = ggml_nd_i_depthwise_windows(dst, ggml_nd_i_params(dst), kernel);
    ggml_nd_i_channelwise(dst, NULL, &w, ggml_nd_i_matrix_of(dst->src[0], 0, 0), true, ith, nth);
    GGML_UNUSED(userdata);
}

static inline ggml_custom_op_t ggml_nd_i_for_depthwise_in_strips(const struct ggml_tensor * node) {
    int32_t kernel[2];
    const struct ggml_nd_i_windows w = ggml_nd_i_depthwise_windows(node, node->op_params, kernel);
    return ggml_nd_i_has_fast_products() && ggml_nd_i_has_channels_innermost(node) && ggml_nd_i_is_channelwise(&w) ? ggml_nd_i_depthwise_in_strips : NULL;
}
