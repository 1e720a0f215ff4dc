//
// Writing past the cache
//
// That spares reading the result's old contents, but pays only for whole lines. So a tile is first made in a small
// `stage`, as runs of the result. Where the next tile continues the runs, their last partial lines wait for it.
//

#ifdef GGML_ND_I_CAN_STREAM

#define GGML_ND_I_STAGE_BYTES  (40 << 10)
#define GGML_ND_I_SHORTEST_RUN 512  // memory takes shorter ones faster through the cache

GGML_ND_I_INLINE void ggml_nd_i_stream_line(char * dst, const char * src) {
#    if defined(__AVX512F__) && GGML_ND_VECTOR_BYTES >= 64
    _mm512_stream_si512((__m512i *) (void *) dst, _mm512_loadu_si512(src));
#    elif defined(__AVX__) && GGML_ND_VECTOR_BYTES >= 32
    GGML_ND_I_FOR(k, 2) {
        _mm256_stream_si256((__m256i *) (void *) dst + k, _mm256_loadu_si256((const __m256i *) (const void *) (src + 32*k)));
    }
#    else
    GGML_ND_I_FOR(k, 4) {
        _mm_stream_si128((__m128i *) (void *) dst + k, _mm_loadu_si128((const __m128i *) (const void *) (src + 16*k)));
    }
#    endif
}

// Less than a line. Pieces that follow each other still combine into one write.
GGML_ND_I_INLINE void ggml_nd_i_stream_rest(char * dst, const char * src, int64_t bytes) {
    if (((uintptr_t) dst | (uintptr_t) bytes) % 16 != 0) {
        memcpy(dst, src, (size_t) bytes);
        return;
    }
    for (int64_t done = 0; done < bytes; done += 16) {
        _mm_stream_si128((__m128i *) (void *) (dst + done), _mm_loadu_si128((const __m128i *) (const void *) (src + done)));
    }
}

GGML_ND_I_INLINE void ggml_nd_i_stream(char * dst, const char * src, int64_t bytes, int64_t ahead) {
    int64_t done = ggml_nd_i_min(bytes, (int64_t) ((0 - (uintptr_t) dst) % GGML_ND_I_LINE));
    ggml_nd_i_stream_rest(dst, src, done);
    for (; done + GGML_ND_I_LINE <= bytes; done += GGML_ND_I_LINE) {
        GGML_ND_I_PREFETCH(src + done, ahead);
        ggml_nd_i_stream_line(dst + done, src + done);
    }
    ggml_nd_i_stream_rest(dst + done, src + done, bytes - done);
}

// The first axis that tiles cut, or else the last. A run ends with it.
static inline int ggml_nd_i_cut_axis(const struct ggml_nd_i_tiling * p) {
    int axis = 0;
    while (axis < p->rank - 1 && p->extent[axis] == p->size[axis]) {
        axis++;
    }
    return axis;
}

// Where a unit of a tile lies in the stage. Each run has a line before it, for what the last tile left over.
static inline int64_t ggml_nd_i_staged_at(const struct ggml_nd_i_tiling * p, int64_t offset) {
    const int cut = ggml_nd_i_cut_axis(p);
    int64_t at = offset % (p->size[cut]*p->stride[cut].dst), stride = p->slot;
    for (int axis = cut + 1; axis < p->rank; stride *= p->extent[axis++]) {
        at += offset/p->stride[axis].dst % p->size[axis]*stride;
    }
    return at;
}

static inline void ggml_nd_i_aim_at_stage(const struct ggml_nd_i_tiling * p, struct ggml_nd_i_group * g) {
    for (int64_t k = 0; k < ggml_nd_i_min(g->count, GGML_ND_I_GROUP_MAX); k++) {
        g->at[k].dst = ggml_nd_i_staged_at(p, g->at[k].dst);
    }
}

// Chooses a tile for the stage, if the result has no gaps and its runs are long enough.
static inline bool ggml_nd_i_choose_staged_tile(struct ggml_nd_i_tiling * p) {
    int64_t dense = p->unit;
    for (int axis = 0; axis < p->rank; dense *= p->size[axis++]) {
        if (p->stride[axis].dst != dense) {
            return false;
        }
    }
    for (int64_t tile_bytes = GGML_ND_I_TILE_BYTES; tile_bytes >= 4096; tile_bytes /= 2) {
        ggml_nd_i_choose_tile(p, tile_bytes, true);
        const int cut = ggml_nd_i_cut_axis(p);
        const int64_t run = p->extent[cut]*p->stride[cut].dst, runs = p->reads.count*p->writes.count*p->batch.count*p->unit/run;
        const int64_t slot = (ggml_nd_i_ceil_div(run, GGML_ND_I_LINE) + 1)*GGML_ND_I_LINE;
        if (run >= GGML_ND_I_SHORTEST_RUN && runs*slot <= GGML_ND_I_STAGE_BYTES) {
            p->slot = slot;
            ggml_nd_i_aim_at_stage(p, &p->reads);
            ggml_nd_i_aim_at_stage(p, &p->batch);
            return true;
        }
    }
    return false;
}

// Streams out the tile at `position`, whose first run starts at `stage`.
static inline void ggml_nd_i_flush(
        const struct ggml_nd_i_tiling * p, const int64_t * position, char * dst, char * stage, bool is_first, bool is_last) {
    const int cut = ggml_nd_i_cut_axis(p);
    const int64_t left = p->size[cut] - position[cut], run = ggml_nd_i_min(left, p->extent[cut])*p->stride[cut].dst;
    const bool continues = !is_first && position[cut] > 0, is_continued = !is_last && left > p->extent[cut];
    int64_t index[GGML_ND_MAX_DIMS];
    memset(index, 0, (size_t) p->rank*sizeof(*index));
    for (int axis = cut; axis < p->rank; ) {
        const int64_t before = continues ? (int64_t) ((uintptr_t) dst % GGML_ND_I_LINE) : 0;
        const int64_t after = is_continued ? (int64_t) ((uintptr_t) (dst + run) % GGML_ND_I_LINE) : 0;
        ggml_nd_i_stream(dst - before, stage - before, before + run - after, 0);
        if (is_continued) {
            memcpy(stage - GGML_ND_I_LINE, stage + run - GGML_ND_I_LINE, GGML_ND_I_LINE);
        }
        int64_t stride = p->slot;
        for (axis = cut + 1; axis < p->rank; stride *= p->extent[axis++]) {
            const bool wraps = index[axis] + 1 == ggml_nd_i_min(p->extent[axis], p->size[axis] - position[axis]);
            const int64_t step = wraps ? -index[axis] : 1;
            index[axis] += step;
            dst += step*p->stride[axis].dst;
            stage += step*stride;
            if (!wraps) {
                break;
            }
        }
    }
}

#endif // GGML_ND_I_CAN_STREAM
