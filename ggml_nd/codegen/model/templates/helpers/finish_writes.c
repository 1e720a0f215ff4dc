// The copies come last in the graph, after all that computes their values.
static void finish_writes(struct ggml_context * ctx, struct ggml_cgraph * graph, struct writes * writes) {
    finish(ctx, graph, writes->values, writes->count);
    for (int i = 0; i < writes->count; i++) {
        if (!ggml_is_empty(writes->values[i])) {
            ggml_build_forward_expand(graph, ggml_cpy(ctx, writes->values[i], writes->places[i]));
        }
    }
}
