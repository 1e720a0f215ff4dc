//
// Compilers and CPUs
//

#define GGML_ND_MAX_DIMS 64

// Bytes in the widest vector to use: 64, 32, 16, or 0 for plain C.
#ifndef GGML_ND_VECTOR_BYTES
#    if !defined(__clang__) && !(defined(__GNUC__) && __GNUC__ >= 8)
#        define GGML_ND_VECTOR_BYTES 0
#    elif defined(__AVX512BW__)
#        define GGML_ND_VECTOR_BYTES 64
#    elif defined(__AVX2__)
#        define GGML_ND_VECTOR_BYTES 32
#    elif defined(__SSE2__) || defined(__ARM_NEON)
#        define GGML_ND_VECTOR_BYTES 16
#    else
#        define GGML_ND_VECTOR_BYTES 0
#    endif
#endif

// The kernels are written once, and specialized by inlining them with constant arguments.
#if GGML_ND_VECTOR_BYTES && defined(__OPTIMIZE__)
#    define GGML_ND_I_INLINE static inline __attribute__((always_inline))
#else
#    define GGML_ND_I_INLINE static inline
#endif

#if !GGML_ND_VECTOR_BYTES || !defined(__OPTIMIZE__)
#    define GGML_ND_I_UNROLL
#elif defined(__clang__)
#    pragma clang diagnostic push
#    pragma clang diagnostic ignored "-Wpass-failed"
#    define GGML_ND_I_UNROLL _Pragma("clang loop unroll(full)")
#else
#    define GGML_ND_I_UNROLL _Pragma("GCC unroll 32")
#endif

// The address may lie outside the tensor, so it is not formed by pointer arithmetic.
#if GGML_ND_VECTOR_BYTES
#    define GGML_ND_I_PREFETCH(p, ahead) __builtin_prefetch((const void *) ((uintptr_t) (p) + (uintptr_t) (ahead)), 0, 2)
#else
#    define GGML_ND_I_PREFETCH(p, ahead) ((void) (p), (void) (ahead))
#endif

// x86 can write past the cache, which spares reading the result's old contents.
#if GGML_ND_VECTOR_BYTES && defined(__SSE2__)
#    include <immintrin.h>
#    define GGML_ND_I_CAN_STREAM
#endif

static inline int64_t ggml_nd_i_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t ggml_nd_i_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

// Where part `ith` of `nth` even parts starts.
static inline int64_t ggml_nd_i_share(int64_t total, int ith, int nth) {
    return total/nth*ith + ggml_nd_i_min(ith, total % nth);
}
