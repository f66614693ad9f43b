"""The register tile that every dense product runs on, and the packing of its right operand.

Left:  a[row_offsets[m] + depth_offsets[k]], read where it lies. The two tables describe a matrix, its transpose, or the
       windows of a convolution in any number of dimensions, so nothing is unfolded.
Right: panels of up to PANEL columns, each [depth][columns rounded up to whole vectors].
Sums:  rows of `c_pitch` floats in scratch memory with room for whole tiles, so the tile needs no masks.

With `paired`, each step of the depth is a pair of bfloat16 in place of a float, and nothing else changes.

A tile of left rows stays in L1 while the panels stream past it from L2.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

from caffelite.backends.cpu.compiler import bf16, dsl
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Ints, Pointer, Value, Variable, least, loop, spans, when
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.target import LANES, LINE, PANEL, TARGET, TILE_ROWS, TILE_VECTORS

HEIGHTS = (TILE_ROWS, TILE_ROWS - 1, TILE_ROWS - 2)  # together they cover any 8 or more rows with no waste
FRACTION_BITS = 16
DELIVERED_FLOATS = 1024  # narrow rows of tiles wait for each other, to share the cost of a call
FETCHING_TILES = 4 * PANEL // LINE  # the last rows of tiles fetch the next panels, at a pace that memory can follow


class Upcoming(NamedTuple):
    """What the next call will read, to fetch meanwhile: panels at this distance from ours, or a list of addresses."""

    distance: Int = 0
    end: Floats = 0  # of all panels; fetching beyond it would walk the page tables each time
    addresses: Ints = 0
    count: Int = 0
    left: Int = 0  # whether to fetch each next tile of left rows too


class Tiles(NamedTuple):
    """c = a b, for `rows` x `depth` of the left operand and `depth` x `columns` of the right."""

    a: Floats
    row_offsets: Ints
    rows: Int
    depth_offsets: Ints
    depth: Int
    b: Floats
    b_depth: Int  # of the whole panels, of which this call reads `depth` rows from `b_start`
    columns: Int
    c: Floats
    c_pitch: Int
    accumulate: Int  # above 0, the product is added to what `c` holds
    b_start: Int = 0
    upcoming: Upcoming = Upcoming()
    epilogue: Epilogue = Epilogue(0, 0, 0, 0)  # if it has a function, each finished row of tiles goes there
    row: Int = 0  # where `c` lies in the whole result, for the epilogue
    column: Int = 0
    slot: Int = 0  # see `Block`


def panel_width(columns: Value, panel: int = PANEL) -> Value:
    """Of the first panel, for this many remaining columns."""
    return least((columns + (LANES - 1)) & -LANES, panel)


def packed_at(panels: Pointer, depth: Any, columns: Any, k: Any, column: Value, panel: int = PANEL) -> Pointer:
    first = column - column % panel
    return panels + (first * depth + k * panel_width(columns - first, panel) + column - first)


class _Fetching(NamedTuple):
    """A tile's share of what is upcoming: a first position, and how far each step advances, both in fixed point."""

    listed: bool
    start: Value
    rate: Value


def multiply_add(left: Value, right: Value, total: Variable, paired: bool) -> None:
    total.value = dsl.settled((bf16.dot if paired else dsl.fma)(left, right, total.value))


def _tile(
    job: Tiles, rows: list[Pointer], panel: Pointer, c: Pointer, vectors: int, fetching: _Fetching, paired: bool
) -> None:
    width = vectors * LANES
    cells = [[c + m * job.c_pitch + n * LANES for n in range(vectors)] for m in range(len(rows))]
    # A tile of one vector has too few sums to hide an instruction's latency, so odd steps have a second set.
    # With 16 registers, LLVM would lose more by moving them about.
    has_second = vectors == 1 and TARGET.instructions.registers > 16
    sets = [[[Variable(dsl.zeros()) for _ in line] for line in cells] for _ in range(1 + has_second)]
    b, done = panel + job.b_start * width, Variable(0)

    def steps(unroll: int, end: Value) -> Iterator[None]:
        for first in loop(done.value, end - (unroll - 1), unroll):
            yield
            for k, sums in zip((first + i for i in range(unroll)), itertools.cycle(sets)):
                right, offset = [(b + k * width + n * LANES).load() for n in range(vectors)], job.depth_offsets[k]
                for row, line in zip(rows, sums):
                    left = row[offset]
                    for vector, total in zip(right, line):
                        multiply_add(left, vector, total, paired)
            done.value = first + unroll

    if fetching.listed:
        position, unroll = Variable(fetching.start), max(1, 8 // vectors)
        for _ in steps(unroll, job.depth):
            job.upcoming.addresses[position.value >> FRACTION_BITS].pointer().prefetch()
            position.value += fetching.rate * unroll
    else:
        position = Variable(job.upcoming.distance + (fetching.start * width >> FRACTION_BITS))
        advance = (fetching.rate * width + ((1 << FRACTION_BITS) - 1)) >> FRACTION_BITS
        fetches = (fetching.start >= 0) & ((b + job.upcoming.distance).address < job.upcoming.end.address)
        for _ in steps(1, dsl.select(fetches & job.upcoming.distance.differs(0), job.depth, 0)):
            (b + position.value).prefetch()
            position.value += advance
        list(steps(2, job.depth))
    list(steps(1, job.depth))
    for adding in dsl.either(job.accumulate > 0):
        for line, *totals in zip(cells, *sets):
            for cell, *parts in zip(line, *totals):
                cell.store(reduce(operator.add, [part.value for part in parts] + ([cell.load()] if adding else [])))


@kernel(Tiles)
def multiply_tiles(job: Tiles, task: Value, scratch: Pointer, listed: bool, paired: bool) -> None:
    count, panels = (job.rows + (TILE_ROWS - 1)) // TILE_ROWS, (job.columns + (PANEL - 1)) // PANEL
    delivers = job.epilogue.function.differs(0)
    reuses = delivers & job.accumulate.equals(0)  # delivered rows make room for the next
    fetchers = least(count, FETCHING_TILES)
    if listed:
        rate = (job.upcoming.count << FRACTION_BITS) // (count * panels * job.depth)
    else:
        rate = dsl.constant(1 << FRACTION_BITS) // fetchers
    left_share = (job.depth // panels + (LINE - 1)) & -LINE
    (short, taller), waiting = divmod(job.rows, count), Variable(0)
    for index in loop(count):
        first = index * short + least(index, taller)
        height = dsl.select(index < taller, short + 1, short)
        rows = [job.a + job.row_offsets[first + least(height - 1, m)] for m in range(TILE_ROWS)]
        c = job.c + dsl.select(reuses, waiting.value, first) * job.c_pitch
        for column, columns in spans(job.columns, PANEL):
            panel = column // PANEL
            job.epilogue.prefetch(job.row + first, TILE_ROWS, job.column + column, columns)
            with when((job.upcoming.left > 0) & (first + height + TILE_ROWS <= job.rows)):
                for k in loop(panel * left_share, least((panel + 1) * left_share, job.depth), LINE):
                    for m in range(TILE_ROWS):
                        (job.a + job.row_offsets[first + height + m] + job.depth_offsets[k]).prefetch()
            turn = index * panels + panel if listed else index + fetchers - count
            fetching = _Fetching(listed, turn * job.depth * rate, rate)
            for tall, vectors in itertools.product(HEIGHTS, range(1, TILE_VECTORS + 1)):
                with when(dsl.most(height, HEIGHTS[-1]).equals(tall) & panel_width(columns).equals(vectors * LANES)):
                    _tile(job, rows[:tall], job.b + column * job.b_depth, c + column, vectors, fetching, paired)
        ready = waiting.value + height
        is_due = (ready * job.c_pitch >= DELIVERED_FLOATS) | (first + height).equals(job.rows)
        with when(delivers & is_due):
            row, sums = job.row + first - waiting.value, c + -waiting.value * job.c_pitch
            job.epilogue.deliver(Block(row, ready, job.column, job.columns, job.slot, sums, job.c_pitch))
        waiting.value = dsl.select(is_due, 0, ready)


class Source(NamedTuple):
    """A right operand where it lies: b[depth_offsets[k] + n * column_stride]."""

    values: Floats
    depth_offsets: Ints
    column_stride: Int
    depth_is_contiguous: Int

    def block(self, offset: Value, k: Value) -> Source:
        return self._replace(values=self.values + offset, depth_offsets=self.depth_offsets + k)


class Packing(NamedTuple):
    source: Source
    depth: Int  # of the source. The target has half as many steps if they are paired.
    columns: Int
    target: Floats
    target_depth: Int
    source_group: Int = 0
    target_group: Int = 0
    column_parts: Int = 1
    depth_parts: Int = 1


@kernel(Packing)
def pack_panels(job: Packing, task: Value, scratch: Pointer, panel: int, pairs_up: bool) -> None:
    rest, depth_part = divmod(task, job.depth_parts)
    group, column_part = divmod(rest, job.column_parts)
    source, target = job.source.values + group * job.source_group, job.target + group * job.target_group
    offsets, stride, per_step = job.source.depth_offsets, job.source.column_stride, 1 + pairs_up
    first_k, end_k = dsl.share((job.depth + pairs_up) // per_step, job.depth_parts, depth_part)
    first, end = (
        index * panel for index in dsl.share((job.columns + (panel - 1)) // panel, job.column_parts, column_part)
    )
    end = least(end, job.columns)

    def step(k: Value) -> Callable[[Callable[[Pointer], Value]], Value]:
        """Gives a vector of the target's step `k`, given how to load one from a row of the source."""
        row = source + offsets[k * per_step]
        if not pairs_up:
            return lambda load: load(row)
        second, exists = source + offsets[least(2 * k + 1, job.depth - 1)], 2 * k + 1 < job.depth
        return lambda load: bf16.pair(load(row), dsl.select(exists, load(second), 0.0))

    for copying in dsl.either(stride.equals(1)):
        if copying:
            whole = end - end % panel
            for k in loop(first_k, end_k):
                vector = step(k)
                for column in loop(first, whole, panel):
                    for i in range(0, panel, LANES):
                        (target + column * job.target_depth + k * panel + i).store(vector(_loader(column + i)))
                for column in loop(dsl.most(first, whole), end, LANES):
                    packed_at(target, job.target_depth, job.columns, k, column, panel).store(vector(_loader(column)))
            continue
        for column in loop(first, end, LANES):
            lanes = [least(column + lane, job.columns - 1) * stride for lane in range(LANES)]
            corner = packed_at(target, job.target_depth, job.columns, 0, column, panel)
            width = panel_width(job.columns - column + column % panel, panel)
            squares = (least(end_k, job.depth // per_step) - first_k) & -LANES
            squares_end = first_k + squares * job.source.depth_is_contiguous
            for k in loop(first_k, squares_end, LANES):
                starts = [source + offsets[k * per_step] + lane for lane in lanes]
                for i, turned in enumerate(
                    dsl.transposed([*map(bf16.load_pairs if pairs_up else Pointer.load, starts)])
                ):
                    (corner + (k + i) * width).store(turned)
            for k in loop(squares_end, end_k):
                (corner + k * width).store(step(k)(partial(Pointer.gather, offsets=lanes)))


def _loader(column: Value) -> Callable[[Pointer], Value]:
    return lambda row: (row + column).load()
