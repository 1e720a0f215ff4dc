// What Python needs of ggml_nd.h, whose functions are static.

#include "ggml-cpu.h"
#include "ggml.h"

#include <stdlib.h>

// A node must be made by the ggml that will run it, which need not be ours: versions number their ops differently.
struct ggml_nd_host {
    void * (*new_buffer)(struct ggml_context *, size_t);
    struct ggml_tensor * (*custom_4d)(struct ggml_context *, enum ggml_type, int64_t, int64_t, int64_t, int64_t,
                                      struct ggml_tensor **, int, ggml_custom_op_t, int, void *);
};

static _Thread_local const struct ggml_nd_host * host;

#define ggml_new_buffer host->new_buffer
#define ggml_custom_4d  host->custom_4d
#include "ggml_nd.h"
#undef ggml_new_buffer
#undef ggml_custom_4d

struct ggml_tensor * ggml_nd_host_permute(
        const struct ggml_nd_host * owner, struct ggml_context * ctx, struct ggml_tensor * x,
        int n_dims, const int64_t * shape, const int * axes) {
    host = owner;
    return ggml_nd_permute(ctx, x, n_dims, shape, axes);
}

int ggml_nd_vector_bytes(void) {
    return GGML_ND_VECTOR_BYTES;
}

struct gather {
    char       * dst;
    const char * src;
    int64_t      unit;
    int          rank;
    const struct ggml_nd_i_axis * axes;
};

static void gather_share(struct ggml_tensor * node, int ith, int nth, void * userdata) {
    const struct gather * g = userdata;
    GGML_UNUSED(node);
    ggml_nd_i_copy(g->dst, g->src, g->unit, g->rank, g->axes, ith, nth);
}

// Gathers a NumPy array, whose strides no ggml tensor need be able to express, on ggml's threads.
void ggml_nd_gather(char * dst, const char * src, int64_t unit, int rank, const struct ggml_nd_i_axis * axes, int threads) {
    struct gather g = { dst, src, unit, rank, axes };
    if (threads == 1) {
        gather_share(NULL, 0, 1, &g);
        return;
    }
    _Alignas(GGML_MEM_ALIGN) char memory[4096];
    struct ggml_context * ctx = ggml_init((struct ggml_init_params) { sizeof(memory), memory, false });
    struct ggml_cgraph * graph = ggml_new_graph_custom(ctx, 4, false);
    ggml_build_forward_expand(graph, ggml_custom_4d(ctx, GGML_TYPE_I8, 1, 1, 1, 1, NULL, 0, gather_share, threads, &g));
    struct ggml_cplan plan = ggml_graph_plan(graph, threads, NULL);
    ggml_graph_compute(graph, &plan);
    ggml_free(ctx);
}
