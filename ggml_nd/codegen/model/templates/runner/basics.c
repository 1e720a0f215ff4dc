#if defined(${NAME}_RUNNER_IMPLEMENTATION) && !defined(${NAME}_RUNNER_IMPLEMENTED)
#define ${NAME}_RUNNER_IMPLEMENTED

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "gguf.h"
$includes
#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define SEEK(file, offset) _fseeki64(file, (long long) (offset), SEEK_SET)
#else
#include <sched.h>
#include <unistd.h>
#define SEEK(file, offset) fseek(file, (long) (offset), SEEK_SET)
#endif

$recorder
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
