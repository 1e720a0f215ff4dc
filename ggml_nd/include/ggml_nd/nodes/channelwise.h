//
// Convolutions whose groups are narrower than a vector, depthwise ones above all
//
// For one vector of channels, a band of the image is copied into a plane with zeros around it, which stays in the first
// cache. With several inputs to a group there is a plane for each, in which every lane has that input of its own group.
//

#define GGML_ND_I_BAND_PIXELS 7    // of a line, in one tile
#define GGML_ND_I_BAND_WIDTH  28
#define GGML_ND_I_BAND_ROOM   448  // vectors in the planes, unless a few lines need more

struct ggml_nd_i_band {
    const struct ggml_nd_i_windows * windows;
    int64_t                image, top, left, lines, pixels;  // of the result
    int64_t                plane_width, plane_height;
    int64_t                channel, channels;
    float                * planes, * y;
    const float          * bias;
    struct ggml_nd_i_sheet weights;  // a row for each tap and each input of a group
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

#define GGML_ND_I_DEFINE_BAND(TARGET, bits)                                                                       \
    TARGET GGML_ND_I_INLINE void ggml_nd_i_fill_planes_##bits(const struct ggml_nd_i_band * b) {                  \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        const struct ggml_nd_i_windows * w = b->windows;                                                          \
        const bool    is_depthwise = w->group_in == 1 && w->group_out == 1;                                       \
        const int64_t top = b->top*w->stride[1] - w->pad[1], left = b->left*w->stride[0] - w->pad[0];             \
        const int64_t width = b->plane_width, step = w->channels, first = b->channel/w->group_out*w->group_in;    \
        const int64_t n = ggml_nd_i_min(lanes, w->channels - first);                                              \
        const struct ggml_nd_i_range inside = ggml_nd_i_inside(left, 1, width, w->width);                         \
        vector * to = (vector *) b->planes;                                                                       \
        for (int64_t input = 0; input < w->group_in; input++) {                                                   \
            int32_t lane[lanes];                                                                                  \
            for (int k = 0; !is_depthwise && k < lanes; k++) {                                                    \
                lane[k] = (int32_t) ((b->channel + k)/w->group_out*w->group_in + input - first);                  \
            }                                                                                                     \
            for (int64_t y = top; y < top + b->plane_height; y++, to += width) {                                  \
                int64_t i = 0;                                                                                    \
                if (y >= 0 && y < w->height && inside.begin < inside.end) {                                       \
                    const float * from = w->x + ((b->image*w->height + y)*w->width + left + inside.begin)*step + first; \
                    for (; i < inside.begin; i++) { to[i] = GGML_ND_I_ALL(0.0f); }                                \
                    for (; is_depthwise && i < inside.end; i++, from += step) { to[i] = ggml_nd_i_load_##bits(from, n); } \
                    for (; i < inside.end; i++, from += step) { to[i] = ggml_nd_i_pick_##bits(ggml_nd_i_load_##bits(from, n), lane); } \
                }                                                                                                 \
                for (; i < width; i++) { to[i] = GGML_ND_I_ALL(0.0f); }                                           \
            }                                                                                                     \
        }                                                                                                         \
    }                                                                                                             \
    /* It takes `together` taps at a time. With the stride and dilation constant, those share their loads. */     \
    TARGET GGML_ND_I_INLINE void ggml_nd_i_slide_##bits(const struct ggml_nd_i_band * b, int together, int64_t stride, int64_t dilation) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        const struct ggml_nd_i_windows w = *b->windows;                                                           \
        const struct ggml_nd_i_sheet weights = b->weights;                                                        \
        const int64_t n = b->channels, pixels = b->pixels, out_step = w.groups*w.group_out, taps = w.kernel[0], rows = w.kernel[1]; \
        const int64_t plane = b->plane_width*b->plane_height, next_row = w.dilation[1]*b->plane_width;            \
        const vector bias = b->bias ? ggml_nd_i_load_##bits(b->bias + b->channel, n) : ggml_nd_i_zeros_##bits();  \
        const int64_t lines = b->lines, next_line = w.stride[1]*b->plane_width;                                   \
        const vector * corner = (const vector *) b->planes;                                                       \
        float * y = b->y + ((b->image*w.out_height + b->top)*w.out_width + b->left)*out_step + b->channel;        \
        for (int64_t line = 0; line < lines; line++, corner += next_line, y += w.out_width*out_step) {            \
            for (int64_t first = 0; first < pixels; first += GGML_ND_I_BAND_PIXELS) {                             \
                vector sums[GGML_ND_I_BAND_PIXELS];                                                               \
                GGML_ND_I_FOR(p, GGML_ND_I_BAND_PIXELS) { sums[p] = bias; }                                       \
                for (int64_t input = 0; input < w.group_in; input++) {                                            \
                    const float  * weight = weights.data + input*weights.stride;                                  \
                    const vector * from = corner + input*plane + first*stride;                                    \
                    for (int64_t row = 0; row < rows; row++, from += next_row) {                                  \
                        for (int64_t tap = 0; tap < taps; tap += together) {                                      \
                            GGML_ND_I_FOR(k, together) {                                                          \
                                GGML_ND_I_FOR(p, GGML_ND_I_BAND_PIXELS) {                                         \
                                    sums[p] = GGML_ND_I_FMA_##bits(*(const vector *) weight, from[(tap + k)*dilation + p*stride], sums[p]); \
                                }                                                                                 \
                                weight += w.group_in*weights.stride;                                              \
                            }                                                                                     \
                        }                                                                                         \
                    }                                                                                             \
                }                                                                                                 \
                GGML_ND_I_FOR(p, GGML_ND_I_BAND_PIXELS) {                                                         \
                    if (first + p < pixels) { ggml_nd_i_store_##bits(y + (first + p)*out_step, sums[p], n); }     \
                }                                                                                                 \
            }                                                                                                     \
        }                                                                                                         \
    }                                                                                                             \
    TARGET static inline void ggml_nd_i_band_##bits(const struct ggml_nd_i_band * b) {                            \
        const int64_t taps = b->windows->kernel[0], stride = b->windows->stride[0], dilation = b->windows->dilation[0]; \
        ggml_nd_i_fill_planes_##bits(b);                                                                          \
        if      (dilation == 1 && stride == 1 && taps == 3) { ggml_nd_i_slide_##bits(b, 3, 1, 1); }               \
        else if (dilation == 1 && stride == 1 && taps == 5) { ggml_nd_i_slide_##bits(b, 5, 1, 1); }               \
        else if (dilation == 1 && stride == 1 && taps == 7) { ggml_nd_i_slide_##bits(b, 7, 1, 1); }               \
        else if (dilation == 1 && stride == 2 && taps == 3) { ggml_nd_i_slide_##bits(b, 3, 2, 1); }               \
        else                                                { ggml_nd_i_slide_##bits(b, 1, stride, dilation); }   \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_BAND)

// The length of a plane, across or down, for this many results.
static inline int64_t ggml_nd_i_reach(const struct ggml_nd_i_windows * w, int axis, int64_t count) {
    return (count - 1)*w->stride[axis] + (int64_t) (w->kernel[axis] - 1)*w->dilation[axis] + 1;
}

// The inputs of a vector of results must lie within one vector, and the planes must be small.
static inline bool ggml_nd_i_is_channelwise(const struct ggml_nd_i_windows * w) {
    const int64_t lanes = GGML_ND_I_WIDEST(ggml_nd_i_lanes);
    const bool fits = w->group_in == 1 || (w->group_in <= w->group_out && w->group_out < lanes && lanes % w->group_out == 0);
    return w->groups > 1 && fits && (double) ggml_nd_i_reach(w, 0, GGML_ND_I_BAND_WIDTH)*(double) ggml_nd_i_reach(w, 1, 4) <= 1 << 13;
}

// The weights are packed, or are rows of `matrix`, or with `is_turned` its columns.
static inline void ggml_nd_i_channelwise(const struct ggml_tensor * dst, const struct ggml_nd_i_fusion * fusion,
        const struct ggml_nd_i_windows * w, struct ggml_nd_i_matrix matrix, bool is_turned, int ith, int nth) {
    const int64_t lanes = GGML_ND_I_WIDEST(ggml_nd_i_lanes), channels = w->groups*w->group_out, length = w->group_in*w->kernel[0]*w->kernel[1];
    const int64_t width = ggml_nd_i_even_part(w->out_width, GGML_ND_I_BAND_WIDTH, GGML_ND_I_BAND_PIXELS);
    const int64_t strips = ggml_nd_i_ceil_div(w->out_width, width), plane_width = ggml_nd_i_reach(w, 0, width);
    const int64_t fitting = (GGML_ND_I_BAND_ROOM*16/lanes/plane_width/w->group_in - ggml_nd_i_reach(w, 1, 0))/w->stride[1];
    const struct ggml_nd_i_part own = ggml_nd_i_own_part(w->images*w->out_height*strips, ggml_nd_i_ceil_div(channels, lanes), 2, 0.25, ith, nth);
    const struct ggml_nd_i_range columns = ggml_nd_i_columns_in(own.columns, lanes, channels);
    const int64_t most_lines = ggml_nd_i_min(ggml_nd_i_max(fitting, 4), w->out_height);
    const int64_t room = w->group_in*plane_width*ggml_nd_i_reach(w, 1, most_lines)*lanes;
    struct ggml_nd_i_scratch scratch = ggml_nd_i_new_scratch(room + length*lanes + GGML_ND_I_STAGE);
    const struct ggml_nd_i_sheet panel = ggml_nd_i_sheet_at(ggml_nd_i_take(&scratch, length*lanes), lanes);
    float * stage = ggml_nd_i_take(&scratch, GGML_ND_I_STAGE);
    struct ggml_nd_i_band b = {
        w, 0, 0, 0, 0, 0, plane_width, 0, 0, 0, ggml_nd_i_take(&scratch, room), (float *) dst->data, ggml_nd_i_bias_of(dst, fusion), panel };
    // A thread's rows are strips of lines. It takes whole lines where it can, so that a band reads whole pixels of the image.
    for (int64_t at = own.rows.begin, taken; at < own.rows.end; at += taken) {
        const int64_t line = at/strips, whole_lines = at % strips ? 0 : (own.rows.end - at)/strips;
        b.image = line/w->out_height;
        b.top   = line % w->out_height;
        b.lines = whole_lines ? ggml_nd_i_even_part(ggml_nd_i_min(whole_lines, w->out_height - b.top), most_lines, 1) : 1;
        taken   = whole_lines ? b.lines*strips : 1;
        b.plane_height = ggml_nd_i_reach(w, 1, b.lines);
        for (int64_t strip = at % strips; strip < (whole_lines ? strips : at % strips + 1); strip++) {
            b.left   = strip*width;
            b.pixels = ggml_nd_i_min(width, w->out_width - b.left);
            for (b.channel = columns.begin; b.channel < columns.end; b.channel += lanes) {
                b.channels = ggml_nd_i_min(lanes, columns.end - b.channel);
                if (fusion && fusion->packed) {
                    b.weights = ggml_nd_i_panel_at(fusion->packed, channels, length, b.channel, 0);
                } else if (is_turned) {
                    memset(panel.data, 0, (size_t) (length*lanes)*sizeof(float));
                    GGML_ND_I_WIDEST(ggml_nd_i_copy_rows)(panel, ggml_nd_i_sheet_at(matrix.data + 4*b.channel, channels), length, b.channels);
                } else {
                    ggml_nd_i_pack(panel, ggml_nd_i_corner(matrix, b.channel, 0), b.channels, length, stage);
                }
                GGML_ND_I_WIDEST(ggml_nd_i_band)(&b);
            }
            for (int64_t k = 0, first = line*w->out_width + b.left; k < b.lines; k++, first += w->out_width) {
                ggml_nd_i_finish(dst, fusion, ggml_nd_i_span(first, first + b.pixels), columns);
            }
        }
    }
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

GGML_ND_I_KERNEL(depthwise_in_bands) {
    int32_t kernel[2];
    const struct ggml_nd_i_windows w = ggml_nd_i_depthwise_windows(dst, ggml_nd_i_params(dst), kernel);
    ggml_nd_i_channelwise(dst, NULL, &w, ggml_nd_i_matrix_of(dst->src[0], 0, 0), true, ith, nth);
    GGML_UNUSED(userdata);
}

static inline ggml_custom_op_t ggml_nd_i_for_depthwise_in_bands(const struct ggml_tensor * node) {
    int32_t kernel[2];
    const struct ggml_nd_i_windows w = ggml_nd_i_depthwise_windows(node, node->op_params, kernel);
    return ggml_nd_i_has_fast_products() && ggml_nd_i_has_channels_innermost(node) && ggml_nd_i_is_channelwise(&w) ? ggml_nd_i_depthwise_in_bands : NULL;
}
