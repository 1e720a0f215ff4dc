// Runs $name.c on plain arrays, for a program that has no ggml code of its own.
// In one source file, define ${NAME}_RUNNER_IMPLEMENTATION before you include this one.

#ifndef ${NAME}_RUNNER_H
#define ${NAME}_RUNNER_H

#include "$name.h"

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

// A size that no input shows follows the inputs, as an array of one i32.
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

// The capacity that a new session needs for these calls. It reads only their shapes.
int64_t ${name}_capacity_for(const struct ${name}_request calls[], int n_calls);

// Gives the number of outputs, whose data lasts until the next call, or -1. A call that fails changes no state.
int ${name}_call(struct ${name}_session * session, struct ${name}_request call, struct ${name}_array outputs[], char * error);

bool ${name}_rewind(struct ${name}_session * session, int64_t length, char * error); // back to this length of the caches
bool ${name}_reset(struct ${name}_session * session, char * error);                  // back to the start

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

#if defined(${NAME}_RUNNER_IMPLEMENTATION) && !defined(${NAME}_RUNNER_IMPLEMENTED)
#define ${NAME}_RUNNER_IMPLEMENTED

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "gguf.h"
$includes
#include <ctype.h>
#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define SEEK(file, offset) _fseeki64(file, (long long) (offset), SEEK_SET)
#else
#include <sched.h>
#include <unistd.h>
#define SEEK(file, offset) fseek(file, (long) (offset), SEEK_SET)
#endif

static bool fail(char * error, const char * format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(error, ${NAME}_ERROR_SIZE, format, values);
    va_end(values);
    return false;
}

// A no_alloc context in memory of our own, since ggml aborts if it cannot get any.
static struct ggml_context * new_context(size_t size) {
    const struct ggml_init_params params = { size, malloc(size), true };
    return params.mem_buffer ? ggml_init(params) : NULL;
}

static void free_context(struct ggml_context * ctx) {
    void * memory = ctx ? ggml_get_mem_buffer(ctx) : NULL;
    ggml_free(ctx);
    free(memory);
}

#define EACH_TENSOR(x, ctx) for (struct ggml_tensor * x = ggml_get_first_tensor(ctx); x; x = ggml_get_next_tensor(ctx, x))
