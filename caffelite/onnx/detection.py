"""Converters of SSD's layers. Comments give shapes: N images, P priors, C classes that count, K candidates of each."""

from __future__ import annotations

import math

import numpy as np

from caffelite.errors import require
from caffelite.layers.detection.output import DetectionOutput
from caffelite.layers.detection.priors import PriorBox
from caffelite.net import Net
from caffelite.onnx.graph import FLOAT, INT64, LayerWriter, converts
from caffelite.proto.caffe_pb2 import TEST, NetParameter, PriorBoxParameter
from caffelite.support.log import quiet


@converts("PriorBox")
def prior_box(writer: LayerWriter, layer: PriorBox) -> str:
    message = NetParameter()
    message.layer.add(type="PriorBox", bottom=["map", "image"], top=["boxes"], prior_box_param=layer.settings)
    with quiet():
        return writer.constant(
            Net(message, TEST, inputs=dict(zip(("map", "image"), writer.bottoms))).forward()["boxes"]
        )


def _decoded(writer: LayerWriter, layer: DetectionOutput) -> str:
    """Every box, as [N, sets of boxes, P, 4]."""
    op, code = writer.op, layer.settings.code_type
    offsets = op("Transpose", writer.reshape(writer.x, 0, layer.priors, layer.box_sets, 4), perm=[0, 2, 1, 3])
    priors = writer.reshape(op("Gather", writer.inputs[2], 0), 0, layer.priors, 4)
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
    bounds = np.tile(writer.bottoms[3][:1:-1], 2) - 1.0 if layer.margin else 1.0
    return op("Min", op("Max", boxes, 0.0), bounds)


def _survivors(writer: LayerWriter, layer: DetectionOutput, boxes: str, scores: str, classes: int, count: int) -> str:
    """The rising flat positions in [N, C, K] of the candidates that are kept."""
    op, flat = writer.op, writer.reshape(scores, -1)
    low, high = writer.ops("Split", 2, writer.reshape(boxes, -1, count, 4), axis=-1)
    upright = op("Concat", low, op("Max", writer.affine(high, 1, layer.margin), low), axis=-1)
    limits = [count], [min(layer.overlap, 1.0)], [layer.threshold]
    chosen = op("NonMaxSuppression", upright, writer.reshape(scores, -1, 1, count), *limits)  # [image and class, 0, K]
    places = op("Add", op("Mul", op("Gather", chosen, 0, axis=1), count), op("Gather", chosen, 2, axis=1))
    nothing = op("Expand", -math.inf, op("Shape", flat))
    kept = op("ScatterElements", nothing, places, op("Gather", flat, places))
    if layer.keep_top_k is not None and layer.keep_top_k < classes * count:
        kept, nothing = (writer.reshape(x, -1, classes * count) for x in (kept, nothing))
        best, places = writer.ops("TopK", 2, kept, [layer.keep_top_k])
        kept = writer.reshape(op("ScatterElements", nothing, places, best, axis=1), -1)
    return writer.reshape(op("NonZero", op("Greater", kept, -math.inf)), -1)


@converts("DetectionOutput")
def detection_output(writer: LayerWriter, layer: DetectionOutput) -> str:
    require(not layer.adapts, "ONNX has no suppression with a shrinking threshold; remove eta")
    writer.jumps()
    op, labels = writer.op, layer.labels
    count = layer.priors if layer.top_k is None else min(layer.top_k, layer.priors)
    require(count, "it can detect nothing, with no prior boxes or a top_k of 0")
    scores = op("Transpose", writer.reshape(writer.inputs[1], 0, layer.priors, layer.classes), perm=[0, 2, 1])
    scores, priors = writer.ops("TopK", 2, op("Gather", scores, labels, axis=1), [count])  # [N, C, K]
    first_box = labels[:, None] * layer.priors * (layer.box_sets > 1)
    boxes = writer.reshape(_decoded(writer, layer), 0, -1, 4)
    boxes = op("GatherND", boxes, writer.reshape(op("Add", priors, first_box), 0, -1, 1), batch_dims=1)  # [N, C K, 4]
    kept = _survivors(writer, layer, boxes, scores, len(labels), count)

    def column(values: str) -> str:
        return op("Unsqueeze", op("Cast", values, to=FLOAT), [1])

    images = column(op("Div", kept, len(labels) * count))
    classes = column(op("Gather", labels, op("Mod", op("Div", kept, count), len(labels))))
    scores, boxes = (op("Gather", writer.reshape(x, -1, width), kept) for x, width in ((scores, 1), (boxes, 4)))
    # With no detection at all, there is one row of -1 for each image.
    blanks = op("Mul", op("Gather", op("Shape", writer.x), 0), op("Cast", op("Equal", op("Size", kept), 0), to=INT64))
    blank_rows = op("Pad", column(op("Range", 0, blanks, 1)), [0, 0, 0, 6], -1.0)
    rows = op("Concat", op("Concat", images, classes, scores, boxes, axis=1), blank_rows, axis=0)
    return op("Unsqueeze", rows, [0, 1])
