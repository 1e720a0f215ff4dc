"""Plans as JSON, and back. docs/plans.md describes the format, which every later release must read."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, get_args

from ggml_nd.calls.arguments import sizes_used
from ggml_nd.calls.builders import call, reshape
from ggml_nd.calls.concat_copies import BY_CONCAT, is_concat_copy
from ggml_nd.calls.node import Node, in_order, leaf
from ggml_nd.calls.tracing import moves_of
from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.sizes import NAME, parse_size
from ggml_nd.planner.json_values import list_of, parse, shown, typed, with_keys
from ggml_nd.planner.options import Options
from ggml_nd.planner.rewrite import Rewrite, source_of, traced, traced_calls
from ggml_nd.shapes.conditions import Condition, Relation, sides_of
from ggml_nd.shapes.dtypes import DType, dtype_of
from ggml_nd.shapes.moves import Broadcast, Move, Permute, Request, Reshape, Slice, shape_after, sizes_in
from ggml_nd.shapes.orders import GGML_DIMS, checked_axis, checked_permutation, checked_shape, shape_of
from ggml_nd.shapes.size import MAX_SIZE, Quotient, Shape, Size, atoms_in, names_in, render, signed_names, terms_of

VERSIONS = (1, 2)
_OPTIONS: dict[str, type] = {"target": str, "threads": int, "view": bool, "native": bool, "ggml": str}
_REQUEST_KEYS = ("text", "shape", "moves", "names", "conditions", "any_shape", "inferred", "notes")
_OTHER_KEYS = ("dtype", "options", "copies", "lower_bound", "out_shape", "in_ne")
_MOVE_KEYS = {
    "reshape": ["shape"],
    "permute": ["axes"],
    "slice": ["axis", "start", "count", "step"],
    "broadcast": ["shape"],
}
_STEP_KEYS = {
    "reshape": ["ne"],
    "permute": ["axes"],
    "cont": [],
    "concat": [],
    "view": ["ne", "strides", "offset"],
    "repeat": ["ne"],
    "nd_permute": ["shape", "axes"],
}
_MAX_STEPS = 10_000
Json = dict[str, Any]


def _size(size: Size) -> int | str:
    return size if isinstance(size, int) else render(size, {name: f"signed({name})" for name in signed_names([size])})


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
            case "cont", _:
                steps.append({"op": "concat" if is_concat_copy(node) else "cont"})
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


def _version(rewrite: Rewrite) -> int:
    """The oldest that holds the plan, so that older releases read what they can."""
    request, calls = rewrite.request, in_order([rewrite.result])
    sizes = [*request.shape, *sizes_in(request.moves), *sides_of(request.conditions)]
    sizes += [size for node in calls for size in sizes_used(node)]
    has_new_sizes = not all(isinstance(atom, str | Quotient) for atom in atoms_in(sizes))
    has_new_relations = any(condition.relation not in ("==", "<=") for condition in request.conditions)
    return 2 if rewrite.options.ggml or any(map(is_concat_copy, calls)) or has_new_sizes or has_new_relations else 1


def to_json(rewrite: Rewrite) -> str:
    request, stored = rewrite.request, vars(rewrite.options) | {"target": rewrite.options.target.name}
    document = {
        "version": _version(rewrite),
        "text": request.text,
        "copies": rewrite.copies,
        "lower_bound": rewrite.lower_bound,
        "dtype": rewrite.dtype.name,
        "options": {key: value for key in _OPTIONS if (value := stored[key]) != ""},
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


def _read_size(value: Any, what: str) -> Size:
    size = parse_size(value) if isinstance(value, str) else typed(value, int, what)
    if any(abs(count) > MAX_SIZE for count in terms_of(size).values()):
        raise GgmlNdError(f"{what} overflows ggml's 64-bit sizes: {shown(value)}")
    return size


def _read_sizes(entry: Json, key: str) -> Shape:
    return tuple(_read_size(value, f"each size in {key}") for value in typed(entry[key], list, key))


def _read_shape(entry: Json, key: str, length: int | None = None) -> Shape:
    shape = checked_shape(_read_sizes(entry, key))
    if length not in (None, len(shape)):
        raise GgmlNdError(f"{key} must have {length} sizes, not {shown(entry[key])}")
    return shape


def _op_of(entry: Json, what: str, keys: dict[str, list[str]]) -> str:
    op = typed(entry.get("op"), str, f"the op of a {what}")
    if op not in keys:
        raise GgmlNdError(f"unknown {what} {shown(op)}; the {what}s are {', '.join(keys)}")
    with_keys(entry, f"a {op} {what}", ["op", *keys[op]], ["labels"] if (op, what) == ("reshape", "move") else [])
    return op


def _read_move(entry: Json, shape: Shape) -> Move:
    match _op_of(entry, "move", _MOVE_KEYS):
        case "permute":
            return Permute(checked_permutation(list_of(entry["axes"], int, "axes"), shape))
        case "slice":
            start, count, step = (_read_size(entry[key], key) for key in ("start", "count", "step"))
            return Slice(checked_axis(typed(entry["axis"], int, "axis"), shape), start, count, step)
        case "broadcast":
            return Broadcast(_read_shape(entry, "shape", len(shape)))
    after, labels = _read_shape(entry, "shape"), list_of(entry.get("labels", []), str, "labels")
    if labels and (len(labels) != len(after) or not all(re.fullmatch(r"\w*", label) for label in labels)):
        raise GgmlNdError(f'labels must have a name or "" for each axis of {after}, not {shown(labels)}')
    return Reshape(after, labels)


def _read_condition(entry: list[Any]) -> Condition:
    if len(entry) != 3 or entry[1] not in get_args(Relation):
        raise GgmlNdError(f"a condition must be [left, one of {shown(get_args(Relation))}, right], not {shown(entry)}")
    condition = Condition(
        _read_size(entry[0], "a condition's side"), entry[1], _read_size(entry[2], "a condition's side")
    )
    if not names_in(sides_of([condition])) and not condition.truth():
        raise GgmlNdError(f"the condition {shown(entry)} can never hold")
    return condition


def _read_request(document: Json) -> Request:
    shape = current = _read_shape(document, "shape")
    moves: list[Move] = []
    for entry in _entries(document, "moves", dict):
        moves.append(_read_move(entry, current))
        current = checked_shape(shape_after(moves[-1], current))
    conditions = tuple(map(_read_condition, _entries(document, "conditions", list)))
    used, names = names_in([*shape, *sizes_in(moves), *sides_of(conditions)]), _entries(document, "names", str)
    if len(set(names)) < len(names) or set(used) - set(names) or not all(re.fullmatch(NAME, name) for name in names):
        raise GgmlNdError(f"names must list each of the open sizes {shown(used)} once, not be {shown(names)}")
    any_shape, inferred = typed(document["any_shape"], bool, "any_shape"), typed(document["inferred"], str, "inferred")
    if inferred and not (any_shape and inferred in names_in(shape)):
        raise GgmlNdError(f'inferred must be "" or, with any_shape, a name in shape, not {shown(inferred)}')
    text, notes = typed(document["text"], str, "text"), _entries(document, "notes", str)
    return Request(
        text, shape, tuple(moves), tuple(n for n in names if n in used), conditions, any_shape, inferred, notes
    )


def _entries(document: Json, key: str, kind: type) -> tuple[Any, ...]:
    entries: tuple[Any, ...] = list_of(document[key], kind, key)
    if len(entries) > _MAX_STEPS:
        raise GgmlNdError(f"it has more than {_MAX_STEPS:,} {key}")
    return entries


def _read_step(step: Json, x: Node) -> Node:
    match op := _op_of(step, "step", _STEP_KEYS):
        case "reshape":
            return reshape(x, _read_shape(step, "ne", GGML_DIMS))
        case "repeat":
            return call(op, [x], _read_shape(step, "ne", GGML_DIMS))
        case "permute":
            return call(op, [x], list_of(step["axes"], int, "axes"))
        case "view":
            ne, strides = _read_shape(step, "ne", GGML_DIMS), _read_sizes(step, "strides")
            if len(strides) >= GGML_DIMS or any(size != 1 for size in ne[len(strides) + 1 :]):
                raise GgmlNdError(
                    f"a view with ne = {list(ne)} needs a stride for each dim that it uses after the first"
                )
            return call(op, [x], ne, strides, _read_size(step["offset"], "offset"))
        case "concat":
            return call("cont", [x], BY_CONCAT)
        case "nd_permute":
            shape = _read_shape(step, "shape")
            return call(op, [x], shape, checked_permutation(list_of(step["axes"], int, "axes"), shape))
    return call(op, [x])


def _read_steps(steps: Sequence[Json], x: Node) -> Node:
    for step in steps:
        x = _read_step(step, x)
    return x


def _request_of_steps(steps: Sequence[Json], dtype: DType) -> Request:
    """For a document that holds nothing but steps."""
    if not steps or "ne" not in steps[0]:
        raise GgmlNdError("without moves, its first step must be a reshape that gives the input's ne")
    ne = _read_shape(steps[0], "ne", GGML_DIMS)
    moves = tuple(move for node in in_order([_read_steps(steps, leaf(dtype, ne))]) for move in moves_of(node) or ())
    return Request("a stored plan", shape_of(ne), moves, tuple(names_in([*ne, *sizes_in(moves)])))


def _read_options(document: Json, result: Node) -> Options:
    """An option that is left out is what the steps need."""
    calls = in_order([result])
    needed: Json = {"view": not result.is_contiguous, "native": any(node.traits.is_one_pass for node in calls)}
    if any(map(is_concat_copy, calls)):
        needed |= {"target": "cpu", "ggml": "1.0"}
    given = with_keys(document.get("options", {}), "options", (), _OPTIONS)
    options = Options.given(**needed | {key: typed(value, _OPTIONS[key], key) for key, value in given.items()})
    if needed["view"] and not options.view:
        raise GgmlNdError("its steps end in a strided view, but view is false")
    if needed["native"] and not options.native:
        raise GgmlNdError("its steps use the one-pass operator, but native is false")
    if "ggml" in needed and not options.may_concat:
        raise GgmlNdError('its steps copy by ggml_concat, which needs the target "cpu" and ggml "1.0"')
    return options


def _check_steps(rewrite: Rewrite) -> None:
    request, result = rewrite.request, rewrite.result
    for name in names_in(size for node in in_order([result]) for size in sizes_used(node)):
        if name not in request.names:
            raise GgmlNdError(f"its steps use the size {name}, which its moves do not")
    if request.is_permutation and 0 not in request.shape and (wanted := traced(request)):
        done = traced_calls(request, result)
        if done is None or wanted.factors != done[result].factors:
            raise GgmlNdError("its steps do not perform its moves")


def _check_claims(document: Json, rewrite: Rewrite) -> None:
    """The keys that only repeat what follows from the others."""
    request = rewrite.request
    for key in ("copies", "lower_bound"):  # counted anew, so that whoever tunes the steps by hand need not
        if typed(document.get(key, 0), int, key) < 0:
            raise GgmlNdError(f"{key} is negative")
    for key, sizes in {"out_shape": request.out_shape, "in_ne": rewrite.source.ne}.items():
        if key in document and _read_sizes(document, key) != sizes:
            raise GgmlNdError(f"it says that {key} is {shown(document[key])}, but it is {shown(_sizes(sizes))}")
    if document["version"] < _version(rewrite):
        raise GgmlNdError(f"it says version {document['version']}, but holds what only version {_version(rewrite)} has")


def from_json(text: str | bytes) -> Rewrite:
    """The calls are valid, and proven right for a permutation. For other rewrites, oracles/positions.py tests them."""
    document = typed(parse(text), dict, "a plan")
    if "version" in document and typed(document["version"], int, "version") not in VERSIONS:
        raise GgmlNdError(f"it has version {shown(document['version'])}, and this ggml-nd reads 1 to {VERSIONS[-1]}")
    has_request = any(key in document for key in _REQUEST_KEYS)
    with_keys(document, "the plan", ["version", "steps", *(_REQUEST_KEYS if has_request else ())], _OTHER_KEYS)
    steps, dtype = _entries(document, "steps", dict), dtype_of(typed(document.get("dtype", "f32"), str, "dtype"))
    request = _read_request(document) if has_request else _request_of_steps(steps, dtype)
    source = source_of(request, dtype)
    result = _read_steps(steps, source)
    rewrite = Rewrite(request, _read_options(document, result), source, result)
    _check_steps(rewrite)
    _check_claims(document, rewrite)
    return rewrite
