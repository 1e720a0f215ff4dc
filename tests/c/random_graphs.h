// Random graphs for ggml_nd_fuse: a maker, and elementwise nodes after it. One seed gives the same values in two forms,
// which are stock calls on f32, and the calls of ggml_nd.h on weights of any type.

#pragma once

#include "random_nodes.h"

static bool is_stock;
static ggml_backend_buffer_t weights_buffer;
static struct ggml_cgraph * graph;
static const char * label;
static tensor * outputs[32];
static int n_outputs;

static tensor * with_memory(tensor * x) {
    x->data = malloc(ggml_nbytes(x));
    return x;
}

// Multiples of 1/127 with a 1 in each 16, so that rounding them to bytes changes nothing.
static tensor * noise(int64_t n0, int64_t n1, int64_t n2, int64_t n3, float scale, float shift) {
    tensor * x = with_memory(ggml_new_tensor_4d(ctx, GGML_TYPE_F32, n0, n1, n2, n3));
    for (int64_t i = 0; i < ggml_nelements(x); i++) {
        ((float *) x->data)[i] = shift + scale*(float) (i % 16 == 5 ? 127 : below(255) - 127)/127;
    }
    return x;
}

static tensor * weights(enum ggml_type type, int64_t length, int64_t rows) {
    tensor * floats = noise(length, rows, 1, 1, 1/sqrtf((float) length), 0), * x = with_memory(ggml_new_tensor_2d(ctx, type, length, rows));
    for (int64_t i = 0; i < length*rows; i++) {  // so that blocks differ in their scales and minima
        ((float *) floats->data)[i] *= (float) (1 + i/16*7 % 5)/4;
    }
    ggml_quantize_chunk(type, (const float *) floats->data, x->data, 0, rows, length, NULL);
    if (type != GGML_TYPE_F32) {
        ggml_get_type_traits(type)->to_float(x->data, (float *) floats->data, length*rows);
    }
    x->buffer = below(4) ? weights_buffer : NULL;
    return is_stock ? floats : x;
}

static enum ggml_type weight_type(void) {
    static const enum ggml_type types[] = {
        GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q4_1, GGML_TYPE_Q5_0, GGML_TYPE_Q5_1,
        GGML_TYPE_Q2_K, GGML_TYPE_Q3_K, GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K };
    return below(3) ? types[below(12)] : GGML_TYPE_F32;
}

static int some_count(int most) {
    return 1 + below(below(3) ? most : most/8 + 1);
}

static tensor * kept(tensor * x) {
    ggml_set_output(outputs[n_outputs++] = x);
    ggml_set_output(x->view_src ? x->view_src : x);
    ggml_build_forward_expand(graph, x);
    return x;
}

static tensor * dense(tensor * x, int a, int b, int c, int d) {
    return ggml_cont(ctx, ggml_permute(ctx, x, a, b, c, d));
}

static tensor * stock_conv(tensor * weight, tensor * x, const int * n, int groups) {
    const int64_t in = x->ne[0]/groups, out = weight->ne[1]/groups;
    tensor * kernels = dense(ggml_reshape_4d(ctx, weight, in, n[0], n[1], out*groups), 2, 0, 1, 3), * planes = dense(x, 2, 0, 1, 3), * y = NULL;
    for (int g = 0; g < groups; g++) {
        tensor * kernel = ggml_view_4d(ctx, kernels, n[0], n[1], in, out, kernels->nb[1], kernels->nb[2], kernels->nb[3], (size_t) (g*out)*kernels->nb[3]);
        tensor * image  = ggml_view_4d(ctx, planes, x->ne[1], x->ne[2], in, x->ne[3], planes->nb[1], planes->nb[2], planes->nb[3], (size_t) (g*in)*planes->nb[2]);
        tensor * part   = ggml_conv_2d_direct(ctx, kernel, ggml_cont(ctx, image), n[2], n[3], n[4], n[5], n[6], n[7]);
        y = y ? ggml_concat(ctx, y, part, 2) : part;
    }
    return dense(y, 1, 2, 0, 3);
}

// `n` has the kernel, the stride, the padding and the dilation, each across and down.
static tensor * conv_of(enum ggml_type type, int in, int out, int groups, const int * n, int width, int height) {
    width  += n[6]*(n[0] - 1);
    height += n[7]*(n[1] - 1);
    tensor * weight = weights(type, in*n[0]*n[1], out*groups);
    tensor * x = noise(in*groups, width - (width > 2*n[4] ? 2*n[4] : 0), height - (height > 2*n[5] ? 2*n[5] : 0), 1 + !below(3), 1, 0);
    return is_stock ? stock_conv(weight, x, n, groups) : ggml_nd_conv(ctx, weight, x, n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7]);
}

static void random_taps(int * n, int most_taps) {
    for (int axis = 0; axis < 2; axis++) {
        n[axis]     = 1 + below(most_taps);
        n[2 + axis] = below(2) ? 1 : 1 + below(3);
        n[4 + axis] = below(4);
        n[6 + axis] = below(3) ? 1 : 1 + below(3);
    }
}

static tensor * any_conv(void) {
    int n[] = { 1, 1, 1, 1, 0, 0, 1, 1 };
    if (below(3)) {
        random_taps(n, 4);
    }
    const enum ggml_type chosen = weight_type(), type = below(2) || ggml_blck_size(chosen) > 32 ? GGML_TYPE_F32 : chosen;
    const int in = ggml_is_quantized(type) ? 32*some_count(2) : some_count(70), out = some_count(80), groups = below(3) ? 1 : 2 + below(2);
    const int width = some_count(24);
    return conv_of(type, in, out, groups, n, width, some_count(in*out < 400 ? 30 : 4));
}

static tensor * channelwise_conv(void) {
    int n[8];
    random_taps(n, 7);
    n[2] = below(30) ? n[2] : 1 << 30;
    const int in = below(2) ? 1 : 1 << below(4), out = below(4) ? in : in*(2 + below(2)), groups = 2 + below(40/in), width = some_count(70);
    const int height = some_count(width > 20 ? 6 : 40);
    return conv_of(below(4) ? GGML_TYPE_F32 : GGML_TYPE_F16, in, out, groups, n, width, height);
}

static tensor * three_by_three(void) {
    int n[] = { 3, 3, 1, 1, 0, 0, 1, 1 };
    n[4] = below(3);
    n[5] = below(3);
    const int in = 16 + below(20), out = 15 + some_count(60), width = 2 + some_count(45);
    const int height = 2 + 130/width + some_count(below(8) ? 4 : 20);
    return conv_of(below(3) ? GGML_TYPE_F32 : GGML_TYPE_F16, in, out, 1, n, width, height);
}

static tensor * planar_conv(void) {
    int n[8];
    random_taps(n, 4);
    const int in = some_count(80), out = 64 + some_count(in < 8 ? 250 : 10), width = 4*n[2] + some_count(40), height = 2*n[3] + some_count(6);
    tensor * kernel = ggml_reshape_4d(ctx, weights(below(2) ? GGML_TYPE_F32 : GGML_TYPE_F16, in*n[0]*n[1], out), n[0], n[1], in, out);
    tensor * x = noise(width + n[6]*(n[0] - 1), height + n[7]*(n[1] - 1), in, 1 + !below(3), 1, 0);
    return ggml_conv_2d_direct(ctx, kernel, x, n[2], n[3], n[4], n[5], n[6], n[7]);
}

static tensor * any_product(void) {
    const enum ggml_type type = weight_type();
    const int64_t block = ggml_blck_size(type), length = block*some_count(below(4) ? (int) (255/block + 1) : (int) (1100/block));
    const int columns = 15 + some_count(length > 300 ? 20 : 140);
    tensor * weight = weights(type, length, columns);
    const int batch = 1 + !below(3), rows = 64/batch + some_count(length*columns < 3000 ? 600 : 10);
    label = ggml_type_name(type);
    if (type == GGML_TYPE_F32 && !below(4)) {  // a weight that the graph changes first
        weight = ggml_scale_inplace(ctx, weight, 0.5f);
    }
    return ggml_mul_mat(ctx, weight, noise(length, rows, batch, 1, 1, 0));
}

static tensor * any_input(void) {
    int64_t ne[4];
    random_shape(ne, 6000);
    return noise(ne[0], ne[1], ne[2], ne[3], 4, 0);
}

static tensor * row_norm(void) {
    const int length = 1 + some_count(1500), rows = some_count(20);
    tensor * x = noise(length, rows, 1 + below(2), 1, 1, 3);
    return below(2) ? ggml_norm(ctx, x, 1e-3f) : ggml_rms_norm(ctx, x, 1e-3f);
}

static tensor * group_norm(void) {
    const int groups = some_count(20), group = some_count(9), pixels = 3 + some_count(700);
    tensor * x = noise(groups*group, pixels, 1 + below(2), 1, 1, 5);
    return is_stock ? dense(ggml_group_norm(ctx, dense(x, 2, 0, 3, 1), groups, 1e-3f), 1, 3, 0, 2) : ggml_nd_group_norm(ctx, x, groups, 1e-3f);
}

static tensor * pooled_rows(void) {
    const int width = 11 + some_count(200), taps = some_count(below(4) ? 4 : 600), step = some_count(3), pad = below(taps/2 + 1);
    const int height = taps + 40/taps + below(9);
    tensor * x = noise(width, height, 1 + below(2), 1, 1, -0.5f);
    return ggml_pool_2d(ctx, x, below(2) ? GGML_OP_POOL_MAX : GGML_OP_POOL_AVG, 1, taps, 1, step, 0, (float) pad);
}

static tensor * depthwise_node(void) {
    int n[8];
    random_taps(n, 5);
    const int channels = 8 + below(40), width = 20 + below(20);
    tensor * kernel = ggml_permute(ctx, noise(channels, 1, n[0], n[1], 0.2f, 0), 3, 2, 0, 1);
    tensor * x = ggml_permute(ctx, noise(channels, width, 18, 1 + below(2), 1, 0), 2, 0, 1, 3);
    return ggml_permute(ctx, ggml_conv_2d_dw_direct(ctx, kernel, x, n[2], n[3], n[4], n[5], n[6], n[7]), 1, 2, 0, 3);
}

static tensor * biased_attention(void) {
    const int size = some_count(40), shared = some_count(2), heads = shared*some_count(2), queries = some_count(30);
    const int keys = some_count(below(4) ? 90 : 1200), batch = 1 + 3*!below(3), rows = below(3) ? queries : 1;
    tensor * q = noise(size, heads, queries, batch, 1, 0), * k = noise(size, shared, keys, batch, 1, 0);
    tensor * v = noise(some_count(80), shared, keys, batch, 1, 0);
    tensor * bias = noise(keys, rows, below(2) ? heads : 1, (batch + 1)/2, 3, 0);
    for (int64_t i = 0; keys > 600 && i < ggml_nelements(bias); i++) {  // a whole chunk that is hidden
        ((float *) bias->data)[i] -= i % keys < 550 ? INFINITY : 0;
    }
    if (!is_stock) {
        return ggml_nd_attention(ctx, q, k, v, bias, 0.3f);
    }
    tensor * scores = ggml_add(ctx, ggml_scale(ctx, ggml_mul_mat(ctx, dense(k, 0, 2, 1, 3), dense(q, 0, 2, 1, 3)), 0.3f), bias);
    return dense(ggml_mul_mat(ctx, dense(v, 1, 2, 0, 3), ggml_soft_max(ctx, scores)), 0, 2, 1, 3);
}

static tensor * far_sines(void) {
    return ggml_sin(ctx, noise(700, 1, 1, 1, below(2) ? 8000 : 1e7f, 0));
}

// From 1 to 2. Each dim is whole, or has one element, or now and then repeats in halves.
static tensor * operand_for(const tensor * x) {
    const int pattern = below(2) ? below(16) : below(2) ? 1 : 15;
    int64_t ne[4];
    for (int dim = 0; dim < 4; dim++) {
        ne[dim] = !(pattern >> dim & 1) ? 1 : x->ne[dim] % 2 == 0 && !below(10) ? x->ne[dim]/2 : x->ne[dim];
    }
    return noise(ne[0], ne[1], ne[2], ne[3], 0.5f, 1.5f);
}

static tensor * reshaped(tensor * x) {
    const int64_t * ne = x->ne;
    return below(2) ? ggml_reshape_3d(ctx, x, ne[0], ne[1]*ne[2], ne[3]) : ggml_reshape_4d(ctx, x, ne[1], ne[0], ne[3], ne[2]);
}

static tensor * of_one(tensor * x) {
    tensor * (* const functions[])(struct ggml_context *, tensor *) = {
        ggml_relu, ggml_silu, ggml_gelu_erf, ggml_tanh, ggml_elu, ggml_sigmoid, ggml_hardswish, ggml_hardsigmoid, ggml_sin, ggml_dup };
    const int choice = below(13);
    return choice < 10 ? functions[choice](ctx, x) : choice == 10 ? ggml_scale_bias(ctx, x, -0.7f, 0.4f) :
           choice == 11 ? ggml_leaky_relu(ctx, x, 0.1f, false) : ggml_clamp(ctx, ggml_dup(ctx, x), -0.2f, 0.9f);
}

static tensor * of_two(tensor * x, tensor * earlier) {
    tensor * (* const functions[])(struct ggml_context *, tensor *, tensor *) = {
        ggml_add, ggml_sub, ggml_mul, ggml_swiglu_split, ggml_geglu_erf_split, ggml_reglu_split };
    const int choice = below(6);
    tensor * other = ggml_reshape(ctx, choice < 2 ? earlier : ggml_sqr(ctx, ggml_tanh(ctx, earlier)), x);
    return below(2) ? functions[choice](ctx, x, other) : functions[choice](ctx, other, x);
}

// An operand is overwritten after its step has read it, and so before a fused node would.
static tensor * before_a_write(tensor * x) {
    tensor * operand = operand_for(x);
    ggml_build_forward_expand(graph, x = ggml_add(ctx, x, operand));
    ggml_build_forward_expand(graph, ggml_scale_inplace(ctx, operand, 3));
    return x;
}

static void add_steps(tensor * x) {
    tensor * values[32] = { below(2) ? x : ggml_add(ctx, x, noise(x->ne[0], 1, 1, 1, 1, 0)) };
    const int count = below(below(4) ? 5 : 24);
    for (int k = 0; k < count; k++) {
        const int choice = below(20);
        x = values[k];
        values[k + 1] = choice < 7 ? of_one(x) : choice < 11 ? of_two(x, values[below(k + 1)]) : choice < 13 ? reshaped(x) :
                        choice == 13 ? kept(x) : choice == 14 ? before_a_write(x) :
                        (choice == 15 ? ggml_div : choice == 16 ? ggml_sub : choice == 17 ? ggml_mul : ggml_add)(ctx, x, operand_for(x));
    }
    kept(values[count]);
}

static const struct kind makers[] = {
    { "conv", any_conv, false },        { "channelwise", channelwise_conv, false }, { "3x3", three_by_three, false },
    { "product", any_product, false },  { "steps", any_input, false },              { "norm", row_norm, false },
    { "product", any_product, false },  { "group_norm", group_norm, false },        { "pool", pooled_rows, false },
    { "steps", any_input, false },      { "depthwise", depthwise_node, false },     { "attention", biased_attention, false },
    { "product", any_product, false },  { "sines", far_sines, false },               { "planar", planar_conv, false } };
