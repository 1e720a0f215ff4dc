//
// im2col in 1, 2 and 3 dims
//
// The result has a row for each output pixel, and a column for each channel and tap of the kernel. A column's values
// lie in runs in the source. So a block of columns is gathered run by run, rounded at once, and transposed.
//

#define GGML_ND_I_PIXELS  32
#define GGML_ND_I_COLUMNS GGML_ND_I_GROUP_MAX

struct ggml_nd_i_window {
    int64_t in, out, taps, step, pad, dilation, stride;
};

struct ggml_nd_i_convolution {
    struct ggml_nd_i_window dim[3];  // width, height, depth
    int64_t images, channels, image_stride, channel_stride;
};

static inline struct ggml_nd_i_convolution ggml_nd_i_describe_im2col(const struct ggml_tensor * node, const int32_t * params) {
    const struct ggml_tensor * kernel = node->src[0], * x = node->src[1];
    const bool is_3d = params[9] != 0;  // its number of channels
    const int  rank = is_3d ? 3 : params[6] == 1 ? 2 : 1, listed = is_3d ? 3 : 2;
    struct ggml_nd_i_convolution c;
    c.channels       = is_3d ? params[9] : x->ne[rank];
    c.images         = is_3d ? x->ne[3]/c.channels : x->ne[rank + 1];
    c.channel_stride = (int64_t) x->nb[rank];
    c.image_stride   = is_3d ? c.channels*c.channel_stride : (int64_t) x->nb[rank + 1];
    for (int k = 0; k < 3; k++) {
        const struct ggml_nd_i_window absent = { 1, 1, 1, 1, 0, 1, 0 };
        const struct ggml_nd_i_window given = {
            x->ne[k], node->ne[k + 1]/(k == 2 ? ggml_nd_i_max(c.images, 1) : 1), kernel->ne[k],
            params[k], params[listed + k], params[2*listed + k], (int64_t) x->nb[k] };
        c.dim[k] = k < rank ? given : absent;
    }
    return c;
}

// One run for each of several channels: `count` units that lie `step` bytes apart.
struct ggml_nd_i_runs {
    int64_t channels, src_stride, dst_stride, count, step;
};

GGML_ND_I_INLINE void ggml_nd_i_move_runs(char * dst, const char * src, struct ggml_nd_i_runs r, int64_t bytes, int piece) {
    for (int64_t c = 0; c < r.channels; c++, dst += r.dst_stride) {
        const char * from = src + c*r.src_stride;
        memcpy(dst, from, (size_t) piece);
        memcpy(dst + bytes - piece, from + bytes - piece, (size_t) piece);
    }
}

GGML_ND_I_INLINE void ggml_nd_i_gather_runs(char * dst, const char * src, struct ggml_nd_i_runs r, int unit) {
    const int64_t bytes = r.count*unit;  // at most 128
    if (r.step != unit || bytes < 8) {
        for (int64_t c = 0; c < r.channels; c++) {
            for (int64_t i = 0; i < r.count; i++) {
                memcpy(dst + c*r.dst_stride + i*unit, src + c*r.src_stride + i*r.step, (size_t) unit);
            }
        }
    }
    else if (bytes > 64) { ggml_nd_i_move_runs(dst, src, r, bytes, 64); }
    else if (bytes > 32) { ggml_nd_i_move_runs(dst, src, r, bytes, 32); }
    else if (bytes > 16) { ggml_nd_i_move_runs(dst, src, r, bytes, 16); }
    else                 { ggml_nd_i_move_runs(dst, src, r, bytes,  8); }
}

// The part of a block of pixels that lies in one row of the output.
struct ggml_nd_i_segment {
    int64_t first, count, image, corner[3];  // `corner` is where its first pixel's first tap lies in the source
};

struct ggml_nd_i_block {
    int64_t first_column, columns;
    int     n_segments;
    bool    meets_padding;
    struct ggml_nd_i_segment segments[GGML_ND_I_PIXELS];
};

static inline void ggml_nd_i_cut_segments(
        const struct ggml_nd_i_convolution * c, struct ggml_nd_i_block * b, int64_t first_pixel, int64_t pixels) {
    b->n_segments = 0;
    b->meets_padding = false;
    for (int64_t done = 0; done < pixels; ) {
        struct ggml_nd_i_segment * s = &b->segments[b->n_segments++];
        s->first = done;
        s->image = first_pixel + done;
        s->count = ggml_nd_i_min(pixels - done, c->dim[0].out - s->image % c->dim[0].out);
        for (int k = 0; k < 3; k++) {
            const struct ggml_nd_i_window * w = &c->dim[k];
            s->corner[k] = s->image % w->out*w->step - w->pad;
            s->image /= w->out;
            const int64_t last = s->corner[k] + (w->taps - 1)*w->dilation + (k == 0 ? (s->count - 1)*w->step : 0);
            b->meets_padding |= s->corner[k] < 0 || last >= w->in;
        }
        done += s->count;
    }
}

// Fills `stage` with the block's columns, each of GGML_ND_I_PIXELS units.
GGML_ND_I_INLINE void ggml_nd_i_gather_columns(
        const struct ggml_nd_i_convolution * c, const struct ggml_nd_i_block * b, const char * src, char * stage, int unit) {
    const struct ggml_nd_i_window w = c->dim[0], h = c->dim[1], d = c->dim[2];
    const int64_t taps = w.taps*h.taps*d.taps, column_bytes = GGML_ND_I_PIXELS*unit;
    const int64_t whole = b->columns/taps, rest = b->columns % taps;
    int64_t channel = b->first_column/taps, tap = b->first_column % taps;
    int64_t tap_w = tap % w.taps, tap_h = tap/w.taps % h.taps, tap_d = tap/w.taps/h.taps;
    if (b->meets_padding) {
        memset(stage, 0, (size_t) (b->columns*column_bytes));
    }
    for (int64_t column = 0; column < ggml_nd_i_min(taps, b->columns); column++) {
        for (const struct ggml_nd_i_segment * s = b->segments; s < b->segments + b->n_segments; s++) {
            const int64_t x = s->corner[0] + tap_w*w.dilation, y = s->corner[1] + tap_h*h.dilation, z = s->corner[2] + tap_d*d.dilation;
            const struct ggml_nd_i_range inside = ggml_nd_i_inside(x, w.step, s->count, w.in);
            if (y >= 0 && y < h.in && z >= 0 && z < d.in && inside.begin < inside.end) {
                const struct ggml_nd_i_runs runs = {
                    whole + (column < rest ? 1 : 0), c->channel_stride, taps*column_bytes, inside.end - inside.begin, w.step*unit };
                const int64_t from = s->image*c->image_stride + channel*c->channel_stride + z*d.stride + y*h.stride +
                                     (x + inside.begin*w.step)*unit;
                ggml_nd_i_gather_runs(stage + column*column_bytes + (s->first + inside.begin)*unit, src + from, runs, unit);
            }
        }
        if (++tap_w == w.taps && (tap_w = 0, ++tap_h == h.taps) && (tap_h = 0, ++tap_d == d.taps)) {
            tap_d = 0;
            channel++;
        }
    }
}

static inline void ggml_nd_i_im2col_share(struct ggml_tensor * dst, bool keeps_payload, int ith, int nth) {
    const struct ggml_nd_i_convolution c = ggml_nd_i_describe_im2col(dst, ggml_nd_i_params(dst));
    const struct ggml_tensor * x = dst->src[1];
    const int64_t pixels = ggml_nrows(dst), columns = dst->ne[0], unit = (int64_t) ggml_type_size(dst->type);
    const int64_t column_blocks = ggml_nd_i_ceil_div(columns, GGML_ND_I_COLUMNS);
    const int64_t blocks = ggml_nd_i_ceil_div(pixels, GGML_ND_I_PIXELS)*column_blocks;

    char memory[GGML_ND_I_COLUMNS*GGML_ND_I_PIXELS*sizeof(float) + GGML_ND_I_LINE];
    char * stage = memory + GGML_ND_I_LINE - (uintptr_t) memory % GGML_ND_I_LINE;
    memset(stage, 0, (size_t) ggml_nd_i_min(columns, GGML_ND_I_COLUMNS)*GGML_ND_I_PIXELS*sizeof(float));

    struct ggml_nd_i_offset reads[GGML_ND_I_PIXELS], writes[GGML_ND_I_COLUMNS];
    for (int i = 0; i < GGML_ND_I_PIXELS; i++) {
        reads[i].src = i*unit;
        reads[i].dst = i*columns*unit;
    }
    for (int j = 0; j < GGML_ND_I_COLUMNS; j++) {
        writes[j].src = j*GGML_ND_I_PIXELS*unit;
        writes[j].dst = j*unit;
    }
    struct ggml_nd_i_tile t = {
        GGML_ND_I_TRANSPOSE, stage, NULL, unit, 0, 0, 1, reads, writes, reads, ggml_nbytes(dst) >= GGML_ND_I_FAR_BYTES/2, { 0, 0 }, false };

    struct ggml_nd_i_block b;
    const int64_t begin = ggml_nd_i_share(blocks, ith, nth), end = ggml_nd_i_share(blocks, ith + 1, nth);
    for (int64_t block = begin; block < end; block++) {
        const int64_t first_pixel = block/column_blocks*GGML_ND_I_PIXELS;
        b.first_column = block % column_blocks*GGML_ND_I_COLUMNS;
        b.columns = t.n_writes = ggml_nd_i_min(GGML_ND_I_COLUMNS, columns - b.first_column);
        t.n_reads = ggml_nd_i_min(GGML_ND_I_PIXELS, pixels - first_pixel);
        if (block == begin || b.first_column == 0) {
            ggml_nd_i_cut_segments(&c, &b, first_pixel, t.n_reads);
        }
        if (x->type == GGML_TYPE_F32) {
            ggml_nd_i_gather_columns(&c, &b, (const char *) x->data, stage, 4);
        } else {
            ggml_nd_i_gather_columns(&c, &b, (const char *) x->data, stage, 2);
        }
        if (x->type != dst->type) {
            ggml_nd_i_to_halves(stage, b.columns*GGML_ND_I_PIXELS, keeps_payload);
        }
        const bool ends_row = b.first_column + b.columns == columns;
        t.dst = (char *) dst->data + (first_pixel*columns + b.first_column)*unit;
        t.next.dst = (ends_row ? GGML_ND_I_PIXELS*columns - b.first_column : b.columns)*unit;
        ggml_nd_i_copy_tile(&t);
    }
}

GGML_ND_I_KERNEL(im2col) {
    ggml_nd_i_im2col_share(dst, true, ith, nth);
    GGML_UNUSED(userdata);
}

GGML_ND_I_KERNEL(im2col_without_payloads) {
    ggml_nd_i_im2col_share(dst, false, ith, nth);
    GGML_UNUSED(userdata);
}

// By name, so that this file compiles on a ggml that has no such op.
static inline bool ggml_nd_i_is_im2col_3d(const struct ggml_tensor * node) {
    return strcmp(ggml_op_name(node->op), "IM2COL_3D") == 0;
}

static inline bool ggml_nd_i_suits_im2col(const struct ggml_tensor * node) {
    const struct ggml_tensor * x = node->src[1];
    const bool is_3d = ggml_nd_i_is_im2col_3d(node);
    const bool has_types = x->type == GGML_TYPE_F32 ? node->type == GGML_TYPE_F32 || node->type == GGML_TYPE_F16
                                                    : x->type == GGML_TYPE_F16 && node->type == GGML_TYPE_F16;
    if (!has_types || !ggml_nd_i_has_rows(x) || ggml_is_empty(x) || !ggml_is_contiguous(node) ||
        (is_3d ? node->op_params[9] <= 0 : ggml_nd_i_has_params_from(node, 7))) {
        return false;
    }
    // In 1 dim, ggml still applies the padding of a second.
    if (!is_3d && node->op_params[6] != 1 && node->op_params[3] != 0) {
        return false;
    }
    const struct ggml_nd_i_convolution c = ggml_nd_i_describe_im2col(node, node->op_params);
    int64_t pixels = c.images, columns = c.channels;
    for (int k = 0; k < 3; k++) {
        if (c.dim[k].step < 1 || c.dim[k].dilation < 1) {
            return false;
        }
        pixels  *= c.dim[k].out;
        columns *= c.dim[k].taps;
    }
    // In 2 dims, ggml ignores the stride of the source's rows, and holds the outer strides in an int.
    const bool is_read_alike = is_3d || ((c.dim[1].in == 1 || c.dim[1].stride == c.dim[0].in*c.dim[0].stride) &&
                                         (c.channels == 1 || c.channel_stride <= INT32_MAX) &&
                                         (c.images == 1 || c.image_stride <= INT32_MAX));
    const bool pays = pixels >= GGML_ND_I_PIXELS && (!is_3d || (c.dim[0].out >= 4 && c.dim[0].out*c.channels >= 16));
    return is_read_alike && pays && pixels == ggml_nrows(node) && columns == node->ne[0];
}
