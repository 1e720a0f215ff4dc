"""The time that ggml's CPU kernel takes for one `ggml_cont`.

The kernel walks the result in order, with one memcpy per row, or per element if dim 0 moves. Threads share dim 1 only.
The model counts those calls, and the cache lines and pages that the walk must fetch. It uses only exactly rounded
arithmetic, so that every machine picks the same plan.
"""

from __future__ import annotations

import numpy as np

from ggml_nd.planner.walks import LINE, PAGE, Floats, Walk
from ggml_nd.planner.weights import SHARED_MEMORY, WEIGHTS

L1, L2, L3 = 32 << 10, 1 << 20, 8 << 20
TLB_PAGES = 2048
# How far a core runs ahead. Waits for memory overlap within that, and add up beyond it.
_AHEAD_ELEMENTS, _AHEAD_BYTES = 64, 1024


def counts(ne: Floats, nb: Floats, element: float, threads: int) -> dict[str, Floats]:
    """What the busiest thread does for each of several permuted views. `ne` and `nb` have one column per view."""
    total_bytes = ne.prod(axis=0) * element
    is_shared = (ne[1] > 1) & (threads > 1)
    ne = np.stack([ne[0], np.ceil(ne[1] / threads), ne[2], ne[3]])
    rows, is_rows = ne[1] * ne[2] * ne[3], nb[0] == 1
    own_bytes = rows * ne[0] * element
    misses = Walk(ne, nb, element).misses
    beyond_l2, beyond_l3 = (np.clip(total_bytes / cache - 0.5, 0, 1) for cache in (L2, L3))
    l1_lines, _ = misses(L1, LINE, 8, PAGE)
    l3_lines, l3_jumps = misses(max(L3 / threads, L2), LINE, 16, 4 * PAGE)  # the threads share it
    pages, _ = misses(TLB_PAGES * PAGE, PAGE, 1, PAGE)
    # Prefetchers follow a few dozen streams; a run that starts elsewhere waits for memory.
    _, unforeseen = misses(32 * PAGE, PAGE, 1, PAGE)
    jumps = np.minimum(unforeseen, l3_jumps)
    chunks = is_shared * ne[2] * ne[3]
    refetched = np.maximum(l3_lines - own_bytes / LINE, 0) * beyond_l3
    return {
        "copies": np.ones_like(rows),
        "elements": ~is_rows * rows * ne[0],
        "rows": is_rows * rows,
        "element loops": ~is_rows * rows,
        "outer loops": ne[2] * ne[3],
        "row bytes": is_rows * own_bytes,
        "row bytes beyond L2": is_rows * own_bytes * beyond_l2,
        "row starts beyond L3": is_rows * np.minimum(rows, own_bytes / _AHEAD_BYTES) * beyond_l3,
        SHARED_MEMORY: is_rows * total_bytes * beyond_l3,
        "element bytes beyond L3": ~is_rows * own_bytes * beyond_l3,
        "L1 misses": np.maximum(l1_lines - own_bytes / LINE, 0),
        "L3 misses": refetched,
        "L3 misses far apart": refetched * (nb[0] * element > 4 * LINE),
        "page hops beyond L2": unforeseen * beyond_l2,
        "jumps beyond L3": jumps * beyond_l3,
        "jumps to new lines": np.minimum(unforeseen, own_bytes / LINE) * beyond_l3,
        "jumps that stall": ~is_rows * np.minimum(jumps, rows * ne[0] / _AHEAD_ELEMENTS) * beyond_l3,
        "page misses": pages * beyond_l3,
        "shared lines": chunks * np.minimum(ne[0] * ne[1] * element / LINE, 1),
        "thread chunks": chunks * np.minimum(ne[0] * ne[1] * element / PAGE, 1),
    }


def weighted(found: dict[str, Floats]) -> Floats:
    total = np.zeros_like(found["copies"])
    for name, count in found.items():
        total += WEIGHTS[name] * count
    return total


def nanoseconds(ne: Floats, nb: Floats, element: float, threads: int) -> Floats:
    return weighted(counts(ne, nb, element, threads))
