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

#include "ggml_nd/base.h"
#include "ggml_nd/tile.h"
#include "ggml_nd/shuffles.h"
#include "ggml_nd/tiling.h"
#include "ggml_nd/copy.h"
#include "ggml_nd/permute.h"

#if GGML_ND_VECTOR_BYTES && defined(__OPTIMIZE__) && defined(__clang__)
#    pragma clang diagnostic pop
#endif

#endif // GGML_ND_H
