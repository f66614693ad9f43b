"""Sums over neighbouring channels, for local response normalisation."""

from __future__ import annotations

from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Pointer, Value, Variable, loop, spans
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.kernels.pointwise import STRIP
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LANES, tasks_for
from caffelite.ir.operations import ChannelWindowSum
from caffelite.ir.sizes import ceil_div, round_up
from caffelite.ir.tensor import channels_last

CHUNK = 4 * LANES


class Neighbours(NamedTuple):
    source: Floats
    source_pitch: Int
    pixels: Int
    channels: Int
    radius: Int
    margin: Int  # zeros on either side of a pixel's copy in scratch memory
    pitch: Int
    tasks: Int
    epilogue: Epilogue


@kernel(Neighbours)
def sum_neighbours(job: Neighbours, task: Value, scratch: Pointer, squares: bool) -> None:
    copies, sums = scratch + job.margin, scratch + STRIP * job.pitch + job.margin
    for offset in loop(0, STRIP * job.pitch + job.margin, LANES):
        (scratch + offset).store(dsl.zeros())
    start, end = dsl.share(job.pixels, job.tasks, task)
    for first, pixels in spans(end, STRIP, start):
        # All copies come first: an unaligned load stalls on stores that are still in flight.
        for pixel in loop(pixels):
            job.epilogue.prefetch(first + pixel, 1, dsl.constant(0), job.channels)
            for channel in loop(0, job.channels, LANES):
                value = (job.source + (first + pixel) * job.source_pitch + channel).load()
                (copies + pixel * job.pitch + channel).store(value * value if squares else value)
            (copies + pixel * job.pitch + job.channels).store(dsl.zeros())
        for pixel in loop(pixels):
            for channel in loop(0, job.channels, CHUNK):
                total = Variable(dsl.zeros(CHUNK))
                for shift in loop(-job.radius, job.radius + 1):
                    total.value += (copies + pixel * job.pitch + channel + shift).load(CHUNK)
                (sums + pixel * job.pitch + channel).store(total.value)
        job.epilogue.deliver(Block(first, pixels, 0, job.channels, task, sums, job.pitch))


def sum_channel_windows(plan: KernelPlan, op: ChannelWindowSum) -> None:
    x, order, channels = plan.channels_last(op.x), channels_last(op.x.ndim), op.x.shape[1]

    def lower(fused: FusedPointwise) -> list[Call]:
        pixels, radius = x.size // channels, min(op.size // 2, channels)
        margin = round_up(radius + 1, LANES)
        pitch = round_up(channels, CHUNK) + margin
        tasks = tasks_for(ceil_div(pixels, STRIP), x.size * (radius + 20) // LANES)
        job = Neighbours(
            x, x.stride_over(order[:-1]), pixels, channels, radius, margin, pitch, tasks, fused.epilogue(tasks)
        )
        return [Call(sum_neighbours.address(op.squares), job, tasks, 2 * STRIP * pitch + margin)]

    plan.native(lower, [x], [op.result], (1,))
