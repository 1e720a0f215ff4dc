"""What each weight is called, in the structs and in the file, and which may have any type."""

from __future__ import annotations

from collections import defaultdict
from functools import cache

from ggml_nd.calls.model import Instance, Routine, Weight
from ggml_nd.calls.node import Node, ggml_op
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.size import exact_divide, product

MOST_NAME_BYTES, KEPT_NAME_BYTES = 63, 54
CHANGED = ".changed"  # marks a weight that differs from the checkpoint's, so that one is never bound in its place


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def shortened(name: str) -> str:
    """The name within ggml's limit of 63 bytes. A longer one becomes its 32-bit FNV-1a hash, a tilde, and its end."""
    data, digest = name.encode(), 2166136261
    if len(data) <= MOST_NAME_BYTES:
        return name
    for byte in data:
        digest = (digest ^ byte) * 16777619 % 2**32
    return f"{digest:08x}~{data[-KEPT_NAME_BYTES:].decode(errors='ignore')}"


def _reads_any_type(node: Node) -> bool:
    """A depthwise convolution could too, but its few weights are sensitive."""
    if node.op == "nd_conv":
        return bool(node.sources[0].ne[0] != product(node.args[0]) or node.sources[1].ne[0] == 1)
    return ggml_op(node) in ("mul_mat", "mul_mat_id", "get_rows")


def _matrices(routine: Routine) -> set[Node]:
    """The weights that may be quantized: those that only products and lookups read, and in whole rows."""
    others = {node.owner for node in routine.roots}
    for node in routine.nodes:
        for place, source in enumerate(node.sources):
            keeps_rows = node.op == "reshape" and exact_divide(node.ne[0], source.ne[0]) is not None
            if not keeps_rows and not (place == 0 and _reads_any_type(node)):
                others.add(source.owner)
    return {node for node in routine.fields if node not in others and node.dtype == F32}


class Weights:
    def __init__(self, root: Instance) -> None:
        self.matrices_of = cache(_matrices)
        self.fields: dict[tuple[Instance, Node], str] = {}  # the name that a module asks for, after its own path
        self.names: dict[Weight, str] = {}  # the names in the file, before they are shortened
        asked: dict[str, Weight] = {}
        paths, exact = defaultdict[Weight, list[str]](list), set[Weight]()
        for instance in root.walk():
            for node, weight in instance.weights.items():
                field, tried = instance.routine.fields[node], set[str]()
                # A module that is called twice may want one weight in two layouts, and the second then gets another
                # name.
                while asked.setdefault(joined(instance.path, own := fresh_name(field, tried)), weight) is not weight:
                    pass
                self.fields[instance, node] = own
                paths[weight].append(joined(instance.path, own))
                exact |= set() if node in self.matrices_of(instance.routine) else {weight}
        for weight, found in paths.items():
            is_free = weight.name is not None and asked.setdefault(weight.name, weight) is weight
            self.names[weight] = weight.name if weight.name and is_free else found[0]
            self.names[weight] += CHANGED * weight.is_changed
        self.matrices = set(paths) - exact
