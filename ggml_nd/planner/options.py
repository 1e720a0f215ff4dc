"""What a plan is made for."""

from __future__ import annotations

from dataclasses import dataclass

from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.size import as_int

TARGETS = ("any", "cpu", "cuda", "vulkan", "metal")
MAX_THREADS = 512  # GGML_MAX_N_THREADS


def checked_threads(threads: object) -> int:
    count = as_int(threads, "threads")
    if not 1 <= count <= MAX_THREADS:
        raise GgmlNdError(f"threads must be from 1 to {MAX_THREADS}, not {count}")
    return count


@dataclass(frozen=True)
class Options:
    target: str = "any"
    threads: int = 8
    view: bool = False  # leave the last copy to the consumer
    native: bool = False  # use ggml_nd.h
    choice: int = 0  # 0 for the best predicted plan, 1 for the runner-up, and so on

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", str(self.target).strip().lower())
        if self.target not in TARGETS:
            raise GgmlNdError(f"unknown target {self.target!r}; choose from {', '.join(TARGETS)}")
        if self.native and self.target not in ("any", "cpu"):
            raise GgmlNdError(f"the one-pass operator runs on the CPU only, so it cannot target {self.target}")
        object.__setattr__(self, "threads", checked_threads(self.threads))
