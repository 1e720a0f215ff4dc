//
// ggml_nd_gelu_erf
//

#define GGML_ND_I_GELU_STEP 16  // counts are multiples of this

#if GGML_ND_VECTOR_BYTES

#define GGML_ND_I_DEFINE_GELU(TARGET, bits)                                                                  \
    TARGET static inline void ggml_nd_i_gelu_run_##bits(float * y, const float * x, int64_t count) {         \
        typedef ggml_nd_i_f##bits vector;                                                                    \
        for (int64_t i = 0; i < count; i += bits/32) {                                                       \
            *(vector *) (y + i) = ggml_nd_i_gelu_##bits(*(const vector *) (x + i));                          \
        }                                                                                                    \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_GELU)

#endif

static inline void ggml_nd_i_gelu_run(float * y, const float * x, int64_t count) {
#if GGML_ND_VECTOR_BYTES
    GGML_ND_I_WIDEST(ggml_nd_i_gelu_run)(y, x, count);
#else
    for (int64_t i = 0; i < count; i++) {
        y[i] = 0.5f*x[i]*(1 + erff(0.70710678f*x[i]));
    }
#endif
}

// The source's elements lie `stride` bytes apart. It may be the result itself.
static inline void ggml_nd_i_gelu_row(float * y, const char * x, int64_t stride, int64_t count) {
    int64_t done = stride == (int64_t) sizeof(float) ? count - count % GGML_ND_I_GELU_STEP : 0;
    ggml_nd_i_gelu_run(y, (const float *) (const void *) x, done);
    for (; done < count; done += GGML_ND_I_GELU_STEP) {
        const int64_t length = ggml_nd_i_min(GGML_ND_I_GELU_STEP, count - done);
        float stage[GGML_ND_I_GELU_STEP] = { 0 };
        for (int64_t i = 0; i < length; i++) {
            memcpy(&stage[i], x + (done + i)*stride, sizeof(float));
        }
        ggml_nd_i_gelu_run(stage, stage, GGML_ND_I_GELU_STEP);
        memcpy(y + done, stage, (size_t) length*sizeof(float));
    }
}

GGML_ND_I_KERNEL(gelu_erf) {
    const struct ggml_tensor * x = dst->src[0];
    if (ggml_is_contiguous(x) && ggml_is_contiguous(dst)) {
        const int64_t first = ggml_nd_i_share(ggml_nelements(x), ith, nth), end = ggml_nd_i_share(ggml_nelements(x), ith + 1, nth);
        ggml_nd_i_gelu_row((float *) dst->data + first, (const char *) ((const float *) x->data + first), sizeof(float), end - first);
        return;
    }
    GGML_ND_I_EACH_ROW(r, dst->ne) {
        ggml_nd_i_gelu_row(ggml_nd_i_row(dst, r.i1, r.i2, r.i3), ggml_nd_i_at(x, r.i1, r.i2, r.i3), (int64_t) x->nb[0], x->ne[0]);
    }
    GGML_UNUSED(userdata);
}

static inline ggml_custom_op_t ggml_nd_i_for_gelu_erf(const struct ggml_tensor * node) {
    const bool suits = node->src[0]->type == GGML_TYPE_F32 && ggml_nd_i_has_f32_rows(node) && !ggml_nd_i_may_overlap_itself(node);
    const bool has_runs = node->ne[0] >= GGML_ND_I_GELU_STEP || (ggml_is_contiguous(node->src[0]) && ggml_is_contiguous(node));
    return GGML_ND_VECTOR_BYTES && suits && has_runs ? ggml_nd_i_gelu_erf : NULL;
}

// ggml_gelu_erf in vectors, where ggml calls erff for each element. The two differ by at most 1e-6.
// x is f32 with any strides, and the result is contiguous. For the CPU only.
static inline struct ggml_tensor * ggml_nd_gelu_erf(struct ggml_context * ctx, struct ggml_tensor * x) {
    GGML_ASSERT(x->type == GGML_TYPE_F32 && "ggml_nd_gelu_erf: x must be f32");
    return ggml_custom_4d(ctx, x->type, x->ne[0], x->ne[1], x->ne[2], x->ne[3], &x, 1, ggml_nd_i_gelu_erf, GGML_N_TASKS_MAX, NULL);
}
