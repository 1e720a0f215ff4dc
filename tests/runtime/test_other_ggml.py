"""Inside other ggml builds. Each runs in a child process, since what is loaded stays loaded."""

import os
import sys

import pytest
from ggml_python import THEIRS
from support import ROOT, TESTS, conda_variables, needs, run, run_python, tool

OURS = """
import numpy as np, ggml_nd as nd
x = np.arange(720, dtype='f4').reshape(2, 3, 4, 5, 6)
assert np.array_equal(nd.plan(x.shape, (4, 2, 0, 3, 1)).run(x), x.transpose(4, 2, 0, 3, 1))
x = np.arange(1500 * 1400, dtype='f4').reshape(1500, 1400)
assert np.array_equal(nd.permute(x, (1, 0), threads=2), x.T)
"""
LLAMA = """
import ctypes, pathlib, llama_cpp
llama_cpp.llama_backend_init()
assert b'CPU' in llama_cpp.llama_print_system_info()
theirs = ctypes.CDLL(str(next(pathlib.Path(llama_cpp.__file__).parent.glob('lib/libggml.*'))))
assert theirs.ggml_backend_dev_count() >= 1
"""


@pytest.mark.parametrize(("module", "theirs"), [("ggml", THEIRS), ("llama_cpp", LLAMA)], ids=["ggml", "llama_cpp"])
@pytest.mark.parametrize("with_conda", [False, True])
def test_either_import_order(module, theirs, with_conda):
    needs(module)
    variables = conda_variables() if with_conda else {}
    version = "\nfrom ggml_nd.runtime import library; print(library.default().version_text)"
    for code in (OURS + theirs + OURS, theirs + OURS + theirs):
        assert run_python(code + version, **variables).split()[-1] == ("0.12.0" if with_conda else "1.0.0")


def test_in_a_graph_of_ggml_python():
    needs("ggml")
    code = """
import einops, pytest, ggml_nd as nd
pattern = 'b c (h p) (w q) -> b (c p q) h w'
expected = einops.rearrange(a, pattern, p=2, q=3)
for native in (False, True):
    plan = nd.plan_pattern(pattern, sizes={'p': 2, 'q': 3}, native=native)
    for lib in (ggml, None):
        y = plan.build(ctx, tensor(a), lib=lib)
        assert isinstance(y, ctypes.POINTER(ggml.ggml_tensor))
        assert np.array_equal(computed(ggml.ggml_scale(ctx, y, 2)), 2 * expected)
    with nd.Context(lib=ggml, native=native) as lazy:
        x = lazy.wrap(ggml.ggml_neg(ctx, tensor(a)), (2, 3, 4, 2, 5, 3))
        y = x.permute(0, 1, 3, 5, 2, 4).flatten(1, 3).pad(1)[1:] - lazy.tensor(a[0, 0, 0, :7])
        wanted = np.pad(-expected, 1)[1:] - a[0, 0, 0, :7]
        assert np.array_equal(y.numpy(), wanted)
        exported = y.ggml(ctx)
    assert np.array_equal(computed(exported), wanted)
with pytest.raises(nd.GgmlNdError, match='another ggml'):
    nd.Context().wrap(tensor(a))

scope = {}
exec(nd.plan_pattern(pattern).to_python('unshuffle'), scope)
for x in (tensor(a), ggml.ggml_transpose(ctx, tensor(a.swapaxes(2, 3).copy()))):
    assert np.array_equal(computed(scope['unshuffle'](ctx, x, 2, 3)), expected)

meta = ggml.ggml_init(ggml.ggml_init_params(1 << 16, None, True))
large = ggml.ggml_new_tensor_4d(meta, ggml.GGML_TYPE_F32, 1 << 14, 1 << 14, 2, 2)
with pytest.raises(nd.GgmlNdError, match='truncates strides of 2 GiB'):
    nd.plan_pattern('a b c d -> b a d c').build(meta, large)
"""
    run_python(THEIRS + code)


def test_the_callers_memory_is_safe():
    needs("ggml")
    code = """
import gc, pytest, ggml_nd as nd
def no_alloc(): return ggml.ggml_init(ggml.ggml_init_params(1 << 20, None, True))
with pytest.raises(nd.GgmlNdError, match='pass lib=ggml'):
    nd.Context().tensor(a).T.ggml(ctx)
with pytest.raises(nd.GgmlNdError, match='no memory yet'):
    nd.Context(lib=ggml).wrap(ggml.ggml_new_tensor_1d(no_alloc(), 0, 3)).numpy()

lazy = nd.Context(lib=ggml)
x = lazy.input(('n', 15))
program = lazy.compile(x, x + lazy.wrap(ggml.ggml_scale(no_alloc(), tensor(a[:1, :1, :1]), 2)))
for n in (1, 2, 3, 1):
    assert np.array_equal(program(a[0, 0, :n]), a[0, 0, :n] + 2 * a[0, 0, 0])

meta, backend = no_alloc(), ggml.ggml_backend_cpu_init()
x = ggml.ggml_new_tensor_1d(meta, 0, 4)
y = ggml.ggml_scale(meta, x, 2)
z = ggml.ggml_scale(meta, nd.Context(lib=ggml).wrap(y).pad(1, 7).ggml(meta), 1)
gc.collect()
ggml.ggml_set_output(y)
graph = ggml.ggml_new_graph(meta)
ggml.ggml_build_forward_expand(graph, z)
ggml.ggml_gallocr_alloc_graph(ggml.ggml_gallocr_new(ggml.ggml_backend_get_default_buffer_type(backend)), graph)
ggml.ggml_backend_tensor_set(x, a.ctypes.data, 0, 16)
ggml.ggml_backend_graph_compute(backend, graph)
for _ in range(2):
    assert (lazy.wrap(y) + 1).numpy().tolist() == [1, 3, 5, 7]
    assert lazy.wrap(z).numpy().tolist() == [7, 0, 2, 4, 6, 7]
"""
    run_python(THEIRS + code)


def test_models_and_random_programs_on_ggml_python():
    needs("ggml")
    code = """
import ggml, ggml_nd as nd
from random_programs import ARITHMETIC, MOVES, Walk, assert_close
from ggml_python import THEIRS
from support import conda_variables, assert_same_bytes, cases, numbered, small_shape
with nd.Context(lib=ggml) as ctx:
    for case in cases('models'):
        x = numbered(small_shape(case['shape']))
        assert_same_bytes(ctx.tensor(x).permute(case['axes']).numpy(), x.transpose(case['axes']))
    for seed in range(100):
        walk = Walk(seed, ctx.tensor, 'f4').take(8, MOVES + ARITHMETIC)
        assert_close(walk, walk.x.numpy(), 1e-5)
"""
    run_python(code)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "Vulkan0"])
def test_split_libraries_and_vulkan(device):
    variables = os.environ | conda_variables() | {"PYTEST_ADDOPTS": ""}  # the outer run's workers fill the cores
    info = run([sys.executable, "-m", "ggml_nd", "info"], env=variables)
    assert "0.12.0" in info and "Vulkan0" in info
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        TESTS / "runtime" / "test_devices.py",
        "--device",
        device,
    ]
    assert " passed" in run(command, env=variables, cwd=ROOT)


@pytest.mark.parametrize(
    ("code", "cause"),
    [("void ggml_init(void) {}", "has no ggml_version: it is too old"), ("not a library", "cannot load")],
)
def test_an_unfit_library(cli, tmp_path, monkeypatch, code, cause):
    (tmp_path / "libggml.so").write_text(code)
    if code.startswith("void"):
        run([tool("cc"), "-shared", "-x", "c", "-", "-o", tmp_path / "libggml.so"], input=code)
    monkeypatch.setenv("GGML_ND_LIBRARY", str(tmp_path))
    status, _, errors = cli("info")
    assert status == 2 and cause in errors
