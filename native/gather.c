// nd.permute: the copying kernel of ggml_nd.h on NumPy's arrays.

#include "ggml_nd.h"
#include "pool.h"
#include "trials.h"
#include "waiting.h"

#define PART_BYTES (1 << 16)
#define MOST_PARTS 32         // for each thread, as every part starts without prefetched data
#define TRIED_FROM (2 << 20)  // bytes; a smaller copy stays in any CPU's cache

// A NumPy array after its Python object's head. NumPy's C interface fixes this layout.
struct array {
    char     * data;
    int        rank;
    intptr_t * shape, * strides;
    void     * base, * dtype;
    int        flags;
};

static bool can_hold(const struct array * out, const struct array * x) {
    const int needed = 0x1 | 0x400;  // C-contiguous and writeable
    bool is_alike = out->dtype == x->dtype && out->rank == x->rank;
    for (int k = 0; is_alike && k < x->rank; k++) {
        is_alike = out->shape[k] == x->shape[k];
    }
    return is_alike && (out->flags & needed) == needed;
}

struct gather {
    struct ggml_nd_i_tiling tiling;
    char                  * dst;
    const char            * src;
};

static void gather_part(void * job, int part, int parts) {
    const struct gather * g = job;
    ggml_nd_i_run(&g->tiling, g->dst, g->src, part, parts);
}

// Copies an array with any strides into a contiguous one. Unless the caller has checked them, it refuses arrays that do
// not plainly match, or whose ranges of addresses meet.
bool ggml_nd_gather_array(const struct array * out, const struct array * x, int64_t unit, int threads, bool is_checked) {
    struct gather g;
    intptr_t low = (intptr_t) x->data, high = low + unit;
    uint64_t job = (uint64_t) (unit*1024 + threads);
    g.dst = out->data;
    g.src = x->data;
    ggml_nd_i_start(&g.tiling, unit);
    for (int k = x->rank - 1; k >= 0; k--) {
        ggml_nd_i_add_axis(&g.tiling, x->shape[k], x->strides[k], g.tiling.bytes);
        job = ((job + (uint64_t) x->shape[k])*1000003 + (uint64_t) x->strides[k])*0x9e3779b97f4a7c15u >> 7;
        *(x->strides[k] < 0 ? &low : &high) += (x->shape[k] - 1)*x->strides[k];
    }
    if (!is_checked && (!can_hold(out, x) || (low < (intptr_t) g.dst + g.tiling.bytes && (intptr_t) g.dst < high))) {
        return false;
    }
    // Where prefetching and writing past the cache begin to pay differs from CPU to CPU, so a copy that recurs tries each.
    const bool    is_tried = g.tiling.bytes >= TRIED_FROM;
    const int     usual = ggml_nd_i_usual_pace(g.tiling.bytes), pace = is_tried ? ggml_nd_next_way(job, usual) : usual;
    const int64_t start = ggml_nd_now_ns();
    ggml_nd_i_plan_at(&g.tiling, threads, pace);
    ggml_nd_pool_run(gather_part, &g, (int) ggml_nd_i_min(g.tiling.bytes/PART_BYTES + 1, MOST_PARTS*threads), threads);
    if (is_tried) {
        ggml_nd_note_time(job, pace, ggml_nd_now_ns() - start);
    }
    return true;
}
