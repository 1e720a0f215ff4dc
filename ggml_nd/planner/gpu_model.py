"""Which kernel a `ggml_cont` takes on each GPU backend, and a relative cost for it.

The tests for the kernels follow ggml's source. The costs are estimates from what the kernels do, not measurements:
they rank tiled transposes and long rows above strided reads, and make one more copy cost more than a good form saves.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ggml_nd.planner.walks import Floats

_TILE = 32
_METAL_GROUP = 256
_COALESCED_BYTES = 128


def is_tiled(target: str, ne: Floats, nb: Floats, element: float) -> NDArray[np.bool_]:
    if element not in (2, 4) or target == "metal":
        return np.zeros(ne.shape[1], bool)
    swaps_inner = (nb[1] == 1) & (ne[1] > 1)
    if target == "cuda":
        return np.asarray(swaps_inner & (ne[3] == 1) & (nb[2] == ne[0] * ne[1]))
    return np.asarray(swaps_inner | ((nb[2] == 1) & (ne[2] > 1)))


def passes(target: str, ne: Floats, nb: Floats, element: float) -> Floats:
    """The cost in units of one well-formed pass over the tensor."""
    run = np.where(nb[0] == 1, ne[0], 1) * element
    generic = 1.2 + 0.9 * (1 - np.minimum(run / _COALESCED_BYTES, 1))
    if target == "metal":
        # A threadgroup spans dims 0 and 1 only.
        return np.asarray(generic + 2 * (1 - np.minimum(ne[0] * ne[1] / _METAL_GROUP, 1)))
    across = np.where(nb[1] == 1, ne[1], ne[2])
    filled = np.minimum(ne[0] / _TILE, 1) * np.minimum(across / _TILE, 1)
    return np.asarray(np.where(is_tiled(target, ne, nb, element), 1.4 - 0.4 * filled, generic))
