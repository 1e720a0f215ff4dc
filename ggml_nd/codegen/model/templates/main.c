// Runs the model on the tensors input.0, input.1, ... of a GGUF file, and writes output.0, output.1, ...
// Where that file holds outputs too, they are compared. Exit status: 0, 1 for a difference, 2 for any error.

#if defined(__linux__) && !defined(_GNU_SOURCE)
#define _GNU_SOURCE // for sched_getaffinity
#endif

#include "$name.h"

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "gguf.h"
$includes
#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define SEEK(file, offset) _fseeki64(file, (long long) (offset), SEEK_SET)
#else
#include <sched.h>
#include <unistd.h>
#define SEEK(file, offset) fseek(file, (long) (offset), SEEK_SET)
#endif

#define FAIL(...) (fprintf(stderr, "error: " __VA_ARGS__), fputc('\n', stderr), exit(2))

//
// the model
//

#define EXPECTED_INPUTS $inputs

static const char * const printed_for = "$target"; // the GPU backend that its calls are right on, or "" for all
static const double cpu_tolerance = $cpu_tolerance, gpu_tolerance = $gpu_tolerance;

// For each input: whether the model could turn a NaN from it into a number, and the range of its integers.
static const struct { bool must_be_finite; int64_t least, most; } demands[] = {
$demands
};

// Gives the rank of the inputs and then the outputs, and their shapes in PyTorch's order.
$true_shape
//
// files
//

struct tensor_file {
    const char * path;
    struct gguf_context * keys;
    struct ggml_context * tensors;
    ggml_backend_buffer_t buffer, spare;
    bool * is_used;
};

static void * allocate(size_t size) {
    void * data = calloc(size + 1, 1);
    if (!data) {
        FAIL("not enough memory");
    }
    return data;
}

// Gives memory to each tensor that is too large for the device, and to each empty one, which the scheduler needs too.
static ggml_backend_buffer_t place_on_cpu(struct ggml_context * tensors, ggml_backend_t backend) {
    const size_t alignment = ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type());
    size_t size = alignment;
    for (struct ggml_tensor * x = ggml_get_first_tensor(tensors); x; x = ggml_get_next_tensor(tensors, x)) {
        size += ggml_backend_supports_op(backend, x) ? 0 : GGML_PAD(ggml_nbytes(x), alignment);
    }
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    if (!buffer) {
        FAIL("not enough memory");
    }
    struct ggml_tallocr allocator = ggml_tallocr_new(buffer);
    for (struct ggml_tensor * x = ggml_get_first_tensor(tensors); x; x = ggml_get_next_tensor(tensors, x)) {
        if (ggml_is_empty(x) || !ggml_backend_supports_op(backend, x)) {
            ggml_tallocr_alloc(&allocator, x);
        }
    }
    return buffer;
}

static struct tensor_file load(const char * path, ggml_backend_t backend) {
    struct tensor_file file = { path, NULL, NULL, NULL, NULL, NULL };
    const struct gguf_init_params params = { true, &file.tensors };
    FILE * stream = ggml_fopen(path, "rb");
    if (!stream || !(file.keys = gguf_init_from_file(path, params))) {
        FAIL("cannot read %s as GGUF", path);
    }
    file.is_used = (bool *) allocate(gguf_get_n_tensors(file.keys) * sizeof(bool));
    file.spare = place_on_cpu(file.tensors, backend);
    file.buffer = ggml_backend_alloc_ctx_tensors(file.tensors, backend);
    static char chunk[1 << 22];
    for (int64_t id = 0; id < gguf_get_n_tensors(file.keys); id++) {
        struct ggml_tensor * tensor = ggml_get_tensor(file.tensors, gguf_get_tensor_name(file.keys, id));
        const size_t size = ggml_nbytes(tensor);
        if (!tensor->buffer) {
            FAIL("not enough memory on %s for %s", ggml_backend_name(backend), path);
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
    ggml_backend_buffer_free(file.spare);
    ggml_free(file.tensors);
    gguf_free(file.keys);
    free(file.is_used);
}

static int64_t key_of(struct tensor_file file, const char * key, enum gguf_type type) {
    const int64_t id = gguf_find_key(file.keys, key);
    return id >= 0 && gguf_get_kv_type(file.keys, id) == type ? id : -1;
}

// The shape that the file records for a tensor, or NULL.
static const int64_t * stored_shape(struct tensor_file file, const struct ggml_tensor * tensor, int * rank) {
    char key[96];
    snprintf(key, sizeof(key), "ggml_nd.shape.%.64s", tensor->name);
    const int64_t id = key_of(file, key, GGUF_TYPE_ARRAY);
    if (id < 0 || gguf_get_arr_type(file.keys, id) != GGUF_TYPE_INT64) {
        return NULL;
    }
    *rank = (int) gguf_get_arr_n(file.keys, id);
    return (const int64_t *) gguf_get_arr_data(file.keys, id);
}

static struct ggml_tensor * numbered(struct tensor_file file, const char * stem, int place) {
    char name[32];
    snprintf(name, sizeof(name), "%.16s.%d", stem, place);
    struct ggml_tensor * tensor = ggml_get_tensor(file.tensors, name);
    // An empty tensor is stored with one dim, since older ggml divides by the others when it reads a file.
    int rank = 0;
    const int64_t * shape = tensor && ggml_is_empty(tensor) ? stored_shape(file, tensor, &rank) : NULL;
    for (int dim = 0; shape && dim < GGML_MAX_DIMS; dim++) {
        tensor->ne[dim] = 1;
        for (int axis = dim < 3 ? rank - 1 - dim : 0; axis >= 0 && axis < rank - dim; axis++) {
            tensor->ne[dim] *= shape[axis];
        }
        tensor->nb[dim] = dim ? tensor->nb[dim - 1] * tensor->ne[dim - 1] : tensor->nb[0];
    }
    if (shape && !ggml_is_empty(tensor)) {
        FAIL("%s records a shape with elements for the empty tensor %s", file.path, name);
    }
    return tensor;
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

static void * fetch(const struct ggml_tensor * tensor) {
    void * data = allocate(ggml_nbytes(tensor));
    if (ggml_nbytes(tensor)) {
        ggml_backend_tensor_get(tensor, data, 0, ggml_nbytes(tensor));
    }
    return data;
}

// gguf_write_to_file would not notice a full disk. No part of a file that fails stays behind.
static void write_tensors(const char * path, struct gguf_context * keys, struct ggml_tensor * const tensors[]) {
    static const char zeros[GGUF_DEFAULT_ALIGNMENT] = { 0 };
    void * header = allocate(gguf_get_meta_size(keys));
    gguf_get_meta_data(keys, header);
    FILE * stream = ggml_fopen(path, "wbx");
    const bool is_new = stream != NULL;
    if (!is_new && !(stream = ggml_fopen(path, "wb"))) {
        FAIL("cannot write %s: %s", path, strerror(errno));
    }
    fwrite(header, 1, gguf_get_meta_size(keys), stream);
    for (int64_t i = 0; i < gguf_get_n_tensors(keys); i++) {
        const size_t size = ggml_nbytes(tensors[i]);
        fwrite(tensors[i]->data, 1, size, stream);
        fwrite(zeros, 1, GGML_PAD(size, sizeof(zeros)) - size, stream);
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

static struct ggml_tensor * find_weight(const char * name, void * user) {
    const struct tensor_file * file = (const struct tensor_file *) user;
    const int64_t id = gguf_find_tensor(file->keys, name);
    if (id >= 0) {
        file->is_used[id] = true;
    }
    return ggml_get_tensor(file->tensors, name);
}

static void bind_weights(struct $name * model, struct tensor_file file) {
    const int64_t version = key_of(file, "ggml_nd.port.version", GGUF_TYPE_UINT32);
    if (version >= 0 && gguf_get_val_u32(file.keys, version) > $version) {
        FAIL("%s was saved by a later ggml-nd than this program", file.path);
    }
    if (!${name}_bind(model, find_weight, &file)) {
        FAIL("%s: %s", file.path, model->error);
    }
    for (int64_t id = 0; id < gguf_get_n_tensors(file.keys); id++) {
        if (!file.is_used[id]) {
            FAIL("%s is for another model: this one has no %s", file.path, gguf_get_tensor_name(file.keys, id));
        }
    }
    const int64_t id = key_of(file, "ggml_nd.port.id", GGUF_TYPE_STRING);
    if (id >= 0 && strcmp(gguf_get_val_str(file.keys, id), ${NAME}_ID) != 0) {
        FAIL("%s is for another model: it was saved with other C than this program's", file.path);
    }
    if (file.buffer) {
        ggml_backend_buffer_set_usage(file.buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
}

//
// values
//

// Element i of f32, i32, f16 or bf16 data. Any other type gives 0.
static double element(enum ggml_type type, const void * data, int64_t i) {
    if (type == GGML_TYPE_F16) {
        return ggml_fp16_to_fp32(((const ggml_fp16_t *) data)[i]);
    }
    if (type == GGML_TYPE_BF16) {
        return ggml_bf16_to_fp32(((const ggml_bf16_t *) data)[i]);
    }
    return type == GGML_TYPE_I32 ? (double) ((const int32_t *) data)[i] : type == GGML_TYPE_F32 ? ((const float *) data)[i] : 0;
}

// Whether an element is NaN or lies outside the bounds. The first such goes to `found`.
static bool find_outside(const struct ggml_tensor * tensor, double least, double most, double * found) {
    const struct ggml_tensor * whole = ggml_is_contiguous(tensor) ? tensor : tensor->view_src;
    void * data = fetch(whole);
    bool is_inside = true;
    for (int64_t i = 0; is_inside && i < ggml_nelements(whole); i++) {
        *found = element(whole->type, data, i);
        is_inside = least <= *found && *found <= most;
    }
    free(data);
    return !is_inside;
}

static void require_range(const struct ggml_tensor * integers, int64_t least, int64_t most) {
    double found = 0;
    if (find_outside(integers, (double) least, (double) most, &found)) {
        FAIL("the inputs do not fit the model: %s holds %.0f, outside %lld to %lld",
                integers->op == GGML_OP_NONE ? integers->name : "an index", found, (long long) least, (long long) most);
    }
}

// Whether the port relies on this node's first operand to hold no NaN. A softmax adds its mask, and so would spread a
// hidden NaN. The second sum of a long cumsum, which mends the first, gets NaN from an infinite term.
static bool relies_on_numbers(const struct ggml_tensor * node) {
    if (node->op == GGML_OP_UNARY) {
        return ggml_get_unary_op(node) == GGML_UNARY_OP_RELU || ggml_get_unary_op(node) == GGML_UNARY_OP_HARDSIGMOID;
    }
    if (node->op == GGML_OP_GLU) {
        return ggml_get_glu_op(node) == GGML_GLU_OP_REGLU;
    }
    return node->op == GGML_OP_LEAKY_RELU || node->op == GGML_OP_CLAMP || node->op == GGML_OP_POOL_2D ||
           node->op == GGML_OP_ARGSORT || node->op == GGML_OP_SOFT_MAX || node->op == GGML_OP_CUMSUM;
}

#define F16_LARGEST 65504

// A tensor that must lie within bounds, and hold no NaN, for `node` to be right.
struct main_watch {
    const struct ggml_tensor * operand, * node;
    double least, most;
};

static void test_operand(const struct main_watch * watch) {
    double found = 0;
    if (watch->operand->type == GGML_TYPE_I32) {
        require_range(watch->operand, (int64_t) watch->least, (int64_t) watch->most);
    } else if (watch->most == F16_LARGEST) {
        if (find_outside(watch->operand, watch->least, watch->most, &found) && isfinite(found)) {
            FAIL("an operand of %s reaches %.3g, past f16's range; port again with an example like these inputs", ggml_op_desc(watch->node), found);
        }
    } else if (find_outside(watch->operand, watch->least, watch->most, &found)) {
        FAIL("an input holds NaN, an infinity or a huge number, and %s would mistreat what comes of it", ggml_op_desc(watch->node));
    }
}

// Lists the tensors to test as soon as they are computed, and tests those that hold their values already. Each index is
// among them, as ggml aborts or reads astray on a bad one. `minds_nan` adds those that an input that is not finite could
// make wrong. The list ends with an empty item.
static struct main_watch * watches_for(struct ggml_cgraph * graph, bool minds_nan) {
    struct main_watch * watches = (struct main_watch *) allocate((3 * ggml_graph_n_nodes(graph) + 1) * sizeof(*watches));
    for (int i = 0, count = 0; i < ggml_graph_n_nodes(graph); i++) {
        const struct ggml_tensor * node = ggml_graph_node(graph, i);
        const int place = node->op == GGML_OP_GET_ROWS ? 1 : node->op == GGML_OP_MUL_MAT_ID ? 2 : 0;
        for (int j = 0; minds_nan && node->op == GGML_OP_FLASH_ATTN_EXT && node->src[3] && j < 3; j++) {
            const struct main_watch watch = { node->src[j], node, -FLT_MAX, FLT_MAX }; // it skips what is hidden
            watches[count++] = watch;
        }
        if (ggml_is_empty(node) || !(place || (minds_nan && relies_on_numbers(node)))) {
            continue;
        }
        const double most = place ? (double) node->src[0]->ne[place] - 1 : node->op == GGML_OP_SOFT_MAX ? FLT_MAX : INFINITY;
        const struct main_watch watch = { node->src[place], node, place ? 0 : -INFINITY, most };
        if (watch.operand->op == GGML_OP_NONE) {
            test_operand(&watch);
        } else {
            watches[count++] = watch;
        }
        if (node->op == GGML_OP_POOL_2D) { // the maximum of nothing but -inf comes out as the lowest finite number
            const struct main_watch result = { node, node, nextafterf(-FLT_MAX, 0), INFINITY };
            watches[count++] = result;
        }
    }
    return watches;
}

// The same for the operands of products, which GPUs round to f16, as older ggml does on the CPU beside f16 weights.
static struct main_watch * f16_watches_for(struct ggml_cgraph * graph, bool is_gpu) {
    struct main_watch * watches = (struct main_watch *) allocate((3 * ggml_graph_n_nodes(graph) + 1) * sizeof(*watches));
    for (int i = 0, count = 0; i < ggml_graph_n_nodes(graph); i++) {
        const struct ggml_tensor * node = ggml_graph_node(graph, i);
        const bool is_product = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID || node->op == GGML_OP_CONV_2D;
        const int n_operands = node->op == GGML_OP_FLASH_ATTN_EXT ? 3 : is_product ? 2 : 0;
        for (int j = 0; j < n_operands && (is_gpu || node->src[0]->type == GGML_TYPE_F16); j++) {
            const struct main_watch watch = { node->src[j], node, -F16_LARGEST, F16_LARGEST };
            if (watch.operand->type != GGML_TYPE_F32) {
                continue;
            }
            if (watch.operand->op == GGML_OP_NONE) {
                test_operand(&watch);
            } else {
                watches[count++] = watch;
            }
        }
    }
    return watches;
}

static bool on_node(struct ggml_tensor * node, bool is_asking, void * watches) {
    for (const struct main_watch * watch = (const struct main_watch *) watches; watch->operand; watch++) {
        if (watch->operand == node) {
            if (is_asking) {
                return true;
            }
            test_operand(watch);
        }
    }
    return !is_asking;
}

static void require_exact(struct ggml_cgraph * graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const struct ggml_tensor * node = ggml_graph_node(graph, i);
        double found = 0;
        if (strcmp(node->name, "$whole_numbers") == 0 && find_outside(node, 1 - (1 << 24), (1 << 24) - 1, &found)) {
            FAIL("an integer grew too large: ggml computes on integers in f32, which is exact below 2^24, not %.0f", found);
        }
    }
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

//
// devices
//

// Whatever the case, so that "vulkan" finds Vulkan0.
static bool starts_with(const char * text, const char * start) {
    while (*start && tolower((unsigned char) *text) == tolower((unsigned char) *start)) {
        text++, start++;
    }
    return !*start;
}

// Metal's devices are called MTL, and HIP and MUSA compile CUDA's kernels.
static const char * backend_of(ggml_backend_dev_t device) {
    const char * name = ggml_backend_reg_name(ggml_backend_dev_backend_reg(device));
    return starts_with(name, "MTL") ? "Metal" : starts_with(name, "ROCm") || starts_with(name, "MUSA") ? "CUDA" : name;
}

static ggml_backend_t open_device(const char * name, ggml_backend_t cpu) {
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        if (!starts_with(ggml_backend_dev_name(device), name) && !starts_with(backend_of(device), name)) {
            continue;
        }
        if (ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU) {
            return cpu;
        }
        if (!starts_with(backend_of(device), printed_for)) {
            FAIL("this port is for the target %s, and may be wrong on %s", printed_for, ggml_backend_dev_name(device));
        }
        return ggml_backend_dev_init(device, NULL);
    }
    FAIL("there is no device %s", name);
    return NULL;
}

static long count_cores(void) {
#if defined(_WIN32)
    return getenv("NUMBER_OF_PROCESSORS") ? atol(getenv("NUMBER_OF_PROCESSORS")) : GGML_DEFAULT_N_THREADS;
#elif defined(__linux__)
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : sysconf(_SC_NPROCESSORS_ONLN);
#else
    return sysconf(_SC_NPROCESSORS_ONLN);
#endif
}

static void set_threads(ggml_backend_t cpu, long count) {
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu));
    void * address = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads");
    ggml_backend_set_n_threads_t set;
    memcpy(&set, &address, sizeof(set));
    set(cpu, (int) (count < GGML_MAX_N_THREADS ? count : GGML_MAX_N_THREADS));
}

static bool is_before(const char * version) {
    int ours[3] = { 0, 0, 0 }, theirs[3] = { 0, 0, 0 }, part = 0;
    sscanf(ggml_version(), "%d.%d.%d", &ours[0], &ours[1], &ours[2]);
    sscanf(version, "%d.%d.%d", &theirs[0], &theirs[1], &theirs[2]);
    while (part < 2 && ours[part] == theirs[part]) {
        part++;
    }
    return ours[part] < theirs[part];
}

// Some backends claim a node, and then abort or go wrong. Where a later ggml mends that, it is an error. Where none does,
// the CPU takes the node, as it takes those that the backend does not claim.
#define FAULT(name, condition, effect, fixed_in) \
    if (strcmp(backend, name) == 0 && (condition) && (!*fixed_in || is_before(fixed_in))) { \
        if (*fixed_in) { \
            FAIL("on %s with ggml %s, %s %s; use ggml %s or later", name, ggml_version(), ggml_op_desc(node), effect, fixed_in); \
        } \
        return true; \
    }

static bool needs_cpu(ggml_backend_dev_t device, const struct ggml_tensor * node) {
    const char * backend = backend_of(device), * description = ggml_backend_dev_description(device);
    const int64_t * ne = node->ne, * first = node->src[0] ? node->src[0]->ne : ne;
    GGML_UNUSED(backend), GGML_UNUSED(description), GGML_UNUSED(first), GGML_UNUSED(is_before);
$faults    return !ggml_backend_dev_supports_op(device, node);
}

//
// running
//

struct main_graph {
    struct ggml_context * ctx;
    struct ggml_cgraph * graph;
    struct ggml_tensor * outputs[${NAME}_N_OUTPUTS];
};

static struct main_graph build_graph(const struct $name * model, $given, bool minds_nan) {
    const size_t size = ${NAME}_GRAPH_SIZE;
    const struct ggml_init_params params = { size * ggml_tensor_overhead() + ggml_graph_overhead_custom(size, false), NULL, true };
    struct main_graph built = { ggml_init(params), NULL, { NULL } };
    built.graph = ggml_new_graph_custom(built.ctx, size, false);
    ${name}_build(built.ctx, model, $passed, built.outputs);
    for (int i = 0; i < ${NAME}_N_OUTPUTS; i++) {
        struct ggml_tensor * output = built.outputs[i];
        if (!ggml_is_empty(output)) {
            ggml_set_output(output);
            ggml_set_output(output->view_src ? output->view_src : output);
            ggml_build_forward_expand(built.graph, output);
        }
    }
$accelerate
    return built;
}

static void assign_to_cpu(ggml_backend_sched_t scheduler, struct ggml_cgraph * graph, bool lists_ops) {
    ggml_backend_t backend = ggml_backend_sched_get_backend(scheduler, 0);
    char ops[512] = " ", op[80];
    for (int i = 0; ggml_backend_sched_get_n_backends(scheduler) > 1 && i < ggml_graph_n_nodes(graph); i++) {
        struct ggml_tensor * node = ggml_graph_node(graph, i);
        if (!ggml_is_empty(node) && needs_cpu(ggml_backend_get_device(backend), node)) {
            if (!node->view_src) { // a view stays with its source
                ggml_backend_sched_set_tensor_backend(scheduler, node, ggml_backend_sched_get_backend(scheduler, 1));
            }
            snprintf(op, sizeof(op), " %.32s of %.16s,", ggml_op_desc(node), ggml_type_name(node->src[0] ? node->src[0]->type : node->type));
            if (!strstr(ops, op) && strlen(ops) + strlen(op) < sizeof(ops)) {
                strcat(ops, op);
            }
        }
    }
    if (lists_ops && ops[1]) {
        fprintf(stderr, "the CPU computes what %s cannot:%.*s\n", ggml_backend_name(backend), (int) strlen(ops) - 2, ops + 1);
    }
}

static void compute(ggml_backend_sched_t scheduler, struct ggml_cgraph * graph, struct main_watch * watches) {
    ggml_backend_sched_set_eval_callback(scheduler, watches->operand ? on_node : NULL, watches);
    if (!ggml_backend_sched_alloc_graph(scheduler, graph) || ggml_backend_sched_graph_compute(scheduler, graph) != GGML_STATUS_SUCCESS) {
        FAIL("%s could not compute the graph, perhaps for lack of memory", ggml_backend_name(ggml_backend_sched_get_backend(scheduler, 0)));
    }
    free(watches);
}

static bool are_finite(struct ggml_tensor * const outputs[]) {
    double found = 0;
    for (int i = 0; i < ${NAME}_N_OUTPUTS; i++) {
        if (find_outside(outputs[i], -FLT_MAX, FLT_MAX, &found)) {
            return false;
        }
    }
    return true;
}

// ggml aborts where it cannot get memory for its own records, threads or scratch space.
static void on_abort(int number) {
    GGML_UNUSED(number);
    fputs("error: ggml aborted. Unless it has named another cause, there is not enough memory\n", stderr);
    _Exit(2);
}

static void print_cause(const char * message) {
    fprintf(stderr, "%s\n", message);
}

int main(int argc, char ** argv) {
    const char * words[4] = { NULL, NULL, NULL, "CPU" };
    long n_words = 0, n_threads = count_cores();
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--threads") == 0 || starts_with(argv[i], "--threads=")) {
            char * end = NULL;
            const char * count = argv[i][9] ? argv[i] + 10 : ++i < argc ? argv[i] : "";
            if ((n_threads = strtol(count, &end, 10)) < 1 || n_threads > GGML_MAX_N_THREADS || *end) {
                FAIL("--threads takes a number from 1 to %d", GGML_MAX_N_THREADS);
            }
        } else if (n_words < 4 && !starts_with(argv[i], "--")) {
            words[n_words++] = argv[i];
        } else {
            n_words = 0;
            break;
        }
    }
    if (n_words < 3) {
        FAIL("usage: %s $name.gguf IN.gguf OUT.gguf [DEVICE] [--threads N]", argv[0]);
    }
    if (strcmp(words[2], words[0]) == 0 || strcmp(words[2], words[1]) == 0 || holds_weights(words[2])) {
        FAIL("the outputs would replace %s", words[2]);
    }
    ggml_set_abort_callback(print_cause);
    signal(SIGABRT, on_abort);
#ifdef SIGXFSZ
    signal(SIGXFSZ, SIG_IGN); // so that a limit on file sizes is reported like a full disk
#endif

    if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) {
        ggml_backend_load_all();
    }
    ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ggml_backend_t backend = open_device(words[3], cpu);
    if (!cpu || !backend) {
        FAIL("ggml cannot open the device");
    }
    set_threads(cpu, n_threads);

    static struct $name model;
    const struct tensor_file weights = load(words[0], backend), given = load(words[1], backend);
    bind_weights(&model, weights);

    struct ggml_tensor * inputs[${NAME}_N_INPUTS + 1] = { NULL };
    for (int i = 0; i < ${NAME}_N_INPUTS; i++) {
        if (!(inputs[i] = numbered(given, "input", i))) {
            FAIL("%s has no tensor input.%d", given.path, i);
        }
    }
$read_sizes    char error[256];
    if (!${name}_check(inputs$sizes, error)) {
        FAIL("the inputs do not fit the model, which takes %s\n%s", EXPECTED_INPUTS, error);
    }
    int64_t shape[$most_rank];
    bool minds_nan = false;
    for (int i = 0; i < ${NAME}_N_INPUTS; i++) {
        // Above four axes, ne does not tell (2, 3, ...) from (3, 2, ...).
        int rank = true_shape(inputs$sizes, i, shape), stored_rank = 0;
        const int64_t * stored = stored_shape(given, inputs[i], &stored_rank);
        if (rank > 4 && stored && (stored_rank != rank || memcmp(stored, shape, rank * sizeof(int64_t)) != 0)) {
            FAIL("input.%d does not fit the model, which takes %s", i, EXPECTED_INPUTS);
        }
        double found = 0;
        if (inputs[i]->type == GGML_TYPE_I32) {
            require_range(inputs[i], demands[i].least, demands[i].most);
        } else if (demands[i].must_be_finite && find_outside(inputs[i], -$ordinary_limit, $ordinary_limit, &found)) {
            minds_nan = true;
        }
    }

    // Only a reservation reports a lack of memory on every ggml, and it changes its graph, so that is built twice.
    ggml_backend_t backends[] = { backend, cpu };
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends, NULL, backend == cpu ? 1 : 2, ${NAME}_GRAPH_SIZE, false, false);
    struct main_graph built = build_graph(&model, inputs$sizes, minds_nan);
    assign_to_cpu(scheduler, built.graph, true);
    if (ggml_graph_n_nodes(built.graph) > 0) {
        if (!ggml_backend_sched_reserve(scheduler, built.graph)) {
            FAIL("not enough memory on %s for inputs of these sizes", ggml_backend_name(backend));
        }
        ggml_free(built.ctx);
        built = build_graph(&model, inputs$sizes, minds_nan);
        assign_to_cpu(scheduler, built.graph, false);
        compute(scheduler, built.graph, watches_for(built.graph, minds_nan));
        require_exact(built.graph);
        if (!are_finite(built.outputs)) { // a second run finds out whether f16's range is the cause
            ggml_backend_sched_reset(scheduler);
            ggml_free(built.ctx);
            built = build_graph(&model, inputs$sizes, minds_nan);
            assign_to_cpu(scheduler, built.graph, false);
            compute(scheduler, built.graph, f16_watches_for(built.graph, backend != cpu));
        }
    }

    int64_t stated = backend == cpu ? -1 : key_of(given, "ggml_nd.gpu_tolerance", GGUF_TYPE_FLOAT32);
    stated = stated >= 0 ? stated : key_of(given, "ggml_nd.tolerance", GGUF_TYPE_FLOAT32);
    const double tolerance = stated >= 0 ? gguf_get_val_f32(given.keys, stated) : backend == cpu ? cpu_tolerance : gpu_tolerance;
    struct gguf_context * written = gguf_init_empty();
    struct ggml_tensor * results[${NAME}_N_OUTPUTS];
    int status = 0;
    for (int i = 0; i < ${NAME}_N_OUTPUTS; i++) {
        const struct ggml_tensor * output = built.outputs[i], * wanted = numbered(given, "output", i);
        results[i] = ggml_is_empty(output) ? ggml_new_tensor_1d(built.ctx, output->type, 0) : ggml_dup_tensor(built.ctx, output);
        ggml_format_name(results[i], "output.%d", i)->data = fetch(output);
        gguf_add_tensor(written, results[i]);
        char key[48];
        snprintf(key, sizeof(key), "ggml_nd.shape.output.%d", i);
        const int rank = true_shape(inputs$sizes, ${NAME}_N_INPUTS + i, shape);
        if (rank > 0) {
            gguf_set_arr_data(written, key, GGUF_TYPE_INT64, shape, rank);
        }
        status |= wanted && !is_close(output, results[i]->data, wanted, tolerance);
    }
    write_tensors(words[2], written, results);

    for (int i = 0; i < ${NAME}_N_OUTPUTS; i++) {
        free(results[i]->data);
    }
    gguf_free(written);
    ggml_backend_sched_free(scheduler);
    ggml_free(built.ctx);
    unload(given);
    unload(weights);
    if (backend != cpu) {
        ggml_backend_free(backend);
    }
    ggml_backend_free(cpu);
    return status;
}
