"""Functions, methods, imports and constants that the lines or their file define."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source import calls
from ggml_nd.frontends.source.modules import imported_module
from ggml_nd.frontends.source.operation_names import KINDS
from ggml_nd.frontends.source.selection import Selection, bindings, in_scope, is_overload, lineage
from ggml_nd.frontends.source.state import Scope, State
from ggml_nd.frontends.source.statements import Statements
from ggml_nd.frontends.source.values import NOT_GIVEN, Callee, LibraryName, TypeName, Unknown

# These leave a function's values as they are.
_HARMLESS_DECORATORS = (
    *("staticmethod", "classmethod", "property", "cached_property", "lru_cache", "override", "final"),
    *("no_grad", "inference_mode", "compile", "disable", "script", "script_if_tracing", "ignore", "export", "unused"),
    *("wrap", "register_notrace_function", "maybe_allow_in_graph", "apply_forward_hook", "auto_docstring"),
    *("can_return_tuple", "deprecate_kwarg", "use_kernel_func_from_hub", "use_kernel_forward_from_hub"),
)
_ANNOTATIONS = {
    **dict.fromkeys(("Tensor", "FloatTensor", "LongTensor", "BoolTensor", "IntTensor", "ndarray"), "tensor"),
    **dict.fromkeys(("tuple", "Tuple", "list", "List", "Sequence", "Size"), "sequence"),
    "int": "int",
    "float": "float",
}
_IMPORT_STEPS = 100
_MODULES = ("Module", "Attention")


def _decorators(node: ast.FunctionDef) -> list[str]:
    return [ast.unparse(getattr(item, "func", item)).rpartition(".")[2] for item in node.decorator_list]


def _parameters(node: ast.FunctionDef | ast.Lambda) -> list[tuple[ast.arg, Any, ast.expr | None]]:
    """Each with its kind and its default."""
    arguments, kinds = node.args, inspect.Parameter
    first = [*((arg, kinds.POSITIONAL_ONLY) for arg in arguments.posonlyargs)]
    positional: list[tuple[ast.arg, Any]] = [*first, *((arg, kinds.POSITIONAL_OR_KEYWORD) for arg in arguments.args)]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
    return [
        *((arg, kind, default) for (arg, kind), default in zip(positional, defaults)),
        *([(arguments.vararg, kinds.VAR_POSITIONAL, None)] if arguments.vararg else []),
        *((arg, kinds.KEYWORD_ONLY, default) for arg, default in zip(arguments.kwonlyargs, arguments.kw_defaults)),
        *([(arguments.kwarg, kinds.VAR_KEYWORD, None)] if arguments.kwarg else []),
    ]


def _annotated(node: ast.expr | None) -> list[str]:
    """The last names of the types in a union, without None."""
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return [*_annotated(left), *_annotated(right)]
        case ast.Subscript(owner, inner) if ast.unparse(owner).endswith(("Optional", "Union")):
            return [name for part in getattr(inner, "elts", [inner]) for name in _annotated(part)]
        case ast.Subscript(owner):
            return _annotated(owner)
        case None | ast.Constant(None):
            return []
    return [ast.unparse(node).strip("'").rpartition(".")[2]]


def _literal(node: ast.expr | None, container: type = tuple) -> Any:
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch" and node.attr in KINDS:
        return TypeName(KINDS[node.attr])
    with suppress(ValueError, TypeError):
        if node and isinstance(value := ast.literal_eval(node), (int, float, str, tuple, container, type(None))):
            return value
    return NOT_GIVEN


class Interpreter(Statements):
    @staticmethod
    def opened(state: State) -> Interpreter:
        """For the chosen lines, where what is not defined is left to the caller."""
        selection, unknowns = state.selection, state.unknowns
        function = selection.function
        parameters = _parameters(function) if function else []
        names = {*(arg.arg for arg, *_ in parameters), *bindings(function.body if function else ())}
        interpreter = Interpreter(state, Scope(None, frozenset(names), is_open=True))
        modules = {ast.unparse(n) for s in selection.source.statements for n in ast.walk(s) if isinstance(n, ast.Name)}
        if {"np", "numpy"} & modules and not {"torch", "F", "nn"} & modules:
            unknowns.dialect = "either"
        unknowns.names_axes_late = not selection.is_pasted
        if function and selection.statements is function.body:
            interpreter.check_function(function)
        earlier = bindings(s for s in (function.body if function else ()) if s.lineno < selection.statements[0].lineno)
        for index, (arg, _, default) in enumerate(parameters):
            unknown = Unknown(arg.arg, arg.arg)
            if arg.arg not in earlier:
                kinds = {
                    _ANNOTATIONS.get(n, "module" if n.endswith(_MODULES) else "") for n in _annotated(arg.annotation)
                }
                unknown.default = _literal(default, list)
                unknown.annotation = kinds.pop() if len(kinds) == 1 else ""
                if isinstance(unknown.default, float):
                    unknown.annotation = "float"
            unknown.dialect = "numpy" if _annotated(arg.annotation) == ["ndarray"] else unknowns.dialect
            if index == 0 and function and "staticmethod" not in _decorators(function):
                unknown.methods = selection.owner
            unknowns.declare(unknown)
        return interpreter

    @property
    def _module(self) -> Selection:
        return self.scope.outermost.module or self.state.selection

    def _left_open(self, name: str) -> Unknown:
        """A global name whose value we cannot tell. Another file's is not the one that the lines call so."""
        other = self.scope.outermost.module
        return self.state.unknowns.named(f"{other.path}:{name}" if other else name, name)

    def _definition(self, node: ast.ImportFrom, name: str) -> Any:
        self.state.budget.spend(_IMPORT_STEPS)  # which also ends a circle of imports
        module = imported_module(self._module.path, node)
        return module and Interpreter(self.state, Scope(module=module)).global_value(name)

    def check_function(self, node: ast.FunctionDef) -> None:
        for name, decorator in zip(_decorators(node), node.decorator_list):
            if name not in _HARMLESS_DECORATORS:
                problem = f"the decorator {name} may change what {node.name} does; --lines reads the body without it"
                raise self.state.selection.source.error(problem, decorator)
        for part in in_scope(node.body):
            if isinstance(part, ast.Yield | ast.YieldFrom | ast.Global | ast.Nonlocal):
                raise self.state.selection.source.error("yield, global and nonlocal are not supported", part)

    def function(self, node: ast.FunctionDef | ast.Lambda, first: Sequence[Any] = ()) -> Callee:
        """`first` is the `self` of a method."""
        name, parameters = getattr(node, "name", "lambda"), _parameters(node)
        body = node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node)]
        if isinstance(node, ast.FunctionDef):
            self.check_function(node)
        try:
            signature = inspect.Signature(
                [
                    inspect.Parameter(
                        arg.arg, kind, default=self.value(default) if default else inspect.Parameter.empty
                    )
                    for arg, kind, default in parameters
                ]
            )
        except ValueError as error:
            raise GgmlNdError(f"this is not valid Python: {error}") from None
        local_names = frozenset({*signature.parameters, *bindings(body)})

        def call(arguments: list[Any], keywords: dict[str, Any]) -> Any:
            try:
                bound = signature.bind(*first, *arguments, **keywords)
            except TypeError as error:
                raise GgmlNdError(f"these arguments do not fit {name}: {error}") from None
            bound.apply_defaults()
            left = Interpreter(self.state, Scope(self.scope, local_names, variables=dict(bound.arguments))).run(body)
            return None if left is None else left.value

        return Callee(name, call)

    def imported(self, node: ast.Import | ast.ImportFrom) -> dict[str, Any]:
        found: dict[str, Any] = {}
        module = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            if alias.name == "*":
                raise GgmlNdError("import * hides where names come from; import them one by one")
            name = alias.asname or alias.name.partition(".")[0]
            library = calls.in_library(module + (alias.name if alias.asname or module else name))
            if library is not None and module:
                owner, _, last = library.path.rpartition(".")
                found[name] = calls.library_attribute(LibraryName(owner), last) if owner else library
            else:
                found[name] = library or self._left_open(name)
                if library is None and isinstance(node, ast.ImportFrom):
                    found[name].definition = partial(self._definition, node, alias.name)
        return found

    def global_value(self, name: str) -> Any:
        state, module = self.state, self._module
        binders = [node for node in module.globals.get(name, ()) if not is_overload(node)]
        if not binders:
            if "*" in module.globals and name in calls.USUAL_FUNCTIONS:
                raise GgmlNdError(f"import * hides where {name} comes from; import it by name")
            return NOT_GIVEN
        if (key := (module.path, name)) not in state.globals:
            state.globals[key] = Unknown(name, name, change="it is defined in terms of itself")
            state.globals[key] = Interpreter(state, Scope(module=self.scope.outermost.module))._defined(name, binders)
        return state.globals[key]

    def _defined(self, name: str, binders: Sequence[ast.AST]) -> Any:
        """A name that is bound twice, or to what we cannot follow, is left to the caller."""
        state = self.state
        if all(isinstance(node, ast.Import | ast.ImportFrom) for node in binders):
            meanings = [self.imported(node)[name] for node in binders if isinstance(node, ast.Import | ast.ImportFrom)]
            if all(meaning == meanings[0] for meaning in meanings):
                if isinstance(meanings[0], Unknown) and binders[1:]:
                    meanings[0].definition = lambda: None
                return meanings[0]
        match binders:
            case [ast.FunctionDef() as node]:
                return self.function(node)
            case [ast.ClassDef() as node] if self._module is state.selection:
                return Unknown(name, name, methods=node, annotation="class")
            case [ast.Name() as target] if name not in state.unknowns.given:
                for statement in self._module.module:
                    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
                    if target in targets and isinstance(statement, ast.Assign | ast.AnnAssign):
                        value = _literal(statement.value)
                        return self._left_open(name) if value is NOT_GIVEN else value
        return self._left_open(name)

    def own_member(self, owner: Unknown, name: str) -> Any:
        classes = lineage(owner.methods, self.state.selection.module) if owner.methods else []
        binders = next((found[name] for base in classes if name in (found := bindings(base.body))), [])
        binders = [node for node in binders if not is_overload(node)]
        if len(binders) != 1 or not isinstance(node := binders[0], ast.FunctionDef):
            return NOT_GIVEN
        decorators, module = _decorators(node), Interpreter(self.state, Scope())
        is_unbound = "staticmethod" in decorators or (owner.annotation == "class" and "classmethod" not in decorators)
        method = module.function(node, [] if is_unbound else [owner])
        return method.call([], {}) if {"property", "cached_property"} & set(decorators) else method
