#include "convnext.h"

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

// Conv2d: (batch, 3, x_2, x_3) -> (batch, 8, x_2//4, x_3//4) channels last, as in stem.0
static struct ggml_tensor * conv2d_mul_mat(
        struct ggml_context * ctx, const struct convnext_conv2d * m, struct ggml_tensor * x, int64_t x_2, int64_t x_2_2,
        int64_t x_3, int64_t x_3_2, int64_t stride) {
    struct ggml_tensor * cur = ggml_cont(ctx, ggml_view_3d(ctx, x, x_3_2, x_2,
            x->ne[3]*m->in_channels*m->kernel_size/m->n_cols, x_3*sizeof(float), stride*sizeof(float), 0));
    const int64_t n_rows = cur->ne[1];
    cur = ggml_reshape_4d(ctx, cur, m->n_cols, cur->ne[0]/m->n_cols, x_2_2, ggml_nrows(cur)/x_2_2);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    const int64_t n_planes = cur->ne[2];
    if (m->is_reordered) {
        cur = ggml_reshape_4d(ctx, cur, 16, cur->ne[1]/12, 3*n_planes, x->ne[3]);
        cur = ggml_cont(ctx, ggml_permute(ctx, cur, 0, 2, 1, 3));
    }
    cur = ggml_reshape_2d(ctx, cur, m->weight->ne[0], n_rows*n_planes*x->ne[3]/m->kernel_size);
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_add(ctx, cur, m->bias);
    cur = ggml_reshape_4d(ctx, cur, cur->ne[0], n_planes, n_rows/m->kernel_size, x->ne[3]);
    return named(cur, m->name);
}

// LayerNorm2d: (batch, 8, x_2//4, x_3//4) channels last -> (batch, 8, x_2//4, x_3//4) channels last, as in stem.1
static struct ggml_tensor * layer_norm2d(
        struct ggml_context * ctx, const struct convnext_layer_norm2d * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = x;
    struct ggml_tensor * part = NULL;
    if (m->has_reshape) {
        cur = ggml_reshape_2d(ctx, cur, 32, x->ne[3]);
        part = cur;
    }
    cur = ggml_mean(ctx, cur);
    if (!m->has_reshape) {
        cur = ggml_sub(ctx, x, cur); // or CUDA and Vulkan give NaN on a constant row
    } else {
        cur = ggml_sub(ctx, part, cur); // or CUDA and Vulkan give NaN on a constant row
    }
    cur = ggml_norm(ctx, cur, 1e-06f);
    cur = ggml_mul(ctx, cur, m->weight);
    cur = ggml_add(ctx, cur, m->bias);
    cur = ggml_reshape(ctx, cur, x);
    return named(cur, m->name);
}

// Conv2d: (batch, 8, x_2//4, x_3//4) channels last -> (batch, 8, x_2//4, x_3//4), as in stages.0.blocks.0.conv_dw
static struct ggml_tensor * conv2d_conv_2d_dw_direct(
        struct ggml_context * ctx, const struct convnext_conv2d * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_3d(ctx, x, x->ne[0], x->ne[1]*x->ne[2], x->ne[3]);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_4d(ctx, cur, x->ne[1], x->ne[2], x->ne[0], x->ne[3]);
    cur = ggml_conv_2d_dw_direct(ctx, m->weight_2, cur, 1, 1, 3, 3, 1, 1);
    cur = ggml_add(ctx, cur, m->bias);
    return named(cur, m->name);
}

// LayerNorm: (batch, x_2//4, x_3//4, 8) in the order (0, 3, 1, 2) -> (batch, x_2//4, x_3//4, 8), as in
// stages.0.blocks.0.norm
static struct ggml_tensor * layer_norm(
        struct ggml_context * ctx, const struct convnext_layer_norm * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_3d(ctx, x, x->ne[0]*x->ne[1], x->ne[2], x->ne[3]);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_4d(ctx, cur, x->ne[2], x->ne[0], x->ne[1], x->ne[3]);
    struct ggml_tensor * part = cur;
    cur = ggml_mean(ctx, cur);
    cur = ggml_sub(ctx, part, cur); // or CUDA and Vulkan give NaN on a constant row
    cur = ggml_norm(ctx, cur, 1e-06f);
    cur = ggml_mul(ctx, cur, m->weight);
    cur = ggml_add(ctx, cur, m->bias);
    return named(cur, m->name);
}

// Linear: (batch, x_2//4, x_3//4, 8) -> (batch, x_2//4, x_3//4, 32), as in stages.0.blocks.0.mlp.fc1
static struct ggml_tensor * linear(
        struct ggml_context * ctx, const struct convnext_linear * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_2d(ctx, x, x->ne[0], ggml_nrows(x));
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_add(ctx, cur, m->bias);
    cur = ggml_reshape_4d(ctx, cur, cur->ne[0], x->ne[1], x->ne[2], x->ne[3]);
    return named(cur, m->name);
}

// Mlp: (batch, x_2//4, x_3//4, 8) -> (batch, x_2//4, x_3//4, 8), as in stages.0.blocks.0.mlp
static struct ggml_tensor * mlp(struct ggml_context * ctx, const struct convnext_mlp * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = linear(ctx, &m->fc1, x);
    cur = ggml_gelu_erf(ctx, cur);
    cur = linear(ctx, &m->fc2, cur);
    return named(cur, m->name);
}

// ConvNeXtBlock: (batch, 8, x_2//4, x_3//4) channels last -> (batch, 8, x_2//4, x_3//4) channels last, as in
// stages.0.blocks.0
static struct ggml_tensor * conv_next_block(
        struct ggml_context * ctx, const struct convnext_conv_next_block * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = conv2d_conv_2d_dw_direct(ctx, &m->conv_dw, x);
    cur = layer_norm(ctx, &m->norm, cur);
    cur = mlp(ctx, &m->mlp, cur);
    cur = ggml_mul(ctx, cur, m->gamma);
    cur = ggml_add(ctx, cur, x);
    return named(cur, m->name);
}

// ConvNeXtStage: (batch, 8, x_2//4, x_3//4) channels last -> (batch, 8, x_2//4, x_3//4) channels last, as in stages.0
static struct ggml_tensor * conv_next_stage(
        struct ggml_context * ctx, const struct convnext_conv_next_stage * m, struct ggml_tensor * x, int64_t x_2,
        int64_t x_3) {
    struct ggml_tensor * cur = x;
    if (m->has_downsample_0) {
        cur = layer_norm2d(ctx, &m->downsample_0, cur);
        cur = conv2d_mul_mat(ctx, &m->downsample_1, cur, x_2, 2, x->ne[0]*x->ne[1], x_3, (ggml_nelements(x)/x->ne[3]));
    }
    cur = conv_next_block(ctx, &m->blocks[0], cur);
    return named(cur, m->name);
}

// NormMlpClassifierHead: (batch, 32, x_2//32, x_3//32) channels last -> (batch, 10)
static struct ggml_tensor * norm_mlp_classifier_head(
        struct ggml_context * ctx, const struct convnext_norm_mlp_classifier_head * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = ggml_reshape_3d(ctx, x, 32, x->ne[1]*x->ne[2], x->ne[3]);
    cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    cur = ggml_reshape_2d(ctx, cur, cur->ne[0], ggml_nrows(cur));
    cur = ggml_mean(ctx, cur);
    cur = ggml_reshape_4d(ctx, cur, 1, 1, 32, x->ne[3]);
    cur = layer_norm2d(ctx, &m->norm, cur);
    cur = ggml_reshape_2d(ctx, cur, 32, x->ne[3]);
    cur = linear(ctx, &m->fc, cur);
    return named(cur, m->name);
}

bool convnext_check(struct ggml_tensor * const inputs[], char error[256]) {
    if (!has_type(error, inputs, 0, GGML_TYPE_F32)) {
        return false;
    }
    REQUIRE(inputs[0]->ne[2] == 3, inputs[0]->ne[2]);
    const int64_t batch = inputs[0]->ne[3], x_2 = inputs[0]->ne[1], x_3 = inputs[0]->ne[0];
    REQUIRE(batch > 0, batch);
    REQUIRE(32 <= x_2, x_2);
    REQUIRE(32 <= x_3, x_3);
    REQUIRE(batch <= 67108863, batch);
    const int64_t x_2_4 = x_2/4, x_3_4 = x_3/4, x_2_8 = x_2/8, x_2_16 = x_2/16, x_2_32 = x_2/32, x_3_8 = x_3/8,
            x_3_16 = x_3/16, x_3_32 = x_3/32;
    REQUIRE(batch*x_2_4*x_3_4 <= 44739242, batch, x_2_4, x_3_4);
    REQUIRE(batch*x_2_8*x_3_8 <= 33554431, batch, x_2_8, x_3_8);
    REQUIRE(batch*x_2_16*x_3_16 <= 16777215, batch, x_2_16, x_3_16);
    REQUIRE(batch*x_2_32*x_3_32 <= 16777215, batch, x_2_32, x_3_32);
    return true;
}

bool convnext_fits(struct ggml_tensor * const inputs[]) {
    char error[256];
    return convnext_check(inputs, error);
}

void convnext_build(
        struct ggml_context * ctx, const struct convnext * m, struct ggml_tensor * const inputs[],
        struct ggml_tensor * outputs[]) {
    GGML_ASSERT(convnext_fits(inputs));
    const int64_t x_2 = inputs[0]->ne[1], x_3 = inputs[0]->ne[0];
    const int64_t x_2_4 = x_2/4, x_3_4 = x_3/4, x_2_8 = x_2/8, x_2_16 = x_2/16, x_2_32 = x_2/32, x_3_8 = x_3/8,
            x_3_16 = x_3/16, x_3_32 = x_3/32;
    struct ggml_tensor * x = dense(ctx, inputs[0]);

    struct ggml_tensor * cur = conv2d_mul_mat(ctx, &m->stem_0, x, x_2_4*4, x_2_4*12, x->ne[0], x_3_4*4, x_2*x_3);
    cur = layer_norm2d(ctx, &m->stem_1, cur);
    const int64_t x_2_at[] = { 0, x_2_8*2, x_2_16*2, x_2_32*2 };
    const int64_t x_3_at[] = { 0, x_3_8*16, x_3_16*32, x_3_32*64 };
    for (int64_t i = 0; i < 4; i++) {
        cur = conv_next_stage(ctx, &m->stages[i], cur, x_2_at[i], x_3_at[i]);
    }
    cur = norm_mlp_classifier_head(ctx, &m->head, cur);
    outputs[0] = cur;
}

//
// weights
//

// Where in the model the weights that are asked for lie.
struct binder {
    struct convnext * model;
    convnext_get_tensor get;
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

static void bind_conv2d(
        struct binder b, struct convnext_conv2d * m, int64_t kernel_size, int64_t in_channels, int64_t out_channels,
        int64_t groups, int64_t n_cols, bool is_reordered, bool is_weight_changed, bool has_weight, bool has_weight_2) {
    stored_name(m->name, b.path);
    m->is_reordered = is_reordered;
    m->n_cols = n_cols;
    m->in_channels = in_channels;
    m->kernel_size = kernel_size;
    if (has_weight) {
        m->weight = weight(b, is_weight_changed ? "weight.changed" : "weight", ANY_TYPE,
                kernel_size*kernel_size*in_channels, out_channels, 1, 1);
    }
    m->bias = weight(b, "bias", GGML_TYPE_F32, out_channels/groups, 1, groups, 1);
    if (has_weight_2) {
        m->weight_2 = weight(b, "weight", GGML_TYPE_F32, 7, 7, 1, in_channels);
    }
}

static void bind_layer_norm2d(
        struct binder b, struct convnext_layer_norm2d * m, int64_t normalized_shape, bool has_reshape) {
    stored_name(m->name, b.path);
    m->has_reshape = has_reshape;
    m->weight = weight(b, "weight", GGML_TYPE_F32, normalized_shape, 1, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, normalized_shape, 1, 1, 1);
}

static void bind_layer_norm(struct binder b, struct convnext_layer_norm * m, int64_t normalized_shape) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", GGML_TYPE_F32, normalized_shape, 1, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, normalized_shape, 1, 1, 1);
}

static void bind_linear(struct binder b, struct convnext_linear * m, int64_t in_features, int64_t out_features) {
    stored_name(m->name, b.path);
    m->weight = weight(b, "weight", ANY_TYPE, in_features, out_features, 1, 1);
    m->bias = weight(b, "bias", GGML_TYPE_F32, out_features, 1, 1, 1);
}

static void bind_mlp(struct binder b, struct convnext_mlp * m, int64_t in_features) {
    stored_name(m->name, b.path);
    bind_linear(child(b, "fc1"), &m->fc1, in_features, 4*in_features);
    bind_linear(child(b, "fc2"), &m->fc2, 4*in_features, in_features);
}

static void bind_conv_next_block(struct binder b, struct convnext_conv_next_block * m, int64_t n_cols) {
    stored_name(m->name, b.path);
    m->gamma = weight(b, "gamma", GGML_TYPE_F32, n_cols, 1, 1, 1);
    bind_conv2d(child(b, "conv_dw"), &m->conv_dw, 7, n_cols, n_cols, n_cols, 0, 0, 0, false, true);
    bind_layer_norm(child(b, "norm"), &m->norm, n_cols);
    bind_mlp(child(b, "mlp"), &m->mlp, n_cols);
}

static void bind_conv_next_stage(
        struct binder b, struct convnext_conv_next_stage * m, int64_t n_cols, int64_t normalized_shape,
        bool has_downsample_0) {
    stored_name(m->name, b.path);
    m->has_downsample_0 = has_downsample_0;
    bind_conv_next_block(item(b, "blocks", 0), &m->blocks[0], n_cols);
    if (has_downsample_0) {
        bind_layer_norm2d(child(b, "downsample.0"), &m->downsample_0, normalized_shape, false);
    }
    if (has_downsample_0) {
        bind_conv2d(child(b, "downsample.1"), &m->downsample_1, 2, normalized_shape, n_cols, 1, 2*normalized_shape,
                false, true, true, false);
    }
}

static void bind_norm_mlp_classifier_head(struct binder b, struct convnext_norm_mlp_classifier_head * m) {
    stored_name(m->name, b.path);
    bind_layer_norm2d(child(b, "norm"), &m->norm, 32, true);
    bind_linear(child(b, "fc"), &m->fc, 32, 10);
}

bool convnext_bind(struct convnext * m, convnext_get_tensor get, void * user) {
    memset(m, 0, sizeof(*m));
    const struct binder b = { m, get, user, "" };
    bind_conv2d(child(b, "stem.0"), &m->stem_0, 4, 3, 8, 1, 4, true, false, true, false);
    bind_layer_norm2d(child(b, "stem.1"), &m->stem_1, 8, false);
    const int64_t n_cols_at[] = { 8, 16, 32, 32 };
    const int64_t normalized_shape_at[] = { 0, 8, 16, 32 };
    for (int64_t i = 0; i < 4; i++) {
        bind_conv_next_stage(item(b, "stages", i), &m->stages[i], n_cols_at[i], normalized_shape_at[i], i != 0);
    }
    bind_norm_mlp_classifier_head(child(b, "head"), &m->head);
    return !*m->error;
}
