"""The way that one reading takes through branches on open sizes, and what its guards require."""

from __future__ import annotations

from collections.abc import Sequence

from ggml_nd.frontends.source.values import RaisedError
from ggml_nd.shapes.conditions import Assumptions, Condition
from ggml_nd.shapes.questions import Answer, Question, conjuncts, negated, rebuilt


class Decisions:
    def __init__(self, assumptions: Assumptions, answers: Sequence[bool]) -> None:
        """The first questions get `answers`, and any later ones yes."""
        self.asked: list[Question] = []
        self.facts: list[Question] = []  # what the branches taken say
        self.guards: list[Question] = []
        self._assumptions, self._answers = assumptions, answers

    @property
    def held(self) -> list[Question]:
        return [*self.facts, *self.guards]

    def _known(self, condition: Condition) -> Answer:
        facts = self._assumptions.facts
        simplified = Condition(facts.simplify(condition.left), condition.relation, facts.simplify(condition.right))
        truth = simplified.truth(facts.known)
        return self._recalled(condition) if truth is None else truth

    def _recalled(self, answer: Answer) -> Answer:
        return True if answer in self.held else False if negated(answer) in self.held else answer

    def decide(self, answer: Answer) -> bool:
        answer = self._recalled(rebuilt(answer, self._known))
        if isinstance(answer, bool):
            return answer
        choice = self._answers[len(self.asked)] if len(self.asked) < len(self._answers) else True
        self.asked.append(answer)
        self._hold(answer if choice else negated(answer), self.facts)
        return choice

    def require(self, answer: Answer) -> None:
        self._hold(self._recalled(rebuilt(answer, self._known)), self.guards)

    def _hold(self, answer: Answer, into: list[Question]) -> None:
        is_possible = answer is not False
        for part in () if isinstance(answer, bool) else conjuncts(answer):
            into.append(part)
            if isinstance(part, Condition):
                is_possible &= self._assumptions.require(part)
        if not is_possible:
            raise RaisedError("the code raises here, with these sizes")
