"""Samples as calls of the model: with its arguments' names, types and shapes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ggml_nd.calls.state import RESET, REWIND
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example
from ggml_nd.frontends.torch.inputs import Declared
from ggml_nd.frontends.torch.module_paths import blaming
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import FORWARD
from ggml_nd.shapes.size import Size, names_in, symbol
from ggml_nd.tools.port import examples, sample_files
from ggml_nd.tools.port.executable import INPUT_NAMES
from ggml_nd.tools.port.sources import ModelSource

MOST_SAMPLES = 256
_MOST_GENERATED = 48  # tokens that an encoder's decoder is followed for


class Sample(NamedTuple):
    label: str
    calls: Sequence[tuple[str, Example]]


class SampleInputs(NamedTuple):
    label: str
    inputs: Example
    is_sequence: bool = False


def example_with(example: Example, arrays: Sequence[Any], label: str) -> Example:
    """The example with these values. A port's noise, which follows the model's own inputs, is left out."""
    if len(arrays) < len(example.tensors):
        raise GgmlNdError(f"{label} has {len(arrays)} inputs, and the model takes {len(example.tensors)}")
    tensors = []
    for place, (array, old) in enumerate(zip(map(torch.as_tensor, arrays), example.tensors)):
        shape = (1,) * (old.ndim - array.ndim) + tuple(array.shape)
        if array.is_floating_point() != old.is_floating_point() or math.prod(shape[: len(shape) - old.ndim]) != 1:
            found, wanted = (f"{str(x.dtype).removeprefix('torch.')} of shape {tuple(x.shape)}" for x in (array, old))
            raise GgmlNdError(f"{label} gives input {place} as {found}, which does not fit the model's {wanted}")
        tensors.append(array.reshape(shape[len(shape) - old.ndim :]).to(old.dtype))
    return example.with_tensors(tensors)


def stored_sample(path: Path, templates: Mapping[str, Example]) -> Sample:
    """`templates` has an example of each entry."""
    calls = []
    for entry, arrays in sample_files.stored_calls(path):
        if entry not in (*templates, RESET, REWIND):
            raise GgmlNdError(f"{path} calls {entry}, and the model's entries are {', '.join(templates)}")
        template = templates.get(entry, Example((torch.tensor(0),) * (entry == REWIND), {}))
        calls.append((entry, example_with(template, arrays, str(path))))
    return Sample(str(path), calls)


def generated_tokens(model: Any, inputs: Mapping[str, Any]) -> Any:
    """What a decoder is fed for these inputs of its encoder: its own answer."""
    with torch.no_grad(), blaming("generating the model's answer to a sample"):
        settings = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
        tokens = model.generate(**inputs, **settings, max_length=_MOST_GENERATED)["sequences"]
    return tokens[:, : max(tokens.shape[1] - 1, 1)]


def _as_keywords(source: ModelSource, inputs: Mapping[str, Any], names: Sequence[str], label: str) -> Example:
    """For a model from a hub: the inputs that `--shape` names, or else all that the model takes."""
    parameters = [*inspect.signature(source.module.forward).parameters]
    wanted = names or [name for name in dict.fromkeys([source.first_input, *parameters]) if name in inputs]
    if source.first_input not in inputs and not set(inputs) & set(parameters):
        raise GgmlNdError(f"{label} gives {', '.join(inputs)}, and the model takes {source.first_input}")
    has_decoder = getattr(getattr(source.module, "config", None), "is_encoder_decoder", False) and hasattr(
        source.module, "generate"
    )
    if has_decoder and (not names or "decoder_input_ids" in names):
        own = {name: inputs[name] for name in wanted if name in inputs}
        wanted, inputs = (
            [*dict.fromkeys([*wanted, "decoder_input_ids"])],
            {**inputs, "decoder_input_ids": generated_tokens(source.module, own)},
        )
    inputs = {"attention_mask": torch.ones_like(inputs["input_ids"]), **inputs} if "input_ids" in inputs else inputs
    if missing := [name for name in wanted if name not in inputs]:
        raise GgmlNdError(f"{label} gives {', '.join(inputs)}, but not {missing[0]}")
    return Example((), {**{name: inputs[name] for name in wanted}, **source.keywords})


def _as_example(source: ModelSource, inputs: Mapping[str, Any], label: str) -> Example:
    """For a model from a file: the processor's results by their names, or else in their order."""
    assert source.example is not None
    names = examples.input_names(source, source.example)
    others = (x for name, x in inputs.items() if name not in names)
    arrays = [inputs[name] if name in inputs else next(others, None) for name in names]
    return example_with(source.example, [x for x in arrays if x is not None], label)


def _from_arrays(source: ModelSource, arrays: Sequence[Array], names: Sequence[str], label: str) -> Example:
    if source.example is not None:
        return example_with(source.example, arrays, label)
    if not names and len(arrays) > 1:
        raise GgmlNdError(f"{label} has {len(arrays)} inputs; name each with a --shape, as in --shape input_ids=1,n")
    tensors = [torch.from_numpy(x).float() if x.dtype.kind == "f" else torch.from_numpy(x).long() for x in arrays]
    if len(tensors) < len(names):
        raise GgmlNdError(f"{label} has {len(tensors)} inputs, and --shape names {len(names)}")
    return Example((), {**dict(zip(names or [source.first_input], tensors)), **source.keywords})


def read_inputs(
    source: ModelSource, paths: Sequence[str], shapes: Sequence[str], names: Sequence[str] = ()
) -> list[SampleInputs]:
    """One call of `forward` for each sample. `names` are the inputs to take, if `shapes` does not tell."""
    named = examples.named_shapes(source, shapes)
    names, found = list(named) or names, []
    lengths = {name: shape[-1] for name, shape in named.items() if shape and isinstance(shape[-1], int)}
    for label, inputs, is_sequence in sample_files.processed(source, paths, lengths):
        own = (
            _as_keywords(source, inputs, names, label) if source.example is None else _as_example(source, inputs, label)
        )
        found.append(SampleInputs(label, own, is_sequence and not lengths))
    for path in paths:
        for entry, arrays in sample_files.stored_calls(Path(path)):
            if entry != FORWARD:
                raise GgmlNdError(f"{path} calls {entry}, and this model has only {FORWARD}")
            found.append(
                SampleInputs(
                    path, _from_arrays(source, arrays, names or sample_files.strings_in(Path(path), INPUT_NAMES), path)
                )
            )
    return found


def spread(items: Sequence[Any], most: int) -> list[Any]:
    """At most so many, from all over."""
    return [items[at * len(items) // min(most, len(items))] for at in range(min(most, len(items)))]


def open_axes(samples: Sequence[SampleInputs], declared: Declared, fixed: Collection[int]) -> Declared:
    """`declared`, and the axes that differ between samples or are a length, in the inputs that are not `fixed`."""
    shapes = [[tuple(x.shape) for x in sample.inputs.tensors] for sample in samples]
    sizes = {
        (at, axis): tuple(own[at][axis] for own in shapes) for at, x in enumerate(shapes[0]) for axis in range(len(x))
    }
    names: dict[tuple[int, ...], Size] = {sizes[place]: name for place, name in declared.items()}
    found, taken = dict(declared), set(names_in(declared.values()))
    for (at, axis), own in sizes.items():
        is_length = samples[0].is_sequence and axis == 1 == len(shapes[0][at]) - 1
        if at not in fixed and (len(set(own)) > 1 or is_length):
            if own not in names:
                names[own] = symbol(fresh_name("batch" if axis == 0 and len(shapes[0][at]) > 1 else "n", taken))
            found[at, axis] = names[own]
    return found


def at_fixed_sizes(sample: SampleInputs, example: Example, declared: Declared) -> Example:
    """The sample at the example's fixed sizes, if repeating it along the batch gets it there."""
    tensors = []
    for at, (x, old) in enumerate(zip(sample.inputs.tensors, example.tensors)):
        wanted = tuple(declared.get((at, axis), size) for axis, size in enumerate(old.shape))
        x = x.expand(len(old), *x.shape[1:]).clone() if x.ndim > 1 and len(x) == 1 and (at, 0) not in declared else x
        if x.ndim != old.ndim or any(isinstance(size, int) and size != own for size, own in zip(wanted, x.shape)):
            raise GgmlNdError(f"{sample.label} gives input {at} the shape {tuple(x.shape)}, and the port's is {wanted}")
        tensors.append(x)
    return sample.inputs.with_tensors(tensors)
