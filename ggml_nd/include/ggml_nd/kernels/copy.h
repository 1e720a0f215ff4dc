//
// Walking over the tiles
//

struct ggml_nd_i_walk {
    int64_t position[GGML_ND_MAX_DIMS];
    struct ggml_nd_i_offset at;
};

static inline int64_t ggml_nd_i_steps(const struct ggml_nd_i_tiling * p, int axis) {
    return ggml_nd_i_ceil_div(p->size[axis], p->extent[axis]);
}

static inline void ggml_nd_i_seek(const struct ggml_nd_i_tiling * p, struct ggml_nd_i_walk * w, int64_t tile) {
    w->at.src = w->at.dst = 0;
    for (int axis = 0; axis < p->rank; axis++) {
        w->position[axis] = tile % ggml_nd_i_steps(p, axis)*p->extent[axis];
        tile /= ggml_nd_i_steps(p, axis);
        w->at.src += w->position[axis]*p->stride[axis].src;
        w->at.dst += w->position[axis]*p->stride[axis].dst;
    }
}

static inline void ggml_nd_i_advance(const struct ggml_nd_i_tiling * p, struct ggml_nd_i_walk * w) {
    for (int axis = 0; axis < p->rank; axis++) {
        const bool wraps = w->position[axis] + p->extent[axis] >= p->size[axis];
        const int64_t step = wraps ? -w->position[axis] : p->extent[axis];
        w->position[axis] += step;
        w->at.src += step*p->stride[axis].src;
        w->at.dst += step*p->stride[axis].dst;
        if (!wraps) {
            return;
        }
    }
}

// The group's units in the tile at `w`, which are fewer at the end of a cut axis.
static inline int64_t ggml_nd_i_count(
        const struct ggml_nd_i_tiling * p, const struct ggml_nd_i_walk * w, const struct ggml_nd_i_group * g) {
    if (g->last_axis < 0) {
        return 1;
    }
    const int64_t left = p->size[g->last_axis] - w->position[g->last_axis];
    return left >= p->extent[g->last_axis] ? g->count : g->count/p->extent[g->last_axis]*left;
}

static inline void ggml_nd_i_copy_row(char * dst, const char * src, int64_t length, enum ggml_nd_i_pace pace, struct ggml_nd_i_offset next) {
#ifdef GGML_ND_I_CAN_STREAM
    if (pace == GGML_ND_I_HUGE) {
        ggml_nd_i_stream(dst, src, length, next.src);
        return;
    }
#endif
    // Wide vectors take long rows too: on AMD, the string move in memcpy is several times slower at some distances.
    if (!GGML_ND_VECTOR_BYTES || length < GGML_ND_I_LINE || (GGML_ND_VECTOR_BYTES < 32 && length > GGML_ND_I_TILE_BYTES)) {
        memcpy(dst, src, (size_t) length);
    } else if (pace != GGML_ND_I_NEAR) {
        ggml_nd_i_move(dst, src, length, GGML_ND_I_LINE, true, next);
    } else {
        ggml_nd_i_move(dst, src, length, GGML_ND_I_LINE, false, next);
    }
}

// The parts are shares of the bytes, not of the rows, since there may be fewer rows than threads.
static inline void ggml_nd_i_copy_rows(const struct ggml_nd_i_tiling * p, char * dst, const char * src, int ith, int nth) {
    const int64_t begin = ggml_nd_i_share(p->bytes, ith, nth), end = ggml_nd_i_share(p->bytes, ith + 1, nth);
    struct ggml_nd_i_walk w;
    ggml_nd_i_seek(p, &w, begin/p->unit);
    for (int64_t done = begin, skipped = begin % p->unit; done < end; skipped = 0) {
        const int64_t length = ggml_nd_i_min(p->unit - skipped, end - done);
        const int64_t from = w.at.src + skipped, to = w.at.dst + skipped;
        ggml_nd_i_advance(p, &w);
        const bool is_long = length > GGML_ND_I_TILE_BYTES;  // the next row would leave the cache before its turn
        const struct ggml_nd_i_offset next = { is_long ? 4096 : w.at.src - from, is_long ? 4096 : w.at.dst - to };
        ggml_nd_i_copy_row(dst + to, src + from, length, p->pace, next);
        done += length;
    }
#ifdef GGML_ND_I_CAN_STREAM
    _mm_sfence();
#endif
}

static inline void ggml_nd_i_copy_tiles(const struct ggml_nd_i_tiling * p, char * dst, const char * src, char * stage, int ith, int nth) {
    int64_t tiles = 1;
    for (int axis = 0; axis < p->rank; axis++) {
        tiles *= ggml_nd_i_steps(p, axis);
    }
    struct ggml_nd_i_tile t;
    t.form   = p->form;
    t.is_far = p->pace != GGML_ND_I_NEAR;
    t.unit   = p->unit;
    t.reads  = p->reads.at;
    t.writes = p->writes.at;
    t.batch  = p->batch.at;
    t.follows_source = p->follows_source;

    struct ggml_nd_i_walk w;
    const int64_t first = ggml_nd_i_share(tiles, ith, nth), end = ggml_nd_i_share(tiles, ith + 1, nth);
    ggml_nd_i_seek(p, &w, first);
#ifdef GGML_ND_I_CAN_STREAM
    struct ggml_nd_i_walk behind = w;
#endif
    for (int64_t tile = first; tile < end; tile++) {
        const struct ggml_nd_i_offset here = w.at;
        t.src      = src + here.src;
        t.dst      = stage ? stage : dst + here.dst;
        t.n_reads  = ggml_nd_i_count(p, &w, &p->reads);
        t.n_writes = ggml_nd_i_count(p, &w, &p->writes);
        t.n_batch  = ggml_nd_i_count(p, &w, &p->batch);
        ggml_nd_i_advance(p, &w);
        t.next.src = w.at.src - here.src;
        t.next.dst = stage ? 0 : w.at.dst - here.dst;
        ggml_nd_i_copy_tile(&t);
#ifdef GGML_ND_I_CAN_STREAM
        if (stage) {
            ggml_nd_i_flush(p, behind.position, dst + here.dst, stage, tile == first, tile == end - 1);
            ggml_nd_i_advance(p, &behind);
        }
#endif
    }
}

#ifdef GGML_ND_I_CAN_STREAM
static inline void ggml_nd_i_stream_tiles(const struct ggml_nd_i_tiling * p, char * dst, const char * src, int ith, int nth) {
    char memory[GGML_ND_I_STAGE_BYTES + GGML_ND_I_LINE];
    ggml_nd_i_copy_tiles(p, dst, src, memory + 2*GGML_ND_I_LINE - (uintptr_t) memory % GGML_ND_I_LINE, ith, nth);
    _mm_sfence();
}
#endif

//
// A whole copy: start it, add its axes, plan it, and run its parts
//

static inline void ggml_nd_i_start(struct ggml_nd_i_tiling * p, int64_t unit) {
    p->rank = 0;
    p->slot = 0;
    p->unit = p->bytes = unit;
}

// Axes come innermost first, and merge where they can. Strides are in bytes.
static inline void ggml_nd_i_add_axis(struct ggml_nd_i_tiling * p, int64_t size, int64_t src_stride, int64_t dst_stride) {
    const int last = p->rank - 1;
    p->bytes *= size;
    if (size == 1) {
        return;
    }
    if (last < 0 && src_stride == p->unit && dst_stride == p->unit) {
        p->unit *= size;
    } else if (last >= 0 && src_stride == p->size[last]*p->stride[last].src && dst_stride == p->size[last]*p->stride[last].dst) {
        p->size[last] *= size;
    } else {
        p->size[p->rank] = size;
        p->extent[p->rank] = 1;
        p->stride[p->rank].src = src_stride;
        p->stride[p->rank++].dst = dst_stride;
    }
}

static inline bool ggml_nd_i_is_tiled(const struct ggml_nd_i_tiling * p) {
    return p->bytes > 0 && p->rank > 0 && p->unit < GGML_ND_I_LONG_ROW;
}

static inline enum ggml_nd_i_pace ggml_nd_i_usual_pace(int64_t bytes) {
    return bytes >= GGML_ND_I_HUGE_BYTES ? GGML_ND_I_HUGE : bytes >= GGML_ND_I_FAR_BYTES ? GGML_ND_I_FAR : GGML_ND_I_NEAR;
}

static inline void ggml_nd_i_plan_at(struct ggml_nd_i_tiling * p, int threads, enum ggml_nd_i_pace pace) {
    p->pace = pace;
#ifdef GGML_ND_I_CAN_STREAM
    if (ggml_nd_i_is_tiled(p) && pace == GGML_ND_I_HUGE && ggml_nd_i_choose_staged_tile(p)) {
        return;
    }
#endif
    // With several threads, a small tensor gets small tiles, so that each has some.
    const int64_t even_share = ggml_nd_i_max(p->bytes/(4*threads), 4096);
    if (ggml_nd_i_is_tiled(p)) {
        ggml_nd_i_choose_tile(p, threads == 1 ? GGML_ND_I_TILE_BYTES : ggml_nd_i_min(GGML_ND_I_TILE_BYTES, even_share), false);
    }
}

static inline void ggml_nd_i_plan(struct ggml_nd_i_tiling * p, int threads) {
    ggml_nd_i_plan_at(p, threads, ggml_nd_i_usual_pace(p->bytes));
}

static inline void ggml_nd_i_run(const struct ggml_nd_i_tiling * p, char * dst, const char * src, int ith, int nth) {
#ifdef GGML_ND_I_CAN_STREAM
    if (p->slot) {
        ggml_nd_i_stream_tiles(p, dst, src, ith, nth);
        return;
    }
#endif
    if (ggml_nd_i_is_tiled(p)) {
        ggml_nd_i_copy_tiles(p, dst, src, NULL, ith, nth);
    } else if (p->bytes > 0) {
        ggml_nd_i_copy_rows(p, dst, src, ith, nth);
    }
}

// Thread `ith` of `nth` does its share of gathering `axes`, outermost first, into the contiguous `dst`.
static inline void ggml_nd_i_copy(
        char * dst, const char * src, int64_t unit, int rank, const struct ggml_nd_i_axis * axes, int ith, int nth) {
    struct ggml_nd_i_tiling p;
    ggml_nd_i_start(&p, unit);
    for (int k = rank - 1; k >= 0; k--) {
        ggml_nd_i_add_axis(&p, axes[k].size, axes[k].stride, p.bytes);
    }
    ggml_nd_i_plan(&p, nth);
    ggml_nd_i_run(&p, dst, src, ith, nth);
}
