"""Finds the tiles on which Winograd's method would spoil results, and convolves those directly.

The method mixes all pixels of a tile, so each output gets a rounding error that is in proportion to the whole tile. A
tile is lopsided if it is not finite, or if one of its windows is tiny or zero beside the rest: at the edge of a mask,
or around a "no data" pixel. Sizes are compared as sums of squares.
"""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import F32, I64, Floats, Int, Ints, Pointer, Value, Variable, least, loop
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.kernels.image import Image
from caffelite.backends.cpu.kernels.matrices import offsets
from caffelite.backends.cpu.kernels.tiles import Tiles, multiply_tiles, packed_at
from caffelite.backends.cpu.kernels.toom_cook import Scheme
from caffelite.backends.cpu.target import LANES, LINE, TILE_ROWS
from caffelite.blob import Shape
from caffelite.ir.tensor import Tensor
from caffelite.ir.window import Window

MOST_SIDE = 8  # of any scheme's tile of inputs
PIXEL_PITCH = 3 * LINE  # holds any scheme's tile of outputs
# How many times a tile may outweigh its lightest window, by the tile's side, since larger schemes magnify errors more.
# Trained nets on photos hardly ever reach 2^12. A weight's gradient sums over all tiles, so it can take more.
OUTPUT_LIMITS, WEIGHT_GRADIENT_LIMIT = {4: 2**18, 6: 2**15, 7: 2**13, 8: 2**12}, 2**26
PAIRED_LIMIT = 2**12


def output_limit(scheme: Scheme) -> int:
    return PAIRED_LIMIT if scheme.paired else OUTPUT_LIMITS[scheme.side]


class Tile(NamedTuple):
    """Where a tile's first output lies, and a range of channels: those of the inputs, or of the outputs to redo."""

    image: Int
    top: Int
    left: Int
    first: Int
    count: Int


class Screen(NamedTuple):
    x: Image
    height: Int  # of the result
    width: Int
    side: Int  # of a tile of outputs
    kernel: Int  # rows and columns that every window is sure to cover
    limit: Int


@kernel(Screen)
def screen_tile(job: Screen, tile_address: Value, verdict: Pointer) -> None:
    """`verdict` comes as a vector that adds up to the tile's squares. Its first value leaves as 1 if it is lopsided."""
    tile = dsl.read_record(Tile, tile_address.pointer(I64))
    whole = dsl.fold_lanes(verdict.load(), operator.add)
    floor = dsl.select(whole < math.inf, whole / job.limit.convert("sitofp", F32), math.nan)
    rows, columns = least(job.height - tile.top, job.side), least(job.width - tile.left, job.side)

    def squares(y: Value, x: Value) -> Value:
        channels, total = job.x.pixel(tile.image, y, x) + tile.first, Variable(dsl.zeros())
        for channel in loop(0, tile.count, LANES):
            values = dsl.first_lanes((channels + channel).load(), tile.count - channel)
            total.value = dsl.fma(values, values, total.value)
        return dsl.fold_lanes(total.value, operator.add)

    lightest = Variable(math.inf)
    for y in loop(0, rows, job.kernel):  # every window holds one of these few pixels, which mostly settles it
        for x in loop(0, columns, job.kernel):
            row, column = tile.top + least(y + job.kernel, rows) - 1, tile.left + least(x + job.kernel, columns) - 1
            lightest.value = least(lightest.value, squares(dsl.most(row, job.x.pad_y), dsl.most(column, job.x.pad_x)))
    with dsl.when(lightest.value < floor):
        pixels, lightest.value = dsl.local_array(MOST_SIDE**2), math.inf
        for y in loop(rows + job.kernel - 1):
            for x in loop(columns + job.kernel - 1):
                pixels[y * MOST_SIDE + x] = squares(tile.top + y, tile.left + x)
        for y in loop(rows):
            for x in loop(columns):
                window = Variable(0.0)
                for i in loop(y, y + job.kernel):
                    for j in loop(x, x + job.kernel):
                        window.value += pixels[i * MOST_SIDE + j]
                lightest.value = least(lightest.value, window.value)
    verdict[0] = dsl.select(lightest.value >= floor, 0.0, 1.0)


class Screening(NamedTuple):
    """A kernel's way to `screen_tile`. Without a function, no tile counts as lopsided."""

    function: Int
    screen: Ints

    @staticmethod
    def of(x: Tensor, pad: Shape, size: Shape, scheme: Scheme, kernel: int, limit: int) -> Screening:
        screen = Screen(Image.of(x, pad), size[0], size[1], scheme.outputs, kernel, limit)
        return Screening(screen_tile.address() if limit else 0, [screen])

    def is_lopsided(self, tile: Tile, squares: Value) -> Value:
        verdict = dsl.local_array(LANES)
        verdict[0] = 0.0
        with dsl.when(self.function.differs(0)):
            verdict.store(squares)
            dsl.call(self.function, self.screen, dsl.write_record(tile), verdict)
        return verdict[0] > 0.0


class Original(NamedTuple):
    """A convolution as it was before its stride was turned into channels."""

    x: Tensor
    weights: Tensor  # [groups, outputs, channels, *kernel]
    window: Window


class Direct(NamedTuple):
    x: Image
    channel_step: Int
    channels: Int  # in a group
    outputs: Int
    weights: Floats
    group_step: Int
    output_offsets: Ints
    channel_offsets: Ints
    taps: Ints  # for the rows and then the columns: the kernel's size, the stride, and the step between weights
    side: Int  # of a tile of outputs
    pitch: Int  # of the pixels that it leaves
    multiply: Int

    @staticmethod
    def of(original: Original, scheme: Scheme, pitch: int) -> Direct:
        x, weights, window = original
        outputs, channels = (offsets(weights.shape[axis:][:1], weights.strides[axis:][:1]) for axis in (1, 2))
        taps = [*zip(window.kernel, window.stride, weights.strides[3:])]
        image = Image.of(x, window.pad), x.strides[1], weights.shape[2], weights.shape[1]
        filters = weights, weights.strides[0], outputs, channels, taps
        return Direct(*image, *filters, scheme.outputs, pitch, multiply_tiles.address(False, False))

    def scratch_size(self) -> int:
        return self.side**2 * self.pitch + (self.channels + self.pitch + TILE_ROWS) * PIXEL_PITCH  # type: ignore[no-any-return]


@kernel(Direct)
def convolve_tile_directly(job: Direct, tile_address: Value, pixels: Pointer) -> None:
    """Leaves [pixel][output] at the start of its scratch memory.

    The weights are the left operand, which is read where it lies, so they need no second packed copy. For each tap, the
    right operand is gathered as [channel][pixel].
    """
    tile, area = dsl.read_record(Tile, tile_address.pointer(I64)), job.side * job.side
    (group, output), panel = divmod(tile.first, job.outputs), pixels + area * job.pitch
    sums = panel + job.channels * PIXEL_PITCH
    height, row_stride, row_step, width, column_stride, column_step = (job.taps[word] for word in range(6))
    for tap in loop(height * width):
        i, j = divmod(tap, width)
        for pixel in loop(area):
            y, x = divmod(pixel, job.side)
            source = job.x.pixel(tile.image, (tile.top + y) * row_stride + i, (tile.left + x) * column_stride + j)
            step = dsl.select(source.address.equals(job.x.zeros.address), 0, job.channel_step)
            first, second = (packed_at(panel, job.channels, area, k, pixel) for k in (0, 1))
            for channel in loop(job.channels):
                first[channel * ((second.address - first.address) >> 2)] = source[
                    (group * job.channels + channel) * step
                ]
        left = job.weights + group * job.group_step + i * row_step + j * column_step
        product = Tiles(
            *(left, job.output_offsets + output, tile.count, job.channel_offsets, job.channels),
            *(panel, job.channels, area, sums, PIXEL_PITCH, tap),
        )
        dsl.call(job.multiply, dsl.write_record(product))
    for pixel in loop(area):
        for column in loop(tile.count):
            pixels[pixel * job.pitch + column] = sums[column * PIXEL_PITCH + pixel]
