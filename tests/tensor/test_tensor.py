import math
import random

import einops
import einops.array_api
import gguf
import numpy as np
import pytest
from compiled_c import RawGgml, compile_functions, stored
from random_programs import ARITHMETIC, MOVES, Walk, assert_close
from support import assert_same_bytes, each_case, numbered

import ggml_nd as nd


@pytest.fixture
def ctx():
    with nd.Context(threads=2) as context:
        yield context


def floats(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f2", "i4"])
def test_random_moves_are_exact(dtype, native):
    for seed in range(native * 150, native * 150 + 150):
        with nd.Context(threads=1 + seed % 2, native=native) as ctx:
            walk = Walk(seed, ctx.tensor, dtype).take(8, MOVES)
            assert_same_bytes(walk.x.numpy(), walk.a)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f2", 1e-2)])
def test_random_arithmetic(dtype, tolerance):
    for seed in range(300):
        with nd.Context(threads=1 + seed % 2, native=seed % 3 == 0) as ctx:
            walk = Walk(seed, ctx.tensor, dtype).take(8, MOVES + ARITHMETIC * 2)
            assert_close(walk, walk.x.numpy(), tolerance)


@pytest.mark.slow
def test_random_programs_as_c(tmp_path):
    printed = []
    for seed in range(40):
        with nd.Context(native=seed % 4 == 0) as ctx:
            walk = Walk(seed, ctx.tensor, "f4").take(8, MOVES + ARITHMETIC)
            program = ctx.compile([], walk.x)
            printed.append((program.to_c(f"f{seed}", "cpu"), program.constants, program()))
            assert_close(walk, printed[-1][2], 1e-5)
    addresses = compile_functions(
        tmp_path, "\n".join(code for code, _, _ in printed), [f"f{seed}" for seed in range(40)]
    )
    for address, (_, constants, expected) in zip(addresses, printed):
        with RawGgml() as raw:
            assert_same_bytes(
                raw.compute(raw.call(address, [raw.strided(array) for array in constants])), stored(expected)
            )


def window_attention(x, weight, size, xp):
    b, h, w, c = x.shape
    x = x.roll((-1, -1), (1, 2)) if xp is nd else np.roll(x, (-1, -1), (1, 2))
    x = x.reshape(b, h // size, size, w // size, size, c).transpose(0, 1, 3, 2, 4, 5).reshape(-1, size * size, c)
    qkv = (x @ weight).reshape(-1, size * size, 3, 2, c // 2).transpose(2, 0, 3, 1, 4)
    y = (qkv[0] * 0.5) @ qkv[1].swapaxes(-1, -2) @ qkv[2]
    return xp.stack([y - y.mean(-1, keepdims=True), y[..., :1] + y], 1)[:, :, :, 1:]


def test_a_symbolic_program_runs_and_prints(ctx, tmp_path):
    weight, x = floats(4, 12), ctx.input(("b", "H", "W", 4))
    program = ctx.compile(x, window_attention(x, ctx.tensor(weight, name="qkv.weight"), ctx.size("ws"), nd))
    (function,) = compile_functions(tmp_path, program.to_c("attend"), ["attend"])
    for shape, size in (((2, 4, 6, 4), 2), ((1, 9, 3, 4), 3), ((2, 4, 6, 4), 2)):
        array = floats(*shape) + size
        expected = window_attention(array, weight, size, np)
        actual = program(array, sizes={"ws": size})
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
        with RawGgml() as raw:
            assert_same_bytes(
                raw.compute(raw.call(function, [raw.tensor(array), raw.tensor(weight)], [size])), stored(actual)
            )
    with pytest.raises(nd.GgmlNdError, match="H % ws == 0"):
        program(floats(1, 5, 6, 4), sizes={"ws": 2})


def test_a_program_reuses_memory_and_takes_new_inputs(ctx):
    x, y = ctx.input((64, 128)), ctx.input((128,))
    z = x
    for _ in range(40):
        z = (z.T.reshape(64, 128) + y).apply("tanh")
    program = ctx.compile([x, y], [z, x[1]])
    for scale in (1, 2):
        a, b = floats(64, 128) * scale, floats(128)
        expected = a
        for _ in range(40):
            expected = np.tanh(expected.T.reshape(64, 128) + b)
        first, second = program(a, b)
        np.testing.assert_allclose(first, expected, atol=1e-4)
        assert_same_bytes(second, a[1])
    assert program._runner.built[()].graph.allocated_bytes < 4 * a.nbytes  # of 120 tensors


@each_case("models")
def test_models_take_the_fewest_copies(ctx, case):
    x = ctx.input(case["in_shape"])
    assert x.reshape(case["shape"]).permute(case["axes"]).reshape(case["out_shape"]).copies == case["min_copies"]


def test_chains_fuse_and_cancel(ctx):
    x = ctx.tensor(numbered((2, 8, 12, 3)))
    windows = x.view(2, 2, 4, 3, 4, 3).permute(0, 1, 3, 2, 4, 5).contiguous().view(-1, 4, 4, 3)
    back = windows.view(2, 2, 3, 4, 4, 3).permute(0, 1, 3, 2, 4, 5).clone().view(2, 8, 12, 3)
    assert (windows.copies, back.copies, x.T.movedim(0, 2).transpose(0, -1).copies) == (1, 0, 1)
    assert x.unflatten(1, (2, -1)).unsqueeze(0).shape == (1, 2, 2, 4, 12, 3)
    assert [part.shape[2] for part in x.chunk(5, dim=2)] == [3, 3, 3, 3]


def test_q_and_k_of_a_fused_projection_are_views(ctx):
    array = floats(2, 5, 24)
    q, k, _ = ctx.tensor(array).reshape(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
    scores = q @ k.mT
    assert scores.copies == 0
    heads = array.reshape(2, 5, 3, 2, 4).transpose(2, 0, 3, 1, 4)
    np.testing.assert_allclose(scores.numpy(), heads[0] @ heads[1].swapaxes(-1, -2), atol=1e-5)


def test_row_ops_at_rank_6(ctx):
    array = floats(2, 3, 2, 4, 3, 5)
    x, rows = ctx.tensor(array).transpose(1, -1), array.swapaxes(1, -1)
    centred = rows - rows.mean(-1, keepdims=True)
    np.testing.assert_allclose(
        x.apply("norm", 0.1).numpy(), centred / np.sqrt(rows.var(-1, keepdims=True) + 0.1), atol=1e-5
    )
    gelu = rows / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (rows + 0.044715 * rows**3)))
    np.testing.assert_allclose(x.apply("gelu").numpy(), gelu, atol=3e-3)  # ggml looks it up in an f16 table


def test_pytorchs_spellings(ctx):
    array = floats(2, 3, 4)
    x = ctx.tensor(array)
    assert_same_bytes(x.pad((1, 2, 0, 1)).numpy(), np.pad(array, ((0, 0), (0, 1), (1, 2))))
    assert_same_bytes(x.repeat(2, 1, 3).numpy(), np.tile(array, (2, 1, 3)))
    assert_same_bytes(x.repeat(2, axis=1).numpy(), array.repeat(2, 1))
    assert_same_bytes(x[:, :1].expand(-1, 5, -1).numpy(), np.broadcast_to(array[:, :1], (2, 5, 4)))
    assert (x.size(), x.size(-1), x.dim(), x.numel(), len(x)) == ((2, 3, 4), 4, 3, 24, 2)
    assert_same_bytes(
        nd.cat([x, x], dim=1).permute(dims=(2, 0, 1)).numpy(), np.tile(array, (1, 2, 1)).transpose(2, 0, 1)
    )
    assert_same_bytes(x.roll(shifts=5).numpy(), np.roll(array, 5))
    assert_same_bytes((array - x[0]).numpy(), array - array[0])


def test_mixed_and_quantized_types(ctx):
    x, weight, kind = floats(2, 3, 64), floats(5, 64), gguf.GGMLQuantizationType.Q8_0
    packed = gguf.quantize(weight, kind)
    w, exact = ctx.tensor(packed, "q8_0"), gguf.dequantize(packed, kind)
    assert_same_bytes(w.T.astype("f32").numpy(), exact.T)
    assert_same_bytes(w[1::2].numpy(), packed[1::2])
    np.testing.assert_allclose((ctx.tensor(x) @ w.T).numpy(), x @ exact.T, atol=0.2)
    np.testing.assert_allclose((ctx.tensor(x, "f16") + ctx.tensor(x)).numpy(), x.astype("f2") + x, atol=1e-6)
    np.testing.assert_allclose(
        (ctx.tensor(x).astype("bf16") * 2).pad(1, 1.5).astype("f32").numpy(),
        np.pad(2 * x, 1, constant_values=1.5),
        rtol=0.01,
    )
    for cut in (w.T, w[:, 1:33], w[:, ::2], w[0, 0]):
        with pytest.raises(nd.GgmlNdError, match="blocks of 32"):
            cut.numpy()


def test_einops(ctx):
    array = floats(2, 3, 4, 6)
    x = ctx.tensor(array)
    for name, arguments in (
        ("rearrange", ("b c (h p) (w q) -> b (c q) h w p",)),
        ("repeat", ("b c h w -> b (c p) q h w",)),
        ("reduce", ("b c (h p) (w q) -> c b h w", "mean")),
        ("reduce", ("b ... (h p) (w q) -> h ...", "sum")),
    ):
        actual = getattr(einops.array_api, name)(x, *arguments, p=2, q=3).numpy()
        np.testing.assert_allclose(actual, getattr(einops, name)(array, *arguments, p=2, q=3), atol=1e-5)


def test_out_and_back_in(ctx):
    array = numbered((2, 3, 4, 5, 6), "i4").astype("f4")
    with RawGgml() as raw:
        for tensor in (raw.tensor(array), raw.strided(array)):
            y = ctx.wrap(tensor, array.shape).permute(4, 2, 0, 3, 1)[1:] + ctx.tensor(array[0, :, 0, 0, 0])
            expected = array.transpose(4, 2, 0, 3, 1)[1:] + array[0, :, 0, 0, 0]
            assert_same_bytes(y.numpy(), expected)
            assert_same_bytes(raw.compute(y.ggml(raw.ctx)), stored(expected))
            assert_same_bytes(ctx.wrap(y.ggml(), y.shape).numpy(), expected)
        rows = raw.permute(raw.tensor(array), 0, 2, 1, 3)
        assert_same_bytes(ctx.wrap(rows)[1:, ::2].T.numpy(), stored(array).swapaxes(1, 2)[1:, ::2].T)


def test_a_later_change_of_the_array_does_not_leak_in(ctx):
    array = floats(3)
    x, expected = ctx.tensor(array), array.copy()
    array[:] = 0
    assert_same_bytes(x.numpy(), expected)


@pytest.mark.slow
def test_a_graph_of_many_thousand_nodes(ctx):
    x = ctx.tensor(np.zeros((2, 3), "f4"))
    for _ in range(20_000):
        x = x + 1
    assert x.numpy().tolist() == [[20_000] * 3] * 2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda c, x: x + c.tensor(floats(2, 2)), r"f32 \(2, 3, 6\) and f32 \(2, 2\): the sizes 3 and 2"),
        (lambda c, x: x @ x, r"\(2, 3, 6\).*inner sizes 6 and 3"),
        (lambda c, x: x.reshape(5, -1), r"cannot reshape \(2, 3, 6\)"),
        (lambda c, x: x.permute(0, 1), r"missing.*\(2, 3, 6\)"),
        (lambda c, x: x[2], "out of range"),
        (lambda c, x: x[[0.5, 1]], "only numbers, slices"),
        (lambda c, x: x.sum(3), "out of range"),
        (lambda c, x: x.broadcast_to(2, 6, 6), "cannot broadcast"),
        (lambda c, x: x.pad(-1), "negative"),
        (lambda c, x: x.pad((1, 2)), "last axis in PyTorch but all in NumPy"),
        (lambda c, x: x.split(0), "divided by 0"),
        (lambda c, x: bool(x == x), "no values to compare"),
        (lambda c, x: x.ggml(x.ggml()), "this is a tensor"),
        (lambda c, x: c.size("n") ** -1, "known only at run time"),
        (lambda c, x: c.tensor(["a"], "f32"), "cannot convert"),
        (lambda c, x: x.apply("norm", -1), "eps"),
        (lambda c, x: x.apply("rope"), "choose from"),
        (lambda c, x: x + "1", "expected a tensor"),
        (lambda c, x: nd.concat([x, x.T]), "differ only in axis 0"),
        (lambda c, x: nd.concat([x, x.astype("f16")]), "types differ"),
        (lambda c, x: nd.stack([]), "at least one"),
        (lambda c, x: c.tensor(np.zeros(2)) * 2, r"f64 \(2,\).*not in f64"),
        (lambda c, x: x.sum(0, np.float64), "keepdim must be True or False"),
        (lambda c, x: c.tensor(np.zeros((2, 1))).expand(2, 3).numpy(), "no kernel for f64"),
        (lambda c, x: x + nd.Context().tensor(floats(6)), "different contexts"),
        (lambda c, x: (c.close(), x.numpy()), "closed"),
        (lambda c, x: (c.close(), x.T), "closed"),
        (lambda c, x: (c.close(), c.tensor(floats(2))), "closed"),
        (lambda c, x: c.input((2,)).numpy(), "has no value"),
        (lambda c, x: c.compile(x, x), "did not come from input"),
        (lambda c, x: c.compile([], c.input((2,)) + 1), "not among the inputs"),
        (lambda c, x: x[None].expand(2**40, 2, 3, 6).numpy(), "2\\^31"),
        (lambda c, x: c.wrap(0), "pointer"),
    ],
)
def test_bad_input(ctx, make, cause):
    with pytest.raises(nd.GgmlNdError, match=cause):
        make(ctx, ctx.tensor(floats(2, 3, 6)))


def test_what_an_operation_assumes_stays_with_its_result(ctx):
    x = ctx.input(("b", 4))
    for failing in (
        lambda: nd.concat([x, ctx.tensor(np.zeros((2, 1), "i4"))], 1),
        lambda: x + floats(3, 5),
        lambda: x.view(7),
    ):
        with pytest.raises(nd.GgmlNdError):
            failing()
    sixth, array = floats(4) + x[5], floats(3, 4)
    assert_same_bytes(ctx.compile(x, x[:1])(array), array[:1])
    with pytest.raises(nd.GgmlNdError, match="6 <= b"):
        ctx.compile(x, nd.stack([x[0], sixth]).sum(0))(array)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_random_programs_with_open_sizes(seed):
    """The same lines, on names and then on numbers."""

    def step(x, xp, rng):
        axis, other = rng.randrange(x.ndim), rng.randrange(x.ndim)
        along = (slice(None),) * axis
        steps = [
            lambda: x.transpose(tuple(rng.sample(range(x.ndim), x.ndim))),
            lambda: x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]),
            lambda: x[(*along, slice(None, None, 2))],
            lambda: xp.stack([x, x * 2], axis),
            lambda: x - x.mean(other, keepdims=True),
            lambda: x.repeat(2, axis=axis),
            lambda: x[(*along, None)] + x[(*along, slice(1), None)],
        ]
        return rng.choice(steps)()

    def program(x, xp, rng):
        for _ in range(6):
            x = step(x, xp, rng)
        return x

    for start in range(10 * seed, 10 * seed + 10):
        with nd.Context(native=start % 2) as ctx:
            x = ctx.input(("a", "b", 2, "c", "d"))
            compiled = ctx.compile(x, program(x, nd, random.Random(start)))
            assert "static inline" in compiled.to_c()
            for shape in ((2, 3, 2, 2, 1), (1, 1, 2, 3, 2)):
                array = floats(*shape)
                np.testing.assert_allclose(compiled(array), program(array, np, random.Random(start)), atol=1e-4)


def test_every_op_of_apply(ctx):
    a = np.abs(floats(3, 2, 5)) + 0.1
    sigmoid, squares = 1 / (1 + np.exp(-a)), (a * a).sum(-1, keepdims=True)
    expected = {
        "silu": a * sigmoid,
        "relu": a,
        "tanh": np.tanh(a),
        "sigmoid": sigmoid,
        "exp": np.exp(a),
        "log": np.log(a),
    }
    expected |= {"sqr": a * a, "sqrt": np.sqrt(a), "abs": a, "neg": -a, "gelu_quick": a / (1 + np.exp(-1.702 * a))}
    expected |= {"rms_norm": a / np.sqrt(squares / 5), "l2_norm": a / np.sqrt(squares)}
    expected["gelu_erf"] = a / 2 * (1 + np.vectorize(math.erf)(a / math.sqrt(2)))
    for name, values in expected.items():
        np.testing.assert_allclose(ctx.tensor(a).apply(name).numpy(), values, atol=3e-3, err_msg=name)
    np.testing.assert_allclose(ctx.tensor(a).softmax(0).numpy(), np.exp(a) / np.exp(a).sum(0), atol=1e-6)


def test_types_that_only_ride_keep_their_meaning(ctx):
    for dtype in (np.uint8, "u8", "uint8"):
        assert_same_bytes(ctx.tensor([200], dtype).numpy(), np.uint8([200]))
    assert ctx.tensor(np.array([1, 2], ">i4")).astype("f32").numpy().tolist() == [1, 2]
    assert np.asarray(ctx.tensor([1.5], "f32").astype("bf16")).tolist() == [1.5]
    for make in (lambda: ctx.tensor(np.uint32([3e9])).astype("f32"), lambda: ctx.tensor(floats(2)).astype(np.uint32)):
        with pytest.raises(nd.GgmlNdError, match="only moves uint32"):
            make()


def test_a_printed_program_outlives_its_context(tmp_path):
    with nd.Context() as ctx:
        x = ctx.input((2, 3), name="out")
        program = ctx.compile(x, [x.pad(1, 7), x.T])
    assert "holding 7.0" in program.to_c()
    assert all(compile_functions(tmp_path, program.to_c(), ["forward"]))
