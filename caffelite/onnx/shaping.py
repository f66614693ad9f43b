"""Converters of the layers that move, select or reduce values."""

from __future__ import annotations

import itertools

from caffelite.layers.base import BaseLayer, canonical_axis
from caffelite.layers.branching import Concat
from caffelite.layers.ranking import ArgMax
from caffelite.layers.rearranging import CropCenter, Permute, ShuffleChannel
from caffelite.layers.reshaping import Crop, Slice, Tile
from caffelite.onnx.graph import FLOAT, TO_THE_END, Step, converts
from caffelite.proto.caffe_pb2 import ReductionParameter

REDUCTIONS = {
    ReductionParameter.SUM: "ReduceSum",
    ReductionParameter.ASUM: "ReduceL1",
    ReductionParameter.SUMSQ: "ReduceSumSquare",
    ReductionParameter.MEAN: "ReduceMean",
}


@converts("Split", "Silence")
def split(step: Step, layer: BaseLayer) -> list[str]:
    return [step.x] * len(step.tops)


@converts("Parameter")
def parameter(step: Step, layer: BaseLayer) -> str:
    return step.constant(step.params[0])


@converts("Flatten", "Reshape")
def reshape(step: Step, layer: BaseLayer) -> str:
    return step.as_top(step.x)


@converts("Concat")
def concat(step: Step, layer: Concat) -> str:
    return step.op("Concat", *step.inputs, axis=layer.axis)


@converts("Slice")
def slice_(step: Step, layer: Slice) -> list[str]:
    if not layer.points:
        return step.ops("Split", layer.parts, step.x, axis=layer.axis)
    bounds = itertools.pairwise([0, *layer.points, TO_THE_END])
    return [step.op("Slice", step.x, [start], [end], [layer.axis]) for start, end in bounds]


@converts("Crop")
def crop(step: Step, layer: Crop) -> str:
    shape, size = step.bottoms[0], step.tops[0]
    axis = canonical_axis(layer.message.crop_param.axis, shape)
    starts = layer.offsets(shape, size)[axis:]
    if size[axis:] == step.other_tops[0][axis:]:
        ends = step.constant([start + length for start, length in zip(starts, size[axis:])])
    else:
        ends = step.op("Add", step.op("Shape", step.inputs[1], start=axis), starts)
    return step.op("Slice", step.x, starts, ends, range(axis, len(shape)))


@converts("CropCenter")
def crop_center(step: Step, layer: CropCenter) -> str:
    return step.op("Slice", step.x, list(layer.margins), [-margin or TO_THE_END for margin in layer.margins])


@converts("Tile")
def tile(step: Step, layer: Tile) -> str:
    return step.op("Tile", step.x, [top // bottom for top, bottom in zip(step.tops[0], step.bottoms[0])])


@converts("Permute")
def permute(step: Step, layer: Permute) -> str:
    return step.op("Transpose", step.x, perm=layer.order(step.bottoms[0]))


@converts("ShuffleChannel")
def shuffle_channel(step: Step, layer: ShuffleChannel) -> str:
    grouped = step.reshape(step.x, 0, layer.groups, step.bottoms[0][1] // layer.groups, -1)
    return step.as_top(step.op("Transpose", grouped, perm=[0, 2, 1, 3]))


@converts("BatchReindex")
def batch_reindex(step: Step, layer: BaseLayer) -> str:
    return step.op("Gather", step.x, step.indices(1))


@converts("Reduction")
def reduction(step: Step, layer: BaseLayer) -> str:
    settings, rows = layer.message.reduction_param, step.op("Flatten", step.x, axis=len(step.tops[0]))
    kind = REDUCTIONS[settings.operation]
    reduced = step.op(kind, rows, [1]) if kind == "ReduceSum" else step.op(kind, rows, axes=[1])
    return step.affine(step.as_top(reduced), settings.coeff)


@converts("ArgMax")
def argmax(step: Step, layer: ArgMax) -> str:
    step.jumps()
    x, axis = (step.op("Flatten", step.x), 1) if layer.axis is None else (step.x, layer.axis % len(step.bottoms[0]))
    backwards = step.op("Slice", x, [-1], [-TO_THE_END], [axis], [-1])  # of equal values, Caffe takes the last
    values, places = step.ops("TopK", 2, backwards, [layer.top_k], axis=axis)
    last = step.op("Sub", step.op("Shape", x, start=axis, end=axis + 1), 1)
    positions = step.op("Cast", step.op("Sub", last, places), to=FLOAT)
    if layer.axis is not None:
        return values if layer.gives_values else positions
    return step.as_top(step.op("Concat", positions, values, axis=1) if layer.gives_values else positions)
