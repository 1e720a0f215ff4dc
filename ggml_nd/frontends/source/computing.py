"""Calls, operators and writes that compute with tensors, handed to the engine in PyTorch's spelling."""

from __future__ import annotations

import ast
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source import operation_names
from ggml_nd.frontends.source.operations import einsum_pattern
from ggml_nd.frontends.source.scalars import Scalars, names_within
from ggml_nd.frontends.source.tensors import Step, Tensors, bare, held_in, names_of
from ggml_nd.frontends.source.unknowns import Unknowns
from ggml_nd.frontends.source.values import Dialect, Held, Placement, TypeName, Unknown, described, known
from ggml_nd.patterns.einops import check_names, parse_pattern
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Size

OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow", ast.MatMult: "matmul"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.Invert: "invert", ast.USub: "neg"},
}
_ROLES = {"matmul": "input", "neg": "input", **dict.fromkeys(("and_", "or_", "xor", "invert"), "mask")}


def _tensor_or_number(value: Unknown) -> GgmlNdError:
    advice = f"give its shape, as in --shape {value.name}=B,C, or its value, as in {value.name}=0.5"
    return GgmlNdError(f"{value.text} could be a tensor or a number; {advice}")


def _names_not_rooted(value: Any) -> list[str]:
    """The `d` of `math.sqrt(d)` and `d ** -0.5` is a size."""
    if not isinstance(value, Real):
        return names_within(value)
    if value.function == "sqrt" or (value.function == "**" and value.operands[1] == -0.5):
        return []
    return [name for operand in value.operands for name in _names_not_rooted(operand)]


class Computing:
    def __init__(self, unknowns: Unknowns, scalars: Scalars, tensors: Tensors) -> None:
        self._unknowns, self._scalars, self._tensors = unknowns, scalars, tensors

    def _argument(self, role: str, value: Any) -> Any:
        tensors, value = self._tensors, known(value)
        if role == "dtype" or (isinstance(value, Unknown) and value.name.endswith("dtype")):
            return self.kind(value)
        is_tensor = role in operation_names.TENSORS or role in operation_names.TYPED_TENSORS
        is_number = role in operation_names.GIVEN_ONLY
        if isinstance(value, Unknown) and (is_number or not (tensors.is_tensor(value) or self._unknowns.shapes_left)):
            self._unknowns.take_default(value)
            value = known(value)
        if role == "data" and isinstance(value, tuple | list):
            return tuple(self._argument(role, item) for item in value)
        if role == "tensors" and isinstance(value, tuple | list):
            return tuple(map(tensors.held, value))
        if role == "tensors":
            raise GgmlNdError(f"how many tensors {described(value)} holds is not known; write them out one by one")
        if is_tensor and value is not None:
            return tensors.held(value, operation_names.TYPED_TENSORS.get(role, ""))
        if isinstance(value, Unknown) and is_number:
            raise GgmlNdError(f"{role} cannot stay open; give {value.text} a value, as in {value.name}=VALUE")
        if isinstance(value, Unknown) and role in operation_names.TENSORS_OR_NUMBERS and value.annotation != "int":
            if not tensors.is_tensor(value) and (value.annotation == "float" or tensors.unshaped(value)):
                raise _tensor_or_number(value)
            return tensors.held(value)
        if role in operation_names.TENSORS_OR_NUMBERS and (
            doubtful := self._unknowns.doubtful(_names_not_rooted(value))
        ):
            if self._unknowns.shapes_left:
                tensors.reconsider(value)
            raise _tensor_or_number(doubtful[0])
        plain = tensors.plain(value)
        self._unknowns.whole_names.update(names_of(plain) if not isinstance(plain, Real) else ())
        return plain

    def _perform(self, family: str, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        tensors = self._tensors
        named = {key: bare(value) for key, value in keywords.items()}
        result = tensors.need_engine(name).perform(Step(family, name, bare(tuple(arguments)), named, node=tensors.node))
        sources = list(held_in((*arguments, *keywords.values()), 4))
        dialect = sources[0].dialect if sources else "torch"
        is_view = family == "tensor" and name in (*operation_names.VIEWS, "to", "__getitem__")
        is_view |= name in ("einsum", "meshgrid") and len(sources) == 1
        return tensors.wrapped(result, sources, dialect, is_view)

    def call(
        self, family: str, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], dialect: Dialect = "torch"
    ) -> Any:
        self._tensors.need_engine(name)
        roles = operation_names.roles_of(family, name) or ()
        if name == "pow" and len(arguments) == 2 and not keywords and isinstance(known(arguments[0]), int | float):
            return self.operator(ast.Pow(), *arguments)
        if name == "meshgrid" and not (arguments and isinstance(known(arguments[0]), tuple | list)):
            arguments = [tuple(arguments)]
        if name in ("max", "min") and len(arguments) == 2 and self._tensors.is_tensor(arguments[1]):
            name, roles = f"{name}imum", ("input", "input")
        if "out" in keywords:
            raise GgmlNdError("the argument out is not supported")
        if dialect == "numpy":
            if len(arguments) > operation_names.IN_NUMPY.get(name, -1) or not set(keywords) <= {
                "axis",
                "keepdims",
                "shift",
            }:
                raise GgmlNdError(f"NumPy's {name} is not supported like this")
            spelled = {"axis": "dims" if name == "roll" else "dim", "keepdims": "keepdim", "shift": "shifts"}
            keywords = {spelled[key]: value for key, value in keywords.items()}
        for role, value in (*zip(roles, arguments), *keywords.items()):
            self._settle_rank(name, role, value)
        values = [self._argument(role, value) for role, value in zip((*roles, *[""] * len(arguments)), arguments)]
        named = {
            key: self._argument("other" if key == "input" and name == "where" else key, value)
            for key, value in keywords.items()
            if key not in ("device", "requires_grad")
        }
        is_in_place = named.pop("inplace", False)
        if name in ("relu", "relu6", "silu", "mish", "selu", "hardswish", "hardsigmoid") and len(values) == 2:
            is_in_place = values.pop()
        result = self._perform(family, name, values, named)
        if dialect == "numpy":
            result.dialect = dialect
        return self.overwrite(values[0] if values else named["input"], result) if is_in_place else result

    def _settle_rank(self, function: str, role: str, value: Any) -> None:
        names, value = operation_names.axis_names(function, role), known(value)
        if names and isinstance(value, Unknown) and value.default is not None and self._tensors.unshaped(value):
            if role == "weight" and (function == "conv3d" or "transpose" in function):
                example = ",".join([*names[:2], *"3" * (len(names) - 2)])
                raise GgmlNdError(f"{function} needs its kernel's size; give it, as in --shape {value.name}={example}")
            self._unknowns.settle(value, names if value.rank in (None, len(names)) else [""] * value.rank)

    def kind(self, value: Any) -> TypeName | None:
        """What is passed as a type. One that is left to the caller is the inputs' own."""
        value = known(value)
        if isinstance(value, Unknown) and not self._unknowns.take_default(value):
            value.value = TypeName(self._tensors.need_engine("a change of type").dtype(None))
            self._unknowns.note(f"{value.text} is taken to be {value.value}; {value.name}=TYPE gives another")
        if (value := known(value)) is None:
            return None
        if not isinstance(value, TypeName):
            raise GgmlNdError(f"expected a type, not {described(value)}")
        if value == TypeName("f64"):
            self._unknowns.note("float64 is computed in f32, as ggml has no arithmetic on it")
        return value

    def operator(self, op: ast.AST, *operands: Any) -> Any:
        if type(op) not in OPERATORS:
            raise GgmlNdError("this operator is not supported on tensors")
        name = OPERATORS[type(op)]
        self._tensors.need_engine("this operator")
        if any(isinstance(known(operand), tuple | list) for operand in operands):
            raise GgmlNdError("a tensor and a sequence cannot be combined")
        return self._perform("operator", name, [self._argument(_ROLES.get(name, "other"), x) for x in operands], {})

    def converted(self, value: Any, targets: Sequence[Any]) -> Any:
        """`x.to(...)`. A kind without a name is the input's own, which moves keep."""
        kinds: list[TypeName] = []
        for target in map(known, targets):
            if isinstance(target, TypeName) or (isinstance(target, Unknown) and target.name.endswith("dtype")):
                kinds += filter(None, [self.kind(target)])
            elif isinstance(target, str) and (name := operation_names.kind_named(target)):
                kinds.append(TypeName(name))
            elif self._tensors.is_tensor(target):
                kinds.append(self.kind_of(target))
            elif isinstance(target, str) and not re.fullmatch(r"(cpu|cuda|mps|xpu|npu)(:\d+)?", target):
                raise GgmlNdError(f"{target!r} is no type or device that is supported")
            elif not isinstance(target, Placement | str | None) and "device" not in described(target):
                raise GgmlNdError(f"cannot tell which type or device {described(target)} is")
        if not any(kind.name for kind in kinds):
            return value
        self._tensors.need_engine("a change of type")
        return self._perform("tensor", "to", [self._tensors.held(value), kinds[0]], {})

    def kind_of(self, value: Any) -> TypeName:
        engine = self._tensors.engine
        if engine is None:
            return TypeName("")
        tensor = known(value)
        if isinstance(tensor, Unknown):  # asking for its type alone makes it no parameter
            self._unknowns.take_named_shape(tensor)
            return TypeName(tensor.dtype or self._unknowns.hints.dtypes.get(tensor.text) or engine.dtype(None))
        return TypeName(engine.dtype(self._tensors.held(tensor).tensor))

    def _index(self, index: Any) -> tuple[Any, bool]:
        """The index, and whether it has a list or a tensor in it."""
        items = []
        for item in map(known, index if isinstance(index, tuple) else (index,)):
            is_tensor = self._tensors.is_tensor(item) or (isinstance(item, Unknown) and self._unknowns.shapes_left)
            if is_tensor or isinstance(item, tuple | list | range):
                self._tensors.need_engine("an index that is a list or a tensor")
            plain = self._tensors.held(item, "i32") if is_tensor else self._tensors.plain(item, depth=2)
            items.append(plain)
        return tuple(items), any(isinstance(item, tuple | Held) for item in items)

    def item(self, value: Any, index: Any) -> Any:
        self._tensors.unshaped(value)
        items, is_gather = self._index(known(index))
        if not is_gather:
            return self._tensors.move("__getitem__", value, [items], {}, None)
        return self._perform("tensor", "__getitem__", [self._tensors.held(value), items], {})

    def write(self, value: Any, index: Any, source: Any) -> None:
        self._tensors.need_engine("a write into a tensor")
        target = self._tensors.held(value)
        arguments = [target, self._index(known(index))[0], self._argument("value", source)]
        self.overwrite(target, self._perform("tensor", "__setitem__", arguments, {}))

    def overwrite(self, value: Any, result: Held) -> Held:
        """Every name of the tensor sees the result, and its views can no longer be read."""
        target, engine = self._tensors.held(value), self._tensors.need_engine("a write into a tensor")
        if target.tensor.ndim != result.tensor.ndim or not all(
            map(self._unknowns.assumptions.equal, target.tensor.shape, result.tensor.shape)
        ):
            raise GgmlNdError(f"a result of shape {result.tensor.shape} cannot be written to {target.tensor.shape}")
        if engine.dtype(result.tensor) != engine.dtype(target.tensor):
            result = self.converted(result, [TypeName(engine.dtype(target.tensor))])
        target.memory.writes += 1
        target.tensor, target.origins, target.writes = result.tensor, result.origins, target.memory.writes
        target.is_consumed = False
        if (owner := target.memory.owner) is not None:
            self._unknowns.note(f"PyTorch may write into {owner.text} here; this function leaves it as it is")
        return target

    def rearranged(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """einops' rearrange and repeat."""
        arguments = [*arguments, *(keywords.pop(key) for key in ("tensor", "pattern") if key in keywords)]
        if len(arguments) != 2 or not isinstance(text := known(arguments[1]), str):
            raise GgmlNdError(f"{name} takes one tensor and a pattern in quotes")
        pattern, tensor = parse_pattern(text, may_repeat=name == "repeat"), known(arguments[0])
        check_names(pattern, keywords)
        if isinstance(tensor, list):
            tensor = self.call("tensor", "stack", [tensor], {})
        self._tensors.unshaped(tensor)
        return self._tensors.by_pattern(pattern, tensor, {k: self._scalars.size(v) for k, v in keywords.items()})

    def einsum(self, arguments: list[Any], is_einops: bool) -> Any:
        arguments = list(map(known, arguments))
        if is_einops and arguments and isinstance(arguments[-1], str):
            arguments = [_lettered(arguments[-1]), *arguments[:-1]]
        if len(arguments) < 2 or not isinstance(equation := arguments[0], str):
            raise GgmlNdError("einsum takes an equation in quotes, and tensors")
        operands = list(arguments[1]) if isinstance(arguments[1], tuple | list) and not arguments[2:] else arguments[1:]
        if len(operands) == 1 and (pattern := einsum_pattern(equation)) is not None:
            return self._tensors.by_pattern(pattern, operands[0], {})
        self._tensors.need_engine("an einsum that multiplies or sums")
        terms = equation.replace(" ", "").partition("->")[0].split(",")
        if len(terms) != len(operands):
            raise GgmlNdError(f"the einsum {equation!r} takes {len(terms)} tensors, not {len(operands)}")
        self._settle_operands(terms, operands)
        return self._perform("tensor", "einsum", [equation, *map(self._tensors.held, operands)], {})

    def _settle_operands(self, terms: Sequence[str], operands: Sequence[Any]) -> None:
        """An operand of open shape gets the sizes that its letters have in the others."""
        tensors, unknowns = self._tensors, self._unknowns
        sizes: dict[str, Size] = {}
        pairs = [(term, x, tensors.unshaped(x)) for term, x in zip(terms, operands) if re.fullmatch("[a-zA-Z]*", term)]
        for term, operand, unshaped in pairs:
            if unshaped is None:
                sizes |= {k: size for k, size in zip(term, tensors.sizes(tensors.shape(operand))) if size != 1}
        for term, _, unshaped in pairs:
            if unshaped is not None and unshaped.shape is None:
                extents = unknowns.known_extents(unshaped, len(term))
                for axis, letter in enumerate(term):
                    if letter not in sizes:
                        sizes[letter] = extents[axis] if axis in extents else unknowns.new_size(letter)
                unshaped.shape = tuple(extents.get(axis, sizes[letter]) for axis, letter in enumerate(term))


def _lettered(pattern: str) -> str:
    """einops' einsum pattern as an equation."""
    names = list(dict.fromkeys(re.findall(r"\w+", pattern)))
    if len(names) > len(string.ascii_letters) or not all(map(str.isidentifier, names)) or "->" not in pattern:
        raise GgmlNdError(f"{pattern!r} is no pattern for einsum")
    return re.sub(r"\w+", lambda match: string.ascii_letters[names.index(match[0])], pattern)
