"""Converters of the layers that resize images."""

from __future__ import annotations

import numpy as np

from caffelite.ir.sizes import least, most
from caffelite.layers.resampling import Interp, Resample, Upsample
from caffelite.onnx.exporting.graph import INT64, TO_THE_END, LayerWriter, converts
from caffelite.onnx.exporting.pooling import unpool
from caffelite.proto.caffe_pb2 import ResampleParameter


@converts("Upsample")
def upsample(writer: LayerWriter, layer: Upsample) -> str:
    if not layer.repeats:
        return unpool(writer)
    settings = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return writer.op("Resize", writer.x, "", np.array([1.0, 1, *layer.scales]), **settings)


@converts("Interp")
def interp(writer: LayerWriter, layer: Interp) -> str:
    x, start, end = writer.x, -layer.settings.pad_beg, layer.settings.pad_end
    if start or end:
        x = writer.op("Slice", x, [start] * 2, [end or TO_THE_END] * 2, [2, 3])
    return writer.op("Resize", x, "", "", writer.tops[0], mode="linear", coordinate_transformation_mode="align_corners")


def _filter(writer: LayerWriter, layer: Resample, axis: int, places: str, step: str) -> str:
    """[outputs, inputs]: the weights along one axis."""
    op, (bottom, top) = writer.op, (writer.bottoms[0], writer.tops[0])
    gap = op("Abs", op("Sub", writer.positions(bottom[axis]), writer.reshape(places, -1, 1)))
    if (
        layer.settings.antialias and layer.message.fork != "opencv"
    ):  # if either axis shrinks, the filter is as wide as the step
        shrinks = writer.real(least(sum(most(bottom[own] - top[own], 0) for own in (2, 3)), 1))
        gap = op("Div", gap, op("Where", op("Greater", shrinks, 0.0), step, 1.0))
    if layer.settings.type == ResampleParameter.CUBIC:  # Catmull and Rom's, factored
        near, far = (op("Relu", writer.affine(gap, -1, reach)) for reach in (1, 2))
        inner = op("Mul", near, writer.affine(op("Mul", gap, writer.affine(gap, -1.5, 1)), 1, 1))
        weights = op("Add", inner, op("Mul", op("Mul", far, far), writer.affine(op("Max", gap, 1.0), -0.5, 0.5)))
    else:
        weights = op("Relu", writer.affine(gap, -1, 1))
    total = op("ReduceSum", weights, [1])
    return op("Where", op("Equal", total, 0.0), 0.0, op("Div", weights, total))


@converts("Resample")
def resample(writer: LayerWriter, layer: Resample) -> str:
    """No mode of Resize has FlowNet's shift, which is half the other axis's step."""
    op, y, (bottom, top) = writer.op, writer.x, (writer.bottoms[0], writer.tops[0])
    steps = {axis: op("Div", writer.real(bottom[axis]), writer.real(top[axis])) for axis in (3, 2)}
    for axis, step in steps.items():
        places, last = op("Mul", writer.positions(top[axis]), step), writer.real(bottom[axis] - 1)
        is_opencvs = layer.message.fork == "opencv"  # which has no shift, and rounds down
        places = op("Min", places, last) if is_opencvs else op("Add", places, writer.affine(steps[5 - axis], 0.5, -0.5))
        if layer.settings.type == ResampleParameter.NEAREST:
            nearest = op("Min", op("Floor", writer.affine(places, 1, 0 if is_opencvs else 0.5)), last)
            y = op("Gather", y, op("Cast", nearest, to=INT64), axis=axis)
        else:
            weights = _filter(writer, layer, axis, places, step)
            y = op("MatMul", weights, y) if axis == 2 else op("MatMul", y, op("Transpose", weights))
    return y
