// Waiting for another thread, which may have no core at the moment.

#pragma once

#include <pthread.h>
#include <stdint.h>

int64_t ggml_nd_now_ns(void);

// One turn of a waiting loop that started at `since_ns`.
void ggml_nd_wait(int64_t since_ns);

// The same, for a loop that knows only which barrier it is at.
void ggml_nd_wait_at_barrier(int barrier);

// pthread_create for a thread that starts on another core. The scheduler likes to put a new thread on its maker's, where
// two that give way at each barrier can stay for a whole graph.
int ggml_nd_start_elsewhere(pthread_t * thread, const pthread_attr_t * attributes, void * (*run)(void *), void * argument);
