"""The numbers that a printed function can read, from which it computes those that differ between its modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ggml_nd.calls.model import Instance
from ggml_nd.calls.node import Node
from ggml_nd.codegen.model.numbers import Readable
from ggml_nd.codegen.tree import called, extent
from ggml_nd.shapes.expressions import Expression
from ggml_nd.shapes.size import product

Hints = Mapping[str, Mapping[str, float]]  # each module's own numeric attributes, by its path


def hint_terms(
    instances: Sequence[Instance], hints: Hints, cost: float, claim: Callable[[str, Any], Expression]
) -> list[Readable]:
    """The attributes that differ between the modules. One that is used becomes a member or a parameter, by `claim`."""
    found = defaultdict[str, dict[Instance, Any]](dict)
    for instance in instances:
        for name, value in hints.get(instance.path, {}).items():
            found[name][instance] = value
    varied = {name: values for name, values in found.items() if len(set(values.values())) > 1}
    typed = {name: values for name, values in varied.items() if len(set(map(type, values.values()))) == 1}
    return [Readable(None, values, cost, partial(claim, name, values)) for name, values in typed.items()]


def extent_terms(tensor: Expression, nodes: Mapping[Any, Node], cost: float, is_stable: bool) -> list[Readable]:
    """The tensor's four extents, and then its counts of rows and of elements. `nodes` has it for each module."""
    found = [(extent(tensor, dim), {key: x.ne[dim] for key, x in nodes.items()}, cost) for dim in range(4)]
    found.append((called("ggml_nrows", tensor), {key: product(x.ne[1:]) for key, x in nodes.items()}, cost + 0.3))
    found.append((called("ggml_nelements", tensor), {key: x.count for key, x in nodes.items()}, cost + 0.5))
    return [Readable(*term, None, is_stable, dim) for dim, term in enumerate(found)]
