// ggml_nd.h's kernels on seeded random input. Buffers have their exact size, for AddressSanitizer, or else guard bytes.
//
//     kernel_test copies COUNT
//     kernel_test stock|ours COUNT [finite|reference]
//     kernel_test inexact COUNT [avx512|avx2|sse2]
//     kernel_test graphs COUNT stock|avx512|avx2|sse2|all FILE
//
// The second prints for each node its kind, whether it was taken over, and a hash of all memory. `finite` leaves NaNs
// out, and with `reference` ggml computes as it does without GGML_LLAMAFILE. The third asserts that its nodes are near
// their true values, on a CPU that seems to end with the given instructions. The fourth writes the results of stock
// ggml, or asserts that those of ggml_nd_fuse are near them.
// WITHOUT_BACKEND calls the kernels directly, so that it needs only ggml.c and can be built for any CPU.

#include "ggml-alloc.h"
#include "ggml-cpu.h"

#include <string.h>

static bool is_reference, is_inexact;
static const char * option = "";

static int level = 3;  // of SSE2, AVX2, AVX-512 and VNNI

#define __builtin_cpu_supports(name) (__builtin_cpu_supports(name) && level >= 1 + (name[3] == '5') + (sizeof(name) > 8))

#ifndef WITHOUT_BACKEND
static ggml_backend_t new_backend(void) {
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_use_ref(backend, is_reference);
    return backend;
}
#    define ggml_backend_dev_init(device, params) new_backend()
#else
#    define ggml_backend_buffer_get_usage(buffer) GGML_BACKEND_BUFFER_USAGE_WEIGHTS
#    define ggml_backend_buffer_is_host(buffer)   true
#    define ggml_backend_buft_get_device(type)    NULL
#endif

// So that small copies take the paths of large ones too.
#define GGML_ND_I_FAR_BYTES  5000
#define GGML_ND_I_HUGE_BYTES 7500
#include "ggml_nd.h"
#include "random_copies.h"
#include "random_graphs.h"
#include "rounded_nodes.h"

#ifdef WITHOUT_BACKEND

// ggml.c's lock, which is in C++.
void ggml_critical_section_start(void) {}
void ggml_critical_section_end(void) {}

static int compute(tensor * node, bool is_ours, int threads) {
    const bool is_im2col = node->op == GGML_OP_IM2COL || node->op == GGML_OP_IM2COL_3D;
    // As on ggml 0.9, of which the most is taken over. What needs a backend's probe is taken for granted.
    ggml_custom_op_t kernel = is_inexact ? ggml_nd_i_rounding_kernel(node) : ggml_nd_i_exact_kernel(node, 9);
    kernel = is_im2col && ggml_nd_i_suits_im2col(node) ? ggml_nd_i_im2col : kernel;
    kernel = node->op == GGML_OP_CONV_2D_DW && ggml_nd_i_suits_depthwise(node) ? ggml_nd_i_depthwise_kernel() : kernel;
    if (!is_ours || !kernel || ggml_is_empty(node) || !ggml_nd_i_take_over(node, kernel, NULL)) {
        return 0;
    }
    for (int ith = 0; ith < threads; ith++) {
        kernel(node, ith, threads, NULL);
    }
    return 1;
}

// Fails if ggml itself would have to compute a node.
static bool compute_graph(int threads) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        tensor * node = ggml_graph_node(graph, i);
        ggml_custom_op_t kernel;
        void * userdata;
        memcpy(&kernel, node->op_params, sizeof(kernel));
        memcpy(&userdata, node->op_params + 4, sizeof(userdata));
        if (node->op != GGML_OP_CUSTOM && node->op != GGML_OP_RESHAPE && node->op != GGML_OP_PERMUTE) {
            return false;
        }
        for (int ith = 0; node->op == GGML_OP_CUSTOM && ith < threads; ith++) {
            kernel(node, ith, threads, userdata);
        }
    }
    return true;
}

#else

static bool compute_graph(int threads) {
    ggml_backend_t backend = new_backend();
    ggml_backend_cpu_set_n_threads(backend, threads);
    GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    ggml_backend_free(backend);
    return true;
}

static int compute(tensor * node, bool is_ours, int threads) {
    graph = ggml_new_graph_custom(ctx, 16, false);
    ggml_build_forward_expand(graph, node);
    const int taken = is_inexact ? ggml_nd_accelerate_inexact(graph) : is_ours ? ggml_nd_accelerate(graph) : 0;
    GGML_ASSERT(!is_ours || ggml_nd_accelerate(graph) == 0);
    ggml_backend_t backend = new_backend();
    ggml_backend_cpu_set_n_threads(backend, taken ? threads : 1);
    GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    ggml_backend_free(backend);
    return taken;
}

#endif

static int compute_near(tensor * node, int threads) {
    const int64_t length = node->ne[0], rows = ggml_nrows(node), n1 = node->ne[1], n2 = node->ne[2];
    double * expected = (double *) malloc((size_t) (length*rows)*sizeof(double)), error = 0;
    for (int64_t row = 0; row < rows; row++) {
        error = expected_row(node, expected + row*length, row % n1, row/n1 % n2, row/n1/n2);
    }
    const int taken = compute(node, true, threads);
    for (int64_t i = 0; taken && i < length*rows; i++) {
        const int64_t row = i/length;
        GGML_ASSERT(fabs(element(node, i % length, row % n1, row/n1 % n2, row/n1/n2) - expected[i]) <= error);
    }
    free(expected);
    return taken;
}

static void one_node(const struct kind * kind, bool is_ours, bool is_finite, size_t guard) {
    const struct ggml_init_params room = { 1 << 16, NULL, true };
    ctx = ggml_init(room);
    tensor * node = kind->make();
    for (tensor * x = ggml_get_first_tensor(ctx); x; x = ggml_get_next_tensor(ctx, x)) {
        if (x->view_src) {
            x->data = (char *) x->view_src->data + x->view_offs;
        } else {
            x->data = (char *) memset(malloc(ggml_nbytes(x) + 2*guard), 0x5a, ggml_nbytes(x) + 2*guard) + guard;
            fill(x, kind->only_moves && !is_finite);
        }
    }
    add_extremes(node);
    const int threads = below(is_inexact ? 2 : 4) ? 1 : 2 + below(7);
    const int taken = is_inexact ? compute_near(node, threads) : compute(node, is_ours, threads);

    uint64_t hash = 0;
    for (tensor * x = ggml_get_first_tensor(ctx); x; x = ggml_get_next_tensor(ctx, x)) {
        if (!x->view_src) {
            unsigned char * memory = (unsigned char *) x->data - guard;
            for (size_t i = 0, size = ggml_nbytes(x) + 2*guard; i < size; i++) {
                GGML_ASSERT(memory[i] == 0x5a || (i >= guard && i < size - guard));
                hash = (hash + memory[i] + 1)*0x100000001b3u;
            }
            free(memory);
        }
    }
    printf("%s %d %08x%08x\n", kind->name, taken, (unsigned) (hash >> 32), (unsigned) hash);
    ggml_free(ctx);
}

// Gives each node memory of its own between guard bytes, or checks and frees that.
static void guard_nodes(size_t guard, bool is_done) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        tensor * x = ggml_graph_node(graph, i);
        const size_t size = ggml_nbytes(x);
        if (x->view_src) {
            x->data = is_done ? NULL : (char *) x->view_src->data + x->view_offs;
        } else if (!is_done) {
            x->data = (char *) memset(malloc(size + 2*guard), 0xff, size + 2*guard) + guard;
        } else {
            unsigned char * memory = (unsigned char *) x->data - guard;
            for (size_t k = 0; k < guard; k++) {
                GGML_ASSERT(memory[k] == 0xff && memory[guard + size + k] == 0xff);
            }
            free(memory);
        }
    }
}

static void compare(const tensor * x, FILE * file, bool is_computed) {
    const int64_t count = ggml_nelements(x);
    float * expected = (float *) malloc(ggml_nbytes(x)), largest = 1;
    GGML_ASSERT(fread(expected, ggml_nbytes(x), 1, file) == 1);
    for (int64_t i = 0; i < count; i++) {
        largest = fmaxf(largest, fabsf(expected[i]));
    }
    for (int64_t i = 0; is_computed && i < count; i++) {
        const float found = ((const float *) x->data)[i];
        GGML_ASSERT(ggml_nd_i_is_finite(found) && fabsf(found - expected[i]) <= 5e-5f*largest);
    }
    free(expected);
}

// Whether ggml is left with a product whose other operand it rounds, as it does not beside f32.
static bool has_rounded_product(void) {
    bool is_found = false;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const tensor * x = ggml_graph_node(graph, i);
        is_found |= (x->op == GGML_OP_MUL_MAT || x->op == GGML_OP_CONV_2D) && x->src[0]->type != GGML_TYPE_F32;
    }
    return is_found;
}

// Prints the graph's kind, how many nodes were dropped, and how many times as large as the weights their packs are.
static void one_graph(int seed, FILE * file) {
    const struct ggml_init_params room = { 1 << 20, NULL, true };
    const struct kind * maker = &makers[(size_t) seed % (sizeof(makers)/sizeof(*makers))];
    struct ggml_nd_packs packs = { NULL, 0 };
    ctx   = ggml_init(room);
    graph = ggml_new_graph(ctx);
    state = (uint64_t) seed*0x9e3779b97f4a7c15u;
    label = maker->name;
    n_outputs = 0;
    add_steps(maker->make());
    const int dropped = is_stock ? 0 : ggml_nd_fuse(ctx, graph, &packs), threads = below(2) || is_stock ? 1 : 1 + seed % 8;
    ggml_gallocr_t allocator = NULL;
#ifndef WITHOUT_BACKEND
    if (seed % 3 == 0) {  // which reuses memory, and so shows an operand that a fused node does not declare
        ggml_gallocr_alloc_graph(allocator = ggml_gallocr_new(ggml_backend_cpu_buffer_type()), graph);
    }
#endif
    if (!allocator) {
        guard_nodes(seed % 3 == 1 ? 0 : 72, false);
    }
    const bool is_computed = !has_rounded_product() && compute_graph(threads);
    for (int k = 0; k < n_outputs; k++) {
        is_stock ? (void) fwrite(outputs[k]->data, ggml_nbytes(outputs[k]), 1, file) : compare(outputs[k], file, is_computed);
    }
    const double weight_bytes = 4*(double) ggml_nelements(ggml_get_first_tensor(ctx));
    printf("%s %d %d\n", is_computed ? label : "left", dropped, (int) ((double) packs.bytes/weight_bytes));
    fflush(stdout);
    allocator ? ggml_gallocr_free(allocator) : guard_nodes(seed % 3 == 1 ? 0 : 72, true);
    for (tensor * x = ggml_get_first_tensor(ctx); x; x = ggml_get_next_tensor(ctx, x)) {
        free(x->op == GGML_OP_NONE && !x->view_src ? x->data : NULL);
    }
    ggml_nd_packs_free(&packs);
    ggml_free(ctx);
}

static void run_graphs(int count, const char * path) {
    FILE * file = fopen(path, is_stock ? "wb" : "rb");
#ifdef WITHOUT_BACKEND
    weights_buffer = (ggml_backend_buffer_t) (void *) &count;
#else
    weights_buffer = ggml_backend_cpu_buffer_from_ptr(NULL, 0);
    ggml_backend_buffer_set_usage(weights_buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
#endif
    for (int seed = 0; seed < count; seed++) {
        one_graph(seed, file);
    }
    fclose(file);
}

int main(int argc, char ** argv) {
    const int count = atoi(argv[2]);
    option = argc > 3 ? argv[3] : "";
    is_inexact = strcmp(argv[1], "inexact") == 0;
    is_reference = strcmp(option, "reference") == 0;
    is_stock = strcmp(option, "stock") == 0;
    level = strcmp(option, "sse2") == 0 ? 0 : strcmp(option, "avx2") == 0 ? 1 : strcmp(option, "avx512") == 0 ? 2 : 3;
    if (strcmp(argv[1], "graphs") == 0) {
        run_graphs(count, argv[4]);
        return 0;
    }
    if (strcmp(argv[1], "copies") != 0) {
        for (int i = 0; i < count; i++) {
            const struct kind * kind = is_inexact ? &rounded_kinds[i % 4] : &kinds[i % N_KINDS];
            one_node(kind, strcmp(argv[1], "ours") == 0, strcmp(option, "finite") == 0, (size_t) (i/N_KINDS % 2*72));
        }
        return 0;
    }
    for (int copy = 0; copy < count; copy++) {
        if (one_copy(copy % 2*128)) {
            printf("copy %d is wrong\n", copy);
            return 1;
        }
    }
    printf("%d copies right, with vectors of %d bytes\n", count, GGML_ND_VECTOR_BYTES);
    return 0;
}
