//
// Nodes that only move data: cont, cpy, dup, concat, repeat, upscale and pad
//

#define GGML_ND_I_SHORT_ROW 64  // for longer rows, ggml's memcpy of each is as fast

static inline void ggml_nd_i_copy_box(
        char * dst, const size_t * dst_nb, const struct ggml_tensor * x, const size_t * x_nb, const int64_t * ne, int ith, int nth) {
    struct ggml_nd_i_tiling p;
    ggml_nd_i_start(&p, (int64_t) ggml_type_size(x->type));
    for (int dim = 0; dim < GGML_MAX_DIMS; dim++) {
        ggml_nd_i_add_axis(&p, ne[dim], (int64_t) x_nb[dim], (int64_t) dst_nb[dim]);
    }
    ggml_nd_i_plan(&p, nth);
    ggml_nd_i_run(&p, dst, (const char *) x->data, ith, nth);
}

// Where the shapes differ, one side is contiguous, and takes the other's shape.
GGML_ND_I_KERNEL(dup) {
    const struct ggml_tensor * x = dst->src[0];
    const bool is_alike = ggml_are_same_shape(x, dst), has_shape_of_x = is_alike || ggml_is_contiguous(dst);
    const int64_t * ne = has_shape_of_x ? x->ne : dst->ne;
    size_t dense[GGML_MAX_DIMS] = { ggml_type_size(x->type), 0, 0, 0 };
    for (int dim = 1; dim < GGML_MAX_DIMS; dim++) {
        dense[dim] = dense[dim - 1]*(size_t) ne[dim - 1];
    }
    const size_t * dst_nb = is_alike || !has_shape_of_x ? dst->nb : dense;
    ggml_nd_i_copy_box((char *) dst->data, dst_nb, x, has_shape_of_x ? x->nb : dense, ne, ith, nth);
    GGML_UNUSED(userdata);
}

static inline bool ggml_nd_i_is_plain_move(const struct ggml_tensor * node, const struct ggml_tensor * x) {
    return x->type == node->type && ggml_blck_size(x->type) == 1 && !ggml_nd_i_may_overlap(node, x);
}

static inline bool ggml_nd_i_has_long_rows(const struct ggml_tensor * x) {
    return ggml_nd_i_has_rows(x) && (size_t) x->ne[0]*x->nb[0] > GGML_ND_I_SHORT_ROW;
}

static inline ggml_custom_op_t ggml_nd_i_for_dup(const struct ggml_tensor * node) {
    const struct ggml_tensor * x = node->src[0];
    const bool is_alike = ggml_are_same_shape(x, node), reads_flat = ggml_is_contiguous(x), writes_flat = ggml_is_contiguous(node);
    if (!ggml_nd_i_is_plain_move(node, x) || ggml_nd_i_may_overlap_itself(node) || !(is_alike || reads_flat || writes_flat)) {
        return NULL;
    }
    const bool goes_by_rows = writes_flat || (is_alike && ggml_nd_i_has_rows(node));
    return (reads_flat && writes_flat) || (goes_by_rows && ggml_nd_i_has_long_rows(x)) ? NULL : ggml_nd_i_dup;
}

GGML_ND_I_KERNEL(concat) {
    const struct ggml_tensor * a = dst->src[0], * b = dst->src[1];
    const int dim = ggml_nd_i_params(dst)[0];
    ggml_nd_i_copy_box((char *) dst->data, dst->nb, a, a->nb, a->ne, ith, nth);
    ggml_nd_i_copy_box((char *) dst->data + (size_t) a->ne[dim]*dst->nb[dim], dst->nb, b, b->nb, b->ne, ith, nth);
    GGML_UNUSED(userdata);
}

// Since 1.0, ggml joins and pads by rows, not by elements.
static inline ggml_custom_op_t ggml_nd_i_for_concat(const struct ggml_tensor * node, bool goes_by_rows) {
    const struct ggml_tensor * a = node->src[0], * b = node->src[1];
    const bool is_fast = goes_by_rows && (ggml_nd_i_has_long_rows(a) || ggml_nd_i_has_long_rows(b));
    return !is_fast && ggml_nd_i_is_plain_move(node, a) && ggml_nd_i_is_plain_move(node, b) ? ggml_nd_i_concat : NULL;
}

// Along each dim, either the whole source repeats or each of its elements does.
static inline void ggml_nd_i_multiply(struct ggml_tensor * dst, bool by_element, int ith, int nth) {
    const struct ggml_tensor * x = dst->src[0];
    struct ggml_nd_i_axis axes[2*GGML_MAX_DIMS];
    for (int dim = 0; dim < GGML_MAX_DIMS; dim++) {
        const struct ggml_nd_i_axis own = { x->ne[dim], (int64_t) x->nb[dim] }, again = { dst->ne[dim]/x->ne[dim], 0 };
        axes[2*(GGML_MAX_DIMS - 1 - dim)]     = by_element ? own : again;
        axes[2*(GGML_MAX_DIMS - 1 - dim) + 1] = by_element ? again : own;
    }
    ggml_nd_i_copy((char *) dst->data, (const char *) x->data, (int64_t) ggml_type_size(x->type), 2*GGML_MAX_DIMS, axes, ith, nth);
}

GGML_ND_I_KERNEL(repeat) {
    ggml_nd_i_multiply(dst, false, ith, nth);
    GGML_UNUSED(userdata);
}

GGML_ND_I_KERNEL(upscale) {
    ggml_nd_i_multiply(dst, true, ith, nth);
    GGML_UNUSED(userdata);
}

static inline ggml_custom_op_t ggml_nd_i_for_repeat(const struct ggml_tensor * node) {
    const struct ggml_tensor * x = node->src[0];
    const bool is_fast = ggml_nd_i_has_long_rows(x) && ggml_nbytes(node) < 4 << 20;  // though on one thread
    return !is_fast && ggml_nd_i_is_plain_move(node, x) && ggml_nd_i_has_rows(x) && ggml_is_contiguous(node) ? ggml_nd_i_repeat : NULL;
}

static inline ggml_custom_op_t ggml_nd_i_for_upscale(const struct ggml_tensor * node) {
    const struct ggml_tensor * x = node->src[0];
    for (int dim = 0; dim < GGML_MAX_DIMS; dim++) {
        // ggml divides indices as floats, which is exact only for small ones.
        if (x->ne[dim] == 0 || node->ne[dim] % x->ne[dim] != 0 || node->ne[dim] > 1 << 20) {
            return NULL;
        }
    }
    const bool is_nearest = node->op_params[0] == GGML_SCALE_MODE_NEAREST && !ggml_nd_i_has_params_from(node, 1);
    return is_nearest && ggml_nd_i_is_plain_move(node, x) && ggml_is_contiguous(node) ? ggml_nd_i_upscale : NULL;
}

GGML_ND_I_KERNEL(pad) {
    const struct ggml_tensor * x = dst->src[0];
    const int32_t * pads = ggml_nd_i_params(dst);  // before and after each dim
    GGML_ND_I_EACH_ROW(r, dst->ne) {
        float * y = ggml_nd_i_row(dst, r.i1, r.i2, r.i3);
        const int64_t i1 = r.i1 - pads[2], i2 = r.i2 - pads[4], i3 = r.i3 - pads[6];
        if (i1 < 0 || i1 >= x->ne[1] || i2 < 0 || i2 >= x->ne[2] || i3 < 0 || i3 >= x->ne[3]) {
            memset(y, 0, (size_t) dst->ne[0]*sizeof(float));
            continue;
        }
        memset(y, 0, (size_t) pads[0]*sizeof(float));
        memcpy(y + pads[0], ggml_nd_i_row(x, i1, i2, i3), (size_t) x->ne[0]*sizeof(float));
        memset(y + pads[0] + x->ne[0], 0, (size_t) pads[1]*sizeof(float));
    }
    GGML_UNUSED(userdata);
}

static inline ggml_custom_op_t ggml_nd_i_for_pad(const struct ggml_tensor * node, bool goes_by_rows) {
    const struct ggml_tensor * x = node->src[0];
    for (int k = 0; k < 2*GGML_MAX_DIMS; k++) {
        if (node->op_params[k] < 0) {
            return NULL;
        }
    }
    const bool is_circular = ggml_nd_i_has_params_from(node, 2*GGML_MAX_DIMS);
    return !goes_by_rows && !is_circular && ggml_nd_i_has_f32_rows(x) && x->ne[0] >= 8 && !ggml_is_empty(x) ? ggml_nd_i_pad : NULL;
}
