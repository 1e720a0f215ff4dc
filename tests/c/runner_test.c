// Uses the runner of the translator in streams.py as a program would, and as one should not.

#define MODEL_RUNNER_IMPLEMENTATION
#include "model_runner.h"

#include <assert.h>
#include <pthread.h>

size_t __sanitizer_get_current_allocated_bytes(void);

enum { WORDS = 50, LONG = 1200 };

static struct model_runner * runner;
static int32_t tokens[LONG];

// The first logit, or NaN after an error.
static float feed(struct model_session * session, const char * entry, int32_t * first, int64_t count, char * error) {
    const struct model_array input = { GGML_TYPE_I32, 2, { 1, count }, first };
    const struct model_request call = { entry, 1, &input };
    struct model_array logits;
    const int n_outputs = model_call(session, call, &logits, error);
    return n_outputs < 0 ? NAN : n_outputs ? *(const float *) logits.data : 0;
}

static void * translate(void * result) {
    char error[MODEL_ERROR_SIZE];
    struct model_session * session = model_session_new(runner, 40, 1, error);
    feed(session, "encode", tokens, 9, error);
    for (int i = 0; i < 40; i++) {
        *(float *) result = feed(session, "decode", tokens + i, 1, error);
    }
    model_session_free(session);
    return NULL;
}

int main(int argc, char ** argv) {
    char error[MODEL_ERROR_SIZE];
    for (int i = 0; i < LONG; i++) {
        tokens[i] = i*i % 47;
    }
    assert(argc == 2 && !model_open(argv[0], "cpu", error) && strstr(error, "as GGUF"));
    assert(!model_open(argv[1], "abacus", error) && strstr(error, "no device abacus"));
    assert((runner = model_open(argv[1], "cpu", error)) && !model_session_new(runner, -1, 1, error));

    float alone = 0, found[3];
    pthread_t threads[3];
    translate(&alone);
    for (int i = 0; i < 3; i++) {
        pthread_create(&threads[i], NULL, translate, &found[i]);
    }
    for (int i = 0; i < 3; i++) {
        assert(pthread_join(threads[i], NULL) == 0 && found[i] == alone);
    }

    // No error changes the state.
    struct model_session * session = model_session_new(runner, LONG, 1, error);
    assert(isnan(feed(session, "decode", tokens, 1, error)) && strstr(error, "call encode first"));
    feed(session, "encode", tokens, 2, error);
    feed(session, "encode", tokens, 9, error);
    feed(session, "decode", tokens, 39, error);
    assert(isnan(feed(session, "decode", tokens, LONG, error)) && strstr(error, "the cache is full"));
    assert(isnan(feed(session, "decode", tokens, 0, error)) && isnan(feed(session, "decode", NULL, 3, error)));
    assert(isnan(feed(session, "decode", tokens, -1, error)) && isnan(feed(session, "decode", tokens, INT64_MAX, error)));
    assert(isnan(feed(session, "recode", tokens, 1, error)) && strstr(error, "only encode, decode"));
    tokens[700] = WORDS;
    assert(isnan(feed(session, "decode", tokens, 800, error)) && strstr(error, "holds 50, outside 0 to 49"));
    assert(isnan(feed(session, "encode", tokens, 800, error)) && !model_rewind(session, 40, error));
    assert(fabsf(feed(session, "decode", tokens + 39, 1, error) - alone) < 1e-4f);

    // A long prompt goes through in pieces.
    tokens[700] = 0;
    assert(entries[find_entry("decode")].is_divisible && model_rewind(session, 0, error));
    const float whole = feed(session, "decode", tokens, LONG, error);
    model_rewind(session, 0, error);
    for (int i = 0; i < LONG; i += 400) {
        alone = feed(session, "decode", tokens + i, 400, error);
    }
    assert(fabsf(whole - alone) < 1e-4f);

    size_t early = 0;
    for (int i = 0; i < 10000; i++) {
        assert((i % 20 || model_rewind(session, 0, error)) && !isnan(feed(session, "decode", tokens, 1 + i % 2, error)));
        early = i == 99 ? __sanitizer_get_current_allocated_bytes() : early;
    }
    assert(__sanitizer_get_current_allocated_bytes() <= early);
    model_session_free(session);
    model_close(runner);
    return 0;
}
