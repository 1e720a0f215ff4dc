"""nd.from_torch and `ggml-nd port`, on small modules."""

import numpy as np
import pytest
from ports import assert_close, build, lines_of, outputs_of
from support import ROOT, blocks, run

import ggml_nd as nd
from ggml_nd.runtime.saved_port import Port

torch = pytest.importorskip("torch")
nn, Dim = torch.nn, torch.export.Dim

NET = """
import torch
from torch import nn

class Odd(nn.Module):
    def forward(self, x):
        return x.lgamma() * 2 + 1

class Net(nn.Module):
    def __init__(self, last=nn.Identity):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 1, 1))
        self.body[1].running_var.uniform_(0.5, 2)
        self.last, self.head = last(), nn.Linear(32, 5)

    def forward(self, image, scale=None):
        x = self.last(self.body(image).mean((2, 3)))
        return {"logits": self.head(x if scale is None else x * scale), "features": x}

def net():
    return Net(), (torch.randn(2, 3, 8, 12),)

def named():
    return Net(), {"scale": torch.randn(2, 1), "image": torch.randn(2, 3, 8, 12)}

def odd():
    return Net(Odd), (torch.randn(2, 3, 8, 12),)
"""


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    return tmp_path / "net.py"


def test_port_writes_a_folder_that_checks_itself(cli, net, tmp_path):
    folder = tmp_path / "port"
    status, output, errors = cli("port", f"{net}:net", "-o", folder, "--shape", "batch,3,h,w", "h=10", "--name", "tiny")
    assert status == 0 and "exporting" in errors
    assert "error at batch=2, h=10, w=12" in output and "error at batch=1" in output and output.count("error at") == 3
    assert "output.1: differs" in run(
        [build(folder), folder / "tiny.gguf", folder / "sample.gguf", tmp_path / "out.gguf"]
    )
    (folder / "tiny.c").write_text("edited")
    assert "--force" in cli("port", f"{net}:net", "-o", folder, "--name", "tiny")[2]


@pytest.mark.parametrize(
    "shapes", [["image=batch,3,8,12", "scale=batch,1", "batch=3"], ["batch=3,1:f32", "(batch, 3, 8, 12)"]]
)
def test_shapes_by_name_and_by_place(cli, net, tmp_path, shapes):
    status, output, errors = cli("port", f"{net}:named", "-o", tmp_path / "port", *(f"--shape={x}" for x in shapes))
    assert status == 0 and "error at batch=3:" in output, errors


def test_kept_weights_are_the_checkpoints(cli, tmp_path):
    exec(NET, names := {})
    model, example = names["net"]()
    torch.export.save(torch.export.export(model.eval(), example, dynamic_shapes=[{0: Dim("n")}]), tmp_path / "net.pt2")
    status, output, errors = cli("port", tmp_path / "net.pt2", "-o", folder := tmp_path / "port", "--keep-weights")
    assert status == 0 and "not in the checkpoint" not in output, errors
    kept = {name: x.numpy() for name, x in model.state_dict().items() if x.is_floating_point()}
    stored = nd.load_gguf(folder / "model.gguf")
    assert set(stored) == set(kept) and all(np.array_equal(stored[name], kept[name]) for name in kept)
    image = torch.randn(5, 3, 8, 12)
    assert_close(outputs_of(build(folder), folder / "model.gguf", [image]), [x.detach() for x in model(image).values()])


def test_an_op_is_refused_with_its_place_and_can_be_supplied(cli, net, tmp_path):
    status, _, errors = cli("port", f"{net}:odd", "-o", tmp_path / "port")
    assert status == 2 and "aten.lgamma in last (Odd)" in errors and "net.py:7: return x.lgamma()" in errors
    assert "ctx.call" in errors and not (tmp_path / "port").exists()
    net.write_text(NET + 'OPS = {"aten.lgamma": lambda ctx, x: ctx.call("ggml_sqr", x)}')
    status, output, _ = cli("port", f"{net}:odd", "-o", tmp_path / "port")
    assert status == 1 and "The first module that differs is last (Odd), at aten.lgamma" in output


def test_all_refusals_come_at_once():
    model = Lambda(lambda _, x: torch.poisson(x.abs()) + x.lgamma().digamma() + x[x > 0].sum())
    with pytest.raises(nd.GgmlNdError) as refusal:
        nd.from_torch(model, torch.randn(4))
    assert all(f"aten.{name} in" in str(refusal.value) for name in ("poisson", "lgamma", "digamma", "index"))


def test_a_supplied_op():
    model, x = Lambda(lambda _, x: torch.special.ndtr(x) + torch.special.erfcx(x) * 0), torch.randn(3, 4)
    program = nd.from_torch(model, x, ops={"special_erfcx": lambda ctx, x: ctx.call("ggml_sqr", x)})
    assert_close([program(x)], [model(x)])


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["{net}"], "with one of its functions: net, named, odd"),
        (["missing.py:net"], "there is no file"),
        (["resnet18"], "is none of FILE.py:FUNCTION"),
        (["{net}:net", "--shape", "b,3,8"], "with other axes"),
        (["{net}:net", "--shape", "x=b,3,8,12"], "another of the example's"),
        (["{net}:net", "--shape", "b,4,8,12"], "failed with RuntimeError"),
        (["{net}:net", "--shape", "b,c,8,12"], "torch.export failed"),
        (["{net}:net", "--shape", "b,3,8,12", "n=2"], "no --shape has a size called n"),
        (["{net}:net", "--weights", "q3"], "weights can be f32"),
    ],
)
def test_bad_input(cli, net, tmp_path, words, problem):
    status, _, errors = cli("port", *(word.format(net=net) for word in words), "-o", tmp_path / "port")
    assert status == 2 and problem in errors and not (tmp_path / "port").exists()


@pytest.mark.parametrize(
    ("test", "others"),
    [(lambda n: n % 3 == 1, [7, 13]), (lambda n: n > 5, [2, 5]), (lambda n: n == 1, [2, 9]), (lambda n: n != 6, [3])],
)
def test_a_branch_on_an_open_size_is_a_condition(test, others):
    model = Lambda(lambda _, x: x * 2 if test(x.shape[0]) else x + 1)
    program = nd.from_torch(model, torch.randn(4, 3), (({0: Dim.DYNAMIC},),))
    for size in range(1, 14):
        x = torch.randn(size, 3)
        if size in others:
            assert_close([program(x)], [model(x)])
        elif test(size) != test(4):
            with pytest.raises(nd.GgmlNdError, match="does not hold"):
                program(x)


def test_a_batch_of_1_and_the_callers_names():
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Flatten(2), nn.Linear(9, 2)).requires_grad_(False)
    program = nd.from_torch(model, torch.randn(2, 4, 5, 5), {"input": {0: Dim.DYNAMIC}})
    assert_close([program(x := torch.randn(1, 4, 5, 5))], [model(x)])
    assert "rows" in nd.from_torch(nn.ReLU(), torch.randn(2, 3), {"input": {0: Dim("rows")}}).to_c()


def test_types_of_inputs_and_outputs():
    def forward(m, ids, mask, x):
        return m.embed(ids) * mask[..., None] + x, (ids + 1) * mask, ids > 2, None

    model = Lambda(forward, embed=nn.Embedding(6, 4).to(torch.bfloat16)).requires_grad_(False)
    inputs = (torch.randint(6, (2, 5)), torch.rand(2, 5) > 0.5, torch.randn(4, dtype=torch.float64))
    found, wanted = nd.from_torch(model, inputs)(*inputs), model(*inputs)[:3]
    assert [x.dtype for x in found] == [np.float32, np.int64, np.bool_]
    assert_close([x * 1.0 for x in found], [x * 1.0 for x in wanted])


def test_a_model_with_state_is_refused():
    with pytest.raises(nd.GgmlNdError, match="changes its buffer running_mean"):
        nd.from_torch(nn.BatchNorm1d(3), torch.randn(4, 3))


def test_a_module_that_is_called_twice(tmp_path):
    conv = nn.Conv2d(16, 16, 2, 2)
    model = Lambda(lambda m, x: m.conv(m.conv(x)) + m.conv.weight.sum(), conv=conv).requires_grad_(False)
    nd.from_torch(model, torch.randn(2, 16, 8, 8)).save(folder := tmp_path / "port")
    assert_close(outputs_of(build(folder), folder / "model.gguf", [x := torch.randn(2, 16, 8, 8)]), [model(x)])


def test_the_docs_show_what_is_printed(cli, tmp_path):
    (tmp_path / "tiny.py").write_text(blocks(ROOT / "docs" / "port.md", "python")[0])
    assert (
        cli(
            "port", f"{tmp_path / 'tiny.py'}:tiny", "-o", tmp_path / "tiny", "--name", "tiny", "--shape", "batch,3,h,w"
        )[0]
        == 0
    )
    printed = "\n".join(lines_of(tmp_path / "tiny", "tiny")) + "\n"
    for part in blocks(ROOT / "docs" / "port.md", "c")[0].split("\n\n"):
        assert part in printed


def compiled(model, example, dynamic_shapes, folder, **options):
    nd.from_torch(model.requires_grad_(False), example, dynamic_shapes).save(folder, **options)
    return build(folder), folder / "model.gguf"


def test_a_product_of_open_sizes_as_a_divisor(tmp_path):
    def gram(_, x):
        flat = x.flatten(2)
        return flat @ flat.mT / (x.shape[1] * x.shape[2] * x.shape[3]), (x / (2 * x.shape[2])).softmax(-1)

    model = Lambda(gram)
    port = compiled(model, torch.randn(2, 3, 4, 5), (({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},),), tmp_path / "port")
    assert_close(outputs_of(*port, [x := torch.randn(2, 3, 7, 9)]), model(x))


def test_no_number_is_divided_by_one_that_another_module_has_as_0(tmp_path):
    class Block(nn.Module):
        def __init__(self, dim, reduction):
            super().__init__()
            self.first = nn.Linear(dim, dim)
            self.gate = (
                nn.Sequential(nn.Linear(dim, dim // reduction), nn.Linear(dim // reduction, dim)) if reduction else None
            )

        def forward(self, x):
            return self.first(x) * self.gate(x) if self.gate else self.first(x)

    class Stage(nn.Module):
        def __init__(self, dim, reduction):
            super().__init__()
            self.dim, self.reduction = dim, reduction
            self.up, self.block, self.down = nn.Linear(4, dim), Block(dim, reduction), nn.Linear(dim, 4)

        def forward(self, x):
            return self.down(self.block(self.up(x)))

    model, x = nn.Sequential(*(Stage(*pair) for pair in ((16, 0), (48, 4), (80, 16), (88, 8)))), torch.randn(2, 4)
    assert_close(outputs_of(*compiled(model, x, None, tmp_path / "port"), [x]), [model(x)])


def test_a_size_that_only_ggml_limits_is_not_tried_at_its_greatest(cli, tmp_path):
    (tmp_path / "wide.py").write_text(
        "import torch\ndef wide(): return torch.nn.Linear(2, 3_000_000), (torch.randn(2, 2),)"
    )
    status, output, _ = cli("port", f"{tmp_path / 'wide.py'}:wide", "-o", tmp_path / "port", "--shape", "batch,2")
    assert status == 0 and "batch <= 715" in output and "batch=715" not in output


def test_positions_past_their_table_do_not_fit():
    model = Lambda(
        lambda m, x: x + m.places(torch.arange(x.shape[0]) + 2), places=nn.Embedding(16, 3).requires_grad_(False)
    )
    program = nd.from_torch(model, torch.randn(4, 3), (({0: Dim.DYNAMIC},),))
    assert_close([program(x := torch.randn(14, 3))], [model(x)])
    with pytest.raises(nd.GgmlNdError, match="<= 16 does not hold"):
        program(torch.randn(15, 3))


def test_a_changed_weight_never_keeps_the_checkpoints_name(tmp_path):
    model = Lambda(lambda m, x: x @ torch.linalg.inv(m.weight), weight=nn.Parameter(torch.randn(3, 3)))
    nd.from_torch(model, torch.randn(2, 3)).save(tmp_path, keep_weights=True)
    assert list(nd.load_gguf(tmp_path / "model.gguf")) == ["weight_table"]


def test_a_module_that_is_called_in_a_loop_gets_one(tmp_path):
    def forward(m, x):
        for _ in range(5):
            x = m.layer(x).tanh()
        return x

    model, x = Lambda(forward, layer=nn.Linear(3, 3)), torch.randn(2, 3)
    assert_close(outputs_of(*compiled(model, x, None, tmp_path / "port"), [x]), [model(x)])
    assert (tmp_path / "port/model.c").read_text().count("= linear(") == 1


def test_port_runs_the_c_and_f32_weights_too(cli, net, tmp_path, monkeypatch):
    words = ["port", f"{net}:net", "-o", tmp_path / "port", "--weights", "q4_0"]
    assert cli(*words)[1].endswith("the compiled C gives the same\n")
    texts = Port.texts
    monkeypatch.setattr(
        Port, "texts", lambda port: {k: v.replace("ggml_relu", "ggml_silu") for k, v in texts(port).items()}
    )
    status, output, _ = cli(*words)
    assert status == 1 and "The compiled C differs" in output
    monkeypatch.undo()
    net.write_text(NET + 'OPS = {"aten.relu": lambda ctx, x: x.relu() * 1.1}')
    status, output, _ = cli(*words)
    assert status == 1 and "differs is body.2 (ReLU)" in output


def test_no_fill_and_no_large_index_hides_an_error():
    from ggml_nd.frontends.torch.comparing import error_of

    assert error_of([np.float32([-1e9, 1, -2])], [np.float32([-1e9, -1, 2])]) == 2
    assert error_of([np.float32([1999, 1500])], [np.int64([1998, 1500])]) == 0.5


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * (3 if x.shape[0] == 1 and x.shape[1] > 20 else 2),
        lambda _, x: x.clamp(max=50) if x.shape[0] == 1 else x + 0,
    ],
    ids=["on another size", "on large values"],
)
def test_a_branch_at_1_that_the_example_does_not_show(function):
    program = nd.from_torch(Lambda(function), torch.randn(2, 5), (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),))
    with pytest.raises(nd.GgmlNdError, match="does not hold"):
        program(torch.full((1, 30), 99.0))
