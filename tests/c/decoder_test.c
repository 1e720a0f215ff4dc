// ggml_nd_accelerate as a port uses it, under no_alloc, and the graph allocator or the scheduler. It fails unless the
// bytes stay the same, and prints the nodes taken, and for each round the seconds of stock, ours and stock again.
//
//     decoder_test image|video allocator|scheduler SIDE WIDTH THREADS ROUNDS

#include "decoder.h"
#include "ggml-cpu.h"
#include "ggml_nd.h"

#include <time.h>

struct runner {
    struct ggml_context * ctx;
    struct ggml_cgraph  * graph;
    ggml_gallocr_t        allocator;
    ggml_backend_sched_t  scheduler;
};

// One thread is timed by its own use of the CPU, which leaves out the turns of other processes.
static double now(int threads) {
    return threads == 1 ? (double) clock()/CLOCKS_PER_SEC : (double) ggml_time_us()/1e6;
}

static double seconds(const struct runner * r, ggml_backend_t backend, int threads) {
    const double start = now(threads);
    GGML_ASSERT((r->scheduler ? ggml_backend_sched_graph_compute(r->scheduler, r->graph)
                              : ggml_backend_graph_compute(backend, r->graph)) == GGML_STATUS_SUCCESS);
    return now(threads) - start;
}

int main(int argc, char ** argv) {
    GGML_ASSERT(argc == 7);
    const struct ggml_init_params room = { 1024*ggml_tensor_overhead() + ggml_graph_overhead(), NULL, true };
    struct decoder d = { ggml_init(room), NULL, NULL, strcmp(argv[1], "video") == 0, false };
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_buffer_t weights = NULL;
    ggml_backend_cpu_set_n_threads(backend, atoi(argv[5]));

    struct runner runners[2];
    for (struct runner * r = runners; r < runners + 2; r++) {
        r->ctx = d.ctx = ggml_init(room);
        r->graph = ggml_new_graph(r->ctx);
        ggml_build_forward_expand(r->graph, decode(&d, atoi(argv[3]), atoi(argv[4])));
        if (r == runners) {
            weights = ggml_backend_alloc_ctx_tensors(d.weights, backend);
            randomize(d.weights);
        } else {
            printf("%d\n", ggml_nd_accelerate(r->graph));
        }
        const bool is_scheduled = strcmp(argv[2], "scheduler") == 0;
        r->allocator = is_scheduled ? NULL : ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend));
        r->scheduler = is_scheduled ? ggml_backend_sched_new(&backend, NULL, 1, GGML_DEFAULT_GRAPH_SIZE, false, false) : NULL;
        GGML_ASSERT(is_scheduled ? ggml_backend_sched_alloc_graph(r->scheduler, r->graph) : ggml_gallocr_alloc_graph(r->allocator, r->graph));
    }
    for (int round = 0; round < atoi(argv[6]); round++) {
        for (int turn = 0; turn < 3; turn++) {
            printf(turn < 2 ? "%f " : "%f\n", seconds(&runners[turn % 2], backend, atoi(argv[5])));
        }
    }

    const struct ggml_tensor * stock = ggml_graph_node(runners[0].graph, -1), * ours = ggml_graph_node(runners[1].graph, -1);
    const float sample = ((const float *) stock->data)[1];
    GGML_ASSERT(isfinite(sample) && sample != 0 && memcmp(stock->data, ours->data, ggml_nbytes(stock)) == 0);
    for (struct runner * r = runners; r < runners + 2; r++) {
        ggml_gallocr_free(r->allocator);
        ggml_backend_sched_free(r->scheduler);
        ggml_free(r->ctx);
    }
    ggml_backend_buffer_free(weights);
    ggml_free(d.weights);
    ggml_backend_free(backend);
    return 0;
}
