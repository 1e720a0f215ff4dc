// ggml_nd.h's kernels on seeded random input. Buffers have their exact size, for AddressSanitizer, or else guard bytes.
//
//     kernel_test copies COUNT
//     kernel_test stock|ours COUNT [finite|reference]
//     kernel_test inexact COUNT [avx2|sse2]
//
// The second prints for each node its kind, whether it was taken over, and a hash of all memory. `finite` leaves NaNs
// out, and with `reference` ggml computes as it does without GGML_LLAMAFILE. The third asserts that its nodes are near
// their true values, on a CPU that seems to end with the given instructions.
// WITHOUT_BACKEND calls the kernels directly, so that it needs only ggml.c and can be built for any CPU.

#include "ggml-cpu.h"

#include <string.h>

static bool is_reference, is_inexact;
static const char * option = "";

#define __builtin_cpu_supports(name) \
    (__builtin_cpu_supports(name) && strcmp(option, "sse2") != 0 && (strcmp(option, "avx2") != 0 || !strstr(name, "512")))

#ifndef WITHOUT_BACKEND
static ggml_backend_t new_backend(void) {
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_use_ref(backend, is_reference);
    return backend;
}
#    define ggml_backend_dev_init(device, params) new_backend()
#endif

// So that small copies take the paths of large ones too.
#define GGML_ND_I_FAR_BYTES  5000
#define GGML_ND_I_HUGE_BYTES 7500
#include "ggml_nd.h"
#include "random_copies.h"
#include "rounded_nodes.h"

#ifdef WITHOUT_BACKEND

// ggml.c's lock, which is in C++.
void ggml_critical_section_start(void) {}
void ggml_critical_section_end(void) {}

static int compute(tensor * node, bool is_ours, int threads) {
    const bool is_im2col = node->op == GGML_OP_IM2COL || node->op == GGML_OP_IM2COL_3D;
    // As on ggml 0.9, of which the most is taken over. What needs a backend's probe is taken for granted.
    ggml_custom_op_t kernel = is_inexact ? ggml_nd_i_any_kernel(node, 9) : ggml_nd_i_exact_kernel(node, 9);
    kernel = is_im2col && ggml_nd_i_suits_im2col(node) ? ggml_nd_i_im2col : kernel;
    kernel = node->op == GGML_OP_CONV_2D_DW && ggml_nd_i_suits_depthwise(node) ? ggml_nd_i_depthwise_kernel() : kernel;
    if (!is_ours || !kernel || ggml_is_empty(node) || !ggml_nd_i_take_over(node, kernel)) {
        return 0;
    }
    for (int ith = 0; ith < threads; ith++) {
        kernel(node, ith, threads, NULL);
    }
    return 1;
}

#else

static int compute(tensor * node, bool is_ours, int threads) {
    struct ggml_cgraph * graph = ggml_new_graph_custom(ctx, 16, false);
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
    const int threads = below(is_inexact ? 2 : 4) ? 1 : 2 + below(4);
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

int main(int argc, char ** argv) {
    const int count = atoi(argv[2]);
    option = argc > 3 ? argv[3] : "";
    is_inexact = strcmp(argv[1], "inexact") == 0;
    is_reference = strcmp(option, "reference") == 0;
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
