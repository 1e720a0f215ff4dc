// ggml_nd_permute as a port uses it: under no_alloc and the graph allocator. An argument picks a mistake to make.

#include "ggml-alloc.h"
#include "ggml-cpu.h"
#include "ggml_nd.h"

// The arrays die when this returns, long before the graph runs.
static struct ggml_tensor * unshuffle(struct ggml_context * ctx, struct ggml_tensor * x, const char * mistake) {
    const int64_t shape[] = { 2, 3, strcmp(mistake, "count") ? 4 : 5, 2, strcmp(mistake, "size") ? 5 : -5, 2 };
    const int     axes[]  = { 0, 1, 3, strcmp(mistake, "range") ? -1 : 6, strcmp(mistake, "twice") ? 2 : 3, 4 };
    return ggml_nd_permute(ctx, x, 6, shape, axes);
}

int main(int argc, char ** argv) {
    const char * mistake = argc > 1 ? argv[1] : "";
    const struct ggml_init_params params = { 16*ggml_tensor_overhead() + ggml_graph_overhead(), NULL, true };
    struct ggml_context * ctx = ggml_init(params);
    struct ggml_tensor * x = strcmp(mistake, "blocks") ? ggml_new_tensor_4d(ctx, GGML_TYPE_I32, 8, 10, 3, 2)
                                                       : ggml_new_tensor_1d(ctx, GGML_TYPE_Q8_0, 480);
    struct ggml_tensor * y = unshuffle(ctx, ggml_transpose(ctx, x), mistake);
    struct ggml_cgraph * graph = ggml_new_graph(ctx);
    ggml_set_input(x);
    ggml_build_forward_expand(graph, y);

    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_gallocr_t allocator = ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend));
    ggml_backend_cpu_set_n_threads(backend, 3);
    ggml_gallocr_alloc_graph(allocator, graph);
    for (int i = 0; i < 480; i++) {
        ((int32_t *) x->data)[i] = i;
    }
    ggml_backend_graph_compute(backend, graph);
    for (int i = 0; i < 480; i++) {
        printf("%d ", (int) ((int32_t *) y->data)[i]);
    }
    ggml_gallocr_free(allocator);
    ggml_backend_free(backend);
    ggml_free(ctx);
    return 0;
}
