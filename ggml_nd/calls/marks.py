"""Marks: statements that change how ggml treats a node, and leave its values alone."""

from __future__ import annotations

from typing import Literal, NamedTuple

WHOLE_NUMBERS_NAME = "whole numbers"
WHOLE_NUMBERS_DEMAND = f'once computed, the nodes called "{WHOLE_NUMBERS_NAME}" must lie below 2^24 in magnitude'
PRECISION_F32 = 10  # GGML_PREC_F32


class Mark(NamedTuple):
    """A port has one function for each mark, which is called `name`."""

    name: str
    reason: str
    precision_place: int | None = None  # in `op_params`, where the node is asked for f32 sums
    viewed: Literal["", "result", "second operand"] = ""  # which tensor is replaced with a view of itself
    output_name: str = ""  # under which the node is kept as an output of the graph

    @property
    def takes_context(self) -> bool:
        return bool(self.viewed)


def _f32_sums(name: str, what: str, place: int) -> Mark:
    reason = f"CUDA and Vulkan sum {what} in f16 unless asked. The function that asks differs between versions of ggml."
    return Mark(name, reason, place)


F32_SUMS, F32_ATTENTION = _f32_sums("f32_sums", "a product", 0), _f32_sums("f32_attention", "attention", 3)
UNFUSED = Mark(
    "unfused", "A view keeps Metal from fusing this norm with what follows, which it gets wrong.", viewed="result"
)
BROADCASTING = Mark(
    "broadcasting",
    "At sizes that need no broadcast, ggml's allocator may put the result in the second operand's place, and keep that "
    "plan for other sizes. It never takes the place of a view.",
    viewed="second operand",
)
WHOLE_NUMBERS = Mark(
    "whole_numbers",
    "These could reach 2^24, from where f32 rounds them, so they are kept for the caller to test.",
    viewed="result",
    output_name=WHOLE_NUMBERS_NAME,
)
MARKS = (F32_SUMS, UNFUSED, BROADCASTING, WHOLE_NUMBERS)
