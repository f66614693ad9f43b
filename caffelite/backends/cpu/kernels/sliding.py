"""Kernels that combine a window of pixels channel by channel: pooling, depthwise convolution, and their gradients.

Tensors are channels-last. Each position of the result gathers what reaches it, so nothing is written twice. Along one
axis, the sources and taps that reach a position are evenly spaced: a run. A table with each position's run covers
padding, strides, dilation and the backward direction with no branch. A task takes rows of pixels along the last axis.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import (
    F32,
    I32,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Variable,
    least,
    loop,
    most,
    select,
)
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.kernels.transposition import add_transposed
from caffelite.backends.cpu.schedule.calls import Call, Table
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LANES, even_size, staggered, tasks_for
from caffelite.ir.sizes import ceil_div, round_up
from caffelite.ir.tensor import Tensor, dense_strides, is_one
from caffelite.ir.window import Window

Mode = Literal["sum", "weighted", "max", "max with switches", "switched"]
BLOCK_FLOATS = 2048
LOWEST = float(np.finfo(np.float32).min)


def chunk_width(channels: int) -> int:
    """Channels that are accumulated at once."""
    return min(4 * LANES, max(LANES, 1 << (int(channels) - 1).bit_length()))


class Geometry(NamedTuple):
    """One axis. Going forward, `position * stride - pad + tap * dilation` is a source; going backward, they swap."""

    positions: Int
    sources: Int
    kernel: Int
    stride: Int
    pad: Int
    dilation: Int


class Steps(NamedTuple):
    """How far something moves with each source, and with each tap."""

    source: Int
    tap: Int

    def at(self, source: Any, tap: Any) -> Any:
        return source * self.source + tap * self.tap


class Runs(NamedTuple):
    table: Ints  # for each position: the run's length, and the offset and the second offset of its first member
    geometry: Geometry
    backward: Int
    spacing: Steps  # in sources and taps, from one member of a run to the next
    offset: Steps
    second: Steps


@kernel(Runs)
def fill_runs(job: Runs, task: Value, scratch: Pointer) -> None:
    _, sources, kernel, stride, pad, dilation = job.geometry
    for position in loop(job.geometry.positions):
        for backward in dsl.either(job.backward > 0):
            if backward:  # from the last source down, which is from the first tap up
                last = Variable(least((position + pad) // stride, sources - 1))
                with dsl.while_(lambda: (last.value >= 0) & ((position + pad - last.value * stride) % dilation > 0)):  # noqa: B023
                    last.value -= 1
                source, tap = last.value, (position + pad - last.value * stride) // dilation
                taps = (most(kernel - tap, 0) + job.spacing.tap - 1) // job.spacing.tap
                length = least(taps, (source - job.spacing.source) // -job.spacing.source)
            else:
                start = position * stride - pad
                tap, end = ((most(bound - start, 0) + dilation - 1) // dilation for bound in (0, sources))
                source, length = start + tap * dilation, least(end, kernel) - tap
            for word, value in enumerate((length, job.offset.at(source, tap), job.second.at(source, tap))):
                job.table[3 * position + word] = value


class Axis(NamedTuple):
    """An axis as kernels walk it. An offset leads into the source, and a second offset to weights or switches."""

    runs: Ints
    positions: Int
    offset_step: Int
    second_step: Int

    @staticmethod
    def of(geometry: Geometry, backward: bool, offset: Steps, second: Steps) -> Axis:
        spacing = Steps(geometry.dilation, 1)
        if backward:
            common = 1 if is_one(geometry.dilation) else math.gcd(geometry.stride, geometry.dilation)
            spacing = Steps(-(geometry.dilation // common), geometry.stride // common)
        runs = Table(fill_runs.address(), (geometry, int(backward), spacing, offset, second), 3 * geometry.positions)
        return Axis(runs, geometry.positions, offset.at(*spacing), second.at(*spacing))


def _read_axes(words: Pointer, count: int) -> list[Axis]:
    return [dsl.read_record(Axis, words + axis * len(Axis._fields)) for axis in range(count)]


def _image_and_positions(axes: Sequence[Axis], row: Value) -> tuple[Value, list[Value]]:
    """Where a row of pixels lies, given all axes but the last."""
    positions: list[Value] = []
    for axis in reversed(axes):
        row, position = divmod(row, axis.positions)
        positions.insert(0, position)
    return row, positions


def _members(axes: Sequence[Axis], positions: Sequence[Value]) -> Iterator[tuple[Any, Any]]:
    """Loops over all that reaches a position, and gives each member's offset and second offset."""
    if not axes:
        yield 0, 0
        return
    *outer, axis = axes
    length, first, first_second = (axis.runs[3 * positions[-1] + word] for word in range(3))
    for offset, second in _members(outer, positions[:-1]):
        for member in loop(length):
            yield first + offset + member * axis.offset_step, first_second + second + member * axis.second_step


class Sliding(NamedTuple):
    source: Floats
    image_pitch: Int
    group_pitch: Int
    second: Floats  # weights [tap][channel], or switches, which lie dense
    second_pitch: Int  # of an image's switches when they are read
    axes: Ints
    plane: Int  # pixels in an image of the result
    groups: Int
    channels: Int  # in a group
    block_pixels: Int
    pitch: Int  # of a pixel in scratch memory
    units: Int  # of a block of pixels in one row
    tasks: Int
    epilogue: Epilogue


@kernel(Sliding)
def combine_windows(job: Sliding, task: Value, scratch: Pointer, mode: Mode, chunk: int, dimensions: int) -> None:
    axes = _read_axes(job.axes, dimensions)
    width, all_channels = axes[-1].positions, job.groups * job.channels
    blocks, (first_unit, end_unit) = (
        (width + job.block_pixels - 1) // job.block_pixels,
        dsl.share(job.units, job.tasks, task),
    )
    end_pixel = end_unit // blocks * width + end_unit % blocks * job.block_pixels

    def combine(image: Value, positions: list[Value], pixel: Value, source: Pointer, channel: Value) -> Value:
        total = Variable(dsl.constant(LOWEST if mode.startswith("max") else 0.0, F32, chunk))
        switch = Variable(dsl.constant(-1, I32, chunk))
        for offset, second in _members(axes, positions):
            value = (source + offset).load(chunk)
            if mode == "sum":
                total.value += value
            elif mode == "weighted":
                total.value = dsl.fma(value, (job.second + channel + second).load(chunk), total.value)
            elif mode == "switched":
                winner = (job.second + image * job.second_pitch + channel + second).load(chunk).convert("bitcast", I32)
                total.value += select(winner.equals((pixel - image * job.plane).convert("trunc", I32)), value, 0.0)
            else:
                switch.value = select(value > total.value, second.convert("trunc", I32), switch.value)
                total.value = most(total.value, value)
        if mode == "max with switches":  # a chunk may overrun into later pixels, but not into another task's
            at = pixel * job.channels + channel
            dsl.store_first(job.second + at, switch.value.convert("bitcast", F32), end_pixel * job.channels - at)
        return total.value

    for unit in loop(first_unit, end_unit):
        row, block = divmod(unit, blocks)
        (image, positions), first = _image_and_positions(axes[:-1], row), block * job.block_pixels
        pixels = least(width - first, job.block_pixels)
        for index in loop(pixels):
            pixel = row * width + first + index
            job.epilogue.prefetch(pixel, 1, dsl.constant(0), all_channels)
            for group in loop(job.groups):
                source = job.source + image * job.image_pitch + group * job.group_pitch
                for channel in loop(0, job.channels, chunk):
                    total = combine(image, [*positions, first + index], pixel, source + channel, channel)
                    (scratch + index * job.pitch + group * job.channels + channel).store(total)
        job.epilogue.deliver(Block(row * width + first, pixels, 0, all_channels, task, scratch, job.pitch))


def slide(
    plan: KernelPlan,
    mode: Mode,
    source: Tensor,
    result: Tensor,
    window: Window,
    backward: bool = False,
    *,
    second: Tensor | None = None,
    tap_pitch: int = 0,
    groups: int = 1,
) -> None:
    """Combine each window of `source` into `result`, or going `backward`, all the windows that cover each position.

    `second` holds the weights [*kernel, C], or the switches: the position of each maximum in its plane.
    With a `tap_pitch`, each tap has values of its own, and a source pixel is [groups][taps][channels].
    """
    (images, all_channels, *size), channels = result.shape, result.shape[1] // groups
    spatial, makes_second = range(len(size)), mode == "max with switches"

    def lower(fused: FusedPointwise) -> list[Call]:
        actual = "max" if makes_second and second and second.buffer in fused.group.transient else mode
        seconds = [Steps(step, 0) for step in dense_strides(source.shape[2:], spatial)]
        if second and not makes_second:
            seconds = [
                Steps(0, second.strides[i]) if mode == "weighted" else Steps(second.strides[2 + i], 0) for i in spatial
            ]
        geometries = map(Geometry, size, source.shape[2:], *window)
        offsets = map(Steps, source.strides[2:], [step * tap_pitch for step in dense_strides(window.kernel, spatial)])
        chunk = chunk_width(channels)
        pitch = staggered(all_channels + chunk - 1) if groups > 1 else round_up(channels, chunk)
        block_pixels = even_size(size[-1], max(4, BLOCK_FLOATS // pitch))
        units = images * math.prod(size[:-1]) * ceil_div(size[-1], block_pixels)
        reads = ceil_div(window.taps, math.prod(window.stride) if backward else 1)
        tasks = tasks_for(units, images * math.prod(size) * (20 + (reads + 3) * (pitch // LANES)))
        job = Sliding(
            source=source,
            image_pitch=source.strides[0],
            group_pitch=window.taps * tap_pitch,
            second=second if second and actual != "max" else 0,
            second_pitch=second.strides[0] if second else 0,
            axes=[Axis.of(own, backward, *steps) for own, *steps in zip(geometries, offsets, seconds)],
            plane=math.prod(size),
            groups=groups,
            channels=channels,
            block_pixels=block_pixels,
            pitch=pitch,
            units=units,
            tasks=tasks,
            epilogue=fused.epilogue(tasks),
        )
        return [Call(combine_windows.address(actual, chunk, len(size)), job, tasks, block_pixels * pitch)]

    extra = [second] if second else []
    plan.native(lower, [source] + extra * (not makes_second), [result] + extra * makes_second, (1,))


class Correlation(NamedTuple):
    x: Floats
    x_image: Int
    dy: Floats
    dy_pixel: Int
    axes: Ints  # second offsets count taps. On the last axis the taps are the positions, and they lead into `dy`.
    width: Int  # of `dy`
    channels: Int
    rows: Int  # of pixels in `dy`
    tasks: Int
    partials: Floats  # [task][tap][pitch]
    pitch: Int
    taps: Int


@kernel(Correlation)
def correlate_channels(job: Correlation, task: Value, scratch: Pointer, chunk: int, dimensions: int) -> None:
    *axes, along_row = _read_axes(job.axes, dimensions)
    sums = job.partials + task * job.taps * job.pitch
    for offset in loop(0, job.taps * job.pitch, chunk):
        (sums + offset).store(dsl.zeros(chunk))
    for row in loop(*dsl.share(job.rows, job.tasks, task)):
        image, positions = _image_and_positions(axes, row)
        for channel in loop(0, job.channels, chunk):
            dy = job.dy + row * job.width * job.dy_pixel + channel
            for offset, first_tap in _members(axes, positions):
                x = job.x + image * job.x_image + offset + channel
                for tap in loop(along_row.positions):
                    total = Variable(dsl.zeros(chunk))
                    for x_offset, dy_offset in _members([along_row], [tap]):
                        total.value = dsl.fma((x + x_offset).load(chunk), (dy + dy_offset).load(chunk), total.value)
                    cell = sums + (tap + first_tap) * job.pitch + channel
                    cell.store(cell.load(chunk) + total.value)


def depthwise_weight_gradient(plan: KernelPlan, x: Tensor, dy: Tensor, window: Window, result: Tensor) -> None:
    channels, dimensions = x.shape[1], x.ndim - 2
    chunk, rows, dy_pixel = chunk_width(channels), dy.shape[0] * math.prod(dy.shape[2:-1]), dy.strides[-1]
    tasks = tasks_for(rows, dy.size * window.taps // LANES, 2)
    partials = Tensor.empty((tasks, window.taps, round_up(channels, chunk)))
    *outer, last = map(Geometry, dy.shape[2:], x.shape[2:], *window)
    tap_steps = dense_strides(window.kernel, range(dimensions))
    axes = [
        Axis.of(own, False, Steps(step, 0), Steps(0, taps)) for own, step, taps in zip(outer, x.strides[2:], tap_steps)
    ]
    by_tap = Geometry(last.kernel, last.sources, last.positions, last.dilation, last.pad, last.stride)
    axes.append(Axis.of(by_tap, False, Steps(x.strides[-1], 0), Steps(0, dy_pixel)))
    images = x, x.strides[0], dy, dy.stride_over((0, *range(2, dy.ndim)))
    job = Correlation(*images, axes, last.positions, channels, rows, tasks, partials, partials.shape[2], window.taps)
    plan.native(lambda _: [Call(correlate_channels.address(chunk, dimensions), job, tasks)], [x, dy], [partials])
    add_transposed(plan, partials.narrow(2, 0, channels).transpose(0, 2, 1), result)
