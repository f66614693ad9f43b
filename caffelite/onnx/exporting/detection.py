"""Converters of SSD's layers. Comments give shapes: N images, P priors, C classes that count, K candidates of each."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir.sizes import least
from caffelite.layers.detection.coding import Coding
from caffelite.layers.detection.output import DetectionOutput
from caffelite.layers.detection.priors import PriorBox
from caffelite.onnx.exporting.graph import FLOAT, LayerWriter, converts
from caffelite.onnx.exporting.suppression import detections, picked, some_offsets, some_places, suppressed
from caffelite.proto.caffe_pb2 import PriorBoxParameter


@converts("PriorBox")
def prior_box(writer: LayerWriter, layer: PriorBox) -> str:
    """The corners are the sum of a row, with the x of each box, and a column, with its y."""
    op, counts, image = writer.op, writer.bottoms[0][:1:-1], layer.image or writer.bottoms[1][:1:-1]  # width first
    reach, parts = layer.reach.array(), []
    for axis, count in enumerate(counts):
        length = writer.real(image[axis])
        step = layer.step[axis] if layer.step else op("Div", length, writer.real(count))
        offset = layer.offsets[axis].array()
        centres = op("Mul", op("Add", writer.positions(count, *[1] * (axis + 1)), offset), step)
        part = op("Mul", op("Div", op("Add", centres, reach), length), np.resize([1.0 - axis, axis], reach.size))
        parts.append(op("Clip", part, 0.0, 1.0) if layer.clip else part)
    variances = op("Expand", np.resize(layer.variance, (1, reach.size)), [math.prod(counts), reach.size])
    return op("Concat", *(writer.reshape(x, 1, 1, -1) for x in (op("Add", *parts), variances)), axis=1)


def _decoded(writer: LayerWriter, coding: Coding, offsets: str, corners: str, variances: str) -> str:
    op, offsets = writer.op, writer.op("Mul", offsets, variances) if coding.with_variances else offsets
    if coding.code == PriorBoxParameter.CORNER:
        return op("Add", corners, offsets)
    low, high = writer.ops("Split", 2, corners, axis=-1)
    size = writer.affine(op("Sub", high, low), 1, coding.margin)
    if coding.code == PriorBoxParameter.CORNER_SIZE:
        return op("Add", corners, op("Mul", offsets, op("Concat", size, size, axis=-1)))
    shift, growth = writer.ops("Split", 2, offsets, axis=-1)
    centre = op("Add", low, op("Mul", writer.affine(shift, 1, 0.5), size))
    half = writer.affine(op("Mul", op("Exp", growth), size), 0.5)
    return op("Concat", op("Sub", centre, half), op("Add", centre, half), axis=-1)


def _boxes(writer: LayerWriter, layer: DetectionOutput, priors: str) -> str:
    """[N, C K, 4], for the candidates' `priors` of [N, C, K]."""
    op, flat = writer.op, writer.reshape(priors, 0, -1)
    rows = writer.reshape(op("Gather", writer.inputs[2], 0), 0, -1, 4)
    corners, variances = (op("Gather", op("Gather", rows, row), flat) for row in (0, writer.bottoms[2][1] - 1))
    if layer.refines:
        first_offsets = picked(writer, writer.reshape(writer.inputs[4], 0, -1, 4), flat)
        corners = _decoded(writer, layer.coding, first_offsets, corners, variances)
    own = flat if layer.box_sets == 1 else op("Add", op("Mul", priors, layer.box_sets), layer.labels[:, None])
    boxes = _decoded(writer, layer.coding, picked(writer, writer.reshape(writer.x, 0, -1, 4), own), corners, variances)
    if not layer.settings.clip:
        return boxes
    bounds = op("Cast", [size - 1 for size in writer.bottoms[3][:1:-1] * 2], to=FLOAT) if layer.margin else 1.0
    return op("Min", op("Max", boxes, 0.0), bounds)


def _scores(writer: LayerWriter, layer: DetectionOutput) -> str:
    """[N, C, P]"""
    op, scores = writer.op, writer.reshape(writer.inputs[1], 0, -1, layer.classes)
    if layer.filters:
        objectness = op("Slice", writer.reshape(writer.inputs[3], 0, -1, 2), [1], [2], [2])
        is_empty = op("Less", objectness, layer.settings.objectness_score)
        scores = op("Where", is_empty, np.eye(1, layer.classes), scores)
    return op("Gather", op("Transpose", scores, perm=[0, 2, 1]), layer.labels, axis=1)


def _some_scores(threshold: float, random: np.random.Generator, shape: Shape) -> Array:
    """A few hundred pass, and no two of those are alike."""
    scores = np.zeros((shape[0], math.prod(shape[1:])))
    for own in scores:
        places = some_places(random, len(own))
        own[places] = threshold + (1 + np.arange(len(places))) / 1000
    return scores.reshape(shape)


@converts("DetectionOutput")
def detection_output(writer: LayerWriter, layer: DetectionOutput) -> str:
    require(not layer.adapts, "ONNX has no suppression with a shrinking threshold; remove eta")
    layer.listed = None  # so that the check saves no results
    op, total, classes = writer.op, math.prod(writer.bottoms[2][2:]) // 4, len(layer.labels)
    heads = writer.bottoms[:2] + writer.bottoms[3:] * layer.filters
    for shape, each in zip(heads, (4 * layer.box_sets, layer.classes, 2, 4)):
        require((shape[0], math.prod(shape[1:])) == (heads[0][0], total * each), "the bottoms do not fit the priors")
    count = total if layer.top_k is None else least(layer.top_k, total)
    require(count and layer.keep_top_k != 0, "it can detect nothing, with no prior boxes or a top_k of 0")
    first_stage = [lambda random, shape: random.uniform(-0.5, 2, shape), some_offsets][: len(heads) - 2]
    writer.jumps(some_offsets, partial(_some_scores, max(layer.threshold, 0)), None, *first_stage)

    scores, priors = writer.ops("TopK", 2, _scores(writer, layer), [count])  # [N, C, K]
    boxes = _boxes(writer, layer, priors)
    kept = suppressed(writer, boxes, scores, count, layer.overlap, threshold=layer.threshold, margin=layer.margin)
    kept = writer.reshape(kept, -1, classes * count)
    if layer.keep_top_k is not None:
        best, places = writer.ops("TopK", 2, kept, [least(layer.keep_top_k, classes * count)])
        kept = op("ScatterElements", op("Expand", -math.inf, op("Shape", kept)), places, best, axis=1)
    boxes = op("Clip", boxes, 0.0, 1.0) if layer.message.fork == "textboxes" else boxes
    labels = op("Expand", layer.labels[:, None] * 1.0, op("Shape", scores))
    return detections(writer, kept, layer.threshold, classes * count, (labels, 1), (scores, 1), (boxes, 4))
