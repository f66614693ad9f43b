"""The weight gradient of a Winograd convolution.

A task owns a block of channels and outputs, and a range of tiles. It transforms both images a block of tiles at a time,
adds up one product for each point, and transforms the sums back to taps. Lopsided tiles are summed apart, directly.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.bf16 import PairPointer
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Ints, Pointer, Value, Variable, least, loop, spans
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.gemm import product_cycles
from caffelite.backends.cpu.kernels.image import Image
from caffelite.backends.cpu.kernels.matrices import offsets
from caffelite.backends.cpu.kernels.tiles import Tiles, Upcoming, multiply_tiles, packed_at
from caffelite.backends.cpu.kernels.toom_cook import Scheme, transform, transforms
from caffelite.backends.cpu.kernels.transposition import add_transposed
from caffelite.backends.cpu.kernels.winograd import Grid, ScratchArea, transform_tile
from caffelite.backends.cpu.kernels.winograd_repair import WEIGHT_GRADIENT_LIMIT, Screening, Tile
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import LANES, PANEL, even_size, task_count
from caffelite.blob import Shape
from caffelite.ir.sizes import ceil_div, deferred, round_up
from caffelite.ir.tensor import Tensor
from caffelite.support import cores


class WeightGradient(NamedTuple):
    x: Image
    dy: Image
    grid: Grid
    groups: Int
    channels: Int
    outputs: Int
    tile_parts: Int
    block_tiles: Int
    block_channels: Int
    block_outputs: Int
    inputs: ScratchArea
    panels: ScratchArea
    sums: ScratchArea
    direct: ScratchArea  # the lopsided tiles' sums, with a point for each tap
    screening: Screening
    partials: Floats  # [tile part][channel][tap][group][outputs in whole vectors]
    tile_offsets: Ints
    counting: Ints
    multiply: Int
    multiply_floats: Int


def _correlate_directly(
    job: WeightGradient, x: Tile, dy: Tile, scratch: Pointer, accumulate: Value, scheme: Scheme
) -> None:
    """For each tap, one product of [channel][pixel] and [pixel][output]."""
    area, direct = scheme.outputs**2, scratch + job.direct.start
    panel, pixel_offsets = direct + scheme.kernel**2 * job.direct.point_pitch, dsl.local_array(area, dsl.I64)
    for tap in loop(scheme.kernel**2):
        for pixel in loop(area):
            top, left = x.top + pixel // scheme.outputs, x.left + pixel % scheme.outputs
            source = job.x.pixel(x.image, top + tap // scheme.kernel, left + tap % scheme.kernel)
            is_output = (top < job.dy.height) & (left < job.dy.width)
            pixel_offsets[pixel] = dsl.select(is_output, source, job.x.zeros).address >> 2
            for column in loop(0, dsl.select(tap.equals(0), dy.count, 0), LANES):
                gradients = job.dy.pixel(dy.image, top, left) + dy.first + column
                packed_at(panel, area, dy.count, pixel, column).store(gradients.load())
        left_operand = x.first * 4, job.counting, x.count, pixel_offsets, area  # the offsets are whole addresses
        sums = direct + tap * job.direct.point_pitch, job.direct.pitch, accumulate
        dsl.call(job.multiply_floats, dsl.write_record(Tiles(*left_operand, panel, area, dy.count, *sums)))


@kernel(WeightGradient)
def correlate_tiles(job: WeightGradient, task: Value, scratch: Pointer, scheme: Scheme) -> None:
    """The forward formula read the other way:  dw = G^T [sum over tiles of (B^T x B) * (A dy A^T)] G."""
    rest, output_block = divmod(task, (job.outputs + job.block_outputs - 1) // job.block_outputs)
    rest, channel_block = divmod(rest, (job.channels + job.block_channels - 1) // job.block_channels)
    tile_part, group = divmod(rest, job.groups)
    start, end = dsl.share(job.grid.tiles, job.tile_parts, tile_part)
    channel, output = channel_block * job.block_channels, output_block * job.block_outputs
    channels, outputs = (
        least(job.channels - channel, job.block_channels),
        least(job.outputs - output, job.block_outputs),
    )
    inputs, panels, sums = (scratch + stage.start for stage in (job.inputs, job.panels, job.sums))
    matrices = transforms(scheme)
    redone = Variable(0)
    for first, tiles in spans(end, job.block_tiles, start):
        for tile in loop(tiles):
            corner, step = job.grid.corner(first + tile, scheme), tile // 2 if scheme.paired else tile
            row = inputs + step * job.inputs.pitch
            x, dy = (
                Tile(*corner, group * job.channels + channel, channels),
                Tile(*corner, group * job.outputs + output, outputs),
            )
            left, right = (PairPointer.to(cells, tile) if scheme.paired else cells for cells in (row, panels))
            squares = transform_tile(job.x, x, matrices.inputs, left.__add__, job.inputs.point_pitch)
            panel_cell = partial(packed_at, right, scheme.steps(tiles), outputs, step)
            transform_tile(job.dy, dy, matrices.outputs.T, panel_cell, job.panels.point_pitch)
            with dsl.when(job.screening.is_lopsided(x, squares)):
                _correlate_directly(job, x, dy, scratch, redone.value, scheme)
                redone.value += 1
                for point in loop(scheme.area):
                    for column in loop(0, channels, LANES):
                        (left + point * job.inputs.point_pitch + column).store(dsl.zeros())
        for point in loop(scheme.area):
            product = Tiles(
                a=inputs + point * job.inputs.point_pitch,
                row_offsets=job.counting,
                rows=channels,
                depth_offsets=job.tile_offsets,
                depth=scheme.steps(tiles),
                b=panels + point * job.panels.point_pitch,
                b_depth=scheme.steps(tiles),
                upcoming=Upcoming(job.panels.point_pitch, sums),
                columns=outputs,
                c=sums + point * job.sums.point_pitch,
                c_pitch=job.sums.pitch,
                accumulate=first - start,
            )
            dsl.call(job.multiply, dsl.write_record(product))
    group_pitch = (job.outputs + (LANES - 1)) & -LANES
    tap_pitch = job.groups * group_pitch
    for row in loop(channels):
        taps = (
            job.partials
            + (tile_part * job.channels + channel + row) * scheme.kernel**2 * tap_pitch
            + group * group_pitch
        )
        for column in loop(0, outputs, LANES):
            source, cell = sums + row * job.sums.pitch + column, taps + output + column
            transform(
                matrices.weights.T,
                lambda i, j: (source + (j + i * scheme.side) * job.sums.point_pitch).load(),  # noqa: B023
                lambda i, j, vector: (cell + (i * scheme.kernel + j) * tap_pitch).store(vector),  # noqa: B023
            )
            for tap in loop(dsl.select(redone.value > 0, scheme.kernel**2, 0)):
                direct = scratch + job.direct.start + tap * job.direct.point_pitch + row * job.direct.pitch + column
                (cell + tap * tap_pitch).store((cell + tap * tap_pitch).load() + direct.load())


@deferred
def _cut(groups: int, tiles: int, channels: int, outputs: int, area: int) -> tuple[int, int, int, int]:
    """The parts of the tiles, the number of blocks, and the channels and outputs in a block."""
    tasks = task_count(product_cycles(groups * area, channels, tiles, outputs))
    for sides in ((128, 128), (128, 64), (64, 64), (32, 64), (32, 32)):  # smaller blocks repeat more transforms
        block_channels, block_outputs = even_size(channels, sides[0], LANES), even_size(outputs, sides[1], PANEL)
        blocks = groups * ceil_div(channels, block_channels) * ceil_div(outputs, block_outputs)
        parts = max(1, min(ceil_div(min(tasks, 2 * cores.threads), blocks), tiles // 32))
        if blocks * parts >= min(tasks, cores.threads):
            break
    return parts, blocks, block_channels, block_outputs


def weight_gradient(
    plan: KernelPlan, x: Tensor, dy: Tensor, groups: int, pad: Shape, result: Tensor, scheme: Scheme
) -> None:
    """The images are channels-last."""
    grid, taps = Grid.of(dy.shape, scheme), scheme.kernel**2
    channels, outputs = x.shape[1] // groups, dy.shape[1] // groups
    parts, blocks, block_channels, block_outputs = _cut(groups, grid.tiles, channels, outputs, scheme.area)
    partials = Tensor.empty((parts, channels * taps, groups * round_up(outputs, LANES)))

    def lower(fused: FusedPointwise) -> list[Call]:
        block_tiles = even_size(ceil_div(grid.tiles, parts), 96 * (1 + scheme.paired))
        inputs = ScratchArea.of(0, scheme.steps(block_tiles), block_channels)
        panels = ScratchArea.of(inputs.end(scheme), scheme.steps(block_tiles), block_outputs)
        sums = ScratchArea.of(panels.end(scheme), block_channels + 4, block_outputs)
        direct = ScratchArea.of(sums.end(scheme), block_channels + 4, block_outputs)
        job = WeightGradient(
            x=Image.of(x, pad),
            dy=Image.of(dy, (0, 0)),
            grid=grid,
            groups=groups,
            channels=channels,
            outputs=outputs,
            tile_parts=parts,
            block_tiles=block_tiles,
            block_channels=block_channels,
            block_outputs=block_outputs,
            inputs=inputs,
            panels=panels,
            sums=sums,
            direct=direct,
            screening=Screening.of(x, pad, dy.shape[2:], scheme, scheme.kernel, WEIGHT_GRADIENT_LIMIT),
            partials=partials,
            tile_offsets=offsets((block_tiles,), (inputs.pitch,)),
            counting=offsets((block_channels,), (1,)),
            multiply=multiply_tiles.address(False, scheme.paired),
            multiply_floats=multiply_tiles.address(False, False),
        )
        scratch = direct.start + taps * direct.point_pitch + scheme.outputs**2 * direct.pitch
        return [Call(correlate_tiles.address(scheme), job, parts * blocks, scratch)]

    plan.native(lower, [x, dy], [partials])
    by_output = partials.transpose(0, 2, 1)
    if groups == 1 or outputs % LANES == 0:
        add_transposed(plan, by_output.narrow(1, 0, groups * outputs), result)
        return
    for group in range(groups):
        own = by_output.narrow(1, group * round_up(outputs, LANES), outputs)
        add_transposed(plan, own, result.narrow(0, group * outputs, outputs))
