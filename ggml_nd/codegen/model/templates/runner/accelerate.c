// A node that is taken over no longer shows its op, and one that is fused has no values to test or record.
static void use_kernels(struct ${name}_session * s, struct ggml_cgraph * graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        if (strcmp(ggml_graph_node(graph, i)->name, "$whole_numbers") == 0) {
            ggml_set_output(ggml_graph_node(graph, i));
        }
    }
    if (!s->minds_nan) {
        s->is_retry || s->record_path ? ggml_nd_accelerate_inexact(graph) : ggml_nd_fuse(s->nodes, graph, &s->packs);
    }
}

