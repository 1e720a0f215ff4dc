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

// Embedding: (batch, inputs_0_1) -> (batch, inputs_0_1, 32), as in model.encoder.embed_tokens
static struct ggml_tensor * embedding(
        struct ggml_context * ctx, const struct t5_embedding * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = x;
    if (m->has_cast) {
        cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    }
    cur = ggml_reshape_1d(ctx, cur, ggml_nelements(x));
    cur = ggml_get_rows(ctx, m->weight, cur);
    cur = ggml_reshape_3d(ctx, cur, cur->ne[0], x->ne[0], x->ne[1]);
    return named(cur, m->name);
}

// T5LayerNorm: (batch, inputs_0_1, 32) -> (batch, inputs_0_1, 32), as in model.encoder.block.0.layer.0.layer_norm
static struct ggml_tensor * layer_norm(
        struct ggml_context * ctx, const struct t5_layer_norm * m, struct ggml_tensor * x) {
    struct ggml_tensor * part = ggml_rms_norm(ctx, x, 1e-06f);
    struct ggml_tensor * cur = ggml_sqr(ctx, x);
    cur = ggml_mean(ctx, cur);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 1e-06f);
    cur = ggml_sqrt(ctx, cur);
    cur = ggml_div(ctx, x, cur);
    cur = ggml_nrows(x) < 65536 ? part : cur; // Vulkan's ggml_rms_norm ends at 65535 rows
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

// T5Attention: (batch, inputs_0_1, 32) -> (batch, 4, inputs_0_1, 8) in the order (0, 2, 1, 3), (batch, 4, inputs_0_1,
// 8) in the order (0, 2, 1, 3), ...
static void attention(
        struct ggml_context * ctx, const struct t5_attention * m, struct ggml_tensor * x, struct ggml_tensor ** out_0,
        struct ggml_tensor ** out_1, struct ggml_tensor ** out_2, struct ggml_tensor ** out_3) {
    const int64_t n_cols = x->ne[1]*x->ne[1];

    struct ggml_tensor * q = linear(ctx, &m->q, x);
    struct ggml_tensor * k = linear(ctx, &m->k, x);
    struct ggml_tensor * v = linear(ctx, &m->v, x);
    struct ggml_tensor * cur = ggml_arange(ctx, 0, x->ne[1], 1);
    struct ggml_tensor * range = cur;
    struct ggml_tensor * range_2 = ggml_repeat_4d(ctx, cur, n_cols, 1, 1, 1);
    cur = ggml_scale(ctx, range, -1.0f);
    cur = ggml_reshape_2d(ctx, cur, 1, x->ne[1]);
    cur = ggml_add(ctx, ggml_reshape_2d(ctx, range_2, x->ne[1], x->ne[1]), cur);
    range = cur;
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    range_2 = ggml_scale(ctx, cur, 16.0f);
    cur = ggml_abs(ctx, range);
    range = cur;
    cur = ggml_scale_bias(ctx, cur, -1.0f, 8.0f);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    struct ggml_tensor * range_3 = cur;
    struct ggml_tensor * range_4 = ggml_mul(ctx, cur, range);
    range_3 = ggml_scale_bias(ctx, range_3, -1.0f, 1.0f);
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), 15.0f);
    struct ggml_tensor * part = cur;
    struct ggml_tensor * part_2 = ggml_repeat_4d(ctx, cur, n_cols, 1, 1, 1);
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), -1.048576e+06f);
    struct ggml_tensor * part_3 = ggml_repeat_4d(ctx, cur, n_cols, 1, 1, 1);
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), 8.0f);
    cur = ggml_div(ctx, range, cur);
    cur = broadcasting(ctx, cur);
    range = ggml_log(ctx, cur);
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), 2.7725887f);
    cur = ggml_div(ctx, range, cur);
    cur = broadcasting(ctx, cur);
    cur = ggml_scale(ctx, cur, 8.0f);
    range = cur;
    cur = ggml_reshape_1d(ctx, cur, ggml_nelements(cur));
    cur = ggml_concat(ctx, part_3, cur, 1);
    struct ggml_tensor * rows = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_sub(ctx, range, range);
    cur = ggml_abs(ctx, cur);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 1.0f);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    cur = ggml_reshape_2d(ctx, cur, 1, ggml_nelements(cur));
    cur = ggml_get_rows(ctx, ggml_reshape_3d(ctx, rows, 1, 2, rows->ne[1]), cur);
    cur = ggml_dup(ctx, cur); // ggml_clamp overwrites its input through ggml 0.21
    cur = ggml_clamp(ctx, cur, -9.223372e+18f, 9.223372e+18f);
    cur = ggml_trunc(ctx, cur);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 8.0f);
    part_3 = cur;
    cur = ggml_reshape_2d(ctx, cur, x->ne[1], x->ne[1]);
    cur = ggml_sub(ctx, ggml_reshape_2d(ctx, part_2, x->ne[1], x->ne[1]), cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    part_2 = cur;
    part_3 = ggml_mul(ctx, cur, ggml_reshape_2d(ctx, part_3, x->ne[1], x->ne[1]));
    cur = ggml_scale_bias(ctx, part_2, -1.0f, 1.0f);
    cur = ggml_mul(ctx, cur, part);
    cur = broadcasting(ctx, cur);
    cur = ggml_add(ctx, part_3, cur);
    cur = ggml_mul(ctx, range_3, cur);
    cur = ggml_add(ctx, range_4, cur);
    cur = ggml_add(ctx, range_2, cur);
    struct ggml_tensor * relative_attention_bias = embedding(ctx, &m->relative_attention_bias, cur);
    cur = ggml_reshape_4d(ctx, q, 8, 4, x->ne[1], x->ne[2]);
    *out_0 = named(cur, m->name);
    cur = ggml_reshape_4d(ctx, k, 8, 4, x->ne[1], x->ne[2]);
    *out_1 = cur;
    cur = ggml_reshape_4d(ctx, v, 8, 4, x->ne[1], x->ne[2]);
    *out_2 = cur;
    *out_3 = relative_attention_bias;
}

// T5Attention: (batch, inputs_1_1, 32) -> (batch, 4, inputs_1_1, 8) in the order (0, 2, 1, 3), (batch, 4, inputs_1_1,
// 8) in the order (0, 2, 1, 3), ...
static void attention_neg(
        struct ggml_context * ctx, const struct t5_attention * m, struct ggml_tensor * x, struct ggml_tensor ** out_0,
        struct ggml_tensor ** out_1, struct ggml_tensor ** out_2, struct ggml_tensor ** out_3) {
    const int64_t n_cols = x->ne[1]*x->ne[1];

    struct ggml_tensor * q = linear(ctx, &m->q, x);
    struct ggml_tensor * k = linear(ctx, &m->k, x);
    struct ggml_tensor * v = linear(ctx, &m->v, x);
    struct ggml_tensor * cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), 0.0f);
    struct ggml_tensor * part = cur;
    struct ggml_tensor * part_2 = ggml_repeat_4d(ctx, cur, n_cols, 1, 1, 1);
    cur = ggml_arange(ctx, 0, x->ne[1], 1);
    struct ggml_tensor * range = cur;
    struct ggml_tensor * range_2 = ggml_repeat_4d(ctx, cur, n_cols, 1, 1, 1);
    cur = ggml_scale(ctx, range, -1.0f);
    cur = ggml_reshape_2d(ctx, cur, 1, x->ne[1]);
    cur = ggml_add(ctx, ggml_reshape_2d(ctx, range_2, x->ne[1], x->ne[1]), cur);
    range = cur;
    cur = ggml_sub(ctx, ggml_reshape_2d(ctx, part_2, x->ne[1], x->ne[1]), cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    part_2 = cur;
    struct ggml_tensor * part_3 = ggml_mul(ctx, cur, range);
    cur = ggml_scale_bias(ctx, part_2, -1.0f, 1.0f);
    cur = ggml_mul(ctx, cur, part);
    cur = broadcasting(ctx, cur);
    cur = ggml_add(ctx, part_3, cur);
    cur = ggml_neg(ctx, cur);
    part = cur;
    cur = ggml_scale_bias(ctx, cur, -1.0f, 16.0f);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    part_2 = cur;
    part_3 = ggml_mul(ctx, cur, part);
    part_2 = ggml_scale_bias(ctx, part_2, -1.0f, 1.0f);
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), 31.0f);
    struct ggml_tensor * part_4 = cur;
    struct ggml_tensor * part_5 = ggml_repeat_4d(ctx, cur, n_cols, 1, 1, 1);
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), -1.048576e+06f);
    struct ggml_tensor * part_6 = ggml_repeat_4d(ctx, cur, n_cols, 1, 1, 1);
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), 16.0f);
    cur = ggml_div(ctx, part, cur);
    cur = broadcasting(ctx, cur);
    part = ggml_log(ctx, cur);
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), 2.0794415f);
    cur = ggml_div(ctx, part, cur);
    cur = broadcasting(ctx, cur);
    cur = ggml_scale(ctx, cur, 16.0f);
    part = cur;
    cur = ggml_reshape_1d(ctx, cur, ggml_nelements(cur));
    cur = ggml_concat(ctx, part_6, cur, 1);
    struct ggml_tensor * rows = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_sub(ctx, part, part);
    cur = ggml_abs(ctx, cur);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 1.0f);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    cur = ggml_reshape_2d(ctx, cur, 1, ggml_nelements(cur));
    cur = ggml_get_rows(ctx, ggml_reshape_3d(ctx, rows, 1, 2, rows->ne[1]), cur);
    cur = ggml_dup(ctx, cur); // ggml_clamp overwrites its input through ggml 0.21
    cur = ggml_clamp(ctx, cur, -9.223372e+18f, 9.223372e+18f);
    cur = ggml_trunc(ctx, cur);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 16.0f);
    part = cur;
    cur = ggml_reshape_2d(ctx, cur, x->ne[1], x->ne[1]);
    cur = ggml_sub(ctx, ggml_reshape_2d(ctx, part_5, x->ne[1], x->ne[1]), cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    part_5 = cur;
    part = ggml_mul(ctx, cur, ggml_reshape_2d(ctx, part, x->ne[1], x->ne[1]));
    cur = ggml_scale_bias(ctx, part_5, -1.0f, 1.0f);
    cur = ggml_mul(ctx, cur, part_4);
    cur = broadcasting(ctx, cur);
    cur = ggml_add(ctx, part, cur);
    cur = ggml_mul(ctx, part_2, cur);
    cur = ggml_add(ctx, part_3, cur);
    struct ggml_tensor * relative_attention_bias = embedding(ctx, &m->relative_attention_bias, cur);
    cur = ggml_reshape_4d(ctx, q, 8, 4, x->ne[1], x->ne[2]);
    *out_0 = named(cur, m->name);
    cur = ggml_reshape_4d(ctx, k, 8, 4, x->ne[1], x->ne[2]);
    *out_1 = cur;
    cur = ggml_reshape_4d(ctx, v, 8, 4, x->ne[1], x->ne[2]);
    *out_2 = cur;
    *out_3 = relative_attention_bias;
}

// T5LayerSelfAttention: (batch, inputs_0_1, 32) -> (batch, 4, inputs_0_1, 8) in the order (0, 2, 1, 3), (batch, 4,
// inputs_0_1, 8) in the order (0, 2, 1, 3), ..., as in model.encoder.block.0.layer.0
static void layer_self_attention(
        struct ggml_context * ctx, const struct t5_layer_self_attention * m, struct ggml_tensor * x,
        struct ggml_tensor ** out_0, struct ggml_tensor ** out_1, struct ggml_tensor ** out_2,
        struct ggml_tensor ** out_3) {
    struct ggml_tensor * layer_norm_2 = layer_norm(ctx, &m->layer_norm, x);
    struct ggml_tensor * SelfAttention = NULL;
    struct ggml_tensor * SelfAttention_2 = NULL;
    struct ggml_tensor * SelfAttention_3 = NULL;
    struct ggml_tensor * SelfAttention_4 = NULL;
    if (m->has_SelfAttention) {
        attention(ctx, &m->SelfAttention, layer_norm_2, &SelfAttention, &SelfAttention_2, &SelfAttention_3,
                &SelfAttention_4);
    } else {
        attention_neg(ctx, &m->SelfAttention, layer_norm_2, &SelfAttention, &SelfAttention_2, &SelfAttention_3,
                &SelfAttention_4);
    }
    *out_0 = named(SelfAttention, m->name);
    *out_1 = SelfAttention_2;
    *out_2 = SelfAttention_3;
    *out_3 = SelfAttention_4;
}

// T5Block: (batch, inputs_0_1, 32) -> (batch, 4, inputs_0_1, 8) in the order (0, 2, 1, 3), (batch, 4, inputs_0_1, 8) in
// the order (0, 2, 1, 3), ..., as in model.encoder.block.0
static void block_layer(
        struct ggml_context * ctx, const struct t5_block * m, struct ggml_tensor * x, struct ggml_tensor ** out_0,
        struct ggml_tensor ** out_1, struct ggml_tensor ** out_2, struct ggml_tensor ** out_3) {
    struct ggml_tensor * layer = NULL;
    struct ggml_tensor * layer_2 = NULL;
    struct ggml_tensor * layer_3 = NULL;
    struct ggml_tensor * layer_4 = NULL;
    layer_self_attention(ctx, &m->layer[0], x, &layer, &layer_2, &layer_3, &layer_4);
    *out_0 = named(layer, m->name);
    *out_1 = layer_2;
    *out_2 = layer_3;
    *out_3 = layer_4;
}

// T5Attention: (batch, 1, inputs_0_1, inputs_0_1), (1, 4, inputs_0_1, inputs_0_1) channels last, ... -> (batch,
// inputs_0_1, 32), as in model.encoder.block.0.layer.0.SelfAttention
static struct ggml_tensor * attention_2(
        struct ggml_context * ctx, const struct t5_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * block_0_4, struct ggml_tensor * block_0_2, struct ggml_tensor * block_0_3,
        struct ggml_tensor * block_0) {
    struct ggml_tensor * cur = ggml_reshape_3d(ctx, block_0_3, 32, x->ne[1], x->ne[3]);
    struct ggml_tensor * v = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    struct ggml_tensor * k = ggml_cont(ctx, ggml_permute(ctx, block_0_2, 0, 2, 1, 3));
    cur = ggml_cont(ctx, ggml_permute(ctx, block_0, 0, 2, 1, 3));
    struct ggml_tensor * scores = f32_sums(ggml_mul_mat(ctx, k, cur));
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), 0.0f);
    struct ggml_tensor * part = ggml_repeat_4d(ctx, cur, 4*ggml_nelements(x), 1, 1, 1);
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), -3.4028235e+38f);
    struct ggml_tensor * part_2 = ggml_repeat_4d(ctx, cur, 4*ggml_nelements(x), 1, 1, 1);
    cur = ggml_reshape_2d(ctx, block_0_4, 4, ggml_nrows(block_0_4));
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_1d(ctx, cur, 4*cur->ne[0]);
    cur = ggml_repeat_4d(ctx, cur, 4*ggml_nelements(x), 1, 1, 1);
    cur = ggml_concat(ctx, part_2, cur, 1);
    struct ggml_tensor * rows = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_2d(ctx, x, x->ne[0]*x->ne[1], x->ne[3]);
    cur = ggml_repeat_4d(ctx, cur, 4*cur->ne[0], x->ne[3], 1, 1);
    cur = ggml_reshape_2d(ctx, cur, 1, ggml_nelements(cur));
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    cur = ggml_get_rows(ctx, ggml_reshape_3d(ctx, rows, 1, 2, rows->ne[1]), cur);
    part_2 = cur;
    cur = ggml_reshape_1d(ctx, cur, cur->ne[2]);
    cur = ggml_concat(ctx, part, cur, 1);
    rows = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_scale_bias(ctx, part_2, 1.0f, INFINITY);
    cur = ggml_abs(ctx, cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    part = ggml_scale_bias(ctx, cur, -1.0f, 1.0f);
    cur = ggml_abs(ctx, part_2);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 1.0f);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_mul(ctx, part, cur);
    cur = ggml_scale_bias(ctx, cur, -1.0f, 1.0f);
    cur = ggml_reshape_4d(ctx, cur, x->ne[0], x->ne[1], 4, x->ne[3]);
    cur = ggml_sum_rows(ctx, cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    part = cur;
    cur = ggml_reshape_2d(ctx, cur, 1, ggml_nrows(cur));
    cur = ggml_repeat_4d(ctx, cur, x->ne[0], cur->ne[1], 1, 1);
    cur = ggml_reshape_2d(ctx, cur, 1, ggml_nelements(cur));
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    cur = ggml_get_rows(ctx, ggml_reshape_3d(ctx, rows, 1, 2, rows->ne[1]), cur);
    cur = ggml_reshape_3d(ctx, cur, x->ne[0], x->ne[1], 4*x->ne[3]);
    cur = ggml_soft_max_ext(ctx, ggml_reshape_3d(ctx, scores, x->ne[0], x->ne[1], cur->ne[2]), cur, 1.0f, 0.0f);
    cur = ggml_reshape_4d(ctx, cur, x->ne[0], x->ne[1], 4, x->ne[3]);
    cur = f32_sums(ggml_mul_mat(ctx, ggml_reshape_4d(ctx, v, x->ne[0], 8, 4, x->ne[3]), cur));
    cur = ggml_mul(ctx, cur, part);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_3d(ctx, cur, 32, x->ne[1], x->ne[3]);
    cur = linear(ctx, &m->o, cur);
    return named(cur, m->name);
}

// T5LayerSelfAttention: (batch, 1, inputs_0_1, inputs_0_1), (1, 4, inputs_0_1, inputs_0_1) channels last, ... ->
// (batch, inputs_0_1, 32), as in model.encoder.block.0.layer.0
static struct ggml_tensor * layer_self_attention_2(
        struct ggml_context * ctx, const struct t5_layer_self_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * block_0_4, struct ggml_tensor * block_0_2, struct ggml_tensor * block_0_3,
        struct ggml_tensor * block_0, struct ggml_tensor * embed_tokens) {
    struct ggml_tensor * cur = attention_2(ctx, &m->SelfAttention, x, block_0_4, block_0_2, block_0_3, block_0);
    cur = ggml_add(ctx, embed_tokens, cur);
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

// T5Block: (batch, 1, inputs_0_1, inputs_0_1), (1, 4, inputs_0_1, inputs_0_1) channels last, ... -> (batch, inputs_0_1,
// 32)
static struct ggml_tensor * block(
        struct ggml_context * ctx, const struct t5_block * m, struct ggml_tensor * part, struct ggml_tensor * block_0_4,
        struct ggml_tensor * block_0_2, struct ggml_tensor * block_0_3, struct ggml_tensor * x,
        struct ggml_tensor * embed_tokens) {
    struct ggml_tensor * cur = layer_self_attention_2(ctx, &m->layer_0, part, block_0_4, block_0_2, block_0_3, x,
            embed_tokens);
    cur = layer_ff(ctx, &m->layer_1, cur);
    return named(cur, m->name);
}

// T5Attention: (batch, inputs_0_1, 32), (batch, 1, inputs_0_1, inputs_0_1), ... -> (batch, inputs_0_1, 32), as in
// model.encoder.block.1.layer.0.SelfAttention
static struct ggml_tensor * attention_3(
        struct ggml_context * ctx, const struct t5_attention * m, struct ggml_tensor * x, struct ggml_tensor * x_2,
        struct ggml_tensor * range_2) {
    struct ggml_tensor * q = linear(ctx, &m->q, x);
    struct ggml_tensor * cur = NULL;
    if (m->has_reshape) {
        cur = x;
    } else {
        cur = x_2;
    }
    struct ggml_tensor * k = linear(ctx, &m->k, cur);
    if (m->has_reshape) {
        cur = x;
    } else {
        cur = x_2;
    }
    cur = linear(ctx, &m->v, cur);
    struct ggml_tensor * v = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_4d(ctx, k, 8, 4, k->ne[1], x->ne[2]);
    k = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, q, 8, 4, x->ne[1], x->ne[2]);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    struct ggml_tensor * scores = f32_sums(ggml_mul_mat(ctx, k, cur));
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), 0.0f);
    struct ggml_tensor * part = ggml_repeat_4d(ctx, cur, 4*x_2->ne[1]*ggml_nrows(x), 1, 1, 1);
    const int64_t n_cols = part->ne[0];
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), -3.4028235e+38f);
    cur = ggml_repeat_4d(ctx, cur, n_cols, 1, 1, 1);
    struct ggml_tensor * part_2 = NULL;
    if (m->has_reshape) {
        part_2 = cur;
        cur = ggml_reshape_2d(ctx, range_2, 4, ggml_nrows(range_2));
        cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
        cur = ggml_reshape_1d(ctx, cur, 4*cur->ne[0]);
        cur = ggml_repeat_4d(ctx, cur, n_cols, 1, 1, 1);
        cur = ggml_concat(ctx, part_2, cur, 1);
    } else {
        cur = ggml_concat(ctx, cur, part, 1);
    }
    struct ggml_tensor * rows = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    if (m->has_reshape) {
        cur = x_2;
    } else {
        cur = range_2;
    }
    cur = ggml_reshape_2d(ctx, cur, x->ne[1]*cur->ne[0], x->ne[2]);
    cur = ggml_repeat_4d(ctx, cur, 4*cur->ne[0], x->ne[2], 1, 1);
    cur = ggml_reshape_2d(ctx, cur, 1, n_cols);
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    cur = ggml_get_rows(ctx, ggml_reshape_3d(ctx, rows, 1, 2, n_cols), cur);
    part_2 = cur;
    cur = ggml_reshape_1d(ctx, cur, n_cols);
    cur = ggml_concat(ctx, part, cur, 1);
    rows = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_scale_bias(ctx, part_2, 1.0f, INFINITY);
    cur = ggml_abs(ctx, cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    part = ggml_scale_bias(ctx, cur, -1.0f, 1.0f);
    cur = ggml_abs(ctx, part_2);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 1.0f);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_mul(ctx, part, cur);
    cur = ggml_scale_bias(ctx, cur, -1.0f, 1.0f);
    cur = ggml_reshape_4d(ctx, cur, x_2->ne[1], x->ne[1], 4, x->ne[2]);
    cur = ggml_sum_rows(ctx, cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    part = cur;
    cur = ggml_reshape_2d(ctx, cur, 1, ggml_nrows(cur));
    cur = ggml_repeat_4d(ctx, cur, x_2->ne[1], cur->ne[1], 1, 1);
    cur = ggml_reshape_2d(ctx, cur, 1, ggml_nelements(cur));
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    cur = ggml_get_rows(ctx, ggml_reshape_3d(ctx, rows, 1, 2, rows->ne[1]), cur);
    cur = ggml_reshape_3d(ctx, cur, x_2->ne[1], x->ne[1], 4*x->ne[2]);
    cur = ggml_soft_max_ext(ctx, ggml_reshape_3d(ctx, scores, scores->ne[0], x->ne[1], cur->ne[2]), cur, 1.0f, 0.0f);
    cur = ggml_reshape_4d(ctx, cur, cur->ne[0], x->ne[1], 4, x->ne[2]);
    cur = f32_sums(ggml_mul_mat(ctx, ggml_reshape_4d(ctx, v, v->ne[0], 8, 4, x->ne[2]), cur));
    cur = ggml_mul(ctx, cur, part);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape(ctx, cur, x);
    cur = linear(ctx, &m->o, cur);
    return named(cur, m->name);
}

// T5LayerSelfAttention: (batch, inputs_0_1, 32), (batch, 1, inputs_0_1, inputs_0_1), ... -> (batch, inputs_0_1, 32), as
// in model.encoder.block.1.layer.0
static struct ggml_tensor * layer_self_attention_3(
        struct ggml_context * ctx, const struct t5_layer_self_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * range, struct ggml_tensor * block_0_4) {
    struct ggml_tensor * cur = layer_norm(ctx, &m->layer_norm, x);
    cur = attention_3(ctx, &m->SelfAttention, cur, range, block_0_4);
    cur = ggml_add(ctx, x, cur);
    return named(cur, m->name);
}

// T5Block: (batch, inputs_0_1, 32), (batch, 1, inputs_0_1, inputs_0_1), ... -> (batch, inputs_0_1, 32)
static struct ggml_tensor * block_2(
        struct ggml_context * ctx, const struct t5_block * m, struct ggml_tensor * x, struct ggml_tensor * part,
        struct ggml_tensor * block_0_4) {
    struct ggml_tensor * cur = layer_self_attention_3(ctx, &m->layer_0, x, part, block_0_4);
    cur = layer_ff(ctx, &m->layer_1, cur);
    return named(cur, m->name);
}

// T5Stack: (batch, inputs_0_1) -> (batch, inputs_0_1, 32)
static struct ggml_tensor * stack(struct ggml_context * ctx, const struct t5_stack * m, struct ggml_tensor * x) {
    struct ggml_tensor * embed_tokens = embedding(ctx, &m->embed_tokens, x);
    struct ggml_tensor * block_0 = NULL;
    struct ggml_tensor * block_0_2 = NULL;
    struct ggml_tensor * block_0_3 = NULL;
    struct ggml_tensor * block_0_4 = NULL;
    block_layer(ctx, &m->block_0[0], embed_tokens, &block_0, &block_0_2, &block_0_3, &block_0_4);
    struct ggml_tensor * cur = ggml_scale_bias(ctx, ggml_arange(ctx, 0, x->ne[0], 1), 1.0f, 1.0f);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_reshape_2d(ctx, cur, 1, x->ne[0]);
    struct ggml_tensor * part = ggml_repeat_4d(ctx, cur, x->ne[0], ggml_nelements(x), 1, 1);
    cur = ggml_reshape_4d(ctx, part, x->ne[0], x->ne[0], 1, x->ne[1]);
    cur = block(ctx, &m->block_0[1], cur, block_0_4, block_0_2, block_0_3, block_0, embed_tokens);
    for (int64_t i = 0; i < 2; i++) {
        cur = block_2(ctx, &m->block[i], cur, ggml_reshape_4d(ctx, part, part->ne[0], cur->ne[1], 1, cur->ne[2]),
                block_0_4);
    }
    cur = layer_norm(ctx, &m->final_layer_norm, cur);
    return named(cur, m->name);
}

// T5Attention: (batch, inputs_1_1, 32), (batch, inputs_0_1, 32) -> (batch, 4, inputs_1_1, 8) in the order (0, 2, 1, 3),
// (batch, 4, inputs_0_1, 8) in the order (0, 2, 1, 3), ...
static void attention_4(
        struct ggml_context * ctx, const struct t5_attention * m, struct ggml_tensor * layer_norm_2,
        struct ggml_tensor * x, struct ggml_tensor ** out_0, struct ggml_tensor ** out_1, struct ggml_tensor ** out_2) {
    struct ggml_tensor * q = linear(ctx, &m->q, layer_norm_2);
    struct ggml_tensor * k = linear(ctx, &m->k, x);
    struct ggml_tensor * v = linear(ctx, &m->v, x);
    struct ggml_tensor * cur = ggml_reshape_4d(ctx, q, 8, 4, layer_norm_2->ne[1], layer_norm_2->ne[2]);
    *out_0 = named(cur, m->name);
    cur = ggml_reshape_4d(ctx, k, 8, 4, k->ne[1], layer_norm_2->ne[2]);
    *out_1 = cur;
    cur = ggml_reshape_4d(ctx, v, 8, 4, v->ne[1], layer_norm_2->ne[2]);
    *out_2 = cur;
}

// T5LayerCrossAttention: (batch, inputs_1_1, 32), (batch, inputs_0_1, 32) -> (batch, 4, inputs_1_1, 8) in the order (0,
// 2, 1, 3), (batch, 4, inputs_0_1, 8) in the order (0, 2, 1, 3), ...
static void layer_cross_attention(
        struct ggml_context * ctx, const struct t5_layer_cross_attention * m, struct ggml_tensor * layer_0,
        struct ggml_tensor * x, struct ggml_tensor ** out_0, struct ggml_tensor ** out_1, struct ggml_tensor ** out_2) {
    struct ggml_tensor * layer_norm_2 = layer_norm(ctx, &m->layer_norm, layer_0);
    struct ggml_tensor * EncDecAttention = NULL;
    struct ggml_tensor * EncDecAttention_2 = NULL;
    struct ggml_tensor * EncDecAttention_3 = NULL;
    attention_4(ctx, &m->EncDecAttention, layer_norm_2, x, &EncDecAttention, &EncDecAttention_2, &EncDecAttention_3);
    *out_0 = named(EncDecAttention, m->name);
    *out_1 = EncDecAttention_2;
    *out_2 = EncDecAttention_3;
}

// T5Block: (batch, 1, inputs_1_1, inputs_1_1), (1, 4, inputs_1_1, inputs_1_1) channels last, ... -> (batch, inputs_1_1,
// 32), (batch, 4, inputs_1_1, 8) in the order (0, 2, 1, 3), ...
static void block_3(
        struct ggml_context * ctx, const struct t5_block * m, struct ggml_tensor * range,
        struct ggml_tensor * block_0_4, struct ggml_tensor * block_0_2, struct ggml_tensor * block_0_3,
        struct ggml_tensor * block_0, struct ggml_tensor * embed_tokens, struct ggml_tensor * x,
        struct ggml_tensor ** out_0, struct ggml_tensor ** out_1, struct ggml_tensor ** out_2,
        struct ggml_tensor ** out_3) {
    struct ggml_tensor * layer_0 = layer_self_attention_2(ctx, &m->layer_0, range, block_0_4, block_0_2, block_0_3,
            block_0, embed_tokens);
    struct ggml_tensor * layer_1_2 = NULL;
    struct ggml_tensor * layer_1_2_2 = NULL;
    struct ggml_tensor * layer_1_2_3 = NULL;
    layer_cross_attention(ctx, &m->layer_1_2, layer_0, x, &layer_1_2, &layer_1_2_2, &layer_1_2_3);
    *out_0 = named(layer_0, m->name);
    *out_1 = layer_1_2;
    *out_2 = layer_1_2_2;
    *out_3 = layer_1_2_3;
}

// T5Attention: (batch, 1, inputs_1_1, inputs_0_1), (batch, 4, inputs_1_1, 8) in the order (0, 2, 1, 3), ... -> (batch,
// inputs_1_1, 32)
static struct ggml_tensor * attention_5(
        struct ggml_context * ctx, const struct t5_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * block_0_4_2, struct ggml_tensor * block_0_2, struct ggml_tensor * block_0_3) {
    struct ggml_tensor * cur = ggml_reshape_3d(ctx, block_0_3, 32, x->ne[0], x->ne[3]);
    struct ggml_tensor * v = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    struct ggml_tensor * k = ggml_cont(ctx, ggml_permute(ctx, block_0_2, 0, 2, 1, 3));
    cur = ggml_cont(ctx, ggml_permute(ctx, block_0_4_2, 0, 2, 1, 3));
    struct ggml_tensor * scores = f32_sums(ggml_mul_mat(ctx, k, cur));
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), 0.0f);
    struct ggml_tensor * part = ggml_repeat_4d(ctx, cur, 4*ggml_nelements(x), 1, 1, 1);
    cur = ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), -3.4028235e+38f);
    cur = ggml_repeat_4d(ctx, cur, 4*ggml_nelements(x), 1, 1, 1);
    cur = ggml_concat(ctx, cur, part, 1);
    struct ggml_tensor * rows = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_2d(ctx, x, x->ne[0]*x->ne[1], x->ne[3]);
    cur = ggml_repeat_4d(ctx, cur, 4*cur->ne[0], x->ne[3], 1, 1);
    cur = ggml_reshape_2d(ctx, cur, 1, ggml_nelements(cur));
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    cur = ggml_get_rows(ctx, ggml_reshape_3d(ctx, rows, 1, 2, rows->ne[1]), cur);
    struct ggml_tensor * part_2 = cur;
    cur = ggml_reshape_1d(ctx, cur, cur->ne[2]);
    cur = ggml_concat(ctx, part, cur, 1);
    rows = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_scale_bias(ctx, part_2, 1.0f, INFINITY);
    cur = ggml_abs(ctx, cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    part = ggml_scale_bias(ctx, cur, -1.0f, 1.0f);
    cur = ggml_abs(ctx, part_2);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 1.0f);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_mul(ctx, part, cur);
    cur = ggml_scale_bias(ctx, cur, -1.0f, 1.0f);
    cur = ggml_reshape_4d(ctx, cur, x->ne[0], x->ne[1], 4, x->ne[3]);
    cur = ggml_sum_rows(ctx, cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    part = cur;
    cur = ggml_reshape_2d(ctx, cur, 1, ggml_nrows(cur));
    cur = ggml_repeat_4d(ctx, cur, x->ne[0], cur->ne[1], 1, 1);
    cur = ggml_reshape_2d(ctx, cur, 1, ggml_nelements(cur));
    cur = ggml_cast(ctx, cur, GGML_TYPE_I32);
    cur = ggml_get_rows(ctx, ggml_reshape_3d(ctx, rows, 1, 2, rows->ne[1]), cur);
    cur = ggml_reshape_3d(ctx, cur, x->ne[0], x->ne[1], 4*x->ne[3]);
    cur = ggml_soft_max_ext(ctx, ggml_reshape_3d(ctx, scores, x->ne[0], x->ne[1], cur->ne[2]), cur, 1.0f, 0.0f);
    cur = ggml_reshape_4d(ctx, cur, x->ne[0], x->ne[1], 4, x->ne[3]);
    cur = f32_sums(ggml_mul_mat(ctx, ggml_reshape_4d(ctx, v, x->ne[0], 8, 4, x->ne[3]), cur));
    cur = ggml_mul(ctx, cur, part);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_3d(ctx, cur, 32, x->ne[1], x->ne[3]);
    cur = linear(ctx, &m->o, cur);
    return named(cur, m->name);
}

// T5LayerCrossAttention: (batch, 1, inputs_1_1, inputs_0_1), (batch, 4, inputs_1_1, 8) in the order (0, 2, 1, 3), ...
// -> (batch, inputs_1_1, 32)
static struct ggml_tensor * layer_cross_attention_2(
        struct ggml_context * ctx, const struct t5_layer_cross_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * block_0_4_2, struct ggml_tensor * block_0_2, struct ggml_tensor * block_0_3,
        struct ggml_tensor * x_2) {
    struct ggml_tensor * cur = attention_5(ctx, &m->EncDecAttention, x, block_0_4_2, block_0_2, block_0_3);
    cur = ggml_add(ctx, x_2, cur);
    return named(cur, m->name);
}

// T5Block: (batch, 1, inputs_1_1, inputs_0_1), (batch, 4, inputs_1_1, 8) in the order (0, 2, 1, 3), ... -> (batch,
// inputs_1_1, 32)
static struct ggml_tensor * block_4(
        struct ggml_context * ctx, const struct t5_block * m, struct ggml_tensor * range_2,
        struct ggml_tensor * block_0_4_2, struct ggml_tensor * block_0_2, struct ggml_tensor * block_0_3,
        struct ggml_tensor * x) {
    struct ggml_tensor * cur = layer_cross_attention_2(ctx, &m->layer_1_2, range_2, block_0_4_2, block_0_2, block_0_3,
            x);
    cur = layer_ff(ctx, &m->layer_2, cur);
    return named(cur, m->name);
}

// T5LayerCrossAttention: (batch, inputs_1_1, 32), (batch, inputs_0_1, 32), ... -> (batch, inputs_1_1, 32)
static struct ggml_tensor * layer_cross_attention_3(
        struct ggml_context * ctx, const struct t5_layer_cross_attention * m, struct ggml_tensor * x,
        struct ggml_tensor * x_2, struct ggml_tensor * range_2) {
    struct ggml_tensor * cur = layer_norm(ctx, &m->layer_norm, x);
    cur = attention_3(ctx, &m->EncDecAttention, cur, x_2, range_2);
    cur = ggml_add(ctx, x, cur);
    return named(cur, m->name);
}

// T5Block: (batch, inputs_1_1, 32), (batch, 1, inputs_1_1, inputs_1_1), ... -> (batch, inputs_1_1, 32)
static struct ggml_tensor * block_5(
        struct ggml_context * ctx, const struct t5_block * m, struct ggml_tensor * x, struct ggml_tensor * range,
        struct ggml_tensor * block_0_4, struct ggml_tensor * x_2, struct ggml_tensor * range_2) {
    struct ggml_tensor * cur = layer_self_attention_3(ctx, &m->layer_0, x, range, block_0_4);
    cur = layer_cross_attention_3(ctx, &m->layer_1_2, cur, x_2, range_2);
    cur = layer_ff(ctx, &m->layer_2, cur);
    return named(cur, m->name);
}

// T5Stack: (batch, inputs_1_1), (batch, inputs_0_1, 32) -> (batch, inputs_1_1, 32)
static struct ggml_tensor * stack_add(
        struct ggml_context * ctx, const struct t5_stack * m, struct ggml_tensor * inputs_1, struct ggml_tensor * x) {
    struct ggml_tensor * embed_tokens = embedding(ctx, &m->embed_tokens, inputs_1);
    struct ggml_tensor * block_0 = NULL;
    struct ggml_tensor * block_0_2 = NULL;
    struct ggml_tensor * block_0_3 = NULL;
    struct ggml_tensor * block_0_4 = NULL;
    block_layer(ctx, &m->block_0[0], embed_tokens, &block_0, &block_0_2, &block_0_3, &block_0_4);
    struct ggml_tensor * cur = ggml_arange(ctx, 0, inputs_1->ne[0], 1);
    struct ggml_tensor * range = cur;
    cur = ggml_scale(ctx, cur, -1.0f);
    struct ggml_tensor * range_2 = ggml_repeat_4d(ctx, cur, inputs_1->ne[0]*inputs_1->ne[0], 1, 1, 1);
    cur = ggml_scale_bias(ctx, range, 1.0f, 1.0f);
    struct ggml_tensor * residual = cur;
    cur = ggml_reshape_2d(ctx, cur, 1, inputs_1->ne[0]);
    cur = ggml_add(ctx, ggml_reshape_2d(ctx, range_2, inputs_1->ne[0], inputs_1->ne[0]), cur);
    cur = ggml_sgn(ctx, cur);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_reshape_1d(ctx, cur, ggml_nelements(cur));
    range = ggml_repeat_4d(ctx, cur, inputs_1->ne[1]*cur->ne[0], 1, 1, 1);
    struct ggml_tensor * block_0_4_2 = NULL;
    block_3(ctx, &m->block_0[1], ggml_reshape_4d(ctx, range, inputs_1->ne[0], inputs_1->ne[0], 1, inputs_1->ne[1]),
            block_0_4, block_0_2, block_0_3, block_0, embed_tokens, x, &block_0, &block_0_4_2, &block_0_2, &block_0_3);
    cur = ggml_sgn(ctx, residual);
    cur = ggml_relu(ctx, cur); // Vulkan's ggml_step may give 1 at 0
    cur = ggml_reshape_2d(ctx, cur, 1, inputs_1->ne[0]);
    range_2 = ggml_repeat_4d(ctx, cur, x->ne[1], ggml_nelements(inputs_1), 1, 1);
    cur = ggml_reshape_4d(ctx, range_2, range_2->ne[0], inputs_1->ne[0], 1, inputs_1->ne[1]);
    cur = block_4(ctx, &m->block_0[2], cur, block_0_4_2, block_0_2, block_0_3, block_0);
    for (int64_t i = 0; i < 2; i++) {
        cur = block_5(ctx, &m->block[i], cur, ggml_reshape_4d(ctx, range, cur->ne[1], cur->ne[1], 1, cur->ne[2]),
                block_0_4, x, ggml_reshape_4d(ctx, range_2, range_2->ne[0], cur->ne[1], 1, cur->ne[2]));
    }
    cur = layer_norm(ctx, &m->final_layer_norm, cur);
    return named(cur, m->name);
}

// T5ForConditionalGeneration: (batch, inputs_0_1), (batch, inputs_1_1) -> (batch, inputs_1_1, 100)
static struct ggml_tensor * for_conditional_generation(
        struct ggml_context * ctx, const struct t5_for_conditional_generation * m, struct ggml_tensor * x,
        struct ggml_tensor * inputs_1) {
    struct ggml_tensor * cur = stack(ctx, &m->encoder, x);
    cur = stack_add(ctx, &m->decoder, inputs_1, cur);
    cur = ggml_scale(ctx, cur, 0.17677669f);
    cur = linear(ctx, &m->lm_head, cur);
    return named(cur, m->name);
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
    REQUIRE(batch*inputs_1_1*inputs_1_1 <= 268435455, batch, inputs_1_1);
    REQUIRE(batch*inputs_0_1*inputs_0_1 <= 268435455, batch, inputs_0_1);
    REQUIRE(batch*inputs_0_1*inputs_1_1 <= 268435455, batch, inputs_0_1, inputs_1_1);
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

static void bind_embedding(
        struct binder b, struct t5_embedding * m, int64_t embedding_dim, int64_t num_embeddings, bool has_cast) {
    stored_name(m->name, b.path);
    m->has_cast = has_cast;
    m->weight = weight(b, "weight", ANY_TYPE, embedding_dim, num_embeddings, 1, 1);
}

static void bind_layer_norm(struct binder b, struct t5_layer_norm * m) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", GGML_TYPE_F32, 32, 1, 1, 1);
}

static void bind_linear(struct binder b, struct t5_linear * m, int64_t in_features, int64_t out_features) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, in_features, out_features, 1, 1);
}

static void bind_attention(
        struct binder b, struct t5_attention * m, bool has_reshape, bool has_q, bool has_relative_attention_bias,
        bool has_o) {
    stored_name(m->name, b.path);
    m->has_reshape = has_reshape;
    if (has_q) {
        bind_linear(child(b, "q"), &m->q, 32, 32);
    }
    if (has_q) {
        bind_linear(child(b, "k"), &m->k, 32, 32);
    }
    if (has_q) {
        bind_linear(child(b, "v"), &m->v, 32, 32);
    }
    if (has_relative_attention_bias) {
        bind_embedding(child(b, "relative_attention_bias"), &m->relative_attention_bias, 4, 32, true);
    }
    if (has_o) {
        bind_linear(child(b, "o"), &m->o, 32, 32);
    }
}

static void bind_layer_self_attention(
        struct binder b, struct t5_layer_self_attention * m, bool has_SelfAttention, bool has_layer_norm,
        bool has_relative_attention_bias, bool has_o) {
    stored_name(m->name, b.path);
    m->has_SelfAttention = has_SelfAttention;
    if (has_layer_norm) {
        bind_layer_norm(child(b, "layer_norm"), &m->layer_norm);
    }
    bind_attention(child(b, "SelfAttention"), &m->SelfAttention, true, has_layer_norm, has_relative_attention_bias,
            has_o);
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

static void bind_layer_cross_attention(
        struct binder b, struct t5_layer_cross_attention * m, bool has_layer_norm, bool has_o) {
    stored_name(m->name, b.path);
    if (has_layer_norm) {
        bind_layer_norm(child(b, "layer_norm"), &m->layer_norm);
    }
    bind_attention(child(b, "EncDecAttention"), &m->EncDecAttention, false, has_layer_norm, false, has_o);
}

static void bind_block(
        struct binder b, struct t5_block * m, int64_t n_layer, bool has_SelfAttention, bool has_layer_norm,
        bool has_layer_0, bool has_layer_1, bool has_o, bool has_layer_1_2, bool has_layer_2) {
    stored_name(m->name, b.path);
    for (int64_t i = 0; i < n_layer; i++) {
        bind_layer_self_attention(item(b, "layer", i), &m->layer[i], has_SelfAttention, true, true, false);
    }
    if (has_layer_0) {
        bind_layer_self_attention(child(b, "layer.0"), &m->layer_0, 0, has_layer_norm, false, true);
    }
    if (has_layer_1) {
        bind_layer_ff(child(b, "layer.1"), &m->layer_1);
    }
    if (has_layer_1_2) {
        bind_layer_cross_attention(child(b, "layer.1"), &m->layer_1_2, has_layer_0, has_o);
    }
    if (has_layer_2) {
        bind_layer_ff(child(b, "layer.2"), &m->layer_2);
    }
}

static void bind_stack(
        struct binder b, struct t5_stack * m, int64_t n_block_0, bool has_SelfAttention, bool has_layer_1_2) {
    stored_name(m->name, b.path);
    bind_embedding(child(b, "embed_tokens"), &m->embed_tokens, 32, 100, false);
    const bool has_layer_2_at[] = { false, false, true };
    for (int64_t i = 0; i < n_block_0; i++) {
        bind_block(child(b, "block.0"), &m->block_0[i], i == 0 ? 1 : 0, has_SelfAttention, false, i % 2 != 0, i == 0
                ? false : has_SelfAttention, i % 2 == 0, i == 0 ? false : has_layer_1_2, has_layer_2_at[i]);
    }
    for (int64_t i = 0; i < 2; i++) {
        bind_block(item(b, "block", i + 1), &m->block[i], 0, 0, true, true, has_SelfAttention, true, has_layer_1_2,
                has_layer_1_2);
    }
    bind_layer_norm(child(b, "final_layer_norm"), &m->final_layer_norm);
}

static void bind_for_conditional_generation(struct binder b, struct t5_for_conditional_generation * m) {
    stored_name(m->name, b.path);
    bind_stack(child(b, "encoder"), &m->encoder, 2, true, false);
    bind_stack(child(b, "decoder"), &m->decoder, 3, false, true);
    bind_linear(child(b, "lm_head"), &m->lm_head, 32, 100);
}

bool t5_bind(struct t5 * m, t5_get_tensor get, void * user) {
    memset(m, 0, sizeof(*m));
    const struct binder b = { m, get, user, "" };
    bind_for_conditional_generation(child(b, "model"), &m->model);
    return !*m->error;
}
