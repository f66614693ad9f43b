"""Shrinks the rows of a dense matrix whose L2 norm is above a limit. Each is read once, and scaled while in cache."""

from __future__ import annotations

import operator
from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Pointer, Value, Variable, loop
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.target import LANES, tasks_for
from caffelite.ir.tensor import Tensor

WIDTHS = (4 * LANES, LANES, 1)  # the widest hides the latency of an addition


class Rows(NamedTuple):
    matrix: Floats
    limit: Floats
    rows: Int
    columns: Int
    tasks: Int


@kernel(Rows)
def shrink_long_rows(job: Rows, task: Value, scratch: Pointer) -> None:
    ends = [job.columns & -width for width in WIDTHS]
    stretches = list(zip([0, *ends], ends, WIDTHS))
    for index in loop(*dsl.share(job.rows, job.tasks, task)):
        row, squares = job.matrix + index * job.columns, dsl.constant(0.0)
        for start, end, width in stretches:
            part = Variable(dsl.zeros(width))
            for column in loop(start, end, width):
                values = (row + column).load(width)
                part.value = dsl.fma(values, values, part.value)
            squares += dsl.fold_lanes(part.value, operator.add) if width > 1 else part.value
        factor = job.limit[0] / dsl.math("sqrt", squares)
        with dsl.when(factor < 1.0):
            for start, end, width in stretches:
                for column in loop(start, end, width):
                    (row + column).store((row + column).load(width) * factor)


def limit_row_norms(plan: KernelPlan, matrix: Tensor, limit: float) -> None:
    """In place. The matrix is contiguous."""
    (rows, columns), bound = matrix.shape, Tensor.of(limit)
    tasks = tasks_for(rows, 2 * matrix.size // LANES + 30 * rows)
    job = Rows(matrix, bound, rows, columns, tasks)
    plan.native(lambda fused: [Call(shrink_long_rows.address(), job, tasks)], [matrix, bound], [matrix])
