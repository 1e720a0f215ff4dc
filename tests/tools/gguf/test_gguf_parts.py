"""Split models, and ranges of rows."""

import json
import resource
import signal
import subprocess
import sys

import einops
import gguf
import numpy as np
import pytest
from gguf_files import CONV, Q8_0, ggml_loads, quantized, written
from support import assert_same_bytes, numbered, other_ggml, run

import ggml_nd as nd

TENSORS = {"first": numbered((6, 5)), "conv": CONV, "odd": numbered((3,), "i1"), "late": numbered((2, 1, 3, 2, 2, 3))}
SWAP = ["a ... z -> z ... a", "--tensor", "first", "--tensor", "late"]


def split(folder, name="in", tensors=TENSORS, add=gguf.GGUFWriter.add_tensor, alignment=None, **options):
    def fill(writer):
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, array in tensors.items():
            add(writer, key, array)

    written(folder / f"{name}.gguf", fill, **{"split_max_tensors": 1} | options)
    return parts(folder, name)


def parts(folder, name):
    return sorted(folder.glob(f"{name}-*.gguf"))


def assert_holds(path, tensors):
    loaded = nd.load_gguf(path)
    assert list(loaded) == list(tensors)
    for name, array in tensors.items():
        assert_same_bytes(loaded[name], array)


def test_any_part_stands_for_the_model(cli, tmp_path):
    sources = split(tmp_path, add=nd.add_gguf_tensor)
    for path in sources:
        assert_holds(path, TENSORS)
        listed = json.loads(cli("gguf", "ls", path, "--json")[1])["tensors"]
        assert [(tuple(t["shape"]), t["file"]) for t in listed] == [
            (array.shape, source.name) for array, source in zip(TENSORS.values(), sources)
        ]
    assert cli("gguf", "ls", sources[2])[1].splitlines()[2].split()[:3] == ["2", "conv", "(4,"]


@pytest.mark.parametrize("output", ["out", "out.gguf", "out-00002-of-{count:05}.gguf"])
@pytest.mark.parametrize("options", [{}, {"small_first_shard": True, "split_max_tensors": 3}, {"alignment": 256}])
def test_fold_writes_parts_that_ggml_loads(cli, tmp_path, output, options):
    sources = split(tmp_path, **options)
    status, _, errors = cli("gguf", "fold", sources[-1], tmp_path / output.format(count=len(sources)))
    targets = parts(tmp_path, "out")
    assert status == 0 and "warning" not in errors
    assert [path.name[3:] for path in targets] == [path.name[2:] for path in sources]
    assert all(map(ggml_loads, targets))
    assert_holds(targets[1], TENSORS)
    keys = [[key for key in gguf.GGUFReader(path).fields if key.startswith("ggml_nd")] for path in targets]
    assert keys[0] == ["ggml_nd.shape.conv", "ggml_nd.shape.late"] and not any(keys[1:])


def test_rearrange_reaches_every_part_and_llama_cpp_merges_them(cli, tmp_path):
    sources = split(tmp_path, add=nd.add_gguf_tensor)
    assert cli("gguf", "rearrange", sources[1], tmp_path / "out.gguf", *SWAP)[0] == 0
    expected = TENSORS | {name: TENSORS[name].swapaxes(0, -1) for name in ("first", "late")}
    assert_holds(parts(tmp_path, "out")[3], expected)
    run([other_ggml() / "bin/llama-gguf-split", "--merge", parts(tmp_path, "out")[0], tmp_path / "merged.gguf"])
    assert_holds(tmp_path / "merged.gguf", expected)


def test_parts_that_do_not_fit_are_named(cli, tmp_path):
    sources = split(tmp_path)
    others = split(tmp_path, "other", {f"t{k}": CONV for k in range(8)}, split_max_tensors=2)
    renamed = split(tmp_path, "renamed", dict.fromkeys(["a", "b", "first", "c"], CONV))
    good = sources[2].read_bytes()
    for data, cause in [
        (good[:-40], "truncated"),
        (sources[1].read_bytes(), "it is part 2 of 4"),
        (others[2].read_bytes(), "but these parts hold 5"),
        (renamed[2].read_bytes(), "'first' stands in"),
        (None, f"missing {sources[2]}"),
    ]:
        sources[2].unlink() if data is None else sources[2].write_bytes(data)
        for words in (["ls", sources[0]], ["fold", sources[3], tmp_path / "out.gguf"]):
            status, _, errors = cli("gguf", *words)
            assert status == 2 and cause in errors, errors
        with pytest.raises(nd.GgmlNdError, match=cause):
            nd.load_gguf(sources[1])
    assert not parts(tmp_path, "out")


def test_outputs_that_are_refused(cli, tmp_path):
    sources = split(tmp_path)
    (tmp_path / "old-00003-of-00004.gguf").write_text("old")
    (tmp_path / "link-00002-of-00004.gguf").symlink_to(sources[0])
    (tmp_path / "loop-00004-of-00004.gguf").symlink_to("loop-00004-of-00004.gguf")
    before = sorted(tmp_path.iterdir())
    for output, words, cause in [
        ("out-00001-of-00002.gguf", [], "the model has 4"),
        ("old.gguf", [], "old-00003-of-00004.gguf exists"),
        ("link.gguf", ["--force"], "links"),
        ("loop.gguf", ["--force"], "loop-00004-of-00004.gguf: Too many levels"),
        ("in.gguf", ["--force"], "in place"),
        ("new/", [], "names a folder"),
    ]:
        status, _, errors = cli("gguf", "rearrange", sources[0], f"{tmp_path}/{output}", *SWAP, *words)
        assert status == 2 and cause in errors, errors
    assert sorted(tmp_path.iterdir()) == before
    assert_holds(sources[0], TENSORS)


def killed_at_rename(number, *words):
    code = f"""
import itertools, os
from ggml_nd.cli.main import main
replace, renames = os.replace, itertools.count()
os.replace = lambda *paths: os.kill(os.getpid(), 9) if next(renames) == {number} else replace(*paths)
main({["gguf", *map(str, words), "--force"]})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("number", [1, 3])
def test_a_kill_between_renames(cli, tmp_path, number):
    sources = split(tmp_path)
    killed_at_rename(number, "fold", sources[0], sources[0])
    assert_holds(sources[0], TENSORS)
    assert cli("gguf", "fold", sources[0], sources[0], "--force")[0] == 0
    assert all(map(ggml_loads, sources))

    cli("gguf", "fold", sources[0], tmp_path / "out.gguf")
    killed_at_rename(number, "rearrange", sources[0], tmp_path / "out.gguf", *SWAP)
    assert_holds(sources[0], TENSORS)
    assert "missing" in cli("gguf", "ls", parts(tmp_path, "out")[-1])[2]


def test_a_full_disk_leaves_no_part(tmp_path):
    sources = split(tmp_path)
    done = subprocess.run(
        [sys.executable, "-B", "-m", "ggml_nd", "gguf", "fold", sources[0], tmp_path / "out.gguf"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)),
    )
    assert done.returncode == 2 and "out-00002-of-00004.gguf: File too large" in done.stderr
    assert sorted(tmp_path.iterdir()) == sources


def rearranged(cli, folder, array, *words, kind=None):
    def fill(writer):
        writer.add_tensor("w", array, raw_dtype=kind)
        writer.add_tensor("after", CONV[0])

    source, target = written(folder / "in.gguf", fill), folder / "out.gguf"
    status, _, errors = cli("gguf", "rearrange", source, target, *words, "--tensor", "w")
    if status:
        assert status == 2 and not target.exists()
        return errors
    assert ggml_loads(target)
    assert_same_bytes(nd.load_gguf(target)["after"], CONV[0])
    return nd.load_gguf(target)["w"]


@pytest.mark.parametrize(
    ("pattern", "rows"),
    [
        ("(k v d) -> (v k d)", "8-19"),
        ("(k v d) -> (v k d)", "8 \N{EN DASH} 19"),
        ("(k v d) ... -> (v k d) ...", "8:20"),
        ("(k v d) 1 c -> (v k d) 1 c", "8:"),
        ("(k v d) a -> (v k d) a", "-12:"),
    ],
)
def test_a_range_of_rows(cli, tmp_path, pattern, rows):
    x = numbered((20, 1, 4))
    result = rearranged(cli, tmp_path, x, pattern, "k=2", "v=3", "d=2", "--rows", rows)
    assert_same_bytes(result, x[[*range(10), 14, 15, 10, 11, 16, 17, 12, 13, 18, 19]])


@pytest.mark.parametrize("kind", [None, Q8_0])
def test_several_ranges(cli, tmp_path, kind):
    x, pattern = quantized(kind, 23, 64) if kind else numbered((23, 2, 1, 3, 2), "f2"), "(h p d) ... -> (h d p) ..."
    expected = x.copy()
    for rows in (slice(1, 13), slice(14, 20)):
        expected[rows] = einops.rearrange(x[rows], pattern, p=2, d=3)
    words = [pattern, "p=2", "d=3", "--rows", "14:20", "--rows", "1-12"]
    assert_same_bytes(rearranged(cli, tmp_path, x, *words, kind=kind), expected)


def test_the_inner_axes_of_a_range_may_move(cli, tmp_path):
    x = numbered((5, 6))
    result = rearranged(cli, tmp_path, x, "r (a b) -> r (b a)", "a=2", "--rows", ":2")
    assert_same_bytes(result, np.concatenate([x[:2, [0, 3, 1, 4, 2, 5]], x[2:]]))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["(a b) -> (b a)", "a=2", "--rows", "8-20"], "within its 20 rows"),
        (["(a b) -> (b a)", "a=2", "--rows", "9-8"], "within its 20 rows"),
        (["(a b) -> (b a)", "a=2", "--rows", "8"], "8-19"),
        (["(a b) -> (b a)", "a=2", "--rows", "0:4", "--rows", "2:8"], "overlap"),
        (["(a b) -> (b a)", "a=2", "--rows", "0:5"], "cannot rearrange w"),
        (["(a b) -> b a", "a=2", "--rows", "0:4"], "keep their shape"),
        (["a b c -> a c b", "--rows", "0:4"], "cannot rearrange w"),
        (["r (a b) -> r (b a)", "a=2", "--rows", "0:4"], "innermost"),
    ],
)
def test_ranges_that_are_refused(cli, tmp_path, words, cause):
    assert cause in rearranged(cli, tmp_path, quantized(Q8_0, 20, 64), *words, kind=Q8_0)
