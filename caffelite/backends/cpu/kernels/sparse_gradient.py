"""The weight gradient of a 1x1 convolution whose input is rectified: the input's transpose times the output's gradient.

The depth is the pixels. For each block of them, a task transposes its channels of the input, packs its columns of the
gradient, and runs the sparse tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Pointer, Value, least, loop, select, spans
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.kernels.gemm import depth_parts
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.sparse_tiles import (
    BLOCK_DEPTH,
    LEAST_COLUMNS,
    MOST_KEPT_ROWS,
    WIDTH,
    Operands,
    column_spans,
    multiply_block,
    shares,
)
from caffelite.backends.cpu.kernels.tiles import Packing, Source, pack_panels, panel_width
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LINE, PANEL, TARGET, even_size
from caffelite.ir.sizes import ceil_div
from caffelite.ir.tensor import Tensor

BLOCK_COLUMNS = 512  # that share one transposition
LEFT_START = (BLOCK_DEPTH + 1) * WIDTH  # in scratch memory, after the packed gradient
SUMS_START = LEFT_START + (MOST_KEPT_ROWS + 1) * BLOCK_DEPTH


class Correlation(NamedTuple):
    x: Source  # [channel, pixel]
    dy: Source  # [pixel, output]
    dy_pixel: Int
    channels: Int
    pixels: Int
    outputs: Int
    block_channels: Int
    block_outputs: Int
    parts: Int  # of the pixels
    transpose: Int
    pack: Int
    epilogue: Epilogue


def _fetch(
    stretches: list[tuple[Floats, Value, Value]], pixels: Callable[[Value], Iterator[Value]], tile: Value
) -> None:
    """A tile's share of the pixels. Each stretch has a start, a step from pixel to pixel, and a length."""
    for pixel in pixels(tile):
        for start, step, length in stretches:
            for offset in loop(0, length, LINE):
                (start + pixel * step + offset).prefetch()


@kernel(Correlation)
def correlate_sparse(job: Correlation, task: Value, scratch: Pointer) -> None:
    rest, output_block = divmod(task, (job.outputs + job.block_outputs - 1) // job.block_outputs)
    part, channel_block = divmod(rest, (job.channels + job.block_channels - 1) // job.block_channels)
    channel, output = channel_block * job.block_channels, output_block * job.block_outputs
    channels, outputs = (
        least(job.channels - channel, job.block_channels),
        least(job.outputs - output, job.block_outputs),
    )
    (first, end), left = dsl.share(job.pixels, job.parts, part), scratch + LEFT_START
    for pixel, depth in spans(end, BLOCK_DEPTH, first):
        x = job.x.block(pixel * job.x.column_stride, channel)
        dsl.call(job.transpose, dsl.write_record(Packing(x, channels, depth, left, channels)))
        pitch, following = panel_width(depth, BLOCK_DEPTH), least(end - pixel - depth, BLOCK_DEPTH)
        for column, columns in column_spans(outputs):
            dy = job.dy.block(output + column, pixel)
            dsl.call(job.pack, dsl.write_record(Packing(dy, depth, columns, scratch, depth)))
            next_x = x.values + channel + depth * x.column_stride, x.column_stride, select(column > 0, 0, channels)
            next_dy = dy.values + (pixel + depth) * job.dy_pixel, job.dy_pixel, columns
            operands = Operands(
                lambda row: left + row * pitch,  # noqa: B023
                scratch,
                depth,
                0,
                depth,
                partial(_fetch, [next_x, next_dy], shares(following, channels)),
            )
            sums = scratch + SUMS_START + column * MOST_KEPT_ROWS
            block = Block(
                part * job.channels + channel,
                channels,
                output + column,
                columns,
                0,
                sums,
                columns + (PANEL - 1) & -PANEL,
            )
            multiply_block(operands, block, job.epilogue, pixel.equals(first), following.equals(0))


def pays(x: Matrices, dy: Matrices, density: float) -> bool:
    """`density` is a guess. With no dense tile to fall back on, it must lie below the limit."""
    is_large = x.shape[2] >= BLOCK_DEPTH and dy.shape[2] >= LEAST_COLUMNS
    if not is_large or density >= TARGET.instructions.most_tile_density:
        return False
    return all(each.view.stride_over(range(1, each.split)) is not None for each in (x, dy))


def partial_gradients(plan: KernelPlan, x: Matrices, dy: Matrices) -> Tensor:
    """Partial sums [parts, channels, outputs], from matrices that have a row for each pixel, evenly spaced."""
    (_, pixels, channels), outputs = x.shape, dy.shape[2]
    block_channels = even_size(channels, MOST_KEPT_ROWS & -LINE, LINE)
    block_outputs = even_size(outputs, BLOCK_COLUMNS, PANEL)
    blocks = ceil_div(channels, block_channels) * ceil_div(outputs, block_outputs)
    parts = depth_parts(1, channels, pixels, outputs, blocks)
    partials = Tensor.empty((parts, channels, outputs))

    def lower(fused: FusedPointwise) -> list[Call]:
        operands = x.T.source(), dy.source(), dy.T.source().column_stride
        sizes = channels, pixels, outputs, block_channels, block_outputs, parts
        packers = pack_panels.address(BLOCK_DEPTH, False), pack_panels.address(PANEL, False)
        job = Correlation(*operands, *sizes, *packers, fused.epilogue(1))
        return [Call(correlate_sparse.address(), job, parts * blocks, SUMS_START + block_outputs * MOST_KEPT_ROWS)]

    plan.native(lower, [x.view, dy.view], [partials], (2,))
    return partials
