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

// Unless the mean is subtracted first, ggml_norm gives NaN on a constant row on CUDA and Vulkan.
static struct ggml_tensor * safe_norm(struct ggml_context * ctx, struct ggml_tensor * x, float eps) {
    return ggml_norm(ctx, ggml_sub(ctx, x, ggml_mean(ctx, x)), eps);
}

// The elements under each window of [width, height, channels, batch]. ggml_im2col reads only its kernel's shape, and
// on Vulkan aborts if that is a quantized weight, so it gets a stand-in.
static struct ggml_tensor * planar_windows(
        struct ggml_context * ctx, struct ggml_tensor * x, int kernel_w, int kernel_h, int stride_w, int stride_h) {
    const int padding_w = 0, padding_h = 0, dilation_w = 1, dilation_h = 1;
    struct ggml_tensor * kernel = ggml_arange(ctx, 0, kernel_w*kernel_h*x->ne[2], 1);
    kernel = ggml_reshape_3d(ctx, kernel, kernel_w, kernel_h, x->ne[2]);
    return ggml_im2col(ctx, kernel, x, stride_w, stride_h, padding_w, padding_h, dilation_w, dilation_h, true, GGML_TYPE_F32);
}

// A tensor of one element, which is computed and so needs no data from the caller.
static struct ggml_tensor * scalar(struct ggml_context * ctx, float value) {
    return ggml_fill(ctx, ggml_arange(ctx, 0, 1, 1), value);
}

// The pixels under each window of [channels, width, height, batch], as [channels*taps, width, height, batch].
// ggml_im2col runs on an image of pixel numbers, so that ggml_get_rows can copy whole pixels.
static struct ggml_tensor * windows(struct ggml_context * ctx, struct ggml_tensor * x) {
    const int kernel_w = 2, kernel_h = 2, stride_w = 2, stride_h = 2, padding_w = 0, padding_h = 0, dilation_w = 1,
            dilation_h = 1;
    if (kernel_w*kernel_h*stride_w*stride_h == 1 && padding_w + padding_h == 0) {
        return x;
    }
    const int64_t n_pixels = ggml_nrows(x), first = padding_w + padding_h > 0;
    struct ggml_tensor * pixels = ggml_reshape_2d(ctx, x, x->ne[0], n_pixels);
    if (first) { // pixel 0 is the padding
        pixels = ggml_concat(ctx, ggml_repeat_4d(ctx, scalar(ctx, 0.0f), x->ne[0], 1, 1, 1), pixels, 1);
    }
    struct ggml_tensor * numbers = ggml_arange(ctx, first, first + n_pixels, 1);
    numbers = ggml_reshape_4d(ctx, numbers, x->ne[1], x->ne[2], 1, x->ne[3]);
    struct ggml_tensor * kernel = ggml_reshape_2d(ctx, ggml_arange(ctx, 0, kernel_w*kernel_h, 1), kernel_w, kernel_h);
    struct ggml_tensor * places = ggml_im2col(
            ctx, kernel, numbers, stride_w, stride_h, padding_w, padding_h, dilation_w, dilation_h, true, GGML_TYPE_F32);
    places = ggml_cast(ctx, places, GGML_TYPE_I32);
    struct ggml_tensor * cur = ggml_get_rows(ctx, pixels, ggml_reshape_1d(ctx, places, ggml_nelements(places)));
    return ggml_reshape_4d(ctx, cur, x->ne[0]*places->ne[0], places->ne[1], places->ne[2], places->ne[3]);
}

//
// modules
//

// Conv2d: (batch, 3, x_2, x_3) -> (batch, 8, x_2//4, x_3//4) channels last, as in stem.0
static struct ggml_tensor * conv2d(
        struct ggml_context * ctx, const struct convnext_conv2d * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = x;
    if (m->is_reordered) {
        cur = ggml_reshape_3d(ctx, cur, 8, x->ne[1]*x->ne[2], x->ne[3]);
        cur = ggml_cont(ctx, ggml_permute(ctx, cur, 1, 0, 2, 3));
    }
    if (m->has_planar_windows) {
        cur = ggml_reshape_4d(ctx, cur, x->ne[0]*x->ne[1]/cur->ne[1], x->ne[2]*cur->ne[1]/m->in_channels,
                m->in_channels, x->ne[3]);
        cur = planar_windows(ctx, cur, m->kernel_size, m->kernel_size, m->kernel_size, m->kernel_size);
    } else {
        cur = windows(ctx, cur);
    }
    const int64_t height = cur->ne[2], width = cur->ne[1];
    cur = ggml_reshape_2d(ctx, cur, cur->ne[0], ggml_nrows(cur));
    cur = f32_sums(ggml_mul_mat(ctx, m->weight, cur));
    cur = ggml_add(ctx, cur, m->bias);
    cur = ggml_reshape_4d(ctx, cur, cur->ne[0], width, height, x->ne[3]);
    return named(cur, m->name);
}

// LayerNorm2d: (batch, 8, x_2//4, x_3//4) channels last -> (batch, 8, x_2//4, x_3//4) channels last, as in stem.1
static struct ggml_tensor * layer_norm2d(
        struct ggml_context * ctx, const struct convnext_layer_norm2d * m, struct ggml_tensor * x, int64_t n_outer) {
    struct ggml_tensor * cur = ggml_reshape_4d(ctx, x, m->normalized_shape, x->ne[1]*x->ne[3]/n_outer,
            x->ne[2]*x->ne[0]/m->normalized_shape, n_outer);
    cur = safe_norm(ctx, cur, 1e-06f);
    cur = ggml_mul(ctx, cur, m->weight);
    cur = ggml_add(ctx, cur, m->bias);
    cur = ggml_reshape(ctx, cur, x);
    return named(cur, m->name);
}

// Conv2d: (batch, 8, x_2//4, x_3//4) channels last -> (batch, 8, x_2//4, x_3//4), as in stages.0.blocks.0.conv_dw
static struct ggml_tensor * conv2d_conv_dw(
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
    cur = safe_norm(ctx, cur, 1e-06f);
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
    struct ggml_tensor * cur = conv2d_conv_dw(ctx, &m->conv_dw, x);
    cur = layer_norm(ctx, &m->norm, cur);
    cur = mlp(ctx, &m->mlp, cur);
    cur = ggml_mul(ctx, cur, m->gamma);
    cur = ggml_add(ctx, cur, x);
    return named(cur, m->name);
}

// ConvNeXtStage: (batch, 8, x_2//4, x_3//4) channels last -> (batch, 8, x_2//4, x_3//4) channels last, as in stages.0
static struct ggml_tensor * conv_next_stage(
        struct ggml_context * ctx, const struct convnext_conv_next_stage * m, struct ggml_tensor * x) {
    struct ggml_tensor * cur = x;
    if (m->has_downsample_0) {
        cur = layer_norm2d(ctx, &m->downsample_0, cur, x->ne[3]);
        cur = conv2d(ctx, &m->downsample_1, cur);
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
    cur = layer_norm2d(ctx, &m->norm, cur, 1);
    cur = ggml_reshape_2d(ctx, cur, 32, x->ne[3]);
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
    REQUIRE(batch*(x_2/4)*(x_3/4) <= 44739242, batch, x_2, x_3);
    REQUIRE(batch*(x_2/16)*(x_3/16) <= 16777215, batch, x_2, x_3);
    REQUIRE(batch*(x_2/32)*(x_3/32) <= 16777215, batch, x_2, x_3);
    REQUIRE(batch*(x_2/8)*(x_3/8) + 1 <= 16777216, batch, x_2, x_3);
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
    struct ggml_tensor * x = dense(ctx, inputs[0]);

    struct ggml_tensor * cur = conv2d(ctx, &m->stem_0, x);
    cur = layer_norm2d(ctx, &m->stem_1, cur, x->ne[3]);
    for (int64_t i = 0; i < 4; i++) {
        cur = conv_next_stage(ctx, &m->stages[i], cur);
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

static void bind_conv2d(struct binder b, struct convnext_conv2d * m, const int64_t given[]) {
    const int64_t kernel_size = given[0], in_channels = given[1], out_channels = given[2], groups = given[3];
    const bool is_reordered = given[4], has_planar_windows = given[5], is_weight_changed = given[6],
            has_weight = given[7], has_weight_2 = given[8];
    stored_name(m->name, b.path);
    m->is_reordered = is_reordered;
    m->has_planar_windows = has_planar_windows;
    m->kernel_size = kernel_size;
    m->in_channels = in_channels;
    if (has_weight) {
        m->weight = weight(b, is_weight_changed ? "weight.changed" : "weight", ANY_TYPE,
                kernel_size*kernel_size*in_channels, out_channels, 1, 1);
    }
    m->bias = weight(b, "bias", GGML_TYPE_F32, out_channels/groups, 1, groups, 1);
    if (has_weight_2) {
        m->weight_2 = weight(b, "weight", GGML_TYPE_F32, 7, 7, 1, in_channels);
    }
}

static void bind_layer_norm2d(struct binder b, struct convnext_layer_norm2d * m, int64_t normalized_shape) {
    stored_name(m->name, b.path);
    m->normalized_shape = normalized_shape;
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
    const int64_t conv_dw_given[] = { 7, n_cols, n_cols, n_cols, 0, 0, 0, false, true };
    bind_conv2d(child(b, "conv_dw"), &m->conv_dw, conv_dw_given);
    bind_layer_norm(child(b, "norm"), &m->norm, n_cols);
    bind_mlp(child(b, "mlp"), &m->mlp, n_cols);
}

static void bind_conv_next_stage(
        struct binder b, struct convnext_conv_next_stage * m, int64_t n_cols, int64_t normalized_shape,
        bool has_downsample_0, bool is_reordered, bool is_weight_changed) {
    stored_name(m->name, b.path);
    m->has_downsample_0 = has_downsample_0;
    bind_conv_next_block(item(b, "blocks", 0), &m->blocks[0], n_cols);
    if (has_downsample_0) {
        bind_layer_norm2d(child(b, "downsample.0"), &m->downsample_0, normalized_shape);
        const int64_t downsample_1_given[] = { 2, normalized_shape, n_cols, 1, is_reordered, is_reordered,
                is_weight_changed, true, false };
        bind_conv2d(child(b, "downsample.1"), &m->downsample_1, downsample_1_given);
    }
}

static void bind_norm_mlp_classifier_head(struct binder b, struct convnext_norm_mlp_classifier_head * m) {
    stored_name(m->name, b.path);
    bind_layer_norm2d(child(b, "norm"), &m->norm, 32);
    bind_linear(child(b, "fc"), &m->fc, 32, 10);
}

bool convnext_bind(struct convnext * m, convnext_get_tensor get, void * user) {
    memset(m, 0, sizeof(*m));
    const struct binder b = { m, get, user, "" };
    const int64_t stem_0_given[] = { 4, 3, 8, 1, false, true, false, true, false };
    bind_conv2d(child(b, "stem.0"), &m->stem_0, stem_0_given);
    bind_layer_norm2d(child(b, "stem.1"), &m->stem_1, 8);
    const int64_t n_cols_at[] = { 8, 16, 32, 32 };
    const int64_t normalized_shape_at[] = { 0, 8, 16, 32 };
    const bool is_reordered_at[] = { 0, true, false, false };
    const bool is_weight_changed_at[] = { 0, false, true, true };
    for (int64_t i = 0; i < 4; i++) {
        bind_conv_next_stage(item(b, "stages", i), &m->stages[i], n_cols_at[i], normalized_shape_at[i], i != 0,
                is_reordered_at[i], is_weight_changed_at[i]);
    }
    bind_norm_mlp_classifier_head(child(b, "head"), &m->head);
    return !*m->error;
}
