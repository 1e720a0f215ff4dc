"""C's arithmetic on a 64-bit machine: literals, conversions, wrapping and what is undefined."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.tools.check.tensors import WouldAbortError, abort_if
from ggml_nd.tools.check.terms import BOOL, DOUBLE, FLOAT, INT, INT64, SIZE_T, Numeric, TracedNumber, apply, opaque

Hint = Callable[[TracedNumber], None]  # is told of conditions that are worth trying both ways

_INTEGER = re.compile(r"(0x[\da-f]{1,16}|0b[01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})(u?)(l{0,2}|z)(u?)")
_REAL = re.compile(r"((?:\d+\.\d*|\.\d+|\d+(?=e))(?:e[-+]?\d+)?)(f?)")
_WIDTHS = {"char": 8, "short": 16, "long": 64, "int": 32}
_NAMED = {"bool": BOOL, "_Bool": BOOL, "float": FLOAT, "double": DOUBLE, "size_t": SIZE_T, "uintptr_t": SIZE_T}
_NAMED |= {"ssize_t": INT64, "ptrdiff_t": INT64, "intptr_t": INT64}
_ON_FLOATS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ON_BITS = {"&": operator.and_, "|": operator.or_, "^": operator.xor}
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MATH: dict[str, Callable[..., float]] = {"sqrt": math.sqrt, "cbrt": np.cbrt, "ceil": math.ceil, "floor": math.floor}
_MATH |= {"trunc": math.trunc, "pow": math.pow, "log2": math.log2, "fabs": abs}
_MATH |= dict.fromkeys(("round", "lround", "llround"), lambda x: math.copysign(math.floor(abs(x) + 0.5), x))


@lru_cache(maxsize=1024)
def numeric_named(text: str) -> Numeric | None:
    words = text.removeprefix("std::").split()
    if match := re.fullmatch(r"(u?)int(8|16|32|64)_t", " ".join(words)):
        return Numeric(int(match[2]), not match[1])
    if words and set(words) <= {*_WIDTHS, "signed", "unsigned"}:
        return Numeric(next((bits for word, bits in _WIDTHS.items() if word in words), 32), "unsigned" not in words)
    return _NAMED.get(" ".join(words))


def _range(type: Numeric) -> range:
    return range(-(1 << type.bits - 1), 1 << type.bits - 1) if type.is_signed else range(1 << type.bits)


def _real(value: float, type: Numeric) -> float:
    if not abs(value) < (3e38 if type == FLOAT else math.inf):
        raise GgmlNdError("this number is too large, or no number")
    return float(np.float32(value)) if type == FLOAT else float(value)


@lru_cache(maxsize=1024)
def literal(text: str) -> TracedNumber:
    if text[0] in "+-":  # the grammar takes a sign as part of the number
        return unary(text[0], literal(text[1:].strip()), lambda test: None)
    text = text.replace("'", "").lower()
    if match := _REAL.fullmatch(text):
        return TracedNumber(_real(float(match[1]), type := FLOAT if match[2] else DOUBLE), None, type)
    if match := _INTEGER.fullmatch(text):
        value, is_unsigned = int(match[1], 8 if re.match(r"0\d", match[1]) else 0), bool(match[2] or match[4])
        signs = (False,) if is_unsigned else (True, False) if match[1][0] == "0" else (True,)
        for type in (Numeric(bits, sign) for bits in ((64,) if match[3] else (32, 64)) for sign in signs):
            if value in _range(type):
                return TracedNumber(value, None, type)
    raise GgmlNdError("cannot read this number")


def convert(number: TracedNumber, type: Numeric, hint: Hint) -> TracedNumber:
    """To anything but bool, which is a decision."""
    if number.type == type:
        return number
    if type.is_float:
        return opaque(_real(number.value, type), [number], type)
    if number.type.is_float:
        if int(number.value) not in _range(type):
            raise WouldAbortError(f"{number.value} does not fit this integer type", opaque(1, [number], INT))
        return opaque(int(number.value), [number], type)
    return _wrapped(number, type, hint)


def _wrapped(number: TracedNumber, type: Numeric, hint: Hint) -> TracedNumber:
    span = _range(type)
    if type.bits < 32:
        hint(number < span.stop)
    if not type.is_signed:
        hint(number < 0)
    if number.value in span:
        return number.typed(type)
    value = (number.value - span.start) % (span.stop - span.start) + span.start
    return apply("+", number, value - number.value).typed(type)


def _promoted(type: Numeric) -> Numeric:
    return INT if type.bits < 32 else type


def common_type(a: Numeric, b: Numeric) -> Numeric:
    return max(_promoted(a), _promoted(b), key=lambda type: (type.is_float, type.bits, not type.is_signed))


def _fitted(number: TracedNumber, type: Numeric, hint: Hint) -> TracedNumber:
    if type.is_signed and number.value not in _range(type):
        raise WouldAbortError(f"this overflows {type.bits} bits", opaque(1, [number], INT))
    return _wrapped(number, type, hint)


def unary(sign: str, number: TracedNumber, hint: Hint) -> TracedNumber:
    number = convert(number, _promoted(number.type), hint)
    if sign == "+":
        return number
    negated = binary("-", TracedNumber(0, None, INT), number, hint)
    return negated if sign == "-" else binary("-", negated, TracedNumber(1, None, INT), hint)


def compare(sign: str, a: TracedNumber, b: TracedNumber, hint: Hint) -> TracedNumber:
    type = common_type(a.type, b.type)
    a, b = convert(a, type, hint), convert(b, type, hint)
    if type.is_float:
        return opaque(int(COMPARISONS[sign](a.value, b.value)), [a, b], INT)
    result = a.equals(b) if sign in ("==", "!=") else a < b if sign in ("<", ">=") else a > b
    return result if sign in ("==", "<", ">") else result.equals(0)


def binary(sign: str, a: TracedNumber, b: TracedNumber, hint: Hint) -> TracedNumber:
    type = _promoted(a.type) if sign in ("<<", ">>") else common_type(a.type, b.type)
    if type.is_float or b.type.is_float:
        if sign not in _ON_FLOATS or (sign == "/" and b.value == 0):
            raise GgmlNdError(f"cannot compute {a} {sign} {b} on floats")
        a, b = convert(a, type, hint), convert(b, type, hint)
        return opaque(_real(_ON_FLOATS[sign](a.value, b.value), type), [a, b], type)
    if sign in ("<<", ">>"):
        abort_if(apply("or", b < 0, b > type.bits - 1), f"{a} {sign} {b} is undefined")
        factor = opaque(1 << b.value, [b], INT64)
        return _wrapped(apply("*" if sign == "<<" else "//", a, factor), type, hint)
    a, b = convert(a, type, hint), convert(b, type, hint)
    if sign in _ON_BITS:
        return _on_bits(sign, a, b, type, hint)
    if sign in ("/", "%"):
        abort_if(b.equals(0), f"{a} {sign} {b} is undefined")
        hint((a % b).equals(0))
        hint(a < b)
    elif sign not in _ON_FLOATS:
        raise GgmlNdError(f"the operator {sign} is not supported")
    return _fitted(apply(sign, a, b), type, hint)


def _on_bits(sign: str, a: TracedNumber, b: TracedNumber, type: Numeric, hint: Hint) -> TracedNumber:
    a, mask = (a, b) if b.term is None else (b, a)
    value = _ON_BITS[sign](a.value, mask.value)
    for low in (mask.value, ~mask.value % (1 << type.bits)) if sign == "&" and mask.term is None else ():
        if low >= 0 and low & (low + 1) == 0:  # the lowest bits, or all but those
            rounded = apply("*", apply("//", a, low + 1), low + 1)
            hint(rounded.equals(0))
            return apply("-", a, rounded).typed(type) if low == mask.value else rounded.typed(type)
    hint(a < mask)
    return opaque(value, [a, mask], type)


def is_math(name: str) -> bool:
    return name.removeprefix("std::").removesuffix("f") in _MATH


def _computed_in(name: str, types: Sequence[Numeric]) -> Numeric:
    return FLOAT if name.endswith("f") or (name.startswith("std::") and set(types) == {FLOAT}) else DOUBLE


def math_type(name: str, types: Sequence[Numeric]) -> Numeric:
    return INT64 if "lround" in name else _computed_in(name, types)


def math_call(name: str, arguments: Sequence[TracedNumber]) -> TracedNumber:
    function = _MATH[name.removeprefix("std::").removesuffix("f")]
    type = _computed_in(name, [argument.type for argument in arguments])
    try:
        value = _real(function(*(_real(argument.value, type) for argument in arguments)), type)
    except (ValueError, TypeError, OverflowError):
        raise GgmlNdError(f"cannot compute {name} of {arguments}") from None
    return opaque(int(value), arguments, INT64) if "lround" in name else opaque(value, arguments, type)
