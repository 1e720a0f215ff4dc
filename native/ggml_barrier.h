// Included ahead of ggml-cpu.c, so that its threads give way while they wait. As it stands they spin, and two that share
// a core lose a scheduler tick at every node. A ggml that lacks these names is left as it is.

#include "waiting.h"

// ggml's definition, which has the parameter `void`, is renamed, and its calls become ours.
#define ggml_thread_cpu_relax(...) GGML_ND_RELAX_##__VA_ARGS__
#define GGML_ND_RELAX_void         __attribute__((unused)) ggml_nd_replaced_relax(void)
#define GGML_ND_RELAX_             ggml_nd_wait_at_barrier(n_passed)

// Inside ggml_barrier, a variable of this name counts the barriers. The wait for a graph sees this one.
enum { n_passed = -1 };

#define pthread_create ggml_nd_start_elsewhere
