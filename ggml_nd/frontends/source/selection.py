"""Which statements to read: pasted lines, or a function or some lines of a file."""

from __future__ import annotations

import ast
import difflib
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.source import PythonSource, parse_file, parse_pasted

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_IMPORTS = (ast.Import, ast.ImportFrom)
_MOST_LISTED = 8


@dataclass(frozen=True)
class Selection:
    source: PythonSource
    statements: list[ast.stmt]
    title: str
    module: list[ast.stmt]  # where global names are looked up
    function: ast.FunctionDef | None = None  # that the statements are in
    owner: ast.ClassDef | None = None
    is_pasted: bool = False
    is_whole: bool = False  # all of a function was asked for, so no call in it may be left out
    path: Path | None = None  # from where imports are followed

    @cached_property
    def identifiers(self) -> set[str]:
        return {node.id for statement in self.statements for node in ast.walk(statement) if isinstance(node, ast.Name)}

    @cached_property
    def globals(self) -> dict[str, list[ast.AST]]:
        """What binds each name of the module, anywhere."""
        found = bindings(self.module)
        for node in (node for statement in self.module for node in ast.walk(statement)):
            for name in node.names if isinstance(node, ast.Global) else ():
                found.setdefault(name, []).append(node)
        return found


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all within them, but not the insides of functions, classes and comprehensions."""
    for node in nodes:
        yield node
        if not isinstance(node, (*_SCOPES, *_COMPREHENSIONS)):
            yield from in_scope(ast.iter_child_nodes(node))


def bindings(statements: Iterable[ast.AST]) -> dict[str, list[ast.AST]]:
    """The definitions, imports and assignment targets of each name in one scope."""
    found: dict[str, list[ast.AST]] = {}
    for node in in_scope(statements):
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.asname or alias.name.partition(".")[0] for alias in node.names]
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names = [node.id]
        for name in names:
            found.setdefault(name, []).append(node)
    return found


def _functions(
    nodes: Iterable[ast.AST], prefix: str = ""
) -> Iterator[tuple[str, ast.FunctionDef, ast.ClassDef | None]]:
    for node in in_scope(nodes):
        if isinstance(node, ast.FunctionDef) and not is_overload(node):
            yield prefix + node.name, node, None
            yield from _functions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.ClassDef):
            for name, function, owner in _functions(node.body, f"{prefix}{node.name}."):
                yield name, function, owner or (node if function in in_scope(node.body) else None)


def is_overload(node: ast.AST) -> bool:
    return any(ast.unparse(decorator).endswith("overload") for decorator in getattr(node, "decorator_list", ()))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")


def lineage(owner: ast.ClassDef, module: list[ast.stmt]) -> list[ast.ClassDef]:
    """The class, and its first bases for as long as the file has them."""
    classes, found = {node.name: node for node in module if isinstance(node, ast.ClassDef)}, [owner]
    while found[-1].bases and (base := classes.get(ast.unparse(found[-1].bases[0]))) and base not in found:
        found.append(base)
    return found


def _named(source: PythonSource, wanted: str) -> tuple[str, ast.FunctionDef, ast.ClassDef | None]:
    every, wanted = list(_functions(source.statements)), wanted.replace("::", ".").removesuffix("()")
    found = [entry for entry in every if entry[0] == wanted] or [e for e in every if e[0].endswith(f".{wanted}")]
    classes = {node.name: node for node in source.statements if isinstance(node, ast.ClassDef)}
    class_name, _, method = wanted.partition(".")
    if not found and class_name in classes:  # an inherited method, or a module's forward
        paths = [f"{base.name}.{method or 'forward'}" for base in lineage(classes[class_name], source.statements)]
        found += [(name, node, classes[class_name]) for path in paths for name, node, _ in every if name == path][:1]
    if len(found) > 1:
        places = [f"{name} at line {function.lineno}" for name, function, _ in found]
        raise GgmlNdError(f"{wanted} could be {_listed(places)}; write Class.method, or pick its --lines")
    if not found:
        names = [name for name, *_ in every]
        near = difflib.get_close_matches(wanted, names, _MOST_LISTED) or names
        raise GgmlNdError(f"the file has no function called {wanted}; it has: {_listed(near) or 'none'}")
    return found[0]


def _between(source: PythonSource, block: list[ast.stmt], first: int, last: int) -> list[ast.stmt]:
    """The statements of one block that lie within the lines."""
    touched = [node for node in block if node.lineno <= last and (node.end_lineno or 0) >= first]
    cut = [node for node in touched if node.lineno < first or (node.end_lineno or 0) > last]
    if not cut:
        return touched
    blocks = [getattr(cut[0], part, []) for part in ("body", "orelse", "finalbody")]
    inner = [found for part in blocks if (found := _between(source, part, first, last))]
    if len(touched) == len(inner) == 1 and (cut[0].lineno < first or isinstance(cut[0], _SCOPES)):
        return inner[0]
    span = f"{cut[0].lineno}-{cut[0].end_lineno}"
    raise source.error(f"--lines {first}-{last} cuts through the statement of lines {span}", cut[0])


def from_file(text: str, name: str | None, lines: tuple[int, int] | None) -> Selection:
    source = parse_file(text)
    function, owner, title = None, None, ""
    if name is not None:
        title, function, owner = _named(source, name)
    if lines is None:
        assert function is not None
        return Selection(source, function.body, title, source.statements, function, owner, is_whole=True)

    first, last = lines
    if function is None:
        around = [e for e in _functions(source.statements) if e[1].lineno <= first <= (e[1].end_lineno or 0)]
        title, function, owner = around[-1] if around else ("", None, None)
    if function is not None and last > (function.end_lineno or 0) and name is None:
        _between(source, source.statements, first, last)  # refuses unless only blank lines follow
    statements = _between(source, function.body if function else source.statements, first, last)
    if not statements:
        where = f"{title}, which has lines {function.lineno}-{function.end_lineno}" if function else "the file"
        raise GgmlNdError(f"lines {first}-{last} hold no statement of {where}")
    first, last = statements[0].lineno, statements[-1].end_lineno or last
    shown = textwrap.dedent("\n".join(text.split("\n")[first - 1 : last]))
    title = ", ".join(filter(None, [title, f"lines {first}-{last}:\n{shown}"]))
    return Selection(source, statements, title, source.statements, function, owner)


def from_pasted(text: str) -> Selection:
    source = parse_pasted(text)
    title, rest = source.text.strip(), [node for node in source.statements if not isinstance(node, _IMPORTS)]
    if len(rest) == 1 and isinstance(rest[0], ast.FunctionDef):
        return Selection(source, rest[0].body, title, source.statements, rest[0], is_pasted=True)
    names = [name for name, *_ in _functions(source.statements)]
    if names and (isinstance(rest[-1], _SCOPES) or any(isinstance(node, ast.ClassDef) for node in rest)):
        raise GgmlNdError(f"choose a function with explain's --function: {_listed(names)}")
    return Selection(source, source.statements, title, [], is_pasted=True)
