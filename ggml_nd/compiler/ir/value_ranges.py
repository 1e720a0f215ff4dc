"""Range analysis: the interval that the elements of each value lie in, whatever the inputs and the open sizes."""

from __future__ import annotations

import functools
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ggml_nd.calls.state import is_state_length
from ggml_nd.compiler.ir.intervals import ANYTHING, FINITE, MOST_ELEMENTS, UNIT, ZERO, Interval, applied, around, union
from ggml_nd.compiler.ir.ops.elementwise import Binary
from ggml_nd.compiler.ir.ops.leaves import Arange, Constant
from ggml_nd.compiler.ir.ops.state import StateRead
from ggml_nd.compiler.ir.value import Leaf, Source, Value
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import BF16, F16, F32, DType
from ggml_nd.shapes.layout import Layout
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Atom, Choice, Quotient, Signed, Symbolic, exact_divide, product, sole_atom, terms_of
from ggml_nd.traversal import postorder

_OPERATORS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power}
_MOST_STEPS = 12  # how far back from a softmax the first column is followed
_of_sources = weakref.WeakKeyDictionary[Source, Interval]()


def _of_constant(source: Source, dtype: DType) -> Interval:
    if source.recipe is not None:
        return ValueRanges([source.recipe], {}, trusts_inputs=True)[source.recipe]
    array = source.array
    if array is None or not array.size or not (dtype.numpy or dtype == BF16):
        return FINITE
    if dtype not in (F16, BF16):
        least, most = float(array.min()), float(array.max())
        return around([least, most]) if math.isfinite(least + most) else around(np.unique(array).tolist())
    # NumPy compares 16-bit floats slowly, and the extremes of their bits are those of their values too.
    bits = np.array([array.view("u2").min(), array.view("u2").max(), int(array.view("i2").max()) & 0xFFFF], "u2")
    ends = around((bits.view("f2") if dtype == F16 else (bits.astype("u4") << 16).view("f4")).tolist())
    if not ends.is_finite:
        return ANYTHING if ends.nan else FINITE._replace(infinities=ends.infinities)
    return ends if ends.low > 0 else union(ends, ZERO)


def size_limits(values: Iterable[Value], conditions: Iterable[Condition]) -> dict[Atom, float]:
    """Upper limits on open sizes, from the conditions and from ggml's limit on a tensor's elements.

    A table of (n, n) distances, for example, keeps n below the square root of that limit.
    """
    limits: dict[Atom, float] = {}

    def limit(atom: Atom, most: float) -> None:
        limits[atom] = min(most, limits.get(atom, most))

    for condition in conditions:
        if condition.relation == "<=" and isinstance(condition.right, int) and (atom := sole_atom(condition.left)):
            limit(atom, condition.right)
    for count in {product(value.shape) for value in values if isinstance(value.op, Binary)}:
        for atom, power in Counter(next(iter(terms_of(count)))).items() if len(terms_of(count)) == 1 else ():
            limit(atom, MOST_ELEMENTS ** (1 / power))
    return limits


def _keeps_first_column(moved: Value) -> bool:
    """Whether each row of a move's result starts where a row of its operand does."""
    shape = tuple(map(moved.facts.simplify, moved.inputs[0].shape))
    layout: Layout | None = Layout.dense(shape)
    for move in moved.moves:
        layout = layout and layout.moved(move)
    if not layout or not shape or 0 in shape:
        return False
    steps = (layout.offset, *(factor.stride for axis in layout.axes[:-1] for factor in axis))
    return all(step == 0 or exact_divide(step, shape[-1]) is not None for step in steps)


class ValueRanges:
    """The interval of each value. With `trusts_inputs`, inputs are taken to be finite, which the caller has to test.

    With `hides_constants`, a constant is only known to be finite or not, as the result must hold for other weights too.
    """

    def __init__(
        self, outputs: Sequence[Value], limits: dict[Atom, float], trusts_inputs: bool, hides_constants: bool = False
    ) -> None:
        self._limits, self._trusts_inputs, self._hides_constants = limits, trusts_inputs, hides_constants
        self._found: dict[Value, Interval] = {}
        self._add(outputs)

    def _add(self, outputs: Sequence[Value]) -> None:
        for value in postorder(outputs, lambda value: () if value in self._found else value.inputs):
            if value not in self._found:
                operands, is_leaf = [self._found[x] for x in value.inputs], isinstance(value.op, Leaf)
                self._found[value] = self._of_leaf(value) if is_leaf else value.op.interval(value, operands, self)

    def __getitem__(self, value: Value) -> Interval:
        if value not in self._found:
            self._add([value])
        return self._found[value]

    def _of_atom(self, atom: Atom) -> Interval:
        """An open size is taken to be at least 1, since at 0 the tensors that depend on it have no elements.

        That does not hold for the lengths of the state.
        """
        if isinstance(atom, Choice):
            return union(self.of_number(atom.below), self.of_number(atom.otherwise))
        if isinstance(atom, Quotient):
            found = applied(np.floor_divide, self.of_number(atom.numerator), self.of_number(atom.denominator))
            return Interval(found.low, min(found.high, self._limits.get(atom, found.high)))
        least = -MOST_ELEMENTS if isinstance(atom, Signed) else 0 if is_state_length(atom) else 1
        return around([least, self._limits.get(atom, MOST_ELEMENTS)])

    def of_number(self, number: Any) -> Interval:
        if isinstance(number, Real):
            operands = list(map(self.of_number, number.operands))
            return operands[0] if number.function == "float" else applied(_OPERATORS[number.function], *operands)
        if not isinstance(number, Symbolic):
            return around([number])
        terms = (
            functools.reduce(functools.partial(applied, np.multiply), map(self._of_atom, monomial), around([count]))
            for monomial, count in number.terms.items()
        )
        return functools.reduce(functools.partial(applied, np.add), terms)

    def _of_leaf(self, value: Value) -> Interval:
        source, kind = value.source, value.source.carrier.kind
        if value.is_constant:
            if source not in _of_sources:
                _of_sources[source] = _of_constant(source, value.dtype)
            found = _of_sources[source]
            return (FINITE if found.is_finite else ANYTHING) if self._hides_constants else found
        if isinstance(value.op, StateRead) and value.op.tensor.may_be_nan:
            return ANYTHING
        if value.dtype.numpy and kind in "biu":
            return UNIT if kind == "b" else around([np.iinfo(source.carrier).min, np.iinfo(source.carrier).max])
        return FINITE if self._trusts_inputs or value.dtype.quantized else ANYTHING

    def of_first_column(self, value: Value, steps: int = _MOST_STEPS) -> Interval:
        """The interval of `value[..., 0]`. A causal mask never hides that column, and so hides no row entirely."""
        whole = self._found[value]
        if not steps or not value.shape or not (value.is_constant or -math.inf in whole.infinities):
            return whole
        match value.op, value.shape[-1]:
            case Arange(), _:
                return ZERO
            case Constant(source), int(width) if value.dtype == F32 and source.array is not None:
                return around(np.unique(source.array.flat[:: max(width, 1)]).tolist())
        if not value.op.is_elementwise and not (value.is_moved and _keeps_first_column(value)):
            return whole
        return value.op.interval(value, [self.of_first_column(x, steps - 1) for x in value.inputs], self)
