"""The context, which makes lazy tensors and compiles programs of them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from ggml_nd.calls.moving_ops import need_whole_blocks
from ggml_nd.compiler.ir import ops
from ggml_nd.compiler.ir.scopes import entered, within
from ggml_nd.compiler.ir.value import Source, Value
from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.sizes import as_shape, parse_size
from ggml_nd.runtime import exchange
from ggml_nd.runtime.entries import Entries
from ggml_nd.runtime.program import Program
from ggml_nd.runtime.program_graph import ProgramGraph
from ggml_nd.runtime.workspace import Workspace
from ggml_nd.shapes.dtypes import carrier_of, dtype_of
from ggml_nd.shapes.orders import as_tuple, stored_ne
from ggml_nd.shapes.size import Size, as_int, as_size, maximum, names_in, parameter, substitute
from ggml_nd.shapes.user_sizes import for_caller
from ggml_nd.tensor import foreign
from ggml_nd.tensor.kinds import LONG
from ggml_nd.tensor.lookups import counted, require_countable
from ggml_nd.tensor.table import attempt, is_tensor
from ggml_nd.tensor.tensor import Tensor


class Context:
    """A device, and the tensors on it.

    `native` computes with the CPU kernels of ggml_nd.h. `lib` is a ggml of the caller's: ggml-python's module, a ctypes
    library or a folder. With `target`, the CPU runs the calls that would be printed for that one. `passes=False` leaves
    out every rewrite that only saves time.

    >>> with Context() as ctx:
    ...     ctx.tensor([[1, 2, 3], [4, 5, 6]], "f32").T[1:].sum(axis=1).numpy().tolist()
    [7.0, 9.0]
    """

    def __init__(
        self,
        device: str = "cpu",
        threads: int | None = None,
        *,
        native: bool = False,
        lib: Any = None,
        target: str | None = None,
        passes: bool = True,
    ) -> None:
        self._space = Workspace(device, threads, native, lib, target, passes)

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._space.close()

    def tensor(self, array: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
        """A constant. bf16 comes as uint16 and a quantized type as the bytes of its rows, each with its `dtype`."""
        return self._leaf(exchange.from_array(array, dtype, None if name is None else str(name)))

    def _leaf(self, value: Value) -> Tensor:
        return Tensor(self._space, value, value.source.carrier)

    def input(self, shape: Any, dtype: Any = "f32", *, name: str = "x") -> Tensor:
        """A tensor whose value comes when a program runs. Its shape may hold names, as in `("b", 3, "h*2", "w*2")`."""
        sizes, kind = as_shape(shape), dtype_of(dtype)
        need_whole_blocks(kind, stored_ne(sizes)[:1])
        return self._input(ops.leaf_value(ops.Input(Source(str(name), carrier_of(dtype))), sizes, kind))

    def _input(self, value: Value) -> Tensor:
        tensor = self._leaf(value)
        tensor._input = value
        return tensor

    def size(self, name: str) -> Size:
        """An open size by its name, for one that is no whole axis of an input, such as a window's."""
        size = parse_size(str(name))
        return for_caller((substitute(size, {part: parameter(part) for part in names_in([size])}),))[0]

    def arange(self, start: Any, stop: Any = None, step: int = 1) -> Tensor:
        """A range of whole numbers, as int64. Its ends may be open sizes."""
        first, last = (0, as_size(start)) if stop is None else (as_size(start), as_size(stop))
        if as_int(step, "the step") == 0:
            raise GgmlNdError("the step cannot be 0")
        value = counted(maximum(-((first - last) // step), 0), step, first)
        for end in (first, -first, last, -last):
            value = require_countable(value, end)
        return Tensor(self._space, value, LONG.carrier)

    def wrap(self, tensor: Any, shape: Any = None) -> Tensor:
        """A lazy tensor for a caller's `ggml_tensor`, which must outlive its uses here.

        Without a shape, leading 1s are dropped.
        """
        self._space.require_open()
        wrapped = self._leaf(exchange.from_ggml(self._space, tensor))
        return wrapped if shape is None else wrapped.reshape(as_shape(shape) if isinstance(shape, str) else shape)

    def call(self, function: str, *arguments: Any, shape: Any = None) -> Tensor:
        """Any function of ggml.h that makes a tensor, with the arguments that follow its context.

        None is NULL, and an enum may come by its name. `shape` is the result's, by default the first tensor's.

        >>> with Context() as ctx:
        ...     ctx.call("ggml_argsort", ctx.tensor([3, 1, 2], "f32"), "GGML_SORT_ORDER_ASC").numpy().tolist()
        [1, 2, 0]
        """
        with attempt(f"call {function} on", *arguments):
            self._own([item for item in arguments if is_tensor(item)], "arguments")
            value = foreign.call(str(function), arguments, None if shape is None else as_shape(shape))
        return Tensor(self._space, value, value.dtype.carrier)

    def scope(self, name: str) -> AbstractContextManager[None]:
        """A block whose computations become one function of a saved port.

        Names such as `blocks.3` and `blocks.4` share one.
        """
        if not isinstance(name, str) or not all(name.split(".")):
            raise GgmlNdError(f'a scope needs a name such as "blocks.3.attention", not {name!r}')
        return within(entered(name))

    def compile(self, inputs: Tensor | Sequence[Tensor], outputs: Tensor | Sequence[Tensor]) -> Program:
        """The program that computes the outputs from the inputs, which must have been made by `input`."""
        self._space.require_open()
        sources, results = self._own(inputs, "inputs"), self._own(outputs, "outputs")
        leaves = [tensor._input for tensor in sources if tensor._input is not None]
        for tensor in (tensor for tensor in sources if tensor._input is None):
            raise GgmlNdError(f"the tensor of shape {tensor.shape} did not come from input()")
        if not results or len(set(leaves)) < len(leaves):
            raise GgmlNdError("a program needs an output, and each of its inputs once")
        graph = ProgramGraph(self._space, leaves, [x._output for x in results], is_single=isinstance(outputs, Tensor))
        program = Program(Entries([graph]))
        _ = program._runner  # lowering now refuses a bad program here, and not at its first run
        return program

    def _own(self, tensors: Tensor | Sequence[Tensor], what: str) -> tuple[Tensor, ...]:
        items = (tensors,) if isinstance(tensors, Tensor) else as_tuple(tensors, f"the {what}")
        if not all(isinstance(item, Tensor) and item._space is self._space for item in items):
            raise GgmlNdError(f"the {what} must be tensors of this context")
        return items
