"""`explain` on Python that computes: the printed C, compiled and run beside PyTorch at other sizes than its check."""

import ast
import ctypes
import math
import os
import random
import re
import shlex
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from compiled_c import RawGgml, compile_functions, stored
from python_forms import damaged
from support import ROOT

import ggml_nd as nd
from ggml_nd.calls.builders import call
from ggml_nd.compiler.ir.ops.elementwise import Affine
from ggml_nd.compiler.lowering import join_calls
from ggml_nd.frontends.source import operation_names
from ggml_nd.runtime.abi import head

torch = pytest.importorskip("torch")
ROUNDS = int(os.environ.get("GGML_ND_FUZZ", "1"))
SIZES = [
    {"B": 3, "C": 4, "T": 7, "H": 9, "W": 5, "N": 11, "K": 2, "O": 6, "n": 3},
    {"B": 1, "C": 8, "T": 3, "H": 4, "W": 8, "N": 4, "K": 3, "O": 2, "n": 1},
]
MERGING = """
B, H, W, C = x.shape
x = F.pad(x, (0, 0, 0, W % 2, 0, H % 2))
_, H, W, _ = x.shape
x.reshape(B, H // 2, 2, W // 2, 2, C).permute(0, 1, 3, 4, 2, 5).flatten(3)
"""
BRANCHES = """
if x.shape[1] % 2 == 1:
    x = torch.cat([x, y[:, :1]], 1)
x.unflatten(1, (-1, 2)).sum(-1), x * 2
"""
# Each with the shapes of its tensors, in the order of their first use.
EXACT = {
    "torch.cat([x[:, 0::2], x[:, 1::2]], dim=1)": "x=B,N",
    "x.unfold(-1, 4, 2)": "x=B,N",
    "torch.gather(x, 1, i)": "x=B,N i=B,K:i32",
    "torch.roll(x, 2, 1)": "x=B,N",
    "x.masked_fill(m, -1.0)": "x=B,N m=B,N:bool",
    "F.pad(x, (1, 1, 1, 1), mode='circular')": "x=B,C,H,W",
    "F.pad(x, (n, 0), value=float('-inf'))": "x=B,N",
    "x[:, [2, 0, 1, 3]]": "x=B,N",
    "y = x.clone(); y[:, 1::2] = 0.5; y.flip(0), x.T": "x=B,N",
    "a.T, b.T": "a=B,N b=K,C",
    "x.sort(1, descending=True).values, torch.topk(x, 2).values": "x=B,N",
    "x.scatter(1, i, y)": "x=B,N i=B,1:i32 y=B,1",
    MERGING: "x=B,H,W,C",
}
CLOSE = {
    "F.adaptive_avg_pool2d(x, (6, 1))": "x=B,C,H,W",
    "F.conv3d(x, w, stride=2)": "x=B,C,T,H,W w=O,C,3,K,K",
    "F.conv1d(x, w, b, groups=2)": "x=B,2*C,T w=2*O,C,K b=2*O",
    "F.conv_transpose2d(x, w, stride=2)": "x=B,C,H,W w=C,O,3,3",
    "F.pad(x, (n - 1, 0)).unfold(-1, n, 1).mean(-1)": "x=B,N",
    "r = torch.arange(n + 4); torch.where(r < 2, r, r.float().log().long())": "",
    "f = lambda **k: torch.pow(2.0, x).sum(**k); f(dim=getattr(self, 'axis', 1))": "x=B,N",
    "F.group_norm(x, 2, w, b)": "x=B,C,T w=C b=C",
    "F.scaled_dot_product_attention(q, k, v, attn_mask=m)": "q=B,H,T,C k=B,H,N,C v=B,H,N,C m=T,N",
    "(q @ k.mT / math.sqrt(q.size(-1))).masked_fill(m == 0, -1e9).softmax(-1)": "q=B,T,C k=B,N,C m=T,N:i32",
    "x += y; x.mul_(2); x.max(1).values": "x=B,N y=N",
    "y, x = torch.meshgrid(torch.arange(n), torch.linspace(0, 1, n + 2).long(), indexing='xy'); y * 3 + x": "",
    "x @ (torch.eye(x.size(1)) + torch.tensor([0.5]))": "x=B,N",
    "d = {'a': x.double().sin()}; d['b'] = x // 0.25; d['a'], d['b']": "x=B,N",
    "x * self.a.weight + self.b.weight": "x=B,N self.a.weight=N self.b.weight=N",
    BRANCHES: "x=B,N y=B,K",
}


def words_for(shapes):
    return ["--shape", *shapes.split()] if shapes else []


def in_pytorch(text, tensors, sizes):
    scope = {"torch": torch, "F": torch.nn.functional, "math": math, "self": SimpleNamespace(), **sizes}
    for name, tensor in tensors.items():
        if name.startswith("self."):
            setattr(scope["self"], name.split(".")[1], SimpleNamespace(weight=tensor))
        scope[name] = tensor.clone()
    *before, last = ast.parse(text).body
    exec(compile(ast.Module(before, []), "lines", "exec"), scope)
    found = eval(compile(ast.Expression(last.value), "lines", "eval"), scope)
    return [stored(x.double().numpy()) for x in (found if isinstance(found, tuple) else [found])]


def random_tensors(shapes, sizes):
    tensors, generator = {}, torch.Generator().manual_seed(1)
    for name, shape, kind in re.findall(r"([\w.]+)=([^\s:]+):?(\w*)", shapes):
        x = torch.randn(eval(f"({shape},)", dict(sizes)), generator=generator)
        tensors[name] = {"": x, "bool": x > 0, "i32": (x * 3).abs().long() % 4}[kind]
    return tensors


def in_c(raw, address, code, tensors, sizes, count):
    inputs = [raw.strided(x.numpy().astype("f4" if x.is_floating_point() else "i4")) for x in tensors.values()]
    values = [sizes[name] for name in re.findall(r"int64_t (\w+)", code.partition("static")[2].partition("{")[0])]
    out = (ctypes.c_void_p * count)()
    result = raw.call(address, inputs, [*values, ctypes.addressof(out)] if count > 1 else values)
    return [raw.compute(y, "f4" if head(y).type == 0 else "i4") for y in (out if count > 1 else [result])]


def test_printed_c_equals_pytorch(cli, tmp_path):
    cases, codes = EXACT | CLOSE, []
    for index, (text, shapes) in enumerate(cases.items()):
        status, output, errors = cli("explain", text, *words_for(shapes), "--name", f"f{index}")
        assert status == 0 and "not checked" not in output, text + output + errors
        assert ("exactly equal" if text in EXACT else "within 1e-4") in output, text
        codes.append(output[re.search(r"^(#include|//)", output, re.M).start() :])
    addresses = compile_functions(tmp_path, "\n".join(codes), [f"f{index}" for index in range(len(codes))])
    with RawGgml() as raw:
        for (text, shapes), code, address in zip(cases.items(), codes, addresses):
            for sizes in SIZES:
                tensors = random_tensors(shapes, sizes)
                expected, tolerance = in_pytorch(text, tensors, sizes), 0 if text in EXACT else 1e-4
                for ours, theirs in zip(in_c(raw, address, code, tensors, sizes, len(expected)), expected):
                    assert ours.shape == theirs.shape, text
                    np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=text)


def parameters(code):
    return re.findall(r"(?:\* |int64_t )(\w+)[,)]", code.partition("ctx")[2].partition("{")[0])


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("'torch.einsum(\"bij,bjk->bik\", y, a)'", "y a"),
        ("'F.conv2d(x, w, b, stride=2)'", "x w b"),
        ("'F.linear(x, w) + y' --shape B,C O,C O", "x w y"),
        ("'(q @ k.mT) @ v + a * b.T' --shape 2,3 4,3 4,5 2,5 5,2", "q k v a b"),
        ("'torch.gather(x, 1, i)' --shape B,N --shape B,K", "x i"),
        ("'x.masked_fill(m, -1.0)' --shape m=N x=B,N", "x m"),
        ("'x @ w.T + b' --shape x=B,2*C-1 w=O,2*C-1 b=O", "x w b"),
        ("'q = self.q(x); k = self.k(x); q @ k.mT' --shape B,T,C B,N,C", "q k"),
        ("'np.sum(x, 1) / np.sqrt(x.shape[1])' --shape B,N", "x"),
        ("'x * s + torch.roll(x, n, 0)' s=0.5 --shape N", "x n"),
    ],
)
def test_tensors_are_parameters_in_the_order_of_their_use(cli, command, names):
    status, output, errors = cli("explain", *shlex.split(command), "--format", "c")
    assert (status, errors, parameters(output)) == (0, "", names.split())


def test_each_call_has_a_purpose_and_a_cost(cli):
    output = cli("explain", "y = a @ b\ny.softmax(-1).T", "--shape", "3,4", "4,5")[1]
    assert re.search(
        r"for a @ b\n +ggml_cont .*copy: moves single elements.*; 80 bytes\n +ggml_mul_mat .*; 60 multiply-adds\n"
        r"for y.softmax\(-1\)\n +ggml_soft_max .*\nfor the result.*\n +ggml_cont ",
        output,
    )


def test_the_manuals_example(cli):
    page = (ROOT / "docs" / "explain.md").read_text(encoding="utf-8")
    ((command, excerpt),) = re.findall(r"```sh\nggml-nd (.*)\n```\n\n```text\n([^`]*)```", page)
    output = cli(*shlex.split(command))[1]
    assert re.sub(r"PyTorch \S+", "PyTorch", excerpt) in re.sub(r"PyTorch \S+", "PyTorch", output)


def test_a_type_is_given_or_said(cli):
    line = ["explain", "(x * 2).to(dtype)", "--shape", "N"]
    assert "result: f16" in (output := cli(*line, "dtype=torch.float16")[1]) and "within 1e-2" in output
    assert "dtype is taken to be f32" in cli(*line)[1]
    assert "float64 is computed in f32" in cli(*line, "dtype=float64")[1]


def test_a_renamed_parameter_is_explained(cli):
    assert "// n2 stands for self.n" in cli("explain", "n = self.n + 1; x[:n]", "--shape", "N")[1]


def test_the_oracle_finds_a_fault_in_the_lowering(cli, monkeypatch):
    roll = join_calls.roll
    monkeypatch.setattr(join_calls, "roll", lambda space, x, shifts: roll(space, x, [-shift for shift in shifts]))
    monkeypatch.setattr(Affine, "calls", lambda op, _, x: call("scale_bias", [x], op.scale * 1.001, op.bias * 1.001))
    for line in ("torch.roll(x, 1, 1)", "(x * 3).masked_fill(x > 0, -1e30)"):
        status, output, errors = cli("explain", line, "--shape", "B,N")
        assert (status, output) == (1, "") and "differ from PyTorch" in errors


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("'x @ y' --shape 9000,9000 9000,9000", "too large"),
        ("'(-x.abs()).sqrt()' --shape N", "mostly NaN"),
        ("'x @ w.T' --shape B,64 O,64:q8_0", "PyTorch has no q8_0"),
        ("'x.sum(0) + x.flip(axis=0)' --shape N", "PyTorch refuses flip"),
    ],
)
def test_it_says_when_nothing_was_compared(cli, command, cause):
    status, output, errors = cli("explain", *shlex.split(command), "--format", "c")
    assert status == 0 and "ggml_" in output and "not checked" in errors and cause in errors


def test_without_pytorch_it_prints_and_says_so(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, output, _ = cli("explain", "x + 1", "--shape", "N")
    assert status == 0 and "not checked, as nothing could be compared: PyTorch is not installed" in output


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("'torch.kthvalue(x.odd(), 2)' --shape N", "torch.kthvalue is not supported"),
        ("'x * s' --shape N", "s could be a tensor or a number"),
        ("'x.masked_fill(m, 0)' --shape N", "the shape of m"),
        ("'y = x[1:]; y += 1; x * 2' --shape N", "has been written to"),
        ("'np.sqrt(x.var(1))' --shape B,N", "NumPy's var is not supported"),
        ("'torch.tensor([a, 2.0]) * x' --shape x=2", "a could be a tensor or a number"),
        ("'F.conv3d(x, w)'", "as in --shape w=O,I,3,3,3"),
        ("'x * math.log(x.size(0))' --shape N", "give N"),
        ("'x.to(\"complex64\") + 1' --shape N", "no type or device"),
        ("'x + 1' --shape N --format python", "print these as C"),
        ("'x + 1' --shape N --tune", "--tune is for"),
        ("'def f(x, w: torch.Tensor): return x * w' --shape x=B,8 w=8", "w is a tensor"),
    ],
)
def test_refusals_name_their_cause(cli, command, cause):
    status, _, errors = cli("explain", *shlex.split(command))
    assert status == 2 and cause in errors


def test_every_operation_of_the_tensor_is_read():
    assert all(operation_names.roles_of("tensor", name) for name in nd.tensor.__all__ if name.islower())
    assert all(operation_names.roles_of("functional", name) for name in nd.functional.__all__)


@pytest.mark.parametrize("seed", range(2 * ROUNDS))
def test_damaged_lines_agree_with_pytorch_or_are_refused(cli, seed):
    rng, checked = random.Random(seed), 0
    for _ in range(120):
        text, shapes = rng.choice(list((EXACT | CLOSE).items()))
        text = damaged(rng, text)
        status, output, errors = cli("explain", *words_for(shapes), "--format", "c", "--", text)
        assert status in (0, 2), text + errors
        checked += bool(output) and not errors
    assert checked
