"""From a module to an exported graph, and from that to a program."""

from __future__ import annotations

import contextlib
import gc
import inspect
import io
import re
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.torch.arguments import Example, as_numpy, tensors_in
from ggml_nd.frontends.torch.aten import Handler, name_of
from ggml_nd.frontends.torch.comparing import error_of, is_rounding
from ggml_nd.frontends.torch.conditionals import inline_conditionals
from ggml_nd.frontends.torch.importer import Importer, handler_for
from ggml_nd.frontends.torch.inputs import Declared, dims_in
from ggml_nd.frontends.torch.module_paths import is_pytorchs, numbers_of, source_line, with_helpers_in_traces
from ggml_nd.frontends.torch.noise import DRAWS, FixedNoise, with_noise
from ggml_nd.frontends.torch.plain_forms import without_retracing
from ggml_nd.frontends.torch.recurrent import with_recurrent_loops
from ggml_nd.frontends.torch.size_branches import BRANCHES, recorded_branches
from ggml_nd.frontends.torch.size_guards import GuardTrial
from ggml_nd.frontends.torch.snapshots import left_as_found
from ggml_nd.runtime.entries import Entries
from ggml_nd.runtime.program import Program
from ggml_nd.runtime.program_graph import FORWARD, Origin, ProgramGraph
from ggml_nd.runtime.replays import ExampleCall
from ggml_nd.shapes.conditions import Condition
from ggml_nd.shapes.size import Size, symbol
from ggml_nd.tensor import Context, Tensor

_MOST_LINES = 6


class Imported(NamedTuple):
    program: Program
    importer: Importer


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Tracing makes millions of small objects, and Python's collector would walk all that are alive again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Runs torch.export quietly, and turns its failure into a short error.

    It is made oblivious of sizes. Otherwise it takes each open size to be at least 2, and records no such assumption.
    """
    try:
        with (
            torch.fx.experimental._config.patch(backed_size_oblivious=True),
            _use_lazy_graph_module(True),  # most of the graphs that it makes on the way are never run
            _without_collections(),
            torch.no_grad(),
            warnings.catch_warnings(),
            contextlib.redirect_stderr(io.StringIO()),  # a failure prints the whole graph so far
        ):
            warnings.simplefilter("ignore")
            yield
    except GgmlNdError:
        raise
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.strip()][:_MOST_LINES]
        if isinstance(error, GuardOnDataDependentSymNode):
            lines = ["a tensor's values steer the model's Python, or give a size, and a graph cannot follow that"]
        if match := re.search(r"specialized it to be a constant \((\d+)\)", str(error)):
            lines = [f"the model's Python fixes an open size at {match[1]}, as len(x), int(n) and range(n) would"]
        frames = [x for x in traceback.extract_tb(error.__traceback__)[2:] if not is_pytorchs(x.filename)]
        lines += [f"at {x.filename}:{x.lineno}: {x.line}" for x in frames if x.line][-1:]
        raise GgmlNdError("\n  ".join([f"torch.export failed with {type(error).__name__}:", *lines])) from error


def exported_from(module: Any, example: Example, dynamic_shapes: Any) -> Any:
    with (
        left_as_found(module),
        _tracing(),
        with_helpers_in_traces(),
        with_recurrent_loops(),
        recorded_branches() as branches,
    ):
        exported = torch.export.export(module, *example, dynamic_shapes=dynamic_shapes, strict=False)
    exported.graph_module.meta[BRANCHES] = branches
    return exported


def exported_as_declared(module: Any, example: Example, declared: Declared) -> Any:
    """Exports the module with the declared sizes open.

    Its `forward` is wrapped, to tell export which sizes share a name, and to spell out the keywords that go to
    **kwargs, on which export would fail.
    """
    if not declared:
        return exported_from(module, example, None)
    forward, collection = module.forward, torch.export.ShapesCollection()
    for place, tensor in enumerate(example.tensors):
        if axes := {axis: torch.export.Dim.DYNAMIC for at, axis in declared if at == place}:
            collection[tensor] = axes

    def checked(*arguments: Any, **keywords: Any) -> Any:
        tensors, first = Example(arguments, {key: keywords[key] for key in example.keywords}).tensors, dict[Size, Any]()
        for (place, axis), name in declared.items():
            torch._check(tensors[place].shape[axis] == first.setdefault(name, tensors[place].shape[axis]))
        return forward(*arguments, **keywords)

    named = {key: x for key, x in inspect.signature(forward).parameters.items() if x.kind != x.VAR_KEYWORD}
    more = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in example.keywords if key not in named]
    checked.__signature__ = inspect.Signature([*named.values(), *more])  # type: ignore[attr-defined]
    with mock.patch.object(module, "forward", checked):
        return exported_from(module, example, collection)


def _declared_in(dynamic_shapes: Any, module: Any, example: Example) -> Declared:
    """The name of each open axis for which the caller gave a named `Dim`."""
    if not isinstance(dynamic_shapes, dict | tuple | list):
        return {}
    arguments = inspect.signature(module.forward).bind(*example.arguments, **example.keywords).arguments
    names = {key: getattr(dim, "__name__", "") for key, dim in dims_in(dynamic_shapes, arguments, example).items()}
    return {key: symbol(name) for key, name in names.items() if name.isidentifier()}


def sufficing(found: Imported, example: Example | None) -> Program:
    """Gives the program, but refuses a model that computes in f64 if f32 does not give its results on the example."""
    program, importer = found
    values = ((node, node.meta.get("val")) for node, ours in importer.values.items() if isinstance(ours, Tensor))
    wide = [node for node, x in values if getattr(x, "dtype", None) == torch.float64]
    if wide and example:
        ours, exported = program(*with_noise(program._graph, example.tensors)), importer.exported
        with torch.no_grad(), FixedNoise():
            wanted = tensors_in(exported.graph_module(*example.copy().placeholders_of(exported)))
        error = error_of(ours if isinstance(ours, tuple) else [ours], list(map(as_numpy, wanted)))
        if not is_rounding(error, exported, example):
            place = next((f"\n      {': '.join(line)}" for line in map(source_line, wide) if line[0]), "")
            raise GgmlNdError(f"the model needs f64, which ggml lacks: in f32 it is off by {error:.1e}{place}")
    return program


def from_exported(exported: Any, ctx: Context, ops: Mapping[str, Handler]) -> Program:
    own = exported.example_inputs and Example(*exported.example_inputs)
    return sufficing(imported(exported, ctx, {}, ops, None, own), own)


def from_stateless(
    module: Any, example: Example, dynamic_shapes: Any, ctx: Context, ops: Mapping[str, Handler]
) -> Program:
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows the caller's tensors, not our copies
        with _tracing():
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *example)
    example = example.copy()
    exported = exported_from(module, example, dynamic_shapes)
    return sufficing(
        imported(exported, ctx, _declared_in(dynamic_shapes, module, example), ops, module, example), example
    )


def imported(
    exported: Any,
    ctx: Context,
    declared: Declared,
    ops: Mapping[str, Handler],
    module: Any,
    example: Example | None,
) -> Imported:
    """Reads an exported program, and decides which sizes it takes. `module` is None if someone else exported it."""
    supplied = {name if "." in name else f"aten.{name}": function for name, function in ops.items()}

    def is_read(op: Any) -> bool:
        return bool(handler_for(op, supplied)) or name_of(op).removeprefix("aten.") in DRAWS

    with _tracing():
        plain = None if supplied else without_retracing(exported, is_read)
        rules = () if plain else torch.export.default_decompositions().items()
        plain = plain or exported.run_decompositions({op: rule for op, rule in rules if not is_read(op)})
    if not handler_for(torch.ops.higher_order.cond, supplied):
        inline_conditionals(plain.graph_module)
    importer = Importer(
        plain, ctx, declared, supplied, None if module is None else exported.graph_module.meta[BRANCHES]
    )
    outputs, inputs = [x._output for x in importer.outputs()], [x._value for x in importer.inputs]
    kind, numbers = ("", {}) if module is None else (type(module).__name__, numbers_of(module))

    def program(guards: Iterable[Condition]) -> Program:
        conditions = (*importer.scalars.conditions, *guards)
        origin = Origin(kind, numbers, conditions, frozenset(exported.state_dict), importer.output_names)
        graph = ProgramGraph(
            ctx._space, inputs, outputs, origin, exported.call_spec.out_spec.is_leaf(), noise=importer.noise
        )
        calls = [ExampleCall(FORWARD, with_noise(graph, list(map(as_numpy, example.tensors))))] if example else []
        return Program(Entries([graph], calls))

    if example is None or not importer.scalars.example:
        return Imported(program(Condition(1, "<=", symbol(name)) for name in importer.scalars.example), importer)
    model = exported.module() if module is None else module
    trial = GuardTrial(program([]), importer, model, example, exported, partial(exported_as_declared, model))
    with left_as_found(model):
        return Imported(program(trial.needed_guards()), importer)
