"""What the code's own names for sizes mean in the spec's terms, where the user has not said."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ggml_nd.check.trial import Trial, UnnamedError, Values
from ggml_nd.emit.axes import pieces_of
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.moves import sizes_in
from ggml_nd.shapes.size import Size, exact_divide, symbol

_MAX_READINGS = 3000
_FILLERS = ("n", "num", "size", "len", "count")
_HEAD_SIZE = re.compile(r"(head_?(dim|size)|embd_?head|d(im)?_?head)", re.I)
Candidates = Callable[[Trial, str], Sequence[Size]]


def _named(trial: Trial) -> dict[str, Size]:
    request = trial.request
    return {**request.named_sizes, **{name: symbol(name) for name in request.names}, **trial.given}


def _subject(name: str) -> str:
    """The word that says what a size counts: "head" for hparams.n_head, and "dim" for the size of a head."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]", re.split(r"\.|->", name)[-1])]
    return "dim" if _HEAD_SIZE.search(name) else next((word for word in words if word not in _FILLERS), name.lower())


def _suggested(trial: Trial, name: str) -> list[Size]:
    """The sizes whose names are like this one. `H` may be the spec's h, or the whole axis that h is part of."""
    subject, request = _subject(name), trial.request
    alike = [
        size
        for known, size in _named(trial).items()
        if subject.startswith(_subject(known)) or known[0] == subject[0] == "p"
    ]
    wholes = (*request.shape, *request.out_shape)
    return list(dict.fromkeys([*alike, *(w for size in alike for w in wholes if exact_divide(w, size) is not None)]))


def _every(trial: Trial, name: str) -> list[Size]:
    request, pieces = trial.request, pieces_of(trial.request)
    sizes = [*_named(trial).values(), *(pieces.sizes.values() if pieces else ()), *sizes_in(request.moves)]
    return list(dict.fromkeys([*_suggested(trial, name), *sizes, *request.shape]))


def _readings(trial: Trial, tried: Sequence[Values], candidates: Candidates) -> Iterator[Trial]:
    try:
        for values in tried:
            trial.run(values)
    except UnnamedError as unnamed:
        (name,) = unnamed.args
        for size in candidates(trial, name):
            yield from _readings(replace(trial, guessed={**trial.guessed, name: size}), tried, candidates)
    else:
        yield trial


def right_reading(trial: Trial, tried: Sequence[Values], candidates: Candidates = _every) -> Trial | None:
    readings = itertools.islice(_readings(replace(trial, guessed={}), tried, candidates), _MAX_READINGS)
    return next((reading for reading in readings if all(map(reading.is_right, tried))), None)


def likeliest_reading(trial: Trial, tried: Sequence[Values]) -> Trial:
    """A name is held to what it suggests, or the swap of a head count and a head size would pass as right."""
    found = right_reading(trial, tried, lambda trial, name: _suggested(trial, name) or _every(trial, name))
    if found is not None:
        return found
    readings = list(itertools.islice(_readings(trial, tried, _suggested), _MAX_READINGS))
    if readings:
        return min(readings, key=lambda reading: reading.run(tried[0])[1].failure is not None)
    guessed = next(_readings(trial, tried, _every)).guessed
    unclear = [name for name in guessed if not _suggested(trial, name)] or list(guessed)
    raise GgmlNdError(
        f"cannot tell what the code means by {', '.join(unclear)}, and no size of the spec makes it right. "
        f"Say it in the spec's terms or as a number: {unclear[0]}=..."
    )
