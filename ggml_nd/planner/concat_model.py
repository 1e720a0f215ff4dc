"""The time that a copy takes on the CPU in ggml 1.0, where `ggml_concat` with an empty view can make it too.

That kernel deals all rows out to the threads, and takes them 32 at a time. Where dim 0 moves, its innermost loop runs
across those 32 rows, with a move of fixed size in place of a call to memcpy. Each such tile costs three divisions.
"""

from __future__ import annotations

import numpy as np

from ggml_nd.planner import cpu_model
from ggml_nd.planner.cpu_model import L1, L2, L3, TLB_PAGES
from ggml_nd.planner.walks import LINE, PAGE, Floats, Walk
from ggml_nd.planner.weights import SHARED_MEMORY

TILE_ROWS = 32


def _tile_counts(ne: Floats, nb: Floats, element: float) -> dict[str, Floats]:
    elements, tile = ne.prod(axis=0), np.minimum(ne[1], TILE_ROWS)
    loops = np.stack([tile, ne[0], ne[1] / tile, ne[2], ne[3]])
    reads = Walk(loops, np.stack([nb[1], nb[0], nb[1] * tile, nb[2], nb[3]]), element).misses
    dense = np.cumprod(ne, axis=0)
    writes = Walk(loops, np.stack([ne[0], np.ones_like(tile), ne[0] * tile, dense[1], dense[2]]), element).misses
    lines = elements * element / LINE
    beyond_l2, beyond_l3 = (np.clip(elements * element / cache - 0.5, 0, 1) for cache in (L2, L3))
    # Prefetchers follow a few dozen streams; a run that starts elsewhere waits for memory.
    unforeseen_reads, unforeseen_writes = (misses(32 * PAGE, PAGE, 1, PAGE)[1] for misses in (reads, writes))
    return {
        "tiled elements": elements,
        "loops across tiles": np.ceil(ne[1] / TILE_ROWS) * ne[0] * ne[2] * ne[3],
        "tiled bytes beyond L2": elements * element * beyond_l2,
        SHARED_MEMORY: elements * element * beyond_l3,
        "tiled L2 misses": np.maximum(reads(L2, LINE, 16, 16 * PAGE)[0] - lines, 0) * beyond_l2,
        "tiled L3 misses": np.maximum(reads(L3, LINE, 16, 4 * PAGE)[0] - lines, 0) * beyond_l3,
        "tiled page misses": reads(TLB_PAGES * PAGE, PAGE, 1, PAGE)[0] * beyond_l3,
        "tiled page hops": unforeseen_reads * beyond_l2,
        "tiled jumps to new lines": np.minimum(unforeseen_reads, lines) * beyond_l3,
        "L1 misses of writes": np.maximum(writes(L1, LINE, 8, PAGE)[0] - lines, 0),
        "jumps of writes": np.minimum(unforeseen_writes, lines) * beyond_l2,
    }


def counts(ne: Floats, nb: Floats, element: float, threads: int) -> dict[str, Floats]:
    """What the busiest thread does in ggml_concat, for each of several permuted views."""
    is_rows, rows = nb[0] == 1, ne[1] * ne[2] * ne[3]
    found = {name: is_rows * count for name, count in cpu_model.counts(ne, nb, element, 1).items()}
    for name, count in _tile_counts(ne, nb, element).items():
        found[name] = found.get(name, 0) + ~is_rows * count
    found["tiles"] = np.ceil(ne[1] / TILE_ROWS) * ne[2] * ne[3]
    share = np.ceil(rows / threads) / rows
    found = {name: count if name == SHARED_MEMORY else count * share for name, count in found.items()}
    return found | {"copies": np.ones_like(rows)}


def nanoseconds(ne: Floats, nb: Floats, element: float, threads: int, by_concat: bool) -> Floats:
    return cpu_model.weighted((counts if by_concat else cpu_model.counts)(ne, nb, element, threads))
