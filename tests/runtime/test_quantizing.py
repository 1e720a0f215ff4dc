"""Weights in fewer bits, as compiled C runs them."""

import gguf
import numpy as np
import pytest
from ports import build, outputs_of

import ggml_nd as nd
import ggml_nd.functional as F

RNG = np.random.default_rng(0)
LOUD = np.where(np.arange(256) % 32 == 0, 6, 0.3)  # a few columns meet far larger activations
SAMPLES = [(RNG.standard_normal((6, 256)) * LOUD).astype("f4") for _ in range(9)]
SHAPES = {"main": (64, 256), "faint": (64, 256), "narrow": (40, 64), "odd": (16, 40)}
WEIGHTS = {name: RNG.standard_normal(shape, "f4") / shape[1] ** 0.5 for name, shape in SHAPES.items()}


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    """Saves with these settings, and gives each weight's type and the error on a new input."""
    ctx, folder = nd.Context(), tmp_path_factory.mktemp("quantized") / "port"
    w, x = {name: ctx.tensor(data, name=name) for name, data in WEIGHTS.items()}, ctx.input(("n", 256))
    hidden = F.linear(x, w["main"]) + 0.01 * F.linear(x, w["faint"]).sin()
    program = ctx.compile(x, F.linear(F.linear(hidden, w["narrow"]).relu(), w["odd"]))
    program.save(folder)
    main, fresh = build(folder), (np.random.default_rng(1).standard_normal((200, 256)) * LOUD).astype("f4")

    def save(**settings):
        program.save(folder, **settings)
        types = {x.name: x.tensor_type.name.lower() for x in gguf.GGUFReader(folder / "model.gguf").tensors}
        (found,), wanted = outputs_of(main, folder / "model.gguf", [fresh]), program(fresh)
        return types, np.linalg.norm(found - wanted) / np.linalg.norm(wanted)

    return save


@pytest.mark.parametrize(
    ("kind", "next_best", "bits"),
    [
        *(("q2_k", "q4_0", 2), ("q3_k", "q4_0", 3), ("q4_k", "q5_0", 4), ("q5_k", "q5_1", 5), ("q6_k", "q8_0", 6)),
        *(("q4_1", "q4_1", 4), ("q5_0", "q5_0", 5), ("q5_1", "q5_1", 5)),
    ],
)
def test_each_type_and_the_next_best(port, kind, next_best, bits):
    types, error = port(weights=kind)
    assert types == {"main": kind, "faint": kind, "narrow": next_best, "odd": "f16"}
    assert 0.5 < error * 2**bits < 3


def test_samples_tell_which_columns_matter(port):
    assert port(weights="q3_k", samples=SAMPLES)[1] < 0.8 * port(weights="q3_k")[1]


@pytest.mark.parametrize("limit", [0.1, 0.02, 0.002])
def test_auto_spends_its_bits_where_they_count(port, limit):
    types, error = port(weights="auto", error=limit, samples=SAMPLES)
    block, size = zip(*(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[types[x].upper()]] for x in ("faint", "main")))
    assert limit / 4 < error < 1.15 * limit and size[0] / block[0] < size[1] / block[1]


def test_what_auto_needs(port):
    for settings, problem in (
        ({"weights": "auto", "error": 0.1}, "samples="),
        ({"weights": "auto", "samples": SAMPLES}, "error="),
        ({"weights": "q8_0", "error": 0.1, "samples": SAMPLES}, "auto"),
        ({"weights": "auto", "error": 0.1, "samples": [[nd.Call("decode", SAMPLES[0])]]}, "a sample calls decode"),
    ):
        with pytest.raises(nd.GgmlNdError, match=problem):
            port(**settings)


def test_a_matrix_that_no_sample_reaches_is_not_quantized(tmp_path):
    torch = pytest.importorskip("torch")

    class Both(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.Linear(256, 8), torch.nn.Linear(256, 8)

        def first(self, x):
            return self.a(x)

        def second(self, x):
            return self.b(x)

    program = nd.from_torch(Both(), [nd.Call(name, torch.randn(6, 256)) for name in ("first", "second")])
    program.save(tmp_path, weights="auto", error=0.05, samples=[[nd.Call("first", x)] for x in SAMPLES])
    types = {x.name: x.tensor_type.name for x in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert types["a.weight"].startswith("Q") and types["b.weight"] == "F16"
