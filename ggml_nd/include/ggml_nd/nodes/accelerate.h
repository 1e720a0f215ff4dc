//
// ggml_nd_accelerate
//

#define GGML_ND_I_FEWEST_ELEMENTS 512  // a smaller node takes about a microsecond either way
#define GGML_ND_I_OLDEST_GGML     9
#define GGML_ND_I_NEWEST_GGML     100  // whose order of sums we know

static inline ggml_custom_op_t ggml_nd_i_for_im2col(const struct ggml_tensor * node) {
    if (!ggml_nd_i_suits_im2col(node)) {
        return NULL;
    }
    const int found = node->type == node->src[1]->type ? GGML_ND_I_KEEPS_PAYLOADS : ggml_nd_i_findings();
    return found & GGML_ND_I_KEEPS_PAYLOADS ? ggml_nd_i_im2col : found & GGML_ND_I_DROPS_PAYLOADS ? ggml_nd_i_im2col_without_payloads : NULL;
}

static inline ggml_custom_op_t ggml_nd_i_for_mul_mat(const struct ggml_tensor * node) {
    // The scheduler may give products to an accelerator such as BLAS, which reads the CPU's memory.
    if (!ggml_nd_i_suits_dots(node) || GGML_ND_I_DEVICE(GGML_BACKEND_DEVICE_TYPE_ACCEL)) {
        return NULL;
    }
    const enum ggml_type type = node->src[0]->type;
    return ggml_nd_i_dots_kernel(type, ggml_nd_i_findings()/(type == GGML_TYPE_F16 ? GGML_ND_I_F16_ORDER : GGML_ND_I_F32_ORDER) % 8);
}

static inline ggml_custom_op_t ggml_nd_i_for_norm(const struct ggml_tensor * node) {
    return ggml_nd_i_suits_norm(node) ? ggml_nd_i_norm_kernel(ggml_nd_i_findings()/GGML_ND_I_NORM_ORDER % 8) : NULL;
}

static inline ggml_custom_op_t ggml_nd_i_for_depthwise(const struct ggml_tensor * node) {
    return ggml_nd_i_suits_depthwise(node) && ggml_nd_i_findings() & GGML_ND_I_SAME_DEPTHWISE ? ggml_nd_i_depthwise_kernel() : NULL;
}

// The kernel that gives this node's bytes faster, or NULL.
static inline ggml_custom_op_t ggml_nd_i_exact_kernel(const struct ggml_tensor * node, long version) {
    const enum ggml_op op = node->op;
    if (op == GGML_OP_CONT || op == GGML_OP_CPY || op == GGML_OP_DUP) { return ggml_nd_i_for_dup(node); }
    if (op == GGML_OP_IM2COL || ggml_nd_i_is_im2col_3d(node))         { return ggml_nd_i_for_im2col(node); }
    if (op == GGML_OP_REPEAT)  { return ggml_nd_i_for_repeat(node); }
    if (op == GGML_OP_UPSCALE) { return ggml_nd_i_for_upscale(node); }
    if (op == GGML_OP_CONCAT)  { return ggml_nd_i_for_concat(node, version >= 100); }
    if (op == GGML_OP_PAD)     { return ggml_nd_i_for_pad(node, version >= 100); }
    if (op == GGML_OP_ADD)     { return ggml_nd_i_suits_broadcast(node) ? GGML_ND_I_WIDEST(ggml_nd_i_add) : NULL; }
    if (op == GGML_OP_SUB)     { return ggml_nd_i_suits_broadcast(node) ? GGML_ND_I_WIDEST(ggml_nd_i_sub) : NULL; }
    if (op == GGML_OP_MUL)     { return ggml_nd_i_suits_broadcast(node) ? GGML_ND_I_WIDEST(ggml_nd_i_mul) : NULL; }
    if (!GGML_ND_I_IS_STRICT || version > GGML_ND_I_NEWEST_GGML) {
        return NULL;
    }
    if (op == GGML_OP_DIV)        { return ggml_nd_i_suits_broadcast(node) ? GGML_ND_I_WIDEST(ggml_nd_i_div) : NULL; }
    if (op == GGML_OP_GROUP_NORM) { return ggml_nd_i_suits_group_norm(node) ? ggml_nd_i_group_norm : NULL; }
    if (op == GGML_OP_POOL_2D)    { return ggml_nd_i_suits_pool_2d(node) ? ggml_nd_i_pool_2d : NULL; }
    if (op == GGML_OP_NORM)       { return ggml_nd_i_for_norm(node); }
    if (op == GGML_OP_CONV_2D_DW) { return ggml_nd_i_for_depthwise(node); }
    return op == GGML_OP_MUL_MAT ? ggml_nd_i_for_mul_mat(node) : NULL;
}

// A faster kernel for this node that rounds differently, or NULL.
static inline ggml_custom_op_t ggml_nd_i_rounding_kernel(const struct ggml_tensor * node) {
    const enum ggml_op op = node->op;
    if (op == GGML_OP_MUL_MAT)        { return GGML_ND_I_DEVICE(GGML_BACKEND_DEVICE_TYPE_ACCEL) ? NULL : ggml_nd_i_for_product(node); }
    if (op == GGML_OP_SOFT_MAX)       { return ggml_nd_i_for_soft_max(node); }
    if (op == GGML_OP_FLASH_ATTN_EXT) { return ggml_nd_i_for_attention(node); }
    if (op == GGML_OP_NORM)           { return ggml_nd_i_for_row_norm(node); }
    if (op == GGML_OP_POOL_2D)        { return ggml_nd_i_for_pool_rows(node); }
    if (op == GGML_OP_CONV_2D)        { return ggml_nd_i_for_planar_conv(node); }
    if (op == GGML_OP_CONV_2D_DW)     { return ggml_nd_i_for_depthwise_in_strips(node); }
    return op == GGML_OP_UNARY && ggml_get_unary_op(node) == GGML_UNARY_OP_GELU_ERF ? ggml_nd_i_for_gelu_erf(node) : NULL;
}

// In order of distance.
enum ggml_nd_i_place {
    GGML_ND_I_IN_MEMORY,  // or nowhere yet
    GGML_ND_I_REPACKED,   // by the CPU backend, into a layout of its own
    GGML_ND_I_ON_DEVICE,
};

static inline enum ggml_nd_i_place ggml_nd_i_place_of(const struct ggml_tensor * x) {
    ggml_backend_buffer_t buffer = !x ? NULL : x->view_src ? x->view_src->buffer : x->buffer;
    if (!buffer) {
        return GGML_ND_I_IN_MEMORY;
    }
    ggml_backend_dev_t device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(buffer));
    if (device && ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU) {
        return GGML_ND_I_ON_DEVICE;
    }
    return ggml_backend_buffer_is_host(buffer) ? GGML_ND_I_IN_MEMORY : device ? GGML_ND_I_REPACKED : GGML_ND_I_ON_DEVICE;
}

static inline enum ggml_nd_i_place ggml_nd_i_farthest_place(const struct ggml_tensor * node) {
    enum ggml_nd_i_place farthest = ggml_nd_i_place_of(node);
    for (int k = 0; k < GGML_MAX_SRC; k++) {
        const enum ggml_nd_i_place place = ggml_nd_i_place_of(node->src[k]);
        farthest = place > farthest ? place : farthest;
    }
    return farthest;
}

static inline bool ggml_nd_i_has_memory(const struct ggml_tensor * node) {
    bool has_memory = node->data != NULL;
    for (int k = 0; k < GGML_MAX_SRC; k++) {
        has_memory = has_memory || (node->src[k] && node->src[k]->data);
    }
    return has_memory;
}

// A graph none of whose tensors has memory could be meant for a GPU, whose backend would skip the nodes taken over.
static inline bool ggml_nd_i_runs_on_cpu(struct ggml_cgraph * graph) {
    bool is_shown = false;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        if (ggml_nd_i_farthest_place(ggml_graph_node(graph, i)) == GGML_ND_I_ON_DEVICE) {
            return false;
        }
        is_shown = is_shown || ggml_nd_i_has_memory(ggml_graph_node(graph, i));
    }
    return is_shown || !(GGML_ND_I_DEVICE(GGML_BACKEND_DEVICE_TYPE_GPU) || GGML_ND_I_DEVICE(GGML_BACKEND_DEVICE_TYPE_IGPU));
}

static inline bool ggml_nd_i_take_exact(struct ggml_tensor * node, long version) {
    const ggml_custom_op_t kernel = ggml_nelements(node) >= GGML_ND_I_FEWEST_ELEMENTS ? ggml_nd_i_exact_kernel(node, version) : NULL;
    return kernel && ggml_nd_i_take_over(node, kernel, NULL);
}

// The small result of a pool or of attention can come from a large source.
static inline bool ggml_nd_i_take_any(struct ggml_tensor * node, long version) {
    const struct ggml_tensor * source = node->op == GGML_OP_FLASH_ATTN_EXT ? node->src[1] : node->op == GGML_OP_POOL_2D ? node->src[0] : node;
    if (ggml_is_empty(node) || ggml_nd_i_max(ggml_nelements(node), ggml_nelements(source)) < GGML_ND_I_FEWEST_ELEMENTS) {
        return false;
    }
    const ggml_custom_op_t kernel = version <= GGML_ND_I_NEWEST_GGML ? ggml_nd_i_rounding_kernel(node) : NULL;
    return kernel ? ggml_nd_i_take_over(node, kernel, NULL) :
           (version <= GGML_ND_I_NEWEST_GGML && ggml_nd_i_take_over_activation(node)) || ggml_nd_i_take_exact(node, version);
}

static inline int ggml_nd_i_accelerate(struct ggml_cgraph * graph, bool (*take)(struct ggml_tensor *, long)) {
    const int n_nodes = ggml_graph_n_nodes(graph);
    if (!ggml_nd_i_runs_on_cpu(graph)) {
        return 0;
    }
    const long version = ggml_nd_i_version();
    int taken = 0;
    for (int i = 0; i < n_nodes && version >= GGML_ND_I_OLDEST_GGML; i++) {
        struct ggml_tensor * node = ggml_graph_node(graph, i);
        taken += ggml_nd_i_farthest_place(node) == GGML_ND_I_IN_MEMORY && take(node, version);
    }
    return taken;
}

// Takes over in place the nodes that this file computes faster, and returns their number. Every byte of every result
// stays the same, except that where two different NaNs meet in a sum or product, either may be the result. Call it once
// the graph is built, its gradients included, and before it is allocated. A second call does nothing.
//
// ONLY FOR A GRAPH THAT RUNS ON THE CPU ALONE. One with a tensor on another device is left as it is. So is one none of
// whose tensors has memory yet, if a GPU is registered.
static inline int ggml_nd_accelerate(struct ggml_cgraph * graph) {
    return ggml_nd_i_accelerate(graph, ggml_nd_i_take_exact);
}

// As ggml_nd_accelerate, and it also takes nodes whose faster kernels round differently: their results change in the last
// bits, as they do from one CPU to another. A quantized product changes by as much as ggml's own rounding of its input.
static inline int ggml_nd_accelerate_inexact(struct ggml_cgraph * graph) {
    return ggml_nd_i_accelerate(graph, ggml_nd_i_take_any);
}
