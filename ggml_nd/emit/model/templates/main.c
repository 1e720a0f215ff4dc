// Runs the model on the tensors input.0, input.1, ... of a GGUF file, and writes output.0, output.1, ...
// Where that file holds outputs too, they are compared. Exit status: 0, 1 for a difference, 2 for bad input.

#include "$name.h"

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "gguf.h"
$includes
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECTED_INPUTS $inputs
#define FAIL(...) (fprintf(stderr, "error: " __VA_ARGS__), fputc('\n', stderr), exit(2))

#ifdef _WIN32
#define SEEK(file, offset) _fseeki64(file, (long long) (offset), SEEK_SET)
#else
#define SEEK(file, offset) fseek(file, (long) (offset), SEEK_SET)
#endif

struct tensor_file {
    struct gguf_context * keys;
    struct ggml_context * tensors;
    ggml_backend_buffer_t buffer;
};

// Gives the rank of the inputs and then the outputs, and their shapes in PyTorch's order.
$true_shape
static struct tensor_file load(const char * path, ggml_backend_t backend) {
    struct tensor_file file = { NULL, NULL, NULL };
    const struct gguf_init_params params = { true, &file.tensors };
    FILE * stream = ggml_fopen(path, "rb");
    if (!stream || !(file.keys = gguf_init_from_file(path, params))) {
        FAIL("cannot read %s as GGUF", path);
    }
    file.buffer = ggml_backend_alloc_ctx_tensors(file.tensors, backend);
    static char chunk[1 << 22];
    for (int64_t id = 0; id < gguf_get_n_tensors(file.keys); id++) {
        struct ggml_tensor * tensor = ggml_get_tensor(file.tensors, gguf_get_tensor_name(file.keys, id));
        const size_t size = ggml_nbytes(tensor);
        if (size && !file.buffer) {
            FAIL("%s does not fit the device's memory", path);
        }
        bool is_read = SEEK(stream, gguf_get_data_offset(file.keys) + gguf_get_tensor_offset(file.keys, id)) == 0;
        for (size_t done = 0; is_read && done < size; done += sizeof(chunk)) {
            const size_t count = size - done < sizeof(chunk) ? size - done : sizeof(chunk);
            is_read = fread(chunk, 1, count, stream) == count;
            ggml_backend_tensor_set(tensor, chunk, done, count);
        }
        if (!is_read) {
            FAIL("%s ends inside the tensor %s", path, tensor->name);
        }
    }
    fclose(stream);
    return file;
}

static void unload(struct tensor_file file) {
    ggml_backend_buffer_free(file.buffer);
    ggml_free(file.tensors);
    gguf_free(file.keys);
}

static struct ggml_tensor * find_weight(const char * name, void * tensors) {
    return ggml_get_tensor((struct ggml_context *) tensors, name);
}

static struct ggml_tensor * numbered(struct tensor_file file, const char * stem, int place) {
    char name[32];
    snprintf(name, sizeof(name), "%.16s.%d", stem, place);
    return ggml_get_tensor(file.tensors, name);
}

static int64_t key_of(struct tensor_file file, const char * key, enum gguf_type type) {
    const int64_t id = gguf_find_key(file.keys, key);
    return id >= 0 && gguf_get_kv_type(file.keys, id) == type ? id : -1;
}

static bool holds_weights(const char * path) {
    FILE * stream = ggml_fopen(path, "rb");
    if (!stream) {
        return false;
    }
    const bool is_gguf = fgetc(stream) == 'G';
    fclose(stream);
    const struct gguf_init_params params = { true, NULL };
    struct gguf_context * keys = is_gguf ? gguf_init_from_file(path, params) : NULL;
    const bool is_model = keys && gguf_find_key(keys, "ggml_nd.port.version") >= 0;
    gguf_free(keys);
    return is_model;
}

// Whatever the case, so that "vulkan" finds Vulkan0.
static bool starts_with(const char * text, const char * start) {
    while (*start && tolower((unsigned char) *text) == tolower((unsigned char) *start)) {
        text++, start++;
    }
    return !*start;
}

static void * fetch(const struct ggml_tensor * tensor) {
    void * data = malloc(ggml_nbytes(tensor) + 1);
    if (!data) {
        FAIL("not enough memory");
    }
    if (ggml_nbytes(tensor)) {
        ggml_backend_tensor_get(tensor, data, 0, ggml_nbytes(tensor));
    }
    return data;
}

// Element i of f32, i32 or f16 data.
static double element(enum ggml_type type, const void * data, int64_t i) {
    if (type == GGML_TYPE_F16) {
        return ggml_fp16_to_fp32(((const ggml_fp16_t *) data)[i]);
    }
    return type == GGML_TYPE_I32 ? (double) ((const int32_t *) data)[i] : (double) ((const float *) data)[i];
}

static void require_range(const struct ggml_tensor * input, int64_t least, int64_t end) {
    int32_t * values = (int32_t *) fetch(input);
    for (int64_t i = 0; i < ggml_nelements(input); i++) {
        if (values[i] < least || values[i] >= end) {
            FAIL("the inputs do not fit the model: %s holds %d, outside %lld to %lld",
                    *input->name ? input->name : "an index", values[i], (long long) least, (long long) end - 1);
        }
    }
    free(values);
}

// ggml aborts on a row that a table lacks, so the graph stops before each lookup that an input steers.
static bool check_lookup(struct ggml_tensor * node, bool is_asking, void * graph) {
    for (int i = 0; node->type == GGML_TYPE_I32 && i < ggml_graph_n_nodes((struct ggml_cgraph *) graph); i++) {
        const struct ggml_tensor * lookup = ggml_graph_node((struct ggml_cgraph *) graph, i);
        if (lookup->op == GGML_OP_GET_ROWS && lookup->src[1] == node) {
            if (is_asking) {
                return true;
            }
            require_range(node, 0, lookup->src[0]->ne[1]);
        }
    }
    return !is_asking;
}

static bool is_close(const struct ggml_tensor * found, const void * data, const struct ggml_tensor * wanted, double tolerance) {
    const enum ggml_type type = wanted->type;
    if (!ggml_are_same_shape(found, wanted) || (type != GGML_TYPE_F32 && type != GGML_TYPE_F16 && type != GGML_TYPE_I32)) {
        printf("%s: its shape or type differs\n", wanted->name);
        return false;
    }
    void * expected = fetch(wanted);
    double largest = 0, worst = 0, unequal = 0;
    for (int64_t i = 0; i < ggml_nelements(wanted); i++) {
        const double a = element(found->type, data, i), b = element(type, expected, i);
        const double gap = a == b || (isnan(a) && isnan(b)) ? 0 : isfinite(a - b) ? fabs(a - b) : INFINITY;
        const bool is_fill = !isfinite(b) || (a == b && fabs(b) >= 1e4); // as of a mask: it sets no scale
        largest = !is_fill && fabs(b) > largest ? fabs(b) : largest;
        worst = gap > worst ? gap : worst;
        unequal += gap != 0;
    }
    free(expected);
    const bool is_within = type == GGML_TYPE_I32 ? unequal <= tolerance * ggml_nelements(wanted) : worst <= tolerance * largest;
    printf("%s: differs by %.2g where the largest is %.3g: %s\n", wanted->name, worst, largest, is_within ? "ok" : "too much");
    return is_within;
}

int main(int argc, char ** argv) {
    if (argc < 4 || argc > 5) {
        FAIL("usage: %s $name.gguf IN.gguf OUT.gguf [DEVICE]", argv[0]);
    }
    if (strcmp(argv[3], argv[1]) == 0 || strcmp(argv[3], argv[2]) == 0 || holds_weights(argv[3])) {
        FAIL("the outputs would replace %s", argv[3]);
    }
    if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) {
        ggml_backend_load_all();
    }
    ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL), backend = cpu;
    for (size_t i = 0; argc > 4 && i <= ggml_backend_dev_count(); i++) {
        if (i == ggml_backend_dev_count()) {
            FAIL("there is no device %s", argv[4]);
        }
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        if (starts_with(ggml_backend_dev_name(device), argv[4])) {
            backend = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU ? cpu : ggml_backend_dev_init(device, NULL);
            break;
        }
    }
    if (!cpu || !backend) {
        FAIL("ggml cannot open the device");
    }

    static struct $name model;
    const struct tensor_file weights = load(argv[1], backend), given = load(argv[2], backend);
    const int64_t version = key_of(weights, "ggml_nd.port.version", GGUF_TYPE_UINT32);
    if (version >= 0 && gguf_get_val_u32(weights.keys, version) > $version) {
        FAIL("%s was saved by a later ggml-nd than this program", argv[1]);
    }
    if (weights.buffer) {
        ggml_backend_buffer_set_usage(weights.buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
    if (!${name}_bind(&model, find_weight, weights.tensors)) {
        FAIL("%s: %s", argv[1], model.error);
    }

    struct ggml_tensor * inputs[${NAME}_N_INPUTS + 1] = { NULL }, * outputs[${NAME}_N_OUTPUTS];
    for (int i = 0; i < ${NAME}_N_INPUTS; i++) {
        if (!(inputs[i] = numbered(given, "input", i))) {
            FAIL("%s has no tensor input.%d", argv[2], i);
        }
    }
$read_sizes    if (!${name}_fits(inputs$sizes)) {
        FAIL("the inputs do not fit the model, which takes %s", EXPECTED_INPUTS);
    }
    int64_t shape[$most_rank];
    char key[96];
    for (int i = 0; i < ${NAME}_N_INPUTS; i++) {
        // Above four axes, ne does not tell (2, 3, ...) from (3, 2, ...).
        const int rank = true_shape(inputs$sizes, i, shape);
        snprintf(key, sizeof(key), "ggml_nd.shape.input.%d", i);
        const int64_t id = key_of(given, key, GGUF_TYPE_ARRAY);
        if (rank > 4 && id >= 0 && gguf_get_arr_type(given.keys, id) == GGUF_TYPE_INT64 &&
                (gguf_get_arr_n(given.keys, id) != (size_t) rank ||
                 memcmp(gguf_get_arr_data(given.keys, id), shape, rank * sizeof(int64_t)) != 0)) {
            FAIL("input.%d does not fit the model, which takes %s", i, EXPECTED_INPUTS);
        }
    }

    const size_t size = ${NAME}_GRAPH_SIZE;
    const struct ggml_init_params params = { size * ggml_tensor_overhead() + ggml_graph_overhead_custom(size, false), NULL, true };
    struct ggml_context * ctx = ggml_init(params);
    struct ggml_cgraph * graph = ggml_new_graph_custom(ctx, size, false);
    ${name}_build(ctx, &model, inputs$sizes, outputs);
    for (int i = 0; i < ${NAME}_N_OUTPUTS; i++) {
        ggml_set_output(outputs[i]);
        ggml_set_output(outputs[i]->view_src ? outputs[i]->view_src : outputs[i]);
        ggml_build_forward_expand(graph, outputs[i]);
    }
    bool has_lookups = false;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const struct ggml_tensor * node = ggml_graph_node(graph, i);
        if ($is_foreign!ggml_backend_supports_op(backend, node)) {
            FAIL("%s cannot compute %s of %s", ggml_backend_name(backend), ggml_op_desc(node), ggml_type_name(node->type));
        }
        if (node->op == GGML_OP_GET_ROWS && node->src[1]->op == GGML_OP_NONE) {
            require_range(node->src[1], 0, node->src[0]->ne[1]);
        } else if (node->op == GGML_OP_CPY && node->src[0]->type == GGML_TYPE_I32 && node->src[0]->buffer) {
            require_range(node->src[0], -(1 << 24), (1 << 24) + 1); // f32 would round it
        }
        has_lookups = has_lookups || node->op == GGML_OP_GET_ROWS;
    }
$accelerate    ggml_backend_t backends[] = { backend, cpu };
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends, NULL, backend == cpu ? 1 : 2, size, false, false);
    if (has_lookups) {
        ggml_backend_sched_set_eval_callback(scheduler, check_lookup, graph);
    }
    if (ggml_backend_sched_graph_compute(scheduler, graph) != GGML_STATUS_SUCCESS) {
        FAIL("%s could not compute the graph", ggml_backend_name(backend));
    }

    const int64_t stated = key_of(given, "ggml_nd.tolerance", GGUF_TYPE_FLOAT32);
    const double tolerance = stated < 0 ? $tolerance : gguf_get_val_f32(given.keys, stated);
    struct gguf_context * written = gguf_init_empty();
    struct ggml_tensor * results[${NAME}_N_OUTPUTS];
    int status = 0;
    for (int i = 0; i < ${NAME}_N_OUTPUTS; i++) {
        results[i] = ggml_format_name(ggml_dup_tensor(ctx, outputs[i]), "output.%d", i);
        results[i]->data = fetch(outputs[i]);
        gguf_add_tensor(written, results[i]);
        const int rank = true_shape(inputs$sizes, ${NAME}_N_INPUTS + i, shape);
        snprintf(key, sizeof(key), "ggml_nd.shape.output.%d", i);
        if (rank > 0) {
            gguf_set_arr_data(written, key, GGUF_TYPE_INT64, shape, rank);
        }
        const struct ggml_tensor * wanted = numbered(given, "output", i);
        status |= wanted && !is_close(results[i], results[i]->data, wanted, tolerance);
    }
    if (!gguf_write_to_file(written, argv[3], false)) {
        FAIL("cannot write %s", argv[3]);
    }

    for (int i = 0; i < ${NAME}_N_OUTPUTS; i++) {
        free(results[i]->data);
    }
    gguf_free(written);
    ggml_backend_sched_free(scheduler);
    ggml_free(ctx);
    unload(given);
    unload(weights);
    if (backend != cpu) {
        ggml_backend_free(backend);
    }
    ggml_backend_free(cpu);
    return status;
}
