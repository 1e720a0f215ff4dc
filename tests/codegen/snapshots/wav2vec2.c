#include "wav2vec2.h"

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

// At sizes that need no broadcast, ggml's allocator may put the result in the second operand's place, and keep that
// plan for other sizes. It never takes the place of a view.
static struct ggml_tensor * broadcasting(struct ggml_context * ctx, struct ggml_tensor * cur) {
    cur->src[1] = ggml_reshape(ctx, cur->src[1], cur->src[1]);
    return cur;
}

static bool unmet(char * error, const char * condition, const char * names, const int64_t * values, size_t count) {
    int used = snprintf(error, 256, "%.140s does not hold for %.60s =", condition, names);
    for (size_t i = 0; i < count && used < 230; i++) {
        used += snprintf(error + used, 24, "%s %lld", i ? "," : "", (long long) values[i]);
    }
    return false;
}

// Gives up unless the condition holds, and reports it with the values of the sizes that are listed after it.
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

// Conv1d: (batch, 1, inputs_0_1) -> (batch, 16, inputs_0_1//5 - 1) channels last
static struct ggml_tensor * conv1d(
        struct ggml_context * ctx, const struct wav2vec2_conv1d * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_4d(ctx, x, x->ne[0], 1, 1, x->ne[2]);
    cur = ggml_im2col(ctx, ggml_arange(ctx, 0, 10, 1), cur, 5, 1, 0, 0, 1, 1, true, GGML_TYPE_F32);
    const int64_t out_w = cur->ne[1];
    cur = ggml_reshape_2d(ctx, cur, 10, ggml_nrows(cur));
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_reshape_3d(ctx, cur, 16, out_w, x->ne[2]);
    return named(cur, m->name);
}

// GroupNorm: (batch, 16, inputs_0_1//5 - 1) channels last -> (batch, 16, inputs_0_1//5 - 1)
static struct ggml_tensor * group_norm(
        struct ggml_context * ctx, const struct wav2vec2_group_norm * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_cont(ctx, ggml_permute(ctx, x, 1, 0, 2, 3));
    struct ggml_tensor * part = cur;
    cur = ggml_mean(ctx, cur);
    cur = ggml_sub(ctx, part, cur); // or CUDA and Vulkan give NaN on a constant row
    cur = broadcasting(ctx, cur);
    cur = ggml_norm(ctx, cur, 1e-05f);
    cur = ggml_mul(ctx, cur, m->weight);
    cur = ggml_add(ctx, cur, m->bias);
    return named(cur, m->name);
}

// Wav2Vec2GroupNormConvLayer: (batch, 1, inputs_0_1) -> (batch, 16, inputs_0_1//5 - 1)
static struct ggml_tensor * wav2_vec2_group_norm_conv_layer(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_group_norm_conv_layer * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = conv1d(ctx, &m->conv, x);
    cur = group_norm(ctx, &m->layer_norm, cur);
    cur = ggml_gelu_erf(ctx, cur);
    return named(cur, m->name);
}

// Conv1d: (batch, 16, inputs_0_1//5 - 1) -> (batch, 16, inputs_0_1//10 - 1) channels last
static struct ggml_tensor * conv1d_get_rows(
        struct ggml_context * ctx, const struct wav2vec2_conv1d * m, struct ggml_tensor * x) {
    struct ggml_tensor * rows = ggml_cont(ctx, ggml_permute(ctx, x, 1, 0, 2, 3));
    // the pixels under each window
    struct ggml_tensor * cur = ggml_im2col(ctx, ggml_arange(ctx, 0, 3, 1),
            ggml_reshape_4d(ctx, ggml_arange(ctx, 0, x->ne[0]*x->ne[2], 1), x->ne[0], 1, 1, x->ne[2]), 2, 1, 0, 0, 1, 1,
            true, GGML_TYPE_F32);
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    const int64_t n_rows = cur->ne[1];
    cur = ggml_reshape_1d(ctx, cur, ggml_nelements(cur));
    cur = ggml_get_rows(ctx, ggml_reshape_2d(ctx, rows, 16, ggml_nrows(rows)), cur);
    cur = ggml_reshape_2d(ctx, cur, 48, cur->ne[1]/3);
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_reshape_3d(ctx, cur, 16, n_rows, x->ne[2]);
    return named(cur, m->name);
}

// Wav2Vec2NoLayerNormConvLayer: (batch, 16, inputs_0_1//5 - 1) -> (batch, 16, inputs_0_1//10 - 1) channels last
static struct ggml_tensor * wav2_vec2_no_layer_norm_conv_layer(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_no_layer_norm_conv_layer * m,
        struct ggml_tensor * x) {
    struct ggml_tensor * cur = conv1d_get_rows(ctx, &m->conv, x);
    cur = ggml_gelu_erf(ctx, cur);
    return named(cur, m->name);
}

// Wav2Vec2FeatureEncoder: (batch, inputs_0_1) -> (batch, 16, inputs_0_1//10 - 1) channels last
static struct ggml_tensor * wav2_vec2_feature_encoder(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_feature_encoder * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_3d(ctx, x, x->ne[0], 1, x->ne[1]);
    cur = wav2_vec2_group_norm_conv_layer(ctx, &m->conv_layers_0, cur);
    cur = wav2_vec2_no_layer_norm_conv_layer(ctx, &m->conv_layers_1, cur);
    return named(cur, m->name);
}

// LayerNorm: (batch, inputs_0_1//10 - 1, 16) -> (batch, inputs_0_1//10 - 1, 16), as in
// model.feature_projection.layer_norm
static struct ggml_tensor * layer_norm(
        struct ggml_context * ctx, const struct wav2vec2_layer_norm * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_mean(ctx, x);
    cur = ggml_sub(ctx, x, cur); // or CUDA and Vulkan give NaN on a constant row
    cur = ggml_norm(ctx, cur, 1e-05f);
    cur = ggml_mul(ctx, cur, m->weight);
    cur = ggml_add(ctx, cur, m->bias);
    return named(cur, m->name);
}

// Linear: (batch, inputs_0_1//10 - 1, 16) -> (batch, inputs_0_1//10 - 1, 32), as in model.feature_projection.projection
static struct ggml_tensor * linear(
        struct ggml_context * ctx, const struct wav2vec2_linear * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_2d(ctx, x, x->ne[0], ggml_nrows(x));
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_add(ctx, cur, m->bias);
    cur = ggml_reshape_3d(ctx, cur, cur->ne[0], x->ne[1], x->ne[2]);
    return named(cur, m->name);
}

// Wav2Vec2FeatureProjection: (batch, inputs_0_1//10 - 1, 16) -> (batch, inputs_0_1//10 - 1, 32)
static struct ggml_tensor * wav2_vec2_feature_projection(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_feature_projection * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = layer_norm(ctx, &m->layer_norm, x);
    cur = linear(ctx, &m->projection, cur);
    return named(cur, m->name);
}

// ParametrizedConv1d: (batch, 32, inputs_0_1//10 - 1) channels last -> (batch, 32, inputs_0_1//10)
static struct ggml_tensor * parametrized_conv1d(
        struct ggml_context * ctx, const struct wav2vec2_parametrized_conv1d * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_cont(ctx, ggml_permute(ctx, x, 1, 0, 2, 3));
    cur = ggml_reshape_4d(ctx, cur, x->ne[1], 1, 32, x->ne[2]);
    cur = ggml_im2col(ctx, ggml_reshape_3d(ctx, ggml_arange(ctx, 0, 256, 1), 8, 1, 32), cur, 1, 1, 4, 0, 1, 1, true,
            GGML_TYPE_F32);
    cur = ggml_reshape_3d(ctx, cur, 128, 2, ggml_nrows(cur));
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = f32_sums(ggml_mul_mat(ctx, m->parametrizations_weight_original1, cur));
    cur = ggml_add(ctx, cur, m->bias);
    cur = ggml_reshape_4d(ctx, cur, 16, x->ne[1] + 1, x->ne[2], 2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 3, 2));
    cur = ggml_reshape_3d(ctx, cur, cur->ne[0], 32, x->ne[2]);
    return named(cur, m->name);
}

// Wav2Vec2PositionalConvEmbedding: (batch, inputs_0_1//10 - 1, 32) -> (batch, inputs_0_1//10 - 1, 32) channels last
static struct ggml_tensor * wav2_vec2_positional_conv_embedding(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_positional_conv_embedding * m,
        struct ggml_tensor * x) {
    struct ggml_tensor * cur = parametrized_conv1d(ctx, &m->conv, x);
    cur = ggml_cont(ctx, ggml_view_2d(ctx, cur, x->ne[1], ggml_nrows(cur), cur->nb[1], 0));
    cur = ggml_reshape_3d(ctx, cur, x->ne[1], 32, x->ne[2]);
    cur = ggml_gelu_erf(ctx, cur);
    return named(cur, m->name);
}

// Wav2Vec2Attention: (batch, inputs_0_1//10 - 1, 32) -> (batch, 2, inputs_0_1//10 - 1, 16) in the order (0, 2, 1, 3),
// (batch, 2, inputs_0_1//10 - 1, 16) in the order (0, 2, 1, 3), ...
static void wav2_vec2_attention(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_attention * m, struct ggml_tensor * x,
        struct ggml_tensor ** out_0, struct ggml_tensor ** out_1, struct ggml_tensor ** out_2) {
    struct ggml_tensor * q = linear(ctx, &m->q_proj, x);
    struct ggml_tensor * k = linear(ctx, &m->k_proj, x);
    struct ggml_tensor * v = linear(ctx, &m->v_proj, x);
    struct ggml_tensor * cur = ggml_reshape_4d(ctx, q, 16, 2, x->ne[1], x->ne[2]);
    *out_0 = named(cur, m->name);
    cur = ggml_reshape_4d(ctx, k, 16, 2, x->ne[1], x->ne[2]);
    *out_1 = cur;
    cur = ggml_reshape_4d(ctx, v, 16, 2, x->ne[1], x->ne[2]);
    *out_2 = cur;
}

// Wav2Vec2EncoderLayer: (batch, inputs_0_1//10 - 1, 32) -> (batch, 2, inputs_0_1//10 - 1, 16) in the order (0, 2, 1,
// 3), (batch, 2, inputs_0_1//10 - 1, 16) in the order (0, 2, 1, 3), ...
static void wav2_vec2_encoder_layer(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_encoder_layer * m, struct ggml_tensor * x,
        struct ggml_tensor ** out_0, struct ggml_tensor ** out_1, struct ggml_tensor ** out_2) {
    struct ggml_tensor * attention = NULL;
    struct ggml_tensor * attention_2 = NULL;
    struct ggml_tensor * attention_3 = NULL;
    wav2_vec2_attention(ctx, &m->attention, x, &attention, &attention_2, &attention_3);
    *out_0 = named(attention, m->name);
    *out_1 = attention_2;
    *out_2 = attention_3;
}

// Wav2Vec2Attention: (batch, 2, inputs_0_1//10 - 1, 16) in the order (0, 2, 1, 3), (batch, 2, inputs_0_1//10 - 1, 16)
// in the order (0, 2, 1, 3), ... -> (batch, inputs_0_1//10 - 1, 32)
static struct ggml_tensor * wav2_vec2_attention_2(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * layers_0_2, struct ggml_tensor * part, struct ggml_tensor * x_2) {
    struct ggml_tensor * cur = ggml_reshape_3d(ctx, layers_0_2, 32, x->ne[2], x->ne[3]);
    struct ggml_tensor * v = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    struct ggml_tensor * k = ggml_cont(ctx, ggml_permute(ctx, x, 0, 2, 1, 3));
    cur = ggml_cont(ctx, ggml_permute(ctx, x_2, 0, 2, 1, 3));
    struct ggml_tensor * scores = f32_sums(ggml_mul_mat(ctx, k, cur));
    cur = ggml_sum_rows(ctx, part);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    struct ggml_tensor * part_2 = cur;
    cur = ggml_scale_bias(ctx, cur, -1.0f, 1.0f);
    cur = ggml_add(ctx, part, cur);
    cur = broadcasting(ctx, cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_log(ctx, cur);
    cur = ggml_soft_max_ext(ctx, scores, cur, 0.25f, 0.0f);
    cur = f32_sums(ggml_mul_mat(ctx, ggml_reshape_4d(ctx, v, x->ne[2], 16, 2, x->ne[3]), cur));
    cur = ggml_mul(ctx, cur, part_2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_3d(ctx, cur, 32, x->ne[2], x->ne[3]);
    cur = linear(ctx, &m->out_proj, cur);
    return named(cur, m->name);
}

// Wav2Vec2FeedForward: (batch, inputs_0_1//10 - 1, 32) -> (batch, inputs_0_1//10 - 1, 32)
static struct ggml_tensor * wav2_vec2_feed_forward(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_feed_forward * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = linear(ctx, &m->intermediate_dense, x);
    cur = ggml_gelu_erf(ctx, cur);
    cur = linear(ctx, &m->output_dense, cur);
    return named(cur, m->name);
}

// Wav2Vec2EncoderLayer: (batch, 2, inputs_0_1//10 - 1, 16) in the order (0, 2, 1, 3), (batch, 2, inputs_0_1//10 - 1,
// 16) in the order (0, 2, 1, 3), ... -> (batch, inputs_0_1//10 - 1, 32)
static struct ggml_tensor * wav2_vec2_encoder_layer_2(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_encoder_layer * m, struct ggml_tensor * layer_norm_2,
        struct ggml_tensor * layers_0_2, struct ggml_tensor * part, struct ggml_tensor * x,
        struct ggml_tensor * layer_norm_3) {
    struct ggml_tensor * cur = wav2_vec2_attention_2(ctx, &m->attention, layer_norm_2, layers_0_2, part, x);
    cur = ggml_add(ctx, layer_norm_3, cur);
    cur = layer_norm(ctx, &m->layer_norm, cur);
    struct ggml_tensor * residual = cur;
    cur = wav2_vec2_feed_forward(ctx, &m->feed_forward, cur);
    cur = ggml_add(ctx, residual, cur);
    cur = layer_norm(ctx, &m->final_layer_norm, cur);
    return named(cur, m->name);
}

// Wav2Vec2Attention: (batch, inputs_0_1//10 - 1, 32), (batch, 1, inputs_0_1//10 - 1, inputs_0_1//10 - 1) -> (batch,
// inputs_0_1//10 - 1, 32)
static struct ggml_tensor * wav2_vec2_attention_3(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * part) {
    struct ggml_tensor * q = linear(ctx, &m->q_proj, x);
    struct ggml_tensor * k = linear(ctx, &m->k_proj, x);
    struct ggml_tensor * cur = linear(ctx, &m->v_proj, x);
    struct ggml_tensor * v = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_4d(ctx, k, 16, 2, x->ne[1], x->ne[2]);
    k = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, q, 16, 2, x->ne[1], x->ne[2]);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    struct ggml_tensor * scores = f32_sums(ggml_mul_mat(ctx, k, cur));
    cur = ggml_sum_rows(ctx, part);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    struct ggml_tensor * part_2 = cur;
    cur = ggml_scale_bias(ctx, cur, -1.0f, 1.0f);
    cur = ggml_add(ctx, part, cur);
    cur = broadcasting(ctx, cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_log(ctx, cur);
    cur = ggml_soft_max_ext(ctx, scores, cur, 0.25f, 0.0f);
    cur = f32_sums(ggml_mul_mat(ctx, ggml_reshape_4d(ctx, v, x->ne[1], 16, 2, x->ne[2]), cur));
    cur = ggml_mul(ctx, cur, part_2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape(ctx, cur, x);
    cur = linear(ctx, &m->out_proj, cur);
    return named(cur, m->name);
}

// Wav2Vec2EncoderLayer: (batch, inputs_0_1//10 - 1, 32), (batch, 1, inputs_0_1//10 - 1, inputs_0_1//10 - 1) -> (batch,
// inputs_0_1//10 - 1, 32)
static struct ggml_tensor * wav2_vec2_encoder_layer_3(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_encoder_layer * m, struct ggml_tensor * x,
        struct ggml_tensor * part) {
    struct ggml_tensor * cur = wav2_vec2_attention_3(ctx, &m->attention, x, part);
    cur = ggml_add(ctx, x, cur);
    cur = layer_norm(ctx, &m->layer_norm, cur);
    struct ggml_tensor * residual = cur;
    cur = wav2_vec2_feed_forward(ctx, &m->feed_forward, cur);
    cur = ggml_add(ctx, residual, cur);
    cur = layer_norm(ctx, &m->final_layer_norm, cur);
    return named(cur, m->name);
}

// Wav2Vec2Encoder: (batch, inputs_0_1//10 - 1, 32) -> (batch, inputs_0_1//10 - 1, 32)
static struct ggml_tensor * wav2_vec2_encoder(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_encoder * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = wav2_vec2_positional_conv_embedding(ctx, &m->pos_conv_embed, x);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_add(ctx, x, cur);
    struct ggml_tensor * layer_norm_2 = layer_norm(ctx, &m->layer_norm, cur);
    struct ggml_tensor * layers_0 = NULL;
    struct ggml_tensor * layer_norm_2_2 = NULL;
    struct ggml_tensor * layers_0_2 = NULL;
    wav2_vec2_encoder_layer(ctx, &m->layers_0[0], layer_norm_2, &layers_0, &layer_norm_2_2, &layers_0_2);
    cur = ggml_scale_bias(ctx, ggml_arange(ctx, 0, x->ne[1], 1), 1.0f, 1.0f);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_reshape_2d(ctx, cur, 1, x->ne[1]);
    struct ggml_tensor * part = ggml_repeat_4d(ctx, cur, x->ne[1], ggml_nrows(x), 1, 1);
    cur = wav2_vec2_encoder_layer_2(ctx, &m->layers_0[1], layer_norm_2_2, layers_0_2,
            ggml_reshape_4d(ctx, part, x->ne[1], x->ne[1], 1, x->ne[2]), layers_0, layer_norm_2);
    cur = wav2_vec2_encoder_layer_3(ctx, &m->layers_1, cur, ggml_reshape_4d(ctx, part, x->ne[1], x->ne[1], 1,
            x->ne[2]));
    return named(cur, m->name);
}

// Wav2Vec2Model: (batch, inputs_0_1) -> (batch, inputs_0_1//10 - 1, 32)
static struct ggml_tensor * wav2_vec2_model(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_model * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = wav2_vec2_feature_encoder(ctx, &m->feature_extractor, x);
    cur = wav2_vec2_feature_projection(ctx, &m->feature_projection, cur);
    cur = wav2_vec2_encoder(ctx, &m->encoder, cur);
    return named(cur, m->name);
}

bool wav2vec2_check(struct ggml_tensor * const inputs[], char error[256]) {
    if (!has_type(error, inputs, 0, GGML_TYPE_F32)) {
        return false;
    }
    REQUIRE(inputs[0]->ne[3] == 1, inputs[0]->ne[3]);
    REQUIRE(inputs[0]->ne[2] == 1, inputs[0]->ne[2]);
    const int64_t batch = inputs[0]->ne[1], inputs_0_1 = inputs[0]->ne[0];
    REQUIRE(batch > 0, batch);
    REQUIRE(30 <= inputs_0_1, inputs_0_1);
    REQUIRE(inputs_0_1 <= 167772169, inputs_0_1);
    REQUIRE(batch*(inputs_0_1/5) + 1 - batch <= 16777216, batch, inputs_0_1);
    const int64_t inputs_0_1_10 = inputs_0_1/10;
    REQUIRE(batch*inputs_0_1_10 <= 8388607, batch, inputs_0_1_10);
    REQUIRE(batch*inputs_0_1_10*inputs_0_1_10 + batch - batch*inputs_0_1_10*2 <= 1073741823, batch, inputs_0_1_10);
    return true;
}

bool wav2vec2_fits(struct ggml_tensor * const inputs[]) {
    char error[256];
    return wav2vec2_check(inputs, error);
}

void wav2vec2_build(
        struct ggml_context * ctx, const struct wav2vec2 * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]) {
    GGML_ASSERT(wav2vec2_fits(inputs));
    struct ggml_tensor * inputs_0 = dense(ctx, inputs[0]);

    struct ggml_tensor * cur = wav2_vec2_model(ctx, &m->model, inputs_0);
    outputs[0] = cur;
}

//
// weights
//

// Where in the model the weights that are asked for lie.
struct binder {
    struct wav2vec2 * model;
    wav2vec2_get_tensor get;
    void * user;
    char path[192];
};

static struct binder child(struct binder b, const char * name) {
    const size_t used = strlen(b.path), room = sizeof(b.path) - used;
    const int length = snprintf(b.path + used, room, "%s%s", used && *name ? "." : "", name);
    GGML_ASSERT((size_t) length < room);
    return b;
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

static void bind_conv1d(
        struct binder b, struct wav2vec2_conv1d * m, int64_t in_channels, int64_t kernel_size, bool is_weight_changed) {
    stored_name(m->name, b.path);
    m->weight = weight(b, is_weight_changed ? "weight.changed" : "weight", ANY_TYPE, in_channels*kernel_size, 16, 1, 1);
}

static void bind_group_norm(struct binder b, struct wav2vec2_group_norm * m) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", GGML_TYPE_F32, 1, 16, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, 1, 16, 1, 1);
}

static void bind_wav2_vec2_group_norm_conv_layer(struct binder b, struct wav2vec2_wav2_vec2_group_norm_conv_layer * m) {
    stored_name(m->name, b.path);
    bind_conv1d(child(b, "conv"), &m->conv, 1, 10, false);
    bind_group_norm(child(b, "layer_norm"), &m->layer_norm);
}

static void bind_wav2_vec2_no_layer_norm_conv_layer(
        struct binder b, struct wav2vec2_wav2_vec2_no_layer_norm_conv_layer * m) {
    stored_name(m->name, b.path);
    bind_conv1d(child(b, "conv"), &m->conv, 16, 3, true);
}

static void bind_wav2_vec2_feature_encoder(struct binder b, struct wav2vec2_wav2_vec2_feature_encoder * m) {
    stored_name(m->name, b.path);
    bind_wav2_vec2_group_norm_conv_layer(child(b, "conv_layers.0"), &m->conv_layers_0);
    bind_wav2_vec2_no_layer_norm_conv_layer(child(b, "conv_layers.1"), &m->conv_layers_1);
}

static void bind_layer_norm(struct binder b, struct wav2vec2_layer_norm * m, int64_t normalized_shape) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", GGML_TYPE_F32, normalized_shape, 1, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, normalized_shape, 1, 1, 1);
}

static void bind_linear(struct binder b, struct wav2vec2_linear * m, int64_t in_features, int64_t out_features) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, in_features, out_features, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, out_features, 1, 1, 1);
}

static void bind_wav2_vec2_feature_projection(struct binder b, struct wav2vec2_wav2_vec2_feature_projection * m) {
    stored_name(m->name, b.path);
    bind_layer_norm(child(b, "layer_norm"), &m->layer_norm, 16);
    bind_linear(child(b, "projection"), &m->projection, 16, 32);
}

static void bind_parametrized_conv1d(struct binder b, struct wav2vec2_parametrized_conv1d * m) {
    stored_name(m->name, b.path);
    m->parametrizations_weight_original1 = weight(b, "parametrizations.weight.original1.changed", ANY_TYPE, 128, 16, 2,
            1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, 16, 1, 2, 1);
}

static void bind_wav2_vec2_positional_conv_embedding(
        struct binder b, struct wav2vec2_wav2_vec2_positional_conv_embedding * m) {
    stored_name(m->name, b.path);
    bind_parametrized_conv1d(child(b, "conv"), &m->conv);
}

static void bind_wav2_vec2_attention(
        struct binder b, struct wav2vec2_wav2_vec2_attention * m, bool has_q_proj, bool has_out_proj) {
    stored_name(m->name, b.path);
    if (has_q_proj) {
        bind_linear(child(b, "q_proj"), &m->q_proj, 32, 32);
    }
    if (has_q_proj) {
        bind_linear(child(b, "k_proj"), &m->k_proj, 32, 32);
    }
    if (has_q_proj) {
        bind_linear(child(b, "v_proj"), &m->v_proj, 32, 32);
    }
    if (has_out_proj) {
        bind_linear(child(b, "out_proj"), &m->out_proj, 32, 32);
    }
}

static void bind_wav2_vec2_feed_forward(struct binder b, struct wav2vec2_wav2_vec2_feed_forward * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "intermediate_dense"), &m->intermediate_dense, 32, 64);
    bind_linear(child(b, "output_dense"), &m->output_dense, 64, 32);
}

static void bind_wav2_vec2_encoder_layer(
        struct binder b, struct wav2vec2_wav2_vec2_encoder_layer * m, bool has_q_proj, bool has_out_proj) {
    stored_name(m->name, b.path);
    bind_wav2_vec2_attention(child(b, "attention"), &m->attention, has_q_proj, has_out_proj);
    if (has_out_proj) {
        bind_layer_norm(child(b, "layer_norm"), &m->layer_norm, 32);
    }
    if (has_out_proj) {
        bind_wav2_vec2_feed_forward(child(b, "feed_forward"), &m->feed_forward);
    }
    if (has_out_proj) {
        bind_layer_norm(child(b, "final_layer_norm"), &m->final_layer_norm, 32);
    }
}

static void bind_wav2_vec2_encoder(struct binder b, struct wav2vec2_wav2_vec2_encoder * m) {
    stored_name(m->name, b.path);
    bind_wav2_vec2_positional_conv_embedding(child(b, "pos_conv_embed"), &m->pos_conv_embed);
    bind_layer_norm(child(b, "layer_norm"), &m->layer_norm, 32);
    for (int64_t i = 0; i < 2; i++) {
        bind_wav2_vec2_encoder_layer(child(b, "layers.0"), &m->layers_0[i], i == 0, i != 0);
    }
    bind_wav2_vec2_encoder_layer(child(b, "layers.1"), &m->layers_1, true, true);
}

static void bind_wav2_vec2_model(struct binder b, struct wav2vec2_wav2_vec2_model * m) {
    stored_name(m->name, b.path);
    bind_wav2_vec2_feature_encoder(child(b, "feature_extractor"), &m->feature_extractor);
    bind_wav2_vec2_feature_projection(child(b, "feature_projection"), &m->feature_projection);
    bind_wav2_vec2_encoder(child(b, "encoder"), &m->encoder);
}

bool wav2vec2_bind(struct wav2vec2 * m, wav2vec2_get_tensor get, void * user) {
    memset(m, 0, sizeof(*m));
    const struct binder b = { m, get, user, "" };
    bind_wav2_vec2_model(child(b, "model"), &m->model);
    return !*m->error;
}
