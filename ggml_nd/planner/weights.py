"""Nanoseconds for each thing that the CPU's cost models count."""

from __future__ import annotations

SHARED_MEMORY = "all threads' bytes beyond L3"  # the one count that more threads do not divide
# A fit on one core cannot show these: three come with many cores, and L1 misses hide behind page hops.
ASSUMED = {"copies": 1000.0, "shared lines": 3.0, "thread chunks": 150.0, "L1 misses": 0.08}
# From scripts/fit_cpu_model.py, on a Skylake Xeon and on a Zen 3. Plans follow the mean, and so no single machine.
_FITTED = {
    "elements": (4.54, 3.17),
    "rows": (3.78, 2.52),
    "element loops": (3.59, 1.13),
    "outer loops": (2.56, 0.00771),
    "row bytes": (0.0567, 0.0509),
    "row bytes beyond L2": (0.11, 0.0225),
    "row starts beyond L3": (25.1, 18.5),
    SHARED_MEMORY: (0.0859, 0.0437),
    "element bytes beyond L3": (0.127, 0),
    "L3 misses": (4.83, 2.76),
    "L3 misses far apart": (8.51, 0.733),
    "page hops beyond L2": (2.11, 0.505),
    "jumps beyond L3": (0, 0.813),
    "jumps to new lines": (10.8, 7.6),
    "jumps that stall": (88.3, 133),
    "page misses": (5.58, 1.66),
    "tiled elements": (0.725, 0.624),
    "loops across tiles": (0.743, 0.37),
    "tiled bytes beyond L2": (0.131, 0),
    "tiled page misses": (3.33, 0.483),
    "tiled page hops": (1.14, 0.573),
    "tiled jumps to new lines": (22, 28.1),
    "jumps of writes": (15.3, 13.7),
    "tiles": (52.7, 7.76),
    "tiled L2 misses": (1.72, 0.225),
    "L1 misses of writes": (1.8, 2.13),
    "tiled L3 misses": (5.53, 2.27),
}
WEIGHTS = ASSUMED | {name: sum(values) / len(values) for name, values in _FITTED.items()}
