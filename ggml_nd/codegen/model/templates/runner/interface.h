// Runs $name.c on plain arrays, for a program that has no ggml code of its own.
// In one source file, define ${NAME}_RUNNER_IMPLEMENTATION and include this file first. That adds many static names.

#if defined(${NAME}_RUNNER_IMPLEMENTATION) && defined(__linux__) && !defined(_GNU_SOURCE)
#define _GNU_SOURCE // for sched_getaffinity
#endif

#ifndef ${NAME}_RUNNER_H
#define ${NAME}_RUNNER_H

#include "$name.h"

#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ${NAME}_MAX_RANK    $most_rank
#define ${NAME}_MAX_INPUTS  $most_inputs
#define ${NAME}_MAX_OUTPUTS $most_outputs

struct ${name}_runner;  // the weights, on a device
struct ${name}_session; // the state, with its own threads and memory. Different sessions may run at the same time.

// A contiguous array, with its shape in PyTorch's order. Integers and bools are passed as GGML_TYPE_I32.
struct ${name}_array {
    enum ggml_type type;
    int rank;
    int64_t shape[${NAME}_MAX_RANK];
    void * data;
};

// A size that no input's shape gives is passed after the inputs, as one i32.
struct ${name}_request {
    const char * entry;
    int n_inputs;
    const struct ${name}_array * inputs;
};

// A function that fails returns NULL or false, and puts the cause in `error`.
#define ${NAME}_ERROR_SIZE 1024

// `device` is the start of a device's or a backend's name, such as "cpu" or "cuda".
struct ${name}_runner * ${name}_open(const char * path, const char * device, char * error);
void ${name}_close(struct ${name}_runner * runner); // after its sessions

// `capacity` is the greatest length of the caches. With 0 threads there is one for each core.
struct ${name}_session * ${name}_session_new(const struct ${name}_runner * runner, int64_t capacity, int n_threads, char * error);
void ${name}_session_free(struct ${name}_session * session);

// The capacity that a new session needs for these calls. They may include "reset", and "rewind" with one i32.
int64_t ${name}_capacity_for(const struct ${name}_request calls[], int n_calls);

// Gives the number of outputs, whose data lasts until the next call, or -1. A call that fails changes no state.
int ${name}_call(struct ${name}_session * session, struct ${name}_request call, struct ${name}_array outputs[], char * error);

bool ${name}_rewind(struct ${name}_session * session, int64_t length, char * error); // back to this length of the caches
bool ${name}_reset(struct ${name}_session * session, char * error);                  // back to the start

// Writes the nodes of each later call to a file for `ggml-nd diff`, or stops for NULL. The path must last as long.
// One session of a program can record at a time.
bool ${name}_record(struct ${name}_session * session, const char * path, char * error);

// Times each node of the later calls by itself. The tables give the sums by the class of module and by op.
bool ${name}_start_profile(struct ${name}_session * session, char * error);
void ${name}_print_profile(const struct ${name}_session * session, FILE * stream);

// The ops that the CPU has computed in the device's place, as text.
const char * ${name}_cpu_ops(const struct ${name}_session * session);

// The index of the greatest of the last position's logits, for one item of the batch.
int32_t ${name}_best_token(const struct ${name}_array * logits, int64_t item);
bool ${name}_is_end_token(const struct ${name}_runner * runner, int32_t token);

// Writes a token's bytes and gives their number, which is 0 for a special token, or -1 without a vocabulary.
int ${name}_token_text(const struct ${name}_runner * runner, int32_t token, bool is_first, char * text, int size);

#ifdef __cplusplus
}
#endif

#endif // ${NAME}_RUNNER_H
