"""Plans that copy by ggml_concat."""

import json
import random

import einops
import numpy as np
import pytest
from compiled_c import RawGgml, compile_functions, stored
from ggml_python import THEIRS
from support import TESTS, assert_same_bytes, cases, conda_variables, needs, numbered, run_python

import ggml_nd as nd
from ggml_nd.calls.concat_copies import real_calls
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.graph import Graph

FAST = {"target": "cpu", "ggml": "1.0"}
PATTERNS = ["b c (h p) (w q) -> b (c p q) h w", "b c h w -> w b h c", "b (p q c) h w -> b c (h p) (w q)"]


def ops(plan):
    return [step["op"] for step in plan.steps]


def check_random_plans(count):
    """Every width of element, through ggml's graph allocator, which reuses the memory of the earlier copies."""
    rng, joined = random.Random(0), 0
    for _ in range(count):
        rank = rng.randint(2, 7)
        shape = [rng.choice((1, 2, 3, 5, 8) if rank > 3 else (2, 7, 33, 64, 1024 // rank**2)) for _ in range(rank)]
        axes, x = rng.sample(range(rank), rank), numbered(shape, rng.choice(("f4", "f2", "i1", "i4", "f8")))
        plan = nd.plan(shape, axes, x.dtype, threads=rng.choice((1, 2, 8)), **FAST)
        source, planned = plan._rewrite.source, plan._rewrite.result
        result = real_calls([planned])[planned]
        graph = Graph(Backend(library.default(), "cpu", rng.choice((1, 2))), [result], {}, {source: x})
        graph.compute()
        assert_same_bytes(graph.read(result, np.empty(x.transpose(axes).shape, x.dtype)), x.transpose(axes))
        joined += "concat" in ops(plan)
    assert joined > count // 3


@pytest.mark.slow
def test_random_plans():
    check_random_plans(80)


@pytest.mark.slow
def test_random_plans_on_older_ggml():
    run_python(f"import runpy; runpy.run_path({__file__!r})['check_random_plans'](40)", **conda_variables())


def test_the_cases_of_ports_verify_and_round_trip():
    plans = [nd.plan(case["shape"], case["axes"], threads=2, **FAST) for case in cases("ports") if case["copies"] > 2]
    for plan in plans:
        again = nd.Plan.from_json(plan.to_json())
        assert (again, again.to_c(), json.loads(plan.to_json())["version"]) == (plan, plan.to_c(), 2)
        assert again.verify()
    assert sum("concat" in ops(plan) for plan in plans) > len(plans) // 2


def test_printed_c_and_built_graphs_at_other_sizes(tmp_path):
    plans = [nd.plan_pattern(pattern, sizes={"p": 2, "q": 3} if "p" in pattern else {}, **FAST) for pattern in PATTERNS]
    code = [plan.to_c(f"f{index}") for index, plan in enumerate(plans)]
    assert all("ggml_concat(" in text and "// ggml_concat with an empty view" in text for text in code)
    functions = compile_functions(tmp_path, "\n".join(code), ["f0", "f1", "f2"])
    with RawGgml() as raw:
        for shape in [(2, 12, 38, 69), (1, 6, 2, 3), (3, 6, 0, 3)]:
            x = numbered(shape)
            for pattern, plan, function in zip(PATTERNS, plans, functions):
                expected = stored(einops.rearrange(x, pattern, **({"p": 2, "q": 3} if "p" in pattern else {})))
                for tensor in (raw.tensor(x), raw.strided(x)):
                    assert_same_bytes(raw.compute(raw.call(function, [tensor])), expected)
                    assert_same_bytes(raw.compute(plan.build(raw.ctx, tensor)), expected)


def test_a_permute_of_the_input_itself_takes_any_strides(tmp_path):
    """A view of a tensor whose nb[0] is odd aborts, even where ne[0] is 1."""
    steps = [{"op": "reshape", "ne": list("abcd")}, {"op": "permute", "axes": [3, 2, 1, 0]}, {"op": "concat"}]
    plan = nd.Plan.from_json(json.dumps({"version": 2, "steps": steps}))
    (function,) = compile_functions(tmp_path, plan.to_c("f"), ["f"])
    with RawGgml() as raw:
        for x in (numbered((2, 3, 5, 4)), numbered((2, 3, 5, 1))):
            assert_same_bytes(raw.compute(raw.call(function, [raw.strided(x)])), x.T)
            assert_same_bytes(raw.compute(plan.build(raw.ctx, raw.strided(x))), x.T)


def test_printed_python_on_ggml_python():
    needs("ggml")
    code = nd.plan_pattern(PATTERNS[1], **FAST).to_python("f")
    assert "ggml_concat(" in code
    run_python(f"{THEIRS}\n{code}\nassert np.array_equal(computed(f(ctx, tensor(a))), a.transpose(3, 0, 2, 1))")


def test_only_plans_for_the_cpu_on_1_0_use_it():
    shape, axes = (64, 56, 64), (1, 2, 0)
    for version in ("1.0", "1.0.0", " v1.0", 1.0, 1):
        assert nd.plan(shape, axes, target="cpu", ggml=version) == nd.plan(shape, axes, **FAST)
    assert "concat" in ops(nd.plan(shape, axes, **FAST))
    for options in ({"target": "cpu"}, {"ggml": "1.0"}, FAST | {"ggml": "0.21"}, FAST | {"target": "cuda"}):
        assert "concat" not in ops(nd.plan(shape, axes, **options))
    assert "concat" not in ops(nd.plan((2, 64, 3, 32), (2, 1, 0, 3), "q8_0", **FAST))
    with pytest.raises(nd.GgmlNdError, match="a version of ggml"):
        nd.plan(shape, axes, ggml="latest")


def test_explain_mentions_it_where_it_pays(cli):
    for words, is_mentioned in [
        (["b c h w -> b h w c"], True),
        (["x[:, 1:].T", "--shape", "300,400"], True),
        (["b c h w -> b h w c", "--target", "cuda"], False),
        (["b c h w -> b h w c", "--native"], False),
        (["b t h d -> b h t d"], False),
    ]:
        assert ("--ggml 1.0" in cli("explain", *words)[1]) == is_mentioned
        if is_mentioned:
            status, output, _ = cli("explain", *words, "--target", "cpu", "--ggml", "1.0")
            assert status == 0 and "ggml_concat(" in output and "checked" in output and "--ggml" not in output


@pytest.mark.parametrize("version", ['"1.0"', "1.0"])
def test_in_ops_toml(cli, tmp_path, version):
    (tmp_path / "ops.toml").write_text(f'target = "cpu"\nggml = {version}\n[ops]\nlast = "b c h w -> b h w c"')
    assert cli("gen", tmp_path / "ops.toml", "-o", tmp_path / "ops.h")[0] == 0
    assert "ggml_concat(" in (tmp_path / "ops.h").read_text()


def test_a_stored_plan_must_say_what_it_needs():
    text = (TESTS / "fixtures" / "plan-v2-concat.json").read_text()
    for old, new, cause in [('"version": 2', '"version": 1', "only version 2"), ('"cpu"', '"any"', "needs the target")]:
        with pytest.raises(nd.GgmlNdError, match=cause):
            nd.Plan.from_json(text.replace(old, new))
