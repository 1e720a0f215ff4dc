//
// weights
//

struct ${name}_runner {
    struct $name model;
    ggml_backend_dev_t device;
    struct gguf_context * keys;
    struct ggml_context * weights;
    struct runner_memory memory;
    ggml_backend_buffer_t * repacked; // for each tensor of the file, or NULL
    bool * is_used;
};

static int64_t key_of(const struct gguf_context * keys, const char * key, enum gguf_type type) {
    const int64_t id = gguf_find_key(keys, key);
    return id >= 0 && gguf_get_kv_type(keys, id) == type ? id : -1;
}

static int64_t array_of(const struct gguf_context * keys, const char * key, enum gguf_type type) {
    const int64_t id = key_of(keys, key, GGUF_TYPE_ARRAY);
    return id >= 0 && gguf_get_arr_type(keys, id) == type ? id : -1;
}

static struct ggml_tensor * find_weight(const char * name, void * user) {
    struct ${name}_runner * runner = (struct ${name}_runner *) user;
    const int64_t id = gguf_find_tensor(runner->keys, name);
    if (id >= 0) {
        runner->is_used[id] = true;
    }
    return ggml_get_tensor(runner->weights, name);
}

static bool bind_weights(struct ${name}_runner * runner, const char * path, char * error) {
    const struct gguf_context * keys = runner->keys;
    const int64_t version = key_of(keys, "ggml_nd.port.version", GGUF_TYPE_UINT32), id = key_of(keys, "ggml_nd.port.id", GGUF_TYPE_STRING);
    if (version >= 0 && gguf_get_val_u32(keys, version) > $version) {
        return fail(error, "%s was saved by a later ggml-nd than this program", path);
    }
    if (!${name}_bind(&runner->model, find_weight, runner)) {
        return fail(error, "%s: %s", path, runner->model.error);
    }
    for (int64_t i = 0; i < gguf_get_n_tensors(keys); i++) {
        if (!runner->is_used[i]) {
            return fail(error, "%s is for another model: this one has no %s", path, gguf_get_tensor_name(keys, i));
        }
    }
    const bool is_ours = id < 0 || strcmp(gguf_get_val_str(keys, id), ${NAME}_ID) == 0;
    return is_ours || fail(error, "%s is for another model: it was saved with other C than this program's", path);
}

// Puts a matrix in one of the CPU's own layouts, in which its products are faster, if there is one for its type and shape.
static ggml_backend_buffer_t repack(ggml_backend_dev_t cpu, struct ggml_tensor * weight) {
    ggml_backend_dev_get_extra_bufts_t get_layouts;
    find_cpu_function("ggml_backend_dev_get_extra_bufts", &get_layouts);
    struct ggml_context * ctx = new_context(2 * ggml_tensor_overhead());
    ggml_backend_buffer_t buffer = NULL;
    if (ctx && get_layouts && (weight->type == GGML_TYPE_Q4_0 || weight->type == GGML_TYPE_Q8_0)) {
        const struct ggml_tensor * product = ggml_mul_mat(ctx, weight, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, weight->ne[0], 512));
        for (ggml_backend_buffer_type_t * layout = get_layouts(cpu); !buffer && layout && *layout; layout++) {
            weight->buffer = ggml_backend_buft_alloc_buffer(*layout, 0);
            const bool is_suited = ggml_backend_dev_supports_op(cpu, product);
            ggml_backend_buffer_free(weight->buffer);
            weight->buffer = NULL;
            buffer = is_suited ? ggml_backend_buft_alloc_buffer(*layout, ggml_backend_buft_get_alloc_size(*layout, weight)) : NULL;
        }
    }
    if (buffer) {
        ggml_backend_tensor_alloc(buffer, weight, ggml_backend_buffer_get_base(buffer));
    }
    free_context(ctx);
    return buffer;
}

// A repacked tensor has to be set whole.
static bool read_tensor(FILE * stream, struct ggml_tensor * tensor, bool is_whole) {
    const size_t size = ggml_nbytes(tensor), room = is_whole || size < (1 << 22) ? size : 1 << 22;
    char * chunk = (char *) malloc(room + 1);
    bool is_read = chunk != NULL;
    for (size_t done = 0; is_read && done < size; done += room) {
        const size_t count = size - done < room ? size - done : room;
        if ((is_read = fread(chunk, 1, count, stream) == count)) {
            ggml_backend_tensor_set(tensor, chunk, done, count);
        }
    }
    free(chunk);
    return is_read;
}

static bool load(struct ${name}_runner * runner, FILE * stream, const char * path, char * error) {
    const struct gguf_init_params params = { true, &runner->weights };
    if (!stream || !(runner->keys = gguf_init_from_file(path, params))) {
        runner->weights = NULL;
        return fail(error, "cannot read %s as GGUF", path);
    }
    const struct gguf_context * keys = runner->keys;
    runner->is_used = (bool *) calloc((size_t) gguf_get_n_tensors(keys) + 1, sizeof(bool));
    runner->repacked = (ggml_backend_buffer_t *) calloc((size_t) gguf_get_n_tensors(keys) + 1, sizeof(ggml_backend_buffer_t));
    if (!runner->is_used || !runner->repacked) {
        return fail(error, "not enough memory");
    }
    if (!bind_weights(runner, path, error)) {
        return false;
    }
    const int64_t matrices = is_cpu(runner->device) && !${NAME}_IS_NATIVE ? array_of(keys, "ggml_nd.port.matrices", GGUF_TYPE_STRING) : -1;
    for (size_t i = 0; matrices >= 0 && i < gguf_get_arr_n(keys, matrices); i++) {
        const char * name = gguf_get_arr_str(keys, matrices, i);
        struct ggml_tensor * weight = ggml_get_tensor(runner->weights, name);
        if (weight && !weight->buffer && ggml_is_matrix(weight)) {
            runner->repacked[gguf_find_tensor(keys, name)] = repack(runner->device, weight);
        }
    }
    if (!place(runner->weights, runner->device, &runner->memory)) {
        return fail(error, "not enough memory on %s for %s", ggml_backend_dev_name(runner->device), path);
    }
    if (runner->memory.own) {
        ggml_backend_buffer_set_usage(runner->memory.own, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
    for (int64_t id = 0; id < gguf_get_n_tensors(keys); id++) {
        struct ggml_tensor * tensor = ggml_get_tensor(runner->weights, gguf_get_tensor_name(keys, id));
        if (SEEK(stream, gguf_get_data_offset(keys) + gguf_get_tensor_offset(keys, id)) != 0 ||
                !read_tensor(stream, tensor, runner->repacked[id] != NULL)) {
            return fail(error, "%s ends inside the tensor %s", path, tensor->name);
        }
    }
    return true;
}

struct ${name}_runner * ${name}_open(const char * path, const char * device, char * error) {
    struct ${name}_runner * runner = (struct ${name}_runner *) calloc(1, sizeof(*runner));
    FILE * stream = ggml_fopen(path, "rb");
    const bool is_open = (runner || fail(error, "not enough memory")) &&
            (runner->device = find_device(device ? device : "cpu", error)) && load(runner, stream, path, error);
    if (stream) {
        fclose(stream);
    }
    if (!is_open) {
        ${name}_close(runner);
    }
    return is_open ? runner : NULL;
}

void ${name}_close(struct ${name}_runner * runner) {
    if (!runner) {
        return;
    }
    for (int64_t id = 0; runner->repacked && id < gguf_get_n_tensors(runner->keys); id++) {
        ggml_backend_buffer_free(runner->repacked[id]);
    }
    free_memory(&runner->memory);
    ggml_free(runner->weights);
    gguf_free(runner->keys);
    free(runner->repacked);
    free(runner->is_used);
    free(runner);
}
