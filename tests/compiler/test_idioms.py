"""Idioms become ggml's own ops in a port, their near misses stay plain, and both give PyTorch's results."""

import math
import re

import pytest

import ggml_nd as nd

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402
from torch_ports import Net, Ported, assert_right, results_of  # noqa: E402

SIZE, LOWEST = 64, torch.finfo(torch.float32).min
FREQUENCIES = 1e4 ** -(torch.arange(0, SIZE, 2) / SIZE)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def calls(ported, function):
    """How often the model's own functions call this one."""
    return len(re.findall(rf"\b{function}\(ctx", ported.source.partition("// modules")[2] or ported.source))


def each_of(functions, **members):
    """A model whose results are those of the functions. Each gets inputs of its own, so that none shares a node."""

    def forward(m, *inputs):
        return tuple(f(m, *(x * (1 + at / 8) if x.ndim > 2 else x for x in inputs)) for at, f in enumerate(functions))

    return Net(lambda m, *inputs: m.inner(*inputs), inner=Net(forward, **members))


def heads(batch, n_tokens, n_heads=2):
    return torch.randn(batch, n_heads, n_tokens, SIZE)


def angles(x, frequencies, start=0):
    return (torch.arange(x.shape[-2]) + start).float()[:, None] * frequencies


def by_halves(x, turn, sign=-1, magnitude=1.0):
    turn, (a, b) = torch.cat([turn, turn], -1), x.chunk(2, -1)
    return x * (turn.cos() * magnitude) + torch.cat([b if sign > 0 else -b, a], -1) * (turn.sin() * magnitude)


def by_neighbours(x, cos, sin):
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def by_complex_numbers(x, turn):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(turn), turn)).flatten(-2)


def stored(table, x):
    return table[: x.shape[-2]]


TABLE = torch.arange(128.0)[:, None] * FREQUENCIES
TABLES = {
    "plain": FREQUENCIES,
    "uneven": FREQUENCIES / (1 + torch.arange(32) % 7),
    "cos": TABLE.cos(),
    "sin": TABLE.sin(),
}
ROTATIONS = [
    lambda m, x: by_halves(x, angles(x, m.plain)),
    lambda m, x: by_halves(x, angles(x, m.uneven, 5), magnitude=1.25),
    lambda m, x: by_halves(x, -angles(x, m.plain)),
    lambda m, x: torch.cat([by_halves(x[..., :16], angles(x, m.uneven[:8])), x[..., 16:]], -1),
    lambda m, x: by_neighbours(x, angles(x, m.plain).cos(), angles(x, m.plain).sin()),
    lambda m, x: by_neighbours(x, stored(m.cos, x), stored(m.sin, x)),
    lambda m, x: by_neighbours(x, *(table[(x[0, 0, :, 0] > 0) * 90] for table in (m.cos, m.sin))),
    lambda m, x: by_complex_numbers(x, angles(x, m.plain)),
]
NO_ROTATIONS = [
    lambda m, x: by_halves(x, angles(x, m.plain), sign=1),
    lambda m, x: by_halves(x, angles(x, m.plain, 0.5)),
    lambda m, x: by_halves(x, angles(x, m.plain) + 0.1),
    lambda m, x: by_neighbours(x, angles(x, m.plain).cos(), angles(x, m.uneven).sin()),
    lambda m, x: by_neighbours(x, stored(m.cos, x), stored(m.dented, x)),
    lambda m, x: by_neighbours(x, stored(m.exact_cos, x), stored(m.exact_sin, x)),
]


@pytest.mark.parametrize(("functions", "is_match"), [(ROTATIONS, True), (NO_ROTATIONS, False)])
def test_rope(tmp_path, functions, is_match):
    dented = TABLE.sin()
    dented[100, 3] += 0.01
    exact = torch.arange(8192.0).double()[:, None] * FREQUENCIES
    tables = TABLES | {"dented": dented, "exact_cos": exact.cos().float(), "exact_sin": exact.sin().float()}
    ported = Ported(tmp_path, each_of(functions, **tables), (heads(2, 9),), [(0, 2)])
    assert calls(ported, "rope") == is_match * len(functions)
    assert (calls(ported, "ggml_sin") == 0) == is_match
    for batch, n_tokens in ((1, 1), (3, 128)):
        ported.assert_right(heads(batch, n_tokens), tolerance=5e-5)


def distances(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def written(q, k, v, change):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return change(q @ k.mT / math.sqrt(SIZE), distances(q, k)).softmax(-1) @ v


def grouped(q, k, v, mask=None, **more):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **more)


SLOPES = 2.0 ** -torch.arange(2.0, 9, 2)[:, None, None]
ATTENTIONS = [
    lambda m, q, k, v, kept: grouped(q, k, v, is_causal=True),
    lambda m, q, k, v, kept: grouped(q, k, v, (distances(q, k) >= 0) & (distances(q, k) < 5)),
    lambda m, q, k, v, kept: grouped(q, k, v, distances(q, k).abs() <= 3),
    lambda m, q, k, v, kept: grouped(q, k, v, kept[:, None, None].bool() & (distances(q, k) >= 0)),
    lambda m, q, k, v, kept: written(q, k, v, lambda x, d: x.masked_fill(d < 0, -math.inf)),
    lambda m, q, k, v, kept: written(q, k, v, lambda x, d: x + (1 - kept[:, None, None].float()) * LOWEST),
    lambda m, q, k, v, kept: written(q, k, v, lambda x, d: ((x / 2).tanh() * 2).masked_fill(d < 0, LOWEST)),
    lambda m, q, k, v, kept: written(q, k, v, lambda x, d: (x - m.slopes * d).masked_fill(d < 0, LOWEST)),
    lambda m, q, k, v, kept: written(q, k, v, lambda x, d: x + m.slopes * ((d < 0).float() * -5)),
]
# f16 would round the first two biases, the third fill rounds the scores, and the last weights have another reader.
PLAIN_ATTENTIONS = [
    lambda m, q, k, v, kept: grouped(q, k, v, distances(q, k) * 0.1),
    lambda m, q, k, v, kept: written(q, k, v, lambda x, d: x - m.slopes * 1.1 * d),
    lambda m, q, k, v, kept: written(q, k, v, lambda x, d: x + (kept[:, None, None] == 0).float() * -9e8),
    lambda m, q, k, v, kept: (weights := (q[:, :2] @ k.mT).softmax(-1)) @ v + weights.amax(-1, True),
]


def attention_inputs(batch, n_tokens):
    """The batch's second item has no key at all, and its third none for its first queries."""
    kept = torch.ones(batch, n_tokens, dtype=torch.long)
    kept[1:2], kept[2:, :3] = 0, 0
    return heads(batch, n_tokens, 4), heads(batch, n_tokens), heads(batch, n_tokens), kept


@pytest.mark.parametrize(("functions", "is_match"), [(ATTENTIONS, True), (PLAIN_ATTENTIONS, False)])
def test_attention(tmp_path, functions, is_match):
    model = each_of(functions, slopes=SLOPES)
    ported = Ported(tmp_path, model, attention_inputs(3, 9), [(0, 2)] * 3 + [(0, 1)])
    assert calls(ported, "(?:causal_)?attention") == is_match * len(functions)
    assert calls(ported, "ggml_soft_max(?:_ext)?") == (not is_match) * len(functions)
    for batch, n_tokens in ((1, 1), (3, 70), (1, 300)):
        ported.assert_right(*attention_inputs(batch, n_tokens))


@pytest.mark.parametrize("native", [False, True])
def test_a_long_causal_attention_goes_in_pieces(tmp_path, native):
    model = each_of([lambda m, x, f=f: f(m, x[:, :2], x[:, 2:3], x[:, 3:], None) for f in ATTENTIONS[:2]])
    ported = Ported(tmp_path, model, (heads(1, 9, 4),), [(2,)], ctx=nd.Context(native=native))
    assert calls(ported, "causal_attention") == 2
    for n_tokens in (528, 529, 1500):  # one piece, one with a single query after it, and three
        ported.assert_right(x := heads(1, n_tokens, 4))
    assert_right(ported.program(x.numpy()), results_of(model, [x]))


def test_gated_activations(tmp_path):
    functions = [
        lambda m, x: F.silu(x[..., :8]) * x[..., 8:],
        lambda m, x: x[..., :8] * (x[..., 8:] * x[..., 8:].sigmoid()),
        lambda m, x: F.silu(m.gate(x)) * m.up(x),
        lambda m, x: F.relu(m.gate(x)) * m.up(x),
        lambda m, x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        lambda m, x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.045 * x**3))),
    ]
    model = each_of(functions, gate=torch.nn.Linear(16, 8), up=torch.nn.Linear(16, 8))
    ported = Ported(tmp_path, model, (torch.randn(2, 3, 16),), [(0, 1)])
    expected = {"ggml_swiglu": 1, "ggml_swiglu_split": 1, "ggml_reglu_split": 1, "gelu_tanh": 1, "ggml_tanh": 1}
    assert {name: calls(ported, name) for name in expected} == expected
    ported.assert_right(torch.randn(3, 5, 16) * 4, tolerance=2e-6)


def test_a_layer_norm_that_is_written_out(tmp_path):
    def written(x, axis, other):
        return (x - x.mean(axis, True)) * ((x - x.mean(other, True)).pow(2).mean(axis, True) + 1e-5).rsqrt()

    functions = [lambda m, x, axes=axes: written(x, *axes) for axes in ((-1, -1), (1, 1), (-1, 1))]
    ported = Ported(tmp_path, each_of(functions), (torch.randn(2, 32, 32),), [(0,)])
    assert (calls(ported, "safe_norm"), calls(ported, "ggml_sqr")) == (2, 1)
    ported.assert_right(torch.randn(3, 32, 32) + 2)


def test_a_few_long_rows_are_summed_without_a_copy(tmp_path):
    ported = Ported(tmp_path, each_of([lambda m, x: x.sum(1)]), (torch.randn(2, 3, 40),), [(0,)])
    assert (calls(ported, "summed_rows"), calls(ported, "ggml_sum_rows")) == (1, 0)
    ported.assert_right(torch.randn(5, 3, 40))


def test_rows_are_written_without_a_sort(tmp_path):
    functions = [
        lambda m, table, rows, places: table.index_copy(1, places, rows),
        lambda m, table, rows, places: table.transpose(0, 1).index_put((places,), rows.transpose(0, 1)),
        lambda m, table, rows, places: table.scatter(1, places[None, :, None].expand_as(rows), rows),
    ]
    example = (torch.randn(2, 9, 4), torch.randn(2, 3, 4), torch.tensor([7, 0, 2]))
    ported = Ported(tmp_path, each_of(functions), example, [(1,), (1,), (0,)])
    assert (calls(ported, "with_rows"), calls(ported, "ggml_argsort")) == (3, 0)
    ported.assert_right(torch.randn(2, 20, 4), torch.randn(2, 5, 4), torch.tensor([19, 3, 0, 8, 4]), tolerance=0)
    assert ported.refusal(*example[:2], torch.tensor([7, 9, 2]))


def test_a_mask_is_simplified_and_built_once(tmp_path):
    """transformers tests whether the positions hold several sequences, and hides nothing with a mask of ones."""

    def layer(m, q, positions):
        sequences = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
        is_kept = (sequences[:, :, None] == sequences[:, None]) & (distances(q, q) >= 0)
        return q + F.scaled_dot_product_attention(m.proj(q), q, q, (is_kept & torch.ones_like(is_kept))[:, None])

    def forward(m, q):
        positions = torch.arange(q.shape[2]).repeat(q.shape[0], 1)
        return m.layers[2](m.layers[1](m.layers[0](q, positions), positions), positions)

    inner = Net(forward, layers=torch.nn.ModuleList(Net(layer, proj=torch.nn.Linear(SIZE, SIZE)) for _ in range(3)))
    ported = Ported(tmp_path, Net(lambda m, q: m.inner(q), inner=inner), (heads(2, 9),), [(0, 2)])
    assert [calls(ported, name) for name in ("causal_mask", "causal_attention", "ggml_cumsum")] == [1, 1, 0]
    assert re.search(r"causal_mask\(ctx, x.*for \(", ported.source, re.DOTALL)
    ported.assert_right(heads(3, 40))
