"""JSON read strictly: each value has the one type that its key allows, and no key is unknown or repeated."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection
from typing import Any, TypeVar

from ggml_nd.errors import GgmlNdError

_T = TypeVar("_T")
_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}
_MOST_SHOWN = 60


def shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}..."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise GgmlNdError(f"the key {shown(key)} stands twice in one object")
    return dict(pairs)


def parse(text: str | bytes) -> Any:
    if not isinstance(text, str | bytes | bytearray):
        raise GgmlNdError(f"expected the text of a JSON file, not {type(text).__name__}")
    try:
        plain = text.removeprefix("\N{BYTE ORDER MARK}") if isinstance(text, str) else text
        return json.loads(plain, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise GgmlNdError(str(error)) from None
    except RecursionError:
        raise GgmlNdError("its values are nested too deep") from None


def typed(value: Any, kind: type[_T], what: str) -> _T:
    if type(value) is not kind:  # to isinstance, true is a number
        raise GgmlNdError(f"{what} must be {_KINDS[kind]}, not {shown(value)}")
    return value


def list_of(value: Any, kind: type[_T], what: str) -> tuple[_T, ...]:
    return tuple(typed(item, kind, f"each of {what}") for item in typed(value, list, what))


def with_keys(value: Any, what: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Any]:
    table: dict[str, Any] = typed(value, dict, what)
    for key in table:
        if key not in required and key not in optional:
            raise GgmlNdError(
                f"{what} has the unknown key {shown(key)}; its keys are {', '.join([*required, *optional])}"
            )
    for key in required:
        if key not in table:
            raise GgmlNdError(f"the key {key!r} is missing from {what}")
    return table
