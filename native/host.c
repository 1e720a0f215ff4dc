// What Python needs of ggml_nd.h, whose functions are static.

#include "ggml.h"

#include <pthread.h>

// A node must be made by the ggml that will run it, which need not be ours: versions number their ops differently.
struct ggml_nd_host {
    void * (*new_buffer)(struct ggml_context *, size_t);
    struct ggml_tensor * (*custom_4d)(struct ggml_context *, enum ggml_type, int64_t, int64_t, int64_t, int64_t,
                                      struct ggml_tensor **, int, ggml_custom_op_t, int, void *);
    int (*graph_n_nodes)(struct ggml_cgraph *);
    struct ggml_tensor * (*graph_node)(struct ggml_cgraph *, int);
    const char * (*op_name)(enum ggml_op);
};

static _Thread_local const struct ggml_nd_host * host;

#define ggml_new_buffer (host ? host->new_buffer : ggml_new_buffer)
#define ggml_custom_4d  (host ? host->custom_4d : ggml_custom_4d)
#include "ggml_nd.h"
#undef ggml_new_buffer
#undef ggml_custom_4d

struct ggml_tensor * ggml_nd_host_permute(
        const struct ggml_nd_host * owner, struct ggml_context * ctx, struct ggml_tensor * x,
        int n_dims, const int64_t * shape, const int * axes) {
    host = owner;
    x = ggml_nd_permute(ctx, x, n_dims, shape, axes);
    host = NULL;
    return x;
}

struct ggml_tensor * ggml_nd_host_gelu_erf(const struct ggml_nd_host * owner, struct ggml_context * ctx, struct ggml_tensor * x) {
    host = owner;
    x = ggml_nd_gelu_erf(ctx, x);
    host = NULL;
    return x;
}

struct ggml_tensor * ggml_nd_host_conv(
        const struct ggml_nd_host * owner, struct ggml_context * ctx, struct ggml_tensor * weight, struct ggml_tensor * x,
        int kernel_w, int kernel_h, int stride_w, int stride_h, int padding_w, int padding_h, int dilation_w, int dilation_h) {
    host = owner;
    x = ggml_nd_conv(ctx, weight, x, kernel_w, kernel_h, stride_w, stride_h, padding_w, padding_h, dilation_w, dilation_h);
    host = NULL;
    return x;
}

struct ggml_tensor * ggml_nd_host_group_norm(
        const struct ggml_nd_host * owner, struct ggml_context * ctx, struct ggml_tensor * x, int n_groups, float eps) {
    host = owner;
    x = ggml_nd_group_norm(ctx, x, n_groups, eps);
    host = NULL;
    return x;
}

struct ggml_tensor * ggml_nd_host_attention(const struct ggml_nd_host * owner, struct ggml_context * ctx,
        struct ggml_tensor * q, struct ggml_tensor * k, struct ggml_tensor * v, struct ggml_tensor * bias, float scale) {
    host = owner;
    q = ggml_nd_attention(ctx, q, k, v, bias, scale);
    host = NULL;
    return q;
}

static ggml_backend_buffer_t weights_buffer;

static void make_weights_buffer(void) {
    weights_buffer = ggml_backend_cpu_buffer_from_ptr(NULL, 0);
    ggml_backend_buffer_set_usage(weights_buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
}

// A weight lies in an array of NumPy's, and gets a buffer only to show that it never changes.
void ggml_nd_host_mark_weight(struct ggml_tensor * x) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_weights_buffer);
    x->buffer = weights_buffer;
}

_Static_assert(sizeof(struct ggml_nd_packs) == 2*sizeof(void *), "runtime/packs.py allocates this much");

void ggml_nd_host_free_packs(struct ggml_nd_packs * packs) {
    ggml_nd_packs_free(packs);
}

// Only for a graph of our own ggml, whose numbers for the ops are compiled in.
int ggml_nd_host_fuse(struct ggml_context * ctx, struct ggml_cgraph * graph, struct ggml_nd_packs * packs) {
    return ggml_nd_fuse(ctx, graph, packs);
}

int ggml_nd_accelerate_graph(struct ggml_cgraph * graph) {
    return ggml_nd_accelerate(graph);
}

int ggml_nd_accelerate_graph_inexact(struct ggml_cgraph * graph) {
    return ggml_nd_accelerate_inexact(graph);
}

int ggml_nd_vector_bytes(void) {
    return GGML_ND_VECTOR_BYTES;
}

// Roughly the nanoseconds that one thread takes for a node.
static double node_work(const char * op, const struct ggml_tensor * node) {
    const double elements = (double) node->ne[0]*node->ne[1]*node->ne[2]*node->ne[3];
    if (strstr(op, "MUL_MAT") || strcmp(op, "OUT_PROD") == 0) {
        return elements*(1 + node->src[0]->ne[0]/16.0);
    }
    if (strstr(op, "CONV")) {
        return elements*(1 + node->src[0]->ne[0]*node->src[0]->ne[1]*node->src[0]->ne[2]/16.0);
    }
    if (strcmp(op, "CUSTOM") == 0 && node->src[1] && ggml_is_matrix(node->src[0])) {  // most likely a product of ours
        return elements*(0.5 + node->src[0]->ne[0]/64.0);
    }
    if (strstr(op, "FLASH_ATTN")) {
        return elements*(1 + node->src[1]->ne[1]/8.0);
    }
    const struct ggml_tensor * x = node->src[0];
    const bool is_strided = x && x->nb[0] > x->nb[1];  // ggml moves such elements one by one
    return elements*(is_strided ? 2 : 0.5);
}

// The threads that a graph repays. Each must be started, and waits for the others after every node.
int ggml_nd_host_threads(const struct ggml_nd_host * owner, struct ggml_cgraph * graph, int most) {
    const double start_ns = 250e3, barrier_ns = 10e3;
    double work = 0, cost = start_ns;
    for (int i = 0; i < owner->graph_n_nodes(graph); i++) {
        const struct ggml_tensor * node = owner->graph_node(graph, i);
        const char * op = owner->op_name(node->op);
        if (!strstr("NONE VIEW RESHAPE PERMUTE TRANSPOSE", op)) {
            work += node_work(op, node);
            cost += barrier_ns;
        }
    }
    return work/cost >= most ? most : work < cost ? 1 : (int) (work/cost);
}
