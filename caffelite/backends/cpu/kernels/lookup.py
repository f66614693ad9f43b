"""Reads rows or single values of a dense table by index, and writes into one. Indices are floats."""

from __future__ import annotations

import math
from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import I64, Floats, Int, Pointer, Value, loop, when
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.target import LINE, tasks_for
from caffelite.ir.operations import Gather, GatherAlong, PutAlong, ScatterAdd
from caffelite.ir.tensor import Tensor

AHEAD = 4  # rows, which no hardware prefetcher could guess


class Lookup(NamedTuple):
    table: Floats
    table_rows: Int
    rows: Floats
    indices: Floats
    count: Int
    width: Int
    tasks: Int


def _index(number: Value, count: Value) -> Value:
    """The nearest index that is in range, or 0 for NaN."""
    return dsl.least(dsl.select(number > 0.0, dsl.least(number, 2.0**31), 0.0).convert("fptosi", I64), count - 1)


@kernel(Lookup)
def move_rows(job: Lookup, task: Value, scratch: Pointer, adds: bool) -> None:
    """When adding, a task takes the rows that land in its own share of the table."""

    def index(row: Value) -> Value:
        return _index(job.indices[row], job.table_rows)

    whole = job.width & -LINE
    for row in loop(job.count) if adds else loop(*dsl.share(job.count, job.tasks, task)):
        with when((index(row) % job.tasks).equals(task) if adds else row >= 0):
            entry, own = job.table + index(row) * job.width, job.rows + row * job.width
            following = job.table + index(dsl.least(row + AHEAD, job.count - 1)) * job.width
            for start, end, width in ((0, whole, LINE), (whole, job.width, 1)):
                for column in loop(start, end, width):
                    (following + column).prefetch()
                    if adds:
                        (entry + column).store((entry + column).load(width) + (own + column).load(width))
                    else:
                        (own + column).store((entry + column).load(width))


def _move(plan: KernelPlan, table: Tensor, indices: Tensor, rows: Tensor, adds: bool) -> None:
    indices, tasks = plan.contiguous(indices), tasks_for(indices.size, rows.size // 2, 1)
    job = Lookup(table, table.shape[0], rows, indices, indices.size, math.prod(rows.shape[1:]), tasks)
    reads, written = ([table, indices, rows], table) if adds else ([table, indices], rows)
    plan.native(lambda _: [Call(move_rows.address(adds), job, tasks)], reads, [written])


def _rows_outermost(x: Tensor) -> tuple[int, ...]:
    return (0, *(axis for axis in x.order if axis))


def gather(plan: KernelPlan, op: Gather) -> None:
    _move(plan, plan.dense(op.table, _rows_outermost(op.result)), op.indices, op.result, adds=False)


def scatter_add(plan: KernelPlan, op: ScatterAdd) -> None:
    _move(plan, op.result, op.indices, plan.dense(op.rows, _rows_outermost(op.result)), adds=True)


class Picking(NamedTuple):
    table: Floats  # [outer][length][inner]
    indices: Floats  # [outer][picks][inner], as are the values
    values: Floats
    lines: Int  # outer * inner
    length: Int
    picks: Int
    inner: Int
    tasks: Int


@kernel(Picking)
def move_values(job: Picking, task: Value, scratch: Pointer, puts: bool) -> None:
    """A task takes whole lines along the axis, so no two write to one place."""
    start, end = dsl.share(job.lines, job.tasks, task)
    for outer in loop(start // job.inner, (end + job.inner - 1) // job.inner):
        first = outer * job.inner
        for pick in loop(job.picks):
            for lane in loop(dsl.most(start - first, 0), dsl.least(end - first, job.inner)):
                at = first * job.picks + pick * job.inner + lane
                place = first * job.length + _index(job.indices[at], job.length) * job.inner + lane
                if puts:
                    job.table[place] = job.values[at]
                else:
                    job.values[at] = job.table[place]


def _move_along(plan: KernelPlan, table: Tensor, indices: Tensor, values: Tensor, axis: int, puts: bool) -> None:
    """The indices lie as the values do."""
    lines = math.prod(size for own, size in enumerate(table.shape) if own != axis)
    tasks = tasks_for(lines, 4 * indices.size)
    job = Picking(table, indices, values, lines, table.shape[axis], indices.shape[axis], table.strides[axis], tasks)
    reads, written = ([table, indices, values], table) if puts else ([table, indices], values)
    plan.native(lambda _: [Call(move_values.address(puts), job, tasks)], reads, [written])


def gather_along(plan: KernelPlan, op: GatherAlong) -> None:
    table, indices = (plan.dense(own, op.table.order) for own in (op.table, op.indices))
    _move_along(plan, table, indices, op.result, op.axis, puts=False)


def put_along(plan: KernelPlan, op: PutAlong) -> None:
    indices, values = (plan.dense(own, op.result.order) for own in (op.indices, op.values))
    _move_along(plan, op.result, indices, values, op.axis, puts=True)
