"""Converters of the layers that move, select or reduce values."""

from __future__ import annotations

import itertools
import math
from functools import partial, reduce

from caffelite.layers.base import BaseLayer, canonical_axis
from caffelite.layers.branching import Concat
from caffelite.layers.cropping import Crop, CropCenter, Slice
from caffelite.layers.ranking import ArgMax
from caffelite.layers.reshaping import Permute, Reorg, Reverse, ShuffleChannel, Tile
from caffelite.onnx.exporting.graph import FLOAT, TO_THE_END, LayerWriter, converts
from caffelite.proto.caffe_pb2 import ReductionParameter

REDUCTIONS = {
    ReductionParameter.SUM: "ReduceSum",
    ReductionParameter.ASUM: "ReduceL1",
    ReductionParameter.SUMSQ: "ReduceSumSquare",
    ReductionParameter.MEAN: "ReduceMean",
}


@converts("Split", "Silence")
def split(writer: LayerWriter, layer: BaseLayer) -> list[str]:
    return [writer.x] * len(writer.tops)


@converts("Parameter")
def parameter(writer: LayerWriter, layer: BaseLayer) -> str:
    return writer.constant(writer.params[0])


@converts("Flatten", "Reshape")
def reshape(writer: LayerWriter, layer: BaseLayer) -> str:
    return writer.as_top(writer.x, writer.bottoms[0])


@converts("Concat")
def concat(writer: LayerWriter, layer: Concat) -> str:
    return writer.op("Concat", *writer.inputs, axis=layer.axis)


@converts("Slice")
def slice_(writer: LayerWriter, layer: Slice) -> list[str]:
    if not layer.points:
        return writer.ops("Split", layer.parts, writer.x, axis=layer.axis)
    bounds = itertools.pairwise([0, *layer.points, TO_THE_END])
    return [writer.op("Slice", writer.x, [start], [end], [layer.axis]) for start, end in bounds]


@converts("Crop")
def crop(writer: LayerWriter, layer: Crop) -> str:
    shape, size = writer.bottoms[0], writer.tops[0]
    axis = canonical_axis(layer.message.crop_param.axis, shape)
    starts = layer.offsets(shape, size)[axis:]
    ends = [start + length for start, length in zip(starts, size[axis:])]
    return writer.op("Slice", writer.x, starts, ends, range(axis, len(shape)))


@converts("CropCenter")
def crop_center(writer: LayerWriter, layer: CropCenter) -> str:
    return writer.op("Slice", writer.x, list(layer.margins), [-margin or TO_THE_END for margin in layer.margins])


@converts("Tile")
def tile(writer: LayerWriter, layer: Tile) -> str:
    repeats = [1] * len(writer.tops[0])
    repeats[layer.axis] = layer.tiles
    return writer.op("Tile", writer.x, repeats)


@converts("Permute", "Transpose")
def permute(writer: LayerWriter, layer: Permute) -> str:
    return writer.op("Transpose", writer.x, perm=layer.order(writer.bottoms[0]))


def _backwards(writer: LayerWriter, x: str, axis: int) -> str:
    return writer.op("Slice", x, [-1], [-TO_THE_END], [axis], [-1])


@converts("Reverse", "Flip")
def reverse(writer: LayerWriter, layer: Reverse) -> str:
    return reduce(partial(_backwards, writer), layer.axes(writer.bottoms[0]), writer.x)


@converts("Reorg")
def reorg(writer: LayerWriter, layer: Reorg) -> str:
    if layer.spreads:
        return writer.op("DepthToSpace", writer.x, blocksize=layer.stride)
    (_, channels, height, width), stride = writer.bottoms[0], layer.stride
    spread = writer.reshape(writer.x, 0, channels // stride**2, height * stride, width * stride)
    return writer.as_top(writer.op("SpaceToDepth", spread, blocksize=stride), writer.bottoms[0][:1])


@converts("ShuffleChannel")
def shuffle_channel(writer: LayerWriter, layer: ShuffleChannel) -> str:
    grouped = writer.reshape(writer.x, 0, layer.groups, writer.bottoms[0][1] // layer.groups, -1)
    return writer.as_top(writer.op("Transpose", grouped, perm=[0, 2, 1, 3]))


@converts("BatchReindex")
def batch_reindex(writer: LayerWriter, layer: BaseLayer) -> str:
    return writer.op("Gather", writer.x, writer.indices(1))


@converts("Reduction")
def reduction(writer: LayerWriter, layer: BaseLayer) -> str:
    settings, rows = layer.message.reduction_param, writer.op("Flatten", writer.x, axis=len(writer.tops[0]))
    kind = REDUCTIONS[settings.operation]
    reduced = writer.op(kind, rows, [1]) if kind == "ReduceSum" else writer.op(kind, rows, axes=[1])
    return writer.affine(writer.as_top(reduced), settings.coeff)


@converts("ArgMax")
def argmax(writer: LayerWriter, layer: ArgMax) -> str:
    writer.jumps()
    x, axis = (
        (writer.op("Flatten", writer.x), 1) if layer.axis is None else (writer.x, layer.axis % len(writer.bottoms[0]))
    )
    backwards = _backwards(writer, x, axis)  # of equal values, Caffe takes the last
    values, places = writer.ops("TopK", 2, backwards, [layer.top_k], axis=axis)
    last = [(math.prod(writer.bottoms[0][1:]) if layer.axis is None else writer.bottoms[0][axis]) - 1]
    positions = writer.op("Cast", writer.op("Sub", last, places), to=FLOAT)
    if layer.axis is not None:
        return values if layer.gives_values else positions
    return writer.as_top(writer.op("Concat", positions, values, axis=1) if layer.gives_values else positions)
