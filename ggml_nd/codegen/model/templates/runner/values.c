//
// values
//

// Element i of f32, i32, f16 or bf16 data. Any other type gives 0.
static double element(enum ggml_type type, const void * data, int64_t i) {
    if (type == GGML_TYPE_F16) {
        return ggml_fp16_to_fp32(((const ggml_fp16_t *) data)[i]);
    }
    if (type == GGML_TYPE_BF16) {
        return ggml_bf16_to_fp32(((const ggml_bf16_t *) data)[i]);
    }
    return type == GGML_TYPE_I32 ? (double) ((const int32_t *) data)[i] : type == GGML_TYPE_F32 ? ((const float *) data)[i] : 0;
}

// Whether one of `count` elements, from this byte of the tensor on, is NaN or lies outside the bounds.
static bool find_in_run(const struct ggml_tensor * tensor, size_t offset, int64_t count, double least, double most, double * found) {
    float chunk[1 << 12];
    const int64_t width = (int64_t) ggml_type_size(tensor->type), room = (int64_t) sizeof(chunk) / width;
    for (int64_t start = 0; start < count; start += room) {
        const int64_t n = count - start < room ? count - start : room;
        ggml_backend_tensor_get(tensor, chunk, offset + (size_t) (start * width), (size_t) (n * width));
        int is_suspect = tensor->type != GGML_TYPE_F32;
        for (int64_t i = 0; tensor->type == GGML_TYPE_F32 && i < n; i++) { // without a branch, so that it runs in vectors
            is_suspect |= !(least <= chunk[i]) | !(chunk[i] <= most);
        }
        for (int64_t i = 0; is_suspect && i < n; i++) {
            const double x = tensor->type == GGML_TYPE_F32 ? chunk[i] : element(tensor->type, chunk, i);
            if (!(least <= x && x <= most)) {
                *found = x;
                return true;
            }
        }
    }
    return false;
}

// The same for a whole tensor. A view with gaps is read row by row, since those of a cache hold no values yet.
static bool find_outside(const struct ggml_tensor * x, double least, double most, double * found) {
    if (ggml_is_quantized(x->type) || ggml_is_empty(x)) {
        return false;
    }
    if (ggml_is_contiguously_allocated(x) || x->nb[0] != ggml_type_size(x->type)) {
        return find_in_run(x, 0, (int64_t) (ggml_nbytes(x) / ggml_type_size(x->type)), least, most, found);
    }
    for (int64_t row = 0; row < ggml_nrows(x); row++) {
        const size_t offset = row % x->ne[1] * x->nb[1] + row / x->ne[1] % x->ne[2] * x->nb[2] + row / x->ne[1] / x->ne[2] * x->nb[3];
        if (find_in_run(x, offset, x->ne[0], least, most, found)) {
            return true;
        }
    }
    return false;
}

// Whether the port relies on this node's first operand to hold no NaN. A softmax adds its mask, and so would spread a
// hidden NaN. The second sum of a long cumsum, which mends the first, gets NaN from an infinite term.
static bool relies_on_numbers(const struct ggml_tensor * node) {
    if (node->op == GGML_OP_UNARY) {
        return ggml_get_unary_op(node) == GGML_UNARY_OP_RELU || ggml_get_unary_op(node) == GGML_UNARY_OP_HARDSIGMOID;
    }
    if (node->op == GGML_OP_GLU) {
        return ggml_get_glu_op(node) == GGML_GLU_OP_REGLU;
    }
    return node->op == GGML_OP_LEAKY_RELU || node->op == GGML_OP_CLAMP || node->op == GGML_OP_POOL_2D ||
           node->op == GGML_OP_ARGSORT || node->op == GGML_OP_SOFT_MAX || node->op == GGML_OP_CUMSUM;
}

#define F16_LARGEST 65504

enum runner_reason { IS_INDEX, IS_WHOLE, IS_NUMBER, IS_HALF };

// A tensor that must lie within bounds, and hold no NaN, for `node` to be right.
struct runner_watch {
    const struct ggml_tensor * operand, * node;
    enum runner_reason reason;
    double least, most;
};

static bool test_operand(struct runner_watch watch, char * error) {
    double found = 0;
    if (!find_outside(watch.operand, watch.least, watch.most, &found)) {
        return true;
    }
    switch (watch.reason) {
        case IS_INDEX:
            return fail(error, "the inputs do not fit the model: %s holds %.0f, outside %.0f to %.0f",
                    watch.operand->op == GGML_OP_NONE ? watch.operand->name : "an index", found, watch.least, watch.most);
        case IS_WHOLE:
            return fail(error, "an integer grew too large: ggml computes on integers in f32, which is exact below 2^24, not %.0f", found);
        case IS_HALF:
            return !isfinite(found) || fail(error, "an operand of %s reaches %.3g, past f16's range; port again with an example like these inputs",
                    ggml_op_desc(watch.node), found);
        default:
            return fail(error, "an input holds NaN, an infinity or a huge number, and %s would mistreat what comes of it", ggml_op_desc(watch.node));
    }
}

// The tests of one graph. It stops at the first that fails, and so before it writes any state.
struct runner_watches {
    struct ggml_cgraph * graph;
    struct runner_watch * items;
    int count;
    char * error;
};

#define MOST_WATCHES_OF_NODE 7

static void watch(struct runner_watches * w, const struct ggml_tensor * operand, const struct ggml_tensor * node,
        enum runner_reason reason, double least, double most) {
    const struct runner_watch item = { operand, node, reason, least, most };
    w->items[w->count++] = item;
}

// Watches each index, as ggml aborts or reads astray on a bad one, and each integer that f32 may have rounded.
static void watch_integers(struct runner_watches * w, const struct ggml_tensor * node) {
    const int place = node->op == GGML_OP_GET_ROWS ? 1 : node->op == GGML_OP_MUL_MAT_ID ? 2 : 0;
    if (place) {
        watch(w, node->src[place], node, IS_INDEX, 0, (double) node->src[0]->ne[place] - 1);
    } else if (strcmp(node->name, "$whole_numbers") == 0) {
        watch(w, node, node, IS_WHOLE, 1 - (1 << 24), (1 << 24) - 1);
    }
}

// Watches what an input that is not finite could make wrong.
static void watch_numbers(struct runner_watches * w, const struct ggml_tensor * node) {
    for (int j = 0; node->op == GGML_OP_FLASH_ATTN_EXT && node->src[3] && j < 3; j++) {
        watch(w, node->src[j], node, IS_NUMBER, -FLT_MAX, FLT_MAX); // it skips what is hidden
    }
    if (relies_on_numbers(node)) {
        watch(w, node->src[0], node, IS_NUMBER, -INFINITY, node->op == GGML_OP_SOFT_MAX ? FLT_MAX : INFINITY);
    }
    if (node->op == GGML_OP_POOL_2D) { // the maximum of nothing but -inf comes out as the lowest finite number
        watch(w, node, node, IS_NUMBER, nextafterf(-FLT_MAX, 0), INFINITY);
    }
}

// Watches what is rounded to f16: the operands of products on a GPU, or beside f16 weights on older ggml, and a cache's rows.
static void watch_halves(struct runner_watches * w, const struct ggml_tensor * node, bool is_gpu) {
    const bool is_product = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID || node->op == GGML_OP_CONV_2D;
    const bool is_attention = node->op == GGML_OP_FLASH_ATTN_EXT;
    const bool is_stored = node->op == GGML_OP_SET_ROWS && node->type == GGML_TYPE_F16;
    for (int j = 0; j < (is_attention ? 3 : is_product ? 2 : is_stored); j++) {
        const struct ggml_tensor * operand = node->src[j];
        const bool is_rounded = is_gpu || is_stored || node->src[is_attention]->type == GGML_TYPE_F16;
        if (is_rounded && operand->type == GGML_TYPE_F32) {
            watch(w, operand, node, IS_HALF, -F16_LARGEST, F16_LARGEST);
        }
    }
}

// The scheduler goes on with its next part after a callback has failed, so each node is turned into one that does nothing.
static bool abandon(struct ggml_cgraph * graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        ggml_graph_node(graph, i)->op = GGML_OP_NONE;
    }
    return false;
}
