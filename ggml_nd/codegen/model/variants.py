"""Merges modules of one class whose statements line up into one function, and rerolls repeated calls into loops.

A statement that only some of the modules make stands under an `if`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Any, NamedTuple, TypeAlias

from ggml_nd.calls.model import Instance
from ggml_nd.calls.node import leaf
from ggml_nd.codegen.model.helper_functions import HelperFunctions
from ggml_nd.codegen.model.roles import input_role, names_operands
from ggml_nd.codegen.model.spelling import ModuleSpelling
from ggml_nd.codegen.model.statements import CURRENT, ModuleStatement, Use
from ggml_nd.codegen.model.structs import Struct, Structs, WeightMember
from ggml_nd.codegen.model.variables import statements_of
from ggml_nd.traversal import postorder

_LONGEST_BODY = 24
_MOST_GUARDS = 3
_LEAST_SHARED = 0.5

# One statement of a shared function, as each module makes it in each iteration of its loop.
Step: TypeAlias = dict[tuple[Instance, int], ModuleStatement]


class _Turns(NamedTuple):
    """A rerolled loop of one module with the statements of each iteration, or else a single statement."""

    key: tuple[Any, ...]
    turns: list[Sequence[ModuleStatement]]
    first: int | None = None


@dataclass(eq=False)
class StepBlock:
    key: tuple[Any, ...]
    steps: list[Step]
    ranges: dict[Instance, range] = field(default_factory=dict)  # the iterations, for each module that runs it

    @property
    def is_loop(self) -> bool:
        return any(len(turns) > 1 for turns in self.ranges.values())


@dataclass(eq=False)
class Variant:
    struct: Struct
    arity: tuple[int, int]
    instances: list[Instance] = field(default_factory=list)
    blocks: list[StepBlock] = field(default_factory=list)
    callees: dict[Variant, None] = field(default_factory=dict)
    alignments: dict[tuple[Any, ...], list[StepBlock]] = field(default_factory=dict)


def _index(statement: ModuleStatement) -> int | None:
    call = statement.call
    return call.index if call and call.child.label.first is not None else None


def _body_key(body: Sequence[ModuleStatement], index: int) -> tuple[Any, ...]:
    return tuple((s.key, None if (own := _index(s)) is None else own - index) for s in body)


def _rolled(statements: Sequence[ModuleStatement]) -> list[_Turns]:
    """Loop rerolling: runs of statements that differ only in which item of an array they call become loops."""
    found: list[_Turns] = []
    at = plain = 0  # `plain` counts the single statements just before, which may still join a loop's body
    while at < len(statements):
        statement, index = statements[at], _index(statements[at])
        if index is None or statement.call is None:
            found.append(_Turns(_body_key([statement], 0), [[statement]]))
            at, plain = at + 1, plain + 1
            continue
        ahead = enumerate(statements[at + 1 : at + 1 + _LONGEST_BODY], 1)
        period = next((gap for gap, s in ahead if s.call and s.call.child is statement.call.child), 1)
        best, lead = _Turns(_body_key([statement], index), [[statement]], index), 0
        for back in range(min(plain + 1, period)):
            start, turns = at - back, list[Sequence[ModuleStatement]]()
            key = _body_key(statements[start : start + period], index)
            while _body_key(body := statements[start : start + period], index + len(turns)) == key:
                turns.append(body)
                start += period
            if len(turns) > len(best.turns):
                best, lead = _Turns(key, turns, index), back
        found[len(found) - lead :] = [best]
        at, plain = at - lead + len(best.turns) * len(best.turns[0]), 0
    return found


def _aligned(
    variant: Variant, instance: Instance, items: Sequence[_Turns]
) -> tuple[list[StepBlock], list[StepBlock]] | None:
    """Aligns a module's statements with a function's, like a diff.

    It gives the merged blocks and those among them that this module runs, or None if the function would need too many
    `if`s to read well.
    """
    keys, old = tuple(item.key for item in items), variant.blocks
    if keys in variant.alignments:
        return old, variant.alignments[keys]
    if old and old[-1].key != keys[-1]:
        return None
    merged, own = list[StepBlock](), list[StepBlock]()
    matcher = SequenceMatcher(None, [block.key for block in old[:-1]], keys[:-1], autojunk=False)
    for tag, start, stop, first, last in matcher.get_opcodes():
        added = [] if tag == "equal" else [StepBlock(key, [{} for _ in key]) for key in keys[first:last]]
        merged += [*old[start:stop], *added]
        own += old[start:stop] if tag == "equal" else added
    end = old[-1] if old else StepBlock(keys[-1], [{} for _ in keys[-1]])
    merged, own = [*merged, end], [*own, end]
    everyone, made = frozenset([*variant.instances, instance]), set(own)
    makers = [frozenset([*block.ranges, *[instance] * (block in made)]) for block in merged]
    guards = {frozenset([some, everyone - some]) for some in makers if some != everyone}
    is_readable = len(guards) <= _MOST_GUARDS and makers.count(everyone) >= _LEAST_SHARED * len(makers)
    return (merged, own) if is_readable else None


def variants_of(roots: Sequence[Instance], structs: Structs, helpers: HelperFunctions) -> list[Variant]:
    """The functions of the whole model, callees before their callers. Those of the roots come last."""
    functions: dict[Instance, Variant] = {}
    known = defaultdict[tuple[Any, ...], list[Variant]](list)
    for instance in (instance for root in roots for instance in root.walk()):
        items = _rolled(statements_of(instance, ModuleSpelling(instance, structs, helpers, functions)))
        arity = len(instance.routine.inputs), len(instance.routine.outputs)
        # A parameter that is a mask for one module and an activation for another would have no true name.
        roles = (input_role(instance, place) for place in range(1, arity[0]))
        kind = (structs.of[instance], arity, instance.uses_state, bool(instance.routine.effects), *roles)
        keys, fresh = tuple(item.key for item in items), Variant(structs.of[instance], arity)
        for variant in [*sorted(known[kind], key=lambda variant: keys not in variant.alignments), fresh]:
            if (found := _aligned(variant, instance, items)) is not None:
                break
        assert found is not None
        known[kind] += [fresh] * (variant is fresh)
        variant.blocks, variant.alignments[keys] = found
        for block, item in zip(found[1], items):
            block.ranges[instance] = range(item.first or 0, (item.first or 0) + len(item.turns))
            for turn, body in zip(block.ranges[instance], item.turns):
                for step, statement in zip(block.steps, body):
                    step[instance, turn if item.first is not None else 0] = statement
        variant.instances.append(instance)
        variant.callees |= dict.fromkeys(functions[child] for child in instance.children.values())
        functions[instance] = variant
    last = [functions[root] for root in roots]
    return [*(variant for variant in postorder(last, lambda variant: variant.callees) if variant not in last), *last]


def sample(step: Step) -> ModuleStatement:
    return next(iter(step.values()))


def _with_variable(statement: ModuleStatement, old: Any, new: Any, is_reshaped: bool = False) -> ModuleStatement:
    """The statement with one variable replaced by another.

    With `is_reshaped`, the new one holds the operand already reshaped.
    """

    def changed(use: Use) -> Use:
        if use.variable != old:
            return use
        return Use(new, _reshaped(use), use.ne) if is_reshaped else replace(use, variable=new)

    return statement.with_uses(changed)


def _reshaped(use: Use) -> Any:
    return leaf(use.node.dtype, use.ne) if use.is_reshaped else use.node


def _ends_current(statement: ModuleStatement) -> bool:
    """Whether the statement overwrites `cur`, or has no target, as the one that gives the function's results."""
    return statement.targets in ((CURRENT,), ()) and not statement.is_effect


def tidied(steps: Sequence[Step]) -> list[Step]:
    """Copy propagation within a run of statements. It removes moves through `cur` that a person would not write."""
    found: list[Step] = []
    for step in steps:
        last, now = sample(found[-1]) if found else None, sample(step)
        if last and last.targets == (CURRENT,) and _is_copy(found[-1]) and _ends_current(now):
            found.pop()
            step = {key: _with_variable(s, CURRENT, last.uses[0].variable) for key, s in step.items()}
        elif last and last.targets == (CURRENT,) and all(s.frees_current for s in step.values()):
            found[-1] = {key: replace(s, targets=now.targets) for key, s in found[-1].items()}
            continue
        found.append(step)
    return [part for step in found for part in _with_own_reshape(step)]


def _is_copy(step: Step) -> bool:
    return all(s.only_moves and not s.uses[0].is_reshaped for s in step.values())


def _with_own_reshape(step: Step) -> list[Step]:
    """Gives the reshape of a statement's main operand its own statement, which reads better than a nested call."""
    statement = sample(step)
    variables = [use.variable for use in statement.uses if not isinstance(use.variable, WeightMember)]
    main = CURRENT if CURRENT in variables else next(iter(variables), None)
    is_named = statement.node is not None and not statement.call and names_operands(statement.node)
    if is_named or statement.only_moves or not _ends_current(statement) or variables.count(main) != 1:  # type: ignore[arg-type]
        return [step]
    uses = {key: next(use for use in s.uses if use.variable == main) for key, s in step.items()}
    if not any(use.is_reshaped for use in uses.values()):
        return [step]
    reshape = {key: ModuleStatement((CURRENT,), use, _reshaped(use)) for key, use in uses.items()}
    return [reshape, {key: _with_variable(s, main, CURRENT, is_reshaped=True) for key, s in step.items()}]
