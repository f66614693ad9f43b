"""Converters of the layers that keep their bottom's shape: activations, arithmetic and normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.layers.activations import Clip, Exp, Log, Power, ReLU
from caffelite.layers.affine import Bias, Scale
from caffelite.layers.base import BaseLayer
from caffelite.layers.branching import Eltwise
from caffelite.layers.dropout import Dropout
from caffelite.layers.normalization import LRN, MVN, BatchNorm
from caffelite.layers.rescaling import Normalize, ReLU6
from caffelite.layers.softmax import Softmax
from caffelite.onnx.graph import FLOAT, Step, converts
from caffelite.proto.caffe_pb2 import EltwiseParameter

SAME_FUNCTION = {"Sigmoid": "Sigmoid", "TanH": "Tanh", "BNLL": "Softplus", "AbsVal": "Abs"}


def _by_channel(step: Step, values: Array) -> Array:
    return values.reshape(-1, *[1] * (len(step.bottoms[0]) - 2))


@converts(*SAME_FUNCTION)
def same_function(step: Step, layer: BaseLayer) -> str:
    return step.op(SAME_FUNCTION[layer.type], step.x)


@converts("ReLU")
def relu(step: Step, layer: ReLU | ReLU6) -> str:
    return step.op("LeakyRelu", step.x, alpha=layer.slope) if layer.slope else step.op("Relu", step.x)


@converts("ReLU6")
def relu6(step: Step, layer: ReLU6) -> str:
    return step.op("Min", relu(step, layer), 6.0) if layer.slope else step.op("Clip", step.x, 0.0, 6.0)


@converts("PReLU")
def prelu(step: Step, layer: BaseLayer) -> str:
    return step.op("PRelu", step.x, _by_channel(step, step.params[0]))


@converts("ELU")
def elu(step: Step, layer: BaseLayer) -> str:
    return step.op("Elu", step.x, alpha=layer.message.elu_param.alpha)


@converts("Swish")
def swish(step: Step, layer: BaseLayer) -> str:
    return step.op("Mul", step.x, step.op("Sigmoid", step.affine(step.x, layer.message.swish_param.beta)))


@converts("Clip")
def clip(step: Step, layer: Clip) -> str:
    return step.op("Clip", step.x, layer.low, max(layer.low, layer.high))


@converts("Threshold")
def threshold(step: Step, layer: BaseLayer) -> str:
    step.jumps()
    return step.op("Cast", step.op("Greater", step.x, layer.message.threshold_param.threshold), to=FLOAT)


@converts("Exp")
def exp(step: Step, layer: Exp) -> str:
    return step.op("Exp", step.affine(step.x, layer.scale, layer.shift))


@converts("Log")
def log(step: Step, layer: Log) -> str:
    return step.affine(step.op("Log", step.affine(step.x, layer.scale, layer.shift)), layer.factor)


@converts("Power")
def power(step: Step, layer: Power) -> str:
    base = step.affine(step.x, layer.scale, layer.shift)
    return base if layer.power == 1 else step.op("Pow", base, layer.power)


@converts("Dropout")
def dropout(step: Step, layer: Dropout) -> str:
    require(not layer.drops, "it drops values at random even when testing; remove sample_weights_test or phase: TRAIN")
    return step.affine(step.x, layer.scale)


@converts("Softmax")
def softmax(step: Step, layer: Softmax) -> str:
    return step.op("Softmax", step.x, axis=layer.axis(step.bottoms[0]))


@converts("Eltwise")
def eltwise(step: Step, layer: Eltwise) -> str:
    terms, kind = step.inputs, "Mul" if layer.operation == EltwiseParameter.PROD else "Max"
    if layer.operation == EltwiseParameter.SUM:
        terms, kind = list(map(step.affine, terms, layer.coefficients)), "Add"
    return reduce(lambda a, b: step.op(kind, a, b), terms)


@converts("Scale", "Bias")
def broadcast(step: Step, layer: Scale | Bias) -> str:
    y, shape = step.x, step.bottoms[0]
    operands: list[Any] = [*step.inputs[1:], *step.params]
    own = step.bottoms[1] if len(step.bottoms) == 2 else step.params[0].shape
    axes = list(range(len(own), len(shape) - layer.start_axis(shape, own))) if own else []
    for kind, operand in zip(("Mul", "Add") if layer.type == "Scale" else ("Add",), operands):
        if axes:
            operand = step.op("Unsqueeze", operand, axes) if isinstance(operand, str) else np.expand_dims(operand, axes)
        y = step.op(kind, y, operand)
    return y


@converts("Axpy")
def axpy(step: Step, layer: BaseLayer) -> str:
    a, x, y = step.inputs
    return step.op("Add", step.op("Mul", x, step.reshape(a, 0, 0, *[1] * (len(step.tops[0]) - 2))), y)


def _centred(step: Step, x: str, axes: Sequence[int]) -> tuple[str, str]:
    """A value less its mean over these axes, and its variance."""

    centred = step.op("Sub", x, step.op("ReduceMean", x, axes=axes))
    return centred, step.op("ReduceMean", step.op("Mul", centred, centred), axes=axes)


@converts("BatchNorm")
def batch_norm(step: Step, layer: BatchNorm) -> str:
    if not layer.uses_stored:
        centred, variance = _centred(step, step.x, [0, *range(2, len(step.bottoms[0]))])
        return step.op("Div", centred, step.op("Sqrt", step.affine(variance, 1, layer.eps)))
    means, variances, (weight,) = step.params
    share = 1 / weight if weight else 0
    identity = np.ones_like(means), np.zeros_like(means)
    return step.op("BatchNormalization", step.x, *identity, means * share, variances * share, epsilon=layer.eps)


@converts("MVN")
def mvn(step: Step, layer: MVN) -> str:
    centred, variance = _centred(step, step.as_top(step.x), list(layer.axes))
    return step.op("Div", centred, step.affine(step.op("Sqrt", variance), 1, layer.eps)) if layer.scales else centred


@converts("LRN")
def lrn(step: Step, layer: LRN) -> str:
    if layer.across_channels:
        return step.op("LRN", step.x, size=layer.size, alpha=layer.alpha, beta=layer.beta, bias=layer.k)
    squares, pads = step.op("Mul", step.x, step.x), [layer.size // 2] * 4
    mean = step.op("AveragePool", squares, kernel_shape=[layer.size] * 2, pads=pads, count_include_pad=1)
    return step.op("Mul", step.x, step.op("Pow", step.affine(mean, layer.alpha, layer.k), -layer.beta))


@converts("Normalize")
def normalize(step: Step, layer: Normalize) -> str:
    squares = step.op("ReduceSumSquare", step.x, axes=list(layer.axes(step.bottoms[0])))
    unit = step.op("Div", step.x, step.op("Sqrt", step.affine(squares, 1, layer.settings.eps)))
    return step.op("Mul", unit, _by_channel(step, step.params[0]))
