"""The statements of one module, with a slot for each tensor and each number, so that modules can be compared."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ggml_nd.calls.model import Instance
from ggml_nd.calls.node import Node
from ggml_nd.codegen.model.structs import Child, WeightMember
from ggml_nd.codegen.tree import Declarator, substituted, walk
from ggml_nd.shapes.expressions import Expression, Name, Token, TreeNode
from ggml_nd.shapes.size import Shape

CURRENT = "cur"
FACTOR = "count"  # the role of a size that is an operand of C's operators
MODULE = Name("m")  # the parameter that points to the module's struct
STATE = Name("state")
NOTHING = Token("")  # the value of the last statement of a function that gives no result


@dataclass(frozen=True)
class Use(Expression):
    """A tensor as an operand, with the extents that it is reshaped to."""

    variable: str | WeightMember
    node: Node
    ne: Shape

    @property
    def is_reshaped(self) -> bool:
        return self.ne != self.node.ne


@dataclass(frozen=True)
class NumberSlot(Expression):
    value: Any  # a size, or a float
    role: str
    stride_of: Use | None = None  # for a stride or an offset, the tensor whose elements it counts

    def parts(self) -> Iterable[TreeNode]:
        return ()


@dataclass(frozen=True)
class ChildCall(Expression):
    function: Any  # the child's `Variant`
    child: Child
    index: int  # within the child's array
    instance: Instance
    operands: tuple[Expression, ...]


def _structure(node: TreeNode) -> Any:
    """What must be equal in two statements for one line of C to stand for both. Numbers may differ."""
    match node:
        case Use():  # a contiguous operand that is not reshaped can be, to its own extents, if another module's is
            return node.variable, node.is_reshaped or node.node.is_contiguous
        case NumberSlot():
            return isinstance(node.value, float), node.stride_of and node.stride_of.node.dtype
        case ChildCall():
            return node.function, node.child, substituted(node.operands, _structure)
    return None


@dataclass(frozen=True)
class ModuleStatement:
    targets: tuple[str, ...]  # the variables that it assigns; none if it gives a result of the function
    value: Expression
    node: Node | None = None  # the tensor that it makes
    arrays: tuple[tuple[str, Declarator], ...] = ()  # that the call takes, each with the C type of its items
    remark: str = ""
    result: int | None = None  # which of the function's results it gives
    frees_current: bool = False  # whether it copies `cur` to a variable, and nothing reads `cur` afterwards
    is_effect: bool = False  # whether it only writes the state

    @cached_property
    def key(self) -> tuple[Any, ...]:
        return self.targets, self.result, self.is_effect, substituted((self.value, self.arrays), _structure)

    @cached_property
    def slots(self) -> list[Use | NumberSlot]:
        nodes = walk([self.value, *(array for _, array in self.arrays)])
        return [node for node in nodes if isinstance(node, Use | NumberSlot)]

    @property
    def uses(self) -> list[Use]:
        return [slot for slot in self.slots if isinstance(slot, Use)]

    @property
    def call(self) -> ChildCall | None:
        return self.value if isinstance(self.value, ChildCall) else None

    @property
    def only_moves(self) -> bool:
        """Whether it assigns one tensor to a variable, at most reshaped."""
        return isinstance(self.value, Use) and bool(self.targets)

    def with_uses(self, change: Callable[[Use], Use]) -> ModuleStatement:
        return replace(self, value=substituted(self.value, lambda node: isinstance(node, Use) and change(node)))


def input_name(place: int) -> str:
    return f"input {place}"
