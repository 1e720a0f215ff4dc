"""Reads an exported graph op by op.

What depends on neither the inputs nor the weights is left to PyTorch to compute.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx.node import map_aggregate, map_arg

from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.scopes import Frame, next_position, within
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch import (
    composed,  # noqa: F401 (three register handlers)
    constants,
    ordering,  # noqa: F401 (three register handlers)
    scattering,  # noqa: F401 (three register handlers)
)
from ggml_nd.frontends.torch.affine_indices import Ramp, Ramps
from ggml_nd.frontends.torch.as_strided import as_strided
from ggml_nd.frontends.torch.aten import HANDLERS, MOVES, Complex, Handler, filled, name_of, squeezed_axes
from ggml_nd.frontends.torch.complex import on_complex
from ggml_nd.frontends.torch.constants import HALVES
from ggml_nd.frontends.torch.experts import Substitute, substitutes_of
from ggml_nd.frontends.torch.inputs import Declared, input_shapes
from ggml_nd.frontends.torch.module_paths import scope_of, source_line
from ggml_nd.frontends.torch.noise import DRAWS, noise_input, scaled
from ggml_nd.frontends.torch.refusals import Refusals
from ggml_nd.frontends.torch.size_arithmetic import SizeArithmetic
from ggml_nd.frontends.torch.variables import output_names, variables_of
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Size, Symbolic, is_clamped, is_known
from ggml_nd.shapes.typical import typical
from ggml_nd.tensor import Context, Tensor
from ggml_nd.tensor.kinds import LONG
from ggml_nd.tensor.operands import floats, result

_WITHOUT_MEANING = ("dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking")
_TAKE_NUMBERS = frozenset(
    [
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "pow",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "maximum",
        "minimum",
        "clamp",
        "masked_fill",
        "where",
    ]
)
# Given a `dtype`, these ops convert their operand to it before they compute.
_CONVERT_FIRST = ("sum", "mean", "cumsum", "prod", "cumprod", "softmax", "log_softmax", "linalg_vector_norm")
_TAKE_ARRAYS = ("index", "_unsafe_index", "index_put")
# The integer that NaN or an infinity converts to. Models convert log(0) and then discard it, so this must not be an
# error.
_NO_NUMBER = -(2.0**20)
_NARROW = (torch.uint8, torch.int8, torch.int16)
_MOST_STEPS = 8
_ACTIVATIONS = ("x", "hidden_states", "output", "out")  # names that say nothing of a table
_FAILED = object()  # stands for the result of a refused op whose shape is unknown too


def handler_for(op: Any, supplied: Mapping[str, Handler]) -> Handler | None:
    names = (str(op), name_of(op)) if isinstance(op, torch._ops.OperatorBase) else ()
    own = (HANDLERS.get(name.removeprefix("aten.")) for name in names)
    given = (supplied.get(name if "." in name else f"aten.{name}") for name in names)
    return next(filter(None, (*given, *own)), None)


def _truncates(node: Any) -> bool:
    return node.args[0].meta["val"].is_floating_point() and node.meta["val"].dtype in (torch.int64, torch.int32)


def _is_rounded(node: Any, steps: int = _MOST_STEPS) -> bool:
    """Whether the node's result is soon rounded to a whole number, so that its last bit matters, as for T5's position
    buckets.
    """
    name = name_of(node.target).removeprefix("aten.")
    if name in ("floor", "ceil", "round", "trunc") or (name == "_to_copy" and _truncates(node)):
        return True
    is_passed = name in _TAKE_NUMBERS or name in ("log", "log2", "_to_copy")
    return is_passed and steps > 0 and any(_is_rounded(user, steps - 1) for user in node.users)


def _leaves(item: Any) -> list[Any]:
    is_list = isinstance(item, list | tuple) and not isinstance(item, Complex)
    return [leaf for part in item for leaf in _leaves(part)] if is_list else [item]


def _refuse_write(node: Any, spec: Any) -> None:
    """Refuses an output of the exported graph that is the new value of an input, a buffer or a parameter."""
    if not spec.kind.name.endswith("_MUTATION"):
        return
    while not source_line(node)[0] and node.all_input_nodes:
        node = node.all_input_nodes[0]
    kind = spec.kind.name.removesuffix("_MUTATION").removeprefix("USER_").lower()
    advice = "clone() it first, and return it if the caller needs it" if kind == "input" else "is it in eval()?"
    place = f"\n      {': '.join(source_line(node))}" * bool(source_line(node)[0])
    raise GgmlNdError(f"the model changes its {kind} {spec.target}, and a port keeps no such write; {advice}{place}")


def _stand_ins(node: Any) -> list[Any]:
    """The node's arguments, with export's fake tensor in place of each other node."""
    return _leaves(map_arg((node.args, tuple(node.kwargs.values())), lambda source: source.meta.get("val")))


def _shape_of(x: Any) -> Any:
    return (x.real if isinstance(x, Complex) else x).shape


def _is_complex(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_complex()


def _in_halves(found: Any, expected: Any) -> Any:
    """Rounds each result that PyTorch holds in 16 bits to that precision. The rounded result is still held in f32."""
    if isinstance(expected, list | tuple):
        return [_in_halves(*pair) for pair in zip(found, expected)]
    half = HALVES.get(getattr(expected, "dtype", None))
    return found if half is None else result(found, ops.cast(ops.cast(floats(found), half), F32))


class Importer:
    def __init__(
        self, exported: Any, ctx: Context, declared: Declared, supplied: Mapping[str, Handler], branches: Any
    ) -> None:
        self.exported, self._ctx, self._supplied = exported, ctx, supplied
        self.scalars, self._refusals = SizeArithmetic(), Refusals()
        self._shapes = input_shapes(exported, declared, self.scalars, branches)
        # A model that is 16-bit throughout is computed in f32, and rounds only where its own code converts.
        self._rounds_each_op = not any(x.dtype in HALVES for x in exported.state_dict.values())
        self.values: dict[Any, Any] = {}  # for each node: a lazy tensor, a torch tensor or a number
        self.inputs: list[Tensor] = []
        # PyTorch's own results, as a fallback for an op on weights alone that we lack.
        self._in_torch: dict[Any, Any] = {}
        self._static: set[Any] = set()
        self._names: dict[Any, str] = {}
        self._tables: dict[Any, Any] = {}
        self._stored = constants.Tables(ctx)
        self._variables: dict[Any, str] = {}
        self._positions: dict[Any, tuple[tuple[Frame, ...], float]] = {}  # for the values that are made only when read
        self._substitutes: dict[Any, Substitute] = {}
        self.reordered: set[Any] = set()  # the nodes whose values cannot be compared with PyTorch's
        self.used_weights: list[str] = []
        self.noise: list[str] = []  # the kinds of the random draws, which are the last inputs
        self.output_names: list[str] = []

    def outputs(self) -> list[Tensor]:
        *nodes, last = self.exported.graph.nodes
        specs = self.exported.graph_signature.output_specs
        results = [item for item, spec in zip(last.args[0], specs) if spec.kind.name == "USER_OUTPUT"]
        are_tensors = [isinstance(x, torch.fx.Node) and isinstance(x.meta["val"], torch.Tensor) for x in results]
        results = list(itertools.compress(results, are_tensors))
        self.output_names = list(itertools.compress(output_names(self.exported), are_tensors))
        wanted = set(results) | {node for node in nodes if name_of(node.target) == "aten._assert_scalar"}
        for node in reversed(nodes):
            wanted.update(node.all_input_nodes if node in wanted else ())
        for item, spec in zip(last.args[0], specs):
            _refuse_write(item, spec)
        self._read_placeholders(nodes)
        self.used_weights = [name for node, name in self._names.items() if node in wanted]
        steps = [node for node in nodes if node in wanted and node.op != "placeholder"]
        self._variables = variables_of(steps)
        self._substitutes, self.reordered = substitutes_of([*steps, last])
        for node in steps:
            with within(scope_of(node)):
                self._positions[node] = next_position()
                self.values[node] = self._labelled(node, self._attempted(node))
        self._refusals.raise_any()
        found = [self._lazy(node) for node in results]
        if not found or any(isinstance(x, Complex) for x in found):
            raise GgmlNdError("the model must return at least one tensor, and no complex one")
        return found

    def _labelled(self, node: Any, found: Any) -> Any:
        """An op that changes nothing gives its operand's value, whose first name stays."""
        maker = node.args[0] if node.target is operator.getitem else node
        if isinstance(found, Tensor) and found._value.serial >= self._positions[maker][1]:
            found._value.label = self._variables.get(node, "")
        return found

    def _read_placeholders(self, nodes: list[Any]) -> None:
        exported, tied = self.exported, dict[tuple[Any, ...], Any]()
        data = {**exported.constants, **exported.state_dict}
        for node, spec in zip(nodes, exported.graph_signature.input_specs):
            if node in self._shapes:
                self.inputs.append(
                    constants.model_input(self._ctx, node.name, self._shapes[node], node.meta["val"].dtype)
                )
                self.values[node] = self.inputs[-1]
            elif spec.kind.name == "USER_INPUT":
                if isinstance(node.meta.get("val"), torch.SymInt):
                    raise GgmlNdError(f"the argument {node.name} is an open number; only a tensor's sizes can be")
                self.values[node] = spec.arg.value
            elif isinstance(tensor := data.get(spec.target), torch.Tensor):
                self._in_torch[node] = self.values[node] = tensor = tensor.detach()
                self._static.add(node)
                if spec.kind.name != "CONSTANT_TENSOR" or "lifted_tensor" not in spec.target:
                    self._names[node] = spec.target
                if spec.target in exported.state_dict and tensor.is_floating_point():
                    key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
                    self.values[node] = tied.setdefault(key, constants.weight(self._ctx, tensor, spec.target))
            else:
                self.values[node] = _FAILED

    def _attempted(self, node: Any) -> Any:
        given = _leaves([self.values[source] for source in node.all_input_nodes])
        if node.op == "get_attr":  # the body of a loop or a branch, for an op that the user supplies
            return operator.attrgetter(node.target)(self.exported.graph_module)
        if any(x is _FAILED for x in given) or node.op != "call_function":
            is_op = isinstance(node.target, torch._ops.OperatorBase) and "aten._assert" not in str(node.target)
            if is_op and not handler_for(node.target, self._supplied):
                self._refusals.add(node, name_of(node.target), "")
            return _FAILED
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_static = all(source in self._static for source in node.all_input_nodes)
        is_drawn = name_of(node.target).removeprefix("aten.") in DRAWS
        if is_static and not (is_random and (is_drawn or handler_for(node.target, {}) is None)):
            self._static.add(node)
        try:
            return self._result(node, given)
        except GgmlNdError as error:
            if node in self._static:
                return self._computed(node)
            cause = node.args[0] if node.target is operator.getitem else node
            self._refusals.add(cause, name_of(cause.target), str(error))
            return self._stand_in(node.meta.get("val"))

    def _computed(self, node: Any) -> Any:
        if node not in self._in_torch:
            arguments, keywords = map_arg((node.args, node.kwargs), self._computed)
            found = node.target(*arguments, **keywords)
            self._in_torch[node] = found.zero_() if "empty" in name_of(node.target) else found
        return self._in_torch[node]

    def _result(self, node: Any, given: list[Any]) -> Any:
        op, name = node.target, name_of(node.target).removeprefix("aten.")
        if substitute := self._substitutes.get(node):
            return substitute.function(*map(self._lazy, substitute.sources))
        if node in self._static and not any(isinstance(x, Tensor | Complex | Ramp) for x in given):
            return self._computed(node)
        arguments, keywords = map_arg((node.args, node.kwargs), self.values.__getitem__)
        if op is operator.getitem:
            if arguments[1] >= len(arguments[0]):
                raise GgmlNdError("only its first result can be computed")
            return arguments[0][arguments[1]]
        if name == "_assert_scalar":
            return None  # evaluating its test has already added the condition
        if not isinstance(op, torch._ops.OperatorBase):
            return self.scalars.apply(name, *arguments)
        if (handler := handler_for(op, self._supplied)) is not handler_for(op, {}):
            assert handler is not None
            arguments, keywords = map_arg((node.args, node.kwargs), self._lazy)
            return self._conformed(handler(self._ctx, *arguments, **keywords), node.meta["val"])
        if name in DRAWS:
            arguments, keywords = map_arg((node.args, node.kwargs), self._lazy)
            self.inputs.append(noise_input(self._ctx, node, arguments, self.inputs))
            self.noise.append(DRAWS[name])
            return self._conformed(scaled(op, self.inputs[-1], arguments, keywords), node.meta["val"])
        if name.endswith("_like") or name.startswith("new_"):  # these read only the shape of their operand
            first, *rest = _leaves(arguments)
            shape = _shape_of(first)
            if name in HANDLERS and is_known(shape) and not any(isinstance(x, Symbolic | Real) for x in rest):
                self._static.add(node)
                found = op(torch.empty(shape, dtype=node.args[0].meta["val"].dtype), *arguments[1:], **keywords)
                self._in_torch[node] = found.zero_() if "empty" in name else found
                return found
        if name == "squeeze":  # export takes an open size to be more than 1, and records no guard for it
            x, *dims = arguments
            shape = _shape_of(x)
            for size in (shape[axis] for axis in squeezed_axes(len(shape), *dims)):
                self.scalars.conditions |= {} if isinstance(size, int) else {Condition(size, "!=", 1): None}
        if name == "split" and isinstance(arguments[0], Tensor):
            return self._conformed(self._parts(len(node.meta["val"]), *arguments, **keywords), node.meta["val"])
        is_lookup = name == "index" and isinstance(arguments[0], Tensor)
        if is_lookup and (sliced := Ramps(self.scalars).as_slices(*arguments)) is not None:
            return self._conformed(sliced, node.meta["val"])
        is_counted = all(isinstance(x, Ramp | torch.Tensor | int | Symbolic) for x in given) or name.startswith("new_")
        ramp = Ramps(self.scalars).result(name, arguments, keywords, node.meta["val"]) if is_counted else None
        return ramp or self._called(node, name)

    def _parts(self, count: int, x: Tensor, size: Size, dim: int = 0) -> Any:
        """Splits into pieces of one size.

        Along an open axis the number of pieces stays the example's, which becomes a condition.
        """
        last = x.shape[dim] - size * (count - 1)
        if isinstance(last, Symbolic):
            self.scalars.conditions |= dict.fromkeys([Condition(1, "<=", last), Condition(last, "<=", size)])
        return x.split([*[size] * (count - 1), last], dim)

    def _called(self, node: Any, name: str) -> Any:
        handler, expected = handler_for(node.target, {}), node.meta["val"]
        is_complex = any(isinstance(x, complex) or _is_complex(x) for x in _leaves([expected, *_stand_ins(node)]))
        if handler is None and name == "as_strided" and not is_complex:
            return as_strided(self._lazy(node.args[0]), node.args[0].meta["val"], expected)
        if handler is None:
            raise GgmlNdError("")
        if str(node.target) == "aten.view.dtype":
            raise GgmlNdError("ggml cannot read the bits of one type as another")
        if any(isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize == 1 for x in _leaves(expected)):
            raise GgmlNdError("ggml cannot round to a float of 8 bits")
        # Arithmetic on narrow integers is done on wide ones, and its result then wraps around.
        is_widened = getattr(expected, "dtype", None) in _NARROW and name not in (*MOVES, "where", "masked_fill")

        def operand(source: Any) -> Any:
            value = self.values[source]
            if isinstance(value, torch.Tensor) and not value.is_complex():
                is_alone = any(isinstance(self.values[x], Tensor) for x in node.all_input_nodes)
                is_first = source is node.args[0] and name in ("clamp", "masked_fill", "where")
                if (
                    name in _TAKE_NUMBERS
                    and value.ndim == 0
                    and is_alone
                    and not is_first
                    and value.dtype != torch.bool
                ):
                    return value.item()
                if name in _TAKE_ARRAYS and source in node.args[1]:
                    return value.numpy()
            found = self._lazy(source)
            is_narrow = isinstance(found, Tensor) and source.meta["val"].dtype in _NARROW
            return result(found, floats(found), LONG) if is_widened and is_narrow else found

        given = node.args
        if name == "scaled_dot_product_attention" and len(given) > 3:
            mask = self.values.get(given[3])
            if isinstance(mask, Ramp) and mask.is_causal and 1 not in mask.shape[-2:]:
                given = (*given[:3], None, *(given[4:5] or [0.0]), True)
        arguments, keywords = map_arg((given, node.kwargs), operand)
        keywords = {key: value for key, value in keywords.items() if key not in _WITHOUT_MEANING}
        if is_complex:
            return self._conformed(on_complex(name, self._ctx, handler, arguments, keywords, expected), expected)
        kinds = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, torch.dtype)]
        if kinds and name in _CONVERT_FIRST:
            arguments = (_in_halves(self._conformed_type(arguments[0], kinds[0]), expected), *arguments[1:])
        if name == "div" and not isinstance(arguments[1], Tensor) and _is_rounded(node):
            # Dividing by a plain number would multiply by its reciprocal.
            arguments = (arguments[0], filled(self._ctx, arguments[1], ()))
        if name == "_to_copy" and _truncates(node):
            x = floats(arguments[0])
            chosen = ops.unless_nan(x, x, ops.finite_or(x, _NO_NUMBER), minds_infinity=True)
            arguments = (result(arguments[0], ops.finite(chosen)),)
        found = self._conformed(handler(self._ctx, *arguments, **keywords), expected)
        is_converted = bool(kinds) and name in ("_to_copy", *_CONVERT_FIRST) and _stand_ins(node)[0].dtype != kinds[0]
        return _in_halves(found, expected) if is_converted or (self._rounds_each_op and name not in MOVES) else found

    def _lazy(self, node: Any) -> Any:
        """The node's result as a lazy tensor.

        A torch tensor becomes a constant, named after the first module that reads it.
        """
        value = self.values[node]
        if isinstance(value, Ramp) and node not in self._tables:
            with within(*self._positions[node]):
                carrier = constants.carrier_of(node.meta["val"].dtype)
                self._tables[node] = self._labelled(node, Tensor(self._ctx._space, value.value(), carrier))
        if not isinstance(value, torch.Tensor | Ramp):
            return value
        if node not in self._tables:
            scope = scope_of(next(iter(node.users)))
            name = self._names.get(node) or ".".join([*(frame.path for frame in scope[-1:]), self._table_name(node)])
            # A table must not have a weight's name, or a converter would put the checkpoint's data in its place.
            is_misleading = node not in self._names and name in self.exported.state_dict
            with within(*self._positions.get(node, next_position())):
                self._tables[node] = self._stored.table(value, f"{name}_table" if is_misleading else name)
        return self._tables[node]

    def _table_name(self, node: Any) -> str:
        origin = node
        while origin not in self._names and len(origin.all_input_nodes) == 1:
            if name_of(origin.target) in ("aten.sin", "aten.cos"):
                return name_of(origin.target).removeprefix("aten.")
            (origin,) = origin.all_input_nodes
        variable = self._variables.get(node, "table")
        return self._names.get(origin, "table" if variable in _ACTIVATIONS else variable).rpartition(".")[2]

    def _conformed_type(self, x: Tensor, dtype: Any) -> Tensor:
        carrier = constants.carrier_of(dtype)
        if dtype in _NARROW and x._carrier != carrier:
            least, bits = torch.iinfo(dtype).min, torch.iinfo(dtype).bits
            wrapped = x if x._kind.is_bool else ((x.astype("i64") - least) & (2**bits - 1)) + least
            return x._made(floats(wrapped), carrier)
        is_right = x._carrier == carrier and (carrier.kind != "f" or x.dtype == "f32")
        return x if is_right else x.astype(carrier.name)

    def _conformed(self, found: Any, expected: Any) -> Any:
        """Converts a handler's result to the type that PyTorch gives, and refuses it if its shape differs from
        PyTorch's.
        """
        if isinstance(expected, list | tuple):
            return [self._conformed(*pair) for pair in zip(found, expected)]
        if not isinstance(expected, torch.Tensor):
            return found
        if expected.is_complex() and isinstance(found, tuple | list):
            found = Complex(*found)
        if not isinstance(found, Complex if expected.is_complex() else Tensor):
            raise GgmlNdError(f"it gave a {type(found).__name__} in place of a tensor of {expected.dtype}")
        own = self.scalars.at_example(_shape_of(found))
        shape = tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in expected.shape)
        if len(own) != len(shape) or any(size not in (None, ours) for size, ours in zip(shape, own)):
            raise GgmlNdError(f"it gave the shape {own}, where PyTorch gives {shape}")
        if isinstance(found, Complex):
            return found
        # Export knows a size such as min(n, 1) to be 1, and it has to broadcast as one.
        for axis, size in enumerate(expected.shape):
            if shape[axis] == 1 != (ours := found.shape[axis]):
                is_known_one = isinstance(size, int) or size.node.expr.is_number
                if not is_known_one and is_clamped(ours) and typical(ours) == 1:  # as in x[max(0, 1 - n) :]
                    self.scalars.conditions[Condition(ours, "==", 1)], is_known_one = None, True
                found = found.narrow(axis, 0, 1) if is_known_one else found
        return self._conformed_type(found, expected.dtype)

    def _stand_in(self, expected: Any) -> Any:
        """A placeholder for the result of a refused op, so that the ops after it are tried and reported too."""

        def one(value: Any) -> Any:
            if (
                not isinstance(value, torch.Tensor)
                or value.is_complex()
                or not all(type(n) is int for n in value.shape)
            ):
                return _FAILED
            return constants.model_input(self._ctx, "refused", tuple(value.shape), value.dtype)

        return map_aggregate(expected, one)
