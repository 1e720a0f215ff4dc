// A seeded random copy through ggml_nd.h's kernel, against a plain loop.

#pragma once

#include "ggml_nd.h"
#include "random.h"

#include <stdlib.h>

#define MAX_RANK 7

static int one_copy(int guard) {
    static const int units[] = { 1, 1, 2, 2, 4, 4, 4, 8, 8, 3, 18, 34 };
    static const int sizes[] = { 1, 2, 2, 2, 3, 3, 4, 4, 5, 7, 8, 14, 16, 17, 32, 33, 64, 70, 130, 300, 1100 };
    struct ggml_nd_i_axis axes[MAX_RANK];
    const int64_t unit = units[below(12)], most = below(10) ? 40000 : 1200000;
    const int rank = below(MAX_RANK + 1), threads = 1 + below(5), has_gaps = !below(4);
    int64_t source_bytes = unit, bytes = unit;
    for (int k = rank - 1; k >= 0; k--) {
        axes[k].size = sizes[below(21)];
        axes[k].size = bytes*axes[k].size > most ? 1 : axes[k].size;
        axes[k].stride = source_bytes + (has_gaps && !below(3) ? unit*below(3) : 0);
        source_bytes += axes[k].stride*(axes[k].size - 1);
        bytes *= axes[k].size;
    }
    for (int k = 1; k < rank; k++) {
        const int other = below(k + 1);
        const struct ggml_nd_i_axis held = axes[k];
        axes[k] = axes[other];
        axes[other] = held;
    }

    const int source_shift = below(64), shift = guard + below(64);
    char * source = (char *) malloc((size_t) (source_shift + source_bytes));
    char * result = (char *) malloc((size_t) (shift + bytes + guard));
    for (int64_t i = 0; i < source_bytes; i++) {
        source[source_shift + i] = (char) below(256);
    }
    memset(result, 0x5a, (size_t) (shift + bytes + guard));
    for (int ith = 0; ith < threads; ith++) {
        ggml_nd_i_copy(result + shift, source + source_shift, unit, rank, axes, ith, threads);
    }

    int wrong = 0;
    for (int64_t i = 0; i < bytes/unit; i++) {
        int64_t offset = source_shift, rest = i;
        for (int k = rank - 1; k >= 0; k--) {
            offset += rest % axes[k].size*axes[k].stride;
            rest /= axes[k].size;
        }
        wrong |= memcmp(result + shift + i*unit, source + offset, (size_t) unit) != 0;
    }
    for (int i = 0; i < shift + guard; i++) {
        wrong |= result[i < shift ? i : bytes + i] != 0x5a;
    }
    free(source);
    free(result);
    return wrong;
}
