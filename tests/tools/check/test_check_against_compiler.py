"""check's verdicts beside what the compiler makes of the same code. GGML_ND_FUZZ=20 runs twenty times as many."""

import os
import random
import re

import pytest
from compiled_c import ggml_flags
from support import TESTS, run, tool

SCALE = int(os.environ.get("GGML_ND_FUZZ", "1"))
SEED = os.environ.get("GGML_ND_SEED", "")
HEAD = "static ggml_tensor * f(ggml_context * ctx, ggml_tensor * x, int p, int q) {\n"
SHAPE = ["--shape", "b,c,h*p,w*q"]
ORIGINALS = {
    "unshuffle": (
        ["b c (h p) (w q) -> b (c p q) h w"],
        f"""namespace util {{
        inline ggml_tensor * dense(ggml_context * ctx, ggml_tensor * t) {{
            return ggml_is_contiguous(t) ? t : ggml_cont(ctx, t);
        }}
        inline void order(ggml_context * ctx, ggml_tensor *& t, std::vector<int> from) {{
            int to[4] = {{0, 1, 2, 3}};
            for (size_t i = 0; i < from.size(); i += 1) {{ to[from[i]] = i; }}
            t = dense(ctx, ggml_permute(ctx, t, to[0], to[1], to[2], to[3]));
        }} }}
        {HEAD}
            const int64_t w = x->ne[0] / q, h = x->ne[1] / p, c = x->ne[2], b = x->ne[3];
            if (const int area = p * q; area == 1) {{ return x; }}
            x = ggml_reshape_4d(ctx, x, q * w, p, h, c * b);
            util::order(ctx, x, {{0, 2, 1, 3}});
            x = ggml_reshape_4d(ctx, x, q, w, h, p * c * b);
            util::order(ctx, x, {{1, 2, 0, 3}});
            return ggml_reshape_4d(ctx, x, w, h, c * p * q, b);
        }}""",
    ),
    "strided": (
        ["x[:, :, ::p].transpose(2, 3)", *SHAPE],
        f"""{HEAD}
            const unsigned rows = (x->ne[1] + p - 1) / p;
            const int64_t b = x->ne[3], c = x->ne[2], n = (int64_t) std::ceil(x->ne[0] * 0.5f * 2);
            const size_t step = n > 40 ? sizeof(float) * n * p : x->nb[1] * p;
            auto & y = x;
            y = ggml_view_4d(ctx, x, n, rows, c, b, step, x->nb[2], x->nb[3], (n % 2) * 0);
            return ggml_cont(ctx, ggml_permute(ctx, x, 1, 0, 2, 3));
        }}""",
    ),
}
SWAPS = [
    "0 1 2 3",
    "+ - * /",
    "< <= > >= == !=",
    "w h c b p q",
    "int int64_t unsigned size_t uint8_t",
    "40 4 300",
    "0.5f 0.3f",
    "ceil floor",
]
TOKEN = re.compile(r"(?<= )(?<!ggml_tensor )(?<!ggml_context )(?:[<>=!]=|[-+*/<>])(?= )|[\w.]+")
SIZES = [(2, 3, 4, 5, 3, 2), (3, 2, 7, 3, 2, 5), (1, 1, 1, 1, 1, 1), (2, 2, 3, 23, 2, 2), (2, 2, 131, 2, 3, 1)]
SIZES += [(1, 2, 2, 101, 1, 3), (2, 1, 3, 2, 2, 3), (2, 3, 1, 2, 2, 1), (2, 2, 2, 1, 1, 1), (5, 4, 3, 3, 4, 4)]


def mutant(code, rng):
    """One word changed for another, such that it still compiles."""
    while True:
        token = rng.choice(list(TOKEN.finditer(code)))
        others = next((group.split() for group in SWAPS if token[0] in group.split()), [])
        line = code[code.rfind("\n", 0, token.start()) + 1 : token.end() + 2]
        is_declared = re.search(r"(ggml_context|ggml_tensor) \* ?\w?$|\w =$|\(ggml_context|int to\[", line)
        if token[0] in "whcb":
            is_declared = is_declared or "const" in line
        if token[0].isalpha() and len(token[0]) == 1:
            others = [name for name in others if re.search(rf"\b{name}\b( =|,|\))", code[: token.start() - len(line)])]
        if (others := [other for other in others if other != token[0]]) and not is_declared:
            return code[: token.start()] + rng.choice(others) + code[token.end() :]


def build(folder, functions):
    spaces = [f"namespace m{index} {{\n{code}\n}}" for index, code in enumerate(functions)]
    table = ", ".join(f"m{index}::f" for index in range(len(functions)))
    (folder / "mutants.inc").write_text("\n".join([*spaces, f"static decltype(&m0::f) functions[] = {{ {table} }};"]))
    flags = ["-std=c++17", "-w", "-fpermissive", "-I", folder, TESTS / "c" / "mutants.cpp", *ggml_flags()]
    run([tool("c++"), *flags, "-o", folder / "mutants"])

    def compiled(index, sizes):
        lines = "".join(f"{index} {' '.join(map(str, values))}\n" for values in sizes)
        return run([folder / "mutants"], input=lines, env=os.environ | {"GGML_NO_BACKTRACE": "1"}).split()

    return compiled


@pytest.mark.slow
@pytest.mark.parametrize("name", ORIGINALS)
def test_verdicts_on_mutants(check, tmp_path, name):
    (spec, original), rng = ORIGINALS[name], random.Random(name + SEED)
    functions = list(dict.fromkeys([original, *(mutant(original, rng) for _ in range(24 * SCALE))]))
    compiled, statuses = build(tmp_path, functions), []
    for index, code in enumerate(functions):
        status, text = check(code, *spec, "--function", "f")
        statuses.append(status)
        if status == 0:
            assert set(compiled(index, SIZES)) <= {"same", "shape"}, code + text
        elif status == 1 and not re.search("outside an array|multiples of|overflows|is negative", text):  # undefined
            at = dict(re.findall(r"(\w)=(\d+)", text.partition("\n")[0]))
            assert compiled(index, [[at[name] for name in "bchwpq"]]) != ["same"], code + text
    assert statuses[0] == 0 and statuses.count(0) > 1 and statuses.count(1) > len(statuses) / 2
    assert statuses.count(2) <= len(statuses) / 10


TYPES = ["int", "unsigned", "int64_t", "size_t", "uint8_t", "int16_t", "float", "double", "bool"]
LEAVES = ["1", "2", "7u", "3L", "-5", "0x80", "2.5f", "0.1", "100000", "a", "b", "c", "true", "sizeof(float)"]


def expression(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    a, b, c = (expression(rng, rng.randrange(depth)) for _ in range(3))
    whole = rng.choice(TYPES[:6])
    return rng.choice(
        [
            *(f"({a} {sign} {b})" for sign in ("+", "-", "-", "*", "/", "<", ">=", "==", "&&")),
            *(f"(({whole}) {a} {sign} (int) {b})" for sign in ("%", "&", "|", "^", ">>")),
            f"({a} ? {b} : {c})",
            f"({rng.choice(TYPES)}) {a}",
            f"static_cast<{rng.choice(TYPES)}>(- {a})",
            f"std::max<{whole}>({a}, {b})",
        ]
    )


@pytest.mark.slow
def test_arithmetic_is_the_compilers(check, tmp_path):
    rng = random.Random("arithmetic" + SEED)
    start = "int a = -3; unsigned b = 4; const auto c = 1.5f;"
    expressions = [f"(int64_t) ({expression(rng, 3)} * 4)" for _ in range(150 * SCALE)]
    bodies = "".join(f"case {i}: {{ {start} return {text}; }}\n" for i, text in enumerate(expressions))
    (tmp_path / "main.cpp").write_text(
        "#include <algorithm>\n#include <cstdint>\n#include <cstdio>\n#include <csetjmp>\n#include <csignal>\n"
        f"int64_t value(int i) {{ switch (i) {{ {bodies} }} return 0; }}\n"
        "sigjmp_buf undefined; int main() { for (int s : {SIGFPE, SIGILL, SIGTRAP}) "
        "signal(s, [](int) { siglongjmp(undefined, 1); });\n"
        f"for (volatile int i = 0; i < {len(expressions)}; i = i + 1) "
        'if (sigsetjmp(undefined, 1)) puts("0"); else printf("%lld\\n", (long long) value(i)); }'
    )
    run([tool("c++"), "-std=c++17", "-w", tmp_path / "main.cpp", "-o", tmp_path / "main"])
    agreed = 0
    for text, value in zip(expressions, run([tmp_path / "main"]).split(), strict=True):
        code = f"{start} GGML_ASSERT({text} == {value}LL); x = ggml_cont(ctx, x);"
        status, output = check(code, "a -> a", "--shape", "2")
        assert status == 0 or re.search("is undefined|overflows|does not fit|cannot compute|too large", output), code
        agreed += status == 0
    assert agreed > 0.7 * len(expressions)


@pytest.mark.slow
def test_damaged_code_gets_a_verdict_or_a_message(check):
    rng = random.Random("damage" + SEED)
    files = [(path.read_text(), ["b c h w -> b h w c"]) for path in sorted((TESTS / "cases" / "check").iterdir())]
    files += [(code, spec) for spec, code in ORIGINALS.values()]
    words = sorted({word for code, _ in files for word in re.findall(r"\w+|->|::|\S", code)})
    words += [
        "[]",
        "()",
        "{}",
        "this",
        "struct",
        "template<",
        "for(;;)",
        "while",
        "switch",
        "break;",
        "sizeof",
        '"',
        "\\",
    ]
    for _ in range(150 * SCALE):
        code, spec = rng.choice(files)
        parts = re.findall(r"\w+|->|::|\s+|\S", code)
        for _ in range(rng.choice((1, 1, 2, 4))):
            place = rng.randrange(len(parts))
            parts[place : place + rng.choice((0, 1, 1, 3))] = [f" {rng.choice(words)} "] * rng.randrange(2)
        first = rng.randint(1, code.count("\n"))
        flags = rng.choice([[], [], ["--function", "f"], ["--lines", f"{first}-{first + rng.randrange(4)}"]])
        status, text = check("".join(parts), *spec, *flags)
        assert text.startswith(("Right", "Wrong", "error: ")[status]), "".join(parts)
