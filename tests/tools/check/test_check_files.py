"""check on files as ports have them: headers, classes, some lines of a long function, and several tensors."""

import pytest

HEADS = "b t (h d) -> b h t d"
HELPERS = """#pragma once
#include <vector>
#include "ggml.h"
#include "absent/platform.h"
#define PORT_INLINE static inline
PORT_INLINE ggml_tensor * reorder(ggml_context * ctx, ggml_tensor * x, int a, int b, int c, int d) {
    int from[4] = {a, b, c, d}, to[4] = {0};
    for (int i = 0; i < 4; i++) { to[from[i]] = i; }
    return ggml_cont(ctx, ggml_permute(ctx, x, to[0], to[1], to[2], to[3]));
}
PORT_INLINE std::vector<ggml_tensor *> pieces(ggml_context * ctx, ggml_tensor * x, int count) {
    std::vector<ggml_tensor *> all;
    const int64_t n = x->ne[0] / count;
    for (int i = 0; i < count; ++i) {
        all.push_back(ggml_view_3d(ctx, x, n, x->ne[1], x->ne[2], x->nb[1], x->nb[2], i * n * x->nb[0]));
    }
    return all;
}
"""
MODEL = """#include "helpers.h"
struct Params { int heads; int n_head() const { return heads; } };
struct Model {
    Params hp; ggml_context * ctx; ggml_tensor * token;
    ggml_tensor * build(ggml_tensor * inp, const Image & img) {
        const int rows = (img.ny - 1) / stride + 1, cols = (img.nx - 1) / stride + 1;
        const int count = rows * cols;
        auto * cur = ggml_mul_mat(ctx, weight, ggml_reshape_2d(ctx, inp, 3, count));
        const int64_t width = cur->ne[0], batch = cur->ne[2];
        cur = ggml_reshape_4d(ctx, cur, width / hp.n_head(), hp.n_head(), count, batch);  // 10
        cb(cur, "split", 0);
        LOG_DEBUG("%d heads", hp.n_head());
        cur = reorder(ctx, cur, 0, 2, 1, 3);
        cur = ggml_gelu(ctx, cur);
        cur = reorder(ctx, ggml_reshape_4d(ctx, cur, cur->ne[0], cols, rows, cur->ne[2]), 1, 2, 0, 3);  // 15
        cur = ggml_silu(ctx, cur);
        ggml_tensor * first = ggml_repeat_4d(ctx, token, token->ne[0], 1, cur->ne[2], 1);
        cur = ggml_concat(ctx, first, cur, 1);
        ggml_tensor * gate = ggml_sigmoid(ctx, cur);
        gate = ggml_transpose(ctx, gate);  // 20
        cur = ggml_transpose(ctx, cur);
        return ggml_mul(ctx, cur, gate);
    }
};
"""
QKV = """#include "helpers.h"
std::tuple<ggml_tensor *, ggml_tensor *, ggml_tensor *> split(ggml_context * ctx, ggml_tensor * x) {
    auto parts = pieces(ctx, x, 3);
    auto [q, k] = std::make_pair(parts[0], parts[1]);
    return {q, k, parts.back()};
}
"""
GRID = "b (h w) c -> b c h w"


@pytest.fixture(autouse=True)
def _helpers_beside_the_file(tmp_path):
    (tmp_path / "helpers.h").write_text(HELPERS)


def test_lines_with_helpers_getters_and_logging(check):
    status, text = check(MODEL, HEADS, "--lines", "10-13")
    assert status == 0 and "hp.heads was taken to be h" in text and "The input is cur" in text, text
    assert check(MODEL.replace("0, 2, 1, 3", "2, 0, 1, 3"), HEADS, "--lines", "10-13")[0] == 1
    status, text = check(MODEL, HEADS, "--lines", "10-14")
    assert status == 2 and "unknown call ggml_gelu" in text


def test_a_header_is_missed_only_if_the_code_needs_it(check, tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "helpers.h").rename(tmp_path / "include" / "helpers.h")
    status, text = check(MODEL, HEADS, "--lines", "10-13")
    assert status == 2 and "unknown call reorder" in text and "Not found: helpers.h" in text
    assert check(MODEL, "a b -> b a", "--lines", "21")[0] == 0
    assert check(MODEL, HEADS, "--lines", "10-13", "-I", tmp_path / "include")[0] == 0


@pytest.mark.slow
def test_sizes_defined_above_the_lines(check):
    status, text = check(MODEL, GRID, "--lines", "15")
    assert status == 0 and "rows was taken to be h" in text and "cols was taken to be w" in text, text
    assert check(MODEL.replace("img.nx", "img.ny"), GRID, "--lines", "15")[0] != 0
    assert check(MODEL.replace("(img.nx - 1) / stride + 1", "rows"), GRID, "--lines", "15")[0] != 0
    sizes = ["h=3", "w=4", "stride=2", "img.ny=6"]
    assert [check(MODEL, GRID, "--lines", "15", *sizes, f"img.nx={nx}")[0] for nx in (8, 9)] == [0, 1]


def test_a_helper_above_the_lines_is_not_judged(check):
    code = """ggml_tensor * earlier(ggml_context * ctx, ggml_tensor * x, bool fast = true) {
        return fast ? x : nullptr; }
    void build(ggml_context * ctx, ggml_tensor * inp) {
        auto cur = earlier(ctx, inp);
        cur = ggml_transpose(ctx, cur);
    }"""
    status, text = check(code, "a b -> b a", "--lines", "5")
    assert status == 0 and "fast" not in text, text


def test_an_ambiguous_input_lists_the_candidates(check):
    status, text = check(MODEL, "a b -> b a", "--lines", "20-21")
    assert status == 2 and "--input gate or --input cur" in text
    assert check(MODEL, "a b -> b a", "--lines", "20-21", "--input", "cur")[0] == 0


def test_several_inputs(check):
    shapes = ["--shape", "cls=C", "y=B,T,C", "--lines", "17-18"]
    status, text = check(MODEL, "torch.cat([cls.expand(B, 1, C), y], dim=1)", *shapes)
    assert status == 0 and "token for cls, cur for y" in text, text
    assert check(MODEL, "torch.cat([y, cls.expand(B, 1, C)], dim=1)", *shapes)[0] == 1


def test_a_tensor_that_lends_its_shape_is_no_result(check):
    code = "x = ggml_repeat(ctx, ggml_view_2d(ctx, x, N, 1, 0, 0), ggml_view_2d(ctx, x, N, B, x->nb[1], 0));"
    status, text = check(code, "x[:1].expand(B, N)", "--shape", "B,N", "--lines", "1")
    assert status == 0, text


def test_inputs_are_matched_in_the_order_of_the_lines(check):
    code = """void f(ggml_context * ctx, ggml_tensor * u, ggml_tensor * v) {
        const int64_t n = v->ne[0];
        u = ggml_cont(ctx, u); u = ggml_concat(ctx, u, ggml_view_1d(ctx, v, n, 0), 0);
    }"""
    status, text = check(code, "torch.cat([a, b])", "--shape", "a=M", "b=N", "--lines", "3")
    assert status == 0 and "u for a, v for b" in text, text


def test_tensors_of_one_shape_are_not_exchanged_silently(check):
    code = "ggml_tensor * f(ggml_context * ctx, ggml_tensor * u, ggml_tensor * v) { return ggml_concat(ctx, v, u, 0); }"
    shapes = ["--shape", "B,N", "B,N"]
    status, text = check(code, "torch.cat([a, b], -1)", *shapes)
    assert status == 2 and "--input v --input u" in text
    assert check(code, "torch.cat([a, b], -1)", *shapes, "--input", "v", "--input", "u")[0] == 0
    assert check(code, "torch.cat([u, v], -1)", *shapes)[0] == 1


@pytest.mark.parametrize(
    "spec", [["q, k, v = x.chunk(3, dim=-1)", "--shape", "B,T,3*C"], ["b t (n c) -> n b t c", "n=3"]], ids=range(2)
)
def test_several_results(check, spec):
    assert check(QKV, *spec)[0] == 0
    assert check(QKV.replace("{q, k,", "{k, q,"), *spec)[0] == 1


@pytest.mark.parametrize(
    ("call", "right", "wrong"),
    [
        ("ggml_pad(ctx, x, 1, p, 0, 0)", "F.pad(x, (0, 1, 0, p))", "F.pad(x, (1, 0, 0, p))"),
        ("ggml_pad_ext(ctx, x, 2, 1, 0, 0, 0, 0, 0, 0)", "F.pad(x, (2, 1))", "F.pad(x, (2, 1), mode='replicate')"),
        ("ggml_pad_reflect_1d(ctx, x, 2, 1)", "F.pad(x, (2, 1), 'reflect')", "F.pad(x, (2, 1), 'circular')"),
        ("ggml_concat(ctx, ggml_fill(ctx, x, 0.0f), x, 0)", "F.pad(x, (W, 0))", "F.pad(x, (0, W))"),
        ("ggml_roll(ctx, x, -s, -s, 0, 0)", "torch.roll(x, (-s, -s), (1, 2))", "torch.roll(x, (-s, -s), (0, 2))"),
        ("ggml_concat(ctx, x, x, 2)", "torch.stack([x, x]).flatten(0, 1)", "torch.stack([x, x], 1).flatten(0, 1)"),
    ],
    ids=range(6),
)
def test_pad_roll_and_concat(check, call, right, wrong):
    for status, spec in enumerate((right, wrong)):
        found, text = check(f"x = {call};", spec, "--shape", "C,H,W")
        assert found == status, text


def test_a_cast_may_not_lose_bits(check):
    code = "x = ggml_cast(ctx, ggml_pad(ctx, ggml_cast(ctx, x, GGML_TYPE_F32), 1, 0, 0, 0), GGML_TYPE_F16);"
    statuses = [
        check(code, "F.pad(x, (0, 1))", "--shape", "B,N", "--dtype", name)[0] for name in ("f16", "bf16", "f32")
    ]
    assert statuses == [0, 2, 2]


def test_a_spec_that_computes_is_refused(check):
    status, text = check("x = ggml_cont(ctx, x);", "x.softmax(-1)", "--shape", "B,N")
    assert status == 2 and "softmax is not supported by check" in text


PYTHON = """class Block:
    def forward(self, x):
        B, T, C = x.shape
        if T > 50:
            return x[:, :50].transpose(1, 2)
        return x.transpose(1, 2)
"""


def test_a_python_file_with_a_branch_as_the_spec(check, cli, tmp_path):
    (tmp_path / "model.py").write_text(PYTHON)
    spec, code = f"{tmp_path / 'model.py'}:Block.forward", "x = ggml_cont(ctx, ggml_transpose(ctx, x));"
    assert check(code, spec)[0] == 1
    assert check(code, f"{tmp_path / 'model.py'}:6", "--shape", "B,T,C")[0] == 0
    status, text = check(cli("explain", tmp_path / "model.py", "--function", "Block", "--format", "c")[1], spec)
    assert status == 0, text


def test_flags_and_a_keyword_that_is_no_size(check):
    code = """struct Options { bool wrap = false; };
    ggml_tensor * f(ggml_context * ctx, ggml_tensor * x, const Options * options, int dim) {
        return options->wrap ? x : ggml_concat(ctx, x, x, dim);
    }"""
    spec = ["torch.cat([x, x], dim=0)", "--shape", "B,N", "dim=1"]
    status, text = check(code, *spec)
    assert status == 0 and "options.wrap was taken to be 0, its default" in text, text
    assert check(code, *spec, "options.wrap=true")[0] == 1


def test_the_reading_that_holds_at_batch_1_is_shown(check):
    code = "x = ggml_cont(ctx, ggml_permute(ctx, ggml_reshape_4d(ctx, x, k0, k1, k2, x->ne[3]), 0, 2, 1, 3));"
    status, text = check(code, HEADS)
    assert status == 1 and "right only at batch 1" in text and "k2 was taken to be t." in text, text


@pytest.mark.parametrize(
    ("spec", "code", "mistakes"),
    [
        (
            ["F.pad(x, (0, (p - W % p) % p))", "--shape", "H,W"],
            "x = ggml_pad_ext(ctx, x, 0, (p - x->ne[0] % p) % p, 0, 0, 0, 0, 0, 0);",
            ["x = ggml_cont(ctx, x);", "x = ggml_pad(ctx, x, x->ne[0] % p, 0, 0, 0);"],
        ),
        (
            ["x.flatten()[:W]", "--shape", "(W+1)//2,2"],
            "x = ggml_view_1d(ctx, x, W, 0);",
            ["x = ggml_reshape_1d(ctx, x, 2 * x->ne[1]);"],
        ),
    ],
    ids=["pad", "crop"],
)
def test_a_spec_that_rounds_up_is_tried_where_it_does(check, spec, code, mistakes):
    assert check(code, *spec)[0] == 0
    assert {check(mistake, *spec)[0] for mistake in mistakes} == {1}
