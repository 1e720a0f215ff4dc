import random

import einops
import numpy as np
import pytest
from support import assert_same_bytes, numbered

import ggml_nd as nd


def random_pattern(rng):
    sizes = {name: rng.randint(1, 4) for name in rng.sample(["a", "b", "c", "d_1", "h2", "w"], rng.randint(0, 6))}
    middle = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))] if rng.random() < 0.4 else None

    def side(is_left):
        names, groups = rng.sample([*sizes, *["..."] * (middle is not None)], len(sizes) + (middle is not None)), []
        while names:
            count = rng.choice((0, 1, 1, 2, 3))
            group, names = names[:count], names[count:]
            groups += [[name] for name in group] if is_left and "..." in group else [group]
        return groups

    def text(groups):
        words = (g[0] if len(g) == 1 else f"({' '.join(g)})" if g else rng.choice(("1", "()")) for g in groups)
        return " ".join(words)

    left = side(True)
    shape = [size for g in left for size in (middle if g == ["..."] else [int(np.prod([sizes[name] for name in g]))])]
    given = {name: sizes[name] for group in left for name in group[1:]}
    return f"{text(left)} -> {text(side(False))}", shape, given


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_random_patterns_mean_what_einops_means(seed):
    rng = random.Random(seed)
    for _ in range(30):
        pattern, shape, sizes = random_pattern(rng)
        x = numbered(shape)
        expected = einops.rearrange(x, pattern, **sizes)
        assert_same_bytes(nd.rearrange(x, pattern, **sizes), expected)
        assert_same_bytes(nd.plan_pattern(pattern, shape, sizes).run(x), expected)
        assert_same_bytes(nd.plan_pattern(pattern, sizes=sizes).run(x), expected)
        if "..." not in pattern:
            assert_same_bytes(nd.plan_pattern(pattern).run(x, sizes=sizes), expected)


@pytest.mark.parametrize(
    ("pattern", "sizes", "cause", "culprit"),
    [
        ("a b c -> a b", {}, "c is missing from the output", "c"),
        ("a b c -> a b c d", {}, "d is missing from the input", "d"),
        ("a b b -> a b", {}, "b is repeated", "b"),
        ("a ((b) c) d -> a b c d", {}, "nested", "("),
        ("a (b c -> a b c", {}, "never closed", "("),
        ("a b) c -> a b c", {}, "closes nothing", ")"),
        ("a b c", {}, "needs ->", "a b c"),
        ("a b c -> a -> b c", {}, "only one ->", "->"),
        ("a, b, c -> a b c", {}, "unexpected ','", ","),
        ("a b (c 2) -> a b c 2", {}, "written as a number", "2"),
        ("a (...) -> a ...", {}, "cannot stand in a group", "(...)"),
        ("... a ... -> a ...", {}, "repeated", "..."),
        ("a b -> b a", {}, "has 2 axes", "a b"),
        ("a 1 c -> a c", {}, "size 1", "1"),
        ("a b c -> a b c", {"a": 3}, "a = 3", "a"),
        ("b t (h d) -> b h t d", {"h": 8}, "size 100 into h * d with h = 8", "(h d)"),
        ("b t (h d) -> b h t d", {}, "size of d is not known", "(h d)"),
        ("a b c -> c b a", {"z": 2}, "no axis called 'z'", "a b c -> c b a"),
    ],
)
def test_what_einops_refuses_gets_carets(pattern, sizes, cause, culprit):
    x = np.zeros((2, 7, 100))
    with pytest.raises((einops.EinopsError, ValueError)):
        einops.rearrange(x, pattern, **sizes)
    with pytest.raises(nd.GgmlNdError) as caught:
        nd.rearrange(x, pattern, **sizes)
    problem, line, carets = str(caught.value).splitlines()[:3]
    assert cause in problem
    assert line[carets.index("^") : len(carets)] == culprit
