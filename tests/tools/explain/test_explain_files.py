"""`explain FILE.py --function NAME`: the printed C, compiled and run beside the function itself."""

import itertools
import re
from pathlib import Path

import pytest
from compiled_c import RawGgml, compile_functions, stored
from support import assert_same_bytes, numbered

from ggml_nd.cli.main import main

torch = pytest.importorskip("torch")
model = pytest.importorskip("python_file")
FILE = model.__file__


@pytest.fixture
def explain(capsys):
    def run(*words, status=0, file=FILE):
        assert main(["explain", str(file), *words]) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def parameters(code):
    return re.findall(r"int64_t (\w+)[,)]", code[code.index("static inline") :].partition("{")[0])


def line_of(remark):
    return next(number for number, line in enumerate(Path(FILE).read_text().splitlines(), 1) if remark in line)


def test_functions_equal_python(explain, tmp_path):
    lines = f"{line_of('# first line')}-{line_of('# last line')}"
    windows = model.Windows
    # The words, Python's function, its parameters in C, and shapes with values for those.
    cases = [
        (
            ["--function", "patchify"],
            lambda x, p, c: model.patchify(x, p),
            ["p", "c"],
            [((2, 3, 2, 6, 12), p, 3) for p in (1, 2, 3)],
        ),
        (["--function", "patchify", "p=1"], lambda x: x, [], [((2, 3, 4),)]),
        (["--function", "split_heads"], model.split_heads, [], [((2, 5, 12),)]),
        (
            ["--function", "upright"],
            model.upright,
            ["limit"],
            [((2, h, w), n) for h, w, n in itertools.product((2, 3, 4), (1, 3, 5), (2, 4))],
        ),
        (["--function", "to_tokens"], model.to_tokens, [], [((2, 3, 4),)]),
        (
            ["--function", "to_tokens", "dim=0", "order=(2,", "0,", "1)"],
            lambda x: model.to_tokens(x, False, 0, (2, 0, 1)),
            [],
            [((2, 3, 4),)],
        ),
        (["--function", "to_tokens", "channels_last=true"], lambda x: x, [], [((2, 3, 4),)]),
        (["--function", "choose", "flip=True"], lambda x: x.T, [], [((2, 3),)]),
        (["--function", "scaled", "ratio=0.25"], lambda x: model.scaled(x, 0.25), [], [((3, 8),)]),
        (
            ["--function", "partition"],
            lambda x, n: windows(n).partition(x),
            ["size"],
            [((2, 6, 12), 2), ((1, 6, 12), 3)],
        ),
        (
            ["--function", "Windows.partition", "self.size=3", "--shape", "x=B,H,W"],
            windows(3).partition,
            [],
            [((2, 6, 9),)],
        ),
        (["--function", "Windows.grid"], windows.grid, ["size"], [((2, 6, 4), 2)]),
        (["--lines", lines, "size=2"], windows(2).forward, [], [((2, 6, 5),)]),
    ]
    code = [explain(*words, "--format", "c", "--name", f"f{index}") for index, (words, *_) in enumerate(cases)]
    addresses = compile_functions(tmp_path, "\n".join(code), [f"f{index}" for index in range(len(cases))])
    with RawGgml() as raw:
        for text, address, (words, function, names, runs) in zip(code, addresses, cases):
            assert parameters(text) == names, text
            assert "not run" not in explain(*words)
            for shape, *sizes in runs:
                x = abs(numbered(shape))
                expected = function(torch.from_numpy(x), *sizes).numpy()
                assert_same_bytes(raw.compute(raw.call(address, [raw.tensor(stored(x))], sizes)), stored(expected))


def test_guards_become_assertions_and_branches_stay(explain):
    code = explain("--function", "patchify", "--format", "c")
    assert "if (p == 1) {" in code and re.search(r"GGML_ASSERT\(h % p == 0 && w % p == 0", code)
    assert "GGML_ASSERT(limit == 2 || limit == 4);" in explain("--function", "upright", "--format", "c")
    assert "where p != 1:\n2 copies, the fewest possible\nchecked" in explain("--function", "patchify")
    assert "// not asserted: x.is_floating_point()" in (code := explain("--function", "split_heads", "--format", "c"))
    assert "c % 3 == 0" in code and "2 <= n" in code
    assert compile(explain("--function", "upright", "--format", "python"), "printed", "exec")
    assert "channels_last has its default, False" in explain("--function", "to_tokens")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--function choose", "flip=True"),
        ("--function scaled", "ratio is a float"),
        ("--function forward", "could be Base.forward at line"),
        ("--function patchfy", "it has: patchify"),
        ("--function unknown_call", "torch.fft.rfft is not supported"),
        ("--function Windows.forward size=1", "self.norm may do anything; pick the --lines"),
        ("--function patchify p=2 --shape 1,1,1,3,4", "raises here"),
        ("--function patchify q=2", "no size called 'q'"),
        ("--function patchify --shape y=B,C,T,H,W", "no tensor called 'y'"),
        ("--function patchify --format json", "give the sizes"),
        ("--function patchify --lines 1-3", "hold no statement of patchify"),
        ("--lines 9-2", "55-77"),
        ("--lines 17-19", "cuts through"),
        ("", "--function"),
    ],
)
def test_refusals_name_their_cause(explain, words, cause):
    assert cause in explain(*words.split(), status=2)


def test_the_file_is_not_run_however_it_was_saved(explain, tmp_path):
    made, path = tmp_path / "made", tmp_path / "my model.py"
    text = (
        f"open({str(made)!r}, 'w')\nimport missing\n\nclass É:\n\tdef f(self, x):\n\t\treturn x.permute(1, 0)  # “é”\n"
    )
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig") + b"# filler\r\n" * 5000)
    assert "1 copy" in explain("--function", "É.f", file=path)
    assert "1 copy" in explain("--lines", "6", file=path)
    assert not made.exists()


def test_helpers_are_followed_into_the_other_files_of_a_package(explain, tmp_path):
    (package := tmp_path / "port" / "layers").mkdir(parents=True)
    (package / "__init__.py").write_text("from .moves import turned, broken\nfrom . import circle")
    (package / "moves.py").write_text(
        "open('made', 'w')\nKEPT = 2\n\ndef _cut(x):\n    return x[:KEPT]\n\n"
        "def turned(x):\n    try:\n        return _cut(x).t()\n    except TypeError:\n        return x\n\n"
        "def broken(x):\n    return x.mystery()\n"
    )
    (file := tmp_path / "port" / "model.py").write_text(
        "from port.layers import turned as other, circle\nfrom .layers import broken\nfrom elsewhere import far\n"
        "KEPT = 1\ndef _cut(x): return x\n"
        + "".join(f"def call_{name}(x): return {name}(x)\n" for name in ("other", "broken", "far", "circle"))
    )
    assert "out   shape (7, 2)" in explain("--function", "call_other", "--shape", "5,7", file=file)
    for name, cause in (("broken", "line 14: in moves.py: mystery"), ("far", "cannot be found"), ("circle", "at most")):
        assert cause in explain("--function", f"call_{name}", "--shape", "5,7", file=file, status=2)
