"""ops.toml to its entries. docs/gen.md describes the format, which every later release must read."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from ggml_nd.emit.names import checked_function_name
from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.requests import from_axes, from_spec
from ggml_nd.notation.sizes import as_shape, checked_sizes, parse_axes
from ggml_nd.planner.options import Options
from ggml_nd.shapes.dtypes import DType, dtype_of
from ggml_nd.shapes.moves import Request

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
MAX_ENTRIES = 2000
_OPTIONS: dict[str, Any] = {
    "dtype": str,
    "target": str,
    "threads": int,
    "view": bool,
    "native": bool,
    "ggml": str | float | int,
}
_SPECS = ("pattern", "code", "axes")
_KEYS: dict[str, Any] = {
    "pattern": str,
    "code": str,
    "axes": list | str,
    "shape": list | str,
    "sizes": dict,
    **_OPTIONS,
}
_KINDS = {
    str: "text",
    int: "a number",
    bool: "true or false",
    dict: "a table",
    list | str: "a list or text",
    str | float | int: 'a version such as "1.0"',
}


@dataclass(frozen=True)
class Op:
    name: str
    request: Request
    dtype: DType
    options: Options


def _check_keys(table: dict[str, Any], allowed: dict[str, Any], advice: str = "") -> None:
    for key, value in table.items():
        if key not in allowed:
            raise GgmlNdError(f"unknown key {key!r}; the keys here are {', '.join(allowed)}{advice}")
        if not isinstance(value, allowed[key]):
            raise GgmlNdError(f"{key} must be {_KINDS[allowed[key]]}, not {value!r}")


def _op(name: str, entry: Any, defaults: dict[str, Any]) -> Op:
    table = defaults | (entry if isinstance(entry, dict) else {"pattern": entry})
    _check_keys(table, _KEYS)
    if sum(key in table for key in _SPECS) != 1 or ("axes" in table and "shape" not in table):
        raise GgmlNdError("it needs one of pattern, code, or axes with shape")
    shape, sizes = as_shape(table["shape"]) if "shape" in table else None, checked_sizes(table.get("sizes"))
    if shape is not None and (axes := table.get("axes")) is not None:
        request = from_axes(shape, parse_axes(axes) if isinstance(axes, str) else axes, sizes)
    else:
        request = from_spec(table.get("pattern") or table.get("code", ""), shape, sizes)
    options = Options(**{key: table[key] for key in _OPTIONS if key in table and key != "dtype"})
    return Op(checked_function_name(name), request, dtype_of(table.get("dtype", "f32")), options)


def bad_entry(name: str, error: GgmlNdError) -> GgmlNdError:
    return GgmlNdError(f"[ops.{name}]: {error}")


def read_ops(text: str) -> list[Op]:
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise GgmlNdError(f"this is not valid TOML: {error}") from None
    except RecursionError:
        raise GgmlNdError("its values are nested too deep") from None
    if document.get("version", VERSION) != VERSION:
        raise GgmlNdError(f"it has version {document['version']!r}, and this ggml-nd reads version {VERSION}")
    _check_keys(document, {"version": int, "ops": dict, **_OPTIONS}, ". An entry is a table [ops.NAME].")
    entries, defaults = document.get("ops", {}), {key: document[key] for key in _OPTIONS if key in document}
    if not 0 < len(entries) <= MAX_ENTRIES:
        raise GgmlNdError(f"it must have from 1 to {MAX_ENTRIES:,} tables [ops.NAME], but has {len(entries):,}")
    ops = []
    for name, entry in entries.items():
        try:
            ops.append(_op(name, entry, defaults))
        except GgmlNdError as error:
            raise bad_entry(name, error) from None
    return ops
