// Random nodes of each kind that ggml_nd_accelerate knows, with many that it must leave alone. No call has two random
// arguments, since compilers evaluate those in different orders.

#pragma once

#include "ggml.h"
#include "random.h"

#include <math.h>
#include <string.h>

typedef struct ggml_tensor tensor;

static struct ggml_context * ctx;

static void random_shape(int64_t * ne, int64_t most) {
    static const int sizes[] = { 1, 1, 2, 3, 4, 5, 8, 13, 16, 17, 32, 40, 70, 130, 300 };
    const int first = below(4);
    for (int k = 0; k < 4; k++) {
        const int size = sizes[below(15)];
        ne[(first + k) % 4] = size <= most ? size : 1;
        most /= ne[(first + k) % 4];
    }
}

static enum ggml_type any_type(void) {
    static const enum ggml_type types[] = { GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_I32, GGML_TYPE_BF16, GGML_TYPE_I8, GGML_TYPE_I64 };
    return types[below(6)];
}

// Plain, a part of a larger tensor, or permuted from dim `first_free` on.
static tensor * strided(enum ggml_type type, const int64_t * ne, int first_free) {
    int order[4] = { 0, 1, 2, 3 };
    int64_t own[4], outer[4];
    const bool is_permuted = below(2), is_part = !below(3);
    for (int k = first_free + 1; is_permuted && k < 4; k++) {
        const int other = first_free + below(k + 1 - first_free), held = order[k];
        order[k] = order[other];
        order[other] = held;
    }
    for (int k = 0; k < 4; k++) {
        own[k] = ne[order[k]];
        outer[k] = own[k] + (is_part ? below(2) : 0);
    }
    tensor * x = ggml_new_tensor(ctx, type, 4, outer);
    x = ggml_view_4d(ctx, x, own[0], own[1], own[2], own[3], x->nb[1], x->nb[2], x->nb[3], (size_t) (outer[0] - own[0])*x->nb[0]);
    return ggml_permute(ctx, x, order[0], order[1], order[2], order[3]);
}

static tensor * random_tensor(enum ggml_type type, int64_t most, int first_free) {
    int64_t ne[4];
    random_shape(ne, most);
    return strided(type, ne, first_free);
}

static tensor * make_cont(void) {
    tensor * x = random_tensor(any_type(), 20000, 0);
    return below(3) ? ggml_cont(ctx, x) : below(2) ? ggml_dup(ctx, x) : ggml_cont_2d(ctx, x, x->ne[1]*x->ne[3], x->ne[0]*x->ne[2]);
}

static tensor * make_cpy(void) {
    tensor * x = random_tensor(any_type(), 20000, 0);
    const int64_t other[] = { x->ne[2], x->ne[0], x->ne[3], x->ne[1] };
    const enum ggml_type type = x->type == GGML_TYPE_F32 && !below(4) ? GGML_TYPE_F16 : x->type;
    return ggml_cpy(ctx, x, strided(type, below(3) || type != x->type ? x->ne : other, 0));
}

static tensor * make_concat(void) {
    tensor * a = random_tensor(below(2) ? GGML_TYPE_F32 : GGML_TYPE_F16, 10000, 0);
    const int dim = below(4);
    int64_t ne[4];
    memcpy(ne, a->ne, sizeof(ne));
    ne[dim] = 1 + below(5);
    return ggml_concat(ctx, a, strided(a->type, ne, 0), dim);
}

static tensor * make_repeat(void) {
    int64_t times[4];
    random_shape(times, 100);
    tensor * x = random_tensor(below(2) ? GGML_TYPE_F32 : GGML_TYPE_F16, 400, 1);
    return ggml_repeat_4d(ctx, x, x->ne[0]*times[0], x->ne[1]*times[1], x->ne[2]*times[2], x->ne[3]*times[3]);
}

static tensor * make_upscale(void) {
    tensor * x = random_tensor(GGML_TYPE_F32, 2000, 0);
    int64_t ne[4];
    for (int k = 0; k < 4; k++) {
        ne[k] = x->ne[k]*(1 + below(k < 2 ? 4 : 2));
    }
    ne[0] += !below(6);
    return ggml_interpolate(ctx, x, ne[0], ne[1], ne[2], ne[3], below(6) ? GGML_SCALE_MODE_NEAREST : GGML_SCALE_MODE_BILINEAR);
}

static tensor * make_pad(void) {
    int pads[8];
    for (int k = 0; k < 8; k++) {
        pads[k] = below(k < 4 ? 4 : 2);
    }
    tensor * x = random_tensor(GGML_TYPE_F32, 3000, 1);
    return ggml_pad_ext(ctx, x, pads[0], pads[1], pads[2], pads[3], pads[4], pads[5], pads[6], pads[7]);
}

struct window {
    int in, taps, step, pad, dilation;
};

static struct window random_window(int most) {
    struct window w;
    w.taps     = below(8) ? 1 + below(3) : 7;
    w.step     = below(2) ? 1 : 1 + below(3);
    w.pad      = below(2) ? 0 : below(4);
    w.dilation = below(3) ? 1 : 2;
    w.in       = (w.taps - 1)*w.dilation + 1 + below(most);
    return w;
}

static tensor * make_im2col(void) {
    const int rank = 1 + below(2), channels = 1 + below(below(3) ? 5 : 45), images = 1 + below(2);
    const struct window w = random_window(45), h = random_window(4);
    const enum ggml_type to = below(3) ? GGML_TYPE_F16 : GGML_TYPE_F32, from = below(4) ? GGML_TYPE_F32 : to;
    const int64_t line[] = { w.in, channels, images, 1 }, plane[] = { w.in, h.in, channels, images };
    tensor * kernel = rank == 1 ? ggml_new_tensor_2d(ctx, GGML_TYPE_F16, w.taps, channels)
                                : ggml_new_tensor_3d(ctx, GGML_TYPE_F16, w.taps, h.taps, channels);
    tensor * x = strided(from, rank == 1 ? line : plane, rank);
    return ggml_im2col(ctx, kernel, x, w.step, h.step, w.pad, h.pad*(rank == 2 || h.taps == 7), w.dilation, h.dilation, rank == 2, to);
}

static tensor * make_im2col_3d(void) {
    const int channels = 1 + below(below(3) ? 3 : 12), images = 1 + below(2);
    const struct window w = random_window(12), h = random_window(2), d = random_window(2);
    const int64_t ne[] = { w.in, h.in, d.in, channels*images };
    const enum ggml_type to = below(3) ? GGML_TYPE_F16 : GGML_TYPE_F32;
    tensor * kernel = ggml_new_tensor_4d(ctx, GGML_TYPE_F16, w.taps, h.taps, d.taps, channels);
    return ggml_im2col_3d(ctx, kernel, strided(GGML_TYPE_F32, ne, 1), channels, w.step, h.step, d.step,
                          w.pad/2, h.pad/2, d.pad/2, w.dilation, h.dilation, d.dilation, to);
}

static tensor * make_broadcast(void) {
    static tensor * (* const ops[])(struct ggml_context *, tensor *, tensor *) = {
        ggml_add, ggml_sub, ggml_mul, ggml_div, ggml_add_inplace, ggml_mul_inplace };
    tensor * a = random_tensor(below(8) ? GGML_TYPE_F32 : GGML_TYPE_F16, 20000, 1);
    int64_t ne[4];
    for (int k = 0; k < 4; k++) {
        ne[k] = below(2) ? 1 : a->ne[k] % 2 == 0 && below(2) ? 2 : a->ne[k];
    }
    tensor * b = strided(GGML_TYPE_F32, ne, below(2));
    return ops[below(6)](ctx, a, b);
}

static tensor * make_group_norm(void) {
    int64_t ne[4];
    random_shape(ne, 2000);
    const int groups = 1 + below(7);
    tensor * x = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, ne[0] + 12, ne[1], ne[2], ne[3]);
    return below(2) ? ggml_group_norm(ctx, x, groups, 1e-6f) : ggml_group_norm_inplace(ctx, x, groups, 1e-5f);
}

static tensor * make_norm(void) {
    int64_t ne[4];
    random_shape(ne, 60);
    ne[1] += below(20);
    ne[0] = below(8) ? 16*(1 + below(24)) : 40;
    tensor * x = strided(GGML_TYPE_F32, ne, 1);
    return below(2) ? ggml_norm(ctx, x, 1e-5f) : ggml_norm_inplace(ctx, x, 1e-12f);
}

static tensor * make_depthwise(void) {
    const struct window w = random_window(20), h = random_window(6);
    const int channels = below(8) ? 16*(1 + below(3)) : 24, images = 1 + below(2);
    tensor * kernel = ggml_permute(ctx, ggml_new_tensor_4d(ctx, GGML_TYPE_F32, channels, 1, w.taps, h.taps), 3, 2, 0, 1);
    tensor * x = ggml_permute(ctx, ggml_new_tensor_4d(ctx, GGML_TYPE_F32, channels, w.in + 1, h.in, images), 2, 0, 1, 3);
    return ggml_conv_2d_dw_direct(ctx, kernel, x, w.step, h.step, w.pad, h.pad, w.dilation, h.dilation);
}

static tensor * make_pool_2d(void) {
    const struct window w = random_window(60), h = random_window(20);
    tensor * x = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, w.in, h.in, 3, 1 + below(2));
    return ggml_pool_2d(ctx, x, below(2) ? GGML_OP_POOL_MAX : GGML_OP_POOL_AVG, w.taps, h.taps, w.step, h.step, (float) w.pad, (float) h.pad);
}

static tensor * make_mul_mat(void) {
    const enum ggml_type type = below(3) ? GGML_TYPE_F16 : GGML_TYPE_F32;
    const int length = below(2) ? 64 << below(6) : 1 + below(below(4) ? 300 : 3500), shared = 1 + below(2);
    int64_t a[] = { length, 28 + below(length > 500 ? 12 : 120), shared, 1 }, b[] = { length, 1, shared, 1 };
    b[1] += below(30);
    b[2 + below(2)] *= length > 500 ? 1 : 2;
    tensor * left = strided(type, a, 1);
    return ggml_mul_mat(ctx, left, strided(below(8) ? type : GGML_TYPE_F32, b, 1));
}

static const struct kind {
    const char * name;
    tensor * (*make)(void);
    bool only_moves;
} kinds[] = {
    { "cont", make_cont, true },            { "cpy", make_cpy, true },                { "concat", make_concat, true },
    { "repeat", make_repeat, true },        { "upscale", make_upscale, true },        { "pad", make_pad, true },
    { "im2col", make_im2col, true },        { "im2col_3d", make_im2col_3d, true },    { "broadcast", make_broadcast, false },
    { "pool_2d", make_pool_2d, false },     { "group_norm", make_group_norm, false }, { "mul_mat", make_mul_mat, false },
    { "norm", make_norm, false },           { "depthwise", make_depthwise, false },
};

#define N_KINDS ((int) (sizeof(kinds)/sizeof(kinds[0])))

// Either any bits, NaNs and ties of f16 among them, or numbers below 4 in size.
static void fill(tensor * x, bool with_any_bits) {
    const size_t unit = ggml_type_size(x->type);
    for (int64_t i = 0; i < ggml_nelements(x); i++) {
        const uint32_t high = (uint32_t) below(1 << 16), low = (uint32_t) (state >> 16);
        uint64_t bits = (uint64_t) low << 32 | high << 16 | (low & (low % 4 ? 0xffff : 0xf000));
        if (!with_any_bits && x->type == GGML_TYPE_F32) {
            bits = (bits & 0x83ffffff) + 0x3c800000;
        } else if (!with_any_bits && x->type == GGML_TYPE_F16) {
            bits = (high & 0x9fff) + 0x2400;
        }
        memcpy((char *) x->data + (size_t) i*unit, &bits, unit);
    }
}

// What a random fill lacks: rows whose sum depends on its order, and places that a mask hides.
static void add_extremes(const tensor * node) {
    const tensor * mask = node->op == GGML_OP_FLASH_ATTN_EXT ? node->src[3] : NULL;
    const int64_t start = mask ? below((int) mask->ne[0]) : 0, width = below(2) ? 1 + below(50) : 2000;
    for (int64_t i = 0; mask && i < ggml_nelements(mask); i++) {  // a band, which leaves some rows without a key
        const int64_t diagonal = i % mask->ne[0] - i/mask->ne[0] % mask->ne[1] + 3;
        if (diagonal > start || diagonal <= start - width) {
            ((ggml_fp16_t *) mask->data)[i] = ggml_fp32_to_fp16(-INFINITY);
        }
    }
    const tensor * v = mask && below(2) ? node->src[2] : NULL;
    for (int64_t key = 3; v && key < v->ne[1]; key += 29) {  // keys that no query sees, whose values are NaN
        for (int64_t row = 0; row < ggml_nrows(mask); row++) {
            ((ggml_fp16_t *) mask->data)[row*mask->ne[0] + key] = ggml_fp32_to_fp16(-INFINITY);
        }
        memset((char *) v->data + (size_t) key*v->nb[1], 0xff, v->nb[0]);
    }
    const tensor * x = node->op == GGML_OP_NORM ? node->src[0] : node->op == GGML_OP_SOFT_MAX ? node->src[1] : NULL;
    for (int64_t i = 0; x && i < x->ne[1]; i += 2) {
        float * row = (float *) (void *) ((char *) x->data + (size_t) i*x->nb[1]);
        row[1]            = node->op == GGML_OP_NORM ? 1e15f : -INFINITY;
        row[x->ne[0] - 2] = node->op == GGML_OP_NORM ? -1e15f : -100;
    }
}
