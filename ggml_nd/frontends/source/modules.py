"""The other files of a package, which an import names. They are parsed, and never run."""

from __future__ import annotations

import ast
from functools import lru_cache
from pathlib import Path

from ggml_nd.errors import GgmlNdError
from ggml_nd.frontends.source.selection import Selection
from ggml_nd.frontends.source.source import parse_file

_MOST_BYTES = 2_000_000


@lru_cache(maxsize=32)
def _parsed(path: Path, text: str) -> Selection:
    source = parse_file(text)
    for node in (node for statement in source.statements for node in ast.walk(statement)):
        node.__dict__["origin"] = (source, path.name)  # for errors, which point into the right file
    return Selection(source, [], path.stem, source.statements, path=path)


def imported_module(importer: Path | None, node: ast.ImportFrom) -> Selection | None:
    """None unless it lies in the importer's package, or beside the importer."""
    if importer is None:
        return None
    parts, folders = node.module.split(".") if node.module else [], list(importer.resolve().parents)
    roots = folders[node.level - 1 : node.level] if node.level else [f.parent for f in folders if f.name == parts[0]]
    is_loose = not node.level and not (folders[0] / "__init__.py").exists()
    for root in (*folders[:is_loose], *roots):
        base = root.joinpath(*parts)
        for path in (base / "__init__.py", *([base.with_suffix(".py")] if parts else [])):
            if path.is_file() and path.stat().st_size <= _MOST_BYTES:
                try:
                    return _parsed(path, path.read_text(encoding="utf-8-sig", errors="replace"))
                except (GgmlNdError, OSError):
                    return None
    return None
