//
// Which nodes of a graph can run as one
//
// A group grows backwards from its last node. It takes in each elementwise node and each reshape that only its members
// read, and one maker. The whole then runs in the last node's place, so it stops growing at any node that writes in place.
//

#define GGML_ND_I_FARTHEST_MEMBER 64  // in the graph's order

// How many nodes read each tensor.
struct ggml_nd_i_read {
    const struct ggml_tensor * x;
    int                        count;
};

struct ggml_nd_i_readers {
    struct ggml_nd_i_read * items;
    size_t                  mask;
};

static inline int * ggml_nd_i_readers_of(struct ggml_nd_i_readers readers, const struct ggml_tensor * x, bool adds) {
    size_t at = (size_t) ((uintptr_t) x >> 4)*2654435761u >> 8 & readers.mask;
    while (readers.items[at].x && readers.items[at].x != x) {
        at = (at + 1) & readers.mask;
    }
    readers.items[at].x = adds ? x : readers.items[at].x;
    return &readers.items[at].count;
}

// The table has no items if memory ran out.
static inline struct ggml_nd_i_readers ggml_nd_i_count_readers(struct ggml_tensor * const * nodes, int n_nodes) {
    struct ggml_nd_i_readers readers = { NULL, 15 };
    while (readers.mask < 2*(size_t) n_nodes) {
        readers.mask = 2*readers.mask + 1;
    }
    readers.items = (struct ggml_nd_i_read *) calloc(readers.mask + 1, sizeof(*readers.items));
    for (int i = 0; readers.items && i < n_nodes; i++) {
        for (int k = 0; k < GGML_MAX_SRC; k++) {
            if (nodes[i]->src[k]) {  // a leaf counts towards an empty item, which a new node clears
                ++*ggml_nd_i_readers_of(readers, nodes[i]->src[k], false);
            }
        }
        *ggml_nd_i_readers_of(readers, nodes[i], true) = 0;
    }
    return readers;
}

// How a node's second operand repeats over it. It has no period if the rows that it has are not one run of dims.
static inline struct ggml_nd_i_spread ggml_nd_i_spread_of(const struct ggml_tensor * node, const struct ggml_tensor * b) {
    struct ggml_nd_i_spread s = { 1, 1, b->ne[0] == node->ne[0] };
    bool has_ended = false, is_regular = s.has_columns || b->ne[0] == 1;
    for (int dim = 1; dim < GGML_MAX_DIMS; dim++) {
        is_regular = is_regular && (b->ne[dim] == 1 || !has_ended);
        s.period  *= b->ne[dim];
        s.inner   *= s.period == 1 ? node->ne[dim] : 1;
        has_ended  = has_ended || (s.period > 1 && b->ne[dim] < node->ne[dim]);
    }
    s.period = is_regular ? s.period : 0;
    return s;
}

// The length of rows that a node needs for its second operand to repeat rightly: 0 for any, and -1 if none will do.
static inline int64_t ggml_nd_i_needed_columns(const struct ggml_tensor * node) {
    const struct ggml_tensor * b = node->src[1];
    return !b || ggml_are_same_shape(node, b) || ggml_nelements(b) == 1 ? 0 : ggml_nd_i_spread_of(node, b).period ? node->ne[0] : -1;
}

// The kernel of a node that can run steps on its result, or NULL.
static inline ggml_custom_op_t ggml_nd_i_maker_of(const struct ggml_tensor * node) {
    if (!ggml_nd_i_is_dense(node)) {
        return NULL;
    }
    if (node->op == GGML_OP_MUL_MAT) {
        return ggml_nd_i_rounding_kernel(node);
    }
    if (node->op == GGML_OP_NORM || node->op == GGML_OP_RMS_NORM) {
        return ggml_nd_i_for_row_norm(node);
    }
    return ggml_nd_i_is_own_op(node, GGML_ND_I_CONV) ? ggml_nd_i_conv : ggml_nd_i_is_own_op(node, GGML_ND_I_GROUP_NORM) ? ggml_nd_i_pixel_groups : NULL;
}

struct ggml_nd_i_members {
    struct ggml_tensor * nodes[2*GGML_ND_I_MOST_MEMBERS];  // from the last one backwards
    int                  places[2*GGML_ND_I_MOST_MEMBERS];
    int                  count, n_steps, n_operands;       // the last counts the steps that have two
    struct ggml_tensor * maker;                            // or NULL
    int64_t              columns;                          // or 0 for any
};

static inline int ggml_nd_i_find_member(const struct ggml_nd_i_members * m, const struct ggml_tensor * x) {
    int k = m->count - 1;
    while (k >= 0 && m->nodes[k] != x) {
        k--;
    }
    return k;
}

// Adds the node if it fits in.
static inline void ggml_nd_i_try_member(struct ggml_nd_i_members * m, struct ggml_tensor * node, int place) {
    const bool is_step = ggml_nd_i_step_of(node).op != GGML_ND_I_NO_STEP, is_reshape = node->op == GGML_OP_RESHAPE && m->count > 0;
    const bool is_maker = !is_step && !m->maker && ggml_nd_i_maker_of(node);
    const int64_t columns = is_maker ? node->ne[0] : is_step ? ggml_nd_i_needed_columns(node) : 0;
    const bool has_room = m->count < 2*GGML_ND_I_MOST_MEMBERS &&
                          (!is_step || (m->n_steps < GGML_ND_I_MOST_MEMBERS && (!node->src[1] || m->n_operands < GGML_MAX_SRC - 3)));
    if (!(is_reshape || ((is_step || is_maker) && !node->view_src)) || !has_room || columns < 0 || (columns && m->columns && columns != m->columns) ||
        ggml_is_empty(node) || ggml_nd_i_farthest_place(node) != GGML_ND_I_IN_MEMORY) {
        return;
    }
    m->places[m->count]  = place;
    m->nodes[m->count++] = node;
    m->n_steps    += is_step;
    m->n_operands += is_step && node->src[1];
    m->maker       = is_maker ? node : m->maker;
    m->columns     = columns ? columns : m->columns;
}

// The group that ends with nodes[last]. Nodes of later groups are NULL.
static inline struct ggml_nd_i_members ggml_nd_i_members_up_to(struct ggml_tensor * const * nodes, int last, struct ggml_nd_i_readers readers) {
    struct ggml_nd_i_members m;
    m.count = m.n_steps = m.n_operands = 0;
    m.maker   = NULL;
    m.columns = 0;
    ggml_nd_i_try_member(&m, nodes[last], last);
    for (int i = last - 1; m.n_steps > 0 && i >= 0 && i >= last - GGML_ND_I_FARTHEST_MEMBER && !(nodes[i] && ggml_nd_i_is_write(nodes[i])); i--) {
        struct ggml_tensor * node = nodes[i];
        int reads = 0;
        for (int k = 0; node && k < m.count; k++) {
            reads += m.nodes[k] == m.maker ? 0 : (m.nodes[k]->src[0] == node) + (m.nodes[k]->src[1] == node);
        }
        const int32_t kept = GGML_TENSOR_FLAG_INPUT | GGML_TENSOR_FLAG_OUTPUT | GGML_TENSOR_FLAG_PARAM | GGML_TENSOR_FLAG_LOSS;
        if (reads > 0 && reads == *ggml_nd_i_readers_of(readers, node, false) && !(node->flags & kept) && !node->data &&
            ggml_nelements(node) == ggml_nelements(nodes[last])) {
            ggml_nd_i_try_member(&m, node, i);
        }
    }
    for (int k = m.count - 1; k > 0; k--) {  // a reshape of what lies outside stays, as an operand
        if (m.nodes[k]->op == GGML_OP_RESHAPE && ggml_nd_i_find_member(&m, m.nodes[k]->src[0]) < 0) {
            m.count--;
            memmove(m.nodes + k, m.nodes + k + 1, (size_t) (m.count - k)*sizeof(*m.nodes));
            memmove(m.places + k, m.places + k + 1, (size_t) (m.count - k)*sizeof(*m.places));
        }
    }
    return m;
}
