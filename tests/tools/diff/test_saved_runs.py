"""`diff` on what `main --record` writes, and on GGUF files from elsewhere."""

import re

import gguf
import numpy as np
import pytest
from ports import attempt, build, results_of_calls, write_tensors
from support import TESTS, needs, run

import ggml_nd as nd

torch = pytest.importorskip("torch")
from hand_ported import restorer  # noqa: E402

SOURCE = f"{TESTS / 'helpers' / 'hand_ported.py'}:restorer"
FOLDED = """
import torch
from torch import nn

def net():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16)]
    for norm in layers[1::3]:
        norm.running_mean.normal_(), norm.running_var.uniform_(0.1, 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 4 * 5, 1)).eval(), torch.randn(1, 3, 8, 9)
"""
TWO_OUTPUTS = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(8, 16), torch.nn.Linear(16, 40)

    def forward(self, x):
        return (hidden := self.body(x)), self.head(hidden).tanh()

def net():
    return Net(), torch.randn(1, 5, 8)
"""


def scaled_in_place(path, name, factor):
    file = gguf.GGUFReader(path, "r+")
    next(x for x in file.tensors if x.name == name).data[...] *= factor
    file.data.flush()


@pytest.mark.parametrize("flags", [["--weights=q8_0"], ["--native"]], ids=str)
def test_a_folded_batch_norm_is_no_fault(cli, tmp_path, flags):
    (tmp_path / "net.py").write_text(FOLDED)
    source, folder, recording = f"{tmp_path / 'net.py'}:net", tmp_path / "port", tmp_path / "run.gguf"
    assert cli("port", source, "-o", folder, *flags)[0] == 0
    command = [
        build(folder),
        folder / "model.gguf",
        folder / "sample.gguf",
        tmp_path / "out.gguf",
        "--record",
        recording,
    ]
    run(command)
    status, output, errors = cli("diff", source, recording)
    assert status == 0, output + errors
    assert cli("diff", source, recording, "--sample", folder / "sample.gguf")[0] == 0
    other = write_tensors(tmp_path / "other.gguf", {"input.0": np.ones((1, 3, 8, 9), "f4").cumsum(3)})
    status, output, _ = cli("diff", source, recording, "--sample", other)
    assert status == 1 and "Was the run made on" in output, output
    scaled_in_place(folder / "model.gguf", "3.weight.changed", 1.5)
    attempt(command[0], command[1], {"input.0": nd.load_gguf(command[2])["input.0"]}, "--record", recording)
    status, output, _ = cli("diff", source, recording)
    assert status == 1 and output.startswith("The first wrong module is 3 (Conv2d)"), output


def test_the_first_wrong_call_of_a_decoder(cli, tmp_path):
    needs("transformers")
    from generators import generator

    generator("llama").save_pretrained(tmp_path / "model")
    source, folder, recording = f"hf:{tmp_path / 'model'}", tmp_path / "port", tmp_path / "run.gguf"
    assert cli("port", source, "--generate", "-o", folder, "--weights=f16")[0] == 0
    calls = [("decode", ([[5, 9, 77, 3]],)), ("decode", ([[8]],))]
    results_of_calls(build(folder), folder / "model.gguf", calls, "--generate=4", f"--record={recording}")
    status, output, errors = cli("diff", source, recording)
    assert status == 0 and output.startswith("No module is wrong in 6 calls"), output + errors
    assert gguf.GGUFReader(recording).data_offset > 1 << 14  # so the header has grown
    status, output, _ = cli("diff", source, recording, "--sample", tmp_path / "in.gguf")
    assert status == 0 and "in 2 calls" in output and "Not compared: " in output, output

    # Each call then starts at position 0, which is right only for the first.
    from_zero = r"\1, ggml_cast(ctx, ggml_arange(ctx, 0, (float) \2->ne[0], 1), GGML_TYPE_I32)"
    (folder / "model.c").write_text(
        re.sub(r"(ggml_rope_ext\(\s*ctx, \w+), (\w+)", from_zero, (folder / "model.c").read_text())
    )
    results_of_calls(build(folder), folder / "model.gguf", calls, f"--record={recording}")
    status, output, _ = cli("diff", source, recording)
    assert output.startswith("The first wrong module is model.layers.0.self_attn (LlamaAttention), in call 1"), output


def dumped(path, model, image, is_kept=lambda name: True, dtype="f4"):
    """Modules' results as another harness might save them: without names, and with their axes in other orders."""
    results, rng = [], np.random.default_rng(0)
    for name, module in model.named_modules():
        if is_kept(name):
            module.register_forward_hook(lambda _, __, x: results.append(x.detach().numpy()))
    output = model(image).detach().numpy()
    split = (x.reshape(*x.shape[:-1], 2, -1) for x in results)
    moved = [x.transpose(rng.permutation(x.ndim)).reshape(-1, 2) for x in split]
    return write_tensors(path, {f"t{at}": x.astype(dtype) for at, x in enumerate([*moved, output])})


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_a_file_from_elsewhere(cli, tmp_path, dtype):
    status, output, errors = cli("diff", SOURCE, dumped(tmp_path / "run.gguf", *restorer(), dtype=dtype))
    assert status == 0 and "does not record its weights' types" in output, output + errors
    model, image = restorer()
    for block in model.blocks:
        block.act = torch.nn.GELU("tanh") if dtype == "f4" else torch.nn.SiLU()
    status, output, _ = cli("diff", SOURCE, dumped(tmp_path / "run.gguf", model, image, dtype=dtype))
    assert status == 1 and output.startswith("The first wrong module is blocks.0.act (GELU)"), output


def test_a_file_with_only_the_blocks_results(cli, tmp_path):
    def is_kept(name):
        return re.fullmatch(r"embed|blocks\.\d", name)

    model, image = restorer()
    assert cli("diff", SOURCE, dumped(tmp_path / "run.gguf", *restorer(), is_kept))[0] == 0
    model.blocks[1].down.bias.data *= 0.9
    status, output, _ = cli("diff", SOURCE, dumped(tmp_path / "run.gguf", model, image, is_kept))
    assert status == 1 and output.startswith("The first wrong module is blocks.1 (Block)"), output


def test_a_recording_of_version_1(cli):
    status, output, _ = cli("diff", f"{TESTS / 'fixtures' / 'run-v1.py'}:net", TESTS / "fixtures" / "run-v1.gguf")
    assert status == 1 and output.startswith("The first wrong module is 1 (SiLU)") and "node 2 (RELU" in output, output


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ([SOURCE, "missing.gguf"], "there is no such file"),
        ([SOURCE, TESTS / "fixtures" / "port-v2" / "model.gguf"], "holds a model's weights"),
        ([SOURCE, TESTS / "fixtures" / "run-v1.gguf", "--chart", "errors.png"], "name it errors.svg"),
        ([SOURCE, TESTS / "fixtures" / "run-v1.gguf", "--sample", __file__], "a sample's name ends in"),
    ],
)
def test_bad_input(cli, words, problem):
    status, _, errors = cli("diff", *words)
    assert status == 2 and problem in errors, errors


def test_a_later_call_or_a_part_of_an_output_cannot_hide(cli, tmp_path):
    (tmp_path / "net.py").write_text(TWO_OUTPUTS)
    exec(TWO_OUTPUTS, names := {})
    (model, x), source = names["net"](), f"{tmp_path / 'net.py'}:net"
    given = write_tensors(tmp_path / "in.gguf", {f"call.{k}.input.0": x.numpy() + k for k in (0, 1)}, ["forward"] * 2)
    (hidden, logits), (later, later_logits) = ([y.detach().numpy() for y in model(x + k)] for k in (0, 1))
    for tensors, first_line in (
        ([hidden, logits, later], "No module is wrong in 2 calls"),
        ([hidden, logits, 3 * later, later_logits * 3], "The first wrong module is body (Linear), in call 1"),
        ([hidden, 3 * logits[:, -1], later], "The first wrong module is head (Linear)"),
        ([hidden, np.arctanh(logits), later], "The first wrong module is the model's own code (Net), in call 0"),
    ):
        path = write_tensors(tmp_path / "run.gguf", {f"t{at}": y for at, y in enumerate(tensors)})
        assert cli("diff", source, path, "--sample", given)[1].startswith(first_line)
