"""Code for a child process, which computes on ggml-python's own ggml."""

THEIRS = """
import ctypes, ggml, numpy as np
ctx = ggml.ggml_init(ggml.ggml_init_params(1 << 24, None, False))
def tensor(a):
    t = ggml.ggml_new_tensor_4d(ctx, ggml.GGML_TYPE_F32, *a.shape[::-1])
    ctypes.memmove(t.contents.data, a.ctypes.data, a.nbytes)
    return t
def computed(t):
    graph = ggml.ggml_new_graph(ctx)
    ggml.ggml_build_forward_expand(graph, t)
    ggml.ggml_graph_compute_with_ctx(ctx, graph, 2)
    return np.frombuffer(ctypes.string_at(t.contents.data, ggml.ggml_nbytes(t)), 'f4').reshape(t.contents.ne[:][::-1])
a = np.arange(2 * 3 * 8 * 15, dtype='f4').reshape(2, 3, 8, 15)
assert np.array_equal(computed(ggml.ggml_cont(ctx, ggml.ggml_transpose(ctx, tensor(a)))), a.swapaxes(2, 3))
assert ggml.ggml_version() == b'0.15.3'
"""
