//
// A fused node
//
// Its `maker` is a product, a convolution or a norm, whose kernel writes the result a piece at a time. It hands each piece
// to ggml_nd_i_finish, which runs the elementwise steps while the piece is still in the cache. Rows and columns are
// those of the maker's result, with all outer dims merged.
//

#define GGML_ND_I_MOST_MEMBERS 16    // nodes that become steps of one
#define GGML_ND_I_SLOTS        9     // sheets for their values, of which the first is the result itself
#define GGML_ND_I_PIECE        1024  // floats in a slot

// How a source repeats: row r of the result reads its row r/inner % period, which has one number or one for each column.
struct ggml_nd_i_spread {
    int64_t inner, period;
    bool    has_columns;
};

struct ggml_nd_i_fusion {
    ggml_custom_op_t        maker;   // or NULL
    int64_t                 ne[GGML_MAX_DIMS];
    const float           * packed;  // the maker's weights, or NULL
    int                     bias;    // the source that the maker starts its sums from, or 0
    int                     n_steps, first_source, n_sources;
    struct ggml_nd_i_step   steps[2*GGML_ND_I_MOST_MEMBERS];  // the sheets of the sources follow the slots
    struct ggml_nd_i_spread spreads[GGML_MAX_SRC];
    void                 (* run_steps)(const struct ggml_nd_i_step *, int, const struct ggml_nd_i_sheet *, int64_t, int64_t);
};

static inline struct ggml_nd_i_range ggml_nd_i_span(int64_t begin, int64_t end) {
    const struct ggml_nd_i_range range = { begin, end };
    return range;
}

static inline bool ggml_nd_i_is_dense(const struct ggml_tensor * x) {
    return ggml_nd_i_has_f32_rows(x) && ggml_is_contiguous(x);
}

static inline const float * ggml_nd_i_bias_of(const struct ggml_tensor * dst, const struct ggml_nd_i_fusion * f) {
    return f && f->bias ? (const float *) dst->src[f->bias]->data : NULL;
}

// The only step, if that is one which a kernel can run as it stores its sums. Otherwise NULL.
static inline const struct ggml_nd_i_step * ggml_nd_i_sole_bound(const struct ggml_nd_i_fusion * f) {
    return f && f->n_steps == 1 && (f->steps[0].op == GGML_ND_I_RELU || f->steps[0].op == GGML_ND_I_CLAMP) ? f->steps : NULL;
}

static inline void ggml_nd_i_finish(
        const struct ggml_tensor * dst, const struct ggml_nd_i_fusion * f, struct ggml_nd_i_range rows, struct ggml_nd_i_range columns) {
    if (!f || !f->n_steps) {
        return;
    }
    float room[(GGML_ND_I_SLOTS - 1)*GGML_ND_I_PIECE + GGML_ND_I_MOST_LANES];
    float * slots = room + (0 - (uintptr_t) room) % GGML_ND_I_LINE/sizeof(float);
    struct ggml_nd_i_sheet sheets[GGML_ND_I_SLOTS + GGML_MAX_SRC];
    for (int64_t column = columns.begin; column < columns.end; column += GGML_ND_I_PIECE) {
        const int64_t width = ggml_nd_i_min(GGML_ND_I_PIECE, columns.end - column), most = GGML_ND_I_PIECE/(int) width;
        for (int slot = 1; slot < GGML_ND_I_SLOTS; slot++) {
            sheets[slot] = ggml_nd_i_sheet_at(slots + (slot - 1)*GGML_ND_I_PIECE, width);
        }
        for (int64_t row = rows.begin, count; row < rows.end; row += count) {
            count = ggml_nd_i_min(most, rows.end - row);
            sheets[0] = ggml_nd_i_sheet_at((float *) dst->data + row*dst->ne[0] + column, dst->ne[0]);
            for (int k = f->first_source; k < f->n_sources; k++) {
                const struct ggml_nd_i_spread s = f->spreads[k];
                const int64_t length = s.has_columns ? dst->ne[0] : 1, outer = s.inner == 1 ? row : row < s.inner ? 0 : row/s.inner;
                const int64_t own = ggml_nd_i_wrap(outer, s.period);
                count = ggml_nd_i_min(count, s.inner == 1 ? s.period - own : (outer + 1)*s.inner - row);
                sheets[GGML_ND_I_SLOTS + k] = ggml_nd_i_sheet_at(
                    (const float *) dst->src[k]->data + own*length + (s.has_columns ? column : 0), s.inner == 1 ? length : 0);
            }
            f->run_steps(f->steps, f->n_steps, sheets, count, width);
        }
    }
}

// A thread's part of a grid. Of the ways to cut it, the threads take the one whose parts cost least, where fetching what
// a row needs costs as much as `row_cost` more columns, and the reverse.
struct ggml_nd_i_part {
    struct ggml_nd_i_range rows, columns;
};

static inline struct ggml_nd_i_part ggml_nd_i_own_part(int64_t rows, int64_t columns, double row_cost, double column_cost, int ith, int nth) {
    double least = DBL_MAX;
    int across = 1;
    for (int parts = 1; parts <= nth; parts++) {
        const double time = ((double) ggml_nd_i_ceil_div(rows, nth/parts) + column_cost)*((double) ggml_nd_i_ceil_div(columns, parts) + row_cost);
        across = time < least ? parts : across;
        least  = time < least ? time : least;
    }
    const int down = nth/across, team = ith/across < down ? ith/across : down, next = team < down ? team + 1 : down;
    const struct ggml_nd_i_part part = {
        { ggml_nd_i_share(rows, team, down), ggml_nd_i_share(rows, next, down) },
        { ggml_nd_i_share(columns, ith % across, across), ggml_nd_i_share(columns, ith % across + 1, across) } };
    return part;
}

// The columns that a range of vectors covers.
static inline struct ggml_nd_i_range ggml_nd_i_columns_in(struct ggml_nd_i_range vectors, int64_t lanes, int64_t columns) {
    return ggml_nd_i_span(ggml_nd_i_min(vectors.begin*lanes, columns), ggml_nd_i_min(vectors.end*lanes, columns));
}

GGML_ND_I_KERNEL(fused) {
    const struct ggml_nd_i_fusion * f = (const struct ggml_nd_i_fusion *) userdata;
    struct ggml_tensor shaped = *dst;
    for (int dim = 0; dim < GGML_MAX_DIMS; dim++) {
        shaped.ne[dim] = f->ne[dim];
        shaped.nb[dim] = dim ? shaped.nb[dim - 1]*(size_t) f->ne[dim - 1] : sizeof(float);
    }
    if (f->maker) {
        f->maker(&shaped, ith, nth, userdata);
        return;
    }
    const struct ggml_nd_i_part own = ggml_nd_i_own_part(ggml_nrows(&shaped), ggml_nd_i_ceil_div(f->ne[0], 16), 4, 0, ith, nth);
    ggml_nd_i_finish(&shaped, f, own.rows, ggml_nd_i_columns_in(own.columns, 16, f->ne[0]));
}
