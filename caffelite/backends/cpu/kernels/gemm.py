"""Dense products whose right operand is packed beforehand: cuts them into tasks and cache blocks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Ints, Pointer, Value, Variable, least, select, spans, when
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels import sparse_tiles
from caffelite.backends.cpu.kernels.epilogue import Epilogue
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.tiles import DELIVERED_FLOATS, Packing, Tiles, Upcoming, multiply_tiles, pack_panels
from caffelite.backends.cpu.schedule.balance import balanced
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LANES, LEVEL2, LINE, PANEL, TILE_ROWS, even_size, staggered, task_count
from caffelite.blob import Shape
from caffelite.ir.sizes import ceil_div, deferred, most, rank, round_up
from caffelite.ir.tensor import Tensor
from caffelite.support import cores

PANELS_IN_CACHE = LEVEL2 // 4  # floats; as much again is being fetched
LEAST_COLUMNS = 128  # that share one read of the left operand
MOST_COLUMNS = 8192  # a shallow product waits for its result's memory, which likes long stretches
LEAST_ROWS = 48  # that share one read of the panels
MOST_KEPT_ROWS = 264  # whose sums wait in scratch memory for the next block of depth


class Blocking(NamedTuple):
    """A task computes one block of columns for one part of the rows, a block of depth at a time."""

    groups: Int
    rows: Int
    depth: Int
    columns: Int
    row_parts: Int
    depth_parts: Int  # each gives `rows` rows of the result, to be added later
    block_columns: Int
    block_depth: Int
    c_pitch: Int

    @property
    def tasks(self) -> int:
        return self.depth_parts * self.row_parts * self.groups * ceil_div(self.columns, self.block_columns)

    def sums_size(self, kept_rows: int) -> int:
        return (kept_rows + TILE_ROWS) * self.c_pitch + DELIVERED_FLOATS

    def task(self, index: Value) -> Task:
        rest, column_block = divmod(index, (self.columns + self.block_columns - 1) // self.block_columns)
        rest, group = divmod(rest, self.groups)
        depth_part, row_part = divmod(rest, self.row_parts)
        (row, row_end), column = dsl.share(self.rows, self.row_parts, row_part), column_block * self.block_columns
        columns = least(self.columns - column, self.block_columns)
        depths = dsl.share(self.depth, self.depth_parts, depth_part)
        return Task(self, group, row_part, depth_part, row, row_end - row, column, columns, *depths)


class Task(NamedTuple):
    blocking: Blocking
    group: Value
    row_part: Value
    depth_part: Value
    row: Value
    rows: Value
    column: Value
    columns: Value
    first_k: Value
    end_k: Value

    def tiles(self, k: Value, depth: Value, sums: Pointer, epilogue: Epilogue, **operands: Any) -> Tiles:
        """The arguments of `multiply_tiles` for one block of depth. The last block delivers."""
        is_last, blocking = (k + depth).equals(self.end_k), self.blocking
        function, streams = (select(is_last, field, 0) for field in (epilogue.function, epilogue.stream_count))
        return Tiles(
            rows=self.rows,
            depth=depth,
            columns=self.columns,
            c=sums,
            c_pitch=blocking.c_pitch,
            accumulate=k - self.first_k,
            epilogue=epilogue._replace(function=function, stream_count=streams),
            row=self.depth_part * blocking.rows + self.row,
            column=self.group * blocking.columns + self.column,
            slot=self.row_part,
            **operands,
        )


class Product(NamedTuple):
    a: Floats
    a_group: Int
    row_offsets: Ints
    depth_offsets: Ints
    panels: Floats
    panels_group: Int
    blocking: Blocking
    fetches_left: Int
    multiply: Int
    multiply_sparse: Int  # or 0. Each task takes it if its own rows have enough zeros.
    epilogue: Epilogue


def _tiles(job: Product, task: Task, k: Value, depth: Value, scratch: Pointer) -> Tiles:
    blocking = job.blocking
    next_column = select(task.column + task.columns < blocking.columns, blocking.block_columns, -task.column)
    next_task = next_column * blocking.depth - (k - task.first_k) * PANEL
    distance = select((k + depth).equals(task.end_k), next_task, depth * PANEL)
    return task.tiles(
        k,
        depth,
        scratch,
        job.epilogue,
        a=job.a + task.group * job.a_group,
        row_offsets=job.row_offsets + task.row,
        depth_offsets=job.depth_offsets + k,
        b=job.panels + task.group * job.panels_group + task.column * blocking.depth,
        b_depth=blocking.depth,
        b_start=k,
        upcoming=Upcoming(distance, job.panels + blocking.groups * job.panels_group, left=job.fetches_left),
    )


@kernel(Product)
def multiply_blocks(job: Product, index: Value, scratch: Pointer) -> None:
    task, skips_zeros = job.blocking.task(index), Variable(0)
    with when(job.multiply_sparse.differs(0)):
        whole = _tiles(job, task, task.first_k, task.end_k - task.first_k, scratch)
        with when(sparse_tiles.has_enough_zeros(whole)):
            dsl.call(job.multiply_sparse, dsl.write_record(whole))
            skips_zeros.value = 1
    with when(skips_zeros.value.equals(0)):
        for k, depth in spans(task.end_k, job.blocking.block_depth, task.first_k):
            dsl.call(job.multiply, dsl.write_record(_tiles(job, task, k, depth, scratch)))


def product_cycles(groups: int, rows: int, depth: int, columns: int) -> float:
    return groups * rows * (depth + 8) * max(ceil_div(columns, LANES), 1.7) / 2


@deferred
def _packing_parts(groups: int, depth: int, columns: int, column_stride: int) -> tuple[int, int]:
    """Into how many parts to cut the columns and the depth."""
    parts = ceil_div(task_count(groups * depth * round_up(columns, LANES)), groups)
    column_parts = 1 if column_stride == 1 else min(parts, ceil_div(columns, PANEL))
    return column_parts, ceil_div(parts, column_parts)


def _packed(plan: KernelPlan, b: Matrices, pairs_up: bool) -> Tensor:
    groups, source_depth, columns = b.shape
    depth = ceil_div(source_depth, 1 + pairs_up)

    def build(plan: KernelPlan) -> Tensor:
        panels, source = Tensor.empty((groups, depth * round_up(columns, LANES))), b.source()
        parts = _packing_parts(groups, depth, columns, source.column_stride)
        job = Packing(source, source_depth, columns, panels, depth, b.view.strides[0], panels.strides[0], *parts)
        call = Call(pack_panels.address(PANEL, pairs_up), job, groups * math.prod(parts))
        plan.native(lambda _: [call], [b.view], [panels])
        return panels

    return plan.derived(("panels", b.split, pairs_up), b.view, build)


@deferred
def depth_parts(groups: int, rows: int, depth: int, columns: int, independent_tasks: int) -> int:
    """Into how many parts to cut a long sum whose result is too small to occupy the threads."""
    wanted = min(task_count(product_cycles(groups, rows, depth, columns)), 2 * cores.threads)
    return max(1, min(ceil_div(wanted, independent_tasks), depth // 128))


@deferred
def _cut(groups: int, rows: int, depth: int, columns: int, parts: int, skips_zeros: bool) -> tuple[int, ...]:
    """The fields of the product's `Blocking` from `row_parts` on, its tasks, and a task's scratch memory."""
    part_depth = ceil_div(depth, parts)
    tasks = task_count(product_cycles(groups, rows, depth, columns))
    wanted = ceil_div(tasks, groups * parts)
    width = even_size(columns, min(MOST_COLUMNS, max(LEAST_COLUMNS, PANELS_IN_CACHE // part_depth)), PANEL)
    most_row_parts = max(1, rows // LEAST_ROWS)
    if skips_zeros and sparse_tiles.LEAST_WIDTH > PANEL:  # fewer tasks, rather than ones too narrow for that tile
        waves = most_row_parts * (columns // sparse_tiles.LEAST_WIDTH) // cores.threads
        wanted = min(wanted, max(1, waves) * cores.threads)
    if most_row_parts * ceil_div(columns, width) < wanted:
        width = even_size(columns, max(columns * most_row_parts // wanted, 2 * LINE), PANEL)
    block_depth = even_size(part_depth, PANELS_IN_CACHE // min(width, round_up(columns, LANES)))
    row_parts = min(ceil_div(wanted, ceil_div(columns, width)), ceil_div(rows, 2 * TILE_ROWS))
    if block_depth < part_depth:
        row_parts = max(row_parts, ceil_div(rows, MOST_KEPT_ROWS))
    cut = (row_parts, ceil_div(columns, width))
    row_parts, column_parts = balanced(cut, (rows, columns), groups * parts, min(tasks, cores.threads))
    width = round_up(ceil_div(columns, column_parts), PANEL)
    blocking = Blocking(groups, rows, depth, columns, row_parts, parts, width, block_depth, staggered(width))
    kept_rows = ceil_div(rows, row_parts) if block_depth < part_depth else 0
    return *blocking[4:], blocking.tasks, blocking.sums_size(kept_rows)


def multiply(
    plan: KernelPlan, a: Matrices, b: Matrices, result: Tensor, axes: Shape, parts: int = 1, skips_zeros: bool = False
) -> None:
    """`result` = a b, with the groups side by side along the result's column `axes`.

    With several `parts`, the depth is cut into that many, and their products lie one below another.
    `skips_zeros` allows the sparse tile, which must suit the operands. If `a` is paired, `b` is packed in pairs.
    """
    size, panels = (*a.shape, b.shape[2]), _packed(plan, b, a.paired and not b.paired)

    def lower(fused: FusedPointwise) -> list[Call]:
        *cut, tasks, scratch = _cut(*size, parts, skips_zeros)
        blocking, view = Blocking(*size, *cut), a.view
        left = view, view.strides[0], a.row_offsets(), a.column_offsets()
        fetches_left = int(view.is_innermost(-1) and rank(view.shape[-1]) >= LINE)  # in whole lines
        right, epilogue = (panels, panels.strides[0]), fused.epilogue(blocking.row_parts)
        sparse = sparse_tiles.multiply_sparse_tiles.address(a.paired) if skips_zeros else 0
        job = Product(*left, *right, blocking, fetches_left, multiply_tiles.address(False, a.paired), sparse, epilogue)
        return [Call(multiply_blocks.address(), job, tasks, most(scratch, skips_zeros * sparse_tiles.SUMS_SIZE))]

    plan.native(lower, [a.view, panels], [result], axes)
