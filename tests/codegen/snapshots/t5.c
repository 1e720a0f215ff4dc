#include "t5.h"

#include <math.h>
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

// A tensor of one element, which is computed and so needs no data from the caller.
static struct ggml_tensor * scalar(struct ggml_context * ctx, float value) {
    return ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), value);
}

// 1 above 0, and 0 elsewhere. Vulkan's ggml_step may give 1 at 0.
static struct ggml_tensor * safe_step(struct ggml_context * ctx, struct ggml_tensor * x) {
    return ggml_relu(ctx, ggml_sgn(ctx, x));
}

// `a` where the condition is 1, and `b` where it is 0. A lookup leaves out an infinity or NaN that is not chosen.
static struct ggml_tensor * where(
        struct ggml_context * ctx, struct ggml_tensor * condition, struct ggml_tensor * a, struct ggml_tensor * b) {
    const int64_t n = ggml_nelements(a);
    struct ggml_tensor * pairs = ggml_concat(ctx, ggml_reshape_3d(ctx, b, 1, 1, n), ggml_reshape_3d(ctx, a, 1, 1, n), 1);
    struct ggml_tensor * places = ggml_reshape_2d(ctx, ggml_cast(ctx, condition, GGML_TYPE_I32), 1, n);
    return ggml_reshape(ctx, ggml_get_rows(ctx, pairs, places), a);
}

// x, with `value` for each infinity and NaN. Backends disagree on which integer those convert to.
static struct ggml_tensor * finite_or(struct ggml_context * ctx, struct ggml_tensor * x, float value) {
    struct ggml_tensor * is_finite = safe_step(ctx, ggml_scale_bias(ctx, ggml_abs(ctx, ggml_sub(ctx, x, x)), 1.0f, 1.0f));
    return where(ctx, is_finite, x, ggml_fill(ctx, x, value));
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

//
// modules
//

// Embedding: (batch, inputs_0_1) -> (batch, inputs_0_1, 32), as in model.encoder.embed_tokens
static struct ggml_tensor * embedding(
        struct ggml_context * ctx, const struct t5_embedding * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_1d(ctx, x, ggml_nelements(x));
    cur = ggml_get_rows(ctx, m->weight, cur);
    cur = ggml_reshape_3d(ctx, cur, cur->ne[0], x->ne[0], x->ne[1]);
    return named(cur, m->name);
}

// attention_bias: nothing -> (1, 4, inputs_0_1, inputs_0_1)
static struct ggml_tensor * attention_bias_encoder(
        struct ggml_context * ctx, const struct t5_attention_bias * m, int64_t inputs_0_1) {
    struct ggml_tensor * cur = band(ctx, inputs_0_1, inputs_0_1, 1, inputs_0_1);
    struct ggml_tensor * scaled = ggml_scale(ctx, cur, 16.0f);
    cur = ggml_arange(ctx, 0, inputs_0_1, 1);
    struct ggml_tensor * range = cur;
    struct ggml_tensor * repeated = ggml_repeat_4d(ctx, cur, inputs_0_1*inputs_0_1, 1, 1, 1);
    cur = ggml_scale(ctx, range, -1.0f);
    cur = ggml_reshape_2d(ctx, cur, 1, inputs_0_1);
    cur = ggml_add(ctx, ggml_reshape_2d(ctx, repeated, inputs_0_1, inputs_0_1), cur);
    cur = ggml_abs(ctx, cur);
    struct ggml_tensor * relative_position = cur;
    cur = ggml_scale_bias(ctx, cur, -1.0f, 8.0f);
    cur = safe_step(ctx, cur);
    struct ggml_tensor * is_small = cur;
    struct ggml_tensor * product = ggml_mul(ctx, cur, relative_position);
    struct ggml_tensor * scaled_2 = ggml_scale_bias(ctx, is_small, -1.0f, 1.0f);
    cur = ggml_div(ctx, relative_position, scalar(ctx, 8.0f));
    cur = ggml_log(ctx, cur);
    cur = ggml_div(ctx, cur, scalar(ctx, 2.7725887f));
    cur = ggml_scale(ctx, cur, 8.0f);
    cur = finite_or(ctx, cur, -1.048576e+06f);
    cur = ggml_trunc(ctx, cur);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 8.0f);
    cur = ggml_clamp(ctx, cur, -INFINITY, 15.0f);
    cur = ggml_mul(ctx, scaled_2, cur);
    cur = ggml_add(ctx, product, cur);
    cur = ggml_add(ctx, scaled, cur);
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    cur = embedding(ctx, &m->relative_attention_bias, cur);
    cur = ggml_reshape_2d(ctx, cur, 4, ggml_nrows(cur));
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_3d(ctx, cur, inputs_0_1, inputs_0_1, 4);
    return cur;
}

// T5LayerNorm: (batch, inputs_0_1, 32) -> (batch, inputs_0_1, 32), as in model.encoder.block.0.layer.0.layer_norm
static struct ggml_tensor * layer_norm(
        struct ggml_context * ctx, const struct t5_layer_norm * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = safe_rms_norm(ctx, x, 1e-06f);
    cur = ggml_mul(ctx, cur, m->weight);
    return named(cur, m->name);
}

// Linear: (batch, inputs_0_1, 32) -> (batch, inputs_0_1, 32), as in model.encoder.block.0.layer.0.SelfAttention.q
static struct ggml_tensor * linear(struct ggml_context * ctx, const struct t5_linear * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_2d(ctx, x, x->ne[0], ggml_nrows(x));
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_reshape_3d(ctx, cur, cur->ne[0], x->ne[1], x->ne[2]);
    return named(cur, m->name);
}

// T5Attention: (batch, inputs_0_1, 32), (1, 4, inputs_0_1, inputs_0_1) -> (batch, inputs_0_1, 32), as in
// model.encoder.block.0.layer.0.SelfAttention
static struct ggml_tensor * attention_self_attention(
        struct ggml_context * ctx, const struct t5_attention * m, struct ggml_tensor * x, struct ggml_tensor * mask) {
    struct ggml_tensor * q = linear(ctx, &m->q, x);
    struct ggml_tensor * k = linear(ctx, &m->k, x);
    struct ggml_tensor * cur = linear(ctx, &m->v, x);
    struct ggml_tensor * v = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    k = ggml_cont(ctx, ggml_permute(ctx, ggml_reshape_4d(ctx, k, 8, 4, x->ne[1], x->ne[2]), 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, q, 8, 4, x->ne[1], x->ne[2]);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = f32_sums(ggml_mul_mat(ctx, k, cur));
    cur = ggml_soft_max_ext(ctx, cur, mask, 1.0f, 0.0f);
    cur = f32_sums(ggml_mul_mat(ctx, ggml_reshape_4d(ctx, v, x->ne[1], 8, 4, x->ne[2]), cur));
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape(ctx, cur, x);
    cur = linear(ctx, &m->o, cur);
    return named(cur, m->name);
}

// T5LayerSelfAttention: (batch, inputs_0_1, 32), (1, 4, inputs_0_1, inputs_0_1) -> (batch, inputs_0_1, 32), as in
// model.encoder.block.0.layer.0
static struct ggml_tensor * layer_self_attention(
        struct ggml_context * ctx, const struct t5_layer_self_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * mask) {
    struct ggml_tensor * cur = layer_norm(ctx, &m->layer_norm, x);
    cur = attention_self_attention(ctx, &m->SelfAttention, cur, mask);
    cur = ggml_add(ctx, x, cur);
    return named(cur, m->name);
}

// T5DenseActDense: (batch, inputs_0_1, 32) -> (batch, inputs_0_1, 32), as in
// model.encoder.block.0.layer.1.DenseReluDense
static struct ggml_tensor * dense_act_dense(
        struct ggml_context * ctx, const struct t5_dense_act_dense * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = linear(ctx, &m->wi, x);
    cur = ggml_relu(ctx, cur);
    cur = linear(ctx, &m->wo, cur);
    return named(cur, m->name);
}

// T5LayerFF: (batch, inputs_0_1, 32) -> (batch, inputs_0_1, 32), as in model.encoder.block.0.layer.1
static struct ggml_tensor * layer_ff(struct ggml_context * ctx, const struct t5_layer_ff * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = layer_norm(ctx, &m->layer_norm, x);
    cur = dense_act_dense(ctx, &m->DenseReluDense, cur);
    cur = ggml_add(ctx, x, cur);
    return named(cur, m->name);
}

// T5Block: (batch, inputs_0_1, 32), (1, 4, inputs_0_1, inputs_0_1) -> (batch, inputs_0_1, 32)
static struct ggml_tensor * block_encoder(
        struct ggml_context * ctx, const struct t5_block * m, struct ggml_tensor * x, struct ggml_tensor * mask) {
    struct ggml_tensor * cur = layer_self_attention(ctx, &m->layer_0, x, mask);
    cur = layer_ff(ctx, &m->layer_1, cur);
    return named(cur, m->name);
}

// T5Stack: (batch, inputs_0_1) -> (batch, inputs_0_1, 32)
static struct ggml_tensor * stack_encoder(
        struct ggml_context * ctx, const struct t5_stack * m, struct ggml_tensor * x) {
    struct ggml_tensor * inputs_embeds = embedding(ctx, &m->embed_tokens, x);
    struct ggml_tensor * mask = attention_bias_encoder(ctx, &m->attention_bias, x->ne[0]);
    struct ggml_tensor * cur = inputs_embeds;
    for (int64_t i = 0; i < 3; i++) {
        cur = block_encoder(ctx, &m->block[i], cur, mask);
    }
    cur = layer_norm(ctx, &m->final_layer_norm, cur);
    return named(cur, m->name);
}

// attention_bias: (inputs_1_1, inputs_1_1) -> (1, 4, inputs_1_1, inputs_1_1)
static struct ggml_tensor * attention_bias_decoder(
        struct ggml_context * ctx, const struct t5_attention_bias * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_arange(ctx, 0, x->ne[0], 1);
    struct ggml_tensor * range = cur;
    struct ggml_tensor * repeated = ggml_repeat_4d(ctx, cur, ggml_nelements(x), 1, 1, 1);
    cur = ggml_scale(ctx, range, -1.0f);
    cur = ggml_reshape_2d(ctx, cur, 1, x->ne[1]);
    cur = ggml_add(ctx, ggml_reshape(ctx, repeated, x), cur);
    cur = ggml_clamp(ctx, cur, -INFINITY, 0.0f);
    cur = ggml_neg(ctx, cur);
    struct ggml_tensor * relative_position = cur;
    cur = ggml_scale_bias(ctx, cur, -1.0f, 16.0f);
    cur = safe_step(ctx, cur);
    struct ggml_tensor * is_small = cur;
    struct ggml_tensor * product = ggml_mul(ctx, cur, relative_position);
    struct ggml_tensor * scaled = ggml_scale_bias(ctx, is_small, -1.0f, 1.0f);
    cur = ggml_div(ctx, relative_position, scalar(ctx, 16.0f));
    cur = ggml_log(ctx, cur);
    cur = ggml_div(ctx, cur, scalar(ctx, 2.0794415f));
    cur = ggml_scale(ctx, cur, 16.0f);
    cur = finite_or(ctx, cur, -1.048576e+06f);
    cur = ggml_trunc(ctx, cur);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 16.0f);
    cur = ggml_clamp(ctx, cur, -INFINITY, 31.0f);
    cur = ggml_mul(ctx, scaled, cur);
    cur = ggml_add(ctx, product, cur);
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    cur = embedding(ctx, &m->relative_attention_bias, cur);
    product = ggml_mul(ctx, cur, ggml_reshape_3d(ctx, x, 1, x->ne[1], x->ne[1]));
    cur = ggml_scale_bias(ctx, x, 3.4028235e+38f, -3.4028235e+38f);
    cur = ggml_reshape_3d(ctx, cur, 1, x->ne[1], x->ne[1]);
    cur = ggml_add(ctx, product, cur);
    cur = ggml_reshape_2d(ctx, cur, 4, ggml_nrows(cur));
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_3d(ctx, cur, x->ne[0], x->ne[1], 4);
    return cur;
}

// T5Attention: (batch, inputs_1_1, 32), (batch, inputs_0_1, 32) -> (batch, inputs_1_1, 32)
static struct ggml_tensor * attention_enc_dec_attention(
        struct ggml_context * ctx, const struct t5_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * encoder_out) {
    struct ggml_tensor * q = linear(ctx, &m->q, x);
    struct ggml_tensor * k = linear(ctx, &m->k, encoder_out);
    struct ggml_tensor * cur = linear(ctx, &m->v, encoder_out);
    struct ggml_tensor * v = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    k = ggml_cont(ctx, ggml_permute(ctx, ggml_reshape_4d(ctx, k, 8, 4, k->ne[1], x->ne[2]), 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, q, 8, 4, x->ne[1], x->ne[2]);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = f32_sums(ggml_mul_mat(ctx, k, cur));
    cur = ggml_reshape_2d(ctx, cur, cur->ne[0], ggml_nrows(cur));
    cur = ggml_soft_max(ctx, cur);
    cur = ggml_reshape_4d(ctx, cur, cur->ne[0], x->ne[1], 4, x->ne[2]);
    cur = f32_sums(ggml_mul_mat(ctx, ggml_reshape_4d(ctx, v, v->ne[0], 8, 4, x->ne[2]), cur));
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape(ctx, cur, x);
    cur = linear(ctx, &m->o, cur);
    return named(cur, m->name);
}

// T5LayerCrossAttention: (batch, inputs_1_1, 32), (batch, inputs_0_1, 32) -> (batch, inputs_1_1, 32)
static struct ggml_tensor * layer_cross_attention(
        struct ggml_context * ctx, const struct t5_layer_cross_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * encoder_out) {
    struct ggml_tensor * cur = layer_norm(ctx, &m->layer_norm, x);
    cur = attention_enc_dec_attention(ctx, &m->EncDecAttention, cur, encoder_out);
    cur = ggml_add(ctx, x, cur);
    return named(cur, m->name);
}

// T5Block: (batch, inputs_1_1, 32), (batch, inputs_0_1, 32), (1, 4, inputs_1_1, inputs_1_1) -> (batch, inputs_1_1, 32)
static struct ggml_tensor * block_decoder(
        struct ggml_context * ctx, const struct t5_block * m, struct ggml_tensor * x, struct ggml_tensor * encoder_out,
        struct ggml_tensor * mask) {
    struct ggml_tensor * cur = layer_self_attention(ctx, &m->layer_0, x, mask);
    cur = layer_cross_attention(ctx, &m->layer_1_2, cur, encoder_out);
    cur = layer_ff(ctx, &m->layer_2, cur);
    return named(cur, m->name);
}

// T5Stack: (batch, inputs_0_1, 32), (batch, inputs_1_1) -> (batch, inputs_1_1, 32)
static struct ggml_tensor * stack_decoder(
        struct ggml_context * ctx, const struct t5_stack * m, struct ggml_tensor * x, struct ggml_tensor * inputs_1) {
    struct ggml_tensor * inputs_embeds = embedding(ctx, &m->embed_tokens, inputs_1);
    struct ggml_tensor * cur = band(ctx, inputs_1->ne[0], inputs_1->ne[0], -inputs_1->ne[0], 0);
    struct ggml_tensor * mask = attention_bias_decoder(ctx, &m->attention_bias, cur);
    cur = inputs_embeds;
    for (int64_t i = 0; i < 3; i++) {
        cur = block_decoder(ctx, &m->block[i], cur, x, mask);
    }
    cur = layer_norm(ctx, &m->final_layer_norm, cur);
    return named(cur, m->name);
}

// T5ForConditionalGeneration: (batch, inputs_0_1), (batch, inputs_1_1) -> (batch, inputs_1_1, 100)
static struct ggml_tensor * for_conditional_generation(
        struct ggml_context * ctx, const struct t5_for_conditional_generation * m, struct ggml_tensor * x,
        struct ggml_tensor * inputs_1) {
    struct ggml_tensor * cur = stack_encoder(ctx, &m->encoder, x);
    cur = stack_decoder(ctx, &m->decoder, cur, inputs_1);
    cur = ggml_scale(ctx, cur, 0.17677669f);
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

bool t5_check(struct ggml_tensor * const inputs[], char error[256]) {
    if (!has_type(error, inputs, 0, GGML_TYPE_I32) || !has_type(error, inputs, 1, GGML_TYPE_I32)) {
        return false;
    }
    REQUIRE(inputs[0]->ne[3] == 1, inputs[0]->ne[3]);
    REQUIRE(inputs[0]->ne[2] == 1, inputs[0]->ne[2]);
    REQUIRE(inputs[1]->ne[3] == 1, inputs[1]->ne[3]);
    REQUIRE(inputs[1]->ne[2] == 1, inputs[1]->ne[2]);
    const int64_t batch = inputs[0]->ne[1], inputs_0_1 = inputs[0]->ne[0], inputs_1_1 = inputs[1]->ne[0];
    REQUIRE(inputs[1]->ne[1] == batch, batch, inputs[1]->ne[1]);
    REQUIRE(batch > 0, batch);
    REQUIRE(inputs_0_1 > 0, inputs_0_1);
    REQUIRE(inputs_1_1 > 0, inputs_1_1);
    REQUIRE(inputs_1_1 <= 23170, inputs_1_1);
    REQUIRE(inputs_0_1 <= 23170, inputs_0_1);
    REQUIRE(batch*inputs_1_1 <= 21474836, batch, inputs_1_1);
    REQUIRE(batch*inputs_0_1 <= 33554431, batch, inputs_0_1);
    REQUIRE(batch*inputs_1_1*inputs_1_1 <= 536870911, batch, inputs_1_1);
    REQUIRE(batch*inputs_0_1*inputs_0_1 <= 536870911, batch, inputs_0_1);
    REQUIRE(batch*inputs_0_1*inputs_1_1 <= 536870911, batch, inputs_0_1, inputs_1_1);
    return true;
}

bool t5_fits(struct ggml_tensor * const inputs[]) {
    char error[256];
    return t5_check(inputs, error);
}

void t5_build(
        struct ggml_context * ctx, const struct t5 * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]) {
    GGML_ASSERT(t5_fits(inputs));
    struct ggml_tensor * inputs_0 = dense(ctx, inputs[0]);
    struct ggml_tensor * inputs_1 = dense(ctx, inputs[1]);

    struct ggml_tensor * cur = for_conditional_generation(ctx, &m->model, inputs_0, inputs_1);
    outputs[0] = cur;
}

//
// weights
//

// Where in the model the weights that are asked for lie.
struct binder {
    struct t5 * model;
    t5_get_tensor get;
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

// The file has each of these weights once, under the second name.
static const char * untied(const char * path) {
    static const char * const names[][2] = {
        { "model.encoder.embed_tokens.weight", "model.shared.weight" },
        { "model.decoder.embed_tokens.weight", "model.shared.weight" },
        { "model.lm_head.weight", "model.shared.weight" },
    };
    for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++) {
        if (strcmp(path, names[i][0]) == 0) {
            return names[i][1];
        }
    }
    return path;
}

// For an operand of ggml_mul_mat or ggml_get_rows: any float, or quantized.
static const enum ggml_type ANY_TYPE = GGML_TYPE_COUNT;

static struct ggml_tensor * weight(
        struct binder b, const char * field, enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    char name[64];
    b = child(b, field);
    stored_name(name, untied(b.path));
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

static void bind_embedding(struct binder b, struct t5_embedding * m, int64_t embedding_dim, int64_t num_embeddings) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, embedding_dim, num_embeddings, 1, 1);
}

static void bind_attention_bias(struct binder b, struct t5_attention_bias * m) {
    stored_name(m->name, b.path);
    bind_embedding(child(b, "relative_attention_bias"), &m->relative_attention_bias, 4, 32);
}

static void bind_layer_norm(struct binder b, struct t5_layer_norm * m) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", GGML_TYPE_F32, 32, 1, 1, 1);
}

static void bind_linear(struct binder b, struct t5_linear * m, int64_t in_features, int64_t out_features) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, in_features, out_features, 1, 1);
}

static void bind_attention(struct binder b, struct t5_attention * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "q"), &m->q, 32, 32);
    bind_linear(child(b, "k"), &m->k, 32, 32);
    bind_linear(child(b, "v"), &m->v, 32, 32);
    bind_linear(child(b, "o"), &m->o, 32, 32);
}

static void bind_layer_self_attention(struct binder b, struct t5_layer_self_attention * m) {
    stored_name(m->name, b.path);
    bind_layer_norm(child(b, "layer_norm"), &m->layer_norm);
    bind_attention(child(b, "SelfAttention"), &m->SelfAttention);
}

static void bind_dense_act_dense(struct binder b, struct t5_dense_act_dense * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "wi"), &m->wi, 32, 64);
    bind_linear(child(b, "wo"), &m->wo, 64, 32);
}

static void bind_layer_ff(struct binder b, struct t5_layer_ff * m) {
    stored_name(m->name, b.path);
    bind_layer_norm(child(b, "layer_norm"), &m->layer_norm);
    bind_dense_act_dense(child(b, "DenseReluDense"), &m->DenseReluDense);
}

static void bind_layer_cross_attention(struct binder b, struct t5_layer_cross_attention * m) {
    stored_name(m->name, b.path);
    bind_layer_norm(child(b, "layer_norm"), &m->layer_norm);
    bind_attention(child(b, "EncDecAttention"), &m->EncDecAttention);
}

static void bind_block(struct binder b, struct t5_block * m, bool has_layer_1, bool has_layer_1_2) {
    stored_name(m->name, b.path);
    bind_layer_self_attention(child(b, "layer.0"), &m->layer_0);
    if (has_layer_1) {
        bind_layer_ff(child(b, "layer.1"), &m->layer_1);
    }
    if (has_layer_1_2) {
        bind_layer_cross_attention(child(b, "layer.1"), &m->layer_1_2);
        bind_layer_ff(child(b, "layer.2"), &m->layer_2);
    }
}

static void bind_stack(struct binder b, struct t5_stack * m, bool has_layer_1, bool has_layer_1_2) {
    stored_name(m->name, b.path);
    bind_embedding(child(b, "embed_tokens"), &m->embed_tokens, 32, 100);
    bind_attention_bias(child(b, "block.0.layer.0.SelfAttention"), &m->attention_bias);
    for (int64_t i = 0; i < 3; i++) {
        bind_block(item(b, "block", i), &m->block[i], has_layer_1, has_layer_1_2);
    }
    bind_layer_norm(child(b, "final_layer_norm"), &m->final_layer_norm);
}

static void bind_for_conditional_generation(struct binder b, struct t5_for_conditional_generation * m) {
    stored_name(m->name, b.path);
    bind_stack(child(b, "encoder"), &m->encoder, true, false);
    bind_stack(child(b, "decoder"), &m->decoder, false, true);
    bind_linear(child(b, "lm_head"), &m->lm_head, 32, 100);
}

bool t5_bind(struct t5 * m, t5_get_tensor get, void * user) {
    memset(m, 0, sizeof(*m));
    const struct binder b = { m, get, user, "" };
    bind_for_conditional_generation(child(b, "model"), &m->model);
    return !*m->error;
}
