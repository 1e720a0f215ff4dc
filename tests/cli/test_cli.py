import json
import subprocess
import sys

import pytest
from support import ROOT, run

from ggml_nd.runtime import library

UNSHUFFLE = "b c (h p) (w q) -> b (c p q) h w"


def test_the_script_is_a_door_to_the_command(cli):
    text = run([sys.executable, ROOT / "scripts" / "explain.py", UNSHUFFLE, "p=2", "q=2"])
    assert text == cli("explain", UNSHUFFLE, "p=2", "q=2")[1]
    assert "2 copies, the fewest possible" in text and "checked against NumPy on ggml 1.0.0" in text


@pytest.mark.parametrize(
    "words",
    [
        ["--shape", "2,3,5", "--axes", "-1,0,1"],
        ["--shape", "2", "3", "5", "--axes", "-1", "0", "1"],
        ["--shape", "2,", "3,", "5", "--axes=(2, 0, 1)"],
        ["--axes", "2,0,1", "--shape", "torch.Size([2, 3, 5])"],
        ["--shape", "2x3x5", "a b c -> c a b"],
        ["a b c -> c a b", "a=2", "--dtype", "float32", "b=3", "c=5"],
        ["a b c -> c a b", "a=2, b=3, c=5"],
        ["--shape", "A,3,5", "--axes", "2,0,1", "A=2"],
        ["y=x.permute(2,0,1)", "--shape", "2 3 5"],
    ],
)
def test_ways_to_say_the_same(cli, words):
    status, output, errors = cli("explain", *words, "--format", "json", "--threads", "1")
    assert (status, errors) == (0, "")
    assert json.loads(output)["steps"][:2] == [
        {"op": "reshape", "ne": [5, 6, 1, 1]},
        {"op": "permute", "axes": [1, 0, 2, 3]},
    ]


def test_a_file_and_standard_input(cli, tmp_path):
    (tmp_path / "lines.py").write_bytes(b"\xef\xbb\xbfx.permute(1, 0)\r\n")
    expected = cli("explain", "x.permute(1, 0)")[1]
    assert cli("explain", tmp_path / "lines.py")[1] == expected
    for words in ([], ["-"]):
        assert run([sys.executable, "-m", "ggml_nd", "explain", *words], input="x.permute(1, 0)\n") == expected


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["explain", "b t (h d) -> b h t d", "h=8", "--shape", "2,7,100"], "^^^^^"),
        (["explain", UNSHUFFLE, "z=2"], "no axis called 'z'"),
        (["explain", UNSHUFFLE, "p=-2"], "negative"),
        (["explain", UNSHUFFLE, "p=" + "9" * 30], "overflows"),
        (["explain", UNSHUFFLE, "--name", "a-b"], "no identifier"),
        (["explain", UNSHUFFLE, "--native", "--target", "cuda"], "CPU only"),
        (["explain", UNSHUFFLE, "--native", "--format", "python"], "no one-pass operator"),
        (["explain", UNSHUFFLE, "--device", "tpu"], "no device 'tpu'"),
        (["explain", UNSHUFFLE, "--axes", "1,0"], "not both"),
        (["explain", UNSHUFFLE, "--bogus"], "unrecognized"),
        (["explain", "a", "b", "->", "b", "a"], "quotes"),
        (["explain", "--axes", "1,0"], "needs --shape"),
        (["explain", "missing.py"], "No such file"),
        (["explain", ""], "nothing to read"),
        (["check", "missing.c", "a -> a"], "missing.c: No such file"),
        (["gen", ".", "-o", "x.h"], "Is a directory"),
        ([], "usage"),
    ],
)
def test_bad_input_exits_2(cli, words, cause):
    status, output, errors = cli(*words)
    assert (status, output) == (2, "")
    assert cause in errors


def test_without_the_library_it_prints_and_says_so(cli, monkeypatch, tmp_path):
    monkeypatch.setenv(library.VARIABLE, str(tmp_path))
    status, output, _ = cli("explain", UNSHUFFLE)
    assert status == 0 and "checked" not in output and "not run" in output and "ggml_permute" in output
    status, _, errors = cli("info")
    assert status == 2 and "holds no libggml" in errors


def test_warnings_stay_out_of_code(cli):
    _, output, errors = cli("explain", "a b -> b a", "--dtype", "i64", "--format", "c")
    assert "warning" not in output and "warning: CUDA" in errors


def test_info(cli):
    output = cli("info")[1]
    assert "1.0.0" in output and library.bundled().location in output and "CPU" in output


def test_a_closed_pipe_is_no_traceback():
    process = subprocess.Popen(
        [sys.executable, "-m", "ggml_nd", "header"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdout.close()
    assert process.stderr.read() == b""
    process.wait()
