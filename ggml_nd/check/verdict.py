"""The verdict on hand-written ggml code."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from ggml_nd.check import diagnosis
from ggml_nd.check.machine import require_known_calls
from ggml_nd.check.meanings import likeliest_reading, right_reading
from ggml_nd.check.trial import Trial, UnnamedError, Values, is_misshapen
from ggml_nd.emit.c import to_c
from ggml_nd.emit.listing import DEFAULT_NAME, function_of
from ggml_nd.emit.text import count_of
from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import COPIES, Node, in_order
from ggml_nd.notation.c_source import CSource
from ggml_nd.planner.lowering import lower
from ggml_nd.planner.options import Options
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.moves import Request
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.size import Quotient, Size, names_in, sole_atom, substitute, symbol
from ggml_nd.verify.samples import samples

_SAMPLES = 3
_MOST_SIZES_OF_1 = 10


@dataclass(frozen=True)
class Verdict:
    is_right: bool
    text: str


def _with_likely_input(request: Request) -> Request:
    """Code reads its input's extents, so they must be settled: `H // p, p` is taken to have been `H`."""
    shape: list[Size] = []
    for size in request.shape:
        before = sole_atom(shape[-1]) if shape else None
        shape.append(shape.pop() * size if isinstance(before, Quotient) and before.denominator == size else size)
    return replace(request, shape=tuple(shape))


def _at(request: Request, values: Values) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items()) or f"shape {request.shape}"


def _at_size_1(request: Request, values: Values) -> list[Values]:
    """Code often has a branch for a batch of 1."""
    changed = ({**values, name: 1} for name in request.names[:_MOST_SIZES_OF_1])
    return [one for one in changed if all(condition.substitute(one).truth() for condition in request.conditions)]


def check(source: CSource, spec: Request, sizes: Mapping[str, Size], dtype: DType, backend: Backend) -> Verdict:
    """`sizes` are all that the user gave: numbers, and for the code's own names expressions in the spec's."""
    require_known_calls(source)
    request = _with_likely_input(spec) if spec.any_shape else spec
    usual: list[Values] = list(itertools.islice(samples(request, request.conditions), _SAMPLES))
    if not usual:
        raise GgmlNdError("found no small sizes that meet the spec's conditions; give the sizes")
    tried = usual + _at_size_1(request, usual[0])
    given = {**spec.named_sizes, **{name: symbol(name) for name in request.names}}
    numbered = {name: size for name, size in sizes.items() if isinstance(size, int)}
    if unknown := [name for name in names_in(sizes.values()) if name not in given | numbered]:
        raise GgmlNdError(f"the spec has no size called {unknown[0]!r}")
    given |= {name: substitute(size, given | numbered) for name, size in sizes.items()}
    trial = likeliest_reading(Trial(source, request, dtype, backend, given, {}), tried)
    if request.names and not all(map(trial.is_right, tried)):
        # A number for a name of the code's alone need not fit the sizes that are tried for the spec's.
        free = {name: size for name, size in given.items() if name not in numbered or mentions(spec.text, name)}
        with suppress(GgmlNdError):
            other = likeliest_reading(replace(trial, given=free, guessed={}), tried)
            freed = [size for name, size in other.guessed.items() if name not in trial.guessed]
            fits = not any(isinstance(size, int) for size in freed)
            trial = other if fits and all(map(other.is_right, tried)) else trial
    notes = [f"The code's {name} was taken to be {size}." for name, size in trial.guessed.items()]
    if spec.any_shape:
        notes.append(f"The input was taken to have shape {request.shape}; pass --shape if it differs.")

    for values in tried:
        if faults := _faults(trial, values):
            causes = _causes(trial, values, tried)
            code = to_c(function_of(lower(spec, dtype, Options()), DEFAULT_NAME))
            return Verdict(False, "\n".join([*faults, *causes, *notes, "", "This is right:", "", code.rstrip()]))
    where = f"on ggml {backend.lib.version_text} at {' and at '.join(_at(request, values) for values in usual)}"
    return Verdict(True, "\n".join([f"Right: it equals NumPy {where}.", *notes, *_appraisal(trial, spec, usual[0])]))


def mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def _faults(trial: Trial, values: Values) -> list[str]:
    outcome, request, at = trial.run(values)[1], trial.request.substitute(values), _at(trial.request, values)
    if outcome.failure is not None or outcome.result is None:
        return [f"Wrong: it would abort at {at}.", str(outcome.failure)]
    if not trial.is_right_on_ggml(values):
        return [f"Wrong: its values differ from NumPy's at {at}.", *diagnosis.performed(request, outcome.result)]
    if is_misshapen(request, outcome.result):
        ends = f"it ends with ne = {list(outcome.result.ne)}, not {list(stored_ne(request.out_shape))}"
        return [f"Wrong: its elements are in the right order at {at}, but {ends}, so the next op reads other rows."]
    return []


def _causes(trial: Trial, values: Values, tried: list[Values]) -> list[str]:
    with suppress(UnnamedError):  # on a branch that only the variants take
        causes = diagnosis.wrong_permutes(trial, [values, *tried]) + diagnosis.right_only(trial, values)
        if trial.guessed and (other := right_reading(trial, tried)) is not None:
            meanings = " ".join(f"{name}={size}".replace(" ", "") for name, size in other.guessed.items())
            causes.append(
                f"Likely cause: sizes in each other's place. It would be right with {meanings}; pass that if so."
            )
        if not causes and trial.request.names and trial.run(values)[1].failure:
            causes.append("If the code is for fixed sizes, give the spec's as NAME=SIZE.")
        return causes
    return []


def _appraisal(trial: Trial, spec: Request, values: Values) -> list[str]:
    result = trial.run(values)[1].result
    assert result is not None
    copies = [node for node in in_order([result]) if node.op in COPIES]
    moving = sum(not _is_idle(node) for node in copies)
    best = lower(spec, trial.dtype, Options(view=not result.is_contiguous))
    made = count_of(moving, "copy", "copies")
    if moving > best.copies:
        fewest = "the fewest possible is" if best.copies == best.lower_bound else "enough would be"
        lines = [f"It makes {made}, and {fewest} {best.copies}: {moving - best.copies} surplus."]
    else:
        lines = [f"It makes {made}" + (", the fewest possible." if moving <= best.lower_bound else ".")]
    if idle := len(copies) - moving:
        lines.append(
            f"It also calls ggml_cont on a contiguous tensor {count_of(idle, 'time')}, which copies for nothing."
        )
    if not result.is_contiguous:
        lines.append("Its result is a strided view, which not every op takes.")
    expected = stored_ne(trial.request.substitute(values).out_shape)
    if result.ne != expected:
        lines.append(
            f"The elements are in the right order, but it ends with ne = {list(result.ne)}, not {list(expected)}."
        )
    if len(copies) > best.copies:
        lines += ["", "This is better:", "", to_c(function_of(best, DEFAULT_NAME)).rstrip()]
    return lines


def _is_idle(copy: Node) -> bool:
    return copy.op == "cont" and copy.sources[0].is_contiguous
