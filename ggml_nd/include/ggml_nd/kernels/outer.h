//
// The product kernel in floats, which every product, convolution and attention shares
//
// Weights lie transposed in panels, so that a vector holds one column of several rows. A tile multiplies a panel by
// single numbers of a few rows of x, and no sum has to cross a vector.
//

#define GGML_ND_I_TILE_ROWS 6

// Vectors in a panel's width. With the rows, they fill the registers.
#ifdef __aarch64__
#    define GGML_ND_I_PANEL_VECTORS_128 4
#else
#    define GGML_ND_I_PANEL_VECTORS_128 2
#endif
#define GGML_ND_I_PANEL_VECTORS_256 2
#define GGML_ND_I_PANEL_VECTORS_512 4

// Rows of memory that a later call reads. Each tile prefetches a few of them on its way.
struct ggml_nd_i_ahead {
    uintptr_t next;
    int64_t   stride, step, rows_per_tile, rows;  // `step` is the bytes of a row that go with 16 of the depth
};

// Rows that lie in runs of `length` floats. Run r of row j starts `shift` floats after starts[r*stride + j].
struct ggml_nd_i_scattered {
    const float * const * starts;
    int64_t               stride, length, shift;
};

// y = start + x*panel. The start is zeros if it has no data, a bias if it has no stride, or y itself.
struct ggml_nd_i_outer {
    struct ggml_nd_i_sheet y, start, x, panel;
    int64_t                rows, columns, depth;
    struct ggml_nd_i_ahead ahead;
    const struct ggml_nd_i_scattered * scattered;  // in place of x, or NULL
    const struct ggml_nd_i_step      * bound;      // for the sums in floats, or NULL
};

// Cuts `rows` into tiles of at most `most`, as evenly as can be, and runs a statement for each `row` and its `count`.
#define GGML_ND_I_EACH_TILE(rows, most, ...)                                                                      \
    for (int64_t row = 0, left = ggml_nd_i_ceil_div(rows, most), count; left > 0; row += count, left--) {         \
        count = (rows) - row > ((most) - 1)*left ? ggml_nd_i_min(most, (rows) - row) : ggml_nd_i_min((most) - 1, (rows) - row); \
        __VA_ARGS__                                                                                               \
    }

// Each of `height` rows of a tile, and each of its vectors with the number `n` of floats in it.
#define GGML_ND_I_EACH_SUM(height, vectors, ...)                                                                  \
    GGML_ND_I_FOR(j, height) GGML_ND_I_FOR(v, vectors) {                                                          \
        const int64_t n = v + 1 < (vectors) ? (int64_t) lanes : last;                                             \
        GGML_UNUSED(n);                                                                                           \
        __VA_ARGS__;                                                                                              \
    }

// A tile that has fewer rows than its kernel repeats the last.
#define GGML_ND_I_START_SUMS(bits, height, vectors, t)                                                            \
    vector sums[height][vectors];                                                                                 \
    if (!(t)->start.data) {                                                                                       \
        GGML_ND_I_EACH_SUM(height, vectors, sums[j][v] = GGML_ND_I_ALL(0.0f))                                     \
    } else if (!(t)->start.stride) {                                                                              \
        GGML_ND_I_EACH_SUM(height, vectors, sums[j][v] = j ? sums[0][v] : ggml_nd_i_load_##bits((t)->start.data + v*lanes, n)) \
    } else {                                                                                                      \
        GGML_ND_I_EACH_SUM(height, vectors, sums[j][v] = ggml_nd_i_load_##bits(                                   \
            (t)->start.data + (row + ggml_nd_i_min(j, count - 1))*(t)->start.stride + v*lanes, n))                \
    }

#define GGML_ND_I_STORE_SUMS(bits, height, vectors, t)                                                            \
    const int64_t y_stride = (t)->y.stride;                                                                       \
    float * y = (t)->y.data + row*y_stride;                                                                       \
    GGML_ND_I_EACH_SUM(height, vectors,                                                                           \
        if (j < count) { y += j && !v ? y_stride : 0; ggml_nd_i_store_##bits(y + v*lanes, sums[j][v], n); })

GGML_ND_I_INLINE void ggml_nd_i_fetch_ahead(const struct ggml_nd_i_ahead * ahead, int64_t sixteens) {
    for (int64_t row = 0; row < ahead->rows_per_tile; row++) {
        GGML_ND_I_PREFETCH(ahead->next, row*ahead->stride + sixteens*ahead->step);
    }
}

GGML_ND_I_INLINE void ggml_nd_i_move_ahead(struct ggml_nd_i_ahead * ahead) {
    if (ahead->rows_per_tile) {
        ahead->next += (uintptr_t) (ahead->rows_per_tile*ahead->stride);
        ahead->rows -= ahead->rows_per_tile;
        ahead->rows_per_tile = ggml_nd_i_min(ahead->rows_per_tile, ahead->rows);
    }
}

#if defined(GGML_ND_I_AVX2) && defined(__OPTIMIZE__)
#    define GGML_ND_I_IN_REGISTER(v) __asm__("" : "+v"(v))  // so that it is loaded once, not by each product
#else
#    define GGML_ND_I_IN_REGISTER(v) ((void) (v))
#endif

#define GGML_ND_I_OUTER_TILE(bits, height, vectors)                                                               \
    {                                                                                                             \
        const float * panel = t->panel.data;                                                                      \
        GGML_ND_I_START_SUMS(bits, height, vectors, t)                                                            \
        for (int64_t done = 0; done < depth; done += length, starts += runs.stride) {                             \
            const float * x[height];                                                                              \
            GGML_ND_I_FOR(j, height) { x[j] = starts[ggml_nd_i_min(j, count - 1)] + runs.shift; }                 \
            for (int64_t k = 0; k < length; ) {                                                                   \
                ggml_nd_i_fetch_ahead(&t->ahead, (done + k) >> 4);                                                \
                for (const int64_t end = ggml_nd_i_min(k + chunk, length); k < end; k++, panel += panel_stride) { \
                    vector weights[vectors];                                                                      \
                    GGML_ND_I_FOR(v, vectors) {                                                                   \
                        weights[v] = ((const vector *) panel)[v];                                                 \
                        GGML_ND_I_IN_REGISTER(weights[v]);                                                        \
                    }                                                                                             \
                    GGML_ND_I_FOR(j, height) {                                                                    \
                        const vector factor = GGML_ND_I_ALL(x[j][k]);                                             \
                        GGML_ND_I_FOR(v, vectors) { sums[j][v] = GGML_ND_I_FMA_##bits(weights[v], factor, sums[j][v]); } \
                    }                                                                                             \
                }                                                                                                 \
            }                                                                                                     \
        }                                                                                                         \
        GGML_ND_I_BOUND(bits, t->bound, (height)*(vectors), sums[k/(vectors)][k % (vectors)])                     \
        GGML_ND_I_STORE_SUMS(bits, height, vectors, t)                                                            \
    }

// Picks the tile for the number of vectors. Those that the panel has no room for are never compiled.
#define GGML_ND_I_BY_VECTORS(TILE, bits, height)                                                                  \
    if      (GGML_ND_I_PANEL_VECTORS_##bits > 2 && width == 4) TILE(bits, height, 4)                              \
    else if (GGML_ND_I_PANEL_VECTORS_##bits > 2 && width == 3) TILE(bits, height, 3)                              \
    else if (width == 2)                                       TILE(bits, height, 2)                              \
    else                                                       TILE(bits, height, 1)

#define GGML_ND_I_DEFINE_OUTER(TARGET, bits)                                                                      \
    TARGET static inline void ggml_nd_i_outer_##bits(struct ggml_nd_i_outer * t) {                                \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        const int64_t width = ggml_nd_i_ceil_div(t->columns, lanes), last = t->columns - (width - 1)*lanes;       \
        const struct ggml_nd_i_scattered whole_rows = { NULL, 0, t->depth, 0 }, runs = t->scattered ? *t->scattered : whole_rows; \
        const int64_t rows = t->rows, depth = t->depth, length = runs.length, panel_stride = t->panel.stride;     \
        GGML_ND_I_EACH_TILE(rows, GGML_ND_I_TILE_ROWS,                                                            \
            const float * own[GGML_ND_I_TILE_ROWS], * const * starts = runs.starts ? runs.starts + row : own;     \
            const int64_t chunk = t->ahead.rows_per_tile ? 16 : length;                                           \
            own[0] = t->x.data + row*t->x.stride;                                                                 \
            GGML_ND_I_FOR(j, GGML_ND_I_TILE_ROWS - 1) { own[j + 1] = (const float *) ((uintptr_t) own[j] + (uintptr_t) (4*t->x.stride)); } \
            if      (count == 6) { GGML_ND_I_BY_VECTORS(GGML_ND_I_OUTER_TILE, bits, 6) }                          \
            else if (count > 2)  { GGML_ND_I_BY_VECTORS(GGML_ND_I_OUTER_TILE, bits, 5) }                          \
            else                 { GGML_ND_I_BY_VECTORS(GGML_ND_I_OUTER_TILE, bits, 2) }                          \
            ggml_nd_i_move_ahead(&t->ahead);)                                                                     \
    }                                                                                                             \
    static const int64_t ggml_nd_i_lanes_##bits = sizeof(ggml_nd_i_f##bits)/sizeof(float);                        \
    static const int64_t ggml_nd_i_panel_width_##bits = GGML_ND_I_PANEL_VECTORS_##bits*sizeof(ggml_nd_i_f##bits)/sizeof(float);

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_OUTER)
