"""The files of `--sample`: images, sound and text, through the model's own processor, and GGUF files of inputs."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGUFReader

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.module_paths import blaming
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.program_graph import FORWARD
from ggml_nd.tensor.gguf_files import load
from ggml_nd.tools.port.executable import CALLS
from ggml_nd.tools.port.sources import ModelSource, package, tokenizer_named
from ggml_nd.weights.header import read_header

IMAGE, SOUND, TEXT, GGUF = "an image", "sound", "text", "inputs"
_KINDS = {
    IMAGE: (".jpg", ".jpeg", ".png", ".bmp", ".webp"),
    SOUND: (".wav", ".flac", ".ogg", ".mp3"),
    TEXT: (".txt",),
    GGUF: (".gguf",),
}


class Processed(NamedTuple):
    label: str
    inputs: dict[str, Any]  # by the names of the model's arguments, each with a batch of 1
    is_sequence: bool  # whether other samples of its kind have other lengths


class StoredCall(NamedTuple):
    entry: str
    arrays: list[Array]


def kind_of(path: Path) -> str:
    if not path.is_file():
        raise GgmlNdError(
            f"{path} is a folder; give its files, as in {path / '*'}" if path.is_dir() else f"there is no file {path}"
        )
    for kind, endings in _KINDS.items():
        if path.suffix.lower() in endings:
            return kind
    raise GgmlNdError(
        f"a sample's name ends in one of {' '.join(x for own in _KINDS.values() for x in own)}, unlike {path}"
    )


def strings_in(path: Path, key: str) -> list[str]:
    if key not in read_header(path).fields:
        return []
    with blaming(f"reading {key} in {path}"):
        return [str(text) for text in GGUFReader(path).fields[key].contents()]


def stored_calls(path: Path) -> list[StoredCall]:
    """The calls of a file like `main`'s IN. Other kinds of file have none."""
    if kind_of(path) != GGUF:
        return []
    tensors = load(path, None)

    def inputs(prefix: str) -> list[Array]:
        count = sum(bool(re.fullmatch(rf"{re.escape(prefix)}input\.\d+", name)) for name in tensors)
        if missing := [name for at in range(count) if (name := f"{prefix}input.{at}") not in tensors]:
            raise GgmlNdError(f"{path} has no tensor {missing[0]}")
        return [np.array(tensors[f"{prefix}input.{at}"]) for at in range(count)]

    if entries := strings_in(path, CALLS):
        return [StoredCall(entry, inputs(f"call.{number}.")) for number, entry in enumerate(entries)]
    if not inputs(""):
        raise GgmlNdError(f"{path} has neither the tensor input.0 nor the strings {CALLS}")
    return [StoredCall(FORWARD, inputs(""))]


def _origin(source: ModelSource, kind: str) -> str:
    """The name under which transformers has the model's processor."""
    names = (getattr(getattr(part, "config", None), "name_or_path", "") for part in source.module.modules())
    if name := source.checkpoint or next(filter(None, names), ""):
        return str(name)
    raise GgmlNdError(
        f"the model has no processor that could prepare {kind}; give its inputs as a GGUF file, with input.0"
    )


def _images(source: ModelSource, paths: Sequence[Path], _: Mapping[str, int]) -> Iterator[Processed]:
    if of_timm := next((x for x in source.module.modules() if hasattr(x, "pretrained_cfg")), None):
        data = package("timm").data
        transform = data.create_transform(**data.resolve_model_data_config(of_timm))

        def prepare(image: Any) -> dict[str, Any]:
            return {source.first_input: transform(image)[None]}

    else:
        with blaming("loading the model's image processor"):
            processor = package("transformers").AutoImageProcessor.from_pretrained(_origin(source, IMAGE))
        prepare = partial(processor, return_tensors="pt")
    package("PIL", "pillow")
    files, turning = (importlib.import_module(f"PIL.{name}") for name in ("Image", "ImageOps"))
    for path in paths:
        with blaming(f"reading {path}"):
            image = turning.exif_transpose(files.open(path))
            image = image.point(lambda x: x / 257) if image.mode.startswith("I;16") else image  # convert would clip it
            yield Processed(str(path), dict(prepare(image.convert("RGB"))), False)


def _padding(lengths: Mapping[str, int], name: str) -> dict[str, Any]:
    return {"padding": "max_length", "max_length": lengths[name], "truncation": True} if name in lengths else {}


def _sounds(source: ModelSource, paths: Sequence[Path], lengths: Mapping[str, int]) -> Iterator[Processed]:
    with blaming("loading the model's feature extractor"):
        extractor = package("transformers").AutoFeatureExtractor.from_pretrained(_origin(source, SOUND))
        rate = extractor.sampling_rate
    for path in paths:
        with blaming(f"reading {path}"):
            frames, own_rate = package("soundfile").read(path, dtype="float32", always_2d=True)
            if not len(frames):
                raise GgmlNdError(f"{path} holds no sound")
            wave = package("soxr").resample(frames.mean(1), own_rate, rate)
            inputs = dict(extractor(wave, sampling_rate=rate, return_tensors="pt", **_padding(lengths, "input_values")))
        yield Processed(str(path), inputs, "input_values" in inputs)


def _texts(source: ModelSource, paths: Sequence[Path], lengths: Mapping[str, int]) -> Iterator[Processed]:
    if (tokenizer := tokenizer_named(_origin(source, TEXT))) is None:
        raise GgmlNdError("the model has no tokenizer that could prepare text; give its inputs as a GGUF file")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for path in paths:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise GgmlNdError(f"{path} is not UTF-8 text; save it with that encoding")
        lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if not lines:
            raise GgmlNdError(f"{path} holds no text")
        for number, line in lines:
            inputs = tokenizer(line, return_tensors="pt", **{"truncation": True} | _padding(lengths, "input_ids"))
            yield Processed(f"{path}:{number}", dict(inputs), True)


def processed(source: ModelSource, names: Sequence[str], lengths: Mapping[str, int]) -> list[Processed]:
    """`lengths` has the inputs that are cut or padded. Samples of several kinds are paired, as CLIP needs."""
    paths, groups = list(map(Path, names)), []
    for kind, prepare in ((TEXT, _texts), (IMAGE, _images), (SOUND, _sounds)):
        if own := [path for path in paths if kind_of(path) == kind]:
            groups.append(list(prepare(source, own, lengths)))
    paired = zip(range(max(map(len, groups), default=0)), *map(cycle, groups))
    return [
        Processed(
            " with ".join(x.label for x in parts),
            {name: value for x in parts for name, value in x.inputs.items() if isinstance(value, torch.Tensor)},
            any(x.is_sequence for x in parts),
        )
        for _, *parts in paired
    ]
