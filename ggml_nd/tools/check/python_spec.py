"""PyTorch or NumPy lines as specs: one for each path through their branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source import operations
from ggml_nd.frontends.source.move_requests import notes_of, ordered_names, request_of
from ggml_nd.frontends.source.paths import Case, cases_of, cause_of, read_paths
from ggml_nd.frontends.source.state import Task
from ggml_nd.frontends.source.tensors import Step
from ggml_nd.frontends.source.values import NotAMoveError
from ggml_nd.shapes.conditions import Assumptions, joined, sides_of
from ggml_nd.shapes.movable import Movable, spread
from ggml_nd.shapes.moves import Move, Reshape, map_sizes
from ggml_nd.shapes.orders import checked_axis
from ggml_nd.shapes.questions import Question, conditions_in
from ggml_nd.shapes.size import Shape, Size, as_size, names_in
from ggml_nd.tools.check.spec import Part, Spec, likely_shape, spec_of

_PAD_MODES = {"constant": "constant", "circular": "wrap", "reflect": "reflect", "replicate": "edge"}
_MAX_PARTS = 300


class _SpecTensor(Movable):
    def __init__(self, part: Part, assumptions: Assumptions, depth: int = 0) -> None:
        if depth > _MAX_PARTS:
            raise GgmlNdError(f"a spec may make at most {_MAX_PARTS} calls in a row")
        self.part, self.assumptions, self.depth = part, assumptions, depth

    @property
    def shape(self) -> Shape:
        return tuple(map(self.assumptions.facts.unsigned, self.part.shape))

    def _assume(self) -> Assumptions:
        return self.assumptions

    def _moved(self, assumptions: Assumptions, *moves: Move) -> _SpecTensor:
        part = self.part
        for move in moves:
            part = part.moved(move)
        return _SpecTensor(part, assumptions, self.depth + 1)

    def made(self, op: str, shape: Sequence[Size], how: Any, *others: _SpecTensor) -> _SpecTensor:
        sources = (self, *others)
        part = Part(op, tuple(x.part for x in sources), self.assumptions.extents(shape), how)
        return _SpecTensor(part, self.assumptions, 1 + max(x.depth for x in sources))


def _cat(tensors: Sequence[_SpecTensor], dim: int = 0) -> _SpecTensor:
    if not tensors:
        raise GgmlNdError("there is nothing to join")
    first, *others = tensors
    axis = checked_axis(dim, first.shape)
    for x in others:
        pairs = (pair for index, pair in enumerate(zip(first.shape, x.shape)) if index != axis)
        if x.ndim != first.ndim or not all(first.assumptions.equal(*pair) for pair in pairs):
            raise GgmlNdError(f"cannot join {first.shape} and {x.shape} along axis {dim}")
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in tensors), *first.shape[axis + 1 :])
    return first.made("join", shape, axis, *others)


def _pad(input: _SpecTensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> _SpecTensor:
    if mode not in _PAD_MODES or value not in (None, 0) or len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise GgmlNdError("pad takes two amounts for each of the last axes, and zeros or a mode")
    sizes = list(map(as_size, pad))
    amounts = [*[(0, 0)] * (input.ndim - len(pad) // 2), *reversed(list(zip(sizes[::2], sizes[1::2])))]
    for size, amount in ((size, amount) for size, pair in zip(input.shape, amounts) for amount in pair if amount != 0):
        most = {"circular": size, "reflect": size - 1}.get(mode, amount)
        if not input.assumptions.at_most(amount, most) or not input.assumptions.at_most(-amount, size):
            raise GgmlNdError(f"cannot pad an axis of {size} by {amount}")
    shape = [size + before + after for size, (before, after) in zip(input.shape, amounts)]
    return input.made("pad", shape, (_PAD_MODES[mode], tuple(amounts)))


def _roll(input: _SpecTensor, shifts: Any, dims: Any = None) -> _SpecTensor:
    if dims is None:
        return _roll(input.flatten(), shifts, 0).reshape(input.shape)
    if len(spread([shifts])) != len(spread([dims])):
        raise GgmlNdError("roll needs one shift for each axis")
    for shift, dim in zip(spread([shifts]), spread([dims])):
        input = input.made("roll", input.shape, (checked_axis(dim, input.shape), as_size(shift)))
    return input


def _flip(input: _SpecTensor, *axes: Any, dims: Any = None) -> _SpecTensor:
    for dim in spread(axes or [dims]):
        input = input[(*[slice(None)] * checked_axis(dim, input.shape), slice(None, None, -1))]
    return input


_CALLS: dict[str, Callable[..., _SpecTensor]] = {
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "stack": lambda tensors, dim=0: _cat([x.unsqueeze(dim) for x in tensors], dim),
    "pad": _pad,
    "roll": _roll,
    "flip": _flip,
}


class _Engine:
    def __init__(self) -> None:
        self.assumptions = Assumptions()

    def input(self, name: str, shape: Shape, dtype: str) -> _SpecTensor:
        self.assumptions.extents(shape)
        return _SpecTensor(Part("input", (), shape, name), self.assumptions)

    def perform(self, step: Step) -> Any:
        if step.family == "move":
            return operations.moved(step.name, step.dialect, step.arguments[0], step.arguments[1:], step.keywords)
        if step.name == "__getitem__":
            raise GgmlNdError("check takes no tensor as an index; if this is a number, name the shapes: --shape x=B,N")
        if step.name not in _CALLS:
            raise GgmlNdError(f"{step.name} is not supported by check, whose spec may only move, join, pad and roll")
        try:
            return _CALLS[step.name](*step.arguments, **{k.replace("axis", "dim"): v for k, v in step.keywords.items()})
        except TypeError:
            raise GgmlNdError(f"these arguments do not fit {step.name}") from None

    def dtype(self, tensor: Any) -> str:
        return "f32"


def _held(case: Case) -> tuple[Question, ...]:
    return (*case.state.decisions.facts, *case.state.decisions.guards)


def _with_names(case: Case, spec: Spec) -> Spec:
    conditions = [condition for question in spec.conditions for condition in conditions_in(question)]
    return replace(spec, names=ordered_names(case, names_in([*spec.sizes, *sides_of(conditions)])))


def _of_one_tensor(case: Case) -> Spec:
    spec = spec_of(request_of(case))
    return _with_names(case, replace(spec, conditions=(*spec.conditions, *_held(case))))


def _of_parts(case: Case) -> Spec:
    """The spec of one path. Sizes are spelled as the last statement left them, so that equal ones look the same."""
    assumptions = Assumptions(joined(case.state.unknowns.assumptions.facts, case.results[0].tensor.assumptions.facts))
    simple, loose = assumptions.simplify, {x.name for x in case.inputs if x.any_shape}

    @cache
    def source(part: Part) -> Part:
        shape = tuple(map(simple, part.shape))
        return replace(part, shape=likely_shape(shape) if part.how in loose else shape, is_guessed=part.how in loose)

    @cache
    def finished(part: Part) -> Part:
        shape, how = tuple(map(simple, part.shape)), part.how
        if part.op == "input":
            return source(part).moved(Reshape(shape))
        if part.op == "moves":
            how = tuple(map_sizes(move, simple) for move in how)
        elif part.op == "pad":
            how = (how[0], tuple((simple(before), simple(after)) for before, after in how[1]))
        elif part.op == "roll":
            how = (how[0], simple(how[1]))
        return Part(part.op, tuple(map(finished, part.sources)), shape, how)

    results = tuple(finished(result.tensor.part) for result in case.results)
    by_name = {part.how: part for part in Spec((), results, ()).parts if part.op == "input"}
    inputs = tuple(by_name[x.name] for x in case.inputs if x.name in by_name)
    conditions = (*assumptions.conditions, *_held(case))
    return _with_names(case, Spec(inputs, results, (), conditions, _result_names(case), notes=tuple(notes_of(case))))


def _result_names(case: Case) -> tuple[str, ...]:
    """The names of the results, where the lines end in `return q, k, v` or `q, k, v = ...`."""
    targets = getattr(case.last, "targets", None) or [getattr(case.last, "value", None)]
    names = tuple(getattr(node, "id", "") for node in getattr(targets[0], "elts", ()))
    return names if len(names) == len(case.results) and all(names) else ()


def python_specs(task: Task) -> list[Spec]:
    """One spec for each path through the lines.

    If they cut one tensor into several, `whole` is the spec of that tensor.
    """
    wholes: list[Spec] = []
    try:
        cases = list(cases_of(read_paths(task)))
        if all(len(case.results) == len(case.inputs) == 1 for case in cases):
            return list(map(_of_one_tensor, cases))
        with suppress(GgmlNdError):
            wholes = list(map(_of_one_tensor, cases))
    except GgmlNdError as error:
        if not isinstance(cause_of(error), NotAMoveError) and len(task.shapes) < 2:
            raise
    specs = list(map(_of_parts, cases_of(read_paths(task, _Engine))))
    return [replace(spec, whole=whole) for spec, whole in zip(specs, wholes)] if len(wholes) == len(specs) else specs
