// Random nodes whose kernels round differently from ggml's, and their values in doubles.

#pragma once

#include "random_nodes.h"

static tensor * make_product(void) {
    const enum ggml_type type = below(3) ? GGML_TYPE_F32 : GGML_TYPE_F16;
    const int length = below(6) ? 1 + below(100) : 500 + below(600), shared = length > 100 ? 1 : 1 + below(2);
    int64_t a[] = { length, 24 + below(length < 8 ? 3500 : 130), shared, 1 }, b[] = { length, 29, shared, 1 };
    b[1] += below(length > 100 || length < 8 ? 12 : 80);
    b[2 + below(2)] *= length > 100 ? 1 : 2;
    tensor * left = strided(type, a, 1);
    return ggml_mul_mat(ctx, left, strided(below(2) ? GGML_TYPE_F32 : type, b, 1));
}

static tensor * make_soft_max(void) {
    int64_t ne[4];
    random_shape(ne, 60);
    ne[0] = 12 + below(below(2) ? 24 : 300);
    tensor * x = ggml_new_tensor(ctx, GGML_TYPE_F32, 4, ne);
    ne[1] += below(2);
    ne[2] = below(2) ? 1 : ne[2];
    ne[3] = ne[3] % 2 == 0 ? 2 : 1;
    tensor * mask = below(2) ? NULL : ggml_new_tensor(ctx, GGML_TYPE_F32, 4, ne);
    const float scale = below(2) ? 0.3f : 16;
    return (below(2) ? ggml_soft_max_ext : ggml_soft_max_ext_inplace)(ctx, x, mask, scale, 0);
}

static tensor * make_gelu_erf(void) {
    tensor * x = random_tensor(GGML_TYPE_F32, 5000, 1);
    return below(2) ? ggml_gelu_erf(ctx, x) : ggml_gelu_erf_inplace(ctx, x);
}

static tensor * make_attention(void) {
    const bool is_long = !below(8);
    const bool is_few = below(2);
    const int size = is_few ? 16 + 16*below(5) : 1 + below(is_long ? 4 : 40), shared = is_long ? 1 : 1 + below(2), images = is_long ? 1 : 1 + below(2);
    int64_t ne[] = { size, is_few ? 1 + below(7) : (is_long ? 100 : 4) + below(40), shared, images };
    ne[2] *= 1 + below(2);
    tensor * q = strided(GGML_TYPE_F32, ne, 1);
    const enum ggml_type type = below(3) ? GGML_TYPE_F32 : GGML_TYPE_F16;
    ne[1] = (is_long ? 1400 : 1) + below(is_few ? 300 : 70);
    ne[2] = shared;
    tensor * k = strided(type, ne, 1);
    ne[0] = is_few ? 16 + 16*below(6) : 1 + below(is_long ? 4 : 70);
    tensor * v = strided(type, ne, 1);
    tensor * mask = ggml_new_tensor_4d(ctx, GGML_TYPE_F16, ne[1], q->ne[1] + below(2), below(2) ? 1 : q->ne[2], below(2) ? 1 : images);
    return ggml_flash_attn_ext(ctx, q, k, v, below(2) ? mask : NULL, 0.25f, 0, 0);
}

static const struct kind rounded_kinds[] = {
    { "mul_mat", make_product, false },   { "soft_max", make_soft_max, false },
    { "gelu_erf", make_gelu_erf, false }, { "attention", make_attention, false } };

static double element(const tensor * x, int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    const void * at = (char *) x->data + (size_t) i0*x->nb[0] + (size_t) i1*x->nb[1] + (size_t) i2*x->nb[2] + (size_t) i3*x->nb[3];
    return x->type == GGML_TYPE_F16 ? ggml_fp16_to_fp32(*(const ggml_fp16_t *) at) : *(const float *) at;
}

static void attend(const tensor * node, double scale, double * y, int64_t head, int64_t query, int64_t i3) {
    const tensor * q = node->src[0], * k = node->src[1], * v = node->src[2], * mask = node->src[3];
    const int64_t shared = head/(q->ne[2]/k->ne[2]);
    double total = 0;
    memset(y, 0, (size_t) v->ne[0]*sizeof(*y));
    for (int64_t key = 0; key < k->ne[1]; key++) {
        double score = 0;
        for (int64_t i = 0; i < q->ne[0]; i++) {
            score += element(q, i, query, head, i3)*element(k, i, key, shared, i3);
        }
        const double weight = exp(scale*score + (mask ? element(mask, key, query, head % mask->ne[2], i3 % mask->ne[3]) : 0));
        total += weight;
        for (int64_t i = 0; weight > 0 && i < v->ne[0]; i++) {
            y[i] += (element(v, i, key, shared, i3) - y[i])*weight/total;
        }
    }
}

// Fills a row of the result, and returns the error that a kernel may make in it.
static double expected_row(const tensor * node, double * y, int64_t i1, int64_t i2, int64_t i3) {
    const tensor * a = node->src[0], * b = node->src[1];
    double total = 0;
    float scale;
    memcpy(&scale, node->op_params, sizeof(scale));
    if (node->op == GGML_OP_FLASH_ATTN_EXT) {
        attend(node, scale, y, i1, i2, i3);
        return 1e-5;
    }
    for (int64_t i = 0; i < node->ne[0]; i++) {
        if (node->op == GGML_OP_MUL_MAT) {
            y[i] = 0;
            for (int64_t k = 0; k < a->ne[0]; k++) {
                y[i] += element(a, k, i, i2/(b->ne[2]/a->ne[2]), i3/(b->ne[3]/a->ne[3]))*element(b, k, i1, i2, i3);
            }
        } else if (node->op == GGML_OP_SOFT_MAX) {
            total += y[i] = exp(scale*element(a, i, i1, i2, i3) + (b ? element(b, i, i1, i2 % b->ne[2], i3 % b->ne[3]) : 0));
        } else {
            const double x = element(a, i, i1, i2, i3);
            y[i] = x*erfc(-x/sqrt(2))/2;
        }
    }
    for (int64_t i = 0; node->op == GGML_OP_SOFT_MAX && i < node->ne[0]; i++) {
        y[i] /= total;
    }
    return node->op == GGML_OP_MUL_MAT ? 1e-6*(double) (a->ne[0] + 4) : node->op == GGML_OP_SOFT_MAX && scale > 1 ? 3e-6 : 3e-7;
}
