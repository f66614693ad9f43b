"""Converters of SSD's layers. Comments give shapes: N images, P priors, C classes that count, K candidates of each."""

from __future__ import annotations

import math

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir.sizes import least
from caffelite.layers.detection.output import DetectionOutput
from caffelite.layers.detection.priors import PriorBox
from caffelite.onnx.graph import FLOAT, LayerWriter, Maker, converts
from caffelite.proto.caffe_pb2 import PriorBoxParameter


def some_offsets(random: np.random.Generator, shape: Shape) -> Array:
    return random.normal(0, 0.5, shape)


def some_scores(threshold: float) -> Maker:
    """Makes scores of which a few hundred pass, no two alike. Half are the last, whose large boxes overlap."""

    def make(random: np.random.Generator, shape: Shape) -> Array:
        scores = np.zeros((shape[0], math.prod(shape[1:])))
        for own in scores:
            places = np.unique(np.r_[random.integers(len(own), size=200), np.arange(len(own))[-200:]])
            own[places] = threshold + (1 + random.permutation(len(places))) / 1000
        return scores.reshape(shape)

    return make


@converts("PriorBox")
def prior_box(writer: LayerWriter, layer: PriorBox) -> str:
    """The corners are the sum of a row, with the x of each box, and a column, with its y."""
    op, counts, image = writer.op, writer.bottoms[0][:1:-1], layer.image or writer.bottoms[1][:1:-1]  # width first
    reach, parts = layer._reach.array(), []
    for axis, count in enumerate(counts):
        length = writer.real(image[axis])
        step = layer.step[axis] if layer.step else op("Div", length, writer.real(count))
        offset = layer.settings.offset + (layer._drop.array() if axis and layer._drop is not None else 0.0)
        centres = op("Mul", op("Add", writer.positions(count, *[1] * (axis + 1)), offset), step)
        part = op("Mul", op("Div", op("Add", centres, reach), length), np.resize([1.0 - axis, axis], reach.size))
        parts.append(op("Clip", part, 0.0, 1.0) if layer.clip else part)
    variances = op("Expand", np.resize(layer.variance, (1, reach.size)), [math.prod(counts), reach.size])
    return op("Concat", *(writer.reshape(x, 1, 1, -1) for x in (op("Add", *parts), variances)), axis=1)


def _decoded(writer: LayerWriter, layer: DetectionOutput) -> str:
    """Every box, as [N, sets of boxes, P, 4]."""
    op, code = writer.op, layer.settings.code_type
    offsets = op("Transpose", writer.reshape(writer.x, 0, -1, layer.box_sets, 4), perm=[0, 2, 1, 3])
    priors = writer.reshape(op("Gather", writer.inputs[2], 0), 0, -1, 4)
    corners = op("Gather", priors, 0)
    if not layer.settings.variance_encoded_in_target:
        offsets = op("Mul", offsets, op("Gather", priors, 1))
    low, high = writer.ops("Split", 2, corners, axis=-1)
    size = writer.affine(op("Sub", high, low), 1, layer.margin)
    if code == PriorBoxParameter.CENTER_SIZE:
        shift, growth = writer.ops("Split", 2, offsets, axis=-1)
        centre = op("Add", low, op("Mul", writer.affine(shift, 1, 0.5), size))
        half = writer.affine(op("Mul", op("Exp", growth), size), 0.5)
        boxes = op("Concat", op("Sub", centre, half), op("Add", centre, half), axis=-1)
    elif code == PriorBoxParameter.CORNER_SIZE:
        boxes = op("Add", corners, op("Mul", offsets, op("Concat", size, size, axis=-1)))
    else:
        boxes = op("Add", corners, offsets)
    if not layer.settings.clip:
        return boxes
    bounds = op("Cast", [size - 1 for size in writer.bottoms[3][:1:-1] * 2], to=FLOAT) if layer.margin else 1.0
    return op("Min", op("Max", boxes, 0.0), bounds)


def _is_first(writer: LayerWriter, count: int) -> str:
    return writer.op("Relu", writer.op("Sub", 1.0, writer.positions(count)))


def _survivors(writer: LayerWriter, layer: DetectionOutput, boxes: str, scores: str, classes: int, count: int) -> str:
    """[N, C K], with 1 for the candidates that are kept. OpenCV takes no empty tensor, so none arises on the way."""
    op, flat = writer.op, writer.reshape(scores, -1)
    low, high = writer.ops("Split", 2, writer.reshape(boxes, -1, count, 4), axis=-1)
    high = writer.affine(high, 1, layer.margin)
    # A box with no area overlaps nothing. Runtimes differ on those, so each becomes a square far from all others.
    apart = op("Add", writer.affine(writer.positions(count, 1), -2), np.array([0.0, 0, 1, 1]) - 1e6)
    has_area = op("Greater", op("ReduceMin", op("Sub", high, low), axes=[2]), 0.0)
    upright = writer.reshape(op("Where", has_area, op("Concat", low, high, axis=-1), apart), 0, 0, 4)
    raised = op("Add", writer.reshape(scores, -1, 1, count), writer.affine(_is_first(writer, count), 1e30))
    limits = [count], [min(layer.overlap, 1.0)], [layer.threshold]
    chosen = op("NonMaxSuppression", upright, raised, *limits)  # [image and class, 0, K]
    places = op("Add", op("Mul", op("Gather", chosen, 0, axis=1), count), op("Gather", chosen, 2, axis=1))
    nothing = op("Expand", -math.inf, op("Shape", flat))
    kept = op("ScatterElements", nothing, places, op("Gather", flat, places))
    kept, nothing = (writer.reshape(x, -1, classes * count) for x in (kept, nothing))
    if layer.keep_top_k is not None:
        best, places = writer.ops("TopK", 2, kept, [least(layer.keep_top_k, classes * count)])
        kept = op("ScatterElements", nothing, places, best, axis=1)
    return op("Cast", op("Greater", kept, layer.threshold), to=FLOAT)


@converts("DetectionOutput")
def detection_output(writer: LayerWriter, layer: DetectionOutput) -> str:
    require(not layer.adapts, "ONNX has no suppression with a shrinking threshold; remove eta")
    writer.jumps(some_offsets, some_scores(max(layer.threshold, 0)))
    op, labels, total = writer.op, layer.labels, math.prod(writer.bottoms[2][2:]) // 4
    for shape, each in zip(writer.bottoms, (4 * layer.box_sets, layer.classes)):
        require(math.prod(shape[1:]) == total * each, "the bottoms do not fit the prior boxes")
    count = total if layer.top_k is None else least(layer.top_k, total)
    require(count, "it can detect nothing, with no prior boxes or a top_k of 0")
    scores = op("Transpose", writer.reshape(writer.inputs[1], 0, -1, layer.classes), perm=[0, 2, 1])
    scores, priors = writer.ops("TopK", 2, op("Gather", scores, labels, axis=1), [count])  # [N, C, K]
    first_box = op("Mul", labels[:, None], [total * (layer.box_sets > 1)])
    boxes = writer.reshape(_decoded(writer, layer), 0, -1, 4)
    boxes = op("GatherND", boxes, writer.reshape(op("Add", priors, first_box), 0, -1, 1), batch_dims=1)  # [N, C K, 4]
    found = _survivors(writer, layer, boxes, scores, len(labels), count)
    # With no detection at all, each image's first candidate becomes a row of -1.
    blank = op("Sub", 1.0, op("ReduceMax", found))
    kept = op("Add", found, op("Mul", blank, _is_first(writer, len(labels) * count)))
    kept = writer.reshape(op("NonZero", writer.reshape(kept, -1)), -1)

    def column(values: str) -> str:
        return op("Unsqueeze", op("Cast", values, to=FLOAT), [1])

    images = column(op("Div", kept, len(labels) * count))
    classes = column(op("Gather", labels, op("Mod", op("Div", kept, count), len(labels))))
    scores, boxes = (op("Gather", writer.reshape(x, -1, width), kept) for x, width in ((scores, 1), (boxes, 4)))
    rest = op("Where", op("Greater", blank, 0.0), -1.0, op("Concat", classes, scores, boxes, axis=1))
    rows = op("Concat", images, rest, axis=1)
    writer.tops = [(1, 1, writer.counted(rows, 0), 7)]
    return op("Unsqueeze", rows, [0, 1])
