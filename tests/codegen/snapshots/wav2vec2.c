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

// Unless the mean is subtracted first, ggml_norm gives NaN on a constant row on CUDA and Vulkan.
static struct ggml_tensor * safe_norm(struct ggml_context * ctx, struct ggml_tensor * x, float eps) {
    return ggml_norm(ctx, ggml_sub(ctx, x, ggml_mean(ctx, x)), eps);
}

// The elements under each window of [width, height, channels, batch]. ggml_im2col reads only its kernel's shape, and
// on Vulkan aborts if that is a quantized weight, so it gets a stand-in.
static struct ggml_tensor * planar_windows(
        struct ggml_context * ctx, struct ggml_tensor * x, int kernel_w, int stride_w, int padding_w) {
    const int kernel_h = 1, stride_h = 1, padding_h = 0, dilation_w = 1, dilation_h = 1;
    struct ggml_tensor * kernel = ggml_arange(ctx, 0, kernel_w*kernel_h*x->ne[2], 1);
    kernel = ggml_reshape_3d(ctx, kernel, kernel_w, kernel_h, x->ne[2]);
    return ggml_im2col(ctx, kernel, x, stride_w, stride_h, padding_w, padding_h, dilation_w, dilation_h, true, GGML_TYPE_F32);
}

//
// modules
//

// Conv1d: (batch, 1, inputs_0_1) -> (batch, 16, inputs_0_1//5 - 1) channels last, as in
// model.feature_extractor.conv_layers.0.conv
static struct ggml_tensor * conv1d(
        struct ggml_context * ctx, const struct wav2vec2_conv1d * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_4d(ctx, x, x->ne[0], 1, x->ne[1], x->ne[2]);
    cur = planar_windows(ctx, cur, m->kernel_size, m->stride, 0);
    const int64_t width = cur->ne[1];
    cur = ggml_reshape_2d(ctx, cur, cur->ne[0], ggml_nrows(cur));
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_reshape_3d(ctx, cur, 16, width, x->ne[2]);
    return named(cur, m->name);
}

// GroupNorm: (batch, 16, inputs_0_1//5 - 1) channels last -> (batch, 16, inputs_0_1//5 - 1)
static struct ggml_tensor * group_norm(
        struct ggml_context * ctx, const struct wav2vec2_group_norm * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_cont(ctx, ggml_permute(ctx, x, 1, 0, 2, 3));
    cur = safe_norm(ctx, cur, 1e-05f);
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

// Wav2Vec2NoLayerNormConvLayer: (batch, 16, inputs_0_1//5 - 1) -> (batch, 16, inputs_0_1//10 - 1) channels last
static struct ggml_tensor * wav2_vec2_no_layer_norm_conv_layer(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_no_layer_norm_conv_layer * m,
        struct ggml_tensor * x) {
    struct ggml_tensor * cur = conv1d(ctx, &m->conv, x);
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
    struct ggml_tensor * cur = safe_norm(ctx, x, 1e-05f);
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
    cur = ggml_reshape_4d(ctx, cur, x->ne[1], 1, 16, 2*x->ne[2]);
    cur = planar_windows(ctx, cur, 8, 1, 4);
    cur = ggml_reshape_3d(ctx, cur, 128*cur->ne[1], 2, x->ne[2]);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_3d(ctx, cur, 128, ggml_nelements(cur)/256, 2);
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

// Wav2Vec2Attention: (batch, inputs_0_1//10 - 1, 32) -> (batch, inputs_0_1//10 - 1, 32)
static struct ggml_tensor * wav2_vec2_attention(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_attention * m, struct ggml_tensor * x) {
    struct ggml_tensor * q = linear(ctx, &m->q_proj, x);
    struct ggml_tensor * k = linear(ctx, &m->k_proj, x);
    struct ggml_tensor * cur = linear(ctx, &m->v_proj, x);
    struct ggml_tensor * v = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    k = ggml_cont(ctx, ggml_permute(ctx, ggml_reshape_4d(ctx, k, 16, 2, x->ne[1], x->ne[2]), 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, q, 16, 2, x->ne[1], x->ne[2]);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = f32_sums(ggml_mul_mat(ctx, k, cur));
    cur = ggml_reshape_2d(ctx, cur, x->ne[1], ggml_nrows(cur));
    cur = ggml_soft_max_ext(ctx, cur, NULL, 0.25f, 0.0f);
    cur = ggml_reshape_4d(ctx, cur, x->ne[1], x->ne[1], 2, x->ne[2]);
    cur = f32_sums(ggml_mul_mat(ctx, ggml_reshape_4d(ctx, v, x->ne[1], 16, 2, x->ne[2]), cur));
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape(ctx, cur, x);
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

// Wav2Vec2EncoderLayer: (batch, inputs_0_1//10 - 1, 32) -> (batch, inputs_0_1//10 - 1, 32)
static struct ggml_tensor * wav2_vec2_encoder_layer(
        struct ggml_context * ctx, const struct wav2vec2_wav2_vec2_encoder_layer * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = wav2_vec2_attention(ctx, &m->attention, x);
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
    cur = layer_norm(ctx, &m->layer_norm, cur);
    for (int64_t i = 0; i < 2; i++) {
        cur = wav2_vec2_encoder_layer(ctx, &m->layers[i], cur);
    }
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
    REQUIRE(batch*(inputs_0_1/5) - batch <= 134217727, batch, inputs_0_1);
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

static void bind_conv1d(
        struct binder b, struct wav2vec2_conv1d * m, int64_t stride, int64_t kernel_size, int64_t in_channels) {
    stored_name(m->name, b.path);
    m->stride = stride;
    m->kernel_size = kernel_size;
    m->weight = weight(b, "weight", ANY_TYPE, kernel_size*in_channels, 16, 1, 1);
}

static void bind_group_norm(struct binder b, struct wav2vec2_group_norm * m) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", GGML_TYPE_F32, 1, 16, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, 1, 16, 1, 1);
}

static void bind_wav2_vec2_group_norm_conv_layer(struct binder b, struct wav2vec2_wav2_vec2_group_norm_conv_layer * m) {
    stored_name(m->name, b.path);
    bind_conv1d(child(b, "conv"), &m->conv, 5, 10, 1);
    bind_group_norm(child(b, "layer_norm"), &m->layer_norm);
}

static void bind_wav2_vec2_no_layer_norm_conv_layer(
        struct binder b, struct wav2vec2_wav2_vec2_no_layer_norm_conv_layer * m) {
    stored_name(m->name, b.path);
    bind_conv1d(child(b, "conv"), &m->conv, 2, 3, 16);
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

static void bind_wav2_vec2_attention(struct binder b, struct wav2vec2_wav2_vec2_attention * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "q_proj"), &m->q_proj, 32, 32);
    bind_linear(child(b, "k_proj"), &m->k_proj, 32, 32);
    bind_linear(child(b, "v_proj"), &m->v_proj, 32, 32);
    bind_linear(child(b, "out_proj"), &m->out_proj, 32, 32);
}

static void bind_wav2_vec2_feed_forward(struct binder b, struct wav2vec2_wav2_vec2_feed_forward * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "intermediate_dense"), &m->intermediate_dense, 32, 64);
    bind_linear(child(b, "output_dense"), &m->output_dense, 64, 32);
}

static void bind_wav2_vec2_encoder_layer(struct binder b, struct wav2vec2_wav2_vec2_encoder_layer * m) {
    stored_name(m->name, b.path);
    bind_wav2_vec2_attention(child(b, "attention"), &m->attention);
    bind_layer_norm(child(b, "layer_norm"), &m->layer_norm, 32);
    bind_wav2_vec2_feed_forward(child(b, "feed_forward"), &m->feed_forward);
    bind_layer_norm(child(b, "final_layer_norm"), &m->final_layer_norm, 32);
}

static void bind_wav2_vec2_encoder(struct binder b, struct wav2vec2_wav2_vec2_encoder * m) {
    stored_name(m->name, b.path);
    bind_wav2_vec2_positional_conv_embedding(child(b, "pos_conv_embed"), &m->pos_conv_embed);
    bind_layer_norm(child(b, "layer_norm"), &m->layer_norm, 32);
    for (int64_t i = 0; i < 2; i++) {
        bind_wav2_vec2_encoder_layer(item(b, "layers", i), &m->layers[i]);
    }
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
