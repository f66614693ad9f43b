"""Sums and maxima along one axis of a dense tensor, seen as [outer, length, inner]."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import F32, Floats, Int, Pointer, Value, Variable, loop
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.target import LANES, ceil_div, task_count
from caffelite.ir.tensor import Tensor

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
        target = job.target + outer * job.inner + column
        for whole in dsl.either(column + COLUMNS <= job.inner):
            (target if whole else scratch).store(total)
            if not whole:
                for lane in loop(job.inner - column):
                    target[lane] = scratch[lane]


def reduce_axis(kind: str, source: Tensor, axes: Sequence[int], target: Tensor) -> Callable[[Any], list[Call]]:
    """`axes` are adjacent in memory."""

    def lower(fused: Any) -> list[Call]:
        length, inner = math.prod(source.shape[axis] for axis in axes), source.strides[axes[-1]]
        units = target.size // inner * ceil_div(inner, COLUMNS)
        tasks = min(units, task_count(source.size / LANES + 10 * units))
        function, other = (reduce_rows, reduce_columns)[:: 1 if inner == 1 else -1]
        other.prepare(kind)
        return [Call(function.address(kind), Reduction(source, target, length, inner, units, tasks), tasks, COLUMNS)]

    return lower
