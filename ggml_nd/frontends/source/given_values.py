"""What the user says of some Python on the command line: values, shapes and line numbers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.operation_names import kind_named
from ggml_nd.frontends.source.unknowns import GivenShape
from ggml_nd.frontends.source.values import TypeName
from ggml_nd.patterns.sizes import NAME, parse_shape, parse_size, run_time_sizes

_WORDS = {"true": True, "false": False, "none": None}
_TARGET = rf"{NAME}(?:\.{NAME}|\[-?\d+\])*"


def _value(name: str, text: str) -> Any:
    if (name.endswith("dtype") or text.startswith("torch.")) and (kind := kind_named(text)):
        return TypeName(kind)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"""(['"]?)[A-Za-z][\w-]*\1""", text) and text != "inf":
        return text.strip("'\"")
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE])|inf)([eE][-+]?\d+)?", text):
        return float(text)
    if parts := re.fullmatch(r"(-?\d{1,18})/([1-9]\d{0,17})", text):
        return int(parts[1]) / int(parts[2])
    if "," in text or text[0] in "([":
        items = [_value(name, item.strip()) for item in text.strip("()[]").split(",") if item.strip()]
        if not re.search(r"[(\[].*[(\[]|\b0\d", text):  # 1,024 is no pair
            return items if text[0] == "[" else items[0] if "," not in text and items else tuple(items)
    return run_time_sizes({name: parse_size(text)})[name]


def parse_values(words: Iterable[str]) -> dict[str, Any]:
    """`p=2 ratio=0.5 size=(2, 3) mask=None mode=nearest`, also with commas between them or spaces around the signs."""
    values: dict[str, Any] = {}
    text = re.sub(r"\s*=\s*", "=", " ".join(words))
    for item in filter(None, re.split(r"[\s,]+(?=[^\s,=]*=)|(?<!,)\s+(?![^(\[]*[)\]])", text.strip(", "))):
        name, _, written = item.partition("=")
        if not written.strip(",") or not re.fullmatch(_TARGET, name):
            raise GgmlNdError(f"expected NAME=VALUE, not {item!r}; put a pattern or a line in quotes")
        if values.setdefault(name, value := _value(name, written)) != value:
            raise GgmlNdError(f"the size {name} is given twice, as {values[name]} and {value}")
    return values


def parse_given_shape(text: str) -> GivenShape:
    """`B,T`, `x=B,T` or `x=B,T:i32`."""
    match = re.fullmatch(rf"\s*(?:({_TARGET})\s*=)?(.*?)(?::\s*(?:torch\.)?(\w+))?\s*", text, re.S)
    assert match is not None
    name, dtype = match[1] or "", (match[3] or "").lower()
    return GivenShape(parse_shape(match[2]), name, kind_named(dtype) or dtype)


def parse_given_shapes(texts: Iterable[str]) -> list[GivenShape]:
    """Several may stand in one text, as in `B,C 2,3` or `x=B,C i=B`."""
    shapes: list[GivenShape] = []
    for text in texts:
        for part in re.split(rf";|(?<![,=\s])\s+(?={_TARGET}\s*=)", text):
            words = re.split(r"(?<=[\w)\]])\s+(?=[\w(\[])", part.strip())
            is_several = len(words) > 1 and "," in part and not any(word == "x" for word in words)
            shapes += map(parse_given_shape, words if is_several else [part])
    names = [shape.name for shape in shapes if shape.name]
    if twice := [name for name in names if names.count(name) > 1]:
        raise GgmlNdError(f"the shape of {twice[0]} is given twice")
    return shapes


def parse_lines(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*L?(\d{1,9})(?:\s*(?:[-:,\N{EN DASH}]|\.\.)\s*L?(\d{1,9}))?\s*", text)
    if match is None or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise GgmlNdError(f"cannot read {text!r} as lines: write the first and the last, as in 55-77")
    return int(match[1]), int(match[2] or match[1])
