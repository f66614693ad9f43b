"""Depthwise 3x3 convolution at stride 1 or 2, and its weight gradient, channels-last.

For a few channels at a time, a kernel slides along a row with the nine weights, or their nine sums, in registers, and
loads each input once. A task's loops, from the outside in: blocks of pixels in a band of rows, channels, pixels.
Loads may run past the last channel, into the next pixel or the array's slack. Other shapes are in `sliding`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Pointer, Value, Variable, loop, select
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.kernels.image import Image
from caffelite.backends.cpu.kernels.transposition import add_transposed
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LANES, LINE, even_size, staggered, tasks_for
from caffelite.blob import Shape
from caffelite.ir.sizes import ceil_div
from caffelite.ir.tensor import Tensor
from caffelite.ir.window import Window

BLOCK_PIXELS = 16
BAND_ROWS = 2  # of outputs, which share the loads of their inputs
BLOCK_CHANNELS = 128
CYCLES_PER_VECTOR, TASKS_PER_THREAD = 10, 2


def can_slide(window: Window) -> bool:
    return (window.kernel, window.dilation) == ((3, 3), (1, 1)) and window.stride in ((1, 1), (2, 2))


class Slide(NamedTuple):
    x: Image
    height: Int  # of the output
    width: Int
    channels: Int
    block_pixels: Int
    lines: Int  # rows in all images, which tasks share as the neighbouring products share their pixels
    tasks: Int

    @staticmethod
    def of(x: Tensor, window: Window, shape: Shape) -> Slide:
        images, channels, height, width = shape
        lines, cycles = images * height, images * height * width * ceil_div(channels, LANES) * CYCLES_PER_VECTOR
        tasks = tasks_for(ceil_div(lines, BAND_ROWS), cycles, TASKS_PER_THREAD)
        return Slide(Image.of(x, window.pad), height, width, channels, even_size(width, BLOCK_PIXELS), lines, tasks)


class _Block(NamedTuple):
    """Outputs that are made together. This exists only while a kernel is being emitted."""

    first: Value  # counts the output's pixels over all images
    pixels: Value  # in a row
    rows: Value
    # `column(i, channel, width)` loads the inputs, one above another, that lie `i` to the right of the first window.
    column: Callable[..., list[Value]]


def _block(job: Slide, line: Value, end: Value, left: Value, stride: int, band: int) -> _Block:
    x, (image, y) = job.x, divmod(line, job.height)
    rows = [y * stride - x.pad_y + row for row in range((band - 1) * stride + 3)]
    starts = [x.values + image * x.image_pitch + row * x.row_pitch for row in rows]
    widths = [select(row.is_below(x.height), x.width, 0) for row in rows]
    ahead = select((rows[-1] + band * stride < x.height) & (line + band < end), x.row_pitch * (band * stride), 0)

    def column(i: Value | int, channel: Value, width: int = LINE) -> list[Value]:
        at = left * stride - x.pad_x + i
        offset = at * x.pixel_pitch + channel
        places = [select(at.is_below(own), start + offset, x.zeros) for start, own in zip(starts, widths)]
        for place in places[-band * stride :]:
            (place + ahead).prefetch()
        return [place.load(width) for place in places]

    pixels = dsl.least(job.width - left, job.block_pixels)
    return _Block(line * job.width + left, pixels, _band_height(job, line, end, band), column)


def _band_height(job: Slide, line: Value, end: Value, band: int) -> Value:
    return dsl.least(dsl.least(job.height - line % job.height, end - line), band)


def _blocks(job: Slide, task: Value, stride: int, band: int) -> Iterator[_Block]:
    start, end = dsl.share(job.lines, job.tasks, task)
    line = Variable(start)
    with dsl.while_(lambda: line.value < end):
        for left in loop(0, job.width, job.block_pixels):
            yield _block(job, line.value, end, left, stride, band)
        line.value += _band_height(job, line.value, end, band)


def _dot(values: list[Value], weights: list[Value], total: Value | None = None) -> Value:
    for value, weight in zip(values, weights):
        total = value * weight if total is None else dsl.fma(value, weight, total)
    assert total is not None
    return total


class Forward(NamedTuple):
    slide: Slide
    weights: Floats
    row_step: Int
    column_step: Int
    epilogue: Epilogue


@kernel(Forward)
def slide_weights(job: Forward, task: Value, scratch: Pointer, stride: int) -> None:
    """Sums go to scratch memory as [pixel][channel], and the epilogue stores them, whether or not anything is fused.

    `due` is the next pixel's sum but for its right column, and `begun` the sum after it with only its left column.
    Channels go a cache line at a time, so that narrow vectors too use all of each line that they fetch.
    """
    pitch, width = staggered(BLOCK_CHANNELS), job.slide.width
    windows = [slice(row * stride, row * stride + 3) for row in range(BAND_ROWS)]
    for first, pixels, rows, column in _blocks(job.slide, task, stride, BAND_ROWS):
        for start, channels in dsl.spans(job.slide.channels, BLOCK_CHANNELS):
            for row in loop(rows):
                job.epilogue.prefetch(first + row * width, pixels, start, channels)
            for channel in loop(start, start + channels, LINE):
                taps = job.weights + channel
                left, middle, right = (
                    [(taps + i * job.row_step + j * job.column_step).load(LINE) for i in range(3)] for j in range(3)
                )
                opening = [column(i, channel) for i in range(3 - stride)]
                dues = [Variable(_dot(opening[0][own], left)) for own in windows]
                beguns = [Variable(_dot(opening[-1][own], left)) for own in windows]
                for due, own in zip(dues, windows) if stride == 1 else ():
                    due.value = _dot(opening[1][own], middle, due.value)
                for pixel in loop(pixels):
                    if stride == 2:
                        between = column(2 * pixel + 1, channel)
                        for due, own in zip(dues, windows):
                            due.value = _dot(between[own], middle, due.value)
                    last = column(pixel * stride + 2, channel)
                    for line, (due, begun, own) in enumerate(zip(dues, beguns, windows)):
                        cell = scratch + (pixel + line * BLOCK_PIXELS) * pitch + (channel - start)
                        cell.store(_dot(last[own], right, due.value))
                        if stride == 1:
                            due.value = _dot(last[own], middle, begun.value)
                        (begun if stride == 1 else due).value = _dot(last[own], left)
            for row in loop(rows):
                sums = scratch + row * (BLOCK_PIXELS * pitch)
                job.epilogue.deliver(Block(first + row * width, pixels, start, channels, task, sums, pitch))


def convolve(plan: KernelPlan, x: Tensor, taps: Tensor, window: Window, result: Tensor) -> None:
    """`taps` is a view [3, 3, channels] that is contiguous along the channels."""

    def lower(fused: FusedPointwise) -> list[Call]:
        slide = Slide.of(x, window, result.shape)
        job = Forward(slide, taps, taps.strides[0], taps.strides[1], fused.epilogue(slide.tasks))
        scratch = BAND_ROWS * BLOCK_PIXELS * staggered(BLOCK_CHANNELS)
        return [Call(slide_weights.address(window.stride[0]), job, slide.tasks, scratch)]

    plan.native(lower, [x, taps], [result], columns=(1,))


class Gradient(NamedTuple):
    slide: Slide
    dy: Floats
    dy_pitch: Int
    partials: Floats  # [task][tap][pitch]
    pitch: Int


@kernel(Gradient)
def slide_sums(job: Gradient, task: Value, scratch: Pointer, stride: int) -> None:
    partials = job.partials + task * 9 * job.pitch
    for offset in loop(0, 9 * job.pitch, LANES):
        (partials + offset).store(dsl.zeros())

    for first, pixels, _, column in _blocks(job.slide, task, stride, 1):
        for channel in loop(0, job.slide.channels, LANES):
            cells = [[partials + (3 * i + j) * job.pitch + channel for i in range(3)] for j in range(3)]
            sums = [[Variable(cell.load()) for cell in line] for line in cells]
            earlier = [Variable(dsl.zeros()) for _ in range(3 - stride)]  # the gradients of 1, and of 2, pixels back

            def add(i: Value, gradients: dict[int, Value]) -> None:
                """Input column `i` meets each of these gradients, in the kernel's column that is its key."""
                values = column(i, channel, LANES)  # noqa: B023
                for tap, gradient in gradients.items():
                    for value, total in zip(values, sums[tap]):  # noqa: B023
                        total.value = dsl.fma(value, gradient, total.value)

            for pixel in loop(pixels):
                address = job.dy + (first + pixel) * job.dy_pitch + channel
                (address + job.slide.block_pixels * job.dy_pitch).prefetch()
                gradient = address.load()
                add(pixel * stride, {0: gradient, **{stride + i: each.value for i, each in enumerate(earlier)}})
                if stride == 2:
                    add(pixel * stride + 1, {1: gradient})
                earlier[-1].value, earlier[0].value = earlier[0].value, gradient
            add(pixels * stride, {stride + i: each.value for i, each in enumerate(earlier)})
            if stride == 1:
                add(pixels + 1, {2: earlier[0].value})
            for line, totals in zip(cells, sums):
                for cell, total in zip(line, totals):
                    cell.store(total.value)


def weight_gradient(plan: KernelPlan, x: Tensor, dy: Tensor, window: Window, result: Tensor) -> None:
    slide = Slide.of(x, window, dy.shape)
    partials = Tensor.empty((slide.tasks, 9, staggered(slide.channels)))
    job = Gradient(slide, dy, dy.stride_over((0, 2, 3)), partials, partials.shape[2])
    plan.native(lambda fused: [Call(slide_sums.address(window.stride[0]), job, slide.tasks)], [x, dy], [partials])
    by_channel = partials.narrow(2, 0, slide.channels).transpose(0, 2, 1)
    add_transposed(plan, by_channel, result)
