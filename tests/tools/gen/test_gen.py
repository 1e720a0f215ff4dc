import runpy
import shutil
import sys

import einops
import pytest
from compiled_c import RawGgml, compile_functions, stored
from support import ROOT, TESTS, assert_same_bytes, numbered

from ggml_nd.codegen import names
from ggml_nd.runtime import library

OPS = TESTS / "fixtures" / "ops-v1.toml"


@pytest.mark.slow
def test_the_stored_format_gives_a_working_header(cli, tmp_path):
    assert cli("gen", OPS, "-o", tmp_path / "ops.h") == (0, "", "")
    names = ["to_channels_last", "unshuffle", "window_partition", "heads_view", "reversed_in_one_pass"]
    functions = compile_functions(tmp_path, '#include "ops.h"\n#include "ops.h"', names)
    x, tokens, five = numbered((2, 4, 6, 10)), numbered((2, 3, 16)), numbered((2, 3, 4, 5, 6))
    expected = [
        (x, [], x.transpose(0, 2, 3, 1)),
        (x, [], einops.rearrange(x, "b c (h p) (w q) -> b (c p q) h w", p=2, q=2)),
        (x, [2], einops.rearrange(x, "b (h p) (w q) c -> (b h w) p q c", p=2, q=2)),
        (tokens, [], einops.rearrange(tokens, "b t (h d) -> b h t d", h=8)),
        (five, [], five.T),
    ]
    with RawGgml() as raw:
        for function, (array, sizes, result) in zip(functions, expected):
            assert_same_bytes(raw.compute(raw.call(function, [raw.tensor(array)], sizes)), stored(result))


def test_it_is_reproducible_and_check_sees_staleness(cli, tmp_path):
    ops, header = tmp_path / "ops.toml", tmp_path / "ops.h"
    ops.write_bytes(b"\xef\xbb\xbf" + OPS.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("gen", ops, "-o", header, "--check")[0] == 1
    assert not header.exists()
    cli("gen", ops, "-o", header)
    cli("gen", OPS, "-o", tmp_path / "other.h")
    assert header.read_bytes() == (tmp_path / "other.h").read_bytes()
    assert cli("gen", ops, "-o", header, "--check")[0] == 0
    ops.write_text(OPS.read_text().replace("p = 2", "p = 4"))
    status, _, errors = cli("gen", ops, "-o", header, "--check")
    assert status == 1 and "stale" in errors


@pytest.mark.parametrize(
    ("addition", "cause"),
    [
        ('[ops.bad]\npattern = "a b -> a"', "[ops.bad]: the axis b is missing"),
        ('[ops.bad]\npatern = "a b -> b a"', "[ops.bad]: unknown key 'patern'"),
        ('[ops.bad]\npattern = "a b -> b a"\nsizes = { a = "2" }', "[ops.bad]: the size a must be a whole number"),
        ('[ops.bad]\npattern = "a b -> b a"\ndtype = "q8_0"', "[ops.bad]: q8_0 stores blocks"),
        ("[ops.bad]\naxes = [1, 0]", "[ops.bad]: it needs one of"),
        ('[ops."a-b"]\npattern = "a -> a"', "[ops.a-b]: the function name"),
        ('[bad]\npattern = "a -> a"', "An entry is a table [ops.NAME]"),
        ("[ops.unshuffle]", "not valid TOML"),
        ("x = " + "[" * 5000, "too deep"),
        ("".join(f'[ops.f{k}]\npattern = "a -> a"\n' for k in range(2000)), "from 1 to 2,000"),
    ],
    ids=range(10),
)
def test_a_bad_entry_is_named_and_the_old_header_stays(cli, tmp_path, addition, cause):
    ops, header = tmp_path / "ops.toml", tmp_path / "ops.h"
    ops.write_text(f"{OPS.read_text()}\n{addition}\n")
    header.write_text("old")
    status, _, errors = cli("gen", ops, "-o", header)
    assert status == 2 and cause in errors, errors
    assert header.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [header, ops]


def test_the_input_is_never_the_output(cli, tmp_path):
    ops = shutil.copy(OPS, tmp_path)
    assert cli("gen", ops, "-o", ops)[0] == 2


@pytest.mark.parametrize(
    ("output", "cause"),
    [("new/", "names a folder"), ("new/.", "names a folder"), ("loop", "levels"), ("loop/a.h", "levels")],
)
def test_an_output_that_cannot_be_a_file(cli, tmp_path, output, cause):
    (tmp_path / "loop").symlink_to("loop")
    status, _, errors = cli("gen", OPS, "-o", f"{tmp_path}/{output}")
    assert status == 2 and cause in errors, errors
    assert [path.is_symlink() for path in tmp_path.iterdir()] == [True]
    assert cli("gen", tmp_path / "loop", "-o", tmp_path / "ops.h")[0] == 2


@pytest.mark.parametrize("name", ["ggml_scale", "fseek", "floor", "gguf_free", "int_fast8_t", "SEEK_SET", "ggml_nd_x"])
def test_names_that_headers_declare_are_refused(cli, tmp_path, name):
    (tmp_path / "ops.toml").write_text(f'[ops]\nggml_ext_flip = "a b -> b a"\n{name} = "a b -> b a"')
    status, _, errors = cli("gen", tmp_path / "ops.toml", "-o", tmp_path / "ops.h")
    assert status == 2 and f"[ops.{name}]" in errors and "reserved" in errors


@pytest.mark.skipif(sys.platform != "linux", reason="the list is made from glibc's headers")
def test_the_compiler_takes_every_name_that_we_do(monkeypatch):
    clashes = runpy.run_path(str(ROOT / "scripts" / "list_taken_names.py"))["clashes"]
    assert not clashes(library.bundled_folder() / "include")
    monkeypatch.setattr(names, "_taken_names", frozenset)
    assert {"ggml_scale", "fseek", "SEEK_SET"} <= clashes(library.bundled_folder() / "include")
