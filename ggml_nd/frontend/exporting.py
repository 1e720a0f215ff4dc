"""From a module to an exported graph, and from that to a program."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontend.arguments import Example, example_of
from ggml_nd.frontend.aten import Handler
from ggml_nd.frontend.comparing import error_of
from ggml_nd.frontend.importing import Importer, handler_for
from ggml_nd.frontend.inputs import Declared
from ggml_nd.frontend.modules import numbers_of
from ggml_nd.program.compiled import Origin, Program
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.size import Shape, Size, symbol
from ggml_nd.tensor import Context

_MOST_LINES, _MOST_FREED = 6, 3
_SAME = 1e-4  # of the largest output


class Imported(NamedTuple):
    program: Program
    importer: Importer


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Unless it is oblivious of sizes, export takes each open one for at least 2, and records no such assumption."""
    try:
        with (
            torch.fx.experimental._config.patch(backed_size_oblivious=True),
            torch.no_grad(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.strip()][:_MOST_LINES]
        raise GgmlNdError("\n  ".join([f"torch.export failed with {type(error).__name__}:", *lines])) from error


def exported_from(module: Any, example: Example, dynamic_shapes: Any) -> Any:
    if not isinstance(module, torch.nn.Module):
        raise GgmlNdError(f"expected a torch.nn.Module, not {type(module).__name__}")
    with _tracing():
        return torch.export.export(module, *example, dynamic_shapes=dynamic_shapes, strict=False)


def _declared_in(dynamic_shapes: Any, module: Any, example: Example) -> Declared:
    """The names of the caller's `Dim`s."""
    if not isinstance(dynamic_shapes, dict | tuple | list):
        return {}
    arguments = inspect.signature(module.forward).bind(*example.arguments, **example.keywords).arguments
    specs = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(arguments, dynamic_shapes))
    places = {id(tensor): place for place, tensor in enumerate(example.tensors)}
    declared: dict[tuple[int, int], Size] = {}

    def visit(value: Any, spec: Any) -> None:
        for key, part in spec.items() if isinstance(spec, dict) else enumerate(spec or ()):
            if not isinstance(value, torch.Tensor):
                with contextlib.suppress(LookupError, TypeError):  # a size without a name gets one
                    visit(value[key], part)
            elif getattr(part, "__name__", "").isidentifier():
                declared[places[id(value)], key % value.ndim] = symbol(part.__name__)

    visit(arguments, specs)
    return declared


def from_torch(
    module: Any, inputs: Any, dynamic_shapes: Any, ctx: Context | None, ops: Mapping[str, Handler]
) -> Program:
    ctx = Context() if ctx is None else ctx
    if isinstance(module, torch.export.ExportedProgram):
        return imported(module, ctx, {}, ops).program
    example = example_of(inputs).copy()
    exported = exported_from(module, example, dynamic_shapes)
    return imported(exported, ctx, _declared_in(dynamic_shapes, module, example), ops, module, example).program


def imported(
    exported: Any,
    ctx: Context,
    declared: Declared,
    ops: Mapping[str, Handler],
    module: Any = None,
    example: Example | None = None,
) -> Imported:
    supplied = {name if "." in name else f"aten.{name}": function for name, function in ops.items()}
    table = {op: rule for op, rule in torch.export.default_decompositions().items() if not handler_for(op, supplied)}
    with _tracing():
        plain = exported.run_decompositions(table)
    importer = Importer(plain, ctx, declared, supplied)
    outputs, inputs = [x._output for x in importer.outputs()], [x._value for x in importer.inputs]
    kind, numbers = ("", {}) if module is None else (type(module).__name__, numbers_of(module))

    def program(conditions: Iterable[Condition]) -> Program:
        origin = Origin(kind, numbers, tuple(conditions), frozenset(exported.state_dict))
        return Program(ctx._space, inputs, outputs, exported.call_spec.out_spec.is_leaf(), origin)

    conditions = list(importer.scalars.conditions)
    if module is not None and example is not None:
        conditions = _with_ones(conditions, importer.scalars.example, program, module, example)
    return Imported(program(conditions), importer)


def _with_ones(
    conditions: list[Condition],
    sizes: Mapping[str, int],
    program: Callable[[Iterable[Condition]], Program],
    module: Any,
    example: Example,
) -> list[Condition]:
    """PyTorch asks whether a size is 1 to choose strides and kernels, and export records that like a model's `if`.

    Such a condition is dropped if the program gives the model's results at 1 too, with every set of such sizes at 1.
    """
    tests = {name: (Condition(symbol(name), "!=", 1), Condition(2, "<=", symbol(name))) for name in sizes}
    freed: list[str] = []
    for name in [name for name in sizes if any(test in conditions for test in tests[name])][:_MOST_FREED]:
        trial = program(kept := [condition for condition in conditions if condition not in tests[name]])
        shapes = [value.shape for value in trial._inputs]

        def is_right(ones: Sequence[str], trial: Program = trial, shapes: Sequence[Shape] = shapes) -> bool:
            inputs = example.at(shapes, {**sizes, **dict.fromkeys(ones, 1)})
            try:
                found, wanted = trial(*inputs.tensors), inputs.results_of(module)
            except Exception:  # whichever refuses, 1 stays excluded
                return False
            return error_of(found if isinstance(found, tuple) else [found], wanted) <= _SAME

        others = (group for count in range(len(freed) + 1) for group in itertools.combinations(freed, count))
        if all(is_right([name, *group]) for group in others):
            conditions, freed = kept, [*freed, name]
    return conditions
