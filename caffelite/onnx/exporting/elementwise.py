"""Converters of the layers that keep their bottom's shape: activations and arithmetic."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from caffelite.errors import require
from caffelite.layers.activations import Clip, Exp, Log, Power, ReLU, ReLU6, SeLu
from caffelite.layers.affine import Bias, Scale
from caffelite.layers.base import BaseLayer
from caffelite.layers.branching import Eltwise
from caffelite.layers.dropout import Dropout
from caffelite.layers.softmax import Softmax
from caffelite.onnx.exporting.graph import FLOAT, LayerWriter, converts
from caffelite.proto.caffe_pb2 import TRAIN, EltwiseParameter

SAME_FUNCTION = {"Sigmoid": "Sigmoid", "TanH": "Tanh", "BNLL": "Softplus", "AbsVal": "Abs", "HardSwish": "HardSwish"}


@converts(*SAME_FUNCTION)
def same_function(writer: LayerWriter, layer: BaseLayer) -> str:
    return writer.op(SAME_FUNCTION[layer.type], writer.x)


@converts("ReLU")
def relu(writer: LayerWriter, layer: ReLU | ReLU6) -> str:
    return writer.op("LeakyRelu", writer.x, alpha=layer.slope) if layer.slope else writer.op("Relu", writer.x)


@converts("ReLU6")
def relu6(writer: LayerWriter, layer: ReLU6) -> str:
    return writer.op("Min", relu(writer, layer), 6.0) if layer.slope else writer.op("Clip", writer.x, 0.0, 6.0)


@converts("PReLU")
def prelu(writer: LayerWriter, layer: BaseLayer) -> str:
    return writer.op("PRelu", writer.x, writer.by_channel(writer.params[0]))


@converts("ELU")
def elu(writer: LayerWriter, layer: BaseLayer) -> str:
    return writer.op("Elu", writer.x, alpha=layer.message.elu_param.alpha)


@converts("Swish")
def swish(writer: LayerWriter, layer: BaseLayer) -> str:
    return writer.op("Mul", writer.x, writer.op("Sigmoid", writer.affine(writer.x, layer.message.swish_param.beta)))


@converts("Mish")
def mish(writer: LayerWriter, layer: BaseLayer) -> str:
    return writer.op("Mul", writer.x, writer.op("Tanh", writer.op("Softplus", writer.x)))


@converts("SeLu")
def selu(writer: LayerWriter, layer: SeLu) -> str:
    return writer.op("Selu", writer.x, alpha=layer.alpha, gamma=layer.gain)


@converts("SeLuDropout")
def selu_dropout(writer: LayerWriter, layer: BaseLayer) -> str:
    require(layer.phase != TRAIN, "it drops values at random; remove phase: TRAIN")
    return writer.x


@converts("Clip")
def clip(writer: LayerWriter, layer: Clip) -> str:
    return writer.op("Clip", writer.x, layer.low, max(layer.low, layer.high))


@converts("Threshold")
def threshold(writer: LayerWriter, layer: BaseLayer) -> str:
    writer.jumps()
    return writer.op("Cast", writer.op("Greater", writer.x, layer.message.threshold_param.threshold), to=FLOAT)


@converts("Exp")
def exp(writer: LayerWriter, layer: Exp) -> str:
    return writer.op("Exp", writer.affine(writer.x, layer.scale, layer.shift))


@converts("Log")
def log(writer: LayerWriter, layer: Log) -> str:
    return writer.affine(writer.op("Log", writer.affine(writer.x, layer.scale, layer.shift)), layer.factor)


@converts("Power")
def power(writer: LayerWriter, layer: Power) -> str:
    base = writer.affine(writer.x, layer.scale, layer.shift)
    return base if layer.power == 1 else writer.op("Pow", base, layer.power)


@converts("Dropout")
def dropout(writer: LayerWriter, layer: Dropout) -> str:
    require(not layer.drops, "it drops values at random even when testing; remove sample_weights_test or phase: TRAIN")
    return writer.affine(writer.x, layer.scale)


@converts("Softmax")
def softmax(writer: LayerWriter, layer: Softmax) -> str:
    return writer.op("Softmax", writer.x, axis=layer.axis(writer.bottoms[0]))


@converts("Eltwise")
def eltwise(writer: LayerWriter, layer: Eltwise) -> str:
    terms, kind = writer.inputs, "Mul" if layer.operation == EltwiseParameter.PROD else "Max"
    if layer.operation == EltwiseParameter.SUM:
        terms, kind = list(map(writer.affine, terms, layer.coefficients)), "Add"
    return reduce(lambda a, b: writer.op(kind, a, b), terms)


@converts("Scale", "Bias")
def broadcast(writer: LayerWriter, layer: Scale | Bias) -> str:
    y, shape = writer.x, writer.bottoms[0]
    operands: list[Any] = [*writer.inputs[1:], *writer.params]
    own = writer.bottoms[1] if len(writer.bottoms) == 2 else writer.params[0].shape
    axes = list(range(len(own), len(shape) - layer.start_axis(shape, own))) if own else []
    for kind, operand in zip(("Mul", "Add") if layer.type == "Scale" else ("Add",), operands):
        if axes:
            operand = (
                writer.op("Unsqueeze", operand, axes) if isinstance(operand, str) else np.expand_dims(operand, axes)
            )
        y = writer.op(kind, y, operand)
    return y


@converts("Axpy")
def axpy(writer: LayerWriter, layer: BaseLayer) -> str:
    a, x, y = writer.inputs
    return writer.op("Add", writer.op("Mul", x, writer.reshape(a, 0, 0, *[1] * (len(writer.tops[0]) - 2))), y)
