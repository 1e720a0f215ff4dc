"""The rewrite system, and the switch that prints the graph."""

import numpy as np
import pytest

import ggml_nd as nd
from ggml_nd.compiler import pipeline
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.rules.matching import Capture, rule, unary
from ggml_nd.planner.options import Options

x = Capture("x")
X = np.linspace(-3, 3, 24, dtype="f4").reshape(2, 3, 4)


@rule(x * unary("sigmoid", x))
def silu(x):
    return ops.each("silu", x)


@pytest.fixture
def with_silu(monkeypatch):
    """Runs the rule on the whole graph."""
    steps, place = pipeline.STEPS, [step.name for step in pipeline.STEPS].index("constant_folding")
    monkeypatch.setattr(pipeline, "STEPS", [*steps[:place], pipeline._applying(silu), *steps[place:]])


def compiled(function):
    ctx = nd.Context(target="cpu")
    x = ctx.input(X.shape)
    return ctx.compile(x, function(ctx, x))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("function", "expected", "is_match"),
    [
        (lambda _, x: x * x.sigmoid(), X * sigmoid(X), True),
        (lambda _, x: x.sigmoid() * x, X * sigmoid(X), True),
        (lambda _, x: x.swapaxes(0, 2)[1:] * x.sigmoid().swapaxes(0, 2)[1:], (X * sigmoid(X)).T[1:], True),
        (lambda _, x: x * x.flip(1).sigmoid(), X * sigmoid(X[:, ::-1]), False),
        (lambda _, x: x * x[:, :1].sigmoid(), X * sigmoid(X[:, :1]), False),
    ],
)
def test_a_rule_sees_through_moves_and_needs_the_same_capture(with_silu, function, expected, is_match):
    program = compiled(function)
    assert ("ggml_silu" in program.to_c("f")) == is_match
    np.testing.assert_allclose(program(X), expected, atol=1e-6)


def test_a_match_may_span_modules_and_its_result_takes_the_last_scope(with_silu, monkeypatch, capsys):
    def function(ctx, x):
        with ctx.scope("gate"):
            gate = x.sigmoid()
        with ctx.scope("product"):
            return x * gate

    monkeypatch.setenv("GGML_ND_DUMP", "silu")
    np.testing.assert_allclose(compiled(function)(X), X * sigmoid(X), atol=1e-6)
    (line,) = {line for line in capsys.readouterr().err.splitlines() if "Unary" in line}
    assert "name='silu'" in line and line.endswith("# product")


def test_the_graph_is_printed_after_the_named_steps(monkeypatch, capsys):
    def rms_norm(_, x):
        return x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt()

    monkeypatch.setenv("GGML_ND_DUMP", "start, rms_norm,lower")
    compiled(rms_norm)(X)
    _, start, fused, calls = capsys.readouterr().err.split("== after ")[:4]
    assert "rsqrt" in start and "rsqrt" not in fused and "Normalize" in fused and "rms_norm(%0" in calls

    monkeypatch.setenv("GGML_ND_DUMP", "all")
    compiled(rms_norm)(X)
    printed = capsys.readouterr().err
    assert all(f"== after {step.name}," in printed or f"== {step.name} is" in printed for step in pipeline.STEPS)

    monkeypatch.setenv("GGML_ND_DUMP", "rmsnorm")
    with pytest.raises(nd.GgmlNdError, match="names no step rmsnorm; choose from all, start"):
        compiled(rms_norm)(X)


def test_a_faulty_rule_is_named():
    @rule(unary("sigmoid", x))
    def halve(x):
        return x[:1]

    with pytest.raises(AssertionError, match="the rule halve made"):
        halve([nd.Context().input(X.shape).sigmoid()._value], Options())
    with pytest.raises(AssertionError, match="no unary op sigmod"):
        unary("sigmod", x)
