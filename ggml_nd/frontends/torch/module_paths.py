"""Where in the model an exported op was made."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ggml_nd.compiler.ir.scopes import Frame
from ggml_nd.errors import GgmlNdError

_PACKAGE = os.path.join(Path(__file__).parents[2], "")
_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")


def is_pytorchs(file: str) -> bool:
    """Whether the file is PyTorch's own, or code that it generated."""
    return file.startswith((os.path.join(os.path.dirname(torch.__file__), ""), "<eval_with_key>"))


def is_the_models(file: str) -> bool:
    """Whether the file is neither PyTorch's nor ours."""
    return not is_pytorchs(file) and not file.startswith(_PACKAGE)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Others' code may raise anything."""
    try:
        yield
    except (GgmlNdError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_the_models(frame.filename)]
        text = "\n  ".join(str(error).strip().splitlines()[:4])
        place = f"\n  at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise GgmlNdError(f"{what} failed with {type(error).__name__}: {text}{place}") from error


def _stack(node: Any) -> list[tuple[str, str, str]]:
    """For each module around the node: a key for this call of it, its path and its class."""
    entries = (node.meta.get("nn_module_stack") or {}).items()
    return [(key, path, str(kind).rpartition(".")[2]) for key, (path, kind) in entries if not key.startswith("_empty")]


def scope_of(node: Any) -> tuple[Frame, ...]:
    """The scope of the node's module.

    A container such as nn.Sequential gets no frame, unless it is an item of another.
    """
    frames = []
    for key, path, kind in _stack(node):
        if path and (kind not in _CONTAINERS or path.rpartition(".")[2].isdecimal()):
            frames.append(Frame(path, "" if kind in _CONTAINERS else kind, hash(key)))
    return tuple(frames)


def module_of(node: Any) -> str:
    _, path, kind = (_stack(node) or [("", "", "")])[-1]
    return f"{path} ({kind})" if path else f"the model's own forward{f' ({kind})' * bool(kind)}"


def with_helpers_in_traces() -> Any:
    """A context in which export records every function from the model's `forward` on, not only those of that name."""

    def frames(_: Any, stack: Any) -> Any:
        first = next((at for at, frame in enumerate(stack) if frame.name == "forward"), len(stack))
        kept = [x for x in stack[first:] if x.name == "forward" or not is_pytorchs(x.filename)]
        return traceback.StackSummary.from_list(kept)

    return mock.patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", frames)


def source_line(node: Any) -> tuple[str, str]:
    """The place and the text of the innermost line that is not PyTorch's own."""
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n\s*(.*)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not is_pytorchs(frame[0])] or frames
    return (f"{own[-1][0]}:{own[-1][1]}", own[-1][2]) if own else ("", "")


def numbers_of(model: Any) -> dict[str, dict[str, float]]:
    """Each module's numeric attributes, such as num_heads. A port names the members of its structs after them."""
    found: dict[str, dict[str, float]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        own = found[path] = {}
        for name, value in vars(module).items():
            items = list(value) if isinstance(value, tuple | list) and len(value) <= 3 else [value]
            if name.startswith("_") or not items or not all(type(item) in (int, float) for item in items):
                continue
            axes = [""] if len(set(items)) == 1 else [f"_{axis}" for axis in "dhw"[-len(items) :]]
            own |= {name + axis: item for axis, item in zip(axes, items)}
    return found
