//
// running
//

static bool is_within(const char * name, const struct ${name}_array * found, const struct ${name}_array * wanted, double tolerance) {
    const enum ggml_type type = wanted->type;
    bool is_alike = count_of(found) == count_of(wanted) && (type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_I32);
    for (int dim = 1; dim < GGML_MAX_DIMS; dim++) {
        is_alike &= (dim > found->rank ? 1 : found->shape[found->rank - dim]) == (dim > wanted->rank ? 1 : wanted->shape[wanted->rank - dim]);
    }
    if (!is_alike) {
        printf("%s: its shape or type differs\n", name);
        return false;
    }
    double largest = 0, worst = 0, unequal = 0;
    for (int64_t i = 0, count = count_of(wanted); i < count; i++) {
        const double a = element(found->type, found->data, i), b = element(type, wanted->data, i);
        const double gap = a == b || (isnan(a) && isnan(b)) ? 0 : isfinite(a - b) ? fabs(a - b) : INFINITY;
        const bool is_fill = !isfinite(b) || (a == b && fabs(b) >= 1e4); // as of a mask: it sets no scale
        largest = !is_fill && fabs(b) > largest ? fabs(b) : largest;
        worst = gap > worst ? gap : worst;
        unequal += gap != 0;
    }
    const bool is_ok = type == GGML_TYPE_I32 ? unequal <= tolerance * (double) count_of(wanted) : worst <= tolerance * largest;
    printf("%s: differs by %.2g where the largest is %.3g: %s\n", name, worst, largest, is_ok ? "ok" : "too much");
    return is_ok;
}

// What the names of a call's tensors start with. The only call of a file without a list has the number -1.
static const char * prefix_of(int number) {
    static char prefix[24];
    snprintf(prefix, sizeof(prefix), "call.%d.", number);
    return number < 0 ? "" : prefix;
}

// The call whose tensors start with `prefix`. "rewind" takes its length as one i32, and "reset" takes nothing.
static struct ${name}_request read_call(struct tensor_file * file, const char * entry, const char * prefix) {
    const int found = find_entry(entry), n_inputs = found >= 0 ? entries[found].n_inputs : strcmp(entry, "rewind") == 0;
    struct ${name}_array * inputs = (struct ${name}_array *) allocate(${NAME}_MAX_INPUTS * sizeof(*inputs));
    const struct ${name}_request call = { entry, n_inputs + (found >= 0 ? entries[found].n_sizes : 0), inputs };
    int first_size = 0;
    for (int i = 0; i < found; i++) {
        first_size += entries[i].n_sizes;
    }
    for (int i = 0; i < call.n_inputs; i++) {
        char name[96];
        if (i < n_inputs) {
            snprintf(name, sizeof(name), "%.24sinput.%d", prefix, i);
        } else {
            snprintf(name, sizeof(name), "%.24ssize.%.60s", prefix, size_names[first_size + i - n_inputs]);
        }
        if (!find_array(file, name, &inputs[i])) {
            FAIL("%s %s tensor %s%s", file->path, i < n_inputs ? "has no" : "needs the", name, i < n_inputs ? "" : ", with one i32");
        }
    }
    return call;
}

static int run(struct ${name}_session * session, struct ${name}_request call, struct ${name}_array outputs[], float * seconds) {
    const int64_t start = ggml_time_us();
    int count = 0;
    if (strcmp(call.entry, "rewind") != 0) {
        count = ${name}_call(session, call, outputs, error);
    } else if (call.inputs->type == GGML_TYPE_I32 && count_of(call.inputs) == 1) {
        count = ${name}_rewind(session, *(const int32_t *) call.inputs->data, error) - 1;
    } else {
        FAIL("rewind takes one i32");
    }
    *seconds = (float) (ggml_time_us() - start) / 1e6f;
    return count;
}

// Feeds the entry its own best token, and prints the first item's text. Gives the number of calls that it has made.
static int generate(struct ${name}_runner * runner, struct ${name}_session * session, struct ${name}_request call,
        struct ${name}_array outputs[], int most, float seconds[], struct main_results out) {
    struct ${name}_array fed = call.inputs[0];
    fed.shape[fed.rank ? fed.rank - 1 : 0] = 1;
    const int64_t batch = count_of(&fed);
    int32_t * tokens = (int32_t *) allocate((size_t) (most * batch) * sizeof(int32_t));
    int32_t * last = (int32_t *) (fed.data = allocate((size_t) batch * sizeof(int32_t)));
    int count = 0, n_calls = 0, n_bytes = 0;
    call.inputs = &fed;
    if (outputs[0].type != GGML_TYPE_F32 || !count_of(outputs) || (outputs[0].rank > 1 ? outputs[0].shape[0] : 1) != batch) {
        FAIL("--generate needs a last call whose first output holds logits");
    }
    for (bool is_open = true; is_open && count < most; ) {
        is_open = false;
        for (int64_t item = 0; item < batch; item++) {
            const bool has_ended = count > 0 && ${name}_is_end_token(runner, last[item]);
            tokens[item * most + count] = last[item] = has_ended ? last[item] : ${name}_best_token(outputs, item);
            is_open |= !${name}_is_end_token(runner, last[item]);
        }
        char text[1024];
        const int length = ${name}_token_text(runner, last[0], n_bytes == 0, text, sizeof(text));
        n_bytes += (int) fwrite(text, 1, length > 0 ? (size_t) length : 0, stdout);
        fflush(stdout);
        count++;
        if (is_open && run(session, call, outputs, &seconds[n_calls++]) < 0 && count < most) {
            FAIL("after %d tokens: %s", count, error);
        }
    }
    fputs(n_bytes ? "\n" : "", stdout);
    for (int64_t item = 1; item < batch; item++) {
        memmove(tokens + item * count, tokens + item * most, (size_t) count * sizeof(int32_t));
    }
    const struct ${name}_array all = { GGML_TYPE_I32, batch > 1 ? 2 : 1, { batch > 1 ? batch : count, count }, tokens };
    add_array(out, "tokens", &all);
    free(tokens);
    free(last);
    return n_calls;
}

// ggml aborts where it cannot get memory for its own records, threads or scratch space.
static void on_abort(int number) {
    GGML_UNUSED(number);
    fputs("error: ggml aborted. Unless it has named another cause, there is not enough memory\n", stderr);
    _Exit(2);
}

static void print_warning(enum ggml_log_level level, const char * text, void * user) {
    GGML_UNUSED(user);
    fputs(level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR ? text : "", stderr);
}

static void print_cause(const char * message) {
    fprintf(stderr, "%s\n", message);
}

// The value of `--flag VALUE` or `--flag=VALUE`, if that is what stands at `*place`.
static const char * read_flag(const char * flag, char ** words, int * place) {
    const char * word = words[*place];
    if (strncmp(word, flag, strlen(flag)) != 0 || (*(word += strlen(flag)) && *word != '=')) {
        return NULL;
    }
    return *word ? word + 1 : words[*place + 1] ? words[++*place] : "";
}

static int read_count(const char * flag, const char * text, long most) {
    char * end = NULL;
    const long found = strtol(text, &end, 10);
    if (found < 1 || found > most || *end) {
        FAIL("%s takes a number from 1 to %ld", flag, most);
    }
    return (int) found;
}

int main(int argc, char ** argv) {
    const char * words[4] = { NULL, NULL, NULL, "CPU" }, * record_path = NULL, * value;
    int n_words = 0, n_threads = 0, n_generated = 0;
    bool is_profiled = false;
    for (int i = 1; i < argc; i++) {
        if ((value = read_flag("--threads", argv, &i))) {
            n_threads = read_count("--threads", value, GGML_MAX_N_THREADS);
        } else if ((value = read_flag("--generate", argv, &i))) {
            n_generated = read_count("--generate", value, 1000000);
        } else if ((value = read_flag("--record", argv, &i)) && *value && !starts_with(value, "--")) {
            record_path = value;
        } else if (!value && strcmp(argv[i], "--profile") == 0) {
            is_profiled = true;
        } else if (value || n_words == 4 || starts_with(argv[i], "--")) {
            n_words = 0;
            break;
        } else {
            words[n_words++] = argv[i];
        }
    }
    if (n_words < 3) {
        FAIL("usage: %s $name.gguf IN.gguf OUT.gguf [DEVICE] [--threads N] [--generate N] [--record RUN.gguf] [--profile]", argv[0]);
    }
    if (strcmp(words[2], words[0]) == 0 || strcmp(words[2], words[1]) == 0 || has_key(words[2], "ggml_nd.port.version", false)) {
        FAIL("the outputs would replace %s", words[2]);
    }
    if (record_path && (strcmp(record_path, words[2]) == 0 || !has_key(record_path, "ggml_nd.run.version", true))) {
        FAIL("the recording would replace %s", record_path);
    }
    ggml_time_init();
    ggml_log_set(print_warning, NULL);
    ggml_set_abort_callback(print_cause);
    signal(SIGABRT, on_abort);
#ifdef SIGXFSZ
    signal(SIGXFSZ, SIG_IGN); // so that a limit on file sizes is reported like a full disk
#endif

    struct ${name}_runner * runner = ${name}_open(words[0], words[3], error);
    if (!runner) {
        FAIL("%s", error);
    }
    struct tensor_file given = read_file(words[1]);
    const int64_t listed = array_of(given.keys, "ggml_nd.calls", GGUF_TYPE_STRING);
    const int n_calls = listed < 0 ? 1 : (int) gguf_get_arr_n(given.keys, listed);
    if (listed < 0 && $needs_calls) {
        FAIL("%s needs the strings ggml_nd.calls, each one of %s", given.path, $entry_names);
    }
    struct ${name}_request * calls = (struct ${name}_request *) allocate((size_t) n_calls * sizeof(*calls));
    char name[64];
    for (int k = 0; k < n_calls; k++) {
        const char * prefix = prefix_of(listed < 0 ? -1 : k);
        calls[k] = read_call(&given, listed < 0 ? entries[0].name : gguf_get_arr_str(given.keys, listed, (size_t) k), prefix);
    }
    const struct ${name}_request * last = n_calls ? &calls[n_calls - 1] : NULL;
    const int last_entry = last ? find_entry(last->entry) : -1;
    if (n_generated && (!${NAME}_STATE_SIZE || last_entry < 0 || !entries[last_entry].n_outputs || last->n_inputs != 1 || last->inputs->type != GGML_TYPE_I32)) {
        FAIL("--generate needs a model with state, and a last call that takes only tokens and gives logits");
    }
    struct ${name}_session * session = ${name}_session_new(runner, ${name}_capacity_for(calls, n_calls) + n_generated, n_threads, error);
    if (!session || !${name}_record(session, record_path, error) || (is_profiled && !${name}_start_profile(session, error))) {
        FAIL("%s", error);
    }

    int64_t stated = is_cpu(runner->device) ? -1 : key_of(given.keys, "ggml_nd.gpu_tolerance", GGUF_TYPE_FLOAT32);
    stated = stated >= 0 ? stated : key_of(given.keys, "ggml_nd.tolerance", GGUF_TYPE_FLOAT32);
    const double tolerance = stated >= 0 ? gguf_get_val_f32(given.keys, stated) : is_cpu(runner->device) ? cpu_tolerance : gpu_tolerance;
    const size_t n_results = (size_t) n_calls * (${NAME}_MAX_INPUTS + ${NAME}_MAX_OUTPUTS) + 1;
    const struct main_results out = { gguf_init_empty(), new_context(n_results * ggml_tensor_overhead()) };
    float * seconds = (float *) allocate((size_t) (n_calls + n_generated) * sizeof(float));
    struct ${name}_array outputs[${NAME}_MAX_OUTPUTS], wanted;
    int status = 0, n_timed = n_calls;
    if (!out.ctx) {
        FAIL("not enough memory");
    }
    for (int k = 0; k < n_calls; k++) {
        const char * prefix = prefix_of(listed < 0 ? -1 : k);
        const int n_outputs = run(session, calls[k], outputs, &seconds[k]), entry = find_entry(calls[k].entry);
        if (n_outputs < 0) {
            FAIL("%s%s%s", listed < 0 ? "" : calls[k].entry, listed < 0 ? "" : ": ", error);
        }
        for (int i = 0; i < n_outputs; i++) {
            snprintf(name, sizeof(name), "%.24soutput.%d", prefix, i);
            add_array(out, name, &outputs[i]);
            status |= find_array(&given, name, &wanted) && !is_within(name, &outputs[i], &wanted, tolerance);
        }
        for (int i = 0; entry >= 0 && i < entries[entry].n_inputs; i++) {
            if (entries[entry].demands[i].is_written) {
                snprintf(name, sizeof(name), "%.24sinput.%d", prefix, i);
                add_array(out, name, &calls[k].inputs[i]);
            }
        }
    }
    if (n_generated) {
        n_timed += generate(runner, session, *last, outputs, n_generated, seconds + n_calls, out);
    }
    if (!${name}_record(session, NULL, error)) {
        FAIL("%s", error);
    }
    ${name}_print_profile(session, stdout);
    if (*${name}_cpu_ops(session)) {
        fprintf(stderr, "the CPU computes what %s cannot: %s\n", ggml_backend_dev_name(runner->device), ${name}_cpu_ops(session));
    }
    gguf_set_arr_data(out.keys, "ggml_nd.seconds", GGUF_TYPE_FLOAT32, seconds, (size_t) n_timed);
    write_file(words[2], out);

    for (int k = 0; k < n_calls; k++) {
        free((void *) (uintptr_t) calls[k].inputs);
    }
    free(calls);
    free(seconds);
    free(given.list);
    free_context(out.ctx);
    gguf_free(out.keys);
    ggml_free(given.tensors);
    gguf_free(given.keys);
    ${name}_session_free(session);
    ${name}_close(runner);
    return status;
}
