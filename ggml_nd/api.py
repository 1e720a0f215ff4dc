"""The public functions, and Plan."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from ggml_nd.codegen.function_spec import DEFAULT_NAME, function_of
from ggml_nd.codegen.source_files import to_c, to_python
from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.requests import from_axes, from_pattern
from ggml_nd.patterns.sizes import as_shape, checked_sizes, parse_axes, run_time_sizes
from ggml_nd.planner import plan_json
from ggml_nd.planner.options import Options, checked_ggml
from ggml_nd.planner.rewrite import Rewrite
from ggml_nd.runtime import callers_graph, chain, library
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.memory import Array, as_array, viewed
from ggml_nd.runtime.one_pass import gathered
from ggml_nd.runtime.tuning import rewrite_for
from ggml_nd.shapes.moves import Permute, Reshape
from ggml_nd.shapes.orders import checked_permutation
from ggml_nd.shapes.size import numbers
from ggml_nd.tools.explain.plan_text import explain
from ggml_nd.tools.oracles.comparison import prove
from ggml_nd.tools.oracles.positions import check_by_positions

if TYPE_CHECKING:
    from ggml_nd.tensor import Context, Program


class Plan:
    """The ggml calls for one permutation. Get one from `plan`, `plan_pattern` or `Plan.from_json`."""

    def __init__(self, rewrite: Rewrite, for_shape: Callable[[Sequence[int]], Plan] | None = None) -> None:
        self._rewrite, self._for_shape = rewrite, for_shape
        self._proof = "not run; verify() compares it with NumPy"

    def __repr__(self) -> str:
        return f"Plan({self._rewrite.request.text!r}, copies={self.copies})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.to_json())

    @property
    def copies(self) -> int:
        return self._rewrite.copies

    @property
    def lower_bound(self) -> int:
        """No plan has fewer copies. Through collapsed rank 9 and without `view`, some plan has this many."""
        return self._rewrite.lower_bound

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The calls, as in the JSON."""
        return plan_json.steps_of(self._rewrite)

    def explain(self) -> str:
        """It says "checked" once `verify` has run."""
        return explain(self._rewrite, DEFAULT_NAME, self._proof)

    def to_c(self, name: str = DEFAULT_NAME) -> str:
        return to_c(function_of(self._rewrite, name))

    def to_python(self, name: str = DEFAULT_NAME) -> str:
        """A function for ggml-python."""
        return to_python(function_of(self._rewrite, name))

    def to_json(self) -> str:
        return plan_json.to_json(self._rewrite)

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        try:
            rewrite = plan_json.from_json(text)
            check_by_positions(rewrite)
        except GgmlNdError as error:
            raise GgmlNdError(f"cannot read this plan: {error}") from None
        return Plan(rewrite)

    def build(self, ctx: Any, x: Any, lib: Any = None, *, sizes: Mapping[str, int] | None = None) -> Any:
        """Adds the calls to the caller's context, and returns the result as the same kind of pointer as `x`.

        `lib` is the ggml that owns them: ggml-python's module, a ctypes library or a folder. `sizes` gives those that
        cannot be read from `x`.
        """
        return callers_graph.build(self._rewrite, library.resolve(lib, x), ctx, x, run_time_sizes(sizes))

    def run(
        self, array: Any, device: str = "cpu", *, threads: int | None = None, sizes: Mapping[str, int] | None = None
    ) -> Array:
        """The calls on real ggml.

        >>> plan((2, 3), (1, 0), dtype="i64").run([[1, 2, 3], [4, 5, 6]]).tolist()
        [[1, 4], [2, 5], [3, 6]]
        """
        data, rewrite = as_array(array), self._rewrite
        if self._for_shape is not None and data.ndim != len(rewrite.request.shape):
            rewrite = self._for_shape(rewrite.dtype.element_shape(data))._rewrite
        return chain.run(rewrite, data, Backend(library.default(), device, threads), run_time_sizes(sizes))

    def verify(self, device: str = "cpu") -> bool:
        """True if the calls on real ggml equal NumPy byte for byte; otherwise it raises."""
        self._proof = str(prove(self._rewrite, Backend(library.default(), device, None)))
        return True


def _options(target: str, threads: int, view: bool, native: bool, ggml: str | None) -> Options:
    return Options.given(target, threads=threads, view=bool(view), native=bool(native), ggml=checked_ggml(ggml))


def plan(
    shape: Any,
    axes: Any,
    dtype: Any = "f32",
    target: str = "any",
    threads: int = 8,
    *,
    view: bool = False,
    native: bool = False,
    tune: bool | str = False,
    ggml: str | None = None,
) -> Plan:
    """A plan for `numpy.transpose(x, axes)`. The shape may hold names.

    `view` leaves the last copy to a consumer that takes strides. `native` uses the one-pass CPU operator. `tune` races
    the best candidates on the target's device, or on the one that it names. With `ggml="1.0"`, a plan for the
    target "cpu" may copy by whichever stock op is fastest in that version.

    >>> plan((2, 3, 4, 2, 5, 2), (0, 1, 3, 5, 2, 4)).copies
    2
    """
    request = from_axes(as_shape(shape), parse_axes(axes) if isinstance(axes, str) else axes, {})
    return Plan(rewrite_for(request, dtype, _options(target, threads, view, native, ggml), tune))


def plan_pattern(
    pattern: str,
    shape: Any = None,
    sizes: Mapping[str, int] | None = None,
    dtype: Any = "f32",
    target: str = "any",
    threads: int = 8,
    *,
    view: bool = False,
    native: bool = False,
    tune: bool | str = False,
    ggml: str | None = None,
) -> Plan:
    """A plan for `einops.rearrange`, with the options of `plan`. Sizes that are not given stay open.

    >>> plan_pattern("b t (h d) -> b h t d", sizes={"h": 8}).steps[:2]
    [{'op': 'reshape', 'ne': ['d', 8, 't', 'b']}, {'op': 'permute', 'axes': [0, 2, 1, 3]}]
    """
    request = from_pattern(pattern, None if shape is None else as_shape(shape), checked_sizes(sizes))
    rewrite = rewrite_for(request, dtype, _options(target, threads, view, native, ggml), tune)
    again = partial(
        plan_pattern, pattern, sizes=sizes, dtype=dtype, target=target, threads=threads, native=native, ggml=ggml
    )
    return Plan(rewrite, again if shape is None and "..." in pattern else None)


def permute(array: Any, axes: Sequence[int], out: Array | None = None, threads: int | None = None) -> Array:
    """`numpy.transpose`, made contiguous in one pass.

    >>> permute([[1, 2, 3], [4, 5, 6]], (1, 0)).tolist()
    [[1, 4], [2, 5], [3, 6]]
    """
    data = as_array(array)
    try:
        view = data.transpose(tuple(axes))
    except (TypeError, ValueError, OverflowError):
        checked_permutation(axes, data.shape)  # raises our error, which names the cause
        raise GgmlNdError(f"axes must be a sequence of whole numbers, not {axes!r}") from None
    return gathered(view, out, threads)


@lru_cache(maxsize=1024)
def _recipe(pattern: str, shape: tuple[int, ...], sizes: tuple[tuple[str, int], ...]) -> tuple[tuple[int, ...], ...]:
    split, order, merged = from_pattern(pattern, shape, dict(sizes), must_be_known=True).moves
    assert isinstance(split, Reshape) and isinstance(order, Permute) and isinstance(merged, Reshape)
    return numbers(split.shape), order.axes, numbers(merged.shape)


def rearrange(array: Any, pattern: str, /, **sizes: int) -> Array:
    """`einops.rearrange`, made contiguous in one pass.

    >>> rearrange([[1, 2, 3, 4]], "b (h p) -> (p h) b", p=2).tolist()
    [[1], [3], [2], [4]]
    """
    if not isinstance(pattern, str):
        raise GgmlNdError(f"a pattern must be text, not {type(pattern).__name__}")
    data = as_array(array)
    split, axes, merged = _recipe(pattern, data.shape, tuple(checked_sizes(sizes).items()))
    return viewed(gathered(viewed(data, split).transpose(axes)), merged)


def from_torch(
    module: Any,
    example_inputs: Any = (),
    dynamic_shapes: Any = None,
    ctx: Context | None = None,
    *,
    ops: Mapping[str, Callable[..., Any]] | None = None,
) -> Program:
    """A `torch.nn.Module`, or a program of `torch.export`, as a program of the tensors among its inputs.

    `example_inputs` is a tuple, or a dict of keywords, and `dynamic_shapes` is as in `torch.export.export`. For a
    module with several entries or with state, it is a list of `Call`s. `ops` maps names
    such as "aten.topk" to functions of the context and the op's arguments. The weights are not copied.
    """
    try:
        from ggml_nd.frontends.torch import programs
        from ggml_nd.tensor import Context
    except ImportError as error:
        raise GgmlNdError(f"this needs PyTorch: pip install 'ggml-nd[torch]' ({error})") from None
    return programs.from_torch(module, example_inputs, dynamic_shapes, Context() if ctx is None else ctx, ops or {})


def add_gguf_tensor(writer: Any, name: str, array: Any, dtype: Any = None) -> None:
    """Adds an array of any rank to a `gguf.GGUFWriter`, folded so that ggml loads it, and records its true shape.

    `dtype` names the type of data that is quantized already, or of bf16 bits in uint16.
    """
    from ggml_nd.tensor.gguf_files import add_tensor  # imports gguf, which planning must not

    add_tensor(writer, name, array, dtype)


def load_gguf(path: str | os.PathLike[str], ctx: Context | None = None) -> dict[str, Any]:
    """A file's tensors by name, memory-mapped, with their true shapes: arrays, or with `ctx` its tensors."""
    from ggml_nd.tensor.gguf_files import load

    return load(path, ctx)
