"""What a reviewer sees of a port: its nodes, its parameters and its names."""

import re
from collections import Counter
from typing import NamedTuple

import pytest
from support import ROOT, TESTS, blocks

from ggml_nd.runtime.saved_port import Port

torch = pytest.importorskip("torch")
from torch_ports import Net, Ported, program_of  # noqa: E402

MOST_PARAMETERS = 10


def parameter_counts(source):
    return {name: given.count(",") + 1 for name, given in re.findall(r"^\w[^(;=\n]*?(\w+)\(([^)]*)\) \{", source, re.M)}


@pytest.mark.parametrize("file", sorted((TESTS / "codegen" / "snapshots").glob("*.c")), ids=lambda file: file.stem)
def test_real_models_have_short_signatures_and_no_comment_twice(file):
    source = file.read_text()
    assert 2 < max(parameter_counts(source).values()) <= MOST_PARAMETERS
    assert max(Counter(re.findall(r"// (\w+ \w+ \w+ .*)", source)).values()) == 1


def test_many_tensors_go_in_arrays(tmp_path):
    inner = Net(lambda m, *xs: tuple(x * m.scale + xs[at - 1] for at, x in enumerate(xs)), scale=torch.randn(4))
    model = Net(lambda m, x: sum(y.sin() for y in m.inner(*(x.cos() * n for n in range(2, 14)))), inner=inner)
    ported = Ported(tmp_path, model, (torch.randn(3, 4),), [(0,)])
    assert max(parameter_counts(ported.source).values()) <= MOST_PARAMETERS
    ported.assert_right(torch.randn(5, 4))


class Features(NamedTuple):
    log_spectrum: torch.Tensor
    energy: torch.Tensor


class Spectrum(torch.nn.Module):
    def forward(self, x):
        log_spectrum = (x.cos().square() + 1).log()
        loudest, place = log_spectrum.topk(2)
        return Features(log_spectrum, loudest.sum(-1) + log_spectrum.mean(-1) + place[:, 0])


def test_names_come_from_the_model(tmp_path):
    program_of(Spectrum(), (torch.randn(3, 8),)).save(tmp_path)
    header, source = ((tmp_path / f"model.{suffix}").read_text() for suffix in "hc")
    assert re.search(r"outputs\[0\].*log_spectrum.*\n.*outputs\[1\].*energy", header)
    assert "* log_spectrum = " in source and "cosines" not in source


def test_a_tensor_does_not_get_the_name_of_its_transpose(tmp_path):
    def forward(_, x):
        by_text = x.sin()
        by_image = by_text.t()
        return by_image, by_text

    program_of(Net(forward), (torch.randn(3, 4),)).save(tmp_path)
    assert "outputs[1] = by_image" not in (source := (tmp_path / "model.c").read_text()) and "by_text" in source


def test_a_llama_layer_is_what_the_manual_says(tmp_path):
    pytest.importorskip("zoo")
    transformers = pytest.importorskip("transformers")

    def nodes(n_layers):
        """A model with SmolLM2's heads."""
        heads = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(num_hidden_layers=n_layers, intermediate_size=32, vocab_size=9, **heads)
        model = Net(lambda m, ids: m.llama(ids, use_cache=False)[0], llama=transformers.LlamaModel(config))
        program = program_of(model, (ids := torch.randint(9, (2, 5)),), [(0, 1)])
        program.save(tmp_path, name="smol")
        runner = Port(program._entries, "smol", "any", None, False).runners(False)["forward"]
        runner(program._graph.fitted((ids,)), None)
        return Counter(node.op for node in next(iter(runner.built.values())).graph.nodes if node.is_computed)

    layer = nodes(3) - nodes(2)
    assert (layer.total(), layer["rope_ext"], layer["flash_attn_ext"], layer["cont"]) == (17, 2, 1, 0)
    assert blocks(ROOT / "docs" / "idioms.md", "c")[0] in (tmp_path / "smol.c").read_text()
