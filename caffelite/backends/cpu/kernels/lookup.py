"""Reads rows of a dense table by index, and adds rows into one. Indices are floats that the caller has checked."""

from __future__ import annotations

from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import I64, Floats, Int, Pointer, Value, loop, when
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.target import LINE, task_count
from caffelite.ir.plan import Plan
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


@kernel(Lookup)
def move_rows(job: Lookup, task: Value, scratch: Pointer, adds: bool) -> None:
    """When adding, a task takes the rows that land in its own share of the table."""

    def index(row: Value) -> Value:
        return dsl.least(dsl.most(job.indices[row].convert("fptosi", I64), 0), job.table_rows - 1)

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


def _record(plan: Plan, table: Tensor, indices: Tensor, rows: Tensor, adds: bool) -> None:
    if rows.size:
        indices, tasks = plan.contiguous(indices), min(indices.size, task_count(rows.size / 2, 1))
        job = Lookup(table, table.shape[0], rows, indices, indices.size, rows.size // indices.size, tasks)
        reads, written = ([table, indices, rows], table) if adds else ([table, indices], rows)
        plan.native(lambda fused: [Call(move_rows.address(adds), job, tasks)], reads, [written])


def _rows_outermost(x: Tensor) -> tuple[int, ...]:
    return (0, *(axis for axis in x.order if axis))


def take_rows(plan: Plan, table: Tensor, indices: Tensor) -> Tensor:
    rows = Tensor.empty((indices.size, *table.shape[1:]), _rows_outermost(table))
    _record(plan, plan.dense(table, _rows_outermost(table)), indices, rows, adds=False)
    return rows


def add_rows(plan: Plan, table: Tensor, indices: Tensor, rows: Tensor) -> None:
    """In place. The table is dense, with its first axis outermost."""
    _record(plan, table, indices, plan.dense(rows, _rows_outermost(table)), adds=True)
