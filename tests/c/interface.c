// Every public function of ggml_nd.h, for compilers whose programs cannot run here.

#ifdef __MINGW32__
#    include <windows.h>  // for its macros, such as `far` and `small`
#endif

#include "ggml_nd.h"

int use_all(struct ggml_context * ctx, struct ggml_cgraph * graph, struct ggml_tensor * x, const int64_t * shape, const int * axes) {
    ggml_build_forward_expand(graph, ggml_nd_gelu_erf(ctx, ggml_nd_permute(ctx, x, 5, shape, axes)));
    ggml_build_forward_expand(graph, ggml_nd_group_norm(ctx, ggml_nd_conv(ctx, x, x, 3, 3, 1, 1, 1, 1, 1, 1), 4, 1e-5f));
    ggml_build_forward_expand(graph, ggml_nd_attention(ctx, x, x, x, x, 1));
    struct ggml_nd_packs packs = { NULL, 0 };
    ggml_nd_fuse(ctx, graph, &packs);
    ggml_nd_packs_free(&packs);
    ggml_nd_record(NULL, graph, "run.gguf");
    return ggml_nd_accelerate(graph) + ggml_nd_accelerate_inexact(graph);
}
