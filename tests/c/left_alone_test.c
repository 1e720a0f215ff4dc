// Pairs of graphs for ggml_nd_accelerate: one that it takes, and its twin that it must leave. Needs a GPU device.

#include "ggml_nd.h"

static struct ggml_context * ctx;

static void report(const char * name, struct ggml_tensor * good, struct ggml_tensor * bad) {
    struct ggml_cgraph * graphs[] = { ggml_new_graph_custom(ctx, 16, false), ggml_new_graph_custom(ctx, 16, false) };
    ggml_build_forward_expand(graphs[0], good);
    ggml_build_forward_expand(graphs[1], bad);
    const int taken = ggml_nd_accelerate(graphs[0]);
    printf("%s: %d %d\n", name, taken, ggml_nd_accelerate(graphs[1]));
}

static struct ggml_tensor * square(void) {
    return ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 64, 64);
}

static struct ggml_tensor * transposed_copy(struct ggml_tensor * x) {
    return ggml_cont(ctx, ggml_transpose(ctx, x));
}

int main(void) {
    const struct ggml_init_params room = { 1 << 20, NULL, true };
    ctx = ggml_init(room);
    struct ggml_tensor * remote = square();
    ggml_backend_t gpu = ggml_backend_init_by_name("Vulkan0", NULL);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(ctx, gpu);

    struct ggml_tensor * x = square(), * y = square();
    ggml_backend_buffer_t memory = ggml_backend_alloc_ctx_tensors_from_buft(ctx, ggml_backend_cpu_buffer_type());
    const size_t row = x->nb[1];
    report("another device", ggml_add(ctx, transposed_copy(x), y), ggml_add(ctx, transposed_copy(x), remote));
    report("copy onto its source", ggml_cpy(ctx, ggml_transpose(ctx, x), y), ggml_cpy(ctx, ggml_transpose(ctx, x), x));
    report("rows that overlap", ggml_cpy(ctx, ggml_transpose(ctx, x), ggml_view_2d(ctx, y, 64, 64, row, 0)),
                                ggml_cpy(ctx, ggml_transpose(ctx, x), ggml_view_2d(ctx, y, 64, 64, row/2, 0)));
    report("in place with its own column", ggml_add_inplace(ctx, x, ggml_view_2d(ctx, y, 1, 64, row, 0)),
                                           ggml_add_inplace(ctx, x, ggml_view_2d(ctx, x, 1, 64, row, 0)));
    report("circular padding", ggml_pad(ctx, x, 1, 1, 0, 0), ggml_pad_circular(ctx, x, 1, 1, 0, 0));
    report("already fast", transposed_copy(x), ggml_cont(ctx, x));
    report("no memory yet", transposed_copy(x), transposed_copy(square()));

    ggml_backend_buffer_free(memory);
    ggml_backend_buffer_free(buffer);
    ggml_backend_free(gpu);
    ggml_free(ctx);
    return 0;
}
