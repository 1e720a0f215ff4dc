"""The reader of Python against Python itself. GGML_ND_FUZZ multiplies the number of random cases."""

import ast
import contextlib
import math
import os
import random
import re
import warnings

import einops
import numpy as np
import pytest
from python_forms import FORMS, REFUSED, SHAPE, damaged, random_program
from support import numbered

import ggml_nd as nd
from ggml_nd.frontends.source.move_requests import request_of
from ggml_nd.frontends.source.paths import Branch, read_paths
from ggml_nd.frontends.source.selection import from_pasted
from ggml_nd.frontends.source.state import Task
from ggml_nd.frontends.source.unknowns import GivenShape
from ggml_nd.patterns.sizes import parse_shape
from ggml_nd.shapes.questions import rebuilt
from ggml_nd.tools.oracles.oracle import source_positions
from ggml_nd.tools.specs import from_spec

torch = pytest.importorskip("torch")
ROUNDS = int(os.environ.get("GGML_ND_FUZZ", "1"))
GIVEN = {"k": 3, "ratio": 0.5}


def answer_at(question, values):
    return rebuilt(question, lambda condition: condition.substitute(values).truth())


def in_python(text, shape=SHAPE, **given):
    """The value of the last statement, for an x whose elements are their own positions."""
    *before, last = ast.parse(text).body
    x = torch.arange(math.prod(shape)).reshape(shape)
    scope = {"x": x, "torch": torch, "np": np, "math": math, "print": lambda *_: None, **GIVEN, **given}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(compile(ast.Module(before, []), "form", "exec"), scope)
        return np.asarray(eval(compile(ast.Expression(last.value), "form", "eval"), scope))


def as_read(text, shape, given, values):
    """The result with `values` for the open sizes, or None where the printed code would assert."""
    given = {name: value for name, value in given.items() if re.search(rf"\b{name}\b", text)}
    tree = read_paths(Task(from_pasted(text), given, [GivenShape(parse_shape(shape))]))
    while isinstance(tree, Branch):
        tree = tree.yes if answer_at(tree.question, values) is True else tree.no
    request, decisions = request_of(tree).substitute(values), tree.state.decisions
    if len(tree.results) > 1:  # the request is then for the tensor that they are cut from, which Python does not give
        return None
    if request.names:  # one that stands for a number which the caller computes
        return None
    if any(values.get(name, 0) < 0 for name in tree.state.unknowns.assumptions.facts.extents):
        return None
    if request.conditions or not all(answer_at(q, values) for q in (*decisions.facts, *decisions.guards)):
        return None
    return source_positions(request).reshape(request.out_shape)


def assert_same(actual, expected, text):
    assert actual is not None and actual.shape == expected.shape and np.array_equal(actual, expected), text


@pytest.mark.parametrize("text", FORMS)
def test_an_understood_form_means_what_it_does_in_python(text):
    assert_same(as_read(text, "2,3,4", GIVEN, {}), in_python(text), text)
    if not re.search(r"unbind|torch import split", text):  # how many parts these give must be known
        assert_same(as_read(text, "B,C,W", {"ratio": 0.5}, {"B": 2, "C": 3, "W": 4, "k": 3}), in_python(text), text)


@pytest.mark.parametrize("text", REFUSED)
def test_other_forms_are_refused(text):
    with pytest.raises(nd.GgmlNdError):
        from_spec(text, SHAPE, {})


@pytest.mark.parametrize("seed", range(4 * ROUNDS))
def test_random_programs(seed):
    rng, valid, read = random.Random(seed), 0, 0
    for _ in range(150):
        text, k = random_program(rng), rng.randint(-2, 4)
        try:
            expected = in_python(text, k=k)
        except Exception:
            continue
        for shape, given, values in (("2,3,4", {"k": k}, {}), ("B,C,W", {}, {"B": 2, "C": 3, "W": 4, "k": k})):
            valid += 1
            try:
                actual = as_read(text, shape, given, values)
            except nd.GgmlNdError:
                continue
            if actual is not None:
                assert_same(actual, expected, f"{text}\nwith k={k}, --shape {shape}")
                read += 1
    assert read > 0.8 * valid > 0


@pytest.mark.parametrize("seed", range(4 * ROUNDS))
def test_damaged_python_is_read_as_python_or_refused(seed):
    rng, compared = random.Random(seed), 0
    for _ in range(500):
        text = damaged(rng, rng.choice([*FORMS, *REFUSED]))
        with contextlib.suppress(nd.GgmlNdError):
            from_spec(text, None, {})
        try:
            actual = as_read(text, "2,3,4", GIVEN, {})
        except nd.GgmlNdError:
            continue
        try:
            expected = in_python(text)
        except Exception:  # such as for a name that the reader takes for a parameter
            continue
        if actual is not None and expected.dtype == np.int64 and expected.ndim > 1:
            assert_same(actual, expected, text)
            compared += 1
    assert compared


@pytest.mark.parametrize("seed", range(2 * ROUNDS))
def test_damaged_patterns_are_read_as_by_einops_or_refused(seed):
    rng, x, compared = random.Random(seed), numbered(SHAPE), 0
    patterns = ["a b c -> c (b a)", "a b (c p) -> (a p) 1 c b", "... (p c) -> p () ... c", "a ... -> (...) a"]
    for _ in range(1500):
        text = damaged(rng, rng.choice(patterns))
        sizes = {"p": 2} if re.search(r"\bp\b", text) else {}
        with contextlib.suppress(nd.GgmlNdError):
            from_spec(text, None, sizes)
        try:
            actual, expected = nd.rearrange(x, text, **sizes), einops.rearrange(x, text, **sizes)
        except (nd.GgmlNdError, einops.EinopsError):
            continue
        assert_same(actual, expected, text)
        compared += 1
    assert compared


@pytest.mark.parametrize("statement", ["n: s.pop()", "n: s.pop() = 1", "def f(n: s.pop()): pass"])
def test_an_annotation_with_an_effect_is_refused(statement):
    with pytest.raises(nd.GgmlNdError, match="annotation"):
        from_spec(f"s = [4, -1, 2]\n{statement}\nx.reshape(s)", SHAPE, {})
