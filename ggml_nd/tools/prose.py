"""Numbers and tables in prose."""

from __future__ import annotations

from collections.abc import Sequence

_WIDEST_COLUMN = 60
_UNITS = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))


def count_of(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def some_of(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def amount(size: int) -> str:
    return next((f"{size / scale:.1f} {name}" for name, scale in _UNITS if size >= scale), f"{size} bytes")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns line up; a row's last cell may run on."""
    columns = range(max(map(len, rows)))
    widths = [min(max((len(row[k]) for row in rows if k + 1 < len(row)), default=0), _WIDEST_COLUMN) for k in columns]
    return ["   ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
