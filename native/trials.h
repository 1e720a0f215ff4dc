// Finds the fastest of a few ways to do a job that recurs, by timing each as the job is done.

#pragma once

#include <stdint.h>

#define GGML_ND_WAYS 3

// The way to do this job now. The first time, that is `usual`.
int ggml_nd_next_way(uint64_t job, int usual);

void ggml_nd_note_time(uint64_t job, int way, int64_t nanoseconds);
