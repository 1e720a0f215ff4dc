"""Cases, numbered arrays, and the tools that some tests need."""

import importlib.util
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HELPERS = Path(__file__).parent
TESTS = HELPERS.parent
ROOT = TESTS.parent


def cases(table):
    return json.loads((TESTS / "cases" / f"{table}.json").read_text(encoding="utf-8"))["cases"]


def each_case(table, keep=lambda case: True):
    chosen = [case for case in cases(table) if keep(case)]
    names = [case.get("name") or "-".join(case["url"].split("/")[-3:]) for case in chosen]
    return pytest.mark.parametrize("case", chosen, ids=names)


def numbered(shape, dtype=np.float32):
    """Elements whose bits name their position, as far as they are wide enough."""
    dtype = np.dtype(dtype)
    positions = np.arange(math.prod(shape), dtype=f"u{max(dtype.itemsize, 4)}")
    if dtype.itemsize < 4:
        positions = (positions % (251 if dtype.itemsize == 1 else 65521)).astype(f"u{dtype.itemsize}")
    return positions.view(dtype).reshape(shape)


def small_shape(shape):
    """Unequal small sizes in place of large ones, so that the same axes collapse."""
    return [min(size, 2 + index % 4) for index, size in enumerate(shape)]


def assert_same_bytes(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(*(np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in (actual, expected)))


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def needs(module):
    """For a module that only a child process may import."""
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"the Python package {module} is not installed")


def other_ggml():
    """The prefix of a conda environment with llama.cpp and mesa-lavapipe; see docs/development.md."""
    prefix = os.environ.get("GGML_ND_TEST_CONDA")
    return Path(prefix) if prefix else pytest.skip("needs a second ggml and Vulkan: set GGML_ND_TEST_CONDA")


def run(command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def run_python(code, **variables):
    return run([sys.executable, "-c", code], env=os.environ | variables, cwd=HELPERS)


def conda_variables():
    prefix = other_ggml()
    driver = next((prefix / "share/vulkan/icd.d").glob("lvp_icd.*.json"))
    # With Mesa's emulated matrix cores, a bare ggml_mul_mat of few rows gives wrong numbers.
    vulkan = {"GGML_VK_VISIBLE_DEVICES": "0", "GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
    return {"GGML_ND_LIBRARY": str(prefix / "lib"), "VK_DRIVER_FILES": str(driver), **vulkan}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
