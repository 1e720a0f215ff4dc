//
// Taking a node over
//
// A node keeps its sources and its place in the graph, and becomes a custom op. Its kernel reads sizes and addresses
// from the tensors as it runs, so nothing is stored outside the node.
//

#define GGML_ND_I_CUSTOM_PARAMS 6  // ggml's own, of a custom op; the node's old ones move behind them
#define GGML_ND_I_KEPT_PARAMS   10

static inline const int32_t * ggml_nd_i_params(const struct ggml_tensor * node) {
    return node->op_params + GGML_ND_I_CUSTOM_PARAMS;
}

static inline float ggml_nd_i_float_param(const struct ggml_tensor * node, int index) {
    float value;
    memcpy(&value, ggml_nd_i_params(node) + index, sizeof(value));
    return value;
}

static inline bool ggml_nd_i_has_params_from(const struct ggml_tensor * node, int first) {
    for (int k = first; k < (int) (GGML_MAX_OP_PARAMS/sizeof(int32_t)); k++) {
        if (node->op_params[k] != 0) {
            return true;
        }
    }
    return false;
}

// The layout of a custom op's parameters is private, so they are copied from one that ggml makes.
static inline bool ggml_nd_i_take_over(struct ggml_tensor * node, ggml_custom_op_t kernel, void * userdata) {
    const struct ggml_init_params room = { ggml_tensor_overhead(), NULL, true };
    struct ggml_context * ctx = ggml_init(room);
    struct ggml_tensor * custom = ggml_custom_4d(ctx, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, kernel, GGML_N_TASKS_MAX, userdata);
    const bool fits = !ggml_nd_i_has_params_from(custom, GGML_ND_I_CUSTOM_PARAMS) &&
                      !ggml_nd_i_has_params_from(node, GGML_ND_I_KEPT_PARAMS);
    if (fits) {
        memcpy(custom->op_params + GGML_ND_I_CUSTOM_PARAMS, node->op_params, GGML_ND_I_KEPT_PARAMS*sizeof(int32_t));
        memcpy(node->op_params, custom->op_params, sizeof(node->op_params));
        node->op = custom->op;
    }
    ggml_free(ctx);
    return fits;
}

// Each file that includes this one has kernels of its own, so a tag in the last parameter tells our ops from others.
enum ggml_nd_i_tag { GGML_ND_I_CONV = 0x6e646301, GGML_ND_I_GROUP_NORM, GGML_ND_I_ATTENTION };

static inline struct ggml_tensor * ggml_nd_i_own_op(struct ggml_tensor * custom, enum ggml_nd_i_tag tag, const void * params, size_t size) {
    GGML_ASSERT(!ggml_nd_i_has_params_from(custom, GGML_ND_I_CUSTOM_PARAMS) && "ggml_nd: this ggml leaves no room for parameters");
    memcpy(custom->op_params + GGML_ND_I_CUSTOM_PARAMS, params, size);
    custom->op_params[GGML_ND_I_CUSTOM_PARAMS + GGML_ND_I_KEPT_PARAMS - 1] = (int32_t) tag;
    return custom;
}

static inline bool ggml_nd_i_is_own_op(const struct ggml_tensor * node, enum ggml_nd_i_tag tag) {
    return node->op == GGML_OP_CUSTOM && ggml_nd_i_params(node)[GGML_ND_I_KEPT_PARAMS - 1] == (int32_t) tag;
}

#define GGML_ND_I_KERNEL(name) \
    static inline void ggml_nd_i_##name(struct ggml_tensor * dst, int ith, int nth, void * userdata)

static inline char * ggml_nd_i_at(const struct ggml_tensor * x, int64_t i1, int64_t i2, int64_t i3) {
    return (char *) x->data + i1*(int64_t) x->nb[1] + i2*(int64_t) x->nb[2] + i3*(int64_t) x->nb[3];
}

static inline float * ggml_nd_i_row(const struct ggml_tensor * x, int64_t i1, int64_t i2, int64_t i3) {
    return (float *) (void *) ggml_nd_i_at(x, i1, i2, i3);
}

// A thread's share of the rows of a tensor, in order.
struct ggml_nd_i_rows {
    int64_t i1, i2, i3, left;
};

static inline struct ggml_nd_i_rows ggml_nd_i_first_row(const int64_t * ne, int ith, int nth) {
    const int64_t count = ne[1]*ne[2]*ne[3], first = ggml_nd_i_share(count, ith, nth);
    const struct ggml_nd_i_rows r = {
        first % ne[1], first/ne[1] % ne[2], first/ne[1]/ne[2], ggml_nd_i_share(count, ith + 1, nth) - first };
    return r;
}

static inline void ggml_nd_i_next_row(const int64_t * ne, struct ggml_nd_i_rows * r) {
    r->left--;
    if (++r->i1 == ne[1]) {
        r->i1 = 0;
        if (++r->i2 == ne[2]) {
            r->i2 = 0;
            r->i3++;
        }
    }
}

#define GGML_ND_I_EACH_ROW(r, ne) \
    for (struct ggml_nd_i_rows r = ggml_nd_i_first_row(ne, ith, nth); r.left > 0; ggml_nd_i_next_row(ne, &r))

static inline bool ggml_nd_i_has_rows(const struct ggml_tensor * x) {
    return x->nb[0] == ggml_type_size(x->type);
}

static inline bool ggml_nd_i_has_f32_rows(const struct ggml_tensor * x) {
    return x->type == GGML_TYPE_F32 && ggml_nd_i_has_rows(x);
}

// Where a node writes what it reads, its result depends on the order of its steps.
static inline bool ggml_nd_i_may_overlap(const struct ggml_tensor * a, const struct ggml_tensor * b) {
    const bool is_placed = a->data && b->data;
    if (!is_placed && (a->view_src ? a->view_src : a) != (b->view_src ? b->view_src : b)) {
        return false;
    }
    const uintptr_t from_a = is_placed ? (uintptr_t) a->data : a->view_offs;
    const uintptr_t from_b = is_placed ? (uintptr_t) b->data : b->view_offs;
    return from_a < from_b + ggml_nbytes(b) && from_b < from_a + ggml_nbytes(a);
}

// False only if each dim steps over all that the dims of shorter stride reach.
static inline bool ggml_nd_i_may_overlap_itself(const struct ggml_tensor * x) {
    for (int dim = 0; dim < GGML_MAX_DIMS; dim++) {
        size_t reach = ggml_type_size(x->type);
        for (int other = 0; other < GGML_MAX_DIMS; other++) {
            reach += other != dim && x->nb[other] <= x->nb[dim] ? (size_t) (x->ne[other] - 1)*x->nb[other] : 0;
        }
        if (x->ne[dim] > 1 && x->nb[dim] < reach) {
            return true;
        }
    }
    return false;
}

// The steps i in [0, count) at which start + i*step lies in [0, size).
struct ggml_nd_i_range {
    int64_t begin, end;
};

static inline struct ggml_nd_i_range ggml_nd_i_inside(int64_t start, int64_t step, int64_t count, int64_t size) {
    struct ggml_nd_i_range r = { 0, count };
    if (start < 0) {
        r.begin = ggml_nd_i_min(count, step == 1 ? -start : ggml_nd_i_ceil_div(-start, step));
    }
    if (start + (count - 1)*step >= size) {
        r.end = start >= size ? 0 : step == 1 ? size - start : ggml_nd_i_ceil_div(size - start, step);
    }
    r.end = ggml_nd_i_max(r.begin, r.end);
    return r;
}
