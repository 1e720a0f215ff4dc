"""gen's keys for functions that replace hand-written ones, and the shortcuts for sizes of 1."""

import ctypes
import itertools
import re
from dataclasses import replace

import einops
import pytest
from compiled_c import STRICT, RawGgml, compile_functions, ggml_flags, stored
from ggml_python import THEIRS
from support import TESTS, assert_same_bytes, needs, numbered, run, run_python, tool

import ggml_nd as nd
from ggml_nd.planner.shortcuts import shortcuts
from ggml_nd.runtime.graph import upstream
from ggml_nd.tools.oracles import comparison

VIDEO = "(b c) (t pt) (h ph) (w pw) -> b (t h w) (c pt ph pw)"
CALLERS = """
#include "ops.h"
#define CALLER(name, call) extern "C" ggml_tensor * name(ggml_context * ctx, ggml_tensor * x) { return call; }
CALLER(first, port::dit::to_image(ctx, x, 3, 5, 2))
CALLER(last, port::dit::to_image(ctx, x, 3, 5, 2, false))
CALLER(ones, port::dit::to_image(ctx, x, 5, 3, 1, false))
CALLER(video, port::dit::to_tokens(ctx, x, 1, 2))
CALLER(batch, port::dit::to_tokens(ctx, x, 2, 2, 3))
CALLER(heads, port::dit::to_tokens(ctx, x, 4))
CALLER(global_heads, ::to_tokens(ctx, x, 3, 4))
"""


def generated(cli, folder, text):
    (folder / "ops.toml").write_text(text)
    status, _, errors = cli("gen", folder / "ops.toml", "-o", folder / "ops.h")
    assert status == 0, errors
    return (folder / "ops.h").read_text()


def copies_made(raw, y):
    name = raw.lib.function("ggml_op_desc", ctypes.c_char_p, ctypes.c_void_p)
    return sum(name(tensor) in (b"CONT", b"CONCAT") for tensor in upstream([y]))


def test_the_stored_format_gives_functions_for_callers_in_cpp(cli, tmp_path):
    generated(cli, tmp_path, (TESTS / "fixtures" / "ops-v2.toml").read_text())
    (tmp_path / "callers.cpp").write_text(CALLERS)
    command = [tool("c++"), "-std=c++11", *STRICT, "-shared", "-fPIC", tmp_path / "callers.cpp", *ggml_flags()]
    run([*command, "-o", tmp_path / "callers.so"])
    callers, tokens, frames = ctypes.CDLL(str(tmp_path / "callers.so")), numbered((2, 15, 12)), numbered((6, 4, 6, 10))
    with RawGgml() as raw:
        for name, x, pattern, sizes in [
            ("first", tokens, "b (h w) (c p q) -> b c (h p) (w q)", {"h": 3, "p": 2, "q": 2}),
            ("last", tokens, "b (h w) (p q c) -> b c (h p) (w q)", {"h": 3, "p": 2, "q": 2}),
            ("ones", tokens, "b (h w) c -> b c h w", {"h": 5}),
            ("video", frames, VIDEO, {"b": 1, "pt": 1, "ph": 2, "pw": 2}),
            ("batch", frames, VIDEO, {"b": 3, "pt": 2, "ph": 2, "pw": 2}),
            ("heads", tokens, "b t (n d) -> b n d t", {"n": 4}),
            ("global_heads", tokens, "b t (n d) -> b n t d", {"n": 4}),
        ]:
            y = raw.call(ctypes.cast(getattr(callers, name), ctypes.c_void_p).value, [raw.tensor(x)])
            assert_same_bytes(raw.compute(y), stored(einops.rearrange(x, pattern, **sizes)))


def test_version_1_keeps_its_parameters(cli, tmp_path):
    header = generated(cli, tmp_path, (TESTS / "fixtures" / "ops-v1.toml").read_text())
    heads = re.findall(r"(\w+)\(\s*struct ggml_context \* ctx, struct ggml_tensor \* x(.*?)\) \{", header)
    assert {name: rest for name, rest in heads if rest} == {"window_partition": ", int64_t ws"} and len(heads) == 5


UNPATCHIFY = 'pattern = "b (h w) (c p q) -> b c (h p) (w q)"'
WINDOWS = 'pattern = "b (h p) (w q) c -> (b h w) p q c"'
PASTED = 'code = "x.view(B, H // p, p, W // p, p, C).permute(0, 1, 3, 2, 4, 5).reshape(-1, p, p, C)"'
# The entry, the input's shape, and the one set of arguments that fits it.
ASSERTED = [
    (f'{UNPATCHIFY}\nsizes = {{ q = "p" }}\nparams = ["w", "c", "b", "p", "h", "q"]', (2, 15, 12), [5, 3, 2, 2, 3, 2]),
    (f'{UNPATCHIFY}\nsizes = {{ q = "2*k", p = "k", k = 1 }}\nparams = "h, w, c, p"', (2, 15, 12), [3, 5, 6, 1]),
    (f'{WINDOWS}\nshape = "B,H,W,C"\nsizes = {{ w = "h" }}\nparams = ["p", "h", "q", "C"]', (2, 6, 9, 5), [2, 3, 3, 5]),
    (f'{PASTED}\nshape = "B,H,W,C"\nparams = ["W", "H", "p"]', (2, 6, 9, 5), [9, 6, 3]),
    ('axes = [1, 0]\nshape = ["m", "n"]\nsizes = { n = "m + 1" }\nparams = ["n"]', (3, 4), [4]),
]


def test_each_parameter_is_asserted(cli, tmp_path):
    header = generated(cli, tmp_path, "\n".join(f"[ops.f{k}]\n{entry[0]}" for k, entry in enumerate(ASSERTED)))
    code = "#undef GGML_ASSERT\n#define GGML_ASSERT(x) if (!(x)) return NULL\n" + header
    functions = compile_functions(tmp_path, code, [f"f{k}" for k in range(len(ASSERTED))])
    with RawGgml() as raw:
        for function, (_, shape, arguments) in zip(functions, ASSERTED):
            x = raw.tensor(numbered(shape))
            assert raw.compute(raw.call(function, [x], arguments)).size == numbered(shape).size
            for index, value in enumerate(arguments):
                for wrong in (value + 1, 0, -value):
                    assert raw.call(function, [x], [*arguments[:index], wrong, *arguments[index + 1 :]]) is None


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ('params = ["h", "p"]', "leave q open"),
        ('params = ["h", "p", "q", "z"]', "params has z, which is no size"),
        ('params = ["h", "h"]', "h twice"),
        ('params = ["h", 2]', "must be a name"),
        ('params = ["int h"]', "must be a name"),
        ('params = ["h = 2", "p", "q"]', "p needs a default"),
        ('params = ["h", "p", "q = -1"]', "negative"),
        ('params = ["h", "p", "q", "last = true"]', "must choose a pattern"),
        ('params = ["h", "p", "q"]\nwhen = "last"\notherwise = "a -> a"', "params must list last"),
        ('params = ["h", "p", "q"]\nwhen = "q"\notherwise = "a -> a"', "names the size q"),
        ('params = ["h", "p", "q", "last"]\nwhen = "last"\notherwise = "(a z) -> z a"', "leave z open"),
        ('when = "last"', "needs all of"),
        ('sizes = { p = "q", q = "p" }', "circle"),
        ('sizes = { z = "p" }', "ties z"),
        ('sizes = { p = "q)" }', "cannot read"),
        ('namespace = "a; int b"', "the namespace"),
        ('namespace = "class"', "the namespace"),
        ('namespace = "first"', "name of a namespace too"),
        ('name = "first"', "differ in number"),
    ],
)
def test_a_bad_entry_is_named(cli, tmp_path, lines, cause):
    (tmp_path / "ops.toml").write_text(f'[ops]\nfirst = "a b -> b a"\n[ops.bad]\n{UNPATCHIFY}\n{lines}')
    status, _, errors = cli("gen", tmp_path / "ops.toml", "-o", tmp_path / "ops.h")
    assert status == 2 and cause in errors and "[ops." in errors, errors


def test_headers_for_two_namespaces_have_different_guards(cli, tmp_path):
    headers = [generated(cli, tmp_path, f'namespace = "{name}"\n[ops]\nf = "a b -> b a"') for name in "AB"]
    assert len({re.search(r"#define (\w+)", header)[1] for header in headers}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"target": "cpu", "ggml": "1.0"}, {"view": True}, {"native": True}])
def test_shortcuts_are_right_at_every_size(tmp_path, options):
    patterns = {
        VIDEO: ["c", "pt", "ph", "pw"],
        "b c (h p) (w q) -> b (c p q) h w": ["p", "q"],
        "b (h p) (w q) c -> (b h w) p q c": ["p", "q"],
        "b (k t) h w -> w k b t h": ["t"],
    }
    code = [nd.plan_pattern(pattern, **options).to_c(f"f{k}") for k, pattern in enumerate(patterns)]
    assert any("== 1) {" in text for text in code) and max(text.count("\n") for text in code) <= 36
    functions = compile_functions(tmp_path, "\n".join(code), [f"f{k}" for k in range(len(code))])
    with RawGgml() as raw:
        for function, (pattern, names) in zip(functions, patterns.items()):
            for shape in [(2, 6, 10, 14), (1, 2, 6, 4)]:
                for values in itertools.product((1, 2), repeat=len(names)):
                    sizes, x = dict(zip(names, values)), numbered(shape)
                    if x.shape[0] % sizes.get("c", 1) == 0:
                        expected = stored(einops.rearrange(x, pattern, **sizes))
                        for tensor in (raw.tensor(x), raw.strided(x)):
                            assert_same_bytes(raw.compute(raw.call(function, [tensor], values)), expected)


def test_a_patch_size_of_1_saves_its_copies(tmp_path):
    pattern = "b c (h p) (w q) -> b (c p q) h w"
    code = nd.plan_pattern(VIDEO).to_c("video") + nd.plan_pattern(pattern).to_c("image")
    video, image = compile_functions(tmp_path, code, ["video", "image"])
    with RawGgml() as raw:
        x = raw.tensor(numbered((6, 4, 6, 10)))
        for function, arguments, copies in [
            (video, [3, 2, 2, 2], 3),
            (video, [3, 1, 2, 2], 2),
            (video, [3, 1, 1, 1], 1),
            (image, [2, 2], 2),
            (image, [1, 2], 1),
            (image, [2, 1], 1),
            (image, [1, 1], 0),
        ]:
            assert copies_made(raw, raw.call(function, [x], arguments)) == copies


@pytest.mark.parametrize("pattern", ["b c h w -> b h w c", "b s h d -> b h s d", "b t (h d) -> b h t d"])
def test_plain_extents_get_no_shortcut(pattern):
    assert not shortcuts(nd.plan_pattern(pattern)._rewrite)


def test_a_wrong_shortcut_is_not_called_checked(monkeypatch):
    plan = nd.plan_pattern(VIDEO)
    *_, last = shortcuts(plan._rewrite)
    wrong = replace(last, rewrite=replace(last.rewrite, result=last.rewrite.source))
    monkeypatch.setattr(comparison, "shortcuts", lambda _: [wrong])
    with pytest.raises(comparison.MismatchError):
        plan.verify()


def test_shortcuts_in_printed_python():
    needs("ggml")
    pattern = "b c (h p) (w q) -> b (c p q) h w"
    check = f"""
import einops
for p, q in [(1, 1), (1, 3), (2, 1), (2, 3)]:
    assert np.array_equal(computed(f(ctx, tensor(a), p, q)), einops.rearrange(a, {pattern!r}, p=p, q=q))
"""
    run_python(f"{THEIRS}\n{nd.plan_pattern(pattern).to_python('f')}{check}")
