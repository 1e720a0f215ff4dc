//
// graphs
//

static void note_cpu_op(struct ${name}_session * s, const struct ggml_tensor * node) {
    char op[80];
    const enum ggml_type type = node->src[0] ? node->src[0]->type : node->type;
    snprintf(op, sizeof(op), "%.32s of %.16s", ggml_op_desc(node), ggml_type_name(type));
    if (!strstr(s->cpu_ops, op) && strlen(s->cpu_ops) + strlen(op) + 2 < sizeof(s->cpu_ops)) {
        strcat(strcat(s->cpu_ops, *s->cpu_ops ? ", " : ""), op);
    }
}

// Whether a node is one of those that write state or an input at the end of a graph, or their destination.
static bool is_write(const struct ggml_tensor * node) {
    return node->view_src && node->view_src->op == GGML_OP_NONE && node->op != GGML_OP_SET_ROWS;
}

static bool make_room_for_graph(struct ${name}_session * s, const struct ${name}_state * state, char * error) {
    const size_t size = graph_size_of(state, &s->call);
    if (size <= s->graph_size) {
        return true;
    }
    ggml_backend_sched_free(s->scheduler);
    free_context(s->nodes);
    free(s->watches.items);
    s->nodes = new_context((${NAME}_IS_NATIVE ? 5 : 1) * size * ggml_tensor_overhead() + ggml_graph_overhead_custom(size, false));
    s->watches.items = (struct runner_watch *) malloc(size * MOST_WATCHES_OF_NODE * sizeof(struct runner_watch));
    void * volatile trial = malloc(64 * size * ggml_tensor_overhead()); // the scheduler asks for so much, and aborts without it
    const bool has_room = s->nodes && s->watches.items && trial;
    free(trial);
    s->scheduler = has_room ? ggml_backend_sched_new(s->backends, NULL, s->backends[1] ? 2 : 1, size, false, false) : NULL;
    s->graph_size = has_room ? size : 0;
    s->reserved_length = -1;
    return has_room || fail(error, "not enough memory on CPU for inputs of these sizes");
}

${accelerate}static bool build_graph(struct ${name}_session * s, const struct ${name}_state * state, char * error) {
    if (!make_room_for_graph(s, state, error)) {
        return false;
    }
    ggml_backend_sched_reset(s->scheduler);
    ggml_reset(s->nodes);
    struct ggml_cgraph * graph = s->watches.graph = ggml_new_graph_custom(s->nodes, s->graph_size, false);
    build_entry(s->nodes, graph, &s->runner->model, state, &s->call, s->outputs);
    for (int i = 0; i < entries[s->call.entry].n_outputs; i++) {
        struct ggml_tensor * output = s->outputs[i];
        if (!ggml_is_empty(output)) {
            ggml_set_output(output);
            ggml_set_output(output->view_src ? output->view_src : output);
            ggml_build_forward_expand(graph, output);
        }
    }
    if (s->profile && !describe_works(s->profile, s->runner->keys, graph)) {
        return fail(error, "not enough memory");
    }
#if ${NAME}_IS_NATIVE
    use_kernels(s, graph);
#endif
    if (s->profile) {
        merge_works(s->profile);
    }
    s->watches.count = 0;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        struct ggml_tensor * node = ggml_graph_node(graph, i);
        if (ggml_is_empty(node)) {
            continue;
        }
        watch_integers(&s->watches, node);
        if (s->minds_nan) {
            watch_numbers(&s->watches, node);
        }
        if (s->is_retry) {
            watch_halves(&s->watches, node, s->backends[1] != NULL);
        }
        if (s->backends[1] && needs_cpu(s->runner->device, node, error)) {
            if (!node->view_src) { // a view stays with its source
                ggml_backend_sched_set_tensor_backend(s->scheduler, node, s->backends[1]);
            }
            note_cpu_op(s, node);
        }
    }
    return !*error;
}

// Reserves memory for this call with up to 256 more cached tokens, so that the next calls need no new plan. Unlike
// allocating, reserving reports a lack of memory on every ggml. It changes the graph, so the caller builds that again.
static bool reserve(struct ${name}_session * s, char * error) {
    struct ${name}_state ahead = s->state, next = s->state;
    char ignored[256];
    advance_entry(&next, &s->call);
    while (filled(&ahead) < filled(&next) && filled(&next) < filled(&s->state) + 256 && check_entry(&next, &s->call, ignored)) {
        ahead = next;
        advance_entry(&next, &s->call);
    }
    if (!build_graph(s, &ahead, error)) {
        return false;
    }
    const bool has_room = ggml_graph_n_nodes(s->watches.graph) == 0 || ggml_backend_sched_reserve(s->scheduler, s->watches.graph);
    s->reserved_length = has_room ? filled(&ahead) : -1;
    return has_room;
}

static bool prepare_graph(struct ${name}_session * s, char * error) {
    s->has_graph = (filled(&s->state) <= s->reserved_length || reserve(s, error)) && build_graph(s, &s->state, error) &&
            (ggml_graph_n_nodes(s->watches.graph) == 0 || ggml_backend_sched_alloc_graph(s->scheduler, s->watches.graph));
    s->n_computed = s->has_graph ? ggml_graph_n_nodes(s->watches.graph) : 0; // now, since allocating may reorder the nodes
    while (s->n_computed > 0 && is_write(ggml_graph_node(s->watches.graph, s->n_computed - 1))) {
        s->n_computed--;
    }
    memcpy(&s->built_for, &s->state, sizeof(s->state));
    if (!s->has_graph && !*error) {
        fail(error, "not enough memory on %s for inputs of these sizes", ggml_backend_dev_name(s->runner->device));
    }
    return s->has_graph;
}

// Tests the outputs, and what is about to be written to the state.
static bool test_results(struct ${name}_session * s) {
    double found = 0;
    for (int i = 0; !s->is_retry && i < entries[s->call.entry].n_outputs; i++) {
        s->overflows |= !ggml_is_empty(s->outputs[i]) && find_outside(s->outputs[i], -FLT_MAX, FLT_MAX, &found);
    }
    for (int i = s->n_computed; i < ggml_graph_n_nodes(s->watches.graph); i++) {
        const struct ggml_tensor * node = ggml_graph_node(s->watches.graph, i);
        const double most = node->type == GGML_TYPE_F16 ? F16_LARGEST : FLT_MAX;
        const struct runner_watch kept = { node->src[0], node, IS_HALF, -most, most };
        if (node->op == GGML_OP_CPY && s->is_retry && !test_operand(kept, s->watches.error)) {
            return false;
        }
        s->overflows |= node->op == GGML_OP_CPY && !s->is_retry && find_outside(kept.operand, -most, most, &found);
    }
    return !s->overflows;
}

static bool on_node(struct ggml_tensor * node, bool is_asking, void * session) {
    struct ${name}_session * s = (struct ${name}_session *) session;
    const struct runner_watches * w = &s->watches;
    if (*w->error || s->overflows) {
        return !is_asking;
    }
    const bool is_timed = s->profile && time_node(s->profile, node, is_asking);
    const bool is_recorded = s->record_path && !s->is_retry && ggml_nd_record_node(node, is_asking, (void *) (uintptr_t) s->record_path);
    if (is_asking && (is_timed || is_recorded)) {
        return true;
    }
    for (int i = 0; i < w->count; i++) {
        if (w->items[i].operand == node && (is_asking || !test_operand(w->items[i], w->error))) {
            return is_asking || abandon(w->graph);
        }
    }
    if (s->n_computed > 0 && node == ggml_graph_node(w->graph, s->n_computed - 1)) {
        return is_asking || test_results(s) || abandon(w->graph);
    }
    return !is_asking;
}

static bool compute_once(struct ${name}_session * s, bool is_retry, char * error) {
    s->has_graph = s->has_graph && s->is_retry == is_retry && memcmp(&s->built_for, &s->state, sizeof(s->state)) == 0;
    s->reserved_length = s->is_retry == is_retry ? s->reserved_length : -1;
    s->is_retry = is_retry;
    s->overflows = false;
    s->watches.error = error;
    if (!s->has_graph && !prepare_graph(s, error)) {
        return false;
    }
    for (int i = 0; i < s->watches.count; i++) {
        if (s->watches.items[i].operand->op == GGML_OP_NONE && !test_operand(s->watches.items[i], error)) {
            return false;
        }
    }
    ggml_backend_sched_set_eval_callback(s->scheduler, on_node, s);
    if (ggml_graph_n_nodes(s->watches.graph) > 0 && ggml_backend_sched_graph_compute(s->scheduler, s->watches.graph) != GGML_STATUS_SUCCESS) {
        fail(error, "%s could not compute the graph, perhaps for lack of memory", ggml_backend_dev_name(s->runner->device));
    }
    s->has_graph = !*error && !s->overflows;
    return !*error;
}

static bool compute(struct ${name}_session * s, char * error) {
    return compute_once(s, false, error) && (!s->overflows || compute_once(s, true, error));
}
