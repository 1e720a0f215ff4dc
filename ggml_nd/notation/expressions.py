"""The values of pasted Python expressions: sizes, tuples of them, and tensors that remember their moves."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ggml_nd.errors import GgmlNdError, SourceError
from ggml_nd.notation.operations import ALIASES, NUMPY_ALIASES, OPERATIONS, PIXEL_PATTERNS, einsum_pattern, positional
from ggml_nd.notation.pattern import Pattern, check_names, for_rank, parse_pattern, pattern_moves
from ggml_nd.notation.python_source import PythonSource
from ggml_nd.notation.sizes import arithmetic
from ggml_nd.notation.unknowns import ShapeOf, Unknown, Unknowns
from ggml_nd.shapes.movable import Trace
from ggml_nd.shapes.moves import Slice
from ggml_nd.shapes.orders import MAX_AXES, checked_axis, checked_shape
from ggml_nd.shapes.size import Size, as_int, as_size, is_negative, numbers, product

_NUMPY = ("np", "numpy", "jnp")
_LIBRARIES = (*_NUMPY, "torch", "F", "nn", "einops", "math")
_OF_PATTERNS = ("rearrange", "repeat", "einsum")
_OPAQUE_SIZES = ("int", "round", "max", "min", "sqrt", "isqrt", "ceil", "floor")
_MAX_MOVES = 1000


@dataclass(frozen=True)
class Tracked:
    origin: Unknown
    trace: Trace


def _callee(call: ast.Call) -> tuple[str, str | None]:
    """The function's name, and its library: "" for a bare name, None for a method."""
    function = call.func.func if isinstance(call.func, ast.Call) else call.func  # nn.PixelShuffle(2)(x)
    if not isinstance(function, ast.Attribute):
        return getattr(function, "id", ""), ""
    root = function.value
    while isinstance(root, ast.Attribute):
        root = root.value
    return function.attr, root.id if isinstance(root, ast.Name) and root.id in _LIBRARIES else None


def tensor_operand(node: ast.expr) -> ast.expr | None:
    """The expression whose data this one moves, as far as syntax tells."""
    if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in ("T", "mT")):
        return node.value
    if not isinstance(node, ast.Call):
        return None
    name, library = _callee(node)
    if ALIASES.get(name, name) not in (*OPERATIONS, *_OF_PATTERNS):
        return None
    if library is None:
        return getattr(node.func, "value", None)
    operands = [*node.args, *(keyword.value for keyword in node.keywords)][name == "einsum" :]
    return operands[0] if operands else None


def _adds_unit_axes(node: ast.expr) -> bool:
    if isinstance(node, ast.Subscript):
        return all(ast.unparse(item) in ("None", ":", "...") for item in getattr(node.slice, "elts", [node.slice]))
    return isinstance(node, ast.Call) and _callee(node) in (("unsqueeze", None), ("squeeze", None))


class Evaluator:
    def __init__(self, source: PythonSource, unknowns: Unknowns) -> None:
        self.variables: dict[str, Any] = {}
        self.notes: list[str] = []
        self._source, self._unknowns = source, unknowns
        self._results: dict[ast.expr, Unknown] = {}

    @contextmanager
    def located(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        try:
            yield
        except SourceError:
            raise
        except GgmlNdError as error:
            raise self._source.error(str(error), node) from None

    def unknown_at(self, node: ast.expr) -> Unknown:
        text = ast.unparse(node)
        if not isinstance(node, ast.Call):
            return self._unknowns.named(text, text.rpartition(".")[2])
        if node not in self._results:  # by node, not by text: its arguments may change
            self._results[node] = self._unknowns.new(text, "x")
        return self._results[node]

    def value(self, node: ast.expr, target: ast.expr | None = None) -> Any:
        """`target` is what the value will be assigned to, whose name a new size then takes."""
        with self.located(node):
            return self._value(node, target)

    def _value(self, node: ast.expr, target: ast.expr | None) -> Any:
        name = target.id if isinstance(target, ast.Name) else ""
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name() | ast.Attribute() if ast.unparse(node) in self.variables:
                return self.variables[ast.unparse(node)]
            case ast.Name():
                return self.unknown_at(node)
            case ast.Attribute(owner, attribute):
                return self._attribute(self.value(owner), attribute)
            case ast.Tuple(items) | ast.List(items):
                targets = getattr(target, "elts", [])
                if len(targets) == len(items) and not any(isinstance(item, ast.Starred) for item in items):
                    return tuple(map(self.value, items, targets))
                return self._spread(items)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._size(self.value(operand))
            case ast.BinOp(left, op, right):
                return self._binary(self.value(left), op, self.value(right))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self._size(self.value(part)) for part in (lower, upper, step)))
            case ast.Subscript(owner, index) if not isinstance(index, ast.List):  # a list would gather
                return self.item(self.value(owner), self.value(index), name)
            case ast.Call():
                return self._call(node, name)
        raise GgmlNdError("this kind of expression is not supported; only sizes and calls that move data are")

    def _spread(self, items: list[ast.expr]) -> tuple[Any, ...]:
        values: list[Any] = []
        for item in items:
            with self.located(item):
                values += self._starred(item.value) if isinstance(item, ast.Starred) else [self.value(item)]
        return _within_limit(tuple(values))

    def _starred(self, node: ast.expr) -> tuple[Any, ...]:
        match node:
            case ast.Subscript(owner, ast.Slice(None, ast.Constant(int(count)), None)) if count <= MAX_AXES:
                if isinstance(sizes := self.value(owner), Unknown) and sizes.trace is None:  # *self.factors[:2]
                    return tuple(self.item(sizes, index) for index in range(count))
        return self._tuple(self.value(node))

    def _tuple(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, ShapeOf):
            start, stop = value.part.start or 0, value.part.stop
            if value.tensor.trace is not None:
                return value.tensor.trace.shape[value.part]
            if (start < 0) != (stop is None or stop < 0):
                raise self._unknowns.needs_shape(value.tensor)
            return tuple(self._unknowns.extent(value.tensor, axis) for axis in range(start, stop or 0)[:MAX_AXES])
        if not isinstance(value, tuple):
            raise GgmlNdError("how many sizes this holds is not known; write them out one by one")
        return value

    def _size(self, value: Any) -> Size:
        if isinstance(value, Tracked) or (isinstance(value, Unknown) and value.trace is not None):
            raise GgmlNdError("this computes with a tensor; only calls that move data are supported")
        if isinstance(value, Unknown) and (
            (value.text.split(".")[0] in _LIBRARIES and "." in value.text) or "dtype" in value.text
        ):
            raise GgmlNdError(f"{value.text} is no size; changing a tensor's type is not supported")
        if isinstance(value, Unknown) and value.text.endswith("shape"):
            raise GgmlNdError(f"how many sizes {value.text} holds is not known; write them out one by one")
        return self._unknowns.size(value) if isinstance(value, Unknown) else as_size(value)

    def _plain(self, value: Any) -> Any:
        """An argument, with sizes in place of unknown names."""
        if isinstance(value, tuple | ShapeOf):
            return tuple(map(self._plain, self._tuple(value)))
        return self._size(value) if isinstance(value, Unknown | Tracked) else value

    def _binary(self, a: Any, op: ast.operator, b: Any) -> Any:
        if isinstance(op, ast.Add) and isinstance(a, tuple | ShapeOf):
            return _within_limit(self._tuple(a) + self._tuple(b))
        if isinstance(op, ast.Mult) and isinstance(a, tuple):
            return _within_limit(a * min(as_int(b, "the count"), MAX_AXES + 1))
        return arithmetic(op, self._size(a), self._size(b))

    def _shape(self, tensor: Any) -> tuple[Size, ...] | ShapeOf:
        if isinstance(tensor, Unknown) and tensor.trace is None:
            return ShapeOf(tensor, slice(None))
        return self._tracked(tensor).trace.shape

    def _tracked(self, tensor: Any) -> Tracked:
        if isinstance(tensor, Unknown):
            if tensor.trace is None:
                raise self._unknowns.needs_shape(tensor)
            return Tracked(tensor, tensor.trace)
        if not isinstance(tensor, Tracked):
            raise GgmlNdError("this needs a tensor")
        if len(tensor.trace.moves) > _MAX_MOVES:
            raise GgmlNdError(f"pasted code may move a tensor at most {_MAX_MOVES} times")
        return tensor

    def _attribute(self, owner: Any, name: str) -> Any:
        if name == "shape":
            return self._shape(owner)
        if name == "ndim":
            return self._tracked(owner).trace.ndim
        if name in ("T", "mT"):
            tensor = self._tracked(owner)
            return Tracked(tensor.origin, getattr(tensor.trace, name))
        if not isinstance(owner, Unknown):
            raise GgmlNdError(f".{name} is not supported")
        return self._unknowns.named(f"{owner.text}.{name}", name)

    def item(self, owner: Any, index: Any, target: str = "") -> Any:
        if isinstance(owner, ShapeOf) and owner.part == slice(None) and owner.tensor.trace is None:
            if isinstance(index, slice) and index.step is None:
                ends = (end and as_int(end, "an index") for end in (index.start, index.stop))
                return ShapeOf(owner.tensor, slice(*ends))
            return self._unknowns.extent(owner.tensor, as_int(index, "an index"), target)
        if isinstance(owner, tuple | ShapeOf):
            values = self._tuple(owner)
            if isinstance(index, slice):
                ends = (end and as_int(end, "an index") for end in (index.start, index.stop, index.step or None))
                return values[slice(*ends)]
            return values[checked_axis(self._plain(index), values)]
        if isinstance(owner, Unknown) and owner.trace is None and isinstance(index, int | str):
            name = f"{owner.name}_{index}" if isinstance(index, int) else index
            return self._unknowns.named(f"{owner.text}[{index!r}]", name)
        tensor = self._tracked(owner)
        trace = tensor.trace[self._plain(index)]
        if any(isinstance(move, Slice) and is_negative(move.step) for move in trace.moves):
            raise GgmlNdError("a negative step is not supported, as ggml has no negative strides")
        return Tracked(tensor.origin, trace)

    def _call(self, node: ast.Call, target: str) -> Any:
        name, library = _callee(node)
        if library in ("", "math") and name in _OPAQUE_SIZES:
            return self._opaque_size(node, name, target)
        owner = self._owner(node.func.value, name) if library is None and isinstance(node.func, ast.Attribute) else None
        arguments = list(self._spread(node.args + (node.func.args if isinstance(node.func, ast.Call) else [])))
        if any(keyword.arg is None for keyword in node.keywords):
            raise GgmlNdError("** is not supported; write the arguments out")
        keywords = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        if isinstance(owner, Unknown) and owner.text == "self":
            if any(isinstance(argument, Tracked) for argument in (*arguments, *keywords.values())):
                raise GgmlNdError(f"self.{name} may do anything; paste the lines before it or those after it")
            return self.unknown_at(node)
        if name == "Rearrange":  # the layer, applied or not
            layer = node.func if isinstance(node.func, ast.Call) else node
            keywords = {str(keyword.arg): self.value(keyword.value) for keyword in layer.keywords}
            name, arguments = "rearrange", [*[self._unknowns.named("x", "x")] * (layer is node), *arguments]
        if library is not None and name in _OF_PATTERNS and (name != "repeat" or library in ("", "einops")):
            return self._pattern_call(name, arguments, keywords)
        if library is not None:
            tensors = [keywords.pop(keyword) for keyword in ("input", "a") if keyword in keywords]
            owner, *arguments = [*tensors, *arguments] or [None]

        match name, [*arguments, *keywords.values()]:
            case "size", []:
                return self._shape(owner)
            case "size", [axis]:
                return self.item(self._shape(owner), axis, target)
            case "len", []:
                return len(owner) if isinstance(owner, tuple) else self.item(self._shape(owner), 0, target)
            case "dim", []:
                return self._attribute(owner, "ndim")
            case "numel", []:
                return product(self._tuple(self._shape(owner)))
            case "prod", [] if isinstance(owner, tuple | ShapeOf):
                return product(map(self._size, self._tuple(owner)))
            case "range", [] | [_] if library == "":
                return _within_limit(tuple(range(*numbers(self._plain((owner, *arguments))))[: MAX_AXES + 1]))
            case (("tuple" | "list" | "Size"), []) if isinstance(owner, tuple | ShapeOf):
                return owner
            case (("view_as" | "reshape_as"), [other]):
                name, arguments, keywords = "reshape", [self._shape(other)], {}
        name = ALIASES.get(name, NUMPY_ALIASES.get(name, name) if library in _NUMPY else name)
        if name not in OPERATIONS:
            raise GgmlNdError(f"{name or 'this call'} is not supported; docs/explain.md lists the calls that are")
        arguments, keywords = positional(name, arguments, keywords)
        return self._move(name, owner, self._plain(tuple(arguments)), keywords)

    def _owner(self, node: ast.expr, method: str) -> Any:
        """Before a reshape, axes of size 1 do not matter, which spares knowing the rank."""
        if ALIASES.get(method, method) == "reshape" and _adds_unit_axes(node):
            inner = tensor_operand(node)
            if isinstance(inner, ast.Name) and isinstance(tensor := self.value(inner), Unknown) and not tensor.trace:
                return tensor
        return self.value(node)

    def _opaque_size(self, node: ast.Call, function: str, target: str) -> Size:
        if function == "int" and len(node.args) == 1:
            inner = node.args[0]
            if isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.Div):
                inner = ast.copy_location(ast.BinOp(inner.left, ast.FloorDiv(), inner.right), inner)
            if not any(isinstance(n, ast.Div) or isinstance(getattr(n, "value", 0), float) for n in ast.walk(inner)):
                return self._size(self.value(inner))
        unknown = self._unknowns.named(ast.unparse(node), "n")
        if unknown.size is None:
            self.notes.append(f"{self._unknowns.size(unknown, target)} stands for {unknown.text}")
        return self._unknowns.size(unknown)

    def _move(self, name: str, tensor: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        if name in PIXEL_PATTERNS:
            if len(arguments) != 1:
                raise GgmlNdError(f"{name} takes a tensor and one factor")
            factor = checked_shape(arguments)[0]
            return self._by_pattern(parse_pattern(PIXEL_PATTERNS[name]), tensor, {"r1": factor, "r2": factor})
        if isinstance(tensor, Unknown) and tensor.trace is None:
            flat = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple) else arguments
            if name == "contiguous":
                return tensor
            if name == "reshape":
                return Tracked(tensor, self._unknowns.reshaped(tensor, tuple(map(as_size, flat))))
            if name == "t":
                self._unknowns.settle(tensor, ["", ""])
            elif flat and (name == "permute" or (name == "transpose" and len(arguments) != 2)):
                self._unknowns.settle(tensor, [""] * len(flat))
        tracked = self._tracked(tensor)
        try:
            result = OPERATIONS[name][0](tracked.trace, *arguments, **keywords)
        except TypeError:
            raise GgmlNdError(f"these arguments do not fit {name}") from None
        if isinstance(result, tuple):
            return tuple(Tracked(tracked.origin, part) for part in result)
        return Tracked(tracked.origin, result)

    def _pattern_call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Tracked:
        arguments += [keywords.pop(keyword) for keyword in ("tensor", "pattern") if keyword in keywords]
        if name == "einsum" and arguments and isinstance(arguments[0], str):
            pattern = einsum_pattern(arguments[0])
            return self._by_pattern(pattern, arguments[1] if len(arguments) == 2 else None, {})
        if len(arguments) != 2 or not isinstance(arguments[1], str):
            raise GgmlNdError(f"{name} takes one tensor and a pattern in quotes")
        pattern = parse_pattern(arguments[1], may_repeat=name == "repeat")
        check_names(pattern, keywords)
        return self._by_pattern(pattern, arguments[0], {axis: self._size(size) for axis, size in keywords.items()})

    def _by_pattern(self, pattern: Pattern, tensor: Any, sizes: dict[str, Size]) -> Tracked:
        unknowns = self._unknowns
        if isinstance(tensor, Unknown) and tensor.trace is None:
            if pattern.has_ellipsis and not (pattern.starts_with_ellipsis and all(axis < 0 for axis in tensor.extents)):
                raise self._unknowns.needs_shape(tensor)
            pattern = for_rank(pattern, pattern.default_rank)
            known, shape = unknowns.known_extents(tensor, len(pattern.left)), []
            for index, group in enumerate(pattern.left):
                names = [axis.name for axis in group.axes]
                if index not in known:
                    sizes |= {name: unknowns.new_size(name) for name in names if name not in sizes}
                shape.append(known[index] if index in known else product(sizes[name] for name in names))
            tensor.trace = Trace(checked_shape(shape), unknowns.assumptions)
        tracked = self._tracked(tensor)
        moves = pattern_moves(pattern, tracked.trace.shape, sizes, unknowns.assumptions, unknowns.new_size)
        return Tracked(tracked.origin, tracked.trace.apply(*moves))


def _within_limit(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(values) > MAX_AXES:
        raise GgmlNdError(f"a tensor may have at most {MAX_AXES} axes")
    if any(isinstance(item, tuple) and any(isinstance(inner, tuple) for inner in item) for item in values):
        raise GgmlNdError("tuples of sizes cannot be nested this deep")
    return values
