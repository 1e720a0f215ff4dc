//
// conv_2d_direct, which here rounds differently from ggml
//
// Each channel is a plane, so the roles in the product are swapped: the kernel's rows are x, and a panel holds the windows
// of neighbouring pixels.
//

// The panel has a row for each channel and tap in `part`, which covers whole channels.
static inline void ggml_nd_i_gather_planes(
        const struct ggml_nd_i_product * p, struct ggml_nd_i_sheet panel, struct ggml_nd_i_range pixels, struct ggml_nd_i_range part) {
    const struct ggml_tensor * kernel = p->dst->src[0], * x = p->dst->src[1];
    const int32_t * stride = ggml_nd_i_params(p->dst), * pad = stride + 2, * dilation = stride + 4;
    const int64_t taps = p->taps, channels = (part.end - part.begin)/taps, plane = x->ne[0]*x->ne[1];
    const float * first = (const float *) (const void *) p->weights.data + part.begin/taps*plane;
    for (int64_t pixel = pixels.begin, count; pixel < pixels.end; pixel += count, panel.data += count) {
        const int64_t left = pixel % p->dst->ne[0], top = pixel/p->dst->ne[0];
        count = ggml_nd_i_min(p->dst->ne[0] - left, pixels.end - pixel);
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t start = left*stride[0] - pad[0] + tap % kernel->ne[0]*dilation[0], y = top*stride[1] - pad[1] + tap/kernel->ne[0]*dilation[1];
            const struct ggml_nd_i_range inside = ggml_nd_i_inside(start, stride[0], count, x->ne[0]);
            const int64_t length = y >= 0 && y < x->ne[1] ? inside.end - inside.begin : 0;
            struct ggml_nd_i_sheet to = ggml_nd_i_sheet_at(panel.data + tap*panel.stride, taps*panel.stride);
            if (length < count) {
                GGML_ND_I_WIDEST(ggml_nd_i_copy_rows)(to, ggml_nd_i_sheet_at(NULL, 0), channels, count);
            }
            if (length == 0) {
                continue;
            }
            const float * from = first + y*x->ne[0] + start + inside.begin*stride[0];
            to.data += inside.begin;
            if (stride[0] == 1) {
                GGML_ND_I_WIDEST(ggml_nd_i_copy_rows)(to, ggml_nd_i_sheet_at(from, plane), channels, length);
            }
            for (int64_t channel = 0; stride[0] > 1 && channel < channels; channel++) {
                for (int64_t i = 0; i < length; i++) {
                    to.data[channel*to.stride + i] = from[channel*plane + i*stride[0]];
                }
            }
        }
    }
}

static inline void ggml_nd_i_choose_image(struct ggml_nd_i_product * p, int64_t image) {
    const struct ggml_tensor * kernel = p->dst->src[0];
    const struct ggml_nd_i_matrix rows = { kernel->type, (const char *) kernel->data, (int64_t) ggml_row_size(kernel->type, p->length) };
    p->x       = rows;
    p->weights = ggml_nd_i_matrix_of(p->dst->src[1], 0, image);
    p->y       = ggml_nd_i_sheet_at(ggml_nd_i_row(p->dst, 0, 0, image), p->columns);
}

GGML_ND_I_KERNEL(planar_conv) {
    const struct ggml_tensor * kernel = dst->src[0];
    struct ggml_nd_i_product p = ggml_nd_i_product_of(dst, NULL, dst->ne[0]*dst->ne[1]);
    p.taps         = kernel->ne[0]*kernel->ne[1];
    p.length       = p.taps*kernel->ne[2];
    p.gather_panel = ggml_nd_i_gather_planes;
    ggml_nd_i_multiply_each(&p, dst->ne[2], dst->ne[3], ggml_nd_i_choose_image, ith, nth);
    GGML_UNUSED(userdata);
}

static inline ggml_custom_op_t ggml_nd_i_for_planar_conv(const struct ggml_tensor * node) {
    const struct ggml_tensor * kernel = node->src[0], * x = node->src[1];
    const int32_t * params = node->op_params;
    const bool is_dense = ggml_nd_i_has_float_rows(kernel) && ggml_is_contiguous(kernel) && ggml_nd_i_is_dense(x) && ggml_nd_i_is_dense(node);
    const bool is_plain = params[0] > 0 && params[1] > 0 && kernel->ne[2] == x->ne[2] && !ggml_nd_i_has_params_from(node, 6);
    return ggml_nd_i_has_fast_products() && is_dense && is_plain && !ggml_is_empty(kernel) && node->ne[0]*node->ne[1] >= 8 &&
           kernel->ne[0]*kernel->ne[1] <= GGML_ND_I_MOST_DEPTH ? ggml_nd_i_planar_conv : NULL;
}
