// Runs the model on the tensors of a GGUF file, and writes its outputs to another. IN holds input.0, input.1, ..., or the
// strings ggml_nd.calls and the tensors call.K.input.N. Where it holds outputs too, they are compared.
// Exit status: 0, 1 for a difference, 2 for any error.

#define ${NAME}_RUNNER_IMPLEMENTATION
#include "${name}_runner.h"

#include <signal.h>

#define FAIL(...) (fprintf(stderr, "error: " __VA_ARGS__), fputc('\n', stderr), exit(2))

static const double cpu_tolerance = $cpu_tolerance, gpu_tolerance = $gpu_tolerance;
static const char * const size_names[] = { $size_names }; // of the sizes that no input shows
static char error[${NAME}_ERROR_SIZE];

static void * allocate(size_t size) {
    void * data = calloc(size + 1, 1);
    if (!data) {
        FAIL("not enough memory");
    }
    return data;
}

static int64_t count_of(const struct ${name}_array * x) {
    int64_t count = 1;
    for (int axis = 0; axis < x->rank; axis++) {
        count *= x->shape[axis];
    }
    return count;
}

//
// files
//

struct tensor_file {
    const char * path;
    struct gguf_context * keys;
    struct ggml_context * tensors;
    struct ggml_tensor ** list; // in the file's order
    int64_t next;               // where the next search starts, since calls mostly come in that order
};

static struct tensor_file read_file(const char * path) {
    struct tensor_file file = { path, NULL, NULL, NULL, 0 };
    const struct gguf_init_params params = { false, &file.tensors };
    if (!(file.keys = gguf_init_from_file(path, params))) {
        FAIL("cannot read %s as GGUF", path);
    }
    const int64_t count = gguf_get_n_tensors(file.keys);
    int64_t id = 0;
    file.list = (struct ggml_tensor **) allocate((size_t) count * sizeof(*file.list));
    EACH_TENSOR(x, file.tensors) {
        if (id < count && strcmp(x->name, gguf_get_tensor_name(file.keys, id)) == 0) {
            file.list[id++] = x;
        }
    }
    return file;
}

// The tensor of this name, with the shape that the file records for it.
static bool find_array(struct tensor_file * file, const char * name, struct ${name}_array * x) {
    const int64_t count = gguf_get_n_tensors(file->keys);
    int64_t tried = 0;
    while (tried < count && strcmp(file->list[(file->next + tried) % count]->name, name) != 0) {
        tried++;
    }
    if (tried == count) {
        return false;
    }
    const struct ggml_tensor * tensor = file->list[file->next = (file->next + tried) % count];
    char key[96];
    snprintf(key, sizeof(key), "ggml_nd.shape.%.64s", name);
    const int64_t id = array_of(file->keys, key, GGUF_TYPE_INT64);
    const bool has_shape = id >= 0 && gguf_get_arr_n(file->keys, id) <= ${NAME}_MAX_RANK;
    double elements = 1;
    x->type = tensor->type;
    x->data = tensor->data;
    x->rank = has_shape ? (int) gguf_get_arr_n(file->keys, id) : ggml_n_dims(tensor);
    for (int axis = 0; axis < x->rank; axis++) {
        x->shape[axis] = has_shape ? ((const int64_t *) gguf_get_arr_data(file->keys, id))[axis] : tensor->ne[x->rank - 1 - axis];
        elements *= (double) x->shape[axis];
    }
    if (elements != (double) ggml_nelements(tensor)) {
        FAIL("%s records a shape with other elements than the tensor %s has", file->path, name);
    }
    return true;
}

// `if_empty` is the answer for a file that is missing or empty.
static bool has_key(const char * path, const char * key, bool if_empty) {
    FILE * stream = ggml_fopen(path, "rb");
    if (!stream) {
        return if_empty;
    }
    const int first = fgetc(stream);
    fclose(stream);
    const struct gguf_init_params params = { true, NULL };
    struct gguf_context * keys = first == 'G' ? gguf_init_from_file(path, params) : NULL;
    const bool is_found = keys && gguf_find_key(keys, key) >= 0;
    gguf_free(keys);
    return first == EOF ? if_empty : is_found;
}

struct main_results {
    struct gguf_context * keys;
    struct ggml_context * ctx;
};

// An empty tensor is stored with one dim, since older ggml divides by the others when it reads a file.
static void add_array(struct main_results out, const char * name, const struct ${name}_array * x) {
    int64_t ne[GGML_MAX_DIMS] = { count_of(x) != 0, 1, 1, 1 };
    for (int dim = 0; ne[0] && dim < x->rank; dim++) {
        ne[dim < 3 ? dim : 3] *= x->shape[x->rank - 1 - dim];
    }
    struct ggml_tensor * tensor = ggml_set_name(ggml_new_tensor(out.ctx, x->type, GGML_MAX_DIMS, ne), name);
    tensor->data = allocate(ggml_nbytes(tensor));
    if (ne[0]) {
        memcpy(tensor->data, x->data, ggml_nbytes(tensor));
    }
    gguf_add_tensor(out.keys, tensor);
    char key[96];
    snprintf(key, sizeof(key), "ggml_nd.shape.%.64s", name);
    if (x->rank > 0) {
        gguf_set_arr_data(out.keys, key, GGUF_TYPE_INT64, x->shape, (size_t) x->rank);
    }
}

// gguf_write_to_file would not notice a full disk. No part of a file that fails stays behind.
static void write_file(const char * path, struct main_results out) {
    static const char zeros[GGUF_DEFAULT_ALIGNMENT] = { 0 };
    void * header = allocate(gguf_get_meta_size(out.keys));
    gguf_get_meta_data(out.keys, header);
    FILE * stream = ggml_fopen(path, "wbx");
    const bool is_new = stream != NULL;
    if (!is_new && !(stream = ggml_fopen(path, "wb"))) {
        FAIL("cannot write %s: %s", path, strerror(errno));
    }
    fwrite(header, 1, gguf_get_meta_size(out.keys), stream);
    EACH_TENSOR(x, out.ctx) {
        fwrite(x->data, 1, ggml_nbytes(x), stream);
        fwrite(zeros, 1, GGML_PAD(ggml_nbytes(x), sizeof(zeros)) - ggml_nbytes(x), stream);
        free(x->data);
    }
    free(header);
    const bool has_failed = ferror(stream) != 0;
    if (fclose(stream) != 0 || has_failed) {
        const int cause = errno;
        if (is_new) {
            remove(path);
        } else if ((stream = ggml_fopen(path, "wb"))) {
            fclose(stream);
        }
        FAIL("cannot write %s: %s", path, strerror(cause));
    }
}
