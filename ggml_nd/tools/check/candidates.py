"""The sizes of a spec that a name in the code could mean."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from ggml_nd.shapes.moves import Slice
from ggml_nd.shapes.size import Size, from_terms, terms_of
from ggml_nd.tools.check.cpp.values import Unresolved
from ggml_nd.tools.check.spec import Spec

_MAX_PRODUCTS = 1500
_FILLERS = ("n", "num", "size", "len", "count")
_HEAD_SIZE = re.compile(r"(head_?(dim|size)|embd_?head|d(im)?_?head)", re.I)
_SYNONYMS = {"x": "w", "nx": "w", "y": "h", "ny": "h", "seqs": "batch"}


def _subject(name: str) -> str:
    """The word in a name that says what it counts: "head" for hparams.n_head, and "dim" for the size of a head."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]", name.rpartition(".")[2])]
    if words and words[-1] in _SYNONYMS:
        return _SYNONYMS[words[-1]]
    return "dim" if _HEAD_SIZE.search(name) else next((word for word in words if word not in _FILLERS), name.lower())


def _primes(number: int) -> list[int]:
    primes, prime = [], 2
    while prime * prime <= number and prime < 1 << 16:
        while number % prime == 0:
            primes.append(prime)
            number //= prime
        prime += 1
    return [*primes, number] if number > 1 else primes


def _factors(size: Size) -> list[Size]:
    terms = list(terms_of(size).items())
    if len(terms) != 1:
        return [size] if terms else []
    return [*_primes(abs(terms[0][1])), *(from_terms({(atom,): 1}) for atom in terms[0][0])]


class Candidates:
    def __init__(self, spec: Spec, shared: Mapping[str, Size]) -> None:
        self._spec, self._shared = spec, shared
        self.is_complete = True

    @cached_property
    def plain(self) -> list[Size]:
        """The sizes to try first as the meaning of an unknown name in the C: those in the spec, and their factors."""
        ends = [move.start + move.count for move in self._spec.moves() if isinstance(move, Slice)]
        sizes = [*self._shared.values(), *self._spec.sizes, *ends]
        sizes += [factor for size in sizes for factor in _factors(size)]
        positive = (-size if all(count < 0 for count in terms_of(size).values()) else size for size in sizes)
        return [*dict.fromkeys(size for size in positive if size not in (0, 1)), 1]

    @cached_property
    def products(self) -> list[Size]:
        """The second round: the plain candidates, and every product of a tensor's axes or of their factors, simplest
        first.
        """
        found = dict.fromkeys(self.plain)
        for part in self._spec.parts:
            divisors: dict[Size, None] = {1: None}
            for factor in (factor for size in part.shape for factor in _factors(size)):
                divisors.update(dict.fromkeys([divisor * factor for divisor in divisors]))
                if len(divisors) > _MAX_PRODUCTS:
                    self.is_complete = False
                    break
            found.update(dict.fromkeys(sorted(divisors, key=lambda size: len(_factors(size)))))
        return list(found)

    @cached_property
    def unlikely(self) -> list[Size]:
        """The last round, which adds multiples and neighbours.

        They suit a name that the code adds to, divides, or uses in an offset.
        """
        starts = [move.start for move in self._spec.moves() if isinstance(move, Slice)]
        multiples = [size * factor for factor in (2, 3, 4, *starts) for size in self.products]
        neighbours = [size + step for size in self.plain for step in (1, -1)] + [-size for size in self.plain]
        return list(dict.fromkeys([*self.products, 2, 3, 4, *neighbours, *multiples[:_MAX_PRODUCTS], 0]))

    def ordered(self, unknown: Unresolved, sizes: Sequence[Size], taken: Sequence[Size]) -> list[Size]:
        """Sorts the candidates for a name: its default first, then sizes with similar names.

        The order only decides which reading is shown.
        """
        subjects = [_subject(name) for name in (unknown.name, *unknown.aliases)]
        alike = [
            size
            for known, size in self._shared.items()
            if any(subject.startswith(_subject(known)) or known[0] == subject[0] == "p" for subject in subjects)
        ]
        first = [*([] if unknown.default is None else [unknown.default.value]), *(s for s in alike if s not in taken)]
        return list(dict.fromkeys([*first, *sorted(sizes, key=lambda size: size in taken or size == 1)]))
