//
// A copy and its tiles
//
// A `unit` is the longest run of bytes that moves as a whole. A tile is a box of units, spanned by three groups of
// axes: `reads`, the source's innermost; `writes`, the result's innermost; and `batch`, which fills a small tile up.
// Tables hold the offsets within each group, so tiny axes combine into runs that fill a vector.
//

#define GGML_ND_I_LINE       64
#define GGML_ND_I_TILE_BYTES 16384  // this tile and the next, read and written, stay in the inner caches
#define GGML_ND_I_LONG_ROW   1024   // from here on, a unit needs no tiling
#define GGML_ND_I_GROUP_MAX  256

enum ggml_nd_i_pace {
    GGML_ND_I_NEAR,
    GGML_ND_I_FAR,   // the tensor is likely to come from memory, and prefetching pays
    GGML_ND_I_HUGE,  // it will not stay in the cache either, and is written past it
};

// Where those begin. A Xeon's last cache is nearly as slow as memory, and a core of it writes past the cache more slowly than through.
#ifndef GGML_ND_I_FAR_BYTES
#    define GGML_ND_I_FAR_BYTES  (GGML_ND_I_IS_XEON ? 2 << 20 : 6 << 20)
#    define GGML_ND_I_HUGE_BYTES (GGML_ND_I_IS_XEON ? INT64_MAX : 12 << 20)
#endif

struct ggml_nd_i_axis {
    int64_t size;
    int64_t stride;  // in the source, in bytes
};

struct ggml_nd_i_offset {
    int64_t src, dst;
};

struct ggml_nd_i_group {
    int64_t count;      // units in a whole tile
    int     last_axis;  // the outermost, and the only one that tiles may cut; -1 if the group is empty
    struct ggml_nd_i_offset at[GGML_ND_I_GROUP_MAX];
};

// How the two inner groups relate, which decides the kernel.
enum ggml_nd_i_form {
    GGML_ND_I_SCATTERED,     // no vector fits: the units have an odd size, or lie apart in the source
    GGML_ND_I_TRANSPOSE,
    GGML_ND_I_INTERLEAVE,    // a few rows of the source weave into one run of the result
    GGML_ND_I_DEINTERLEAVE,  // one run of the source is dealt out to a few rows of the result
};

struct ggml_nd_i_tile {
    enum ggml_nd_i_form form;
    const char * src;
    char       * dst;
    int64_t      unit, n_reads, n_writes, n_batch;
    const struct ggml_nd_i_offset * reads, * writes, * batch;
    bool is_far;
    struct ggml_nd_i_offset next;  // from this tile to the next, to prefetch it if it is far
    bool follows_source;           // a transpose runs along the source's rows, not the result's
};

//
// Kernels for units of any size
//

// Of a constant size. GCC's memcpy takes 16 bytes at a time, even where vectors are wider.
GGML_ND_I_INLINE void ggml_nd_i_move_piece(char * dst, const char * src, int piece) {
#if GGML_ND_VECTOR_BYTES >= 32
    typedef char vector __attribute__((vector_size(32), aligned(1), may_alias));
    if (piece >= 32) {
        GGML_ND_I_FOR(k, piece/32) { ((vector *) dst)[k] = ((const vector *) src)[k]; }
        return;
    }
#endif
    memcpy(dst, src, (size_t) piece);
}

// Copies `bytes` in pieces of the constant size `piece`, of which the last may overlap.
GGML_ND_I_INLINE void ggml_nd_i_move(
        char * dst, const char * src, int64_t bytes, int piece, bool is_far, struct ggml_nd_i_offset next) {
    if (piece == GGML_ND_I_LINE) {
        // A store that straddles two lines costs double, so a long unit starts with a step that aligns the rest.
        int64_t step = bytes > 4*piece ? piece - (int64_t) ((uintptr_t) dst % GGML_ND_I_LINE) : piece;
        for (int64_t done = 0; done < bytes - piece; done += step, step = piece) {
            if (is_far) {
                GGML_ND_I_PREFETCH(src + done, next.src);
                GGML_ND_I_PREFETCH(dst + done, next.dst);
            }
            ggml_nd_i_move_piece(dst + done, src + done, GGML_ND_I_LINE);
        }
    } else if (bytes != piece) {
        ggml_nd_i_move_piece(dst, src, piece);
    }
    if (is_far && piece >= 16) {
        GGML_ND_I_PREFETCH(src + bytes - 1, next.src);
        GGML_ND_I_PREFETCH(dst + bytes - 1, next.dst);
    }
    ggml_nd_i_move_piece(dst + bytes - piece, src + bytes - piece, piece);
}

GGML_ND_I_INLINE void ggml_nd_i_move_units(const struct ggml_nd_i_tile t, int64_t unit, int piece) {
    // The result may have gaps after every unit.
    for (int64_t b = 0; t.n_writes == 1 && b < t.n_batch; b++) {
        const char * src = t.src + t.batch[b].src;
        char       * dst = t.dst + t.batch[b].dst;
        for (int64_t i = 0; i < t.n_reads; i++) {
            ggml_nd_i_move(dst + t.reads[i].dst, src + t.reads[i].src, unit, piece, false, t.next);
        }
    }
    for (int64_t b = 0; t.n_writes > 1 && b < t.n_batch; b++) {
        for (int64_t i = 0; i < t.n_reads; i++) {
            const char * src = t.src + t.batch[b].src + t.reads[i].src;
            char       * dst = t.dst + t.batch[b].dst + t.reads[i].dst;
            for (int64_t j = 0; t.is_far && j < t.n_writes; j++) {
                ggml_nd_i_move(dst + j*unit, src + t.writes[j].src, unit, piece, true, t.next);
            }
            for (int64_t j = 0; !t.is_far && j < t.n_writes; j++) {
                ggml_nd_i_move(dst + j*unit, src + t.writes[j].src, unit, piece, false, t.next);
            }
        }
    }
}

static inline void ggml_nd_i_plain_tile(const struct ggml_nd_i_tile * t) {
    const int64_t unit = t->unit;
    if      (unit ==  1) { ggml_nd_i_move_units(*t,    1,  1); }
    else if (unit ==  2) { ggml_nd_i_move_units(*t,    2,  2); }
    else if (unit ==  4) { ggml_nd_i_move_units(*t,    4,  4); }
    else if (unit ==  8) { ggml_nd_i_move_units(*t,    8,  8); }
    else if (unit == 16) { ggml_nd_i_move_units(*t,   16, 16); }
    else if (unit == 32) { ggml_nd_i_move_units(*t,   32, 32); }
    else if (unit <   4) { ggml_nd_i_move_units(*t, unit,  2); }
    else if (unit <   8) { ggml_nd_i_move_units(*t, unit,  4); }
    else if (unit <  16) { ggml_nd_i_move_units(*t, unit,  8); }
    else if (unit <  32) { ggml_nd_i_move_units(*t, unit, 16); }
    else if (unit <  64) { ggml_nd_i_move_units(*t, unit, 32); }
    else                 { ggml_nd_i_move_units(*t, unit, GGML_ND_I_LINE); }
}
