#include "swin.h"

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

//
// modules
//

// Conv2d: (2, 3, 32, 32) -> (2, 16, 16, 16) channels last
static struct ggml_tensor * conv2d(struct ggml_context * ctx, const struct swin_conv2d * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_4d(ctx, x, 2, 16, 96, 2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, cur, 4, 16, 48, 2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_2d(ctx, cur, 12, 512);
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_add(ctx, cur, m->bias);
    cur = ggml_reshape_4d(ctx, cur, 16, 16, 16, 2);
    return named(cur, m->name);
}

// LayerNorm: (2, 16, 16, 16) -> (2, 16, 16, 16), as in patch_embed.norm
static struct ggml_tensor * layer_norm(
        struct ggml_context * ctx, const struct swin_layer_norm * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = safe_norm(ctx, x, 1e-05f);
    cur = ggml_mul(ctx, cur, m->weight);
    cur = ggml_add(ctx, cur, m->bias);
    return named(cur, m->name);
}

// PatchEmbed: (2, 3, 32, 32) -> (2, 16, 16, 16)
static struct ggml_tensor * patch_embed(
        struct ggml_context * ctx, const struct swin_patch_embed * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = conv2d(ctx, &m->proj, x);
    cur = layer_norm(ctx, &m->norm, cur);
    return named(cur, m->name);
}

// Linear: (32, 16, 16) -> (32, 16, 48), as in layers.0.blocks.0.attn.qkv
static struct ggml_tensor * linear(struct ggml_context * ctx, const struct swin_linear * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_2d(ctx, x, x->ne[0], ggml_nrows(x));
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    if (m->bias) {
        cur = ggml_add(ctx, cur, m->bias);
    }
    cur = ggml_reshape_4d(ctx, cur, cur->ne[0], x->ne[1], x->ne[2], x->ne[3]);
    return named(cur, m->name);
}

// Softmax: (32, 2, 16, 16) -> (32, 2, 16, 16), as in layers.0.blocks.0.attn.softmax
static struct ggml_tensor * softmax(struct ggml_context * ctx, const struct swin_softmax * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_soft_max_ext(ctx, x, m->relative_position_bias_table, 1.0f, 0.0f);
    return named(cur, m->name);
}

// Softmax: (2, 16, 2, 16, 16) -> (32, 2, 16, 16), as in layers.0.blocks.1.attn.softmax
static struct ggml_tensor * softmax_2(
        struct ggml_context * ctx, const struct swin_softmax * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_soft_max_ext(ctx, x, m->attn_mask, 1.0f, 0.0f);
    cur = ggml_scale_bias(ctx, cur, 1.0f, 1e-30f);
    return named(cur, m->name);
}

// WindowAttention: (32, 16, 16) -> (32, 16, 16), as in layers.0.blocks.0.attn
static struct ggml_tensor * window_attention(
        struct ggml_context * ctx, const struct swin_window_attention * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = linear(ctx, &m->qkv, x);
    struct ggml_tensor * qkv = cur;
    struct ggml_tensor * part = ggml_cont(ctx, ggml_view_4d(ctx, cur, 8, 16, m->num_heads, x->ne[2], cur->nb[1],
            8*sizeof(float), cur->nb[2], x->ne[0]*sizeof(float)));
    cur = ggml_cont(ctx, ggml_view_4d(ctx, qkv, 8, 16, m->num_heads, x->ne[2], qkv->nb[1], 8*sizeof(float), qkv->nb[2],
            0));
    cur = ggml_scale(ctx, cur, 0.35355338f);
    cur = f32_sums(ggml_mul_mat(ctx, part, cur));
    if (!m->relative_position_bias_table) {
        cur = softmax(ctx, &m->softmax, cur);
    } else {
        cur = ggml_add(ctx, cur, m->relative_position_bias_table);
        cur = softmax_2(ctx, &m->softmax, cur);
    }
    struct ggml_tensor * attn = cur;
    cur = ggml_view_3d(ctx, qkv, x->ne[0], 16, x->ne[2], qkv->nb[1], qkv->nb[2], 2*x->ne[0]*sizeof(float));
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_4d(ctx, cur, 16, 8, m->num_heads, x->ne[2]);
    cur = f32_sums(ggml_mul_mat(ctx, cur, attn));
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape(ctx, cur, x);
    cur = linear(ctx, &m->proj, cur);
    return named(cur, m->name);
}

// Mlp: (2, 256, 16) -> (2, 256, 16), as in layers.0.blocks.0.mlp
static struct ggml_tensor * mlp(struct ggml_context * ctx, const struct swin_mlp * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = linear(ctx, &m->fc1, x);
    cur = ggml_gelu_erf(ctx, cur);
    cur = linear(ctx, &m->fc2, cur);
    return named(cur, m->name);
}

// SwinTransformerBlock: (2, 16, 16, 16) -> (2, 16, 16, 16), as in layers.0.blocks.0
static struct ggml_tensor * transformer_block(
        struct ggml_context * ctx, const struct swin_transformer_block * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = layer_norm(ctx, &m->norm1, x);
    if (m->target_shift_size != 0) {
        cur = ggml_roll(ctx, cur, 0, -2, -2, 0);
    }
    cur = ggml_reshape_4d(ctx, cur, 4*x->ne[0], x->ne[1]/4, 4, x->ne[2]/2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_3d(ctx, cur, x->ne[0], 16, ggml_nrows(cur)/4);
    cur = window_attention(ctx, &m->attn, cur);
    cur = ggml_reshape_4d(ctx, cur, 4*x->ne[0], 4, x->ne[2]/4, x->ne[2]/2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    if (m->target_shift_size != 0) {
        cur = ggml_reshape(ctx, cur, x);
        cur = ggml_roll(ctx, cur, 0, 2, 2, 0);
    }
    cur = ggml_reshape(ctx, cur, x);
    cur = ggml_add(ctx, x, cur);
    struct ggml_tensor * residual = cur;
    cur = ggml_reshape_3d(ctx, cur, x->ne[0], ggml_nrows(x)/2, 2);
    cur = layer_norm(ctx, &m->norm2, cur);
    cur = mlp(ctx, &m->mlp, cur);
    cur = ggml_reshape(ctx, cur, x);
    cur = ggml_add(ctx, residual, cur);
    return named(cur, m->name);
}

// PatchMerging: (2, 16, 16, 16) -> (2, 8, 8, 32)
static struct ggml_tensor * patch_merging(
        struct ggml_context * ctx, const struct swin_patch_merging * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_4d(ctx, x, 16, 16, 2, 16);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    cur = ggml_reshape_4d(ctx, cur, 64, 8, 8, 2);
    cur = layer_norm(ctx, &m->norm, cur);
    cur = linear(ctx, &m->reduction, cur);
    return named(cur, m->name);
}

// SwinTransformerStage: (2, 16, 16, 16) -> (2, 16, 16, 16), as in layers.0
static struct ggml_tensor * transformer_stage(
        struct ggml_context * ctx, const struct swin_transformer_stage * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = x;
    if (m->has_downsample) {
        cur = patch_merging(ctx, &m->downsample, cur);
    }
    for (int64_t i = 0; i < 2; i++) {
        cur = transformer_block(ctx, &m->blocks[i], cur);
    }
    return named(cur, m->name);
}

// ClassifierHead: (2, 8, 8, 32) -> (2, 10)
static struct ggml_tensor * classifier_head(
        struct ggml_context * ctx, const struct swin_classifier_head * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_3d(ctx, x, 32, 64, 2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_2d(ctx, cur, 64, 64);
    cur = ggml_mean(ctx, cur);
    cur = ggml_reshape_2d(ctx, cur, 32, 2);
    cur = linear(ctx, &m->fc, cur);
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

bool swin_check(struct ggml_tensor * const inputs[], char error[256]) {
    if (!has_type(error, inputs, 0, GGML_TYPE_F32)) {
        return false;
    }
    REQUIRE(inputs[0]->ne[3] == 2, inputs[0]->ne[3]);
    REQUIRE(inputs[0]->ne[2] == 3, inputs[0]->ne[2]);
    REQUIRE(inputs[0]->ne[1] == 32, inputs[0]->ne[1]);
    REQUIRE(inputs[0]->ne[0] == 32, inputs[0]->ne[0]);
    return true;
}

bool swin_fits(struct ggml_tensor * const inputs[]) {
    char error[256];
    return swin_check(inputs, error);
}

void swin_build(
        struct ggml_context * ctx, const struct swin * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]) {
    GGML_ASSERT(swin_fits(inputs));
    struct ggml_tensor * x = dense(ctx, inputs[0]);

    struct ggml_tensor * cur = patch_embed(ctx, &m->patch_embed, x);
    for (int64_t i = 0; i < 2; i++) {
        cur = transformer_stage(ctx, &m->layers[i], cur);
    }
    cur = layer_norm(ctx, &m->norm, cur);
    cur = classifier_head(ctx, &m->head, cur);
    outputs[0] = cur;
}

//
// weights
//

// Where in the model the weights that are asked for lie.
struct binder {
    struct swin * model;
    swin_get_tensor get;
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
        { "layers.0.blocks.0.attn.softmax.relative_position_bias_table.changed",
                "layers.0.blocks.0.attn.relative_position_bias_table.changed" },
        { "layers.1.blocks.0.attn.softmax.relative_position_bias_table.changed",
                "layers.1.blocks.0.attn.relative_position_bias_table.changed" },
        { "layers.0.blocks.1.attn.softmax.attn_mask", "layers.0.blocks.1.attn.attn_mask" },
        { "layers.1.blocks.1.attn.softmax.attn_mask", "layers.1.blocks.1.attn.attn_mask" },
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

static void bind_conv2d(struct binder b, struct swin_conv2d * m) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, 12, 16, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, 16, 1, 1, 1);
}

static void bind_layer_norm(struct binder b, struct swin_layer_norm * m, int64_t normalized_shape) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", GGML_TYPE_F32, normalized_shape, 1, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, normalized_shape, 1, 1, 1);
}

static void bind_patch_embed(struct binder b, struct swin_patch_embed * m) {
    stored_name(m->name, b.path);
    bind_conv2d(child(b, "proj"), &m->proj);
    bind_layer_norm(child(b, "norm"), &m->norm, 16);
}

static void bind_linear(
        struct binder b, struct swin_linear * m, int64_t in_features, int64_t out_features, bool has_bias) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, in_features, out_features, 1, 1);
    if (has_bias) {
        m->bias = weight(b, "bias", GGML_TYPE_F32, out_features, 1, 1, 1);
    }
}

static void bind_softmax(
        struct binder b, struct swin_softmax * m, int64_t n_planes, int64_t n_outer,
        bool has_relative_position_bias_table, bool has_attn_mask) {
    stored_name(m->name, b.path);
    if (has_relative_position_bias_table) {
        m->relative_position_bias_table = weight(b, "relative_position_bias_table.changed", GGML_TYPE_F32, 16, 16,
                n_planes, 1);
    }
    if (has_attn_mask) {
        m->attn_mask = weight(b, "attn_mask", GGML_TYPE_F32, 16, 16, 1, n_outer);
    }
}

static void bind_window_attention(
        struct binder b, struct swin_window_attention * m, int64_t num_heads, int64_t n_outer,
        bool has_relative_position_bias_table, bool has_relative_position_bias_table_2) {
    stored_name(m->name, b.path);
    m->num_heads = num_heads;
    if (has_relative_position_bias_table) {
        m->relative_position_bias_table = weight(b, "relative_position_bias_table.changed", GGML_TYPE_F32, 16, 16,
                num_heads, 1);
    }
    bind_linear(child(b, "qkv"), &m->qkv, 8*num_heads, 24*num_heads, true);
    bind_softmax(child(b, "softmax"), &m->softmax, num_heads, n_outer, has_relative_position_bias_table_2,
            has_relative_position_bias_table);
    bind_linear(child(b, "proj"), &m->proj, 8*num_heads, 8*num_heads, true);
}

static void bind_mlp(struct binder b, struct swin_mlp * m, int64_t in_features) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "fc1"), &m->fc1, in_features, 4*in_features, true);
    bind_linear(child(b, "fc2"), &m->fc2, 4*in_features, in_features, true);
}

static void bind_transformer_block(
        struct binder b, struct swin_transformer_block * m, int64_t target_shift_size, int64_t dim,
        int64_t input_resolution, bool has_relative_position_bias_table, bool has_relative_position_bias_table_2) {
    stored_name(m->name, b.path);
    m->target_shift_size = target_shift_size;
    bind_layer_norm(child(b, "norm1"), &m->norm1, dim);
    bind_window_attention(child(b, "attn"), &m->attn, dim/8, input_resolution*input_resolution/16,
            has_relative_position_bias_table, has_relative_position_bias_table_2);
    bind_layer_norm(child(b, "norm2"), &m->norm2, dim);
    bind_mlp(child(b, "mlp"), &m->mlp, dim);
}

static void bind_patch_merging(struct binder b, struct swin_patch_merging * m) {
    stored_name(m->name, b.path);
    bind_layer_norm(child(b, "norm"), &m->norm, 64);
    bind_linear(child(b, "reduction"), &m->reduction, 64, 32, false);
}

static void bind_transformer_stage(
        struct binder b, struct swin_transformer_stage * m, int64_t output_resolution, int64_t dim,
        bool has_downsample) {
    stored_name(m->name, b.path);
    m->has_downsample = has_downsample;
    for (int64_t i = 0; i < 2; i++) {
        bind_transformer_block(item(b, "blocks", i), &m->blocks[i], i == 0 ? 0 : 2, dim, output_resolution, i != 0,
                i == 0);
    }
    if (has_downsample) {
        bind_patch_merging(child(b, "downsample"), &m->downsample);
    }
}

static void bind_classifier_head(struct binder b, struct swin_classifier_head * m) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "fc"), &m->fc, 32, 10, true);
}

bool swin_bind(struct swin * m, swin_get_tensor get, void * user) {
    memset(m, 0, sizeof(*m));
    const struct binder b = { m, get, user, "" };
    bind_patch_embed(child(b, "patch_embed"), &m->patch_embed);
    for (int64_t i = 0; i < 2; i++) {
        bind_transformer_stage(item(b, "layers", i), &m->layers[i], i == 0 ? 16 : 8, i == 0 ? 16 : 32, i != 0);
    }
    bind_layer_norm(child(b, "norm"), &m->norm, 32);
    bind_classifier_head(child(b, "head"), &m->head);
    return !*m->error;
}
