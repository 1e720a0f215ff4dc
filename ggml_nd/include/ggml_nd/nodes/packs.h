//
// Weights that are packed once
//

#ifndef GGML_ND_PACKS_BYTES
#    define GGML_ND_PACKS_BYTES (1 << 30)  // past this, weights are packed on each run
#endif

#define GGML_ND_I_FOR_WINOGRAD 0  // in place of a number of groups

struct ggml_nd_i_kept {
    struct ggml_nd_i_kept * next;
    const void            * weights;
    enum ggml_type          type;
    int64_t                 length, rows, groups;
    bool                    is_refused;  // and so holds no floats
};

// Copies of weights in the order in which the kernels read them. It starts as zeros, and serves any number of graphs, which
// it must outlive. Free it before the weights change or move. One thread at a time may hand it to ggml_nd_fuse.
struct ggml_nd_packs {
    struct ggml_nd_i_kept * first;
    size_t                  bytes;
};

static inline void ggml_nd_packs_free(struct ggml_nd_packs * packs) {
    for (struct ggml_nd_i_kept * next; packs->first; packs->first = next) {
        next = packs->first->next;
        free(packs->first);
    }
    packs->bytes = 0;
}

static inline float * ggml_nd_i_floats_in(struct ggml_nd_i_kept * pack) {
    struct ggml_nd_i_scratch rest = { NULL, (char *) (pack + 1) };
    return ggml_nd_i_take(&rest, 0);
}

static inline bool ggml_nd_i_is_write(const struct ggml_tensor * node) {
    const enum ggml_op op = node->op;
    return node->view_src && op != GGML_OP_NONE && op != GGML_OP_RESHAPE && op != GGML_OP_VIEW && op != GGML_OP_PERMUTE && op != GGML_OP_TRANSPOSE;
}

static inline bool ggml_nd_i_is_weight(const struct ggml_tensor * x) {
    const struct ggml_tensor * owner = x->view_src ? x->view_src : x;
    return x->data && owner->op == GGML_OP_NONE && owner->buffer && ggml_is_matrix(x) && ggml_is_contiguous(x) &&
           ggml_backend_buffer_get_usage(owner->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

static inline bool ggml_nd_i_writes_weights(struct ggml_tensor * const * nodes, int n_nodes) {
    bool is_found = false;
    for (int i = 0; i < n_nodes; i++) {
        const ggml_backend_buffer_t buffer = ggml_nd_i_is_write(nodes[i]) ? nodes[i]->view_src->buffer : NULL;
        is_found = is_found || (buffer && ggml_backend_buffer_get_usage(buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
    return is_found;
}

// The panels of each of the `groups` in turn, or Winograd's. It returns NULL if there is no room, if x may change, or if
// Winograd does not suit its values.
static inline const float * ggml_nd_i_packed(struct ggml_nd_packs * packs, const struct ggml_tensor * x, int64_t groups) {
    if (!packs || !ggml_nd_i_is_weight(x)) {
        return NULL;
    }
    const int64_t length = x->ne[0], rows = x->ne[1];
    for (struct ggml_nd_i_kept * old = packs->first; old; old = old->next) {
        if (old->weights == x->data && old->type == x->type && old->length == length && old->rows == rows && old->groups == groups) {
            return old->is_refused ? NULL : ggml_nd_i_floats_in(old);
        }
    }
    const struct ggml_nd_i_matrix matrix = ggml_nd_i_matrix_of(x, 0, 0);
    const bool    is_winograd = groups == GGML_ND_I_FOR_WINOGRAD, is_refused = is_winograd && ggml_nd_i_look_designed(matrix, rows, length);
    const int64_t floats = is_refused ? 0 : is_winograd ? ggml_nd_i_packed_floats(rows, 4*length) : ggml_nd_i_packed_floats(rows/groups, length);
    const size_t bytes = (size_t) (floats*ggml_nd_i_max(groups, 1))*sizeof(float) + sizeof(struct ggml_nd_i_kept) + GGML_ND_I_LINE;
    struct ggml_nd_i_kept * pack = packs->bytes + bytes <= GGML_ND_PACKS_BYTES ? (struct ggml_nd_i_kept *) malloc(bytes) : NULL;
    if (!pack) {
        return NULL;
    }
    const struct ggml_nd_i_kept made = { packs->first, x->data, x->type, length, rows, groups, is_refused };
    float stage[GGML_ND_I_STAGE];
    *(packs->first = pack) = made;
    packs->bytes += bytes;
    if (is_winograd && !is_refused) {
        ggml_nd_i_pack_winograd(ggml_nd_i_floats_in(pack), matrix, rows, length/9);
    }
    for (int64_t group = 0; group < groups; group++) {
        ggml_nd_i_pack_whole(ggml_nd_i_floats_in(pack) + group*floats, ggml_nd_i_corner(matrix, rows/groups*group, 0), rows/groups, length, stage);
    }
    return is_refused ? NULL : ggml_nd_i_floats_in(pack);
}
