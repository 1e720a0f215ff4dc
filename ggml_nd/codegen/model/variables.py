"""Gives a module's tensors variables by liveness. A statement writes `cur`, and a tensor that outlives it is copied."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ggml_nd.calls.model import Instance
from ggml_nd.calls.node import Node
from ggml_nd.codegen.model.roles import names_operands
from ggml_nd.codegen.model.spelling import ModuleSpelling, Spelled
from ggml_nd.codegen.model.statements import CURRENT, ModuleStatement, Use, input_name
from ggml_nd.codegen.model.structs import Child
from ggml_nd.codegen.model.tensor_names import preferred_names


def _carried(spelled: Sequence[Spelled]) -> dict[tuple[Child, int], int]:
    """Finds loop-carried values: for an array of modules and one of its results, the operand of the next item that
    takes it.
    """
    made = {node: (s.call.child, place) for s, nodes in spelled if s.call for place, node in enumerate(nodes)}
    found = {}
    for statement, _ in spelled:
        for place, use in enumerate(statement.uses):
            if statement.call and use.node in made and made[use.node][0] is statement.call.child:
                found[made[use.node]] = place
    return found


def statements_of(instance: Instance, spelling: ModuleSpelling) -> list[ModuleStatement]:
    spelled = list(spelling.statements())
    carried, preferred = _carried(spelled), preferred_names(instance, spelled)
    mains: list[Node | None] = []  # for each statement, the node that it reads from `cur`
    named: set[Node] = set()
    held: Node | None = None
    for statement, made in spelled:
        read = [use.node for use in statement.uses if not use.variable]
        main = None if len(made) > 1 else held if held in read else next(iter(read), None)
        if statement.node and not statement.call and names_operands(statement.node):
            main = None
        if statement.is_effect:  # it leaves `cur` as it is
            main = held if held in read else None
        if len(made) == 1 and statement.call and (statement.call.child, 0) in carried:
            use = statement.uses[min(carried[statement.call.child, 0], len(statement.uses) - 1)]
            main = None if use.variable else use.node
        named.update(node for node in read if node is not main or node is not held)
        mains.append(main)
        held = made[0] if len(made) == 1 else held if statement.is_effect else None

    last_read = {use.node: at for at, (statement, _) in enumerate(spelled) for use in statement.uses}
    variables = {port.node: input_name(place) for place, port in enumerate(instance.routine.inputs)}
    holders: dict[str, Node | None] = {name: node for node, name in variables.items()}

    def variable_for(node: Node | None, at: int, wanted: str) -> str:
        """Picks a variable for the node.

        A name is reused once its tensor is dead, so that a loop's iterations look alike.
        """
        name, number = wanted, 1
        while name in holders and last_read.get(holders[name], at + 1 if name in fresh else 0) > at:  # type: ignore[arg-type]
            name, number = f"{wanted}_{number + 1}", number + 1
        holders[name] = node
        fresh.add(name)
        return name if node is None else variables.setdefault(node, name)

    found, held = list[ModuleStatement](), None
    for at, ((statement, made), main) in enumerate(zip(spelled, mains)):
        fresh: set[str] = set()
        if main is not None and main is not held:
            found.append(ModuleStatement((CURRENT,), Use(variables[main], main, main.ne), main))

        def placed(use: Use, main: Node | None = main) -> Use:
            return use if use.variable else replace(use, variable=CURRENT if use.node is main else variables[use.node])

        statement, held = statement.with_uses(placed), held if statement.is_effect else None
        if len(made) > 1 and statement.call:
            given, targets = [use.variable for use in statement.uses], []
            for place, node in enumerate(made):
                old = given[carried.get((statement.call.child, place), len(given)) :][:1]
                targets.append(variable_for(node, at, old[0] if old and isinstance(old[0], str) else preferred[node]))
            found.append(replace(statement, targets=tuple(targets)))
        else:
            found.append(replace(statement, targets=(CURRENT,) * len(made)))
            if made and (held := made[0]) in named and held is not None:
                name, is_freed = variable_for(held, at, preferred[held]), mains[at + 1] is not held
                is_freed = is_freed and not spelled[at + 1][0].is_effect
                found.append(ModuleStatement((name,), Use(CURRENT, held, held.ne), held, frees_current=is_freed))
    return found
