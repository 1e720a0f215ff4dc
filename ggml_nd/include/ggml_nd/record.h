//
// Recording a run, for `ggml-nd diff`
//
// Each node is read as soon as it is computed, before the allocator can reuse its memory, and is appended to a GGUF
// file. GGUF lists its tensors first, so the header has room to grow, which a key of spaces fills.
//

#ifndef GGML_ND_RECORD_H
#define GGML_ND_RECORD_H

#define GGML_ND_I_LONGEST_ENTRY 128  // of a tensor in the header
#define GGML_ND_I_FLAG_COMPUTE  16   // GGML_TENSOR_FLAG_COMPUTE, which older ggml lacks

struct ggml_nd_i_recording {
    char path[4096];
    FILE * file;  // NULL after a failure
    char * entries;
    uint64_t count, entry_bytes, header_bytes, data_bytes, unlisted_bytes;
    bool has_compute_flags;
};

static inline struct ggml_nd_i_recording * ggml_nd_i_own_recording(void) {
    static struct ggml_nd_i_recording recording;
    return &recording;
}

static inline bool ggml_nd_i_seek_to(FILE * file, uint64_t offset) {
#ifdef _WIN32
    return _fseeki64(file, (long long) offset, SEEK_SET) == 0;
#else
    return fseek(file, (long) offset, SEEK_SET) == 0;
#endif
}

static inline char * ggml_nd_i_put(char * at, uint64_t number, int n_bytes) {
    for (int k = 0; k < n_bytes; k++) {
        *at++ = (char) (number >> 8*k & 255);
    }
    return at;
}

static inline char * ggml_nd_i_put_text(char * at, const char * text) {
    memcpy(ggml_nd_i_put(at, strlen(text), 8), text, strlen(text));
    return at + 8 + strlen(text);
}

static inline bool ggml_nd_i_write_header(struct ggml_nd_i_recording * r) {
    enum { UINT32_KEY = 4, STRING_KEY = 8 };
    char start[GGML_ND_I_LONGEST_ENTRY] = "GGUF", spaces[4096];
    char * at = ggml_nd_i_put(ggml_nd_i_put(ggml_nd_i_put(start + 4, 3, 4), r->count, 8), 2, 8);
    at = ggml_nd_i_put(ggml_nd_i_put(ggml_nd_i_put_text(at, "ggml_nd.run.version"), UINT32_KEY, 4), 1, 4);
    at = ggml_nd_i_put(ggml_nd_i_put_text(at, "ggml_nd.run.padding"), STRING_KEY, 4);
    uint64_t left = r->header_bytes - r->entry_bytes - (uint64_t) (at + 8 - start);
    at = ggml_nd_i_put(at, left, 8);
    memset(spaces, ' ', sizeof(spaces));
    r->unlisted_bytes = 0;
    bool is_written = ggml_nd_i_seek_to(r->file, 0) && fwrite(start, (size_t) (at - start), 1, r->file);
    for (size_t size; is_written && left > 0; left -= size) {
        size = left < sizeof(spaces) ? (size_t) left : sizeof(spaces);
        is_written = fwrite(spaces, size, 1, r->file) == 1;
    }
    return is_written && fwrite(r->entries, 1, (size_t) r->entry_bytes, r->file) == r->entry_bytes && fflush(r->file) == 0;
}

// Moves the data back, from its end, to enlarge the header.
static inline bool ggml_nd_i_grow_header(struct ggml_nd_i_recording * r) {
    const uint64_t old = r->header_bytes, wanted = old ? 8*old : 1 << 14;
    char * entries = (char *) realloc(r->entries, (size_t) wanted), chunk[1 << 14];
    bool is_moved = entries != NULL;
    r->entries = entries ? entries : r->entries;
    for (uint64_t end = r->data_bytes, size; is_moved && end > 0; end -= size) {
        size = end < sizeof(chunk) ? end : sizeof(chunk);
        is_moved = ggml_nd_i_seek_to(r->file, old + end - size) && fread(chunk, (size_t) size, 1, r->file) &&
                   ggml_nd_i_seek_to(r->file, wanted + end - size) && fwrite(chunk, (size_t) size, 1, r->file);
    }
    r->header_bytes = wanted;
    return is_moved && ggml_nd_i_write_header(r);
}

// Writes the elements in the order of their indices, whatever the strides.
static inline bool ggml_nd_i_write_elements(FILE * file, const struct ggml_tensor * x) {
    ggml_backend_buffer_t buffer = x->view_src ? x->view_src->buffer : x->buffer;
    const bool is_host = !buffer || ggml_backend_buffer_is_host(buffer);
    const size_t size = ggml_type_size(x->type), row_size = size*(size_t) x->ne[0];
    char * row = (char *) malloc(row_size + (is_host ? 0 : ggml_nbytes(x)));
    bool is_written = row != NULL;
    if (row && !is_host) {
        ggml_backend_tensor_get(x, row + row_size, 0, ggml_nbytes(x));
    }
    for (size_t i = 0, ne1 = (size_t) x->ne[1], ne2 = (size_t) x->ne[2]; is_written && i < (size_t) ggml_nrows(x); i++) {
        const char * first = (is_host ? (const char *) x->data : row + row_size) + i % ne1*x->nb[1] + i/ne1 % ne2*x->nb[2] + i/ne1/ne2*x->nb[3];
        for (size_t k = 0; x->nb[0] != size && k < (size_t) x->ne[0]; k++) {
            memcpy(row + k*size, first + k*x->nb[0], size);
        }
        is_written = fwrite(x->nb[0] == size ? first : row, row_size, 1, file) == 1;
    }
    free(row);
    return is_written;
}

// The type with the fewest bits that a node rounds to. A backend other than the CPU counts as f16, as it may use that.
static inline enum ggml_type ggml_nd_i_coarsest_type(const struct ggml_tensor * node) {
    ggml_backend_dev_t device = node->buffer ? ggml_backend_buft_get_device(ggml_backend_buffer_get_type(node->buffer)) : NULL;
    enum ggml_type found = device && ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU ? GGML_TYPE_F16 : GGML_TYPE_F32;
    for (int k = -1; k < GGML_MAX_SRC; k++) {
        const struct ggml_tensor * x = k < 0 ? node : node->src[k];
        const bool is_float = x && (x->type < GGML_TYPE_I8 || x->type > GGML_TYPE_I64);
        if (is_float && ggml_row_size(x->type, 256) - (x->type == GGML_TYPE_BF16) < ggml_row_size(found, 256)) {
            found = x->type;
        }
    }
    return found;
}

// The name tells the tensor's place in the file, its op, the type that it was rounded to, and its own name.
static inline bool ggml_nd_i_append(struct ggml_nd_i_recording * r, const struct ggml_tensor * x) {
    static const char zeros[32] = { 0 };
    const size_t size = ggml_type_size(x->type)*(size_t) ggml_nelements(x), padding = GGML_PAD(size, sizeof(zeros)) - size;
    if ((r->entry_bytes + 2*GGML_ND_I_LONGEST_ENTRY > r->header_bytes && !ggml_nd_i_grow_header(r)) ||
            !ggml_nd_i_seek_to(r->file, r->header_bytes + r->data_bytes) || !ggml_nd_i_write_elements(r->file, x) ||
            fwrite(zeros, 1, padding, r->file) != padding) {
        return false;
    }
    char name[256];
    snprintf(name, sizeof(name), "%u %.24s %.12s %.128s", (unsigned) r->count++, x->op == GGML_OP_NONE ? "INPUT" : ggml_op_desc(x),
             ggml_type_name(ggml_nd_i_coarsest_type(x)), x->name);
    name[63] = 0;
    char * at = ggml_nd_i_put(ggml_nd_i_put_text(r->entries + r->entry_bytes, name), (uint64_t) ggml_n_dims(x), 4);
    for (int dim = 0; dim < ggml_n_dims(x); dim++) {
        at = ggml_nd_i_put(at, (uint64_t) x->ne[dim], 8);
    }
    r->entry_bytes = (uint64_t) (ggml_nd_i_put(ggml_nd_i_put(at, (uint64_t) x->type, 4), r->data_bytes, 8) - r->entries);
    r->data_bytes += size + padding;
    // The header is written often enough that a crash loses little, and seldom enough to cost no more than the data.
    r->unlisted_bytes += size + 4096;
    return (r->unlisted_bytes < r->header_bytes && !(x->flags & GGML_TENSOR_FLAG_OUTPUT)) || ggml_nd_i_write_header(r);
}

// Says so once if a step has failed, and leaves the rest of the run unrecorded.
static inline void ggml_nd_i_note_outcome(struct ggml_nd_i_recording * r, bool has_worked) {
    if (!has_worked) {
        fprintf(stderr, "ggml_nd: cannot record to %s: %s\n", r->path, strerror(errno));
        if (r->file) {
            fclose(r->file);
        }
        r->file = NULL;
    }
}

static inline void ggml_nd_i_list_recorded(void) {
    struct ggml_nd_i_recording * r = ggml_nd_i_own_recording();
    ggml_nd_i_note_outcome(r, !r->file || !r->unlisted_bytes || ggml_nd_i_write_header(r));
}

// The recording for this path. A new path closes the file before it.
static inline struct ggml_nd_i_recording * ggml_nd_i_recording_to(const char * path) {
    struct ggml_nd_i_recording * r = ggml_nd_i_own_recording();
    path = path && *path ? path : "run.gguf";
    if (strncmp(r->path, path, sizeof(r->path) - 1) != 0) {
        ggml_nd_i_list_recorded();
        if (r->file) {
            fclose(r->file);
        } else if (!r->path[0]) {
            atexit(ggml_nd_i_list_recorded);
        }
        free(r->entries);
        memset(r, 0, sizeof(*r));
        snprintf(r->path, sizeof(r->path), "%s", path);
        ggml_nd_i_note_outcome(r, (r->file = ggml_fopen(path, "w+b")) && ggml_nd_i_grow_header(r));
    }
    return r;
}

// A reshape repeats its source. Views of leaves and the result of set_rows are weights, or caches that are partly unset.
static inline bool ggml_nd_i_holds_new_values(const struct ggml_tensor * node) {
    const bool is_view = node->op == GGML_OP_VIEW || node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
    return node->op != GGML_OP_NONE && node->op != GGML_OP_RESHAPE && node->op != GGML_OP_SET_ROWS &&
           !(is_view && node->view_src && node->view_src->op == GGML_OP_NONE);
}

// Records every graph of a scheduler, on any backend, to one file:
//
//     ggml_backend_sched_set_eval_callback(sched, ggml_nd_record_node, (void *) "run.gguf");
//
// It also serves as llama.cpp's `cb_eval`. NULL stands for "run.gguf". Record from one thread and one source file.
static inline bool ggml_nd_record_node(struct ggml_tensor * node, bool is_asking, void * path) {
    struct ggml_nd_i_recording * r = ggml_nd_i_recording_to((const char *) path);
    r->has_compute_flags = r->has_compute_flags || node->flags & GGML_ND_I_FLAG_COMPUTE;
    if (r->has_compute_flags && !(node->flags & GGML_ND_I_FLAG_COMPUTE)) {
        return true;
    }
    for (int k = 0; k < (is_asking ? GGML_MAX_SRC : 1); k++) {  // the inputs come first, as the node may overwrite them
        const struct ggml_tensor * x = is_asking ? node->src[k] : node;
        const bool is_wanted = !is_asking ? ggml_nd_i_holds_new_values(x) :
                x && x->op == GGML_OP_NONE && (x->flags & GGML_TENSOR_FLAG_INPUT || x->type == GGML_TYPE_I32);
        if (r->file && is_wanted && x->data && ggml_nelements(x) > 0 && !ggml_is_quantized(x->type)) {
            ggml_nd_i_note_outcome(r, ggml_nd_i_append(r, x));
        }
    }
    return true;
}

// Without a scheduler, this stands IN PLACE OF ggml_backend_graph_compute(backend, graph). Each call adds to the file.
static inline enum ggml_status ggml_nd_record(ggml_backend_t backend, struct ggml_cgraph * graph, const char * path) {
    const struct ggml_init_params room = { ggml_graph_overhead_custom(2, false), NULL, true };
    struct ggml_context * ctx = ggml_init(room);
    struct ggml_cgraph * step = ggml_new_graph_custom(ctx, 2, false);
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int i = 0; i < ggml_graph_n_nodes(graph) && status == GGML_STATUS_SUCCESS; i++) {
        ggml_graph_clear(step);
        ggml_graph_add_node(step, ggml_graph_node(graph, i));
        ggml_nd_record_node(ggml_graph_node(graph, i), true, (void *) (uintptr_t) path);
        if ((status = ggml_backend_graph_compute(backend, step)) == GGML_STATUS_SUCCESS) {
            ggml_nd_record_node(ggml_graph_node(graph, i), false, (void *) (uintptr_t) path);
        }
    }
    ggml_free(ctx);
    ggml_nd_i_list_recorded();
    return status;
}

#endif // GGML_ND_RECORD_H
