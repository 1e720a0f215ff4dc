//
// Choosing the tile
//

struct ggml_nd_i_tiling {
    int     rank;
    int64_t unit, bytes;
    enum ggml_nd_i_pace pace;
    int64_t slot;                      // for each run in the stage, or 0 if tiles go straight to the result
    int64_t size[GGML_ND_MAX_DIMS];    // in the result's order, innermost first
    int64_t extent[GGML_ND_MAX_DIMS];  // of a tile; 0 for an axis in no group
    struct ggml_nd_i_offset stride[GGML_ND_MAX_DIMS];
    struct ggml_nd_i_group  reads, writes, batch;
    enum ggml_nd_i_form     form;
    bool                    follows_source;
};

static inline void ggml_nd_i_clear(struct ggml_nd_i_group * g) {
    g->count = 1;
    g->last_axis = -1;
    g->at[0].src = g->at[0].dst = 0;
}

// Adds as much of `axis` as keeps the group near `limit` units. False if the group is closed, or cannot have that axis.
static inline bool ggml_nd_i_extend(struct ggml_nd_i_tiling * p, struct ggml_nd_i_group * g, int axis, int64_t limit) {
    if (axis < 0 || p->extent[axis] || 2*g->count > limit) {
        return false;
    }
    if (g->last_axis >= 0 && p->extent[g->last_axis] < p->size[g->last_axis]) {
        return false;
    }
    const int64_t whole = g->count*p->size[axis];
    const bool fits = whole <= limit || whole <= ggml_nd_i_min(2*limit - 1, GGML_ND_I_GROUP_MAX);
    p->extent[axis] = fits ? p->size[axis] : limit/g->count;

    // Only a woven axis outgrows the table, and its kernels step through it without one.
    const int64_t filled = ggml_nd_i_min(g->count*p->extent[axis], GGML_ND_I_GROUP_MAX);
    for (int64_t k = g->count; k < filled; k++) {
        g->at[k].src = g->at[k - g->count].src + p->stride[axis].src;
        g->at[k].dst = g->at[k - g->count].dst + p->stride[axis].dst;
    }
    g->count *= p->extent[axis];
    g->last_axis = axis;
    return true;
}

// The free axis with the shortest stride in the source.
static inline int ggml_nd_i_nearest(const struct ggml_nd_i_tiling * p) {
    int     best = -1;
    int64_t shortest = INT64_MAX;
    for (int axis = 0; axis < p->rank; axis++) {
        const int64_t distance = ggml_nd_i_max(p->stride[axis].src, -p->stride[axis].src);
        if (!p->extent[axis] && distance < shortest) {
            best = axis;
            shortest = distance;
        }
    }
    return best;
}

// The axis that continues the source's run, or for a scattered source the nearest.
static inline int ggml_nd_i_next_read(const struct ggml_nd_i_tiling * p) {
    if (p->form == GGML_ND_I_SCATTERED) {
        return ggml_nd_i_nearest(p);
    }
    int axis = p->rank - 1;
    while (axis >= 0 && p->stride[axis].src != p->reads.count*p->unit) {
        axis--;
    }
    return axis;
}

// The axis that continues the result's run.
static inline int ggml_nd_i_next_write(const struct ggml_nd_i_tiling * p) {
    const int axis = p->writes.last_axis + 1;
    return axis < p->rank && p->stride[axis].dst == p->writes.count*p->unit ? axis : -1;
}

// Grows both inner groups in turn, the smaller first, since they may want the same axis.
static inline void ggml_nd_i_grow(struct ggml_nd_i_tiling * p, int64_t read_limit, int64_t write_limit) {
    memset(p->extent, 0, sizeof(p->extent));
    ggml_nd_i_clear(&p->reads);
    ggml_nd_i_clear(&p->writes);
    for (bool reading = true, writing = true; reading || writing; ) {
        if (writing && (!reading || p->writes.count <= p->reads.count)) {
            writing = ggml_nd_i_extend(p, &p->writes, ggml_nd_i_next_write(p), write_limit);
        } else {
            reading = ggml_nd_i_extend(p, &p->reads, ggml_nd_i_next_read(p), read_limit);
        }
    }
}

// If `few` is a handful of whole rows that `axis` follows on their side, makes that axis alone the group `run`.
static inline bool ggml_nd_i_weave(
        struct ggml_nd_i_tiling * p, const struct ggml_nd_i_group * few, struct ggml_nd_i_group * run, int axis, int64_t units) {
    const int64_t rows = few->count;
    const bool is_handful = (rows >= 2 && rows <= 4) || (rows == 8 && p->unit < 4);  // 8 wider units transpose faster
    if (axis < 0 || !is_handful || p->extent[few->last_axis] < p->size[few->last_axis]) {
        return false;
    }
    const bool is_read = run == &p->reads;
    if ((is_read ? p->stride[axis].src : p->stride[axis].dst) != p->unit || p->size[axis] < rows || p->size[axis]*p->unit < 16) {
        return false;
    }
    if (is_read) {
        ggml_nd_i_grow(p, 1, rows);
    } else {
        ggml_nd_i_grow(p, rows, 1);
    }
    ggml_nd_i_extend(p, run, axis, units/(rows == 3 ? 4 : rows));
    return true;
}

// How many of a group's rows share each set of the first cache that they fall in, on one side of the copy.
static inline int64_t ggml_nd_i_crowding(const struct ggml_nd_i_group * g, bool in_source) {
    uint64_t sets = 0;
    int64_t  used = 0;
    for (int64_t k = 0; k < g->count; k++) {
        const uint64_t set = (uint64_t) 1 << (uint64_t) (in_source ? g->at[k].src : g->at[k].dst)/GGML_ND_I_LINE % 64;
        used += !(sets & set);
        sets |= set;
    }
    return g->count/used;
}

static inline void ggml_nd_i_choose_tile(struct ggml_nd_i_tiling * p, int64_t tile_bytes, bool is_staged) {
    int64_t units = 4, side = 2;
    while (2*units*p->unit <= tile_bytes) { units *= 2; }
    while (side*side < units)             { side  *= 2; }

    p->form = GGML_ND_I_TRANSPOSE;
    ggml_nd_i_clear(&p->reads);
    if (!GGML_ND_VECTOR_BYTES || p->unit > 8 || (p->unit & (p->unit - 1)) || ggml_nd_i_next_read(p) < 0) {
        p->form = GGML_ND_I_SCATTERED;
    }
    ggml_nd_i_grow(p, side, side);

    const bool has_vectors = p->form == GGML_ND_I_TRANSPOSE;
    if (has_vectors && ggml_nd_i_weave(p, &p->writes, &p->reads, ggml_nd_i_next_write(p), units)) {
        p->form = GGML_ND_I_INTERLEAVE;
    } else if (has_vectors && ggml_nd_i_weave(p, &p->reads, &p->writes, ggml_nd_i_next_read(p), units)) {
        p->form = GGML_ND_I_DEINTERLEAVE;
    } else {
        // A group that stayed small leaves room for the other.
        int64_t read_limit = side, write_limit = side;
        while (read_limit  < GGML_ND_I_GROUP_MAX && 2*read_limit*p->writes.count <= units) { read_limit  *= 2; }
        while (write_limit < GGML_ND_I_GROUP_MAX && 2*write_limit*p->reads.count <= units) { write_limit *= 2; }
        ggml_nd_i_grow(p, read_limit, write_limit);
    }

    ggml_nd_i_clear(&p->batch);
    const int64_t room = ggml_nd_i_min(units/(p->reads.count*p->writes.count), GGML_ND_I_GROUP_MAX);
    while (is_staged && p->form == GGML_ND_I_DEINTERLEAVE && ggml_nd_i_extend(p, &p->batch, ggml_nd_i_nearest(p), room)) {
        // The stage takes writes in any order, so the source is read in its own.
    }
    for (int axis = 0; axis < p->rank; axis++) {
        if (!p->extent[axis] && !ggml_nd_i_extend(p, &p->batch, axis, room)) {
            p->extent[axis] = 1;
        }
    }

    // The side that a transpose does not follow is visited in pieces of lines, which must stay in the cache meanwhile.
    p->follows_source = p->form == GGML_ND_I_TRANSPOSE &&
                        (is_staged || ggml_nd_i_crowding(&p->writes, true) > ggml_nd_i_crowding(&p->reads, false));
}
