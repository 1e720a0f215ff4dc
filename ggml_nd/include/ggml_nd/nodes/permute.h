//
// ggml_nd_permute
//

// The node's parameters are a list of axes, after one entry whose size is their number.
static inline void ggml_nd_i_compute(struct ggml_tensor * dst, int ith, int nth, void * userdata) {
    const struct ggml_nd_i_axis * list = (const struct ggml_nd_i_axis *) userdata;
    const int64_t unit = (int64_t) ggml_type_size(dst->type);
    ggml_nd_i_copy((char *) dst->data, (const char *) dst->src[0]->data, unit, (int) list[0].size, list + 1, ith, nth);
}

// Lists the source's axes in the order `axes`. Axis k of `sizes` counts blocks, and becomes several axes where it spans
// dims of x that lie apart. Returns their number, or -1 if an axis ends in the middle of such a dim.
static inline int ggml_nd_i_list_axes(
        const struct ggml_tensor * x, int n_dims, const int64_t * sizes, const int * axes, struct ggml_nd_i_axis * list) {
    struct ggml_nd_i_axis parts[GGML_ND_MAX_DIMS + GGML_MAX_DIMS];
    int     part_end[GGML_ND_MAX_DIMS + 1];
    int     n_parts = 0, dim = 0, count = 0;
    int64_t left = 1, stride = 0;

    part_end[n_dims] = 0;
    for (int k = n_dims - 1; k >= 0; k--) {
        for (int64_t wanted = sizes[k]; wanted > 1; ) {
            for (; dim < GGML_MAX_DIMS; dim++) {
                const int64_t ne = dim == 0 ? x->ne[0]/ggml_blck_size(x->type) : x->ne[dim];
                if (left == 1) {
                    stride = (int64_t) x->nb[dim];
                } else if (ne != 1 && (int64_t) x->nb[dim] != left*stride) {
                    break;
                }
                left *= ne;
            }
            const int64_t taken = ggml_nd_i_min(wanted, left);
            if (wanted % taken != 0 || left % taken != 0) {
                return -1;
            }
            parts[n_parts].size = taken;
            parts[n_parts++].stride = stride;
            wanted /= taken;
            left   /= taken;
            stride *= taken;
        }
        part_end[k] = n_parts;
    }
    for (int k = 0; k < n_dims; k++) {
        for (int part = part_end[axes[k]] - 1; part >= part_end[axes[k] + 1]; part--) {
            list[count++] = parts[part];
        }
    }
    return count;
}

// numpy.transpose(x.reshape(shape), axes), made contiguous. `shape` and `axes` are in NumPy's and PyTorch's order,
// outermost first, and axes may be negative. x may have any type and any strides. The result has its three innermost
// axes in ne[0..2] and the rest merged in ne[3].
//
// The parameters are kept in `ctx`, also under no_alloc, and are freed with it. Budget two ggml_tensor_overhead()
// for a call with up to 16 axes, and four for any. Strides that the shape cuts unevenly cost a first pass, and two more.
static inline struct ggml_tensor * ggml_nd_permute(
        struct ggml_context * ctx, struct ggml_tensor * x, int n_dims, const int64_t * shape, const int * axes) {
    GGML_ASSERT(n_dims >= 0 && n_dims <= GGML_ND_MAX_DIMS && "ggml_nd_permute: too many axes");

    int      order[GGML_ND_MAX_DIMS];
    int64_t  sizes[GGML_ND_MAX_DIMS];
    uint64_t seen = 0;
    int64_t  count = 1, ne[GGML_MAX_DIMS] = { 1, 1, 1, 1 };
    for (int k = 0; k < n_dims; k++) {
        GGML_ASSERT(axes[k] >= -n_dims && axes[k] < n_dims && "ggml_nd_permute: an axis is out of range");
        order[k] = axes[k] < 0 ? axes[k] + n_dims : axes[k];
        GGML_ASSERT(!(seen >> order[k] & 1) && "ggml_nd_permute: an axis is repeated");
        seen |= (uint64_t) 1 << order[k];

        const int64_t size = sizes[order[k]] = shape[order[k]];
        GGML_ASSERT(size >= 0 && "ggml_nd_permute: a size is negative");
        GGML_ASSERT((size == 0 || count <= INT64_MAX/size) && "ggml_nd_permute: the shape overflows");
        count *= size == 0 ? 1 : size;
        ne[ggml_nd_i_min(n_dims - 1 - k, GGML_MAX_DIMS - 1)] *= size;
    }
    count = ne[0]*ne[1]*ne[2]*ne[3];
    GGML_ASSERT(count == ggml_nelements(x) && "ggml_nd_permute: the shape and x differ in their number of elements");

    const int64_t block = ggml_blck_size(x->type);
    if (block > 1) {
        GGML_ASSERT(n_dims > 0 && order[n_dims - 1] == n_dims - 1 && ne[0] % block == 0 &&
                    x->nb[0] == ggml_type_size(x->type) && "ggml_nd_permute: quantized blocks must stay whole and innermost");
        sizes[n_dims - 1] /= block;
    }

    struct ggml_nd_i_axis list[1 + GGML_ND_MAX_DIMS + GGML_MAX_DIMS] = { { 1, 0 }, { 0, 0 } };  // one empty axis
    if (count > 0 && (list[0].size = ggml_nd_i_list_axes(x, n_dims, sizes, order, list + 1)) < 0) {
        const int64_t dims[] = { x->ne[3], x->ne[2], x->ne[1], x->ne[0] };
        const int     same[] = { 0, 1, 2, 3 };
        return ggml_nd_permute(ctx, ggml_nd_permute(ctx, x, GGML_MAX_DIMS, dims, same), n_dims, shape, axes);
    }

    const size_t bytes = (size_t) (1 + list[0].size)*sizeof(list[0]);
    GGML_ASSERT(ggml_used_mem(ctx) + bytes + ggml_tensor_overhead() <= ggml_get_mem_size(ctx) &&
                "ggml_nd_permute: the context is full");
    void * parameters = memcpy(ggml_new_buffer(ctx, bytes), list, bytes);
    return ggml_custom_4d(ctx, x->type, ne[0], ne[1], ne[2], ne[3], &x, 1, ggml_nd_i_compute, GGML_N_TASKS_MAX, parameters);
}
