"""How many permutes above rank 4 in the installed transformers, diffusers and timm explain as they stand.

Each permute's statement is taken with the statements just before it that reshape the same tensor or read its shape.
The lines are read with no --shape and no sizes. They then run in PyTorch, at the small sizes that ggml-nd chose, and
the planned calls on ggml must give the same elements. Unlike ggml-nd itself, this script executes the lines.
"""

from __future__ import annotations

import argparse
import ast
import importlib.util
import math
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ggml_nd import GgmlNdError, Plan
from ggml_nd.frontends.source.move_requests import MoveReading, read_python
from ggml_nd.planner.options import Options
from ggml_nd.planner.rewrite import lower
from ggml_nd.shapes.dtypes import F32
from ggml_nd.shapes.size import Size, numbers, substitute
from ggml_nd.tools.oracles.samples import samples

PACKAGES = ("transformers", "diffusers", "timm")
RESHAPES = ("view", "reshape", "unflatten", "flatten", "unsqueeze", "contiguous")


def _is_high_permute(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("permute", "transpose")):
        return False
    return max([len(node.args), *(len(getattr(argument, "elts", ())) for argument in node.args)]) > 4


def _names(node: ast.AST, context: type) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, context)}


def _prepares(statement: ast.stmt, used: set[str]) -> bool:
    value = getattr(statement, "value", None)
    method = getattr(getattr(value, "func", value), "attr", "")
    return (
        isinstance(statement, ast.Assign)
        and bool(_names(statement, ast.Store) & used)
        and method in (*RESHAPES, "shape", "size")
    )


def snippets(package: str) -> Iterator[tuple[str, str]]:
    """Where each is, and its text."""
    spec = importlib.util.find_spec(package)
    root = Path(spec.origin).parent if spec and spec.origin else None
    for path in sorted(root.rglob("*.py")) if root else ():
        text = path.read_text(encoding="utf-8")
        if ".permute(" not in text and ".transpose(" not in text:
            continue
        lines = text.split("\n")
        blocks = (getattr(node, part, None) for node in ast.walk(ast.parse(text)) for part in ("body", "orelse"))
        for block in (block for block in blocks if isinstance(block, list)):
            for index, statement in enumerate(block):
                if hasattr(statement, "body") or not any(map(_is_high_permute, ast.walk(statement))):
                    continue
                first, used = index, _names(statement, ast.Load)
                while first and _prepares(block[first - 1], used):
                    first, used = first - 1, used | _names(block[first - 1], ast.Load)
                code = "\n".join(lines[block[first].lineno - 1 : statement.end_lineno])
                yield f"{path.relative_to(root.parent)}:{statement.lineno}", code


class _Substitution(ast.NodeTransformer):
    """Puts a value in place of each expression that the lines leave open, such as self.patch_size[0]."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values, self.scope = values, dict[str, Any]()

    def visit(self, node: ast.AST) -> Any:
        text = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Subscript | ast.Call) else ""
        if text in self.values and not isinstance(getattr(node, "ctx", None), ast.Store):
            name = f"given{len(self.scope)}"
            self.scope[name] = self.values[text]
            return ast.Name(name, ast.Load())
        return self.generic_visit(node)


def in_pytorch(code: str, reading: MoveReading, sizes: dict[str, int], x: torch.Tensor) -> Any:
    """What the last statement gives."""
    values: dict[str, Any] = {}
    items: dict[str, dict[int, Any]] = {}
    for unknown in reading.unknowns:
        if isinstance(unknown.value, Size):
            values[unknown.text] = substitute(unknown.value, sizes)
            if unknown.text.endswith("]") and (index := unknown.text.rpartition("[")[2][:-1]).isdigit():
                items.setdefault(unknown.text.rpartition("[")[0], {})[int(index)] = values[unknown.text]
        elif unknown.shape is not None or unknown.extents:  # a tensor whose shape is read
            extents = dict(enumerate(unknown.shape)) if unknown.shape else unknown.extents
            shape = [1] * (len(extents) if unknown.shape else 12)
            for axis, size in extents.items():
                shape[axis] = substitute(size, sizes)
            values[unknown.text] = torch.empty(shape, device="meta")
    values = {text: [known.get(k, 1) for k in range(max(known) + 1)] for text, known in items.items()} | values
    stand_in = values.get(reading.origin.text)
    values[reading.origin.text] = x if stand_in is None or not reading.origin.any_shape else _Flat(x, stand_in.shape)

    *before, last = ast.parse(textwrap.dedent(code)).body
    result = last.value.args[0] if getattr(getattr(last.value, "func", None), "attr", "") == "append" else last.value
    substitution = _Substitution(values)
    module = ast.Module([*before, ast.Assign([ast.Name("result", ast.Store())], result)], [])
    program = compile(ast.fix_missing_locations(substitution.visit(module)), "lines", "exec")
    scope = {"torch": torch, "np": np, "math": math, **values, **substitution.scope}
    exec(program, scope)
    return scope["result"]


class _Flat:
    """An input of which the lines read a few extents and then reshape it, so that no one shape need fit both."""

    def __init__(self, x: torch.Tensor, shape: torch.Size) -> None:
        self.shape, self.view, self.reshape = shape, x.view, x.reshape

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def contiguous(self) -> _Flat:
        return self


def outcome(code: str) -> tuple[str, str]:
    try:
        reading = read_python(code, None, {})
        plan = Plan(lower(reading.request, F32, Options()))
        plan.explain()
        sizes = next(samples(reading.request, reading.request.conditions), None)
        if sizes is None:
            return "refused", "no small sizes fit"
    except GgmlNdError as error:
        return "refused", str(error).splitlines()[0]
    shape = numbers(substitute(size, sizes) for size in reading.request.shape)
    x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    ours = plan.run(x, sizes=sizes)
    sizes = dict.fromkeys(reading.names, 2) | sizes
    is_numpy = any(
        _is_high_permute(n) and n.func.attr == "transpose" for n in ast.walk(ast.parse(textwrap.dedent(code)))
    )
    try:
        theirs = in_pytorch(code, reading, sizes, x if is_numpy else torch.from_numpy(x))
    except Exception as error:
        return "not run in PyTorch", repr(error)
    if isinstance(theirs, tuple):  # ours is then the tensor that the parts are cut from
        parts = [np.asarray(part) for part in theirs if hasattr(part, "shape")]
        theirs = (
            parts[0] if len(parts) == 1 else np.stack(parts) if ours.ndim > parts[0].ndim else np.concatenate(parts)
        )
    return ("match", "") if np.array_equal(ours, np.asarray(theirs)) else ("DIFFER", f"at {sizes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--list", action="store_true", help="name each permute that does not match, and why")
    arguments, total = parser.parse_args(), Counter[str]()
    for package in PACKAGES:
        counts = Counter[str]()
        for where, code in snippets(package):
            result, reason = outcome(code)
            counts[result] += 1
            if arguments.list and result != "match":
                print(f"{where}: {result}: {reason}")
        print(f"{package}: {dict(counts) or 'not installed'}")
        total += counts
    print(f"{total['match']} of {total.total()} explain and match: {total['match'] / max(total.total(), 1):.1%}")


if __name__ == "__main__":
    main()
