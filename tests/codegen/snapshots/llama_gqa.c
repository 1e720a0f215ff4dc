#include "llama_gqa.h"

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

// For the rows on which a backend's own norm fails: 65,536 or more on Vulkan, and some lengths on Metal before 0.20.
static struct ggml_tensor * spelled_rms_norm(struct ggml_context * ctx, struct ggml_tensor * x, float eps) {
    return ggml_div(ctx, x, ggml_sqrt(ctx, ggml_scale_bias(ctx, ggml_mean(ctx, ggml_sqr(ctx, x)), 1.0f, eps)));
}

static struct ggml_tensor * safe_rms_norm(struct ggml_context * ctx, struct ggml_tensor * x, float eps) {
    return ggml_nrows(x) < 65536 ? ggml_rms_norm(ctx, x, eps) : spelled_rms_norm(ctx, x, eps);
}

// [n_cols, n_rows], with 1 where column - row lies from `first` to `last`, and 0 elsewhere.
static struct ggml_tensor * band(
        struct ggml_context * ctx, int64_t n_cols, int64_t n_rows, int64_t first, int64_t last) {
    struct ggml_tensor * columns = ggml_repeat_4d(ctx, ggml_arange(ctx, 0, n_cols, 1), n_cols, n_rows, 1, 1);
    struct ggml_tensor * rows = ggml_reshape_2d(ctx, ggml_arange(ctx, 0, n_rows, 1), 1, n_rows);
    struct ggml_tensor * centres = ggml_scale_bias(ctx, rows, 1.0f, (first + last)/2.0f);
    struct ggml_tensor * distances = ggml_abs(ctx, ggml_sub(ctx, columns, centres));
    return ggml_step(ctx, ggml_scale_bias(ctx, distances, -1.0f, (last - first + 1)/2.0f));
}

// Rotary positions. x is [head size, heads, tokens, batch], and each token has one position.
static struct ggml_tensor * rope(struct ggml_context * ctx, struct ggml_tensor * x, struct ggml_tensor * positions) {
    struct ggml_tensor * factors = NULL;
    const int n_dims = 8, mode = GGML_ROPE_TYPE_NEOX;
    const float freq_base = 10000.0f, freq_scale = 1.0f, attn_factor = 1.0f;
    return ggml_rope_ext(ctx, x, positions, factors, n_dims, mode, 0, freq_base, freq_scale, 0.0f, attn_factor, 0.0f, 0.0f);
}

//
// modules
//

// Embedding: (batch, inputs_0_1) -> (batch, inputs_0_1, 32)
static struct ggml_tensor * embedding(
        struct ggml_context * ctx, const struct llama_gqa_embedding * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_1d(ctx, x, ggml_nelements(x));
    cur = ggml_get_rows(ctx, m->weight, cur);
    cur = ggml_reshape_3d(ctx, cur, 32, x->ne[0], x->ne[1]);
    return named(cur, m->name);
}

// LlamaRMSNorm: (batch, inputs_0_1, 32) -> (batch, inputs_0_1, 32)
static struct ggml_tensor * llama_rms_norm(
        struct ggml_context * ctx, const struct llama_gqa_llama_rms_norm * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = safe_rms_norm(ctx, x, 1e-06f);
    cur = ggml_mul(ctx, cur, m->weight);
    return named(cur, m->name);
}

// Linear: (batch, inputs_0_1, 32) -> (batch, inputs_0_1, 32), as in model.model.layers.0.self_attn.q_proj
static struct ggml_tensor * linear(
        struct ggml_context * ctx, const struct llama_gqa_linear * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_2d(ctx, x, x->ne[0], ggml_nrows(x));
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_reshape_3d(ctx, cur, cur->ne[0], x->ne[1], x->ne[2]);
    return named(cur, m->name);
}

// LlamaAttention: (batch, inputs_0_1, 32), (1, 1, inputs_0_1), (1, 1, inputs_0_1, inputs_0_1) -> (batch, inputs_0_1,
// 32)
static struct ggml_tensor * llama_attention(
        struct ggml_context * ctx, const struct llama_gqa_llama_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * positions, struct ggml_tensor * mask) {
    struct ggml_tensor * q = linear(ctx, &m->q_proj, x);
    struct ggml_tensor * k = linear(ctx, &m->k_proj, x);
    struct ggml_tensor * cur = linear(ctx, &m->v_proj, x);
    struct ggml_tensor * v = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_4d(ctx, k, 8, 2, x->ne[1], x->ne[2]);
    cur = rope(ctx, cur, positions);
    k = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, q, 8, 4, x->ne[1], x->ne[2]);
    cur = rope(ctx, cur, positions);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, cur, 8, 2*x->ne[1], 2, x->ne[2]);
    cur = f32_sums(ggml_mul_mat(ctx, k, cur));
    cur = ggml_reshape_3d(ctx, cur, x->ne[1], x->ne[1], 4*x->ne[2]);
    cur = ggml_soft_max_ext(ctx, cur, mask, 0.35355338f, 0.0f);
    cur = ggml_reshape_4d(ctx, cur, x->ne[1], 2*x->ne[1], 2, x->ne[2]);
    cur = f32_sums(ggml_mul_mat(ctx, ggml_reshape_4d(ctx, v, x->ne[1], 8, 2, x->ne[2]), cur));
    cur = ggml_reshape_4d(ctx, cur, 8, x->ne[1], 4, x->ne[2]);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape(ctx, cur, x);
    cur = linear(ctx, &m->o_proj, cur);
    return named(cur, m->name);
}

// LlamaMLP: (batch, inputs_0_1, 32) -> (batch, inputs_0_1, 32)
static struct ggml_tensor * llama_mlp(
        struct ggml_context * ctx, const struct llama_gqa_llama_mlp * m, struct ggml_tensor * x) {
    struct ggml_tensor * gate = linear(ctx, &m->gate_proj, x);
    struct ggml_tensor * up = linear(ctx, &m->up_proj, x);
    struct ggml_tensor * cur = ggml_swiglu_split(ctx, gate, up);
    cur = linear(ctx, &m->down_proj, cur);
    return named(cur, m->name);
}

// LlamaDecoderLayer: (batch, inputs_0_1, 32), (1, 1, inputs_0_1), (1, 1, inputs_0_1, inputs_0_1) -> (batch, inputs_0_1,
// 32)
static struct ggml_tensor * llama_decoder_layer(
        struct ggml_context * ctx, const struct llama_gqa_llama_decoder_layer * m, struct ggml_tensor * x,
        struct ggml_tensor * positions, struct ggml_tensor * mask) {
    struct ggml_tensor * cur = llama_rms_norm(ctx, &m->input_layernorm, x);
    cur = llama_attention(ctx, &m->self_attn, cur, positions, mask);
    cur = ggml_add(ctx, x, cur);
    struct ggml_tensor * residual = cur;
    cur = llama_rms_norm(ctx, &m->post_attention_layernorm, cur);
    cur = llama_mlp(ctx, &m->mlp, cur);
    cur = ggml_add(ctx, residual, cur);
    return named(cur, m->name);
}

// LlamaModel: (batch, inputs_0_1) -> (batch, inputs_0_1, 32)
static struct ggml_tensor * llama_model(
        struct ggml_context * ctx, const struct llama_gqa_llama_model * m, struct ggml_tensor * x) {
    struct ggml_tensor * inputs_embeds = embedding(ctx, &m->embed_tokens, x);
    struct ggml_tensor * positions = ggml_cast(ctx, ggml_arange(ctx, 0, x->ne[0], 1), GGML_TYPE_I32);
    struct ggml_tensor * cur = band(ctx, x->ne[0], x->ne[0], -x->ne[0], 0);
    struct ggml_tensor * mask = ggml_scale_bias(ctx, cur, 3.4028235e+38f, -3.4028235e+38f);
    cur = inputs_embeds;
    for (int64_t i = 0; i < 2; i++) {
        cur = llama_decoder_layer(ctx, &m->layers[i], cur, positions, mask);
    }
    cur = llama_rms_norm(ctx, &m->norm, cur);
    return named(cur, m->name);
}

// LlamaForCausalLM: (batch, inputs_0_1) -> (batch, inputs_0_1, 100)
static struct ggml_tensor * llama_for_causal_lm(
        struct ggml_context * ctx, const struct llama_gqa_llama_for_causal_lm * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = llama_model(ctx, &m->model, x);
    cur = linear(ctx, &m->lm_head, cur);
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

bool llama_gqa_check(struct ggml_tensor * const inputs[], char error[256]) {
    if (!has_type(error, inputs, 0, GGML_TYPE_I32)) {
        return false;
    }
    REQUIRE(inputs[0]->ne[3] == 1, inputs[0]->ne[3]);
    REQUIRE(inputs[0]->ne[2] == 1, inputs[0]->ne[2]);
    const int64_t batch = inputs[0]->ne[1], inputs_0_1 = inputs[0]->ne[0];
    REQUIRE(batch > 0, batch);
    REQUIRE(inputs_0_1 > 0, inputs_0_1);
    REQUIRE(inputs_0_1 <= 46340, inputs_0_1);
    REQUIRE(batch*inputs_0_1 <= 21474836, batch, inputs_0_1);
    REQUIRE(batch*inputs_0_1*inputs_0_1 <= 536870911, batch, inputs_0_1);
    return true;
}

bool llama_gqa_fits(struct ggml_tensor * const inputs[]) {
    char error[256];
    return llama_gqa_check(inputs, error);
}

void llama_gqa_build(
        struct ggml_context * ctx, const struct llama_gqa * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]) {
    GGML_ASSERT(llama_gqa_fits(inputs));
    struct ggml_tensor * inputs_0 = dense(ctx, inputs[0]);

    struct ggml_tensor * cur = llama_for_causal_lm(ctx, &m->model, inputs_0);
    outputs[0] = cur;
}

//
// weights
//

// Where in the model the weights that are asked for lie.
struct binder {
    struct llama_gqa * model;
    llama_gqa_get_tensor get;
    void * user;
    char path[128];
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

static void bind_embedding(struct binder b, struct llama_gqa_embedding * m) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, 32, 100, 1, 1);
}

static void bind_llama_rms_norm(struct binder b, struct llama_gqa_llama_rms_norm * m) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", GGML_TYPE_F32, 32, 1, 1, 1);
}

static void bind_linear(struct binder b, struct llama_gqa_linear * m, int64_t in_features, int64_t out_features) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, in_features, out_features, 1, 1);
}

static void bind_llama_attention(struct binder b, struct llama_gqa_llama_attention * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "q_proj"), &m->q_proj, 32, 32);
    bind_linear(child(b, "k_proj"), &m->k_proj, 32, 16);
    bind_linear(child(b, "v_proj"), &m->v_proj, 32, 16);
    bind_linear(child(b, "o_proj"), &m->o_proj, 32, 32);
}

static void bind_llama_mlp(struct binder b, struct llama_gqa_llama_mlp * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "gate_proj"), &m->gate_proj, 32, 64);
    bind_linear(child(b, "up_proj"), &m->up_proj, 32, 64);
    bind_linear(child(b, "down_proj"), &m->down_proj, 64, 32);
}

static void bind_llama_decoder_layer(struct binder b, struct llama_gqa_llama_decoder_layer * m) {
    stored_name(m->name, b.path);
    bind_llama_rms_norm(child(b, "input_layernorm"), &m->input_layernorm);
    bind_llama_attention(child(b, "self_attn"), &m->self_attn);
    bind_llama_rms_norm(child(b, "post_attention_layernorm"), &m->post_attention_layernorm);
    bind_llama_mlp(child(b, "mlp"), &m->mlp);
}

static void bind_llama_model(struct binder b, struct llama_gqa_llama_model * m) {
    stored_name(m->name, b.path);
    bind_embedding(child(b, "embed_tokens"), &m->embed_tokens);
    for (int64_t i = 0; i < 2; i++) {
        bind_llama_decoder_layer(item(b, "layers", i), &m->layers[i]);
    }
    bind_llama_rms_norm(child(b, "norm"), &m->norm);
}

static void bind_llama_for_causal_lm(struct binder b, struct llama_gqa_llama_for_causal_lm * m) {
    stored_name(m->name, b.path);
    bind_llama_model(child(b, "model"), &m->model);
    bind_linear(child(b, "lm_head"), &m->lm_head, 32, 100);
}

bool llama_gqa_bind(struct llama_gqa * m, llama_gqa_get_tensor get, void * user) {
    memset(m, 0, sizeof(*m));
    const struct binder b = { m, get, user, "" };
    bind_llama_for_causal_lm(child(b, "model"), &m->model);
    return !*m->error;
}
