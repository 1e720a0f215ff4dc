"""Troubles that porters reported, and what each asks of us."""

import numpy as np
import pytest
from compiled_c import RawGgml
from support import assert_same_bytes, each_case, numbered

import ggml_nd as nd
from ggml_nd.runtime.abi import head

CARRIERS = {"f32": "f4", "f16": "f2", "bf16": "u2", "i32": "i4"}


@each_case("reports", lambda case: case["input"]["op"] == "permute" and case["kind"] != "quantised")
def test_permutes(case):
    given = case["input"]
    x, plan = numbered(given["shape"], CARRIERS[given["dtype"]]), nd.plan(given["shape"], given["axes"], given["dtype"])
    assert_same_bytes(plan.run(x), x.transpose(given["axes"]))
    assert plan.copies == case["min_copies"]
    assert {step["op"] for step in plan.steps} <= {"reshape", "permute", "cont"}
    assert plan._rewrite.result.is_contiguous
    text = plan.explain()
    if "ggml_permute_args" in case:
        assert f"is ggml_permute(ctx, x, {', '.join(map(str, case['ggml_permute_args']))})" in text
    if case["kind"] == "slow cont":
        assert "innermost axis moves" in text
    if "plain inner-two-axes" in case.get("must", ""):
        assert "tiled on CUDA and Vulkan" in text


@each_case("reports", lambda case: case["input"]["op"] != "permute")
def test_other_moves(case):
    given = case["input"]
    expected = numbered(given["shape"], CARRIERS[given["dtype"]])
    with nd.Context() as ctx:
        x = ctx.tensor(expected, given["dtype"])
        if given["op"] == "slice":
            index = (*[slice(None)] * given["dim"], slice(given["start"], given["stop"], given["step"]))
            x, expected = x[index], expected[index]
        elif given["op"] == "repeat_interleave":
            x, expected = (
                x.repeat_interleave(given["repeats"], given["dim"]),
                expected.repeat(given["repeats"], given["dim"]),
            )
        x = x.reshape(given.get("then_reshape", x.shape))
        assert_same_bytes(x.numpy(), expected.reshape(case["out_shape"]))
        assert x.copies == (given["op"] != "reshape")
        if given["op"] == "slice":
            with RawGgml() as raw:
                view = x.ggml(raw.ctx, view=True)
                assert head(view).view_src and not head(head(view).view_src).src[0]
                assert_same_bytes(raw.compute(view).reshape(x.shape), expected.reshape(x.shape))


@each_case("reports", lambda case: case["kind"] == "ne order")
def test_both_orders_are_shown(case):
    shape = case["input"]["shape"]
    text = nd.plan(shape, range(len(shape))).explain()
    assert f"shape {tuple(shape)}" in text and f"ne = {shape[::-1]}" in text


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "warning"),
    [
        ((600_000, 2, 4), (0, 2, 1), "f32", "CUDA, ggml before 0.15.3: a tiled transpose"),
        ((3_000_000, 4), (1, 0), "f32", "CUDA, ggml before 0.15.3: a tiled transpose"),
        ((2, 3, 50_000, 7_000), (0, 2, 1, 3), "f16", "CUDA, ggml before 0.9.6: a copy of more than 2 GiB"),
        ((2, 3, 50_000, 7_000), (0, 2, 1, 3), "f16", "3.9 GiB"),
        ((2, 3, 50_000, 7_000), (0, 2, 1, 3), "f32", "before 1.0.0: ggml_permute silently truncates"),
        ((2, 3), (1, 0), "i64", "Vulkan, ggml through 1.0.0: claims to copy i64 and then aborts"),
        ((2, 3), (1, 0), "i16", "CUDA, ggml before 1.0.0: claims to copy i16"),
    ],
)
def test_backend_warnings(shape, axes, dtype, warning):
    assert warning in nd.plan(shape, axes, dtype, target="cuda").explain()


def test_no_warning_where_all_is_well():
    assert "warning" not in nd.plan((7, 5, 3), (1, 0, 2), np.float16).explain()
