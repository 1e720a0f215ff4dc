"""What PyTorch's samples leave out: special values, integers, assignment, bad indices and open sizes."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from compiled_c import compile_functions, run_printed, stored

import ggml_nd as nd
import ggml_nd.functional as F

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # its threads stall beside a busy core

SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, 3.4e38, -3.4e38, math.inf, -math.inf, math.nan])
PAIRS = np.float32(list(itertools.product(SPECIAL, SPECIAL))).T


@pytest.fixture
def ctx():
    with nd.Context(threads=1) as context:
        yield context


def result_of(lines, xp, functional, **names):
    """The value of the last of the statements."""
    *statements, last = lines.split("; ")
    names |= {"xp": xp, "F": functional, "inf": math.inf}
    exec("; ".join(statements), names)
    return eval(last, names)


def by_pytorch(lines, **arrays):
    tensors = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
    return result_of(lines, torch, torch.nn.functional, arange=torch.arange, **tensors).numpy()


def by_us(ctx, lines, **tensors):
    return result_of(lines, nd, F, arange=ctx.arange, **tensors)


def assert_equal(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=1e-6 * (found.dtype.kind == "f"))


def assert_as_pytorch(lines, **arrays):
    """On constants, and as a program for any target."""
    expected = by_pytorch(lines, **arrays)
    with nd.Context(threads=1) as ctx:
        assert_equal(by_us(ctx, lines, **{name: ctx.tensor(x) for name, x in arrays.items()}).numpy(), expected)
    with nd.Context(threads=1, target="any") as ctx:
        inputs = {name: ctx.input(x.shape, x.dtype) for name, x in arrays.items()}
        assert_equal(ctx.compile(list(inputs.values()), by_us(ctx, lines, **inputs))(*arrays.values()), expected)


@pytest.mark.parametrize(
    "line",
    [
        *(f"x {sign} {other}" for sign in ("<", "<=", "==", "!=", ">=", ">") for other in ("y", "0", "-inf")),
        "xp.where(x > 0, x, y)", "xp.where(x > y, 0.0, -inf)", "x.masked_fill(y < 0, 2.0)", "xp.maximum(x, y)",
        "xp.minimum(x, y)", "x.clamp(y, y + 1)", "x.isnan()", "x.isinf() | ~y.isfinite()", "x.nan_to_num()",
        "x.nan_to_num(1, 2, 3)", "x.bool() ^ y.bool()", "xp.logical_and(x, y)", "x.round()", "x.sign()",
        "x.view(12, 12).tril()", "xp.stack([x, y]).amax(0)", "xp.stack([x, y]).amin(0)", "xp.stack([x, y]).argmax(0)",
        "xp.stack([x, y]).min(0).indices", "xp.stack([x, y]).any(0)", "x.half() > 0.4999", "x * 1e-60", "x < 1e60",
        "F.pad(x, (1, 1), value=-inf)", "x.flip(0)", "x.relu()", "x.clamp(-1, 1)", "x.clamp(2, 1)",
        "F.leaky_relu(x, 0.5)", "F.hardsigmoid(x)", "F.relu6(x)", "F.selu(x.clamp(max=9))", "F.prelu(x, y[36:37])",
        "F.max_pool1d(xp.stack([x, y], 1)[None], 2)", "F.max_pool1d(xp.stack([x, y], 1)[None], 3, ceil_mode=True)",
        "F.max_pool1d(xp.stack([x, y, y], 1)[None], 2, dilation=2)", "F.adaptive_max_pool1d(xp.stack([x, y], 1), 1)",
        "F.max_pool1d(xp.stack([x, y], 1)[None], 2, return_indices=True)[0]", "F.gelu(x * 1e-9, approximate='tanh')",
        "xp.stack([x * 0, y, y], 1).masked_fill(arange(3) == 0, -inf).softmax(1)",
        "xp.hypot(x, y)", "xp.hypot(x * 1e-30, y * 1e-30)", "x.exp2()",
    ],
)  # fmt: skip
def test_infinities_and_nan(line):
    assert_as_pytorch(line, x=PAIRS[0], y=PAIRS[1])


def test_the_largest_of_tiny_numbers_is_found():
    assert_as_pytorch("x.argmax()", x=np.uint32([0, 9, 2]).view("f4"))


def test_a_number_is_compared_in_the_tensors_type():
    for kind in ("half", "bfloat16"):
        x, ctx = np.float32([0.1, 0.2, 0.3]), nd.Context()
        expected = getattr(torch.from_numpy(x), kind)() >= 0.3
        assert_equal((ctx.tensor(x).astype(kind) >= 0.3).numpy(), expected.numpy())


@pytest.mark.parametrize("line", ["x // y", "x % y", "x.fmod(y)", "x // 0.1", "x % -0.3", "x % 0.5", "1.0 % y"])
def test_floats_divide_with_the_exact_remainder(line):
    x, y = np.meshgrid(np.arange(-30, 30, dtype="f4") / 10, np.float32([0.1, -0.1, 0.3, 0.7, 3, -41, 1e30]))
    assert_as_pytorch(line, x=x, y=y)


@pytest.mark.parametrize(
    "line",
    [
        "x // y", "x % y", "x.fmod(y)", "xp.div(x, y, rounding_mode='trunc')", "(x / 41).floor()", "x * y - 3",
        "x ** 2", "x.cumsum(1)", "x.sum(0)", "(x > y).sum()", "(x > y) * 0.5", "x.clamp(-3, 2**40)", "x.amax(1)",
        "x.argmin(1)", "xp.where(x > 0, x, -y)", "x.masked_fill(x < y, 7)", "(x * 0.3).long()", "x.int()",
        "xp.cat([x, y + 1])", "F.pad(x, (1, 2), value=5)", "x.tril(40)", "F.one_hot(x % 3, 3)", "x @ y.T",
        "x.roll(3, 1)", "x & y", "x | y", "x ^ 77", "~x", "x & 7", "x << 3", "x >> y.abs()",
        "(x * 90001) ^ (y * 400001)",
    ],
)  # fmt: skip
def test_integers(line):
    x, y = np.meshgrid(np.arange(-85, 85), [1, -1, 3, -7, 41])
    assert_as_pytorch(line, x=x, y=y)


def test_large_integers_stay_exact_or_are_refused(ctx):
    large = np.int64([2**24 + 1, -(2**31)])
    x, small = ctx.tensor(large), ctx.tensor([-10, 3])
    assert x.astype("i32").numpy().tolist() == x.astype("i32").long().flip(0).numpy().tolist()[::-1] == large.tolist()
    assert ctx.wrap(x.astype("i32").long().ggml()).numpy().tolist() == large.tolist()
    for make in (
        lambda: x + 1,
        lambda: small * 2**23,
        lambda: small + (2**24 + 1),
        lambda: small.masked_fill(small > 0, 2**31 - 1),
        lambda: nd.where(small > 0, 2**24 + 1, 0),
        lambda: small.clamp(min=2**24 + 1),
        lambda: small.new_full((2,), 2**24 + 1),
        lambda: nd.where(small > 0, ctx.tensor([1], "u8"), 300),
        lambda: ctx.tensor([2**40]) > 0,
        lambda: ctx.wrap(x.ggml()) > 0,
    ):
        with pytest.raises(nd.GgmlNdError, match=r"2\^24|does not fit|32 bits|but i32"):
            make().numpy()


INDICES = [
    "0", "-1, 1", ":, 1:3", "..., ::2", "1:, ::3, 1::2", "None, 1", ":, 9:", "[1, 0]", ":, [3, -1, 0]",
    "[0, 2], :, [1, 4]", "1, :, [1, 2]", ":, [[0], [1]], [1, 2]", "[True, False, True]",
]  # fmt: skip


@pytest.mark.parametrize("index", INDICES)
def test_indexing_and_assignment(index):
    x = np.arange(60, dtype="f4").reshape(3, 4, 5)
    assert_as_pytorch(f"x[{index}]", x=x)
    if index != ":, [3, -1, 0]":  # which writes one place twice
        assert_as_pytorch(f"y = x.clone(); y[{index}] = -x[{index}] - 1; y[{index}] *= 2; y + x", x=x)
    assert_as_pytorch(f"x[{index}] = 7; x", x=x.astype("i8"))


@pytest.mark.parametrize(
    "lines",
    [
        "x[x > 20] = -1; x", "x[x[..., 0] > 20] = 0.5; x", "x[1] = x[0, 0]; x", "x[:, 0] = i[None, None, :1]; x",
        "y = x.clone(); x[0] = 1; x - y", "y = x * 1; y[1:] = x[:-1]; y", "x[i]", "x[:, i, -i]", "x[i[:, None], :, i]",
        "x.gather(1, i.expand(2, 1, 2))", "x.index_select(2, i)", "F.embedding(i, x[0])", "y = x > 9; y[0] = True; y",
        "x[i[0], :, [1, 2]]", "x[i[0], i[1]]", "y = x - 9; F.relu(y, True); F.hardtanh(y, 1, 5, inplace=True); y + x",
    ],
)  # fmt: skip
def test_masks_and_integer_tensors(lines):
    assert_as_pytorch(lines, x=np.arange(60, dtype="f4").reshape(3, 4, 5), i=np.int64([2, 1]))


@pytest.mark.parametrize(
    "lines",
    [
        "y = x; x += 1; y", "y = x; x *= x; x -= 2; x /= 4; y + x", "x[1] += 1; x[:, 1:] *= 2; x",
        "x[x > 2] = 0; x **= 2; x",
        "y = x.long(); z = y; y //= 2; y ^= 5; y <<= 1; z", "y = x.half(); y += x; y", "y = x.clone(); y %= 4; x - y",
        "m = x[0] * 1; v = m + 1; F.batch_norm(x, m, v, training=True); m + v",
        "m = x[:, 0] * 1; v = m + 1; F.instance_norm(x[None], m, v); m + v",
        "F.embedding(arange(1), x, max_norm=1.0); x",
    ],
)  # fmt: skip
def test_an_operation_in_place_changes_the_tensor_under_every_name(lines):
    assert_as_pytorch(lines, x=np.arange(6, dtype="f4").reshape(2, 3))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("y = x.T; x += 1; y + 1", "assigned to since"), ("y = x[0]; y += 1; x + 1", "assigned to since"),
        ("y = x[0]; y += 1; x[1] = y; x", "assigned to since"), ("y = x[0] * 1; y += x; y", "has the shape"),
        ("y = x.long(); y /= 2; y", "has the type"),
    ],
)  # fmt: skip
def test_an_operation_in_place_that_cannot_be_right_is_refused(ctx, lines, cause):
    with pytest.raises(nd.GgmlNdError, match=cause):
        by_us(ctx, lines, x=ctx.input((2, 3)))


def test_python_cannot_branch_on_an_open_size(ctx):
    x = ctx.input(("h", "w", 3))
    h, w, _ = x.shape
    for test in (
        lambda: h == 7, lambda: h != 7, lambda: h == w, lambda: h % 2 == 0, lambda: x.size(0) in (7, 14),
        lambda: h in {7}, lambda: h == np.int64(7),
        lambda: x.shape == (7, 7, 3), lambda: x.numel() == 12, lambda: h / 2 == 3.5, lambda: ctx.size("k") == 1,
    ):  # fmt: skip
        with pytest.raises(nd.GgmlNdError, match="known only at run time"):
            test()
    assert x.transpose(0, 1).shape == (w, h, 3) and h + 1 != h and h != -1 and h is not None


def test_assignment_to_a_reversed_slice(ctx):
    expected = np.arange(7, dtype="f4")
    x = ctx.tensor(expected)
    x[5::-2] = expected[5::-2] = np.float32([-1, -2, -3])
    assert_equal(x.numpy(), expected)


@pytest.mark.parametrize("view", ["x[0]", "x.T", "x.view(6)", "x.unfold(1, 2, 1)", "x.contiguous()", "x.chunk(2)[0]"])
def test_what_would_share_an_assignment_in_pytorch_is_refused(ctx, view):
    for lines in (f"y = {view}; x[0] = 1; y + 1", f"y = {view}; y[0] = 1; x + 1"):
        with pytest.raises(nd.GgmlNdError, match="assigned to since"):
            by_us(ctx, lines, x=ctx.tensor(np.zeros((2, 3), "f4")))


@pytest.mark.parametrize(
    ("line", "bad"),
    [
        ("x[i]", [3, -4]), ("x[i * 2]", [2]), ("x[i, i]", [3, -4]), ("x[[0], i]", [4, -5]),
        ("x.index_select(1, i)", [4, -1]), ("x.gather(0, i[None])", [3, -1]), ("F.embedding(i, x)", [3, -1, 2**30]),
        ("F.one_hot(i, 2)", [2, -1]), ("x.take_along_dim(i[None], 1)", [4]),
    ],
)  # fmt: skip
def test_an_index_out_of_range_is_an_error(ctx, line, bad):
    table, i = np.arange(12, dtype="f4").reshape(3, 4), ctx.input((1,), "i64")
    program = ctx.compile(i, by_us(ctx, line, x=ctx.tensor(table), i=i))
    for index in bad:
        with pytest.raises(nd.GgmlNdError, match="out of range"):
            program(np.int64([index]))
        with pytest.raises(nd.GgmlNdError, match="out of range"):
            by_us(ctx, line, x=ctx.tensor(table), i=ctx.tensor([index])).numpy()
    assert_equal(program(np.int64([1])), by_pytorch(line, x=table, i=np.int64([1])))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("x[[0, 2]]", "index 2 is out of range"), ("x[:, [-4]]", "index -4 is out of range"), ("x[x]", "hold integers"),
        ("x[x > 0]", "depend on the mask's values"), ("x[[True]]", "does not fit"),
        ("x[[0, 1], [0, 1, 2]]", "broadcast"), ("x[0] = x; x", "cannot broadcast"),
        ("x[x.long()] = 1; x", "no scatter"), ("x[x.T > 0] = 1; x", "does not fit"),
        ("x.sum(0, float)", "keepdim must be True or False"), ("F.dropout(x)", "no random numbers"),
    ],
)  # fmt: skip
def test_a_refusal_comes_at_its_line(ctx, lines, cause):
    with pytest.raises(nd.GgmlNdError, match=cause):
        by_us(ctx, lines, x=ctx.input((2, 3)))


def test_no_axes_mean_all_in_pytorch_and_none_in_numpy(ctx):
    x = np.arange(6, dtype="f4").reshape(2, 3)
    assert_as_pytorch("x.sum(dim=()) + x.mean(dim=[]) + x.amax(dim=())", x=x)
    assert_equal(ctx.tensor(x).sum(axis=()).numpy(), x.sum(axis=()))


def test_attention_gives_zeros_for_a_hidden_row():
    x, mask = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4"), np.tri(3, k=-1, dtype=bool)
    for given in (mask, np.where(mask, 0, -math.inf).astype("f4")):
        assert_as_pytorch("F.scaled_dot_product_attention(x, x, x, m).round(decimals=4)", x=x, m=given)


OPEN = [
    "F.pad(x, (0, (4 - x.shape[1]) % 4))",
    "F.pad(x[None], (0, -x.shape[1] % 4), 'reflect')",
    "F.pad(x[None], (x.shape[0] - 2, 1), 'replicate')",
    "F.pad(x[None], (x.shape[0] - 2, 0), 'circular')",
    "x[:, :4].reshape(-1, 2, 2)",
    "x[0, : x.shape[0]].reshape(2, 2)",
    "x.roll((x.shape[1] // 2, -1), (0, 1))",
    "x.roll((4, -3), (0, 1))",
    "xp.cat([x[:, 2:].flip(1), x], 1)",
    "xp.cat([arange(x.shape[0], x.shape[1]) * 1.0, x[0]])",
    "y = x.clone(); y[1:, ::2] = -1; y",
    "y = x.clone(); y[x.T > 0] = 1; y",
    "x[:, [2, -3]]",
    "x.unfold(1, 3, 2)",
    "x.tril(x.shape[0] - 3)",
    "F.max_pool1d(x, 3, 2, 1, ceil_mode=True)",
    "F.avg_pool1d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)",
    "F.adaptive_avg_pool1d(x, 4)",
    "F.interpolate(x[None], x.shape[0] + 2)",
    "F.interpolate(x[None], scale_factor=1.5, mode='linear')",
]


def test_every_size_is_pytorchs_result_or_is_refused(ctx, tmp_path):
    x = ctx.input(("m", "n"))
    programs = [ctx.compile(x, by_us(ctx, lines, x=x)) for lines in OPEN]
    names = [f"f{place}" for place in range(len(OPEN))]
    addresses = compile_functions(tmp_path, "\n".join(map(nd.Program.to_c, programs, names)), names)
    for (lines, program, address), m, n in itertools.product(zip(OPEN, programs, addresses), range(1, 7), range(1, 7)):
        array, case = np.arange(m * n, dtype="f4").reshape(m, n) - 3, f"{lines} at {m}, {n}"
        try:
            expected = by_pytorch(lines, x=array)
        except (RuntimeError, IndexError):
            if "arange" not in lines:  # where NumPy's is empty
                with pytest.raises(nd.GgmlNdError):
                    pytest.fail(f"{case} gives {program(array)}")
            continue
        np.testing.assert_allclose(program(array), expected, atol=1e-5, strict=True, err_msg=case)
        printed = run_printed(address, [array, *program.constants])
        np.testing.assert_allclose(printed, stored(expected), atol=1e-5, strict=True, err_msg=case)


def test_numpys_pad_and_a_slice_by_open_sizes(ctx):
    x, k = ctx.input(("n",)), ctx.size("k")
    assert ctx.compile(x, x.pad([(0, (4 - x.shape[0]) % 4)]))(np.ones(5, "f4")).tolist() == [1] * 5 + [0] * 3
    square = ctx.compile(x, x[:k].reshape(2, 2))
    assert square(np.arange(8, dtype="f4"), sizes={"k": 4}).tolist() == [[0, 1], [2, 3]]
    with pytest.raises(nd.GgmlNdError):
        square(np.arange(8, dtype="f4"), sizes={"k": 6})


@pytest.mark.parametrize("rows", [64, "n"])
def test_one_program_serves_four_threads(rows):
    with nd.Context() as ctx:
        x = ctx.input((rows, 48))
        program = ctx.compile(x, (x.T + 1)[[3, 1]].T * 2)

        def is_right(turn):
            array = np.full((rows if rows == 64 else 60 + turn % 5, 48), turn, "f4")
            return np.array_equal(program(array), (array[:, :2] + 1) * 2)

        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(is_right, range(400)))


@pytest.mark.parametrize(
    ("line", "values", "dtype"),
    [
        ("x.relu()", [1, -2], "f2"),
        ("x.amax()", [-1, -2], "f2"),
        ("x.atan().sqrt().relu()", [-0.3, 0.2], "f4"),
        ("x.asinh()", [-40000, 0.001, 3], "f2"),
        ("x.acosh()", [40000, 1, 0], "f2"),
        ("x.asinh()", [-3e38, 1e20, math.inf], "f4"),
        ("x.acosh()", [3e38, 1e20, math.inf], "f4"),
        ("x.atan2(-x)", [0, 2], "i8"),
        ("1 / -x", [0, 2], "i8"),
        ("(x + 1) / (x * -3)", [0, 2], "i8"),
        ("(-x).reciprocal()", [0, 2], "i8"),
        ("1 / xp.where(x > 0, -1.0, 0.0)", [0, 2], "f4"),
    ],
)
def test_edges_of_types(ctx, line, values, dtype):
    x = np.array(values, dtype)
    found, wanted = result_of(line, nd, F, x=ctx.tensor(x)).numpy(), result_of(line, torch, None, x=torch.tensor(x))
    assert found.dtype == wanted.numpy().dtype
    np.testing.assert_allclose(found, wanted, rtol=2e-3 if dtype == "f2" else 1e-6)
