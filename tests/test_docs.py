"""The examples in the README, the docs and the docstrings do what they say."""

import ctypes
import doctest
import importlib
import re
import shlex
import sys

import numpy as np
import pytest
from compiled_c import compile_functions
from support import ROOT, TESTS, blocks, needs, run, tool

from ggml_nd.runtime.library import bundled_folder

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    assert "assert" in code
    if "import ggml\n" in code:
        needs("ggml")
    if "import torch\n" in code:
        needs("torch")
    run([sys.executable, "-c", code])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
def test_transcripts(page, cli, tmp_path, monkeypatch):
    """A last line of `...` stands for the rest of the output."""
    monkeypatch.chdir(tmp_path)
    for code in blocks(page, "cpp"):
        (tmp_path / code.split()[1]).write_text(code)  # the first line is a comment with the file's name
    for transcript in blocks(page, "console"):
        command, _, expected = transcript.partition("\n")
        _, output, errors = cli(*shlex.split(command.removeprefix("$ ggml-nd ")))
        if expected.endswith("...\n"):
            assert (output + errors).startswith(expected.removesuffix("...\n"))
        else:
            assert output + errors == expected


@each_page
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


@pytest.mark.parametrize("name", ["api", "shapes.collapse", "tensor.context"])
def test_docstrings(name):
    failed, tried = doctest.testmod(importlib.import_module(f"ggml_nd.{name}"))
    assert tried and not failed


def test_the_cookbook_is_what_the_tool_prints():
    assert run([sys.executable, ROOT / "scripts" / "cookbook.py"]) == (ROOT / "docs" / "cookbook.md").read_text()


def test_ci_runs_the_readmes_test_command():
    (command,) = (line for block in blocks(PAGES[0], "sh") for line in block.splitlines() if "pytest" in line)
    assert command in (ROOT / ".ci" / "run").read_text()


def test_the_c_that_reads_a_true_shape(tmp_path):
    (code,) = blocks(ROOT / "docs" / "gguf.md", "c")
    caller = """
static int from_file(const char * path, const char * name, int64_t * shape) {
    const struct gguf_init_params params = { true, NULL };
    struct gguf_context * file = gguf_init_from_file(path, params);
    const int rank = true_shape(file, name, shape);
    gguf_free(file);
    return rank;
}"""
    (address,) = compile_functions(tmp_path, f"#include <string.h>\n{code}{caller}", ["from_file"])
    function, shape = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(address), np.zeros(64, np.int64)
    rank = function(bytes(TESTS / "fixtures" / "weights-v1.gguf"), b"conv3d", shape.ctypes.data)
    assert shape[:rank].tolist() == [4, 3, 2, 2, 5]


def test_the_cmake_snippet(tmp_path):
    page = ROOT / "docs" / "gen.md"
    (tmp_path / "ops.toml").write_text(blocks(page, "toml")[0])
    (tmp_path / "port.c").write_text('#include "ops.h"\nvoid (*used)(void) = (void (*)(void)) unshuffle;\n')
    include = bundled_folder() / "include"
    start = f"cmake_minimum_required(VERSION 3.14)\nproject(port C)\ninclude_directories({include})\n"
    (tmp_path / "CMakeLists.txt").write_text(f"{start}add_library(port port.c)\n{blocks(page, 'cmake')[0]}")
    run([tool("cmake"), "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={sys.prefix}"])
    run([tool("cmake"), "--build", tmp_path / "build"])
    assert "window_partition" in (tmp_path / "build" / "ops.h").read_text()
