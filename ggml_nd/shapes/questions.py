"""Questions about run-time sizes, on which code can branch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ggml_nd.shapes.conditions import Condition, Relation
from ggml_nd.shapes.size import Size, sides


@dataclass(frozen=True)
class Junction:
    word: Literal["and", "or"]
    parts: tuple[Question, ...]


Question: TypeAlias = Condition | Junction
Answer: TypeAlias = Question | bool


def _answer(condition: Condition) -> Answer:
    truth = condition.truth()
    return condition if truth is None else truth


def compared(left: Size, relation: Relation, right: Size) -> Answer:
    if relation == "==" and right == 0:  # so that `a % b == 0` lines a up with b
        left, right = sides(left)
    return _answer(Condition(left, relation, right))


def negated(answer: Answer) -> Answer:
    if isinstance(answer, bool):
        return not answer
    if isinstance(answer, Junction):
        return junction("or" if answer.word == "and" else "and", map(negated, answer.parts))
    if answer.relation == "<=" and isinstance(answer.left, int):
        return Condition(answer.right, "<=", answer.left - 1)
    if answer.relation == "<=":
        return Condition(answer.right + 1, "<=", answer.left)
    return Condition(answer.left, "!=" if answer.relation == "==" else "==", answer.right)


def junction(word: Literal["and", "or"], answers: Iterable[Answer]) -> Answer:
    """It stops at the first answer that settles it, as Python does."""
    parts: list[Question] = []
    for answer in answers:
        if not isinstance(answer, bool):
            parts += answer.parts if isinstance(answer, Junction) and answer.word == word else [answer]
        elif answer == (word == "or"):
            return answer
    parts = list(dict.fromkeys(parts))
    return Junction(word, tuple(parts)) if len(parts) > 1 else parts[0] if parts else word == "and"


def rebuilt(answer: Answer, change: Callable[[Condition], Answer]) -> Answer:
    """With another answer in place of each condition."""
    if isinstance(answer, Junction):
        return junction(answer.word, (rebuilt(part, change) for part in answer.parts))
    return answer if isinstance(answer, bool) else change(answer)


def conjuncts(question: Question) -> tuple[Question, ...]:
    return question.parts if isinstance(question, Junction) and question.word == "and" else (question,)


def conditions_in(question: Question) -> list[Condition]:
    return [c for part in question.parts for c in conditions_in(part)] if isinstance(question, Junction) else [question]
