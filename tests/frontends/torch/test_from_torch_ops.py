"""ATen ops and PyTorch's layers, each in a small module, against PyTorch at the example's sizes and at others."""

import contextlib
import math

import gguf
import numpy as np
import ports
import pytest

import ggml_nd as nd

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

EXAMPLE, OTHERS = {"b": 2, "n": 7}, [{"b": 3, "n": 12}, {"b": 1, "n": 5}]


class Module(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, inputs):
        return self.function(*self.layers, *inputs)


def inputs_at(shapes, sizes):
    return [torch.randn([sizes.get(size, size) for size in shape]) for shape in shapes]


def ported(module, shapes):
    names = [{axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if size in EXAMPLE} for shape in shapes]
    return nd.from_torch(module.eval(), (inputs_at(shapes, EXAMPLE),), dynamic_shapes=(names,))


def assert_same(program, module, inputs):
    with torch.no_grad():
        wanted = torch.utils._pytree.tree_leaves(module([x.clone() for x in inputs]))
    found = program(*inputs)
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.numpy().dtype)
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-4, atol=2e-5)


def check(function, *shapes, layers=()):
    torch.manual_seed(0)
    module = Module(function, *layers)
    program = ported(module, shapes)
    for sizes in [EXAMPLE, *OTHERS]:
        assert_same(program, module, inputs_at(shapes, sizes))


def places(x, count):
    """Indices that depend on the data, with repeats."""
    return (x.abs() * 100).long() % count


def written(x, index, values):
    x = x.clone()
    x[index] = values
    return x


ROWS, CUBE, IMAGE = ("b", "n"), ("b", "n", 4), ("b", 3, "n", 6)
CASES = {
    "scatter": (lambda x, y: x.scatter(1, places(y, 5), y), CUBE, CUBE),
    "scatter into a part": (lambda x, y: x.scatter(-1, places(y[:, :2, :3], 4), y), CUBE, CUBE),
    "scatter a number": (lambda x: torch.zeros_like(x).scatter_(-1, x.topk(2).indices, 1.5), CUBE),
    "scatter_add": (lambda x, y: x.scatter_add(1, places(y, 3), y), CUBE, CUBE),
    "index_copy": (lambda x, y: x.index_copy(1, y[0, :, 0].argsort(), y), CUBE, CUBE),
    "index_add": (lambda x, y: x.index_add(1, places(y[0, :, 0], 4), y, alpha=2), CUBE, CUBE),
    "index_put apart": (lambda x: written(x, (0, slice(None), x[0, 0].argsort()[:2] - 4), x[-1, :, 2:]), CUBE),
    "index_put in two axes": (
        lambda x, y: written(x, (torch.arange(x.shape[0]), slice(None), places(y[:, 0], 4)), y),
        CUBE,
        ROWS,
    ),
    "index_put at known places": (lambda x: written(x, (slice(None), [3, 0]), x[:, 1:3] * 2), CUBE),
    "index_put under a mask": (lambda x: written(x, (slice(None), x[0, :, 0] > 0), 3.0), CUBE),
    "masked_scatter": (lambda x, y: x.masked_scatter(x[..., :1] > 0, y), CUBE, CUBE),
    "stable sort": (
        lambda x: [*x.round().sort(stable=True, dim=1), x.round().argsort(stable=True, descending=True)],
        CUBE,
    ),
    "histc": (lambda x: torch.histc(x, 5, -1, 1), ROWS),
    "bucketize": (
        lambda x: [torch.bucketize(x.round(), torch.tensor([-1.0, 0, 2]), right=r) for r in (False, True)],
        ROWS,
    ),
    "searchsorted": (lambda x, y: torch.searchsorted(x.sort().values, y), ROWS, ("b", 3)),
    "grid_sample": (
        lambda x, grid: [
            F.grid_sample(x, grid, mode, padding, corners)
            for mode, padding, corners in [
                ("bilinear", "reflection", False),
                ("bilinear", "border", True),
                ("nearest", "zeros", False),
                ("bicubic", "reflection", True),
            ]
        ],
        (2, 3, 5, 4),
        (2, 6, 3, 2),
    ),
    "grid_sample at open sizes": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), IMAGE, ("b", 4, "n", 2)),
    "grid_sample in 3-d": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        (2, 2, 3, 4, 5),
        (2, 2, 3, 4, 3),
    ),
    "cdist": (lambda x, y: [torch.cdist(x, y), torch.cdist(x, y, 1)], CUBE, ("b", 30, 4)),
    "products": (
        lambda x: [x.cumprod(-1), x.prod(-1, keepdim=True), (x > 0).cumprod(-1), x[0, 0].prod()],
        ("b", "n", 5),
    ),
    "angles": (lambda x, y: [torch.atan2(x, y.round()), x.atan(), x.tanh().asin(), x.tanh().acos()], ROWS, ROWS),
    "hyperbolic inverses": (lambda x: [(x / 9).atanh(), x.asinh(), (x.abs() + 1).acosh()], ROWS),
    "pools with indices": (
        lambda x: [*F.max_pool2d(x, 2, return_indices=True), *F.adaptive_max_pool2d(x, 2, return_indices=True)],
        IMAGE,
    ),
    "the logarithm of 0 as an integer": (
        lambda x: torch.where(places(x, 9) < 2, places(x, 9), (places(x, 9).log() * 3).long()),
        ROWS,
    ),
    "indices that count": (
        lambda x: [
            x[torch.arange(x.shape[0])[:, None, None], torch.arange(x.shape[1])],
            x[torch.arange(x.shape[0]), torch.arange(x.shape[1])[:, None]],
            x[torch.arange(x.shape[0]), torch.arange(x.shape[0])],
            x[torch.zeros(3, 1, dtype=torch.long), torch.arange(2, x.shape[1])],
            x[torch.arange(x.shape[0])[:, None], torch.arange(x.shape[1]) - 1],
        ],
        ROWS,
    ),
    "antialias at open sizes": (
        lambda x: [
            F.interpolate(x, (6, x.shape[2]), mode="bicubic", antialias=True),
            F.interpolate(x, (4, x.shape[2]), mode="bilinear", antialias=True, align_corners=True),
        ],
        IMAGE,
    ),
    "instance norm": (lambda x: F.instance_norm(x), IMAGE),
    "softmax with a type": (lambda x: [x.softmax(1, torch.float64).float(), x.log_softmax(0, torch.float32)], ROWS),
    "a size as a number": (lambda x: x * x.shape[1] ** -0.5 + torch.tensor(x.shape[1]).log(), ROWS),
    "median": (lambda x: x.median(-1).values, CUBE),
    "stft": (lambda x: torch.stft(x, 8, 2, window=torch.hann_window(8), return_complex=True).abs(), ("b", 20)),
    "fft": (lambda x: [torch.fft.fftn(x, dim=(1, 2)).real, torch.fft.irfft(torch.fft.rfft(x) * 2)], ("b", 3, 4)),
    "complex sums": (
        lambda x: [(z := torch.fft.rfft(x, norm="ortho") + x[:, :1]).conj().imag * 1, z[:, 1].angle()],
        ROWS,
    ),
    "the first of an open axis": (lambda x: x - x[:, :1] * x[-1:], ROWS),
    "pixels as bytes": (lambda x: (x.sigmoid() * 255).round().byte() / 255, ROWS),
    "erfc and hypot": (lambda x: [x.erfc(), x.hypot(x + 1)], ROWS),
    "halves of an open axis": (lambda x: x.chunk(2, 1), ROWS),
    "shifts": (lambda x: [places(x, 9) >> 1, places(x, 9) << 1], ROWS),
    "bits": (
        lambda x, y: [
            (i := places(x, 999) - 500) & (j := places(y, 99) - 9),
            i | j,
            i ^ j,
            ~i,
            i & 15,
            i ^ -6,
            i >> j % 5,
        ],
        ROWS,
        ROWS,
    ),
    "bytes wrap around": (
        lambda x: [(b := places(x, 256).byte()) >> 4, b << 3, ~b, b * 3 + 200, b & 0xF0, b.char() - 100],
        ROWS,
    ),
    "scatter_reduce": (
        lambda x, y: [
            x.scatter_reduce(2, places(y, 3), y, kind, include_self=is_included)
            for kind in ("sum", "prod", "mean", "amax", "amin")
            for is_included in (True, False)
        ],
        CUBE,
        CUBE,
    ),
    "scatter_reduce of integers": (
        lambda x, y: [
            places(x, 9).scatter_reduce(1, places(y, 3), places(y, 7) - 4, kind) for kind in ("mean", "amax")
        ],
        ROWS,
        ROWS,
    ),
    "index_reduce": (lambda x, y: x.index_reduce(1, places(y[0, :, 0], 3), y, "amin", include_self=False), CUBE, CUBE),
    "bags": (
        lambda table, x: [
            *(F.embedding_bag(places(x, 5), table, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")),
            F.embedding_bag(places(x[0], 5), table, torch.tensor([0, 2, 2]), mode="sum", per_sample_weights=x[-1]),
            F.embedding_bag(places(x[0], 5), table, torch.tensor([0, 0, 3]), mode="max"),
        ],
        (5, 3),
        ROWS,
    ),
    "complex arithmetic": (
        lambda x, y: [
            torch.view_as_real(found)
            for z, w in [(torch.complex(x, y), torch.complex(y + 3, x))]
            for found in (
                z / w,
                1 / w,
                z / (1 + z.abs()),
                z * (1 + 2j) - 1j,
                2 - z,
                (1j * x).exp(),
                w.log(),
                w.sqrt(),
                z**2,
                -z.sum(1),
                z @ w.mT.conj(),
                torch.einsum("bn,cn->bc", z, x + 0j),
                torch.where(x > 0, z, y),
                torch.cat([z, x]).mean(0),
                F.pad(z, (1, 0)),
                z.sgn(),
                torch.zeros_like(z) + x,
            )
        ],
        (3, "n"),
        (3, "n"),
    ),
    "istft": (
        lambda x, y: torch.istft(x.exp() * torch.exp(1j * y), 8, 2, window=torch.hann_window(8)),
        ("b", 5, 9),
        ("b", 5, 9),
    ),
    "cond on a value": (
        lambda x: [torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (sign * x,)) for sign in (1, -1)],
        ROWS,
    ),
    "cond on a size": (
        lambda x: torch.cond(x.shape[1] > 6, lambda y: y.sqrt().nan_to_num(), lambda y: y * 2, (x,)),
        ROWS,
    ),
    "cond in a cond": (
        lambda x: torch.cond(
            x.sum() > 0,
            lambda y: (torch.cond(y[0, 0] > 0, torch.exp, torch.neg, (y,)), y + 1),
            lambda y: (y * 2, y - 1),
            (x,),
        ),
        ROWS,
    ),
    "a mask of bytes": (lambda x: (x > 0).to(torch.uint8).sum(1), ROWS),
}


@pytest.mark.parametrize("name", CASES)
def test_op(name):
    check(*CASES[name])


LAYERS = {
    "lstm": (lambda: nn.LSTM(4, 3, batch_first=True), ("b", 2, 4)),
    "gru": (lambda: nn.GRU(4, 3), (2, "b", 4)),
    "instance norm": (lambda: nn.InstanceNorm2d(3, affine=True), IMAGE),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), CUBE),
}


def test_bilinear():
    check(lambda layer, x, y: layer(x, y), CUBE, ("b", "n", 3), layers=[nn.Bilinear(4, 3, 5)])


def test_a_program_that_was_decomposed_before_it_was_saved(cli, tmp_path):
    layers = [nn.ReflectionPad2d(1), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.ReplicationPad2d(1)]
    layers += [nn.AdaptiveAvgPool2d(5), nn.AdaptiveMaxPool2d(4), nn.LayerNorm(4), nn.AdaptiveAvgPool3d((2, 3, 4))]
    layers += [nn.Flatten(1, 2), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.AdaptiveAvgPool1d(3)]
    exported = torch.export.export(nn.Sequential(*layers).eval(), (torch.randn(2, 4, 6, 7),))
    torch.export.save(exported.run_decompositions(), tmp_path / "net.pt2")
    status, output, errors = cli("port", tmp_path / "net.pt2", "-o", tmp_path / "port")
    assert status == 0, output + errors


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    make, shape = LAYERS[name]
    check(lambda layer, x: layer(x), shape, layers=[make()])


def test_experts_in_compiled_c_with_quantized_weights(tmp_path):
    class Experts(nn.Linear):
        def forward(self, x):
            chosen, order = x[:, :3].argmax(-1).sort()
            ends = torch.histc(chosen.float(), 3, 0, 2).cumsum(0, dtype=torch.int32)
            rows = F.grouped_mm(x[order].bfloat16(), self.weight.bfloat16().mT, offs=ends).float()
            return torch.empty_like(rows).index_copy_(0, order, rows)

    torch.manual_seed(0)
    module = Module(lambda layer, x: layer(x), Experts(1, 1))
    module.layers[0].weight = nn.Parameter(torch.randn(3, 8, 32), requires_grad=False)
    ported(module, [("n", 32)]).save(folder := tmp_path / "port", weights="q8_0")
    assert [x.tensor_type.name for x in gguf.GGUFReader(folder / "model.gguf").tensors] == ["Q8_0"]
    x = torch.randn(13, 32)
    ports.assert_close(ports.outputs_of(ports.build(folder), folder / "model.gguf", [x]), [module([x])], 3e-2)


def test_distances_fall_into_the_same_logarithmic_buckets():
    def buckets(x):
        distances = torch.arange(1, x.shape[0] + 1).float()
        scales = [(8, 128), (16, 128), (80, 800), (128, 511), (7, 63), (3, 81)]
        return [((distances / near).log() / math.log(far / near) * near).long() for near, far in scales]

    assert_same(ported(Module(buckets), [("n",)]), Module(buckets), [torch.zeros(2000)])


def test_sizes_of_one_name_are_equal_and_inputs_may_go_to_kwargs(cli, tmp_path):
    (tmp_path / "masked.py").write_text(
        """
import torch
class Masked(torch.nn.Module):
    def forward(self, x, **more):
        return x + more["bias"].view(x.shape[0], -1, 3)
def make():
    return Masked(), {"x": torch.randn(2, 5, 3), "bias": torch.randn(2, 3)}
"""
    )
    shapes = ["--shape", "x=b,n,3", "--shape", "bias=b,3"]
    status, output, errors = cli("port", f"{tmp_path}/masked.py:make", "-o", tmp_path / "port", *shapes)
    assert status == 0, errors
    assert "error at b=3, n=6" in output and "error at b=1, n=1" in output


def test_a_batch_of_1_stays_allowed_where_a_weight_is_expanded_to_it():
    check(
        lambda layer, x: torch.cat([layer.weight[None].expand(x.shape[0], -1, -1), x], 1),
        CUBE,
        layers=[nn.Linear(4, 1)],
    )


BRANCHES = {
    "at 1": lambda x: x + 1 if x.shape[1] > 1 else x,
    "at 2": lambda x: x + 1 if x.shape[1] > 2 else x,
    "equal": lambda x: x + 1 if x.shape[1] == x.shape[0] else x * 2,
    "odd": lambda x: x + 1 if x.shape[1] % 2 else x,
    "either": lambda x: x + 1 if (x.shape[1] > 20) | (x.shape[0] > 2) else x * 2,
    "squeeze": lambda x: x.squeeze().sum(0),
    "clamped slice": lambda x: x[:, 2:9].sum(1) + x[:, -3:].sum(1),
    "rounded": lambda x: x[:, : round(x.shape[1] / 2)].sum(1),
    "scaled": lambda x: x[:, : int(x.shape[1] * 0.75)].sum(1),
    "chunks": lambda x: sum(part.sum(1) * at for at, part in enumerate(x.split(4, 1))),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_at_each_size_a_program_is_right_or_refuses(name):
    torch.manual_seed(0)
    module = Module(BRANCHES[name])
    program = ported(module, [ROWS])
    assert_same(program, module, [torch.randn(2, 7)])
    for shape in [(1, 1), (2, 1), (2, 2), (3, 3), (1, 5), (2, 6), (1, 9), (2, 25)]:
        with contextlib.suppress(nd.GgmlNdError):
            assert_same(program, module, [torch.randn(shape)])


def test_a_mask_that_is_skipped_for_one_row_excludes_that_size():
    module = Module(lambda x, mask: x * mask if x.shape[0] > 1 else x * 1)
    example, batch = [torch.randn(2, 3), torch.tensor([[1, 1, 1], [1, 1, 0]])], {0: torch.export.Dim.DYNAMIC}
    program = nd.from_torch(module, (example,), dynamic_shapes=([batch, batch],))
    with pytest.raises(nd.GgmlNdError, match="batch"):
        program(*(x[1:] for x in example))


def test_python_that_depends_on_data_is_refused_with_its_line(capfd):
    with pytest.raises(nd.GgmlNdError, match=r"(?s)values steer.*test_from_torch_ops\.py:\d+: .*x\.sum\(\) > 0"):
        ported(Module(lambda x: x if x.sum() > 0 else -x), [ROWS])
    assert "def forward" not in capfd.readouterr().err
