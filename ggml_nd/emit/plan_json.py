"""Plans as JSON, and back. docs/plans.md describes the format, which every later release must read."""

from __future__ import annotations

import json
from typing import Any

from ggml_nd.emit.axes import traced_calls
from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import Node, in_order, leaf
from ggml_nd.graph.rules import call, reshape
from ggml_nd.graph.tracing import moves_of
from ggml_nd.notation.sizes import parse_size
from ggml_nd.planner.lowering import Rewrite, source_of, traced
from ggml_nd.planner.options import Options
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import DType, dtype_of
from ggml_nd.shapes.moves import Broadcast, Move, Permute, Request, Reshape, Slice, sizes_in
from ggml_nd.shapes.orders import GGML_DIMS, checked_axis, checked_permutation, checked_shape, shape_of
from ggml_nd.shapes.size import Shape, Size, as_int, is_known, names_in, product, render

VERSION = 1
_OPTIONS = ("target", "threads", "view", "native")
_MAX_STEPS = 10_000
Json = dict[str, Any]


def _size(size: Size) -> int | str:
    return size if isinstance(size, int) else render(size)


def _sizes(sizes: Shape) -> list[int | str]:
    return [_size(size) for size in sizes]


def steps_of(rewrite: Rewrite) -> list[Json]:
    steps: list[Json] = []
    for node in in_order([rewrite.result]):
        if node.op == "permute" and node.sources[0].op in ("leaf", "cont"):  # each copy states its own extents
            steps.append({"op": "reshape", "ne": _sizes(node.sources[0].ne)})
        match node.op, node.args:
            case (("reshape" | "repeat"), (ne,)):
                steps.append({"op": node.op, "ne": _sizes(ne)})
            case "permute", (arguments,):
                steps.append({"op": "permute", "axes": list(arguments)})
            case "view", (ne, strides, offset):
                steps.append({"op": "view", "ne": _sizes(ne), "strides": _sizes(strides), "offset": _size(offset)})
            case "nd_permute", (shape, axes):
                steps.append({"op": "nd_permute", "shape": _sizes(shape), "axes": list(axes)})
            case "cont", ():
                steps.append({"op": "cont"})
    return steps


def _move(move: Move) -> Json:
    match move:
        case Reshape(shape, labels):
            return {"op": "reshape", "shape": _sizes(shape)} | ({"labels": list(labels)} if labels else {})
        case Permute(axes):
            return {"op": "permute", "axes": list(axes)}
        case Slice(axis, start, count, step):
            return {"op": "slice", "axis": axis, "start": _size(start), "count": _size(count), "step": _size(step)}
    return {"op": "broadcast", "shape": _sizes(move.shape)}


def to_json(rewrite: Rewrite) -> str:
    request, options = rewrite.request, rewrite.options
    document = {
        "version": VERSION,
        "text": request.text,
        "copies": rewrite.copies,
        "lower_bound": rewrite.lower_bound,
        "dtype": rewrite.dtype.name,
        "options": {key: getattr(options, key) for key in _OPTIONS},
        "shape": _sizes(request.shape),
        "out_shape": _sizes(request.out_shape),
        "in_ne": _sizes(rewrite.source.ne),
        "steps": steps_of(rewrite),
        "moves": [_move(move) for move in request.moves],
        "names": list(request.names),
        "conditions": [[_size(c.left), c.relation, _size(c.right)] for c in request.conditions],
        "any_shape": request.any_shape,
        "inferred": request.inferred,
        "notes": list(request.notes),
    }

    def text(key: str, value: Any) -> str:
        if key in ("steps", "moves") and value:
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f'  "{key}": {text(key, value)}' for key, value in document.items()) + "\n}\n"


def _read_size(value: Any) -> Size:
    return parse_size(value) if isinstance(value, str) else as_int(value, "a size")


def _read_shape(values: Any, length: int | None = None) -> Shape:
    if not isinstance(values, list) or length not in (None, len(values)):
        raise GgmlNdError(f"expected a list of {length or 'some'} sizes, not {values!r}")
    return checked_shape(map(_read_size, values))


def _read_move(entry: Json, shape: Shape) -> Move:
    if entry["op"] == "permute":
        return Permute(checked_permutation(entry["axes"], shape))
    if entry["op"] == "slice":
        return Slice(
            checked_axis(entry["axis"], shape), *(_read_size(entry[key]) for key in ("start", "count", "step"))
        )
    if entry["op"] == "broadcast":
        return Broadcast(_read_shape(entry["shape"], len(shape)))
    after = _read_shape(entry["shape"])
    if entry["op"] != "reshape" or (is_known((*shape, *after)) and product(shape) != product(after)):
        raise GgmlNdError(f"the move {entry} does not fit shape {shape}")
    return Reshape(after, tuple(map(str, entry.get("labels", ()))))


def _read_request(document: Json) -> Request:
    shape = _read_shape(document["shape"])
    moves: tuple[Move, ...] = ()
    for entry in document["moves"]:
        moves += (_read_move(entry, Request("", shape, moves).out_shape),)
    conditions = tuple(
        Condition(_read_size(left), "<=" if relation == "<=" else "==", _read_size(right))
        for left, relation, right in document["conditions"]
    )
    sides = [side for condition in conditions for side in (condition.left, condition.right)]
    used = names_in([*shape, *sizes_in(moves), *sides])
    names = tuple(dict.fromkeys(name for name in (*document["names"], *used) if name in used))
    extras = bool(document["any_shape"]), str(document["inferred"]), tuple(map(str, document["notes"]))
    return Request(str(document["text"]), shape, moves, names, conditions, *extras)


def _read_steps(steps: list[Json], x: Node) -> Node:
    for step in steps:
        match step["op"]:
            case "reshape":
                x = reshape(x, _read_shape(step["ne"], GGML_DIMS))
            case "repeat":
                x = call("repeat", [x], _read_shape(step["ne"], GGML_DIMS))
            case "permute":
                x = call("permute", [x], tuple(as_int(axis, "an axis") for axis in step["axes"]))
            case "view":
                strides = tuple(map(_read_size, step["strides"][: GGML_DIMS - 1]))
                x = call("view", [x], _read_shape(step["ne"], GGML_DIMS), strides, _read_size(step["offset"]))
            case "nd_permute":
                shape = _read_shape(step["shape"])
                x = call("nd_permute", [x], shape, checked_permutation(step["axes"], shape))
            case "cont":
                x = call("cont", [x])
            case unknown:
                raise GgmlNdError(f"unknown step {unknown!r}")
    return x


def _request_of_steps(steps: list[Json], dtype: DType) -> Request:
    """For a document that holds nothing but steps."""
    ne = _read_shape(steps[0]["ne"], GGML_DIMS)
    moves = tuple(move for node in in_order([_read_steps(steps, leaf(dtype, ne))]) for move in moves_of(node) or ())
    return Request("a stored plan", shape_of(ne), moves, tuple(names_in([*ne, *sizes_in(moves)])))


def _check_agreement(rewrite: Rewrite) -> None:
    request, result = rewrite.request, rewrite.result
    wanted, done = traced(request), traced_calls(request, result)
    count = product(request.out_shape)
    if (
        request.is_permutation
        and 0 not in request.shape
        and wanted
        and (done is None or wanted.factors != done[result].factors)
    ):
        raise GgmlNdError("its steps do not perform its moves")
    if is_known([count, result.count]) and count != result.count:
        raise GgmlNdError("its steps do not give the shape of its moves")


def from_json(text: str | bytes) -> Rewrite:
    try:
        document = json.loads(text.removeprefix("\N{BYTE ORDER MARK}") if isinstance(text, str) else text)
        if document["version"] != VERSION:
            raise GgmlNdError(f"it has version {document['version']!r}, and this ggml-nd reads version {VERSION}")
        steps, dtype = document["steps"], dtype_of(document.get("dtype", "f32"))
        if max(len(steps), len(document.get("moves", ()))) > _MAX_STEPS:
            raise GgmlNdError(f"it has more than {_MAX_STEPS:,} steps")
        request = _read_request(document) if "moves" in document else _request_of_steps(steps, dtype)
        source = source_of(request, dtype)
        options = {key: value for key, value in document.get("options", {}).items() if key in _OPTIONS}
        rewrite = Rewrite(request, Options(**options), source, _read_steps(steps, source))
        _check_agreement(rewrite)
    except KeyError as error:
        raise GgmlNdError(f"cannot read this plan: the key {error} is missing") from None
    except (GgmlNdError, ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise GgmlNdError(f"cannot read this plan: {error}") from None
    return rewrite
