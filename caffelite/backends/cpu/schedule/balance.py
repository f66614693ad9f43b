"""Adjusts how a product is cut into tasks when the cut that suits the caches would leave threads idle."""

from __future__ import annotations

from functools import lru_cache

from caffelite.backends.cpu.target import PANEL, TILE_ROWS
from caffelite.ir.sizes import ceil_div

ROW_OVERHEAD = 6  # a task's read of its weights costs about this many rows
COLUMN_OVERHEAD = 10  # and its read or transform of its inputs, this many columns


@lru_cache(maxsize=1024)
def balanced(parts: tuple[int, int], size: tuple[int, int], copies: int, threads: int) -> tuple[int, int]:
    """Parts of the rows and of the columns, for `copies` products of this size. Columns are cut no coarser."""
    rows, panels = size[0], ceil_div(size[1], PANEL)

    def duration(cut: tuple[int, int]) -> int:
        waves = ceil_div(copies * cut[0] * cut[1], threads)
        return waves * (ceil_div(rows, cut[0]) + ROW_OVERHEAD) * (ceil_div(panels, cut[1]) * PANEL + COLUMN_OVERHEAD)

    tasks = copies * parts[0] * parts[1]
    if tasks % threads == 0 or tasks >= 8 * threads:
        return parts
    most_row_parts, fewest_waves = ceil_div(rows, TILE_ROWS), ceil_div(tasks, threads)
    cuts = [
        (max(1, min(waves * threads // (copies * column_parts), most_row_parts)), column_parts)
        for column_parts in {ceil_div(panels, width) for width in range(1, ceil_div(panels, parts[1]) + 1)}
        for waves in (fewest_waves, fewest_waves + 1)
    ]
    return min([parts, *sorted(cuts)], key=duration)
