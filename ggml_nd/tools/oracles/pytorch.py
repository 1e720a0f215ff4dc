"""What recorded calls mean, by PyTorch itself. It runs only calls that the reader lists, and never the user's file."""

from __future__ import annotations

import importlib
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source import operations
from ggml_nd.frontends.source.scalars import ON_FLOATS
from ggml_nd.frontends.source.tensors import Step
from ggml_nd.frontends.source.values import TypeName
from ggml_nd.shapes.reals import Real
from ggml_nd.shapes.size import Symbolic, numbers, substitute

_TYPES = {"f32": "float32", "f64": "float64", "f16": "float16", "bf16": "bfloat16", "i32": "int64", "bool": "bool"}


class RefusedError(GgmlNdError):
    """PyTorch does not take these inputs."""


class PyTorch:
    def __init__(self) -> None:
        try:
            self._torch = importlib.import_module("torch")
        except (ImportError, OSError):
            raise GgmlNdError("PyTorch is not installed") from None
        self.name = f"PyTorch {self._torch.__version__.partition('+')[0]}"

    def run(
        self,
        inputs: Sequence[tuple[Any, NDArray[Any], str]],
        steps: Sequence[tuple[Step, Any]],
        outputs: Sequence[Any],
        sizes: Mapping[str, int],
    ) -> list[NDArray[Any]]:
        """Any object stands for a tensor. An input comes with its data and type, and a step with its result."""
        made = {id(x): self._torch.from_numpy(np.array(data)).to(self._type(kind)) for x, data, kind in inputs}

        def real(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(real, value))
            if isinstance(value, slice):
                return slice(*real((value.start, value.stop, value.step)))
            if isinstance(value, Real):
                return ON_FLOATS[value.function](*real(value.operands))
            if isinstance(value, Symbolic):
                return numbers([substitute(value, sizes)])[0]
            return self._type(value.name) if isinstance(value, TypeName) else made.get(id(value), value)

        for step, result in steps:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    found = self._call(step, real(step.arguments), {k: real(v) for k, v in step.keywords.items()})
            except (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError, AssertionError) as error:
                raise RefusedError(f"PyTorch refuses {step.name}: {str(error).strip().splitlines()[0]}") from None
            made |= dict(zip(map(id, result), found)) if isinstance(result, tuple | list) else {id(result): found}
        return [made[id(x)].double().numpy() for x in outputs]

    def _type(self, name: str) -> Any:
        return getattr(self._torch, _TYPES[name])

    def _call(self, step: Step, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        torch, name = self._torch, step.name
        if step.family == "move":
            return self._move(step, arguments[0], arguments[1:], keywords)
        if step.family != "tensor":
            return getattr(torch.nn.functional if step.family == "functional" else operator, name)(
                *arguments, **keywords
            )
        if name == "__setitem__":
            target = arguments[0].clone()
            target[arguments[1]] = arguments[2]
            return target
        is_method = bool(arguments) and torch.is_tensor(arguments[0]) and hasattr(torch.Tensor, name)
        return getattr(torch.Tensor if is_method and name != "where" else torch, name)(*arguments, **keywords)

    def _move(self, step: Step, x: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The reader knows NumPy's spellings, and PyTorch's own methods do the work."""
        if step.name == "__getitem__" and any((getattr(item, "step", 0) or 0) < 0 for item in arguments[0]):
            places = np.arange(x.numel()).reshape(x.shape)[arguments[0]]  # only NumPy has negative steps
            return x.flatten()[self._torch.from_numpy(np.array(places))]
        if step.name == "squeeze" and not any(item is not None for item in (*arguments, *keywords.values())):
            return x.squeeze()
        return operations.moved(step.name, step.dialect, x, arguments, keywords)
