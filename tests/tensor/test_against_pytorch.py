"""PyTorch's own samples, and random programs."""

import ast
import collections
import os
import re
import sys

import pytest
from support import TESTS, conda_variables, needs, run

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # its threads stall beside a busy core


def test_pytorchs_samples():
    needs("expecttest")
    from torch_samples import OPERATIONS, label, outcomes

    seen = [(label(info), *outcome) for info in OPERATIONS for outcome in outcomes(info, 40, threads=1)]
    assert [entry for entry in seen if entry[1] == "wrong"] == []
    refusals = [text for _, outcome, text in seen if outcome == "refused"]
    assert [text for text in refusals if not re.search("f32 to f64|eps must be|dropout_p", text)] == []
    assert len(OPERATIONS) >= 164 and len(seen) > 1400 and len(refusals) <= 36


def assert_enough_are_right(counts):
    assert set(counts) <= {"right", "both refuse", "refused"} and counts["right"] > 20 * counts.get("refused", 0)


def test_random_programs():
    from torch_programs import Case, run_on_the_cpu

    assert_enough_are_right(
        collections.Counter(outcome for seed in range(30) for outcome in run_on_the_cpu(Case(seed)))
    )


def test_random_programs_as_c_on_another_ggml_and_on_vulkan():
    command = [sys.executable, TESTS / "helpers" / "torch_programs.py", 30, 45, "cpu", "Vulkan0"]
    assert_enough_are_right(ast.literal_eval(run(command, env=os.environ | conda_variables())))
