// Adds results to the graph. A view of the state or of an input is copied, since a later write may change it.
static void finish(struct ggml_context * ctx, struct ggml_cgraph * graph, struct ggml_tensor * results[], int count) {
    for (int i = 0; i < count; i++) {
        if (!ggml_is_empty(results[i])) {
            const struct ggml_tensor * owner = results[i]->view_src ? results[i]->view_src : results[i];
            results[i] = owner->op == GGML_OP_NONE ? ggml_cont(ctx, results[i]) : results[i];
            ggml_build_forward_expand(graph, results[i]);
        }
    }
}
