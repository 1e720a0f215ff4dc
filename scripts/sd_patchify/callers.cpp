// Calls stable-diffusion.cpp's patchify helpers as its models do, and writes each result's ne and bytes to stdout.

#include <cstdio>

#include "common_dit.hpp"
#include "wan.hpp"

namespace WAN {
// Within these classes, the names mean the methods if there are any, and otherwise the namespace's functions.
struct VaeCaller : WanVAE {
    ggml_tensor * there(ggml_context * ctx, ggml_tensor * x, int p, int64_t b) { return patchify(ctx, x, p, b); }
    ggml_tensor * back(ggml_context * ctx, ggml_tensor * x, int p, int64_t b) { return unpatchify(ctx, x, p, b); }
};
struct ModelCaller : Wan {
    ggml_tensor * back(ggml_context * ctx, ggml_tensor * x, int t, int h, int w) { return unpatchify(ctx, x, t, h, w); }
};
}  // namespace WAN

#include "tae.hpp"

static ggml_context * ctx;
static int results;

static ggml_tensor * numbered(int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    ggml_tensor * x = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, ne0, ne1, ne2, ne3);
    for (int64_t i = 0; i < ggml_nelements(x); i++) {
        ((float *) x->data)[i] = (float) i + 1;
    }
    return x;
}

static void show(ggml_tensor * y) {
    y = ggml_cont(ctx, y);
    ggml_cgraph * graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, y);
    ggml_graph_compute_with_ctx(ctx, graph, 2);
    fwrite(y->ne, sizeof(y->ne), 1, stdout);
    fwrite(y->data, ggml_nbytes(y), 1, stdout);
    results++;
}

int main() {
    ctx = ggml_init({size_t(1) << 29, nullptr, false});
    GGMLRunnerContext runner;
    runner.ggml_ctx = ctx;
    WAN::VaeCaller vae;
    WAN::ModelCaller model;

    for (int b = 1; b <= 2; b++) {
        for (int p = 1; p <= 3; p++) {
            for (int q = 1; q <= 3; q++) {
                show(DiT::patchify(ctx, numbered(5*q, 7*p, 4, b), q, p));
                show(DiT::unpatchify(ctx, numbered(4*p*q, 35, b, 1), 7, 5, p, q));
                show(DiT::patchify(ctx, numbered(5*q, 7*p, 4, b), q, p, false));
                show(DiT::unpatchify(ctx, numbered(4*p*q, 35, b, 1), 7, 5, p, q, false));
            }
            for (bool patch_last : {true, false}) {
                ggml_tensor * tokens = DiT::pad_and_patchify(&runner, numbered(67, 47, 5, b), p, p, patch_last);
                show(tokens);
                show(DiT::unpatchify_and_crop(ctx, tokens, 47, 67, p, p, patch_last));
            }
            show(vae.there(ctx, numbered(35*p, 23*p, 4, 3*b), p, b));
            show(vae.back(ctx, numbered(35, 23, 4, 3*b*p*p), p, b));
            show(patchify(ctx, numbered(35*p, 23*p, 3*b, 4), p, b));
            show(unpatchify(ctx, numbered(35, 23, 3*b*p*p, 4), p, b));
        }
        show(patchify(ctx, numbered(10, 14, 3, b), 2));
        show(unpatchify(ctx, numbered(5, 7, 12, b), 2));
        show(model.back(ctx, numbered(4*16, 3*b*7*5, 1, 1), 3*b, 7, 5));
    }
    fprintf(stderr, "%d results\n", results);
    ggml_free(ctx);
}
