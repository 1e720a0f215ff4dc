"""Turns a node into the expression that makes it. Plans and ports differ only in how they write its numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ggml_nd.calls.arguments import ArrayArgument, Bytes, Int, Named, Operand, whole_call
from ggml_nd.calls.node import Node
from ggml_nd.codegen.tree import CTX, NULL, called, float_token, type_constant
from ggml_nd.shapes.dtypes import DType
from ggml_nd.shapes.expressions import Conditional, Conversion, Expression, Grouped, Infix, Looseness, Token, chained
from ggml_nd.shapes.reals import Number, Real
from ggml_nd.shapes.size import Size, sides


class NumberSpeller(ABC):
    """Spells the numbers among the arguments of one call, in their order."""

    @abstractmethod
    def size(self, size: Size) -> Expression:
        """A size that is passed as an `int64_t`."""

    @abstractmethod
    def integer(self, size: Size) -> Expression:
        """A size that is passed as an `int`."""

    @abstractmethod
    def factor(self, size: Size) -> Expression:
        """A size that is an operand of C's own operators."""

    @abstractmethod
    def real(self, number: float) -> Expression: ...

    @abstractmethod
    def stride(self, elements: Size) -> Expression:
        """The bytes that so many elements of the first operand take."""

    @abstractmethod
    def array(self, array: ArrayArgument) -> Expression:
        """Declares the array before the call, and gives its name."""


def _double(number: Number, speller: NumberSpeller) -> Expression:
    if not isinstance(number, Real):
        return float_token(repr(number), suffix="")
    if number.function == "float":
        return Conversion("double", Grouped(speller.factor(*number.operands), Looseness.PRODUCT))
    left, right = (_double(operand, speller) for operand in number.operands)
    if number.function == "**":
        return called("sqrt", left) if number.operands[1] == 0.5 else called("pow", left, right)
    return Grouped(Infix(left, number.function, right, is_spaced=True))


def _argument(argument: Any, operands: Sequence[Expression], speller: NumberSpeller) -> Expression:
    match argument:
        case None:
            return NULL
        case Operand(place):
            return operands[place]
        case Named(text):
            return Token(text)
        case DType():
            return type_constant(argument)
        case Int(size):
            return speller.integer(size)
        case Bytes(elements):
            return speller.stride(elements)
        case ArrayArgument():
            return speller.array(argument)
        case float():
            return speller.real(argument)
        case Real():
            wide = _double(argument, speller)
            return Conversion("float", wide.operand if isinstance(wide, Conversion) else wide)
    return speller.size(argument)


def call_expression(node: Node, operands: Sequence[Expression], speller: NumberSpeller) -> Expression:
    if node.op == "choose":
        test = (Grouped(speller.factor(side), Looseness.CONDITIONAL) for side in sides(node.args[0]))
        return Conditional(chained("<", test), operands[0], operands[1])
    function, arguments = whole_call(node)
    return called(function, CTX, *(_argument(argument, operands, speller) for argument in arguments))
