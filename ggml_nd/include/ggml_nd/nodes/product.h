//
// Products of rows with weights, which round differently from ggml
//
// A block of x stays in the second cache while the panels of the weights go by. A convolution reads its windows where they
// lie, or gathers them if its groups have very few channels or very many.
//

#define GGML_ND_I_FINISHED_ROWS 24  // at a time, while they are in the first cache

// y = x*weights, for one matrix of a batch or one group of a convolution.
struct ggml_nd_i_product {
    const struct ggml_tensor        * dst;
    const struct ggml_nd_i_fusion   * fusion;
    const struct ggml_nd_i_windows  * windows;   // that are the rows of x, or NULL
    const struct ggml_nd_i_integers * integers;  // or NULL
    struct ggml_nd_i_matrix           weights, x;
    const float                     * packed;
    struct ggml_nd_i_sheet            y;
    int64_t                           columns, length, group;
    int64_t                           first_row, first_column;  // of y within the result
    int64_t                           block_rows, depth, first_own_row;
    bool                              is_small;  // its packed weights stay in the cache, and its blocks are a few whole rows of y
    float                           * gathered, * panel, * stage;
    const float                    ** listed;    // the windows of a block, or NULL
    const float                     * zeros;
    struct ggml_nd_i_rounded          rounded;
    // Makes the panel of some columns and of a part that is a multiple of `taps`, or is NULL.
    void (* gather_panel)(const struct ggml_nd_i_product *, struct ggml_nd_i_sheet, struct ggml_nd_i_range, struct ggml_nd_i_range);
    int64_t taps;
};

// Sets the sizes of the blocks, and takes their memory, which the caller frees.
static inline char * ggml_nd_i_prepare_product(struct ggml_nd_i_product * p, int64_t rows) {
    p->integers = ggml_nd_i_integers_for(p->weights.type);
    p->is_small = p->packed && p->columns*p->length <= 1 << 15;
    const int64_t block = ggml_blck_size(p->weights.type), run = p->windows ? p->windows->group_in : 0;
    const bool    is_listed = run >= 8 && run <= GGML_ND_I_MOST_DEPTH && run % block == 0 && !p->integers;
    const bool    is_in_place = is_listed || (!p->windows && p->x.type == GGML_TYPE_F32);
    const int64_t width = GGML_ND_I_WIDEST(ggml_nd_i_panel_width), few_rows = ggml_nd_i_max(12, ggml_nd_i_min(96, 4*GGML_ND_I_PIECE/p->columns));
    const int64_t unit = is_listed ? run : p->taps, panel = (width + GGML_ND_I_MOST_LANES)*GGML_ND_I_MOST_DEPTH;
    p->depth      = unit ? unit*ggml_nd_i_even_part(p->length/unit, GGML_ND_I_MOST_DEPTH/unit, 1)
                         : ggml_nd_i_even_part(p->length, GGML_ND_I_MOST_DEPTH, ggml_nd_i_max(16, block));
    p->block_rows = ggml_nd_i_even_part(rows, p->is_small ? few_rows : p->integers && is_in_place ? 528 : 264, GGML_ND_I_TILE_ROWS);
    const int64_t gathered = is_in_place ? 0 : p->block_rows*(p->depth + 32), blocks = p->integers ? p->depth/16 : 0;
    const int64_t table = is_listed ? 2*p->block_rows*(p->length/run) : 0, zeros = is_listed ? p->windows->channels : 0;
    struct ggml_nd_i_scratch scratch = ggml_nd_i_new_scratch(gathered + table + zeros + 7*p->block_rows*blocks + panel + GGML_ND_I_STAGE);
    p->listed         = is_listed ? (const float **) (void *) ggml_nd_i_take(&scratch, table) : NULL;
    p->zeros          = ggml_nd_i_take_zeros(&scratch, zeros);
    p->gathered       = ggml_nd_i_take(&scratch, gathered);
    p->panel          = ggml_nd_i_take(&scratch, panel);
    p->stage          = ggml_nd_i_take(&scratch, GGML_ND_I_STAGE);
    p->rounded.bytes  = ggml_nd_i_sheet_at(ggml_nd_i_take(&scratch, 4*p->block_rows*blocks), 4*blocks);
    const int64_t used = p->integers ? p->depth/ggml_nd_i_block_of(p->weights.type) : 0;
    p->rounded.scales = ggml_nd_i_sheet_at(ggml_nd_i_take(&scratch, p->block_rows*used), used);
    p->rounded.starts = ggml_nd_i_sheet_at(ggml_nd_i_take(&scratch, p->block_rows*used), used);
    p->rounded.sums   = ggml_nd_i_sheet_at(ggml_nd_i_take(&scratch, p->block_rows*used), used);
    return scratch.memory;
}

static inline struct ggml_nd_i_sheet ggml_nd_i_block_of_x(const struct ggml_nd_i_product * p, struct ggml_nd_i_range rows, struct ggml_nd_i_range part) {
    const int64_t count = rows.end - rows.begin, depth = part.end - part.begin;
    struct ggml_nd_i_sheet x = ggml_nd_i_sheet_at(p->gathered, (p->depth + 16) | 16);  // an odd number of lines, to use every set of the cache
    if (p->listed) {
        x.stride = 0;
    } else if (p->windows) {
        ggml_nd_i_gather_windows(x, p->windows, p->group, rows, part);
    } else {
        x = ggml_nd_i_floats_of(ggml_nd_i_corner(p->x, rows.begin, part.begin), count, depth, p->gathered);
    }
    if (p->integers) {
        p->integers->round(&p->rounded, x, count, depth, ggml_nd_i_block_of(p->weights.type), p->integers->offset);
    }
    return x;
}

static inline struct ggml_nd_i_sheet ggml_nd_i_panel_of(const struct ggml_nd_i_product * p, int64_t column, int64_t columns, struct ggml_nd_i_range part) {
    if (p->packed) {
        return ggml_nd_i_panel_at(p->packed, p->columns, p->length, column, part.begin);
    }
    // Gathering writes whole vectors, and so needs room after each row.
    const struct ggml_nd_i_sheet panel = ggml_nd_i_sheet_at(p->panel, ggml_nd_i_packed_floats(columns, 1) + (p->gather_panel ? GGML_ND_I_WIDEST(ggml_nd_i_lanes) : 0));
    if (p->gather_panel) {
        p->gather_panel(p, panel, ggml_nd_i_span(column, column + columns), part);
        return panel;
    }
    const struct ggml_nd_i_matrix corner = ggml_nd_i_corner(p->weights, column, part.begin);
    if (p->integers) {
        ggml_nd_i_pack_blocks(panel, corner, columns, part.end - part.begin, p->integers->offset, p->stage);
    } else {
        ggml_nd_i_pack(panel, corner, columns, part.end - part.begin, p->stage);
    }
    return panel;
}

// The weights of the panel that starts at this column and this place in their rows.
static inline struct ggml_nd_i_ahead ggml_nd_i_weights_ahead(const struct ggml_nd_i_product * p, int64_t column, int64_t start, int64_t rows) {
    if (p->packed) {
        return ggml_nd_i_panel_ahead(ggml_nd_i_panel_at(p->packed, p->columns, p->length, column, start), rows, p->depth);
    }
    return ggml_nd_i_ahead_of(ggml_nd_i_corner(p->weights, column, start).data, p->weights.stride, ggml_nd_i_rest_of_panel(column, p->columns),
                              (int64_t) ggml_row_size(p->weights.type, p->depth), rows, p->depth);
}

// `row` is the first within the block.
static inline void ggml_nd_i_multiply_integers(const struct ggml_nd_i_product * p, struct ggml_nd_i_outer * t, int64_t row) {
    const int64_t block = ggml_nd_i_block_of(p->weights.type);
    p->integers->outer(t, &p->rounded, row, block);
    if (ggml_nd_i_has_minima(p->weights.type)) {
        const struct ggml_nd_i_sheet sums = p->rounded.sums;
        struct ggml_nd_i_outer minima = {
            t->y, t->y, { sums.data + row*sums.stride, sums.stride },
            { t->panel.data + (t->depth/4 + t->depth/block)*t->panel.stride, t->panel.stride },
            t->rows, t->columns, t->depth/block, { 0, 0, 0, 0, 0 }, NULL, NULL };
        GGML_ND_I_WIDEST(ggml_nd_i_outer)(&minima);
    }
}

// One block of x, which has these rows and this part of their length, times each panel.
static inline void ggml_nd_i_multiply_part(
        const struct ggml_nd_i_product * p, struct ggml_nd_i_range rows, struct ggml_nd_i_range columns, struct ggml_nd_i_range part) {
    const struct ggml_nd_i_sheet x = ggml_nd_i_block_of_x(p, rows, part);
    const float * bias = ggml_nd_i_bias_of(p->dst, p->fusion);
    const int64_t count = rows.end - rows.begin, tiles = ggml_nd_i_ceil_div(count, GGML_ND_I_TILE_ROWS);
    const int64_t most_tiles = p->is_small ? tiles : GGML_ND_I_FINISHED_ROWS/GGML_ND_I_TILE_ROWS, run = p->listed ? p->windows->group_in : 1;
    const int64_t top = p->first_row + rows.begin, left = p->first_column, listed = part.begin/run*p->block_rows;
    struct ggml_nd_i_scattered windows = { NULL, p->block_rows, run, p->group*run };
    struct ggml_nd_i_outer t;
    memset(&t, 0, sizeof(t));
    t.depth     = part.end - part.begin;
    t.scattered = p->listed ? &windows : NULL;
    t.bound     = part.end == p->length && !p->integers ? ggml_nd_i_sole_bound(p->fusion) : NULL;
    const bool finishes = part.end == p->length && !t.bound;
    for (int64_t column = columns.begin; column < columns.end; column += t.columns) {
        t.columns = ggml_nd_i_rest_of_panel(column, columns.end);
        t.panel   = ggml_nd_i_panel_of(p, column, t.columns, part);
        if (p->is_small ? rows.begin == p->first_own_row : !p->gather_panel) {
            t.ahead = column + t.columns < columns.end ? ggml_nd_i_weights_ahead(p, column + t.columns, part.begin, count)
                                                       : ggml_nd_i_weights_ahead(p, columns.begin, part.end < p->length ? part.end : 0, count);
        } else if (p->is_small && !p->windows && column == columns.begin) {  // the weights are near by now, and the next block of x is not
            t.ahead = ggml_nd_i_ahead_of(ggml_nd_i_corner(p->x, rows.end - 1, part.begin).data, p->x.stride, count, 4*t.depth, count, t.depth);
        }
        // Each pass has whole tiles, and the rows that the last tile would lack are taken from all of them in turn.
        for (int64_t tile = 0, row = 0, lacking = tiles*GGML_ND_I_TILE_ROWS - count; tile < tiles; tile += most_tiles, row += t.rows) {
            const int64_t own = ggml_nd_i_min(most_tiles, tiles - tile);
            const int64_t taken = ggml_nd_i_min(own, lacking);
            lacking -= taken;
            t.rows  = ggml_nd_i_min(own*GGML_ND_I_TILE_ROWS - taken, count - row);
            t.x     = ggml_nd_i_sheet_at(x.data + row*x.stride, x.stride);
            t.y     = ggml_nd_i_sheet_at(p->y.data + (rows.begin + row)*p->y.stride + column, p->y.stride);
            t.start = part.begin ? t.y : ggml_nd_i_sheet_at(bias ? bias + left + column : NULL, 0);
            windows.starts = p->listed ? p->listed + listed + row : NULL;
            p->integers ? ggml_nd_i_multiply_integers(p, &t, row) : GGML_ND_I_WIDEST(ggml_nd_i_outer)(&t);
            if (finishes && !p->is_small) {
                ggml_nd_i_finish(p->dst, p->fusion, ggml_nd_i_span(top + row, top + row + t.rows), ggml_nd_i_span(left + column, left + column + t.columns));
            }
        }
    }
    if (finishes && p->is_small) {
        ggml_nd_i_finish(p->dst, p->fusion, ggml_nd_i_span(top, top + count), ggml_nd_i_span(left + columns.begin, left + columns.end));
    }
}

static inline void ggml_nd_i_start_block(const struct ggml_nd_i_product * p, struct ggml_nd_i_range rows) {
    if (p->listed) {
        ggml_nd_i_list_windows(p->listed, p->block_rows, p->windows, rows, p->zeros);
    }
}

static inline void ggml_nd_i_multiply_block(const struct ggml_nd_i_product * p, struct ggml_nd_i_range rows, struct ggml_nd_i_range columns) {
    for (int64_t start = 0; start < p->length; start += p->depth) {
        ggml_nd_i_multiply_part(p, rows, columns, ggml_nd_i_span(start, ggml_nd_i_min(start + p->depth, p->length)));
    }
}

// Calls `choose` for each of `count` matrices of which this thread has a part, to set its operands in `p`.
static inline void ggml_nd_i_multiply_each(
        struct ggml_nd_i_product * p, int64_t rows, int64_t count, void (* choose)(struct ggml_nd_i_product *, int64_t), int ith, int nth) {
    const int64_t lanes = GGML_ND_I_WIDEST(ggml_nd_i_lanes), vectors = ggml_nd_i_ceil_div(p->columns, lanes);
    // Matrices of a batch share nothing, so a cut between them is free. The groups of an image share its lines.
    const double row_cost = count > 1 && !p->windows ? 0 : 96.0/(double) lanes;
    const struct ggml_nd_i_part own = ggml_nd_i_own_part(rows, count*vectors, row_cost, 16, ith, nth);
    if (own.rows.begin == own.rows.end || own.columns.begin == own.columns.end) {
        return;
    }
    choose(p, 0);
    p->first_own_row = own.rows.begin;
    char * memory = ggml_nd_i_prepare_product(p, own.rows.end - own.rows.begin);
    for (int64_t row = own.rows.begin; row < own.rows.end; row += p->block_rows) {
        const struct ggml_nd_i_range block = ggml_nd_i_span(row, ggml_nd_i_min(row + p->block_rows, own.rows.end));
        ggml_nd_i_start_block(p, block);
        for (int64_t matrix = own.columns.begin/vectors; matrix*vectors < own.columns.end; matrix++) {
            const struct ggml_nd_i_range columns = ggml_nd_i_columns_in(
                ggml_nd_i_span(ggml_nd_i_max(own.columns.begin - matrix*vectors, 0), own.columns.end - matrix*vectors), lanes, p->columns);
            choose(p, matrix);
            ggml_nd_i_multiply_block(p, block, columns);
        }
    }
    free(memory);
}

static inline struct ggml_nd_i_product ggml_nd_i_product_of(const struct ggml_tensor * dst, const void * fusion, int64_t columns) {
    struct ggml_nd_i_product p;
    memset(&p, 0, sizeof(p));
    p.dst     = dst;
    p.fusion  = (const struct ggml_nd_i_fusion *) fusion;
    p.columns = columns;
    p.length  = dst->src[0]->ne[0];
    return p;
}

//
// mul_mat
//

static inline void ggml_nd_i_choose_matrix(struct ggml_nd_i_product * p, int64_t matrix) {
    const struct ggml_tensor * dst = p->dst, * a = dst->src[0];
    const int64_t i2 = matrix % dst->ne[2], i3 = matrix/dst->ne[2];
    p->weights   = ggml_nd_i_matrix_of(a, i2/(dst->ne[2]/a->ne[2]), i3/(dst->ne[3]/a->ne[3]));
    p->x         = ggml_nd_i_matrix_of(dst->src[1], i2, i3);
    p->y         = ggml_nd_i_sheet_at(ggml_nd_i_row(dst, 0, i2, i3), (int64_t) dst->nb[1]/4);
    p->packed    = p->fusion ? p->fusion->packed : NULL;
    p->first_row = matrix*dst->ne[1];
}

// Where one matrix of weights serves a dense batch, all of that is one product.
static inline int64_t ggml_nd_i_rows_of_product(const struct ggml_tensor * node) {
    return ggml_is_matrix(node->src[0]) && ggml_is_contiguous(node->src[1]) && ggml_is_contiguous(node) && node->ne[1] > 1 ? ggml_nrows(node) : node->ne[1];
}

GGML_ND_I_KERNEL(mul_mat) {
    struct ggml_nd_i_product p = ggml_nd_i_product_of(dst, userdata, dst->ne[0]);
    const int64_t rows = ggml_nd_i_rows_of_product(dst);
    ggml_nd_i_multiply_each(&p, rows, ggml_nrows(dst)/rows, ggml_nd_i_choose_matrix, ith, nth);
}

static inline bool ggml_nd_i_has_float_rows(const struct ggml_tensor * x) {
    return (x->type == GGML_TYPE_F32 || x->type == GGML_TYPE_F16) && ggml_nd_i_has_rows(x) && x->nb[1] % x->nb[0] == 0;
}

// Whether the float kernel beats ggml's, which may use wider vectors than this file was compiled for.
static inline bool ggml_nd_i_has_fast_products(void) {
#if !defined(__OPTIMIZE__) || !GGML_ND_VECTOR_BYTES
    return false;
#elif defined(__aarch64__)
    return true;
#else
    return GGML_ND_I_WIDEST(ggml_nd_i_lanes) >= 8;
#endif
}

// With few rows on either side, transposing does not pay. Quantized weights in floats pay only with AVX-512.
static inline ggml_custom_op_t ggml_nd_i_for_product(const struct ggml_tensor * node) {
    const struct ggml_tensor * a = node->src[0], * b = node->src[1];
    const bool is_widened = ggml_is_quantized(a->type) && !ggml_nd_i_integers_for(a->type);
    const bool has_weights = ggml_nd_i_has_float_rows(a) || (a->type != GGML_TYPE_F32 && ggml_nd_i_has_rows(a) && ggml_nd_i_can_widen(a->type));
    const bool pays = node->ne[0] >= 16 && ggml_nd_i_rows_of_product(node) >= (is_widened ? 64 : 12) &&
                      (!is_widened || GGML_ND_I_WIDEST(ggml_nd_i_lanes) == 16);
    return ggml_nd_i_has_fast_products() && has_weights && pays && ggml_nd_i_has_float_rows(b) && ggml_nd_i_has_f32_rows(node) &&
           !ggml_nd_i_has_params_from(node, 1) && !ggml_is_empty(a) ? ggml_nd_i_mul_mat : NULL;
}
