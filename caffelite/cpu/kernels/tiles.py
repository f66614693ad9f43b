"""The register tile that every dense product runs on, and the packing of its right operand.

Left:  a[row_offsets[m] + depth_offsets[k]], read where it lies. The two tables describe a matrix, its transpose, or the
       windows of a convolution in any number of dimensions, so nothing is unfolded.
Right: panels of up to PANEL columns, each [depth][columns rounded up to whole vectors].
Sums:  rows of `c_pitch` floats in scratch memory with room for whole tiles, so the tile needs no masks.

A tile of left rows stays in L1 while the panels stream past it from L2.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from caffelite.cpu import dsl
from caffelite.cpu.dsl import Floats, Int, Ints, Pointer, Value, Variable, least, loop, spans, when
from caffelite.cpu.jit import kernel
from caffelite.cpu.kernels.pointwise import Block, Epilogue
from caffelite.cpu.target import LANES, PANEL, TILE_ROWS, TILE_VECTORS

HEIGHTS = (TILE_ROWS, TILE_ROWS - 1, TILE_ROWS - 2)  # together they cover any 8 or more rows with no waste
NO_EPILOGUE = Epilogue(0, 0, 0, 0)


class Tiles(NamedTuple):
    a: Floats
    row_offsets: Ints
    rows: Int
    depth_offsets: Ints
    depth: Int
    b: Floats
    b_depth: Int  # of the whole panels, of which this call reads `depth` rows from `b_start`
    b_start: Int
    b_next: Int  # how far ahead the next call's panels lie, to fetch them meanwhile
    columns: Int
    c: Floats
    c_pitch: Int
    accumulate: Int
    epilogue: Epilogue  # if it has a function, each finished row of tiles goes there
    row: Int
    column: Int
    slot: Int


def panel_width(columns: Value, panel: int = PANEL) -> Value:
    """Of the first panel, for this many remaining columns."""
    return least((columns + (LANES - 1)) & -LANES, panel)


def packed_at(panels: Pointer, depth: Any, columns: Any, k: Any, column: Value, panel: int = PANEL) -> Pointer:
    first = column - column % panel
    return panels + (first * depth + k * panel_width(columns - first, panel) + column - first)


def _tile(
    job: Tiles, rows: list[Pointer], panel: Pointer, c: Pointer, vectors: int, fetch: tuple[Value, Value]
) -> None:
    width = vectors * LANES
    cells = [[c + m * job.c_pitch + n * LANES for n in range(vectors)] for m in range(len(rows))]
    sums = [[Variable(dsl.zeros()) for _ in line] for line in cells]
    b = panel + job.b_start * width
    ahead, ahead_step = Variable(job.b_next + fetch[0] * vectors), fetch[1]

    def step(k: Value) -> None:
        right = [(b + k * width + n * LANES).load() for n in range(vectors)]
        offset = job.depth_offsets[k]
        for row, line in zip(rows, sums):
            left = row[offset]
            for vector, total in zip(right, line):
                total.value = dsl.fma(left, vector, total.value)

    # Any more tempts the scheduler into spills.
    unroll = max(1, 4 // vectors)
    unrolled = job.depth & -unroll
    for k in loop(0, unrolled, unroll):
        for i in range(unroll):
            if i == 0:
                (b + ahead.value).prefetch()
                ahead.value += ahead_step
            step(k + i)
    for k in loop(unrolled, job.depth):
        step(k)
    for adding in dsl.either(job.accumulate > 0):
        for line, totals in zip(cells, sums):
            for cell, total in zip(line, totals):
                cell.store(total.value + cell.load() if adding else total.value)


@kernel(Tiles)
def multiply_tiles(job: Tiles, task: Value, scratch: Pointer) -> None:
    count = (job.rows + (TILE_ROWS - 1)) // TILE_ROWS
    delivers = job.epilogue.function.differs(0)
    kept_pitch = dsl.select(delivers & job.accumulate.equals(0), 0, job.c_pitch)  # delivered rows can be reused
    fetch_step = dsl.constant(4 * LANES - 1) // count + 1
    short, taller = divmod(job.rows, count)
    for index in loop(count):
        first = index * short + least(index, taller)
        height = dsl.select(index < taller, short + 1, short)
        rows = [job.a + job.row_offsets[first + least(height - 1, m)] for m in range(TILE_ROWS)]
        c, fetch = job.c + first * kept_pitch, (index * fetch_step * (job.depth // 4), fetch_step)
        for column, columns in spans(job.columns, PANEL):
            job.epilogue.prefetch(job.row + first, TILE_ROWS, job.column + column, columns)
            for tall in HEIGHTS:
                for vectors in range(1, TILE_VECTORS + 1):
                    with when(
                        dsl.most(height, HEIGHTS[-1]).equals(tall) & panel_width(columns).equals(vectors * LANES)
                    ):
                        _tile(job, rows[:tall], job.b + column * job.b_depth, c + column, vectors, fetch)
        with when(delivers):
            job.epilogue.deliver(Block(job.row + first, height, job.column, job.columns, job.slot, c, job.c_pitch))


class Source(NamedTuple):
    """A right operand where it lies: b[depth_offsets[k] + n * column_stride]."""

    values: Floats
    depth_offsets: Ints
    column_stride: Int
    depth_is_contiguous: Int


class Packing(NamedTuple):
    source: Source
    depth: Int
    columns: Int
    target: Floats
    source_group: Int
    target_group: Int
    column_parts: Int
    depth_parts: Int


@kernel(Packing)
def pack_panels(job: Packing, task: Value, scratch: Pointer, panel: int) -> None:
    rest, depth_part = divmod(task, job.depth_parts)
    group, column_part = divmod(rest, job.column_parts)
    source, target = job.source.values + group * job.source_group, job.target + group * job.target_group
    offsets, stride = job.source.depth_offsets, job.source.column_stride
    first_k, end_k = dsl.share(job.depth, job.depth_parts, depth_part)
    first, end = (
        index * panel for index in dsl.share((job.columns + (panel - 1)) // panel, job.column_parts, column_part)
    )
    end = least(end, job.columns)
    for copying in dsl.either(stride.equals(1)):
        if copying:
            whole = end - end % panel
            for k in loop(first_k, end_k):
                row = source + offsets[k]
                for column in loop(first, whole, panel):
                    for i in range(0, panel, LANES):
                        (target + column * job.depth + k * panel + i).store((row + column + i).load())
                for column in loop(dsl.most(first, whole), end, LANES):
                    packed_at(target, job.depth, job.columns, k, column, panel).store((row + column).load())
            continue
        for column in loop(first, end, LANES):
            lanes = [least(column + lane, job.columns - 1) * stride for lane in range(LANES)]
            corner = packed_at(target, job.depth, job.columns, 0, column, panel)
            width = panel_width(job.columns - column + column % panel, panel)
            squares_end = first_k + ((end_k - first_k) & -LANES) * job.source.depth_is_contiguous
            for k in loop(first_k, squares_end, LANES):
                start = source + offsets[k]
                for i, vector in enumerate(dsl.transposed([(start + lane).load() for lane in lanes])):
                    (corner + (k + i) * width).store(vector)
            for k in loop(squares_end, end_k):
                (corner + k * width).store((source + offsets[k]).gather(lanes))
