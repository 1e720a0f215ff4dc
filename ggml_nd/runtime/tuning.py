"""Racing the best candidates on a device."""

from __future__ import annotations

import random
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ggml_nd.calls.targets import ANY
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.options import Options
from ggml_nd.planner.plan_json import steps_of
from ggml_nd.planner.rewrite import Rewrite, lower
from ggml_nd.runtime import library
from ggml_nd.runtime.building import byte_count
from ggml_nd.runtime.chain import Buffers, Chain
from ggml_nd.runtime.devices import Backend, available_cores
from ggml_nd.runtime.memory import allocate
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.shapes.moves import Request

_CANDIDATES = 8
_SECONDS_PER_RACE = 0.25
_COLD_SECONDS = 0.1


def median_seconds(
    contestants: Sequence[Callable[[], object]],
    budget: float,
    least_rounds: int = 5,
    warm: bool = False,
    clock: Callable[[], float] = time.perf_counter,
    pause: float = 0.0,
) -> list[float]:
    """Runs them in turn, so that a machine's changing speed hits all alike.

    Each inherits the caches as another left them, so the order changes from round to round. With `warm`, each runs
    twice and the second counts, unless it runs so long that the caches do not matter. A `pause` before each turn
    lets the threads of the last one stop spinning.
    """
    times: list[list[float]] = [[] for _ in contestants]
    firsts = [timeit.timeit(contestant, timer=clock, number=1) for contestant in contestants]
    turns, shuffle = list(zip(contestants, times, firsts)), random.Random(0).shuffle
    deadline = time.perf_counter() + budget
    while len(times[0]) < least_rounds or time.perf_counter() < deadline:
        shuffle(turns)
        for contestant, samples, first_seconds in turns:
            if pause:
                time.sleep(pause)
            if warm and first_seconds < _COLD_SECONDS:
                contestant()
            start = clock()
            contestant()
            samples.append(clock() - start)
    return [statistics.median(samples) for samples in times]


def tuned(rewrite: Rewrite, backend: Backend) -> Rewrite:
    if rewrite.request.names:
        raise GgmlNdError(f"tuning needs every size, but these are open: {', '.join(rewrite.request.names)}")
    choices = (lower(rewrite.request, rewrite.dtype, replace(rewrite.options, choice=k)) for k in range(_CANDIDATES))
    best, *others = {str(steps_of(choice)): choice for choice in choices}.values()
    if not others:
        return best
    data = allocate((byte_count(rewrite.source),), np.dtype(np.uint8))
    data.fill(1)
    # In pairs, since on a GPU each candidate needs memory of its own.
    buffers: Buffers = {}
    champion = Chain(backend, best.source, best.result, data, buffers)
    for other in others:
        challenger = Chain(backend, other.source, other.result, data, buffers)
        held, tried = median_seconds([champion.graph.compute, challenger.graph.compute], _SECONDS_PER_RACE, 3)
        if tried < held:
            best, champion = other, challenger
    return best


def rewrite_for(request: Request, dtype: Any, options: Options, tune: bool | str) -> Rewrite:
    """`tune` races the best candidates: on the device that it names, or else on the target's."""
    rewrite = lower(request, dtype_of(dtype), options)
    if not tune:
        return rewrite
    device = tune if isinstance(tune, str) else "cpu" if options.target is ANY else options.target.name
    return tuned(rewrite, Backend(library.default(), device, min(options.threads, available_cores())))
