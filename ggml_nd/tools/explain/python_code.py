"""Explains Python: pasted lines, or a function or some lines of a file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ggml_nd.codegen.branches import BranchEnd, Fork, Ways, branching_definition, question_expression
from ggml_nd.codegen.function_spec import function_of
from ggml_nd.codegen.names import comment_lines
from ggml_nd.codegen.source_files import source_of
from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.given_values import parse_given_shapes, parse_lines, parse_values
from ggml_nd.frontends.source.move_requests import is_plain, ordered_names, passed_names, request_of, title_of
from ggml_nd.frontends.source.paths import Case, Tree, cases_of, cause_of, read_paths
from ggml_nd.frontends.source.selection import from_file, from_pasted
from ggml_nd.frontends.source.state import Task
from ggml_nd.frontends.source.values import NotAMoveError, TooLongError
from ggml_nd.patterns.requests import cleaned
from ggml_nd.shapes.expressions import Language
from ggml_nd.shapes.questions import Junction, Question, conjuncts, negated
from ggml_nd.tools.explain.plan_text import findings, warnings_for
from ggml_nd.tools.explain.plans import ExplainedWay, ExplainTask, planned, print_plan, report


def _task(job: ExplainTask, text: str) -> Task:
    if job.function is None and job.lines is None:
        selection = from_pasted(cleaned(text))
    else:
        lines = None if job.lines is None else parse_lines(job.lines)
        selection = from_file(text.replace("\N{NO-BREAK SPACE}", " "), job.function, lines)
        selection = replace(selection, path=job.path)
    return Task(selection, parse_values(job.spec.sizes), parse_given_shapes(job.spec.shapes))


def _said(tree: Tree, said: tuple[Question, ...] = ()) -> Iterator[tuple[Question, ...]]:
    """For each case, what the branches that lead to it say."""
    if isinstance(tree, Case):
        yield said
        return
    for side, answer in ((tree.yes, tree.question), (tree.no, negated(tree.question))):
        assert not isinstance(answer, bool)
        yield from _said(side, (*said, *conjuncts(answer)))


def _moving(job: ExplainTask, case: Case) -> ExplainedWay:
    request = request_of(case)
    rewrite, proof = planned(job, request, case.state.decisions.held)
    verdict, *sections = findings(rewrite)
    function = function_of(rewrite, job.name, passed_names(case, request.names))
    return ExplainedWay(function, [*verdict, proof], proof, sections, request.notes, list(warnings_for(rewrite)))


def _print_ways(job: ExplainTask, tree: Tree, way_of: Callable[[Case], ExplainedWay]) -> None:
    if job.format == "json":
        raise GgmlNdError("JSON holds one plan that only moves one tensor; print this as C, or give the sizes")
    cases = list(cases_of(tree))
    ways = {id(case): way_of(case) for case in cases}

    def branches(part: Tree) -> Ways:
        if isinstance(part, Case):
            return BranchEnd(ways[id(part)].function, [q for q in part.state.decisions.held if isinstance(q, Junction)])
        return Fork(part.question, branches(part.yes), branches(part.no))

    title, functions = title_of(cases[0]), [way.function for way in ways.values()]
    remarks = dict.fromkeys(line for f in functions for line in f.title.removeprefix(title).splitlines() if line)
    order = [
        name
        for names in (passed_names, ordered_names)
        for case in cases
        for name in names(case, case.state.unknowns.names)
    ]
    definition = branching_definition(branches(tree), "\n".join([title, *remarks]), order)
    code = source_of(definition, functions, Language.PYTHON if job.format == "python" else Language.C)
    warnings = list(dict.fromkeys(line for way in ways.values() for line in way.warnings))
    if job.format != "text":
        print(code, end="")
        for number, way in enumerate(ways.values(), 1):
            report(way.proof, warnings if number == len(ways) else [])
        return

    sections = [comment_lines(title)]
    for way, said in zip(ways.values(), _said(tree)):
        test = said and question_expression(said[0] if len(said) == 1 else Junction("and", said), {})
        heading = [f"where {test.text(Language.PYTHON)}:"] if test else []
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


def print_python(job: ExplainTask, text: str) -> None:
    task = _task(job, text)
    try:
        tree = _only_moving(task)
    except GgmlNdError as refusal:
        if isinstance(cause_of(refusal), TooLongError):
            raise
        from ggml_nd.tools.explain.computing_code import (  # moves alone start faster without the tensor
            computing,
            recorders,
        )

        tree = read_paths(task, recorders(job))
        _print_ways(job, tree, lambda case: computing(job, case, list(cases_of(tree))))
        return
    if isinstance(tree, Case) and is_plain(tree):
        request = request_of(tree)
        print_plan(job, request, passed_names(tree, request.names))
    else:
        _print_ways(job, tree, lambda case: _moving(job, case))
