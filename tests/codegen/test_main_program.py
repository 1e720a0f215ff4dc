"""A port's `main` and its weights' file: where either is used with the wrong other, and where the machine fails."""

import os
import resource
import subprocess

import gguf
import numpy as np
import pytest
from compiled_c import STRICT
from ports import assert_close, attempt, build, linking, outputs_of, write_tensors
from small_models import IDS, language_model, weights_of
from support import conda_variables, other_ggml, run, tool

import ggml_nd as nd
import ggml_nd.functional as F


def saved(folder, function, *shapes, is_old=False, ctx=None, **options):
    """The program, its `main` and its weights. `function` takes a maker of weights and the inputs."""
    ctx = ctx or nd.Context()
    inputs = list(map(ctx.input, shapes))
    (program := ctx.compile(inputs, function(weights_of(ctx), *inputs))).save(folder / "port", **options)
    return program, build(folder / "port", is_old=is_old), folder / "port" / "model.gguf"


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def test_weights_of_another_model_are_refused(tmp_path):
    language_model(3).save(tmp_path / "port")
    language_model(4).save(tmp_path / "deeper")
    main, deeper = build(tmp_path / "port"), tmp_path / "deeper" / "model.gguf"
    for weights in (deeper, write_tensors(tmp_path / "without keys.gguf", nd.load_gguf(deeper))):
        status, text = attempt(main, weights, {"input.0": IDS})
        assert status == 2 and "is for another model: this one has no blocks.3." in text


def test_weights_of_the_same_shapes_for_other_c_are_refused(tmp_path):
    _, main, _ = saved(tmp_path, lambda weight, x: F.linear(x, weight("w", 4, 4)).relu(), (2, 4))
    _, _, other = saved(tmp_path / "other", lambda weight, x: F.linear(x, weight("w", 4, 4)).tanh(), (2, 4))
    status, text = attempt(main, other, {"input.0": floats(2, 4)})
    assert status == 2 and "saved with other C" in text


def test_a_name_of_the_checkpoints_holds_the_checkpoints_values(tmp_path):
    ctx, given = nd.Context(), {}

    def weight(name, *shape):
        given[name] = np.abs(floats(*shape)) + len(given)
        return ctx.tensor(given[name], name=name)

    y = x = ctx.input((1, 16, 4, 4))
    for at, size in enumerate((1, 1, 3, 1)):
        with ctx.scope(f"convs.{at}"):
            y = F.conv2d(
                y, weight(f"convs.{at}.weight", 16, 16, size, size), weight(f"convs.{at}.bias", 16), 1, size // 2
            )
        if at == 1:
            y = F.batch_norm(y, *(weight(f"norm.{part}", 16) for part in ("mean", "variance", "weight", "bias")))
    (program := ctx.compile(x, y)).save(folder := tmp_path / "port")
    stored = nd.load_gguf(folder / "model.gguf")
    assert {name for name in stored if name not in given} == {
        f"convs.{name}.changed" for name in ("1.weight", "1.bias", "2.weight")
    }
    assert all(np.array_equal(stored[name].ravel(), given[name].ravel()) for name in stored if name in given)
    main, image = build(folder), floats(1, 16, 4, 4)
    assert_close(outputs_of(main, folder / "model.gguf", [image]), [program(image)])
    plain = write_tensors(tmp_path / "plain.gguf", {name.removesuffix(".changed"): x for name, x in stored.items()})
    assert "convs.1.weight.changed is missing" in attempt(main, plain, {"input.0": image})[1]


def test_a_kept_constant_of_wide_integers(tmp_path):
    ctx = nd.Context()
    _, main, weights = saved(tmp_path, lambda _, x: x + ctx.tensor([3, 1]), (2,), ctx=ctx, keep_weights=True)
    assert outputs_of(main, weights, [np.ones(2, "f4")])[0].tolist() == [4, 2]


def test_the_file_follows_ggufs_rules_and_can_be_split(tmp_path):
    def layers(weight, x):
        return F.linear(F.linear(x, weight("a", 5, 32), weight("b", 5)), weight("c", 7, 5), weight("d", 7))

    _, _, weights = saved(tmp_path, layers, (2, 32), weights="q8_0")
    keys = gguf.GGUFReader(weights).fields
    assert [keys[f"general.{key}"].contents() for key in ("architecture", "quantization_version")] == ["ggmlnd", 2]
    run([other_ggml() / "bin" / "llama-gguf-split", "--split-max-tensors", "3", weights, tmp_path / "part"])
    whole = nd.load_gguf(weights)
    for part in tmp_path.glob("part-*.gguf"):
        for entry in gguf.GGUFReader(part).tensors:
            assert np.array_equal(entry.data.ravel(), whole.pop(entry.name).ravel())
    assert not whole


@pytest.fixture(scope="module")
def outer(tmp_path_factory):
    """Its result takes the square of its input's memory."""
    return saved(tmp_path_factory.mktemp("outer"), lambda _, x: (x[:, None] * x).sin(), ("n",))[1:]


def limited(outer, length, output, kind, limit):
    main, weights = outer
    command = [main, weights, write_tensors(main.with_name("in.gguf"), {"input.0": floats(length)}), output]
    done = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=lambda: resource.setrlimit(kind, (limit, limit))
    )
    return done.returncode, done.stderr


def test_a_full_disk_is_an_error_and_leaves_no_part(outer, tmp_path):
    status, text = limited(outer, 100, tmp_path / "out.gguf", resource.RLIMIT_FSIZE, 5000)
    assert status == 2 and "cannot write" in text and not (tmp_path / "out.gguf").exists()
    if os.path.exists("/dev/full"):
        status, text = limited(outer, 2, "/dev/full", resource.RLIMIT_FSIZE, 1 << 30)
        assert status == 2 and "No space left" in text and os.path.exists("/dev/full")


def test_a_lack_of_memory_is_an_error(outer, tmp_path):
    status, text = limited(outer, 30_000, tmp_path / "out.gguf", resource.RLIMIT_AS, 1 << 30)
    assert status == 2 and "not enough memory on CPU for inputs of these sizes" in text


@pytest.mark.parametrize("is_old", [False, True])
def test_empty_outputs(tmp_path, is_old):
    _, main, weights = saved(tmp_path, lambda _, x: [x[:0], x * 2, x[:, None, :0]], ("n", 4), is_old=is_old)
    for rows in (3, 0):
        found = outputs_of(main, weights, [floats(rows, 4)])
        assert [x.shape for x in found] == [(0, 4), (rows, 4), (rows, 1, 0)]
        assert np.array_equal(found[1], floats(rows, 4) * 2)
        expected = {f"output.{at}": x for at, x in enumerate(found)}
        assert attempt(main, weights, {"input.0": floats(rows, 4), **expected})[0] == 0


def test_threads(tmp_path):
    """A stand-in for pthread_create counts them."""
    _, main, weights = saved(tmp_path, lambda _, x: x @ x.T, (64, 64))
    (tmp_path / "count.c").write_text("""#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
int pthread_create(void * a, void * b, void * c, void * d) {
    puts("thread");
    return ((int (*)(void *, void *, void *, void *)) dlsym(RTLD_NEXT, "pthread_create"))(a, b, c, d);
}""")
    run([tool("cc"), "-w", "-shared", "-fPIC", tmp_path / "count.c", "-o", tmp_path / "count.so", "-ldl"])
    command = [main, weights, write_tensors(tmp_path / "in.gguf", {"input.0": floats(64, 64)}), tmp_path / "out.gguf"]

    def count(*words):
        return 1 + run([*command, *words], env=os.environ | {"LD_PRELOAD": str(tmp_path / "count.so")}).count("thread")

    assert [count(), count("--threads", 1), count("--threads=5", "cpu")] == [len(os.sched_getaffinity(0)), 1, 5]
    for words in (["--threads"], ["--threads", "0"], ["--threads", "2x"], ["--fast"]):
        assert subprocess.run([*command, *words], capture_output=True).returncode == 2


@pytest.mark.slow
def test_the_cpu_takes_what_the_device_lacks_or_would_abort_on(tmp_path):
    ctx = nd.Context()

    def function(weight, x):
        return [ctx.call("ggml_expm1", x * weight("w", 2)) + 1, ctx.call("ggml_rms_norm", x, 0.5)]

    program, main, weights = saved(tmp_path, function, ("n", 2), is_old=True, ctx=ctx)
    x = floats(65_536, 2)
    assert_close(outputs_of(main, weights, [x], "vulkan"), program(x))
    text = attempt(main, weights, {"input.0": x}, "vulkan")[1]
    assert "the CPU computes what Vulkan0 cannot: EXPM1 of f32, RMS_NORM of f32\n" in text
    assert "RMS_NORM" not in attempt(main, weights, {"input.0": x[:9]}, "vulkan")[1]


def test_a_fault_that_a_later_ggml_mends_is_refused_by_name(tmp_path):
    _, main, weights = saved(tmp_path, lambda weight, x: F.linear(x, weight("w", 2, 2)), ("n", 2), is_old=True)
    status, text = attempt(main, weights, {"input.0": floats(2_097_121, 2)}, "vulkan")
    assert status == 2 and "on Vulkan with ggml 0.12.0, MUL_MAT aborts above 2,097,120 rows; use ggml 1.0.0" in text


def test_mesas_wrong_matrix_cores_are_avoided(tmp_path):
    program, main, weights = saved(tmp_path, lambda weight, x: F.linear(x, weight("w", 20, 40)), (9, 40), is_old=True)
    variables = os.environ | {key: value for key, value in conda_variables().items() if "COOPMAT" not in key}
    given = write_tensors(tmp_path / "in.gguf", {"input.0": floats(9, 40), "output.0": program(floats(9, 40))})
    assert run([main, weights, given, tmp_path / "out.gguf", "vulkan"], env=variables).endswith("ok\n")


@pytest.mark.slow
def test_a_weight_that_is_too_large_for_the_device_stays_on_the_cpu(tmp_path):
    """Mesa's device binds at most 128 MB."""
    ctx = nd.Context()
    ids, table = ctx.input((2,), "i32"), np.zeros((33_000, 1024), "f4")
    table[-1] = 3
    ctx.compile(ids, F.embedding(ids, ctx.tensor(table, name="table")).sum(1)).save(folder := tmp_path / "port")
    found = outputs_of(build(folder, is_old=True), folder / "model.gguf", [[32_999, 0]], "vulkan")
    assert found[0].tolist() == [3072, 0]


def test_a_device_outside_the_target_is_refused(tmp_path):
    _, main, weights = saved(tmp_path, lambda _, x: (x > 0) * 2.0, (2,), is_old=True, target="cpu")
    status, text = attempt(main, weights, {"input.0": floats(2)}, "vulkan")
    assert status == 2 and "for the target cpu, and may be wrong on Vulkan0" in text


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True])
def test_an_allocator_that_is_used_again_at_other_sizes(tmp_path, is_old):
    """Its first plan is for a batch of 1, where nothing is broadcast, and no tensor is larger the second time."""
    saved(tmp_path, lambda _, h, p: ((g := h.tanh()) + p.sin()) * g, ("b", "t", 64), (1, "t", 64))
    (tmp_path / "again.c").write_text("""#include "port/model.c"
#include "ggml-alloc.h"
#include "ggml-backend.h"
#include <math.h>
#include <string.h>
int main(void) {
    ggml_backend_load_all();
    ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu));
    void * address = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads");
    ggml_backend_set_n_threads_t set_threads;
    memcpy(&set_threads, &address, sizeof(address));
    set_threads(cpu, 1); // so that the rows are overwritten in one order
    ggml_gallocr_t allocator = ggml_gallocr_new(ggml_backend_get_default_buffer_type(cpu));
    for (int batch = 1; batch <= 2; batch++) {
        const struct ggml_init_params room = { 1 << 20, NULL, true };
        struct ggml_context * ctx = ggml_init(room);
        const int length = batch == 1 ? 64 : 8;
        struct ggml_tensor * inputs[2], * output;
        inputs[0] = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 64, length, batch);
        inputs[1] = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 64, length);
        ggml_backend_alloc_ctx_tensors(ctx, cpu);
        for (int i = 0; i < 64 * length * batch; i++) {
            ((float *) inputs[0]->data)[i] = ((float *) inputs[1]->data)[i % (64 * length)] = 0.5f;
        }
        model_build(ctx, NULL, inputs, &output);
        struct ggml_cgraph * graph = ggml_new_graph(ctx);
        ggml_build_forward_expand(graph, output);
        ggml_gallocr_alloc_graph(allocator, graph);
        ggml_backend_graph_compute(cpu, graph);
        for (int i = 0; i < ggml_nelements(output); i++) {
            if (fabs(((float *) output->data)[i] - (tanh(0.5) + sin(0.5)) * tanh(0.5)) > 1e-5) {
                return 1;
            }
        }
    }
    return 0;
}
""")
    variables = os.environ | (conda_variables() if is_old else {})
    statuses = []
    for old, new in (("", ""), ("    cur->src[1] = ggml_reshape(ctx, cur->src[1], cur->src[1]);", "(void) ctx;")):
        (source := tmp_path / "port" / "model.c").write_text(source.read_text().replace(old, new))
        run([tool("cc"), *STRICT, tmp_path / "again.c", *linking(is_old), "-lm", "-o", tmp_path / "again"])
        statuses.append(subprocess.run([tmp_path / "again"], env=variables, capture_output=True).returncode)
    assert statuses == [0, 1]  # right, and wrong without the workaround
