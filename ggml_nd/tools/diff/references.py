"""The calls that PyTorch makes beside a run: a sample's, the example's, or those of the tokens that the run was fed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ggml_nd.calls.state import RESET, REWIND
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, as_numpy, example_of
from ggml_nd.frontends.torch.recording import method_of
from ggml_nd.frontends.torch.snapshots import Snapshot
from ggml_nd.runtime.program_graph import FORWARD
from ggml_nd.shapes.dtypes import I32
from ggml_nd.tools.diff.run_file import INPUT, RecordedRun
from ggml_nd.tools.port import sample_files
from ggml_nd.tools.port.sources import ModelSource
from ggml_nd.tools.port.subjects import InputFlags, subject_of

_LOOKUP_DISTANCE = 8  # the nodes from tokens to the rows that they look up
_SHOWN_TOKENS = 24


class ReferenceCall(NamedTuple):
    function: Callable[..., Any]
    inputs: Example


class Reference(NamedTuple):
    module: Any
    entries: list[str]
    calls: Callable[[], Iterator[ReferenceCall]]  # from the start, each time
    label: str


def _fed_tokens(run: RecordedRun, model: Any) -> list[list[int]]:
    """For each call of the run, the input that looks up rows of the model's own table."""
    table, lookups = model.get_input_embeddings().weight, {}
    for node in (node for node in run.nodes if node.op == INPUT and node.dtype == I32):
        tokens, near = run.values(node).astype(np.int64), run.nodes[node.place : node.place + _LOOKUP_DISTANCE]
        rows = next((x for x in near if x.op == "GET_ROWS" and x.size == node.size * table.shape[1]), None)
        if rows and 0 <= tokens.min() <= tokens.max() < len(table):
            own = as_numpy(table[torch.from_numpy(tokens)]).ravel()
            lookups[node] = rows, tokens.tolist(), np.corrcoef(run.values(rows), own)[0, 1] > 0.9
    # A call whose lookup is wrong is known by its input's name.
    names = {node.name for node, (_, _, is_alike) in lookups.items() if is_alike}
    pieces = list({rows: tokens for node, (rows, tokens, _) in lookups.items() if node.name in names}.values())
    warm_up = [getattr(model.config, name, None) for name in ("bos_token_id", "eos_token_id")]  # llama.cpp's
    return pieces[1:] if pieces[1:] and pieces[0] == warm_up else pieces


def _from_text(pieces: list[list[int]], text: list[int]) -> list[list[int]]:
    """The calls from the one that starts the text. Earlier ones warm up."""
    for first in range(len(pieces)):
        if [token for piece in pieces[first:] for token in piece][: len(text)] == text:
            return pieces[first:]
    shown = ", ".join(str(piece[:_SHOWN_TOKENS]) for piece in pieces[:3])
    raise GgmlNdError(
        f"the run was fed other tokens than the sample's\n  sample: {text[:_SHOWN_TOKENS]}\n  run:    {shown}\n"
        "Mend the port's tokenizer, or leave out --sample to take the run's tokens"
    )


def _decoding(model: Any, pieces: Sequence[Sequence[int]]) -> Iterator[ReferenceCall]:
    """With transformers' own cache."""
    from ggml_nd.tools.port.generating import cache_parameter  # it imports transformers

    name, kept = cache_parameter(model) or "cache_params", dict[str, Any]()

    def decode(input_ids: Any) -> Any:
        result = model(input_ids=input_ids, **kept, use_cache=len(pieces) > 1)
        kept[name] = dict(result).get(name)
        return result.logits

    return (ReferenceCall(decode, Example((torch.tensor([piece]),), {})) for piece in pieces)


def _calling(module: Any, calls: Sequence[tuple[str, Example]]) -> Iterator[ReferenceCall]:
    start = Snapshot(module)
    for entry, inputs in calls:
        yield ReferenceCall(start.restore if entry == RESET else method_of(module, entry), inputs)


def reference_of(source: ModelSource, flags: InputFlags, run: RecordedRun) -> Reference:
    if source.module is None:
        raise GgmlNdError("diff needs the model's modules, which a .pt2 file lacks; give FILE.py:FUNCTION")
    model, files = source.module, [sample_files.kind_of(Path(path)) for path in flags.samples]
    is_decoder = hasattr(model, "generate") and model.can_generate() and not model.config.is_encoder_decoder
    has_example = bool(flags.shapes or source.example or source.calls or flags.generate)
    if is_decoder and (files == [sample_files.TEXT] or not (files or has_example)):
        pieces = _fed_tokens(run, model)
        if pieces and files:
            (text, *_) = sample_files.processed(source, flags.samples, {})
            pieces = _from_text(pieces, text.inputs["input_ids"][0].tolist())
        if pieces:
            return Reference(model, ["decode"] * len(pieces), partial(_decoding, model, pieces), "its own tokens")
    listed = (call.entry for path in flags.samples for call in sample_files.stored_calls(Path(path)))
    generates = flags.generate or any(x not in (FORWARD, RESET, REWIND) and not hasattr(model, x) for x in listed)
    subject = subject_of(source, flags._replace(generate=generates and not source.calls))
    calls = subject.samples[0].calls if subject.samples else [(x.entry, example_of(x.inputs)) for x in subject.calls]
    if any(entry == REWIND for entry, _ in calls):
        raise GgmlNdError("diff cannot rewind a model in PyTorch; record the calls without rewind")
    label = subject.samples[0].label if subject.samples else "the model's example"
    return Reference(subject.module, [entry for entry, _ in calls], partial(_calling, subject.module, calls), label)
