import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import ggml_nd as nd
from ggml_nd.tools.diff import orders


@given(st.lists(st.sampled_from([2, 2, 3, 4, 5, 6, 7, 8]), min_size=4, max_size=6), st.data())
def test_any_permutation_is_found_through_noise(shape, data):
    axes, noise = data.draw(st.permutations(range(len(shape)))), data.draw(st.sampled_from([0, 0.01]))
    rng = np.random.default_rng(shape)
    x = np.maximum(rng.standard_normal((*shape, 3), "f4"), -0.5)
    moved = x.transpose(len(shape), *axes).ravel()
    moved = 3 * (moved + noise * rng.standard_normal(moved.shape, "f4")) + 1
    found = orders.arrangement_of(x.size, orders.margins_of(x.ravel()), orders.margins_of(moved))
    assert np.abs((orders.restored(moved, found) - 1) / 3 - x.ravel()).max() < 0.1


def test_an_arrangement_is_spelled_as_the_pattern_that_makes_it():
    x = np.random.default_rng(0).standard_normal((1, 5, 48), "f4")
    moved = x.reshape(5, 3, 2, 8).transpose(1, 0, 3, 2).reshape(3, 5, 16)
    found = orders.arrangement_of(x.size, orders.margins_of(x.ravel()), orders.margins_of(moved.ravel()))
    spelling = orders.spelled(found, x.shape, moved.shape)
    assert (spelling.reference, spelling.other, spelling.sizes) == ("a (b c d)", "b a (d c)", {"b": 3, "c": 2, "d": 8})
    assert np.array_equal(nd.rearrange(x[0], f"{spelling.reference} -> {spelling.other}", **spelling.sizes), moved)
