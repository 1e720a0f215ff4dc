"""What the tensors of one context share: the device, the options of the lowering, and the data behind weights."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ggml_nd.calls.builders import bound
from ggml_nd.calls.model import Model, Weight
from ggml_nd.calls.node import Node, in_order
from ggml_nd.calls.targets import ANY, CPU, NATIVE, TARGETS, Target, target_named
from ggml_nd.compiler.ir.ops.leaves import Wrapped, leaves_in
from ggml_nd.compiler.ir.value import Source, Value
from ggml_nd.compiler.pipeline import lowered
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.options import Options
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.graph import Graph, compute_once
from ggml_nd.runtime.memory import Array, DeviceTensor, contiguous
from ggml_nd.runtime.packs import Packs
from ggml_nd.shapes.dtypes import DType

Place = Array | DeviceTensor | int  # where a leaf's data lies; a number is a caller's ggml_tensor


def as_stored(array: Array, dtype: DType) -> Array:
    """Integers and bools that the graph computes on come as i32."""
    if array.dtype.itemsize == dtype.carrier.itemsize:
        return array
    if array.size and not -(2**31) <= int(array.min()) <= int(array.max()) < 2**31:
        raise GgmlNdError(f"ggml computes on integers of 32 bits, and this {array.dtype} data does not fit them")
    return array.astype(dtype.carrier)


def wrapped_in(outputs: Sequence[Value]) -> list[Value]:
    return leaves_in(outputs, Wrapped)


def _with_kernels(target: Target, is_native: bool) -> Target:
    return NATIVE if is_native and target in (ANY, CPU) else target


class Workspace:
    def __init__(self, device: str, threads: int | None, native: bool, lib: Any, target: Any, passes: bool) -> None:
        self._device, self._threads, self._lib = device, threads, lib
        self.is_open, self.is_lib_chosen = True, lib is not None
        # Printing needs no library, so the plain CPU is opened only when something runs.
        own = CPU if device == "cpu" and lib is None else self._target_of_device()
        if native and own is not CPU:
            raise GgmlNdError(f"the one-pass operator runs on the CPU only, not on {self.backend.device.name}")
        chosen = own if target is None else target_named(target)
        if own is not CPU and chosen not in (own, ANY):
            raise GgmlNdError(f"code for {chosen.name} may be wrong on {self.backend.device.name}")
        # Not for this machine's cores, so that a printed program is the same everywhere.
        chosen = _with_kernels(chosen, bool(native))
        options = Options(chosen, native=bool(native), has_portable_copies=target is None, has_passes=passes)
        self.options = options if threads is None else replace(options, threads=threads)
        self._uploaded = weakref.WeakKeyDictionary[Source, dict[Any, DeviceTensor]]()
        self.lent: list[DeviceTensor] = []  # to a caller's graph
        self.fills = weakref.WeakSet[Source]()  # constants that the user never saw

    def _target_of_device(self) -> Target:
        return CPU if self.backend.device.is_cpu else TARGETS.get(self.backend.device.backend.lower(), ANY)

    @cached_property
    def backend(self) -> Backend:
        return Backend(library.resolve(self._lib), self._device, self._threads)

    @cached_property
    def _host(self) -> Backend:
        """Constants are folded on our own ggml, so that they are the same for every device."""
        return Backend(library.bundled(), "cpu", self._threads)

    @property
    def rounds_operands(self) -> bool:
        """Whether the device may round the operands of a product to f16, which our own CPU never does."""
        return self._device != "cpu" and not self.backend.device.is_cpu

    @cached_property
    def on_host(self) -> Workspace:
        """A workspace on our own CPU, for measuring."""
        return Workspace("cpu", self._threads, self.options.native, library.bundled(), None, True)

    def require_open(self) -> None:
        if not self.is_open:
            raise GgmlNdError("this tensor's context is closed; take numpy() inside the with block")

    def close(self) -> None:
        self.is_open = False
        self._uploaded.clear()

    def options_for(self, target: Any) -> Options:
        """For printing."""
        chosen = _with_kernels(target_named(target), self.options.native)
        return replace(self.options, target=chosen, has_portable_copies=False, is_printed=True)

    def data(self, weight: Weight) -> Array:
        memory = {node: self._array(source, node.dtype) for node, source in weight.sources.items()}
        return self._computed(weight.recipe, memory)

    def _array(self, source: Source, dtype: DType) -> Array:
        if source.recipe is not None:
            return self.evaluated(source.recipe)
        assert source.array is not None
        return contiguous(as_stored(source.array, dtype))

    def evaluated(self, constant: Value) -> Array:
        """A value that depends on constants alone, in storage form."""
        model = lowered([], [constant], Options(CPU, has_portable_copies=True, folds_constants=False, is_flat=True))
        return self._computed(model.outputs[0], {node: self.data(weight) for node, weight in model.weights.items()})

    def _computed(self, node: Node, memory: Mapping[Node, Array]) -> Array:
        if all(step.op in ("leaf", "reshape") for step in in_order([node])):
            return memory[node.owner]
        return compute_once(self._host, bound([node], {}, {}), memory)[0]

    def uploaded(self, weight: Weight) -> DeviceTensor:
        """A constant that is read as it was given goes to the device once."""
        is_plain = weight.recipe.is_leaf
        made = self._uploaded.setdefault(weight.sources[weight.recipe], {}) if is_plain else {}
        key = (weight.leaf.dtype, weight.leaf.ne)
        if key not in made:
            made[key] = DeviceTensor(self.backend, weight.leaf)
            made[key].write(self.data(weight))
        return made[key]

    def places_of(self, model: Model, inputs: Sequence[Value], placed: Collection[Node]) -> dict[Node, Place]:
        """For the wrapped tensors, and the weights that are not placed yet."""
        place = self.data if self.backend.device.is_cpu else self.uploaded
        places: dict[Node, Place] = {
            node: place(weight) for node, weight in model.weights.items() if node not in placed
        }
        pairs = zip(model.root.routine.inputs, inputs)
        return places | {port.node: value.source.pointer for port, value in pairs if value.source.pointer}

    def graph(
        self,
        outputs: Sequence[Node],
        places: Mapping[Node, Place],
        observers: Mapping[Node, Callable[[Array], None]],
        packs: Packs,
    ) -> Graph:
        memory = {node: place for node, place in places.items() if isinstance(place, np.ndarray)}
        existing = {
            node: place if isinstance(place, int) else place.tensor
            for node, place in places.items()
            if not isinstance(place, np.ndarray)
        }
        return Graph(self.backend, outputs, existing, memory, packs if self.options.native else None, observers)
