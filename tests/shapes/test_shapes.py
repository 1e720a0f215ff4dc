import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import numbered

import ggml_nd as nd
from ggml_nd.patterns.sizes import parse_assignments, parse_axes, parse_shape, parse_size
from ggml_nd.shapes.size import exact_divide, parameter, render, substitute, symbol

shapes = st.lists(st.integers(1, 3), max_size=7)


def test_collapse_example():
    assert nd.collapse((2, 3, 4, 5, 120), (0, 4, 1, 2, 3)) == ((2, 60, 120), (0, 2, 1))
    assert nd.collapse((2, 3, 5, 7), (1, 3, 0, 2)) == ((2, 3, 5, 7), (1, 3, 0, 2))


@given(shapes.flatmap(lambda shape: st.tuples(st.just(shape), st.permutations(range(len(shape))))))
def test_collapse_moves_every_element_alike_and_leaves_nothing_to_merge(problem):
    shape, axes = problem
    small, order = nd.collapse(shape, axes)
    x = numbered(shape, np.int32)
    assert x.reshape(small).transpose(order).ravel().tolist() == x.transpose(axes).ravel().tolist()
    assert 1 not in small
    assert all(a + 1 != b for a, b in itertools.pairwise(order))


@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2, 3, 4, 6, 12, -1])), min_size=1, max_size=5),
    st.data(),
)
def test_collapse_dims_visits_the_same_offsets(dims, data):
    def offsets(sizes, strides):
        return [int(np.dot(index, strides)) for index in np.ndindex(*sizes)]

    sizes, strides = zip(*dims)
    exclude = data.draw(st.none() | st.integers(0, len(dims) - 1))
    new_sizes, new_strides, index = nd.collapse_dims(sizes, strides, exclude)
    assert offsets(new_sizes, new_strides) == offsets(sizes, strides)
    assert index is None if exclude is None else (new_sizes[index], new_strides[index]) == dims[exclude]


def test_collapse_dims_merges():
    assert nd.collapse_dims((2, 3, 1, 4), (12, 4, 9, 1)) == ((24,), (1,), None)


expressions = st.recursive(
    st.sampled_from(["a", "b", "c", "2", "3", "7"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from(["+", "-", "*"]), inner).map(lambda parts: f"({''.join(parts)})")
        | st.tuples(inner, st.sampled_from(["//", "%"]), st.sampled_from("ab23")).map(
            lambda parts: f"({''.join(parts)})"
        )
    ),
    max_leaves=8,
)


@given(expressions, st.tuples(*[st.integers(1, 40)] * 3))
def test_symbolic_arithmetic_equals_pythons(text, numbers):
    values, size = dict(zip("abc", numbers)), parse_size(text)
    assert substitute(size, values) == eval(text, {}, values) == eval(render(size), {}, values)


@pytest.mark.parametrize(
    "text", ["(2, 3)", "[2,3]", "2x3", "2 x 3", "2X3", "2 3", "torch.Size([2, 3])", " 2,3, ", "shape=(2, 3)", "2\xd73"]
)
def test_shapes_as_people_paste_them(text):
    assert parse_shape(text) == (2, 3)


def test_shapes_with_names_and_without_axes():
    b, h, w = map(symbol, "BHW")
    assert parse_shape("B, H * W, 3") == parse_shape("B H*W 3") == (b, h * w, 3)
    assert parse_shape("BxHxW") == (b, h, w)
    assert parse_shape("max_len") == (symbol("max_len"),)
    assert parse_shape("()") == ()
    assert parse_shape("0x3") == (0, 3)
    assert parse_axes("-1,0,1") == (-1, 0, 1)


@pytest.mark.parametrize("text", ["2,,3", "2.5,3", "1,024", "2,-3", "(2, 3", "2**999", "9" * 5000, "f(2)"])
def test_bad_shapes(text):
    with pytest.raises(nd.GgmlNdError):
        parse_shape(text)


def test_assignments():
    assert parse_assignments(["p=2,", "q", "=", "3"]) == {"p": 2, "q": 3}
    for words, cause in (
        (["p=2", "p=3"], "twice"),
        (["p=-1"], "negative"),
        (["p=q"], "whole number"),
        (["p"], "NAME=SIZE"),
    ):
        with pytest.raises(nd.GgmlNdError, match=cause):
            parse_assignments(words)


def test_a_name_that_is_both_signed_and_plain_divides():
    signed, plain = parameter("w"), symbol("w")
    assert signed * plain == plain * signed
    assert exact_divide(-signed * plain, signed) == -plain
