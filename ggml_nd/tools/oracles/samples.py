"""Small, unequal values for open sizes, under which a mistake cannot hide."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition, divides
from ggml_nd.shapes.moves import Request, sizes_in
from ggml_nd.shapes.questions import Junction, Question
from ggml_nd.shapes.signature import isolate
from ggml_nd.shapes.size import Quotient, Size, atoms_in, names_in, numbers, substitute, terms_of

_MOST_ELEMENTS = 1 << 18
_ATTEMPTS = 60
_REPAIRS = 12
_WAYS_TRIED = 4
_GUESSES = 300


def small_sizes(count: int) -> list[int]:
    """As many different sizes above 1 as keep their product small."""
    for variety in range(count, 0, -1):
        sizes = [2 + index % variety for index in range(count)]
        if math.prod(sizes) <= _MOST_ELEMENTS:
            return sizes
    spread = {round(index * count / 18) for index in range(18)}
    return [2 if index in spread else 1 for index in range(count)]


def _value(size: Size, values: Mapping[str, int]) -> int:
    return numbers([substitute(size, values)])[0]


def _is_square(size: Size) -> bool:
    return [(len(monomial), len(set(monomial))) for monomial in terms_of(size)] == [(2, 1)]


def _repair(condition: Condition, values: dict[str, int], rng: random.Random) -> None:
    """Changes one or two sizes so that the condition is more likely to hold."""
    if condition.relation == "broadcasts" or (condition.relation == "<=" and _is_square(condition.left)):
        condition = Condition(condition.left, "==", condition.right)
    left, right = condition.divisibility() or (condition.left, condition.right)
    a, b = _value(left, values), _value(right, values)
    only_left = [name for name in names_in([left]) if name in values and name not in names_in([right])]
    only_right = [name for name in names_in([right]) if name in values and name not in names_in([left])]
    if condition.relation == "!=":
        if names := [name for name in names_in([left, right]) if name in values]:
            values[rng.choice(names)] += 1
        return
    if condition.relation == "<=":
        if only_right:
            values[rng.choice(only_right)] += a - b + 1
        elif only_left:
            values[rng.choice(only_left)] = rng.randint(1, 2)
        return
    if condition.divisibility() is None:
        for name in rng.sample(only_left + only_right, len(only_left + only_right)):
            if (parts := isolate(name, condition)) is not None:
                total, divisor = (_value(part, values) for part in parts)
                if divisor and total % divisor == 0 and total // divisor > (rng.random() < 0.7):  # 1 is a last resort
                    values[name] = total // divisor
                    return
        if only_right:
            values[rng.choice(only_right)] *= max(a // max(math.gcd(a, b), 1), 1)
    if only_left:
        name = rng.choice(only_left)
        values[name] *= max(b if rng.random() < 0.7 else b // max(math.gcd(a, b), 1), 1)
    elif only_right:
        values[rng.choice(only_right)] = rng.randint(1, 8)


def samples(request: Request, conditions: Sequence[Condition]) -> Iterator[dict[str, int]]:
    """Different values for the request's names that meet the conditions; the same on every run."""
    sizes = [*request.shape, *sizes_in(request.moves)]
    quotients = [atom for atom in atoms_in(sizes) if isinstance(atom, Quotient) and len(terms_of(atom.numerator)) == 1]
    exact = [divides(atom.denominator, atom.numerator) for atom in quotients]
    rng, found = random.Random(0), []
    for attempt in range(_ATTEMPTS):
        pool = small_sizes(len(request.names))
        if attempt:
            pool = [size + attempt // 8 * (size > 1 and len(pool) < 8) for size in rng.sample(pool, len(pool))]
        values = dict(zip(request.names, pool))
        try:
            # Divisions are best exact, even where they need not be.
            for wanted in ([*conditions, *exact], conditions):
                for _ in range(_REPAIRS):
                    failed = next((c for c in wanted if not c.substitute(values).truth()), None)
                    if failed is not None:
                        _repair(failed, values, rng)
            is_fit = all(c.substitute(values).truth() for c in conditions)
            is_fit = is_fit and all(_value(size, values) >= 0 for size in sizes)
            is_empty = any(_value(size, values) == 0 and size != 0 for size in request.out_shape)
        except GgmlNdError:  # a division by 0
            continue
        if is_fit and not is_empty and values not in found:
            found.append(values)
            yield values


def _guessed(request: Request, conditions: Sequence[Condition]) -> Iterator[dict[str, int]]:
    """For conditions that no repair meets, as on a remainder."""
    rng = random.Random(0)
    for turn in range(_GUESSES):
        pool = list(range(2, 13 if len(request.names) < 6 else 9))
        pool = rng.sample(pool, len(pool)) if turn < _GUESSES // 2 else rng.choices(pool, k=len(pool))
        values = dict(zip(request.names, itertools.cycle(pool)))
        with contextlib.suppress(GgmlNdError):  # a division by 0
            if all(c.substitute(values).truth() for c in conditions) and all(
                _value(size, values) > 0 for size in (*request.shape, *request.out_shape)
            ):
                yield values


def _one_way(question: Question, turn: int) -> list[Condition]:
    """Conditions under which the answer is yes."""
    if isinstance(question, Condition):
        return [question]
    parts = question.parts if question.word == "and" else [question.parts[turn % len(question.parts)]]
    return [condition for part in parts for condition in _one_way(part, turn)]


def chosen_samples(
    request: Request, conditions: Sequence[Condition], said: Sequence[Question], is_ragged: bool = False
) -> Iterator[dict[str, int]]:
    """Those of which `said` holds. Divisions come out exact where they can, unless `is_ragged`."""
    for turn in range(_WAYS_TRIED):
        chosen = [c for question in said if isinstance(question, Junction) for c in _one_way(question, turn)]
        chosen = [c for c in chosen if set(names_in([c.left, c.right])) <= set(request.names)]
        for search in (_guessed, samples) if is_ragged else (samples, _guessed):
            yield from search(request, [*conditions, *chosen])
        if not chosen:
            break


def one_sample(request: Request, conditions: Sequence[Condition], said: Sequence[Question] = ()) -> dict[str, int]:
    for values in chosen_samples(request, conditions, said):
        return values
    raise GgmlNdError("found no small sizes that meet the conditions; give the sizes")
