"""Inputs for a model: the example that `--shape` describes, and others at other sizes."""

from __future__ import annotations

import inspect
import math
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, resized
from ggml_nd.frontends.torch.inputs import Declared
from ggml_nd.patterns.sizes import as_shape
from ggml_nd.shapes.size import Shape, is_known, names_in, numbers, sole_atom, substitute
from ggml_nd.tools.port.sources import ModelSource

_TYPES = {"f32": torch.float32, "i32": torch.int64, "i64": torch.int64, "bool": torch.bool}
_TYPES |= {"float32": torch.float32, "float": torch.float32, "int32": torch.int64, "int64": torch.int64}
_MOST_ELEMENTS = 1 << 31


class _Given(NamedTuple):
    name: str
    shape: Shape
    dtype: Any


def _without_values(text: str, inputs: Collection[str], sizes: dict[str, int], texts: Sequence[str]) -> str:
    """`batch=2` may stand in a shape, or in the place of one. `sizes` takes its value."""

    def take(match: re.Match[str]) -> str:
        if match[1] in inputs and not text[: match.start()].strip():
            return match[0]
        sizes[match[1]] = int(match[2])
        return match[1]

    rest = re.sub(r"([^\W\d]\w*)\s*=\s*(\d+)", take, text)
    is_only_value = rest != text and any(rest.strip() in re.split(r"\W+", other) for other in texts if other != text)
    return "" if is_only_value else rest


def _parsed(text: str) -> _Given:
    match = re.fullmatch(r"\s*(?:([^\W\d]\w*)\s*=)?([^=:]*)(?::\s*(\w+))?\s*", text)
    if match is None or (match[3] and match[3].lower() not in _TYPES):
        raise GgmlNdError(
            f"write --shape {text} as [INPUT=]SIZE,SIZE,...[:f32, :i32 or :bool], and values as in batch=2 beside it"
        )
    shape = as_shape(match[2])
    if any(size < 1 if isinstance(size, int) else sole_atom(size) not in names_in([size]) for size in shape):
        raise GgmlNdError(f"each size in --shape {text} must be a name, or a number above 0")
    return _Given(match[1] or "", shape, _TYPES.get((match[3] or "").lower()))


def _made_up(source: ModelSource, given: _Given, shape: Sequence[int]) -> Any:
    is_ids, is_mask = given.name.endswith("ids"), given.name.endswith("mask")
    dtype = given.dtype or (torch.int64 if is_ids or is_mask else torch.float32)
    if is_mask or dtype == torch.bool:  # with some padding, in all rows but the first
        mask = torch.ones(shape, dtype=dtype)
        if len(shape) > 1:
            mask[1:, ..., shape[-1] - shape[-1] // 4 :] = 0
        return mask
    if dtype.is_floating_point:
        return torch.randn(shape)
    if "position" in given.name:
        return torch.arange(shape[-1]).expand(shape).clone()
    tables = [module.num_embeddings for module in source.module.modules() if isinstance(module, torch.nn.Embedding)]
    count = min(tables, default=2)  # which every table has
    count = getattr(getattr(source.module, "config", None), "vocab_size", count) if "input_ids" in given.name else count
    return torch.randint(count, shape)


def _usual_size(source: ModelSource, shape: Shape, axis: int) -> int:
    if axis == 0 and len(shape) > 1:
        return 2
    if len(shape) == 4 and axis > 1:
        side = getattr(getattr(source.module, "config", None), "image_size", None)
        side = side or getattr(source.module, "pretrained_cfg", {}).get("input_size", (224,))[-1]
        return side if isinstance(side, int) else 224
    return 16_000 if source.first_input == "input_values" and axis == 1 else 12


def input_names(source: ModelSource, example: Example) -> list[str]:
    """For each tensor of the example."""
    parameters = [*inspect.signature(source.module.forward).parameters, *[""] * len(example.arguments)]
    named = [*zip(parameters, example.arguments), *example.keywords.items()]
    return [name for name, value in named for _ in Example((value,), {}).tensors]


def usual_shapes(source: ModelSource, batch: str, names: Sequence[str] = ()) -> list[str]:
    """A `--shape` for the model's first input and for these others, where their names and its configuration tell."""
    config = getattr(source.module, "config", None)
    config = getattr(config, "encoder", None) or getattr(config, "vision_config", None) or config
    side, channels = getattr(config, "image_size", 224), getattr(config, "num_channels", 3)
    bands, frames = getattr(config, "num_mel_bins", 0), 2 * getattr(config, "max_source_positions", 0)
    features = getattr(config, "input_feat_per_channel", 0)
    sizes = {
        source.first_input: getattr(source.module, "pretrained_cfg", {}).get("input_size"),
        "input_ids": ["n"],
        "decoder_input_ids": ["m"],
        "input_values": ["n"],
        "pixel_values": [channels, *([side, side] if isinstance(side, int) else side)],
        "input_features": [bands, frames] if bands and frames else ["n", features] if features else None,
    }
    known = ((name, sizes.get(name)) for name in dict.fromkeys([source.first_input, *names]))
    return [f"{name}={','.join(map(str, [batch, *own]))}" for name, own in known if own]


def _runs_with(source: ModelSource, shapes: Sequence[str]) -> bool:
    try:
        return bool(shapes and described(source, shapes, {})[0].results_of(source.module))
    except Exception:
        return False


def _needs_shapes(source: ModelSource) -> GgmlNdError:
    """It suggests the fewest inputs with which the model runs."""
    parameters = inspect.signature(source.module.forward).parameters
    names = [name for name, x in parameters.items() if "Tensor" in str(x.annotation) or name == source.first_input]
    choices = (usual_shapes(source, "batch", own) for own in ([*{"decoder_input_ids"} & set(names)], names))
    shapes = next((own for own in choices if _runs_with(source, own)), [])
    problem = f"give one --shape for each input that you will pass. The model takes {', '.join(names)}"
    if not shapes:
        return GgmlNdError(f"{problem}; write each as in --shape {names[0]}=batch,3,224,224")
    flags = [" ".join(f"--shape {shape}" for shape in shapes), *["--generate"] * hasattr(source.module, "generate")]
    return GgmlNdError(
        "\n".join([problem, *(f"  ggml-nd port {shlex.quote(source.text)} -o ported {own}" for own in flags)])
    )


def _shapes_in(source: ModelSource, texts: Sequence[str], sizes: dict[str, int]) -> list[_Given]:
    inputs = inspect.signature(source.module.forward).parameters.keys() | (source.example or Example((), {})).keywords
    return [_parsed(text) for text in (_without_values(text, inputs, sizes, texts) for text in texts) if text]


def named_shapes(source: ModelSource, texts: Sequence[str]) -> dict[str, Shape]:
    """Each `--shape`, by the name of its input."""
    shapes, parameters = _shapes_in(source, texts, {}), inspect.signature(source.module.forward).parameters
    names = input_names(source, source.example) if source.example else dict.fromkeys([source.first_input, *parameters])
    free = (name for name in names if name not in [given.name for given in shapes])
    return {given.name or next(free, ""): given.shape for given in shapes}


def without_open_ones(example: Example, declared: Declared) -> Example:
    """Each open size is at least 2, since export would not tell it from an axis that broadcasts."""
    shapes = (
        [max(size, 2) if (at, axis) in declared else size for axis, size in enumerate(x.shape)]
        for at, x in enumerate(example.tensors)
    )
    return example.with_tensors(list(map(resized, example.tensors, shapes)))


def described(source: ModelSource, texts: Sequence[str], values: Mapping[str, int]) -> tuple[Example, Declared]:
    """The example, and the names of its open sizes."""
    sizes = dict(values)
    shapes = _shapes_in(source, texts, sizes)
    if unused := [name for name in sizes if name not in names_in(size for given in shapes for size in given.shape)]:
        raise GgmlNdError(f"no --shape has a size called {unused[0]}")
    if min(sizes.values(), default=1) < 1:
        raise GgmlNdError("an example's sizes must be above 0")
    if source.example is None:
        if not shapes:
            raise _needs_shapes(source)
        parameters = dict.fromkeys([source.first_input, *inspect.signature(source.module.forward).parameters])
        free = (name for name in parameters if name not in [given.name for given in shapes])
        shapes = [given._replace(name=given.name or next(free, "")) for given in shapes]
        if len({given.name for given in shapes} & set(parameters)) < len(shapes):
            raise GgmlNdError(f"each --shape needs another of the model's inputs: {', '.join(parameters)}")
        places, tensors = list(range(len(shapes))), [None] * len(shapes)
    else:
        names, tensors = input_names(source, source.example), source.example.tensors
        unnamed = (at for at, name in enumerate(names) if not name or name not in [given.name for given in shapes])
        places = [next(unnamed, -1) if not x.name else names.index(x.name) if x.name in names else -1 for x in shapes]
        if -1 in places or len(set(places)) < len(places):
            raise GgmlNdError(
                f"each --shape needs another of the example's {len(names)} tensors: {', '.join(filter(None, names))}"
            )
    declared = {
        (at, axis): size for at, x in zip(places, shapes) for axis, size in enumerate(x.shape) if not is_known([size])
    }
    for place, given in zip(places, shapes):
        old: Any = tensors[place]
        if old is not None and old.ndim != len(given.shape):
            raise GgmlNdError(f"the example has the shape {tuple(old.shape)}, with other axes than {given.shape}")
        if old is not None and given.dtype is not None and given.dtype.is_floating_point != old.is_floating_point():
            raise GgmlNdError(
                f"the example of shape {tuple(old.shape)} has the type {old.dtype}; change it in the file"
            )
        for axis, size in enumerate(given.shape):
            if (place, axis) in declared:  # at 1, export would not tell it from an axis that broadcasts
                sizes.setdefault(str(size), _usual_size(source, given.shape, axis) if old is None else old.shape[axis])
                sizes[str(size)] = max(sizes[str(size)], 2)
        shape = numbers(substitute(size, sizes) for size in given.shape)
        if math.prod(shape) >= _MOST_ELEMENTS:
            raise GgmlNdError(f"an input of shape {shape} is past ggml's limit of 2^31 - 1 elements")
        tensors[place] = _made_up(source, given, shape) if old is None else resized(old, shape)
    if source.example is not None:
        return source.example.with_tensors(tensors), declared
    return Example((), {**{given.name: x for given, x in zip(shapes, tensors)}, **source.keywords}), declared
