"""Printed C, JSON and explanations."""

import json
import random
import re

import einops
import pytest
from compiled_c import RawGgml, compile_functions, stored
from support import TESTS, assert_same_bytes, cases, numbered, run_python, small_shape

import ggml_nd as nd

UNSHUFFLE = "b c (h p) (w q) -> b (c p q) h w"


def parameters(code):
    return re.findall(r"int64_t (\w+)[,)]", code)


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
def test_one_symbolic_function_at_several_sizes(tmp_path, native):
    code = nd.plan_pattern(UNSHUFFLE, native=native).to_c("unshuffle")
    assert parameters(code) == ["p", "q"]
    (function,) = compile_functions(tmp_path, code, ["unshuffle"])
    with RawGgml() as raw:
        for b, c, h, p, w, q in ((2, 3, 4, 5, 6, 7), (1, 1, 3, 2, 3, 2), (3, 2, 1, 1, 5, 4), (0, 2, 3, 2, 5, 4)):
            x = numbered((b, c, h * p, w * q))
            for tensor in (raw.tensor(x), raw.strided(x)):
                assert_same_bytes(
                    raw.compute(raw.call(function, [tensor], [p, q])), einops.rearrange(x, UNSHUFFLE, p=p, q=q)
                )


@pytest.mark.slow
def test_every_model_as_symbolic_and_as_concrete_c(tmp_path):
    functions = []
    for case in cases("models"):
        sizes = dict(zip(case["sizes"], small_shape(case["sizes"].values())))
        left = re.findall(r"\([^)]*\)|\w+", case["pattern"].split("->")[0])
        x = numbered([eval("*".join(re.findall(r"\w+", group)), {}, sizes) for group in left])
        for plan in (nd.plan_pattern(case["pattern"]), nd.plan_pattern(case["pattern"], sizes=sizes)):
            functions.append((plan.to_c(f"f{len(functions)}"), x, sizes, einops.rearrange(x, case["pattern"], **sizes)))
    addresses = compile_functions(
        tmp_path, "\n".join(f[0] for f in functions), [f"f{k}" for k in range(len(functions))]
    )
    for address, (code, x, sizes, expected) in zip(addresses, functions):
        with RawGgml() as raw:
            for tensor in (raw.tensor(x), raw.strided(x)):
                y = raw.call(address, [tensor], [sizes[name] for name in parameters(code)])
                assert_same_bytes(raw.compute(y), stored(expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        "int x ctx class",
        "x x_ x_2 f",
        "ggml_cont GGML_ASSERT int64_t NULL",
        "lambda in None ggml",
        "\u03b1 \u9ad8 alpha h\u00f6he",
        "_ __LINE__ _Bool EOF",
        "shape axes INT32_MAX M_PI",
    ],
)
@pytest.mark.parametrize("native", [False, True])
def test_any_axis_name_compiles(tmp_path, names, native):
    a, b, c, d = names.split()
    plan = nd.plan_pattern(f"({a} {b}) ({c} {d}) -> ({d} {b}) {a} {c}", native=native)
    (function,) = compile_functions(tmp_path, plan.to_c("f"), ["f"])
    x = numbered((6, 20))
    with RawGgml() as raw:
        expected = einops.rearrange(x, "(a b) (c d) -> (d b) a c", b=3, d=5)
        assert_same_bytes(raw.compute(raw.call(function, [raw.tensor(x)], [3, 5])), stored(expected))
    assert nd.Plan.from_json(plan.to_json()) == plan
    if not native:
        compile(plan.to_python("f"), "printed", "exec")


def test_plans_without_copies_compile(tmp_path):
    plans = [nd.plan((), ()), nd.plan((0, 3), (1, 0)), nd.plan_pattern("a b -> a b"), nd.plan_pattern("(a b) -> (a b)")]
    plans += [nd.plan_pattern("a b c -> b a c", view=True), nd.plan_pattern("a b c -> b a c", dtype="q8_0")]
    code = "\n".join(plan.to_c(f"f{index}") for index, plan in enumerate(plans))
    assert all(compile_functions(tmp_path, code, [f"f{index}" for index in range(len(plans))]))
    assert "GGML_ASSERT(c % 32 == 0)" in code


@pytest.mark.parametrize(
    "name", ["2d", "a b", "f(); //", "", "int", "class", "def", "ggml_cont", "main", "\u03b1", None]
)
def test_bad_function_names(name):
    with pytest.raises(nd.GgmlNdError, match="function name"):
        nd.plan((2, 3), (1, 0)).to_c(name)


def test_json_has_the_promised_keys():
    document = json.loads(nd.plan((2, 3, 5), (0, 2, 1), threads=1).to_json())
    steps = [{"op": "reshape", "ne": [5, 3, 2, 1]}, {"op": "permute", "axes": [1, 0, 2, 3]}, {"op": "cont"}]
    assert (document["version"], document["copies"], document["steps"]) == (1, 1, steps)
    x = numbered((1, 2, 3, 5))
    assert_same_bytes(nd.Plan.from_json(json.dumps({"version": 1, "steps": steps})).run(x), x.swapaxes(2, 3))


@pytest.mark.slow
def test_json_round_trips():
    for case in cases("models"):
        for plan in (
            nd.plan_pattern(case["pattern"], view=True),
            nd.plan(case["shape"], case["axes"], "f16", "cpu", 3),
        ):
            again = nd.Plan.from_json(plan.to_json())
            assert (again, again.to_c(), again.explain()) == (plan, plan.to_c(), plan.explain())


@pytest.mark.slow
def test_plans_that_split_a_dim_for_threads_load_and_name_their_axes():
    rng, splits = random.Random(0), 0
    for _ in range(120):
        shape = [rng.choice((3, 5, 14, 21, 64)) for _ in range(4)]
        plan = nd.plan(shape, rng.sample(range(4), 4), target="cpu", threads=rng.choice((2, 3, 4, 8)))
        again = nd.Plan.from_json(plan.to_json())
        assert again == plan
        assert again.to_c().count("); // ") == plan.copies
        splits += any(step.get("axes", [])[:2] == [0, 1] for step in plan.steps)
    assert splits


def test_a_large_plan_with_a_split_dim_is_verified_at_a_smaller_shape():
    plan = nd.plan((3, 64, 3, 1 << 19, 3), (4, 0, 1, 2, 3), target="cpu", threads=2)
    assert plan.steps[0] == {"op": "reshape", "ne": [3, 9 << 24, 2, 1]}
    assert plan.verify() and "smaller shape" in plan.explain()


def test_a_dim_cut_in_the_middle_of_an_axis_is_traced_exactly():
    shape, axes = (64, 4, 5, 21), (2, 1, 3, 0)
    document = json.loads(nd.plan(shape, axes).to_json())

    def loaded(*permutes):
        first = [{"op": "reshape", "ne": [420, 64, 1, 1]}, {"op": "permute", "axes": [1, 0, 2, 3]}, {"op": "cont"}]
        split = [{"op": "reshape", "ne": [84, 16, 5, 4]}, *({"op": "permute", "axes": order} for order in permutes)]
        last = [{"op": "cont"}, {"op": "reshape", "ne": [64, 21, 4, 5]}]
        return nd.Plan.from_json(json.dumps(document | {"steps": first + split + last}))

    assert_same_bytes(loaded([0, 1, 3, 2]).run(numbered(shape)), numbered(shape).transpose(axes))
    for wrong in ([[1, 0, 3, 2]], [[0, 1, 3, 2], [1, 0, 2, 3]]):
        with pytest.raises(nd.GgmlNdError, match="do not perform"):
            loaded(*wrong)


@pytest.mark.parametrize("path", sorted((TESTS / "fixtures").glob("plan-v*.json")), ids=lambda path: path.name)
def test_stored_plans_open_whole(path):
    document, plan = json.loads(path.read_text()), nd.Plan.from_json(path.read_text())
    assert (plan.steps, plan.copies) == (document["steps"], document["copies"])
    assert json.loads(plan.to_json()).items() >= document.items()
    assert plan.verify()


def test_bad_json():
    good = nd.plan((2, 3, 5), (2, 0, 1), threads=1).to_json()
    texts = {
        "": "Expecting",
        "[]": "cannot read",
        '{"version": 3}': "version 3",
        '{"version": 1}': "'steps' is missing",
    }
    texts[good.replace("[1, 0, 2, 3]", "[0, 1, 2, 3]")] = "do not perform"
    texts[good.replace("[1, 0, 2, 3]", "[1, 1, 2, 3]")] = "once each"
    texts[good.replace('{"op": "cont"}', '{"op": "reshape", "ne": [30, 1, 1, 1]}')] = "contiguous"
    texts["[" * 100_000] = "cannot read"
    for text, cause in texts.items():
        with pytest.raises(nd.GgmlNdError, match=cause):
            nd.Plan.from_json(text)


def test_checked_is_said_only_after_a_run():
    plan = nd.plan_pattern(UNSHUFFLE, sizes={"p": 2, "q": 2})
    assert "checked" not in plan.explain()
    plan.verify()
    assert "checked against NumPy on ggml 1.0.0, at b=2 c=3 h=4 w=5" in plan.explain()
    large = nd.plan((64, 300, 400, 50), (2, 0, 3, 1))
    large.verify()
    assert "at the smaller shape (5, 7, 3, 4)" in large.explain()


def test_the_picture_follows_the_calls():
    text = nd.plan_pattern("b t (h d) -> b h t d").explain()
    assert re.search(
        r"copy 1 +\[b\] \[t\] \[h\] \[d\] +ne = \[d, h, t, b\] +ggml_permute\(0, 2, 1, 3\)\n +\[b\] \[h\] \[t\] \[d\]",
        text,
    )
    assert "only by luck" in text
    assert "would be wrong" in nd.plan((2, 3, 5, 7), (0, 2, 3, 1)).explain()


def test_planning_and_printing_load_nothing():
    code = """
import sys, ggml_nd as nd
from ggml_nd.runtime import library
p = nd.plan_pattern('a (b c) d e f -> f c a e b d')
p.explain(), p.to_c('f'), p.to_python('f'), p.to_json()
print(library.bundled.cache_info().currsize, sorted({'gguf', 'torch', 'tree_sitter'} & set(sys.modules)))
"""
    assert run_python(code).strip() == "0 []"


def test_output_is_the_same_in_every_process():
    code = (
        "import ggml_nd as nd; p = nd.plan_pattern('(a b) (c d) e f -> f c a e b d'); print(p.explain(), p.to_json())"
    )
    assert len({run_python(code, PYTHONHASHSEED=seed) for seed in "123"}) == 1
