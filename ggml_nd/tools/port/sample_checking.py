"""A port on its samples: what they are as its calls, and how far its outputs lie from PyTorch's on them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ggml_nd.calls.state import RESET, REWIND
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, as_numpy
from ggml_nd.frontends.torch.comparing import error_of
from ggml_nd.frontends.torch.module_paths import blaming
from ggml_nd.frontends.torch.noise import with_noise
from ggml_nd.frontends.torch.recording import method_of
from ggml_nd.frontends.torch.snapshots import left_as_found
from ggml_nd.runtime.entries import Entries
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import ProgramGraph
from ggml_nd.runtime.replays import ExampleCall, Series
from ggml_nd.runtime.sample_errors import SampleErrors
from ggml_nd.runtime.saved_port import Port
from ggml_nd.runtime.type_search import held_out
from ggml_nd.shapes.signature import bind
from ggml_nd.shapes.size import names_in, numbers
from ggml_nd.tools.port.checking import Difference
from ggml_nd.tools.port.samples import Sample
from ggml_nd.tools.port.subjects import Subject
from ggml_nd.tools.prose import count_of, some_of, table

_LARGE_ERROR = 0.15
_MOST_ROWS = 40


def _require_fit(graph: ProgramGraph, arrays: Sequence[Array], label: str) -> None:
    shapes = [x.shape for x in graph.inputs[: len(arrays)]]
    try:
        bind(shapes, [x.shape for x in arrays], graph.origin.conditions, names_in(n for x in shapes for n in x), {})
    except GgmlNdError as error:
        raise GgmlNdError(f"{label} does not fit the model: {error}") from None


def series_of(entries: Entries, sample: Sample) -> Series:
    def call(entry: str, inputs: Example) -> ExampleCall:
        if entry == REWIND:
            raise GgmlNdError(f"{sample.label} has a call of rewind, which PyTorch cannot follow")
        arrays = list(map(as_numpy, inputs.tensors))
        if any(np.isnan(array).any() for array in arrays):
            raise GgmlNdError(f"{sample.label} holds NaN, on which no error can be measured")
        if entries.is_plain:
            _require_fit(entries.graphs[0], arrays, sample.label)
        return ExampleCall(entry, arrays if entry == RESET else with_noise(entries.named(entry), arrays))

    return [call(*pair) for pair in sample.calls]


def _in_pytorch(subject: Subject, sample: Sample) -> list[list[Array]]:
    found = []
    with left_as_found(subject.module) as start, blaming(f"the model, on {sample.label},"):
        for entry, inputs in sample.calls:
            method = start.restore if entry == RESET else method_of(subject.module, entry)
            found.append([x.copy() for x in inputs.results_of(method)])
    return found


def _lines(port: Port, errors: SampleErrors, generates: bool) -> Iterator[str]:
    for (entry, place), error in errors.by_output.items():
        graph = port.entries.named(entry)
        name = "logits" if generates else (graph.origin.output_names or [""] * (place + 1))[place]
        output = graph.outputs[place]
        is_logits = output.carrier.kind == "f" and ("logit" in name or (not name and len(output.value.shape) in (2, 3)))
        share = error.n_agreeing / (error.n_rows or 1)
        agreement = f", and the best class agrees in {error.n_agreeing} of {error.n_rows} rows ({share:.1%})"
        title = f"{entry}: " * (not port.entries.is_plain) + f"output {place}" + f" ({name})" * bool(name)
        yield f"  {title}: {error.relative:.3g}{agreement * is_logits}"


def of_samples(
    port: Port, subject: Subject, generates: bool, require_exact: Callable[[str, Example, float], None]
) -> Iterator[str]:
    """Yields the report. `require_exact` judges the error of a call with f32 weights."""
    exact, stored = (
        port.replayer.with_weights({}),
        port.replayer.with_weights(port.stored.leaves(port.types), port.state_types),
    )
    apart = held_out(len(subject.samples)) if port.search else range(0)
    in_f32, of_all, of_apart, worst = SampleErrors(), SampleErrors(), SampleErrors(), (-1.0, "", Example((), {}))
    for number, (sample, series) in enumerate(zip(subject.samples, port.entries.samples)):
        wanted, own = _in_pytorch(subject, sample), exact(series)
        found = own if port.is_exact else stored(series)
        for (entry, inputs), ours, theirs in zip(sample.calls, own, wanted):
            worst = max(worst, (error_of(ours, theirs), entry, inputs), key=lambda x: x[0]) if ours else worst
        in_f32.add(series, own, wanted)
        of_all.add(series, found, wanted)
        if number in apart:
            of_apart.add(series, found, wanted)
    count = count_of(len(subject.samples), "sample") + f" of the {subject.n_given}" * (
        subject.n_given > len(subject.samples)
    )
    yield f"relative root mean square error on {count}:"
    yield from _lines(port, of_all, generates)
    if apart:
        yield f"on the {len(apart)} that were kept out of the search, which could only widen its margin:"
        yield from _lines(port, of_apart, generates)
    elif port.search:
        yield "one sample leaves none to keep out of the search, so other inputs may have a larger error"
    if worst[1]:
        require_exact(worst[1], worst[2], worst[0])
    if port.error is not None and not of_all.worst <= port.error:
        if port.search or in_f32.worst > port.error:
            advice = f"The least that can be met is {1.1 * max(in_f32.worst, of_all.worst if port.search else 0):.2g}."
        else:
            advice = "--weights auto finds types that meet it."
        raise Difference(f"That is above --error {port.error:g}. {advice}")
    if not of_all.worst < float("inf"):
        raise Difference("Some outputs are not finite where PyTorch's are.")
    if port.error is None and of_all.worst > _LARGE_ERROR:
        yield "that is a large error; --weights auto --error E finds the smallest file within E"


def choices(port: Port) -> list[str]:
    """The table of the types that the search chose. Where that would be long, a row stands for a role in all layers."""
    assert port.search is not None
    roles, is_long = defaultdict(list), len(port.search.types) > _MOST_ROWS
    for weight in port.search.types:
        name = port.weights.names[weight]
        roles[re.sub(r"\b\d+\b", "*", name) if is_long else name].append(weight)
    rows = [("matrix", "MB", "share of the error", "type")]
    for role, weights in roles.items():
        size = sum(port.types[w].byte_count(numbers([w.leaf.count])[0]) for w in weights)
        counts = Counter(port.types[weight].name for weight in weights).most_common()
        kinds = ", ".join(f"{count} {name}" if len(weights) > 1 else name for name, count in counts)
        rows.append((role, f"{size / 1e6:.2f}", f"{sum(port.search.shares[w] for w in weights):.0%}", kinds))
    lines = [f"  {line}" for line in table(rows)]
    if unreached := [port.weights.names[weight] for weight in port.search.unreached]:
        lines.append(f"  not quantized, as no sample's outputs depend on them: {some_of(unreached, 4)}")
    return lines
