"""The values of expressions."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source import builtins, calls, sequences
from ggml_nd.frontends.source.calls import Call
from ggml_nd.frontends.source.state import Scope, State
from ggml_nd.frontends.source.tensors import held_in
from ggml_nd.frontends.source.values import NOT_GIVEN, Callee, Held, LibraryName, Placement, Unknown, described, known
from ggml_nd.shapes.orders import MAX_AXES
from ggml_nd.shapes.questions import Answer, Question, junction, negated

_HARMLESS_CALLS = (
    *(name for name in (*builtins.OF_PYTHON, *builtins.OF_MATH) if name != "map"),
    *("hasattr", "callable", "type", "str", "repr", "set", "sorted", "format", "join", "is_tensor"),
    *("size", "dim", "ndimension", "numel", "stride", "is_contiguous", "is_floating_point", "is_integer", "Size"),
    *("item", "tolist", "allclose", "equal", "isnan", "isinf", "isfinite", "keys", "values", "items", "mean"),
)


def has_no_effect(node: ast.AST) -> bool:
    """By its syntax, so that it can be left unread."""
    for part in ast.walk(node):
        if isinstance(part, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom):
            return False
        if (
            isinstance(part, ast.Call)
            and getattr(part.func, "attr", getattr(part.func, "id", "")) not in _HARMLESS_CALLS
        ):
            return False
    return True


def _adds_unit_axes(node: ast.expr) -> ast.expr | None:
    """The tensor, if the expression only adds or drops axes of size 1."""
    match node:
        case ast.Subscript(ast.Name() as tensor, index):
            return (
                tensor
                if {ast.unparse(part) for part in getattr(index, "elts", [index])} <= {"None", ":", "..."}
                else None
            )
        case ast.Call(ast.Attribute(ast.Name() as tensor, "unsqueeze" | "squeeze")) if all(
            map(has_no_effect, node.args)
        ):
            return tensor
    return None


class Evaluator(ABC):
    def __init__(self, state: State, scope: Scope) -> None:
        self.state, self.scope = state, scope

    @abstractmethod
    def assign(self, target: ast.expr, value: Any) -> None: ...

    @abstractmethod
    def function(self, node: ast.FunctionDef | ast.Lambda) -> Callee: ...

    @abstractmethod
    def global_value(self, name: str) -> Any:
        """NOT_GIVEN if the module does not bind the name."""

    @abstractmethod
    def own_member(self, owner: Unknown, name: str) -> Any:
        """A method or the value of a property, if the file defines it. Otherwise NOT_GIVEN."""

    def lookup(self, name: str) -> Any:
        scope: Scope | None = self.scope
        while scope is not None:
            if name in scope.variables:
                return scope.variables[name]
            if name in scope.local_names:
                if not scope.is_open:
                    raise GgmlNdError(f"{name} is read before it is assigned")
                return self.state.unknowns.named(name, name)
            scope = scope.parent
        return self.global_value(name)

    def value(self, node: ast.expr, target: ast.expr | None = None) -> Any:
        """`target` is what the value will be assigned to, whose name a new size then takes."""
        with self.state.located(node):
            return known(self._value(node, target))

    def _value(self, node: ast.expr, target: ast.expr | None) -> Any:
        state, name = self.state, target.id if isinstance(target, ast.Name) else ""
        match node:
            case ast.Constant(constant) if not isinstance(constant, bytes | complex):
                return constant
            case ast.Name(identifier):
                if (found := self.lookup(identifier)) is not NOT_GIVEN:
                    return found
                return state.unknowns.named(identifier, identifier)
            case ast.Attribute(owner, attribute):
                return self.attribute(self._owner(owner), attribute)
            case ast.Tuple(items) | ast.List(items):
                targets = getattr(target, "elts", [])
                is_paired = len(targets) == len(items) and not any(isinstance(item, ast.Starred) for item in items)
                values = list(map(self.value, items, targets)) if is_paired else self._spread(items)
                return tuple(values) if isinstance(node, ast.Tuple) else values
            case ast.Dict(keys, items) if all(isinstance(getattr(key, "value", None), str) for key in keys):
                return {self.value(key): self.value(item) for key, item in zip(keys, items) if key}
            case ast.UnaryOp(op, operand):
                return self._unary(op, self.value(operand))
            case ast.BinOp(left, op, right):
                return builtins.binary(state, self.value(left), op, self.value(right))
            case ast.Compare():
                return self._comparison(node)
            case ast.BoolOp():
                return self._logic(node)
            case ast.IfExp(test, body, orelse):
                return self.value(body if state.decisions.decide(self.test(test)) else orelse, target)
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.value(part) for part in (lower, upper, step)))
            case ast.Subscript(owner, index):
                return sequences.item(state, self.value(owner), self.value(index), name)
            case ast.Call():
                return self._call(node, name)
            case ast.Lambda():
                return self.function(node)
            case ast.ListComp(element, loops) | ast.GeneratorExp(element, loops):
                inner = type(self)(state, Scope(self.scope))
                made = inner._generated(element, loops, sequences.iterated(state, self.value(loops[0].iter)))
                return sequences.listed(state, made) if isinstance(node, ast.ListComp) else made
        raise GgmlNdError("this kind of expression is not supported")

    def _generated(self, element: ast.expr, loops: Sequence[ast.comprehension], items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self.assign(loops[0].target, item)
            if not all(self.state.decisions.decide(self.test(test)) for test in loops[0].ifs):
                continue
            if loops[1:]:
                yield from self._generated(
                    element, loops[1:], sequences.iterated(self.state, self.value(loops[1].iter))
                )
            else:
                yield self.value(element)

    def _spread(self, items: Sequence[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for item in items:
            if not isinstance(item, ast.Starred):
                values.append(self.value(item))
                continue
            with self.state.located(item):
                values += self._starred(item.value)
        return sequences.limited(values)

    def _starred(self, node: ast.expr) -> list[Any]:
        match node:  # *self.factors[:2]
            case ast.Subscript(ast.Name() | ast.Attribute() as owner, ast.Slice(None, ast.Constant(int(count)), None)):
                sizes = self.value(owner) if has_no_effect(owner) else None
                if isinstance(sizes, Unknown) and not self.state.tensors.is_tensor(sizes) and count <= MAX_AXES:
                    return [sequences.member(self.state, sizes, index) for index in range(count)]
        return sequences.listed(self.state, self.value(node))

    def _unary(self, op: ast.unaryop, operand: Any) -> Any:
        state = self.state
        if isinstance(op, ast.Not):
            return negated(sequences.truth(state, operand))
        if state.tensors.is_tensor(operand) or (isinstance(op, ast.Invert) and isinstance(operand, Unknown)):
            return state.computing.operator(op, operand)
        if isinstance(op, ast.Invert):
            raise GgmlNdError("~ is supported only on tensors")
        return state.scalars.binary(-1 if isinstance(op, ast.USub) else 1, ast.Mult(), operand)

    def test(self, node: ast.expr) -> Answer:
        """As the condition of a branch."""
        with self.state.located(node):
            if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
                return negated(self.test(node.operand))
            if not isinstance(node, ast.BoolOp):
                return sequences.truth(self.state, self.value(node))
            word: Literal["and", "or"] = "or" if isinstance(node.op, ast.Or) else "and"
            so_far: Answer = word == "and"
            for part in node.values:
                if not has_no_effect(part):
                    so_far = self.state.decisions.decide(so_far)
                if so_far is (word == "or"):
                    break
                so_far = junction(word, [so_far, self.test(part)])
            return so_far

    def _logic(self, node: ast.BoolOp) -> Any:
        if all(isinstance(part, ast.Compare) for part in node.values):
            return self.test(node)
        for part in node.values[:-1]:
            value = self.value(part)
            answer = self.state.decisions.decide(sequences.truth(self.state, value))
            if answer == isinstance(node.op, ast.Or):
                return answer if isinstance(value, Question) else value
        return self.value(node.values[-1])

    def _comparison(self, node: ast.Compare) -> Any:
        state, left, answers = self.state, self.value(node.left), list[Answer]()
        for op, comparator in zip(node.ops, node.comparators):
            so_far = junction("and", answers)
            if so_far is False or not (has_no_effect(comparator) or state.decisions.decide(so_far)):
                return False
            right = self.value(comparator)
            answer: Answer
            if isinstance(op, ast.Is | ast.IsNot):
                answer = sequences.identical(state, left, right)
            elif isinstance(op, ast.In | ast.NotIn):
                answer = sequences.contains(state, right, left)
            elif len(node.ops) == 1 and (state.tensors.is_tensor(left) or state.tensors.is_tensor(right)):
                return state.computing.operator(op, left, right)
            elif isinstance(op, ast.Eq | ast.NotEq):
                answer = sequences.equal(state, left, right)
            else:
                answer = state.scalars.compare(left, op, right)
            answers.append(negated(answer) if isinstance(op, ast.IsNot | ast.NotIn | ast.NotEq) else answer)
            left = right
        return junction("and", answers)

    def _owner(self, node: ast.expr) -> Any:
        """What stands before a dot. Only there is an undefined `F` a library, and not a number of frames."""
        if isinstance(node, ast.Name) and node.id in calls.USUAL_MODULES and self.lookup(node.id) is NOT_GIVEN:
            return LibraryName(calls.USUAL_MODULES[node.id])
        return self.value(node)

    def attribute(self, owner: Any, name: str) -> Any:
        state = self.state
        if isinstance(owner, LibraryName):
            return calls.library_attribute(owner, name)
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        if isinstance(owner, Placement) and name == "type":
            state.unknowns.note("where the lines ask for the device, it is the CPU")
            return "cpu"
        if isinstance(owner, Unknown) and name in owner.members:
            return owner.members[name]
        if isinstance(owner, Unknown) and (found := self.own_member(owner, name)) is not NOT_GIVEN:
            return found
        state.tensors.reconsider(owner)
        may_be_tensor = isinstance(owner, Held) or (isinstance(owner, Unknown) and owner.text != "self")
        if may_be_tensor and (found := calls.tensor_attribute(state, owner, name)) is not None:
            return found
        if not isinstance(owner, Unknown) or state.tensors.is_tensor(owner) or owner.text == "torch.finfo":
            raise GgmlNdError(f".{name} of {described(owner)} is not supported")
        return sequences.member(state, owner, name)

    def _call(self, node: ast.Call, target: str) -> Any:
        call = self._callee(node, target)  # first, so that a refusal names the call and not an argument
        arguments = self._arguments(node)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.value(keyword.value)
            if not (keyword.arg or isinstance(value, dict)):
                raise GgmlNdError("** needs a dictionary that the lines make; write the arguments out")
            keywords |= {keyword.arg: value} if keyword.arg else value
        return call(arguments, keywords)

    def _arguments(self, node: ast.Call) -> list[Any]:
        name = getattr(node.func, "id", "")
        if name == "isinstance" and len(node.args) == 2:
            kinds = getattr(node.args[1], "elts", [node.args[1]])
            return [self.value(node.args[0]), tuple(map(self._function_value, kinds))]
        if name == "map" and node.args:
            return [self._function_value(node.args[0]), *self._spread(node.args[1:])]
        first = self._spread(node.args[:1])
        if first and isinstance(first[0], Unknown) and self._takes_tensor_first(node):
            self.state.tensors.unshaped(first[0])  # so that shapes go to tensors in the order in which they are written
        return first + self._spread(node.args[1:])

    def _takes_tensor_first(self, node: ast.Call) -> bool:
        name = getattr(node.func, "attr", "")
        return ast.unparse(node.func).startswith(("F.", "torch.", "nn.")) and calls.takes_tensor_first(name)

    def _function_value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name) and node.id in (*builtins.OF_PYTHON, "str") and self.lookup(node.id) is NOT_GIVEN:
            return Callee(node.id, calls.python_function(self.state, node.id, node))
        return self.value(node)

    def _callee(self, node: ast.Call, target: str) -> Call:
        state, function = self.state, node.func
        if isinstance(function, ast.Name) and self.lookup(function.id) is NOT_GIVEN:
            if function.id in builtins.OF_PYTHON:
                return calls.python_function(state, function.id, node, target)
            if function.id in calls.AMBIGUOUS_FUNCTIONS:
                advice = f"write torch.{function.id} or np.{function.id}, or include the import"
                raise GgmlNdError(f"{function.id} means one thing in PyTorch and another in NumPy; {advice}")
            if function.id not in calls.USUAL_FUNCTIONS:
                raise calls.unsupported(function.id)
            return calls.library_function(state, calls.USUAL_FUNCTIONS[function.id], node, target)
        if not isinstance(function, ast.Attribute):
            callee = self.value(function)
        elif isinstance(owner := self._method_owner(function), LibraryName):
            callee = calls.library_attribute(owner, function.attr)
        elif isinstance(owner, Unknown) and (owner.is_module or owner.methods or function.attr in owner.members):
            callee = known(self.attribute(owner, function.attr))
            if isinstance(callee, Unknown) and owner.is_module:
                return self._opaque_call(node)
        elif (method := calls.method(state, owner, function.attr, target)) is not None:
            return method
        else:
            is_object = isinstance(owner, Unknown) and "." in owner.text
            raise calls.unsupported(ast.unparse(function) if is_object else function.attr)
        while isinstance(callee, Unknown) and (callee.definition or callee.text == "torch_int"):
            if (helper := calls.usual_helper(state, callee.name, node, target)) is not None:
                return helper
            name, callee = callee.name, callee.definition and callee.definition()
            if callee is None or callee is NOT_GIVEN:
                raise GgmlNdError(f"{name} is defined in a file that cannot be found; copy it here, or pick --lines")
        if isinstance(callee, LibraryName):
            return calls.library_function(state, callee.path, node, target)
        if not isinstance(callee, Callee):
            raise calls.unsupported(ast.unparse(function)[:60])
        return callee.call

    def _method_owner(self, method: ast.Attribute) -> Any:
        """Before a reshape, axes of size 1 do not matter, which spares knowing the rank."""
        inner = _adds_unit_axes(method.value) if method.attr in ("view", "reshape") else None
        if inner is not None and (tensor := self.state.tensors.unshaped(self._owner(inner))) is not None:
            return tensor
        return self._owner(method.value)

    def _opaque_call(self, node: ast.Call) -> Call:
        """Of a module, such as self.qkv(x). Its result can be the input of some lines."""
        name, selection = ast.unparse(node.func), self.state.selection
        how = "paste the lines" if selection.is_pasted else "pick the --lines"
        refusal = GgmlNdError(f"{name} may do anything; {how} before it or those after it")
        if selection.is_whole:
            raise refusal

        def call(arguments: list[Any], keywords: dict[str, Any]) -> Unknown:
            values = [*arguments, *keywords.values()]
            is_input = all(known(origin) is held for held in held_in(values) for origin in held.origins)
            if not is_input or any(isinstance(value, list | dict | Callee) for value in values):
                raise refusal
            return self.state.unknowns.new(ast.unparse(node), "x")

        return call
