"""Adds up partial results that lie transposed, and hands them on in the order that is wanted."""

from __future__ import annotations

from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Ints, Pointer, Value, Variable, least, loop
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.kernels.matrices import offsets
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LANES, LINE, staggered, tasks_for
from caffelite.ir.sizes import ceil_div
from caffelite.ir.tensor import Tensor

TRANSPOSED_COLUMNS = 256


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


def add_transposed(plan: KernelPlan, partials: Tensor, result: Tensor) -> None:
    """`result` = the sum of `partials` over axis 0. The other axes match, and the first of them is contiguous."""

    def lower(fused: FusedPointwise) -> list[Call]:
        rows, table = result.shape[0], offsets(partials.shape[2:], partials.strides[2:])
        units = ceil_div(rows, LINE) * ceil_div(table.size, TRANSPOSED_COLUMNS)
        tasks = tasks_for(units, partials.size // 2 + result.size)
        parts, part_pitch = partials.shape[0], partials.strides[0]
        job = Transposition(partials, table, parts, part_pitch, rows, table.size, units, tasks, fused.epilogue(tasks))
        return [Call(transpose_sums.address(), job, tasks, LINE * staggered(TRANSPOSED_COLUMNS))]

    plan.native(lower, [partials], [result], tuple(range(1, result.ndim)))
