//
// calls
//

#define PIECE_LENGTH 512

// Describes a call's arrays as tensors without memory, and tests that they fit the entry in this state.
// With `is_rehearsal`, exceeding the capacity is no error.
static bool describe(struct ggml_context * ctx, const struct ${name}_state * state, struct ${name}_request given,
        struct runner_arguments * call, bool is_rehearsal, char * error) {
    memset(call, 0, sizeof(*call));
    if ((call->entry = find_entry(given.entry)) < 0) {
        return fail(error, "the model has no entry %.64s, only %s", given.entry ? given.entry : "", $entry_names);
    }
    const struct runner_entry * entry = &entries[call->entry];
    if (given.n_inputs != entry->n_inputs + entry->n_sizes) {
        return fail(error, "%s takes %d arrays, not %d: %s", entry->name, entry->n_inputs + entry->n_sizes, given.n_inputs, entry->takes);
    }
    for (int i = 0; i < given.n_inputs; i++) {
        const struct ${name}_array * x = &given.inputs[i];
        int64_t ne[GGML_MAX_DIMS] = { 1, 1, 1, 1 };
        double count = 1;
        bool is_array = x->rank >= 0 && x->rank <= ${NAME}_MAX_RANK && (int) x->type >= 0 && x->type < GGML_TYPE_COUNT;
        for (int dim = 0; is_array && dim < x->rank; dim++) {
            const int64_t size = x->shape[x->rank - 1 - dim];
            is_array = size >= 0 && (count *= size ? (double) size : 1) < 1e15;
            ne[dim < 3 ? dim : 3] *= is_array ? size : 1;
        }
        const bool is_empty = !ne[0] || !ne[1] || !ne[2] || !ne[3];
        if (!is_array || !ggml_blck_size(x->type) || ne[0] % ggml_blck_size(x->type) != 0 || (!x->data && !is_empty)) {
            return fail(error, "input.%d has no valid type, shape or data", i);
        }
        if (i < entry->n_inputs) {
            call->inputs[i] = ggml_format_name(ggml_new_tensor(ctx, x->type, GGML_MAX_DIMS, ne), "input.%d", i);
            ggml_set_input(call->inputs[i]);
        } else if (x->type == GGML_TYPE_I32 && count == 1 && !is_empty) {
            call->sizes[i - entry->n_inputs] = *(const int32_t *) x->data;
        } else {
            return fail(error, "a size must be one i32");
        }
    }
    struct ${name}_state roomy = *state;
    char cause[256], ignored[256];
    set_room(&roomy, NULL);
    bool fits = check_entry(&roomy, call, cause);
    while (!fits && roomy.capacity < MOST_CAPACITY) {
        roomy.capacity += roomy.capacity / 2 + 1;
        fits = check_entry(&roomy, call, ignored);
    }
    if (!fits) {
        roomy.capacity = filled(state) + (1 << 16); // so that the cause is another
        check_entry(&roomy, call, cause);
        return fail(error, "the inputs do not fit the model, which takes %s\n%s", entry->takes, cause);
    }
    if (roomy.capacity > state->capacity && !is_rehearsal) {
        return fail(error, "the cache is full: %s", cause);
    }
    for (int i = 0; i < entry->n_inputs; i++) { // above four axes, ne does not tell (2, 3, ...) from (3, 2, ...)
        const struct ${name}_array * x = &given.inputs[i];
        int64_t shape[${NAME}_MAX_RANK];
        const int rank = true_shape(state, call, i, shape);
        if (rank > 4 && x->rank > 4 && (x->rank != rank || memcmp(x->shape, shape, rank * sizeof(int64_t)) != 0)) {
            return fail(error, "input.%d does not fit the model, which takes %s", i, entry->takes);
        }
    }
    return true;
}

// Advances a state's lengths as the call would, if it fits.
static bool rehearse(struct ${name}_state * state, struct ${name}_request given, char * error) {
    struct ggml_context * ctx = new_context(${NAME}_MAX_INPUTS * ggml_tensor_overhead());
    struct runner_arguments call;
    const bool fits = ctx ? describe(ctx, state, given, &call, true, error) : fail(error, "not enough memory");
    if (fits) {
        advance_entry(state, &call);
    }
    free_context(ctx);
    return fits;
}

int64_t ${name}_capacity_for(const struct ${name}_request calls[], int n_calls) {
    struct ${name}_state state;
    char error[${NAME}_ERROR_SIZE];
    memset(&state, 0, sizeof(state));
    ${name}_state_clear(&state);
    int64_t most = filled(&state);
    for (int i = 0; i < n_calls; i++) {
        const char * name = calls[i].entry ? calls[i].entry : "";
        const struct ${name}_array * x = calls[i].inputs;
        if (strcmp(name, "reset") == 0) {
            ${name}_state_clear(&state);
        } else if (strcmp(name, "rewind") == 0 && calls[i].n_inputs == 1 && x->type == GGML_TYPE_I32 && x->data) {
            ${name}_state_rewind(&state, x->rank > 0 && !x->shape[0] ? -1 : *(const int32_t *) x->data);
        } else if (rehearse(&state, calls[i], error) && filled(&state) > most) {
            most = filled(&state);
        }
    }
    return most;
}

// Copies the arrays to the device. The tensors of the last call stay if the shapes do.
static bool set_inputs(struct ${name}_session * s, struct ${name}_request given, char * error) {
    struct ggml_context * ctx = new_context(${NAME}_MAX_INPUTS * ggml_tensor_overhead());
    struct runner_arguments call;
    if (!(ctx ? describe(ctx, &s->state, given, &call, false, error) : fail(error, "not enough memory"))) {
        free_context(ctx);
        return false;
    }
    const struct runner_entry * entry = &entries[call.entry];
    bool is_alike = call.entry == s->call.entry && memcmp(call.sizes, s->call.sizes, sizeof(call.sizes)) == 0;
    for (int i = 0; is_alike && i < entry->n_inputs; i++) {
        is_alike = ggml_are_same_shape(call.inputs[i], s->call.inputs[i]);
    }
    free_context(is_alike ? ctx : s->inputs);
    if (!is_alike) {
        free_memory(&s->input_memory);
        s->inputs = ctx;
        s->call = call;
        s->has_graph = false;
        s->reserved_length = -1;
        if (!place(ctx, s->runner->device, &s->input_memory)) {
            s->call.entry = -1;
            return fail(error, "not enough memory on %s for the inputs", ggml_backend_dev_name(s->runner->device));
        }
    }
    bool minds_nan = s->may_hold_nan;
    for (int i = 0; i < entry->n_inputs; i++) {
        struct ggml_tensor * x = s->call.inputs[i];
        const struct runner_watch range = { x, x, IS_INDEX, (double) entry->demands[i].least, (double) entry->demands[i].most };
        double found = 0;
        if (!ggml_is_empty(x)) {
            ggml_backend_tensor_set(x, given.inputs[i].data, 0, ggml_nbytes(x));
        }
        if (x->type == GGML_TYPE_I32 && !test_operand(range, error)) {
            return false;
        }
        minds_nan |= x->type != GGML_TYPE_I32 && entry->demands[i].must_be_finite && find_outside(x, -$ordinary_limit, $ordinary_limit, &found);
    }
    if (s->minds_nan != minds_nan) { // the graph has other tests, and other nodes if some were taken over
        s->minds_nan = minds_nan;
        s->has_graph = false;
        s->reserved_length = -1;
    }
    return true;
}

static bool call_whole(struct ${name}_session * s, struct ${name}_request given, struct ${name}_array outputs[], char * error) {
    if (!set_inputs(s, given, error)) {
        return false;
    }
    const struct runner_entry * entry = &entries[s->call.entry];
    struct ${name}_state next, roomy;
    memcpy(&next, &s->state, sizeof(next));
    memcpy(&roomy, &s->state, sizeof(roomy));
    advance_entry(&next, &s->call);
    set_room(&roomy, &next);
    if (memcmp(&roomy, &s->state, sizeof(roomy)) != 0 && !resize_state(s, roomy, error)) {
        return false;
    }
    for (int i = 0; i < entry->n_outputs; i++) { // before the state is written, so that nothing can fail afterwards
        double size = sizeof(int64_t);
        outputs[i].rank = true_shape(&s->state, &s->call, entry->n_inputs + i, outputs[i].shape);
        for (int axis = 0; axis < outputs[i].rank; axis++) {
            size *= (double) outputs[i].shape[axis];
        }
        void * data = size < 1e15 ? realloc(s->results[i], (size_t) size + 1) : NULL;
        if (!data) {
            return fail(error, "not enough memory on CPU for inputs of these sizes");
        }
        outputs[i].data = s->results[i] = data;
    }
    if (!compute(s, error)) {
        return false;
    }
    for (int i = 0; i < entry->n_outputs; i++) {
        outputs[i].type = s->outputs[i]->type;
        if (!ggml_is_empty(s->outputs[i])) {
            ggml_backend_tensor_get(s->outputs[i], outputs[i].data, 0, ggml_nbytes(s->outputs[i]));
        }
    }
    for (int i = 0; i < entry->n_inputs; i++) {
        if (entry->demands[i].is_written && !ggml_is_empty(s->call.inputs[i])) {
            ggml_backend_tensor_get(s->call.inputs[i], given.inputs[i].data, 0, ggml_nbytes(s->call.inputs[i]));
        }
    }
    advance_entry(&s->state, &s->call);
    s->may_hold_nan = trusts_state && (s->minds_nan || (s->is_retry && s->n_computed < ggml_graph_n_nodes(s->watches.graph)));
    return true;
}

// Feeds the tokens of a divisible entry a few hundred at a time, so that the graph's memory does not grow with their square.
static bool call_in_pieces(struct ${name}_session * s, struct ${name}_request given, struct ${name}_array outputs[], char * error) {
    const struct ${name}_array whole = given.inputs[0];
    struct ${name}_array piece = whole;
    struct ${name}_state after = s->state;
    const struct ${name}_state before = s->state;
    if (!rehearse(&after, given, error)) {
        return false;
    }
    if (filled(&after) > before.capacity) {
        return fail(error, "the cache is full: this call needs a capacity of %lld", (long long) filled(&after));
    }
    int64_t n_rows = 1, length = whole.shape[whole.rank - 1], * count = &piece.shape[whole.rank - 1];
    for (int axis = 0; axis < whole.rank - 1; axis++) {
        n_rows *= whole.shape[axis];
    }
    int32_t * tokens = (int32_t *) (piece.data = malloc((size_t) n_rows * PIECE_LENGTH * sizeof(int32_t) + 1));
    bool is_done = tokens || fail(error, "not enough memory");
    given.inputs = &piece;
    for (int64_t first = 0; is_done && first < length; first += PIECE_LENGTH) {
        *count = length - first < PIECE_LENGTH ? length - first : PIECE_LENGTH;
        for (int64_t row = 0; row < n_rows; row++) {
            memcpy(tokens + row * *count, (const int32_t *) whole.data + row * length + first, (size_t) *count * sizeof(int32_t));
        }
        is_done = call_whole(s, given, outputs, error);
    }
    free(tokens);
    if (!is_done) {
        s->state = before;
    }
    return is_done;
}

bool ${name}_reset(struct ${name}_session * s, char * error) {
    const struct ${name}_request call = { "reset", 0, NULL };
    *error = 0;
    if (find_entry(call.entry) >= 0 && !call_whole(s, call, NULL, error)) {
        return false;
    }
    ${name}_state_clear(&s->state);
    s->may_hold_nan = false;
    return true;
}

int ${name}_call(struct ${name}_session * s, struct ${name}_request call, struct ${name}_array outputs[], char * error) {
    const int entry = find_entry(call.entry);
    const struct ${name}_array * x = entry >= 0 && entries[entry].is_divisible && call.n_inputs == 1 ? call.inputs : NULL;
    const bool is_long = x && x->rank > 0 && x->rank <= ${NAME}_MAX_RANK && x->shape[x->rank - 1] > PIECE_LENGTH;
    *error = 0;
    if (call.entry && strcmp(call.entry, "reset") == 0) {
        return ${name}_reset(s, error) - 1;
    }
    return (is_long ? call_in_pieces : call_whole)(s, call, outputs, error) ? entries[entry].n_outputs : -1;
}
