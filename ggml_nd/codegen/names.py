"""A user's names and text, made safe to print as code."""

from __future__ import annotations

import itertools
import keyword
import re
import unicodedata
from functools import cache
from pathlib import Path

from ggml_nd.errors import GgmlNdError

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
# Macros of the compiler, of the headers that ggml.h includes, and of the headers that ports usually include.
_MACROS = """
    BUFSIZ EOF FILE I INFINITY L_ctermid L_cuserid L_tmpnam NAN NULL P_tmpdir assert complex errno far i386 linux near
    offsetof stderr stdin stdout unix
"""
# Ports often start their own helpers with ggml_, so only these prefixes are refused outright.
_TAKEN_FORMS = re.compile(r"main|std|ggml|(ggml_(backend|nd|cpu)|GGML|GGUF)_.*|_[A-Z_].*")
_RESERVED = frozenset((_KEYWORDS + _MACROS).split())
_RESERVED_FORMS = re.compile(r"(ggml|gguf)(_.*)?|(GGML|SEEK|M|_[A-Z_]).*_.*|_[A-Z_].*|[A-Z].*_(MAX|MIN|WIDTH)|\w{3,}_t")
_MAX_COMMENT_LINES = 60


def is_reserved(name: str) -> bool:
    return name in _RESERVED or keyword.iskeyword(name) or bool(_RESERVED_FORMS.fullmatch(name))


def identifier(name: str, taken: set[str]) -> str:
    """The name, or one like it, that is free in both C and Python. It is added to `taken`."""
    words = (
        c if c.isascii() else unicodedata.name(c, "u").split()[-1].lower() for c in unicodedata.normalize("NFKC", name)
    )
    plain = re.sub(r"\W", "_", "".join(words), flags=re.ASCII)
    plain = (
        plain
        if re.match(r"[A-Za-z]", plain) and not re.match(r"(?i)ggml_|gguf_|seek_", plain)
        else f"n_{plain.lstrip('_')}"
    )
    candidate, number = plain, 1
    while candidate in taken or is_reserved(candidate):
        candidate, number = (f"{plain}_" if number == 1 else f"{plain}_{number}"), number + 1
        if number > 2 and is_reserved(candidate):
            plain = f"n_{plain}"
    taken.add(candidate)
    return candidate


def numbered(name: str, taken: set[str]) -> str:
    """Like `identifier`, but a name that is taken gets a number: a second `q` is `q_2`."""
    candidates = (identifier(name if number == 1 else f"{name}_{number}", set()) for number in itertools.count(1))
    return identifier(next(candidate for candidate in candidates if candidate not in taken), taken)


def checked_function_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise GgmlNdError(f"the function name {name!r} is no identifier: use letters, digits and _")
    if not is_free_function_name(name):
        raise GgmlNdError(f"the function name {name!r} is reserved in C, C++, Python or ggml; choose another")
    return name


@cache
def _taken_names() -> frozenset[str]:
    """The names that the headers of ggml and of C declare, as listed by scripts/list_taken_names.py."""
    return frozenset(Path(__file__).with_name("taken_names.txt").read_text(encoding="ascii").split())


def is_free_function_name(name: str) -> bool:
    return not (name in _RESERVED or keyword.iskeyword(name) or name in _taken_names() or _TAKEN_FORMS.fullmatch(name))


def comment_lines(text: str) -> list[str]:
    """The text as lines that are safe in a comment: none ends the comment, or extends it over the next line."""
    lines = []
    for line in text.splitlines():
        line = "".join(c if c.isprintable() else " " for c in line)
        line = re.sub(r"(?<=\?)(?=\?)|(?<=\*)(?=/)|(?<=/)(?=\*)", " ", line).rstrip(" \\")
        lines += [line] if line else []
    return lines if len(lines) <= _MAX_COMMENT_LINES else [*lines[:_MAX_COMMENT_LINES], "..."]
