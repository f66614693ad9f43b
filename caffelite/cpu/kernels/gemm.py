"""Dense products: cuts them into tasks and cache blocks around the register tile."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.cpu import dsl, target
from caffelite.cpu.dsl import Floats, Int, Ints, Pointer, Value, Variable, least, loop, select, spans
from caffelite.cpu.jit import kernel
from caffelite.cpu.kernels.pointwise import Block, Epilogue, Outlet
from caffelite.cpu.kernels.tiles import Packing, Source, Tiles, multiply_tiles, pack_panels
from caffelite.cpu.ops import Call
from caffelite.cpu.plan import Plan
from caffelite.cpu.target import LANES, LEVEL2, LINE, PANEL, TILE_ROWS, ceil_div, round_up, staggered, task_count
from caffelite.cpu.tensor import Tensor

PANELS_IN_CACHE = LEVEL2 // 4  # floats; as much again is being fetched
LEAST_COLUMNS = 128  # that share one read of the left operand
LEAST_ROWS = 48  # that share one read of the panels
MOST_KEPT_ROWS = 264  # whose sums wait in scratch memory for the next block of depth
TRANSPOSED_COLUMNS = 256


@lru_cache(maxsize=128)
def offsets(sizes: Shape, strides: Shape) -> Array:
    """The offset of each element of a strided view, in order."""
    table = np.zeros(1, np.int64)
    for size, stride in zip(sizes, strides):
        table = (table[:, None] + np.arange(size, dtype=np.int64) * stride).ravel()
    return table


class Matrices(NamedTuple):
    """One matrix for each group. Axis 0 of the view is the group, axes up to `split` the rows, the rest the columns."""

    view: Tensor
    split: int = 2

    @staticmethod
    def single(matrix: Tensor) -> Matrices:
        return Matrices(matrix.along(1, 3))

    @property
    def shape(self) -> tuple[int, int, int]:
        shape = self.view.shape
        return shape[0], math.prod(shape[1 : self.split]), math.prod(shape[self.split :])

    @property
    def T(self) -> Matrices:
        axes = self.view.ndim
        return Matrices(self.view.transpose(0, *range(self.split, axes), *range(1, self.split)), axes + 1 - self.split)

    def row_offsets(self) -> Array:
        return offsets(self.view.shape[1 : self.split], self.view.strides[1 : self.split])

    def column_offsets(self) -> Array:
        return offsets(self.view.shape[self.split :], self.view.strides[self.split :])

    def source(self) -> Source:
        column_stride = self.view.stride_over(range(self.split, self.view.ndim))
        assert column_stride is not None
        return Source(
            self.view, self.row_offsets(), column_stride, int(self.view.stride_over(range(1, self.split)) == 1)
        )


class Product(NamedTuple):
    a: Floats
    a_group: Int
    row_offsets: Ints
    depth_offsets: Ints
    b: Source
    b_group: Int
    pack: Int  # the packing kernel, or 0 if `b` holds panels already
    multiply: Int
    groups: Int
    rows: Int
    depth: Int
    columns: Int
    row_parts: Int
    depth_parts: Int  # each gives `rows` rows of the result, to be added later
    block_columns: Int
    block_depth: Int
    c_pitch: Int
    panels_start: Int  # in scratch memory, after the sums
    epilogue: Epilogue


@kernel(Product)
def multiply_blocks(job: Product, task: Value, scratch: Pointer) -> None:
    rest, column_block = divmod(task, (job.columns + job.block_columns - 1) // job.block_columns)
    rest, group = divmod(rest, job.groups)
    depth_part, row_part = divmod(rest, job.row_parts)
    row, row_end = dsl.share(job.rows, job.row_parts, row_part)
    first_k, end_k = dsl.share(job.depth, job.depth_parts, depth_part)
    column = column_block * job.block_columns
    columns = least(job.columns - column, job.block_columns)
    b, packs, panels = job.b.values + group * job.b_group, job.pack.differs(0), scratch + job.panels_start
    for k, depth in spans(end_k, job.block_depth, first_k):
        with dsl.when(packs):
            source = job.b._replace(values=b + column * job.b.column_stride, depth_offsets=job.b.depth_offsets + k)
            dsl.call(job.pack, dsl.write_record(Packing(source, depth, columns, panels, 0, 0, 1, 1)), 0)
        is_last = (k + depth).equals(end_k)
        following = select(is_last, job.block_columns * job.depth - k * PANEL, depth * PANEL)
        epilogue = job.epilogue._replace(
            function=select(is_last, job.epilogue.function, 0),
            stream_count=select(is_last, job.epilogue.stream_count, 0),
        )
        tiles = Tiles(
            a=job.a + group * job.a_group,
            row_offsets=job.row_offsets + row,
            rows=row_end - row,
            depth_offsets=job.depth_offsets + k,
            depth=depth,
            b=select(packs, panels, b + column * job.depth),
            b_depth=select(packs, depth, job.depth),
            b_start=select(packs, 0, k),
            b_next=select(packs, 0, following),
            columns=columns,
            c=scratch,
            c_pitch=job.c_pitch,
            accumulate=k - first_k,
            epilogue=epilogue,
            row=depth_part * job.rows + row,
            column=group * job.columns + column,
            slot=row_part,
        )
        dsl.call(job.multiply, dsl.write_record(tiles))


def even_size(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest equal pieces of about `most` at most, in whole units."""
    return round_up(ceil_div(total, ceil_div(total, max(most, unit))), unit)


def product_cycles(groups: int, rows: int, depth: int, columns: int) -> float:
    return groups * rows * (depth + 8) * max(ceil_div(columns, LANES), 1.7) / 2


def packed(plan: Plan, b: Matrices) -> Tensor:
    groups, depth, columns = b.shape

    def build(plan: Plan) -> Tensor:
        panels = Tensor.empty((groups, depth * round_up(columns, LANES)))

        def lower(outlet: Outlet) -> list[Call]:
            parts, source = ceil_div(task_count(panels.size), groups), b.source()
            column_parts = 1 if source.column_stride == 1 else min(parts, ceil_div(columns, PANEL))
            depth_parts = ceil_div(parts, column_parts)
            job = Packing(
                source, depth, columns, panels, b.view.strides[0], panels.strides[0], column_parts, depth_parts
            )
            return [Call(pack_panels.address(PANEL), job, groups * column_parts * depth_parts)]

        plan.native(lower, [b.view], [panels])
        return panels

    return plan.derived(("panels", b.split), [b.view], build)


def multiply(
    plan: Plan, a: Matrices, b: Matrices, result: Tensor, axes: Shape, streamed: bool = False, parts: int = 1
) -> None:
    """`result` = a b, with the groups side by side along the result's column `axes`.

    A `streamed` right operand is packed block by block as it is used, which suits one that few rows read.
    """
    (groups, rows, depth), columns = a.shape, b.shape[2]
    right = b.view if streamed else packed(plan, b)

    def lower(outlet: Outlet) -> list[Call]:
        part_depth = ceil_div(depth, parts)
        wanted = ceil_div(task_count(product_cycles(groups, rows, depth, columns)), groups * parts)
        width = even_size(columns, min(512, max(LEAST_COLUMNS, PANELS_IN_CACHE // part_depth)), PANEL)
        most_row_parts = max(1, rows // (MOST_KEPT_ROWS // 2 if streamed else LEAST_ROWS))
        if most_row_parts * ceil_div(columns, width) < wanted:
            width = even_size(columns, max(columns * most_row_parts // wanted, 2 * LINE), PANEL)
        block_depth = even_size(part_depth, PANELS_IN_CACHE // min(width, round_up(columns, LANES)))
        row_parts = min(ceil_div(wanted, ceil_div(columns, width)), ceil_div(rows, 2 * TILE_ROWS))
        kept_rows = 0
        if block_depth < part_depth:
            row_parts = max(row_parts, ceil_div(rows, MOST_KEPT_ROWS * (2 if streamed else 1)))
            kept_rows = ceil_div(rows, row_parts)
        c_pitch = staggered(width)
        panels_start = (kept_rows + TILE_ROWS) * c_pitch
        job = Product(
            a=a.view,
            a_group=a.view.strides[0],
            row_offsets=a.row_offsets(),
            depth_offsets=a.column_offsets(),
            b=b.source() if streamed else Source(right, 0, 0, 0),
            b_group=right.strides[0],
            pack=pack_panels.address(PANEL) if streamed else 0,
            multiply=multiply_tiles.address(),
            groups=groups,
            rows=rows,
            depth=depth,
            columns=columns,
            row_parts=row_parts,
            depth_parts=parts,
            block_columns=width,
            block_depth=block_depth,
            c_pitch=c_pitch,
            panels_start=panels_start,
            epilogue=outlet.epilogue(row_parts),
        )
        tasks = parts * row_parts * groups * ceil_div(columns, width)
        return [Call(multiply_blocks.address(), job, tasks, panels_start + streamed * block_depth * width)]

    plan.native(lower, [a.view, right], [result], axes)


def depth_parts(cycles: float, independent_tasks: int, depth: int) -> int:
    """Into how many parts to cut a long sum whose result is too small to occupy the threads."""
    wanted = min(task_count(cycles), 2 * target.threads)
    return max(1, min(ceil_div(wanted, independent_tasks), depth // 128))


def multiply_transposed(plan: Plan, a: Matrices, b: Matrices, streamed: bool) -> Tensor:
    """Partial sums [parts, rows, groups * columns] of a b, for `add_transposed`."""
    (groups, rows, depth), columns = a.shape, b.shape[2]
    blocks = groups * ceil_div(rows, MOST_KEPT_ROWS) * ceil_div(columns, LEAST_COLUMNS)
    parts = depth_parts(product_cycles(groups, rows, depth, columns), blocks, depth)
    partials = Tensor.empty((parts, rows, groups * columns))
    multiply(plan, a, b, partials, (2,), streamed, parts)
    return partials


class Transposition(NamedTuple):
    source: Floats
    column_offsets: Ints
    parts: Int
    part_pitch: Int
    rows: Int
    columns: Int
    units: Int
    tasks: Int
    epilogue: Epilogue


@kernel(Transposition)
def transpose_sums(job: Transposition, task: Value, scratch: Pointer) -> None:
    """result[m, n] = the sum over parts of source[column_offsets[n] + m], a cache line of rows at a time."""
    pitch, strips = staggered(TRANSPOSED_COLUMNS), (job.rows + (LINE - 1)) // LINE
    for unit in loop(*dsl.share(job.units, job.tasks, task)):
        chunk, strip = divmod(unit, strips)
        row, first = strip * LINE, chunk * TRANSPOSED_COLUMNS
        rows, columns = least(job.rows - row, LINE), least(job.columns - first, TRANSPOSED_COLUMNS)
        for column in loop(0, columns, LANES):
            job.epilogue.prefetch(row, rows, first + column, 1)
            starts = [job.column_offsets[first + least(column + lane, columns - 1)] for lane in range(LANES)]
            for m in loop(0, rows, LANES):
                totals = [Variable(dsl.zeros()) for _ in starts]
                for part in loop(job.parts):
                    for total, start in zip(totals, starts):
                        total.value += (job.source + part * job.part_pitch + row + m + start).load()
                for i, vector in enumerate(dsl.transposed([total.value for total in totals])):
                    (scratch + (m + i) * pitch + column).store(vector)
        job.epilogue.deliver(Block(row, rows, first, columns, task, scratch, pitch))


def add_transposed(plan: Plan, partials: Tensor, result: Tensor) -> Tensor:
    """`result` = the sum of `partials` over axis 0. The other axes match, and the first of them is contiguous."""

    def lower(outlet: Outlet) -> list[Call]:
        rows, table = result.shape[0], offsets(partials.shape[2:], partials.strides[2:])
        units = ceil_div(rows, LINE) * ceil_div(len(table), TRANSPOSED_COLUMNS)
        tasks = min(units, task_count(partials.size / 2 + result.size))
        parts, part_pitch = partials.shape[0], partials.strides[0]
        job = Transposition(partials, table, parts, part_pitch, rows, len(table), units, tasks, outlet.epilogue(tasks))
        return [Call(transpose_sums.address(), job, tasks, LINE * staggered(TRANSPOSED_COLUMNS))]

    plan.native(lower, [partials], [result], tuple(range(1, result.ndim)))
    return result
