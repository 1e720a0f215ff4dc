//
// The windows of a convolution, over images whose channels lie innermost
//

struct ggml_nd_i_windows {
    const float   * x;
    int64_t         channels, width, height, images;
    int64_t         groups, group_in, group_out, out_width, out_height;
    const int32_t * kernel, * stride, * pad, * dilation;  // each across, and then down
};

// The node must be one of ggml_nd_conv.
static inline struct ggml_nd_i_windows ggml_nd_i_windows_of(const struct ggml_tensor * node) {
    const struct ggml_tensor * x = node->src[1];
    const int32_t * params = ggml_nd_i_params(node);
    const int64_t group_in = node->src[0]->ne[0]/params[0]/params[1], groups = x->ne[0]/group_in;
    const struct ggml_nd_i_windows w = {
        (const float *) x->data, x->ne[0], x->ne[1], x->ne[2], x->ne[3], groups, group_in, node->ne[0]/groups, node->ne[1], node->ne[2],
        params, params + 2, params + 4, params + 6 };
    return w;
}

static inline bool ggml_nd_i_is_pointwise(const struct ggml_nd_i_windows * w) {
    return w->kernel[0] == 1 && w->kernel[1] == 1 && w->stride[0] == 1 && w->stride[1] == 1 && !w->pad[0] && !w->pad[1];
}

// A line's number among those of all images, or -1 if it lies outside its own.
static inline int64_t ggml_nd_i_line_of(const struct ggml_nd_i_windows * w, int64_t image, int64_t y) {
    return y >= 0 && y < w->height ? image*w->height + y : -1;
}

// The addresses of `count` pixels of a line, which lie `step` apart from x on. Those of the padding are `zeros`.
static inline void ggml_nd_i_list_pixels(
        const float ** to, const struct ggml_nd_i_windows * w, int64_t line, int64_t x, int64_t step, int64_t count, const float * zeros) {
    const int64_t width = line < 0 ? 0 : w->width, channels = w->channels;
    const float * first = w->x + line*width*channels;
    for (int64_t i = 0; i < count; i++, x += step) {
        to[i] = (uint64_t) x < (uint64_t) width ? first + x*channels : zeros;
    }
}

// For each tap a row of `stride` addresses, which are those that the windows of these pixels read.
static inline void ggml_nd_i_list_windows(
        const float ** to, int64_t stride, const struct ggml_nd_i_windows * w, struct ggml_nd_i_range pixels, const float * zeros) {
    for (int64_t pixel = pixels.begin, count; pixel < pixels.end; pixel += count, to += count) {
        const int64_t left = pixel % w->out_width, top = pixel/w->out_width % w->out_height, image = pixel/w->out_width/w->out_height;
        count = ggml_nd_i_min(w->out_width - left, pixels.end - pixel);
        for (int64_t row = 0, tap = 0; row < w->kernel[1]; row++) {
            const int64_t line = ggml_nd_i_line_of(w, image, top*w->stride[1] - w->pad[1] + row*w->dilation[1]);
            for (int64_t column = 0; column < w->kernel[0]; column++, tap++) {
                ggml_nd_i_list_pixels(to + tap*stride, w, line, left*w->stride[0] - w->pad[0] + column*w->dilation[0], w->stride[0], count, zeros);
            }
        }
    }
}

// Copies `count` runs of `length` floats, which lie `step` apart from `start` on, in a line of `size` with zeros around it.
static inline void ggml_nd_i_copy_runs(
        struct ggml_nd_i_sheet to, const float * line, int64_t size, int64_t start, int64_t step, int64_t count, int64_t length) {
    void (* const copy)(struct ggml_nd_i_sheet, struct ggml_nd_i_sheet, int64_t, int64_t) = GGML_ND_I_WIDEST(ggml_nd_i_copy_rows);
    const struct ggml_nd_i_sheet zeros = { NULL, 0 };
    if (!line) {
        copy(to, zeros, count, length);
        return;
    }
    for (int64_t i = 0, done; i < count; i += done, to.data += done*to.stride, start += done*step) {
        const int64_t begin = ggml_nd_i_max(start, 0), end = ggml_nd_i_min(start + length, size);
        if (end - begin == length) {
            done = start + (count - i - 1)*step + length <= size ? count - i : (size - end)/step + 1;
            copy(to, ggml_nd_i_sheet_at(line + start, step), done, length);
            continue;
        }
        copy(to, zeros, done = 1, length);
        if (begin < end) {
            copy(ggml_nd_i_sheet_at(to.data + (begin - start), 0), ggml_nd_i_sheet_at(line + begin, 0), 1, end - begin);
        }
    }
}

// Copies the elements in `part` of some pixels' windows. They are ordered by the kernel's row, its column, and the channel.
// Each row of `to` needs room for one more vector.
static inline void ggml_nd_i_gather_windows(
        struct ggml_nd_i_sheet to, const struct ggml_nd_i_windows * w, int64_t group, struct ggml_nd_i_range pixels, struct ggml_nd_i_range part) {
    const bool    joins_taps = w->groups == 1 && w->dilation[0] == 1;
    const int64_t across = joins_taps ? 1 : w->kernel[0], run = w->group_in*w->kernel[0]/across, size = w->width*w->channels;
    for (int64_t pixel = pixels.begin, count; pixel < pixels.end; pixel += count, to.data += count*to.stride) {
        const int64_t left = pixel % w->out_width, top = pixel/w->out_width % w->out_height, image = pixel/w->out_width/w->out_height;
        int64_t skipped = part.begin % run, column = part.begin/run % across, row = part.begin/run/across;
        count = ggml_nd_i_min(w->out_width - left, pixels.end - pixel);
        for (int64_t k = part.begin, length; k < part.end; k += length, skipped = 0) {
            const int64_t line = ggml_nd_i_line_of(w, image, top*w->stride[1] - w->pad[1] + row*w->dilation[1]);
            const int64_t x = left*w->stride[0] - w->pad[0] + column*w->dilation[0];
            length = ggml_nd_i_min(run - skipped, part.end - k);
            ggml_nd_i_copy_runs(ggml_nd_i_sheet_at(to.data + (k - part.begin), to.stride),
                                line >= 0 ? w->x + line*size : NULL, size,
                                x*w->channels + group*w->group_in + skipped, w->stride[0]*w->channels, count, length);
            if (++column == across) {
                column = 0;
                row++;
            }
        }
    }
}
