"""The longer forms that stand for slow stock calls give the same results."""

import numpy as np
import pytest

import ggml_nd as nd

torch = pytest.importorskip("torch")


def results(function, *arrays, target="cpu"):
    """The program of a model that calls this function, and its results without the passes and with them."""
    model, found = torch.nn.Module(), []
    model.forward = lambda *inputs: function(*inputs)
    for passes in (False, True):
        program = nd.from_torch(model, list(map(torch.tensor, arrays)), ctx=nd.Context(target=target, passes=passes))
        found.append(program(*arrays))
    return program, *found


@pytest.mark.parametrize("target", ["cpu", "any"])
@pytest.mark.parametrize("keys", [17, 49, 50])
def test_keys_are_padded_to_whole_tiles(target, keys):
    q, k = (np.random.default_rng(n).normal(size=(20, n, 3, 8)).astype("f4") for n in (37, keys))
    program, _, found = results(lambda a, b: torch.einsum("bqhd,bkhd->bhqk", a, b).softmax(-1), q, k, target=target)
    assert "in groups of 4" in program.to_c(target=target) and "in groups of 4" not in program.to_c(target="cuda")
    wanted = torch.einsum("bqhd,bkhd->bhqk", torch.tensor(q), torch.tensor(k)).softmax(-1)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_mask_of_minus_100_gives_no_subnormals():
    mask, x = (
        np.float32(-100) * (np.arange(64).reshape(8, 8) % 3 == 0),
        np.random.default_rng(0).random((2, 8, 8), "f4"),
    )
    _, plain, found = results(lambda x: (x + torch.tensor(mask)).softmax(-1), x)
    assert plain.min() < np.finfo("f4").tiny < found.min()
    np.testing.assert_allclose(found, plain, rtol=1e-6, atol=2e-30)


def test_gelu_as_a_polynomial():
    x = np.concatenate([np.linspace(-12, 12, 1 << 16), [-1e30, -1e4, 1e4, 1e30]]).astype("f4")
    program, _, found = results(torch.nn.functional.gelu, x)
    assert "ggml_gelu_erf(" not in program.to_c(target="cpu") and "ggml_gelu_erf(" in program.to_c()
    np.testing.assert_allclose(found, torch.nn.functional.gelu(torch.tensor(x).double()), rtol=3e-7, atol=4e-6)
