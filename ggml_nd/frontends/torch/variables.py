"""The names that the model's source gives to results, for a port's variables and outputs."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import operator
import re
from collections.abc import Sequence
from typing import Any

from torch.utils import _pytree as pytree

from ggml_nd.frontends.torch.module_paths import is_pytorchs

_Statement = tuple[str, int, tuple[str, ...]]  # a file, the first line of a statement, and the names that it assigns


@functools.lru_cache(maxsize=64)
def _assignments(file: str) -> dict[int, _Statement]:
    """The assignment to plain names that each line belongs to."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return {}
    found: dict[int, _Statement] = {}
    for statement in ast.walk(tree):
        match statement:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) | ast.AugAssign(ast.Name(name)):
                names: tuple[str, ...] = (name,)
            case ast.Assign([ast.Tuple(targets)]) if all(isinstance(target, ast.Name) for target in targets):
                names = tuple(map(ast.unparse, targets))
            case _:
                continue
        if any(isinstance(part, ast.Lambda) for part in ast.walk(statement)):
            continue  # the name is the function's, and not its result's
        found |= dict.fromkeys(
            range(statement.lineno, (statement.end_lineno or 0) + 1), (file, statement.lineno, names)
        )
    return found


@functools.lru_cache(maxsize=4096)
def _statements(trace: str) -> tuple[_Statement, ...]:
    """The statement that each frame of the model's own code is in, outermost first."""
    frames = (
        (file, int(line)) for file, line in re.findall(r'File "(.*)", line (\d+)', trace) if not is_pytorchs(file)
    )
    return tuple(_assignments(file).get(line, (file, line, ())) for file, line in frames)


def variables_of(nodes: Sequence[Any]) -> dict[Any, str]:
    """Names each node that is the only result of an assignment, after the outermost such one.

    The results of one op that a statement unpacks, as those of topk, get their names too.
    """
    stacks, found = {node: _statements(node.meta.get("stack_trace") or "") for node in nodes}, dict[Any, str]()
    for depth in range(max(map(len, stacks.values()), default=0)):
        outer = {node: stack[: depth + 1] for node, stack in stacks.items()}
        for stack, run in itertools.groupby(nodes, outer.__getitem__):
            inside = set(run)
            results = [x for x in inside if hasattr(x.meta.get("val"), "shape") and not inside.issuperset(x.users)]
            names = stack[-1][2] if len(stack) > depth else ()
            if len(names) == len(results) == 1:
                found.setdefault(results[0], names[0])
            elif len(names) > 1:
                items = (x for x in results if x.target is operator.getitem and stacks[x] == stack)
                found |= {x: names[x.args[1]] for x in items if len(x.args[0].meta["val"]) == len(names)}
    return found


def output_names(exported: Any) -> list[str]:
    """For each of the model's results, the keys and fields that lead to it. One in a plain tuple has no name."""
    spec = exported.call_spec.out_spec
    try:
        paths = [path for path, _ in pytree.tree_flatten_with_path(spec.unflatten([0] * spec.num_leaves))[0]]
    except (ValueError, TypeError, AttributeError):  # a class may lack keys, or refuse items that are no tensors
        return [""] * spec.num_leaves
    words = (re.findall(r"\w+", pytree.keystr(path)) for path in paths)
    return [".".join(itertools.dropwhile(str.isdecimal, path)) for path in words]
