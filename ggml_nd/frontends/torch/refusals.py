"""Collects every op of a model that cannot be ported, so that one message lists them all."""

from __future__ import annotations

from typing import Any

from torch._ops import OperatorBase

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.module_paths import module_of, source_line

_READ_BY_PYTHON = ("aten._local_scalar_dense", "aten.item")
_DATA_DEPENDENT = ("aten.nonzero", "aten.masked_select", "aten._unique2", *_READ_BY_PYTHON)
_ADVICE = """To supply an op, write it with the tensor's operations, or with ctx.call for any function of ggml.h:
    OPS = {{"{name}": lambda ctx, x, *arguments: ctx.call("ggml_...", x, ...)}}
`ggml-nd port FILE.py:FUNCTION` finds OPS in that file, and nd.from_torch takes it as ops=OPS."""


class Refusals:
    def __init__(self) -> None:
        self._found: dict[tuple[str, tuple[str, str]], list[tuple[Any, str]]] = {}

    def add(self, node: Any, name: str, reason: str) -> None:
        if not reason:
            reason = "its result's shape or value steers the model" if name in _DATA_DEPENDENT else "ggml-nd lacks it"
        self._found.setdefault((name, source_line(node)), []).append((node, reason))

    def raise_any(self) -> None:
        if not self._found:
            return
        lines = [f"cannot port {len(self._found)} of the model's ops:"]
        for (name, (place, code)), ((node, reason), *others) in self._found.items():
            lines += [f"  {name} in {module_of(node)}{f' and {len(others)} more' * bool(others)}: {reason}"]
            lines += [f"      {place}: {code}"] * bool(place)
        # No OPS key is advised for arithmetic on sizes, which is no op, or for a number that Python reads from a
        # tensor.
        names = (name for (name, _), ((node, _), *_) in self._found.items() if isinstance(node.target, OperatorBase))
        advice = [_ADVICE.format(name=name) for name in names if name not in _READ_BY_PYTHON]
        raise GgmlNdError("\n".join([*lines, *advice[:1]]))
