"""Typical values for sizes that are known only at run time. They steer choices of speed, never results."""

from __future__ import annotations

import re

from ggml_nd.shapes.size import Atom, Choice, Quotient, Size, as_int, map_atoms

# Batches, patch sizes and scale factors are small in nearly every model.
_SMALL = re.compile(r"[bpqrs]\d?|[mprs][thw]|[thw][ps]|bs|bsz|two|three|.*(batch|patch|factor|scale|stride).*", re.I)


def _typical_atom(atom: Atom) -> int:
    if isinstance(atom, Choice):
        return typical(atom.below if typical(atom.test) < 0 else atom.otherwise)
    return 2 if not isinstance(atom, Quotient) and _SMALL.fullmatch(str(atom)) else 24


def typical(size: Size) -> int:
    return as_int(map_atoms(size, _typical_atom), "a size")
