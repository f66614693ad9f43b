"""The weight gradient of a Winograd convolution.

A task owns a block of channels and outputs, and a range of tiles. It transforms both images a block of tiles at a time,
adds up one product for each point, and transforms the sums back to taps.
"""

from __future__ import annotations

from typing import NamedTuple

from caffelite.backends.cpu import target
from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Ints, Pointer, Value, least, loop, spans
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernels.gemm import depth_parts, product_cycles
from caffelite.backends.cpu.kernels.image import Image
from caffelite.backends.cpu.kernels.matrices import offsets
from caffelite.backends.cpu.kernels.tiles import NO_EPILOGUE, Tiles, Upcoming, multiply_tiles, packed_at
from caffelite.backends.cpu.kernels.toom_cook import Scheme, transform, transforms
from caffelite.backends.cpu.kernels.transposition import add_transposed
from caffelite.backends.cpu.kernels.winograd import Grid, ScratchArea, transform_tile
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import (
    LANES,
    PANEL,
    ceil_div,
    even_size,
    round_up,
    task_count,
)
from caffelite.blob import Shape
from caffelite.ir.plan import Plan
from caffelite.ir.tensor import Tensor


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
    partials: Floats  # [tile part][channel][tap][group][outputs in whole vectors]
    tile_offsets: Ints
    counting: Ints
    multiply: Int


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
    for first, tiles in spans(end, job.block_tiles, start):
        for tile in loop(tiles):
            corner, row = job.grid.corner(first + tile, scheme), inputs + tile * job.inputs.pitch
            transform_tile(
                job.x,
                corner,
                matrices.inputs,
                (group * job.channels + channel, channels),
                row.__add__,
                job.inputs.point_pitch,
            )
            transform_tile(
                job.dy,
                corner,
                matrices.outputs.T,
                (group * job.outputs + output, outputs),
                lambda column: packed_at(panels, tiles, outputs, tile, column),  # noqa: B023
                job.panels.point_pitch,
            )
        for point in loop(scheme.area):
            product = Tiles(
                a=inputs + point * job.inputs.point_pitch,
                row_offsets=job.counting,
                rows=channels,
                depth_offsets=job.tile_offsets,
                depth=tiles,
                b=panels + point * job.panels.point_pitch,
                b_depth=tiles,
                b_start=0,
                upcoming=Upcoming(job.panels.point_pitch, sums),
                columns=outputs,
                c=sums + point * job.sums.point_pitch,
                c_pitch=job.sums.pitch,
                accumulate=first - start,
                epilogue=NO_EPILOGUE,
                row=0,
                column=0,
                slot=0,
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


def weight_gradient(plan: Plan, x: Tensor, dy: Tensor, groups: int, pad: Shape, scheme: Scheme) -> Tensor:
    x, dy, grid = plan.channels_last(x), plan.channels_last(dy), Grid.of(dy.shape, scheme)
    channels, outputs, taps = x.shape[1] // groups, dy.shape[1] // groups, scheme.kernel**2
    cycles = product_cycles(groups * scheme.area, channels, grid.tiles, outputs)
    for sides in ((128, 128), (128, 64), (64, 64), (32, 64), (32, 32)):  # smaller blocks repeat more transforms
        block_channels, block_outputs = even_size(channels, sides[0], LANES), even_size(outputs, sides[1], PANEL)
        blocks = groups * ceil_div(channels, block_channels) * ceil_div(outputs, block_outputs)
        parts = depth_parts(cycles, blocks, 4 * grid.tiles)
        if blocks * parts >= min(task_count(cycles), target.threads):
            break
    partials = Tensor.empty((parts, channels * taps, groups * round_up(outputs, LANES)))

    def lower(fused: FusedPointwise) -> list[Call]:
        block_tiles = even_size(ceil_div(grid.tiles, parts), 96)
        inputs = ScratchArea.of(0, block_tiles, block_channels)
        panels = ScratchArea.of(inputs.end(scheme), block_tiles, block_outputs)
        sums = ScratchArea.of(panels.end(scheme), block_channels + 4, block_outputs)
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
            partials=partials,
            tile_offsets=offsets((block_tiles,), (inputs.pitch,)),
            counting=offsets((block_channels,), (1,)),
            multiply=multiply_tiles.address(False),
        )
        return [Call(correlate_tiles.address(scheme), job, parts * blocks, sums.end(scheme))]

    plan.native(lower, [x, dy], [partials])
    result = Tensor.empty((groups * outputs, channels, scheme.kernel, scheme.kernel))
    by_output = partials.transpose(0, 2, 1)
    if groups == 1 or outputs % LANES == 0:
        return add_transposed(plan, by_output.narrow(1, 0, groups * outputs), result)
    for group in range(groups):
        own = by_output.narrow(1, group * round_up(outputs, LANES), outputs)
        add_transposed(plan, own, result.narrow(0, group * outputs, outputs))
    return result
