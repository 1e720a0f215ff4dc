import json
import resource
import signal
import struct
import subprocess
import sys

import einops
import gguf
import numpy as np
import pytest
from gguf_files import CONV, Q4_K, Q8_0, ggml_loads, quantized, written
from support import TESTS, assert_same_bytes, each_case, numbered, run_python

import ggml_nd as nd

ROPE = "(h two d) c -> (h d two) c"


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def by_hand(path, fields=(), tensors=(("conv", CONV),), version=3, alignment=32):
    """For what the gguf package cannot write."""
    header, data = struct.pack("<4sIQQ", b"GGUF", version, len(tensors), len(fields)) + b"".join(fields), b""
    for name, array in tensors:
        header += string(name) + struct.pack(f"<I{array.ndim}QIQ", array.ndim, *array.shape[::-1], 0, len(data))
        data += array.tobytes() + bytes(-array.nbytes % alignment)
    path.write_bytes(header + bytes(-len(header) % alignment) + data)
    return path


def shape_field(key, shape):
    return string(key) + struct.pack(f"<IIQ{len(shape)}q", 9, 11, len(shape), *shape)


@each_case("reports", lambda case: case["kind"] in ("gguf rank", "ne order") or "remember" in case.get("must", ""))
def test_reported_shapes_survive(tmp_path, case):
    given = case["input"]
    x = numbered(given["shape"], {"f32": "f4", "f16": "f2", "bf16": "u2"}[given["dtype"]])
    path = written(tmp_path / "a.gguf", lambda writer: nd.add_gguf_tensor(writer, "w", x, given["dtype"]))
    assert ggml_loads(path)
    assert_same_bytes(nd.load_gguf(path)["w"], x)
    reader = gguf.GGUFReader(path)
    assert reader.tensors[0].shape.tolist() == case["out_shape"][::-1]
    assert reader.fields["ggml_nd.shape.w"].contents() == given["shape"]
    assert reader.fields["ggml_nd.shape.w"].types == [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT64]


def test_other_ways_to_hold_the_data(tmp_path):
    x = np.arange(64, dtype="f4").reshape(2, 1, 1, 1, 32)

    def fill(writer):
        nd.add_gguf_tensor(writer, "bytes", gguf.quantize(x, gguf.GGMLQuantizationType.BF16), "bf16")
        nd.add_gguf_tensor(writer, "lazy", ctx.tensor(x).astype("bf16"))
        nd.add_gguf_tensor(writer, "signed", gguf.quantize(x, Q8_0).view("i1"), Q8_0)

    with nd.Context() as ctx:
        for tensor in nd.load_gguf(written(tmp_path / "a.gguf", fill), ctx).values():
            np.testing.assert_allclose(np.asarray(tensor), x, atol=0.25)


def test_a_leading_1_survives_a_writer_that_drops_it(tmp_path):
    path = by_hand(tmp_path / "a.gguf", [shape_field("ggml_nd.shape.w", (1, 6, 4))], [("w", numbered((6, 4)))])
    assert nd.load_gguf(path)["w"].shape == (1, 6, 4)


def test_the_stored_format_opens_whole():
    path = TESTS / "fixtures" / "weights-v1.gguf"
    arrays = nd.load_gguf(path)
    assert_same_bytes(arrays["conv3d"], np.arange(240, dtype="f2").reshape(4, 3, 2, 2, 5))
    assert_same_bytes(arrays["positions"], np.arange(24, dtype="f4").reshape(1, 6, 4))
    assert not arrays["conv3d"].flags.writeable and not arrays["conv3d"].flags.owndata
    with nd.Context() as ctx:
        tensor = nd.load_gguf(path, ctx)["quantized"]
        assert (tensor.shape, tensor.dtype) == ((2, 1, 3, 1, 32), "q8_0")
        assert_same_bytes(tensor.astype("f32").numpy(), gguf.dequantize(arrays["quantized"], Q8_0))


@pytest.mark.parametrize(
    ("name", "array", "dtype", "cause"),
    [
        ("w" * 64, CONV, None, "63 bytes"),
        ("w", np.zeros(3, "u1"), None, "no type for uint8"),
        ("w", CONV, "f16", "not f16 data"),
        ("w", np.zeros((2, 33), "u1"), "q8_0", "blocks of 34 bytes"),
        ("taken", CONV, None, "Duplicated"),
    ],
)
def test_what_cannot_be_added(name, array, dtype, cause):
    writer = gguf.GGUFWriter(None, "test")
    nd.add_gguf_tensor(writer, "taken", CONV)
    with pytest.raises(nd.GgmlNdError, match=cause):
        nd.add_gguf_tensor(writer, name, array, dtype)


def test_ls_and_fold(cli, tmp_path):
    def fill(writer):
        writer.add_tensor("before", numbered((3,), "i1"))
        writer.add_tensor("conv", CONV)
        writer.add_tensor("after", numbered((1, 5), "f2"))

    source, target = written(tmp_path / "in.gguf", fill), tmp_path / "out.gguf"
    assert "it has 5 dims" in cli("gguf", "ls", source)[1]
    assert cli("gguf", "fold", source, target)[:2] == (0, "")
    assert not ggml_loads(source) and ggml_loads(target)
    listed = json.loads(cli("gguf", "ls", target, "--json")[1])["tensors"]
    assert listed[1] == {"name": "conv", "shape": [4, 3, 2, 5, 7], "ne": [7, 5, 2, 12], "type": "f32", "rejected": []}
    before, after = nd.load_gguf(source), nd.load_gguf(target)
    assert list(before) == list(after) == ["before", "conv", "after"]
    for name in before:
        assert_same_bytes(after[name], before[name])
    cli("gguf", "fold", target, tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == target.read_bytes()


@pytest.mark.parametrize("version", [2, 3])
def test_metadata_comes_through_byte_for_byte(cli, tmp_path, version):
    fields = [
        string("z.first") + struct.pack("<I", 8) + string("h\u00e9llo \u4e16\u754c"),
        string("general.alignment") + struct.pack("<II", 4, 256),
        string("empty") + struct.pack("<IIQ", 9, 3, 0),
        string("words") + struct.pack("<IIQ", 9, 8, 2) + string("") + string("\u00df"),
        string("nan") + struct.pack("<II", 6, 0x7FC01234),
    ]
    nested = string("nested") + struct.pack("<IIQIQhIQ", 9, 9, 2, 3, 1, -5, 8, 0)
    for given in (fields, [*fields, nested]):
        tensors = [("conv", CONV), ("none", numbered((0, 2))), ("one", numbered(())), ("last", numbered((3,)))]
        source, target = by_hand(tmp_path / "in.gguf", given, tensors, version, 256), tmp_path / "out.gguf"
        status, _, errors = cli("gguf", "fold", source, target, "--force")
        expected = [*given, shape_field("ggml_nd.shape.conv", CONV.shape)]
        tensors[0] = ("conv", CONV.reshape(12, 2, 5, 7))
        assert target.read_bytes() == by_hand(tmp_path / "expected.gguf", expected, tensors, version, 256).read_bytes()
        assert (status, ggml_loads(target), "nested array" in errors) == (0, nested not in given, nested in given)


@pytest.mark.parametrize("kind", [Q8_0, Q4_K])
@pytest.mark.parametrize(
    ("pattern", "sizes"), [(ROPE, {"h": 3, "two": 2}), ("(a b) (c d) -> c 1 b 1 a d", {"a": 4, "d": 256})]
)
def test_quantized_tensors_move_as_whole_blocks(cli, tmp_path, kind, pattern, sizes):
    packed = quantized(kind, 24, 512)

    def fill(writer):
        for name in ("blk.0.q", "blk.0.v", "blk.1.q", "blk.2.q"):
            writer.add_tensor(name, packed, raw_dtype=kind)
        writer.add_tensor("plain.q", numbered((24, 512), "f2"))

    source, target = written(tmp_path / "in.gguf", fill), tmp_path / "out.gguf"
    assert (
        cli("gguf", "rearrange", source, target, pattern, *(f"{k}={v}" for k, v in sizes.items()), "--tensor", "*.q")[0]
        == 0
    )
    assert ggml_loads(target)
    result = nd.load_gguf(target)
    for name in ("blk.0.q", "blk.1.q", "blk.2.q"):
        assert_same_bytes(
            gguf.dequantize(result[name], kind), einops.rearrange(gguf.dequantize(packed, kind), pattern, **sizes)
        )
    assert_same_bytes(result["plain.q"], einops.rearrange(numbered((24, 512), "f2"), pattern, **sizes))
    assert_same_bytes(result["blk.0.v"], packed)


def test_comfy_shapes(cli, tmp_path):
    def fill(writer):
        writer.add_tensor("w", CONV.reshape(-1, 8))
        writer.add_array("comfy.gguf.orig_shape.w", list(CONV.shape))
        writer.add_tensor("q", quantized(Q8_0, 3, 256), raw_dtype=Q8_0)
        writer.add_array("comfy.gguf.orig_shape.q", [16, 16, 3])

    source, target = written(tmp_path / "in.gguf", fill), tmp_path / "out.gguf"
    assert_same_bytes(nd.load_gguf(source)["w"], CONV)
    with nd.Context() as ctx:
        values = nd.load_gguf(source, ctx)["q"].astype("f32").numpy()
    assert_same_bytes(values, gguf.dequantize(quantized(Q8_0, 3, 256), Q8_0).reshape(16, 16, 3))
    cli("gguf", "rearrange", source, target, "o ... w -> w ... o", "--tensor", "w")
    assert_same_bytes(nd.load_gguf(target)["w"], CONV.swapaxes(0, 4))
    assert gguf.GGUFReader(target).fields["comfy.gguf.orig_shape.w"].contents() == [7, 3, 2, 5, 4]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a b -> b a", "--tensor", "w"], "has to stay innermost"),
        (["a (b c) -> b a c", "c=16", "--tensor", "w"], "cuts through"),
        (["a (b c d) -> a (c b d)", "c=2", "d=16", "--tensor", "w"], "cuts through"),
        (["a b c -> c b a", "--tensor", "w"], "cannot rearrange w"),
        (["(a b) c -> (b a) c", "--tensor", "w"], "size of b is not known"),
        (["a b -> a b", "--tensor", "w", "--tensor", "x*"], "matches 'x*'"),
    ],
)
def test_refused_rearrangements_write_nothing(cli, tmp_path, words, cause):
    source = written(
        tmp_path / "in.gguf", lambda writer: writer.add_tensor("w", quantized(Q8_0, 64, 64), raw_dtype=Q8_0)
    )
    status, _, errors = cli("gguf", "rearrange", source, tmp_path / "out.gguf", *words)
    assert status == 2 and cause in errors, errors
    assert list(tmp_path.iterdir()) == [source]


def test_an_existing_output_needs_force_even_if_it_is_the_input(cli, tmp_path):
    path = by_hand(tmp_path / "a.gguf")
    before = path.read_bytes()
    assert "--force" in cli("gguf", "fold", path, path)[2]
    assert path.read_bytes() == before
    assert cli("gguf", "fold", path, path, "--force")[0] == 0
    assert_same_bytes(nd.load_gguf(path)["conv"], CONV)


def test_bad_files(cli, tmp_path):
    path = tmp_path / "a.gguf"
    good = by_hand(path).read_bytes()
    files = [(good[:length], "cannot read") for length in range(0, len(good), 97)] + [
        (good[:-1], "truncated"),
        (b"PK\x03\x04" + good[4:], "not a GGUF file"),
        (good[:4] + struct.pack("<I", 1) + good[8:], "version 1"),
        (good[:8] + struct.pack("<Q", 2**60) + good[16:], "tensors"),
        (good[:16] + struct.pack("<Q", 2**60) + good[24:], "keys"),
        (good[:24] + struct.pack("<Q", 2**60) + good[32:], "bytes in a name"),
        (by_hand(path, [string("a") + struct.pack("<IIQ", 9, 8, 2**50)]).read_bytes(), "corrupt"),
        (by_hand(path, [string("a") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000]).read_bytes(), "nested"),
        (by_hand(path, [shape_field("ggml_nd.shape.conv", (4, 3, 2, 5))]).read_bytes(), "disagrees"),
        (by_hand(path, [shape_field("ggml_nd.shape.conv", (4, 3, 2, 7, 5))]).read_bytes(), "disagrees"),
        (
            by_hand(path, [string("split.count") + struct.pack("<IH", 2, 3)]).read_bytes(),
            "must end in -00001-of-00003.gguf",
        ),
        (written(path, lambda w: w.add_tensor("w", CONV), endianess=gguf.GGUFEndian.BIG).read_bytes(), "big-endian"),
    ]
    for data, cause in files:
        path.write_bytes(data)
        status, _, errors = cli("gguf", "fold", path, tmp_path / "out.gguf")
        assert status == 2 and cause in errors, errors
        with pytest.raises(nd.GgmlNdError, match=cause):
            nd.load_gguf(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_leaves_the_old_output(tmp_path):
    source, target = by_hand(tmp_path / "in.gguf"), tmp_path / "out.gguf"
    target.write_text("old")
    command = [sys.executable, "-B", "-m", "ggml_nd", "gguf", "fold", source, target, "--force"]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)),
    )
    assert done.returncode == 2 and "out.gguf: File too large" in done.stderr
    assert target.read_text() == "old" and sorted(tmp_path.iterdir()) == [source, target]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a kill leaves a hidden temporary file")
def test_a_kill_leaves_nothing(tmp_path):
    source = by_hand(tmp_path / "in.gguf")
    code = f"""
import os, pathlib
from ggml_nd.tools.gguf import changes, rewriting
from ggml_nd.weights import model
file = model.read_model({str(source)!r})
target = file.parts[0].path.with_name('out.gguf')
rewriting.write(file, changes.folds(file), [target], lambda *_: os.kill(os.getpid(), 9))
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == [source]


def test_a_progress_bar_on_a_terminal_only(cli, tmp_path, monkeypatch):
    source = by_hand(tmp_path / "in.gguf", tensors=[("w", np.zeros(1 << 24, "f4"))])
    assert "%" not in cli("gguf", "fold", source, tmp_path / "a.gguf")[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "#] 100%" in cli("gguf", "fold", source, tmp_path / "b.gguf")[2]


def test_fold_does_not_depend_on_ggufs_reader(tmp_path):
    """Its development version raises above four dims."""
    source = by_hand(tmp_path / "in.gguf")
    code = f"""
import gguf, gguf.gguf_reader
gguf.GGUFReader = gguf.gguf_reader.GGUFReader = None
from ggml_nd.cli.main import main
raise SystemExit(main(['gguf', 'fold', {str(source)!r}, {str(tmp_path / "out.gguf")!r}]))
"""
    run_python(code)
    assert ggml_loads(tmp_path / "out.gguf")
