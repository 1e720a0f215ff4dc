"""Lines of PyTorch or NumPy to a request: their statements, and which tensor is the input and which the result."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.expressions import Evaluator, Tracked, tensor_operand
from ggml_nd.notation.python_source import PythonSource, parse_python
from ggml_nd.notation.unknowns import ShapeOf, Unknown, Unknowns
from ggml_nd.shapes.conditions import sides_of
from ggml_nd.shapes.moves import Broadcast, Move, Permute, Request, Reshape, map_sizes, sizes_in
from ggml_nd.shapes.size import Shape, Size, names_in

_MAX_GUESSED_RANK = 12


@dataclass(frozen=True)
class Reading:
    request: Request
    origin: Unknown  # the input
    unknowns: Sequence[Unknown]  # all that the lines leave open
    names: Sequence[str]  # of open sizes, those that the request does not need too


class _Reader:
    def __init__(self, source: PythonSource, sizes: Mapping[str, int], ranks: Mapping[str, int]) -> None:
        self.source = source
        self.unknowns = Unknowns(source.identifiers, sizes, ranks)
        self.evaluator = Evaluator(source, self.unknowns)

    def run(self) -> Any:
        """What is returned, or else the last tensor that a statement gave."""
        result = None
        for statement in self.source.statements:
            with self.evaluator.located(statement):
                value = self._statement(statement)
                if len({tensor.origin for tensor in (*_tensors_in(result), *_tensors_in(value))}) > 1:
                    raise GgmlNdError("this moves a second tensor; paste the lines of one")
                if len(tensors := _tensors_in(value)) > 1 and statement is self.source.statements[-1]:
                    _shared_moves(tensors)  # to refuse here, with carets
            if isinstance(statement, ast.Return):
                return value
            result = value if _tensors_in(value) else result
        return result

    def _statement(self, statement: ast.stmt) -> Any:
        match statement:
            case ast.Assert() | ast.Pass() | ast.Expr(ast.Constant(str())) | ast.AnnAssign(value=None):
                return None
            case ast.Expr(ast.Call(ast.Attribute(_, "append"), [value], [])):
                return self.evaluator.value(value)
            case ast.Expr(value) | ast.Return(ast.expr() as value):
                return self.evaluator.value(value)
            case ast.Assign(targets, value):
                return self._assign_all(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                return self._assign_all([target], value)
            case ast.AugAssign(target, op, value):
                return self._assign_all([target], ast.copy_location(ast.BinOp(target, op, value), statement))
        raise GgmlNdError("only assignments, expressions and a return are supported; paste the branch that you need")

    def _assign_all(self, targets: Sequence[ast.expr], expression: ast.expr) -> Any:
        value = self.evaluator.value(expression, targets[0])
        for target in targets:
            self._assign(target, value)
        return value

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for part, item in zip(target.elts, self._unpack(value, target.elts)):
                self._assign(part.value if isinstance(part, ast.Starred) else part, item)
            return
        if not isinstance(target, ast.Name | ast.Attribute):
            raise GgmlNdError("writing into a tensor is not supported")
        name = ast.unparse(target)
        if isinstance(value, Unknown) and value.size is None and not value.text.isidentifier():
            value.name, value.is_users = name.rpartition(".")[2], True
        if isinstance(value, Size) and name in self.unknowns.given and name not in self.unknowns.used:
            self.unknowns.used.add(name)
            if not self.unknowns.assumptions.equal(value, self.unknowns.given[name]):
                raise GgmlNdError(f"{name} is {value} here, but was given as {self.unknowns.given[name]}")
            value = self.unknowns.given[name]
        self.unknowns.forget(name)
        self.evaluator.variables[name] = value

    def _unpack(self, value: Any, targets: Sequence[ast.expr]) -> Sequence[Any]:
        names = [target.id.strip("_") if isinstance(target, ast.Name) else "" for target in targets]
        stars = [index for index, target in enumerate(targets) if isinstance(target, ast.Starred)]
        if isinstance(value, ShapeOf):
            value = self._unpack_shape(value, names, bool(stars))
        elif isinstance(value, Unknown) and not stars:
            value = tuple(self.evaluator.item(value, index) for index in range(len(targets)))
        elif isinstance(value, Tracked):
            value = tuple(Tracked(value.origin, part) for part in value.trace.unbind())
        if not isinstance(value, tuple):
            raise GgmlNdError("only a shape, a tuple or a tensor can be unpacked")
        if stars and len(value) >= len(targets) - 1:
            end = len(value) - (len(targets) - stars[0] - 1)
            return (*value[: stars[0]], value[stars[0] : end], *value[end:])
        if len(value) != len(targets):
            raise GgmlNdError(f"there are {len(value)} values for {len(targets)} names")
        return value

    def _unpack_shape(self, shape: ShapeOf, names: list[str], has_star: bool) -> Shape:
        tensor, start, stop = shape.tensor, shape.part.start or 0, shape.part.stop
        if has_star:
            raise self.unknowns.needs_shape(tensor)
        if start >= 0 and (stop is None or stop < 0):  # this tells the rank
            padded = [*[""] * start, *names, *[""] * -(stop or 0)]
            return self.unknowns.settle(tensor, padded, is_users=True).shape[shape.part]
        if len(range(start, stop or 0)) != len(names):
            raise self.unknowns.needs_shape(tensor)
        return tuple(self.unknowns.extent(tensor, start + index, name) for index, name in enumerate(names))


def _tensors_in(value: Any) -> list[Tracked]:
    return [item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, Tracked)]


def _shared_moves(tensors: Sequence[Tracked]) -> tuple[Move, ...]:
    """The moves that lead to the tensor which these are all cut from."""
    steps = zip(*(tensor.trace.moves for tensor in tensors))
    shared = tuple(step[0] for step in itertools.takewhile(lambda step: len(set(step)) == 1, steps))
    if any(isinstance(move, Permute | Broadcast) for tensor in tensors for move in tensor.trace.moves[len(shared) :]):
        raise GgmlNdError("this gives several tensors that are moved each by itself; keep one of them")
    return shared


def _input_node(statements: Sequence[ast.stmt]) -> ast.expr | None:
    """Follows the last moved tensor back through the assignments, to find whose shape --shape gives."""
    found: ast.expr | None = None
    for statement in reversed(statements):
        value = getattr(statement, "value", None)
        if not isinstance(value, ast.expr):
            continue
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", value)]
        assigned = [ast.unparse(node) for target in targets for node in ast.walk(target) if target is not value]
        if found is not None and ast.unparse(found) not in assigned:
            continue
        root = value.elts[0] if isinstance(value, ast.Tuple) and value.elts else value
        is_moved = found is not None or isinstance(statement, ast.Return)
        while (operand := tensor_operand(root)) is not None:
            root, is_moved = operand, True
        if is_moved and not (isinstance(root, ast.Attribute) and root.attr == "shape"):
            found = root
    return found


def read_python(text: str, shape: Shape | None, sizes: Mapping[str, int]) -> Reading:
    source = parse_python(text)
    reader = _Reader(source, sizes, {})
    try:
        return _read(reader, shape, sizes)
    except GgmlNdError:
        if (tensor := reader.unknowns.lacking_shape) is None:
            raise
        # A later permute often tells the rank.
        readings = []
        for rank in range(1, _MAX_GUESSED_RANK + 1):
            with suppress(GgmlNdError):
                readings.append(_read(_Reader(source, sizes, {tensor.text: rank}), shape, sizes))
        if len(readings) != 1:
            raise
        return readings[0]


def _read(reader: _Reader, shape: Shape | None, sizes: Mapping[str, int]) -> Reading:
    source = reader.source
    unknowns, notes = reader.unknowns, reader.evaluator.notes
    described = None
    if shape is not None and (root := _input_node(source.statements)) is not None:
        described = reader.evaluator.unknown_at(root)
        unknowns.give_shape(described, shape, names_in(shape))

    results = _tensors_in(reader.run())
    if not results:
        raise GgmlNdError("these lines reshape or permute no tensor; an einops pattern would need ->")
    origin, trace = results[0].origin, results[0].trace
    if shape is not None and described is not origin:
        raise GgmlNdError(f"cannot tell whether --shape is that of {origin.text}; paste only the lines that move it")
    moves = _shared_moves(results)
    if len(results) > 1:
        notes.append(f"the lines end in {len(results)} tensors; this gives the one that they are cut from")
    if unused := [name for name in sizes if name not in unknowns.used]:
        raise GgmlNdError(
            f"these lines have no size called {unused[0]!r}; they have: {', '.join(unknowns.names) or 'none'}"
        )

    assumptions = unknowns.assumptions
    moves = tuple(map_sizes(move, assumptions.simplify) for move in (Reshape(trace.start), *moves))
    sides = sides_of(assumptions.conditions)
    used = names_in([*trace.start, *sizes_in(moves), *sides])
    if origin.any_shape:
        notes.append(f"{origin.text} may have any shape; give --shape to have sizes read from it instead of passed")
    if "(" in origin.text:
        notes.append(f"the input is the result of {origin.text}")
    given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    title = source.text.strip() + (f"\nwith {given}" if given else "")
    words = re.findall(r"\w+", re.sub("#.*", "", source.text))
    names = tuple(name for name in dict.fromkeys([*words, *unknowns.names]) if name in used)
    conditions = tuple(assumptions.conditions)
    request = Request(title, trace.start, moves, names, conditions, origin.any_shape, origin.inferred, tuple(notes))
    return Reading(request, origin, unknowns.every, unknowns.names)
