"""A port takes the sizes that PyTorch takes, and says why it refuses any other."""

import itertools

import pytest
from support import other_ggml

import ggml_nd as nd

torch = pytest.importorskip("torch")
from torch_ports import Net, Ported, assert_right, program_of, results_of  # noqa: E402

nn, F, randn = torch.nn, torch.nn.functional, torch.randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


TABLES = {
    "a slice": lambda m, x: x + m.table[: x.shape[1]],
    "a slice from an offset": lambda m, x: x + torch.cat([m.table[:2], m.table])[2 : x.shape[1] + 2],
    "an index": lambda m, x: x + m.table[torch.arange(x.shape[1])],
    "a repeated index": lambda m, x: x + m.table[torch.arange(x.shape[1])[None].repeat(x.shape[0], 1)],
    "a count of ones": lambda m, x: x + F.embedding(torch.ones(x.shape[:2]).cumsum(1).long() - 1, m.table),
    "a distance": lambda m, x: x + m.table[x.shape[1] - 1 - torch.arange(x.shape[1])],
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_of_positions_is_used_to_its_end_and_no_further(name, tmp_path):
    port = Ported(tmp_path, Net(TABLES[name], table=randn(20, 4)), (randn(3, 8, 4),), [(0, 1)])
    for shape in ((1, 1, 4), (2, 19, 4), (3, 20, 4)):
        port.assert_right(randn(shape))
    assert "inputs_0_1 <= 20 does not hold for inputs_0_1 = 21" in port.refusal(randn(1, 21, 4))


def attending(m, x, past):
    keys = torch.cat([m.project(past), m.project(x)], 1)
    return F.scaled_dot_product_attention(x, keys, keys), keys


PASTS = {
    "joined": lambda m, x, past: torch.cat([past, x], 1),
    "joined if there is any": lambda m, x, past: torch.cat([past, x], 1) if past.shape[1] > 0 else x.clone(),
    "attended to": attending,
    "counted": lambda m, x, past: x + m.table[torch.arange(past.shape[1], past.shape[1] + x.shape[1])],
    "returned": lambda m, x, past: (past * 2, x * 2),
}


@pytest.mark.parametrize("name", PASTS)
def test_an_empty_past(name, tmp_path):
    other_ggml()
    model = Net(PASTS[name], project=nn.Linear(8, 8), table=randn(9, 8))
    port = Ported(tmp_path, model, (randn(2, 2, 8), randn(2, 3, 8)), [(1,), (1,)], is_old=True)
    inputs = (randn(2, 1, 8), randn(2, 0, 8))
    assert_right(port.program(*inputs), results_of(model, inputs))
    for device in ("cpu", "vulkan"):
        port.assert_right(*inputs, device=device, tolerance=3e-3)


CUTS = {
    "sum": lambda m, x: x[:, 2:].sum(1),
    "shift": lambda m, x: F.pad(x[:, :-1], (0, 0, 1, 0)),
    "product": lambda m, x: torch.cat([x[:, :1], m.project(x[:, 1:]).softmax(-1)], 1),
    "differences": lambda m, x: (x[:, 1:] - x[:, :-1], x.sum(1)),
    "first few": lambda m, x: x[:, :3].tanh(),
}


@pytest.mark.parametrize("target", ["any", "cpu"])
@pytest.mark.parametrize("name", CUTS)
def test_a_slice_that_is_empty_or_whole_at_some_sizes(name, target, tmp_path):
    port = Ported(tmp_path, Net(CUTS[name], project=nn.Linear(4, 4)), (randn(2, 6, 4),), [(1,)], target=target)
    for length in (1, 2, 3, 4):
        port.assert_right(randn(2, length, 4))


def test_what_ggml_cannot_do_on_nothing_does_not_fit(tmp_path):
    port = Ported(tmp_path, Net(lambda _, x: x[:, 2:].mean(1)), (randn(2, 6),), [(1,)])
    port.assert_right(randn(2, 3))
    assert "3 <= inputs_0_1 does not hold for inputs_0_1 = 2" in port.refusal(randn(2, 2))


def test_an_image_may_shrink_to_one_pixel(tmp_path):
    layers = nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.Conv2d(4, 4, 3, 1, 1, groups=4), nn.Conv2d(4, 4, 2, 2))
    port = Ported(tmp_path, Net(lambda m, x: m.net(x), net=layers), (randn(2, 3, 8, 12),), [(0, 2, 3)])
    for shape in ((1, 3, 4, 4), (2, 3, 7, 9)):
        port.assert_right(randn(shape))
    assert "4 <= inputs_0_2 does not hold" in port.refusal(randn(1, 3, 3, 4))


BRANCHES_AT_1 = {
    "a number": lambda x: x.clamp(max=5.0 if x.shape[0] == 1 else 50.0),
    "a tensor": lambda x: x.minimum(torch.tensor([5.0 if x.shape[0] == 1 else 50.0])),
    "a slice": lambda x: (x[:, :64] if x.shape[0] == 1 else x).sum(1),
    "a flip": lambda x: x.flip(1) if x.shape[0] == 1 else x.clone(),
    "integers": lambda x: x.long().clamp(max=50 if x.shape[0] > 1 else 5),
    "the truth of a size": lambda x: x.clamp(max=50.0 if x.shape[0] - 1 else 5.0),
    "every third size": lambda x: x.clamp(max=5.0 if x.shape[0] % 3 == 1 else 50.0),
    "two sizes": lambda x: x.clamp(max=5.0 if bool(x.shape[0] == 1) + bool(x.shape[1] == 1) == 2 else 50.0),
}


@pytest.mark.parametrize("name", BRANCHES_AT_1)
def test_a_branch_at_1_that_only_large_values_show(name):
    model = Net(lambda _, x: BRANCHES_AT_1[name](x))
    program, refused = program_of(model, (torch.ones(3, 5),), [(0, 1)]), []
    for shape in itertools.product((1, 2, 4), (1, 5)):
        try:
            assert_right(program(x := torch.full(shape, 30.0)), results_of(model, [x]))
        except nd.GgmlNdError:
            refused.append(shape)
    assert (1, 1) in refused and (2, 5) not in refused


def test_port_prints_the_sizes_that_fit_and_tries_their_ends(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        """import torch
class Net(torch.nn.Embedding):
    def forward(self, x):
        return x + self.weight[: x.shape[1]], x[:, 2:].sum(1)
def net():
    return Net(40, 3), torch.randn(2, 5, 3)
"""
    )
    status, output, errors = cli("port", f"{tmp_path}/net.py:net", "-o", tmp_path / "port", "--shape", "b,n,3")
    assert status == 0 and "n <= 40" in output.partition("sizes that fit:")[2], output + errors
    assert "error at b=1, n=1:" in output and "error at b=1, n=40:" in output


def test_a_decoder_takes_one_token_and_a_full_context(tmp_path):
    from ggml_nd.tools.port.sources import allow_torchvision

    allow_torchvision()
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_layers": 2, "num_heads": 2, "max_position_embeddings": 24}
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["global", "local"], 1]], window_size=4)
    model = Net(lambda m, ids: m.net(ids, use_cache=False).logits, net=transformers.GPTNeoForCausalLM(config))
    port = Ported(tmp_path, model, (torch.randint(30, (2, 7)),), [(0, 1)])
    for shape in ((1, 1), (3, 24)):
        port.assert_right(torch.randint(30, shape))
    assert "<= 24 does not hold" in port.refusal(torch.randint(30, (1, 25)))
    assert "i32 (batch, inputs_0_1), from 0 to 29" in (port.folder / "model.h").read_text()
    assert "whole numbers" not in port.source
