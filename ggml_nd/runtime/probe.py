"""Trying a call that has no rule of ours. It runs on zeros in a process of its own, where ggml may abort."""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from ggml_nd.calls.builders import call
from ggml_nd.calls.node import Node, leaf
from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.abi import head
from ggml_nd.runtime.building import add_node, byte_count, context_bytes, describe, most_nodes, new_context, new_tensor
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.library import bundled
from ggml_nd.shapes.dtypes import F32, I32, DType
from ggml_nd.shapes.size import Shape

_VIEWS = (b"RESHAPE", b"VIEW", b"PERMUTE", b"TRANSPOSE")
Operands = tuple[tuple[DType, Shape], ...]


class Outcome(NamedTuple):
    dtype: DType
    ne: Shape
    is_strided: bool


@lru_cache(maxsize=1024)
def tried(function: str, types: tuple[str, ...], values: tuple[Any, ...], operands: Operands) -> Outcome:
    if function == "ggml_argsort" and operands[0][0] == F32:  # ports sort often, and it takes any sizes
        return Outcome(I32, operands[0][1], False)
    done = subprocess.run(
        [sys.executable, "-c", f"import {__name__} as probe; probe.serve()"],
        input=pickle.dumps((function, types, values, operands)),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GGML_NO_BACKTRACE": "1"},
    )
    if done.returncode:
        said = re.findall(r"GGML_ASSERT.*|(?<=\d: ).*|(?<=Error: ).*", done.stderr.decode(errors="replace"))
        extents = " and ".join(f"{dtype.name} {list(ne)}" for dtype, ne in operands)
        raise GgmlNdError(f"{function} fails on ne = {extents}: {said[-1] if said else 'it crashes'}")
    outcome: Outcome = pickle.loads(done.stdout)
    return outcome


def require_safe(nodes: Iterable[Node]) -> None:
    for node in (node for node in nodes if node.op == "foreign"):
        function, types, values, *_ = node.args
        outcome = tried(function, types, values, tuple((source.dtype, source.ne) for source in node.sources))
        if outcome[:2] != (node.dtype, node.ne):
            raise GgmlNdError(f"{function} gives ne = {list(outcome.ne)} at these sizes, not {list(node.ne)}")


def serve() -> None:
    function, types, values, operands = pickle.load(sys.stdin.buffer)
    lib, sources = bundled(), [leaf(dtype, ne) for dtype, ne in operands]
    node = call("foreign", sources, function, types, values, F32, (1, 1, 1, 1))
    capacity = most_nodes([node, *sources])
    size = context_bytes(lib, [node, *sources], with_data=False) + lib.ggml_graph_overhead_custom(capacity, False)
    ctx, _memory = new_context(lib, size)
    tensors = {source: new_tensor(lib, ctx, source) for source in sources}
    add_node(lib, ctx, node, tensors)
    result = head(tensors[node])
    if result.view_src in [tensors[source] for source in sources] and lib.ggml_op_name(result.op) not in _VIEWS:
        raise GgmlNdError("it writes into its operand")
    graph, backend = lib.ggml_new_graph_custom(ctx, capacity, False), Backend(lib, "cpu", 1)
    lib.ggml_build_forward_expand(graph, tensors[node])
    if not lib.ggml_backend_alloc_ctx_tensors(ctx, backend.handle):
        raise GgmlNdError("not enough memory")
    for source in sources:
        lib.ggml_backend_tensor_set(tensors[source], bytes(byte_count(source)), 0, byte_count(source))
    backend.compute(graph)
    found = describe(tensors[node])
    pickle.dump(Outcome(found.dtype, found.ne, not lib.ggml_is_contiguous(tensors[node])), sys.stdout.buffer)
