"""The definitions of ggml's ops, and each rule of a target: the calls that meet it, and their values on the CPU."""

import dataclasses
import itertools
import re

import gguf
import numpy as np
import pytest
from compiled_c import compile_functions, run_printed
from support import run_python

import ggml_nd as nd
import ggml_nd.functional as F
from ggml_nd.calls import targets
from ggml_nd.calls.builders import bound
from ggml_nd.calls.definitions import OPS
from ggml_nd.calls.hazards import hazards
from ggml_nd.calls.helpers import HELPERS
from ggml_nd.calls.node import in_order
from ggml_nd.runtime.declarations import signatures
from ggml_nd.shapes.size import product

MANY, VIDEO = 65_536, (2, 2, "t", 3, 4)


def floats(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype("f4")


def calls_for(target, make, *shapes, dtype="f32"):
    ctx = nd.Context(target=target)
    inputs = [ctx.input(shape, dtype) for shape in shapes]
    return [node for node in ctx.compile(inputs, make(*inputs))._runner.calls.nodes if not node.is_leaf]


def test_every_op_has_the_signature_that_ggml_h_declares():
    ours = {"nd_permute", "nd_conv", "nd_group_norm", "nd_attention", "foreign", "choose", "mark", *HELPERS}
    assert {name: signatures().get(op.function) for name, op in OPS.items() if name not in ours} == {
        name: op.parameters for name, op in OPS.items() if name not in ours
    }
    assert signatures()["ggml_scale"] == ("tensor", "float")


def is_misread_by_cuda(node):
    """Its test for a dense transpose holds of a source that is none."""
    if node.op != "cont" or node.sources[0].is_contiguous:
        return False
    ne, nb = node.sources[0].ne, node.sources[0].nb
    return nb[1] == 1 and ne[3] == 1 and nb[2] == ne[0] * ne[1] and ne[0] != 1 and nb[0] != ne[1]


def is_unaligned(node):
    while node.op in ("reshape", "permute"):
        node = node.sources[0]
    return node.op == "view" and node.args[2] * 4 % 256 != 0


def is_op(*names):
    return lambda node: node.op in names


def has_many(*ops, dims=(2, 3)):
    return lambda node: node.op in ops and any(node.ne[dim] >= MANY for dim in dims)


def follows_norm(op):
    return lambda node: node.op == op and any(x.op == "norm" for x in node.sources)


def attention(x):
    return F.scaled_dot_product_attention(x, x, x)


# A rule, the targets that have it, what breaks it, and a program that does so on the CPU: its function and its shapes.
RULES = [
    ("misreads_slices", "cuda", is_misread_by_cuda, lambda x: x[..., :2].permute(1, 2, 0), [(2, 2, 4)]),
    (
        "view_alignment", "vulkan", lambda node: node.op == "tanh" and is_unaligned(node.sources[0]),
        lambda x: x[1:].tanh(), [(3, 5)],
    ),
    (
        "reads_strided_rows", "cuda vulkan",
        lambda n: n.op == "mul_mat" and not all(x.is_contiguous for x in n.sources),
        lambda x: x[:, :3] @ x[:, :3].T, [(4, 7)],
    ),
    (
        "has_half_kernels", "cuda metal vulkan", lambda n: n.op in ("concat", "repeat") and n.dtype.name != "f32",
        lambda x: nd.cat([x.half(), x.half()[:1].expand(2, 5)]).float(), [(3, 5)],
    ),
    (
        "has_half_kernels", "cuda metal vulkan", lambda n: n.op == "add" and n.dtype.name == "bf16",
        lambda x: (x.astype("bf16") + x.astype("bf16")).float(), [(3, 5)],
    ),
    (
        "cancels_in_norm", "cuda vulkan", lambda node: node.op == "norm" and node.sources[0].op != "sub",
        lambda x: F.layer_norm(x, 5), [(3, 5)],
    ),
    ("steps_at_zero", "vulkan", is_op("step"), lambda x: (x.round() > 0).float(), [(3, 5)]),
    ("has_expm1", "vulkan", is_op("expm1"), lambda x: F.selu(x), [(3, 5)]),
    (
        "pads_in_front", "metal", lambda node: node.op == "pad_ext" and any(node.args[0][::2]),
        lambda x: F.conv2d(F.pad(x, (1, 2, 0, 1)).permute(0, 3, 1, 2), floats(2, 16, 3, 3), padding=1), [(2, 3, 4, 13)],
    ),
    ("outer_limit", "cuda vulkan", has_many("soft_max"), lambda x: x.softmax(-1), [(MANY, 1, 2)]),
    (
        "outer_limit", "cuda vulkan", has_many("soft_max_ext"), lambda x, mask: (x + mask).softmax(-1),
        [(MANY, 2, 2), (2, 2)],
    ),
    ("outer_limit", "cuda vulkan", has_many("cumsum"), lambda x: x.cumsum(-1), [(MANY, 1, 2)]),
    ("outer_limit", "cuda vulkan", has_many("norm", "rms_norm"), lambda x: F.layer_norm(x, 3, eps=1), [(MANY, 1, 3)]),
    ("outer_limit", "cuda vulkan", has_many("mul_mat"), lambda x: x @ x.mT, [(MANY + 1, 2, 2)]),
    ("rms_limit", "vulkan", has_many("rms_norm", dims=(1, 2, 3)), lambda x: F.rms_norm(x, 2), [(MANY, 2)]),
    ("rms_limit", "vulkan", has_many("rms_norm", dims=(1, 2, 3)), lambda x: F.rms_norm(x, 2), [(MANY + 1, 2)]),
    (
        "product_rows", "vulkan", lambda node: node.op == "mul_mat" and max(node.ne) > 2_097_120,
        lambda x, w: nd.cat([x @ w.T, (w @ x.T).T * 2]), [(2_097_121, 2), (2, 2)],
    ),
    ("image_limit", "cuda", has_many("pad_ext", dims=(1,)), lambda x: F.pad(x, (0, 1)), [(MANY, 2)]),
    ("image_limit", "cuda", has_many("im2col", dims=(1,)), lambda x: F.conv1d(x, floats(2, 1, 2)), [(1, 1, MANY + 1)]),
    (
        "product_batch", "metal", lambda node: node.op == "mul_mat" and max(node.ne[2:]) > 32_767, lambda x: x @ x.mT,
        [(40_000, 3, 3)],
    ),
    (
        "flash_queries", "metal", lambda node: node.op == "flash_attn_ext" and node.sources[0].ne[1] >= MANY,
        lambda q, k: F.scaled_dot_product_attention(q, k, k), [(1, MANY, 40), (1, 2, 40)],
    ),
    (
        "flash_batch", "cuda", lambda node: node.op == "flash_attn_ext" and product(node.sources[0].ne[2:]) >= MANY,
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True), [(1, MANY + 2, 1, 40), (1, 3, 2, 40)],
    ),
    (
        "im2col_taps", "metal", lambda node: node.op == "im2col" and product(node.sources[0].ne[:2]) > 1024,
        lambda x: F.conv1d(x, floats(2, 1, 1025) / 32), [(1, 1, 1030)],
    ),
    ("drops_from_norms", "metal", is_op("norm"), lambda x: F.group_norm(x, 2), [(1, 16, 14, 14)]),
    ("drops_from_norms", "metal", is_op("rms_norm"), lambda x: F.rms_norm(x, 33), [(2, 33)]),
    ("misfuses_norms", "metal", follows_norm("scale_bias"), lambda x: F.layer_norm(x, 64) + 1, [(2, 64)]),
    (
        "misfuses_norms", "metal", follows_norm("mul"), lambda x: (h := x.tanh()) + F.layer_norm(h * 2, 64, floats(64)),
        [(2, 64)],
    ),
    (
        "masks_by_head", "cuda", lambda node: node.op == "flash_attn_ext" and node.sources[3].ne[2] > 1,
        lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask > 0), [(2, 3, 64), (2, 3, 3)],
    ),
    ("has_conv_3d", "vulkan", is_op("conv_3d_direct"), lambda x: F.conv3d(x, floats(2, 2, 3, 2, 2)), [VIDEO]),
    ("flash_heads", "cuda", is_op("flash_attn_ext"), attention, [(2, 3, 32)]),
    ("flash_heads", "cuda metal vulkan", is_op("flash_attn_ext"), attention, [(2, 3, 12)]),
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "names", "breaks", "make", "shapes"), RULES, ids=[entry[0] for entry in RULES])
def test_a_rule_is_met_and_changes_no_value(rule, names, breaks, make, shapes):
    def result(target):
        with nd.Context(target=target) as ctx:
            inputs = list(map(ctx.input, shapes))
            arrays = [floats(*(5 if size == "t" else size for size in shape)) for shape in shapes]
            return ctx.compile(inputs, make(*inputs))(*arrays)

    assert any(map(breaks, calls_for("cpu", make, *shapes)))
    for name in (*names.split(), "any"):
        assert getattr(targets.TARGETS[name], rule) != getattr(targets.CPU, rule)
        assert not any(map(breaks, calls_for(name, make, *shapes))), name
    np.testing.assert_allclose(result("any"), result("cpu"), atol=1e-5)


TUNINGS = ("product_tile", "has_slow_erf", "has_own_kernels")  # tested in test_stock_speed.py and test_native.py


def test_every_rule_has_a_test():
    tested = {"name", "sums_in_f16", *TUNINGS, *(entry[0] for entry in RULES)}
    assert tested == {field.name for field in dataclasses.fields(targets.Target)}


def test_gpus_are_asked_for_f32_sums():
    ctx = nd.Context()
    x = ctx.input((2, 3, 64))
    program = ctx.compile(x, attention(x @ floats(64, 64)))
    for target in ("cuda", "vulkan", "any"):
        assert re.findall(r"op_params\[(\d)\] = GGML_PREC_F32", program.to_c(target=target)) == ["0", "3"]
    assert "op_params[0]" not in program.to_c(target="cpu")


def test_a_norm_with_its_own_weights_stays_fused():
    nodes = calls_for("metal", lambda x: x + F.layer_norm(x, 64, floats(64), floats(64) + 1), (2, 64))
    assert any(map(follows_norm("mul"), nodes))


@pytest.mark.parametrize(
    ("make", "shape", "backend", "fixed_in"),
    [
        (lambda x: F.layer_norm(x, x.shape[1]), (2, 1568), "Metal", (0, 20, 0)),
        (lambda x: x.softmax(-1), (2, 33), "CUDA", (0, 18, 1)),
        (lambda x: x @ x.T, (2, 147), "Metal", (0, 21, 0)),
    ],
)
def test_a_fault_of_an_old_backend_is_refused_by_name(make, shape, backend, fixed_in):
    ctx = nd.Context(target="any")
    x = ctx.input(("m", "n"))
    outputs = ctx.compile(x, make(x))._runner.calls.outputs

    def is_refused(width, version):
        found = (hazards(node) for node in in_order(bound(outputs, {"m": shape[0], "n": width}, {})))
        return any(hazard.affects(backend, version, "Apple M5") for hazard in itertools.chain(*found))

    assert is_refused(shape[1], (0, 12, 0)) and not is_refused(shape[1], fixed_in) and not is_refused(32, (0, 12, 0))


def test_no_copy_of_a_slice_misleads_cuda_at_any_size():
    for order, target in itertools.product(itertools.permutations(range(3)), ("any", "cuda")):
        ctx = nd.Context(target=target)
        x = ctx.input(("a", "b", "c"))
        outputs = ctx.compile(x, x[..., : ctx.size("d")].permute(order))._runner.calls.outputs
        for a, b, c, d in itertools.product((1, 2), (1, 2, 3), (2, 4, 6), (1, 2, 3)):
            assert not any(map(is_misread_by_cuda, in_order(bound(outputs, {"a": a, "b": b, "c": c, "d": d}, {}))))


def test_printed_code_picks_its_rms_norm_by_the_number_of_rows(tmp_path):
    ctx = nd.Context(target="vulkan")
    x = ctx.input(("n", 2))
    program = ctx.compile(x, F.rms_norm(x, 2, eps=0.5))
    (address,) = compile_functions(tmp_path, program.to_c("norm", "vulkan"), ["norm"])
    for rows in (MANY - 1, MANY):
        nodes, array = in_order(bound(program._runner.calls.outputs, {"n": rows}, {})), floats(rows, 2)
        assert any(map(is_op("rms_norm"), nodes)) == (rows < MANY) and product(nodes[-1].ne) == array.size
        expected = array / np.sqrt((array * array).mean(-1, keepdims=True) + 0.5)
        np.testing.assert_allclose(run_printed(address, [array])[0, 0], expected, atol=1e-5)


def test_a_limit_that_open_sizes_pass_is_known_before_the_run():
    ctx = nd.Context(target="cuda")
    x = ctx.input(("n", 1, "m"))
    for y, sizes in ((F.layer_norm(x, x.shape[2]), (MANY, 2)), (F.conv1d(x, floats(1, 1, 2)), (1, MANY + 1))):
        nodes = in_order(bound(ctx.compile(x, y)._runner.calls.outputs, dict(zip("nm", sizes)), {}))
        assert any(hazard.affects("CUDA", (0, 12, 0)) for node in nodes for hazard in hazards(node))


def test_a_clamp_never_overwrites_what_is_read_again():
    """Through ggml 0.21 it works in place."""
    for make in (
        lambda x: x.clamp(0, 1),
        lambda x: (y := x.exp()).clamp(0, 1) + y,
        lambda x: x + (x.new_ones(3) * floats(3)).exp().clamp(max=x.shape[0]),
    ):
        nodes = calls_for("any", make, ("n", 3))
        (operand,) = (node.sources[0].owner for node in nodes if node.op == "clamp")
        assert not operand.is_leaf and sum(operand in node.sources for node in nodes) == 1


def test_printed_code_asserts_whole_blocks():
    ctx = nd.Context()
    w, start = ctx.input((2, 96), "q8_0"), ctx.size("a")
    program = ctx.compile(w, w.narrow(1, start, 32))
    assert re.search(r"GGML_ASSERT\(.* % 32 == 0", program.to_c())
    packed = gguf.quantize(floats(2, 96), gguf.GGMLQuantizationType.Q8_0)
    assert np.array_equal(program(packed, sizes={"a": 32}), packed[:, 34:68])
    with pytest.raises(nd.GgmlNdError, match="% 32 == 0"):
        program(packed, sizes={"a": 16})


def test_printing_needs_no_library_and_no_torch():
    code = """
import sys, ggml_nd as nd, ggml_nd.functional as F
from ggml_nd.runtime import library
ctx = nd.Context()
x = ctx.input(('b', 2, 8, 8))
program = ctx.compile(x, F.max_pool2d(x > 0, 2))
assert len({program.to_c('f', target) for target in ('any', 'cpu', 'cuda', 'metal', 'vulkan')}) > 3
assert 'torch' not in sys.modules and library.bundled.cache_info().currsize == 0
"""
    run_python(code)
    with pytest.raises(nd.GgmlNdError, match="unknown target 'opencl'"):
        nd.Context(target="opencl")
