"""ggml_nd.h by itself, with other compilers, CPUs and versions of ggml."""

import itertools
import os
import platform
import random
import re
import shutil
import subprocess

import numpy as np
import pytest
from compiled_c import STRICT, P, RawGgml, ggml_flags, stored
from support import ROOT, TESTS, assert_same_bytes, conda_variables, numbered, other_ggml, run, tool

import ggml_nd as nd
from ggml_nd.runtime import devices, library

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
    "sanitizers, optimized": ["cc", "-std=c99", "-Og", "-DGGML_ND_VECTOR_BYTES=16", "-fsanitize=address"],
}
CLANG_CL = ["clang", "--driver-mode=cl", "--target=x86_64-pc-windows-msvc", "/W4", "/WX", "/clang:-ffreestanding"]
WINDOWS_BUILDS = {
    "MinGW": ["x86_64-w64-mingw32-gcc", "-std=c11", "-O1", "-march=haswell", *STRICT],
    "MinGW as C++": ["x86_64-w64-mingw32-g++", "-std=c++17", *STRICT],
    "clang-cl": [*CLANG_CL, "/TC"],
    "clang-cl as C++": [*CLANG_CL, "/TP", "/O1", "/arch:AVX2"],
}
KINDS = {"cont", "cpy", "concat", "repeat", "upscale", "im2col", "im2col_3d", "broadcast", "pool_2d", "group_norm"}
GRAPHS = 900
MAKERS = {"conv", "channelwise", "3x3", "steps", "norm", "group_norm", "pool", "depthwise", "attention", "sines", "f32"}
MAKERS |= {"planar"}
TYPES = {"f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K"}
HAS_AVX2 = "AVX2" in devices.features(library.bundled(), devices.find_device(library.bundled(), "cpu"))


@pytest.fixture
def build(cli, tmp_path):
    (tmp_path / "ggml_nd.h").write_text(cli("header")[1])

    def compile_program(name, compiler, *flags, ggml=()):
        source = TESTS / "c" / name
        run([tool(compiler), *flags, *STRICT, "-I", tmp_path, source, "-o", tmp_path / "program", *ggml, "-lm"])
        return tmp_path / "program"

    return compile_program


def conda_flags():
    include, lib = other_ggml() / "include", other_ggml() / "lib"
    return ["-isystem", include, "-L", lib, "-lggml-base", "-lggml-cpu", f"-Wl,-rpath,{lib},--allow-shlib-undefined"]


def nodes(program, *words):
    return [line.split() for line in run([*program, *words]).splitlines()]


def kinds_taken(program, *options):
    """Of random nodes, which must all keep their bytes."""
    stock, ours = (nodes([program], side, 600, *options) for side in ("stock", "ours"))
    assert [hashed for *_, hashed in ours] == [hashed for *_, hashed in stock]
    return {kind for kind, taken, _ in ours if taken == "1"}


def rounded_kinds(program, *options):
    return {kind for kind, taken, _ in nodes(program, "inexact", 100, *options) if taken == "1"}


def fused_kinds(program, stock, cpu="all"):
    """The kinds of random graphs that ran, those that lost nodes, and those with packs four times their weights."""
    found = [(kind, int(dropped), int(packs)) for kind, dropped, packs in nodes(program, "graphs", GRAPHS, cpu, stock)]
    ran = [row for row in found if row[0] != "left"]
    return {row[0] for row in ran}, {row[0] for row in ran if row[1]}, {row[0] for row in ran if row[2] >= 4}


def stock_results(program, tmp_path):
    run([program, "graphs", GRAPHS, "stock", tmp_path / "stock.bin"])
    return tmp_path / "stock.bin"


@pytest.mark.slow
@pytest.mark.parametrize("command", BUILDS.values(), ids=BUILDS)
def test_the_kernels(build, tmp_path, command):
    program = build("kernel_test.c", *command, ggml=ggml_flags())
    assert "2500 copies right" in run([program, "copies", 2500])
    has_dots = HAS_AVX2 and "-O0" not in command and "-DGGML_ND_VECTOR_BYTES=0" not in command
    has_vectors = "-DGGML_ND_VECTOR_BYTES=0" not in command
    optimized = {"mul_mat", "norm", "depthwise"} if has_dots else set()
    assert kinds_taken(program, "reference") - (set() if HAS_AVX2 else {"depthwise"}) == KINDS | optimized
    rounded = {"gelu_erf"} if "-O0" in command else {"gelu_erf", "soft_max"}
    for cpu in ("", "avx2", "sse2") if has_vectors else ():
        assert rounded_kinds([program], cpu) == rounded | (
            {"mul_mat", "attention"} if has_dots and cpu != "sse2" else set()
        )
    stock, has_steps = stock_results(program, tmp_path), has_vectors and "-O0" not in command
    for cpu in ("all", "avx512", "avx2", "sse2") if has_steps else ("all",):
        ran, fused, transformed = fused_kinds([program], stock, cpu)
        assert ran >= MAKERS and bool(fused) == has_steps
        assert not has_dots or cpu == "sse2" or (fused >= MAKERS | TYPES and "3x3" in transformed)


@pytest.mark.slow
def test_fast_math_changes_no_result(build, tmp_path):
    program = build("kernel_test.c", "cc", "-std=c99", "-O1", "-ffast-math", ggml=ggml_flags())
    assert fused_kinds([program], stock_results(program, tmp_path))[0] >= MAKERS


@pytest.mark.slow
def test_the_kernels_on_a_second_ggml(build, tmp_path):
    program = build("kernel_test.c", "cc", "-std=c99", "-Og", ggml=conda_flags())
    assert kinds_taken(program) >= KINDS | {"pad"}
    assert fused_kinds([program], stock_results(program, tmp_path))[1] >= MAKERS


@pytest.mark.slow
def test_the_kernels_with_neon(build, tmp_path):
    source = ROOT / "vendor" / "ggml" / "source" / "src"
    if not source.is_dir():
        pytest.skip("ggml's source is unpacked by `pip install .`")
    (tmp_path / "ggml-version.h").write_text(
        '#define GGML_VERSION "1.0.0"\n#define GGML_COMMIT ""\n#define GGML_VERSION_MAJOR 1\n'
    )
    sources = [source / "ggml.c", source / "ggml-quants.c"]
    compiler, includes = "aarch64-linux-gnu-gcc", [*ggml_flags()[:2], "-I", tmp_path]
    run(
        [tool(compiler), "-c", "-w", "-D_GNU_SOURCE", "-ffunction-sections", "-I", source, *includes, *sources],
        cwd=tmp_path,
    )
    ggml = [*includes, *tmp_path.glob("*.o"), "-Wl,--gc-sections,--unresolved-symbols=ignore-all"]

    on_host = build("kernel_test.c", "cc", "-DGGML_ND_VECTOR_BYTES=0", ggml=ggml_flags())
    stock, results = nodes([on_host], "stock", 600, "finite"), stock_results(on_host, tmp_path)
    flags = ["-std=c99", "-O2", "-march=armv8.2-a+dotprod", "-static", "-DWITHOUT_BACKEND"]
    program = [
        tool("qemu-aarch64"),
        build("kernel_test.c", compiler, *flags, ggml=ggml),
    ]
    assert "1500 copies right, with vectors of 16 bytes" in run([*program, "copies", 1500])
    pairs = [(ours, theirs) for ours, theirs in zip(nodes(program, "ours", 600, "finite"), stock) if ours[1] == "1"]
    assert [ours[2] for ours, _ in pairs] == [theirs[2] for _, theirs in pairs]
    assert {ours[0] for ours, _ in pairs} == KINDS | {"pad", "depthwise"}
    assert rounded_kinds(program) == {"gelu_erf", "soft_max", "mul_mat", "attention"}
    _, fused, transformed = fused_kinds(program, results)
    assert fused >= MAKERS | TYPES and "3x3" in transformed


@pytest.mark.slow
@pytest.mark.parametrize("command", WINDOWS_BUILDS.values(), ids=WINDOWS_BUILDS)
def test_it_compiles_for_windows(cli, tmp_path, command):
    (tmp_path / "ggml_nd.h").write_text(cli("header")[1])
    if "--driver-mode=cl" in command:
        for name in ("errno.h", "math.h", "stdio.h", "stdlib.h", "string.h"):
            shutil.copy(TESTS / "c" / "msvc_library.h", tmp_path / name)
    shutil.copy(TESTS / "c" / "interface.c", tmp_path)
    run([tool(command[0]), *command[1:], "-c", "-I.", "-I", ggml_flags()[1], "interface.c"], cwd=tmp_path)
    assert b"ggml_custom_4d" in next(tmp_path.glob("interface.o*")).read_bytes()


@pytest.mark.slow
def test_a_decoder_keeps_its_bytes_and_leaks_nothing(build):
    program = build("decoder_test.c", "cc", "-std=c99", "-DGGML_ND_VECTOR_BYTES=0", *SANITIZED, ggml=ggml_flags())
    for kind, runner in itertools.product(("image", "video"), ("allocator", "scheduler")):
        assert int(run([program, kind, runner, 5, 8, 2, 2]).split()[0]) > 30


def test_what_is_unsafe_or_no_faster_is_left_alone(build):
    program = build("left_alone_test.c", "cc", "-std=c99", ggml=[*conda_flags(), "-lggml"])
    assert re.findall(r": (\d \d)", run([program], env=os.environ | conda_variables())) == ["2 0"] + ["1 0"] * 6


def test_a_backend_accelerates_a_graph_once():
    x = numbered((1, 3, 40, 50))
    with RawGgml() as raw:
        y = raw.lib.function("ggml_cont", P, P, P)(raw.ctx, raw.permute(raw.tensor(x), 1, 0, 2, 3))
        graph, backend = raw.lib.ggml_new_graph_custom(raw.ctx, 8, False), devices.Backend(raw.lib, "cpu", 2)
        raw.lib.ggml_build_forward_expand(graph, y)
        assert (backend.accelerate(graph), backend.accelerate(graph)) == (1, 0)
        assert_same_bytes(raw.compute(y), x.swapaxes(2, 3))


def test_gelu_erf_against_ggml():
    """Floats of every size, NaNs among them, and dense steps where the curve bends."""
    floats = np.arange(0, 1 << 32, 2003, dtype=np.uint64).astype(np.uint32).view(np.float32)
    steps = np.linspace(-9, 9, 1001 * 999, dtype=np.float32).reshape(1001, 999)
    for values, is_strided in [
        (floats, False),
        (steps, False),
        (steps, True),
        (np.float32([np.inf, -np.inf, 0, 1]), False),
    ]:
        with RawGgml() as raw:
            x = raw.strided(values) if is_strided else raw.tensor(values)
            ours = raw.compute(raw.lib.ggml_nd_host_gelu_erf(raw.lib.host, raw.ctx, x))
            stock = raw.compute(raw.lib.function("ggml_gelu_erf", P, P, P)(raw.ctx, raw.tensor(values)))
            np.testing.assert_allclose(ours, stock, rtol=0, atol=1e-6)


def assert_unshuffled(output):
    x = numbered((2, 3, 10, 8), "i4").swapaxes(2, 3).reshape(2, 3, 4, 2, 5, 2)
    assert list(map(int, output.split())) == x.transpose(0, 1, 3, 5, 2, 4).ravel().tolist()


@pytest.mark.slow
def test_the_node_keeps_its_parameters_and_leaks_nothing(build):
    program = build("node_test.c", "cc", "-std=c99", *SANITIZED, ggml=ggml_flags())
    assert_unshuffled(run([program], env=os.environ | {"ASAN_OPTIONS": "detect_stack_use_after_return=1"}))


def test_the_node_on_a_second_ggml(build):
    assert_unshuffled(run([build("node_test.c", "cc", "-std=c99", ggml=conda_flags())]))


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
