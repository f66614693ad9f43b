"""Winograd convolution, for square kernels at stride 1, channels-last.

A task takes a block of tiles through all three stages in its own scratch memory: transform the inputs to
[point][tile][channel], multiply by the weights [group][point][panels] once for each point, and transform back.
A tile on which that would spoil results is convolved directly in place of the last stage.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.bf16 import HalfPointer
from caffelite.backends.cpu.compiler.dsl import Floats, Int, Ints, Pointer, Value, Variable, least, loop, select, spans
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.epilogue import Block, Epilogue
from caffelite.backends.cpu.kernels.gemm import PANELS_IN_CACHE, product_cycles
from caffelite.backends.cpu.kernels.image import Image
from caffelite.backends.cpu.kernels.matrices import offsets
from caffelite.backends.cpu.kernels.tiles import Tiles, Upcoming, multiply_tiles
from caffelite.backends.cpu.kernels.toom_cook import Scheme, transform, transforms
from caffelite.backends.cpu.kernels.winograd_repair import (
    Direct,
    Original,
    Screening,
    Tile,
    convolve_tile_directly,
    output_limit,
)
from caffelite.backends.cpu.kernels.winograd_weights import transformed_weights
from caffelite.backends.cpu.schedule.balance import balanced
from caffelite.backends.cpu.schedule.calls import Call
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.target import (
    LANES,
    LEVEL2,
    LINE,
    PANEL,
    TILE_ROWS,
    even_size,
    staggered,
    task_count,
)
from caffelite.blob import Shape
from caffelite.ir.operations import Accuracy
from caffelite.ir.sizes import ceil_div, deferred, round_up
from caffelite.ir.tensor import Tensor
from caffelite.support import cores

SCHEMES = [Scheme(*sizes) for sizes in ((2, 3), (4, 3), (6, 3), (3, 4), (5, 4), (2, 5), (4, 5), (5, 3))]
# These magnify their operands' rounding errors 1.7, 2.6 and 5 times.
SCHEMES += [Scheme(outputs, 3, paired=True) for outputs in (2, 3, 4)]
MOST_BLOCK_TILES = 96
SQUARE_CHAINS = 4  # independent sums, which hide the latency of an addition


class Grid(NamedTuple):
    down: Int
    across: Int
    tiles: Int

    @staticmethod
    def of(shape: Shape, scheme: Scheme) -> Grid:
        down, across = (ceil_div(size, scheme.outputs) for size in shape[2:])
        return Grid(down, across, shape[0] * down * across)

    def corner(self, tile: Value, scheme: Scheme) -> tuple[Value, Value, Value]:
        line, x = divmod(tile, self.across)
        image, y = divmod(line, self.down)
        return image, y * scheme.outputs, x * scheme.outputs


def transform_tile(image: Image, tile: Tile, matrix: Any, cell: Any, point_pitch: Value) -> Value:
    """Transform the channels of one tile. `cell(channel)` points to where the first point's vector is stored.

    Returns a vector that adds up to the sum of the tile's squares.
    """
    side, size = matrix.shape
    pixels, total = dsl.local_array(size * size, dsl.I64), Variable(dsl.zeros())
    for i in loop(size):
        for j in range(size):
            pixels[i * size + j] = (image.pixel(tile.image, tile.top + i, tile.left + j) + tile.first).address

    def transform_channels(channel: Value) -> None:
        base, squares = cell(channel), [Variable(dsl.zeros()) for _ in range(SQUARE_CHAINS)]

        def load(i: int, j: Value) -> Value:
            place = pixels[j + i * size].pointer() + channel
            (place + image.pixel_pitch * size).prefetch()  # for the next tiles
            vector, own = place.load(), squares[i % SQUARE_CHAINS]
            own.value = dsl.fma(vector, vector, own.value)
            return vector

        transform(matrix, load, lambda i, j, vector: (base + (i * side + j) * point_pitch).store(vector))
        total.value += dsl.first_lanes(sum(own.value for own in squares), tile.count - channel)  # type: ignore[arg-type]

    for channel in loop(0, tile.count, LANES):
        transform_channels(channel)
    return total.value


class ScratchArea(NamedTuple):
    """An area of scratch memory, [point][row][pitch]."""

    start: Int
    point_pitch: Int
    pitch: Int

    @staticmethod
    def of(start: int, rows: int, columns: int) -> ScratchArea:
        return ScratchArea(start, staggered(rows * staggered(columns)), staggered(columns))

    def end(self, scheme: Scheme) -> int:
        return self.start + scheme.area * self.point_pitch


class Convolution(NamedTuple):
    x: Image
    grid: Grid
    height: Int
    width: Int
    weights: Floats
    point_pitch: Int
    groups: Int
    channels: Int
    outputs: Int
    tile_parts: Int
    output_parts: Int
    block_tiles: Int
    block_outputs: Int
    inputs: ScratchArea
    sums: ScratchArea
    pixels_start: Int
    tile_offsets: Ints
    counting: Ints
    multiply: Int
    screening: Screening
    redo: Int  # the kernel for lopsided tiles
    direct: Ints  # its arguments
    epilogue: Epilogue


@kernel(Convolution)
def convolve_tiles(job: Convolution, task: Value, scratch: Pointer, scheme: Scheme) -> None:
    rest, output_part = divmod(task, job.output_parts)
    tile_part, group = divmod(rest, job.groups)
    start, end = dsl.share(job.grid.tiles, job.tile_parts, tile_part)
    first_output, end_output = (
        p * PANEL for p in dsl.share((job.outputs + (PANEL - 1)) // PANEL, job.output_parts, output_part)
    )
    inputs, sums, pixels = scratch + job.inputs.start, scratch + job.sums.start, scratch + job.pixels_start
    weights, side = job.weights + group * scheme.area * job.point_pitch, scheme.outputs

    weights_end, end_output = weights + scheme.area * job.point_pitch, least(end_output, job.outputs)

    depth = scheme.steps(job.channels)
    lopsided = dsl.local_array(MOST_BLOCK_TILES + TILE_ROWS, dsl.I64)

    def finish(tile: Value, source: Pointer, column: Value, columns: Value, is_lopsided: Value) -> None:
        image, top, left = job.grid.corner(tile, scheme)
        corner = (image * job.height + top) * job.width + left
        height, width = least(job.height - top, side), least(job.width - left, side)
        for output in loop(0, columns, LANES):
            with dsl.when((output % LINE).equals(0)):
                for y in loop(height):
                    job.epilogue.prefetch(corner + y * job.width + side, side, column + output, 1)
            transform(
                transforms(scheme).outputs,
                lambda i, j: (source + (j + i * scheme.side) * job.sums.point_pitch + output).load(),  # noqa: B023
                lambda i, j, vector: (pixels + (i * side + j) * job.sums.pitch + output).store(vector),  # noqa: B023
            )
        with dsl.when(is_lopsided):
            dsl.call(job.redo, job.direct, dsl.write_record(Tile(image, top, left, column, columns)), pixels)
        for y in loop(height):
            row = pixels + y * side * job.sums.pitch
            job.epilogue.deliver(Block(corner + y * job.width, width, column, columns, tile_part, row, job.sums.pitch))

    for first, tiles in spans(end, job.block_tiles, start):
        for tile in loop(tiles):
            own = Tile(*job.grid.corner(first + tile, scheme), group * job.channels, job.channels)
            row, point_pitch = inputs + tile * job.inputs.pitch, job.inputs.point_pitch
            if scheme.paired:
                row, point_pitch = HalfPointer.to(row), 2 * point_pitch
            squares = transform_tile(job.x, own, transforms(scheme).inputs, row.__add__, point_pitch)
            lopsided[tile] = job.screening.is_lopsided(own, squares).convert("zext", dsl.I64)
        for output, outputs in spans(end_output, job.block_outputs, first_output):
            next_block = select(output + outputs < end_output, outputs, first_output - output) * depth
            next_block -= (scheme.area - 1) * job.point_pitch
            for point in loop(scheme.area):
                product = Tiles(
                    a=inputs + point * job.inputs.point_pitch,
                    row_offsets=job.tile_offsets,
                    rows=tiles,
                    depth_offsets=job.counting,
                    depth=depth,
                    b=weights + point * job.point_pitch + output * depth,
                    b_depth=depth,
                    upcoming=Upcoming(select(point < scheme.area - 1, job.point_pitch, next_block), weights_end),
                    columns=outputs,
                    c=sums + point * job.sums.point_pitch,
                    c_pitch=job.sums.pitch,
                    accumulate=0,
                )
                dsl.call(job.multiply, dsl.write_record(product))
            for tile in loop(tiles):
                finish(
                    first + tile,
                    sums + tile * job.sums.pitch,
                    group * job.outputs + output,
                    outputs,
                    lopsided[tile] > 0,
                )


@deferred
def _cut(groups: int, tiles: int, channels: int, outputs: int, area: int) -> tuple[int, int, int, int]:
    """The parts of the tiles and of the outputs, and the tiles and outputs in a block."""
    block_outputs = even_size(outputs, min(128, PANELS_IN_CACHE // channels), PANEL)
    # Weights that come from main memory need more tiles to hide behind than those that stay in cache.
    least_tiles = 24 if groups * area * channels * round_up(outputs, LANES) < 8 * LEVEL2 else 54
    most_tiles = max(least_tiles, min(MOST_BLOCK_TILES, LEVEL2 // 2 // (area * (channels + block_outputs))))
    wanted = task_count(product_cycles(groups * area, tiles, channels, outputs))
    tile_parts = max(1, min(ceil_div(wanted, groups), tiles // least_tiles))
    tile_parts, output_parts = balanced((tile_parts, 1), (tiles, outputs), groups, min(wanted, cores.threads))
    return tile_parts, output_parts, even_size(ceil_div(tiles, tile_parts), most_tiles + TILE_ROWS), block_outputs


def convolve(
    plan: KernelPlan,
    x: Tensor,
    weights: Tensor,
    pad: Shape,
    result: Tensor,
    scheme: Scheme,
    original: Original,
    accuracy: Accuracy,
) -> None:
    """`weights` is any view of [groups, outputs, channels, r, r]."""
    (groups, outputs, channels), shape, grid = weights.shape[:3], result.shape, Grid.of(result.shape, scheme)
    points = plan.derived(scheme, weights, lambda plan: transformed_weights(plan, weights, scheme))
    limit = 0 if accuracy == "overall" else output_limit(scheme)
    covered = min(kernel // stride for kernel, stride in zip(original.window.kernel, original.window.stride))

    def lower(fused: FusedPointwise) -> list[Call]:
        depth = scheme.steps(channels)
        tile_parts, output_parts, block_tiles, block_outputs = _cut(groups, grid.tiles, depth, outputs, scheme.area)
        inputs = ScratchArea.of(0, block_tiles, depth)
        sums = ScratchArea.of(inputs.end(scheme), block_tiles + 2, block_outputs)
        direct = Direct.of(original, scheme, sums.pitch)
        job = Convolution(
            x=Image.of(x, pad),
            grid=grid,
            height=shape[2],
            width=shape[3],
            weights=points,
            point_pitch=points.shape[2],
            groups=groups,
            channels=channels,
            outputs=outputs,
            tile_parts=tile_parts,
            output_parts=output_parts,
            block_tiles=block_tiles,
            block_outputs=block_outputs,
            inputs=inputs,
            sums=sums,
            pixels_start=sums.end(scheme) + TILE_ROWS * sums.pitch,
            tile_offsets=offsets((block_tiles,), (inputs.pitch,)),
            counting=offsets((channels,), (1,)),
            multiply=multiply_tiles.address(False, scheme.paired),
            screening=Screening.of(x, pad, shape[2:], scheme, covered, limit),
            redo=convolve_tile_directly.address(),
            direct=[direct],
            epilogue=fused.epilogue(tile_parts),
        )
        scratch = job.pixels_start + direct.scratch_size()
        return [Call(convolve_tiles.address(scheme), job, tile_parts * groups * output_parts, scratch)]

    plan.native(lower, [x, points, original.x, original.weights], [result], (1,))
