    if (!s->minds_nan) { // a node that is taken over no longer shows its op
        ggml_nd_accelerate_inexact(graph);
    }
