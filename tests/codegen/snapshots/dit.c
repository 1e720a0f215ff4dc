#include "dit.h"

#include <stdio.h>
#include <string.h>

// Each module's result passes through here.
static struct ggml_tensor * named(struct ggml_tensor * cur, const char * name) {
    return ggml_set_name(cur, name);
}

// A caller's view may have gaps, or an offset that some devices cannot read from.
static struct ggml_tensor * dense(struct ggml_context * ctx, struct ggml_tensor * x) {
    if (!ggml_is_contiguously_allocated(x) && x->nb[1] == ggml_element_size(x) && x->ne[3] == 1) {
        // CUDA misreads transposed slices.
        return ggml_reshape(ctx, ggml_cont(ctx, ggml_permute(ctx, x, 0, 2, 3, 1)), x);
    }
    return x->view_src || !ggml_is_contiguous(x) ? ggml_cont(ctx, x) : x;
}

// CUDA and Vulkan sum a product in f16 unless asked. The function that asks differs between versions of ggml.
static struct ggml_tensor * f32_sums(struct ggml_tensor * cur) {
    cur->op_params[0] = GGML_PREC_F32;
    return cur;
}

// GELU by its tanh formula, as x*sigmoid(x*q). On the CPU, ggml_gelu looks it up in a table of f16, with 3 digits.
static struct ggml_tensor * gelu_tanh(struct ggml_context * ctx, struct ggml_tensor * x) {
    struct ggml_tensor * square = ggml_clamp(ctx, ggml_sqr(ctx, x), 0.0f, 100.0f);
    struct ggml_tensor * q = ggml_scale_bias(ctx, square, 0.0713548163f, 1.59576912f);
    return ggml_div(ctx, ggml_silu(ctx, ggml_mul(ctx, x, q)), q);
}

// Unless the mean is subtracted first, ggml_norm gives NaN on a constant row on CUDA and Vulkan.
static struct ggml_tensor * safe_norm(struct ggml_context * ctx, struct ggml_tensor * x, float eps) {
    return ggml_norm(ctx, ggml_sub(ctx, x, ggml_mean(ctx, x)), eps);
}

//
// modules
//

// Conv2d: (2, 4, 8, 8) -> (2, 32, 4, 4) channels last
static struct ggml_tensor * conv2d(struct ggml_context * ctx, const struct dit_conv2d * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_4d(ctx, x, 2, 4, 32, 2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, cur, 4, 4, 16, 2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_2d(ctx, cur, 16, 32);
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_add(ctx, cur, m->bias);
    cur = ggml_reshape_4d(ctx, cur, 32, 4, 4, 2);
    return named(cur, m->name);
}

// PatchEmbed: (2, 4, 8, 8) -> (2, 16, 32)
static struct ggml_tensor * patch_embed(
        struct ggml_context * ctx, const struct dit_patch_embed * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = conv2d(ctx, &m->proj, x);
    cur = ggml_add(ctx, cur, m->pos_embed);
    cur = ggml_reshape_3d(ctx, cur, 32, 16, 2);
    return named(cur, m->name);
}

// Timesteps: (2,) -> (2, 256)
static struct ggml_tensor * timesteps(
        struct ggml_context * ctx, const struct dit_timesteps * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_2d(ctx, x, 1, 2);
    cur = ggml_repeat_4d(ctx, cur, 128, 2, 1, 1);
    cur = ggml_mul(ctx, cur, m->table);
    struct ggml_tensor * product = cur;
    struct ggml_tensor * cosines = ggml_cos(ctx, cur);
    cur = ggml_sin(ctx, product);
    cur = ggml_concat(ctx, cosines, cur, 0);
    return named(cur, m->name);
}

// emb: (2,) -> (2, 256)
static struct ggml_tensor * emb(struct ggml_context * ctx, const struct dit_emb * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = timesteps(ctx, &m->time_proj, x);
    return cur;
}

// Linear: (2, 256) -> (2, 32), as in model.transformer_blocks.0.norm1.emb.timestep_embedder.linear_1
static struct ggml_tensor * linear(struct ggml_context * ctx, const struct dit_linear * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_2d(ctx, x, x->ne[0], ggml_nrows(x));
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_add(ctx, cur, m->bias);
    cur = ggml_reshape_3d(ctx, cur, cur->ne[0], x->ne[1], x->ne[2]);
    return named(cur, m->name);
}

// TimestepEmbedding: (2, 256) -> (2, 32)
static struct ggml_tensor * timestep_embedding(
        struct ggml_context * ctx, const struct dit_timestep_embedding * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = linear(ctx, &m->linear_1, x);
    cur = ggml_silu(ctx, cur);
    cur = linear(ctx, &m->linear_2, cur);
    return named(cur, m->name);
}

// Embedding: (2,) -> (2, 32)
static struct ggml_tensor * embedding(
        struct ggml_context * ctx, const struct dit_embedding * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_get_rows(ctx, m->weight, x);
    return named(cur, m->name);
}

// LabelEmbedding: (2,) -> (2, 32)
static struct ggml_tensor * label_embedding(
        struct ggml_context * ctx, const struct dit_label_embedding * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = embedding(ctx, &m->embedding_table, x);
    return named(cur, m->name);
}

// CombinedTimestepLabelEmbeddings: (2, 256), (2,) -> (2, 32), as in model.transformer_blocks.0.norm1.emb
static struct ggml_tensor * combined_timestep_label_embeddings(
        struct ggml_context * ctx, const struct dit_combined_timestep_label_embeddings * m, struct ggml_tensor * x,
        struct ggml_tensor * inputs_2) {
    struct ggml_tensor * cur = x;
    if (m->has_time_proj) {
        cur = timesteps(ctx, &m->time_proj, cur);
    }
    struct ggml_tensor * timesteps_emb = timestep_embedding(ctx, &m->timestep_embedder, cur);
    cur = label_embedding(ctx, &m->class_embedder, inputs_2);
    cur = ggml_add(ctx, timesteps_emb, cur);
    return named(cur, m->name);
}

// AdaLayerNormZero: (2, 16, 32), (2, 256), (2,) -> (2, 16, 32), (2, 32), (2, 32), ..., as in
// model.transformer_blocks.0.norm1
static void ada_layer_norm_zero(
        struct ggml_context * ctx, const struct dit_ada_layer_norm_zero * m, struct ggml_tensor * x,
        struct ggml_tensor * other, struct ggml_tensor * inputs_2, struct ggml_tensor ** out,
        struct ggml_tensor ** out_gate_msa, struct ggml_tensor ** out_shift_mlp, struct ggml_tensor ** out_scale_mlp,
        struct ggml_tensor ** out_gate_mlp) {
    struct ggml_tensor * cur = combined_timestep_label_embeddings(ctx, &m->emb, other, inputs_2);
    cur = ggml_silu(ctx, cur);
    struct ggml_tensor * emb_2 = linear(ctx, &m->linear, cur);
    struct ggml_tensor * normalized = safe_norm(ctx, x, 1e-06f);
    cur = ggml_cont(ctx, ggml_view_2d(ctx, emb_2, 32, 2, emb_2->nb[1], 32*sizeof(float)));
    cur = ggml_reshape_3d(ctx, cur, 32, 1, 2);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 1.0f);
    struct ggml_tensor * product = ggml_mul(ctx, normalized, cur);
    cur = ggml_cont(ctx, ggml_view_2d(ctx, emb_2, 32, 2, emb_2->nb[1], 0));
    struct ggml_tensor * sum = ggml_add(ctx, product, ggml_reshape_3d(ctx, cur, 32, 1, 2));
    struct ggml_tensor * gate_msa = ggml_cont(ctx, ggml_view_2d(ctx, emb_2, 32, 2, emb_2->nb[1], 64*sizeof(float)));
    struct ggml_tensor * shift_mlp = ggml_cont(ctx, ggml_view_2d(ctx, emb_2, 32, 2, emb_2->nb[1], 96*sizeof(float)));
    struct ggml_tensor * scale_mlp = ggml_cont(ctx, ggml_view_2d(ctx, emb_2, 32, 2, emb_2->nb[1], 128*sizeof(float)));
    struct ggml_tensor * gate_mlp = ggml_cont(ctx, ggml_view_2d(ctx, emb_2, 32, 2, emb_2->nb[1], 160*sizeof(float)));
    *out = named(sum, m->name);
    *out_gate_msa = gate_msa;
    *out_shift_mlp = shift_mlp;
    *out_scale_mlp = scale_mlp;
    *out_gate_mlp = gate_mlp;
}

// Attention: (2, 16, 32) -> (2, 16, 32)
static struct ggml_tensor * attention(
        struct ggml_context * ctx, const struct dit_attention * m, struct ggml_tensor * x) {
    struct ggml_tensor * q = linear(ctx, &m->to_q, x);
    struct ggml_tensor * k = linear(ctx, &m->to_k, x);
    struct ggml_tensor * cur = linear(ctx, &m->to_v, x);
    struct ggml_tensor * v = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    k = ggml_cont(ctx, ggml_permute(ctx, ggml_reshape_4d(ctx, k, 16, 2, 16, 2), 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, q, 16, 2, 16, 2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = f32_sums(ggml_mul_mat(ctx, k, cur));
    cur = ggml_soft_max_ext(ctx, cur, NULL, 0.25f, 0.0f);
    cur = f32_sums(ggml_mul_mat(ctx, ggml_reshape_4d(ctx, v, 16, 16, 2, 2), cur));
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape(ctx, cur, x);
    cur = linear(ctx, &m->to_out[0], cur);
    return named(cur, m->name);
}

// GELU: (2, 16, 32) -> (2, 16, 128)
static struct ggml_tensor * gelu(struct ggml_context * ctx, const struct dit_gelu * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = linear(ctx, &m->proj, x);
    cur = gelu_tanh(ctx, cur);
    return named(cur, m->name);
}

// FeedForward: (2, 16, 32) -> (2, 16, 32)
static struct ggml_tensor * feed_forward(
        struct ggml_context * ctx, const struct dit_feed_forward * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = gelu(ctx, &m->net_0, x);
    cur = linear(ctx, &m->net_2, cur);
    return named(cur, m->name);
}

// BasicTransformerBlock: (2, 16, 32), (2, 256), (2,) -> (2, 16, 32), as in model.transformer_blocks.0
static struct ggml_tensor * basic_transformer_block(
        struct ggml_context * ctx, const struct dit_basic_transformer_block * m, struct ggml_tensor * x,
        struct ggml_tensor * other, struct ggml_tensor * inputs_2) {
    struct ggml_tensor * norm1_out = NULL;
    struct ggml_tensor * gate_msa = NULL;
    struct ggml_tensor * shift_mlp = NULL;
    struct ggml_tensor * scale_mlp = NULL;
    struct ggml_tensor * gate_mlp = NULL;
    ada_layer_norm_zero(ctx, &m->norm1, x, other, inputs_2, &norm1_out, &gate_msa, &shift_mlp, &scale_mlp, &gate_mlp);
    struct ggml_tensor * cur = attention(ctx, &m->attn1, norm1_out);
    cur = ggml_mul(ctx, cur, ggml_reshape_3d(ctx, gate_msa, 32, 1, 2));
    cur = ggml_add(ctx, cur, x);
    struct ggml_tensor * sum = cur;
    struct ggml_tensor * norm_hidden_states = safe_norm(ctx, cur, 1e-05f);
    cur = ggml_scale_bias(ctx, scale_mlp, 1.0f, 1.0f);
    cur = ggml_reshape_3d(ctx, cur, 32, 1, 2);
    cur = ggml_mul(ctx, norm_hidden_states, cur);
    cur = ggml_add(ctx, cur, ggml_reshape_3d(ctx, shift_mlp, 32, 1, 2));
    cur = feed_forward(ctx, &m->ff, cur);
    cur = ggml_mul(ctx, cur, ggml_reshape_3d(ctx, gate_mlp, 32, 1, 2));
    cur = ggml_add(ctx, cur, sum);
    return named(cur, m->name);
}

// DiTTransformer2DModel: (2, 4, 8, 8), (2,), (2,) -> (2, 4, 8, 8) channels last
static struct ggml_tensor * di_t_transformer2d_model(
        struct ggml_context * ctx, const struct dit_di_t_transformer2d_model * m, struct ggml_tensor * x,
        struct ggml_tensor * inputs_1, struct ggml_tensor * inputs_2) {
    struct ggml_tensor * pos_embed_out = patch_embed(ctx, &m->pos_embed, x);
    struct ggml_tensor * emb_2 = emb(ctx, &m->emb, inputs_1);
    struct ggml_tensor * cur = basic_transformer_block(ctx, &m->transformer_blocks[0], pos_embed_out, emb_2, inputs_2);
    struct ggml_tensor * transformer_blocks_out = basic_transformer_block(ctx, &m->transformer_blocks[1], cur, inputs_1,
            inputs_2);
    cur = combined_timestep_label_embeddings(ctx, &m->transformer_blocks_norm1_emb[0], emb_2, inputs_2);
    cur = ggml_silu(ctx, cur);
    struct ggml_tensor * proj_out_1_out = linear(ctx, &m->proj_out_1, cur);
    struct ggml_tensor * normalized = safe_norm(ctx, transformer_blocks_out, 1e-06f);
    cur = ggml_cont(ctx, ggml_view_2d(ctx, proj_out_1_out, 32, 2, proj_out_1_out->nb[1], 32*sizeof(float)));
    cur = ggml_reshape_3d(ctx, cur, 32, 1, 2);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 1.0f);
    struct ggml_tensor * product = ggml_mul(ctx, normalized, cur);
    cur = ggml_cont(ctx, ggml_view_2d(ctx, proj_out_1_out, 32, 2, proj_out_1_out->nb[1], 0));
    cur = ggml_reshape_3d(ctx, cur, 32, 1, 2);
    cur = ggml_add(ctx, product, cur);
    cur = linear(ctx, &m->proj_out_2, cur);
    cur = ggml_reshape_4d(ctx, cur, 8, 2, 4, 8);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, cur, 4, 8, 8, 2);
    return named(cur, m->name);
}

//
// the model
//

static bool unmet(char * error, const char * condition, const char * names, const int64_t * values, size_t count) {
    int used = snprintf(error, 256, "%.140s does not hold for %.60s =", condition, names);
    for (size_t i = 0; i < count && used < 230; i++) {
        used += snprintf(error + used, 24, "%s %lld", i ? "," : "", (long long) values[i]);
    }
    return false;
}

// Gives up unless the condition holds, and reports it with the values of the sizes that are listed after it.
// Large limits keep each tensor below the 2^31 elements that ggml can copy, or each count exact in f32.
#define REQUIRE(condition, ...) \
    if (!(condition)) { \
        const int64_t listed_sizes[] = { __VA_ARGS__ }; \
        return unmet(error, #condition, #__VA_ARGS__, listed_sizes, sizeof(listed_sizes) / sizeof(int64_t)); \
    }

static bool has_type(char * error, struct ggml_tensor * const inputs[], int place, enum ggml_type type) {
    if (inputs[place]->type != type) {
        snprintf(error, 256, "inputs[%d] is %.16s, not %.16s", place, ggml_type_name(inputs[place]->type), ggml_type_name(type));
    }
    return inputs[place]->type == type;
}

bool dit_check(struct ggml_tensor * const inputs[], char error[256]) {
    if (!has_type(error, inputs, 0, GGML_TYPE_F32) || !has_type(error, inputs, 1, GGML_TYPE_F32)
            || !has_type(error, inputs, 2, GGML_TYPE_I32)) {
        return false;
    }
    REQUIRE(inputs[0]->ne[3] == 2, inputs[0]->ne[3]);
    REQUIRE(inputs[0]->ne[2] == 4, inputs[0]->ne[2]);
    REQUIRE(inputs[0]->ne[1] == 8, inputs[0]->ne[1]);
    REQUIRE(inputs[0]->ne[0] == 8, inputs[0]->ne[0]);
    REQUIRE(inputs[1]->ne[3] == 1, inputs[1]->ne[3]);
    REQUIRE(inputs[1]->ne[2] == 1, inputs[1]->ne[2]);
    REQUIRE(inputs[1]->ne[1] == 1, inputs[1]->ne[1]);
    REQUIRE(inputs[1]->ne[0] == 2, inputs[1]->ne[0]);
    REQUIRE(inputs[2]->ne[3] == 1, inputs[2]->ne[3]);
    REQUIRE(inputs[2]->ne[2] == 1, inputs[2]->ne[2]);
    REQUIRE(inputs[2]->ne[1] == 1, inputs[2]->ne[1]);
    REQUIRE(inputs[2]->ne[0] == 2, inputs[2]->ne[0]);
    return true;
}

bool dit_fits(struct ggml_tensor * const inputs[]) {
    char error[256];
    return dit_check(inputs, error);
}

void dit_build(
        struct ggml_context * ctx, const struct dit * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]) {
    GGML_ASSERT(dit_fits(inputs));
    struct ggml_tensor * inputs_0 = dense(ctx, inputs[0]);
    struct ggml_tensor * inputs_1 = dense(ctx, inputs[1]);
    struct ggml_tensor * inputs_2 = dense(ctx, inputs[2]);

    struct ggml_tensor * cur = di_t_transformer2d_model(ctx, &m->model, inputs_0, inputs_1, inputs_2);
    cur = ggml_reshape_3d(ctx, cur, 4, 64, 2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape(ctx, cur, inputs_0);
    outputs[0] = cur;
}

//
// weights
//

// Where in the model the weights that are asked for lie.
struct binder {
    struct dit * model;
    dit_get_tensor get;
    void * user;
    char path[192];
};

static struct binder child(struct binder b, const char * name) {
    const size_t used = strlen(b.path), room = sizeof(b.path) - used;
    const int length = snprintf(b.path + used, room, "%s%s", used && *name ? "." : "", name);
    GGML_ASSERT((size_t) length < room);
    return b;
}

static struct binder item(struct binder b, const char * list, int64_t i) {
    char number[24];
    snprintf(number, sizeof(number), "%lld", (long long) i);
    return child(child(b, list), number);
}

// ggml's names have 63 bytes. A longer one becomes its FNV-1a hash, a tilde, and its last 54 bytes.
static void stored_name(char * name, const char * path) {
    const size_t length = strlen(path);
    if (length < 64) {
        memcpy(name, path, length + 1);
        return;
    }
    uint32_t hash = 2166136261u;
    for (size_t i = 0; i < length; i++) {
        hash = (hash ^ (unsigned char) path[i]) * 16777619u;
    }
    const char * end = path + length - 54;
    while ((*end & 0xC0) == 0x80) {
        end++; // to a whole character of UTF-8
    }
    snprintf(name, 64, "%08x~%.54s", (unsigned) hash, end);
}

// For an operand of ggml_mul_mat or ggml_get_rows: any float, or quantized.
static const enum ggml_type ANY_TYPE = GGML_TYPE_COUNT;

static struct ggml_tensor * weight(
        struct binder b, const char * field, enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    char name[64];
    b = child(b, field);
    stored_name(name, b.path);
    struct ggml_tensor * w = b.get(name, b.user);
    char * error = b.model->error;
    if (*error) {
        return w;
    }
    if (!w) {
        snprintf(error, sizeof(b.model->error), "the tensor %s is missing", name);
    } else if (w->ne[0] != ne0 || w->ne[1] != ne1 || w->ne[2] != ne2 || w->ne[3] != ne3 || !ggml_is_contiguous(w)) {
        snprintf(error, sizeof(b.model->error),
                "the tensor %s must be contiguous, with ne = [%d, %d, %d, %d], but has [%d, %d, %d, %d]", name,
                (int) ne0, (int) ne1, (int) ne2, (int) ne3, (int) w->ne[0], (int) w->ne[1], (int) w->ne[2], (int) w->ne[3]);
    } else if (type != ANY_TYPE ? w->type != type : w->type >= GGML_TYPE_I8 && w->type <= GGML_TYPE_F64) {
        snprintf(error, sizeof(b.model->error), "the tensor %s cannot have the type %.16s", name, ggml_type_name(w->type));
    }
    return w;
}

static void bind_conv2d(struct binder b, struct dit_conv2d * m) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, 16, 32, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, 32, 1, 1, 1);
}

static void bind_patch_embed(struct binder b, struct dit_patch_embed * m) {
    stored_name(m->name, b.path);
    m->pos_embed = weight(b, "pos_embed", GGML_TYPE_F32, 32, 4, 4, 1);
    bind_conv2d(child(b, "proj"), &m->proj);
}

static void bind_timesteps(struct binder b, struct dit_timesteps * m) {
    stored_name(m->name, b.path);
    m->table = weight(b, "table", GGML_TYPE_F32, 128, 1, 1, 1);
}

static void bind_emb(struct binder b, struct dit_emb * m) {
    stored_name(m->name, b.path);
    bind_timesteps(child(b, "time_proj"), &m->time_proj);
}

static void bind_linear(struct binder b, struct dit_linear * m, int64_t out_features, int64_t in_features) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, in_features, out_features, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, out_features, 1, 1, 1);
}

static void bind_timestep_embedding(struct binder b, struct dit_timestep_embedding * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "linear_1"), &m->linear_1, 32, 256);
    bind_linear(child(b, "linear_2"), &m->linear_2, 32, 32);
}

static void bind_embedding(struct binder b, struct dit_embedding * m) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, 32, 11, 1, 1);
}

static void bind_label_embedding(struct binder b, struct dit_label_embedding * m) {
    stored_name(m->name, b.path);
    bind_embedding(child(b, "embedding_table"), &m->embedding_table);
}

static void bind_combined_timestep_label_embeddings(
        struct binder b, struct dit_combined_timestep_label_embeddings * m, bool has_time_proj) {
    stored_name(m->name, b.path);
    m->has_time_proj = has_time_proj;
    bind_timestep_embedding(child(b, "timestep_embedder"), &m->timestep_embedder);
    bind_label_embedding(child(b, "class_embedder"), &m->class_embedder);
    if (has_time_proj) {
        bind_timesteps(child(b, "time_proj"), &m->time_proj);
    }
}

static void bind_ada_layer_norm_zero(struct binder b, struct dit_ada_layer_norm_zero * m, bool has_time_proj) {
    stored_name(m->name, b.path);
    bind_combined_timestep_label_embeddings(child(b, "emb"), &m->emb, has_time_proj);
    bind_linear(child(b, "linear"), &m->linear, 192, 32);
}

static void bind_attention(struct binder b, struct dit_attention * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "to_q"), &m->to_q, 32, 32);
    bind_linear(child(b, "to_k"), &m->to_k, 32, 32);
    bind_linear(child(b, "to_v"), &m->to_v, 32, 32);
    bind_linear(item(b, "to_out", 0), &m->to_out[0], 32, 32);
}

static void bind_gelu(struct binder b, struct dit_gelu * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "proj"), &m->proj, 128, 32);
}

static void bind_feed_forward(struct binder b, struct dit_feed_forward * m) {
    stored_name(m->name, b.path);
    bind_gelu(child(b, "net.0"), &m->net_0);
    bind_linear(child(b, "net.2"), &m->net_2, 32, 128);
}

static void bind_basic_transformer_block(struct binder b, struct dit_basic_transformer_block * m, bool has_time_proj) {
    stored_name(m->name, b.path);
    bind_ada_layer_norm_zero(child(b, "norm1"), &m->norm1, has_time_proj);
    bind_attention(child(b, "attn1"), &m->attn1);
    bind_feed_forward(child(b, "ff"), &m->ff);
}

static void bind_di_t_transformer2d_model(struct binder b, struct dit_di_t_transformer2d_model * m) {
    stored_name(m->name, b.path);
    bind_patch_embed(child(b, "pos_embed"), &m->pos_embed);
    bind_emb(child(b, "transformer_blocks.0.norm1.emb"), &m->emb);
    for (int64_t i = 0; i < 2; i++) {
        bind_basic_transformer_block(item(b, "transformer_blocks", i), &m->transformer_blocks[i], i != 0);
    }
    bind_combined_timestep_label_embeddings(child(item(b, "transformer_blocks", 0), "norm1.emb"),
            &m->transformer_blocks_norm1_emb[0], false);
    bind_linear(child(b, "proj_out_1"), &m->proj_out_1, 64, 32);
    bind_linear(child(b, "proj_out_2"), &m->proj_out_2, 16, 32);
}

bool dit_bind(struct dit * m, dit_get_tensor get, void * user) {
    memset(m, 0, sizeof(*m));
    const struct binder b = { m, get, user, "" };
    bind_di_t_transformer2d_model(child(b, "model"), &m->model);
    return !*m->error;
}
