"""The libraries' functions and the tensors' methods, by name. What is not named here is refused."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source import builtins, operation_names, operations, sequences
from ggml_nd.frontends.source.state import State
from ggml_nd.frontends.source.values import (
    Callee,
    Dialect,
    Held,
    LibraryName,
    Placement,
    ShapeOf,
    TypeName,
    Unknown,
    known,
)
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Symbolic

Call = Callable[[list[Any], dict[str, Any]], Any]
FUNCTIONAL = "torch.nn.functional"
# What these names mean where the lines do not say.
USUAL_MODULES = {"np": "numpy", "jnp": "numpy", "F": FUNCTIONAL, "nn": "torch.nn"} | {
    name: name for name in ("numpy", "torch", "einops", "math")
}
USUAL_FUNCTIONS = {
    **{name: f"torch.{name}" for name in (*operations.MOVES, *operations.ALIASES, "einsum", "Size")},
    **{name: f"{FUNCTIONAL}.{name}" for name in operations.PIXEL_PATTERNS},
    **{name: f"torch.nn.{name}" for name in ("PixelShuffle", "PixelUnshuffle")},
    **{name: f"math.{name}" for name in builtins.OF_MATH},
    **{name: f"einops.{name}" for name in ("rearrange", "repeat")},
    **{name: f"numpy.{name}" for name in ("ascontiguousarray", "asarray", "expand_dims")},
    "Rearrange": "einops.layers.torch.Rearrange",
}
AMBIGUOUS_FUNCTIONS = ("split", "transpose")
_ONLY_METHODS = ("T", "mT", "__getitem__", "view", "expand", "contiguous", "cpu", "cuda", "numpy")
_CONSTANTS: dict[str, Any] = {
    **{f"{module}.{name}": getattr(math, name) for module in ("math", "torch", "numpy") for name in ("pi", "e", "inf")},
    **{f"torch.{name}": TypeName(kind) for name, kind in operation_names.KINDS.items()},
    **{f"numpy.{name}": TypeName(operation_names.KINDS[name]) for name in ("float16", "float32", "int32", "int64")},
    **{f"torch.{name}": Placement() for name in ("contiguous_format", "preserve_format", "channels_last")},
    "numpy.newaxis": None,
    "torch.newaxis": None,
}
_LAYERS = {"PixelShuffle": "pixel_shuffle", "PixelUnshuffle": "pixel_unshuffle"}
_EAGER = (
    "torch.jit.is_tracing",
    "torch.jit.is_scripting",
    "torch.compiler.is_compiling",
    "torch.onnx.is_in_onnx_export",
)
_TRACING_TESTS = ("is_exporting", "is_tracing", "is_scriptable", "is_exportable", "is_torchdynamo_compiling")
_LARGEST = {"f32": 3.4028234663852886e38, "f16": 65504.0, "bf16": 3.3895313892515355e38}
_EPSILONS = {"f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7}


def in_library(path: str) -> Any:
    """None unless the path is in a library that we know."""
    path = path.replace("jax.numpy", "numpy", 1)
    return LibraryName(path) if path.partition(".")[0] in ("torch", "numpy", "einops", "math", "jax") else None


def library_attribute(owner: LibraryName, name: str) -> Any:
    path = f"{owner.path}.{name}"
    return _CONSTANTS[path] if path in _CONSTANTS else in_library(path)


def unsupported(name: str) -> GgmlNdError:
    return GgmlNdError(f"{name} is not supported; docs/python.md lists the calls that are")


def _without_keywords(name: str, function: Callable[[list[Any]], Any]) -> Call:
    def call(arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if keywords:
            raise GgmlNdError(f"the argument {next(iter(keywords))} of {name} is not supported")
        return function(arguments)

    return call


def python_function(state: State, name: str, node: ast.expr, target: str = "") -> Call:
    call = _without_keywords(name, lambda values: builtins.builtin(state, name, values, ast.unparse(node), target))
    if name == "zip":  # lengths that `strict` would refuse make no difference to those that it takes
        return lambda arguments, keywords: call(arguments, {k: v for k, v in keywords.items() if k != "strict"})
    return call


def usual_helper(state: State, name: str, node: ast.expr, target: str) -> Call | None:
    """Those of transformers, diffusers and timm that only ask whether code is being traced, or on which device."""
    if name == "maybe_adjust_dtype_for_device":
        return _without_keywords(name, lambda values: values[0] if values else None)
    if name in _TRACING_TESTS:
        return lambda *_: False
    return python_function(state, "int", node, target) if name == "torch_int" else None


def library_function(state: State, path: str, node: ast.expr, target: str) -> Call:
    module, _, name = path.rpartition(".")
    computing, name = state.computing, operation_names.UNFILLED.get(name, name)
    if path == "torch.get_default_dtype":
        return lambda *_: TypeName("f32")
    if (module == "math" and name in builtins.OF_MATH) or path == "numpy.prod":
        return python_function(state, name, node, target)
    if path == "torch.Size":
        return python_function(state, "tuple", node)
    if path in _EAGER:
        return lambda *_: False
    if path == "torch.finfo":
        return _without_keywords(name, lambda values: _limits(state, *map(known, values[:1])))
    if module == "einops" and name in ("rearrange", "repeat"):
        return lambda arguments, keywords: computing.rearranged(name, arguments, keywords)
    if module in ("torch", "numpy", "einops") and name == "einsum":
        return _without_keywords(name, lambda values: computing.einsum(values, module == "einops"))
    if module.startswith("einops.layers.") and name == "Rearrange":
        return lambda a, k: Callee(name, lambda x, _: computing.rearranged("rearrange", [*x, *a], dict(k)))
    if module == "torch.nn" and name in _LAYERS:
        return lambda a, k: Callee(name, lambda x, _: _move_function(state, _LAYERS[name], "torch")([*x, *a], dict(k)))
    if module in ("torch", FUNCTIONAL) and name in operations.PIXEL_PATTERNS:
        return _move_function(state, name, "torch")
    if module in ("torch", "numpy") and _is_move(name) and name not in _ONLY_METHODS:
        return _move_function(state, name, "numpy" if module == "numpy" else "torch")
    if module == FUNCTIONAL and name.startswith("dropout"):
        return lambda arguments, keywords: _dropout(state, arguments, keywords)
    if module == FUNCTIONAL and operation_names.roles_of("functional", name) is not None:
        state.tensors.need_engine(name)
        return lambda arguments, keywords: computing.call("functional", name, arguments, keywords)
    is_pytorchs = module == "torch" and operation_names.roles_of("tensor", name) is not None
    if is_pytorchs or (module == "numpy" and name in operation_names.IN_NUMPY):
        state.tensors.need_engine(name)
        dialect: Dialect = "numpy" if module == "numpy" else "torch"

        def call(arguments: list[Any], keywords: dict[str, Any]) -> Any:
            is_number = len(arguments) == 1 and isinstance(known(arguments[0]), int | float | Symbolic | Real)
            if module == "numpy" and name in builtins.OF_MATH and is_number:
                return python_function(state, name, node, target)(arguments, keywords)
            return computing.call("tensor", name, arguments, keywords, dialect)

        return call
    raise unsupported(ast.unparse(node.func) if isinstance(node, ast.Call) else path)


def _limits(state: State, dtype: Any = None) -> Unknown:
    state.tensors.need_engine("finfo")
    kind = state.computing.kind(dtype)
    if not isinstance(kind, TypeName) or kind.name not in _LARGEST:
        raise GgmlNdError("finfo needs a float type")
    limits = Unknown("torch.finfo", "finfo")
    limits.members = {"min": -_LARGEST[kind.name], "max": _LARGEST[kind.name], "eps": _EPSILONS[kind.name]}
    return limits


def _dropout(state: State, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    values = dict(zip(("input", "p", "training"), arguments)) | keywords
    if known(values.get("p")) != 0 and sequences.truth(state, values.get("training", True)) is not False:
        raise GgmlNdError("dropout is random unless training is False")
    return values.get("input")


def _is_move(name: str) -> bool:
    return operations.ALIASES.get(name, name) in operations.MOVES


def _move_function(state: State, name: str, dialect: Dialect) -> Call:
    def call(arguments: list[Any], keywords: dict[str, Any]) -> Any:
        first = [keywords.pop(key) for key in ("input", "a", "A", "array", "ary", "tensor") if key in keywords]
        if not first + arguments:
            raise GgmlNdError(f"{name} needs a tensor")
        tensor, *rest = first + arguments
        result = state.tensors.move(name, tensor, rest, keywords, dialect)
        if name == "ascontiguousarray" and isinstance(result, Held) and result.tensor.ndim == 0:
            return state.tensors.move("reshape", result, [1], {}, dialect)
        return result

    return call


def tensor_attribute(state: State, owner: Any, name: str) -> Any:
    """None if tensors have no such attribute that we know."""
    tensors = state.tensors
    if name in ("T", "mT"):
        return tensors.move(name, owner, [], {}, None)
    if name == "data" and tensors.is_tensor(owner):
        return owner
    if name in ("shape", "ndim"):
        return tensors.shape(owner) if name == "shape" else tensors.rank(owner)
    return state.computing.kind_of(owner) if name == "dtype" else Placement() if name == "device" else None


def tensor_method(state: State, owner: Any, name: str, target: str) -> Call | None:
    tensors, computing = state.tensors, state.computing
    if _is_move(name) and name not in ("T", "mT"):
        tensors.unshaped(owner)
        return lambda arguments, keywords: tensors.move(name, owner, arguments, keywords, None)
    if name in ("size", "dim", "ndimension", "numel", "view_as", "reshape_as", "expand_as"):
        tensors.unshaped(owner)
        return lambda arguments, keywords: _of_shapes(state, owner, name, [*arguments, *keywords.values()], target)
    if name in ("to", "type", "type_as", "astype"):
        return lambda a, k: computing.converted(owner, [*a, *(k[key] for key in k if key != "non_blocking")])
    if name in operation_names.KINDS:
        return lambda *_: computing.converted(owner, [TypeName(operation_names.KINDS[name])])
    if name in ("fill_", "copy_"):
        return _without_keywords(name, lambda values: _filled(state, owner, values))
    name = operation_names.UNFILLED.get(name, name)
    plain = name.removesuffix("_") if name.removesuffix("_") in operation_names.IN_PLACE else name
    if (operation_names.roles_of("tensor", plain) or ())[:1] not in (("input",), ("mask",), ("condition",)):
        return None
    tensors.need_engine(name)
    tensors.unshaped(owner)
    dialect: Dialect = "torch" if known(owner).dialect == "torch" else "numpy"  # which allows only what both mean alike

    def call(arguments: list[Any], keywords: dict[str, Any]) -> Any:
        operands = [*arguments[:1], owner, *arguments[1:]] if name == "where" else [owner, *arguments]
        if name == "where" and not arguments:
            raise GgmlNdError("give where its condition as the first argument")
        result = computing.call("tensor", plain, operands, keywords, dialect)
        return result if plain == name else computing.overwrite(owner, result)

    return call


def _filled(state: State, owner: Any, values: list[Any]) -> Any:
    if len(values) != 1:
        raise GgmlNdError("this takes one tensor or number")
    state.computing.write(owner, ..., values[0])
    return owner


def _of_shapes(state: State, owner: Any, name: str, values: list[Any], target: str) -> Any:
    tensors = state.tensors
    match name, values:
        case "size", []:
            return tensors.shape(owner)
        case "size", [axis] if not isinstance(known(axis), slice):
            return sequences.item(state, tensors.shape(owner), axis, target)
        case (("dim" | "ndimension"), []):
            return tensors.rank(owner)
        case "numel", []:
            return builtins.builtin(state, "prod", [tensors.shape(owner)], "", "")
        case (("view_as" | "reshape_as" | "expand_as"), [other]):
            return tensors.move(name.removesuffix("_as"), owner, [tensors.shape(other)], {}, None)
    raise GgmlNdError(f"these arguments do not fit {name}")


def method(state: State, owner: Any, name: str, target: str) -> Call | None:
    """Of a list, a shape or a tensor."""
    if isinstance(owner, list) and name in builtins.LIST_METHODS:
        return _without_keywords(name, lambda values: builtins.list_method(state, owner, name, values))
    if isinstance(owner, Unknown) and name == "get":
        return _without_keywords(name, lambda values: sequences.optional(state, owner, "[", *values[:2]))
    if isinstance(owner, tuple | ShapeOf) and name == "numel":
        return lambda *_: builtins.builtin(state, "prod", [owner], "", "")
    state.tensors.reconsider(owner)
    return tensor_method(state, owner, name, target) if isinstance(owner, Held | Unknown) else None


def takes_tensor_first(name: str) -> bool:
    roles = operation_names.roles_of("functional", name) or operation_names.roles_of("tensor", name) or ()
    return bool(roles) and (roles[0] in operation_names.TENSORS or roles[0] in operation_names.TYPED_TENSORS)
