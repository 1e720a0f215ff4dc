//
// devices
//

// Whatever the case, so that "vulkan" finds Vulkan0.
static bool starts_with(const char * text, const char * start) {
    while (*start && tolower((unsigned char) *text) == tolower((unsigned char) *start)) {
        text++, start++;
    }
    return !*start;
}

static bool is_cpu(ggml_backend_dev_t device) {
    return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
}

// Metal's devices are called MTL, and HIP and MUSA compile CUDA's kernels.
static const char * backend_of(ggml_backend_dev_t device) {
    const char * name = ggml_backend_reg_name(ggml_backend_dev_backend_reg(device));
    return starts_with(name, "MTL") ? "Metal" : starts_with(name, "ROCm") || starts_with(name, "MUSA") ? "CUDA" : name;
}

static ggml_backend_dev_t find_device(const char * name, char * error) {
    if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) {
        ggml_backend_load_all();
    }
    for (size_t i = 0; ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) && i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        if (!starts_with(ggml_backend_dev_name(device), name) && !starts_with(backend_of(device), name)) {
            continue;
        }
        if (!is_cpu(device) && !starts_with(backend_of(device), printed_for)) {
            fail(error, "this port is for the target %s, and may be wrong on %s", printed_for, ggml_backend_dev_name(device));
            return NULL;
        }
        return device;
    }
    fail(error, "there is no device %s", name);
    return NULL;
}

// Looks up one of the CPU's own functions, which a program cannot link to if the backend is a plug-in.
static void find_cpu_function(const char * name, void * pointer) {
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    void * address = ggml_backend_reg_get_proc_address(registry, name);
    memcpy(pointer, &address, sizeof(address));
}

static long count_cores(void) {
#if defined(_WIN32)
    return getenv("NUMBER_OF_PROCESSORS") ? atol(getenv("NUMBER_OF_PROCESSORS")) : GGML_DEFAULT_N_THREADS;
#elif defined(CPU_COUNT)
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : sysconf(_SC_NPROCESSORS_ONLN);
#else
    return sysconf(_SC_NPROCESSORS_ONLN);
#endif
}

// Without a pool, ggml starts and joins its threads for each graph.
static ggml_threadpool_t keep_threads(ggml_backend_t cpu, long wanted) {
    const int count = (int) (wanted < GGML_MAX_N_THREADS ? wanted : GGML_MAX_N_THREADS);
    struct ggml_threadpool_params params = ggml_threadpool_params_default(count);
    ggml_backend_set_n_threads_t set_count;
    ggml_threadpool_t (*new_pool)(struct ggml_threadpool_params *);
    void (*set_pool)(ggml_backend_t, ggml_threadpool_t);
    find_cpu_function("ggml_backend_set_n_threads", &set_count);
    find_cpu_function("ggml_threadpool_new", &new_pool);
    find_cpu_function("ggml_backend_cpu_set_threadpool", &set_pool);
    ggml_threadpool_t pool = new_pool(&params);
    set_count(cpu, count);
    set_pool(cpu, pool);
    return pool;
}

// The memory of a context's tensors.
struct runner_memory {
    ggml_backend_buffer_t own, spare;
};

static void free_memory(struct runner_memory * memory) {
    ggml_backend_buffer_free(memory->own);
    ggml_backend_buffer_free(memory->spare);
    memory->own = memory->spare = NULL;
}

// Gives each tensor that has none its memory. The CPU holds those that are too large for the device, and the empty ones.
static bool place(struct ggml_context * ctx, ggml_backend_dev_t device, struct runner_memory * memory) {
    const size_t alignment = ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type());
    size_t size = alignment;
    EACH_TENSOR(x, ctx) {
        size += x->buffer || ggml_backend_dev_supports_op(device, x) ? 0 : GGML_PAD(ggml_nbytes(x), alignment);
    }
    if (!(memory->spare = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size))) {
        return false;
    }
    struct ggml_tallocr allocator = ggml_tallocr_new(memory->spare);
    bool is_left = false;
    EACH_TENSOR(x, ctx) {
        if (!x->buffer && (ggml_is_empty(x) || !ggml_backend_dev_supports_op(device, x))) {
            ggml_tallocr_alloc(&allocator, x);
        }
        is_left |= !x->buffer;
    }
    return !is_left || (memory->own = ggml_backend_alloc_ctx_tensors_from_buft(ctx, ggml_backend_dev_buffer_type(device)));
}

static bool is_before(const char * version) {
    int ours[3] = { 0, 0, 0 }, theirs[3] = { 0, 0, 0 }, part = 0;
    sscanf(ggml_version(), "%d.%d.%d", &ours[0], &ours[1], &ours[2]);
    sscanf(version, "%d.%d.%d", &theirs[0], &theirs[1], &theirs[2]);
    while (part < 2 && ours[part] == theirs[part]) {
        part++;
    }
    return ours[part] < theirs[part];
}

// Some backends claim a node, and then abort or go wrong. Where a later ggml mends that, it is an error. Where none does,
// the CPU takes the node, as it takes those that the backend does not claim.
#define FAULT(name, condition, effect, fixed_in) \
    if (strcmp(backend, name) == 0 && (condition) && (!*fixed_in || is_before(fixed_in))) { \
        if (*fixed_in) { \
            fail(error, "on %s with ggml %s, %s %s; use ggml %s or later", name, ggml_version(), ggml_op_desc(node), effect, fixed_in); \
        } \
        return true; \
    }

static bool needs_cpu(ggml_backend_dev_t device, const struct ggml_tensor * node, char * error) {
    const char * backend = backend_of(device), * description = ggml_backend_dev_description(device);
    const int64_t * ne = node->ne, * first = node->src[0] ? node->src[0]->ne : ne;
    GGML_UNUSED(backend), GGML_UNUSED(description), GGML_UNUSED(first), GGML_UNUSED(is_before), GGML_UNUSED(error);
$faults    return !ggml_backend_dev_supports_op(device, node);
}
