//
// ggml_nd_conv
//

static inline void ggml_nd_i_choose_group(struct ggml_nd_i_product * p, int64_t group) {
    const struct ggml_tensor * dst = p->dst, * x = dst->src[1];
    const struct ggml_nd_i_matrix pixels = { GGML_TYPE_F32, (const char *) x->data, 4*x->ne[0] };
    p->group        = group;
    p->first_column = group*p->columns;
    p->weights      = ggml_nd_i_corner(ggml_nd_i_matrix_of(dst->src[0], 0, 0), p->first_column, 0);
    p->x            = p->windows ? pixels : ggml_nd_i_corner(pixels, 0, group*p->length);
    p->y            = ggml_nd_i_sheet_at((float *) dst->data + p->first_column, dst->ne[0]);
    p->packed       = p->fusion && p->fusion->packed ? p->fusion->packed + group*ggml_nd_i_packed_floats(p->columns, p->length) : NULL;
}

GGML_ND_I_KERNEL(conv) {
    if (ggml_is_empty(dst)) {
        return;
    }
    const struct ggml_nd_i_windows w = ggml_nd_i_windows_of(dst);
    struct ggml_nd_i_product p = ggml_nd_i_product_of(dst, userdata, w.group_out);
    p.windows = ggml_nd_i_is_pointwise(&w) ? NULL : &w;
    if (ggml_nd_i_is_channelwise(&w)) {
        ggml_nd_i_channelwise(dst, p.fusion, &w, ggml_nd_i_matrix_of(dst->src[0], 0, 0), false, ith, nth);
    } else {
        ggml_nd_i_multiply_each(&p, ggml_nrows(dst), w.groups, ggml_nd_i_choose_group, ith, nth);
    }
}

// A convolution whose channels lie innermost, without im2col. For the CPU only.
//
// x is contiguous f32 of [channels, width, height, batch], and so is the result. The weight is a matrix of any type with
// a row for each channel of the result. A row is ordered by the kernel's row, its column, and the channel, as
// weight.permute(0, 2, 3, 1) is in PyTorch. Where a row covers only a part of x's channels, the convolution is grouped.
static inline struct ggml_tensor * ggml_nd_conv(struct ggml_context * ctx, struct ggml_tensor * weight, struct ggml_tensor * x,
        int kernel_w, int kernel_h, int stride_w, int stride_h, int padding_w, int padding_h, int dilation_w, int dilation_h) {
    const int32_t params[] = { kernel_w, kernel_h, stride_w, stride_h, padding_w, padding_h, dilation_w, dilation_h };
    for (int k = 0; k < 8; k++) {
        GGML_ASSERT(params[k] >= (k/2 == 2 ? 0 : 1) && "ggml_nd_conv: a padding is negative, or another number is below 1");
    }
    GGML_ASSERT(x->type == GGML_TYPE_F32 && ggml_is_contiguous(x) && "ggml_nd_conv: x must be contiguous f32");
    GGML_ASSERT(ggml_is_matrix(weight) && ggml_is_contiguous(weight) && ggml_nd_i_has_rows(weight) && ggml_nd_i_can_widen(weight->type) &&
                "ggml_nd_conv: the weight must be a contiguous matrix of floats or of a quantized type");
    const int64_t taps = (int64_t) kernel_w*kernel_h, group_in = weight->ne[0]/taps;
    GGML_ASSERT(group_in > 0 && group_in*taps == weight->ne[0] && x->ne[0] >= group_in && x->ne[0] % group_in == 0 &&
                weight->ne[1] % (x->ne[0]/group_in) == 0 && "ggml_nd_conv: the weight does not fit the kernel and the channels");
    const int64_t across = x->ne[1] + 2*(int64_t) padding_w - (int64_t) dilation_w*(kernel_w - 1) - 1;
    const int64_t down   = x->ne[2] + 2*(int64_t) padding_h - (int64_t) dilation_h*(kernel_h - 1) - 1;
    GGML_ASSERT(across >= 0 && down >= 0 && "ggml_nd_conv: the kernel is larger than the padded image");
    struct ggml_tensor * sources[] = { weight, x };
    return ggml_nd_i_own_op(ggml_custom_4d(ctx, GGML_TYPE_F32, weight->ne[1], across/stride_w + 1, down/stride_h + 1, x->ne[3],
                                           sources, 2, ggml_nd_i_conv, GGML_N_TASKS_MAX, NULL), GGML_ND_I_CONV, params, sizeof(params));
}
