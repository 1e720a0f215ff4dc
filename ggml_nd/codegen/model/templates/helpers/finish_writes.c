// Adds the copies last. Vulkan reorders the nodes that no edge holds in place, so each copy gets a third source that it does
// not read: the end of a chain of views, which depends on every result.
static void finish_writes(
        struct ggml_context * ctx, struct ggml_cgraph * graph, struct writes * writes, struct ggml_tensor * outputs[], int n_outputs) {
    finish(ctx, graph, writes->values, writes->count);
    struct ggml_tensor * done = NULL;
    for (int i = 0; i < n_outputs + writes->count; i++) {
        struct ggml_tensor * result = i < n_outputs ? outputs[i] : writes->values[i - n_outputs];
        if (!ggml_is_empty(result)) {
            done = ggml_view_1d(ctx, done ? done : result, 1, 0);
            done->src[1] = result;
            ggml_build_forward_expand(graph, done);
        }
    }
    for (int i = 0; i < writes->count; i++) {
        if (!ggml_is_empty(writes->values[i])) {
            struct ggml_tensor * copy = ggml_cpy(ctx, writes->values[i], writes->places[i]);
            copy->src[2] = done;
            ggml_build_forward_expand(graph, copy);
        }
    }
}
