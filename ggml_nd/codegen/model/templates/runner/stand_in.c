
// This model keeps nothing from call to call.
#define ${NAME}_STATE_SIZE 0
#define ${NAME}_REWINDS    false

struct ${name}_state {
    int64_t capacity;
};

static void ${name}_state_init(struct ggml_context * ctx, struct ${name}_state * state, enum ggml_type type) {
    GGML_UNUSED(ctx), GGML_UNUSED(state), GGML_UNUSED(type);
}

static void ${name}_state_clear(struct ${name}_state * state) {
    GGML_UNUSED(state);
}

static bool ${name}_state_rewind(struct ${name}_state * state, int64_t length) {
    GGML_UNUSED(state), GGML_UNUSED(length);
    return false;
}
