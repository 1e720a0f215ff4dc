#define _GNU_SOURCE

#include "waiting.h"

#include <sched.h>
#include <time.h>

#define SPIN_NS  2000    // threads that run side by side mostly meet within this time
#define YIELD_NS 300000  // lets a thread on the same core run; after this, an idle core draws one from a busy core
#define SLEEP_NS 20000

int64_t ggml_nd_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t) now.tv_sec*1000000000 + now.tv_nsec;
}

void ggml_nd_wait(int64_t since_ns) {
    const int64_t waited = ggml_nd_now_ns() - since_ns;
    if (waited > YIELD_NS) {
        nanosleep(&(struct timespec) { 0, SLEEP_NS }, NULL);
    } else if (waited > SPIN_NS) {
        sched_yield();
    }
}

void ggml_nd_wait_at_barrier(int barrier) {
    static _Thread_local int     current = -2;
    static _Thread_local int64_t since_ns;
    if (barrier != current) {
        current  = barrier;
        since_ns = ggml_nd_now_ns();
    }
    ggml_nd_wait(since_ns);
}

int ggml_nd_start_elsewhere(pthread_t * thread, const pthread_attr_t * attributes, void * (*run)(void *), void * argument) {
    const int status = pthread_create(thread, attributes, run, argument);
#ifdef __linux__
    const int core = sched_getcpu();
    cpu_set_t cores, others;
    if (status == 0 && core >= 0 && sched_getaffinity(0, sizeof(cores), &cores) == 0 && CPU_COUNT(&cores) > 1) {
        others = cores;
        CPU_CLR(core, &others);
        pthread_setaffinity_np(*thread, sizeof(others), &others);  // moves it at once
        pthread_setaffinity_np(*thread, sizeof(cores), &cores);
    }
#endif
    return status;
}
