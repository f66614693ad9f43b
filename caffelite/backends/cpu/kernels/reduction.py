"""Sums and maxima along one axis of a dense tensor, seen as [outer, length, inner]."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import F32, Floats, Int, Pointer, Value, Variable, loop
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.target import LANES, tasks_for
from caffelite.ir.operations import Reduce
from caffelite.ir.sizes import ceil_div
from caffelite.ir.tensor import is_one

KINDS: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, operator.add),
    "squares": (0.0, operator.add),
    "max": (-math.inf, dsl.most),
}
CHAINS = 4  # independent accumulators, which hide the latency of an addition
RUN = 1024  # steps after which they are folded into the total, which bounds the rounding error of long sums
COLUMNS = CHAINS * LANES


class Reduction(NamedTuple):
    source: Floats
    target: Floats
    length: Int
    inner: Int
    units: Int
    tasks: Int


def _fold(source: Pointer, steps: Value, pitch: Any, width: int, kind: str) -> Value:
    start, combine = KINDS[kind]
    total = Variable(dsl.constant(start, F32, width))
    for first, count in dsl.spans(steps, RUN):
        part = Variable(dsl.constant(start, F32, width))
        for step in loop(first, first + count):
            value = (source + step * pitch).load(width)
            part.value = combine(part.value, value * value if kind == "squares" else value)
        total.value = combine(total.value, part.value)
    return total.value


@kernel(Reduction)
def reduce_rows(job: Reduction, task: Value, scratch: Pointer, kind: str) -> None:
    start, combine = KINDS[kind]
    for row in loop(*dsl.share(job.units, job.tasks, task)):
        total, done = Variable(start), Variable(0)
        for width in (COLUMNS, LANES, 1):
            steps = (job.length - done.value) // width
            with dsl.when(steps > 0):
                part = _fold(job.source + row * job.length + done.value, steps, width, width, kind)
                total.value = combine(total.value, dsl.fold_lanes(part, combine) if width > 1 else part)
                done.value += steps * width
        job.target[row] = total.value


@kernel(Reduction)
def reduce_columns(job: Reduction, task: Value, scratch: Pointer, kind: str) -> None:
    chunks = (job.inner + (COLUMNS - 1)) // COLUMNS
    for unit in loop(*dsl.share(job.units, job.tasks, task)):
        outer, chunk = divmod(unit, chunks)
        column = chunk * COLUMNS
        total = _fold(job.source + outer * job.length * job.inner + column, job.length, job.inner, COLUMNS, kind)
        dsl.store_first(job.target + outer * job.inner + column, total, job.inner - column)


def reduce_axes(plan: KernelPlan, op: Reduce) -> None:
    def lower(_: object) -> list[Call]:
        length, inner = math.prod(op.x.shape[axis] for axis in op.axes), op.x.strides[op.axes[-1]]
        units = op.result.size // inner * ceil_div(inner, COLUMNS)
        tasks = tasks_for(units, op.x.size // LANES + 10 * units)
        function, other = (reduce_rows, reduce_columns)[:: 1 if is_one(inner) else -1]
        other.prepare(op.kind)
        job = Reduction(op.x, op.result, length, inner, units, tasks)
        return [Call(function.address(op.kind), job, tasks)]

    plan.native(lower, [op.x], [op.result])
