"""ggml-nd explain, for Python: pasted lines, or a function or some lines of a file."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ggml_nd.cli.explain import Way, planned, print_plan, report
from ggml_nd.emit import c, python
from ggml_nd.emit.branches import Fork, Leaf, Ways, branching_listing, spelled
from ggml_nd.emit.explanation import findings, warnings_for
from ggml_nd.emit.listing import function_of
from ggml_nd.emit.names import comment_lines
from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.given import parse_given_shapes, parse_lines, parse_values
from ggml_nd.notation.paste import is_plain, ordered_names, passed_names, request_of, title_of
from ggml_nd.notation.python.paths import Case, Tree, cases_of, cause_of, read_paths
from ggml_nd.notation.python.selection import from_file, from_pasted
from ggml_nd.notation.python.state import Task
from ggml_nd.notation.python.values import NotAMoveError, TooLongError
from ggml_nd.notation.requests import cleaned
from ggml_nd.shapes.questions import Junction, Question, conjuncts, negated


def _task(arguments: argparse.Namespace, text: str) -> Task:
    if arguments.function is None and arguments.lines is None:
        selection = from_pasted(cleaned(text))
    else:
        lines = None if arguments.lines is None else parse_lines(arguments.lines)
        selection = from_file(text.replace("\N{NO-BREAK SPACE}", " "), arguments.function, lines)
        selection = replace(selection, path=Path(arguments.spec) if os.path.isfile(arguments.spec or "") else None)
    return Task(selection, parse_values(arguments.sizes), parse_given_shapes(arguments.shapes))


def _said(tree: Tree, said: tuple[Question, ...] = ()) -> Iterator[tuple[Question, ...]]:
    """For each case, what the branches that lead to it say."""
    if isinstance(tree, Case):
        yield said
        return
    for side, answer in ((tree.yes, tree.question), (tree.no, negated(tree.question))):
        assert not isinstance(answer, bool)
        yield from _said(side, (*said, *conjuncts(answer)))


def _moving(arguments: argparse.Namespace, case: Case) -> Way:
    request = request_of(case)
    rewrite, proof = planned(arguments, request, case.state.decisions.held)
    verdict, *sections = findings(rewrite)
    function = function_of(rewrite, arguments.name, passed_names(case, request.names))
    return Way(function, [*verdict, proof], proof, sections, request.notes, list(warnings_for(rewrite)))


def _print_ways(arguments: argparse.Namespace, tree: Tree, way_of: Callable[[Case], Way]) -> None:
    if arguments.format == "json":
        raise GgmlNdError("JSON holds one plan that only moves one tensor; print this as C, or give the sizes")
    cases = list(cases_of(tree))
    ways = {id(case): way_of(case) for case in cases}

    def branches(part: Tree) -> Ways:
        if isinstance(part, Case):
            return Leaf(ways[id(part)].function, [q for q in part.state.decisions.held if isinstance(q, Junction)])
        return Fork(part.question, branches(part.yes), branches(part.no))

    title, functions = title_of(cases[0]), [way.function for way in ways.values()]
    remarks = dict.fromkeys(line for f in functions for line in f.title.removeprefix(title).splitlines() if line)
    order = [
        name
        for names in (passed_names, ordered_names)
        for case in cases
        for name in names(case, case.state.unknowns.names)
    ]
    language = python if arguments.format == "python" else c
    listing = branching_listing(branches(tree), "\n".join([title, *remarks]), order, language.LANGUAGE)
    code = language.with_preamble(functions, listing)
    warnings = list(dict.fromkeys(line for way in ways.values() for line in way.warnings))
    if arguments.format != "text":
        print(code, end="")
        for number, way in enumerate(ways.values(), 1):
            report(way.proof, warnings if number == len(ways) else [])
        return

    sections = [comment_lines(title)]
    for way, said in zip(ways.values(), _said(tree)):
        heading = [f"where {spelled(said[0] if len(said) == 1 else Junction('and', said))}:"] if said else []
        sections += [[*heading, *way.head], *way.sections]
    notes = dict.fromkeys(line for way in ways.values() for note in way.notes for line in comment_lines(note))
    sections += [[*(f"note: {line}" for line in notes), *warnings], [code]]
    print("\n\n".join("\n".join(section) for section in sections if section), end="")


def _only_moving(task: Task) -> Tree:
    tree = read_paths(task)
    for case in cases_of(tree):
        request_of(case)
    if len({tensor.text for case in cases_of(tree) for tensor in case.inputs}) > 1:
        raise NotAMoveError("this moves a second tensor")
    return tree


def print_python(arguments: argparse.Namespace, text: str) -> None:
    task = _task(arguments, text)
    try:
        tree = _only_moving(task)
    except GgmlNdError as refusal:
        if isinstance(cause_of(refusal), TooLongError):
            raise
        from ggml_nd.cli.explain_computed import computing, recorders  # moves alone start faster without the tensor

        tree = read_paths(task, recorders(arguments))
        _print_ways(arguments, tree, lambda case: computing(arguments, case, list(cases_of(tree))))
        return
    if isinstance(tree, Case) and is_plain(tree):
        request = request_of(tree)
        print_plan(arguments, request, passed_names(tree, request.names))
    else:
        _print_ways(arguments, tree, lambda case: _moving(arguments, case))
