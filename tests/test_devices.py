"""What must hold on every device. `pytest --device NAME` picks one; test_other_ggml.py runs these on Vulkan."""

import gguf
import numpy as np
import pytest
from random_programs import ARITHMETIC, MOVES, Walk, assert_close
from support import assert_same_bytes, each_case, numbered, small_shape

import ggml_nd as nd
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import find_device

TYPES = ["f2", "f4", "i4"]


def backend_of(device):
    return find_device(library.default(), device).backend


@each_case("models")
def test_models_at_small_sizes(device, case):
    for dtype in TYPES:
        x = np.arange(np.prod(small_shape(case["shape"]))).reshape(small_shape(case["shape"]))
        x = (x % 2039 if dtype == "f2" else x).astype(dtype)  # older Vulkan shaders copy through float
        for target in ("any", backend_of(device).lower()):
            assert_same_bytes(nd.plan(x.shape, case["axes"], dtype, target).run(x, device), x.transpose(case["axes"]))


@pytest.mark.parametrize("dtype", TYPES)
def test_random_moves(device, dtype):
    with nd.Context(device) as ctx:
        for seed in range(1000, 1080):
            walk = Walk(seed, ctx.tensor, dtype).take(8, MOVES)
            assert_same_bytes(walk.x.numpy(), walk.a)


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
