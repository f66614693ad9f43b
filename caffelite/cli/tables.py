"""Plain tables, which read the same in a terminal, a pipe and a log."""

from __future__ import annotations

from collections.abc import Sequence

from caffelite.support.escaping import printable


def format_table(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """One line for each row. The columns after the first `text_columns` hold numbers, and align to the right."""
    rows = [[printable(cell, keep="") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    formats = [f"{'<' if index < text_columns else '>'}{width}" for index, width in enumerate(widths)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]
