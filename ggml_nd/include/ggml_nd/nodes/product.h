//
// mul_mat by outer products, which rounds differently from ggml
//
// A block of a's rows is transposed into panels, so that a vector holds one column of several rows. A tile multiplies
// a panel by single numbers of a few rows of b, and no sum has to cross a vector.
//

#if defined(GGML_ND_I_AVX2) && defined(__OPTIMIZE__)

#define GGML_ND_I_PANEL_ROWS    64         // at most
#define GGML_ND_I_PANEL_DEPTH   512        // so that a tile's rows of b stay in the first cache
#define GGML_ND_I_PANEL_BLOCK   (3 << 16)  // bytes of panels, which stay in the second cache while b goes by
#define GGML_ND_I_PANEL_COLUMNS 6          // rows of b in a tile

struct ggml_nd_i_outer {
    const float * panel, * b[GGML_ND_I_PANEL_COLUMNS];
    float       * y[GGML_ND_I_PANEL_COLUMNS];
    int64_t       depth, rows, columns;
    bool          continues;  // adds to what y holds
    // Prefetched on the way: some rows of a's next block, and the next rows of b.
    uintptr_t     next_a;
    int64_t       next_rows, a_stride, a_unit, next_b;
};

// The panel is `vectors` wide, and y has room for that.
#define GGML_ND_I_OUTER_TILE(bits, vectors, columns)                                                              \
    {                                                                                                             \
        vector sums[columns][vectors];                                                                            \
        const float * b[columns], * a = t->panel;                                                                 \
        GGML_ND_I_FOR(j, columns) {                                                                               \
            b[j] = t->b[j];                                                                                       \
            GGML_ND_I_FOR(v, vectors) {                                                                           \
                sums[j][v] = GGML_ND_I_ALL(0.0f);                                                                 \
                GGML_ND_I_PREFETCH(t->y[j], v*bits/8);                                                            \
            }                                                                                                     \
        }                                                                                                         \
        for (int64_t k = 0; k < t->depth; ) {                                                                     \
            for (int64_t row = 0; row < t->next_rows; row++) {                                                    \
                GGML_ND_I_PREFETCH(t->next_a, row*t->a_stride + k*t->a_unit);                                     \
            }                                                                                                     \
            if (t->next_b) {                                                                                      \
                GGML_ND_I_FOR(j, columns) { GGML_ND_I_PREFETCH(b[j] + k, t->next_b); }                            \
            }                                                                                                     \
            for (const int64_t end = ggml_nd_i_min(k + 16, t->depth); k < end; k++, a += vectors*bits/32) {       \
                vector column[vectors];                                                                           \
                GGML_ND_I_FOR(v, vectors) {                                                                       \
                    column[v] = ((const vector *) a)[v];                                                          \
                    __asm__("" : "+v"(column[v]));  /* loaded once, not by each product */                        \
                }                                                                                                 \
                GGML_ND_I_FOR(j, columns) {                                                                       \
                    const vector factor = _mm##bits##_set1_ps(b[j][k]);                                           \
                    GGML_ND_I_FOR(v, vectors) { sums[j][v] = GGML_ND_I_FMA_##bits(column[v], factor, sums[j][v]); } \
                }                                                                                                 \
            }                                                                                                     \
        }                                                                                                         \
        const bool continues = t->continues;                                                                      \
        GGML_ND_I_FOR(j, columns) {                                                                               \
            vector * y = (vector *) t->y[j];                                                                      \
            if (continues) {                                                                                      \
                GGML_ND_I_FOR(v, vectors) { sums[j][v] += y[v]; }                                                 \
            }                                                                                                     \
            GGML_ND_I_FOR(v, vectors) { y[v] = sums[j][v]; }                                                      \
        }                                                                                                         \
    }

// shuffles.h has kernels only as wide as the compiler was told, and under the names of the unsigned types.
#define GGML_ND_I_DEFINE_OUTER(TARGET, bits, lanes, vectors)                                                      \
    GGML_ND_I_DEFINE_TRANSPOSE(int32_t, lanes, 4)                                                                 \
    TARGET static inline void ggml_nd_i_turn_##bits(const struct ggml_nd_i_tile * t) {                            \
        if (t->unit == 4 && ggml_nd_i_min(t->n_reads, t->n_writes) >= lanes) {                                    \
            ggml_nd_i_transpose_int32_t_##lanes(*t, false);                                                       \
        } else {                                                                                                  \
            ggml_nd_i_copy_tile(t);                                                                               \
        }                                                                                                         \
    }                                                                                                             \
    TARGET static inline void ggml_nd_i_outer_##bits(const struct ggml_nd_i_outer * t) {                          \
        typedef ggml_nd_i_f##bits vector;                                                                         \
        const bool is_wide = t->rows > vectors/2*bits/32;                                                         \
        if      (is_wide && t->columns == 6) GGML_ND_I_OUTER_TILE(bits, vectors,   6)                             \
        else if (is_wide)                    GGML_ND_I_OUTER_TILE(bits, vectors,   5)                             \
        else if (t->columns == 6)            GGML_ND_I_OUTER_TILE(bits, vectors/2, 6)                             \
        else                                 GGML_ND_I_OUTER_TILE(bits, vectors/2, 5)                             \
    }

GGML_ND_I_DEFINE_OUTER(GGML_ND_I_AVX2, 256, 8, 2)
#ifdef GGML_ND_I_AVX512
GGML_ND_I_DEFINE_OUTER(GGML_ND_I_AVX512, 512, 16, 4)
#endif

struct ggml_nd_i_panels {
    struct ggml_tensor * dst;
    void              (* tile)(const struct ggml_nd_i_outer *);
    void              (* turn)(const struct ggml_nd_i_tile *);
    int64_t              width;  // of a whole panel; a matrix's last may have half of it
    int64_t              unit, depth, block_rows;
    float              * panels;
    struct ggml_nd_i_range  columns;
    struct ggml_nd_i_offset reads[2][GGML_ND_I_PANEL_DEPTH], writes[GGML_ND_I_PANEL_ROWS];
    float                   spare[GGML_ND_I_PANEL_COLUMNS][GGML_ND_I_PANEL_ROWS];
};

// A part of one matrix of a.
struct ggml_nd_i_slab {
    int64_t batch, row, rows, start, depth;
};

static inline const char * ggml_nd_i_slab_source(const struct ggml_tensor * dst, struct ggml_nd_i_slab s) {
    const struct ggml_tensor * a = dst->src[0];
    const int64_t i2 = s.batch % dst->ne[2]/(dst->ne[2]/a->ne[2]), i3 = s.batch/dst->ne[2]/(dst->ne[3]/a->ne[3]);
    return ggml_nd_i_at(a, s.row, i2, i3) + s.start*(int64_t) a->nb[0];
}

// The halves lie in the second half of the floats' memory.
GGML_ND_I_AVX2 static inline void ggml_nd_i_widen(float * floats, int64_t count) {
    for (int64_t i = 0; i < count; i += 8) {
        _mm256_storeu_ps(floats + i, GGML_ND_I_LOAD_f16_256((const char *) floats + 2*(count + i)));
    }
}

// a's columns may have no gaps in place of its rows, and then need no transposing.
static inline void ggml_nd_i_pack(const struct ggml_nd_i_panels * p, struct ggml_nd_i_slab s) {
    const struct ggml_tensor * a = p->dst->src[0];
    const char * source = ggml_nd_i_slab_source(p->dst, s);
    for (int64_t row = 0; row < s.rows; row += p->width) {
        const int64_t rows = ggml_nd_i_min(p->width, s.rows - row), width = 2*rows > p->width ? p->width : p->width/2;
        const int64_t unit = p->unit, count = width*s.depth;
        float * panel = p->panels + row*s.depth;
        const struct ggml_nd_i_tile t = {
            GGML_ND_I_TRANSPOSE, source + row*(int64_t) a->nb[1], (char *) panel + (4 - unit)*count, unit, s.depth, rows, 1,
            p->reads[width < p->width], p->writes, p->writes, false, { 0, 0 }, true };
        if (rows < width) {
            memset(t.dst, 0, (size_t) (count*unit));
        }
        if ((int64_t) a->nb[0] == unit) {
            p->turn(&t);
        } else {
            for (int64_t k = 0; k < s.depth; k++) {
                memcpy(t.dst + k*width*unit, t.src + k*(int64_t) a->nb[0], (size_t) (rows*unit));
            }
        }
        if (unit == 2) {
            ggml_nd_i_widen(panel, count);
        }
    }
}

// A tile that is cut by an edge of the result goes through spare rows.
static inline void ggml_nd_i_cut_tile(struct ggml_nd_i_panels * p, struct ggml_nd_i_outer t) {
    float * y[GGML_ND_I_PANEL_COLUMNS];
    for (int j = 0; j < GGML_ND_I_PANEL_COLUMNS; j++) {
        y[j] = t.y[j];
        t.y[j] = p->spare[j];
        if (t.continues && j < t.columns) {
            memcpy(t.y[j], y[j], (size_t) t.rows*sizeof(float));
        }
    }
    p->tile(&t);
    for (int j = 0; j < t.columns; j++) {
        memcpy(y[j], t.y[j], (size_t) t.rows*sizeof(float));
    }
}

static inline void ggml_nd_i_multiply_slab(struct ggml_nd_i_panels * p, struct ggml_nd_i_slab s, struct ggml_nd_i_slab next) {
    const struct ggml_tensor * dst = p->dst, * a = dst->src[0], * b = dst->src[1];
    const int64_t i2 = s.batch % dst->ne[2], i3 = s.batch/dst->ne[2];
    const int64_t columns = p->columns.end - p->columns.begin, groups = ggml_nd_i_ceil_div(columns, GGML_ND_I_PANEL_COLUMNS);
    const int64_t narrow = columns/groups, wide_groups = columns % groups;
    const int64_t tiles = groups*ggml_nd_i_ceil_div(s.rows, p->width);
    const int64_t ahead = (int64_t) a->nb[0] == p->unit ? ggml_nd_i_min(ggml_nd_i_ceil_div(next.rows, tiles), 16) : 0;
    struct ggml_nd_i_outer t;
    t.depth     = s.depth;
    t.continues = s.start > 0;
    t.next_a    = next.rows ? (uintptr_t) ggml_nd_i_slab_source(dst, next) : 0;
    t.a_stride  = (int64_t) a->nb[1];
    t.a_unit    = (int64_t) a->nb[0];
    for (int64_t group = 0, column = p->columns.begin; group < groups; group++, column += t.columns) {
        t.columns = narrow + (group < wide_groups ? 1 : 0);
        for (int64_t row = 0; row < s.rows; row += p->width) {
            for (int j = 0; j < GGML_ND_I_PANEL_COLUMNS; j++) {
                t.b[j] = ggml_nd_i_row(b, column + ggml_nd_i_min(j, t.columns - 1), i2, i3) + s.start;
                t.y[j] = ggml_nd_i_row(dst, column + ggml_nd_i_min(j, t.columns - 1), i2, i3) + s.row + row;
            }
            t.panel     = p->panels + row*s.depth;
            t.rows      = ggml_nd_i_min(p->width, s.rows - row);
            t.next_b    = row == 0 ? t.columns*(int64_t) b->nb[1] : 0;
            t.next_rows = ggml_nd_i_min(ahead, next.rows);
            if (t.columns >= 5 && (t.rows == p->width || 2*t.rows == p->width)) {
                p->tile(&t);
            } else {
                ggml_nd_i_cut_tile(p, t);
            }
            next.rows -= t.next_rows;
            t.next_a  += (uintptr_t) (t.next_rows*t.a_stride);
        }
    }
}

// Into how many parts the threads cut b. Those that share rows of a each transpose them, which costs as much as some
// columns of the product.
static inline int ggml_nd_i_column_parts(int64_t strips, int64_t columns, int nth) {
    const int64_t packing = 32;
    int64_t least = INT64_MAX;
    int     best = 1;
    for (int parts = 1; parts <= nth; parts++) {
        const int64_t time = ggml_nd_i_ceil_div(strips, nth/parts)*(ggml_nd_i_ceil_div(columns, parts) + packing);
        if (time < least) {
            least = time;
            best = parts;
        }
    }
    return best;
}

// The slab that starts at `strip`, counted in half panels over all matrices. It has no rows if that is `end`.
static inline struct ggml_nd_i_slab ggml_nd_i_slab_at(const struct ggml_nd_i_panels * p, int64_t strip, int64_t end, int64_t start) {
    const int64_t half = p->width/2, per_matrix = ggml_nd_i_ceil_div(p->dst->ne[0], half), row = strip % per_matrix*half;
    const struct ggml_nd_i_slab s = {
        strip/per_matrix, row, ggml_nd_i_min(ggml_nd_i_min(p->block_rows, (end - strip)*half), p->dst->ne[0] - row),
        start, ggml_nd_i_min(p->depth, p->dst->src[0]->ne[0] - start) };
    return s;
}

GGML_ND_I_KERNEL(product) {
    const struct ggml_tensor * a = dst->src[0];
    struct ggml_nd_i_panels p;
    p.tile  = ggml_nd_i_outer_256;
    p.turn  = ggml_nd_i_turn_256;
    p.width = 16;
#ifdef GGML_ND_I_AVX512
    if (GGML_ND_I_HAS_AVX512) {
        p.tile  = ggml_nd_i_outer_512;
        p.turn  = ggml_nd_i_turn_512;
        p.width = 64;
    }
#endif
    const int64_t length = a->ne[0], unit = (int64_t) ggml_type_size(a->type), width = p.width;
    const int64_t strips = ggml_nd_i_ceil_div(dst->ne[0], width/2)*dst->ne[2]*dst->ne[3];
    const int parts = ggml_nd_i_column_parts(strips, dst->ne[1], nth), teams = nth/parts;
    p.dst           = dst;
    p.unit          = unit;
    p.columns.begin = ggml_nd_i_share(dst->ne[1], ith % parts, parts);
    p.columns.end   = ggml_nd_i_share(dst->ne[1], ith % parts + 1, parts);
    if (ith/parts >= teams || p.columns.begin == p.columns.end) {
        return;
    }
    p.depth      = ggml_nd_i_ceil_div(length, 16*ggml_nd_i_ceil_div(length, GGML_ND_I_PANEL_DEPTH))*16;
    p.block_rows = GGML_ND_I_PANEL_BLOCK/(4*p.depth*width)*width;
    for (int64_t k = 0; k < p.depth; k++) {
        p.reads[0][k].src = p.reads[1][k].src = k*unit;
        p.reads[0][k].dst = k*unit*width;
        p.reads[1][k].dst = k*unit*width/2;
    }
    for (int64_t row = 0; row < width; row++) {
        p.writes[row].src = row*(int64_t) a->nb[1];
        p.writes[row].dst = row*unit;
    }
    memset(p.spare, 0, sizeof(p.spare));

    char * memory = (char *) malloc(GGML_ND_I_PANEL_BLOCK + GGML_ND_I_LINE);  // more than some threads' stacks hold
    GGML_ASSERT(memory && "ggml_nd: out of memory");
    p.panels = (float *) (void *) (memory + GGML_ND_I_LINE - (uintptr_t) memory % GGML_ND_I_LINE);
    int64_t strip = ggml_nd_i_share(strips, ith/parts, teams);
    const int64_t end = ggml_nd_i_share(strips, ith/parts + 1, teams);
    for (struct ggml_nd_i_slab s = ggml_nd_i_slab_at(&p, strip, end, 0), next; s.rows > 0; s = next) {
        const bool ends_rows = s.start + s.depth == length;
        strip += ends_rows ? ggml_nd_i_ceil_div(s.rows, width/2) : 0;
        next = ggml_nd_i_slab_at(&p, strip, end, ends_rows ? 0 : s.start + s.depth);
        ggml_nd_i_pack(&p, s);
        ggml_nd_i_multiply_slab(&p, s, next);
    }
    free(memory);
    GGML_UNUSED(userdata);
}

#endif

static inline bool ggml_nd_i_has_float_rows(const struct ggml_tensor * x) {
    return (x->type == GGML_TYPE_F32 || x->type == GGML_TYPE_F16) && ggml_nd_i_has_rows(x);
}

// With few rows on either side, transposing does not pay.
static inline ggml_custom_op_t ggml_nd_i_for_product(const struct ggml_tensor * node) {
    const struct ggml_tensor * a = node->src[0], * b = node->src[1];
    if (!ggml_nd_i_has_float_rows(a) || !ggml_nd_i_has_f32_rows(b) || !ggml_nd_i_has_f32_rows(node) ||
        ggml_nd_i_has_params_from(node, 1) || ggml_is_empty(a) || node->ne[0] < 32 || node->ne[1] < 32) {
        return NULL;
    }
#if defined(GGML_ND_I_AVX2) && defined(__OPTIMIZE__)
    return GGML_ND_I_HAS_AVX2 ? ggml_nd_i_product : NULL;
#else
    return NULL;
#endif
}
