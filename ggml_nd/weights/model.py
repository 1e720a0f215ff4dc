"""A model's files: one, or the parts NAME-00001-of-00003.gguf and so on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gguf.constants import GGUFValueType, Keys

from ggml_nd.errors import GgmlNdError
from ggml_nd.weights.header import Entry, Header, read_header

_PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.I | re.S)
_NUMBER, _COUNT = Keys.Split.LLM_KV_SPLIT_NO, Keys.Split.LLM_KV_SPLIT_COUNT
_TENSORS = Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT
_MAX_PARTS = 65_535
_MOST_MISSING_NAMED = 5


@dataclass(frozen=True)
class GgufModel:
    parts: tuple[Header, ...]  # the first holds the metadata

    @property
    def is_split(self) -> bool:
        return len(self.parts) > 1

    def tensors(self) -> Iterator[tuple[Header, Entry]]:
        return ((part, entry) for part in self.parts for entry in part.entries)

    def paths_for(self, output: Path) -> list[Path]:
        """Where the parts of a copy go. `output` names any of them, or the whole model."""
        count = len(self.parts)
        if not self.is_split:
            return [output]
        if (name := _PART_NAME.fullmatch(output.name)) is None:
            return _part_paths(output.parent, output.name.removesuffix(".gguf"), count, ".gguf")
        if int(name["count"]) != count:
            raise GgmlNdError(f"{output} names one of {int(name['count'])} parts, but the model has {count}")
        return _part_paths(output.parent, name["stem"], count, name["suffix"])


def _part_paths(folder: Path, stem: str, count: int, suffix: str) -> list[Path]:
    return [folder / f"{stem}-{number:05}-of-{count:05}{suffix}" for number in range(1, count + 1)]


def _integer(header: Header, key: str) -> int | None:
    if (field := header.fields.get(key)) is None:
        return None
    if field.integers is None or field.types[0] == GGUFValueType.ARRAY or field.integers[0] < 0:
        raise GgmlNdError(f"cannot read {header.path}: its {key} is not a count")
    return field.integers[0]


def _sibling_paths(given: Header, count: int) -> list[Path]:
    problem = f"cannot read {given.path}: it is one of the {count:,} parts of a split model"
    if count > _MAX_PARTS:
        raise GgmlNdError(f"{problem}, and at most {_MAX_PARTS:,} can be")
    name = _PART_NAME.fullmatch(given.path.name)
    if name is None or int(name["count"]) != count or not 1 <= int(name["number"]) <= count:
        ending = f"-{(_integer(given, _NUMBER) or 0) + 1:05}-of-{count:05}.gguf"
        raise GgmlNdError(f"{problem}, and the others are found by its name, which must end in {ending}")
    paths = _part_paths(given.path.parent, name["stem"], count, name["suffix"])
    if missing := [str(path) for path in paths if not path.exists()]:
        more = f" and {len(missing) - _MOST_MISSING_NAMED:,} more" if len(missing) > _MOST_MISSING_NAMED else ""
        raise GgmlNdError(f"{problem}, which is missing {', '.join(missing[:_MOST_MISSING_NAMED])}{more}")
    return paths


def _padded_like(part: Header, first: Header) -> Header:
    """The gguf package pads every part to a custom alignment, but records it in the first alone."""
    if Keys.General.ALIGNMENT in part.fields or not part.entries:
        return part
    start = part.end + -part.end % first.alignment
    end = start + max(entry.offset + entry.byte_count for entry in part.entries)
    return replace(part, data_start=start) if len(part.data) == end + -end % first.alignment else part


def _check_parts(model: GgufModel) -> None:
    count, total = len(model.parts), sum(len(part.entries) for part in model.parts)
    homes: dict[str, Header] = {}
    for index, part in enumerate(model.parts):
        number, of = _integer(part, _NUMBER), _integer(part, _COUNT)
        if (number, of) != (index, count):
            claim = "no part" if number is None or of is None else f"part {number + 1} of {of}"
            raise GgmlNdError(f"cannot read {part.path}: its keys say that it is {claim}, unlike its name")
        for entry in part.entries:
            if (home := homes.setdefault(entry.name, part)) is not part:
                raise GgmlNdError(f"cannot read {part.path}: the tensor {entry.name!r} stands in {home.path} too")
    for part in model.parts:
        if (claimed := _integer(part, _TENSORS)) not in (None, total):
            problem = f"it belongs to a model of {claimed:,} tensors, but these parts hold {total:,}"
            raise GgmlNdError(f"cannot read {part.path}: {problem}")


def read_model(path: str | os.PathLike[str]) -> GgufModel:
    """Any part stands for the whole."""
    given = read_header(path)
    count = _integer(given, _COUNT) or 1  # llama-gguf-split --merge leaves a count of 0
    if count == 1:
        return GgufModel((given,))
    first, *others = (given if path == given.path else read_header(path) for path in _sibling_paths(given, count))
    model = GgufModel((first, *(_padded_like(part, first) for part in others)))
    _check_parts(model)
    return model
