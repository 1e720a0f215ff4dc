//
// ggml_nd_group_norm
//

#define GGML_ND_I_SUMMED_ROWS 256  // in floats, before their sum joins the total

// These work on `width` columns of some rows.
#define GGML_ND_I_DEFINE_STATISTICS(TARGET, bits)                                                                 \
    /* The sums of x - centre, or of its squares. Four vectors at a time fill each other's waits. */              \
    TARGET GGML_ND_I_INLINE void ggml_nd_i_sum_vectors_##bits(float * sums, struct ggml_nd_i_sheet x, int64_t rows, \
            const float * centres, bool is_squared, int vectors, int64_t n) {                                     \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        vector total[4], centre[4];                                                                               \
        for (int v = 0; v < vectors; v++) {                                                                       \
            total[v]  = GGML_ND_I_ALL(0.0f);                                                                      \
            centre[v] = ggml_nd_i_load_##bits(centres + v*lanes, n);                                              \
        }                                                                                                         \
        for (int64_t row = 0; row < rows; row++) {                                                                \
            GGML_ND_I_FOR(v, 4) {                                                                                 \
                if (v < vectors) {                                                                                \
                    const vector d = ggml_nd_i_load_##bits(x.data + row*x.stride + v*lanes, n) - centre[v];       \
                    if (is_squared) { total[v] += d*d; } else { total[v] += d; }                                  \
                }                                                                                                 \
            }                                                                                                     \
        }                                                                                                         \
        for (int v = 0; v < vectors; v++) { ggml_nd_i_store_##bits(sums + v*lanes, total[v], n); }                \
    }                                                                                                             \
    TARGET static inline void ggml_nd_i_sum_columns_##bits(                                                       \
            float * sums, struct ggml_nd_i_sheet x, int64_t rows, int64_t width, const float * centres, bool is_squared) { \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        for (int64_t i = 0; i < width; i += width - i >= 4*lanes ? 4*lanes : lanes) {                             \
            const struct ggml_nd_i_sheet part = { x.data + i, x.stride };                                         \
            width - i >= 4*lanes ? ggml_nd_i_sum_vectors_##bits(sums + i, part, rows, centres + i, is_squared, 4, lanes) \
                                 : ggml_nd_i_sum_vectors_##bits(sums + i, part, rows, centres + i, is_squared, 1, width - i); \
        }                                                                                                         \
    }                                                                                                             \
    TARGET static inline void ggml_nd_i_rescale_##bits(float * y, const float * x, int64_t rows, int64_t stride,  \
            int64_t width, const float * centres, const float * factors) {                                        \
        GGML_ND_I_WITH_VECTORS(bits);                                                                             \
        for (int64_t at = 0; at < rows*stride; at += stride) {                                                    \
            GGML_ND_I_ALONG(width, ggml_nd_i_store_##bits(y + at + i,                                             \
                (ggml_nd_i_load_##bits(x + at + i, n) - ggml_nd_i_load_##bits(centres + i, n))*ggml_nd_i_load_##bits(factors + i, n), n)) \
        }                                                                                                         \
    }

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_STATISTICS)

// Normalizes some groups of one image. Each block of rows gives its own mean and the squares about that, so x is fetched once.
static inline void ggml_nd_i_normalize_groups(
        struct ggml_tensor * dst, const struct ggml_nd_i_fusion * fusion, int64_t image, struct ggml_nd_i_range columns, int64_t group) {
    const int64_t stride = dst->ne[0], rows = dst->ne[1], width = columns.end - columns.begin, first = image*rows*stride + columns.begin;
    const float * x = (const float *) dst->src[0]->data + first;
    struct ggml_nd_i_scratch scratch = ggml_nd_i_new_scratch(6*width);
    float  * centres = ggml_nd_i_take(&scratch, width), * sums = ggml_nd_i_take(&scratch, width);
    double * totals = (double *) memset(ggml_nd_i_take(&scratch, 4*width), 0, (size_t) (2*width)*sizeof(double)), * squares = totals + width;
    for (int64_t row = 0; row < rows; row += GGML_ND_I_SUMMED_ROWS) {
        const struct ggml_nd_i_sheet block = ggml_nd_i_sheet_at(x + row*stride, stride);
        const int64_t count = ggml_nd_i_min(GGML_ND_I_SUMMED_ROWS, rows - row);
        GGML_ND_I_WIDEST(ggml_nd_i_sum_columns)(sums, block, count, width, block.data, false);
        for (int64_t i = 0; i < width; i++) {
            centres[i] = block.data[i] + sums[i]/(float) count;
        }
        GGML_ND_I_WIDEST(ggml_nd_i_sum_columns)(sums, block, count, width, centres, true);
        for (int64_t start = 0; start < width; start += group) {
            for (int64_t i = start; i < start + group; i++) {
                const double shifted = (double) centres[i] - (double) x[start];
                totals[start]  += (double) count*shifted;
                squares[start] += (double) count*shifted*shifted + (double) sums[i];
            }
        }
    }
    for (int64_t start = 0; start < width; start += group) {
        const double mean = totals[start]/(double) (rows*group), variance = squares[start]/(double) (rows*group) - mean*mean;
        for (int64_t i = start; i < start + group; i++) {
            centres[i] = (float) (mean + (double) x[start]);
            sums[i]    = 1/sqrtf((float) fabs(variance) + ggml_nd_i_float_param(dst, 1));
        }
    }
    for (int64_t row = 0, count; row < rows; row += count) {
        count = ggml_nd_i_min(ggml_nd_i_ceil_div(GGML_ND_I_PIECE, width), rows - row);
        GGML_ND_I_WIDEST(ggml_nd_i_rescale)((float *) dst->data + first + row*stride, x + row*stride, count, stride, width, centres, sums);
        ggml_nd_i_finish(dst, fusion, ggml_nd_i_span(image*rows + row, image*rows + row + count), columns);
    }
    free(scratch.memory);
}

GGML_ND_I_KERNEL(pixel_groups) {
    const int64_t groups = ggml_nd_i_params(dst)[0], group = dst->ne[0]/groups, total = ggml_is_empty(dst) ? 0 : groups*dst->ne[2];
    for (int64_t at = ggml_nd_i_share(total, ith, nth), end = ggml_nd_i_share(total, ith + 1, nth), count; at < end; at += count) {
        count = ggml_nd_i_min(groups - at % groups, end - at);
        ggml_nd_i_normalize_groups(dst, (const struct ggml_nd_i_fusion *) userdata, at/groups,
                                   ggml_nd_i_span(at % groups*group, (at % groups + count)*group), group);
    }
}

// ggml_group_norm for contiguous f32 of [channels, pixels, batch], whose channels lie innermost. For the CPU only.
static inline struct ggml_tensor * ggml_nd_group_norm(struct ggml_context * ctx, struct ggml_tensor * x, int n_groups, float eps) {
    GGML_ASSERT(x->type == GGML_TYPE_F32 && ggml_is_contiguous(x) && x->ne[3] == 1 && "ggml_nd_group_norm: x must be contiguous f32 of three dims");
    GGML_ASSERT(n_groups > 0 && x->ne[0] % n_groups == 0 && "ggml_nd_group_norm: the groups do not divide the channels");
    const uint32_t params[] = { (uint32_t) n_groups, ggml_nd_i_bits(eps) };
    return ggml_nd_i_own_op(ggml_custom_4d(ctx, GGML_TYPE_F32, x->ne[0], x->ne[1], x->ne[2], 1, &x, 1, ggml_nd_i_pixel_groups, GGML_N_TASKS_MAX, NULL),
                            GGML_ND_I_GROUP_NORM, params, sizeof(params));
}
