// ggml_nd.h: any N-d permutation in one pass, as a custom node for ggml's CPU backend.
// Part of ggml-nd. SPDX-License-Identifier: MIT
//
//     // b c (h p) (w q) -> b (c p q) h w
//     const int64_t shape[] = { b, c, h, p, w, q };
//     const int     axes[]  = { 0, 1, 3, 5, 2, 4 };
//     x = ggml_nd_permute(ctx, x, 6, shape, axes);
//     x = ggml_reshape_4d(ctx, x, w, h, c*p*q, b);
//
// Valid as C99 and as C++. Compile with optimization, and with -march=native or the like for wider vectors.
// ggml_nd_permute, at the end of this file, is the whole interface; names that start with ggml_nd_i_ are internal.

#ifndef GGML_ND_H
#define GGML_ND_H

#include "ggml.h"

#include <string.h>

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

//
// A copy and its tiles
//
// A `unit` is the longest run of bytes that moves as a whole. A tile is a box of units, spanned by three groups of
// axes: `reads`, the source's innermost; `writes`, the result's innermost; and `batch`, which fills a small tile up.
// Tables hold the offsets within each group, so tiny axes combine into runs that fill a vector.
//

#define GGML_ND_I_LINE       64
#define GGML_ND_I_TILE_BYTES 16384  // this tile and the next, read and written, stay in the inner caches
#define GGML_ND_I_LONG_ROW   1024   // from here on, a unit needs no tiling
#define GGML_ND_I_GROUP_MAX  256

#ifndef GGML_ND_I_FAR_BYTES
#    define GGML_ND_I_FAR_BYTES (4 << 20)  // from here on, a tensor is likely to come from memory, and prefetching pays
#endif
#define GGML_ND_I_HUGE_BYTES (3*GGML_ND_I_FAR_BYTES)  // from here on, it will not stay in the cache either

struct ggml_nd_i_axis {
    int64_t size;
    int64_t stride;  // in the source, in bytes
};

struct ggml_nd_i_offset {
    int64_t src, dst;
};

struct ggml_nd_i_group {
    int64_t count;      // units in a whole tile
    int     last_axis;  // the outermost, and the only one that tiles may cut; -1 if the group is empty
    struct ggml_nd_i_offset at[GGML_ND_I_GROUP_MAX];
};

// How the two inner groups relate, which decides the kernel.
enum ggml_nd_i_form {
    GGML_ND_I_SCATTERED,     // no vector fits: the units have an odd size, or lie apart in the source
    GGML_ND_I_TRANSPOSE,
    GGML_ND_I_INTERLEAVE,    // a few rows of the source weave into one run of the result
    GGML_ND_I_DEINTERLEAVE,  // one run of the source is dealt out to a few rows of the result
};

struct ggml_nd_i_tile {
    enum ggml_nd_i_form form;
    const char * src;
    char       * dst;
    int64_t      unit, n_reads, n_writes, n_batch;
    const struct ggml_nd_i_offset * reads, * writes, * batch;
    bool is_far;
    struct ggml_nd_i_offset next;  // from this tile to the next, to prefetch it if it is far
};

static inline int64_t ggml_nd_i_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

//
// Kernels for units of any size
//

// Copies `bytes` in pieces of the constant size `piece`, of which the last may overlap.
GGML_ND_I_INLINE void ggml_nd_i_move(
        char * dst, const char * src, int64_t bytes, int piece, bool is_far, struct ggml_nd_i_offset next) {
    if (piece == GGML_ND_I_LINE) {
        // A store that straddles two lines costs double, so a long unit starts with a step that aligns the rest.
        int64_t step = bytes > 4*piece ? piece - (int64_t) ((uintptr_t) dst % GGML_ND_I_LINE) : piece;
        for (int64_t done = 0; done < bytes - piece; done += step, step = piece) {
            if (is_far) {
                GGML_ND_I_PREFETCH(src + done, next.src);
                GGML_ND_I_PREFETCH(dst + done, next.dst);
            }
            memcpy(dst + done, src + done, GGML_ND_I_LINE);
        }
    } else if (bytes != piece) {
        memcpy(dst, src, (size_t) piece);
    }
    if (is_far && piece >= 16) {
        GGML_ND_I_PREFETCH(src + bytes - 1, next.src);
        GGML_ND_I_PREFETCH(dst + bytes - 1, next.dst);
    }
    memcpy(dst + bytes - piece, src + bytes - piece, (size_t) piece);
}

#ifdef GGML_ND_I_CAN_STREAM
// `dst` and `bytes` are multiples of 16.
static inline void ggml_nd_i_stream(char * dst, const char * src, int64_t bytes, int64_t ahead) {
    for (const char * end = src + bytes; src < end; ) {
        GGML_ND_I_PREFETCH(src, ahead);
        int step = 16;
#    if defined(__AVX512F__)
        if ((uintptr_t) dst % 64 == 0 && end - src >= 64) {
            _mm512_stream_si512((__m512i *) (void *) dst, _mm512_loadu_si512(src));
            step = 64;
        }
#    elif defined(__AVX__)
        if ((uintptr_t) dst % 32 == 0 && end - src >= 32) {
            _mm256_stream_si256((__m256i *) (void *) dst, _mm256_loadu_si256((const __m256i *) (const void *) src));
            step = 32;
        }
#    endif
        if (step == 16) {
            _mm_stream_si128((__m128i *) (void *) dst, _mm_loadu_si128((const __m128i *) (const void *) src));
        }
        dst += step;
        src += step;
    }
}
#endif

GGML_ND_I_INLINE void ggml_nd_i_move_units(const struct ggml_nd_i_tile t, int64_t unit, int piece) {
    for (int64_t b = 0; b < t.n_batch; b++) {
        for (int64_t i = 0; i < t.n_reads; i++) {
            const char * src = t.src + t.batch[b].src + t.reads[i].src;
            char       * dst = t.dst + t.batch[b].dst + t.reads[i].dst;
            for (int64_t j = 0; t.is_far && j < t.n_writes; j++) {
                ggml_nd_i_move(dst + j*unit, src + t.writes[j].src, unit, piece, true, t.next);
            }
            for (int64_t j = 0; !t.is_far && j < t.n_writes; j++) {
                ggml_nd_i_move(dst + j*unit, src + t.writes[j].src, unit, piece, false, t.next);
            }
        }
    }
}

static inline void ggml_nd_i_plain_tile(const struct ggml_nd_i_tile * t) {
    const int64_t unit = t->unit;
    if      (unit ==  1) { ggml_nd_i_move_units(*t,    1,  1); }
    else if (unit ==  2) { ggml_nd_i_move_units(*t,    2,  2); }
    else if (unit ==  4) { ggml_nd_i_move_units(*t,    4,  4); }
    else if (unit ==  8) { ggml_nd_i_move_units(*t,    8,  8); }
    else if (unit == 16) { ggml_nd_i_move_units(*t,   16, 16); }
    else if (unit == 32) { ggml_nd_i_move_units(*t,   32, 32); }
    else if (unit <   4) { ggml_nd_i_move_units(*t, unit,  2); }
    else if (unit <   8) { ggml_nd_i_move_units(*t, unit,  4); }
    else if (unit <  16) { ggml_nd_i_move_units(*t, unit,  8); }
    else if (unit <  32) { ggml_nd_i_move_units(*t, unit, 16); }
    else if (unit <  64) { ggml_nd_i_move_units(*t, unit, 32); }
    else                 { ggml_nd_i_move_units(*t, unit, GGML_ND_I_LINE); }
}

#if GGML_ND_VECTOR_BYTES

//
// Kernels in vector registers, for units of 1, 2, 4 and 8 bytes. A vector holds n units, l of them in each 16-byte lane.
//

// Shuffles: where unit t of result m lies in the operands laid end to end.
#define GGML_ND_I_ZIP(t, n, l, m)        ((t) % 2*(n) + (t)/2 + (m)*(n)/2)
#define GGML_ND_I_UNZIP(t, n, l, m)      (2*(t) + (m))
#define GGML_ND_I_ZIP_INSIDE(t, n, l, m) ((t) % 2*(n) + (t)/(l)*(l) + (t) % (l)/2 + (m)*(l)/2)
#define GGML_ND_I_ZIP_LANES(t, n, l, m)  ((t)/(l) % 2*(n) + ((t)/(l)/2*(l) + (t) % (l) + (m)*(n)/2) % (n))
#define GGML_ND_I_ZIP3(t, n, m)          (((m)*(n) + (t)) % 3*(n) + ((m)*(n) + (t))/3)
#define GGML_ND_I_UNZIP3(t, n, m)        (3*(t) + (m))

// Three operands take two shuffles: one of the first two, and one that brings in the third.
#define GGML_ND_I_THIRD(at, t, n)       ((at) < 2*(n) ? (t) : (at) - (n))
#define GGML_ND_I_ZIP3_AB(t, n, l, m)   (GGML_ND_I_ZIP3(t, n, m) % (2*(n)))
#define GGML_ND_I_ZIP3_C(t, n, l, m)    GGML_ND_I_THIRD(GGML_ND_I_ZIP3(t, n, m), t, n)
#define GGML_ND_I_UNZIP3_AB(t, n, l, m) (GGML_ND_I_UNZIP3(t, n, m) % (2*(n)))
#define GGML_ND_I_UNZIP3_C(t, n, l, m)  GGML_ND_I_THIRD(GGML_ND_I_UNZIP3(t, n, m), t, n)

#define GGML_ND_I_EACH_2(at, t, n, l, m)  at(t, n, l, m), at(t + 1, n, l, m)
#define GGML_ND_I_EACH_4(at, t, n, l, m)  GGML_ND_I_EACH_2(at, t, n, l, m),  GGML_ND_I_EACH_2(at, t + 2, n, l, m)
#define GGML_ND_I_EACH_8(at, t, n, l, m)  GGML_ND_I_EACH_4(at, t, n, l, m),  GGML_ND_I_EACH_4(at, t + 4, n, l, m)
#define GGML_ND_I_EACH_16(at, t, n, l, m) GGML_ND_I_EACH_8(at, t, n, l, m),  GGML_ND_I_EACH_8(at, t + 8, n, l, m)
#define GGML_ND_I_EACH_32(at, t, n, l, m) GGML_ND_I_EACH_16(at, t, n, l, m), GGML_ND_I_EACH_16(at, t + 16, n, l, m)

#ifdef __clang__
#    define GGML_ND_I_PICK(a, b, at, n, l, m) __builtin_shufflevector(a, b, GGML_ND_I_EACH_##n(at, 0, n, l, m))
#else
#    define GGML_ND_I_PICK(a, b, at, n, l, m) \
        __builtin_shuffle(a, b, __extension__ (vector) { GGML_ND_I_EACH_##n(at, 0, n, l, m) })
#endif

#define GGML_ND_I_FOR(k, count) GGML_ND_I_UNROLL for (int k = 0; k < (count); k++)
#define GGML_ND_I_LOG2(count)   (((count) > 1) + ((count) > 2) + ((count) > 4) + ((count) > 8) + ((count) > 16))

// Weaves the `count` vectors v[0], v[step], ... together, as a deck is riffled, log2(count) times.
#define GGML_ND_I_RIFFLE(v, step, count, at, n, l)                                                        \
    GGML_ND_I_FOR(pass, GGML_ND_I_LOG2(count)) {                                                          \
        vector woven[16];                                                                                 \
        GGML_ND_I_FOR(k, (count)/2) {                                                                     \
            woven[2*k]     = GGML_ND_I_PICK((v)[k*(step)], (v)[(k + (count)/2)*(step)], at, n, l, 0);     \
            woven[2*k + 1] = GGML_ND_I_PICK((v)[k*(step)], (v)[(k + (count)/2)*(step)], at, n, l, 1);     \
        }                                                                                                 \
        GGML_ND_I_FOR(k, (count)/2*2) { (v)[k*(step)] = woven[k]; }                                       \
    }

#define GGML_ND_I_UNRIFFLE(v, count, n)                                                                   \
    GGML_ND_I_FOR(pass, GGML_ND_I_LOG2(count)) {                                                          \
        vector dealt[8];                                                                                  \
        GGML_ND_I_FOR(k, (count)/2) {                                                                     \
            dealt[k]             = GGML_ND_I_PICK((v)[2*k], (v)[2*k + 1], GGML_ND_I_UNZIP, n, n, 0);      \
            dealt[k + (count)/2] = GGML_ND_I_PICK((v)[2*k], (v)[2*k + 1], GGML_ND_I_UNZIP, n, n, 1);      \
        }                                                                                                 \
        GGML_ND_I_FOR(k, (count)/2*2) { (v)[k] = dealt[k]; }                                              \
    }

#define GGML_ND_I_SHUFFLE3(v, at, n)                                                                      \
    {                                                                                                     \
        const vector v0 = (v)[0], v1 = (v)[1], v2 = (v)[2];                                               \
        (v)[0] = GGML_ND_I_PICK(GGML_ND_I_PICK(v0, v1, at##_AB, n, n, 0), v2, at##_C, n, n, 0);           \
        (v)[1] = GGML_ND_I_PICK(GGML_ND_I_PICK(v0, v1, at##_AB, n, n, 1), v2, at##_C, n, n, 1);           \
        (v)[2] = GGML_ND_I_PICK(GGML_ND_I_PICK(v0, v1, at##_AB, n, n, 2), v2, at##_C, n, n, 2);           \
    }

// Steps through `count` units a vector at a time. The last step overlaps the one before, so no remainder is left.
#define GGML_ND_I_STEPS(i, count, n) \
    for (int64_t i = 0, i##_end = n; i##_end - n < (count); i = ggml_nd_i_min(i##_end, (count) - n), i##_end += n)

#define GGML_ND_I_VECTOR(type, n) typedef type vector __attribute__((vector_size(n*sizeof(type)), aligned(1), may_alias))

// Both move `count` vectors, and evaluate `at` and `v` with each index r.
#define GGML_ND_I_LOAD(count, v, at)                                                                      \
    if (is_far) { GGML_ND_I_FOR(r, count) GGML_ND_I_PREFETCH(at, t.next.src); }                           \
    GGML_ND_I_FOR(r, count) { v = *(const vector *) (at); }
#define GGML_ND_I_STORE(count, at, v)                                                                     \
    if (is_far) { GGML_ND_I_FOR(r, count) GGML_ND_I_PREFETCH(at, t.next.dst); }                           \
    GGML_ND_I_FOR(r, count) { *(vector *) (at) = v; }

// A square of n by n units is transposed within the lanes first, which x86 does fastest, and then lane by lane.
#define GGML_ND_I_DEFINE_TRANSPOSE(type, n, l)                                                            \
    GGML_ND_I_INLINE void ggml_nd_i_transpose_##type##_##n(const struct ggml_nd_i_tile t, bool is_far) {  \
        GGML_ND_I_VECTOR(type, n);                                                                        \
        for (int64_t b = 0; b < t.n_batch; b++) {                                                         \
            GGML_ND_I_STEPS(i, t.n_reads, n) {                                                            \
                GGML_ND_I_STEPS(j, t.n_writes, n) {                                                       \
                    const char * src = t.src + t.batch[b].src + i*(int64_t) sizeof(type);                 \
                    char       * dst = t.dst + t.batch[b].dst + j*(int64_t) sizeof(type);                 \
                    vector v[n];                                                                          \
                    GGML_ND_I_FOR(g, n/l) {                                                               \
                        GGML_ND_I_LOAD(l, v[g*l + r], src + t.writes[j + g*l + r].src)                    \
                        GGML_ND_I_RIFFLE(v + g*l, 1, l, GGML_ND_I_ZIP_INSIDE, n, l)                       \
                    }                                                                                     \
                    GGML_ND_I_FOR(c, l) {                                                                 \
                        GGML_ND_I_RIFFLE(v + c, l, n/l, GGML_ND_I_ZIP_LANES, n, l)                        \
                        GGML_ND_I_STORE(n/l, dst + t.reads[i + r*l + c].dst, v[r*l + c])                  \
                    }                                                                                     \
                }                                                                                         \
            }                                                                                             \
        }                                                                                                 \
    }

#define GGML_ND_I_INTERLEAVE_ROWS(type, n, rows, SHUFFLE)                                                 \
    GGML_ND_I_FOR(r, rows) { from[r] = t.writes[r].src; }                                                 \
    for (int64_t b = 0; b < t.n_batch; b++) {                                                             \
        const char * src = t.src + t.batch[b].src;                                                        \
        char       * dst = t.dst + t.batch[b].dst;                                                        \
        GGML_ND_I_STEPS(i, t.n_reads, n) {                                                                \
            vector v[rows];                                                                               \
            GGML_ND_I_LOAD(rows, v[r], src + from[r] + i*(int64_t) sizeof(type))                          \
            SHUFFLE                                                                                       \
            GGML_ND_I_STORE(rows, dst + (i*rows + r*n)*(int64_t) sizeof(type), v[r])                      \
        }                                                                                                 \
    }

#define GGML_ND_I_DEINTERLEAVE_ROWS(type, n, rows, SHUFFLE)                                               \
    GGML_ND_I_FOR(r, rows) { to[r] = t.reads[r].dst; }                                                    \
    for (int64_t b = 0; b < t.n_batch; b++) {                                                             \
        const char * src = t.src + t.batch[b].src;                                                        \
        char       * dst = t.dst + t.batch[b].dst;                                                        \
        GGML_ND_I_STEPS(j, t.n_writes, n) {                                                               \
            vector v[rows];                                                                               \
            GGML_ND_I_LOAD(rows, v[r], src + (j*rows + r*n)*(int64_t) sizeof(type))                       \
            SHUFFLE                                                                                       \
            GGML_ND_I_STORE(rows, dst + to[r] + j*(int64_t) sizeof(type), v[r])                           \
        }                                                                                                 \
    }

#define GGML_ND_I_DEFINE_WEAVES(type, n, l)                                                               \
    GGML_ND_I_INLINE void ggml_nd_i_interleave_##type##_##n(const struct ggml_nd_i_tile t, bool is_far) { \
        GGML_ND_I_VECTOR(type, n);                                                                        \
        int64_t from[8];  /* in registers, while any store might change the table */                      \
        switch (t.n_writes) {                                                                             \
            case 2:  GGML_ND_I_INTERLEAVE_ROWS(type, n, 2, GGML_ND_I_RIFFLE(v, 1, 2, GGML_ND_I_ZIP, n, l)) break; \
            case 3:  GGML_ND_I_INTERLEAVE_ROWS(type, n, 3, GGML_ND_I_SHUFFLE3(v, GGML_ND_I_ZIP3, n))       break; \
            case 4:  GGML_ND_I_INTERLEAVE_ROWS(type, n, 4, GGML_ND_I_RIFFLE(v, 1, 4, GGML_ND_I_ZIP, n, l)) break; \
            default: GGML_ND_I_INTERLEAVE_ROWS(type, n, 8, GGML_ND_I_RIFFLE(v, 1, 8, GGML_ND_I_ZIP, n, l)) break; \
        }                                                                                                 \
    }                                                                                                     \
    GGML_ND_I_INLINE void ggml_nd_i_deinterleave_##type##_##n(const struct ggml_nd_i_tile t, bool is_far) { \
        GGML_ND_I_VECTOR(type, n);                                                                        \
        int64_t to[8];                                                                                    \
        switch (t.n_reads) {                                                                              \
            case 2:  GGML_ND_I_DEINTERLEAVE_ROWS(type, n, 2, GGML_ND_I_UNRIFFLE(v, 2, n))                break; \
            case 3:  GGML_ND_I_DEINTERLEAVE_ROWS(type, n, 3, GGML_ND_I_SHUFFLE3(v, GGML_ND_I_UNZIP3, n)) break; \
            case 4:  GGML_ND_I_DEINTERLEAVE_ROWS(type, n, 4, GGML_ND_I_UNRIFFLE(v, 4, n))                break; \
            default: GGML_ND_I_DEINTERLEAVE_ROWS(type, n, 8, GGML_ND_I_UNRIFFLE(v, 8, n))                break; \
        }                                                                                                 \
    }

// Every vector type, widest first.
#if GGML_ND_VECTOR_BYTES >= 64
#    define GGML_ND_I_TYPES_64(X) X(uint64_t, 8, 2) X(uint32_t, 16, 4) X(uint16_t, 32, 8)
#else
#    define GGML_ND_I_TYPES_64(X)
#endif
#if GGML_ND_VECTOR_BYTES >= 32
#    define GGML_ND_I_TYPES_32(X) X(uint64_t, 4, 2) X(uint32_t, 8, 4) X(uint16_t, 16, 8) X(uint8_t, 32, 16)
#else
#    define GGML_ND_I_TYPES_32(X)
#endif
#define GGML_ND_I_TYPES(X) \
    GGML_ND_I_TYPES_64(X) GGML_ND_I_TYPES_32(X) X(uint64_t, 2, 2) X(uint32_t, 4, 4) X(uint16_t, 8, 8) X(uint8_t, 16, 16)
#define GGML_ND_I_HALF_TYPES(X) X(uint32_t, 2, 2) X(uint16_t, 4, 4) X(uint8_t, 8, 8) X(uint8_t, 4, 4)

GGML_ND_I_TYPES(GGML_ND_I_DEFINE_TRANSPOSE)
GGML_ND_I_HALF_TYPES(GGML_ND_I_DEFINE_TRANSPOSE)
GGML_ND_I_TYPES(GGML_ND_I_DEFINE_WEAVES)

#define GGML_ND_I_TRY(kernel, type, n, length)                   \
    if (t->unit == (int64_t) sizeof(type) && (length) >= n) {    \
        if (t->is_far) {                                         \
            ggml_nd_i_##kernel##_##type##_##n(*t, true);         \
        } else {                                                 \
            ggml_nd_i_##kernel##_##type##_##n(*t, false);        \
        }                                                        \
        return;                                                  \
    }
#define GGML_ND_I_TRY_TRANSPOSE(type, n, l)    GGML_ND_I_TRY(transpose, type, n, ggml_nd_i_min(t->n_reads, t->n_writes))
#define GGML_ND_I_TRY_INTERLEAVE(type, n, l)   GGML_ND_I_TRY(interleave, type, n, t->n_reads)
#define GGML_ND_I_TRY_DEINTERLEAVE(type, n, l) GGML_ND_I_TRY(deinterleave, type, n, t->n_writes)

#endif // GGML_ND_VECTOR_BYTES

static inline void ggml_nd_i_copy_tile(const struct ggml_nd_i_tile * t) {
#if GGML_ND_VECTOR_BYTES
    if (t->form == GGML_ND_I_TRANSPOSE) {
        GGML_ND_I_TYPES(GGML_ND_I_TRY_TRANSPOSE)
        GGML_ND_I_HALF_TYPES(GGML_ND_I_TRY_TRANSPOSE)
    } else if (t->form == GGML_ND_I_INTERLEAVE) {
        GGML_ND_I_TYPES(GGML_ND_I_TRY_INTERLEAVE)
    } else if (t->form == GGML_ND_I_DEINTERLEAVE) {
        GGML_ND_I_TYPES(GGML_ND_I_TRY_DEINTERLEAVE)
    }
#endif
    ggml_nd_i_plain_tile(t);
}

//
// Choosing the tile
//

struct ggml_nd_i_tiling {
    int     rank;
    int64_t unit;
    int64_t size[GGML_ND_MAX_DIMS];    // in the result's order, innermost first
    int64_t extent[GGML_ND_MAX_DIMS];  // of a tile; 0 for an axis in no group
    struct ggml_nd_i_offset stride[GGML_ND_MAX_DIMS];
    struct ggml_nd_i_group  reads, writes, batch;
    enum ggml_nd_i_form     form;
};

static inline void ggml_nd_i_clear(struct ggml_nd_i_group * g) {
    g->count = 1;
    g->last_axis = -1;
    g->at[0].src = g->at[0].dst = 0;
}

// Adds as much of `axis` as keeps the group near `limit` units. False if the group is closed, or cannot have that axis.
static inline bool ggml_nd_i_extend(struct ggml_nd_i_tiling * p, struct ggml_nd_i_group * g, int axis, int64_t limit) {
    if (axis < 0 || p->extent[axis] || 2*g->count > limit) {
        return false;
    }
    if (g->last_axis >= 0 && p->extent[g->last_axis] < p->size[g->last_axis]) {
        return false;
    }
    const int64_t whole = g->count*p->size[axis];
    const bool fits = whole <= limit || whole <= ggml_nd_i_min(2*limit - 1, GGML_ND_I_GROUP_MAX);
    p->extent[axis] = fits ? p->size[axis] : limit/g->count;

    // Only a woven axis outgrows the table, and its kernels step through it without one.
    const int64_t filled = ggml_nd_i_min(g->count*p->extent[axis], GGML_ND_I_GROUP_MAX);
    for (int64_t k = g->count; k < filled; k++) {
        g->at[k].src = g->at[k - g->count].src + p->stride[axis].src;
        g->at[k].dst = g->at[k - g->count].dst + p->stride[axis].dst;
    }
    g->count *= p->extent[axis];
    g->last_axis = axis;
    return true;
}

// The axis that continues the source's run, or for a scattered source the free axis with the shortest stride.
static inline int ggml_nd_i_next_read(const struct ggml_nd_i_tiling * p) {
    int     best = -1;
    int64_t shortest = INT64_MAX;
    for (int axis = 0; axis < p->rank; axis++) {
        const int64_t stride = p->stride[axis].src, distance = stride < 0 ? -stride : stride;
        if (p->form == GGML_ND_I_SCATTERED ? !p->extent[axis] && distance < shortest : stride == p->reads.count*p->unit) {
            best = axis;
            shortest = distance;
        }
    }
    return best;
}

static inline int ggml_nd_i_next_write(const struct ggml_nd_i_tiling * p) {
    return p->writes.last_axis + 1 < p->rank ? p->writes.last_axis + 1 : -1;
}

// Grows both inner groups in turn, the smaller first, since they may want the same axis.
static inline void ggml_nd_i_grow(struct ggml_nd_i_tiling * p, int64_t read_limit, int64_t write_limit) {
    memset(p->extent, 0, sizeof(p->extent));
    ggml_nd_i_clear(&p->reads);
    ggml_nd_i_clear(&p->writes);
    for (bool reading = true, writing = true; reading || writing; ) {
        if (writing && (!reading || p->writes.count <= p->reads.count)) {
            writing = ggml_nd_i_extend(p, &p->writes, ggml_nd_i_next_write(p), write_limit);
        } else {
            reading = ggml_nd_i_extend(p, &p->reads, ggml_nd_i_next_read(p), read_limit);
        }
    }
}

// If `few` is a handful of whole rows that `axis` follows on their side, makes that axis alone the group `run`.
static inline bool ggml_nd_i_weave(
        struct ggml_nd_i_tiling * p, const struct ggml_nd_i_group * few, struct ggml_nd_i_group * run, int axis, int64_t units) {
    const int64_t rows = few->count;
    if (axis < 0 || !((rows >= 2 && rows <= 4) || rows == 8) || p->extent[few->last_axis] < p->size[few->last_axis]) {
        return false;
    }
    const bool is_read = run == &p->reads;
    if ((is_read ? p->stride[axis].src : p->stride[axis].dst) != p->unit || p->size[axis] < rows || p->size[axis]*p->unit < 16) {
        return false;
    }
    if (is_read) {
        ggml_nd_i_grow(p, 1, rows);
    } else {
        ggml_nd_i_grow(p, rows, 1);
    }
    ggml_nd_i_extend(p, run, axis, units/(rows == 3 ? 4 : rows));
    return true;
}

static inline void ggml_nd_i_choose_tile(struct ggml_nd_i_tiling * p, int64_t tile_bytes) {
    int64_t units = 4, side = 2;
    while (2*units*p->unit <= tile_bytes) { units *= 2; }
    while (side*side < units)             { side  *= 2; }

    p->form = GGML_ND_I_TRANSPOSE;
    ggml_nd_i_clear(&p->reads);
    if (!GGML_ND_VECTOR_BYTES || p->unit > 8 || (p->unit & (p->unit - 1)) || ggml_nd_i_next_read(p) < 0) {
        p->form = GGML_ND_I_SCATTERED;
    }
    ggml_nd_i_grow(p, side, side);

    const bool has_vectors = p->form == GGML_ND_I_TRANSPOSE;
    if (has_vectors && ggml_nd_i_weave(p, &p->writes, &p->reads, ggml_nd_i_next_write(p), units)) {
        p->form = GGML_ND_I_INTERLEAVE;
    } else if (has_vectors && ggml_nd_i_weave(p, &p->reads, &p->writes, ggml_nd_i_next_read(p), units)) {
        p->form = GGML_ND_I_DEINTERLEAVE;
    } else {
        // A group that stayed small leaves room for the other.
        int64_t read_limit = side, write_limit = side;
        while (read_limit  < GGML_ND_I_GROUP_MAX && 2*read_limit*p->writes.count <= units) { read_limit  *= 2; }
        while (write_limit < GGML_ND_I_GROUP_MAX && 2*write_limit*p->reads.count <= units) { write_limit *= 2; }
        ggml_nd_i_grow(p, read_limit, write_limit);
    }

    ggml_nd_i_clear(&p->batch);
    const int64_t room = ggml_nd_i_min(units/(p->reads.count*p->writes.count), GGML_ND_I_GROUP_MAX);
    for (int axis = 0; axis < p->rank; axis++) {
        if (!p->extent[axis] && !ggml_nd_i_extend(p, &p->batch, axis, room)) {
            p->extent[axis] = 1;
        }
    }
}

//
// Walking over the tiles
//

struct ggml_nd_i_walk {
    int64_t position[GGML_ND_MAX_DIMS];
    struct ggml_nd_i_offset at;
};

static inline int64_t ggml_nd_i_steps(const struct ggml_nd_i_tiling * p, int axis) {
    return (p->size[axis] + p->extent[axis] - 1)/p->extent[axis];
}

static inline void ggml_nd_i_seek(const struct ggml_nd_i_tiling * p, struct ggml_nd_i_walk * w, int64_t tile) {
    w->at.src = w->at.dst = 0;
    for (int axis = 0; axis < p->rank; axis++) {
        w->position[axis] = tile % ggml_nd_i_steps(p, axis)*p->extent[axis];
        tile /= ggml_nd_i_steps(p, axis);
        w->at.src += w->position[axis]*p->stride[axis].src;
        w->at.dst += w->position[axis]*p->stride[axis].dst;
    }
}

static inline void ggml_nd_i_advance(const struct ggml_nd_i_tiling * p, struct ggml_nd_i_walk * w) {
    for (int axis = 0; axis < p->rank; axis++) {
        const bool wraps = w->position[axis] + p->extent[axis] >= p->size[axis];
        const int64_t step = wraps ? -w->position[axis] : p->extent[axis];
        w->position[axis] += step;
        w->at.src += step*p->stride[axis].src;
        w->at.dst += step*p->stride[axis].dst;
        if (!wraps) {
            return;
        }
    }
}

// The group's units in the tile at `w`, which are fewer at the end of a cut axis.
static inline int64_t ggml_nd_i_count(
        const struct ggml_nd_i_tiling * p, const struct ggml_nd_i_walk * w, const struct ggml_nd_i_group * g) {
    if (g->last_axis < 0) {
        return 1;
    }
    const int64_t left = p->size[g->last_axis] - w->position[g->last_axis];
    return left >= p->extent[g->last_axis] ? g->count : g->count/p->extent[g->last_axis]*left;
}

static inline int64_t ggml_nd_i_share(int64_t total, int ith, int nth) {
    return total/nth*ith + ggml_nd_i_min(ith, total % nth);
}

static inline void ggml_nd_i_copy_row(char * dst, const char * src, int64_t length, int64_t total, struct ggml_nd_i_offset next) {
#ifdef GGML_ND_I_CAN_STREAM
    if (total >= GGML_ND_I_HUGE_BYTES && ((uintptr_t) dst | (uintptr_t) length) % 16 == 0) {
        ggml_nd_i_stream(dst, src, length, next.src);
        return;
    }
#endif
    if (!GGML_ND_VECTOR_BYTES || length < GGML_ND_I_LINE || length > GGML_ND_I_TILE_BYTES) {
        memcpy(dst, src, (size_t) length);
    } else if (total >= GGML_ND_I_FAR_BYTES) {
        ggml_nd_i_move(dst, src, length, GGML_ND_I_LINE, true, next);
    } else {
        ggml_nd_i_move(dst, src, length, GGML_ND_I_LINE, false, next);
    }
}

// Threads share the result's bytes, not its rows, since there may be fewer rows than threads.
static inline void ggml_nd_i_copy_rows(struct ggml_nd_i_tiling * p, char * dst, const char * src, int64_t bytes, int ith, int nth) {
    const int64_t begin = ggml_nd_i_share(bytes, ith, nth), end = ggml_nd_i_share(bytes, ith + 1, nth);
    struct ggml_nd_i_walk w;
    for (int axis = 0; axis < p->rank; axis++) {
        p->extent[axis] = 1;
    }
    ggml_nd_i_seek(p, &w, begin/p->unit);
    for (int64_t done = begin; done < end; ) {
        const int64_t skipped = done - w.at.dst, length = ggml_nd_i_min(p->unit - skipped, end - done);
        const int64_t from = w.at.src + skipped;
        ggml_nd_i_advance(p, &w);
        const struct ggml_nd_i_offset next = { length > GGML_ND_I_TILE_BYTES ? 4096 : w.at.src - from, length };
        ggml_nd_i_copy_row(dst + done, src + from, length, bytes, next);
        done += length;
    }
#ifdef GGML_ND_I_CAN_STREAM
    _mm_sfence();
#endif
}

// Thread `ith` of `nth` does its share of gathering `axes`, outermost first, into the contiguous `dst`.
static inline void ggml_nd_i_copy(
        char * dst, const char * src, int64_t unit, int rank, const struct ggml_nd_i_axis * axes, int ith, int nth) {
    struct ggml_nd_i_tiling p;
    int64_t bytes = unit;
    p.rank = 0;
    p.unit = unit;
    for (int k = rank - 1; k >= 0; k--) {
        if (axes[k].size == 1) {
            continue;
        }
        if (p.rank == 0 && axes[k].stride == p.unit) {
            p.unit *= axes[k].size;
        } else if (p.rank > 0 && axes[k].stride == p.size[p.rank - 1]*p.stride[p.rank - 1].src) {
            p.size[p.rank - 1] *= axes[k].size;
        } else {
            p.size[p.rank] = axes[k].size;
            p.stride[p.rank].src = axes[k].stride;
            p.stride[p.rank++].dst = bytes;
        }
        bytes *= axes[k].size;
    }
    if (bytes == 0) {
        return;
    }
    if (p.rank == 0 || p.unit >= GGML_ND_I_LONG_ROW) {
        ggml_nd_i_copy_rows(&p, dst, src, bytes, ith, nth);
        return;
    }

    // With several threads, a small tensor gets small tiles, so that each has some.
    const int64_t even_share = bytes/(4*nth) > 4096 ? bytes/(4*nth) : 4096;
    ggml_nd_i_choose_tile(&p, nth == 1 ? GGML_ND_I_TILE_BYTES : ggml_nd_i_min(GGML_ND_I_TILE_BYTES, even_share));

    int64_t tiles = 1;
    for (int axis = 0; axis < p.rank; axis++) {
        tiles *= ggml_nd_i_steps(&p, axis);
    }
    struct ggml_nd_i_tile t;
    t.form   = p.form;
    t.is_far = bytes >= GGML_ND_I_FAR_BYTES;
    t.unit   = p.unit;
    t.reads  = p.reads.at;
    t.writes = p.writes.at;
    t.batch  = p.batch.at;

    struct ggml_nd_i_walk w;
    const int64_t first = ggml_nd_i_share(tiles, ith, nth), end = ggml_nd_i_share(tiles, ith + 1, nth);
    ggml_nd_i_seek(&p, &w, first);
    for (int64_t tile = first; tile < end; tile++) {
        const struct ggml_nd_i_offset here = w.at;
        t.src      = src + here.src;
        t.dst      = dst + here.dst;
        t.n_reads  = ggml_nd_i_count(&p, &w, &p.reads);
        t.n_writes = ggml_nd_i_count(&p, &w, &p.writes);
        t.n_batch  = ggml_nd_i_count(&p, &w, &p.batch);
        ggml_nd_i_advance(&p, &w);
        t.next.src = w.at.src - here.src;
        t.next.dst = w.at.dst - here.dst;
        ggml_nd_i_copy_tile(&t);
    }
}

//
// The ggml node
//

// The node's parameters are a list of axes, after one entry whose size is their number.
static inline void ggml_nd_i_compute(struct ggml_tensor * dst, int ith, int nth, void * userdata) {
    const struct ggml_nd_i_axis * list = (const struct ggml_nd_i_axis *) userdata;
    const int64_t unit = (int64_t) ggml_type_size(dst->type);
    ggml_nd_i_copy((char *) dst->data, (const char *) dst->src[0]->data, unit, (int) list[0].size, list + 1, ith, nth);
}

// Lists the source's axes in the order `axes`. Axis k of `sizes` counts blocks, and becomes several axes where it spans
// dims of x that lie apart. Returns their number, or -1 if an axis ends in the middle of such a dim.
static inline int ggml_nd_i_list_axes(
        const struct ggml_tensor * x, int n_dims, const int64_t * sizes, const int * axes, struct ggml_nd_i_axis * list) {
    struct ggml_nd_i_axis parts[GGML_ND_MAX_DIMS + GGML_MAX_DIMS];
    int     part_end[GGML_ND_MAX_DIMS + 1];
    int     n_parts = 0, dim = 0, count = 0;
    int64_t left = 1, stride = 0;

    part_end[n_dims] = 0;
    for (int k = n_dims - 1; k >= 0; k--) {
        for (int64_t wanted = sizes[k]; wanted > 1; ) {
            for (; dim < GGML_MAX_DIMS; dim++) {
                const int64_t ne = dim == 0 ? x->ne[0]/ggml_blck_size(x->type) : x->ne[dim];
                if (left == 1) {
                    stride = (int64_t) x->nb[dim];
                } else if (ne != 1 && (int64_t) x->nb[dim] != left*stride) {
                    break;
                }
                left *= ne;
            }
            const int64_t taken = ggml_nd_i_min(wanted, left);
            if (wanted % taken != 0 || left % taken != 0) {
                return -1;
            }
            parts[n_parts].size = taken;
            parts[n_parts++].stride = stride;
            wanted /= taken;
            left   /= taken;
            stride *= taken;
        }
        part_end[k] = n_parts;
    }
    for (int k = 0; k < n_dims; k++) {
        for (int part = part_end[axes[k]] - 1; part >= part_end[axes[k] + 1]; part--) {
            list[count++] = parts[part];
        }
    }
    return count;
}

// numpy.transpose(x.reshape(shape), axes), made contiguous. `shape` and `axes` are in NumPy's and PyTorch's order,
// outermost first, and axes may be negative. x may have any type and any strides. The result has its three innermost
// axes in ne[0..2] and the rest merged in ne[3].
//
// The parameters are kept in `ctx`, also under no_alloc, and are freed with it. Budget two ggml_tensor_overhead()
// for a call with up to 16 axes, and four for any. Strides that the shape cuts unevenly cost a first pass, and two more.
static inline struct ggml_tensor * ggml_nd_permute(
        struct ggml_context * ctx, struct ggml_tensor * x, int n_dims, const int64_t * shape, const int * axes) {
    GGML_ASSERT(n_dims >= 0 && n_dims <= GGML_ND_MAX_DIMS && "ggml_nd_permute: too many axes");

    int      order[GGML_ND_MAX_DIMS];
    int64_t  sizes[GGML_ND_MAX_DIMS];
    uint64_t seen = 0;
    int64_t  count = 1, ne[GGML_MAX_DIMS] = { 1, 1, 1, 1 };
    for (int k = 0; k < n_dims; k++) {
        GGML_ASSERT(axes[k] >= -n_dims && axes[k] < n_dims && "ggml_nd_permute: an axis is out of range");
        order[k] = axes[k] < 0 ? axes[k] + n_dims : axes[k];
        GGML_ASSERT(!(seen >> order[k] & 1) && "ggml_nd_permute: an axis is repeated");
        seen |= (uint64_t) 1 << order[k];

        const int64_t size = sizes[order[k]] = shape[order[k]];
        GGML_ASSERT(size >= 0 && "ggml_nd_permute: a size is negative");
        GGML_ASSERT((size == 0 || count <= INT64_MAX/size) && "ggml_nd_permute: the shape overflows");
        count *= size == 0 ? 1 : size;
        ne[ggml_nd_i_min(n_dims - 1 - k, GGML_MAX_DIMS - 1)] *= size;
    }
    count = ne[0]*ne[1]*ne[2]*ne[3];
    GGML_ASSERT(count == ggml_nelements(x) && "ggml_nd_permute: the shape and x differ in their number of elements");

    const int64_t block = ggml_blck_size(x->type);
    if (block > 1) {
        GGML_ASSERT(n_dims > 0 && order[n_dims - 1] == n_dims - 1 && ne[0] % block == 0 &&
                    x->nb[0] == ggml_type_size(x->type) && "ggml_nd_permute: quantized blocks must stay whole and innermost");
        sizes[n_dims - 1] /= block;
    }

    struct ggml_nd_i_axis list[1 + GGML_ND_MAX_DIMS + GGML_MAX_DIMS] = { { 1, 0 }, { 0, 0 } };  // one empty axis
    if (count > 0 && (list[0].size = ggml_nd_i_list_axes(x, n_dims, sizes, order, list + 1)) < 0) {
        const int64_t dims[] = { x->ne[3], x->ne[2], x->ne[1], x->ne[0] };
        const int     same[] = { 0, 1, 2, 3 };
        return ggml_nd_permute(ctx, ggml_nd_permute(ctx, x, GGML_MAX_DIMS, dims, same), n_dims, shape, axes);
    }

    const size_t bytes = (size_t) (1 + list[0].size)*sizeof(list[0]);
    GGML_ASSERT(ggml_used_mem(ctx) + bytes + ggml_tensor_overhead() <= ggml_get_mem_size(ctx) &&
                "ggml_nd_permute: the context is full");
    void * parameters = memcpy(ggml_new_buffer(ctx, bytes), list, bytes);
    return ggml_custom_4d(ctx, x->type, ne[0], ne[1], ne[2], ne[3], &x, 1, ggml_nd_i_compute, GGML_N_TASKS_MAX, parameters);
}

#if GGML_ND_VECTOR_BYTES && defined(__OPTIMIZE__) && defined(__clang__)
#    pragma clang diagnostic pop
#endif

#endif // GGML_ND_H
