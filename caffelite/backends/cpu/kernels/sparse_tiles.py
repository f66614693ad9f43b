"""A register tile that skips the zeros of its left operand, as a rectifier leaves them.

It takes the same operands as the dense tile, but is half as tall and spans two panels. For 64 steps of depth, a word
marks where each row is not zero. Each set of rows then has a loop over the steps at which just those rows count, so a
row of the panels is loaded once for all that need it. So the order of a sum depends on the neighbouring rows, and equal
rows may differ in their last bits.

A block of the panels stays in L1 while the left rows stream past it, which is the reverse of the dense tile.
"""

from __future__ import annotations

import operator
from functools import reduce

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Pointer, Value, Variable, least, loop, select, spans, when
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernels.epilogue import Block
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.tiles import Tiles, panel_width
from caffelite.backends.cpu.target import LANES, LINE, PANEL, TARGET, TILE_ROWS, TILE_VECTORS

BLOCK_DEPTH = 64  # the bits of a word. The left operand must be contiguous within each block.
HEIGHT, WIDTH = TILE_ROWS // 2, 2 * PANEL
MOST_KEPT_ROWS = 66 * HEIGHT  # whose sums wait in scratch memory for the next block of depth
SUMS_SIZE = MOST_KEPT_ROWS * WIDTH
DELIVERED_ROWS = 4 * HEIGHT
LEAST_ROWS = 24  # to pay for bringing a block of the panels into L1
LEAST_COLUMNS = 128  # to pay for finding the zeros
SAMPLED_ROWS = 4


def suits(a: Matrices, columns: int) -> bool:
    depth, run = a.shape[2], a.view.shape[-1]
    is_contiguous = a.view.is_innermost(-1) and (run == depth or run % BLOCK_DEPTH == 0)
    return columns >= LEAST_COLUMNS and depth >= BLOCK_DEPTH and is_contiguous


def has_enough_zeros(job: Tiles) -> Value:
    """Judges by a few evenly spaced rows, so that dense input loses next to nothing."""
    count = Variable(0)
    for sample in loop(1, 2 * SAMPLED_ROWS, 2):
        row = job.a + job.row_offsets[sample * job.rows // (2 * SAMPLED_ROWS)]
        for k, depth in spans(job.depth, BLOCK_DEPTH):
            count.value += dsl.bit_count(dsl.nonzero_bits(row + job.depth_offsets[k], depth))
    most_percent = round(100 * TARGET.instructions.most_tile_density)
    return (job.rows >= LEAST_ROWS) & (count.value * 100 <= job.depth * (SAMPLED_ROWS * most_percent))


def _tile(
    rows: list[Pointer], marks: list[Value], panels: list[tuple[Pointer, Value]], c: Pointer, adds: Value
) -> None:
    """`panels` has each one's corner and pitch."""
    cells = [[c + (m * WIDTH + n * LANES) for n in range(len(panels) * TILE_VECTORS)] for m in range(HEIGHT)]
    sums = [[Variable(dsl.zeros()) for _ in line] for line in cells]
    pairs = [pair for lines in zip(cells, sums) for pair in zip(*lines)]
    with when(adds):
        for cell, total in pairs:
            total.value = cell.load()
    for members in range(1, 1 << HEIGHT):
        own = [m for m in range(HEIGHT) if members >> m & 1]
        steps = reduce(operator.and_, [mark if m in own else mark ^ -1 for m, mark in enumerate(marks)])
        for k in dsl.set_bits(steps):
            lefts = [rows[m][k].spread(LANES) for m in own]
            for n in range(len(cells[0])):
                corner, pitch = panels[n // TILE_VECTORS]
                right = (corner + k * pitch + n % TILE_VECTORS * LANES).load()
                for m, left in zip(own, lefts):
                    sums[m][n].value = dsl.settled(dsl.fma(left, right, sums[m][n].value))
    for cell, total in pairs:
        cell.store(total.value)


def _multiply_block(job: Tiles, top: Value, end: Value, column: Value, k: Value) -> None:
    """One block of depth, for the rows from `top` up to `end` and the two panels from `column`."""
    depth, columns = least(job.depth - k, BLOCK_DEPTH), least(job.columns - column, WIDTH)
    is_last, left = (k + depth).equals(job.depth), job.a + job.depth_offsets[k]
    pitches = [panel_width(job.columns - column - offset) for offset in (0, PANEL)]
    panels = [(job.b + (column + i * PANEL) * job.b_depth + k * pitch, pitch) for i, pitch in enumerate(pitches)]
    ahead = select(is_last, WIDTH * job.b_depth - k * PANEL, BLOCK_DEPTH * PANEL)
    ahead = select((panels[0][0] + ahead).address < job.upcoming.end.address, ahead, 0)
    fetched, share = Variable(0), dsl.constant(BLOCK_DEPTH * PANEL * HEIGHT) // (end - top) + 1

    def rows_from(first: Value) -> list[Pointer]:
        return [left + job.row_offsets[least(first + m, end - 1)] for m in range(HEIGHT)]

    # A tile's marks are found one tile early, so that its branches need not wait for memory.
    upcoming = [Variable(dsl.nonzero_bits(row, depth)) for row in rows_from(top)]
    for batch, count in spans(end, DELIVERED_ROWS, top):
        sums = job.c + select(job.depth > BLOCK_DEPTH, (batch - top) * WIDTH, 0)
        for first in loop(batch, batch + count, HEIGHT):
            marks = [select(first + m < end, each.value, 0) for m, each in enumerate(upcoming)]
            for each, row in zip(upcoming, rows_from(first + HEIGHT)):
                each.value = dsl.nonzero_bits(row, depth)
            for offset in loop(fetched.value, least(fetched.value + share, BLOCK_DEPTH * PANEL), LINE):
                for corner, _ in panels:
                    (corner + ahead + offset).prefetch()
                fetched.value = offset + LINE
            with when(is_last):
                job.epilogue.prefetch(job.row + first, HEIGHT, job.column + column, columns)
            for is_pair in dsl.either(columns > PANEL):
                _tile(rows_from(first), marks, panels[: 1 + is_pair], sums + (first - batch) * WIDTH, k > 0)
        with when(is_last):
            job.epilogue.deliver(Block(job.row + batch, count, job.column + column, columns, job.slot, sums, WIDTH))


@kernel(Tiles)
def multiply_sparse_tiles(job: Tiles, task: Value, scratch: Pointer) -> None:
    """Takes the whole depth, and `SUMS_SIZE` floats for the sums."""
    parts = (job.rows + (MOST_KEPT_ROWS - 1)) // MOST_KEPT_ROWS
    for part in loop(parts):
        top, end = dsl.share(job.rows, parts, part)
        for column in loop(0, job.columns, WIDTH):
            for k in loop(0, job.depth, BLOCK_DEPTH):
                _multiply_block(job, top, end, column, k)
