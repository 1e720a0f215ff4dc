"""Models on the kernels of ggml_nd.h, beside PyTorch, from Python and as compiled ports."""

import re

import numpy as np
import pytest

import ggml_nd as nd

torch = pytest.importorskip("torch")

import ports  # noqa: E402
from torch_ports import Net, Ported, assert_right, program_of, results_of  # noqa: E402

nn, F = torch.nn, torch.nn.functional


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def native(module, *example, open_axes=None, threads=2):
    return program_of(module, example, open_axes, ctx=nd.Context(native=True, threads=threads))


def assert_matches(program, module, *inputs):
    assert_right(program(*inputs), results_of(module, inputs), 2e-5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


CONVOLUTIONS = {
    "3x3": lambda: nn.Conv2d(32, 40, 3, padding=1),
    "strided": lambda: nn.Conv2d(32, 7, (5, 2), (2, 3), (1, 2), bias=False),
    "1x1": lambda: nn.Conv2d(32, 70, 1),
    "grouped": lambda: nn.Conv2d(32, 48, 3, padding=2, dilation=2, groups=2),
    "narrow groups": lambda: nn.Conv2d(32, 32, 3, 2, 1, groups=8),
    "depthwise": lambda: nn.Conv2d(32, 32, 5, padding=2, groups=32),
    "depthwise, twice": lambda: nn.Conv2d(32, 64, 3, groups=32, padding="same"),
    "reflected": lambda: nn.Conv2d(32, 16, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(32, 20, 4, 2, 1),
}


@pytest.mark.parametrize("make", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_convolutions_at_open_sizes(make):
    module = Net(lambda self, x: F.silu(self.conv(x)), conv=make())
    program = native(module, noise(2, 32, 9, 12), open_axes=[(0, 2, 3)])
    assert "im2col" not in program.to_c()
    for shape in ((1, 32, 7, 8), (3, 32, 30, 17), (2, 32, 9, 12)):
        assert_matches(program, module, noise(*shape))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(24, 24, 7, padding=9, dilation=3), (2, 24, 300)),
        (lambda: nn.Conv1d(1, 20, 10, 5), (1, 1, 333)),
        (lambda: nn.Conv1d(24, 24, 31, padding=15, groups=24), (1, 24, 50)),
        (lambda: nn.ConvTranspose1d(24, 10, 8, 4, 2), (2, 24, 33)),
        (lambda: nn.Conv3d(16, 18, 3, padding=1), (1, 16, 3, 12, 12)),
    ],
)
def test_convolutions_of_one_and_three_dims(make, shape):
    module = Net(lambda self, x: F.leaky_relu(self.conv(x)), conv=make())
    assert_matches(native(module, noise(*shape)), module, noise(*shape))


class Block(nn.Module):
    """Each kind of node that the kernels fuse, with a result that is both an output and read again."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv, self.norm = nn.Conv2d(3, 32, 3, 2), nn.Conv2d(32, 32, 3, 1, 1), nn.GroupNorm(4, 32)
        self.gate, self.head, self.last_norm = nn.Conv2d(32, 32, 1), nn.Linear(32, 64), nn.LayerNorm(64)

    def forward(self, x):
        x = F.hardswish(self.stem(x))
        y = F.silu(self.norm(self.conv(x)))
        z = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid() + x
        return y, self.last_norm(F.gelu(self.head(z.flatten(2).mT)))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_block_in_channels_last(threads):
    module = Net(lambda self, x: self.block(x), block=Block())
    program = native(module, noise(2, 3, 33, 30), open_axes=[(0, 2, 3)], threads=threads)
    assert {"ggml_nd_conv", "ggml_nd_group_norm", "ggml_pool_2d"} <= set(re.findall(r"\w+", program.to_c()))
    for shape in ((1, 3, 5, 5), (2, 3, 33, 30), (1, 3, 70, 41), (2, 3, 33, 30)):
        assert_matches(program, module, noise(*shape))


def test_a_group_norm_keeps_a_small_spread_beside_a_large_mean():
    module = Net(lambda self, x: self.norm(x.mT), norm=nn.GroupNorm(2, 32))
    x = noise(1, 700, 32) + 300
    assert_right(native(module, x)(x), results_of(module.double(), [x.double()]), 1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spreads_no_farther_than_in_pytorch(value):
    module, x = Net(lambda self, x: self.conv(x), conv=nn.Conv2d(16, 40, 3, 1, 1)), noise(2, 16, 22, 21)
    program = native(module, x)
    x[0, 3, 9, 9] = x[1, 0, 21, 20] = value
    np.testing.assert_allclose(program(x), results_of(module, [x])[0], atol=1e-5)


@pytest.mark.parametrize(("size", "padding"), [(21, 1), (22, 1), (23, 1), (24, 1), (23, 0), (23, 2), (22, 2)])
def test_faint_windows_keep_their_own_precision(size, padding):
    conv = nn.Conv2d(16, 16, 3, padding=padding, bias=False)
    module, x = Net(lambda self, x: F.normalize(self.conv(x), dim=1), conv=conv), noise(2, 16, size, size)
    program = native(module, x)
    x[0, :, 3:6, 7:10] = x[0, :, -3:, -3:] = x[0, :, 9:14, :2] = x[0, :, -2:, :5] = 0
    x[1, :, 5:12, 6:9] *= 1e-4
    x[1, 2, 15, 15] = 1e6
    assert_matches(program, module, x)


def test_a_filter_of_ones_counts_exactly():
    module = Net(lambda self, x: F.conv2d(x, self.ones, padding=1), ones=torch.ones(16, 16, 3, 3))
    x = (noise(1, 16, 20, 20) > 0).float()
    np.testing.assert_array_equal(native(module, x)(x), results_of(module, [x])[0])


def test_attention_with_no_queries():
    module = Net(lambda self, q: F.scaled_dot_product_attention(q, self.k, self.k, self.bias))
    module.k, module.bias = noise(2, 3, 30, 8), noise(2, 1, 1, 30)
    program = native(module, noise(2, 3, 20, 8), open_axes=[(2,)])
    assert "ggml_nd_attention(" in program.to_c() and program(noise(2, 3, 0, 8)).shape == (2, 3, 0, 8)


@pytest.mark.parametrize("bias_shape", [(1, 3, 49, 49), (4, 3, 49, 49), (4, 1, 1, 49), (49, 49)], ids=str)
def test_attention_with_a_bias_that_f16_would_round(bias_shape):
    def attend(self, x):
        return (x @ x.mT * 0.2 + self.bias).softmax(-1) @ x.cos()

    module, x = Net(attend, bias=noise(*bias_shape) * 30), noise(4, 3, 49, 32)
    program = native(module, x)
    assert "ggml_nd_attention(" in program.to_c()
    assert_matches(program, module, x)


@pytest.mark.parametrize("is_native", [False, True])
def test_a_growing_concat_starts_from_the_last_one(is_native):
    def dense_block(_, x):
        parts = [x]
        for _ in range(6):
            parts.append(torch.cat(parts, 1).sum(1, keepdim=True).sin())
        return torch.cat(parts, 1)

    module, x = Net(dense_block), noise(2, 3, 4)
    program = program_of(module, (x,), ctx=nd.Context(native=is_native))
    assert program.to_c().count("ggml_concat(") == 6
    assert_matches(program, module, x)


def test_a_weight_that_is_an_input_is_never_packed():
    module, x = Net(lambda _, x, w, v: F.linear(F.conv2d(x, w).flatten(2).mT, v)), noise(1, 16, 14, 14)
    program = native(module, x, noise(16, 16, 3, 3), noise(32, 16))
    for shift in (0, 1):
        assert_matches(program, module, x, noise(16, 16, 3, 3) + shift, noise(32, 16) - shift)


def test_state_that_is_multiplied_is_never_packed():
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("matrix", torch.eye(32))

        def forward(self, x):
            y = F.linear(x, self.matrix).tanh()
            self.matrix.add_(y)
            return y

    module, x = Memory().eval(), noise(32, 32) / 8
    program = nd.from_torch(module, (x,), ctx=nd.Context(native=True))
    for _ in range(3):
        assert_right(program(x), results_of(module, [x]))


@pytest.mark.slow
def test_a_compiled_port_with_its_profile(tmp_path):
    module, x = Net(lambda self, x: self.block(x), block=Block()), noise(2, 3, 33, 30)
    ported = Ported(tmp_path, module, (x,), [(0, 2, 3)], ctx=nd.Context(native=True), level="-O1")
    for shape in ((1, 3, 5, 5), (3, 3, 70, 41)):
        ported.assert_right(noise(*shape), tolerance=2e-5)
    status, text = ports.attempt(ported.main, ported.weights, {"input.0": x.numpy()}, "--profile")
    assert status == 0 and "ND_CONV 3x3" in text and "ND_GROUP_NORM" in text and "SILU" not in text, text
    x[0, 0, 0, 0] = np.nan
    found = ports.outputs_of(ported.main, ported.weights, [x])
    for ours, theirs in zip(found, results_of(module, [x]), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)

    ported.program.save(tmp_path / "small", weights="q8_0")
    assert (tmp_path / "small/model.gguf").stat().st_size < 0.6 * ported.weights.stat().st_size
