"""Decides whether hand-written ggml code is right, wrong, or cannot be judged."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache

from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.size import Size, names_in, substitute, symbol
from ggml_nd.tools.check import report
from ggml_nd.tools.check.cpp.block import Block
from ggml_nd.tools.check.cpp.values import plain_name
from ggml_nd.tools.check.derived_sizes import Definitions
from ggml_nd.tools.check.on_ggml import differing_on_ggml
from ggml_nd.tools.check.paths import examine
from ggml_nd.tools.check.readings import Findings, Reading, search
from ggml_nd.tools.check.samples import Sampler, holds
from ggml_nd.tools.check.spec import Part, Spec
from ggml_nd.tools.check.switches import switch_notes
from ggml_nd.tools.check.trial import ResultCountError, Run, Trial, UnfinishedError

_SECOND_SEARCH = 0.15  # the effort of a follow-up search, as a share of the first
_MOST_REORDERED = 4
_MOST_TIES = 4


@dataclass(frozen=True)
class Verdict:
    is_right: bool
    text: str
    meanings: Mapping[str, Size] = field(default_factory=dict)  # the meanings that were found for the code's names


@dataclass(frozen=True)
class CheckTask:
    block: Block
    spec: Spec
    dtype: DType
    sizes: Mapping[str, Size]  # all that the user gave: numbers, and expressions in the spec's names for the code's own
    of_spec: Sequence[str]  # the names among those whose numbers were put into the spec
    inputs: Sequence[str] = ()
    results: Sequence[str] = ()
    reopened: Callable[[], Spec | None] = lambda: None  # gives the spec with those numbers left open


def _trial(question: CheckTask, spec: Spec, numbers: Mapping[str, Size]) -> Trial:
    """The first trial of the code against one spec. `numbers` are the sizes that were put into that spec."""
    shared = {**spec.named_sizes, **numbers}
    own = {name: size for name, size in question.sizes.items() if name not in question.of_spec}
    known = shared | {name: size for name, size in own.items() if isinstance(size, int)}
    if unknown := [name for name in names_in(own.values()) if name not in known]:
        raise GgmlNdError(f"the spec has no size called {unknown[0]!r}")
    stated = {**numbers, **{name: substitute(size, known) for name, size in own.items()}}
    if question.inputs and len(question.inputs) != len(spec.inputs):
        raise GgmlNdError(f"--input is given {len(question.inputs)} times, and the spec has {len(spec.inputs)}")
    trial = Trial(question.block, spec, question.dtype, stated, shared, question.inputs, question.results)
    parameters = question.block.function.parameters if question.block.kind == "function" and not question.inputs else []
    tensors = [p.word for p in parameters if p.is_tensor and p.word in question.block.handled and not p.is_reference]
    wanted = [part.how for part in spec.inputs]
    if len(tensors) == len(wanted) > 1:
        trial.inputs.update(enumerate(wanted if sorted(wanted) == sorted(tensors) else tensors))
    return trial


def check(question: CheckTask, other_ways: Sequence[Spec], backend: Backend) -> Verdict:
    """The verdict on the code.

    A spec with branches comes as one spec for each path, and a name must mean the same on all.
    """
    texts, meanings = [], dict[str, Size]()
    for spec in (question.spec, *other_ways):
        kept = {name: size for name, size in meanings.items() if set(names_in([size])) <= set(spec.named_sizes)}
        way = replace(question, spec=spec, sizes={**kept, **question.sizes})
        try:
            verdict = _with_any_shape(way, backend)
        except ResultCountError as error:
            if spec.whole is None:
                raise
            try:
                verdict = _check(replace(way, spec=spec.whole), backend)
            except ResultCountError:
                raise error from None
        if not verdict.is_right:
            if kept:
                raise GgmlNdError(
                    f"no verdict: with {report.assignments(kept)} the code is right on one of the spec's branches "
                    "and wrong on another. Pass what these names mean."
                )
            return verdict
        texts.append(verdict.text)
        meanings |= {plain_name(path): size for path, size in verdict.meanings.items()}
    return Verdict(True, "\n\n".join(texts))


def _with_any_shape(question: CheckTask, backend: Backend) -> Verdict:
    """Checks the code against one spec, and if that fails, against each merging of input axes that the spec allows."""
    verdict = _check(question, backend)
    numbers = {name: question.sizes[name] for name in question.of_spec}
    for spec in () if verdict.is_right else question.spec.with_merged_input():
        with suppress(GgmlNdError):
            if search(_trial(question, spec, numbers), Sampler(spec), share=_SECOND_SEARCH / _MOST_TIES).right:
                return _check(replace(question, spec=spec), backend)
    return verdict


def _check(question: CheckTask, backend: Backend) -> Verdict:
    numbers = {name: question.sizes[name] for name in question.of_spec}
    trial, sampler = _trial(question, question.spec, numbers), Sampler(question.spec)

    @cache
    def may_tie() -> bool | None:
        with suppress(GgmlNdError):
            if (spec := question.reopened()) is not None:
                return search(_trial(question, spec, {}), Sampler(spec), share=_SECOND_SEARCH).right is not None
        return None

    trial, findings = _searched(trial, sampler, may_tie)
    reading = (
        findings.right or _without_numbers(question, trial, sampler) or _in_another_order(trial, sampler, findings)
    )
    if reading is not None:
        return _right(question, reading, sampler, backend)
    _refuse_fixed_sizes(_completed(findings.wrong or trial, sampler), sampler)
    case, special = _right_in_special_case(trial) if findings.unknowns and not findings.doubtful else ({}, None)
    _refuse_if_unclear(findings, case, special)
    closest = _completed(replace(special.trial, spec=trial.spec) if special else findings.wrong or trial, sampler)
    found = examine(closest, sampler)
    if found.wrong is None:
        raise GgmlNdError(f"cannot tell what the code means by {_listed(findings.unknowns)}; give them as NAME=SIZE")
    swapped = _with_other_meanings(found.wrong, sampler)
    return _wrong(question, found.wrong, sampler, backend, swapped)


def _searched(trial: Trial, sampler: Sampler, may_tie: Callable[[], bool | None]) -> tuple[Trial, Findings]:
    definitions = Definitions(trial, sampler.usual[0])
    if not (freed := definitions.free()):
        return trial, search(trial, sampler, may_tie)
    loose = replace(trial, freed=freed, inputs=dict(trial.inputs))
    findings = search(loose, sampler, may_tie)
    if not findings.right or definitions.are_independent(findings.right.names):
        return loose, findings
    return trial, search(trial, sampler, may_tie)


def _listed(paths: Sequence[str] | Mapping[str, object]) -> str:
    names = list(dict.fromkeys(map(plain_name, paths)))
    return ", ".join(names[:8]) + (" and more" if len(names) > 8 else "")


def _without_numbers(question: CheckTask, trial: Trial, sampler: Sampler) -> Reading | None:
    """Searches again without the numbers that the user gave for the code's own names.

    Such a number need not fit the sizes that are tried for the spec's open ones, which makes right code fail.
    """
    own = [
        name
        for name, size in trial.stated.items()
        if isinstance(size, int) and size > 1 and name not in question.of_spec
    ]
    if not own or not trial.spec.names:
        return None
    kept = {name: size for name, size in trial.stated.items() if name not in own}
    with suppress(GgmlNdError):
        findings = search(replace(trial, stated=kept), sampler, share=_SECOND_SEARCH)
        if findings.right is not None:
            unknowns = (
                findings.unknowns[path] for path, size in findings.right.names.items() if not isinstance(size, int)
            )
            freed = {name for u in unknowns for name in (u.name, u.name.rpartition(".")[2], *u.aliases)}
            return findings.right if freed >= set(own) else None
    return None


def _right_where(trial: Trial, equalities: Iterable[tuple[Size, Size]], share: float) -> Reading | None:
    with suppress(GgmlNdError):
        conditions = (Condition(left, "==", right) for left, right in equalities)
        spec = replace(trial.spec, conditions=(*trial.spec.conditions, *conditions))
        return search(replace(trial, spec=spec), Sampler(spec), share=share).right
    return None


def _right_in_special_case(trial: Trial) -> tuple[dict[str, Size], Reading | None]:
    """Looks for a reading that holds at batch 1, or with two sizes equal.

    If none fits at all sizes, that one is the best to show.
    """
    spec = trial.spec
    hidden = [name for name in spec.names if not any(symbol(name) in part.shape for part in spec.inputs)]
    pairs = list(itertools.combinations(hidden[::-1], 2))[:_MOST_TIES]
    cases: list[tuple[str, Size, float]] = [
        (name, 1, _SECOND_SEARCH) for name in names_in(spec.inputs[0].shape[:1])[:1]
    ]
    for name, size, share in (*cases, *((a, symbol(b), _SECOND_SEARCH / _MOST_TIES) for a, b in pairs)):
        if (reading := _right_where(trial, [(symbol(name), size)], share)) is not None:
            return {name: size}, reading
    return {}, None


def _refuse_fixed_sizes(trial: Trial, sampler: Sampler) -> None:
    """Gives no verdict if the code is right only where the spec's open sizes equal its named constants.

    Such a constant is a size of the model, and no mistake merely because the spec leaves that size open.
    """
    if not trial.spec.names or not (constants := trial.run(sampler.usual[0]).outcome.constants):
        return
    trial, fixed = replace(trial, guessed={}), dict[Size, int]()
    with suppress(GgmlNdError):
        findings = search(replace(trial, frees_constants=True), sampler, share=_SECOND_SEARCH)
        if (reading := findings.right or findings.doubtful) is not None:
            run = reading.examination.runs[0]
            meanings, constants = {**run.used, **reading.names}, constants | run.outcome.constants
            fixed = {
                meanings[name]: constants[name] for name in constants if not isinstance(meanings.get(name, 0), int)
            }
    if fixed and _right_where(trial, fixed.items(), _SECOND_SEARCH):
        sizes = " ".join(f"{size}={value}".replace(" ", "") for size, value in fixed.items())
        raise GgmlNdError(
            f"no verdict: the code has constants for sizes that the spec leaves open, and is right at {sizes}. "
            "Give the spec those sizes if it needs no others."
        )


def _refuse_if_unclear(findings: Findings, case: Mapping[str, Size], special: Reading | None) -> None:
    if (reading := findings.doubtful) is not None:
        raise GgmlNdError(
            f"no verdict: the code is right with {report.assignments(reading.names)}, but {reading.doubt}. "
            "Pass that if it is so, or else what these names mean in the spec's terms."
        )
    if findings.unsettled and special:
        meanings = {path: substitute(size, case) for path, size in special.names.items()}
        raise GgmlNdError(
            f"no verdict: the code is right at {report.assignments(case)} with {report.assignments(meanings)}, "
            "and with none of the meanings that were tried otherwise. Pass what these names mean."
        )
    if findings.unsettled:
        raise GgmlNdError(
            f"cannot tell what the code means by {_listed(findings.unsettled)}, and none of the sizes that were tried "
            f"makes it right. Say it in the spec's terms or as a number: {plain_name(findings.unsettled[0])}=...\n"
            + report.FIXED_SIZES
        )


def _in_another_order(trial: Trial, sampler: Sampler, findings: Findings) -> Reading | None:
    """Looks for a reading with the code's tensors matched to the spec's in another order.

    It is accepted only if the swapped tensors differ in shape. Tensors of one shape may be mixed up by mistake, and
    give no verdict.
    """
    for other, flags, is_telling in _reordered(_completed(findings.wrong or trial, sampler), sampler):
        reading = search(replace(other, guessed={}), sampler, share=_SECOND_SEARCH).right
        if (
            reading
            and is_telling
            and Definitions(replace(trial, freed=frozenset()), sampler.usual[0]).are_independent(reading.names)
        ):
            return reading
        if reading:
            raise GgmlNdError(
                f"no verdict: it depends on which tensor is which, and is right with {flags}. "
                "Pass that if it is so, or else the true order."
            )
    return None


def _orders(parts: Sequence[Part]) -> Iterator[tuple[tuple[int, ...], bool]]:
    """Yields each other order of the parts, and whether every part that moves replaces one of another rank or other
    known sizes.
    """
    outlines = [[size if isinstance(size, int) else 0 for size in part.shape] for part in parts]
    for order in list(itertools.permutations(range(len(parts))))[1:] if len(parts) <= _MOST_REORDERED else ():
        yield order, all(new == old or outlines[new] != outlines[old] for new, old in enumerate(order))


def _reordered(trial: Trial, sampler: Sampler) -> Iterator[tuple[Trial, str, bool]]:
    """Yields trials that match the code's tensors to the spec's in other ways, unless the user or their names fixed
    that.
    """
    spec = trial.spec
    paths = [trial.inputs.get(index, "") for index in range(len(spec.inputs))]
    if not trial.chosen_inputs and paths != [part.how for part in spec.inputs]:
        for order, is_telling in _orders(spec.inputs):
            inputs = {new: paths[old] for new, old in enumerate(order) if paths[old]}
            flags = " ".join(f"--input {plain_name(paths[old]) or 'NAME'}" for old in order)
            yield replace(trial, inputs=inputs), flags, is_telling
    run = trial.run(sampler.usual[0])
    if run.outcome.stored and not (run.outcome.failure or trial.chosen_results):
        names = [run.outcome.stored.get(x, "") for x in run.results]
        if [name.lower() for name in names] != [name.lower() for name in spec.result_names]:
            for order, is_telling in _orders(spec.results if spec.results[1:] else spec.results * len(names)):
                flags = " ".join(f"--result {names[old]}" for old in order)
                yield replace(trial, result_order=order), flags, is_telling


def _completed(trial: Trial, sampler: Sampler) -> Trial:
    """The trial with an arbitrary guess for each name that has none, as a search stops at the first extent that cannot
    fit.
    """
    while True:
        try:
            examine(trial, sampler)
            return trial
        except UnfinishedError as error:
            if len(trial.guessed) > 100:
                raise GgmlNdError("the code has too many names of unknown meaning; give them as NAME=SIZE") from None
            free = [size for size in trial.shared.values() if size not in trial.guessed.values()]
            trial = replace(trial, guessed={**trial.guessed, error.unknown.path: (*free, 1)[0]})


def _with_other_meanings(run: Run, sampler: Sampler) -> Reading | None:
    """Searches again without assuming that a name means what it does in the spec.

    If the code is then right by only swapping the spec's sizes, that reading is given, as the swap is a mistake. Any
    other meaning gives no verdict.
    """
    trial = run.trial
    if not any(name not in trial.stated for name in run.used):
        return None
    reading = None
    with suppress(GgmlNdError):
        findings = search(replace(trial, shared={}, guessed={}), sampler, share=_SECOND_SEARCH)
        reading = findings.right
    if reading is None:
        return None
    for path, size in reading.names.items():
        unknown = findings.unknowns[path]
        is_shared = any(name in trial.shared for name in (unknown.name.rpartition(".")[2], *unknown.aliases))
        if is_shared and size not in trial.shared.values():
            raise GgmlNdError(
                f"no verdict: the code is wrong if its {unknown.name} is the spec's, and right with "
                f"{report.assignments(reading.names)}. Pass what it means."
            )
    return reading


def _notes(question: CheckTask, runs: Sequence[Run], names: Mapping[str, Size]) -> list[str]:
    shapes = [part.shape_note for part in question.spec.inputs if part.is_guessed]
    return [
        *report.readings(runs, names, question.of_spec),
        *question.spec.notes,
        *shapes,
        *switch_notes(question.block, runs),
    ]


def _right(question: CheckTask, reading: Reading, sampler: Sampler, backend: Backend) -> Verdict:
    found = reading.examination
    if found.doubt:
        raise found.doubt
    usual = found.runs[: len(sampler.usual)]
    for run in usual:
        # The difference lies in an element that the earlier runs did not compare.
        if differing := differing_on_ggml(run, backend):
            run.differing, run.fault = differing, "values"
            return _wrong(question, run, sampler, backend, None)
    declined = [run for run in found.excused if holds(sampler.ordinary, run.values)]
    beyond = [run for run in found.excused if run not in declined]
    for values in sampler.unusual():
        with suppress(GgmlNdError, UnfinishedError):
            beyond += [run for run in [reading.trial.run(values)] if run.fault]
    lines = report.right(usual, len(found.runs) - len(usual), declined, beyond, backend.lib.version_text)
    lines += [*_notes(question, found.runs, reading.names), *report.appraisal(usual[0])]
    return Verdict(True, "\n".join(lines), reading.names)


def _wrong(question: CheckTask, run: Run, sampler: Sampler, backend: Backend, swapped: Reading | None) -> Verdict:
    if run.fault == "values" and not differing_on_ggml(run, backend):
        raise GgmlNdError(f"no verdict: ggml gives other values at {run.at} than check expected of these calls")
    notes = _notes(question, [run], run.trial.guessed)
    if run.trial.guessed:
        notes.append("No other meaning of these names makes it right.")
    causes = report.causes(run, sampler)
    if swapped is not None:
        meanings = report.assignments(swapped.names)
        causes.append(f"Likely cause: sizes in each other's place. It would be right with {meanings}; pass that if so.")
    return Verdict(False, "\n".join([*report.faults(run), *causes, *notes, *report.correction(run)]))
