"""Records the tests on open sizes that a model's own Python makes while it is exported."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

BRANCHES = "ggml_nd_branches"  # the key under which an exported graph's meta holds the tests


class SizeTest(NamedTuple):
    place: tuple[Any, int]  # the code and the instruction, since one line may hold several tests
    test: Any  # the test as SymPy has it, negated if it was false


@contextlib.contextmanager
def recorded_branches() -> Iterator[list[SizeTest]]:
    """Collects the tests made in the block.

    Those in PyTorch's private modules only choose kernels and strides, and are left out.
    """
    branches, decide, home = list[SizeTest](), torch.SymBool.__bool__, Path(torch.__file__).parent

    def record(truth: Any) -> Any:
        frame, holds = sys._getframe(1), decide(truth)
        # Skip torch's own frames, which `if size:` passes through.
        while frame.f_code.co_filename == torch.__file__ and frame.f_back:
            frame = frame.f_back
        if not frame.f_code.co_filename.startswith(str(home / "_")):
            branches.append(SizeTest((frame.f_code, frame.f_lasti), truth.node.expr if holds else ~truth.node.expr))
        return holds

    with mock.patch.object(torch.SymBool, "__bool__", record):
        yield branches
