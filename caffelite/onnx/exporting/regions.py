"""Converters of Faster R-CNN's and R-FCN's layers. Comments give shapes: N images of H by W, A anchors, R regions."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir.sizes import least, present
from caffelite.layers.detection.proposals import Proposal
from caffelite.layers.detection.regions import PSROIPooling, ROIPooling
from caffelite.onnx.exporting.graph import FLOAT, LayerWriter, converts
from caffelite.onnx.exporting.suppression import listed, picked, some_offsets, suppressed


def _some_regions(scale: float, random: np.random.Generator, shape: Shape) -> Array:
    corners = np.sort(random.uniform(0, 16 / scale, (shape[0], 2, 2)), axis=1).reshape(-1, 4)
    return np.insert(corners, 0, 0, axis=1).reshape(shape)


def _regions(writer: LayerWriter, scale: float) -> str:
    """[R, 5]"""
    writer.graph.indices.add(writer.inputs[1])
    is_given = any(writer.inputs[1] == value for value, _ in writer.graph.inputs.values())
    writer.jumps(None, partial(_some_regions, scale) if is_given else None)
    return writer.reshape(writer.inputs[1], -1, 5)


@converts("ROIPooling")
def roi_pooling(writer: LayerWriter, layer: ROIPooling) -> str:
    regions = _regions(writer, layer.scale)
    return writer.op("MaxRoiPool", writer.x, regions, pooled_shape=layer.size, spatial_scale=layer.scale)


def _shares(writer: LayerWriter, layer: PSROIPooling, first: str, last: str, length: int) -> str:
    """[bins, length, R]: the weight of each row or column in each bin's mean."""
    op, bins = writer.op, layer.size[0]
    first, last = (op("Mul", op("Sign", x), op("Floor", writer.affine(op("Abs", x), 1, 0.5))) for x in (first, last))
    start, end = writer.affine(first, layer.scale), writer.affine(writer.affine(last, 1, 1), layer.scale)
    step = op("Div", op("Max", op("Sub", end, start), 0.1), float(bins))
    edges = op("Add", op("Mul", writer.positions(bins + 1, 1, 1), step), start)
    starts, ends = op("Floor", op("Slice", edges, [0], [bins])), op("Ceil", op("Slice", edges, [1], [bins + 1]))
    places = writer.positions(length, 1)
    inside = op("Cast", op("And", op("GreaterOrEqual", places, starts), op("Less", places, ends)), to=FLOAT)
    return op("Div", inside, op("Max", op("ReduceSum", inside, [1]), 1.0))


@converts("PSROIPooling")
def psroi_pooling(writer: LayerWriter, layer: PSROIPooling) -> str:
    """ONNX has no such operator. The mean across a bin is a product of matrices, and that down it a weighted sum."""
    op, (count, _, height, width), bins = writer.op, writer.bottoms[0], layer.size[0]
    regions = _regions(writer, layer.scale)
    images, left, top, right, bottom = (op("Gather", regions, column, axis=1) for column in range(5))
    x = writer.reshape(writer.x, 0, layer.outputs * bins, bins, -1)
    x = writer.reshape(op("Transpose", x, perm=[2, 0, 1, 3]), bins, -1, width)
    lines = op(
        "MatMul", x, _shares(writer, layer, left, right, width)
    )  # [column of bins, N, output, row of bins, H, R]
    lines = writer.reshape(lines, bins * count * layer.outputs, bins, height, -1)
    means = op("ReduceSum", op("Mul", lines, _shares(writer, layer, top, bottom, height)), [2], keepdims=0)
    is_own = op("Cast", op("Equal", writer.positions(count, 1, 1), images), to=FLOAT)
    means = op("Mul", writer.reshape(means, bins, count, layer.outputs * bins, -1), is_own)
    return writer.as_top(op("Transpose", op("ReduceSum", means, [1], keepdims=0), perm=[2, 1, 0]))


def _distinct_scores(random: np.random.Generator, shape: Shape) -> Array:
    return (1 + random.permutation(math.prod(shape))).reshape(shape) / math.prod(shape)


def _proposed_boxes(writer: LayerWriter, layer: Proposal, info: str) -> list[str]:
    """The low and the high corners, as [N, H W A, 2]."""
    op, settings, (_, _, height, width), sizes = writer.op, layer.settings, writer.bottoms[1], layer.sizes.T
    offsets = writer.reshape(op("Transpose", writer.inputs[1], perm=[0, 2, 3, 1]), 0, 0, 0, -1, 4)
    shift, growth = writer.ops("Split", 2, offsets, axis=4)
    cells = writer.affine(writer.cells(height, width), settings.feat_stride, settings.base_size / 2)
    centres, halves = op("Add", cells, op("Mul", shift, sizes)), op("Mul", op("Exp", growth), sizes / 2)
    limits = writer.affine(op("Gather", info, [1, 0], axis=2), 1, -1)
    return [
        op("Min", op("Relu", writer.reshape(op(kind, centres, halves), 0, -1, 2)), limits) for kind in ("Sub", "Add")
    ]


@converts("Proposal")
def proposal(writer: LayerWriter, layer: Proposal) -> list[str]:
    op, settings, anchors, (maps, offsets, about) = writer.op, layer.settings, layer.sizes.shape[1], writer.bottoms
    facts = present(math.prod(about)) // present(maps[0])  # of each image: its height, width, and one or two scales
    require(offsets == (maps[0], 4 * anchors, *maps[2:]) and math.prod(about) == maps[0] * facts, "the bottoms differ")
    writer.jumps(_distinct_scores, some_offsets, lambda _, shape: np.resize([600, 800] + [1] * (facts - 2), shape))
    info = writer.reshape(writer.inputs[2], -1, 1, facts)
    low, high = _proposed_boxes(writer, layer, info)
    scores = op("Flatten", op("Transpose", op("Slice", writer.x, [anchors], [2 * anchors], [1]), perm=[0, 2, 3, 1]))
    if not layer.is_opencvs:
        smallest = writer.affine(op("Gather", info, [min(facts - 1, 3), 2], axis=2), settings.min_size)
        is_large = op("Cast", op("GreaterOrEqual", writer.affine(op("Sub", high, low), 1, 1), smallest), to=FLOAT)
        scores = op("Mul", scores, op("ReduceMin", is_large, axes=[2], keepdims=0))
    count = least(settings.pre_nms_topn, anchors * math.prod(maps[2:]))
    scores, order = writer.ops("TopK", 2, scores, [count])
    boxes = picked(writer, op("Concat", low, high, axis=2), order)
    kept = suppressed(writer, boxes, scores, count, settings.nms_thresh, wanted=settings.post_nms_topn, margin=1)
    is_kept = op("Cast", op("Greater", kept, -math.inf), to=FLOAT)
    rows = op("Concat", *listed(writer, is_kept, count, (boxes, 4), (scores, 1)), axis=1)
    if layer.is_opencvs:
        found = maps[0] * settings.post_nms_topn
        rows = op("Slice", op("Concat", rows, op("Expand", 0.0, [found, 6]), axis=0), [0], [found], [0])
    else:
        found = writer.counted(rows, 0)
    regions, scores = writer.ops("Split", 2, rows, [5, 1], axis=1)
    writer.tops = [(found, 5), (found, *[1] * layer.is_opencvs)][: len(layer.message.top)]
    return [regions, scores if layer.is_opencvs else writer.reshape(scores, -1)][: len(writer.tops)]
