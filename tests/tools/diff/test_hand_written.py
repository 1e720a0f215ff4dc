"""`diff` on a port that was written by hand, recorded by one line of ggml_nd.h."""

import functools
import os
import re
import subprocess
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
from compiled_c import STRICT, RawGgml, compile_functions
from ports import linking, write_tensors
from support import TESTS, conda_variables, run, tool

import ggml_nd as nd
from ggml_nd.runtime.one_pass import header_text

torch = pytest.importorskip("torch")
from hand_ported import restorer  # noqa: E402

SOURCE = f"{TESTS / 'helpers' / 'hand_ported.py'}:restorer"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hand")
    (folder / "ggml_nd.h").write_text(header_text())

    @functools.cache
    def program(is_old):
        path = folder / f"port-{is_old}"
        run(
            [
                tool("cc"),
                "-std=c99",
                *STRICT,
                "-I",
                folder,
                TESTS / "c" / "hand_port.c",
                *linking(is_old),
                "-lm",
                "-o",
                path,
            ]
        )
        return path

    @functools.cache
    def weights(kind):
        model, image = restorer()
        tensors = {name: x.numpy() for name, x in model.state_dict().items()}
        for name in [name for name, x in tensors.items() if x.ndim == 2 and kind != "f32"]:
            tensors[name] = gguf.quantize(tensors[name], gguf.GGMLQuantizationType[kind.upper()]), kind
        mask = np.triu(np.full((12, 12), -np.inf, "f4"), 1)
        return write_tensors(folder / f"{kind}.gguf", tensors | {"image": image.numpy(), "mask": mask})

    def record(mistake="none", kind="f32", runner="allocator", device="CPU", is_old=False):
        variables = {**os.environ, **(conda_variables() if is_old else {})}
        words = [program(is_old), weights(kind), folder / "run.gguf", runner, device, mistake]
        subprocess.run(words, check=True, env=variables, capture_output=True)
        return folder / "run.gguf"

    return record


@pytest.mark.parametrize(
    "how",
    [
        ("f32", "allocator"),
        ("f32", "scheduler"),
        ("f16", "scheduler"),
        ("bf16", "allocator"),
        ("q8_0", "allocator"),
        ("q4_0", "scheduler"),
        ("f16", "allocator", "CPU", True),
        ("f32", "allocator", "Vulkan0", True),
        ("q8_0", "scheduler", "Vulkan0", True),
    ],
    ids=str,
)
def test_a_right_port_passes_and_a_wrong_one_does_not(cli, recorded, how):
    status, output, errors = cli("diff", SOURCE, recorded("none", *how))
    assert status == 0 and output.startswith("No module is wrong"), output + errors
    status, output, _ = cli("diff", SOURCE, recorded("mask", *how))
    assert status == 1 and output.startswith("The first wrong module is blocks.1.attn (Attention)"), output


MISTAKES = {
    "bias": ("blocks.1.attn.v", r"linear gives without its bias.*plus an offset"),
    "eps": ("blocks.1.norm2", r"with eps = 0\.01"),
    "split": ("blocks.1.attn", r"The query of .* in another order.*The key of .*These calls mend it"),
    "merge": ("blocks.1.attn", r"hand_ported.py:16: return self.out.*in another order.*ggml_permute"),
    "scale": ("blocks.1.attn", r"with scale = 1\."),
    "mask": ("blocks.1.attn", r"with is_causal = False.*Only index 11 along axis 2 of \(2, 4, 12, 16\) is right"),
    "relu": ("blocks.1.act", r"The run has ReLU, in place of gelu"),
    "overflow": ("blocks.1.act", r"\(SCALE.*past f16's range.*The first infinity is in node \d+ \(CPY"),
    "residual": ("blocks.1", r"hand_ported.py:27: return x \+ self.down"),
    "item": ("blocks.1", r"Only index 1 along axis 0 of \(2, 12, 64\) is wrong"),
    "padding": ("embed", r"No node holds the result of conv2d"),
    "extra": ("the model's own code", r"the run goes on to change it, from node \d+ \(SIGMOID"),
    "shuffle": ("the model's own code", r"The output has the right values in another order"),
}


@pytest.mark.parametrize("kind", ["f32", "q8_0"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_placed_and_explained(cli, recorded, mistake, kind):
    status, output, errors = cli("diff", SOURCE, recorded(mistake, kind))
    module, cause = MISTAKES[mistake]
    assert status == 1 and output.startswith(f"The first wrong module is {module} ("), output + errors
    assert re.search(cause, output, re.S), output
    assert mistake in ("padding", "extra", "shuffle") or "The last node that is right is node" in output


@pytest.mark.parametrize("mistake", ["eps", "relu", "scale"])
def test_coarse_weights_hide_no_fault_of_an_exact_op(cli, recorded, mistake):
    output = cli("diff", SOURCE, recorded(mistake, "q4_0"))[1]
    assert output.startswith(f"The first wrong module is {MISTAKES[mistake][0]} ("), output


def test_the_form_of_gelu_is_a_fault_only_in_f32(cli, recorded):
    status, output, _ = cli("diff", SOURCE, recorded("tanh"))
    assert status == 1 and "blocks.1.act (GELU)" in output and "GELU with tanh" in output, output
    status, output, _ = cli("diff", SOURCE, recorded("tanh", "f16"))
    assert status == 0 and "blocks.*.act: it has the other form of GELU" in output, output


def test_the_printed_calls_mend_the_output(cli, recorded, tmp_path):
    output = cli("diff", SOURCE, path := recorded("shuffle"))[1]
    code = re.search(r"These calls mend it:\n(.*?\n    }\n)", output, re.S)[1]
    (address,) = compile_functions(tmp_path, code, ["mend"])
    with RawGgml() as ggml:
        mended = ggml.compute(ggml.call(address, [ggml.tensor(list(nd.load_gguf(path).values())[-1])]))
    model, image = restorer()
    assert np.allclose(mended.reshape(2, 6, 8), model(image).detach(), atol=1e-2)  # ggml_conv_2d rounds to f16


def test_the_table_and_the_chart(cli, recorded, tmp_path):
    output = cli("diff", SOURCE, recorded("relu"), "--chart", tmp_path / "errors.svg")[1]
    rows = {words[0]: words[2:] for words in map(str.split, output.splitlines()) if len(words) in (5, 6)}
    assert float(rows["blocks.0"][2]) < 1e-3 < 1e-2 < float(rows["blocks.1"][2]) and rows["blocks.1"][3] == "differs"
    dots = [x.get("fill") for x in ElementTree.parse(tmp_path / "errors.svg").iter() if x.tag.endswith("circle")]
    assert len(set(dots)) == 2 and dots == sorted(dots)


def test_any_reader_of_gguf_opens_a_recording(recorded):
    """The first sum's memory is reused long before the graph ends."""
    tensors, (model, image) = gguf.GGUFReader(recorded()).tensors, restorer()
    wanted = model.embed(image).detach().flatten(2).transpose(1, 2).numpy()
    assert np.allclose(next(x.data for x in tensors if " ADD " in x.name), wanted, atol=1e-2)
