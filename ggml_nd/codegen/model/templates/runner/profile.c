//
// profiles
//

#define MOST_TALLIES 128

struct runner_tally {
    char name[64];
    double seconds, flops, bytes;
    int count;
};

// What a node does, which is noted before any kernel takes it over.
struct runner_work {
    const struct ggml_tensor * node;
    struct runner_tally * of_op, * of_class;
    double flops, bytes;
};

struct runner_profile {
    struct runner_tally ops[MOST_TALLIES], classes[MOST_TALLIES];
    struct runner_work * works; // for the nodes of the graph that are no views
    int n_works, next;
    int64_t started;
};

// The modules and their weights, as the weights' file lists them. The first is the model itself.
struct runner_tree {
    const struct gguf_context * keys;
    int64_t names, classes;
    const int32_t * parents;
    int count;
};

static struct runner_tree tree_of(const struct gguf_context * keys) {
    struct runner_tree tree = { keys, array_of(keys, "ggml_nd.port.tree.names", GGUF_TYPE_STRING),
            array_of(keys, "ggml_nd.port.tree.classes", GGUF_TYPE_STRING), NULL, 0 };
    const int64_t parents = array_of(keys, "ggml_nd.port.tree.parents", GGUF_TYPE_INT32);
    if (tree.names >= 0 && tree.classes >= 0 && parents >= 0) {
        tree.parents = (const int32_t *) gguf_get_arr_data(keys, parents);
        const size_t count = gguf_get_arr_n(keys, parents);
        const bool is_whole = count == gguf_get_arr_n(keys, tree.names) && count == gguf_get_arr_n(keys, tree.classes);
        while (is_whole && (size_t) tree.count < count && (uint32_t) tree.parents[tree.count] < (uint32_t) tree.count + !tree.count) {
            tree.count++;
        }
    }
    return tree;
}

static int find_in_tree(struct runner_tree tree, const struct ggml_tensor * x) {
    for (int i = 1; x && i < tree.count; i++) {
        if (strcmp(gguf_get_arr_str(tree.keys, tree.names, (size_t) i), x->name) == 0) {
            return i;
        }
    }
    return -1;
}

// The innermost module around two others, of which -1 is none. A parent comes before its children.
static int around(struct runner_tree tree, int a, int b) {
    while (a >= 0 && b >= 0 && a != b) {
        int * later = a > b ? &a : &b;
        *later = tree.parents[*later];
    }
    return a < 0 ? b : a;
}

// A node belongs to the module whose weight it reads or whose result it is. Any other node belongs to the innermost
// module around the last such node before it and the first one after it.
static void find_owners(struct runner_tree tree, struct ggml_cgraph * graph, int owners[], int before[]) {
    const int count = ggml_graph_n_nodes(graph);
    int open = -1;
    for (int i = 0; i < count; i++) {
        const struct ggml_tensor * node = ggml_graph_node(graph, i);
        const int named = find_in_tree(tree, node);
        owners[i] = named;
        for (int k = 0; k < GGML_MAX_SRC && node->src[k]; k++) {
            const struct ggml_tensor * x = node->src[k]->view_src ? node->src[k]->view_src : node->src[k];
            const int weight = x->op == GGML_OP_NONE && !node->view_src ? find_in_tree(tree, x) : -1;
            owners[i] = weight > 0 && (named < 0 || around(tree, named, weight) == named) ? tree.parents[weight] : owners[i];
        }
        before[i] = open;
        open = named > 0 ? tree.parents[named] : owners[i] >= 0 ? owners[i] : open;
    }
    for (int i = count - 1, next = 0; i >= 0; i--) {
        next = owners[i] >= 0 ? owners[i] : next;
        owners[i] = owners[i] >= 0 ? owners[i] : around(tree, before[i] < 0 ? tree.count ? tree.parents[next] : 0 : before[i], next);
    }
}

static struct runner_tally * tally_named(struct runner_tally tallies[], const char * name) {
    int i = 0;
    while (i < MOST_TALLIES - 1 && *tallies[i].name && strncmp(tallies[i].name, name, sizeof(tallies->name) - 1) != 0) {
        i++;
    }
    snprintf(tallies[i].name, sizeof(tallies->name), "%.63s", i < MOST_TALLIES - 1 ? name : "others");
    return &tallies[i];
}

static double flops_of(const struct ggml_tensor * node) {
    const double results = (double) ggml_nelements(node);
    const int64_t * a = node->src[0] ? node->src[0]->ne : node->ne;
#if ${NAME}_IS_NATIVE
    if (node->op == GGML_OP_CUSTOM) {
        return 2 * results * ggml_nd_i_multiply_adds_of(node);
    }
#endif
    if (node->op == GGML_OP_FLASH_ATTN_EXT) {
        return 2 * results / (double) node->ne[0] * (double) node->src[1]->ne[1] * (double) (a[0] + node->ne[0]);
    }
    const bool is_product = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    return 2 * results * (double) (is_product ? a[0] : node->op == GGML_OP_CONV_2D ? a[0] * a[1] * a[2] : node->op == GGML_OP_CONV_2D_DW ? a[0] * a[1] : 0);
}

static double bytes_of(const struct ggml_tensor * node) {
    if (node->op == GGML_OP_GET_ROWS || node->op == GGML_OP_SET_ROWS) { // only some rows of the larger tensor
        return 2 * (double) ggml_nbytes(node->op == GGML_OP_GET_ROWS ? node : node->src[0]);
    }
    double bytes = (double) ggml_nbytes(node);
    for (int k = 0; k < GGML_MAX_SRC && node->src[k]; k++) {
        bytes += (double) ggml_row_size(node->src[k]->type, ggml_nelements(node->src[k]));
    }
    return bytes;
}

static void name_op(char name[64], const struct ggml_tensor * node) {
    bool has_weights = node->op == GGML_OP_MUL_MAT;
    const char * op = ggml_op_desc(node);
#if ${NAME}_IS_NATIVE
    op = ggml_nd_i_name_of(node);
    has_weights |= ggml_nd_i_is_own_op(node, GGML_ND_I_CONV);
#endif
    snprintf(name, 64, "%.32s %.16s", op, has_weights ? ggml_type_name(node->src[0]->type) : "");
}

static bool describe_works(struct runner_profile * p, const struct gguf_context * keys, struct ggml_cgraph * graph) {
    const int count = ggml_graph_n_nodes(graph);
    const struct runner_tree tree = tree_of(keys);
    int * owners = (int *) malloc(2 * ((size_t) count + 1) * sizeof(int));
    free(p->works);
    p->works = (struct runner_work *) malloc(((size_t) count + 1) * sizeof(*p->works));
    p->n_works = p->next = 0;
    const bool has_room = owners && p->works;
    if (has_room) {
        find_owners(tree, graph, owners, owners + count);
    }
    for (int i = 0; has_room && i < count; i++) {
        const struct ggml_tensor * node = ggml_graph_node(graph, i);
        const enum ggml_op op = node->op;
        if (op != GGML_OP_RESHAPE && op != GGML_OP_VIEW && op != GGML_OP_PERMUTE && op != GGML_OP_TRANSPOSE && !ggml_is_empty(node)) {
            char name[64];
            name_op(name, node);
            const char * kind = tree.count ? gguf_get_arr_str(keys, tree.classes, (size_t) owners[i]) : "the model";
            const struct runner_work work = { node, tally_named(p->ops, name), tally_named(p->classes, kind), flops_of(node), bytes_of(node) };
            p->works[p->n_works++] = work;
        }
    }
    free(owners);
    return has_room;
}

// A fused node counts as its first part, which is the product if it has one. A part that was dropped names it as its source.
static void merge_works(struct runner_profile * p) {
    int count = 0;
    for (int i = 0; i < p->n_works; i++) {
        struct runner_work work = p->works[i];
        work.node = work.node->op == GGML_OP_NONE && work.node->src[0] ? work.node->src[0] : work.node;
        int known = 0;
        while (known < count && p->works[known].node != work.node) {
            known++;
        }
        p->works[known] = known == count || work.flops > p->works[known].flops ? work : p->works[known];
        count += known == count;
    }
    p->n_works = count;
}

// As the scheduler's callback: says whether the node is timed, or adds up its time.
static bool time_node(struct runner_profile * p, const struct ggml_tensor * node, bool is_asking) {
    const int64_t now = ggml_time_us();
    int tried = 0;
    while (tried < p->n_works && p->works[(p->next + tried) % p->n_works].node != node) {
        tried++;
    }
    if (tried == p->n_works) {
        return false;
    }
    const struct runner_work * work = &p->works[p->next = (p->next + tried) % p->n_works];
    for (int k = 0; k < 2 && !is_asking; k++) {
        struct runner_tally * tally = k ? work->of_op : work->of_class;
        tally->seconds += (double) (now - p->started) / 1e6;
        tally->flops += work->flops;
        tally->bytes += work->bytes;
        tally->count++;
    }
    p->started = ggml_time_us();
    return true;
}

static int by_time(const void * a, const void * b) {
    const double first = ((const struct runner_tally *) a)->seconds, second = ((const struct runner_tally *) b)->seconds;
    return (first < second) - (first > second);
}

static void print_tallies(const struct runner_tally given[], const char * title, FILE * stream) {
    struct runner_tally tallies[MOST_TALLIES];
    double total = 1e-9;
    memcpy(tallies, given, sizeof(tallies));
    qsort(tallies, MOST_TALLIES, sizeof(*tallies), by_time);
    for (int i = 0; i < MOST_TALLIES; i++) {
        total += tallies[i].seconds;
    }
    fprintf(stream, "\n%-32s %8s %10s %7s %9s %8s\n", title, "nodes", "ms", "share", "GFLOP/s", "GB/s");
    for (const struct runner_tally * x = tallies; x < tallies + MOST_TALLIES; x++) {
        const double nanoseconds = 1e9 * (x->seconds > 1e-6 ? x->seconds : 1e-6);
        if (x->count) {
            fprintf(stream, "%-32s %8d %10.2f %6.1f%% %9.1f %8.1f\n", x->name, x->count, 1e3 * x->seconds, 100 * x->seconds / total,
                    x->flops / nanoseconds, x->bytes / nanoseconds);
        }
    }
}
