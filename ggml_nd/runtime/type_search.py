"""`weights="auto"`: a type for each matrix, for the smallest file whose outputs stay within an error on samples.

Small errors add in their squares. So the outputs' squared error is modelled as a sum over the matrices, of each one's
own error in its type times its *sensitivity*. Sensitivities are measured by quantizing one group of matrices at a time.
The number of groups is fixed, so the time grows only as the model does. Real runs then correct the predicted error.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ggml_nd.calls.model import Weight
from ggml_nd.calls.state import StateTensor
from ggml_nd.runtime import quantizing
from ggml_nd.runtime.memory import Array
from ggml_nd.runtime.replays import Replayer, Series
from ggml_nd.runtime.sample_errors import SampleErrors
from ggml_nd.runtime.stored_weights import StoredWeights
from ggml_nd.shapes.dtypes import BF16, BY_NAME, F16, F32, DType
from ggml_nd.shapes.size import numbers

_MOST_GROUPS = 96
_PROBED_SAMPLES, _PROBED_CALLS = 6, 4
_MOST_LARGE = 6  # matrices, each with at least that part of all weights
_MOST_TRIALS = 5
_NEAR_ENOUGH = 0.96  # of the limit; the rest would save under 1% of the file
_AIM = 0.98  # of the error that is allowed, so that other inputs are likely to stay within it too
_MOST_KEPT_BYTES = 1 << 29  # of outputs in f32
_PROBE = BY_NAME["q5_0"]


_Measured = tuple[Series, list[list[Array]]]  # a sample, with its outputs in f32


class _Option(NamedTuple):
    size: int
    cost: float  # in the outputs' squared error
    dtype: DType


_Options = Mapping[Weight, Sequence[_Option]]


class SearchResult(NamedTuple):
    types: dict[Weight, DType]
    state_type: DType
    shares: dict[Weight, float]  # of the outputs' squared error, by the model
    unreached: list[Weight]  # no output depends on these for any sample


def held_out(count: int) -> range:
    """The samples that the search does not see: every fourth, or the last of two or three."""
    return range(min(3, count - 1), count, 4) if count > 1 else range(0)


def _groups(kinds: Mapping[Weight, tuple[str, DType]]) -> list[list[Weight]]:
    """Matrices of one role, such as each layer's query, share a group with their neighbours in depth."""
    roles = defaultdict[tuple[str, DType], list[Weight]](list)
    for weight, (name, dtype) in kinds.items():
        roles[re.sub(r"\d+", "", name) if len(kinds) > _MOST_GROUPS else name, dtype].append(weight)
    lists = list(roles.values())
    if len(lists) > _MOST_GROUPS:
        lists = [[w for own in lists for w in own if kinds[w][1] == dtype] for dtype in {x for _, x in kinds.values()}]
    size = next(n for n in range(1, len(kinds) + 2) if sum(math.ceil(len(own) / n) for own in lists) <= _MOST_GROUPS)
    return [own[start : start + size] for own in lists for start in range(0, len(own), size)]


def _for_probing(samples: Sequence[_Measured]) -> list[_Measured]:
    """A few samples from all over, each up to the first few calls that give outputs."""
    count = _PROBED_SAMPLES // (1 if all(len(series) == 1 for series, _ in samples) else 2)
    return [
        (series[: _PROBED_CALLS + next((at for at, outputs in enumerate(wanted) if outputs), 0)], wanted)
        for series, wanted in samples[:: max(len(samples) // count, 1)][:count]
    ]


def _hull(options: Sequence[_Option]) -> list[_Option]:
    """From the smallest up, the options that lie below the line between their neighbours."""
    found: list[_Option] = []
    for option in sorted(options, key=lambda x: (x.size, x.cost)):
        if not found or option.cost < found[-1].cost:
            while len(found) > 1 and _gain(found[-2], found[-1]) <= _gain(found[-1], option):
                found.pop()
            found.append(option)
    return found


def _gain(smaller: _Option, larger: _Option) -> float:
    return (smaller.cost - larger.cost) / (larger.size - smaller.size)


def _size_of(chosen: Mapping[Weight, _Option]) -> int:
    return sum(option.size for option in chosen.values())


def _cost_of(chosen: Mapping[Weight, _Option]) -> float:
    return sum(option.cost for option in chosen.values())


def _cheapest(options: _Options, budget: float) -> dict[Weight, _Option]:
    """Takes the steps to larger types that gain most for their bytes, until the costs fit the budget.

    A step that would meet the budget is noted but not taken, since smaller ones may meet it in fewer bytes.
    """
    hulls = {weight: _hull(own) for weight, own in options.items()}
    steps = sorted(
        ((w, a, b) for w, own in hulls.items() for a, b in itertools.pairwise(own)), key=lambda x: -_gain(*x[1:])
    )
    chosen = {weight: own[0] for weight, own in hulls.items()}
    cost, size = _cost_of(chosen), _size_of(chosen)
    best = (size, dict(chosen)) if cost <= budget else (math.inf, {weight: own[-1] for weight, own in hulls.items()})
    for weight, old, new in steps:
        if chosen[weight] is not old or size + new.size - old.size >= best[0]:
            continue
        if cost + new.cost - old.cost <= budget:
            best = (size + new.size - old.size, chosen | {weight: new})
        else:
            chosen[weight], cost, size = new, cost + new.cost - old.cost, size + new.size - old.size
    return best[1]


class TypeSearch:
    def __init__(
        self,
        replayer: Replayer,
        stored: StoredWeights,
        caches: Collection[StateTensor],
        samples: Sequence[Series],
        progress: Callable[[str], None],
    ) -> None:
        """`caches` are the tensors of the state that may be f16."""
        self._replayer, self._stored, self._caches, self._progress = replayer, stored, caches, progress
        self._large: list[Weight] = []
        self._exact, self._samples = replayer.with_weights({}), samples
        self._searched, room = dict[int, _Measured](), _MOST_KEPT_BYTES
        for number, series in enumerate(samples):
            if number not in held_out(len(samples)) and room > 0:
                self._searched[number] = series, (wanted := self._exact(series))
                room -= sum(x.nbytes for outputs in wanted for x in outputs)

    def _every_sample(self) -> Iterator[_Measured]:
        return (self._searched.get(at) or (series, self._exact(series)) for at, series in enumerate(self._samples))

    def _errors(self, types: Mapping[Weight, DType], state_type: DType, samples: Iterable[_Measured]) -> SampleErrors:
        run = self._replayer.with_weights(self._stored.leaves(types), dict.fromkeys(self._caches, state_type))
        errors = SampleErrors()
        for series, wanted in samples:
            errors.add(series, run(series), wanted)
        return errors

    def _cost(self, types: Mapping[Weight, DType]) -> float:
        """The squared error that these types cause on a few calls, or on all if those few do not depend on them."""
        searched = list(self._searched.values())
        for samples in (_for_probing(searched), searched):
            if cost := sum(x.without_shifts**2 for x in self._errors(types, F32, samples).by_output.values()):
                return min(cost, 1e6)
        return 0.0

    def _options(self) -> dict[Weight, list[_Option]]:
        stored, own_errors = self._stored, {}
        for weight in stored.matrices:
            data, row = stored.data(weight), quantizing.row_length(weight)
            dtypes = [BY_NAME[name] for name in quantizing.WEIGHT_TYPES if row % BY_NAME[name].block == 0]
            dtypes = [x for x in dtypes if x != BF16] if quantizing.can_hold(F16, data) else [F32, BF16]
            own_errors[weight] = quantizing.own_errors(data, dtypes, row, stored.columns[weight])
        probes = {w: next(x for x in (_PROBE, F16, BF16) if x in own) for w, own in own_errors.items()}
        called = {call.entry for series, _ in self._searched.values() for call in series}
        reached = [weight for weight in stored.matrices if self._replayer.reads(called, weight)]
        groups, sensitivities = (
            _groups({weight: (stored.names[weight], probes[weight]) for weight in reached}),
            dict[Weight, float](),
        )
        for number, group in enumerate(groups):
            if number % math.ceil(len(groups) / 8) == 0:
                self._progress(f"measuring what each group of weights costs: {number} of {len(groups)}")
            own = sum(own_errors[weight][probes[weight]] for weight in group)
            sensitivities |= dict.fromkeys(group, own and self._cost({w: probes[w] for w in group}) / own)
        options, total = {}, sum(numbers(weight.leaf.count for weight in stored.matrices))
        for weight, errors in own_errors.items():
            count, sensitivity = numbers([weight.leaf.count])[0], sensitivities.get(weight, 0.0)
            # Other inputs may depend on a matrix that no sample does, so that keeps at least 16 bits.
            kept = {dtype: error for dtype, error in errors.items() if sensitivity or not dtype.quantized}
            options[weight] = [_Option(x.byte_count(count), (sensitivity or 1) * error, x) for x, error in kept.items()]
            # One step of a very large matrix can outweigh all others, so its types are measured and not predicted.
            if sensitivity and count * _MOST_LARGE >= total:
                self._large.append(weight)
                options[weight] = [
                    x._replace(cost=self._cost({weight: x.dtype})) if x.dtype.quantized else x for x in options[weight]
                ]
        self._unreached = [w for w, own in own_errors.items() if own[probes[w]] and not sensitivities.get(w)]
        return options

    def _error_of(self, chosen: Mapping[Weight, _Option], state_type: DType, samples: Iterable[_Measured]) -> float:
        return self._errors({weight: x.dtype for weight, x in chosen.items()}, state_type, samples).worst

    def _within(self, options: _Options, state_type: DType, limit: float, budget: float) -> dict[Weight, _Option]:
        """Runs the choice for a budget, rescales the budget by its error, and repeats. The smallest file wins."""
        best, tried, safe, unsafe = _cheapest(options, 0), [], 0.0, math.inf
        for trial in range(3 * _MOST_TRIALS):
            chosen = _cheapest(options, budget)
            if safe and (trial >= _MOST_TRIALS or chosen in tried):
                break
            tried.append(chosen)
            error = self._error_of(chosen, state_type, self._searched.values())
            self._progress(f"{_size_of(chosen) / 1e6:,.1f} MB of matrices give an error of {error:.3g}")
            if error > limit:
                unsafe = budget
            else:
                best, safe = min(best, chosen, key=_size_of), budget or math.ulp(0)
                if error >= _NEAR_ENOUGH * limit:
                    break
            budget = _cost_of(chosen) * min(max((1 + _NEAR_ENOUGH) / 2 * limit / (error or 1e-30), 0.1), 10) ** 2
            budget = budget if safe < budget < unsafe else 2 * safe if unsafe == math.inf else (safe + unsafe) / 2
        return best

    def search(self, limit: float) -> SearchResult:
        is_narrow = bool(self._caches) and self._errors({}, F16, list(self._searched.values())[:2]).worst <= limit / 4
        state_type, options = F16 if is_narrow else F32, self._options()
        chosen = self._within(options, state_type, _AIM * limit, limit**2) if options else {}
        if self._large:  # their steps are so wide that they leave slack, which the others can use
            pinned = options | {weight: [chosen[weight]] for weight in self._large}
            chosen = min(
                chosen, self._within(pinned, state_type, _AIM * limit, _cost_of(chosen) * 1.0001), key=_size_of
            )
        # The samples that were kept out choose no type, but may ask for a wider margin.
        for _ in range(_MOST_TRIALS):
            if (error := self._error_of(chosen, state_type, self._every_sample())) <= limit:
                break
            self._progress(f"with the samples that were kept out it is {error:.3g}, so the margin grows")
            own, share = self._error_of(chosen, state_type, self._searched.values()), max(_AIM * limit / error, 0.1)
            chosen = self._within(options, state_type, share * own, share**2 * _cost_of(chosen))
        else:
            chosen, state_type = _cheapest(options, 0), F32
        shares = {weight: option.cost / (_cost_of(chosen) or 1) for weight, option in chosen.items()}
        return SearchResult(
            {weight: option.dtype for weight, option in chosen.items()}, state_type, shares, self._unreached
        )
