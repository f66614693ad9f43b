"""Converters of YOLO's last layers. Comments give shapes: N images, a grid of H by W cells, A anchors, C classes."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.layers.detection.yolo import YoloDetectionOutput, YoloOutput
from caffelite.onnx.exporting.graph import FLOAT, LayerWriter, converts
from caffelite.onnx.exporting.suppression import detections, picked, some_offsets, some_places, suppressed

SURE = 16  # a logit


def _some_grid(layer: YoloOutput, slot: int, random: np.random.Generator, shape: Shape) -> Array:
    """A few hundred boxes pass, each sure of its class, and no two of any grid score alike."""
    anchors, classes = layer.settings.num_box, layer.settings.num_classes
    lowest, cells = np.clip(layer.settings.confidence_threshold, 0, 0.99), math.prod(shape[2:]) * anchors
    boxes = np.concatenate(
        [some_offsets(random, (shape[0], cells, 4)), np.full((shape[0], cells, 1 + classes), -SURE)], 2
    )
    for own in boxes:
        places = some_places(random, cells)
        scores = lowest + (1 - lowest) * (1 + np.arange(len(places)) + slot / len(layer.anchors)) / (len(places) + 2)
        own[places, 4], own[places, 5 + places % classes] = np.log(scores / (1 - scores)), SURE
    return boxes.reshape(shape[0], *shape[2:], -1).transpose(0, 3, 1, 2)


def _candidates(writer: LayerWriter, layer: YoloOutput, slot: int) -> str:
    """[N, H W A, 6]: each box's class + 1, score and corners. Its other classes would be suppressed by the best."""
    op, (_, _, height, width), anchors = writer.op, writer.bottoms[slot], layer.anchors[slot]
    grid = writer.reshape(op("Transpose", writer.inputs[slot], perm=[0, 2, 3, 1]), 0, 0, 0, len(anchors), -1)
    shift, growth, objectness, classes = writer.ops("Split", 4, grid, [2, 2, 1, layer.settings.num_classes], axis=4)
    if isinstance(layer, YoloDetectionOutput):
        scores = op("Mul", op("Softmax", classes, axis=4), op("Sigmoid", objectness))
    else:
        scores = classes = op("Mul", op("Sigmoid", classes), op("Sigmoid", objectness))
    labels = writer.affine(op("Cast", op("ArgMax", classes, axis=4), to=FLOAT), 1, 1)
    size = op("Cast", [width, height], to=FLOAT)
    centres = op("Div", op("Add", op("Sigmoid", shift), writer.cells(height, width)), size)
    halves = op("Div", op("Mul", op("Exp", growth), anchors / 2), size)
    corners = op("Sub", centres, halves), op("Add", centres, halves)
    return writer.reshape(op("Concat", labels, op("ReduceMax", scores, axes=[4]), *corners, axis=4), 0, -1, 6)


def _just_below(limit: float) -> float:
    return float(np.nextafter(np.float32(limit), np.float32(-np.inf)))


@converts("YoloDetectionOutput", "Yolov3DetectionOutput")
def yolo_output(writer: LayerWriter, layer: YoloOutput) -> str:
    op, settings, slots = writer.op, layer.settings, range(len(writer.inputs))
    require(0 < settings.nms_threshold <= 1, "the export needs an nms_threshold above 0 and at most 1")
    require(all(shape[0] == writer.bottoms[0][0] for shape in writer.bottoms), "the bottoms need one batch size")
    writer.jumps(*(partial(_some_grid, layer, slot) for slot in slots))
    count = sum(math.prod(shape[2:]) for shape in writer.bottoms) * settings.num_box
    rows = op("Concat", *(_candidates(writer, layer, slot) for slot in slots), axis=1)
    scores, order = writer.ops("TopK", 2, op("Gather", rows, 1, axis=2), [count])
    rows = picked(writer, rows, order)
    # ONNX acts on what is above a limit. Here reaching it is enough, but for YOLOv3's scores.
    overlap, threshold = _just_below(settings.nms_threshold), settings.confidence_threshold
    threshold = _just_below(threshold) if isinstance(layer, YoloDetectionOutput) else threshold
    kept = suppressed(writer, op("Slice", rows, [2], [6], [2]), scores, count, overlap, threshold=threshold)
    return detections(writer, writer.reshape(kept, -1, count), threshold, count, (rows, 6))
