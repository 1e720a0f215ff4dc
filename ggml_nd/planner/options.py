"""The options of a plan or a program."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from ggml_nd.calls.hazards import parse_version
from ggml_nd.calls.targets import ANY, CPU, NATIVE, Target, target_named
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.size import as_int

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
    """Every choice that shapes the calls. What a backend needs of them is no choice, and lies in its `Target`."""

    target: Target = ANY
    threads: int = 8
    view: bool = False  # leave the last copy to the consumer
    native: bool = False  # use ggml_nd.h
    choice: int = 0  # 0 for the best predicted plan, 1 for the runner-up, and so on
    ggml: str = ""  # the version whose kernels a plan may rely on for speed, though never for being right
    has_portable_copies: bool = False  # plan copies as for the target "any", which gives the fewest

    # The rest concerns programs, and not the plan of one permutation.
    has_passes: bool = True  # apply the rules that only save time
    folds_constants: bool = True  # otherwise each constant is read as it was given
    stores_tables: bool = True  # also fold what needs no constant, such as a computed index
    is_flat: bool = False  # do not outline scopes as functions
    is_printed: bool = False  # a wrapped tensor then stands for any tensor of its shape
    is_port: bool = False  # aim for the least time; a program that is written by hand gets the fewest copies
    trusts_inputs: bool = True  # take the inputs to be finite, which whoever runs the calls then has to test
    conditions: tuple[Condition, ...] = ()  # on the open sizes, beside those that the values carry

    def __post_init__(self) -> None:
        if self.native and self.target not in (ANY, CPU, NATIVE):
            raise GgmlNdError(f"the one-pass operator runs on the CPU only, so it cannot target {self.target.name}")
        object.__setattr__(self, "threads", checked_threads(self.threads))
        object.__setattr__(self, "ggml", checked_ggml(self.ggml))

    @staticmethod
    def given(target: object = "any", **choices: Any) -> Options:
        """The options of a plan as a user writes them, with the target by its name."""
        return Options(target_named(target), **choices)

    @property
    def copy_target(self) -> Target:
        return ANY if self.has_portable_copies else self.target

    @property
    def may_concat(self) -> bool:
        return self.copy_target is CPU and parse_version(self.ggml) >= (1, 0)

    @property
    def is_outlined_for_print(self) -> bool:
        return self.is_printed and not self.is_flat

    @property
    def reads_constants(self) -> bool:
        """Whether a rule may rely on a constant's values. A flat function takes its constants as parameters."""
        return not self.is_flat

    @property
    def tunes_stock_calls(self) -> bool:
        """Whether several calls may replace one that is slow."""
        return self.has_passes and self.is_port
