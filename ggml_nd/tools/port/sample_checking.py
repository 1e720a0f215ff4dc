"""A port on its samples: what they are as its calls, and how far its outputs lie from PyTorch's on them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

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
from ggml_nd.runtime.replays import ExampleCall, Series
from ggml_nd.runtime.sample_errors import SampleErrors
from ggml_nd.runtime.saved_port import Port
from ggml_nd.runtime.type_search import held_out
from ggml_nd.shapes.size import numbers
from ggml_nd.tools.port.checking import Difference
from ggml_nd.tools.port.samples import Sample
from ggml_nd.tools.port.subjects import Subject
from ggml_nd.tools.prose import count_of, table

_LARGE_ERROR = 0.15
_MOST_ROWS = 40


def series_of(entries: Entries, sample: Sample) -> Series:
    def call(entry: str, inputs: Example) -> ExampleCall:
        if entry == REWIND:
            raise GgmlNdError(f"{sample.label} has a call of rewind, which PyTorch cannot follow")
        arrays = list(map(as_numpy, inputs.tensors))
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
        is_logits = "logit" in name or (not name and len(graph.outputs[place].value.shape) in (2, 3))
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
        for errors in (of_all, of_apart)[: 1 + (number in apart)]:
            errors.add(series, found, wanted)
    count = count_of(len(subject.samples), "sample") + f" of the {subject.n_given}" * (
        subject.n_given > len(subject.samples)
    )
    yield f"relative root mean square error on {count}:"
    yield from _lines(port, of_all, generates)
    if apart:
        yield f"on the {len(apart)} that were kept out of the search:"
        yield from _lines(port, of_apart, generates)
    elif port.search:
        yield "one sample leaves none to keep out of the search, so other inputs may have a larger error"
    if worst[1]:
        require_exact(worst[1], worst[2], worst[0])
    if port.error is not None and not of_all.worst <= port.error:
        best = (
            f"The least that can be met is {in_f32.worst * 1.01:.2g}, with f32 weights."
            if in_f32.worst > port.error / 2
            else "--weights auto finds types that meet it."
        )
        raise Difference(f"That is above --error {port.error:g}. {best}")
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
    return [f"  {line}" for line in table(rows)]
