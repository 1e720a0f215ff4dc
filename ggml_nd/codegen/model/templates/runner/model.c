//
// the model
//

#define ${NAME}_IS_NATIVE $is_native // whether the kernels of ggml_nd.h take over nodes

static const char * const printed_for = "$target"; // the GPU backend that its calls are right on, or "" for all
static const bool trusts_state = $trusts_state; // whether its calls rely on some tensor of the state to be finite
$stand_in
static const struct runner_entry {
    const char * name, * takes;
    int n_inputs, n_sizes, n_outputs;
    bool is_divisible; // whether feeding its input in pieces gives the same as feeding it whole
    // For each input: whether a NaN in it could turn into a number, whether the call writes it, and its integers' range.
    struct { bool must_be_finite, is_written; int64_t least, most; } demands[${NAME}_MAX_INPUTS];
} entries[] = {
$entries
};

static int find_entry(const char * name) {
    for (int i = 0; name && i < (int) (sizeof(entries) / sizeof(*entries)); i++) {
        if (strcmp(entries[i].name, name) == 0) {
            return i;
        }
    }
    return -1;
}

// One call's arguments, as $name.c takes them.
struct runner_arguments {
    int entry;
    struct ggml_tensor * inputs[${NAME}_MAX_INPUTS];
    int64_t sizes[${NAME}_MAX_INPUTS];
};

static bool check_entry(const struct ${name}_state * state, const struct runner_arguments * call, char error[256]) {
    GGML_UNUSED(state);
$check}

static size_t graph_size_of(const struct ${name}_state * state, const struct runner_arguments * call) {
    GGML_UNUSED(state), GGML_UNUSED(call);
$graph_size}

static void build_entry(
        struct ggml_context * ctx, struct ggml_cgraph * graph, const struct $name * model, const struct ${name}_state * state,
        const struct runner_arguments * call, struct ggml_tensor * outputs[]) {
    GGML_UNUSED(graph), GGML_UNUSED(state);
$build}

static void advance_entry(struct ${name}_state * state, const struct runner_arguments * call) {
    GGML_UNUSED(state), GGML_UNUSED(call);
$advance}

// Gives the rank of the inputs and then the outputs, and their shapes in PyTorch's order.
static int true_shape(const struct ${name}_state * state, const struct runner_arguments * call, int which, int64_t shape[]) {
    struct ggml_tensor * const * inputs = call->inputs;
    GGML_UNUSED(state), GGML_UNUSED(inputs), GGML_UNUSED(which), GGML_UNUSED(shape);
$true_shape    return 0;
}

// The greatest length of any cache.
static int64_t filled(const struct ${name}_state * state) {
    int64_t most = 0;
    GGML_UNUSED(state);
$filled    return most;
}

// Raises the limits of the tensors that are no caches: to fit `next`, or to INT32_MAX if that is NULL.
#define ROOM(most, length) state->most = !next ? INT32_MAX : next->length > state->most ? next->length + state->most : state->most

static void set_room(struct ${name}_state * state, const struct ${name}_state * next) {
    GGML_UNUSED(state), GGML_UNUSED(next);
$room}
