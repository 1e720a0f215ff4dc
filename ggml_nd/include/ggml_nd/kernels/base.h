//
// Compilers and CPUs
//

#define GGML_ND_MAX_DIMS 64

// Bytes in the widest vector to use: 64, 32, 16, or 0 for plain C.
#ifndef GGML_ND_VECTOR_BYTES
#    if !defined(__clang__) && !(defined(__GNUC__) && __GNUC__ >= 8)
#        define GGML_ND_VECTOR_BYTES 0
#    elif defined(_WIN32) && defined(__SSE2__) && !defined(__clang__)
#        define GGML_ND_VECTOR_BYTES 16  // GCC misaligns wider ones on Windows' stack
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

#define GGML_ND_I_FOR(k, count) GGML_ND_I_UNROLL for (int k = 0; k < (count); k++)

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

// A port's own sources are seldom compiled for the CPU at hand, so a few kernels choose their instructions as they run.
// Not so on Windows, where clang hides the intrinsics that it is not compiling for.
#if defined(GGML_ND_I_CAN_STREAM) && defined(__x86_64__) && !defined(_WIN32)
#    define GGML_ND_I_AVX2       __attribute__((target("avx2,fma,f16c")))
#    define GGML_ND_I_AVX512     __attribute__((target("avx512f,avx2,fma,f16c")))
#    define GGML_ND_I_VNNI       __attribute__((target("avx512vnni,avx512f,avx2,fma,f16c")))
#    define GGML_ND_I_HAS_AVX2   (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#    define GGML_ND_I_HAS_AVX512 __builtin_cpu_supports("avx512f")
#    define GGML_ND_I_HAS_VNNI   (GGML_ND_I_HAS_AVX512 && __builtin_cpu_supports("avx512vnni"))
#elif GGML_ND_VECTOR_BYTES >= 32 && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#    define GGML_ND_I_AVX2
#    define GGML_ND_I_HAS_AVX2 true
#    ifdef __AVX512F__
#        define GGML_ND_I_AVX512
#        define GGML_ND_I_HAS_AVX512 true
#    endif
#    ifdef __AVX512VNNI__
#        define GGML_ND_I_VNNI
#        define GGML_ND_I_HAS_VNNI true
#    endif
#endif

#if defined(GGML_ND_I_CAN_STREAM) && defined(__x86_64__) && !defined(_WIN32)
#    define GGML_ND_I_IS_XEON (__builtin_cpu_is("intel") && GGML_ND_I_HAS_AVX512)  // or one of a few like it
#else
#    define GGML_ND_I_IS_XEON false
#endif

// Whether arithmetic is done as it is written, which is what lets it match ggml's to the bit.
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(_M_FP_FAST) || FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2
#    define GGML_ND_I_IS_STRICT false
#else
#    define GGML_ND_I_IS_STRICT true
#endif

// The widest vector of floats, or one float. Both take the arithmetic operators.
#if GGML_ND_VECTOR_BYTES
typedef float ggml_nd_i_floats __attribute__((vector_size(GGML_ND_VECTOR_BYTES), aligned(4), may_alias));
#else
typedef float ggml_nd_i_floats;
#endif
#define GGML_ND_I_LANES ((int) (sizeof(ggml_nd_i_floats)/sizeof(float)))

static inline int64_t ggml_nd_i_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t ggml_nd_i_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

// For a >= 0 and b > 0.
static inline int64_t ggml_nd_i_ceil_div(int64_t a, int64_t b) {
    return (a + b - 1)/b;
}

// Where part `ith` of `nth` even parts starts.
static inline int64_t ggml_nd_i_share(int64_t total, int ith, int nth) {
    return total/nth*ith + ggml_nd_i_min(ith, total % nth);
}
