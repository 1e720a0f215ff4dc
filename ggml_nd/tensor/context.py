"""Where lazy tensors come from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.sizes import as_shape, parse_size
from ggml_nd.planner.options import Options
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.shapes.dtypes import carrier_of, dtype_of
from ggml_nd.shapes.orders import as_tuple
from ggml_nd.shapes.size import Size
from ggml_nd.tensor import exchange
from ggml_nd.tensor.compiled import Program
from ggml_nd.tensor.tensor import Tensor
from ggml_nd.tensor.workspace import Workspace


class Context:
    """A device, and the tensors on it.

    `native` moves data with the one-pass CPU operator. `lib` is a ggml of the caller's: ggml-python's module, a ctypes
    library or a folder.

    >>> with Context() as ctx:
    ...     ctx.tensor([[1, 2, 3], [4, 5, 6]], "f32").T[1:].sum(axis=1).numpy().tolist()
    [7.0, 9.0]
    """

    def __init__(
        self, device: str = "cpu", threads: int | None = None, *, native: bool = False, lib: Any = None
    ) -> None:
        backend = Backend(library.resolve(lib), device, threads)
        if native and not backend.device.is_cpu:
            raise GgmlNdError(f"the one-pass operator runs on the CPU only, not on {backend.device.name}")
        # For any target, and not for this machine's cores, so that a printed program is the same everywhere.
        options = Options(native=bool(native))
        self._space = Workspace(backend, options if threads is None else replace(options, threads=threads))
        self._space.is_lib_chosen = lib is not None

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._space.close()

    def tensor(self, array: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
        """A constant. bf16 comes as uint16 and a quantized type as the bytes of its rows, each with its `dtype`."""
        placed, carrier = exchange.from_array(self._space, array, dtype)
        if name is not None:
            self._space.names[placed.node] = str(name)
        return Tensor(self._space, placed, carrier)

    def input(self, shape: Any, dtype: Any = "f32", *, name: str = "x") -> Tensor:
        """A tensor whose value comes when a program runs. Its shape may hold names, as in `("b", 3, "h*2", "w*2")`."""
        self._space.require_open()
        kind = dtype_of(dtype)
        placed = self._space.placeholder(as_shape(shape), kind)
        self._space.names[placed.node] = str(name)
        tensor = Tensor(self._space, placed, carrier_of(dtype))
        tensor._is_input = True
        return tensor

    def size(self, name: str) -> Size:
        """An open size that is no whole axis of an input, such as a window's."""
        return parse_size(str(name))

    def wrap(self, tensor: Any, shape: Any = None) -> Tensor:
        """A caller's `ggml_tensor`, which must outlive its uses here. Without a shape, leading 1s are dropped."""
        placed = exchange.from_ggml(self._space, tensor)
        wrapped = Tensor(self._space, placed, placed.node.dtype.carrier)
        return wrapped if shape is None else wrapped.reshape(as_shape(shape) if isinstance(shape, str) else shape)

    def compile(self, inputs: Tensor | Sequence[Tensor], outputs: Tensor | Sequence[Tensor]) -> Program:
        """The program from tensors made by `input` to tensors computed from them."""
        self._space.require_open()
        sources, results = self._own(inputs, "inputs"), self._own(outputs, "outputs")
        for tensor in sources:
            if not tensor._is_input:
                raise GgmlNdError(f"the tensor of shape {tensor.shape} did not come from input()")
        if not results or len(set(map(id, sources))) < len(sources):
            raise GgmlNdError("a program needs an output, and each of its inputs once")
        return Program(self._space, sources, results, isinstance(outputs, Tensor))

    def _own(self, tensors: Tensor | Sequence[Tensor], what: str) -> tuple[Tensor, ...]:
        items = (tensors,) if isinstance(tensors, Tensor) else as_tuple(tensors, f"the {what}")
        if not all(isinstance(item, Tensor) and item._space is self._space for item in items):
            raise GgmlNdError(f"the {what} must be tensors of this context")
        return items
