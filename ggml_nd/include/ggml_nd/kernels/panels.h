//
// Rows of weights, transposed into the panels that the product kernels read
//

#define GGML_ND_I_MOST_DEPTH 512  // of one pass, so that a tile's rows of x stay in the first cache

// Rows of any type. The stride counts bytes.
struct ggml_nd_i_matrix {
    enum ggml_type type;
    const char   * data;
    int64_t        stride;
};

static inline struct ggml_nd_i_matrix ggml_nd_i_matrix_of(const struct ggml_tensor * x, int64_t i2, int64_t i3) {
    const struct ggml_nd_i_matrix matrix = {
        x->type, (const char *) x->data + i2*(int64_t) x->nb[2] + i3*(int64_t) x->nb[3], (int64_t) x->nb[1] };
    return matrix;
}

static inline struct ggml_nd_i_matrix ggml_nd_i_corner(struct ggml_nd_i_matrix m, int64_t row, int64_t start) {
    m.data += row*m.stride + (m.type == GGML_TYPE_F32 ? 4*start : (int64_t) ggml_row_size(m.type, start));
    return m;
}

// The rows as floats: where they lie, or widened into `room`.
static inline struct ggml_nd_i_sheet ggml_nd_i_floats_of(struct ggml_nd_i_matrix m, int64_t rows, int64_t length, float * room) {
    for (int64_t row = 0; m.type != GGML_TYPE_F32 && row < rows; row++) {
        ggml_nd_i_widen(room + row*length, m.type, m.data + row*m.stride, length);
    }
    return m.type == GGML_TYPE_F32 ? ggml_nd_i_sheet_at(m.data, m.stride/4) : ggml_nd_i_sheet_at(room, length);
}

static inline int64_t ggml_nd_i_round_up(int64_t count, int64_t multiple) {
    return ggml_nd_i_ceil_div(count, multiple)*multiple;
}

// The size of the fewest even parts of at most about `most`, which is a multiple of `multiple`.
static inline int64_t ggml_nd_i_even_part(int64_t total, int64_t most, int64_t multiple) {
    return ggml_nd_i_round_up(ggml_nd_i_ceil_div(total, ggml_nd_i_ceil_div(total, most)), multiple);
}

#define GGML_ND_I_STAGE (GGML_ND_I_MOST_LANES*GGML_ND_I_MOST_DEPTH)  // floats that making a panel needs beside it

static inline void ggml_nd_i_pack(struct ggml_nd_i_sheet panel, struct ggml_nd_i_matrix m, int64_t rows, int64_t length, float * stage) {
    const int64_t lanes = GGML_ND_I_WIDEST(ggml_nd_i_lanes);
    for (int64_t row = 0; row < rows; row += lanes) {
        for (int64_t start = 0; start < length; start += GGML_ND_I_MOST_DEPTH) {
            const int64_t count = ggml_nd_i_min(lanes, rows - row), depth = ggml_nd_i_min(GGML_ND_I_MOST_DEPTH, length - start);
            GGML_ND_I_WIDEST(ggml_nd_i_turn)(ggml_nd_i_sheet_at(panel.data + start*panel.stride + row, panel.stride),
                                             ggml_nd_i_floats_of(ggml_nd_i_corner(m, row, start), count, depth, stage), count, depth);
        }
    }
}

// The panel gets the bytes in fours, then the scales, and then any minima.
static inline void ggml_nd_i_pack_blocks(
        struct ggml_nd_i_sheet panel, struct ggml_nd_i_matrix m, int64_t rows, int64_t depth, int offset, float * stage) {
    const int64_t lanes = GGML_ND_I_WIDEST(ggml_nd_i_lanes), blocks = depth/ggml_nd_i_block_of(m.type);
    const int64_t length = depth/4 + blocks*(ggml_nd_i_has_minima(m.type) ? 2 : 1), stride = ggml_nd_i_round_up(length, 16);
    for (int64_t first = 0; first < rows; first += lanes) {
        const int64_t count = ggml_nd_i_min(lanes, rows - first);
#ifdef GGML_ND_I_INTEGERS
        for (int64_t row = 0; row < count; row++) {
            float * own = stage + row*stride;
            const struct ggml_nd_i_blocks to = { (uint8_t *) own, own + depth/4, own + depth/4 + blocks };
            ggml_nd_i_read_blocks(to, m.type, (const uint8_t *) m.data + (first + row)*m.stride, depth, (uint8_t) offset);
        }
#endif
        GGML_ND_I_WIDEST(ggml_nd_i_turn)(ggml_nd_i_sheet_at(panel.data + first, panel.stride), ggml_nd_i_sheet_at(stage, stride), count, length);
    }
    GGML_UNUSED(offset);
}

// A whole matrix in panels has them one after the other, and its last is only as wide as it must be.
static inline int64_t ggml_nd_i_packed_floats(int64_t rows, int64_t length) {
    return ggml_nd_i_round_up(rows, GGML_ND_I_WIDEST(ggml_nd_i_lanes))*length;
}

// The panel that holds `row`, from that row on. `whole` is the width of a full panel.
GGML_ND_I_INLINE struct ggml_nd_i_sheet ggml_nd_i_panel_in(const float * packed, int64_t rows, int64_t length, int64_t row, int64_t lanes, int64_t whole) {
    const int64_t first = row & -whole;
    return ggml_nd_i_sheet_at(packed + first*length + (row - first), ggml_nd_i_min(whole, (rows - first + lanes - 1) & -lanes));
}

// The same, from `start` on within the rows.
static inline struct ggml_nd_i_sheet ggml_nd_i_panel_at(const float * packed, int64_t rows, int64_t length, int64_t row, int64_t start) {
    const struct ggml_nd_i_sheet panel = ggml_nd_i_panel_in(
        packed, rows, length, row, GGML_ND_I_WIDEST(ggml_nd_i_lanes), GGML_ND_I_WIDEST(ggml_nd_i_panel_width));
    return ggml_nd_i_sheet_at(panel.data + start*panel.stride, panel.stride);
}

// How many of the rows from `row` to `end` share its panel.
static inline int64_t ggml_nd_i_rest_of_panel(int64_t row, int64_t end) {
    const int64_t whole = GGML_ND_I_WIDEST(ggml_nd_i_panel_width);
    return ggml_nd_i_min((row & -whole) + whole, end) - row;
}

static inline void ggml_nd_i_pack_whole(float * packed, struct ggml_nd_i_matrix m, int64_t rows, int64_t length, float * stage) {
    for (int64_t row = 0, count; row < rows; row += count) {
        count = ggml_nd_i_rest_of_panel(row, rows);
        ggml_nd_i_pack(ggml_nd_i_panel_at(packed, rows, length, row, 0), ggml_nd_i_corner(m, row, 0), count, length, stage);
    }
}

// To prefetch `rows` rows of `bytes` during products of `x_rows` rows and this depth.
static inline struct ggml_nd_i_ahead ggml_nd_i_ahead_of(
        const void * next, int64_t stride, int64_t rows, int64_t bytes, int64_t x_rows, int64_t depth) {
    const int64_t most_per_tile = 16, per_tile = ggml_nd_i_ceil_div(rows, ggml_nd_i_ceil_div(x_rows, GGML_ND_I_TILE_ROWS));
    const struct ggml_nd_i_ahead ahead = { (uintptr_t) next, stride, 16*bytes/depth, ggml_nd_i_min(per_tile, most_per_tile), rows };
    return ahead;
}

static inline struct ggml_nd_i_ahead ggml_nd_i_panel_ahead(struct ggml_nd_i_sheet next, int64_t x_rows, int64_t depth) {
    return ggml_nd_i_ahead_of(next.data, 4*depth, next.stride, 4*depth, x_rows, depth);
}
