//
// 3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3)
//
// A tile of 6 x 6 pixels is transformed into 36 values for each channel. Each of them meets a matrix of its own, and the
// results are transformed into 4 x 4 pixels: 36 products in place of 144. The transforms evaluate polynomials at 0, +-a,
// +-b and infinity. With these a and b, the error is a few times that of the plain sums.
//
// That error is relative to the whole tile, and no result is exact. So plain sums serve for a tile that has a much fainter
// part or a NaN, and for weights that look designed rather than learned.
//

#define GGML_ND_I_POINT_A 0.625f
#define GGML_ND_I_POINT_B 1.5f
#define GGML_ND_I_POINTS  36
#define GGML_ND_I_UNEVEN  (256.0f*GGML_ND_I_POINTS)  // a tile's sum of squares, over that of a pixel in each window

// Both work in place on six vectors that lie `step` apart. The second leaves its four results in the first four.
#define GGML_ND_I_DEFINE_WINOGRAD(TARGET, bits)                                                                   \
    TARGET GGML_ND_I_INLINE void ggml_nd_i_to_points_##bits(ggml_nd_i_f##bits * d, int step) {                    \
        typedef ggml_nd_i_f##bits vector;                                                                         \
        const float  a = GGML_ND_I_POINT_A, b = GGML_ND_I_POINT_B;                                                \
        const vector d0 = d[0], d1 = d[step], d2 = d[2*step], d3 = d[3*step], d4 = d[4*step], d5 = d[5*step];     \
        const vector even_a = d4 - b*b*d2, odd_a = d3 - b*b*d1, even_b = d4 - a*a*d2, odd_b = d3 - a*a*d1;        \
        d[0]      = a*a*b*b*d0 + (even_a - a*a*d2);                                                               \
        d[step]   = even_a + a*odd_a;                                                                             \
        d[2*step] = even_a - a*odd_a;                                                                             \
        d[3*step] = even_b + b*odd_b;                                                                             \
        d[4*step] = even_b - b*odd_b;                                                                             \
        d[5*step] = (d5 - b*b*d3) - a*a*odd_a;                                                                    \
    }                                                                                                             \
    TARGET GGML_ND_I_INLINE void ggml_nd_i_from_points_##bits(ggml_nd_i_f##bits * m, int step) {                  \
        typedef ggml_nd_i_f##bits vector;                                                                         \
        const float  a = GGML_ND_I_POINT_A, b = GGML_ND_I_POINT_B;                                                \
        const vector even_a = m[step] + m[2*step], odd_a = m[step] - m[2*step];                                   \
        const vector even_b = m[3*step] + m[4*step], odd_b = m[3*step] - m[4*step];                               \
        m[0]      = m[0] + even_a + even_b;                                                                       \
        m[step]   = a*odd_a + b*odd_b;                                                                            \
        m[2*step] = a*a*even_a + b*b*even_b;                                                                      \
        m[3*step] = m[5*step] + a*a*a*odd_a + b*b*b*odd_b;                                                        \
    }                                                                                                             \
    TARGET static inline float ggml_nd_i_squares_##bits(const float * pixel, int64_t channels) {                  \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        vector sum = GGML_ND_I_ALL(0.0f);                                                                         \
        GGML_ND_I_ALONG(channels, const vector v = ggml_nd_i_load_##bits(pixel + i, n); sum = GGML_ND_I_FMA_##bits(v, v, sum)) \
        return ggml_nd_i_sum_lanes_##bits(sum);                                                                   \
    }                                                                                                             \
    /* Each point has a row in `to`. It returns the tile's sum of squares. */                                     \
    TARGET static inline float ggml_nd_i_transform_tile_##bits(struct ggml_nd_i_sheet to, const float * const * pixels, int64_t channels) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        vector squares[2] = { GGML_ND_I_ALL(0.0f), GGML_ND_I_ALL(0.0f) };                                         \
        for (int64_t i = 0; i < channels; i += lanes) {                                                           \
            vector d[GGML_ND_I_POINTS];                                                                           \
            for (int column = 0; column < 6; column++) {                                                          \
                GGML_ND_I_FOR(row, 6) {                                                                           \
                    const vector v = d[6*row + column] = ggml_nd_i_load_##bits(pixels[6*row + column] + i, channels - i); \
                    squares[row % 2] = GGML_ND_I_FMA_##bits(v, v, squares[row % 2]);                              \
                }                                                                                                 \
                ggml_nd_i_to_points_##bits(d + column, 6);                                                        \
            }                                                                                                     \
            for (int row = 0; row < 6; row++) {                                                                   \
                vector line[6];                                                                                   \
                GGML_ND_I_FOR(k, 6) { line[k] = d[6*row + k]; }                                                   \
                ggml_nd_i_to_points_##bits(line, 1);                                                              \
                GGML_ND_I_FOR(k, 6) { *(vector *) (to.data + (6*row + k)*to.stride + i) = line[k]; }              \
            }                                                                                                     \
        }                                                                                                         \
        return ggml_nd_i_sum_lanes_##bits(squares[0] + squares[1]);                                               \
    }                                                                                                             \
    /* `y` is the tile's first pixel, and `size` what lies within the image of it, across and down. */            \
    TARGET static inline void ggml_nd_i_restore_tile_##bits(struct ggml_nd_i_sheet y, int64_t line_stride,        \
            const int64_t * size, struct ggml_nd_i_sheet from, const float * bias, int64_t channels) {            \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        for (int64_t i = 0; i < channels; i += lanes) {                                                           \
            const vector offset = bias ? ggml_nd_i_load_##bits(bias + i, channels - i) : ggml_nd_i_zeros_##bits(); \
            vector m[4][6];                                                                                       \
            for (int column = 0; column < 6; column++) {                                                          \
                vector line[6];                                                                                   \
                GGML_ND_I_FOR(k, 6) { line[k] = ggml_nd_i_load_##bits(from.data + (6*k + column)*from.stride + i, channels - i); } \
                ggml_nd_i_from_points_##bits(line, 1);                                                            \
                GGML_ND_I_FOR(k, 4) { m[k][column] = line[k]; }                                                   \
            }                                                                                                     \
            for (int row = 0; row < size[1]; row++) {                                                             \
                ggml_nd_i_from_points_##bits(m[row], 1);                                                          \
                GGML_ND_I_FOR(k, 4) {                                                                             \
                    if (k < size[0]) { ggml_nd_i_store_##bits(y.data + row*line_stride + k*y.stride + i, m[row][k] + offset, channels - i); } \
                }                                                                                                 \
            }                                                                                                     \
        }                                                                                                         \
    }                                                                                                             \
    /* Of `count` floats for each of the nine taps. */                                                            \
    TARGET static inline void ggml_nd_i_transform_taps_##bits(float * to, const float * taps, int64_t count) {    \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        const float a = GGML_ND_I_POINT_A, b = GGML_ND_I_POINT_B, of_a = 1/(2*a*a*(a*a - b*b)), of_b = 1/(2*b*b*(b*b - a*a)); \
        const float g[6][3] = { { 1/(a*a*b*b), 0, 0 }, { of_a, a*of_a, a*a*of_a }, { of_a, -a*of_a, a*a*of_a },   \
                                { of_b, b*of_b, b*b*of_b }, { of_b, -b*of_b, b*b*of_b }, { 0, 0, 1 } };           \
        for (int point = 0; point < GGML_ND_I_POINTS; point++) {                                                  \
            for (int64_t i = 0; i < count; i += lanes) {                                                          \
                vector sum = GGML_ND_I_ALL(0.0f);                                                                 \
                GGML_ND_I_FOR(tap, 9) { sum += g[point/6][tap/3]*g[point % 6][tap % 3]**(const vector *) (taps + tap*count + i); } \
                *(vector *) (to + point*count + i) = sum;                                                         \
            }                                                                                                     \
        }                                                                                                         \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_WINOGRAD)

static inline int64_t ggml_nd_i_count_tiles(const struct ggml_nd_i_windows * w) {
    return w->images*ggml_nd_i_ceil_div(w->out_width, 4)*ggml_nd_i_ceil_div(w->out_height, 4);
}

// With few tiles, fetching four times the weights takes longer than the products that are saved.
static inline bool ggml_nd_i_suits_winograd(const struct ggml_nd_i_windows * w) {
    const bool is_plain = w->kernel[0] == 3 && w->kernel[1] == 3 && w->stride[0] == 1 && w->stride[1] == 1 &&
                          w->dilation[0] == 1 && w->dilation[1] == 1 && w->groups == 1;
    return is_plain && w->channels >= 16 && w->group_out >= 16 && w->images*w->out_width*w->out_height >= 128 &&
           ggml_nd_i_min(w->out_width, w->out_height) >= 3;
}

// Whether a quarter of the weights are zeros, or have only a few bits. Such a filter may be meant to count or to select exactly.
static inline bool ggml_nd_i_look_designed(struct ggml_nd_i_matrix m, int64_t rows, int64_t length) {
    float room[GGML_ND_I_MOST_DEPTH];
    int64_t simple = 0;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t start = 0; start < length; start += GGML_ND_I_MOST_DEPTH) {
            const int64_t count = ggml_nd_i_min(GGML_ND_I_MOST_DEPTH, length - start);
            const float * weights = ggml_nd_i_floats_of(ggml_nd_i_corner(m, row, start), 1, count, room).data;
            for (int64_t i = 0; i < count; i++) {
                simple += (ggml_nd_i_bits(weights[i]) & 0xfffff) == 0;
            }
        }
    }
    return 4*simple > rows*length;
}

// The result is a packed matrix whose rows have 36 points in place of 9 taps.
static inline void ggml_nd_i_pack_winograd(float * packed, struct ggml_nd_i_matrix m, int64_t rows, int64_t channels) {
    const int64_t width = GGML_ND_I_WIDEST(ggml_nd_i_panel_width);
    struct ggml_nd_i_scratch scratch = ggml_nd_i_new_scratch(9*channels*width + GGML_ND_I_STAGE);
    float * taps = ggml_nd_i_take(&scratch, 9*channels*width), * stage = ggml_nd_i_take(&scratch, GGML_ND_I_STAGE);
    for (int64_t row = 0; row < rows; row += width) {
        const struct ggml_nd_i_sheet panel = ggml_nd_i_panel_at(packed, rows, GGML_ND_I_POINTS*channels, row, 0);
        ggml_nd_i_pack(ggml_nd_i_sheet_at(taps, panel.stride), ggml_nd_i_corner(m, row, 0), ggml_nd_i_rest_of_panel(row, rows), 9*channels, stage);
        GGML_ND_I_WIDEST(ggml_nd_i_transform_taps)(panel.data, taps, channels*panel.stride);
    }
    free(scratch.memory);
}

struct ggml_nd_i_corner_of_tile {
    int64_t image, top, left;
};

static inline struct ggml_nd_i_corner_of_tile ggml_nd_i_find_tile(const struct ggml_nd_i_windows * w, int64_t tile) {
    const int64_t across = ggml_nd_i_ceil_div(w->out_width, 4), down = ggml_nd_i_ceil_div(w->out_height, 4);
    const struct ggml_nd_i_corner_of_tile corner = { tile/across/down, tile/across % down*4, tile % across*4 };
    return corner;
}

// The middle rows or columns of a tile with `count` results that way. Each window holds one of them.
static inline struct ggml_nd_i_range ggml_nd_i_middle_of_tile(int64_t count) {
    const int64_t first = ggml_nd_i_min(count, 2);
    return ggml_nd_i_span(first, count >= 4 ? 4 : first + 1);
}

// Whether each window of a tile has a pixel that is not far fainter than the whole.
static inline bool ggml_nd_i_is_even(const struct ggml_nd_i_windows * w, struct ggml_nd_i_corner_of_tile at, const float * const * pixels, float squares) {
    const struct ggml_nd_i_range rows = ggml_nd_i_middle_of_tile(w->out_height - at.top), columns = ggml_nd_i_middle_of_tile(w->out_width - at.left);
    bool is_even = ggml_nd_i_is_finite(squares);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        for (int64_t column = columns.begin; column < columns.end; column++) {
            is_even = is_even && squares <= GGML_ND_I_UNEVEN*GGML_ND_I_WIDEST(ggml_nd_i_squares)(pixels[6*row + column], w->channels);
        }
    }
    return is_even;
}

// Notes for each tile whether it needs plain sums.
static inline void ggml_nd_i_transform_tiles(bool * is_uneven,
        struct ggml_nd_i_sheet points, int64_t stride, const struct ggml_nd_i_windows * w, struct ggml_nd_i_range tiles, const float * zeros) {
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++, points.data += stride) {
        const struct ggml_nd_i_corner_of_tile at = ggml_nd_i_find_tile(w, tile);
        const float * pixels[GGML_ND_I_POINTS];
        for (int64_t row = 0; row < 6; row++) {
            ggml_nd_i_list_pixels(pixels + 6*row, w, ggml_nd_i_line_of(w, at.image, at.top - w->pad[1] + row), at.left - w->pad[0], 1, 6, zeros);
        }
        *is_uneven++ = !ggml_nd_i_is_even(w, at, pixels, GGML_ND_I_WIDEST(ggml_nd_i_transform_tile)(points, pixels, w->channels));
    }
}

static inline void ggml_nd_i_restore_tiles(const struct ggml_tensor * dst, const struct ggml_nd_i_fusion * fusion,
        const struct ggml_nd_i_windows * w, struct ggml_nd_i_sheet points, int64_t stride, struct ggml_nd_i_range tiles, struct ggml_nd_i_range columns) {
    const float * bias = ggml_nd_i_bias_of(dst, fusion);
    for (int64_t tile = tiles.begin, waiting = 0; tile < tiles.end; tile++, points.data += stride) {
        const struct ggml_nd_i_corner_of_tile at = ggml_nd_i_find_tile(w, tile);
        const int64_t size[] = { ggml_nd_i_min(4, w->out_width - at.left), ggml_nd_i_min(4, w->out_height - at.top) };
        const int64_t pixel = (at.image*w->out_height + at.top)*w->out_width + at.left;
        GGML_ND_I_WIDEST(ggml_nd_i_restore_tile)(ggml_nd_i_sheet_at((float *) dst->data + pixel*w->group_out + columns.begin, w->group_out),
            w->out_width*w->group_out, size, points, bias ? bias + columns.begin : NULL, columns.end - columns.begin);
        waiting += size[0];
        if (waiting >= 16 || tile + 1 == tiles.end || at.left + size[0] == w->out_width) {
            for (int64_t line = 0, end = pixel + size[0]; line < size[1]; line++, end += w->out_width) {
                ggml_nd_i_finish(dst, fusion, ggml_nd_i_span(end - waiting, end), columns);
            }
            waiting = 0;
        }
    }
}

// Computes tiles again by plain sums.
static inline void ggml_nd_i_redo_tiles(const struct ggml_tensor * dst, struct ggml_nd_i_fusion fusion,
        const struct ggml_nd_i_windows * w, struct ggml_nd_i_range tiles, struct ggml_nd_i_range columns) {
    struct ggml_nd_i_product p = ggml_nd_i_product_of(dst, &fusion, w->group_out);
    fusion.packed = NULL;
    p.windows     = w;
    ggml_nd_i_choose_group(&p, 0);
    char * memory = ggml_nd_i_prepare_product(&p, 4*(tiles.end - tiles.begin));
    for (int64_t tile = tiles.begin, count; tile < tiles.end; tile += ggml_nd_i_ceil_div(count, 4)) {
        const struct ggml_nd_i_corner_of_tile at = ggml_nd_i_find_tile(w, tile);
        count = ggml_nd_i_min(w->out_width - at.left, 4*ggml_nd_i_min(tiles.end - tile, p.block_rows/4));
        for (int64_t line = at.top; line < ggml_nd_i_min(at.top + 4, w->out_height); line++) {
            const int64_t pixel = (at.image*w->out_height + line)*w->out_width + at.left;
            ggml_nd_i_start_block(&p, ggml_nd_i_span(pixel, pixel + count));
            ggml_nd_i_multiply_block(&p, ggml_nd_i_span(pixel, pixel + count), columns);
        }
    }
    free(memory);
}

#define GGML_ND_I_MOST_TILES 66

// Only for a fused node, whose weights are packed.
GGML_ND_I_KERNEL(winograd) {
    const struct ggml_nd_i_fusion * fusion = (const struct ggml_nd_i_fusion *) userdata;
    const struct ggml_nd_i_windows w = ggml_nd_i_windows_of(dst);
    const int64_t lanes = GGML_ND_I_WIDEST(ggml_nd_i_lanes), width = GGML_ND_I_WIDEST(ggml_nd_i_panel_width);
    const struct ggml_nd_i_part own = ggml_nd_i_own_part(
        ggml_nd_i_count_tiles(&w), ggml_nd_i_ceil_div(w.group_out, lanes), 16.0/(double) lanes, 16, ith, nth);
    const struct ggml_nd_i_range columns = ggml_nd_i_columns_in(own.columns, lanes, w.group_out);
    if (own.rows.begin == own.rows.end || columns.begin == columns.end) {
        return;
    }
    // More tiles at a time push their own values out of the second cache, which pays only where the weights are far.
    const int64_t block = ggml_nd_i_even_part(own.rows.end - own.rows.begin, w.channels*w.group_out > 1 << 15 ? GGML_ND_I_MOST_TILES : 30, GGML_ND_I_TILE_ROWS);
    const int64_t stride = ggml_nd_i_round_up(w.channels, 16), in_size = (block*stride) | 16, out_size = (block*width) | 16;
    const int64_t length = GGML_ND_I_POINTS*w.channels;
    struct ggml_nd_i_scratch scratch = ggml_nd_i_new_scratch(GGML_ND_I_POINTS*(in_size + out_size) + stride);
    const struct ggml_nd_i_sheet in  = ggml_nd_i_sheet_at(ggml_nd_i_take(&scratch, GGML_ND_I_POINTS*in_size), in_size);
    const struct ggml_nd_i_sheet out = ggml_nd_i_sheet_at(ggml_nd_i_take(&scratch, GGML_ND_I_POINTS*out_size), out_size);
    const float * zeros = ggml_nd_i_take_zeros(&scratch, stride);
    for (int64_t first = own.rows.begin; first < own.rows.end; first += block) {
        const struct ggml_nd_i_range tiles = ggml_nd_i_span(first, ggml_nd_i_min(first + block, own.rows.end));
        bool is_uneven[GGML_ND_I_MOST_TILES];
        ggml_nd_i_transform_tiles(is_uneven, in, stride, &w, tiles, zeros);
        for (int64_t column = columns.begin, count; column < columns.end; column += count) {
            count = ggml_nd_i_rest_of_panel(column, columns.end);
            for (int64_t point = 0; point < GGML_ND_I_POINTS; point++) {
                const struct ggml_nd_i_sheet panel = ggml_nd_i_panel_at(fusion->packed, w.group_out, length, column, point*w.channels);
                struct ggml_nd_i_outer t = {
                    { out.data + point*out_size, width }, { NULL, 0 }, { in.data + point*in_size, stride }, panel,
                    tiles.end - first, count, w.channels, ggml_nd_i_panel_ahead(panel, tiles.end - first, w.channels), NULL, NULL };
                t.ahead.next += (uintptr_t) (4*w.channels*panel.stride);
                GGML_ND_I_WIDEST(ggml_nd_i_outer)(&t);
            }
            ggml_nd_i_restore_tiles(dst, fusion, &w, out, width, tiles, ggml_nd_i_span(column, column + count));
        }
        for (int64_t tile = first, end; tile < tiles.end; tile = end + 1) {
            for (end = tile; end < tiles.end && is_uneven[end - first]; ) {
                end++;
            }
            if (tile < end) {
                ggml_nd_i_redo_tiles(dst, *fusion, &w, ggml_nd_i_span(tile, end), columns);
            }
        }
    }
    free(scratch.memory);
}
