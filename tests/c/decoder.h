// A decoder of latent images or videos, as ports write them with stock calls.

#include "ggml.h"

struct decoder {
    struct ggml_context * weights, * ctx;
    struct ggml_tensor  * next;  // of the weights, which the first build makes and later ones find in order
    bool is_video, is_made;
};

static struct ggml_tensor * weight(struct decoder * d, enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    if (!d->is_made) {
        return ggml_new_tensor_4d(d->weights, type, ne0, ne1, ne2, ne3);
    }
    return d->next = d->next ? ggml_get_next_tensor(d->weights, d->next) : ggml_get_first_tensor(d->weights);
}

static int64_t channels_of(const struct decoder * d, const struct ggml_tensor * x) {
    return x->ne[d->is_video ? 3 : 2];
}

static struct ggml_tensor * per_channel(struct decoder * d, int64_t channels) {
    return weight(d, GGML_TYPE_F32, 1, 1, d->is_video ? 1 : channels, d->is_video ? channels : 1);
}

static struct ggml_tensor * convolution(struct decoder * d, struct ggml_tensor * x, int64_t out, int taps) {
    const int64_t in = channels_of(d, x);
    if (d->is_video) {
        // Causal in time, so the first frame stands in for those before it.
        struct ggml_tensor * first = ggml_view_4d(d->ctx, x, x->ne[0], x->ne[1], 1, in, x->nb[1], x->nb[2], x->nb[3], 0);
        x = taps == 1 ? x : ggml_concat(d->ctx, ggml_repeat_4d(d->ctx, first, x->ne[0], x->ne[1], taps - 1, in), x, 2);
        x = ggml_conv_3d(d->ctx, weight(d, GGML_TYPE_F16, taps, taps, taps, in*out), x, in, 1, 1, 1, taps/2, taps/2, 0, 1, 1, 1);
    } else {
        x = ggml_conv_2d(d->ctx, weight(d, GGML_TYPE_F16, taps, taps, in, out), x, 1, 1, taps/2, taps/2, 1, 1);
    }
    return ggml_add_inplace(d->ctx, x, per_channel(d, out));
}

static struct ggml_tensor * activation(struct decoder * d, struct ggml_tensor * x) {
    if (d->is_video) {
        x = ggml_rms_norm(d->ctx, ggml_cont(d->ctx, ggml_permute(d->ctx, x, 1, 2, 3, 0)), 1e-6f);
        x = ggml_cont(d->ctx, ggml_permute(d->ctx, x, 3, 0, 1, 2));
    } else {
        x = ggml_group_norm(d->ctx, x, 8, 1e-6f);
    }
    x = ggml_mul(d->ctx, x, per_channel(d, channels_of(d, x)));
    return ggml_silu_inplace(d->ctx, ggml_add(d->ctx, x, per_channel(d, channels_of(d, x))));
}

static struct ggml_tensor * residual_block(struct decoder * d, struct ggml_tensor * x, int64_t out) {
    struct ggml_tensor * y = convolution(d, activation(d, convolution(d, activation(d, x), out, 3)), out, 3);
    return ggml_add(d->ctx, y, channels_of(d, x) == out ? x : convolution(d, x, out, 1));
}

// The input is the first of the weights. The result is 8 times as wide and high, and the last stage has `width` channels.
static struct ggml_tensor * decode(struct decoder * d, int64_t side, int64_t width) {
    d->next = NULL;
    struct ggml_tensor * x = convolution(d, weight(d, GGML_TYPE_F32, side, side, d->is_video ? 2 : 4, d->is_video ? 4 : 1), 4*width, 3);
    for (int stage = 0; stage < 4; stage++) {
        x = stage == 0 ? x : ggml_upscale(d->ctx, x, 2, GGML_SCALE_MODE_NEAREST);
        x = residual_block(d, x, stage < 2 ? 4*width : stage == 2 ? 2*width : width);
    }
    x = convolution(d, activation(d, x), 3, 3);
    d->is_made = true;
    return x;
}

static void randomize(struct ggml_context * weights) {
    uint32_t bits = 1;
    for (struct ggml_tensor * x = ggml_get_first_tensor(weights); x; x = ggml_get_next_tensor(weights, x)) {
        for (int64_t i = 0, count = ggml_nelements(x); i < count; i++) {
            bits = bits*1664525u + 1013904223u;
            const float value = (float) (bits >> 8)/(1 << 23) - 1;
            if (x->type == GGML_TYPE_F16) {
                ((ggml_fp16_t *) x->data)[i] = ggml_fp32_to_fp16(value/32);
            } else {
                ((float *) x->data)[i] = value;
            }
        }
    }
}
