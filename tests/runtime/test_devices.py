"""What must hold on every device. `pytest --device NAME` picks one; test_other_ggml.py runs these on Vulkan."""

import ctypes
import operator

import gguf
import numpy as np
import pytest
from compiled_c import P, RawGgml
from random_programs import ARITHMETIC, MOVES, Walk, assert_close
from support import assert_same_bytes, each_case, numbered, small_shape

import ggml_nd as nd
import ggml_nd.functional as F
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import find_device

TYPES = ["f2", "f4", "i4"]


def backend_of(device):
    return find_device(library.default(), device).backend


@pytest.mark.slow
@each_case("models")
def test_models_at_small_sizes(device, case):
    for dtype in TYPES:
        x = np.arange(np.prod(small_shape(case["shape"]))).reshape(small_shape(case["shape"]))
        x = (x % 2039 if dtype == "f2" else x).astype(dtype)  # older Vulkan shaders copy through float
        for target in ("any", backend_of(device).lower()):
            assert_same_bytes(nd.plan(x.shape, case["axes"], dtype, target).run(x, device), x.transpose(case["axes"]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
def test_random_moves(device, dtype):
    with nd.Context(device) as ctx:
        for seed in range(1000, 1080):
            walk = Walk(seed, ctx.tensor, dtype).take(8, MOVES)
            assert_same_bytes(walk.x.numpy(), walk.a)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_random_arithmetic(device, dtype):
    with nd.Context(device) as ctx:
        for seed in range(2000, 2080):
            walk = Walk(seed, ctx.tensor, dtype).take(8, MOVES + ARITHMETIC * 2)
            assert_close(walk, walk.x.numpy(), 1e-2)  # GPUs multiply matrices in f16


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_attention_over_part_of_a_cache(device, dtype):
    rng = np.random.default_rng(0)
    q, cache = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((2, 2, 1, 8), (2, 2, 20, 8)))
    with nd.Context(device) as ctx:
        for part in (np.s_[:, :, :12], np.s_[:, :, 8:], np.s_[..., ::2, :]):
            assert_same_bytes((ctx.tensor(q) @ ctx.tensor(cache)[part].mT).numpy(), q @ cache[part].swapaxes(2, 3))


@pytest.mark.parametrize("rows", [4, 128])
def test_part_of_a_quantized_weight_is_right_or_refused(device, rows):
    kind = gguf.GGMLQuantizationType.Q8_0
    packed, x = (
        gguf.quantize(np.random.default_rng(0).normal(size=(rows, 64)).astype("f4"), kind),
        np.ones((1, 64), "f4"),
    )
    with nd.Context(device) as ctx:
        try:
            y = (ctx.tensor(x) @ ctx.tensor(packed, "q8_0").chunk(2)[1].T).numpy()
        except nd.GgmlNdError:
            assert backend_of(device) != "CPU" and rows == 4  # that half starts at an unaligned offset
        else:
            np.testing.assert_allclose(y, x @ gguf.dequantize(packed, kind)[rows // 2 :].T, atol=0.1)


def test_a_program_takes_new_inputs(device):
    with nd.Context(device) as ctx:
        x = ctx.input(("b", 4, 6))
        program = ctx.compile(x, [x.view(-1, 2, 2, 3, 2).permute(0, 2, 4, 1, 3) + 1, x[:, 1], x])
        for batch in (2, 3, 2):
            a = np.random.default_rng(batch).normal(size=(batch, 4, 6)).astype("f4")
            for actual, expected in zip(
                program(a), [a.reshape(-1, 2, 2, 3, 2).transpose(0, 2, 4, 1, 3) + 1, a[:, 1], a]
            ):
                assert_same_bytes(actual, expected)


def test_tuning_and_the_command(device, cli):
    words = ["--shape", "3,8,2,10,2", "--axes", "0,2,4,1,3", "--target", backend_of(device).lower()]
    status, output, _ = cli("explain", *words, "--tune", "--device", device)
    assert status == 0 and "checked against NumPy" in output


@pytest.mark.parametrize("dtype", ["int8", "int16", "int64", "float64"])
def test_a_type_works_or_is_refused_and_never_aborts(device, dtype):
    x = numbered((3, 5, 2), dtype)
    try:
        assert_same_bytes(nd.plan(x.shape, (2, 1, 0), dtype).run(x, device), x.T)
    except nd.GgmlNdError as error:
        assert backend_of(device) != "CPU" and backend_of(device) in str(error)


def test_comparisons_at_equal_and_special_values(device):
    a, b = np.meshgrid(*[np.float32([0, -0.0, 1, -2, np.inf, -np.inf, np.nan])] * 2)
    with nd.Context(device) as ctx:
        x, y = ctx.tensor(a), ctx.tensor(b)
        for compare in (operator.lt, operator.le, operator.eq, operator.ne):
            assert_same_bytes(compare(x, y).numpy(), compare(a, b))
        np.testing.assert_array_equal(nd.where(x > 0, x, y).numpy(), np.where(a > 0, a, b))
        np.testing.assert_array_equal(nd.stack([x, y]).amax(0).numpy(), np.maximum(a, b))
        whole = np.arange(-90, 90)
        assert_same_bytes((ctx.tensor(whole) // 41).numpy(), whole // 41)


@pytest.mark.parametrize("rows", [65_536, 65_537, "n"])
def test_norms_of_many_rows_and_of_a_constant_row(device, rows):
    a = np.random.default_rng(0).normal(size=(70_000 if rows == "n" else rows, 4)).astype("f4")
    a[0] = 1000.1
    with nd.Context(device) as ctx:
        x = ctx.input((rows, 4))
        rms, centred = ctx.compile(x, [x.apply("rms_norm", 0.1), x[:2].apply("norm", 0.1)])(a)
    np.testing.assert_allclose(rms, a / np.sqrt((a * a).mean(1, keepdims=True) + 0.1), atol=1e-4)
    np.testing.assert_allclose(centred[0], 0, atol=1e-3)


def test_a_wrapped_view_at_an_unaligned_offset(device):
    a = np.arange(12, dtype="f4")
    with nd.Context(device) as ctx, RawGgml(lib=library.default()) as raw:
        whole = ctx.tensor(a).ggml()
        view = raw.lib.function("ggml_view_1d", P, P, P, ctypes.c_int64, ctypes.c_size_t)(raw.ctx, whole, 8, 4)
        raw.lib.function("ggml_backend_view_init", ctypes.c_int, P)(view)
        x = ctx.wrap(view, (2, 4))
        np.testing.assert_allclose(x.apply("sqrt").numpy().ravel(), np.sqrt(a[1:9]), rtol=1e-5)
        assert_same_bytes((x @ x.T).numpy(), a[1:9].reshape(2, 4) @ a[1:9].reshape(2, 4).T)


@pytest.mark.parametrize(
    "make", [lambda x: x.transpose(1, 0, 2), lambda x: x.T, lambda x: x[1:], lambda x: x[:, :, ::2]]
)
def test_f64_moves_or_is_refused_and_never_aborts(device, make):
    a = numbered((2, 1, 3), "f8")
    runs = [(lambda: make(nd.Context(device).tensor(a)).numpy(), make(a))]
    for run, expected in [*runs, (lambda: nd.plan(a.shape, (1, 0, 2), "f64").run(a, device), a.swapaxes(0, 1))]:
        try:
            assert_same_bytes(run(), expected)
        except nd.GgmlNdError as error:
            assert backend_of(device) != "CPU" and backend_of(device) in str(error)


def test_explain_checks_arithmetic_there(cli, device):
    pytest.importorskip("torch")
    status, output, _ = cli("explain", "(x @ y).softmax(-1)", "--shape", "B,N", "N,K", "--device", device)
    assert status == 0 and ("within 1e-4" if backend_of(device) == "CPU" else "within 1e-2") in output


LONG_AXES = {
    "where": (lambda x: nd.where(x > 0, x, -x), abs),
    "flip": (lambda x: x.flip(0).flip(1), lambda a: a[::-1, ::-1]),
    "extremes": (lambda x: x.amax(1, True) - x.amin(0), lambda a: a.max(1, keepdims=True) - a.min(0)),
    "sums": (
        lambda x: x.cumsum(1) + x.cumsum(0) + x.sum(1, True),
        lambda a: a.cumsum(1) + a.cumsum(0) + a.sum(1)[:, None],
    ),
    "softmax": (lambda x: (x[:, None] * 0).softmax(-1), lambda a: np.full_like(a[:, None], 0.5)),
    "pad": (lambda x: x.pad(1), lambda a: np.pad(a, 1)),
    "roll": (lambda x: x.roll(33_000, 0).roll(-5, 0), lambda a: np.roll(a, 32_995, 0)),
    "convolution": (lambda x: F.conv1d(x.T, np.ones((1, 2, 2), "f4"))[0], lambda a: (a[1:] + a[:-1]).sum(1)),
    "batch of convolutions": (
        lambda x: F.conv1d(x[:, None], np.ones((1, 1, 2), "f4"), padding=1)[:, 0, 1],
        lambda a: a.sum(1),
    ),
    "pool": (lambda x: F.max_pool1d(x.T, 2), lambda a: np.maximum(a[::2], a[1::2]).T),
}


@pytest.mark.parametrize("name", LONG_AXES)
def test_an_axis_past_the_limits_of_a_grid(device, name):
    a, (ours, numpys) = np.random.default_rng(0).integers(-9, 10, (70_000, 2)).astype("f4"), LONG_AXES[name]
    with nd.Context(device) as ctx:
        np.testing.assert_allclose(ours(ctx.tensor(a)).numpy(), numpys(a), atol=1e-4)
