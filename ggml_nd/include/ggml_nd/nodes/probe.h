//
// What the ggml at hand does
//
// Some of its bytes depend on how it was built, which no header tells. So it computes a few small nodes, once.
//

enum ggml_nd_i_finding {
    GGML_ND_I_PROBED         = 1,
    GGML_ND_I_KEEPS_PAYLOADS = 2,  // of a NaN that im2col rounds to f16
    GGML_ND_I_DROPS_PAYLOADS = 4,
    GGML_ND_I_F16_ORDER      = 8,  // times the order in which mul_mat sums, if it is one of dots.h's
    GGML_ND_I_F32_ORDER      = 64,
    GGML_ND_I_NORM_ORDER     = 512,
    GGML_ND_I_SAME_DEPTHWISE = 4096,
};

#define GGML_ND_I_PROBE_FLOATS 4096  // in the largest result

// A program may link ggml's registry without its CPU backend, or the reverse. With ELF, either will do.
#if defined(__ELF__) && defined(__GNUC__)
static ggml_backend_dev_t ggml_nd_i_dev_by_type(enum ggml_backend_dev_type) __attribute__((weakref("ggml_backend_dev_by_type")));
static ggml_backend_t ggml_nd_i_cpu_init(void) __attribute__((weakref("ggml_backend_cpu_init")));
#    define GGML_ND_I_DEVICE(type) (ggml_nd_i_dev_by_type ? ggml_nd_i_dev_by_type(type) : NULL)
#    define GGML_ND_I_CPU_INIT()   (ggml_nd_i_cpu_init ? ggml_nd_i_cpu_init() : NULL)
#else
#    define GGML_ND_I_DEVICE(type) ggml_backend_dev_by_type(type)
#    define GGML_ND_I_CPU_INIT()   NULL
#endif

// NULL while no CPU backend is loaded.
static inline ggml_backend_t ggml_nd_i_single_thread(void) {
    ggml_backend_dev_t device = GGML_ND_I_DEVICE(GGML_BACKEND_DEVICE_TYPE_CPU);
    ggml_backend_t backend = device ? ggml_backend_dev_init(device, NULL) : GGML_ND_I_CPU_INIT();
    if (backend) {
        ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
        void * address = ggml_backend_reg_get_proc_address(reg, "ggml_backend_set_n_threads");
        ggml_backend_set_n_threads_t set_threads;
        memcpy(&set_threads, &address, sizeof(set_threads));
        if (set_threads) {
            set_threads(backend, 1);
        }
    }
    return backend;
}

// 100*major + minor.
static inline long ggml_nd_i_version(void) {
    char * rest;
    const long major = strtol(ggml_version(), &rest, 10);
    return 100*major + (*rest == '.' ? strtol(rest + 1, NULL, 10) : 0);
}

static inline struct ggml_tensor * ggml_nd_i_noise(struct ggml_context * ctx, enum ggml_type type, int64_t length, int64_t rows) {
    struct ggml_tensor * x = ggml_new_tensor_2d(ctx, type, length, rows);
    uint32_t state = (uint32_t) rows;
    for (int64_t i = 0; i < length*rows; i++) {
        state = state*1664525u + 1013904223u;
        const float value = (float) (state >> 8)/(1 << 23) - 1;
        if (type == GGML_TYPE_F16) {
            ((ggml_fp16_t *) x->data)[i] = ggml_fp32_to_fp16(value);
        } else {
            ((float *) x->data)[i] = value;
        }
    }
    return x;
}

static inline bool ggml_nd_i_agrees(ggml_custom_op_t kernel, const struct ggml_tensor * computed) {
    float result[GGML_ND_I_PROBE_FLOATS];
    struct ggml_tensor ours = *computed;
    ours.data = result;
    if (!kernel || !ggml_nd_i_take_over(&ours, kernel, NULL)) {
        return false;
    }
    kernel(&ours, 0, 1, NULL);
    return memcmp(result, computed->data, ggml_nbytes(computed)) == 0;
}

// The order that gives the bytes of this computed product or norm, or 0.
static inline int ggml_nd_i_order_of(const struct ggml_tensor * computed) {
    for (int order = 1; order < GGML_ND_I_ORDERS; order++) {
        const bool is_norm = computed->op == GGML_OP_NORM;
        if (ggml_nd_i_agrees(is_norm ? ggml_nd_i_norm_kernel(order) : ggml_nd_i_dots_kernel(computed->src[0]->type, order), computed)) {
            return order;
        }
    }
    return 0;
}

static inline int ggml_nd_i_probe(ggml_backend_t backend) {
    const struct ggml_init_params room = { (1 << 17) + ggml_graph_overhead_custom(16, false), NULL, false };
    struct ggml_context * ctx = ggml_init(room);
    struct ggml_cgraph * graph = ggml_new_graph_custom(ctx, 16, false);

    const uint32_t nan = 0x7fd56000;
    struct ggml_tensor * pixel = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 1);
    memcpy(pixel->data, &nan, sizeof(nan));
    struct ggml_tensor * half = ggml_im2col(ctx, ggml_new_tensor_1d(ctx, GGML_TYPE_F16, 1), pixel, 1, 0, 0, 0, 1, 0, false, GGML_TYPE_F16);
    ggml_build_forward_expand(graph, half);

    // These sizes suit GGML_LLAMAFILE, so that it shows if it is there, and leave some halves over.
    struct ggml_tensor * products[2];
    for (int k = 0; k < 2; k++) {
        const enum ggml_type type = k == 0 ? GGML_TYPE_F16 : GGML_TYPE_F32;
        const int64_t length = k == 0 ? 208 : 192;
        products[k] = ggml_mul_mat(ctx, ggml_nd_i_noise(ctx, type, length, 16), ggml_nd_i_noise(ctx, type, length, 12));
        ggml_build_forward_expand(graph, products[k]);
    }

    // Another order of sums changes about one row in four.
    struct ggml_tensor * norm = ggml_norm(ctx, ggml_nd_i_noise(ctx, GGML_TYPE_F32, 32, GGML_ND_I_PROBE_FLOATS/32), 0);
    ggml_build_forward_expand(graph, norm);

    struct ggml_tensor * taps  = ggml_reshape_4d(ctx, ggml_nd_i_noise(ctx, GGML_TYPE_F32, 16, 9), 16, 1, 3, 3);
    struct ggml_tensor * image = ggml_reshape_3d(ctx, ggml_nd_i_noise(ctx, GGML_TYPE_F32, 16, 16), 16, 4, 4);
    struct ggml_tensor * depthwise = ggml_conv_2d_dw_direct(
        ctx, ggml_permute(ctx, taps, 3, 2, 0, 1), ggml_permute(ctx, image, 2, 0, 1, 3), 1, 1, 1, 1, 1, 1);
    ggml_build_forward_expand(graph, depthwise);

    int found = GGML_ND_I_PROBED;
    if (ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS) {
        const ggml_fp16_t rounded = *(const ggml_fp16_t *) half->data;
        found |= rounded == ggml_nd_i_to_half(nan, 0x1ff) ? GGML_ND_I_KEEPS_PAYLOADS : 0;
        found |= rounded == ggml_nd_i_to_half(nan, 0)     ? GGML_ND_I_DROPS_PAYLOADS : 0;
        found |= GGML_ND_I_F16_ORDER*ggml_nd_i_order_of(products[0]) | GGML_ND_I_F32_ORDER*ggml_nd_i_order_of(products[1]);
        found |= GGML_ND_I_NORM_ORDER*ggml_nd_i_order_of(norm);
        found |= ggml_nd_i_agrees(ggml_nd_i_depthwise_kernel(), depthwise) ? GGML_ND_I_SAME_DEPTHWISE : 0;
    }
    ggml_free(ctx);
    return found;
}

#if defined(__GNUC__) || defined(__clang__)
#    define GGML_ND_I_READ(shared)         __atomic_load_n(&shared, __ATOMIC_RELAXED)
#    define GGML_ND_I_WRITE(shared, value) __atomic_store_n(&shared, value, __ATOMIC_RELAXED)
#else
#    define GGML_ND_I_READ(shared)         (shared)
#    define GGML_ND_I_WRITE(shared, value) ((shared) = (value))
#endif

// Threads that probe at once find the same.
static inline int ggml_nd_i_findings(void) {
    static volatile int found;
    ggml_backend_t backend = GGML_ND_I_READ(found) ? NULL : ggml_nd_i_single_thread();
    if (backend) {
        GGML_ND_I_WRITE(found, ggml_nd_i_probe(backend));
        ggml_backend_free(backend);
    }
    return GGML_ND_I_READ(found);
}
