"""The functions and constants that the bundled ggml.h declares."""

from __future__ import annotations

import re
from functools import cache

from ggml_nd.runtime.library import bundled_folder

_OP = re.compile(r"GGML_API\s+struct ggml_tensor\s*\*\s*(\w+)\s*\(\s*struct ggml_context\s*\*\s*\w+\s*,([^()]*)\)")


@cache
def _header() -> str:
    text = (bundled_folder() / "include" / "ggml.h").read_text(encoding="utf-8")
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)


def _type_of(parameter: str) -> str:
    match = re.fullmatch(r"(.*?)\w+\s*(\[\w*\])?", " ".join(parameter.replace("const ", "").split()))
    assert match is not None
    c_type = match[1].strip()
    if match[2]:
        return f"{c_type}[{constants().get(match[2][1:-1], match[2][1:-1])}]"
    return "tensor" if c_type.replace(" ", "") == "structggml_tensor*" else c_type


@cache
def signatures() -> dict[str, tuple[str, ...]]:
    """For each function that adds a tensor to a context, the C types that follow the context."""
    return {name: tuple(map(_type_of, parameters.split(","))) for name, parameters in _OP.findall(_header())}


@cache
def constants() -> dict[str, int]:
    found = {name: int(value) for name, value in re.findall(r"#\s*define\s+(GGML_\w+)\s+(\d+)\s*\n", _header())}
    for members in re.findall(r"enum\s+\w+\s*\{([^}]*)\}", _header()):
        value = -1
        for name, base, shift in re.findall(r"(\w+)\s*(?:=\s*\(?(-?\d+)(?:\s*<<\s*(\d+))?\)?)?\s*(?:,|$)", members):
            value = found[name] = int(base) << int(shift or 0) if base else value + 1
    return found
