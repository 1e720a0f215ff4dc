"""What a plan is made for."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ggml_nd.errors import GgmlNdError
from ggml_nd.graph.backends import parse_version
from ggml_nd.shapes.size import as_int
from ggml_nd.targets import target_named

MAX_THREADS = 512  # GGML_MAX_N_THREADS


def checked_threads(threads: object) -> int:
    count = as_int(threads, "threads")
    if not 1 <= count <= MAX_THREADS:
        raise GgmlNdError(f"threads must be from 1 to {MAX_THREADS}, not {count}")
    return count


def checked_ggml(version: object) -> str:
    """A version as major.minor, from 1, 1.0, "1.0.0" or "v1.0"; "" for none."""
    text = "" if version is None else str(version).strip()
    if text and not re.fullmatch(r"[vV]?[0-9]{1,2}(\.[0-9]{1,4}){0,2}", text):
        raise GgmlNdError(f'ggml must be a version of ggml such as "1.0", not {version!r}')
    return text and ".".join(map(str, (*parse_version(text), 0)[:2]))


@dataclass(frozen=True)
class Options:
    target: str = "any"
    threads: int = 8
    view: bool = False  # leave the last copy to the consumer
    native: bool = False  # use ggml_nd.h
    choice: int = 0  # 0 for the best predicted plan, 1 for the runner-up, and so on
    ggml: str = ""  # the version whose kernels a plan may rely on for speed, though never for being right

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", target_named(self.target).name)
        if self.native and self.target not in ("any", "cpu"):
            raise GgmlNdError(f"the one-pass operator runs on the CPU only, so it cannot target {self.target}")
        object.__setattr__(self, "threads", checked_threads(self.threads))
        object.__setattr__(self, "ggml", checked_ggml(self.ggml))

    @property
    def may_concat(self) -> bool:
        return self.target == "cpu" and parse_version(self.ggml) >= (1, 0)
