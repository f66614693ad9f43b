"""A register tile that skips the zeros of its left operand, as a rectifier leaves them.

It takes the same operands as the dense tile, but is half as tall and spans two panels. For 64 steps of depth, a word
marks where each row is not zero. Each set of rows then has a loop over the steps at which just those rows count, so a
row of the panels is loaded once for all that need it. So the order of a sum depends on the neighbouring rows, and equal
rows may differ in their last bits.

A block of the panels stays in L1 while the left rows stream past it, which is the reverse of the dense tile.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Pointer, Value, Variable, least, loop, select, spans, when
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.tiles import Tiles, multiply_add, panel_width
from caffelite.backends.cpu.target import LANES, LINE, PANEL, TARGET, TILE_ROWS, TILE_VECTORS

BLOCK_DEPTH = 64  # the bits of a word. The left operand must be contiguous within each block.
HEIGHT, WIDTH = TILE_ROWS // 2, 2 * PANEL
MOST_KEPT_ROWS = 66 * HEIGHT  # whose sums wait in scratch memory for the next block of depth
SUMS_SIZE = MOST_KEPT_ROWS * WIDTH
DELIVERED_ROWS = 4 * HEIGHT
LEAST_ROWS = 24  # to pay for bringing a block of the panels into L1
LEAST_COLUMNS = 128  # to pay for finding the zeros
SAMPLED_ROWS = 4

Panels = list[tuple[Pointer, Value]]  # each one's corner and pitch


class Operands(NamedTuple):
    """Where one block of depth lies. This exists only while a kernel is being emitted."""

    row: Callable[[Value], Pointer]  # of the left operand, by its index
    panels: Panels
    depth: Value
    fetch: Callable[[Value, Value], None]  # prefetches a share of the next block, given its index and the count
    paired: bool = False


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


def _tile(rows: list[Pointer], marks: list[Value], panels: Panels, c: Pointer, is_first: Value, paired: bool) -> None:
    cells = [[c + (m * WIDTH + n * LANES) for n in range(len(panels) * TILE_VECTORS)] for m in range(HEIGHT)]
    sums = [[Variable(dsl.zeros()) for _ in line] for line in cells]
    pairs = [pair for lines in zip(cells, sums) for pair in zip(*lines)]
    with when(is_first.equals(0)):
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
                    multiply_add(left, right, sums[m][n], paired)
    for cell, total in pairs:
        cell.store(total.value)


def multiply_block(operands: Operands, block: Block, epilogue: Epilogue, is_first: Value, is_last: Value) -> None:
    """Add one block of depth to the sums, which `block` places in the result. The last one delivers them."""
    tiles = (block.rows + (HEIGHT - 1)) // HEIGHT

    def rows_from(first: Value) -> list[Pointer]:
        return [operands.row(least(first + m, block.rows - 1)) for m in range(HEIGHT)]

    # A tile's marks are found one tile early, so that its branches need not wait for memory.
    upcoming = [Variable(dsl.nonzero_bits(row, operands.depth)) for row in rows_from(dsl.constant(0))]
    for batch, count in spans(block.rows, DELIVERED_ROWS):
        sums = block.source + select(is_first & is_last, 0, batch * WIDTH)
        for first in loop(batch, batch + count, HEIGHT):
            marks = [select(first + m < block.rows, each.value, 0) for m, each in enumerate(upcoming)]
            for each, row in zip(upcoming, rows_from(first + HEIGHT)):
                each.value = dsl.nonzero_bits(row, operands.depth)
            operands.fetch(first // HEIGHT, tiles)
            with when(is_last):
                epilogue.prefetch(block.row + first, HEIGHT, block.column, block.columns)
            for has_both in dsl.either(block.columns > PANEL):
                panels, c = operands.panels[: 1 + has_both], sums + (first - batch) * WIDTH
                _tile(rows_from(first), marks, panels, c, is_first, operands.paired)
        with when(is_last):
            epilogue.deliver(block._replace(row=block.row + batch, rows=count, source=sums))


def panels_at(b: Pointer, b_depth: Value, columns: Value, k: Any) -> Panels:
    """From step `k` on, of packed panels that have this many columns left."""
    pitches = [panel_width(columns - offset) for offset in (0, PANEL)]
    return [(b + i * PANEL * b_depth + k * pitch, pitch) for i, pitch in enumerate(pitches)]


def _operands(job: Tiles, top: Value, column: Value, k: Value, depth: Value) -> Operands:
    left = job.a + job.depth_offsets[k]
    panels = panels_at(job.b + column * job.b_depth, job.b_depth, job.columns - column, k)
    ahead = select(k + depth < job.depth, BLOCK_DEPTH * PANEL, WIDTH * job.b_depth - k * PANEL)
    ahead = select((panels[0][0] + ahead).address < job.upcoming.end.address, ahead, 0)

    def fetch(index: Value, count: Value) -> None:
        for line in loop(*dsl.share(BLOCK_DEPTH * PANEL // LINE, count, index)):
            for corner, _ in panels:
                (corner + ahead + line * LINE).prefetch()

    return Operands(lambda row: left + job.row_offsets[top + row], panels, depth, fetch)


@kernel(Tiles)
def multiply_sparse_tiles(job: Tiles, task: Value, scratch: Pointer, paired: bool) -> None:
    """Takes the whole depth, and `SUMS_SIZE` floats for the sums."""
    parts = (job.rows + (MOST_KEPT_ROWS - 1)) // MOST_KEPT_ROWS
    for part in loop(parts):
        top, end = dsl.share(job.rows, parts, part)
        for column, columns in spans(job.columns, WIDTH):
            block = Block(job.row + top, end - top, job.column + column, columns, job.slot, job.c, WIDTH)
            for k, depth in spans(job.depth, BLOCK_DEPTH):
                operands = _operands(job, top, column, k, depth)._replace(paired=paired)
                multiply_block(operands, block, job.epilogue, k.equals(0), (k + depth).equals(job.depth))
