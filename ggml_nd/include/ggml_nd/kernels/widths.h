//
// Arithmetic in the widest vectors of the CPU at hand
//
// A kernel is a macro of (TARGET, bits). GGML_ND_I_EACH_WIDTH defines it for each width, and GGML_ND_I_WIDEST picks one.
//

#if GGML_ND_VECTOR_BYTES
#    define GGML_ND_I_DEFINE_VECTORS(TARGET, bits)                                                     \
        typedef float   ggml_nd_i_f##bits __attribute__((vector_size(bits/8), aligned(4), may_alias)); \
        typedef int32_t ggml_nd_i_i##bits __attribute__((vector_size(bits/8), aligned(4), may_alias));
#else
#    define GGML_ND_I_DEFINE_VECTORS(TARGET, bits) typedef float ggml_nd_i_f##bits;
#endif

// a*b + c. Compilers fuse the plain expression only in some of their modes.
#if GGML_ND_VECTOR_BYTES && defined(__aarch64__)
#    include <arm_neon.h>
#    define GGML_ND_I_FMA_128(a, b, c) vfmaq_f32(c, a, b)
#else
#    define GGML_ND_I_FMA_128(a, b, c) ((a)*(b) + (c))
#endif
#define GGML_ND_I_FMA_256 _mm256_fmadd_ps
#define GGML_ND_I_FMA_512 _mm512_fmadd_ps

// In a kernel that has named its vector type `vector`. Subtracting zero changes no number, so it costs nothing.
#if GGML_ND_VECTOR_BYTES
#    define GGML_ND_I_ALL(value) ((value) - __extension__ (vector) { 0 })
#else
#    define GGML_ND_I_ALL(value) (value)
#endif

// Opens a kernel. In plain C a vector is one float.
#define GGML_ND_I_WITH_VECTORS(bits) typedef ggml_nd_i_f##bits vector; enum { lanes = sizeof(vector)/sizeof(float) }
#define GGML_ND_I_MOST_LANES 16

#define GGML_ND_I_ANY_CPU
#if defined(GGML_ND_I_AVX512)
#    define GGML_ND_I_EACH_WIDTH(X) X(GGML_ND_I_ANY_CPU, 128) X(GGML_ND_I_AVX2, 256) X(GGML_ND_I_AVX512, 512)
#    define GGML_ND_I_WIDEST(name)  (GGML_ND_I_HAS_AVX512 ? name##_512 : GGML_ND_I_HAS_AVX2 ? name##_256 : name##_128)
#elif defined(GGML_ND_I_AVX2)
#    define GGML_ND_I_EACH_WIDTH(X) X(GGML_ND_I_ANY_CPU, 128) X(GGML_ND_I_AVX2, 256)
#    define GGML_ND_I_WIDEST(name)  (GGML_ND_I_HAS_AVX2 ? name##_256 : name##_128)
#else
#    define GGML_ND_I_EACH_WIDTH(X) X(GGML_ND_I_ANY_CPU, 128)
#    define GGML_ND_I_WIDEST(name)  name##_128
#endif

GGML_ND_I_EACH_WIDTH(GGML_ND_I_DEFINE_VECTORS)
