"""ggml_nd.h by itself, with other compilers, CPUs and versions of ggml."""

import os
import platform
import random
import subprocess

import numpy as np
import pytest
from compiled_c import STRICT, RawGgml, ggml_flags, stored
from support import TESTS, assert_same_bytes, numbered, other_ggml, run, tool

import ggml_nd as nd

SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
IS_X86 = platform.machine() in ("x86_64", "AMD64")
NATIVE = "-march=native" if IS_X86 else "-mcpu=native"
BUILDS = {
    "baseline": ["cc", "-std=c99", "-O2"],
    "plain C": ["cc", "-std=c99", "-O1", "-DGGML_ND_VECTOR_BYTES=0"],
    "256 bits as C++": ["c++", "-x", "c++", "-std=c++11", "-O2", NATIVE, "-DGGML_ND_VECTOR_BYTES=32"],
    "sanitizers": ["cc", "-std=c99", "-O0", NATIVE, *SANITIZED],
    "clang": ["clang", "-std=c99", "-O2", NATIVE],
    "clang as C++": ["clang", "-x", "c++", "-std=c++17", "-O0"],
}


@pytest.fixture
def build(cli, tmp_path):
    (tmp_path / "ggml_nd.h").write_text(cli("header")[1])

    def compile_program(name, compiler, *flags, ggml=()):
        run([tool(compiler), *flags, *STRICT, "-I", tmp_path, TESTS / "c" / name, "-o", tmp_path / "program", *ggml])
        return tmp_path / "program"

    return compile_program


@pytest.mark.parametrize("command", BUILDS.values(), ids=BUILDS)
def test_the_kernel(build, command):
    assert "2500 copies right" in run([build("kernel_test.c", *command, ggml=ggml_flags()), 2500])


def test_the_kernel_with_neon(build):
    program = build("kernel_test.c", "aarch64-linux-gnu-gcc", "-std=c99", "-O2", "-static", ggml=ggml_flags()[:2])
    assert "1500 copies right, with vectors of 16 bytes" in run([tool("qemu-aarch64"), program, 1500])


def assert_unshuffled(output):
    x = numbered((2, 3, 10, 8), "i4").swapaxes(2, 3).reshape(2, 3, 4, 2, 5, 2)
    assert list(map(int, output.split())) == x.transpose(0, 1, 3, 5, 2, 4).ravel().tolist()


def test_the_node_keeps_its_parameters_and_leaks_nothing(build):
    program = build("node_test.c", "cc", "-std=c99", *SANITIZED, ggml=ggml_flags())
    assert_unshuffled(run([program], env=os.environ | {"ASAN_OPTIONS": "detect_stack_use_after_return=1"}))


def test_the_node_on_a_second_ggml(build):
    prefix = other_ggml()
    flags = [
        "-isystem",
        prefix / "include",
        "-L",
        prefix / "lib",
        "-lggml-base",
        "-lggml-cpu",
        f"-Wl,-rpath,{prefix / 'lib'}",
    ]
    assert_unshuffled(run([build("node_test.c", "cc", "-std=c99", ggml=[*flags, "-Wl,--allow-shlib-undefined"])]))


def test_mistakes_assert_with_their_cause(build):
    program = build("node_test.c", "cc", "-std=c99", ggml=ggml_flags())
    causes = {
        "range": "out of range",
        "twice": "repeated",
        "size": "negative",
        "count": "number of elements",
        "blocks": "blocks",
    }
    for mistake, cause in causes.items():
        done = subprocess.run(
            [program, mistake], capture_output=True, text=True, env=os.environ | {"GGML_NO_BACKTRACE": "1"}
        )
        assert done.returncode != 0 and "GGML_ASSERT" in done.stderr and cause in done.stderr


def test_any_strided_source_under_any_shape():
    rng = random.Random(0)
    for _ in range(200):
        x, order = (
            numbered([rng.choice((1, 2, 3, 4, 6)) for _ in range(4)], rng.choice(["i1", "f2", "f4", "f8"])),
            rng.sample(range(4), 4),
        )
        view = np.moveaxis(x.T, range(4), order).T
        shape = rng.sample(view.shape, 4)
        shape = [part for size in shape for part in ((2, size // 2) if size > 3 else (size,))] + [1]
        axes = rng.sample(range(len(shape)), len(shape))
        with RawGgml(1 << 20) as raw:
            y = nd.plan(shape, axes, native=True).build(raw.ctx, raw.permute(raw.tensor(x), *order))
            assert_same_bytes(raw.compute(y, x.dtype), stored(view.reshape(shape).transpose(axes)))
