"""Pasted lines against the same lines run by NumPy, einops and PyTorch."""

import dataclasses
import re

import einops
import numpy as np
import pytest
from compiled_c import RawGgml, compile_functions, stored
from pasted_lines import NUMPY_LINES, TORCH_LINES, plan_of
from support import assert_same_bytes, numbered

import ggml_nd as nd
from ggml_nd.codegen.axis_names import pattern_of

PARTITION = "x.view(B, H // ws, ws, W // ws, ws, C).permute(0, 1, 3, 2, 4, 5).contiguous().view(-1, ws, ws, C)"
X = numbered((2, 12, 4, 6))
SIZES = {"B": 2, "C": 12, "H": 4, "W": 6, "r": 2}


def assert_reads_as(line, expected):
    for shape in ("2,12,4,6", "B,C,H,W"):
        plan = plan_of(f"B, C, H, W = x.shape\nr = self.r\nreturn {line}", shape)
        sizes = {name: SIZES[name] for name in plan._rewrite.request.names}
        assert_same_bytes(plan.run(X, sizes=sizes), expected)
        assert nd.Plan.from_json(plan.to_json()) == plan
        assert plan.verify() and plan.explain()


@pytest.mark.slow
@pytest.mark.parametrize("line", NUMPY_LINES)
def test_numpy_and_einops(line):
    assert_reads_as(line, eval(line, {"x": X, "np": np, "einops": einops, "rearrange": einops.rearrange, **SIZES}))


@pytest.mark.parametrize("line", TORCH_LINES)
def test_pytorch(line):
    torch = pytest.importorskip("torch")
    scope = {"x": torch.from_numpy(X), "torch": torch, "nn": torch.nn, "F": torch.nn.functional, **SIZES}
    assert_reads_as(line, eval(line, scope).numpy())


def test_printed_functions(tmp_path):
    function = f'''
    def window_partition(self, x: Tensor) -> Tensor:
        """Into windows."""
        B, H, W, C = x.shape  # channels last
        ws = self.window_size
        assert H % ws == 0
        windows = {PARTITION}
        return windows, (H, W)
    '''
    sliced = "x[:, 1::2, :, :n].transpose(1, 3)"
    plans = [plan_of(PARTITION), plan_of(function), plan_of(PARTITION, "B,H,W,C", ws=2), plan_of(sliced, "B,H,W,C")]
    code = [plan.to_c(f"f{index}") for index, plan in enumerate(plans)]
    assert re.findall(r"int64_t (\w+)[,)]", code[0]) == ["B", "H", "ws", "W", "C"]
    assert "x, int64_t ws)" in code[1]
    addresses = compile_functions(tmp_path, "\n".join(code), ["f0", "f1", "f2", "f3"])
    x = numbered((3, 4, 6, 5))
    windows = einops.rearrange(x, "b (h p) (w q) c -> (b h w) p q c", p=2, q=2)
    with RawGgml() as raw:
        assert_same_bytes(
            raw.compute(raw.call(addresses[0], [raw.tensor(x.reshape(3, 24, 5))], [3, 4, 2, 6, 5])), windows
        )
        assert_same_bytes(raw.compute(raw.call(addresses[1], [raw.strided(x)], [2])), windows)
        assert_same_bytes(raw.compute(raw.call(addresses[2], [raw.tensor(x)])), windows)
        assert_same_bytes(
            raw.compute(raw.call(addresses[3], [raw.strided(x)], [3])), stored(x[:, 1::2, :, :3].swapaxes(1, 3))
        )


def test_the_pattern_that_lines_amount_to():
    assert "as einops: B (h ws1) (w ws2) C -> (B h w) ws1 ws2 C" in plan_of(PARTITION, "B,H,W,C").explain()
    for line in NUMPY_LINES[:6]:
        plan = plan_of(f"B, C, H, W = x.shape; r = 2; {line}", "2,12,4,6")
        pattern, sizes = pattern_of(plan._rewrite.request)
        assert_same_bytes(einops.rearrange(X, pattern, **sizes), plan.run(X))


@pytest.mark.parametrize(
    "text",
    [
        "x.permute(1, 2, 0)",
        "\ufeff\t\ty = x.permute(1, 2, 0)  # comment\r\n\t\treturn y\r\n",
        "y = x.permute(1, 0, 2)\n        y = y.transpose(1, 2)",
        "x\n    .permute(1, 0, 2)  # first\n    .transpose(1, 2)",
        ">>> import torch\n>>> x.permute([1, 2, 0])",
        "rearrange(x, \u201ca b c -> b c a\u201d)",
        "```python\nself.x = self.x.permute(1, 2, 0)\n```",
        "Rearrange('a b c -> b c a')",
        "Rearrange('a (b k) c -> b c (a k)', k=1)(y)",
        "'a b c -> b c a'",
        "# a comment\na b c -> b c a\n",
    ],
)
def test_as_people_paste_it(text):
    x = numbered((2, 3, 5))
    assert_same_bytes(plan_of(text).run(x), x.transpose(1, 2, 0))


@pytest.mark.slow
def test_the_rank_follows_from_a_later_permute():
    x = numbered((6, 4, 5, 7))
    expected = x.reshape(2, 3, 4, 5, 7).transpose(0, 2, 1, 3, 4)
    for start in (
        "x.unflatten(0, (n, -1))",
        "x[None, :].reshape((n, -1) + x.shape[1:])",
        "x.unflatten(0, (*self.n[:1], 3))",
    ):
        plan = plan_of(f"out.append({start}.permute(0, 2, 1, *range(3, 5)))")
        assert_same_bytes(plan.run(x, sizes={"n_0" if "self" in start else "n": 2}), expected)


def test_what_is_assumed_is_said():
    plan = plan_of("q, k, v = self.qkv(x).reshape(B, N, 3, heads, d).permute(2, 0, 3, 1, 4).unbind(0)")
    assert "// the input is the result of self.qkv(x)" in plan.to_c()
    assert "// the lines end in 3 tensors" in plan.to_c()


@pytest.mark.parametrize(
    ("text", "cause", "culprit"),
    [
        ("x.transpose(1, 2)", "--shape", "x.transpose(1, 2)"),
        ("x.view(2, 3).softmax(-1).permute(1, 0)", "softmax is not supported", "softmax(-1)"),
        ("x.view(2, 3) * 2", "computes with a tensor", "x.view(2, 3) * 2"),
        ("x.view(2, 3).permute(0, 0)", "repeated", "permute(0, 0)"),
        ("x.view(2, 3).view(4, -1)", "cannot reshape", "view(4, -1)"),
        ("x.view(2, 3).reshape(3, 2, order='F')", "order", "reshape(3, 2, order='F')"),
        ("x.view(2, 3)[::-1]", "negative step", "x.view(2, 3)[::-1]"),
        ("x.view(2, 3)[[0, 1]]", "not supported", "x.view(2, 3)[[0, 1]]"),
        ("x.view(2, 3).reshape(out_shape)", "how many sizes", "reshape(out_shape)"),
        ("x.view(torch.int32)", "type is not supported", "x.view(torch.int32)"),
        ("x.view(6).split(0)", "divided by 0", "split(0)"),
        ("q = q.t()\nk = k.t()", "second tensor", "k = k.t()"),
        ("q, k = x.view(4, 3).chunk(2)\nreturn q.t(), k.t()", "each by itself", "return q.t(), k.t()"),
        ("x.view(a / 2, 2)", "may use only", "x.view(a / 2, 2)"),
        ("x.view(9**9**9)", "exponent", "9**9**9"),
        ("torch.einsum('ij,jk->ik', x, y)", "multiplies or sums", "torch.einsum('ij,jk->ik', x, y)"),
        ("y = x.view(2, 3)\ny = self.norm(y)", "line 2: self.norm may do anything", "self.norm(y)"),
        ("if a: x = x.view(2)", "choose its value, as in a=True", "a"),
        ("x.view(2, 3", "not valid Python", "("),
    ],
)
def test_unsupported_gets_carets(text, cause, culprit):
    with pytest.raises(nd.GgmlNdError) as caught:
        plan_of(text)
    problem, line, carets = str(caught.value).splitlines()[:3]
    assert cause in problem
    assert line[carets.index("^") : len(carets)] == culprit


def test_nothing_is_evaluated(tmp_path):
    for text in ("open({!r}, 'w')", "x.view(open({!r}, 'w').write('a'), 2)"):
        with pytest.raises(nd.GgmlNdError):
            plan_of(text.format(str(tmp_path / "made")))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "x.view(2)" + ".t()" * 300,
        "x.view(" + "(" * 400 + "2" + ")" * 401,
        "x.view(" + "-" * 9000 + "2)",
        "x.t()\n" * 9000,
        "x = x.t()\n" * 1500,
    ],
    ids=range(5),
)
def test_limits(text):
    with pytest.raises(nd.GgmlNdError, match="at most"):
        plan_of(text)


@pytest.mark.parametrize("remark", ["*/ oops /*", "ends in \\", "??/", "a\x0bb\x0c\u2028c \u202e", "\\ "])
def test_a_comment_cannot_escape(tmp_path, remark):
    plan = plan_of(f"x.permute(1, 0)  # {remark}")
    assert all(compile_functions(tmp_path, plan.to_c("f"), ["f"]))
    assert "*/" not in plan.to_c()
    assert "def f(" in plan.to_python("f") and compile(plan.to_python("f"), "printed", "exec")


@pytest.mark.parametrize(
    "line",
    [
        "x[:, 1:].T",
        "x[::7, 8000:].reshape(-1, 100, 80)[3:, :, 1].expand(2, -1, -1)",
        "x.reshape(1000, -1).T.reshape(6400, -1).T[5:-3]",
        "x[1:][2:][3:, ::4000].repeat(2, 3)",
    ],
)
def test_large_slices_are_checked_at_a_smaller_shape(line):
    plan = plan_of(line, "16000,16000")
    assert plan.verify()
    small = re.search(r"at the smaller shape \((\d+), (\d+)\)", plan.explain())
    assert int(small[1]) * int(small[2]) < 10_000


def test_a_fault_in_large_calls_is_found():
    right, wrong = (plan_of(line, "16000,16000")._rewrite for line in ("x[:, 1:].T", "x[:, :-1].T"))
    with pytest.raises(nd.GgmlNdError, match="differ"):
        nd.Plan(dataclasses.replace(wrong, request=right.request)).verify()


def test_a_fraction_is_given_or_refused():
    text = """
    batch, patches, channels = x.shape
    side = int(math.sqrt(patches))
    x = x.view(batch, side, side, -1)
    batch, height, width, channels = x.size()
    x = x.view(batch, height, int(width * ratio), int(channels / ratio)).permute(0, 2, 1, 3).contiguous()
    x = x.view(batch, int(height * ratio), int(width * ratio), int(channels / (ratio**2))).permute(0, 2, 1, 3)
    """
    with pytest.raises(nd.GgmlNdError, match=r"ratio is a fraction.*ratio=0\.5"):
        plan_of(text)
    x = numbered((2, 36, 5))
    expected = einops.rearrange(x, "b (h p w q) c -> b h w (p q c)", h=3, p=2, q=2)
    assert_same_bytes(plan_of(text, "2,36,5", ratio=0.5).run(x), expected)
    plan = plan_of(text, ratio=0.5)
    assert plan.verify()
    assert_same_bytes(plan.run(x, sizes={"side": 6}), expected)
