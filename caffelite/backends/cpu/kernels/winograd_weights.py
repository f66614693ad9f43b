"""Transforms a convolution's filters for Winograd's method, into panels for each point: [group][point][panels].

A unit of work is a panel of outputs and a few channels. For each channel it gathers a row of every point's panel in
scratch memory, and then writes those rows out whole.
"""

from __future__ import annotations

from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.bf16 import PairPointer
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Pointer, Value, least, loop
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.tiles import panel_width
from caffelite.backends.cpu.kernels.toom_cook import Scheme, transform, transforms
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.target import LANES, LEVEL2, PANEL, staggered, tasks_for
from caffelite.ir.sizes import ceil_div, round_up
from caffelite.ir.tensor import Tensor

UNIT_CHANNELS = 16
MOST_CACHED = 16 * LEVEL2  # floats of a result that may still be in a cache when it is read


class WeightTransform(NamedTuple):
    filters: Floats  # each one's taps are contiguous, and this points to the lowest of the first
    group_step: Int
    output_step: Int
    channel_step: Int
    tap_step: Int  # -1 if the filters are flipped
    outputs: Int
    channels: Int
    target: Floats
    point_pitch: Int
    streams: Int
    units: Int
    tasks: Int


def _transform_filters(job: WeightTransform, filters: list[Pointer], cell: Pointer, scheme: Scheme) -> None:
    """One filter for each lane."""
    count = scheme.kernel**2
    taps = dsl.local_array(count * LANES)
    for first in range(0, count, LANES):
        for tap, vector in zip(range(first, count), dsl.transposed([(own + first).load() for own in filters])):
            (taps + tap * LANES).store(vector)
    start = taps + dsl.select(job.tap_step > 0, 0, (count - 1) * LANES)
    transform(
        transforms(scheme).weights,
        lambda i, j: (start + (j + i * scheme.kernel) * job.tap_step * LANES).load(),
        lambda i, j, vector: (cell + (i * scheme.side + j) * PANEL).store(vector),
    )


@kernel(WeightTransform)
def transform_weights(job: WeightTransform, task: Value, scratch: Pointer, scheme: Scheme) -> None:
    panels, chunks = (job.outputs + (PANEL - 1)) // PANEL, (job.channels + (UNIT_CHANNELS - 1)) // UNIT_CHANNELS
    for unit in loop(*dsl.share(job.units, job.tasks, task)):
        rest, chunk = divmod(unit, chunks)
        group, panel = divmod(rest, panels)
        first, width = panel * PANEL, panel_width(job.outputs - panel * PANEL)
        points = job.target + group * scheme.area * job.point_pitch + first * scheme.steps(job.channels)
        for channel in loop(chunk * UNIT_CHANNELS, least(job.channels, (chunk + 1) * UNIT_CHANNELS)):
            corner = job.filters + group * job.group_step + channel * job.channel_step
            for column in loop(0, width, LANES):
                filters = [corner + least(first + column + i, job.outputs - 1) * job.output_step for i in range(LANES)]
                for own in filters:
                    (own + least(job.channels - 1 - channel, 4) * job.channel_step).prefetch()
                cell = PairPointer.to(scratch + column, channel) if scheme.paired else scratch + column
                _transform_filters(job, filters, cell, scheme)
            step, is_whole = (channel // 2, channel & 1) if scheme.paired else (channel, dsl.constant(1))
            for streams in dsl.either(job.streams > 0):
                for point in loop(is_whole * scheme.area):
                    row = points + point * job.point_pitch + step * width
                    for column in loop(0, width, LANES):
                        vector = (scratch + point * PANEL + column).load()
                        ((row + column).stream if streams else (row + column).store)(vector)
    dsl.builder.fence("seq_cst")  # streamed stores are not ordered otherwise


def transformed_weights(plan: KernelPlan, weights: Tensor, scheme: Scheme) -> Tensor:
    """`weights` is any view of [groups, outputs, channels, r, r]."""
    groups, outputs, channels = weights.shape[:3]
    if weights.stride_over((3, 4)) not in (1, -1):
        weights = plan.contiguous(weights)
    result = Tensor.empty((groups, scheme.area, staggered(scheme.steps(channels) * round_up(outputs, LANES))))
    units = groups * ceil_div(outputs, PANEL) * ceil_div(channels, UNIT_CHANNELS)
    tap_step, tasks = weights.strides[4], tasks_for(units, result.size)
    lowest = weights.view((), (), min(0, tap_step * (scheme.kernel**2 - 1)))
    group_step, output_step, channel_step = weights.strides[:3]
    source = lowest, group_step, output_step, channel_step, tap_step, outputs, channels
    job = WeightTransform(*source, result, result.shape[2], int(result.size > MOST_CACHED), units, tasks)
    plan.native(
        lambda _: [Call(transform_weights.address(scheme), job, tasks, scheme.area * PANEL)], [weights], [result]
    )
    return result
