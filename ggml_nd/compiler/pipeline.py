"""The steps from an N-d graph to ggml calls, in order.

With `GGML_ND_DUMP=rms_norm,lower` in the environment, the graph is printed to stderr after those steps. `all` names
every step, and `start` the graph before the first.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from ggml_nd.calls.model import Model
from ggml_nd.compiler import cleanups, dump, hoisting
from ggml_nd.compiler.blanks import with_blanks
from ggml_nd.compiler.constant_folding import with_constants_folded
from ggml_nd.compiler.guard_settling import with_guards_settled
from ggml_nd.compiler.ir.index_bounds import lookup_conditions
from ggml_nd.compiler.ir.ops.leaves import Wrapped, leaves_in
from ggml_nd.compiler.ir.value import Value, facts_of
from ggml_nd.compiler.model_lowering import lowered_modules
from ggml_nd.compiler.outlining import Module, outlined
from ggml_nd.compiler.rules import activations, attention, identities, masks, norms, rope, softmax
from ggml_nd.compiler.rules.matching import RewriteRule
from ggml_nd.compiler.simplification import simplified
from ggml_nd.compiler.spread_rows import with_spread_rows_marked
from ggml_nd.compiler.workarounds import with_helpers_expanded, with_workarounds
from ggml_nd.errors import GgmlNdError
from ggml_nd.planner.options import Options
from ggml_nd.shapes.conditions import Condition, Facts, not_implied

DUMP_VARIABLE = "GGML_ND_DUMP"
Pass: TypeAlias = Callable[[Sequence[Value]], list[Value]]


@dataclass
class Compilation:
    """What the steps work on. The program is first one graph, then a tree of modules, and at last a model of calls."""

    options: Options
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    is_view: bool
    facts: Facts
    demanded: list[Condition]  # conditions on open sizes that the values do not carry
    finite_inputs: frozenset[int] = frozenset()
    root: Module | None = None
    model: Model | None = None

    def rewrite(self, change: Pass) -> None:
        """Applies a pass to the whole graph, or to each subgraph once modules are outlined."""
        if self.root is None:
            values = change([*self.inputs, *self.outputs])
            self.inputs, self.outputs = values[: len(self.inputs)], values[len(self.inputs) :]
        else:
            for subgraph in self.root.subgraphs():
                subgraph.outputs = change(subgraph.outputs)


def _settle_guards(c: Compilation) -> None:
    # Nobody tests that a wrapped tensor is finite, unless it only stands for a parameter of printed code.
    is_trusting = c.options.trusts_inputs and (c.options.is_printed or not leaves_in(c.inputs, Wrapped))
    c.outputs, trusted = with_guards_settled(c.outputs, [*c.facts.conditions, *c.demanded], is_trusting)
    c.finite_inputs = frozenset(place for place, x in enumerate(c.inputs) if x in trusted)


def _simplify(c: Compilation) -> None:
    c.outputs, demanded = simplified(c.outputs, [*c.facts.conditions, *c.demanded])
    c.demanded += demanded


def _outline(c: Compilation) -> None:
    c.root = outlined(c.inputs, c.outputs, c.options.is_flat)


def _lower(c: Compilation) -> None:
    assert c.root is not None
    root, added = lowered_modules(c.root, c.options, c.is_view)
    c.model = Model(root, (*c.facts.conditions, *added, *not_implied(c.demanded, c.facts)), c.finite_inputs)


def _work_around_faults(c: Compilation) -> None:
    assert c.model is not None
    c.model = with_workarounds(c.model, c.options)


def _expand_helpers(c: Compilation) -> None:
    assert c.model is not None
    c.model = with_helpers_expanded(c.model, c.options)


def _optimizes(c: Compilation) -> bool:
    return c.options.has_passes


def _has_modules(c: Compilation) -> bool:
    return c.options.has_passes and not c.options.is_flat


def _folds(c: Compilation) -> bool:
    return c.options.has_passes and c.options.folds_constants


class PipelineStep(NamedTuple):
    name: str
    run: Callable[[Compilation], None]
    is_enabled: Callable[[Compilation], bool] = lambda _: True


def _rewriting(name: str, change: Pass, is_enabled: Callable[[Compilation], bool] = lambda _: True) -> PipelineStep:
    return PipelineStep(name, lambda c: c.rewrite(change), is_enabled)


def _applying(rule: RewriteRule, is_enabled: Callable[[Compilation], bool] = _optimizes) -> PipelineStep:
    return PipelineStep(rule.build.__name__, lambda c: c.rewrite(partial(rule, options=c.options)), is_enabled)


STEPS = [
    # On the whole graph.
    PipelineStep("start", lambda _: None),
    PipelineStep("guards", _settle_guards),
    PipelineStep("sizes", lambda c: c.rewrite(partial(cleanups.with_sizes_simplified, facts=c.facts))),
    _rewriting("integers", cleanups.with_usable_integers),
    PipelineStep("index_bounds", lambda c: c.demanded.extend(lookup_conditions(c.outputs))),
    _applying(norms.batch_norm_into_conv, _folds),
    _applying(norms.batch_norm_statistics, _folds),
    _rewriting("blanks", with_blanks, _has_modules),
    _applying(identities.outer_product),
    PipelineStep("simplify", _simplify, _optimizes),
    _applying(identities.identity),
    _applying(norms.layer_norm),
    _applying(norms.rms_norm),
    _rewriting("spread_rows", with_spread_rows_marked, lambda c: _has_modules(c) and c.options.is_port),
    _applying(activations.tanh_gelu),
    _applying(activations.silu),
    _applying(activations.gated),
    _applying(rope.rope_of_sums),
    _applying(rope.rope_of_parts),
    _applying(identities.known_part),
    _rewriting("concats", identities.with_concats_extended, _optimizes),
    _applying(attention.written_attention),
    _applying(attention.called_attention),
    _applying(attention.grouped_product),
    _applying(softmax.subnormal_weights, _folds),
    _applying(softmax.added_mask),
    _applying(softmax.filled_mask),
    _applying(softmax.scaled_scores),
    _applying(softmax.empty_mask),
    _applying(masks.diagonal_band),
    _applying(softmax.mask_rows, _has_modules),
    _rewriting("hoisting", hoisting.with_shared_values_hoisted, _has_modules),
    _rewriting("constant_folding", with_constants_folded, lambda c: _folds(c) and bool(c.inputs)),
    # On each subgraph, however many modules share it.
    PipelineStep("outline", _outline),
    _rewriting("common_subexpressions", cleanups.without_common_subexpressions, _optimizes),
    PipelineStep("expand", lambda c: c.rewrite(partial(cleanups.expanded, target=c.options.target))),
    # On ggml calls.
    PipelineStep("lower", _lower),
    PipelineStep("workarounds", _work_around_faults),
    PipelineStep("helpers", _expand_helpers),
]


def _dumped_steps() -> set[str]:
    names, wanted = [step.name for step in STEPS], set(os.environ.get(DUMP_VARIABLE, "").replace(",", " ").split())
    if unknown := wanted - {*names, "all"}:
        raise GgmlNdError(f"{DUMP_VARIABLE} names no step {min(unknown)}; choose from all, {', '.join(names)}")
    return set(names) if "all" in wanted else wanted


def lowered(inputs: Sequence[Value], outputs: Sequence[Value], options: Options, is_view: bool = False) -> Model:
    """`inputs` must hold every leaf that is no constant. With `is_view`, the outputs may be strided."""
    c = Compilation(options, inputs, outputs, is_view, facts_of([*inputs, *outputs]), list(options.conditions))
    dumped = _dumped_steps()
    for step in STEPS:
        if not step.is_enabled(c):
            if step.name in dumped:
                print(f"== {step.name} is switched off in this compilation", file=sys.stderr)
            continue
        step.run(c)
        if step.name in dumped:
            lines = (
                dump.of_model(c.model) if c.model else dump.of_modules(c.root) if c.root else dump.of_graph(c.outputs)
            )
            print(f"== after {step.name}, for {options.target.name}", *lines, sep="\n", file=sys.stderr)
    assert c.model is not None
    return c.model
