"""Writes the text of a verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ggml_nd.codegen.function_spec import DEFAULT_NAME, function_of
from ggml_nd.codegen.source_files import to_c
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.options import Options
from ggml_nd.planner.rewrite import lower
from ggml_nd.shapes.orders import stored_ne
from ggml_nd.shapes.size import Size
from ggml_nd.tools.check import diagnosis
from ggml_nd.tools.check.cpp.values import plain_name
from ggml_nd.tools.check.on_ggml import nodes_of
from ggml_nd.tools.check.samples import Sampler
from ggml_nd.tools.check.spec import at
from ggml_nd.tools.check.tensors import TracedTensor, elements, upstream
from ggml_nd.tools.check.trial import Run, UnfinishedError
from ggml_nd.tools.prose import count_of

_MOST_SEARCHED = 1 << 20
FIXED_SIZES = "If the code is for fixed sizes, or has one size where the spec has two, give the spec's as NAME=SIZE."


def assignments(meanings: Mapping[str, Size]) -> str:
    """The meanings of names, as they would be typed on the command line."""
    items = (f"{plain_name(path)}={size}".replace(" ", "") for path, size in meanings.items())
    return " ".join(f'"{item}"' if set(item) & set("*()") else item for item in items)


def _label(run: Run, index: int) -> str:
    return run.outcome.stored.get(run.results[index]) or f"result {index}"


def readings(runs: Sequence[Run], guessed: Mapping[str, Size], of_spec: Sequence[str]) -> list[str]:
    trial, first = runs[0].trial, runs[0]
    lines = [f"The code's {plain_name(path)} was taken to be {size}." for path, size in guessed.items()]
    defaults = {name: value for run in runs for name, value in run.outcome.defaults.items()}
    lines += [f"The code's {name} was taken to be {value}, its default." for name, value in defaults.items()]
    taken = {*of_spec, *trial.inputs.values(), *(name for run in runs for name in run.used)}
    idle = [name for name in trial.stated if name not in taken]
    if idle and not first.outcome.failure and not trial.freed:
        lines.append(f"The code takes no {' or '.join(idle)} from outside, so that was not used.")
    if trial.block.kind == "lines" or len(trial.inputs) > 1:
        pairs = [(plain_name(path), trial.spec.inputs[index].how) for index, path in sorted(trial.inputs.items())]
        inputs = [name if name == own or not pairs[1:] else f"{name} for {own}" for name, own in pairs]
        lines.append(f"The input{'s are' if inputs[1:] else ' is'} {', '.join(inputs)}.")
    if (
        first.outcome.stored
        and not first.outcome.failure
        and (trial.block.kind == "lines" or first.outcome.results[1:])
    ):
        results = [_label(first, index) for index in range(len(first.results))]
        lines.append(f"The result{'s are' if results[1:] else ' is'} {', '.join(results)}.")
    return lines


def right(usual: Sequence[Run], others: int, declined: Sequence[Run], beyond: Sequence[Run], version: str) -> list[str]:
    lines = [f"Right: it equals NumPy on ggml {version} at {' and at '.join(run.at for run in usual)}."]
    if others:
        lines.append(
            f"It also holds at {count_of(others, 'other set')} of sizes, with every branch that sizes can take."
        )
    for run in declined[:1]:
        lines.append(f"It asserts against a factor of 1, as at {run.at}.")
    if beyond:
        lines.append(
            "It takes for granted that sizes divide evenly and that slices lie inside the tensor. "
            f"Beyond that it {'aborts' if beyond[0].outcome.failure else 'differs'}, as at {beyond[0].at}."
        )
    return lines


def _is_idle(copy: TracedTensor) -> bool:
    return copy.op == "cont" and bool(copy.sources[0].is_contiguous.value)


def appraisal(run: Run) -> list[str]:
    copies = [x for x in upstream(run.results) if x.is_copy]
    moving, is_strided = sum(not _is_idle(x) for x in copies), not all(x.is_contiguous.value for x in run.results)
    request, made = run.trial.spec.request, count_of(moving, "copy", "copies")
    best = lower(request, run.trial.dtype, Options(view=is_strided)) if request and len(run.results) == 1 else None
    if best and moving > best.copies:
        fewest = "the fewest possible is" if best.copies == best.lower_bound else "enough would be"
        lines = [f"It makes {made}, and {fewest} {best.copies}: {moving - best.copies} surplus."]
    else:
        lines = [f"It makes {made}" + (", the fewest possible." if best and moving <= best.lower_bound else ".")]
    if idle := len(copies) - moving:
        lines.append(
            f"It also calls ggml_cont on a contiguous tensor {count_of(idle, 'time')}, which copies for nothing."
        )
    if is_strided:
        lines.append(f"{'A' if run.results[1:] else 'Its'} result is a strided view, which not every op takes.")
    shapes = dict.fromkeys((x.extents, stored_ne(wanted.shape)) for x, wanted in zip(run.results, run.expected))
    for ne, wanted in shapes:
        if ne != wanted:
            lines.append(f"The elements are in the right order, but it ends with ne = {list(ne)}, not {list(wanted)}.")
    if best and len(copies) > best.copies:
        lines += ["", "This is better:", "", to_c(function_of(best, DEFAULT_NAME)).rstrip()]
    return lines


def _element(run: Run, number: int) -> str:
    spec = run.trial.spec
    for index, (part, first) in reversed(list(enumerate(zip(spec.inputs, spec.firsts(run.values))))):
        if number >= first:
            place = np.unravel_index(number - first, [at(size, run.values) for size in part.shape])
            return f"{plain_name(run.trial.inputs.get(index) or part.how or 'x')}{[int(i) for i in place]}"
    return "padding"


def _difference(run: Run, index: int) -> list[str]:
    x, wanted, request = run.results[index], run.expected[index], run.trial.spec.request
    if request and request.is_permutation and len(run.results) == 1 and x.count.value == wanted.size:
        with suppress(GgmlNdError):
            shaped = replace(request, shape=run.trial.spec.inputs[0].shape).substitute(run.values)
            return diagnosis.performed(shaped, nodes_of([x])[x])
    label = _label(run, index) if run.results[1:] else "the result"
    if x.count.value != wanted.size:
        return [f"It gives {label} with ne = {list(x.extents)}, not {list(stored_ne(wanted.shape))}."]
    actual = elements(x, np.arange(min(wanted.size, _MOST_SEARCHED)))
    for flat in np.flatnonzero(actual != wanted.reshape(-1)[: len(actual)])[:1]:
        place = [int(i) for i in np.unravel_index(flat, wanted.shape)]
        return [f"At {place}, {label} holds {_element(run, actual[flat])} and not {_element(run, wanted.flat[flat])}."]
    return []


def faults(run: Run) -> list[str]:
    if (failure := run.outcome.failure) is not None:
        assert run.outcome.failed_at is not None
        effect = "abort or read out of bounds" if "outside" in str(failure) else "abort"
        return [f"Wrong: it would {effect} at {run.at}.", str(run.outcome.failed_at.error(str(failure)))]
    if run.differing:
        return [f"Wrong: its values differ from NumPy's at {run.at}.", *_difference(run, run.differing[0])]
    index = run.groupings.index("")
    ends = f"it ends with ne = {list(run.results[index].extents)}, not {list(stored_ne(run.expected[index].shape))}"
    return [f"Wrong: its elements are in the right order at {run.at}, but {ends}, so the next op reads other rows."]


def causes(run: Run, sampler: Sampler) -> list[str]:
    """The likely causes of a wrong result.

    Each is stated only if the code was right with that change, or at such sizes.
    """
    found = []
    with suppress(UnfinishedError, GgmlNdError):  # on a branch that only the variants take
        found += diagnosis.wrong_permutes(run.trial, [run.values, *sampler.usual, *sampler.extreme])
        found += diagnosis.right_at(run.trial, sampler, run.values)
    if not found and run.outcome.failure and run.outcome.failure.cause.term:
        found.append(FIXED_SIZES)
    return found


def correction(run: Run) -> list[str]:
    if (request := run.trial.spec.request) is None:
        return []
    code = to_c(function_of(lower(request, run.trial.dtype, Options()), DEFAULT_NAME))
    return ["", "This is right:", "", code.rstrip()]
