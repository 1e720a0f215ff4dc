"""Each pass saves its calls and changes no value. Scopes become functions, and any ggml op can be called."""

import math
import sys
from collections import Counter

import numpy as np
import pytest
from compiled_c import RawGgml, compile_functions, run_printed, stored

import ggml_nd as nd
import ggml_nd.functional as F
from ggml_nd.compiler.lowering import image_calls

SHAPE = (2, 4, 3, 6)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


@pytest.fixture
def ctx():
    with nd.Context(threads=1) as context:
        yield context


def calls_of(program):
    return Counter(node.op for node in program._runner.calls.nodes if node.is_computed)


def batch_norm(x):
    return F.batch_norm(x, floats(5), floats(5) ** 2, floats(5, seed=1), floats(5, seed=2))


PASSES = {
    "a constant is stored as it is read": (lambda x: x @ floats(6, 5), "mul_mat"),
    "so is what is computed from constants": (
        lambda x: x * (x.new_ones(6) + floats(6)).exp().flip(0), "mul",
    ),
    "moves pass through elements": (lambda x: (x.permute(3, 1, 0, 2).tanh() * 2).permute(2, 1, 3, 0), "tanh scale"),
    "moves pass through rows": (
        lambda x: F.layer_norm(x.transpose(0, 2).softmax(-1) @ floats(6, 5), 5).transpose(0, 2),
        "soft_max mul_mat norm",
    ),
    "a transposed product swaps its operands": (lambda x: (x @ x.sin().mT).mT, "sin mul_mat"),
    "equal expressions are computed once": (lambda x: x.exp().sin() + x.exp().sin(), "exp sin add"),
    "the zeros are not equal": (lambda x: x / (x * 0.0) - x / (x * -0.0), "scale scale div div sub"),
    "a scale and a mask join the softmax": (lambda x: (x * 0.3 + floats(3, 6)).softmax(-1), "soft_max_ext"),
    "so does masked_fill": (
        lambda x: (x / 3).masked_fill(np.tri(3, 6) == 0, -math.inf).softmax(-1), "soft_max_ext",
    ),
    "a batch norm joins its convolution": (
        lambda x: batch_norm(F.conv2d(x, floats(5, 4, 2, 2), floats(5))).permute(0, 2, 3, 1), "im2col mul_mat add",
    ),
    "also in one dim": (lambda x: batch_norm(F.conv1d(x[0], floats(5, 3, 2))).mT, "im2col mul_mat add"),
    "but not one that is read again": (
        lambda x: (batch_norm(y := F.conv2d(x, floats(5, 4, 2, 2))) + y).permute(0, 2, 3, 1),
        "im2col mul_mat mul add add",
    ),
    "an RMS norm is one call": (lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt(), "rms_norm"),
    "also as a quotient": (lambda x: x / ((x * x).mean(-1, keepdim=True) + 1e-3).sqrt(), "rms_norm"),
}  # fmt: skip


def with_and_without_passes(make, shape=SHAPE):
    programs = []
    for passes in (True, False):
        ctx = nd.Context(threads=1, passes=passes)
        x = ctx.input(shape)
        programs.append(ctx.compile(x, make(x)))
    np.testing.assert_allclose(programs[0](floats(*shape)), programs[1](floats(*shape)), rtol=1e-4, atol=1e-5)
    return programs[0]


@pytest.mark.parametrize("name", PASSES)
def test_a_pass(name):
    make, calls = PASSES[name]
    assert calls_of(with_and_without_passes(make)) == Counter(calls.split())


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x * (x.pow(2).mean(-1) + 1e-3).rsqrt(),
        lambda x: x * (x.pow(2).mean(-1, keepdim=True).T + 1e-3).rsqrt(),
        lambda x: x * (x.T.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt(),
        lambda x: x * (x.pow(2).mean(-1, keepdim=True) * 2 + 1e-3).rsqrt(),
        lambda x: (x.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt() / x,
    ],
)
def test_what_only_resembles_an_rms_norm_stays(make):
    assert "rms_norm" not in calls_of(with_and_without_passes(make, (4, 4)))


def test_a_product_with_a_constant_copies_nothing(ctx):
    x, w = floats(2, 3, 6), floats(6, 5)
    y = ctx.tensor(x) @ ctx.tensor(w)
    assert y.copies == 0
    np.testing.assert_allclose(y.numpy(), x @ w, atol=1e-5)


def test_what_is_unused_is_dropped_with_its_conditions(ctx):
    x = ctx.input(("n",))
    unused = x.view(-1, 4).exp() + floats(4)
    program = ctx.compile(x, -x)
    assert calls_of(program) == {"neg": 1} and not program.constants and "% 4" not in program.to_c()
    assert program(np.ones(3, "f4")).tolist() == [-1] * 3
    with pytest.raises(nd.GgmlNdError, match="n % 4 == 0"):
        ctx.compile(x, unused)(np.ones(3, "f4"))


def test_blocks_of_one_class_are_lowered_once_and_keep_their_weights(ctx):
    y = x = ctx.input(("n", 4))
    expected = array = floats(3, 4)
    for block in range(5):
        weight, gain = floats(4, 4, seed=block), 2.0 if block == 3 else 1.5
        with ctx.scope(f"blocks.{block}.mlp"):
            hidden = (y @ ctx.tensor(weight, name=f"blocks.{block}.mlp.weight")).tanh()
        with ctx.scope(f"blocks.{block}"):
            y = y + hidden * gain
        expected = expected + np.tanh(expected @ weight) * gain
    program = ctx.compile(x, y)
    np.testing.assert_allclose(program(array), expected, atol=1e-4)
    modules = [module for module in program._runner.model.root.walk() if module.routine.kind == "mlp"]
    assert [module.path for module in modules] == [f"blocks.{block}.mlp" for block in range(5)]
    assert len({module.routine for module in modules}) == 1
    assert len({weight for module in modules for weight in module.weights.values()}) == 5


def test_a_scope_may_be_left_by_any_value_and_by_an_error(ctx):
    x, array = ctx.input((2, 3)), floats(2, 3)
    with pytest.raises(nd.GgmlNdError), ctx.scope("first"):
        inner = x.exp()
        outer = inner.T.sin()
        x.view(7)
    with ctx.scope("second"):
        late = inner * 2
    program = ctx.compile(x, [late, outer, inner + 1])
    assert [module.path for module in program._runner.model.root.children.values()] == ["first", "second"]
    for found, expected in zip(program(array), [np.exp(array) * 2, np.sin(np.exp(array).T), np.exp(array) + 1]):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(nd.GgmlNdError, match="a scope needs a name"):
        ctx.scope("a..b")


def test_many_constants_are_made_contiguous_in_one_loop(ctx, tmp_path):
    x, arrays = ctx.input((3, 4)), [floats(3, 4, seed=seed) for seed in range(4)]
    code = ctx.compile(x, (x + arrays[1]) * arrays[2] - arrays[3]).to_c()
    assert code.count("ggml_is_contiguous(") == 1
    (address,) = compile_functions(tmp_path, code, ["forward"])
    with RawGgml() as raw:
        found = raw.compute(raw.call(address, list(map(raw.strided, arrays))))
    assert np.array_equal(found, stored((arrays[0] + arrays[1]) * arrays[2] - arrays[3]))


def test_any_op_runs_and_prints(ctx, tmp_path):
    x = ctx.input(("tokens", 2, 4))
    arguments = (ctx.arange(x.shape[0]), None, 4, "GGML_ROPE_TYPE_NEOX", 0, 100, 1, 0, 1, 0, 0)
    program = ctx.compile(x, ctx.call("ggml_rope_ext", x * 2, *arguments).mT)
    (address,) = compile_functions(tmp_path, program.to_c(), ["forward"])
    array = floats(3, 2, 4)
    turned = (array[..., :2] + 1j * array[..., 2:]) * np.exp(1j * np.arange(3)[:, None, None] * [1, 0.1]) * 2
    expected = np.concatenate([turned.real, turned.imag], -1).swapaxes(1, 2)
    np.testing.assert_allclose(program(array), expected, atol=1e-5)
    np.testing.assert_allclose(run_printed(address, [array]), stored(expected), atol=1e-5)


def test_a_called_op_gets_its_c_types_and_may_change_the_shape(ctx):
    x = ctx.tensor([[1, 2, 3]], "f32")
    assert ctx.call("scale", x, 2).numpy().tolist() == [[2, 4, 6]]
    assert ctx.call("ggml_transpose", x.expand(2, 3), shape=(3, 2)).numpy().tolist() == [[1, 1], [2, 2], [3, 3]]
    with pytest.raises(nd.GgmlNdError, match="out of range"):
        ctx.call("ggml_get_rows", x, ctx.tensor([1])).numpy()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda c, x: c.call("ggml_scael", x, 2), "try ggml_scale"),
        (lambda c, x: c.call("ggml_scale", x), "takes 2 arguments, not 1"),
        (lambda c, x: c.call("ggml_scale", 2, x), "argument 1 must be a tensor"),
        (lambda c, x: c.call("ggml_scale_inplace", x, 2), "in place"),
        (lambda c, x: c.call("ggml_cpy", x, x), "writes into its operand"),
        (lambda c, x: c.call("ggml_argsort", x, "GGML_SORT_UP"), "no constant"),
        (lambda c, x: c.call("ggml_sum_rows", x), "pass shape="),
        (lambda c, x: c.call("ggml_mul_mat", x, x.T), "GGML_ASSERT"),
    ],
)
def test_a_call_that_would_abort_or_overwrite_is_refused(ctx, make, cause):
    with pytest.raises(nd.GgmlNdError, match=cause):
        make(ctx, ctx.tensor(floats(2, 3)))


@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 1, 1), (2, 0, 1), (1, 5, 2), (3, 2, 2)])
def test_a_large_convolution_in_pieces(monkeypatch, stride, padding, dilation):
    def result():
        with nd.Context(target="any") as ctx:
            keywords = {"stride": (stride, 1, 2), "padding": (padding, 1, 0), "dilation": (dilation, 1, 1)}
            x = ctx.input((2, 3, 9, 4, 5))
            program = ctx.compile(x, F.conv3d(x, floats(4, 3, 3, 2, 2), floats(4), **keywords))
            return program(floats(2, 3, 9, 4, 5)), calls_of(program)["conv_2d_direct"]

    whole, direct_calls = result()
    assert direct_calls == 0
    monkeypatch.setattr(image_calls, "MOST_COLUMNS", 0)
    in_pieces, direct_calls = result()
    assert direct_calls > 3  # one piece takes a call for each of the kernel's three frames
    np.testing.assert_allclose(in_pieces, whole, atol=1e-4)


@pytest.mark.parametrize("keywords", [{"is_causal": True}, {"attn_mask": floats(9, 11)}, {"attn_mask": floats(11) > 0}])
def test_large_attention_in_pieces(monkeypatch, keywords):
    ctx = nd.Context(target="any")  # which has no flash attention for heads of this size
    q, k, v = (ctx.tensor(floats(2, heads, tokens, 3, seed=heads)) for heads, tokens in ((4, 9), (2, 11), (2, 11)))
    y = F.scaled_dot_product_attention(q, k, v.sin(), enable_gqa=True, **keywords)
    whole = y.numpy()
    monkeypatch.setattr(sys.modules["ggml_nd.compiler.ir.ops.attention"], "_MOST_SCORES", 0)
    assert calls_of(ctx.compile([], y))["mul_mat"] > 2
    np.testing.assert_allclose(y.numpy(), whole, atol=1e-5)


def test_windows_are_copied_once_before_they_are_cut_into_heads(ctx):
    x = ctx.input(("b", 4, 6, 8))
    windows = x.view(-1, 2, 2, 3, 2, 8).permute(0, 1, 3, 2, 4, 5).reshape(-1, 6, 4, 8)
    q, k = (windows @ floats(8, 16)).unflatten(-1, (2, 2, 4)).permute(3, 0, 1, 4, 2, 5).unbind(0)
    assert ctx.compile(x, q @ k.mT).copies == 1


def test_a_flipped_axis_that_repeats_in_part_is_not_taken_as_constant(ctx):
    x, y = floats(2, 3), floats(2, 6, seed=1)
    found = ctx.tensor(x).repeat_interleave(2, 1)[:, ::-1] * ctx.tensor(y)
    np.testing.assert_allclose(found.numpy(), x.repeat(2, 1)[:, ::-1] * y)


def test_printed_functions_hold_for_other_data_in_their_constants(ctx):
    x = ctx.input((2, 3, 64))
    assert "ggml_floor" in ctx.compile(x, x * ctx.tensor(np.ones(64, "f4") * np.arange(64, dtype="f4")).floor()).to_c()
    attended = F.scaled_dot_product_attention(x, x, x, ctx.tensor(np.eye(3, dtype="f4")))
    assert "GGML_TYPE_F16" not in ctx.compile(x, attended).to_c()
