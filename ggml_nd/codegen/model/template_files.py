"""The parts of a port that are the same for every model, from `templates/`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from string import Template

from ggml_nd.codegen.printer import Printer

PRINTER = Printer(wraps=True)


def filled(template: str, values: Mapping[str, object]) -> str:
    """A file of `templates/`, with a value for each `$name`."""
    return Template((Path(__file__).with_name("templates") / template).read_text(encoding="utf-8")).substitute(values)
