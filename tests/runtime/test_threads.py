"""Our helper threads, the threads that a graph gets, and callers on several threads."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from compiled_c import P, RawGgml
from support import assert_same_bytes, numbered, run, run_python, tool

import ggml_nd as nd
from ggml_nd.runtime import devices, library
from ggml_nd.runtime.abi import head
from ggml_nd.runtime.devices import Backend


def product_graph(raw, a, b):
    product = raw.lib.function("ggml_mul_mat", P, P, P, P)(raw.ctx, raw.tensor(a), raw.tensor(b))
    graph = raw.lib.ggml_new_graph_custom(raw.ctx, 8, False)
    raw.lib.ggml_build_forward_expand(graph, product)
    return graph, np.ctypeslib.as_array(
        (np.ctypeslib.as_ctypes_type("f4") * len(a) * len(b)).from_address(head(product).data)
    )


@pytest.mark.parametrize(("width", "given", "used"), [(16, None, 1), (1024, None, 4), (16, 3, 3)])
def test_a_graph_gets_the_default_threads_that_it_repays(monkeypatch, width, given, used):
    monkeypatch.setattr(devices, "available_cores", lambda: 4)
    with RawGgml() as raw:
        graph, _ = product_graph(raw, *np.ones((2, width, width), "f4"))
        assert Backend(raw.lib, "cpu", given).threads_for(graph) == used


def test_python_threads_share_a_backend():
    backend = Backend(library.bundled(), "cpu", 1)

    def is_always_right(value):
        with RawGgml() as raw:
            # ggml converts the second operand into the backend's work buffer.
            graph, result = product_graph(raw, np.ones((64, 256), "f2"), np.full((200, 256), value, "f4"))
            return all(backend.compute(graph) is None and (result == 256 * value).all() for _ in range(150))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_always_right, range(4)))


def test_python_threads_share_the_helpers():
    def permute_often(threads):
        x = numbered((threads, 300, 401))
        for _ in range(30):
            assert_same_bytes(nd.permute(x, (2, 0, 1), threads=threads), x.transpose(2, 0, 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(permute_often, (2, 3, 4, 9)))


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux lists them")
def test_a_forked_child_starts_helpers_of_its_own():
    code = """
import os, numpy as np, ggml_nd as nd
x = np.arange(1 << 20).reshape(1024, 1024)
nd.permute(x, (1, 0), threads=3)
if os.fork() == 0:
    print(np.array_equal(nd.permute(x, (1, 0), threads=3), x.T), len(os.listdir("/proc/self/task")), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(code).split() == ["True", "3"]


def test_interleaved_arrays_are_no_overlap():
    both = numbered((3, 8, 8))
    assert_same_bytes(nd.permute(both[::2, :4], (2, 1, 0), out=both[1].reshape(8, 4, 2)), both[::2, :4].T)
    with pytest.raises(nd.GgmlNdError, match="overlaps"):
        nd.permute(both[:0:-1, :4], (2, 1, 0), out=both[1].reshape(8, 4, 2))


def test_ggml_gives_way_at_its_barriers():
    path = library.bundled().location
    assert "ggml_nd_wait_at_barrier" in run([tool("objdump"), "--disassemble=ggml_barrier", path])
