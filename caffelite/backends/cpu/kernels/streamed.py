"""Dense products over a long depth, with a right operand that few rows read: the weight gradients.

A task packs each block just before using it, and fetches the next block's lines from inside the register tile. A left
operand that lies transposed is packed too, since its rows would otherwise all fall into a few cache sets.
"""

from __future__ import annotations

from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Int, Ints, Pointer, Value, Variable, least, loop, select, spans
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.epilogue import Epilogue
from caffelite.backends.cpu.kernels.gemm import Blocking, depth_parts, product_cycles
from caffelite.backends.cpu.kernels.matrices import Matrices, offsets
from caffelite.backends.cpu.kernels.tiles import Packing, Source, Upcoming, multiply_tiles, pack_panels
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LEVEL2, LINE, PANEL, TILE_ROWS, even_size, staggered, task_count
from caffelite.blob import Shape
from caffelite.ir.sizes import ceil_div, deferred, rank, round_up, typical
from caffelite.ir.tensor import Tensor
from caffelite.support import cores

BLOCK_ROWS = 264
BLOCK_COLUMNS = 256
BLOCK_FLOATS = LEVEL2 // 2  # of both operands


class Streamed(NamedTuple):
    a: Source
    a_group: Int
    row_offsets: Ints  # into the packed block, if there is a `pack_a`
    packed_depth_offsets: Ints
    b: Source
    b_group: Int
    blocking: Blocking
    pack_a: Int
    pack_b: Int
    multiply: Int
    a_start: Int  # in scratch memory, after the sums
    b_start: Int
    list_start: Int
    epilogue: Epilogue


def _list_lines(addresses: Pointer, count: Variable, block: Source, depth: Value, columns: Value) -> None:
    with dsl.when(block.column_stride.equals(1)):
        steps = dsl.vector_of([dsl.constant(4 * LINE * line) for line in range(4)])
        lines = (columns + (LINE - 1)) // LINE
        for k in loop(depth):
            row = block.values + block.depth_offsets[k]
            for line in loop(0, lines, 4):
                (addresses + count.value + line).store(steps + (row + line * LINE).address)
            count.value += lines


@kernel(Streamed)
def multiply_streamed_blocks(job: Streamed, index: Value, scratch: Pointer) -> None:
    task, block_depth, packs_a = job.blocking.task(index), job.blocking.block_depth, job.pack_a.differs(0)
    left, right, addresses = (
        scratch + job.a_start,
        scratch + job.b_start,
        (scratch + job.list_start).address.pointer(dsl.I64),
    )
    a_offset, b_offset = task.group * job.a_group, task.group * job.b_group + task.column * job.b.column_stride
    for k, depth in spans(task.end_k, block_depth, task.first_k):
        count, next_depth = Variable(0), least(task.end_k - k - depth, block_depth)
        with dsl.when(packs_a):
            rows = (task.rows + (LINE - 1)) & -LINE
            dsl.call(
                job.pack_a,
                dsl.write_record(Packing(job.a.block(a_offset + task.row, k), depth, rows, left, block_depth)),
            )
            _list_lines(addresses, count, job.a.block(a_offset + task.row, k + depth), next_depth, rows)
        dsl.call(job.pack_b, dsl.write_record(Packing(job.b.block(b_offset, k), depth, task.columns, right, depth)))
        _list_lines(addresses, count, job.b.block(b_offset, k + depth), next_depth, task.columns)
        addresses[count.value] = right.address
        tiles = task.tiles(
            k,
            depth,
            scratch,
            job.epilogue,
            a=select(packs_a, left, job.a.values + a_offset),
            row_offsets=job.row_offsets + select(packs_a, 0, task.row),
            depth_offsets=select(packs_a, job.packed_depth_offsets, job.a.depth_offsets + k),
            b=right,
            b_depth=depth,
            upcoming=Upcoming(addresses=addresses, count=count.value),
        )
        dsl.call(job.multiply, dsl.write_record(tiles))


def _independent_blocks(a: Matrices, b: Matrices) -> int:
    return a.shape[0] * ceil_div(a.shape[1], BLOCK_ROWS) * ceil_div(b.shape[2], BLOCK_COLUMNS)


def fills_threads(a: Matrices, b: Matrices) -> bool:
    """Whether the result has enough blocks that the depth need not be cut."""
    return typical(_independent_blocks(a, b)) >= 2 * cores.threads


@deferred
def _cut(groups: int, rows: int, depth: int, columns: int, parts: int) -> tuple[int, int, int, int]:
    """The parts of the rows, and the rows, columns and depth of a block."""
    tasks = min(task_count(product_cycles(groups, rows, depth, columns)), 2 * cores.threads)
    wanted, row_parts = ceil_div(tasks, groups * parts), ceil_div(rows, BLOCK_ROWS)
    widest = BLOCK_COLUMNS * max(1, min(8, 48 // rows))  # few rows wait for memory, which likes long stretches
    width = even_size(columns, min(widest, max(2 * LINE, ceil_div(columns * row_parts, wanted))), PANEL)
    row_parts = max(row_parts, min(ceil_div(wanted, ceil_div(columns, width)), ceil_div(rows, 2 * TILE_ROWS)))
    block_rows = round_up(ceil_div(rows, row_parts), LINE)
    return (
        row_parts,
        block_rows,
        width,
        even_size(ceil_div(depth, parts), min(256, BLOCK_FLOATS // (block_rows + width))),
    )


def multiply_streamed(plan: KernelPlan, a: Matrices, b: Matrices, result: Tensor, axes: Shape, parts: int = 1) -> None:
    """`result` = a b, with the groups side by side along its column `axes`, and the depth's `parts` stacked."""
    (groups, rows, depth), columns = a.shape, b.shape[2]

    def lower(fused: FusedPointwise) -> list[Call]:
        row_parts, block_rows, width, block_depth = _cut(groups, rows, depth, columns, parts)
        packs_a = a.view.is_contiguous(range(1, a.split)) and rank(rows) > 1
        blocking = Blocking(groups, rows, depth, columns, row_parts, parts, width, block_depth, staggered(width))
        a_start = blocking.sums_size(block_rows)
        b_start = a_start + block_rows * block_depth
        job = Streamed(
            a=Source(a.view, a.column_offsets(), 1, 0),
            a_group=a.view.strides[0],
            row_offsets=offsets((block_rows // LINE, LINE), (block_depth * LINE, 1)) if packs_a else a.row_offsets(),
            packed_depth_offsets=offsets((block_depth,), (LINE,)),
            b=b.source(),
            b_group=b.view.strides[0],
            blocking=blocking,
            pack_a=pack_panels.address(LINE) if packs_a else 0,
            pack_b=pack_panels.address(PANEL),
            multiply=multiply_tiles.address(True),
            a_start=a_start,
            b_start=b_start,
            list_start=b_start + width * block_depth,
            epilogue=fused.epilogue(row_parts),
        )
        scratch = job.list_start + 2 * (block_depth * ceil_div(block_rows + width, LINE) + LINE)
        return [Call(multiply_streamed_blocks.address(), job, blocking.tasks, scratch)]

    plan.native(lower, [a.view, b.view], [result], axes)


def partial_products(plan: KernelPlan, a: Matrices, b: Matrices) -> Tensor:
    """Partial sums [parts, rows, groups * columns] of a b, for `add_transposed`."""
    (groups, rows, depth), columns = a.shape, b.shape[2]
    parts = depth_parts(groups, rows, depth, columns, _independent_blocks(a, b))
    partials = Tensor.empty((parts, rows, groups * columns))
    multiply_streamed(plan, a, b, partials, (2,), parts)
    return partials
