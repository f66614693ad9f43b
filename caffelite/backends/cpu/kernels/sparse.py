"""Products whose left operand is mostly zeros, as it is after ReLU and dropout.

The left operand is first compressed, one block of rows and depth at a time, into each row's end followed by pairs of a
value and its depth. A row then keeps WIDTH sums in registers, and reads only the rows of a panel in L1 that it needs.
"""

from __future__ import annotations

from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.bf16 import HalfPointer
from caffelite.backends.cpu.compiler.dsl import (
    F32,
    I32,
    I64,
    Floats,
    Int,
    Pointer,
    Value,
    Variable,
    least,
    loop,
    select,
    spans,
    when,
)
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.tiles import Packing, Source, pack_panels, panel_width
from caffelite.backends.cpu.schedule.calls import Call, Halves
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LANES, LINE, TARGET, even_size, task_count, tasks_for
from caffelite.ir.sizes import ceil_div, round_up
from caffelite.ir.tensor import Tensor

WIDTH = min(96, TARGET.instructions.registers * LANES * 3 // 4)
BLOCK_DEPTH = 64  # the panel stays in L1
MOST_BLOCK_ROWS = 128
DELIVERED_ROWS = 8
STREAMS = 4
MOST_SCANNED_COLUMNS = 2048


class Compressed(NamedTuple):
    blocks: Floats  # [block of rows][block of depth][block_size]
    block_size: Int
    rows: Int
    depth: Int
    block_rows: Int
    block_depth: Int
    depth_blocks: Int

    def block(self, row_block: Value, depth_block: Value) -> tuple[Pointer, Pointer]:
        """The rows' ends, and the pairs."""
        start = self.blocks + (row_block * self.depth_blocks + depth_block) * self.block_size
        return start.address.pointer(I32), start + self.block_rows


class Compression(NamedTuple):
    a: Floats
    pitch: Int
    target: Compressed
    units: Int
    tasks: Int


def _append_nonzero(pairs: Pointer, end: Variable, values: Pointer, count: Value) -> None:
    for first, length in spans(count, 64):
        for bit in dsl.set_bits(dsl.nonzero_bits(values + first, length)):
            k = first + bit
            pairs[end.value], pairs[end.value + 1] = values[k], k.convert("trunc", I32).convert("bitcast", F32)
            end.value += 2


def _pair(pairs: Pointer, position: Value) -> tuple[Value, Value]:
    return pairs[position], pairs[position + 1].convert("bitcast", I32).convert("zext", I64)


@kernel(Compression)
def compress_rows(job: Compression, task: Value, scratch: Pointer) -> None:
    left = job.target
    for unit in loop(*dsl.share(job.units, job.tasks, task)):
        row_block, depth_block = divmod(unit, left.depth_blocks)
        first_row, first_k = row_block * left.block_rows, depth_block * left.block_depth
        (ends, pairs), end = left.block(row_block, depth_block), Variable(0)
        for row in loop(least(left.rows - first_row, left.block_rows)):
            values = job.a + (first_row + row) * job.pitch + first_k
            _append_nonzero(pairs, end, values, least(left.depth - first_k, left.block_depth))
            ends[row] = end.value.convert("trunc", I32)


class SparseProduct(NamedTuple):
    a: Compressed
    b: Source
    columns: Int
    pack: Int
    units: Int  # of a block of rows and a panel
    tasks: Int
    epilogue: Epilogue


def _stretches(job: SparseProduct, k: Value, column: Value) -> tuple[Pointer, Value, Value]:
    """The first stretch of the right operand's block at this corner, the step to the next, and how many there are."""
    by_rows, rows = job.b.column_stride.equals(1), least(job.a.depth - k, job.a.block_depth)
    corner = job.b.values + column * job.b.column_stride + job.b.depth_offsets[k]
    count = select(column < job.columns, select(by_rows, rows, least(job.columns - column, WIDTH)), 0)
    return corner, select(by_rows, job.b.depth_offsets[1], job.b.column_stride), count


@kernel(SparseProduct)
def multiply_compressed(job: SparseProduct, task: Value, scratch: Pointer) -> None:
    left, panel, sums = job.a, scratch, scratch + (BLOCK_DEPTH + 1) * WIDTH
    kept_pitch = select(left.depth_blocks > 1, WIDTH, 0)
    for unit in loop(*dsl.share(job.units, job.tasks, task)):
        row_block, panel_index = divmod(unit, (job.columns + (WIDTH - 1)) // WIDTH)
        first_row, column = row_block * left.block_rows, panel_index * WIDTH
        rows, columns = least(left.rows - first_row, left.block_rows), least(job.columns - column, WIDTH)
        pitch = panel_width(columns, WIDTH)
        for k, depth in spans(left.depth, left.block_depth):
            source = job.b.block(column * job.b.column_stride, k)
            dsl.call(job.pack, dsl.write_record(Packing(source, depth, columns, panel, depth)))
            (ends, pairs), position = left.block(row_block, k // left.block_depth), Variable(0)
            is_last = (k + depth).equals(left.depth)
            upcoming, step, stretches = _stretches(
                job, select(is_last, 0, k + depth), select(is_last, column + WIDTH, column)
            )
            share = (stretches + rows - 1) // rows
            for first, count in spans(rows, DELIVERED_ROWS):
                wraps, cells = first + count >= rows, sums + first * kept_pitch
                ahead_row, ahead_column = (
                    first_row + select(wraps, 0, first + count),
                    select(wraps, column + WIDTH, column),
                )
                for row in loop(count):
                    for stretch in loop((first + row) * share, least((first + row + 1) * share, stretches)):
                        for offset in range(0, WIDTH, LINE):
                            (upcoming + stretch * step + offset).prefetch()
                    with when(is_last):
                        job.epilogue.prefetch(ahead_row + row, 1, ahead_column, WIDTH)
                    totals, cell = [Variable(dsl.zeros()) for _ in range(0, WIDTH, LANES)], cells + row * WIDTH
                    with when(k > 0):
                        for i, total in enumerate(totals):
                            total.value = (cell + i * LANES).load()
                    end = ends[first + row].convert("zext", I64)
                    for entry in loop(position.value, end, 2):
                        value, line = _pair(pairs, entry)
                        for i, total in enumerate(totals):
                            total.value = dsl.settled(
                                dsl.fma(value, (panel + line * pitch + i * LANES).load(), total.value)
                            )
                    position.value = end
                    for i, total in enumerate(totals):
                        (cell + i * LANES).store(total.value)
                with when(is_last):
                    job.epilogue.deliver(Block(first_row + first, count, column, columns, task, cells, WIDTH))


def multiply_sparse(plan: KernelPlan, a: Tensor, b: Tensor, result: Tensor) -> None:
    a, (rows, depth), columns = plan.contiguous(a), a.shape, b.shape[1]
    block_rows, block_depth = even_size(rows, MOST_BLOCK_ROWS), even_size(depth, BLOCK_DEPTH, LANES)
    row_blocks, depth_blocks = ceil_div(rows, block_rows), ceil_div(depth, block_depth)
    blocks = Tensor.empty((row_blocks * depth_blocks, round_up(block_rows * (1 + 2 * block_depth) + 2, LINE)))
    left = Compressed(blocks, blocks.shape[1], rows, depth, block_rows, block_depth, depth_blocks)

    def compress(fused: FusedPointwise) -> list[Call]:
        tasks = tasks_for(blocks.shape[0], 2 * a.size, 1)
        return [Call(compress_rows.address(), Compression(a, a.strides[0], left, blocks.shape[0], tasks), tasks)]

    def multiply(fused: FusedPointwise) -> list[Call]:
        units = row_blocks * ceil_div(columns, WIDTH)
        tasks = tasks_for(units, rows * b.size // (4 * LANES), 8)
        source, pack = Matrices.single(b).source(), pack_panels.address(WIDTH, False)
        job = SparseProduct(left, source, columns, pack, units, tasks, fused.epilogue(tasks))
        return [Call(multiply_compressed.address(), job, tasks, (BLOCK_DEPTH + 1 + block_rows) * WIDTH)]

    plan.native(compress, [a], [blocks])
    plan.native(multiply, [blocks, b], [result], (1,))


class Scan(NamedTuple):
    a: Floats
    depth: Int
    b: Floats  # [part][depth][part_columns]
    columns: Int
    part_columns: Int
    epilogue: Epilogue


@kernel(Scan)
def scan_rows(job: Scan, task: Value, scratch: Pointer, halves: bool) -> None:
    sums, pairs, end = scratch, scratch + MOST_SCANNED_COLUMNS, Variable(0)
    _append_nonzero(pairs, end, job.a, job.depth)
    for extra in range(4 * STREAMS):  # zeros times the first row fill the last group, and the one that is fetched
        pairs[end.value + extra] = 0.0
    for column in loop(0, job.part_columns, LINE):
        (sums + column).store(dsl.zeros(LINE))
    part = (HalfPointer.to(job.b) if halves else job.b) + task * job.depth * job.part_columns
    for entry in loop(0, end.value, 2 * STREAMS):
        values, lines = zip(*(_pair(pairs, entry + 2 * i) for i in range(2 * STREAMS)))
        starts = [part + line * job.part_columns for line in lines]
        for column in loop(0, job.part_columns, LINE):
            total = (sums + column).load(LINE)
            for value, start, following in zip(values, starts, starts[STREAMS:]):
                (following + column).prefetch()
                total = dsl.fma(value, (start + column).load(LINE), total)
            (sums + column).store(total)
    first = task * job.part_columns
    job.epilogue.deliver(Block(0, 1, first, least(job.columns - first, job.part_columns), 0, sums, 0))


def multiply_sparse_row(plan: KernelPlan, a: Tensor, b: Tensor, result: Tensor, halves: bool) -> None:
    """One row times weights that do not change, from a copy in which each zero spares reading a stretch of memory."""
    a, (depth, columns) = plan.contiguous(a), b.shape
    part_columns = even_size(columns, min(MOST_SCANNED_COLUMNS, ceil_div(columns, task_count(b.size / 4, 1))), LINE)
    parts = ceil_div(columns, part_columns)

    def rearrange(plan: KernelPlan) -> Tensor:
        copy = Tensor.empty((parts, depth, part_columns))
        copy = Halves.like(copy) if halves else copy
        for part in range(parts):
            own = b.narrow(1, part * part_columns, min(part_columns, columns - part * part_columns))
            plan.assign_part(copy.narrow(0, part, 1).narrow(2, 0, own.shape[1]), own.along(1, 3))
        return copy

    def lower(fused: FusedPointwise) -> list[Call]:
        job = Scan(a, depth, copy, columns, part_columns, fused.epilogue(1))
        return [Call(scan_rows.address(halves), job, parts, MOST_SCANNED_COLUMNS + 2 * depth + 4 * STREAMS)]

    copy = plan.derived(("by input", part_columns, halves), b, rearrange)
    plan.native(lower, [a, copy], [result], (1,))
