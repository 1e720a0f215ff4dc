"""ops.toml to its entries. docs/gen.md describes the format, which every later release must read."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ggml_nd.codegen.names import checked_function_name, is_free_function_name
from ggml_nd.codegen.prelude import Parameter
from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.requests import from_axes
from ggml_nd.patterns.sizes import as_shape, parse_axes
from ggml_nd.planner.options import Options
from ggml_nd.shapes.dtypes import DType, dtype_of
from ggml_nd.shapes.moves import Request
from ggml_nd.shapes.size import Size
from ggml_nd.tools.gen.ops_sizes import own_numbers, read_parameters, read_sizes, tied, with_parameters
from ggml_nd.tools.specs import from_spec

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSIONS = (1, 2)  # 2 only adds keys, which a file may use whatever version it names
MAX_ENTRIES = 2000
_VERSION = str | float | int
_OPTIONS: dict[str, Any] = {"target": str, "threads": int, "view": bool, "native": bool, "ggml": _VERSION}
_DEFAULTS: dict[str, Any] = {"dtype": str, **_OPTIONS, "namespace": str}
_SPECS = ("pattern", "code", "axes")
_KEYS: dict[str, Any] = {"pattern": str, "code": str, "axes": list | str, "shape": list | str, "sizes": dict}
_KEYS |= {**_DEFAULTS, "name": str, "params": list | str, "when": str, "otherwise": list | str}
_KINDS = {str: "text", int: "a number", bool: "true or false", dict: "a table", list | str: "a list or text"}
_KINDS[_VERSION] = 'a version such as "1.0"'


@dataclass(frozen=True)
class OpsEntry:
    key: str  # of its table
    name: str
    namespaces: tuple[str, ...]
    parameters: Sequence[Parameter] | None
    requests: Sequence[Request]  # two, if a flag chooses
    dtype: DType
    options: Options


def _check_keys(table: dict[str, Any], allowed: dict[str, Any], advice: str = "") -> None:
    for key, value in table.items():
        if key not in allowed:
            raise GgmlNdError(f"unknown key {key!r}; the keys here are {', '.join(allowed)}{advice}")
        if not isinstance(value, allowed[key]):
            raise GgmlNdError(f"{key} must be {_KINDS[allowed[key]]}, not {value!r}")


def _request(table: dict[str, Any], spec: Any, sizes: Mapping[str, Size]) -> Request:
    shape = as_shape(table["shape"]) if "shape" in table else None
    known = own_numbers(table.get("sizes", {}), sizes, f"{spec} {shape}")
    if shape is not None and "axes" in table:
        return tied(from_axes(shape, parse_axes(spec) if isinstance(spec, str) else spec, known), sizes)
    if not isinstance(spec, str):
        raise GgmlNdError(f"otherwise must be text, not {spec!r}")
    return tied(from_spec(spec, shape, known), sizes)


def _namespaces(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.strip().removeprefix("::").split("::")) if text.strip() else ()
    for name in names:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not (name == "ggml" or is_free_function_name(name)):
            raise GgmlNdError(
                f"the namespace {text!r} must be names with :: between them, none reserved in C++ or ggml"
            )
    return names


def _op(key: str, entry: Any, defaults: dict[str, Any]) -> OpsEntry:
    table = defaults | (entry if isinstance(entry, dict) else {"pattern": entry})
    _check_keys(table, _KEYS)
    if sum(spec in table for spec in _SPECS) != 1 or ("axes" in table and "shape" not in table):
        raise GgmlNdError("it needs one of pattern, code, or axes with shape")
    if ("when" in table) != ("otherwise" in table) or ("when" in table and "params" not in table):
        raise GgmlNdError("a choice of two patterns needs all of when, otherwise and params")
    sizes, parameters = read_sizes(table.get("sizes", {})), None
    requests = [_request(table, table[spec], sizes) for spec in (*_SPECS, "otherwise") if spec in table]
    if "params" in table:
        parameters = read_parameters(table["params"], table["when"].strip() if "when" in table else None)
        requests = with_parameters(requests, parameters, sizes)
    name, namespaces = checked_function_name(table.get("name", key)), _namespaces(table.get("namespace", ""))
    options = Options.given(**{option: table[option] for option in _OPTIONS if option in table})
    return OpsEntry(key, name, namespaces, parameters, requests, dtype_of(table.get("dtype", "f32")), options)


def _argument_counts(op: OpsEntry) -> set[int] | None:
    if op.parameters is None:
        return None
    return set(range(sum(parameter.default is None for parameter in op.parameters), len(op.parameters) + 1))


def _check_names(ops: Sequence[OpsEntry]) -> None:
    """Functions may share a name if the number of arguments tells them apart."""
    namespaces = {op.namespaces[:depth] for op in ops for depth in range(1, len(op.namespaces) + 1)}
    seen: dict[tuple[str, ...], list[OpsEntry]] = {}
    for op in ops:
        full = (*op.namespaces, op.name)
        if full in namespaces:
            raise bad_entry(op.key, GgmlNdError(f"{'::'.join(full)} is the name of a namespace too"))
        for other in seen.setdefault(full, []):
            ours, theirs = _argument_counts(op), _argument_counts(other)
            if ours is None or theirs is None or ours & theirs:
                problem = f"[ops.{other.key}] is called {op.name} too, so both need params that differ in number"
                raise bad_entry(op.key, GgmlNdError(problem))
        seen[full].append(op)


def bad_entry(name: str, error: GgmlNdError) -> GgmlNdError:
    return GgmlNdError(f"[ops.{name}]: {error}")


def read_ops(text: str) -> list[OpsEntry]:
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise GgmlNdError(f"this is not valid TOML: {error}") from None
    except RecursionError:
        raise GgmlNdError("its values are nested too deep") from None
    if document.get("version", 1) not in VERSIONS:
        raise GgmlNdError(f"it has version {document['version']!r}, and this ggml-nd reads 1 to {VERSIONS[-1]}")
    _check_keys(document, {"version": int, "ops": dict, **_DEFAULTS}, ". An entry is a table [ops.NAME].")
    entries, defaults = document.get("ops", {}), {key: document[key] for key in _DEFAULTS if key in document}
    if not 0 < len(entries) <= MAX_ENTRIES:
        raise GgmlNdError(f"it must have from 1 to {MAX_ENTRIES:,} tables [ops.NAME], but has {len(entries):,}")
    ops = []
    for name, entry in entries.items():
        try:
            ops.append(_op(name, entry, defaults))
        except GgmlNdError as error:
            raise bad_entry(name, error) from None
    _check_names(ops)
    return ops
