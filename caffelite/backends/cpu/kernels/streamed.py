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
from caffelite.backends.cpu.target import LANES, LEVEL2, LINE, PANEL, TILE_ROWS, even_size, staggered, task_count
from caffelite.blob import Shape
from caffelite.ir.sizes import ceil_div, deferred, rank, round_up, typical
from caffelite.ir.tensor import Tensor
from caffelite.support import cores

BLOCK_ROWS = 264
BLOCK_COLUMNS = 256
BLOCK_FLOATS = LEVEL2 // 2  # of both operands


class Operand(NamedTuple):
    source: Source
    group: Int
    depth: Int
    per_step: Int  # 2 where packing pairs its rows up
    pack: Int

    @staticmethod
    def of(matrices: Matrices, source: Source, panel: int, paired: bool) -> Operand:
        """Of a right operand, or of a left one's transpose. With no `panel`, it is read where it lies."""
        pairs_up = paired and not matrices.paired
        assert panel or not pairs_up
        pack = pack_panels.address(panel, pairs_up) if panel else 0
        return Operand(source, matrices.view.strides[0], matrices.shape[1], 1 + pairs_up, pack)

    def block(self, group: Value, column: Value, k: Value, steps: Value) -> tuple[Source, Value]:
        """The source from step `k` on, and how many of its rows these steps take."""
        first = k * self.per_step
        source = self.source.block(group * self.group + column * self.source.column_stride, first)
        return source, least(steps * self.per_step, self.depth - first)


class Streamed(NamedTuple):
    a: Operand
    row_offsets: Ints  # into the packed block, if `a` is packed
    packed_depth_offsets: Ints
    b: Operand
    blocking: Blocking
    multiply: Int
    a_start: Int  # in scratch memory, after the sums
    b_start: Int
    list_start: Int
    epilogue: Epilogue


def _list_lines(addresses: Pointer, count: Variable, block: Source, depth: Value, columns: Value) -> None:
    """A block lies in stretches: its rows, or else its columns."""
    by_rows = block.column_stride.equals(1)
    stretches = select(by_rows, depth, select(depth > 0, columns * block.depth_is_contiguous, 0))
    lines = (select(by_rows, columns, depth) + (LINE - 1)) // LINE
    steps = dsl.vector_of([dsl.constant(4 * LINE * line) for line in range(4)])
    for index in loop(stretches):
        start = block.values + block.depth_offsets[select(by_rows, index, 0)]
        start += select(by_rows, 0, index * block.column_stride)
        for line in loop(0, lines, 4):
            (addresses + count.value + line).store(steps + (start + line * LINE).address)
        count.value += lines


@kernel(Streamed)
def multiply_streamed_blocks(job: Streamed, index: Value, scratch: Pointer) -> None:
    task, block_depth, packs_a = job.blocking.task(index), job.blocking.block_depth, job.a.pack.differs(0)
    left, right = scratch + job.a_start, scratch + job.b_start
    addresses = (scratch + job.list_start).address.pointer(dsl.I64)
    for k, depth in spans(task.end_k, block_depth, task.first_k):
        count, next_depth = Variable(0), least(task.end_k - k - depth, block_depth)

        def pack(operand: Operand, first: Value, columns: Value, target: Pointer, target_depth: Value) -> None:
            own, following = (operand.block(task.group, first, *at) for at in ((k, depth), (k + depth, next_depth)))  # noqa: B023
            dsl.call(operand.pack, dsl.write_record(Packing(*own, columns, target, target_depth)))
            _list_lines(addresses, count, *following, columns)  # noqa: B023

        with dsl.when(packs_a):
            pack(job.a, task.row, (task.rows + (LINE - 1)) & -LINE, left, block_depth)
        pack(job.b, task.column, task.columns, right, depth)
        addresses[count.value] = right.address
        tiles = task.tiles(
            k,
            depth,
            scratch,
            job.epilogue,
            a=select(packs_a, left, job.a.source.values + task.group * job.a.group),
            row_offsets=job.row_offsets + select(packs_a, 0, task.row),
            depth_offsets=select(packs_a, job.packed_depth_offsets, job.a.source.depth_offsets + k),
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
def _cut(groups: int, rows: int, depth: int, columns: int, parts: int, per_step: int) -> tuple[int, int, int, int]:
    """The parts of the rows, and the rows, columns and depth of a block."""
    tasks = min(task_count(product_cycles(groups, rows, depth, columns)), 2 * cores.threads)
    wanted, row_parts = ceil_div(tasks, groups * parts), ceil_div(rows, BLOCK_ROWS)
    widest = BLOCK_COLUMNS * max(1, min(8, 48 // rows))  # few rows wait for memory, which likes long stretches
    width = even_size(columns, min(widest, max(2 * LINE, ceil_div(columns * row_parts, wanted))), PANEL)
    row_parts = max(row_parts, min(ceil_div(wanted, ceil_div(columns, width)), ceil_div(rows, 2 * TILE_ROWS)))
    block_rows = round_up(ceil_div(rows, row_parts), LINE)
    most_depth = min(256, BLOCK_FLOATS // (block_rows + width)) // per_step
    return row_parts, block_rows, width, even_size(ceil_div(depth, parts), most_depth, LANES if per_step > 1 else 1)


def is_packed(a: Matrices) -> bool:
    """Whether tasks pack this left operand, and so can pair it up."""
    return a.view.is_contiguous(range(1, a.split)) and rank(a.shape[1]) > 1


def multiply_streamed(
    plan: KernelPlan, a: Matrices, b: Matrices, result: Tensor, axes: Shape, parts: int = 1, paired: bool = False
) -> None:
    """`result` = a b, with the groups side by side along its column `axes`, and the depth's `parts` stacked."""
    (groups, rows, _), columns = a.shape, b.shape[2]

    def lower(fused: FusedPointwise) -> list[Call]:
        packs_a, right = is_packed(a), Operand.of(b, b.source(), PANEL, paired)
        depth = ceil_div(right.depth, right.per_step)
        row_parts, block_rows, width, block_depth = _cut(groups, rows, depth, columns, parts, right.per_step)
        blocking = Blocking(groups, rows, depth, columns, row_parts, parts, width, block_depth, staggered(width))
        a_start = blocking.sums_size(block_rows)
        b_start = a_start + block_rows * block_depth
        job = Streamed(
            a=Operand.of(a.T, Source(a.view, a.column_offsets(), 1, 0), LINE * packs_a, paired),
            row_offsets=offsets((block_rows // LINE, LINE), (block_depth * LINE, 1)) if packs_a else a.row_offsets(),
            packed_depth_offsets=offsets((block_depth,), (LINE,)),
            b=right,
            blocking=blocking,
            multiply=multiply_tiles.address(True, paired),
            a_start=a_start,
            b_start=b_start,
            list_start=b_start + width * block_depth,
            epilogue=fused.epilogue(row_parts),
        )
        scratch = job.list_start + 2 * ((2 * block_depth + LINE) * ceil_div(block_rows + width, LINE) + LINE)
        return [Call(multiply_streamed_blocks.address(), job, blocking.tasks, scratch)]

    plan.native(lower, [a.view, b.view], [result], axes)


def partial_products(plan: KernelPlan, a: Matrices, b: Matrices, paired: bool) -> Tensor:
    """Partial sums [parts, rows, groups * columns] of a b, for `add_transposed`."""
    (groups, rows, depth), columns = a.shape, b.shape[2]
    parts = depth_parts(groups, rows, depth, columns, _independent_blocks(a, b))
    partials = Tensor.empty((parts, rows, groups * columns))
    multiply_streamed(plan, a, b, partials, (2,), parts, paired)
    return partials
