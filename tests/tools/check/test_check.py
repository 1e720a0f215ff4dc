import copy
import random

import numpy as np
import pytest
from support import each_case, numbered

HEADS = "b t (h d) -> b h t d"
UNSHUFFLE = "b c (h p) (w q) -> b (c p q) h w"
SNIPPET = "x = ggml_cont(ctx, ggml_permute(ctx, ggml_reshape_4d(ctx, x, d, h, t, b), 0, 2, 1, 3));"
SPLIT_HEADS = """
static struct ggml_tensor * split_heads(struct ggml_context * ctx, struct ggml_tensor * x, int h) {
    const int64_t t = x->ne[1], b = x->ne[2];  // ggml_roll(x) in a comment is no call
    x = ggml_reshape_4d(ctx, x, x->ne[0] / h, h, t, b);
    return ggml_cont(ctx, ggml_permute(ctx, x, 0, 2, 1, 3));
}
"""


def as_c(steps):
    calls = {"reshape": "ggml_reshape_4d", "permute": "ggml_permute", "cont": "ggml_cont"}
    lines = [
        f"x = {calls[s['op']]}({', '.join(map(str, ['ctx', 'x', *s.get('ne', s.get('axes', []))]))});" for s in steps
    ]
    return "ggml_tensor * port(ggml_context * ctx, ggml_tensor * x) {\n" + "\n".join(lines) + "\nreturn x;\n}\n"


def spec_of(case):
    return [case["pattern"], *(f"{name}={size}" for name, size in case["sizes"].items())]


@pytest.mark.slow
@each_case("ports")
def test_real_ports_pass(check, case):
    status, text = check(as_c(case["steps"]), *spec_of(case))
    assert status == 0, text
    assert ("surplus" in text) == (case["copies"] > case["min_copies"])
    if "surplus" in text:
        assert f"It makes {case['copies']} copies, and the fewest possible is {case['min_copies']}" in text
        assert check(text[text.index("//") :], *spec_of(case))[0] == 0


def in_numpy(steps, ne):
    """None where ggml would abort."""
    x = numbered(ne[::-1], "u4")
    for step in steps:
        if step["op"] == "reshape":
            if not x.flags.c_contiguous or np.prod(step["ne"]) != x.size:
                return None
            x = x.reshape(step["ne"][::-1])
        elif step["op"] == "permute":
            x = np.moveaxis(x.T, range(4), step["axes"]).T
        else:
            x = np.ascontiguousarray(x)
    return x


@pytest.mark.slow
@each_case("ports", lambda case: np.prod(case["shape"]) < 3e6)
def test_every_mutation_that_changes_the_values_fails(check, case):
    rng, right = random.Random(case["name"]), in_numpy(case["steps"], case["in_ne"])
    for _ in range(6):
        steps = copy.deepcopy(case["steps"])
        step = rng.choice(steps)
        if rng.random() < 0.25 or step["op"] == "cont":
            steps.remove(step)
        else:
            rng.shuffle(step.get("ne") or step["axes"])
        values = in_numpy(steps, case["in_ne"])
        status, text = check(as_c(steps), *spec_of(case))
        if values is None or not np.array_equal(values.ravel(), right.ravel()):
            assert status == 1, (steps, text)
        elif values.shape == right.shape:
            assert status == 0, (steps, text)
        else:
            assert status == 0 or "in the right order" in text, (steps, text)


@pytest.mark.parametrize(
    "code",
    [
        SPLIT_HEADS,
        "\ufeff" + SPLIT_HEADS.replace("\n", "\r\n"),
        SPLIT_HEADS.replace("struct ", "")
        .replace("static", "__STATIC_INLINE__")
        .replace(" h,", " n_head,")
        .replace(" h)", " n_head)"),
        f"#pragma once\n#include <ggml.h>\nnamespace a {{ struct B {{ {SPLIT_HEADS} }}; }}\nint main() {{ return 0; }}",
        "cur = ggml_cont(ctx0, ggml_permute(ctx0, ggml_reshape_4d(ctx0, cur, d, hp.n_head, n_tok, b), 0, 2, 1, 3))",
        """auto * v = ggml_view_4d(m.ctx, in, d, t, h, b, in->nb[1], d * sizeof(float), in->nb[2], 0); /* view */
           ggml_tensor * out = ggml_cont_4d(ctx.get(), v, d, t, h, static_cast<int64_t>(b));
           ggml_set_name(out, "out");""",
        """#define AXIS (3 - 1)
           static ggml_tensor * moved(ggml_context * c, ggml_tensor * a) { return ggml_permute(c, a, 0, AXIS, 1, 3); }
           ggml_tensor * Model::heads(ggml_context * c, ggml_tensor * a, int h, bool fast = true) const {
               int64_t d = a->ne[0]; d /= h;
               if (!fast) { return a; } else { a = moved(c, ggml_reshape_4d(c, a, d, h, a->ne[1], a->ne[2])); }
               return ggml_is_contiguous(a) ? a : ggml_cont(c, a);
           }""",
        SPLIT_HEADS.replace(" ", "\N{NO-BREAK SPACE}"),
    ],
    ids=range(8),
)
def test_c_as_people_save_it(check, code):
    status, text = check(code, HEADS)
    assert status == 0, text
    assert "1 copy, the fewest possible" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        [UNSHUFFLE],
        [UNSHUFFLE, "p=2", "q=2"],
        ["x.view(B, H // ws, ws, W // ws, ws, C).permute(0, 1, 3, 2, 4, 5).reshape(-1, ws, ws, C)"],
        ["x[:, 1:, None].expand(-1, -1, 3, -1).transpose(1, 3)", "--shape", "B,T,C"],
        ["--shape", "2,3,5,7,4", "--axes", "1,3,0,4,2"],
    ],
)
@pytest.mark.parametrize("native", [[], ["--native"]])
def test_our_own_code_passes(cli, check, spec, native):
    status, text = check(cli("explain", *spec, *native, "--format", "c")[1], *spec)
    assert status == 0, text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "spec", "expected"),
    [
        (
            "x = ggml_cont(ctx, ggml_permute(ctx, x, 0, 2, 3, 1));",
            ["b c h w -> b h w c"],
            ["It performs   b c h w -> c h b w", "PyTorch's axes", "needs (1, 2, 0, 3), not (0, 2, 3, 1)"],
        ),
        (
            "x = ggml_reshape_4d(ctx, x, 2, w, 2, h); x = ggml_cont(ctx, ggml_permute(ctx, x, 3, 0, 2, 1));",
            ["(h p) (w q) -> (p q) h w", "p=2", "q=2"],
            ["It performs   (h p) (w q) -> (q p) h w", "swaps the axes p and q, which have the same size"],
        ),
        (SPLIT_HEADS.replace("h, t, b)", "h, t * b, 1)"), [HEADS], ["-> h b t d", "right only at batch 1"]),
        (SPLIT_HEADS.replace("h, t, b)", "h, t, 1)"), [HEADS], ["would abort", "line 4", "right only at batch 1"]),
        (
            "x = ggml_cont(ctx, ggml_transpose(ctx, ggml_reshape_3d(ctx, x, h, w, c)));",
            ["c h w -> c w h"],
            ["right only when h = w, as on a square grid"],
        ),
        (
            "x = ggml_transpose(ctx, x);\nx = ggml_reshape_1d(ctx, x, a * b);",
            ["a b -> (b a)"],
            ["line 2: ggml_reshape of a non-contiguous tensor"],
        ),
        (
            SPLIT_HEADS.replace("int h)", "int n_head)").replace("x->ne[0] / h, h,", "n_head, x->ne[0] / n_head,"),
            [HEADS, "n_head=h"],
            ["values differ"],
        ),
        (
            "x = ggml_cont(ctx, ggml_permute(ctx, ggml_reshape_4d(ctx, x, C, H, W, B), 2, 0, 1, 3));",
            ["B (H W) C -> B C H W"],
            ["in the right order", "right only when H = W"],
        ),
        (
            "x = ggml_cont(ctx, ggml_permute(ctx, x, 2, 0, 1, 3));",
            ["b c h w -> b h w c"],
            ["where each dim comes from"],
        ),
        ("x = ggml_cont(ctx, b == 1 ? x : ggml_transpose(ctx, x));", ["b n c -> b c n"], ["at b=1"]),
        ("x = ggml_view_1d(ctx, x, a * b, 4);", ["a b -> (a b)"], ["reaches outside"]),
    ],
)
def test_wrong_code_gets_its_cause(check, code, spec, expected):
    status, text = check(code, *spec)
    assert status == 1, text
    assert all(part in text for part in expected), text


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (
            SPLIT_HEADS.replace("    return", "    x = ggml_scale(ctx, x, 2);\n    return"),
            "line 5: unknown call ggml_scale",
        ),
        (SPLIT_HEADS.replace("    return", "    mend(x);\n    return"), "line 5: unknown call mend"),
        (SPLIT_HEADS.replace("    return", "    for (;;) {}\n    return"), "line 5: this code runs too long"),
        (SPLIT_HEADS.replace("t, b);", "t, b;"), "line 4"),
        (SPLIT_HEADS.replace("1, 3)", "1)"), "4 more arguments"),
        (SPLIT_HEADS + SPLIT_HEADS.replace("split_heads", "other"), "--function: split_heads, other"),
        ("a = ggml_cont(ctx, a); b = ggml_cont(ctx, b);", "second input"),
        ("if (b == 99) { x = ggml_neg(ctx, x); }" + SNIPPET, "unknown call ggml_neg"),
        ("x = fast ? x : ggml_cont(ctx, x);", "fast=0 or fast=1"),
        ("x = ggml_reshape_1d(ctx, x, img.nx - 7);", "cannot tell what the code means by img.nx"),
        ("#if 1\n" + SNIPPET, "line 1: unterminated"),
        ("x = ggml_reshape_1d(ctx, x, x->ne[]);", "expected one index"),
        ("int main() {}", "no call of ggml_reshape"),
        ("x = " + "ggml_cont(ctx, " * 500 + "x" + ")" * 500, "at most 200 deep"),
        ("T * f(C * c, T * x) { return f(c, ggml_cont(c, x)); }", "too deep"),
        ("// padding\n" * 200_000, "at most 2,000,000"),
    ],
    ids=range(16),
)
def test_what_cannot_be_read_is_named(check, code, cause):
    status, text = check(code, HEADS)
    assert status == 2 and cause in text, text


def test_choosing_a_function_and_naming_its_sizes(check):
    code = SPLIT_HEADS.replace(" h,", " n_head,").replace(" h)", " n_head)")
    code += code.replace("split_heads", "wrong").replace("0, 2, 1, 3", "1, 0, 2, 3")
    assert "n_head was taken to be h" in check(code, HEADS, "--function", "split_heads")[1]
    assert check(code, HEADS, "h=4", "n_head=4", "--function", "split_heads")[0] == 0
    assert check(code, HEADS, "h=4", "n_head=2", "--function", "split_heads")[0] == 1
    for meaning, status in (("n_head=12", 0), ("n_head=h", 0), ("n_head=d", 1), ("n_head=z", 2)):
        assert check(code, HEADS, meaning, "--function", "split_heads")[0] == status
    assert check(code, HEADS, "--function", "wrong")[0] == 1
    assert check(code, HEADS, "--function", "absent")[0] == 2


def test_methods_and_their_members(check):
    method = "T * forward(C * c, T * x) { T * y = ggml_cont(c, ggml_transpose(c, ggml_reshape_2d(c, x, k, 12 / k)));"
    method += 'ggml_set_name(x, "in"); }'
    code = f"struct A {{ int k = 3; {method} }}; struct B {{ int k = 4; {method} }};"
    assert "A::forward, B::forward" in check(code, "a b -> b a")[1]
    assert [check(code, "(a b) -> b a", "a=4", "b=3", "--function", f"{name}::forward")[0] for name in "AB"] == [0, 1]
