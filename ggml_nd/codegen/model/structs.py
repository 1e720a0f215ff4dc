"""One struct for each class of module, with a member for all that any module of the class has."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ggml_nd.calls.model import Instance, Weight
from ggml_nd.calls.node import Node
from ggml_nd.codegen.model.weights import Weights
from ggml_nd.codegen.names import numbered
from ggml_nd.shapes.dtypes import DType
from ggml_nd.traversal import postorder


def snake_case(name: str) -> str:
    name = re.sub(r"(?<=\d)D(?![a-z])", "d", name).replace("ViT", "Vit").replace("NeXt", "Next")
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Za-z][A-Z])(?=[A-Z][a-z])", "_", name).lower().strip("_")


class Label(NamedTuple):
    """A child's path from its parent. For an array, the item's number stands between `before` and `after`."""

    before: str
    after: str = ""
    first: int | None = None  # the number of the first item, if the child is an array
    is_absolute: bool = False
    is_repeated: bool = False  # whether the array holds several calls of one module


@dataclass(eq=False)
class Child:
    name: str
    label: Label
    struct: Struct
    items: dict[Instance, list[Instance]] = field(default_factory=dict)


@dataclass(eq=False)
class WeightMember:
    name: str
    label: str
    dtype: DType | None  # None if the weight may have any float or quantized type
    weights: dict[Instance, Weight] = field(default_factory=dict)


@dataclass(eq=False)
class Setting:
    name: str
    role: str
    c_type: str
    values: dict[Instance, Any]


@dataclass(eq=False)
class Struct:
    kind: str
    instances: list[Instance] = field(default_factory=list)
    tensors: dict[tuple[str, DType | None], WeightMember] = field(default_factory=dict)
    children: dict[tuple[Label, Struct, int], Child] = field(default_factory=dict)
    settings: list[Setting] = field(default_factory=list)
    taken: set[str] = field(default_factory=lambda: {"name", "error"})
    name: str = ""

    def setting(self, role: str, c_type: str, values: Mapping[Instance, Any]) -> Setting:
        """A member that holds these values.

        An existing one of this role is reused if it agrees on every module that both cover.
        """
        for known in self.settings:
            agrees = all(known.values.get(instance, value) == value for instance, value in values.items())
            if (known.role, known.c_type) == (role, c_type) and agrees:
                known.values |= values
                return known
        self.settings.append(Setting(numbered(role, self.taken), role, c_type, dict(values)))
        return self.settings[-1]


def _with_members(structs: Iterable[Struct]) -> list[Struct]:
    """These structs and all that they contain, each after its members, as C must declare them."""
    return postorder(structs, lambda struct: [child.struct for child in struct.children.values()])


class Structs:
    def __init__(self, root: Instance, weights: Weights) -> None:
        self.of: dict[Instance, Struct] = {}
        # Each module's member in its parent's struct, and its index in that.
        self.slots: dict[Instance, tuple[Child, int]] = {}
        self.tensors: dict[tuple[Instance, Node], WeightMember] = {}
        by_kind = defaultdict[str, list[Struct]](list)
        for instance in root.walk():
            inside = set(_with_members(self.of[child] for child in instance.children.values()))
            known = by_kind[instance.routine.kind or f"entry {instance.alias}"]
            if (struct := next((struct for struct in known if struct not in inside), None)) is None:
                known.append(struct := Struct(instance.routine.kind or instance.alias))
            self.of[instance] = struct
            struct.instances.append(instance)
            for node, weight in instance.weights.items():
                label = weights.fields[instance, node]
                key = (label, None if node in weights.matrices_of(instance.routine) else node.dtype)
                if key not in struct.tensors:
                    struct.tensors[key] = WeightMember(numbered(label, struct.taken), *key)
                struct.tensors[key].weights[instance] = weight
                self.tensors[instance, node] = struct.tensors[key]
            self._add_children(instance, struct)
        self.ordered = _with_members([self.of[root]])

    def _add_children(self, parent: Instance, struct: Struct) -> None:
        repeats = Counter[Label]()
        for label, items in self._grouped(parent):
            key = (label, self.of[items[0]], repeats[label])
            repeats[label] += 1
            if key not in struct.children:
                words = "_".join(filter(None, (label.before, label.after)))
                name = items[0].alias or (f"layer_{words}" if words[:1].isdigit() else words or "layers")
                if name in struct.taken and name[-1].isdigit():  # a list whose items differ between modules
                    name = snake_case(key[1].kind)
                struct.children[key] = Child(numbered(name, struct.taken), label, key[1])
            struct.children[key].items[parent] = items
            self.slots |= {item: (struct.children[key], index) for index, item in enumerate(items)}

    def _grouped(self, parent: Instance) -> list[tuple[Label, list[Instance]]]:
        """Groups the children into members.

        Consecutive list items of one class form an array, and so do repeated calls of one module.
        """
        prefix, found = f"{parent.path}." if parent.path else "", {}
        lists = defaultdict[tuple[str, str], dict[int, Instance]](dict)
        calls = defaultdict[tuple[str, Struct], list[Instance]](list)
        for child in parent.children.values():
            calls[child.path, self.of[child]].append(child)
        for child in parent.children.values():
            label = Label(child.path.removeprefix(prefix), is_absolute=not child.path.startswith(prefix))
            if len(same := calls[child.path, self.of[child]]) > 1:
                found[same[0]] = (label._replace(first=0, is_repeated=True), same)
                continue
            found[child] = (label, [child])
            match = re.fullmatch(r"(?:(.*?)\.)??(0|[1-9][0-9]*)(?:\.(.*))?", label.before)
            if match and not label.is_absolute and not child.alias:
                lists[match[1] or "", match[3] or ""].setdefault(int(match[2]), child)
        for (before, after), items in lists.items():
            marked = [((place - at, self.of[items[place]]), place) for at, place in enumerate(sorted(items))]
            for _, run in itertools.groupby(marked, lambda pair: pair[0]):
                places = [place for _, place in run]
                if len(places) > 1 or list(items) == [0]:
                    found[items[places[0]]] = (Label(before, after, places[0]), [items[place] for place in places])
                    for place in places[1:]:
                        del found[items[place]]
        return list(found.values())
