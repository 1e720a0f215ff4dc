// Waiting for another thread, which may have no core at the moment.

#pragma once

#include <stdint.h>

int64_t ggml_nd_now_ns(void);

// One turn of a waiting loop that started at `since_ns`.
void ggml_nd_wait(int64_t since_ns);

// The same, for a loop that knows only which barrier it is at.
void ggml_nd_wait_at_barrier(int barrier);
