"""From a source and the command's flags to the module and the calls that `port` traces and `diff` follows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, example_of
from ggml_nd.frontends.torch.call import Call
from ggml_nd.frontends.torch.inputs import Declared
from ggml_nd.patterns.sizes import parse_assignments
from ggml_nd.runtime.program_graph import FORWARD
from ggml_nd.tools.port import examples, sample_files, samples
from ggml_nd.tools.port.samples import MOST_SAMPLES, Sample, SampleInputs
from ggml_nd.tools.port.sources import ModelSource, tokenizer_named

_DECODE_CALLS = 192  # each gives one row of logits, so the samples' tokens are fed in about so many pieces


class InputFlags(NamedTuple):
    """The flags that say what the model is called with."""

    shapes: Sequence[str]
    sizes: Sequence[str]
    samples: Sequence[str]
    generate: bool


class Subject(NamedTuple):
    module: Any
    calls: Sequence[Call]
    declared: Mapping[str, Declared]
    samples: Sequence[Sample] = ()
    example: Example | None = None  # if the calls are one of `forward`
    keys: Mapping[str, Any] = {}  # for the weights' file
    n_given: int = 0  # the samples before some were left out


def _as_series(given: Sequence[SampleInputs], inputs: Sequence[Example]) -> list[Sample]:
    """The calls of one GGUF file stay together, since each may depend on those before it."""
    by_label = groupby(zip(given, inputs), key=lambda pair: pair[0].label)
    return [Sample(label, [(FORWARD, x) for _, x in own]) for label, own in by_label]


def _described(
    source: ModelSource, flags: InputFlags, given: Sequence[SampleInputs]
) -> tuple[Example, Declared, list[Sample]]:
    """The example, which is a sample if there are any, its open sizes, and the samples as calls of `forward`."""
    sizes = parse_assignments(flags.sizes)
    if not given:
        return *examples.described(source, flags.shapes, sizes), []
    if len({tuple(x.ndim for x in sample.inputs.tensors) for sample in given}) > 1:
        raise GgmlNdError("the samples differ in the number of their inputs, or of those inputs' axes")
    # Export cannot leave a size of 1 open, so the example is a sample with few of those.
    first = min(given, key=lambda sample: sum(size == 1 for x in sample.inputs.tensors for size in x.shape))
    source = source._replace(example=first.inputs)
    example, declared = examples.described(source, flags.shapes, sizes)
    names = examples.input_names(source, example)
    fixed = [names.index(name) for name in examples.named_shapes(source, flags.shapes) if name in names]
    declared = samples.open_axes(given, declared, fixed)
    example = examples.without_open_ones(example, declared)
    return example, declared, _as_series(given, [samples.at_fixed_sizes(x, example, declared) for x in given])


def _stored(paths: Sequence[str], calls: Sequence[Call]) -> list[Sample]:
    templates = {call.entry: example_of(call.inputs) for call in calls}
    return [samples.stored_sample(Path(path), templates) for path in paths]


def _generating(source: ModelSource, flags: InputFlags) -> Subject:
    model = source.module
    if not hasattr(model, "generation_config"):
        raise GgmlNdError("--generate needs a model of transformers that generates, such as hf:distilbert/distilgpt2")
    from ggml_nd.tools.port import generating, vocabulary  # they import transformers

    has_encoder = model.config.is_encoder_decoder
    first = model.main_input_name if has_encoder else "input_ids"
    own = source.example if has_encoder and source.example and source.example.tensors else None
    source = source._replace(
        example=own and Example((), dict(zip([first], own.arguments)) | own.keywords), first_input=first
    )
    stored = [path for path in flags.samples if sample_files.kind_of(Path(path)) == sample_files.GGUF]
    every = samples.read_inputs(
        source._replace(keywords={}), [x for x in flags.samples if x not in stored], flags.shapes, [first]
    )
    given = samples.spread(every, _DECODE_CALLS // 2)
    flags = flags._replace(shapes=flags.shapes or ([] if own or given else examples.usual_shapes(source, "1")))
    example, declared, whole = _described(source, flags, given)
    inputs = [x.calls[0][1] for x in whole]
    tokens = [samples.generated_tokens(model, x.keywords) if has_encoder else x.tensors[0] for x in inputs]
    tokenizer = tokenizer_named(model.name_or_path)
    module, calls, sizes = generating.generating(
        model, tokenizer, example, declared, tokens[0][0].tolist() if tokens else []
    )
    piece, found = math.ceil(sum(x.shape[1] for x in tokens) / _DECODE_CALLS), []
    for sample, encoded, fed in zip(whole, inputs, tokens):
        pieces = fed.split(piece, 1)[: max(fed.shape[1] // piece, 1)]  # of equal length, so that samples share graphs
        decoded = (("decode", Example((x,), {})) for x in pieces)
        found.append(Sample(sample.label, [*[("encode", encoded)] * has_encoder, *decoded]))
    keys = vocabulary.vocabulary_keys(model, tokenizer, generating.start_token(model) if has_encoder else None)
    return Subject(module, calls, sizes, [*found, *_stored(stored, calls)], None, keys, len(every) + len(stored))


def subject_of(source: ModelSource, flags: InputFlags) -> Subject:
    if flags.generate:
        return _generating(source, flags)
    paths = flags.samples
    if source.calls:
        if flags.shapes or flags.sizes:
            raise GgmlNdError("a list of calls has its shapes already; open more with each call's dynamic_shapes")
        if others := [path for path in paths if sample_files.kind_of(Path(path)) != sample_files.GGUF]:
            raise GgmlNdError(f"a model with entries takes its samples as GGUF files of calls, unlike {others[0]}")
        return Subject(source.module, source.calls, {}, _stored(paths, source.calls))
    if source.exported is not None:
        if flags.shapes or flags.sizes or source.example is None:
            raise GgmlNdError(
                "a .pt2 file must hold its example, and has its shapes already; export it again to change them"
            )
        source = source._replace(module=source.exported.module())
    given = samples.read_inputs(source, paths, flags.shapes) if paths else []
    declared: Declared = {}
    if source.exported is not None and source.example is not None:
        example, found = source.example, _as_series(given, [x.inputs for x in given])
    else:
        example, declared, found = _described(source, flags, given)
    calls = [Call(FORWARD, example.arguments or example.keywords)]
    return Subject(source.module, calls, {FORWARD: declared}, found, example.copy())


def with_samples_for(subject: Subject, is_stateless: bool) -> Subject:
    """The samples that a port uses. Without state, each call of a file is a sample of its own."""
    every = subject.samples
    if is_stateless:
        every = [Sample(sample.label, [call]) for sample in every for call in sample.calls]
    return subject._replace(samples=samples.spread(every, MOST_SAMPLES), n_given=max(subject.n_given, len(every)))
