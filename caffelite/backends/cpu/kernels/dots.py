"""Products of a few rows with a large matrix that is read once, where it lies: InnerProduct at small batches."""

from __future__ import annotations

import operator
from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.bf16 import HalfPointer
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Pointer, Value, Variable, least, loop, spans
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.schedule.calls import Call, Halves
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LANES, LINE, tasks_for
from caffelite.ir.sizes import ceil_div
from caffelite.ir.tensor import Tensor

STREAMS = 8  # rows of the matrix read side by side
BLOCK_COLUMNS = 64


class Dots(NamedTuple):
    a: Floats
    a_pitch: Int
    b: Floats
    b_pitch: Int
    rows: Int
    depth: Int
    columns: Int
    tasks: Int
    epilogue: Epilogue


@kernel(Dots)
def dot_rows(job: Dots, task: Value, scratch: Pointer, halves: bool) -> None:
    start, end = (unit * LINE for unit in dsl.share((job.columns + (LINE - 1)) // LINE, job.tasks, task))
    whole, b = job.depth & -LANES, HalfPointer.to(job.b) if halves else job.b
    for first, columns in spans(least(end, job.columns), BLOCK_COLUMNS, start):
        for column in loop(0, columns, STREAMS):
            streams = [b + (first + least(column + i, columns - 1)) * job.b_pitch for i in range(STREAMS)]
            for row in loop(job.rows):
                a, totals = job.a + row * job.a_pitch, [Variable(dsl.zeros()) for _ in streams]
                for k in loop(0, whole, LANES):
                    left = (a + k).load()
                    for total, stream in zip(totals, streams):
                        total.value = dsl.fma(left, (stream + k).load(), total.value)
                for i, (total, stream) in enumerate(zip(totals, streams)):
                    tail = dsl.first_lanes((a + whole).load() * (stream + whole).load(), job.depth - whole)
                    scratch[row * BLOCK_COLUMNS + column + i] = dsl.fold_lanes(total.value + tail, operator.add)
        job.epilogue.deliver(Block(0, job.rows, first, columns, 0, scratch, BLOCK_COLUMNS))


def multiply_few(plan: KernelPlan, a: Tensor, b: Tensor, result: Tensor) -> None:
    """`result` = a b, where both are contiguous along the depth."""
    (rows, depth), columns = a.shape, b.shape[1]

    def lower(fused: FusedPointwise) -> list[Call]:
        tasks = tasks_for(ceil_div(columns, LINE), (rows + 1) * b.size // LANES)
        job = Dots(a, a.strides[0], b, b.strides[1], rows, depth, columns, tasks, fused.epilogue(1))
        return [Call(dot_rows.address(isinstance(b, Halves)), job, tasks, rows * BLOCK_COLUMNS)]

    plan.native(lower, [a, b], [result], (1,))
