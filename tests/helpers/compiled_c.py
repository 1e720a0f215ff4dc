"""Compiles printed C, and calls it on our ggml."""

import ctypes
import functools
import itertools
from pathlib import Path

import numpy as np
from support import run, tool

from ggml_nd.runtime import library
from ggml_nd.runtime.abi import InitParams, head
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.one_pass import header_text
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.shapes.orders import stored_ne

STRICT = ["-Wall", "-Wextra", "-Werror", "-Wshadow", "-pedantic"]
LANGUAGES = {"c": ["cc", "-std=c99", "-x", "c"], "c++": ["c++", "-std=c++17", "-x", "c++"]}
P = ctypes.c_void_p
_serial = itertools.count()


def ggml_flags(in_use=False):
    """For our ggml, or for the one in use, whose headers then lie beside its folder."""
    folder = library.bundled_folder()
    if in_use and library.default() is not library.bundled():
        folder = Path(library.default().location)
        return ["-isystem", folder.parent / "include", "-L", folder, "-lggml-base", f"-Wl,-rpath,{folder}"]
    return ["-isystem", folder / "include", "-L", folder, "-lggml_nd_native", f"-Wl,-rpath,{folder}"]


def compile_functions(folder, code, names, in_use=False):
    """Checks the code as C++, builds it as C99, and gives each function's address."""
    stem = folder / f"printed{next(_serial)}"
    (folder / "ggml_nd.h").write_text(header_text())
    table = ", ".join(f"(void (*)(void)) {name}" for name in names)
    stem.with_suffix(".c").write_text(f'#include "ggml.h"\n{code}\nvoid (*functions[])(void) = {{ {table} }};\n')
    for compiler, *flags in (LANGUAGES["c++"], LANGUAGES["c"]):
        command = [tool(compiler), *flags, *STRICT, "-shared", "-fPIC", stem.with_suffix(".c")]
        run([*command, "-o", stem.with_suffix(".so"), "-x", "none", *ggml_flags(in_use)])
    return list((P * len(names)).in_dll(ctypes.CDLL(str(stem.with_suffix(".so"))), "functions"))


class RawGgml:
    """A ggml context driven by hand, as a port would."""

    def __init__(self, size=1 << 26, lib=None):
        self.lib = lib or library.bundled()
        self.ctx = self.lib.ggml_init(InitParams(size, None, False))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lib.ggml_free(self.ctx)

    def tensor(self, array, ne=None):
        array = np.asarray(array, order="C")
        x = self.lib.ggml_new_tensor_4d(self.ctx, dtype_of(array.dtype).id, *(ne or stored_ne(array.shape)))
        if array.size:
            ctypes.memmove(head(x).data, array.ctypes.data, array.nbytes)
        return x

    def permute(self, x, *arguments):
        return self.lib.function("ggml_permute", P, P, P, *[ctypes.c_int] * 4)(self.ctx, x, *arguments)

    def strided(self, array):
        """The same values in a tensor whose two inner dims lie swapped in memory."""
        four = array.reshape(stored_ne(array.shape)[::-1])
        return self.permute(self.tensor(four.swapaxes(2, 3)), 1, 0, 2, 3)

    def call(self, address, tensors, sizes=()):
        kind = ctypes.CFUNCTYPE(P, P, *[P] * len(tensors), *[ctypes.c_int64] * len(sizes))
        return kind(address)(self.ctx, *tensors, *sizes)

    def compute(self, y, dtype=np.float32, threads=2):
        """The result, with the four dims as its shape."""
        y = self.lib.function("ggml_cont", P, P, P)(self.ctx, y)
        graph = self.lib.ggml_new_graph_custom(self.ctx, 2048, False)
        self.lib.ggml_build_forward_expand(graph, y)
        assert (
            self.lib.function("ggml_graph_compute_with_ctx", ctypes.c_int, P, P, ctypes.c_int)(self.ctx, graph, threads)
            == 0
        )
        result = np.empty(tuple(head(y).ne)[::-1], dtype)
        if result.size:
            ctypes.memmove(result.ctypes.data, head(y).data, result.nbytes)
        return result


def stored(array):
    return array.reshape(stored_ne(array.shape)[::-1])


@functools.cache
def _backend(device):
    return Backend(library.default(), device, 1)


def run_printed(address, arrays, sizes=(), device="cpu"):
    """As a port runs it, on the ggml in use: under the graph allocator, and only if the device has every op."""
    backend = _backend(device)
    lib = backend.lib
    ctx = lib.ggml_init(InitParams(1 << 22, None, True))
    inputs = [lib.ggml_new_tensor_4d(ctx, dtype_of(array.dtype).id, *stored_ne(array.shape)) for array in arrays]
    buffer = lib.ggml_backend_alloc_ctx_tensors(ctx, backend.handle)
    for tensor, array in zip(inputs, map(np.ascontiguousarray, arrays)):
        lib.ggml_backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
    y = ctypes.CFUNCTYPE(P, P, *[P] * len(inputs), *[ctypes.c_int64] * len(sizes))(address)(ctx, *inputs, *sizes)
    result = np.empty(tuple(head(y).ne)[::-1], np.float32)
    if result.size:
        graph = lib.ggml_new_graph_custom(ctx, 2048, False)
        lib.ggml_build_forward_expand(graph, y)
        for node in (lib.ggml_graph_node(graph, place) for place in range(lib.ggml_graph_n_nodes(graph))):
            assert lib.ggml_backend_supports_op(backend.handle, node), lib.ggml_op_name(head(node).op)
        allocator = lib.ggml_gallocr_new(lib.ggml_backend_get_default_buffer_type(backend.handle))
        assert lib.ggml_gallocr_alloc_graph(allocator, graph)
        backend.compute(graph)
        lib.ggml_backend_tensor_get(y, result.ctypes.data, 0, result.nbytes)
        lib.ggml_gallocr_free(allocator)
    lib.ggml_backend_buffer_free(buffer)
    lib.ggml_free(ctx)
    return result
