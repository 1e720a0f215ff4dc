// Threads that help with a job if they get a core in time. The caller never waits for one that has not begun.

#pragma once

typedef void (*ggml_nd_task)(void * job, int part, int parts);

// Runs task(job, part, parts) for every part, on the calling thread and up to `threads` - 1 others.
void ggml_nd_pool_run(ggml_nd_task task, void * job, int parts, int threads);
