//
// sessions
//

#define MOST_CAPACITY (1 << 24)

struct ${name}_session {
    const struct ${name}_runner * runner;
    ggml_backend_t backends[2]; // the device's, and for a GPU the CPU's
    ggml_threadpool_t threads;
    ggml_backend_sched_t scheduler;
    size_t graph_size; // that the scheduler, the nodes and the watches have room for
    char cpu_ops[512];
    const char * record_path;
    struct runner_profile * profile;

    struct ${name}_state state;
    struct ggml_context * state_tensors;
    ggml_backend_buffer_t state_buffers[${NAME}_STATE_SIZE + 1];
    bool may_hold_nan; // whether an input since the start was not finite

    // The last call. Its graph is kept for as long as the shapes and the state's lengths stay.
    struct runner_arguments call;
    struct ggml_context * inputs, * nodes;
    struct runner_memory input_memory;
    bool has_graph, minds_nan;
    int64_t reserved_length; // of the caches, up to which its memory is planned, or -1
    struct ${name}_state built_for;
    struct ggml_tensor * outputs[${NAME}_MAX_OUTPUTS];
    void * results[${NAME}_MAX_OUTPUTS];

#if ${NAME}_IS_NATIVE
    struct ggml_nd_packs packs;
#endif
    struct runner_watches watches;
    int n_computed;          // the nodes before those that write state
    bool is_retry, overflows; // a result that is not finite is computed again, to find out whether f16's range is the cause
};

static enum ggml_type cache_type(const struct ${name}_runner * runner) {
    const int64_t id = key_of(runner->keys, "ggml_nd.port.cache_type", GGUF_TYPE_STRING);
    return id >= 0 && strcmp(gguf_get_val_str(runner->keys, id), "f16") == 0 ? GGML_TYPE_F16 : GGML_TYPE_F32;
}

// Makes the state's tensors for the limits in `wanted`. One that keeps its size keeps its memory, as every cache does.
static bool resize_state(struct ${name}_session * s, struct ${name}_state wanted, char * error) {
    struct ggml_context * ctx = new_context((${NAME}_STATE_SIZE + 1) * ggml_tensor_overhead());
    if (!ctx) {
        return fail(error, "not enough memory");
    }
    ${name}_state_init(ctx, &wanted, cache_type(s->runner));
    ggml_backend_buffer_t buffers[${NAME}_STATE_SIZE + 1] = { NULL };
    struct ggml_tensor * old = s->state_tensors ? ggml_get_first_tensor(s->state_tensors) : NULL;
    int count = 0;
    bool has_room = true;
    EACH_TENSOR(x, ctx) {
        const bool stays = old && ggml_nbytes(old) == ggml_nbytes(x);
        ggml_backend_buffer_type_t type = ggml_backend_dev_supports_op(s->runner->device, x) ?
                ggml_backend_dev_buffer_type(s->runner->device) : ggml_backend_cpu_buffer_type();
        ggml_backend_buffer_t buffer = buffers[count] =
                stays ? s->state_buffers[count] : ggml_backend_buft_alloc_buffer(type, ggml_backend_buft_get_alloc_size(type, x) + 1);
        void * copy = buffer && old && !stays ? malloc(ggml_nbytes(old) + 1) : NULL;
        count++;
        if (!(has_room = buffer && (copy || !old || stays))) {
            break;
        }
        ggml_backend_tensor_alloc(buffer, x, ggml_backend_buffer_get_base(buffer));
        if (copy && !ggml_is_empty(old)) {
            ggml_backend_tensor_get(old, copy, 0, ggml_nbytes(old));
            ggml_backend_tensor_set(x, copy, 0, ggml_nbytes(old));
        }
        free(copy);
        old = old ? ggml_get_next_tensor(s->state_tensors, old) : NULL;
    }
    for (int i = 0; i < count; i++) {
        if (buffers[i] != s->state_buffers[i]) {
            ggml_backend_buffer_free(has_room ? s->state_buffers[i] : buffers[i]);
        }
        s->state_buffers[i] = has_room ? buffers[i] : s->state_buffers[i];
    }
    free_context(has_room ? s->state_tensors : ctx);
    if (!has_room) {
        return fail(error, "not enough memory on %s for the state", ggml_backend_dev_name(s->runner->device));
    }
    s->state_tensors = ctx;
    s->state = wanted;
    s->has_graph = false;
    return true;
}

static bool start(struct ${name}_session * s, int64_t capacity, int n_threads, char * error) {
    if (capacity < 0 || capacity > MOST_CAPACITY || n_threads < 0) {
        return fail(error, "the capacity must lie from 0 to 2^24, and the number of threads must not be negative");
    }
    const int n_backends = is_cpu(s->runner->device) ? 1 : 2;
    s->backends[0] = ggml_backend_dev_init(s->runner->device, NULL);
    s->backends[1] = n_backends > 1 ? ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL) : NULL;
    if (!s->backends[0] || !s->backends[n_backends - 1]) {
        return fail(error, "ggml cannot open the device");
    }
    s->threads = keep_threads(s->backends[n_backends - 1], n_threads ? n_threads : count_cores());
    s->call.entry = -1;
    s->state.capacity = capacity;
    ${name}_state_clear(&s->state);
    return resize_state(s, s->state, error) && ${name}_reset(s, error);
}

struct ${name}_session * ${name}_session_new(const struct ${name}_runner * runner, int64_t capacity, int n_threads, char * error) {
    struct ${name}_session * s = (struct ${name}_session *) calloc(1, sizeof(*s));
    if (s) {
        s->runner = runner;
    }
    if (s ? start(s, capacity, n_threads, error) : fail(error, "not enough memory")) {
        return s;
    }
    ${name}_session_free(s);
    return NULL;
}

void ${name}_session_free(struct ${name}_session * s) {
    if (!s) {
        return;
    }
    ggml_backend_sched_free(s->scheduler);
    for (int i = 0; i <= ${NAME}_STATE_SIZE; i++) {
        ggml_backend_buffer_free(s->state_buffers[i]);
    }
    for (int i = 0; i < ${NAME}_MAX_OUTPUTS; i++) {
        free(s->results[i]);
    }
    free_memory(&s->input_memory);
    free_context(s->state_tensors);
    free_context(s->inputs);
    free_context(s->nodes);
#if ${NAME}_IS_NATIVE
    ggml_nd_packs_free(&s->packs);
#endif
    free(s->watches.items);
    free(s->profile ? s->profile->works : NULL);
    free(s->profile);
    ggml_backend_free(s->backends[0]);
    ggml_backend_free(s->backends[1]);
    if (s->threads) {
        void (*free_pool)(ggml_threadpool_t);
        find_cpu_function("ggml_threadpool_free", &free_pool);
        free_pool(s->threads);
    }
    free(s);
}

bool ${name}_rewind(struct ${name}_session * s, int64_t length, char * error) {
    if (!${NAME}_REWINDS) {
        return fail(error, "this model cannot rewind: %s", $no_rewind);
    }
    return ${name}_state_rewind(&s->state, length) ||
            fail(error, "cannot rewind to %lld, as the cache holds %lld", (long long) length, (long long) filled(&s->state));
}

const char * ${name}_cpu_ops(const struct ${name}_session * s) {
    return s->cpu_ops;
}

bool ${name}_record(struct ${name}_session * s, const char * path, char * error) {
    ggml_nd_i_list_recorded();
    const char * tested = path ? path : s->record_path;
    const bool is_open = !tested || ggml_nd_i_recording_to(tested)->file;
    s->record_path = is_open ? path : NULL;
    s->has_graph = false; // a native graph is fused only while nothing is recorded
    s->reserved_length = -1;
    return is_open || fail(error, "the recording %s is not whole", tested);
}

bool ${name}_start_profile(struct ${name}_session * s, char * error) {
    ggml_time_init();
    s->has_graph = false;
    return s->profile || (s->profile = (struct runner_profile *) calloc(1, sizeof(*s->profile))) || fail(error, "not enough memory");
}

void ${name}_print_profile(const struct ${name}_session * s, FILE * stream) {
    if (s->profile) {
        print_tallies(s->profile->classes, "class of module", stream);
        print_tallies(s->profile->ops, "op", stream);
    }
}
