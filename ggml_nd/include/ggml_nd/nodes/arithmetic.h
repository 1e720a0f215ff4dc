//
// Arithmetic in ggml's own order of operations: broadcasts, group_norm and pool_2d
//

static inline int64_t ggml_nd_i_wrap(int64_t index, int64_t size) {
    return size == 1 ? 0 : index < size ? index : index % size;
}

// ggml divides several times to find each row, and where one number of b serves a row, starts a loop for each element.
#define GGML_ND_I_DEFINE_BROADCAST(TARGET, bits, name, op)                                                        \
    TARGET GGML_ND_I_KERNEL(name##_##bits) {                                                                      \
        typedef ggml_nd_i_f##bits vector;                                                                         \
        const struct ggml_tensor a = *dst->src[0], b = *dst->src[1], out = *dst;  /* which no store can change */ \
        const int64_t lanes = (int64_t) (sizeof(vector)/sizeof(float)), length = out.ne[0];                       \
        GGML_ND_I_EACH_ROW(r, out.ne) {                                                                           \
            const float * x = ggml_nd_i_row(&a, r.i1, r.i2, r.i3);                                                \
            float       * y = ggml_nd_i_row(&out, r.i1, r.i2, r.i3);                                              \
            const float * z = ggml_nd_i_row(                                                                      \
                &b, ggml_nd_i_wrap(r.i1, b.ne[1]), ggml_nd_i_wrap(r.i2, b.ne[2]), ggml_nd_i_wrap(r.i3, b.ne[3])); \
            const float first = z[0];                                                                             \
            int64_t i = 0;                                                                                        \
            if (b.ne[0] == 1) {                                                                                   \
                for (; i + lanes <= length; i += lanes) { *(vector *) (y + i) = *(const vector *) (x + i) op first; } \
                for (; i < length; i++)                 { y[i] = x[i] op first; }                                 \
            } else {                                                                                              \
                for (; i + lanes <= length; i += lanes) { *(vector *) (y + i) = *(const vector *) (x + i) op *(const vector *) (z + i); } \
                for (; i < length; i++)                 { y[i] = x[i] op z[i]; }                                  \
            }                                                                                                     \
        }                                                                                                         \
        GGML_UNUSED(userdata);                                                                                    \
    }

#define GGML_ND_I_DEFINE_BROADCASTS(TARGET, bits)                                                                 \
    GGML_ND_I_DEFINE_BROADCAST(TARGET, bits, add, +) GGML_ND_I_DEFINE_BROADCAST(TARGET, bits, sub, -)             \
    GGML_ND_I_DEFINE_BROADCAST(TARGET, bits, mul, *) GGML_ND_I_DEFINE_BROADCAST(TARGET, bits, div, /)

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_BROADCASTS)

// On long rows ggml is as fast, and can work in place. It also fuses rms_norm with a product that follows.
static inline bool ggml_nd_i_suits_broadcast(const struct ggml_tensor * node) {
    const struct ggml_tensor * a = node->src[0], * b = node->src[1];
    const bool has_short_rows = GGML_ND_VECTOR_BYTES && b->ne[0] == a->ne[0] && a->ne[0] <= 192 && ggml_nd_i_has_rows(b) &&
                                !(node->op == GGML_OP_MUL && (a->op == GGML_OP_RMS_NORM || b->op == GGML_OP_RMS_NORM));
    return ggml_nd_i_has_f32_rows(a) && ggml_nd_i_has_f32_rows(node) && b->type == GGML_TYPE_F32 && (b->ne[0] == 1 || has_short_rows) &&
           a->ne[0] >= 4 && !ggml_nd_i_may_overlap(node, b) && !ggml_nd_i_may_overlap_itself(node);
}

// ggml sums each row in a double, one element after another, and each addition waits for the last. Several rows at a
// time fill those waits. With `is_centred` these are the sums of squares about `mean`.
GGML_ND_I_INLINE double ggml_nd_i_sum_rows(const float * x, int64_t length, int64_t rows, bool is_centred, float mean) {
    enum { together = 8 };
    double total = 0;
    for (int64_t first = 0; first < rows; first += together) {
        const float * from[together];
        double        sums[together];
        GGML_ND_I_FOR(k, together) {
            from[k] = x + ggml_nd_i_min(first + k, rows - 1)*length;
            sums[k] = 0;
        }
        for (int64_t i = 0; i < length; i++) {
            GGML_ND_I_FOR(k, together) {
                const float centred = from[k][i] - mean;
                sums[k] += (double) (is_centred ? centred*centred : from[k][i]);
            }
        }
        GGML_ND_I_FOR(k, together) {
            total += first + k < rows ? sums[k] : 0;
        }
    }
    return total;
}

GGML_ND_I_KERNEL(group_norm) {
    const int64_t groups = ggml_nd_i_params(dst)[0], channels = ggml_nd_i_ceil_div(dst->ne[2], groups);
    for (int64_t job = ith; job < groups*dst->ne[3]; job += nth) {
        const int64_t first = job % groups*channels, rows = ggml_nd_i_min(channels, dst->ne[2] - first)*dst->ne[1];
        if (rows <= 0) {
            continue;
        }
        const int64_t count = rows*dst->ne[0], vectors = count - count % GGML_ND_I_LANES;
        const float * x = ggml_nd_i_row(dst->src[0], 0, first, job/groups);
        float       * y = ggml_nd_i_row(dst, 0, first, job/groups);
        const float mean     = (float) (ggml_nd_i_sum_rows(x, dst->ne[0], rows, false, 0)/(double) count);
        const float variance = (float) (ggml_nd_i_sum_rows(x, dst->ne[0], rows, true, mean)/(double) count);
        const float scale    = 1.0f/sqrtf(variance + ggml_nd_i_float_param(dst, 1));
        for (int64_t i = 0; i < vectors; i += GGML_ND_I_LANES) {
            *(ggml_nd_i_floats *) (y + i) = (*(const ggml_nd_i_floats *) (x + i) - mean)*scale;
        }
        for (int64_t i = vectors; i < count; i++) {
            y[i] = (x[i] - mean)*scale;
        }
    }
    GGML_UNUSED(userdata);
}

static inline bool ggml_nd_i_suits_group_norm(const struct ggml_tensor * node) {
    const struct ggml_tensor * x = node->src[0];
    return x->type == GGML_TYPE_F32 && ggml_is_contiguous(x) && ggml_is_contiguous(node) && node->op_params[0] > 0 &&
           !ggml_nd_i_has_params_from(node, 2) && x->ne[0] >= 16 && x->ne[1]*x->ne[2] >= 8*(int64_t) node->op_params[0];
}

// Tap by tap over a whole row of the result, and on every thread, where ggml uses one.
GGML_ND_I_KERNEL(pool_2d) {
    const struct ggml_tensor * x = dst->src[0];
    const int32_t * params = ggml_nd_i_params(dst), * taps = params + 1, * step = params + 3, * pad = params + 5;
    const bool is_max = params[0] == GGML_OP_POOL_MAX;
    const int64_t width = dst->ne[0], stride = step[0];
    GGML_ND_I_EACH_ROW(r, dst->ne) {
        float * y = ggml_nd_i_row(dst, r.i1, r.i2, r.i3);
        for (int64_t i = 0; i < width; i++) {
            y[i] = is_max ? -FLT_MAX : 0;
        }
        const int64_t top = r.i1*step[1] - pad[1];
        for (int64_t row = ggml_nd_i_max(top, 0); row < ggml_nd_i_min(top + taps[1], x->ne[1]); row++) {
            const float * from = ggml_nd_i_row(x, row, r.i2, r.i3);
            for (int64_t left = -pad[0]; left < taps[0] - pad[0]; left++) {
                const struct ggml_nd_i_range inside = ggml_nd_i_inside(left, stride, width, x->ne[0]);
                for (int64_t i = inside.begin; is_max && i < inside.end; i++) {
                    const float value = from[left + i*stride], most = y[i];
                    y[i] = value < most ? most : value;
                }
                for (int64_t i = inside.begin; !is_max && i < inside.end; i++) {
                    y[i] += from[left + i*stride];
                }
            }
        }
        for (int64_t i = 0; !is_max && i < width; i++) {
            y[i] /= (float) (taps[0]*taps[1]);
        }
    }
    GGML_UNUSED(userdata);
}

static inline bool ggml_nd_i_suits_pool_2d(const struct ggml_tensor * node) {
    const struct ggml_tensor * x = node->src[0];
    const int32_t * params = node->op_params;
    // ggml steps from plane to plane by nb[2] alone.
    return ggml_nd_i_has_f32_rows(x) && ggml_is_contiguous(x) && x->nb[2] == (size_t) (x->ne[0]*x->ne[1])*sizeof(float) &&
           (params[0] == GGML_OP_POOL_MAX || params[0] == GGML_OP_POOL_AVG) && params[3] > 0 &&
           !ggml_nd_i_has_params_from(node, 7) && node->ne[0] >= 12;
}
