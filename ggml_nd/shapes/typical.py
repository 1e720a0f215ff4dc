"""Typical values for sizes that are known only at run time. They steer choices of speed, never results."""

from __future__ import annotations

import re

from ggml_nd.shapes.size import Atom, Quotient, Size, as_int, map_atoms

# Batches, patch sizes and scale factors are small in nearly every model.
_SMALL = re.compile(r"[bpqrs]\d?|[mprs][thw]|[thw][ps]|bs|bsz|two|three|.*(batch|patch|factor|scale|stride).*", re.I)


def _typical_atom(atom: Atom) -> int:
    return 2 if not isinstance(atom, Quotient) and _SMALL.fullmatch(atom) else 24


def typical(size: Size) -> int:
    return as_int(map_atoms(size, _typical_atom), "a size")
