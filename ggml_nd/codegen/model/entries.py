"""The public functions of one entry: those that test its inputs, build its graph and advance the state."""

from __future__ import annotations

from collections.abc import Sequence

from ggml_nd.calls.recurrent_helpers import TENSORS_PER_STEP, steps_in
from ggml_nd.calls.state_helpers import WRITES
from ggml_nd.codegen.model.bodies import Body
from ggml_nd.codegen.model.description import Description, EntryDescription
from ggml_nd.codegen.model.sizes import ERROR, INPUTS, OpenSizes
from ggml_nd.codegen.model.statements import MODULE, STATE
from ggml_nd.codegen.tree import (
    CTX,
    CTX_PARAMETER,
    NULL,
    TENSOR,
    Assertion,
    Assignment,
    Comment,
    Declaration,
    Evaluation,
    FunctionDefinition,
    If,
    Return,
    Statement,
    called,
    declared,
    quoted,
    variables_in,
)
from ggml_nd.shapes.expressions import Expression, Initializer, Member, Name, Prefix, Subscript, Token
from ggml_nd.shapes.size import Size, Symbolic

GRAPH, OUTPUTS = Name("graph"), Name("outputs")


def destinations_of(entry: EntryDescription) -> list[Expression]:
    """Where the entry's results go. The new values of the inputs that it writes are its first writes."""
    written = (Subscript(Member(Name(WRITES.text), "values"), Token(at)) for at in range(len(entry.transition.written)))
    return [*(Subscript(OUTPUTS, Token(place)) for place in range(entry.n_outputs)), *written]


class EntryFunctions:
    def __init__(
        self,
        about: Description,
        entry: EntryDescription,
        prefix: str,
        body: Body,
        inputs: Sequence[str],
        divisors: Sequence[Size],
        member: tuple[str, str] | None,
    ) -> None:
        """`prefix` starts the functions' names, and `inputs` are the variables that `body` reads the inputs from.

        `member` is the C type and the name of the entry's part of the model's struct, unless that is all of it.
        """
        self._about, self.about, self.prefix = about, entry, prefix
        self.fixed_size = 0  # of its graph without the steps of loops; it is known once every function is written
        used: list[Size] = [x for hole in body.holes for x in hole.values.values() if isinstance(x, Symbolic)]
        outputs = entry.model.root.routine.outputs[: entry.n_outputs]
        self.shapes = [*(shape for _, shape in entry.inputs), *(port.shape for port in outputs)]
        used += [*(size for shape in self.shapes for size in shape), *entry.transition.lengths.values()]
        used += (steps := steps_in(entry.model.nodes))
        self.n_loops, self._n_steps = len(steps), sum(steps)
        stored = about.state.sizes if about.state else []
        self.sizes = OpenSizes(entry.model, self.shapes[: len(inputs)], used, divisors, body.taken, stored)
        body.fill(self.sizes.spelled)
        statements = body.statements()
        variables = variables_in(statements)
        given = ((name, Subscript(INPUTS, Token(place))) for place, name in enumerate(inputs) if name in variables)
        read = [declared(TENSOR, name, called("dense", CTX, tensor)) for name, tensor in given]
        if member and MODULE.name in variables:
            read.insert(0, declared(f"const {member[0]} *", MODULE.name, Prefix("&", Member(Name("model"), member[1]))))
        fits = Assertion([called(f"{prefix}_fits", *self.passed)])
        self._build = [fits, *self.sizes.before([*read, *self._pending(), Comment(""), *statements, *self._finish()])]

    @property
    def n_writes(self) -> int:
        return len(self.about.model.effects) + len(self.about.transition.written)

    def _pending(self) -> list[Statement]:
        places = [Subscript(INPUTS, Token(place)) for place in self.about.transition.written]
        start = Initializer((Initializer(tuple(places) or (NULL,)), Initializer((NULL,)), Token(len(places))))
        return [declared("struct writes", WRITES.text, Initializer((start,)), length=1)] * bool(self.n_writes)

    def _finish(self) -> list[Statement]:
        count = self.about.n_outputs if self._about.state else 0
        found: list[Statement] = [Evaluation(called("finish", CTX, GRAPH, OUTPUTS, count))] * bool(count)
        return found + [Evaluation(called("finish_writes", CTX, GRAPH, Name(WRITES.text), OUTPUTS, count))] * bool(
            self.n_writes
        )

    @property
    def input_texts(self) -> list[str]:
        ports = self.about.model.root.routine.inputs
        return [f"{name}: {port.node.dtype.name} {shape}" for (name, shape), port in zip(self.about.inputs, ports)]

    def input_range(self, place: int) -> tuple[int, int] | None:
        """The integers that an input may hold, where its type in PyTorch or a table that it indexes limits them."""
        given, ends = self.about.model.root.routine.inputs[place].node, self.about.ranges[place]
        for node in (node for node in self.about.model.nodes if node.op == "get_rows"):
            index, rows = node.sources[1], node.sources[0].ne[1]
            if index.owner is given and index.count == given.count and index.is_contiguous and isinstance(rows, int):
                ends = 0, min(rows - 1, ends[1] if ends else rows)
        return ends

    def _given(self, qualifier: str = "const ") -> list[Declaration]:
        """The parameters that every public function on the inputs takes."""
        state = [declared(f"{qualifier}struct {self._about.name}_state *", STATE.name)] * bool(self._about.state)
        sizes = (declared("int64_t", name) for name in self.sizes.parameters)
        return [*state, declared(f"{TENSOR} const", INPUTS.name, length=""), *sizes]

    @property
    def passed(self) -> list[Expression]:
        return [*[STATE] * bool(self._about.state), INPUTS, *map(Name, self.sizes.parameters)]

    def _advance(self) -> list[Statement]:
        change = self.about.transition
        found: list[Statement] = [
            Assignment(Member(STATE, x), self.sizes.spelled(n)) for x, n in change.lengths.items()
        ]
        found += [Assignment(Member(STATE, name), Token(str(flag).lower())) for name, flag in change.flags.items()]
        return self.sizes.before(found)

    def public_functions(self) -> list[FunctionDefinition]:
        """Its _check, _fits and _build, with loops its _graph_size, and with state its _advance."""
        prefix, error, given = self.prefix, declared("char", ERROR.name, length=256), self._given()
        too_early = [
            If(Prefix("!", Member(STATE, flag)), [Return(called("too_early", ERROR, quoted(cause)))])
            for flag, cause in self.about.transition.needs.items()
        ]
        checking = [error, Return(called(f"{prefix}_check", *self.passed, ERROR))]
        graph = [declared("struct ggml_cgraph *", GRAPH.name)] * bool(self._about.state)
        model, outputs = (
            declared(f"const struct {self._about.name} *", "model" if graph else MODULE.name),
            declared(TENSOR, OUTPUTS.name, length=""),
        )
        found = [
            FunctionDefinition("bool", f"{prefix}_check", [*given, error], [*too_early, *self.sizes.test()]),
            FunctionDefinition("bool", f"{prefix}_fits", given, checking),
            FunctionDefinition("void", f"{prefix}_build", [CTX_PARAMETER, *graph, model, *given, outputs], self._build),
        ]
        if self.n_loops:
            size = self.sizes.spelled(self.fixed_size + TENSORS_PER_STEP * self._n_steps)
            remark = "Enough for these inputs, which must fit. The macro is for the longest that do."
            found.append(
                FunctionDefinition("size_t", f"{prefix}_graph_size", given, self.sizes.before([Return(size)]), remark)
            )
        return found + [FunctionDefinition("void", f"{prefix}_advance", self._given(""), self._advance())] * bool(graph)
