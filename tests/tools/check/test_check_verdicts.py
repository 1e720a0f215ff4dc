"""Code that could draw a false verdict: C++'s own rules, branches on sizes, and names of unknown meaning."""

import pytest
from support import TESTS

NHWC = "b c h w -> b h w c"
HEADS = "b t (h d) -> b h t d"
WINDOWS = ["(b nh nw) p q c -> b (nh p) (nw q) c", "p=2", "q=2"]
GOOD, BAD = (f"ggml_cont(ctx, ggml_permute(ctx, x, {axes}))" for axes in ("1, 2, 0, 3", "2, 0, 1, 3"))
ARGS = "ggml_context * ctx, ggml_tensor * x"


def case(name):
    return (TESTS / "cases" / "check" / name).read_text()


def function(body, name="f", parameters=""):
    return f"ggml_tensor * {name}({ARGS}{parameters}) {{ {body} }}\n"


SPLIT = function(
    "x = ggml_reshape_4d(ctx, x, SIZE, x->ne[0] / SIZE, x->ne[1], x->ne[2]);"
    "return ggml_cont(ctx, ggml_permute(ctx, x, 0, 2, 1, 3));"
)


@pytest.mark.parametrize(
    "name", ["auto_ref", "big_branch", "if0_helper", "macro_redef", "overload_helper", "returns_null"]
)
def test_wrong_files(check, name):
    status, text = check(case(f"{name}.cpp"), NHWC)
    assert status == 1, text


@pytest.mark.parametrize(("name", "wanted"), [("qualified.hpp", "Wan::f"), ("static_macro.hpp", "f")])
def test_right_files(check, name, wanted):
    assert check(case(name), "b c h w -> b h c w", "--function", wanted)[0] == 0


G, B = function("return GOOD;", "g"), function("return BAD;", "g")
F = function("return g(ctx, x);")
EITHER_WAY = [
    f"namespace a {{ {G} {F} }} namespace b {{ {B} }}",
    f"{B} namespace a {{ {G} {F} }}",
    f"namespace a {{ {B} }} {G} namespace a {{ {function('return ::g(ctx, x);')} }}",
    f"{G} namespace a {{ {F} {B} }}",
    f"namespace a {{ {G} }} namespace b {{ {B} }} using namespace a; {F}",
    f"namespace a {{ {G} }} namespace b {{ {B} }} namespace c = a; {function('return c::g(ctx, x);')}",
    f"{B} struct Base {{ {G} }}; struct Model : Base {{ {F} }};",
    f"{B} struct Model {{ {F} {G} }};",
    function("return GOOD;", "g", ", int") + function("return BAD;", "g", ", float") + function("return g(ctx, x, 1);"),
    f"ggml_tensor * g({ARGS}, bool fast = true); {F} {function('return fast ? GOOD : BAD;', 'g', ', bool fast')}",
    f"template <int N> {function('return N == 2 ? GOOD : BAD;', 'g')} {function('return g<2>(ctx, x);')}",
    "namespace a { const int K = 1; } namespace b { const int K = 2; }" + function("return a::K == 1 ? GOOD : BAD;"),
    "enum { A = 2, B, C }; enum class E { B };" + function("return C - B + A == 3 ? GOOD : BAD;"),
    "#define PICK(a, b) a\n#define TWO 1+1\n" + function("return TWO * 2 == 3 ? PICK(GOOD, BAD) : BAD;"),
    function("unsigned n = 1; return n - 2 > 0 ? GOOD : BAD;"),
    function("return -1 < x->nb[0] ? BAD : GOOD;"),
    function("float half = 1; half /= 2; return half * 2 == 1 ? GOOD : BAD;"),
    function("typedef uint8_t byte; byte n = 257; return n == 1 ? GOOD : BAD;"),
    function("int k = 0; if (int k = 1; k) { return GOOD; } return BAD;"),
    function("int k = 0; if (k = 1; k) { } return k ? GOOD : BAD;"),
    function("int k = 1; { int k = 0; } return k ? GOOD : BAD;"),
    function("auto y = GOOD; auto z = y; z = BAD; return y;"),
    function("ggml_tensor * y = BAD; ggml_tensor ** z = &y; *z = GOOD; return y;"),
    function("int a[2] = {0, 0}; auto b = a; b[1] = 1; return a[1] ? GOOD : BAD;"),
    function("std::vector<int> a = {0, 1}; auto b = a; b[1] = 0; return a[1] ? GOOD : BAD;"),
    function("int k = 1; auto g = [=] { return k; }; k = 0; return g() ? GOOD : BAD;"),
    function("int k = 0; auto cb = [&](ggml_tensor *) { k = 1; }; cb(x); return k ? GOOD : BAD;"),
    function('int k = 0; printf("%d", k++); return k ? GOOD : BAD;').replace('printf("%d", k++)', "(void) k++"),
    function("int k = 0; switch (2) { case 2: k++; case 3: k++; break; default: k = 0; } return k == 2 ? GOOD : BAD;"),
    function("int k = 0; for (int i : {1, 2, 3}) { if (i == 2) continue; k += i; } return k == 4 ? GOOD : BAD;"),
    function("int a = 1, b = 2, c = 3; return (a < b ? a : c > (b)) ? GOOD : BAD;"),
    "struct P { int a = 1, b; }; " + function("P p = {.b = 2}; auto [a, b] = p; return a < b ? GOOD : BAD;"),
]


@pytest.mark.slow
@pytest.mark.parametrize("code", EITHER_WAY, ids=range(len(EITHER_WAY)))
def test_the_verdict_follows_cpp(check, code):
    for status, (good, bad) in enumerate([(GOOD, BAD), (BAD, GOOD)]):
        found, text = check(code.replace("GOOD", good).replace("BAD", bad), NHWC, "--function", "f")
        assert found == status, text


SET_K = "int k = 0; int bump(int & n) { return ++n; } void log_step() { k = 1; }"
NOT_RIGHT = {
    "ggml_log": function("auto y = GOOD; return ggml_log(ctx, y);"),
    "in place": function("auto y = GOOD; ggml_build_forward_expand(gf, ggml_scale_inplace(ctx, y, 2)); return y;"),
    "log_softmax": "x = GOOD; x = log_softmax(ctx, x);",
    "apply_log": function("auto y = GOOD; apply_log(ctx, &y); return y;"),
    "to_log_space": function("auto y = GOOD; to_log_space(y); return y;"),
    "logger writes": SET_K + function("log_step(); return k ? BAD : GOOD;"),
    "logged helper": SET_K + function('int n = 0; LOG_INFO("%d", bump(n)); return n ? BAD : GOOD;'),
    "logged unknown": function("int n = 0; std::cout << change(n); return n ? BAD : GOOD;"),
    "logged abort": function('auto y = GOOD; cb(ggml_reshape_1d(ctx, y, 3), "y"); return y;'),
    "naming writes": function('int n = 0; ggml_format_name(x, "%d", n++); return n ? BAD : GOOD;'),
    "context writes": function("int n = 0; x = ggml_cont((n++, ctx), x); return n ? BAD : GOOD;"),
    "returns 0": function("auto y = GOOD; return 0;"),
    "returns {}": function("auto y = GOOD; return {};"),
    "out is other": f"void f({ARGS}, ggml_tensor *& out) {{ out = BAD; auto y = GOOD; }}",
    "out is input": f"void f({ARGS}, ggml_tensor ** out) {{ auto y = GOOD; *out = x; }}",
    "out is unset": f"void f({ARGS}, ggml_tensor ** out) {{ auto y = GOOD; }}",
    "replaced": "y = GOOD; y = x;",
    "half an assertion": function("GGML_ASSERT(other > 0 && x->ne[0] == 3); return GOOD;"),
    "destructor": "int k = 0; struct G { ~G() { k = 1; } };" + function("{ G g; } return k ? BAD : GOOD;"),
    "enum's type": "enum E : uint8_t { A };" + function("E e = (E) 256; return e ? GOOD : BAD;"),
    "ggml's macro": function("\n#if GGML_MAX_DIMS == 4\nreturn BAD;\n#endif\nreturn GOOD;"),
    "rounding": "x = GOOD; x = ggml_reshape_4d(ctx, x, c, (int) (1.0 / w * w * w), h, b);",
}
REFUSED = ["ggml_log", "in place", "log_softmax", "logged unknown", "naming writes", "out is unset", "destructor"]
REFUSED += ["apply_log", "to_log_space"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NOT_RIGHT)
def test_a_right_tensor_on_the_way_is_not_enough(check, name):
    status, text = check(NOT_RIGHT[name].replace("GOOD", GOOD).replace("BAD", BAD), NHWC)
    assert status == (2 if name in REFUSED else 1), text


@pytest.mark.parametrize(
    "code",
    [
        f"void f({ARGS}, ggml_tensor ** out) {{ *out = {GOOD}; auto unused = {BAD}; }}",
        f"void f(ggml_context * ctx, ggml_tensor *& x) {{ x = {GOOD}; }}",
        f"z = {GOOD}; y = z; y = x;",
        f'x = {GOOD}; cb(ggml_transpose(ctx, x), ("x" + std::to_string(il)).c_str(), il);',
    ],
    ids=range(4),
)
def test_the_result_is_what_the_code_leaves(check, code):
    status, text = check(code, NHWC)
    assert status == 0, text


@pytest.mark.slow
@pytest.mark.parametrize(
    "test",
    [
        "x->ne[0] == 12345",
        "x->ne[0] % 97 == 13",
        "x->ne[0] == x->ne[1]",
        "x->ne[1] == 17 && x->ne[2] == 29",
        "ggml_nelements(x) > 1000000",
        "std::min<int64_t>(x->ne[2], 64) != x->ne[2]",
        "x->ne[0] / 100",
        "(x->ne[1] & 63) == 0",
        "(uint8_t) x->ne[0] != x->ne[0]",
        "ggml_n_dims(x) < 4",
    ],
)
def test_a_branch_on_a_size_is_tried_both_ways(check, test):
    assert check(function(f"if ({test}) return {BAD}; return {GOOD};"), NHWC)[0] == 1
    assert check(function(f"if ({test}) return {GOOD}; return {GOOD};"), NHWC)[0] == 0


@pytest.mark.parametrize("test", ["x->ne[0] < 0", "x->nb[1] % x->ne[0]", "x->ne[0] > 5 && x->ne[0] < 3"])
def test_a_branch_that_no_size_takes_is_no_obstacle(check, test):
    assert check(function(f"if ({test}) return {BAD}; return {GOOD};"), NHWC)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"if (x->ne[0] > 4000000000) return {BAD};", "only above 8,388,608 elements"),
        (f"if (sqrt(x->ne[0]) == 777) return {BAD};", "no sizes were found"),
        (f"for (int i = 0; i < x->ne[0]; i++) if (i == 9000) return {BAD};", "any number of times"),
        (f"if (mode == 2) return {BAD};", "only chooses a branch"),
        (f"static int calls = 0; if (calls++) return {BAD};", "static variable"),
    ],
)
def test_a_branch_that_cannot_be_tried_withholds_the_verdict(check, body, reason):
    status, text = check(function(f"{body} return {GOOD};"), NHWC)
    assert status == 2 and reason in text, text


def test_an_assertion_is_tried_too(check):
    status, text = check(function(f"GGML_ASSERT(x->ne[0] != 77 && other != nullptr); return {GOOD};"), NHWC)
    assert status == 1 and "w=77" in text


def test_names_must_vary_independently(check):
    wrong = case("batch_stride.cpp")
    assert check(wrong, *WINDOWS)[0] == 1
    status, text = check(wrong.replace("c*w*window*4", "c*w*h*4"), *WINDOWS)
    assert status == 0 and "h was taken to be nh*2" in text
    tied = "x = ggml_cont(ctx, ggml_permute(ctx, ggml_reshape_4d(ctx, x, x->ne[0] / n_kv, n_q, t, b), 0, 2, 1, 3));"
    status, text = check(tied, HEADS)
    assert status == 2 and "needs n_kv and n_q to be equal" in text
    assert check(tied, HEADS, "n_kv=h", "n_q=h")[0] == 0
    patches = "x = ggml_cont(ctx, ggml_permute(ctx, ggml_reshape_4d(ctx, x, pw, w, ph, h), 0, 2, 1, 3));"
    assert check(patches, "(h p) (w q) -> h w p q", "p=2", "q=2")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["head_channels", "n_head", "height", "width", "dim", "batch", "zzz"])
def test_spelling_is_no_evidence(check, name):
    code = SPLIT.replace("SIZE", name).replace("* x)", f"* x, int {name})")
    status, text = check(code, HEADS)
    assert status == 0 and f"{name} was taken to be d" in text
    assert check(code.replace("0, 2, 1, 3", "1, 2, 0, 3"), HEADS)[0] == 1


def test_a_name_of_the_specs_may_mean_more_in_the_code(check):
    code = "x = ggml_cont(ctx, ggml_transpose(ctx, ggml_reshape_2d(ctx, x, p, h / p)));"
    status, text = check(code, "(h p) -> p h")
    assert status == 2 and "h=h*p" in text
    assert check(code, "(h p) -> p h", "h=h*p")[0] == 0


def test_a_tensor_on_the_way_may_be_larger_than_input_and_result(check):
    code = """x = ggml_repeat_4d(ctx, ggml_reshape_3d(ctx, x, C, 1, N), C, factor, N, 1);
    x = ggml_view_2d(ctx, ggml_reshape_2d(ctx, x, C, factor * N), C, T, x->nb[1], 0);"""
    status, text = check(code, "x.repeat_interleave(s, 0)[:T]", "--shape", "N,C")
    assert status == 0 and "factor was taken to be s" in text, text


def test_a_named_constant_is_no_mistake(check):
    code = "constexpr int WIDTH = 64;" + SPLIT.replace("SIZE", "WIDTH")
    status, text = check(code, HEADS)
    assert status == 2 and "is right at d=64" in text, text
    assert check(code, HEADS, "d=64")[0] == 0
    assert check(code.replace("0, 2, 1, 3", "1, 2, 0, 3"), HEADS)[0] == 1


def test_one_size_where_the_spec_has_two(check):
    code = "x = ggml_reshape_4d(ctx, x, n, x->ne[0] / n, n, x->ne[1] / n);"
    status, text = check(code + "x = ggml_cont(ctx, ggml_permute(ctx, x, 0, 2, 1, 3));", "(h p) (w q) -> h w p q")
    assert status == 1 and "right only when p = q" in text, text


def test_a_guess_at_the_inputs_shape_is_no_evidence(check):
    code, spec = SPLIT.replace("SIZE", "D"), "x.view(B, T, H, D).transpose(1, 2)"
    status, text = check(code, spec)
    assert status == 0 and "taken to have shape (B, T, D*H)" in text, text
    assert check(code, spec, "--shape", "B,T,H,D")[0] == 1
    assert check(code.replace("0, 2, 1, 3", "1, 2, 0, 3"), spec)[0] == 1


def test_an_assertion_against_a_factor_of_1(check):
    code = SPLIT.replace("SIZE", "d").replace("{", "{ GGML_ASSERT(TEST);")
    status, text = check(code.replace("TEST", "d > 1"), HEADS)
    assert status == 0 and "asserts against a factor of 1" in text and "d=1" in text, text
    assert [check(code.replace("TEST", test), HEADS)[0] for test in ("d > 2", "x->ne[2] > 1")] == [1, 1]


@pytest.mark.slow
def test_many_unknown_names(check):
    names = [f"size{index}" for index in range(100)]
    status, text = check(f"x = ggml_reshape_1d(ctx, x, {' + '.join(names)});", HEADS)
    assert status == 2 and "cannot tell what the code means by size0" in text
    idle = "".join(f"int twice_{name} = 2 * {name};" for name in names)
    assert [check(f"{idle} x = {call};", NHWC)[0] for call in (GOOD, BAD)] == [0, 1]


def test_a_given_size_beats_a_members_default(check):
    code = "struct A { int k = 3; " + function("return ggml_transpose(ctx, ggml_reshape_2d(ctx, x, k, 12 / k));") + "};"
    assert check(code, "(a b) -> b a", "a=3", "b=4")[0] == 1
    assert check(code, "(a b) -> b a", "a=3", "b=4", "k=4")[0] == 0
    status, text = check(code.replace("int k = 3;", "int k = 3; A(int n) : k(n) {}"), "(a b) -> b a", "a=3", "b=4")
    assert status == 0 and "k was taken to be 4" in text


def test_a_stated_cause_was_tested(check):
    status, text = check("x = ggml_reshape_4d(ctx, x, w, h, c, b);", "c (b h w) -> b c h w")
    assert status == 1 and "Likely cause" not in text and "right only at batch 1 (b = 1), or when c = 1." in text


def test_macros_that_nothing_defines(check):
    code = function(f"\n#ifdef FAST\nreturn {BAD};\n#endif\nreturn {GOOD};")
    status, text = check(code, NHWC)
    assert status == 0 and "FAST was taken to be undefined" in text
    assert check(code, NHWC, "-DFAST")[0] == 1
    assert [check(f'#include "config.h"\n{code}', NHWC, *flags)[0] for flags in ([], ["-U", "FAST"])] == [2, 0]


def test_a_slice_is_taken_to_lie_inside(check):
    code = "x = ggml_cont(ctx, ggml_view_2d(ctx, x, COUNT, x->ne[1], x->nb[1], 0));"
    spec = ["x[:, :8]", "--shape", "B,N"]
    status, text = check(code.replace("COUNT", "8"), *spec)
    assert status == 0 and "Beyond that it aborts" in text
    status, text = check(code.replace("COUNT", "N < 8 ? N : 8"), *spec)
    assert status == 0 and "Beyond" not in text
    assert check(code.replace("COUNT", "x->ne[0] < 8 ? x->ne[0] - 1 : 8"), *spec)[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        ["x.view(-1, H // ws, W // ws, ws, ws, C).permute(0, 1, 3, 2, 4, 5).reshape(-1, H, W, C)"],
        [
            "B = int(x.shape[0] / (H * W / ws / ws))\n"
            "x.view(B, H // ws, W // ws, ws, ws, -1).permute(0, 1, 3, 2, 4, 5).reshape(B, H, W, -1)"
        ],
        ["x[:, (N-5)//2:]", "--shape", "B,N"],
        ["x[:, k]", "--shape", "B,N"],
        ["x.narrow(1, -k, k)", "--shape", "B,N"],
        ["x[:, a:b].permute(1, 2, 0)", "--shape", "A,B,C"],
        ["x[:, -8:, ::k]", "--shape", "B,N,C"],
        ["x.chunk(2, 1)[0]", "--shape", "B,N"],
        ["x.expand(k, N)", "--shape", "B,N"],
        ["c (t pt) (h ph) (w pw) -> (t h w) (c pt ph pw)"],
        ["torch.cat([x[:, 0::2], x[:, 1::2]], dim=1)", "--shape", "B,N"],
        ["torch.roll(x, -s, 1)", "--shape", "B,N,C"],
        ["F.pad(x, (1, 2, 0, k))", "--shape", "C,H,W"],
    ],
    ids=range(13),
)
def test_what_explain_prints_is_right(cli, check, spec):
    status, code, errors = cli("explain", *spec, "--format", "c")
    assert status == 0, errors
    status, text = check(code, *spec)
    assert status == 0 and "Beyond" not in text, code + text
