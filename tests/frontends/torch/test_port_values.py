"""A port gives PyTorch's values or an error: for large integers, NaN, f16's range and long sums."""

import math

import numpy as np
import pytest
from ports import attempt
from support import other_ggml

import ggml_nd as nd

torch = pytest.importorskip("torch")
from torch_ports import Net, Ported, assert_right, program_of, results_of  # noqa: E402

nn, F, randn, tensor = torch.nn, torch.nn.functional, torch.randn, torch.tensor
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


GROWING = {
    "a hash of pairs": lambda m, i: m.table((i[1:] + 32000 * i[:-1]) % 1009),
    "a square in a module": lambda m, i: m.inner(i) % 2,
    "a sum": lambda m, i: (i * 300).cumsum(0) % 2,
    "a float": lambda m, i: (i * 1000.5).long() % 2,
    "an exponential": lambda m, i: ((i / 1700).exp().long() + 1) % 2,
    "terms that cancel": lambda m, i: i[None, :2] @ torch.stack([i[2], -i[2]])[:, None],
    "a shift": lambda m, i: (i << 10) ^ i,
    "a float's remainder": lambda m, i: (i * 1e5) % 7.0,
}


@pytest.mark.parametrize("name", GROWING)
def test_an_integer_that_f32_would_round_is_an_error(name, tmp_path):
    inner = Net(lambda m, i: m.table(i % 2).sum(-1).long() * 0 + i * i, table=nn.Embedding(2, 2))
    model, small = Net(GROWING[name], table=nn.Embedding(1009, 4), inner=inner), torch.randint(100, (9,))
    port, large = Ported(tmp_path, model, (small,)), torch.arange(9) + 31_000
    port.assert_right(small)
    assert "exact below 2^24" in port.refusal(large) and "whole numbers" in (port.folder / "model.h").read_text()
    with pytest.raises(nd.GgmlNdError, match=r"exact below 2\^24"):
        port.program(large)


def test_integers_with_a_known_range_need_no_test(tmp_path):
    def forward(m, ids):
        places = torch.arange(ids.shape[0])
        distances = (places[:, None] - places).abs()
        return m.table((distances + 3).clamp(max=7)).sum(1) * (ids != 2)[:, None] + (ids > 5).sum()

    port = Ported(tmp_path, Net(forward, table=nn.Embedding(8, 2)), (torch.arange(5),), [(0,)])
    port.assert_right(tensor([2, 2**30 + 1, 6]))
    assert "2^24" not in port.source + (port.folder / "model.h").read_text()


def test_a_bool_that_is_neither_0_nor_1_is_refused(tmp_path):
    port = Ported(tmp_path, Net(lambda _, mask: ~mask), (tensor([True, False]),))
    assert "input.0 holds 255, outside 0 to 1" in port.refusal(tensor([255, 0]))


LOSING_NAN = {
    "relu": lambda x: x.relu(),
    "clamp": lambda x: x.clamp(-1, 1),
    "leaky_relu": lambda x: F.leaky_relu(x),
    "hardsigmoid": F.hardsigmoid,
    "max pool": lambda x: F.max_pool1d(x, 2),
    "sort": lambda x: [*x.sort(), *x.sort(descending=True, stable=True)],
    "topk": lambda x: x.topk(2).values,
    "median": lambda x: x.median(-1).values,
    "hidden score": lambda x: x.masked_fill(torch.arange(4) == 1, -math.inf).softmax(-1),
}


@pytest.mark.parametrize("name", LOSING_NAN)
def test_nan_from_finite_values_comes_out(name, tmp_path):
    port = Ported(tmp_path, Net(lambda _, x: LOSING_NAN[name](x.sqrt() - 2)), (randn(2, 4).abs(),))
    port.assert_right(tensor([[9.0, -1, 1, 16], [1, 4, 25, 0]]))


@pytest.mark.parametrize("name", LOSING_NAN)
def test_nan_in_an_input_comes_out_or_is_an_error(name, tmp_path):
    model, x = Net(lambda _, x: LOSING_NAN[name](x * 2)), tensor([[3, math.nan, -1, 4], [1, 2, 5, 0]])
    port = Ported(tmp_path, model, (randn(2, 4),))
    assert_right(port.program(x), results_of(model, [x]))
    assert "an input holds NaN" in port.refusal(x)
    assert "without NaN or infinity" in (port.folder / "model.h").read_text()


@pytest.mark.parametrize(
    "source",
    [
        lambda x: x / x,
        lambda x: x.log(),
        lambda x: (x * 100).exp() - (x * 99).exp(),
        lambda x: x.asin(),
        lambda x: x.masked_fill(x < 1, -math.inf).softmax(-1),
        lambda x: x / x.norm(dim=-1, keepdim=True),
        lambda x: x**1.5,
        lambda x: (1 / (2 - x.exp())).sqrt(),
        lambda x: ((x.abs() + 0.1).sigmoid() - 0.9).sqrt(),
        lambda x: F.gelu(-x.abs() - 0.1).sqrt(),
        lambda x: (F.silu(x.abs() + 1) - 1).sqrt(),
        lambda x: x / (x * x + 1e-12).half().float(),
        lambda x: (1 - x.clamp(1e-9, 1 - 1e-9)).log() * (2 - x),
        lambda x: (x * 5e4) ** 8 - (x * 5e4) ** 8 / 2,
        lambda x: (x + (x < 1) * LOWEST + (x < 0.5) * LOWEST).softmax(-1),
        lambda x: x.masked_fill(torch.ones(2, 2).triu().bool(), -math.inf).softmax(-1),
        lambda x: (x + torch.full((2, 2), -math.inf).tril().T).softmax(-1),
    ],
)
def test_each_way_to_make_nan_is_seen(source):
    model, x = Net(lambda _, x: source(x).relu()), tensor([[0.0, 0], [-1, 2]])
    wanted = results_of(model, [x])
    assert np.isnan(wanted[0]).any()
    assert_right(program_of(model, (randn(2, 2),))(x), wanted)


def post_norm(m, x):
    for _ in range(60):
        x = x + m.linear(x).relu()
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-12).sqrt() * 5
    return x @ x.T


WITHOUT_NAN = {
    "a causal table": lambda m, x, n: (x @ x.T).masked_fill(m.lower[:n, :n] == 0, -math.inf),
    "a causal triangle": lambda m, x, n: (x @ x.T).masked_fill(torch.ones(n, n).triu(1).bool(), -math.inf),
    "a causal comparison": lambda m, x, n: (x @ x.T).where(torch.arange(n)[:, None] >= torch.arange(n), -math.inf),
    "an added causal mask": lambda m, x, n: x @ x.T / 2 + torch.full((n, n), -math.inf).triu(1),
    "a mask times the lowest number": lambda m, x, n: x @ x.T + (1 - x[:, 0].sign().abs() * x[:, 1]) * LOWEST,
    "windows of uneven length": lambda m, x, n: F.avg_pool1d(x.T, 2, 2, 0, True, False).sum() + x @ x.T,
    "adaptive windows": lambda m, x, n: F.adaptive_avg_pool1d(x.T, 3).sum() + x @ x.T,
    "many norms by hand": lambda m, x, n: post_norm(m, x),
}


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", WITHOUT_NAN)
def test_relu_stays_plain_where_no_nan_can_arise(name, is_open, tmp_path):
    def forward(m, x):
        return (WITHOUT_NAN[name](m, x, x.shape[0]).softmax(-1) @ x).relu()

    model = Net(forward, linear=nn.Linear(4, 4))
    model.register_buffer("lower", torch.ones(9, 9).tril())
    program = program_of(model, (randn(5, 4),), [(0,)] if is_open else None)
    assert_right(program(x := torch.rand(5, 4)), results_of(model, [x]), 1e-4)
    program.save(tmp_path / "port")
    assert "ggml_sigmoid" not in (tmp_path / "port" / "model.c").read_text()


@pytest.mark.parametrize(
    "hide",
    [
        lambda x, kept: torch.max(x + (1 - kept) * LOWEST, tensor(LOWEST)),
        lambda x, kept: (x + (1 - kept) * LOWEST).masked_fill(kept == 0, LOWEST),
        lambda x, kept: x.masked_fill(torch.arange(4) > 1, LOWEST).masked_fill(kept == 0, LOWEST),
        lambda x, kept: x.masked_fill(torch.arange(4) > 1, -math.inf).masked_fill(kept == 0, LOWEST),
    ],
)
def test_a_score_that_is_hidden_twice(hide, tmp_path):
    kept = tensor([[0.0, 0, 0, 0], [0, 1, 1, 0]])
    model = Net(lambda m, x, kept: hide(m.linear(x), kept).softmax(-1), linear=nn.Linear(4, 4))
    Ported(tmp_path, model, (randn(2, 4), torch.ones(2, 4))).assert_right(randn(2, 4), kept)


def test_a_fill_replaces_an_infinite_input(tmp_path):
    port = Ported(tmp_path, Net(lambda _, x, kept: x.where(kept, LOWEST).softmax(-1)), (randn(4), randn(4) > 0))
    port.assert_right(tensor([-math.inf, LOWEST, 2, 3]), torch.zeros(4).bool())


def test_an_ordinary_model_keeps_its_plain_relu_and_takes_a_mask_of_minus_infinity(tmp_path):
    def forward(m, x, mask):
        y = m.norm(m.conv(x)).relu().mT
        y = (y - y.mean(-1, keepdim=True)) / (y.var(-1, keepdim=True) + 1e-5).sqrt()
        return F.normalize(m.layer(y, mask)).relu()

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = Net(forward, conv=nn.Conv1d(3, 4, 1), norm=nn.BatchNorm1d(4), layer=layer)
    port = Ported(tmp_path, model, (randn(2, 3, 5), randn(5, 5)), target="cpu")
    port.assert_right(randn(2, 3, 5), torch.full((5, 5), -math.inf).triu(1))
    assert port.source.count("ggml_relu(") == 3 and "ggml_scale(ctx, cur, 0.0f)" not in port.source


@pytest.mark.parametrize(
    "function", [lambda x: F.max_pool1d(x, 2), lambda x: x.cumsum(1), lambda x: (-x).sqrt().clamp(max=3), torch.relu]
)
def test_an_infinite_input_gives_pytorchs_result_or_an_error(function, tmp_path):
    port, x = Ported(tmp_path, Net(lambda _, x: function(x)), (-randn(1, 300).abs(),)), -torch.ones(1, 300)
    x[:, :2] = -math.inf
    assert_right(port.program(x), results_of(port.module, [x]))
    if attempt(port.main, port.weights, {"input.0": x.numpy()})[0] == 0:
        port.assert_right(x)
    else:
        assert "an input holds NaN, an infinity" in port.refusal(x)


def gated(m, x):
    return F.rms_norm(m.down(F.silu(m.gate(x)) * m.up(x)), (32,))


LARGE = {
    "hidden values": (gated, 300, "f16"),
    "an input": (lambda m, x: m.up(x), 4e4, "f32"),
    "attention": (
        lambda m, x: F.scaled_dot_product_attention(*[x.view(1, 8, 64) / 4e4] * 2, x.view(1, 8, 64)),
        4e4,
        "f32",
    ),
    "a weight": (lambda m, x: F.linear(x, m.up.weight * 1e7), 1, "f16"),
}


@pytest.mark.parametrize("name", LARGE)
def test_operands_past_f16s_range(name, tmp_path):
    other_ggml()
    forward, size, weights = LARGE[name]
    model = Net(forward, **{part: nn.Linear(32, 32, bias=False) for part in ("gate", "up", "down")})
    port = Ported(tmp_path, model, (size * randn(16, 32),), is_old=True, weights=weights)
    for device in ("cpu", "vulkan"):
        port.assert_right(2 * size * randn(16, 32), device=device, tolerance=5e-3)


def test_inputs_far_larger_than_the_example_are_an_error_where_f16_overflows(tmp_path):
    other_ggml()
    model = Net(lambda m, x: m.linear(x * 2).sqrt(), linear=nn.Linear(64, 64))
    port = Ported(tmp_path, model, (randn(16, 64),), is_old=True, weights="f16")
    for device in ("cpu", "vulkan"):
        assert "past f16's range" in port.refusal(1e5 * randn(16, 64), device=device)
        port.assert_right(100 * torch.eye(64)[:16], device=device, tolerance=0.02)  # with the model's own NaN


def test_a_quantized_kernel_on_vulkan(tmp_path):
    other_ggml()
    model = Net(lambda m, x: m.conv(x), conv=nn.Conv1d(4, 8, 32, padding=16))
    port = Ported(tmp_path, model, (randn(1, 4, 64),), is_old=True, weights="q8_0")
    assert nd.load_gguf(port.weights)["conv.weight"].dtype == np.uint8
    port.assert_right(randn(1, 4, 64), device="vulkan", tolerance=0.02)


def test_a_long_running_sum_does_not_drift(tmp_path):
    port = Ported(tmp_path, Net(lambda _, x: x.cumsum(1)), (randn(2, 9),), [(1,)])
    steps = (200 + 30 * torch.sin(torch.arange(240_000) / 5000)) / 24_000
    port.assert_right(torch.stack([steps, -9 * steps]), tolerance=2e-7)
    x = tensor([[1, math.inf, 2], [1, math.nan, 2]])
    assert_right(port.program(x), results_of(port.module, [x]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.half().float() - x,
        lambda x: x.bfloat16().float() - x,
        lambda x: (x.half() * 3 + 1).float(),
        lambda x: (x * 100).to(torch.float16).float(),
        lambda x: torch.zeros(4, dtype=torch.bfloat16).copy_(x).float(),
        lambda x: (x[0] - torch.arange(2.0)).softmax(0, dtype=torch.bfloat16).float(),
        lambda x: torch.stack([x[0], x[3]]).sum(dtype=torch.half).float(),
    ],
)
def test_a_models_own_rounding_is_kept(function, tmp_path):
    Ported(tmp_path, Net(lambda _, x: function(x)), (randn(4),)).assert_right(
        tensor([2049.0, 4099, 0.1, -683]), tolerance=0
    )


def test_a_type_that_ggml_lacks_is_refused_where_it_matters():
    with pytest.raises(nd.GgmlNdError, match="a float of 8 bits"):
        program_of(Net(lambda _, x: x.to(torch.float8_e4m3fn).float()), (randn(4),))
    with pytest.raises(nd.GgmlNdError, match=r"needs f64(.|\n)*x.double\(\) \+ 1e8"):
        program_of(Net(lambda _, x: ((x.double() + 1e8) - 1e8).float()), (randn(4),))
    assert_right(program_of(Net(lambda _, x: x.double().sin()), (x := randn(4),))(x), [x.sin().numpy()])


def test_the_angle_of_a_real_number_has_pytorchs_sign(tmp_path):
    def forward(m, x, y, z):
        spectrum = torch.stft(x, 20, 5, window=m.window, center=False, return_complex=True)
        return spectrum.angle(), torch.fft.fft(x[:, :6]).angle(), torch.atan2(y, z)

    ends = tensor([0.0, -0.0, 1, -1, math.inf, -math.inf])
    y, z = (x.flatten() for x in torch.meshgrid(ends, ends, indexing="ij"))
    port = Ported(tmp_path, Net(forward, window=torch.hann_window(20)), (randn(8, 60), randn(36), randn(36)))
    port.assert_right(randn(8, 60), y, z, tolerance=1e-4)


@pytest.mark.parametrize("name", ["log1p", "expm1", "sinh", "erf", "asinh", "atanh", "erfc"])
def test_a_small_result_keeps_its_digits(name):
    x = torch.logspace(-20, 0.9 if name != "atanh" else -0.1, 300)
    x = torch.cat([x, -x[x < 1]])
    found = program_of(Net(lambda _, x: getattr(torch, name)(x)), (x,))(x)
    np.testing.assert_allclose(found, getattr(torch, name)(x).numpy(), rtol=1e-5)
