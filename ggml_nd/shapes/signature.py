"""Which sizes follow from the inputs' extents, and which the caller has to pass."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition, divides, sides_of
from ggml_nd.shapes.size import (
    Shape,
    Size,
    as_int,
    atoms_in,
    exact_divide,
    is_known,
    names_in,
    numbers,
    parts_of,
    substitute,
    symbol,
)


@dataclass(frozen=True)
class Signature:
    parameters: tuple[str, ...]
    definitions: Mapping[str, Size]  # each uses only parameters, extents and earlier definitions
    checks: tuple[Condition, ...]


def solve(names: Sequence[str], known: Iterable[str], conditions: Iterable[Condition]) -> Signature:
    """Defines as many of `names` as the equalities allow. Of several unknowns in one, the first is the one defined."""
    solved, pending = set(known), list(conditions)
    order = list(dict.fromkeys([*names, *names_in(sides_of(pending))]))
    parameters: set[str] = set()
    definitions: dict[str, Size] = {}
    checks: list[Condition] = []

    places = {name: place for place, name in enumerate(order)}

    def unknowns(condition: Condition) -> list[str]:
        return sorted(set(names_in([condition.left, condition.right])) - solved, key=places.__getitem__)

    pending.sort(key=lambda condition: condition.relation != "==")
    while pending:
        # Extents that name one size come first, so that `b` is read before it is looked for in `b*c`.
        alike = itertools.takewhile(lambda c: (c.relation == "==") == (pending[0].relation == "=="), pending)
        condition = pending.pop(next((index for index, c in enumerate(alike) if len(unknowns(c)) <= 1), 0))
        missing = unknowns(condition)
        solved.update(missing)
        for name in missing:
            if (isolated := isolate(name, condition)) is not None:
                total, divisor = isolated
                definitions[name], condition = total // divisor, divides(divisor, total)
                break
        parameters.update(name for name in missing if name not in definitions)
        if condition.truth() is not True:
            checks.append(condition)
    parameters.update(name for name in order if name not in solved)
    return Signature(tuple(name for name in order if name in parameters), definitions, tuple(checks))


def isolate(name: str, condition: Condition) -> tuple[Size, Size] | None:
    """`total` and `divisor`, if the condition says that name * divisor == total."""
    if condition.relation != "==":
        return None
    for total, side in ((condition.left, condition.right), (condition.right, condition.left)):
        if any(name in names_in(parts_of(atom)) for atom in atoms_in([side])):
            continue
        side = substitute(side, {name: symbol(name)})  # it may be signed
        rest = substitute(side, {name: 0})
        divisor = exact_divide(side - rest, symbol(name))
        if divisor not in (None, 0) and divisor is not None and name not in names_in([total, divisor]):
            return total - rest, divisor
    return None


def bind(
    declared: Sequence[Shape],
    actual: Sequence[Sequence[int]],
    conditions: Sequence[Condition],
    names: Sequence[str],
    given: Mapping[str, int] | None,
    signed: Collection[str] = (),
) -> dict[str, int]:
    """The value of every name, from the shapes of actual inputs and the sizes that the caller gave."""
    values = {name: as_int(value, f"the size {name}") for name, value in (given or {}).items()}
    for name, value in values.items():
        if name not in names:
            raise GgmlNdError(f"there is no size called {name!r}; the open sizes are: {', '.join(names) or 'none'}")
        if value < 0 and name not in signed:
            raise GgmlNdError(f"the size {name} is negative: {value}")
    expected, found = " and ".join(map(str, declared)), " and ".join(str(tuple(shape)) for shape in actual)
    mismatch = f"expected an input of shape {expected}, but got {found}" + "".join(
        f", {name} = {value}" for name, value in values.items()
    )
    if [len(shape) for shape in declared] != [len(shape) for shape in actual]:
        raise GgmlNdError(mismatch)
    fits = [Condition(extent, "==", size) for a, d in zip(actual, declared) for extent, size in zip(a, d)]
    if not all(is_known(shape) for shape in declared) or conditions or names:
        signature = solve(names, values, [*fits, *conditions])
        if signature.parameters:
            wanted = ", ".join(f"{name!r}: ..." for name in signature.parameters)
            raise GgmlNdError(f"the input's shape does not settle every size; pass sizes={{{wanted}}}")
        for name, definition in signature.definitions.items():
            (values[name],) = numbers([substitute(definition, values)])
    is_negative = any(value < 0 and name not in signed for name, value in values.items())
    if is_negative or not all(fit.substitute(values).truth() for fit in fits):
        raise GgmlNdError(mismatch)
    for condition in conditions:
        if not condition.substitute(values).truth():
            raise GgmlNdError(f"{condition.render()} does not hold{found and f' for an input of shape {found}'}")
    return values
