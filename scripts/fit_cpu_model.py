"""Times random single copies on this machine and prints its column for planner/weights.py.

The copies are drawn at random, so the model is fitted to ggml's kernel and not to any model's shapes.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import random
import timeit
from pathlib import Path

import numpy as np

from ggml_nd.calls.builders import call
from ggml_nd.calls.concat_copies import BY_CONCAT, real_calls
from ggml_nd.calls.node import leaf
from ggml_nd.planner import concat_model, cpu_model
from ggml_nd.planner.weights import ASSUMED
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.graph import Graph
from ggml_nd.runtime.memory import allocate
from ggml_nd.shapes.dtypes import F16, F32
from ggml_nd.shapes.orders import permute_arguments, stored_ne
from ggml_nd.shapes.size import numbers

MOST_ELEMENTS = 1 << 25
SWEEPS = 5
FACTORS = (2, 2, 2, 2, 2, 2, 2, 2, 3, 3, 4, 5, 7, 11, 13)
# ne, nb, bytes per element, whether by ggml_concat, and nanoseconds
Sample = tuple[tuple[int, ...], tuple[int, ...], int, bool, float]


def random_copy(rng: random.Random) -> tuple[list[int], tuple[int, ...]]:
    rank = rng.choice((2, 3, 3, 4, 4, 4))
    orders = [o for o in itertools.permutations(range(rank)) if all(a + 1 != b for a, b in itertools.pairwise(o))]
    rows = [order for order in orders if order[-1] == rank - 1]
    shape = [rng.choice(FACTORS) for _ in range(rank)]
    appetite = [rng.random() ** 2 for _ in range(rank)]
    wanted = 2 ** rng.uniform(17, 24)
    while math.prod(shape) < wanted:
        factor = rng.choice(FACTORS)
        shape[rng.choices(range(rank), appetite)[0]] *= factor if math.prod(shape) * factor <= MOST_ELEMENTS else 2
    return shape, rng.choice(rows if rows and rng.random() < 0.35 else orders)


def measure(count: int) -> list[Sample]:
    """The least time of several sweeps, which lie minutes apart, since a busy neighbour only ever adds time."""
    rng = random.Random(0)
    backend = Backend(library.default(), "cpu", 1)
    buffers = [allocate((MOST_ELEMENTS * 2,), np.dtype(np.float32)) for _ in range(2)]
    for buffer in buffers:
        buffer.fill(1)
    graphs = []
    for _ in range(count):
        (shape, axes), dtype = random_copy(rng), rng.choice((F32, F32, F32, F16))
        source = leaf(dtype, stored_ne(shape))
        view = call("permute", [source], permute_arguments(axes))
        for by in ((), (BY_CONCAT,)):
            copy = call("cont", [view], *by)
            result = real_calls([copy])[copy]
            graph = Graph(backend, [result], {}, {source: buffers[0], result: buffers[1]})
            graphs.append(((numbers(view.ne), numbers(view.nb), dtype.block_bytes, bool(by)), graph))
    sweeps = [[min(timeit.repeat(graph.compute, number=1, repeat=2)) for _, graph in graphs] for _ in range(SWEEPS)]
    return [(*copy, 1e9 * min(seconds)) for (copy, _), seconds in zip(graphs, zip(*sweeps))]


def fit(samples: list[Sample]) -> None:
    rows = []
    for ne, nb, element, by_concat, nanoseconds in samples:
        model = concat_model if by_concat else cpu_model
        counts = model.counts(np.array(ne, float)[:, None], np.array(nb, float)[:, None], element, 1)
        row = {name: count[0] for name, count in counts.items() if name not in ASSUMED}
        rows.append({name: count / nanoseconds for name, count in row.items()})
    names = list(dict.fromkeys(name for row in rows for name, count in row.items() if count))
    relative = np.array([[row.get(name, 0) for name in names] for row in rows])
    weights = 1 / relative.sum(axis=0)
    # These updates keep weights positive, and minimize a loss that minds a copy predicted too fast the most.
    for _ in range(3000):
        predicted = relative @ weights
        weights *= np.sqrt((relative.T @ predicted**-2) / (relative.T @ predicted**-1))
    for name, weight in zip(names, weights):
        print(f'    "{name}": {round(weight, 5):.3g},')
    error = np.abs(np.log(relative @ weights))
    print(f"median error {np.expm1(np.median(error)):.0%}, 90th percentile {np.expm1(np.quantile(error, 0.9)):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=900)
    parser.add_argument("--samples", type=Path, help="a file that keeps the timings, to try another model on them")
    arguments = parser.parse_args()
    if arguments.samples and arguments.samples.exists():
        samples = json.loads(arguments.samples.read_text())
    else:
        samples = measure(arguments.copies)
        if arguments.samples:
            arguments.samples.write_text(json.dumps(samples))
    fit(samples)


if __name__ == "__main__":
    main()
