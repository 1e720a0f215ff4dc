// The model of helpers/hand_ported.py as a porter would write it, with a mistake that is chosen by name.
// usage: hand_port WEIGHTS.gguf RUN.gguf allocator|scheduler DEVICE MISTAKE

#include "ggml_nd.h"
#include "ggml-alloc.h"
#include "gguf.h"

enum { WIDTH = 64, HEADS = 4, HEAD = WIDTH / HEADS, BATCH = 2, ROWS = 3, COLUMNS = 4, TOKENS = ROWS * COLUMNS };
typedef struct ggml_tensor * tensor;

static struct ggml_context * ctx, * weights;
static const char * mistake;
static int layer = -1;

// The mistakes inside a block are made in the second one alone.
static bool makes(const char * name) {
    return strcmp(mistake, name) == 0 && layer != 0 && layer != 2;
}

static tensor weight(const char * module, const char * member) {
    char name[64];
    snprintf(name, sizeof(name), "blocks.%d.%s.%s", layer, module, member);
    return ggml_get_tensor(weights, name + (layer < 0 ? strlen("blocks.-1.") : 0));
}

static tensor linear(const char * module, tensor x) {
    x = ggml_mul_mat(ctx, weight(module, "weight"), x);
    return makes("bias") && strcmp(module, "attn.v") == 0 ? x : ggml_add(ctx, x, weight(module, "bias"));
}

static tensor norm(const char * module, tensor x) {
    x = ggml_norm(ctx, x, makes("eps") && strcmp(module, "norm2") == 0 ? 1e-2f : 1e-5f);
    return ggml_add(ctx, ggml_mul(ctx, x, weight(module, "weight")), weight(module, "bias"));
}

static tensor heads(tensor x) {
    x = makes("split") ? ggml_permute(ctx, ggml_reshape_4d(ctx, x, HEADS, HEAD, TOKENS, BATCH), 2, 0, 1, 3)
                       : ggml_permute(ctx, ggml_reshape_4d(ctx, x, HEAD, HEADS, TOKENS, BATCH), 0, 2, 1, 3);
    return ggml_cont(ctx, x);
}

static tensor attention(tensor x) {
    tensor q = heads(linear("attn.q", x)), k = heads(linear("attn.k", x)), v = heads(linear("attn.v", x));
    tensor scores = ggml_scale(ctx, ggml_mul_mat(ctx, k, q), makes("scale") ? 1.0f : 1 / sqrtf(HEAD));
    scores = ggml_soft_max(ctx, makes("mask") ? scores : ggml_add(ctx, scores, ggml_get_tensor(weights, "mask")));
    x = ggml_mul_mat(ctx, ggml_cont(ctx, ggml_transpose(ctx, v)), scores);
    x = ggml_cont_3d(ctx, makes("merge") ? x : ggml_permute(ctx, x, 0, 2, 1, 3), WIDTH, TOKENS, BATCH);
    return linear("attn.out", x);
}

static tensor mlp(tensor x) {
    x = linear("up", x);
    if (makes("overflow")) {
        x = ggml_scale(ctx, ggml_cast(ctx, ggml_cast(ctx, ggml_scale(ctx, x, 1e5f), GGML_TYPE_F16), GGML_TYPE_F32), 1e-5f);
    }
    x = makes("tanh") ? ggml_gelu(ctx, x) : makes("relu") ? ggml_relu(ctx, x) : ggml_gelu_erf(ctx, x);
    x = linear("down", x);
    return makes("item") ? ggml_mul(ctx, x, ggml_reshape_3d(ctx, ggml_arange(ctx, 1, 1 + BATCH, 1), 1, 1, BATCH)) : x;
}

static tensor model(tensor image) {
    tensor x = makes("padding") ? ggml_conv_2d(ctx, weight("embed", "weight"), ggml_pad(ctx, image, 1, 1, 0, 0), 2, 2, 0, 0, 1, 1)
                                : ggml_conv_2d(ctx, weight("embed", "weight"), image, 2, 2, 1, 1, 1, 1);
    x = ggml_cont(ctx, ggml_transpose(ctx, ggml_reshape_3d(ctx, x, TOKENS, WIDTH, BATCH)));
    x = ggml_add(ctx, x, weight("embed", "bias"));
    for (layer = 0; layer < 3; layer++) {
        x = ggml_add(ctx, x, attention(norm("norm1", x)));
        x = makes("residual") ? mlp(norm("norm2", x)) : ggml_add(ctx, x, mlp(norm("norm2", x)));
    }
    layer = -1;
    x = ggml_reshape_4d(ctx, linear("head", x), 2, 2, COLUMNS, ROWS * BATCH);
    x = makes("shuffle") ? ggml_permute(ctx, x, 2, 0, 1, 3) : ggml_permute(ctx, x, 0, 2, 1, 3);
    x = ggml_cont_3d(ctx, x, 2 * COLUMNS, 2 * ROWS, BATCH);
    return makes("extra") ? ggml_sigmoid(ctx, x) : x;
}

int main(int argc, char ** argv) {
    struct ggml_context * file = NULL;
    const struct gguf_init_params reading = { false, &file };
    const struct ggml_init_params room = { 1 << 22, NULL, true };
    if (argc != 6 || !gguf_init_from_file(argv[1], reading)) {
        return 2;
    }
    mistake = argv[5];
    ggml_backend_load_all();
    ggml_backend_t backends[] = { ggml_backend_init_by_name(argv[4], NULL), ggml_backend_init_by_name("CPU", NULL) };
    weights = ggml_init(room);
    for (tensor x = ggml_get_first_tensor(file); x; x = ggml_get_next_tensor(file, x)) {
        ggml_set_name(ggml_dup_tensor(weights, x), x->name);
    }
    ggml_backend_alloc_ctx_tensors(weights, backends[0]);
    for (tensor x = ggml_get_first_tensor(file); x; x = ggml_get_next_tensor(file, x)) {
        ggml_backend_tensor_set(ggml_get_tensor(weights, x->name), x->data, 0, ggml_nbytes(x));
    }

    ctx = ggml_init(room);
    struct ggml_cgraph * graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, model(ggml_get_tensor(weights, "image")));
    if (strcmp(argv[3], "scheduler") == 0) {
        ggml_backend_sched_t sched = ggml_backend_sched_new(backends, NULL, 2, GGML_DEFAULT_GRAPH_SIZE, false, false);
        ggml_backend_sched_set_eval_callback(sched, ggml_nd_record_node, argv[2]);
        return ggml_backend_sched_graph_compute(sched, graph) != GGML_STATUS_SUCCESS;
    }
    ggml_gallocr_alloc_graph(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backends[0])), graph);
    return ggml_nd_record(backends[0], graph, argv[2]) != GGML_STATUS_SUCCESS;
}
