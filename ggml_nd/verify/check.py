"""The verdict on hand-written ggml code."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ggml_nd.emit.c import to_c
from ggml_nd.emit.explanation import count_of
from ggml_nd.emit.listing import DEFAULT_NAME, function_of
from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.node import COPIES, Node, in_order
from ggml_nd.notation.c_source import CSource
from ggml_nd.planner.lowering import lower
from ggml_nd.planner.options import Options
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.moves import Request
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.size import Quotient, Size, sole_atom, symbol
from ggml_nd.verify import diagnosis
from ggml_nd.verify.samples import samples
from ggml_nd.verify.trial import Trial, best_reading

_SAMPLES = 3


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


def _at(request: Request, values: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items()) or f"shape {request.shape}"


def check(source: CSource, spec: Request, sizes: Mapping[str, int], dtype: DType, backend: Backend) -> Verdict:
    """`sizes` are all that the user gave, for the spec or for the code."""
    request = _with_likely_input(spec) if spec.any_shape else spec
    tried = list(itertools.islice(samples(request, request.conditions), _SAMPLES))
    if not tried:
        raise GgmlNdError("found no small sizes that meet the spec's conditions; give the sizes")
    meanings: dict[str, Size] = {**spec.named_sizes, **{name: symbol(name) for name in request.names}, **sizes}
    trial = best_reading(Trial(source, request, dtype, backend, meanings), tried)
    notes = [f"The code's {name} was taken to be {trial.meanings[name]}." for name in trial.guessed]
    if spec.any_shape:
        notes.append(f"The input was taken to have shape {request.shape}; --shape says otherwise.")

    failed = next((values for values in tried if not trial.is_right_on_ggml(values)), None)
    if failed is None:
        where = f"equals NumPy on ggml {backend.lib.version_text} at {' and at '.join(_at(request, v) for v in tried)}"
        return Verdict(True, "\n".join([f"Right: it {where}.", *notes, *_appraisal(trial, spec, tried[0])]))

    outcome = trial.run(failed)[1]
    if outcome.failure is not None:
        lines = [f"Wrong: it would abort at {_at(request, failed)}.", str(outcome.failure)]
    else:
        assert outcome.result is not None
        lines = [f"Wrong: its values differ from NumPy's at {_at(request, failed)}."]
        lines += diagnosis.performed(request.substitute(failed), outcome.result)
    lines += diagnosis.wrong_permutes(trial, [failed, *tried]) + diagnosis.right_only(trial, failed)
    code = to_c(function_of(lower(spec, dtype, Options()), DEFAULT_NAME))
    return Verdict(False, "\n".join([*lines, *notes, "", "This is right:", "", code.rstrip()]))


def _appraisal(trial: Trial, spec: Request, values: dict[str, int]) -> list[str]:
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
