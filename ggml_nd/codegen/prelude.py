"""The start of a printed function: its size parameters, and the sizes that it checks and reads from its inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ggml_nd.calls.call_list import CallList
from ggml_nd.codegen.names import identifier
from ggml_nd.codegen.tree import Declarator, called, extent
from ggml_nd.errors import GgmlNdError
from ggml_nd.shapes.conditions import Condition, nonzero, sides_of
from ggml_nd.shapes.expressions import Expression, Name
from ggml_nd.shapes.orders import GGML_DIMS, stored_ne
from ggml_nd.shapes.signature import Signature, solve
from ggml_nd.shapes.size import (
    Atom,
    Quotient,
    Signed,
    Size,
    atoms_in,
    is_nonnegative,
    names_in,
    parts_of,
    size_expression,
    sole_atom,
    symbol,
    terms_of,
)

Definitions: TypeAlias = dict[Atom, Size]


@dataclass(frozen=True)
class Parameter:
    name: str
    default: int | None = None
    is_flag: bool = False


@dataclass(frozen=True)
class Prelude:
    parameters: list[str]
    spelling: dict[Atom, Expression]
    stages: list[tuple[list[Condition], Definitions]]  # each has checks, and the sizes that those make safe to compute

    def size(self, size: Size) -> Expression:
        return size_expression(size, self.spelling)

    def declarators(self, definitions: Definitions) -> list[Declarator]:
        """The declarators of these sizes. The expression of each avoids the name that it defines."""
        return [
            Declarator(self.spelling[atom].text(), size_expression(size, _without(self.spelling, atom)))
            for atom, size in definitions.items()
        ]


def _without(spelling: Mapping[Atom, Expression], left_out: Atom) -> dict[Atom, Expression]:
    return {atom: name for atom, name in spelling.items() if atom != left_out}


def extent_symbols(tensors: Iterable[Expression]) -> list[dict[str, Expression]]:
    """For each tensor, a name for each of its extents, outermost first, and the expression that reads it."""
    extents = ([extent(tensor, dim) for dim in reversed(range(GGML_DIMS))] for tensor in tensors)
    return [{expression.text(): expression for expression in own} for own in extents]


def _direct_atoms(sizes: Sequence[Size], named: Mapping[Atom, object]) -> set[Atom]:
    """The atoms that appear in the printed form of these sizes.

    An atom in `named` appears by its name, and hides its parts.
    """
    found: set[Atom] = set()
    for atom in (atom for size in sizes for monomial in terms_of(size) for atom in monomial):
        if parts_of(atom) and atom not in named:
            found |= _direct_atoms(parts_of(atom), named)
        else:
            found.add(atom.name if isinstance(atom, Signed) else atom)
    return found


def _check_atoms(check: Condition, named: Mapping[Atom, object]) -> set[Atom]:
    return _direct_atoms(check.divisibility() or [check.left, check.right], named)


def prelude_of(
    program: CallList,
    inputs: Sequence[Expression],
    labels: Mapping[Size, str],
    taken: set[str],
    fixed: Sequence[str] | None = None,
    tested: Sequence[Size] = (),
) -> Prelude:
    """Works out a function's size parameters, definitions and checks.

    `inputs` has the expression of each input tensor, and `labels` suggests names for sizes. `fixed` gives the
    parameters, in place of the sizes that cannot be read. The body tests the sizes in `tested`.
    """
    if program.any_shape:
        count = called("ggml_nelements", inputs[0])
        readable: dict[str, Expression] = {count.text(): count}
        fits = [Condition(symbol(count.text()), "==", program.inputs[0].count)]
        passed = [name for name in program.names if name != program.inferred or name in program.passed]
    else:
        extents = extent_symbols(inputs)
        readable = {name: expression for own in extents for name, expression in own.items()}
        # The declared shapes are used, since the calls may spell `h` as `(h // p) * p`, from which no name can be
        # solved.
        declared = [*map(stored_ne, program.shapes), *(x.ne for x in program.inputs[len(program.shapes) :])]
        fits = [Condition(symbol(x), "==", n) for ne, own in zip(declared, extents) for x, n in zip(own, ne[::-1])]
        passed = list(program.passed)
    passed = passed if fixed is None else list(fixed)
    read = names_in(fit.left for fit in fits)
    signature = solve(program.names, [*read, *passed], [*fits, *program.conditions])
    if fixed is not None and signature.parameters:
        missing = " and ".join(signature.parameters)
        raise GgmlNdError(f"the tensor's ne and params leave {missing} open; add to params, or give or tie it in sizes")
    parameters = [*passed, *signature.parameters]

    sizes = [*program.sizes, *tested]
    definitions: Definitions = dict(signature.definitions.items())
    definitions |= {atom: symbol(atom) for atom in atoms_in(sizes) if parts_of(atom)}
    spelling: dict[Atom, str] = {name: name for name in read}
    spelling |= {name: identifier(name, taken) for name in fixed or ()}
    # The user's names come first, so that a made-up one never takes their place.
    for name in sorted([*program.names, *names_in(sizes)], key=lambda name: not name.isascii()):
        spelling[name] = spelling.get(name) or identifier(name, taken)
    for atom in definitions:
        spelling[atom] = spelling.get(atom) or identifier(labels.get(symbol(atom)) or _quotient_name(atom), taken)

    def needs(atom: Atom) -> set[Atom]:
        return _direct_atoms(parts_of(atom) or [definitions[atom]], definitions)

    checks = _with_guards(signature, [name for name in parameters if name in program.names or fixed is None], program)
    needed = _direct_atoms(sizes, definitions).union(*(_check_atoms(check, definitions) for check in checks))
    while more := set().union(*(needs(atom) for atom in needed if atom in definitions)) - needed:
        needed |= more
    pending = {atom: value for atom, value in definitions.items() if atom in needed}
    stages = []
    while checks or pending:
        ready = [check for check in checks if not _check_atoms(check, definitions) & set(pending)]
        checks = [check for check in checks if _check_atoms(check, definitions) & set(pending)]
        computed = {atom: value for atom, value in pending.items() if not needs(atom) & set(pending)}
        pending = {atom: value for atom, value in pending.items() if atom not in computed}
        stages.append((ready, computed))
    names = _in_axis_order(spelling, program)
    expressions = {atom: readable.get(name) or Name(name) for atom, name in names.items()}
    return Prelude([spelling[name] for name in parameters], expressions, stages)


def _with_guards(signature: Signature, parameters: Sequence[str], program: CallList) -> list[Condition]:
    """The signature's checks, after those that its arithmetic needs: no extent is negative, and no divisor is 0."""
    atoms = atoms_in([*signature.definitions.values(), *sides_of(signature.checks), *program.sizes])
    guards = [guard for atom in atoms if isinstance(atom, Quotient) for guard in nonzero(atom.denominator)]
    checks = [*(guard for guard in guards if not guard.truth()), *signature.checks]
    doubtful = [name for name, value in signature.definitions.items() if not is_nonnegative(value)]
    extents = [symbol(name) for name in (*parameters, *doubtful) if name not in program.signed]
    signs = [Condition(0, "<=", size) for size in extents if Condition(1, "<=", size) not in checks]
    return list(dict.fromkeys([*signs, *checks]))


def _quotient_name(atom: Atom) -> str:
    if isinstance(atom, Quotient) and isinstance(whole := sole_atom(atom.numerator), str):
        return whole.lower() if whole.lower() != whole else f"n_{whole}"
    return "n"


def _in_axis_order(spelling: dict[Atom, str], program: CallList) -> dict[Atom, str]:
    """Sorts the map from atoms to their C names by axis, so that the factors of a product print in axis order."""
    order: dict[Atom, None] = {}
    for name in program.names:
        order |= {atom: None for atom in spelling if isinstance(atom, Quotient) and sole_atom(atom.numerator) == name}
        order[name] = None
    return {atom: spelling[atom] for atom in (*order, *spelling)}
