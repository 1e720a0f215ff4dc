"""Printed C against PyTorch, with every size swept from -3 to 9."""

import ctypes
import itertools
import random
import re

import numpy as np
import pytest
from compiled_c import RawGgml, compile_functions, stored
from support import numbered

import ggml_nd as nd
from ggml_nd.patterns.sizes import parse_shape, parse_size
from ggml_nd.planner.options import Options
from ggml_nd.planner.rewrite import lower
from ggml_nd.runtime.abi import head
from ggml_nd.runtime.graph import upstream
from ggml_nd.shapes.dtypes import dtype_of
from ggml_nd.shapes.ranges import is_provable
from ggml_nd.shapes.size import maximum, minimum, parameter, render, size_expression, substitute, symbol
from ggml_nd.tools.specs import from_spec

SWEEP = range(-3, 10)
RETURN_ON_FAILURE = "#undef GGML_ASSERT\n#define GGML_ASSERT(x) if (!(x)) return NULL\n"
LINES = [
    "x[:, (N-5)//2:]",
    "x[:, k]",
    "x[k]",
    "x.narrow(1, -k, k)",
    "x.narrow(1, k, 2)",
    "x.expand(k, N)",
    "x.squeeze().transpose(0, 1)",
    "x[:, :8]",
    "x[:, -8:]",
    "x[1:, :-1].T",
    "x.chunk(2, 1)[0]",
    "x.chunk(3, 1)[-1]",
    "x[:, k:-k]",
    "x[:, -k:]",
    "x[:, ::k]",
    "x[:, 1::3].T",
    "x[:, :(4 - N) % 4]",
    "x[:, N // k:]",
    "x[:, :(N - B) // 2]",
    "x[:, :(k - N) % B]",
    "x[:k].reshape(2, 2)",
    "x.reshape(1)",
    "x.reshape(k, -1)",
    "x.reshape(B, N // k, k).transpose(0, 2)",
    "x[0].expand(0)",
    "x.split([k, N - k], 1)[1]",
    "x.repeat_interleave(k, 1)",
    "x.flatten()[k:].reshape(-1, 2).T",
    "x.unflatten(1, (2, -1))[:, :, 1:].permute(1, 2, 0)",
]


def random_bound(rng):
    forms = ("{a}", "-{a}", "{a} - {b}", "({a} - {b}) // 2", "{a} // 3", "({a} - {b}) % 4", "2 * {a} - {b}", "", "")
    return rng.choice(forms).format(a=rng.choice("kkNB3"), b=rng.choice("kN25"))


def random_line(seed):
    rng = random.Random(seed)
    steps = [
        lambda: f"[{random_bound(rng)}:{random_bound(rng)}]",
        lambda: f"[..., {random_bound(rng)}:{random_bound(rng)}:{rng.choice('1123')}]",
        lambda: f"[None, ..., {random_bound(rng) or 0}]",
        lambda: ".T",
        lambda: ".flatten()[None]",
    ]
    return "x" + "".join(rng.choice(steps)() for _ in range(rng.randint(1, 3))) + ".T"


def plan_of(line, shape="B,N", dtype="f32"):
    return nd.Plan(lower(from_spec(line, parse_shape(shape), {}), dtype_of(dtype), Options()))


def parameters(code):
    return re.findall(r"int64_t (\w+)[,)]", code)


def in_pytorch(expression, x, k):
    torch = pytest.importorskip("torch")
    try:
        return eval(expression, {"x": torch.from_numpy(x), "B": x.shape[0], "N": x.shape[1], "k": k}).numpy()
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return None


def is_valid_somewhere(line):
    return any(in_pytorch(line, numbered(shape), 2) is not None for shape in ((5, 9), (9, 5)))


@pytest.mark.filterwarnings("ignore:The use of `x.T`")
def test_printed_c_equals_pytorch_or_asserts(tmp_path):
    lines = [*LINES, *filter(is_valid_somewhere, map(random_line, range(50)))]
    plans = [plan_of(line) for line in lines]
    codes = [plan.to_c(f"f{index}") for index, plan in enumerate(plans)]
    names = [f"f{index}" for index in range(len(lines))]
    functions = compile_functions(tmp_path, RETURN_ON_FAILURE + "\n".join(codes), names)
    valid = refused = 0
    for line, plan, code, function in zip(lines, plans, codes, functions):
        assert nd.Plan.from_json(plan.to_json()) == plan
        expression, passed = compile(line, "line", "eval"), parameters(code)
        with RawGgml() as raw:
            for b, n, k in itertools.product((0, 1, 2, 5), range(10), SWEEP if passed else [1]):
                x = numbered((b, n))
                expected = in_pytorch(expression, x, k)
                result = raw.call(function, [raw.tensor(x)], [k] if passed else [])
                valid += expected is not None
                if not result:
                    refused += expected is not None
                else:
                    assert expected is not None, (line, b, n, k)
                    actual = raw.compute(result, threads=1)
                    assert actual.shape == stored(expected).shape, (line, b, n, k)
                    assert actual.tobytes() == expected.tobytes(), (line, b, n, k)
    assert refused < valid / 25


def random_size(rng, depth):
    """A size, and the same as a function of n and k."""
    if depth == 0:
        number = rng.randint(-4, 6)
        leaves = [(symbol("n"), lambda n, k: n), (parameter("k"), lambda n, k: k), (number, lambda n, k: number)]
        return rng.choice(leaves)
    (a, f), (b, g) = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    operations = [(minimum, min), (maximum, max)]
    operations += [(eval(f"lambda a, b: a {sign} b"),) * 2 for sign in ("+", "-", "*", "//", "//", "%")]
    on_sizes, on_numbers = rng.choice(operations[: 5 if b == 0 else None])
    return on_sizes(a, b), lambda n, k: on_numbers(f(n, k), g(n, k))


@pytest.mark.slow
def test_a_size_has_one_value_in_python_in_c_and_in_json(tmp_path):
    rng = random.Random(0)
    sizes = [random_size(rng, 3) for _ in range(300)]
    body = "static int64_t f{}(int64_t n, int64_t k) {{ (void) n; (void) k; return {}; }}\n"
    code = "".join(body.format(index, size_expression(size, {}).text()) for index, (size, _) in enumerate(sizes))
    addresses = compile_functions(tmp_path, code, [f"f{index}" for index in range(len(sizes))])
    for (size, meaning), address in zip(sizes, addresses):
        in_c, in_python = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(address), eval(f"lambda n, k: {render(size)}")
        stored_size, never_negative = parse_size(render(size, {"k": "signed(k)"})), is_provable(size)
        for n, k in itertools.product((0, 1, 2, 5, 9), (-3, -1, 0, 1, 2, 7)):
            try:
                expected = meaning(n, k)
            except ZeroDivisionError:
                continue
            found = [in_c(n, k), in_python(n, k), *(substitute(s, {"n": n, "k": k}) for s in (size, stored_size))]
            assert found == [expected] * 4 and (expected >= 0 or not never_negative), (size, n, k)


def test_equal_sizes_read_alike():
    h, w = symbol("h"), symbol("w")
    assert (h + 2 - 3) // 1 + 1 == h
    assert (h - 1) // 2 + 1 == (h + 1) // 2
    assert ((h + 1) // 2 + 1) // 2 == (h + 3) // 4
    assert h + (w - h % w) % w == w * ((h + w - 1) // w)
    assert minimum(h, 1) + maximum(h - 1, 0) == h


def test_an_open_slice_of_blocks_is_asserted():
    plan = plan_of("x[:, a:a+32]", dtype="q8_0")
    blocks = numbered((2, 68), "u1")
    assert plan.run(blocks, sizes={"a": 32}).tobytes() == blocks[:, 34:].tobytes()
    assert "start % 32 == 0" in plan.to_c()
    with pytest.raises(nd.GgmlNdError):
        plan.run(blocks, sizes={"a": 16})


def test_an_empty_list_of_parts_is_refused():
    with pytest.raises(nd.GgmlNdError, match="do not add up"):
        plan_of("x.split([])")


def cuda_misreads(lib, result):
    """CUDA's test for its tiled copy, on the tensors that ggml made."""
    name = lib.function("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)
    for source in (head(head(t).src[0]) for t in upstream([result]) if name(t) == b"CONT"):
        ne, nb = list(source.ne), [stride // 4 for stride in source.nb]
        if nb[1] == 1 and ne[3] == 1 and nb[2] == ne[0] * ne[1] and min(ne) > 0 and ne[0] > 1 and nb[0] != ne[1]:
            return True
    return False


@pytest.mark.slow
def test_no_copy_of_a_slice_misleads_cuda(tmp_path):
    orders = list(itertools.permutations(range(3)))
    lines = [f"x[{cut}].permute{order}" for cut in ("..., :d", ":, :d", "..., ::d", ":d, 1:, 1:") for order in orders]
    codes = [plan_of(line, "A,B,C").to_c(f"f{index}") for index, line in enumerate(lines)]
    with RawGgml() as raw:
        for function in compile_functions(tmp_path, "\n".join(codes), [f"f{index}" for index in range(len(lines))]):
            for *shape, d in itertools.product((1, 2, 3), (1, 2, 3), (1, 2, 4, 6), (1, 2, 3)):
                assert not cuda_misreads(raw.lib, raw.call(function, [raw.tensor(numbered(shape))], [d]))


@pytest.mark.parametrize("pattern", ["a b c -> a b c", "a b c -> c a b", "a b c -> b a c", "a b c -> (c a) b"])
def test_no_copy_of_a_callers_view_misleads_cuda(tmp_path, pattern):
    import einops

    plan, array = nd.plan_pattern(pattern), numbered((2, 2, 4))
    (function,) = compile_functions(tmp_path, plan.to_c("f"), ["f"])
    with RawGgml() as raw:
        view = raw.lib.function("ggml_view_3d", *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 6)
        half = view(raw.ctx, raw.tensor(array), 2, 2, 2, 16, 32, 0)
        for order in itertools.permutations(range(3)):
            x = raw.permute(half, *(2 - order.index(2 - dim) for dim in range(3)), 3)
            expected = einops.rearrange(array[..., :2].transpose(order), pattern)
            for result in (raw.call(function, [x]), plan.build(raw.ctx, x)):
                assert not cuda_misreads(raw.lib, result)
                assert np.array_equal(raw.compute(result), stored(expected))
    assert "CUDA" not in nd.plan_pattern(pattern, target="cpu").to_c()
