"""Program.save, on programs written with the tensor: the folder, its C, and its `main`."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from compiled_c import STRICT, ggml_flags
from ports import assert_close, attempt, build, lines_of, outputs_of, write_tensors
from small_models import IDS, language_model, weights_of
from support import HELPERS, ROOT, TESTS, blocks, other_ggml, run, tool

import ggml_nd as nd
import ggml_nd.functional as F
from ggml_nd.codegen.model.weights import shortened

FILES = {"model.h", "model.c", "model.gguf", "model_runner.h", "main.c", "CMakeLists.txt", ".ggml-nd-port.json"}
RELEASED = TESTS / "fixtures" / "port-v1"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "port"
    (program := language_model()).save(folder)
    return program, folder, build(folder)


def test_the_folder_and_its_results(saved):
    program, folder, main = saved
    assert {path.name for path in folder.iterdir()} == FILES
    assert_close(outputs_of(main, folder / "model.gguf", [IDS]), [program(IDS)], 1e-6)
    source = (folder / "model.c").read_text()
    assert "for (int64_t i = 0; i < 3; i++)" in source and "fopen" not in source and "ggml_backend" not in source
    assert sorted(nd.load_gguf(folder / "model.gguf"))[-2:] == ["blocks.2.up.weight", "embed.weight"]  # tied, so once


@pytest.mark.slow
@pytest.mark.parametrize(("language", "device"), [("c", "cpu"), ("c++", "Vulkan0")])
def test_on_the_oldest_ggml(saved, language, device):
    program, folder, _ = saved
    main = build(folder, language, is_old=True, level="-O2")
    assert_close(outputs_of(main, folder / "model.gguf", [IDS], device), [program(IDS)], 5e-3)
    assert attempt(main, folder / "model.gguf", {"input.0": IDS + 12}, device)[0] == 2


@pytest.mark.slow
def test_its_cmake_project(saved, tmp_path):
    run(
        [
            tool("cmake"),
            "-S",
            saved[1],
            "-B",
            tmp_path,
            f"-DCMAKE_PREFIX_PATH={other_ggml()}",
            "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined",
        ]
    )
    run(["cmake", "--build", tmp_path])
    assert_close(outputs_of(tmp_path / "main", saved[1] / "model.gguf", [IDS]), [saved[0](IDS)])


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ({}, "has no tensor input.0"),
        ({"input.0": IDS.astype("f4")}, "which takes ids: i32 (batch, seq)"),
        ({"input.0": IDS.reshape(3, 1, 5)}, "do not fit"),
        ({"input.0": IDS + 12}, "holds 40, outside 0 to 39"),
        ({"input.0": IDS - 1}, "holds -1"),
    ],
)
def test_main_refuses_inputs(saved, tensors, problem):
    status, text = attempt(saved[2], saved[1] / "model.gguf", tensors)
    assert status == 2 and problem in text


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (None, "is missing"),
        (lambda x: x[:40], "must be contiguous, with ne = [48, 1, 1, 1], but has [40, 1, 1, 1]"),
        (np.float16, "cannot have the type f16"),
    ],
)
def test_main_refuses_weights_by_name(saved, tmp_path, change, problem):
    weights = nd.load_gguf(saved[1] / "model.gguf")
    old = weights.pop("blocks.1.up.bias")
    path = write_tensors(tmp_path / "other.gguf", weights | ({"blocks.1.up.bias": change(old)} if change else {}))
    status, text = attempt(saved[2], path, {"input.0": IDS})
    assert status == 2 and f"the tensor blocks.1.up.bias {problem}" in text


def test_main_compares_outputs(saved):
    program, folder, main = saved
    right = program(IDS)
    wrong = [right * 1.1, right[:2], np.where(right > 0, right, np.nan)]
    found = [attempt(main, folder / "model.gguf", {"input.0": IDS, "output.0": x})[0] for x in (right, *wrong)]
    assert found == [0, 1, 1, 1]


@pytest.mark.parametrize(("kind", "error"), [("f16", 2e-3), ("bf16", 2e-2), ("q8_0", 3e-2), ("q4_0", 0.3)])
def test_weight_types(saved, tmp_path, kind, error):
    program, _, main = saved  # the same C takes every type
    program.save(tmp_path / "port", weights=kind)
    with nd.Context() as ctx:
        types = {name: x.dtype for name, x in nd.load_gguf(tmp_path / "port/model.gguf", ctx).items()}
    rows_of_48 = "f16" if kind.startswith("q") else kind
    assert [types[name] for name in ("embed.weight", "blocks.0.up.bias", "blocks.0.down")] == [kind, "f32", rows_of_48]
    assert_close(outputs_of(main, tmp_path / "port/model.gguf", [IDS]), [program(IDS)], error)


def test_weights_that_f16_cannot_hold_leave_no_folder(tmp_path):
    ctx = nd.Context()
    x = ctx.input((2, 4))
    program = ctx.compile(x, x @ ctx.tensor(np.full((4, 3), 1e6, "f4"), name="w"))
    with pytest.raises(nd.GgmlNdError, match="w has values that f16 cannot hold"):
        program.save(tmp_path / "new" / "port", weights="f16")
    assert not list(tmp_path.iterdir())


def test_a_kill_leaves_no_folder(tmp_path):
    code = f"""
import os, small_models
from ggml_nd.runtime.stored_weights import StoredWeights
StoredWeights.pieces = lambda *_: os.kill(os.getpid(), 9)
small_models.language_model().save({str(tmp_path / "port")!r})
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=HELPERS).returncode == -9
    assert not list(tmp_path.iterdir())


def test_edits_are_replaced_only_by_force(saved, tmp_path):
    program, folder = saved[0], shutil.copytree(saved[1], tmp_path / "port")
    (folder / "notes.txt").write_text("mine")
    (folder / "model.h").write_bytes((folder / "model.h").read_bytes().replace(b"\n", b"\r\n"))
    program.save(folder, "net")
    assert {"net.c", "notes.txt", *FILES} <= {path.name for path in folder.iterdir()}
    program.save(folder)
    (folder / "net.c").write_text("edited")
    with pytest.raises(nd.GgmlNdError, match=r"has net\.c, with edits"):
        program.save(folder, "net")
    assert (folder / "net.c").read_text() == "edited"
    program.save(folder, "net", force=True)
    assert "net_bind" in (folder / "net.c").read_text() and (folder / "notes.txt").read_text() == "mine"


def test_a_port_of_version_1(saved, tmp_path):
    """It builds and runs, its weights serve today's C, and it counts as unedited."""
    folder = shutil.copytree(RELEASED, tmp_path / "port")
    assert json.loads((folder / ".ggml-nd-port.json").read_text())["version"] == 1
    for main in (build(folder), saved[2]):
        assert_close(outputs_of(main, folder / "model.gguf", [IDS]), [saved[0](IDS)])
    saved[0].save(folder)


@pytest.mark.parametrize("name", ["main", "3d", "a-b", "int", "../up", "ggml", "", None])
def test_bad_names(saved, tmp_path, name):
    with pytest.raises(nd.GgmlNdError, match="the name"):
        saved[0].save(tmp_path / "port", name)


def test_a_users_text_stays_text(tmp_path):
    ctx = nd.Context()
    weight = weights_of(ctx)
    x = y = ctx.input((2, 4), name='in "*/ %s\\')
    scopes = ["int", "cur", "named", "größe", '%n"??/', "a" * 70, "é" * 40 + "x", "0", "m.0.x", "name", "sin"]
    for scope in scopes:
        with ctx.scope(scope):
            y = (y @ weight(f"{scope}.{scope}", 4, 4)).tanh() + y
    (program := ctx.compile(x, y)).save(tmp_path / "port")
    given = np.arange(8, dtype="f4").reshape(2, 4)
    for language in ("c", "c++"):
        assert_close(
            outputs_of(build(tmp_path / "port", language), tmp_path / "port/model.gguf", [given]), [program(given)]
        )
    assert set(nd.load_gguf(tmp_path / "port/model.gguf")) == {
        shortened(f"{scope}.{scope}.changed") for scope in scopes
    }


def test_sizes_that_no_input_shows_and_high_ranks(tmp_path):
    ctx = nd.Context()
    x, window = ctx.input(("b", 2, 3, "h", 4)), ctx.size("ws")
    program = ctx.compile(x, [x.unflatten(3, (-1, window)).transpose(2, 4) * 2, x, x.sum()])
    program.save(tmp_path / "port")
    main, weights, given = (
        build(tmp_path / "port"),
        tmp_path / "port/model.gguf",
        np.random.default_rng(0).random((3, 2, 3, 6, 4), "f4"),
    )
    assert_close(
        outputs_of(main, weights, [given], **{"size.ws": np.array([3], "i4")}), program(given, sizes={"ws": 3})
    )
    assert "needs the tensor size.ws" in attempt(main, weights, {"input.0": given})[1]
    for wrong, window in ((given, 4), (given, 0), (given.reshape(2, 3, 3, 6, 4), 3)):
        assert attempt(main, weights, {"input.0": wrong, "size.ws": np.array([window], "i4")})[0] == 2


@pytest.mark.slow
def test_native(tmp_path):
    ctx = nd.Context(native=True)
    x = ctx.input(("b", 4, 6, 8, 10))
    with ctx.scope("shuffle"):
        y = F.gelu(x.view(-1, 2, 2, 3, 2, 8, 10).permute(0, 6, 2, 4, 1, 5, 3) @ weights_of(ctx)("shuffle.w", 3, 5))
    (program := ctx.compile(x, y)).save(tmp_path / "port")
    assert "ggml_nd_permute(" in (tmp_path / "port/model.c").read_text()
    given = np.random.default_rng(0).random((3, 4, 6, 8, 10), "f4")
    assert_close(outputs_of(build(tmp_path / "port"), tmp_path / "port/model.gguf", [given]), [program(given)])


def test_two_ports_in_one_project(saved, tmp_path):
    for name in ("first", "second"):
        saved[0].save(tmp_path / name, name)
    (tmp_path / "both.cpp").write_text(
        '#include "first/first.h"\n#include "second/second.h"\nint main() { return first_fits == second_fits; }\n'
    )
    sources = ["-x", "c", tmp_path / "first/first.c", tmp_path / "second/second.c", "-x", "none"]
    run([tool("c++"), tmp_path / "both.cpp", *sources, *ggml_flags(), "-o", tmp_path / "both"])
    run([tmp_path / "both"])


def random_network(seed):
    """Blocks of a few kinds, which differ at random in their sizes, their steps and their numbers of results."""
    ctx, chance = nd.Context(), random.Random(seed)
    weight, x = weights_of(ctx, seed), ctx.input(("b", "n*2", 6))
    shared = weight("shared", 6)

    def dense(path, y, width):
        with ctx.scope(path.rpartition("/")[2]):
            name = path.replace("/", ".")
            bias = weight(f"{name}.bias", width) if chance.random() < 0.6 else None
            return F.linear(y, weight(f"{name}.weight", width, y.shape[-1]), bias)

    def block(path, y, side):
        steps = [
            lambda z: z * chance.choice([0.5, 0.25, -1.5]),
            lambda z: z.roll(chance.choice([1, 2]), -1),
            lambda z: z.unflatten(1, (-1, 2)).flip(2).flatten(1, 2),
            lambda z: F.layer_norm(z, z.shape[-1:], eps=chance.choice([1e-3, 1e-2])),
            lambda z: z + (z @ z.mT).softmax(-1) @ z,
            lambda z: z + z.mean(1, keepdim=True) / z.shape[1] ** 0.5,
            lambda z: F.pad(z, (chance.choice([0, 1]), 2))[..., 1:],
        ]
        z = dense(f"{path}/inner", y, chance.choice([4, 8, 12]))
        for step in steps:
            z = step(z) if chance.random() < likely[steps.index(step)] else z
        return y + dense(f"{path}/outer", z.tanh(), 6) * (shared if chance.random() < 0.3 else side), side

    likely = [chance.choice([0, 0.5, 1, 1]) for _ in range(7)]
    y, side, results = x, x.sigmoid(), []
    for stage in range(chance.randint(1, 3)):
        with ctx.scope(f"stages.{stage}"):
            for at in range(chance.randint(1, 4)):
                with ctx.scope(f"blocks.{at}"):
                    y, side = block(f"stages.{stage}.blocks.{at}", y, side)
                    side = (side * y).sin() if seed % 2 else side
                results += [y] * (chance.random() < 0.1)
    return ctx.compile(x, [y, side.mT, *results])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_modules_that_share_a_function_keep_their_own_calls(seed, tmp_path):
    program, folder = random_network(seed), tmp_path / "port"
    program.save(folder, target=["any", "cpu", "vulkan"][seed % 3], keep_weights=seed % 4 == 0)
    main = build(folder, "c++" if seed % 5 == 0 else "c")
    for shape in ((1, 2, 6), (3, 10, 6)):
        given = np.random.default_rng(seed).normal(size=shape).astype("f4")
        assert_close(outputs_of(main, folder / "model.gguf", [given]), program(given))
    assert max(map(len, lines_of(folder))) <= 140


def test_the_docs_caller_on_a_strided_input(saved, tmp_path):
    saved[0].save(tmp_path, "net")
    caller = blocks(ROOT / "docs" / "saved-ports.md", "c")[0]
    (tmp_path / "main.c").write_text(f"""#include "net.h"
#include "ggml-cpu.h"
#include "gguf.h"
{caller}
int main(void) {{
    struct ggml_context * weights = NULL;
    const struct gguf_init_params file = {{ false, &weights }};
    const struct ggml_init_params room = {{ 1 << 24, NULL, false }};
    gguf_init_from_file("net.gguf", file);
    struct ggml_context * ctx = ggml_init(room);
    struct ggml_tensor * ids = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 3, 5);
    for (int i = 0; i < 15; i++) {{
        ((int32_t *) ids->data)[i] = i;
    }}
    struct ggml_cgraph * graph = net_graph(ctx, weights, ggml_transpose(ctx, ids));
    ggml_graph_compute_with_ctx(ctx, graph, 1);
    for (int i = 0; i < 600; i++) {{
        printf("%.8g ", ((float *) ggml_graph_get_tensor(graph, "head")->data)[i]);
    }}
    return net_graph(ctx, weights, ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 3)) != NULL;
}}
""")
    run([tool("cc"), *STRICT, "main.c", "net.c", *ggml_flags(), "-o", "caller"], cwd=tmp_path)
    found = np.array(run([tmp_path / "caller"], cwd=tmp_path).split(), "f4").reshape(3, 5, 40)
    assert_close([found], [saved[0](np.arange(15, dtype="i4").reshape(5, 3).T)])


def test_main_does_not_write_over_the_weights(saved, tmp_path):
    weights, given = (
        shutil.copy(saved[1] / "model.gguf", tmp_path),
        write_tensors(tmp_path / "in.gguf", {"input.0": IDS}),
    )
    done = subprocess.run([saved[2], weights, given, "./model.gguf"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "would replace" in done.stderr and "embed.weight" in nd.load_gguf(weights)
