// Runs one of the functions in mutants.inc against the first, on ggml.
// Each line of input is "FUNCTION b c h w p q", and gets "same", "shape", "differs" or "aborts".
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <vector>

#include "ggml-cpu.h"
#include "ggml.h"

#include "mutants.inc"

static int compare(int index, int b, int c, int h, int w, int p, int q) {
    ggml_context * ctx = ggml_init({size_t(1) << 30, nullptr, false});
    ggml_tensor * x = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, w * q, h * p, c, b);
    for (int64_t i = 0; i < ggml_nelements(x); i++) {
        ((float *) x->data)[i] = i + 1;
    }
    ggml_tensor * wanted = ggml_cont(ctx, functions[0](ctx, x, p, q));
    ggml_tensor * actual = ggml_cont(ctx, functions[index](ctx, x, p, q));
    ggml_cgraph * graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, wanted);
    ggml_build_forward_expand(graph, actual);
    ggml_graph_compute_with_ctx(ctx, graph, 1);
    if (ggml_nbytes(actual) != ggml_nbytes(wanted) || memcmp(actual->data, wanted->data, ggml_nbytes(wanted))) {
        return 2;
    }
    return !ggml_are_same_shape(actual, wanted);
}

int main() {
    const rlimit no_core = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    ggml_cpu_init();
    const char * answers[] = {"same", "shape", "differs"};
    for (int i, b, c, h, w, p, q, status; scanf("%d %d %d %d %d %d %d", &i, &b, &c, &h, &w, &p, &q) == 7;) {
        if (fork() == 0) {
            alarm(5);
            _exit(compare(i, b, c, h, w, p, q));
        }
        wait(&status);
        puts(WIFEXITED(status) ? answers[WEXITSTATUS(status)] : "aborts");
        fflush(stdout);
    }
}
