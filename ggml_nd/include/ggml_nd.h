// ggml_nd.h: faster nodes for ggml's CPU backend, and a recorder for any backend, on unpatched ggml.
// Part of ggml-nd. SPDX-License-Identifier: MIT
//
// THE FASTER NODES ARE ONLY FOR GRAPHS THAT RUN ON THE CPU ALONE. A GPU backend skips them without a word, and the
// scheduler splits the graph at each.
//
// One line speeds up a graph that is built and not yet allocated, and keeps every byte of its results:
//
//     ggml_nd_accelerate(graph);
//
// ggml_nd_accelerate_inexact(graph) takes more nodes, and rounds differently. ggml_nd_fuse(ctx, graph, &packs) also
// fuses elementwise nodes and packs weights. ggml_nd_conv, ggml_nd_group_norm and ggml_nd_attention are ops that ggml lacks.
//
// Any N-d permutation takes one pass:
//
//     // b c (h p) (w q) -> b (c p q) h w
//     const int64_t shape[] = { b, c, h, p, w, q };
//     const int     axes[]  = { 0, 1, 3, 5, 2, 4 };
//     x = ggml_nd_permute(ctx, x, 6, shape, axes);
//     x = ggml_reshape_4d(ctx, x, w, h, c*p*q, b);
//
// One line records a run for `ggml-nd diff`, with a scheduler or in place of ggml_backend_graph_compute:
//
//     ggml_backend_sched_set_eval_callback(sched, ggml_nd_record_node, (void *) "run.gguf");
//     ggml_nd_record(backend, graph, "run.gguf");
//
// Valid as C99 and as C++. Compile with optimization, and with -march=native or the like for wider vectors.
// Names that start with ggml_nd_i_ are internal.

#ifndef GGML_ND_H
#define GGML_ND_H

#include "ggml.h"

// ggml-backend.h repeats typedefs, and names a function as a struct.
#ifdef __GNUC__
#    pragma GCC diagnostic push
#    pragma GCC diagnostic ignored "-Wpedantic"
#    pragma GCC diagnostic ignored "-Wshadow"
#    ifdef __clang__
#        pragma clang diagnostic ignored "-Wtypedef-redefinition"
#    endif
#endif
#include "ggml-backend.h"
#ifdef __GNUC__
#    pragma GCC diagnostic pop
#endif

#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml_nd/kernels/base.h"
#include "ggml_nd/kernels/widths.h"
#include "ggml_nd/kernels/tile.h"
#include "ggml_nd/kernels/shuffles.h"
#include "ggml_nd/kernels/tiling.h"
#include "ggml_nd/kernels/stream.h"
#include "ggml_nd/kernels/copy.h"
#include "ggml_nd/nodes/permute.h"
#include "ggml_nd/nodes/nodes.h"
#include "ggml_nd/nodes/moves.h"
#include "ggml_nd/kernels/half.h"
#include "ggml_nd/nodes/im2col.h"
#include "ggml_nd/nodes/arithmetic.h"
#include "ggml_nd/kernels/dots.h"
#include "ggml_nd/nodes/norm.h"
#include "ggml_nd/nodes/depthwise.h"
#include "ggml_nd/kernels/vectors.h"
#include "ggml_nd/kernels/functions.h"
#include "ggml_nd/kernels/steps.h"
#include "ggml_nd/kernels/outer.h"
#include "ggml_nd/kernels/blocks.h"
#include "ggml_nd/kernels/integers.h"
#include "ggml_nd/kernels/panels.h"
#include "ggml_nd/nodes/fused_node.h"
#include "ggml_nd/nodes/windows.h"
#include "ggml_nd/nodes/product.h"
#include "ggml_nd/nodes/channelwise.h"
#include "ggml_nd/nodes/conv.h"
#include "ggml_nd/nodes/winograd.h"
#include "ggml_nd/nodes/planes.h"
#include "ggml_nd/nodes/row_norms.h"
#include "ggml_nd/nodes/pixel_groups.h"
#include "ggml_nd/nodes/pools.h"
#include "ggml_nd/nodes/soft_max.h"
#include "ggml_nd/nodes/attention.h"
#include "ggml_nd/nodes/few_queries.h"
#include "ggml_nd/nodes/gelu.h"
#include "ggml_nd/nodes/elementwise.h"
#include "ggml_nd/nodes/probe.h"
#include "ggml_nd/nodes/accelerate.h"
#include "ggml_nd/nodes/packs.h"
#include "ggml_nd/nodes/members.h"
#include "ggml_nd/nodes/fuse.h"
#include "ggml_nd/nodes/names.h"
#include "ggml_nd/record.h"

#if GGML_ND_VECTOR_BYTES && defined(__OPTIMIZE__) && defined(__clang__)
#    pragma clang diagnostic pop
#endif

#endif // GGML_ND_H
