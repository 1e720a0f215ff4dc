"""What a user typed, to a request."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.einops import check_names, for_rank, input_shape, parse_pattern, pattern_moves
from ggml_nd.patterns.sizes import fresh_name
from ggml_nd.shapes.conditions import Assumptions
from ggml_nd.shapes.moves import Permute, Request, Reshape, map_sizes, sizes_in
from ggml_nd.shapes.orders import checked_permutation, checked_shape
from ggml_nd.shapes.size import Shape, Size, names_in, substitute, symbol

MAX_CHARACTERS = 20_000


def _with_sizes(shape: Shape, sizes: Mapping[str, int]) -> Shape:
    return checked_shape(substitute(size, sizes) for size in shape)


def from_axes(shape: Shape, axes: Sequence[Any], sizes: Mapping[str, int]) -> Request:
    if unknown := [name for name in sizes if name not in names_in(shape)]:
        raise GgmlNdError(f"the shape {shape} has no size called {unknown[0]!r}")
    shape = _with_sizes(shape, sizes)
    order = checked_permutation(axes, shape)
    text = f"permute({', '.join(map(str, order))}) of shape {shape}"
    return Request(text, shape, (Permute(order),), tuple(names_in(shape)))


def from_pattern(text: str, shape: Shape | None, sizes: Mapping[str, int], must_be_known: bool = False) -> Request:
    if not isinstance(text, str):
        raise GgmlNdError(f"a pattern must be text, not {text!r}")
    pattern, in_shape = parse_pattern(text), names_in(shape or ())
    check_names(pattern, {name: size for name, size in sizes.items() if name not in in_shape})
    given: dict[str, Size] = {name: size for name, size in sizes.items() if name in pattern.names}
    notes = []
    if shape is None:
        if pattern.has_ellipsis and not pattern.starts_with_ellipsis:
            notes.append("... is taken as one axis; give the input's shape if it stands for more or none")
        pattern = for_rank(pattern, pattern.default_rank)
        given = {name: given.get(name, symbol(name)) for name in pattern.names}
        shape = input_shape(pattern, given)
    shape = _with_sizes(shape, sizes)

    assumptions, taken = Assumptions(), set(in_shape)
    open_size = None if must_be_known else lambda name: symbol(fresh_name(name, taken))
    moves = pattern_moves(pattern, shape, given, assumptions, open_size)
    if (spelled := tuple(map(assumptions.simplify, shape))) != shape:
        moves = tuple(map_sizes(move, assumptions.simplify) for move in (Reshape(spelled), *moves))
    used = names_in([*shape, *sizes_in(moves)])
    names = dict.fromkeys(name for name in (*in_shape, *pattern.names, *used) if name in used)
    shown = ", ".join(f"{name} = {sizes[name]}" for name in dict.fromkeys((*in_shape, *pattern.names)) if name in sizes)
    title = " ".join(text.split()) + (f"  ({shown})" if shown else "")
    return Request(title, shape, moves, tuple(names), tuple(assumptions.conditions), notes=tuple(notes))


def is_pattern(text: str) -> bool:
    """Python has a dot, a quote or a colon somewhere, or a call or an operator and no arrow."""
    plain = text.replace("...", "")
    if re.search(r"""\w\.[^\W\d]|[)\]]\.|['":\[=]""", plain):
        return False
    return "->" in text or not re.search(r"\w\(|[+*/@<~&|]|(?<!-)>|-(?![-\s]*>)", plain)


def cleaned(text: str) -> str:
    """Pasted text, without what an editor or a web page did to it."""
    if len(text) > MAX_CHARACTERS:
        advice = "explain's --function or --lines picks from a longer file"
        raise GgmlNdError(f"a pattern or pasted code may have at most {MAX_CHARACTERS:,} characters; {advice}")
    text = text.translate({0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0xA0: " ", 0xFEFF: None})
    return text.replace("\r\n", "\n").replace("\r", "\n")


def pattern_in(text: str) -> str | None:
    """None if the text is Python."""
    code = "\n".join(line.partition("#")[0] for line in cleaned(text).split("\n")).strip()
    if not code:
        raise GgmlNdError("there is nothing to read: give a pattern, or lines of PyTorch or NumPy")
    if code[0] in "'\"" and code[0] == code[-1]:
        code = code[1:-1]
    return code if is_pattern(code) else None
