"""The keys `sizes` and `params` of an entry in ops.toml."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ggml_nd.codegen.prelude import Parameter
from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.sizes import NAME, checked_sizes, parse_size
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.moves import Request
from ggml_nd.shapes.size import Size, names_in, substitute, symbol

_PARAMETER = re.compile(rf"\s*(?P<name>{NAME})\s*(=\s*(?P<default>\S+)\s*)?")
_TRUTHS = {"true": True, "false": False}


def read_sizes(table: Mapping[str, Any]) -> dict[str, Size]:
    """Each size as a number, or in terms of names that the table leaves open."""
    texts = {name: value for name, value in table.items() if isinstance(value, str) and re.search(NAME, value)}
    sizes: dict[str, Size] = {**checked_sizes({name: value for name, value in table.items() if name not in texts})}
    pending = {name: parse_size(text) for name, text in texts.items()}
    while pending:
        ready = [name for name, size in pending.items() if not pending.keys() & set(names_in([size]))]
        if not ready:
            raise GgmlNdError(f"in sizes, {' and '.join(pending)} cannot be worked out, as the ties form a circle")
        sizes |= {name: substitute(pending.pop(name), sizes) for name in ready}
    return sizes


def own_numbers(table: Mapping[str, Any], sizes: Mapping[str, Size], text: str) -> dict[str, int]:
    """The known sizes, without those that only other sizes refer to, which the pattern would not know."""
    referred = {word for value in table.values() if isinstance(value, str) for word in re.findall(NAME, value)}
    foreign = referred - set(re.findall(NAME, text))
    return checked_sizes({name: size for name, size in sizes.items() if isinstance(size, int) and name not in foreign})


def _with_condition(request: Request, left: Size, right: Size) -> Request:
    condition = Condition(left, "==", right)
    if condition.truth() is False:
        raise GgmlNdError(f"{condition.render()} can never hold")
    names = tuple(dict.fromkeys([*request.names, *names_in([left, right])]))
    return replace(request, names=names, conditions=(*request.conditions, condition))


def tied(request: Request, sizes: Mapping[str, Size]) -> Request:
    """A new name takes the place of the first one that is tied to it."""
    ties = {name: size for name, size in sizes.items() if not isinstance(size, int)}
    if not ties:
        return request
    if unknown := [name for name in ties if name not in (*request.names, *request.named_sizes)]:
        known = ", ".join(request.names) or "none"
        raise GgmlNdError(f"sizes ties {unknown[0]}, which is no open size here; those are: {known}")
    names = dict.fromkeys(new for old in request.names for new in names_in([ties.get(old, symbol(old))]))
    shown = ", ".join(f"{name} = {size}" for name, size in ties.items())
    result = replace(request.substitute(ties), names=tuple(names), notes=(*request.notes, f"with {shown}"))
    if request.inferred in ties:
        result = replace(result, inferred="")
    # Some axes are no open sizes, since theirs follow from the shape.
    for name in dict.fromkeys([*ties, *names_in(ties.values())]):
        if name not in request.names and name in request.named_sizes:
            result = _with_condition(result, ties.get(name, symbol(name)), result.named_sizes[name])
    return result


def read_parameters(items: Sequence[Any] | str, flag: str | None) -> list[Parameter]:
    parameters: list[Parameter] = []
    for item in filter(str.strip, items.split(",")) if isinstance(items, str) else items:
        if not isinstance(item, str) or (found := _PARAMETER.fullmatch(item)) is None:
            raise GgmlNdError(f'each of params must be a name, or a name with a default as in "b = 1", not {item!r}')
        name, text, default = found["name"], found["default"], None
        if name in (parameter.name for parameter in parameters):
            raise GgmlNdError(f"params has {name} twice")
        if text is None and parameters and parameters[-1].default is not None:
            raise GgmlNdError(f"{name} needs a default in params, as the parameter before it has one")
        if text is not None and name != flag and text.lower() in _TRUTHS:
            raise GgmlNdError(
                f'{name} is true or false, so it must choose a pattern: add when = "{name}" and otherwise'
            )
        if text is not None and name == flag and text.lower() not in _TRUTHS:
            raise GgmlNdError(f"the default of {name} must be true or false, not {text}")
        if text is not None:
            default = _TRUTHS[text.lower()] if name == flag else checked_sizes({name: parse_size(text)})[name]
        parameters.append(Parameter(name, default, name == flag))
    if flag is not None and not any(parameter.is_flag for parameter in parameters):
        raise GgmlNdError(f"params must list {flag}, which `when` tests")
    return parameters


def with_parameters(
    requests: Sequence[Request], parameters: Sequence[Parameter], sizes: Mapping[str, Size]
) -> list[Request]:
    """A parameter for a size that is settled otherwise must equal it."""
    results = list(requests)
    for parameter in parameters:
        name = parameter.name
        meanings = [
            symbol(name) if name in request.names else sizes.get(name, request.named_sizes.get(name))
            for request in requests
        ]
        is_a_size = any(meaning is not None for meaning in meanings)
        if parameter.is_flag and is_a_size:
            raise GgmlNdError(f"`when` names the size {name}, but needs a parameter of its own")
        if not parameter.is_flag and not is_a_size:
            known = ", ".join(dict.fromkeys(other for request in requests for other in request.names)) or "none"
            raise GgmlNdError(f"params has {name}, which is no size here; the open ones are: {known}")
        for index, meaning in enumerate(meanings):
            if meaning is not None and meaning != symbol(name):
                results[index] = _with_condition(results[index], symbol(name), meaning)
    return results
