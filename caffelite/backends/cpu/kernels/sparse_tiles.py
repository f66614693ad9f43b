"""A register tile that skips the zeros of its left operand, as a rectifier leaves them.

It takes the same operands as the dense tile, but has fewer rows and spans several panels. For 64 steps of depth, a word
marks where each row is not zero. Each set of rows then has a loop over the steps at which just those rows count, so a
row of the panels is loaded once for all that need it. So the order of a sum depends on the neighbouring rows, and equal
rows may differ in their last bits.

A block of the panels stays in L1 while the left rows stream past it, which is the reverse of the dense tile.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Pointer, Value, Variable, least, loop, select, spans, when
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.tiles import FRACTION_BITS, Tiles, multiply_add, panel_width
from caffelite.backends.cpu.target import LANES, LINE, PANEL, TARGET, TILE_ROWS, TILE_VECTORS

BLOCK_DEPTH = 64  # the bits of a word. The left operand must be contiguous within each block.
# A row that counts alone needs 8 sums to hide an instruction's latency, and 16 registers hold only one such row.
PANELS = 2 if TARGET.instructions.registers > 16 else TILE_ROWS
HEIGHT, WIDTH = TILE_ROWS // PANELS, PANELS * PANEL
MOST_KEPT_ROWS = 198  # whose sums wait in scratch memory for the next block of depth
SUMS_SIZE = MOST_KEPT_ROWS * WIDTH
DELIVERED_ROWS = 12
LEAST_ROWS = 24  # to pay for bringing a block of the panels into L1
LEAST_COLUMNS = max(64, 8 * LANES)  # to pay for finding the zeros
LEAST_WIDTH = 8 * LANES if HEIGHT == 1 else PANEL  # of a task, so that a tile has enough sums
SAMPLED_ROWS = 4


class Operands(NamedTuple):
    """Where one block of depth lies. This exists only while a kernel is being emitted."""

    row: Callable[[Value], Pointer]  # of the left operand, by its index
    b: Pointer  # packed panels, from the block's first column on
    b_depth: Value
    b_start: Value | int
    depth: Value
    fetch: Callable[[Value], None]  # prefetches a share of the next block, given the index of a tile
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
    is_large = (job.rows >= LEAST_ROWS) & (job.columns > LEAST_WIDTH - PANEL)
    return is_large & (count.value * 100 <= job.depth * (SAMPLED_ROWS * most_percent))


def column_spans(columns: Value) -> Iterator[tuple[Value, Value]]:
    """The start and length of nearly equal runs of whole panels, since a narrow rest would run slowly."""
    panels, parts = (columns + (PANEL - 1)) // PANEL, (columns + (WIDTH - 1)) // WIDTH
    for part in loop(parts):
        first, end = (index * PANEL for index in dsl.share(panels, parts, part))
        yield first, least(end, columns) - first


def _tile(operands: Operands, rows: list[Pointer], marks: list[Value], c: Block, count: int, is_first: Value) -> None:
    """`count` panels cover the columns of `c`, and only the last may be narrow."""
    pitches = [PANEL] * (count - 1) + [panel_width(c.columns - (count - 1) * PANEL)]
    corners = [operands.b + i * PANEL * operands.b_depth + operands.b_start * pitch for i, pitch in enumerate(pitches)]
    cells = [[c.source + m * c.source_pitch + n * LANES for n in range(count * TILE_VECTORS)] for m in range(HEIGHT)]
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
                panel, vector = divmod(n, TILE_VECTORS)
                right = (corners[panel] + k * pitches[panel] + vector * LANES).load()
                for m, left in zip(own, lefts):
                    multiply_add(left, right, sums[m][n], operands.paired)
    for cell, total in pairs:
        cell.store(total.value)


def multiply_block(operands: Operands, block: Block, epilogue: Epilogue, is_first: Value, is_last: Value) -> None:
    """Add one block of depth to the sums, which `block` places in the result. The last one delivers them."""
    panels = (block.columns + (PANEL - 1)) // PANEL

    def rows_from(first: Value) -> list[Pointer]:
        return [operands.row(least(first + m, block.rows - 1)) for m in range(HEIGHT)]

    def mark(first: Value) -> None:
        for m, row in enumerate(rows_from(first)):
            marks[first + m] = dsl.nonzero_bits(row, operands.depth)

    # A tile's marks are found one tile early, so that its branches need not wait for memory. If they were kept in
    # variables, LLVM would move that work down to their use.
    marks = dsl.local_array(MOST_KEPT_ROWS + 2 * HEIGHT, dsl.I64)
    mark(dsl.constant(0))
    for batch, count in spans(block.rows, DELIVERED_ROWS):
        sums = block.source + select(is_first & is_last, 0, batch * block.source_pitch)
        for spanned in range(1, PANELS + 1):
            for first in loop(batch, select(panels.equals(spanned), batch + count, 0), HEIGHT):
                own = [select(first + m < block.rows, marks[first + m], 0) for m in range(HEIGHT)]
                mark(first + HEIGHT)
                operands.fetch(first // HEIGHT)
                with when(is_last):
                    epilogue.prefetch(block.row + first, HEIGHT, block.column, block.columns)
                c = block._replace(source=sums + (first - batch) * block.source_pitch)
                _tile(operands, rows_from(first), own, c, spanned, is_first)
        with when(is_last):
            epilogue.deliver(block._replace(row=block.row + batch, rows=count, source=sums))


def shares(total: Value | int, rows: Value) -> Callable[[Value], Iterator[Value]]:
    """Spreads a loop up to `total` over the tiles of these rows, given each tile's index."""
    tiles = (rows + (HEIGHT - 1)) // HEIGHT
    rate = ((dsl.constant(0) + total << FRACTION_BITS) + tiles - 1) // tiles
    return lambda tile: loop(tile * rate >> FRACTION_BITS, least((tile + 1) * rate >> FRACTION_BITS, total))


def _operands(job: Tiles, block: Block, k: Value, depth: Value) -> Operands:
    top, column = block.row - job.row, block.column - job.column
    left, b = job.a + job.depth_offsets[k], job.b + column * job.b_depth
    ahead = select(k + depth < job.depth, (k + depth) * PANEL, block.columns * job.b_depth)
    ahead = select((b + ahead).address < job.upcoming.end.address, ahead, 0)
    lines = shares(BLOCK_DEPTH * PANEL // LINE, block.rows)

    def fetch(tile: Value) -> None:
        for line in lines(tile):
            for panel in range(PANELS):
                (b + ahead + least(panel * PANEL, block.columns - 1 & -PANEL) * job.b_depth + line * LINE).prefetch()

    return Operands(lambda row: left + job.row_offsets[top + row], b, job.b_depth, k, depth, fetch)


@kernel(Tiles)
def multiply_sparse_tiles(job: Tiles, task: Value, scratch: Pointer, paired: bool) -> None:
    """Takes the whole depth, and `SUMS_SIZE` floats for the sums."""
    parts = (job.rows + (MOST_KEPT_ROWS - 1)) // MOST_KEPT_ROWS
    for part in loop(parts):
        top, end = dsl.share(job.rows, parts, part)
        for column, columns in column_spans(job.columns):
            block = Block(job.row + top, end - top, job.column + column, columns, job.slot, job.c, WIDTH)
            for k, depth in spans(job.depth, BLOCK_DEPTH):
                operands = _operands(job, block, k, depth)._replace(paired=paired)
                multiply_block(operands, block, job.epilogue, k.equals(0), (k + depth).equals(job.depth))
