"""Kernels that combine a window of pixels channel by channel: pooling, depthwise convolution, and their gradients.

Tensors are channels-last. Every case is a gather: for each row and each column of the result, a table lists the source
offsets and the taps that reach it. That covers padding, strides, dilation and the backward direction with no branch.
All spatial axes but the last count as the row.
"""

from __future__ import annotations

import math
from functools import lru_cache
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
    loop,
    select,
    spans,
)
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.kernels.transposition import add_transposed
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LANES, ceil_div, even_size, round_up, staggered, task_count
from caffelite.blob import Shape
from caffelite.ir.plan import Plan
from caffelite.ir.tensor import Tensor, channels_last, dense_strides
from caffelite.ir.window import Window

Mode = Literal["sum", "weighted", "max", "max with switches", "switched"]
BLOCK_FLOATS = 2048
LOWEST = float(np.finfo(np.float32).min)


def chunk_width(channels: int) -> int:
    """Channels that are accumulated at once."""
    return min(4 * LANES, max(LANES, 1 << (channels - 1).bit_length()))


def chunked(shape: Shape) -> Tensor:
    """A channels-last tensor with room for whole chunks in each pixel."""
    padded = (shape[0], round_up(shape[1], chunk_width(shape[1])), *shape[2:])
    return Tensor.empty(padded, channels_last(len(shape))).narrow(1, 0, shape[1])


class Reach(NamedTuple):
    """Position i combines the entries from starts[i] to starts[i + 1], each a source offset and a second number."""

    starts: Ints
    entries: Ints


class _Axis(NamedTuple):
    size: int  # of the result
    source_size: int
    offset_steps: tuple[int, int]  # for each source position and for each tap
    second_steps: tuple[int, int]
    kernel: int
    stride: int
    pad: int
    dilation: int


@lru_cache(maxsize=256)
def _reach(axes: tuple[_Axis, ...], backward: bool) -> Reach:
    valid, entries = np.ones((1, 1), bool), np.zeros((1, 1, 2), np.int64)
    for axis in axes:
        position, tap = np.arange(axis.size)[:, None], np.arange(axis.kernel)
        if backward:
            source, remainder = np.divmod(position + axis.pad - tap * axis.dilation, axis.stride)
        else:
            source, remainder = position * axis.stride - axis.pad + tap * axis.dilation, 0 * tap
        inside = (remainder == 0) & (source >= 0) & (source < axis.source_size)
        own = np.stack([source * a + tap * b for a, b in (axis.offset_steps, axis.second_steps)], -1)
        shape = (len(valid) * axis.size, -1)
        valid = (valid[:, None, :, None] & inside[:, None]).reshape(shape)
        entries = (entries[:, None, :, None] + own[:, None]).reshape(*shape, 2)
    return Reach(np.concatenate([[0], valid.sum(1).cumsum()]).astype(np.int64), np.append(entries[valid], 0))


class Gather(NamedTuple):
    source: Floats
    image_pitch: Int
    group_pitch: Int
    second: Floats  # weights [tap][channel], or switches
    second_pitch: Int  # of an image's switches when they are read, and of a pixel's when they are written
    rows: Reach
    columns: Reach
    height: Int
    width: Int
    groups: Int
    channels: Int  # in a group
    block_pixels: Int
    pitch: Int
    units: Int
    tasks: Int
    epilogue: Epilogue


@kernel(Gather)
def gather_windows(job: Gather, task: Value, scratch: Pointer, mode: Mode, chunk: int) -> None:
    def combine(image: Value, y: Value, x: Value, source: Pointer, channel: Value) -> Value:
        total = Variable(dsl.constant(LOWEST if mode.startswith("max") else 0.0, F32, chunk))
        switch = Variable(dsl.constant(-1, I32, chunk))
        for i in loop(job.rows.starts[y], job.rows.starts[y + 1]):
            row, row_second = source + job.rows.entries[2 * i], job.rows.entries[2 * i + 1]
            for j in loop(job.columns.starts[x], job.columns.starts[x + 1]):
                value = (row + job.columns.entries[2 * j]).load(chunk)
                second = row_second + job.columns.entries[2 * j + 1]
                if mode == "sum":
                    total.value += value
                elif mode == "weighted":
                    total.value = dsl.fma(value, (job.second + channel + second).load(chunk), total.value)
                elif mode == "switched":
                    winner = (
                        (job.second + image * job.second_pitch + channel + second).load(chunk).convert("bitcast", I32)
                    )
                    total.value += select(winner.equals((y * job.width + x).convert("trunc", I32)), value, 0.0)
                else:
                    switch.value = select(value > total.value, second.convert("trunc", I32), switch.value)
                    total.value = dsl.most(total.value, value)
        if mode == "max with switches":
            pixel = (image * job.height + y) * job.width + x
            (job.second + pixel * job.second_pitch + channel).store(switch.value.convert("bitcast", F32))
        return total.value

    blocks, all_channels = (job.width + job.block_pixels - 1) // job.block_pixels, job.groups * job.channels
    for unit in loop(*dsl.share(job.units, job.tasks, task)):
        line, block = divmod(unit, blocks)
        image, y = divmod(line, job.height)
        first = block * job.block_pixels
        pixels = dsl.least(job.width - first, job.block_pixels)
        for pixel in loop(pixels):
            job.epilogue.prefetch(line * job.width + first + pixel, 1, dsl.constant(0), all_channels)
            for group in loop(job.groups):
                source = job.source + image * job.image_pitch + group * job.group_pitch
                for channel in loop(0, job.channels, chunk):
                    total = combine(image, y, first + pixel, source + channel, channel)
                    (scratch + pixel * job.pitch + group * job.channels + channel).store(total)
        job.epilogue.deliver(Block(line * job.width + first, pixels, 0, all_channels, task, scratch, job.pitch))


def gather(
    plan: Plan,
    mode: Mode,
    source: Tensor,
    shape: Shape,
    window: Window,
    *,
    backward: bool = False,
    second: Tensor | None = None,
    tap_pitch: int = 0,
    groups: int = 1,
) -> Tensor:
    """Combine the windows of `source` into a new tensor of `shape`; `backward`, the windows that cover each position.

    `second` holds the weights [*kernel, C], or the switches: the int32 position of each maximum in its plane.
    With a `tap_pitch`, each tap has values of its own, and a source pixel is [groups][taps][channels].
    """
    result, channels = Tensor.empty(shape, channels_last(len(shape))), shape[1] // groups
    sizes, spatial = source.shape[2:], range(len(shape) - 2)

    def lower(fused: FusedPointwise) -> list[Call]:
        actual: Any = (
            "max" if mode == "max with switches" and second and second.buffer in fused.group.transient else mode
        )
        tap_steps, plane_steps = dense_strides(window.kernel, spatial), dense_strides(sizes, spatial)
        second_steps = [(plane_steps[i], 0) for i in spatial]
        second_pitch = 0
        if second and mode == "weighted":
            second_steps = [(0, second.strides[i]) for i in spatial]
        elif second and mode == "switched":
            second_steps, second_pitch = [(second.strides[2 + i], 0) for i in spatial], second.strides[0]
        elif second:
            second_pitch = second.strides[-1]
        axes = tuple(
            _Axis(shape[2 + i], sizes[i], (source.strides[2 + i], tap_steps[i] * tap_pitch), second_steps[i], *own)
            for i, own in enumerate(zip(*window))
        )
        chunk, height, width = chunk_width(channels), math.prod(shape[2:-1]), shape[-1]
        pitch = staggered(shape[1] + chunk - 1) if groups > 1 else round_up(channels, chunk)
        block_pixels = even_size(width, max(4, BLOCK_FLOATS // pitch))
        units = shape[0] * height * ceil_div(width, block_pixels)
        reads = window.taps / (math.prod(window.stride) if backward else 1)
        tasks = min(units, task_count(result.size // shape[1] * (20 + (reads + 3) * pitch / LANES)))
        job = Gather(
            source=source,
            image_pitch=source.strides[0],
            group_pitch=window.taps * tap_pitch,
            second=second if second and actual != "max" else 0,
            second_pitch=second_pitch,
            rows=_reach(axes[:-1], backward),
            columns=_reach(axes[-1:], backward),
            height=height,
            width=width,
            groups=groups,
            channels=channels,
            block_pixels=block_pixels,
            pitch=pitch,
            units=units,
            tasks=tasks,
            epilogue=fused.epilogue(tasks),
        )
        return [Call(gather_windows.address(actual, chunk), job, tasks, block_pixels * pitch)]

    extra = [second] if second else []
    makes_second = mode == "max with switches"
    plan.native(lower, [source] + extra * (not makes_second), [result] + extra * makes_second, (1,))
    return result


class Correlation(NamedTuple):
    x: Floats
    x_image: Int
    x_step: Int  # between the pixels that neighbouring outputs read
    dy: Floats
    dy_pixel: Int
    rows: Reach
    column_runs: Ints  # for each tap of a row: the first output that it reaches, how many, and the source offset
    row_taps: Int
    height: Int
    width: Int
    channels: Int
    lines: Int
    tasks: Int
    partials: Floats  # [task][tap][pitch]
    pitch: Int
    taps: Int


@kernel(Correlation)
def correlate_channels(job: Correlation, task: Value, scratch: Pointer, chunk: int) -> None:
    sums = job.partials + task * job.taps * job.pitch
    for offset in loop(0, job.taps * job.pitch, chunk):
        (sums + offset).store(dsl.zeros(chunk))
    for line in loop(*dsl.share(job.lines, job.tasks, task)):
        image, y = divmod(line, job.height)
        for channel, _ in spans(job.channels, chunk):
            for i in loop(job.rows.starts[y], job.rows.starts[y + 1]):
                row = job.x + image * job.x_image + job.rows.entries[2 * i] + channel
                for tap in loop(job.row_taps):
                    first, count, offset = (job.column_runs[3 * tap + word] for word in range(3))
                    dy = job.dy + (line * job.width + first) * job.dy_pixel + channel
                    total = Variable(dsl.zeros(chunk))
                    for n in loop(count):
                        x = (row + offset + n * job.x_step).load(chunk)
                        total.value = dsl.fma(x, (dy + n * job.dy_pixel).load(chunk), total.value)
                    cell = sums + (job.rows.entries[2 * i + 1] + tap) * job.pitch + channel
                    cell.store(cell.load(chunk) + total.value)


def depthwise_weight_gradient(plan: Plan, x: Tensor, dy: Tensor, window: Window) -> Tensor:
    channels, spatial = x.shape[1], range(x.ndim - 2)
    chunk, height, width = chunk_width(channels), math.prod(dy.shape[2:-1]), dy.shape[-1]
    lines = dy.shape[0] * height
    tasks = min(lines, task_count(dy.size * window.taps / LANES, 2))
    partials = Tensor.empty((tasks, window.taps, round_up(channels, chunk)))

    def lower(fused: FusedPointwise) -> list[Call]:
        tap_steps = dense_strides(window.kernel, spatial)
        axes = tuple(
            _Axis(dy.shape[2 + i], x.shape[2 + i], (x.strides[2 + i], 0), (0, tap_steps[i]), *own)
            for i, own in enumerate(zip(*window))
        )
        last, runs = axes[-1], []
        for tap in range(last.kernel):
            shift = tap * last.dilation - last.pad
            first, end = (
                max(0, ceil_div(-shift, last.stride)),
                min(width, ceil_div(last.source_size - shift, last.stride)),
            )
            runs.append((first, end - first, (first * last.stride + shift) * x.strides[-1]))
        job = Correlation(
            x=x,
            x_image=x.strides[0],
            x_step=last.stride * x.strides[-1],
            dy=dy,
            dy_pixel=dy.stride_over((0, *range(2, dy.ndim))),
            rows=_reach(axes[:-1], False),
            column_runs=np.array(runs, np.int64),
            row_taps=last.kernel,
            height=height,
            width=width,
            channels=channels,
            lines=lines,
            tasks=tasks,
            partials=partials,
            pitch=partials.shape[2],
            taps=window.taps,
        )
        return [Call(correlate_channels.address(chunk), job, tasks)]

    plan.native(lower, [x, dy], [partials])
    by_channel = partials.narrow(2, 0, channels).transpose(0, 2, 1)
    return add_transposed(plan, by_channel, Tensor.empty((channels, 1, *window.kernel)))
