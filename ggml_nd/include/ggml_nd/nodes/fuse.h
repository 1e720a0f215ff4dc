//
// ggml_nd_fuse
//

// The steps of a group, as they are written.
struct ggml_nd_i_draft {
    const struct ggml_nd_i_members * members;
    struct ggml_nd_i_fusion          fusion;
    struct ggml_tensor             * sources[GGML_MAX_SRC];
    int                              slot_of[2*GGML_ND_I_MOST_MEMBERS];
    int                              reads_left[GGML_ND_I_SLOTS];
};

// The member that computes what x holds, or -1.
static inline int ggml_nd_i_member_behind(const struct ggml_nd_i_members * m, const struct ggml_tensor * x) {
    const int k = ggml_nd_i_find_member(m, x);
    return k >= 0 && x->op == GGML_OP_RESHAPE ? ggml_nd_i_member_behind(m, x->src[0]) : k;
}

static inline int ggml_nd_i_reads_of_member(const struct ggml_nd_i_members * m, int member) {
    int reads = 0;
    for (int k = 0; k < member; k++) {
        for (int j = 0; j < 2 && m->nodes[k] != m->maker && m->nodes[k]->op != GGML_OP_RESHAPE; j++) {
            reads += ggml_nd_i_member_behind(m, m->nodes[k]->src[j]) == member;
        }
    }
    return reads;
}

// A slot is always free: each value that waits beside the first needs a step of two operands to join it.
static inline uint8_t ggml_nd_i_free_slot(struct ggml_nd_i_draft * d, int reads) {
    uint8_t slot = 0;
    while (d->reads_left[slot] > 0) {
        slot++;
    }
    d->reads_left[slot] = reads;
    return slot;
}

// The sheet that holds an operand of a step.
static inline uint8_t ggml_nd_i_sheet_for(struct ggml_nd_i_draft * d, const struct ggml_tensor * node, struct ggml_tensor * x) {
    struct ggml_nd_i_fusion * f = &d->fusion;
    const int member = ggml_nd_i_member_behind(d->members, x);
    if (member >= 0) {
        return (uint8_t) d->slot_of[member];
    }
    const int64_t rows = f->ne[1]*f->ne[2]*f->ne[3];
    const struct ggml_nd_i_spread whole = { 1, rows, true }, single = { rows, 1, false };
    const struct ggml_nd_i_spread spread = ggml_are_same_shape(node, x) ? whole : ggml_nelements(x) == 1 ? single : ggml_nd_i_spread_of(node, x);
    const uint8_t sheet = (uint8_t) (GGML_ND_I_SLOTS + f->n_sources);
    f->spreads[f->n_sources]   = spread;
    d->sources[f->n_sources++] = x;
    if (spread.has_columns) {
        return sheet;
    }
    const struct ggml_nd_i_step step = { GGML_ND_I_SPREAD, { 0, 0 }, ggml_nd_i_free_slot(d, 1), sheet, sheet };
    f->steps[f->n_steps++] = step;
    return step.to;
}

// Whether the step adds one number for each column to the maker's sums, which nothing else reads.
static inline bool ggml_nd_i_is_bias(const struct ggml_nd_i_draft * d, const struct ggml_tensor * node) {
    const struct ggml_nd_i_members * m = d->members;
    const bool has_sums = d->fusion.maker == ggml_nd_i_mul_mat || d->fusion.maker == ggml_nd_i_conv;
    return has_sums && node->op == GGML_OP_ADD && d->fusion.n_sources == 2 && !d->fusion.n_steps && d->reads_left[0] == 1 &&
           ggml_nd_i_member_behind(m, node->src[0]) == ggml_nd_i_find_member(m, m->maker) && ggml_nd_i_member_behind(m, node->src[1]) < 0 &&
           node->src[1]->ne[0] == d->fusion.ne[0] && node->ne[0] == d->fusion.ne[0] && ggml_nrows(node->src[1]) == 1;
}

static inline void ggml_nd_i_add_step(struct ggml_nd_i_draft * d, int member) {
    struct ggml_nd_i_fusion * f = &d->fusion;
    const struct ggml_tensor * node = d->members->nodes[member];
    const int reads = ggml_nd_i_reads_of_member(d->members, member);
    if (ggml_nd_i_is_bias(d, node)) {
        d->sources[f->bias = 2] = node->src[1];
        f->first_source = f->n_sources = 3;
        d->slot_of[member] = 0;
        d->reads_left[0]   = reads;
        return;
    }
    struct ggml_nd_i_step step = ggml_nd_i_step_of(node);
    step.a = ggml_nd_i_sheet_for(d, node, node->src[0]);
    step.b = node->src[1] ? ggml_nd_i_sheet_for(d, node, node->src[1]) : step.a;
    for (int j = 0; j < (node->src[1] ? 2 : 1); j++) {
        if ((j ? step.b : step.a) < GGML_ND_I_SLOTS) {
            d->reads_left[j ? step.b : step.a]--;
        }
    }
    d->slot_of[member] = step.to = ggml_nd_i_free_slot(d, reads);
    if (node->op != GGML_OP_DUP || step.to != step.a) {
        f->steps[f->n_steps++] = step;
    }
}

// Only f32 is packed for a plain product: other types are chosen to save memory, and are widened on the way anyhow.
static inline void ggml_nd_i_choose_packs(struct ggml_nd_i_fusion * f, const struct ggml_tensor * maker, struct ggml_nd_packs * packs) {
    const struct ggml_tensor * weights = maker->src[0];
    int64_t groups = 1;
    if (f->maker == ggml_nd_i_conv) {
        const struct ggml_nd_i_windows w = ggml_nd_i_windows_of(maker);
        const bool suits = ggml_nd_i_suits_winograd(&w) && !ggml_nd_i_integers_for(weights->type) && ggml_nd_i_has_fast_products();
        if (suits && (f->packed = ggml_nd_i_packed(packs, weights, GGML_ND_I_FOR_WINOGRAD))) {
            f->maker = ggml_nd_i_winograd;
        }
        groups = ggml_nd_i_is_channelwise(&w) ? 1 : w.groups;
    }
    if ((f->maker == ggml_nd_i_conv || f->maker == ggml_nd_i_mul_mat) && weights->type == GGML_TYPE_F32) {
        f->packed = ggml_nd_i_packed(packs, weights, groups);
    }
}

// Makes the last member compute the whole group, unless the context is full.
static inline bool ggml_nd_i_join(struct ggml_context * ctx, const struct ggml_nd_i_members * m, struct ggml_nd_packs * packs) {
    struct ggml_tensor * last = m->nodes[0];
    struct ggml_nd_i_draft d;
    struct ggml_nd_i_fusion * f = &d.fusion;
    if (ggml_used_mem(ctx) + sizeof(*f) + ggml_tensor_overhead() > ggml_get_mem_size(ctx)) {
        return false;
    }
    memset(&d, 0, sizeof(d));
    d.members = m;
    f->ne[0] = m->columns ? m->columns : ggml_nelements(last);
    f->ne[1] = ggml_nelements(last)/f->ne[0];
    f->ne[2] = f->ne[3] = 1;
#ifdef GGML_ND_I_HAS_STEPS
    f->run_steps = GGML_ND_I_WIDEST(ggml_nd_i_run_steps);
#endif
    int32_t params[GGML_ND_I_KEPT_PARAMS] = { 0 };
    if (m->maker) {
        f->maker = ggml_nd_i_maker_of(m->maker);
        f->first_source = f->n_sources = m->maker->src[1] ? 2 : 1;
        d.reads_left[0] = ggml_nd_i_reads_of_member(m, ggml_nd_i_find_member(m, m->maker));
        memcpy(f->ne, m->maker->ne, sizeof(f->ne));
        memcpy(d.sources, m->maker->src, 2*sizeof(*d.sources));
        memcpy(params, m->maker->op == GGML_OP_CUSTOM ? ggml_nd_i_params(m->maker) : m->maker->op_params, sizeof(params) - sizeof(*params));
    }
    for (int k = m->count - 1; k >= 0; k--) {
        if (m->nodes[k] != m->maker && m->nodes[k]->op != GGML_OP_RESHAPE) {
            ggml_nd_i_add_step(&d, k);
        }
    }
    if (m->maker) {
        ggml_nd_i_choose_packs(f, m->maker, packs);
    }
    struct ggml_tensor fused = *last;
    memset(fused.op_params, 0, sizeof(fused.op_params));
    memcpy(fused.op_params, params, sizeof(params));
    memcpy(fused.src, d.sources, sizeof(d.sources));
    if (!ggml_nd_i_take_over(&fused, ggml_nd_i_fused, memcpy(ggml_new_buffer(ctx, sizeof(*f)), f, sizeof(*f)))) {
        return false;
    }
    *last = fused;
    return true;
}

// As ggml_nd_accelerate_inexact, and it also computes each run of elementwise nodes in one pass, as a part of the product,
// convolution or norm that makes its input. Returns how many nodes it drops from the graph. Those become empty, so mark
// each one that you read with ggml_set_output first. Call it once the graph is complete, and before it is allocated.
//
// Each fused node keeps its steps in `ctx`. Budget four ggml_tensor_overhead() for it: without room, it is not fused.
// `packs` may be NULL. It gets copies of the loaded weights, which are the tensors in buffers of GGML_BACKEND_BUFFER_USAGE_WEIGHTS.
static inline int ggml_nd_fuse(struct ggml_context * ctx, struct ggml_cgraph * graph, struct ggml_nd_packs * packs) {
    struct ggml_tensor ** nodes = ggml_graph_nodes(graph);
    const int n_nodes = ggml_graph_n_nodes(graph);
    const long version = ggml_nd_i_version();
    // No function shortens a graph, whose struct is private. It begins with its size and its number of nodes.
    int * counts = (int *) (void *) graph, kept = 0;
    const bool is_known = version >= GGML_ND_I_OLDEST_GGML && version <= GGML_ND_I_NEWEST_GGML &&
                          counts[0] == ggml_graph_size(graph) && counts[1] == n_nodes;
    packs = ggml_nd_i_writes_weights(nodes, n_nodes) ? NULL : packs;
    const struct ggml_nd_i_readers readers = ggml_nd_i_count_readers(nodes, n_nodes);
    for (int i = is_known && readers.items && ggml_nd_i_runs_on_cpu(graph) ? n_nodes - 1 : -1; i >= 0; i--) {
        if (!nodes[i]) {
            continue;
        }
        const struct ggml_nd_i_members m = ggml_nd_i_members_up_to(nodes, i, readers);
        if (m.count > 0 && ggml_nd_i_join(ctx, &m, packs)) {
            for (int k = 1; k < m.count; k++) {
                m.nodes[k]->op     = GGML_OP_NONE;
                m.nodes[k]->ne[0]  = 0;
                m.nodes[k]->src[0] = nodes[i];  // for a profile
                nodes[m.places[k]] = NULL;
            }
        }
    }
    free(readers.items);
    for (int i = 0; i < n_nodes; i++) {
        nodes[kept] = nodes[i];
        kept += nodes[i] != NULL;
    }
    if (kept < n_nodes) {
        counts[1] = kept;
    }
    ggml_nd_accelerate_inexact(graph);
    return n_nodes - kept;
}
