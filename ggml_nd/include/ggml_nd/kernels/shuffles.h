//
// Kernels in vector registers, for units of 1, 2, 4 and 8 bytes. A vector holds n units, l of them in each 16-byte lane.
//

#if GGML_ND_VECTOR_BYTES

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

#define GGML_ND_I_LOG2(count) (((count) > 1) + ((count) > 2) + ((count) > 4) + ((count) > 8) + ((count) > 16))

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
            GGML_ND_I_STEPS(outer, t.follows_source ? t.n_writes : t.n_reads, n) {                        \
                GGML_ND_I_STEPS(inner, t.follows_source ? t.n_reads : t.n_writes, n) {                    \
                    const int64_t i = t.follows_source ? inner : outer, j = outer + inner - i;            \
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
            default: if (sizeof(type) < 4) { GGML_ND_I_INTERLEAVE_ROWS(type, n, 8, GGML_ND_I_RIFFLE(v, 1, 8, GGML_ND_I_ZIP, n, l)) } \
        }                                                                                                 \
    }                                                                                                     \
    GGML_ND_I_INLINE void ggml_nd_i_deinterleave_##type##_##n(const struct ggml_nd_i_tile t, bool is_far) { \
        GGML_ND_I_VECTOR(type, n);                                                                        \
        int64_t to[8];                                                                                    \
        switch (t.n_reads) {                                                                              \
            case 2:  GGML_ND_I_DEINTERLEAVE_ROWS(type, n, 2, GGML_ND_I_UNRIFFLE(v, 2, n))                break; \
            case 3:  GGML_ND_I_DEINTERLEAVE_ROWS(type, n, 3, GGML_ND_I_SHUFFLE3(v, GGML_ND_I_UNZIP3, n)) break; \
            case 4:  GGML_ND_I_DEINTERLEAVE_ROWS(type, n, 4, GGML_ND_I_UNRIFFLE(v, 4, n))                break; \
            default: if (sizeof(type) < 4) { GGML_ND_I_DEINTERLEAVE_ROWS(type, n, 8, GGML_ND_I_UNRIFFLE(v, 8, n)) } \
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
