"""Plan.run, Plan.build, Plan.verify and the one-pass functions."""

import ctypes
import random
import sys

import einops
import gguf
import numpy as np
import pytest
from compiled_c import RawGgml, stored
from support import assert_same_bytes, numbered, run_python

import ggml_nd as nd
from ggml_nd.calls.builders import call
from ggml_nd.planner.rewrite import Rewrite
from ggml_nd.shapes.dtypes import TYPES

SHAPE, AXES = (2, 3, 5, 7, 4), (1, 3, 0, 4, 2)
UNSHUFFLE = "b c (h p) (w q) -> b (c p q) h w"


def random_bytes(shape, dtype):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(random.Random(0).randbytes(count), dtype).reshape(shape)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "?", "c8", ">f4", "M8[s]"])
def test_every_bit_survives(dtype):
    x = random_bytes(SHAPE, "u1").astype("?") if dtype == "?" else random_bytes(SHAPE, dtype)
    assert_same_bytes(nd.plan(SHAPE, AXES, dtype=x.dtype).run(x), x.transpose(AXES))
    assert_same_bytes(nd.permute(x, AXES), x.transpose(AXES))


@pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: dtype.name)
def test_every_ggml_type(dtype):
    assert nd.plan((2, 3, 4, 5, 6, 2 * dtype.block), (3, 1, 4, 0, 2, 5), dtype=dtype.name).verify()


def test_quantized_rows_move_as_whole_blocks():
    x = np.random.default_rng(0).normal(size=(2, 3, 5, 64)).astype(np.float32)
    kind = gguf.GGMLQuantizationType.Q8_0
    packed = gguf.quantize(x, kind)
    moved = nd.plan_pattern("a b c (d e) -> d c a b e", x.shape, {"e": 32}, "q8_0").run(packed)
    assert_same_bytes(
        gguf.dequantize(moved, kind), gguf.dequantize(packed, kind).reshape(2, 3, 5, 2, 32).transpose(3, 2, 0, 1, 4)
    )


@pytest.mark.parametrize(("shape", "axes"), [((64, 32), (1, 0)), ((3, 4, 16), (1, 0, 2)), ((32, 1), (1, 0))])
def test_cutting_quantized_blocks_is_refused(shape, axes):
    for native in (False, True):
        with pytest.raises(nd.GgmlNdError, match="blocks of 32"):
            nd.plan(shape, axes, dtype="q4_0", native=native)


def test_strided_empty_and_0d_arrays():
    x = numbered((4, 3, 10, 7, 4))[::2, :, ::-2]
    assert_same_bytes(nd.plan(SHAPE, AXES).run(x), x.transpose(AXES))
    for shape, axes in (((), ()), ((2, 0, 3, 4, 5), AXES), ((1, 1), (1, 0))):
        x = numbered(shape)
        assert_same_bytes(nd.plan(shape, axes).run(x), x.transpose(axes))
        assert_same_bytes(nd.permute(x, axes), x.transpose(axes))
        assert nd.plan(shape, axes).verify()


def test_the_result_never_shares_the_input():
    x = numbered((2, 3))
    assert not np.shares_memory(nd.plan((2, 3), (0, 1)).run(x), x)
    assert not np.shares_memory(nd.permute(x, (0, 1)), x)


@pytest.mark.parametrize("native", [False, True])
def test_build_in_a_callers_graph(native):
    x = numbered((2, 3, 8, 15))
    expected = einops.rearrange(x, UNSHUFFLE, p=2, q=3)
    plan = nd.plan_pattern(UNSHUFFLE, sizes={"p": 2}, native=native)
    with RawGgml() as raw:
        for tensor in (raw.tensor(x), raw.strided(x)):
            assert_same_bytes(raw.compute(plan.build(raw.ctx, tensor, sizes={"q": 3})), expected)
        assert isinstance(plan.build(raw.ctx, ctypes.c_void_p(tensor), sizes={"q": 3}), ctypes.c_void_p)
        six = nd.plan((2, 3, 4, 2, 5, 3), (0, 1, 3, 5, 2, 4), native=native)
        assert_same_bytes(raw.compute(six.build(raw.ctx, tensor)), stored(expected.reshape(2, 3, 2, 3, 4, 5)))
        for sizes, cause in (
            ({}, "pass sizes"),
            ({"q": 4}, "expected an input"),
            ({"z": 1}, "no size called"),
            ({"q": 0}, "divided by 0"),
        ):
            with pytest.raises(nd.GgmlNdError, match=cause):
                plan.build(raw.ctx, tensor, sizes=sizes)
        with pytest.raises(nd.GgmlNdError, match="pointer"):
            plan.build(raw.ctx, None)


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
def test_a_full_context_is_an_error_at_every_size(native):
    x, outcomes = numbered(SHAPE), set()
    for size in range(4096, 16384, 16):
        with RawGgml(size) as raw:
            try:
                outcomes.add(bool(nd.plan(SHAPE, AXES, native=native).build(raw.ctx, raw.tensor(x))))
            except nd.GgmlNdError as error:
                outcomes.add(str(error)[:24])
    assert outcomes == {True, "the ggml context is full"}


@pytest.mark.parametrize("shape", [(3, 3, 3), (300, 300, 300), ("a", "b", "c")])
@pytest.mark.parametrize("dtype", ["f32", "i8"])
def test_verify_can_fail(shape, dtype):
    right = nd.plan(shape, (1, 2, 0), dtype=dtype)._rewrite
    wrong = call("cont", [call("permute", [right.source], (2, 0, 1, 3))])
    with pytest.raises(nd.GgmlNdError, match="differ from NumPy"):
        nd.Plan(Rewrite(right.request, right.options, right.source, wrong)).verify()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nd.plan((2, 3), (0, 0)), "repeated"),
        (lambda: nd.plan((2, 3, 4), (1, 0)), "axis 2 is missing"),
        (lambda: nd.plan((2, 3), (0, 2)), "out of range"),
        (lambda: nd.plan((2, -3), (1, 0)), "negative"),
        (lambda: nd.plan((2, 3.5), (1, 0)), "whole number"),
        (lambda: nd.plan((2**40, 2**40), (1, 0)), "overflows"),
        (lambda: nd.plan((1,) * 65, range(65)), "at most 64 axes"),
        (lambda: nd.plan((2**16, 2**15), (1, 0)), "2\\^31"),
        (lambda: nd.plan((2, 3), (1, 0), dtype="f7"), "unknown type"),
        (lambda: nd.plan((2, 3), (1, 0), dtype=object), "no type that can hold"),
        (lambda: nd.plan((2, 3), (1, 0), target="tpu"), "unknown target"),
        (lambda: nd.plan((2, 3), (1, 0), threads=0), "threads"),
        (lambda: nd.plan((2, 3), (1, 0)).run(numbered((3, 2))), "shape"),
        (lambda: nd.plan((2, 3), (1, 0)).run(np.zeros((2, 3))), "float64"),
        (lambda: nd.plan((2, 3), (1, 0)).run(numbered((2, 3)), device="tpu"), "no device 'tpu'"),
        (lambda: nd.permute(numbered((2, 3)), (1, 1)), "repeated"),
        (lambda: nd.permute(np.broadcast_to(np.float32(0), (2**20, 2**25)), (1, 0)), "not enough memory"),
        (lambda: nd.permute(np.array([[None]]), (1, 0)), "references"),
    ],
)
def test_bad_input(make, cause):
    with pytest.raises(nd.GgmlNdError, match=cause):
        make()


def test_a_bad_out_is_refused():
    x = numbered((4, 4))
    frozen = np.zeros_like(x)
    frozen.flags.writeable = False
    outs = [(x, "overlaps"), (np.zeros((2, 8), "f4"), "shape"), (np.zeros((4, 4), "i4"), "int32"), ([], "NumPy array")]
    for out, cause in [*outs, (np.zeros((4, 8), "f4")[:, ::2], "contiguous"), (frozen, "writeable")]:
        with pytest.raises(nd.GgmlNdError, match=cause):
            nd.permute(x, (1, 0), out=out)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_permute_at_random_strides_alignments_and_threads(seed):
    rng = random.Random(seed)
    for _ in range(120):
        dtype = np.dtype(rng.choice(["u1", "u2", "u4", "u4", "u8", "V3", "V16", "V34"]))
        shape = [rng.choice((1, 2, 2, 3, 4, 7, 8, 14, 16, 33, 70, 300)) for _ in range(rng.randint(1, 6))]
        while np.prod(shape, dtype=float) * dtype.itemsize > rng.choice((1e5, 1e5, 6e6)):
            shape[rng.randrange(len(shape))] = rng.choice((2, 3))
        size, offset = int(np.prod(shape)) * dtype.itemsize, rng.randrange(64)
        x = np.frombuffer(rng.randbytes(size + offset), dtype, offset=offset).reshape(shape)
        x = x[tuple(slice(None, None, rng.choice((1, 1, 1, 1, 1, 2, -1))) for _ in shape)]
        axes = rng.sample(range(x.ndim), x.ndim)
        guarded, start = np.full(x.nbytes + 256, 0xA5, np.uint8), 64 + rng.randrange(64)
        out = guarded[start : start + x.nbytes].view(dtype).reshape(x.transpose(axes).shape)
        assert nd.permute(x, axes, out=out, threads=rng.randint(1, 3)) is out
        assert_same_bytes(out, x.transpose(axes))
        assert (guarded[:start] == 0xA5).all() and (guarded[start + x.nbytes :] == 0xA5).all()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")
def test_memory_is_one_scratch_tensor_and_does_not_grow():
    code = """
import numpy as np, ggml_nd as nd
def kib(key): return int(next(line for line in open('/proc/self/status') if line.startswith(key)).split()[1])
small, tiny = nd.plan((2, 3, 4, 5, 6), (4, 2, 0, 3, 1)), np.zeros((2, 3, 4, 5, 6), 'f4')
for _ in range(500): small.run(tiny, threads=1)
before = kib('VmRSS')
for _ in range(10000): small.run(tiny, threads=1)
growth = kib('VmRSS') - before
x = np.ones((8, 8, 8, 16, 16, 16, 16), 'f4')
plan = nd.plan(x.shape, (0, 2, 4, 6, 1, 3, 5))
before = kib('VmRSS')
plan.run(x)
print(plan.copies, growth, (kib('VmHWM') - before) * 1024 / x.nbytes)
"""
    copies, growth_kib, tensors = map(float, run_python(code).split())
    assert copies == 3
    assert growth_kib < 500
    assert 1 < tensors < 2.2


@pytest.mark.slow
def test_a_tensor_above_2_gib():
    x = np.arange(2 * 3 * 44_800_000, dtype=np.int64).reshape(1, 2, 3, -1)
    assert x.nbytes > 2**31
    y = nd.plan(x.shape, (0, 2, 1, 3), dtype="i64").run(x)
    assert all(np.array_equal(y[0, j, i], x[0, i, j]) for i in range(2) for j in range(3))


@pytest.mark.slow
def test_one_pass_above_2_to_the_31_elements():
    x = np.resize(np.arange(251, dtype=np.int8), (2**30 + 77, 2))
    y = nd.plan(x.shape, (1, 0), dtype="i8", native=True).run(x)
    assert all(np.array_equal(y[row], x[:, row]) for row in range(2))


@pytest.mark.parametrize("row", [1, 7, 64, 700])
def test_a_large_permute_is_right_in_each_way_that_it_tries(row):
    x = numbered((30_000 // row, 5, 4, row), "i4")
    out, wanted = np.empty((4, 5, len(x), row), "i4"), x.transpose(2, 1, 0, 3)
    for _ in range(9):
        out.fill(-1)
        assert_same_bytes(nd.permute(x, (2, 1, 0, 3), out=out, threads=2), wanted)
