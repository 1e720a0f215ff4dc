import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bytes, cases, each_case, numbered

import ggml_nd as nd
from ggml_nd.planner.search import fewest_copies

COUNTS = {
    5: [1, 66, 53],
    6: [1, 145, 573, 1],
    7: [1, 271, 3400, 1368],
    8: [1, 455, 13622, 26241, 1],
    9: [1, 708, 42154, 247009, 73008],
}


def breadth_first_distances(rank):
    """Copies for every order, by a plain search that shares no code with the planner."""
    moves = set()
    for cuts in itertools.combinations_with_replacement(range(rank + 1), 3):
        blocks = [range(a, b) for a, b in itertools.pairwise((0, *cuts, rank))]
        moves |= {tuple(itertools.chain(*order)) for order in itertools.permutations(blocks)}
    every = np.array(list(itertools.permutations(range(rank))), np.int8)
    weights = (rank ** np.arange(rank)[::-1]).astype(np.int32)
    keys, distance = every @ weights, np.full(len(every), -1)
    distance[0] = 0
    while (distance < 0).any():
        level = distance.max()
        frontier = every[distance == level].astype(np.int32)
        reached = np.unique(np.concatenate([frontier[:, move] @ weights for move in moves])) if level < 2 else None
        if reached is None:  # from here on it is cheaper to look back from what is left
            left, near = np.flatnonzero(distance < 0), np.zeros(rank**rank // 8 + 1, np.uint8)
            np.bitwise_or.at(near, keys[distance == level] >> 3, (1 << (keys[distance == level] & 7)).astype(np.uint8))
            for move in moves:
                before = every[left] @ weights[list(move)]
                is_reached = (near[before >> 3] >> (before & 7) & 1).astype(bool)
                distance[left[is_reached]], left = level + 1, left[~is_reached]
        else:
            distance[(distance < 0) & np.isin(keys, reached)] = level + 1
    return every, distance


def planned_copies(axes):
    return fewest_copies(nd.collapse([2] * len(axes), axes)[1], False)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [5, 6, 7])
def test_counts_of_fewest_copies(rank):
    counts = Counter(map(planned_copies, itertools.permutations(range(rank))))
    assert [counts[copies] for copies in range(len(counts))] == COUNTS[rank]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [8, 9])
def test_plans_are_as_short_as_a_breadth_first_search_finds(rank):
    every, distance = breadth_first_distances(rank)
    assert np.bincount(distance).tolist() == COUNTS[rank]
    rng = np.random.default_rng(rank)
    for copies in range(5):
        for index in rng.permutation(np.flatnonzero(distance == copies))[:15]:
            plan = nd.plan([2] * rank, every[index].tolist())
            assert plan.copies == plan.lower_bound == copies


@pytest.mark.slow
@pytest.mark.parametrize("rank", range(7))
def test_every_permutation_on_ggml(rank):
    x = numbered((2, 3, 4, 5, 6, 7)[:rank])
    for axes in itertools.permutations(range(rank)):
        plan = nd.plan(x.shape, axes)
        assert plan.copies == planned_copies(axes)
        assert_same_bytes(plan.run(x, threads=1), x.transpose(axes))


@settings(max_examples=120)
@given(
    st.integers(7, 13).flatmap(lambda rank: st.permutations(range(rank))),
    st.sampled_from(["any", "cpu", "cuda", "vulkan", "metal"]),
    st.integers(1, 16),
    st.lists(st.sampled_from([1, 2, 2, 2, 3]), min_size=13, max_size=13),
)
def test_high_ranks_on_ggml(axes, target, threads, sizes):
    x = numbered(sizes[: len(axes)])
    plan = nd.plan(x.shape, axes, target=target, threads=threads)
    assert {step["op"] for step in plan.steps} <= {"reshape", "permute", "cont"}
    assert_same_bytes(plan.run(x), x.transpose(axes))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [10, 11, 12, 16, 25, 64])
def test_copies_above_the_exact_ranks(rank):
    names = [f"n{axis}" for axis in range(rank)]
    for axes in (list(range(rank))[::-1], random.Random(rank).sample(range(rank), rank)):
        plan, collapsed = nd.plan(names, axes), len(nd.collapse([2] * min(rank, 62), [a for a in axes if a < 62])[1])
        assert math.ceil((collapsed - 1) / 3) <= plan.lower_bound <= plan.copies <= rank // 2 + 1
        assert plan.verify()
        # No memory holds a tensor with so many axes above 1, so each run gives such a size to 12 of them.
        for seed in range(30):
            large = set(random.Random(seed).sample(range(rank), min(rank, 12)))
            sizes = {name: 2 + (axis % 5 == 0) if axis in large else 1 for axis, name in enumerate(names)}
            x = numbered(list(sizes.values()))
            assert_same_bytes(plan.run(x, sizes=sizes), x.transpose(axes))


@pytest.mark.slow
@each_case("models")
def test_models_at_their_real_sizes(case):
    x = numbered(case["in_shape"])
    expected = np.ascontiguousarray(x.reshape(case["shape"]).transpose(case["axes"])).reshape(case["out_shape"])
    plan = nd.plan_pattern(case["pattern"], case["in_shape"], case["sizes"])
    assert plan.copies == nd.plan(case["shape"], case["axes"]).copies == case["min_copies"]
    assert_same_bytes(plan.run(x), expected)
    assert_same_bytes(nd.rearrange(x, case["pattern"], **case["sizes"]), expected)
    assert nd.plan(case["shape"], case["axes"], target="cpu").verify()


def test_copies_over_all_ports():
    assert sum(nd.plan(case["shape"], case["axes"]).copies for case in cases("ports")) == 62


def test_moving_only_axes_of_size_1_is_free():
    assert nd.plan((1, 6, 1, 4, 1), (4, 1, 2, 0, 3)).copies == 0


def test_gpu_targets_reach_the_tiled_kernels():
    pattern, sizes = "b c (h p) (w q) -> b (c p q) h w", {"p": 2, "q": 2}
    for target, name in (("cuda", "CUDA"), ("vulkan", "Vulkan")):
        assert (
            f"{name}'s tiled transpose" in nd.plan_pattern(pattern, (2, 64, 128, 128), sizes, target=target).explain()
        )
    assert "Metal's generic kernel" in nd.plan_pattern(pattern, (2, 64, 128, 128), sizes, target="metal").explain()


def test_the_cpu_model_feeds_every_thread():
    """ggml's threads share ne[1] of a copy's result, which is 3 here unless dim 0 is split."""
    plan = nd.plan((1 << 20, 3), (1, 0), target="cpu", threads=8)
    ne, arguments = plan.steps[0]["ne"], plan.steps[1]["axes"]
    assert ne[arguments.index(1)] % 8 == 0
    assert plan.verify()


def test_a_view_spares_the_last_copy():
    x = numbered((2, 5, 12))
    plan = nd.plan_pattern("b t (h d) -> b h t d", x.shape, {"h": 3}, view=True)
    assert (plan.copies, plan.steps[-1]) == (0, {"op": "permute", "axes": [0, 2, 1, 3]})
    assert_same_bytes(plan.run(x), x.reshape(2, 5, 3, 4).transpose(0, 2, 1, 3))
    for axes in itertools.permutations(range(5)):
        plain, view = (nd.plan((2, 3, 4, 5, 6), axes, view=view) for view in (False, True))
        # A view can show any order of the four dims, of which the first holds two axes.
        in_four_dims = axes[0] + 1 == axes[1]
        assert view.copies == 0 if in_four_dims else 1 <= view.copies <= plain.copies
        assert view.verify()


def test_tuning_takes_the_winner_and_needs_sizes(monkeypatch):
    x = numbered((3, 8, 2, 10, 2))
    for times, is_first in (([1, 2], True), ([2, 1], False)):
        with monkeypatch.context() as patch:
            patch.setattr("ggml_nd.runtime.tuning.median_seconds", lambda *_, times=times: times)
            plans = [nd.plan(x.shape, (0, 2, 4, 1, 3), tune=tune) for tune in (False, True)]
        assert (plans[0].steps == plans[1].steps) == is_first and plans[1].verify()
    assert_same_bytes(nd.plan(x.shape, (0, 2, 4, 1, 3), tune=True).run(x), x.transpose(0, 2, 4, 1, 3))
    with pytest.raises(nd.GgmlNdError, match="open: a, b"):
        nd.plan_pattern("a b -> b a", tune=True)


def test_few_threads_get_two_orderly_copies_of_a_large_tensor():
    large, small, axes = (4352, 24, 64, 2), (77, 24, 64, 2), (3, 1, 0, 2)
    assert [nd.plan(large, axes, threads=threads).copies for threads in (1, 2, 8)] == [2, 2, 1]
    assert nd.plan(small, axes, threads=1).copies == 1
