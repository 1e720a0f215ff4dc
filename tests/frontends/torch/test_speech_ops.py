"""What speech models need: recurrent layers at open lengths, repeats by durations, and noise."""

import numpy as np
import pytest
from ports import outputs_of

import ggml_nd as nd

torch = pytest.importorskip("torch")
from torch_ports import Net, Ported, assert_right, results_of  # noqa: E402

nn, randn = torch.nn, torch.randn


@pytest.mark.parametrize(
    ("layer", "is_old"),
    [
        (lambda: nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True), False),
        (lambda: nn.LSTM(6, 3, bias=False), True),
        (lambda: nn.GRU(6, 5, 2, bidirectional=True), True),
    ],
)
def test_recurrent_layers_at_open_lengths(layer, is_old, tmp_path):
    model = Net(lambda m, x: m.rnn(x), rnn=layer())
    port = Ported(tmp_path, model, (randn(4, 7, 6),), [(0, 1)], is_old)
    assert "for (int64_t t = 0; t < n_steps; t++)" in port.source
    for shape in ((1, 1), (3, 11), (300, 2), (2, 300)):
        port.assert_right(randn(*shape, 6))
    assert_right(port.program(x := randn(3, 9, 6)), results_of(model, [x]))
    if is_old:
        port.assert_right(x, device="vulkan", tolerance=5e-3)


def test_the_longest_loop(tmp_path):
    port = Ported(tmp_path, Net(lambda m, x: m.rnn(x), rnn=nn.GRU(2, 2)), (randn(7, 1, 2),), [(0,)])
    port.assert_right(randn(8192, 1, 2))
    assert "<= 8192 does not hold" in port.refusal(randn(8193, 1, 2))


def test_repeats_by_durations(tmp_path):
    model = Net(lambda _, x, frames, like: x.repeat_interleave(frames, 0, output_size=like.shape[0]) + like)
    port = Ported(tmp_path, model, (randn(3, 4), torch.tensor([2, 1, 4]), randn(7, 4)), [(), (), (0,)])
    for frames in ([5, 0, 4], [0, 0, 2], [1, 0, 0]):
        port.assert_right(randn(3, 4), torch.tensor(frames), randn(sum(frames), 4))
    for frames in ([5, 0, 5], [5, 0, 3], [5, -1, 5]):
        assert "an index holds" in port.refusal(randn(3, 4), torch.tensor(frames), randn(9, 4))


def test_noise_becomes_named_inputs(tmp_path):
    def forward(_, x):
        return x * torch.randn_like(x) + torch.empty(len(x.T)).uniform_(2, 5) - torch.normal(x, 3.0)[0]

    port = Ported(tmp_path, Net(forward), (randn(3, 4),), [(0,)])
    assert all(
        f"  {name}: f32 (" in (port.folder / "model.h").read_text() for name in ("noise", "uniform_noise", "noise2")
    )
    x, a, b, c = (np.random.default_rng(n).random(shape, "f4") for n, shape in enumerate([(5, 4), (5, 4), 4, (5, 4)]))
    for found in (port.program(x, a, b, c), outputs_of(port.main, port.weights, [x, a, b, c])):
        assert_right(found, [x * a + (2 + 3 * b) - (x + 3 * c)[0]])
    with pytest.raises(nd.GgmlNdError, match="takes 4 arrays, not 1"):
        port.program(x)
