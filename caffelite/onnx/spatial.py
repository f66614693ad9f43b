"""Converters of the layers with weights or windows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from caffelite.backends.cpu import Tensor, Window
from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.layers.base import BaseLayer
from caffelite.layers.convolution import Convolution, Im2col
from caffelite.layers.detection.regions import ROIPooling
from caffelite.layers.inner_product import InnerProduct
from caffelite.layers.pooling import SPP, Pooling, average_factors
from caffelite.layers.resampling import Interp
from caffelite.onnx.graph import FLOAT, Step, converts
from caffelite.proto.caffe_pb2 import PoolingParameter


def _slide(step: Step, layer: Convolution | Im2col, x: str, groups: int, weights: Array, *bias: Array) -> str:
    window, size = layer.window, step.bottoms[0][layer.axis + 1 :]
    is_plain = layer.axis == 1 and size
    if not size:
        window, size, weights = Window((1,), (1,), (0,), (1,)), (1,), weights[..., None]
    y = step.op(
        "ConvTranspose" if layer.type == "Deconvolution" else "Conv",
        x if is_plain else step.reshape(x, -1, layer.channels, *size),
        weights,
        *bias,
        kernel_shape=window.kernel,
        strides=window.stride,
        pads=window.pad * 2,
        dilations=window.dilation,
        group=groups,
    )
    return y if is_plain else step.as_top(y)


@converts("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution")
def convolution(step: Step, layer: Convolution) -> list[str]:
    return [_slide(step, layer, x, layer.groups, *step.params) for x in step.inputs]


@converts("Im2col")
def im2col(step: Step, layer: Im2col) -> str:
    picks = np.tile(np.eye(layer.window.taps), (layer.channels, 1))
    return _slide(step, layer, step.x, layer.channels, picks.reshape(len(picks), 1, *layer.window.kernel))


@converts("InnerProduct")
def inner_product(step: Step, layer: InnerProduct) -> str:
    axis = len(step.tops[0]) - 1
    y = step.op("Gemm", step.op("Flatten", step.x, axis=axis), *step.params, transB=int(not layer.transposed))
    return y if axis == 1 else step.as_top(y)


@converts("Embed")
def embed(step: Step, layer: BaseLayer) -> str:
    y = step.op("Gather", step.params[0], step.indices(0))
    return step.op("Add", y, step.params[1]) if len(step.params) == 2 else y


def _pool(step: Step, x: str, window: Window, size: Shape, average: bool, outputs: int = 1) -> list[str]:
    """Caffe's rounding becomes padding at the far edges, so runtimes need not agree on `ceil_mode`."""
    shape = step.bottoms[0]
    reach = window._replace(pad=(0, 0)).input_size(size)
    far = [max(0, end - length - pad) for end, length, pad in zip(reach, shape[2:], window.pad)]
    settings: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride, "pads": [*window.pad, *far]}
    if any(np.greater_equal(far, window.kernel)):  # a window lies wholly outside, which pooling operators refuse
        require(outputs == 1, "a window lies outside the bottom, so the mask has no index for it")
        # A plain 0.0 would let ONNX Runtime 1.23 fold the padding back into the pooling.
        x = step.op("Pad", x, [0, 0, *window.pad, 0, 0, *far], -0.0 if average else np.finfo(np.float32).min)
        del settings["pads"]
    if not average:
        return step.ops("MaxPool", outputs, x, **settings)
    y, factors = step.op("AveragePool", x, count_include_pad=1, **settings), average_factors(shape, window, size)
    return [step.op("Mul", y, factors.array()[:1] * window.taps) if isinstance(factors, Tensor) else y]


def _pooled(step: Step, layer: Pooling | SPP, window: Window, size: Shape) -> str:
    require(not layer.draws, "it picks values at random; remove phase: TRAIN")
    if layer.method != PoolingParameter.STOCHASTIC:
        return _pool(step, step.x, window, size, layer.method == PoolingParameter.AVE)[0]
    weights = step.op("Relu", step.x)
    squares, values = (_pool(step, x, window, size, True)[0] for x in (step.op("Mul", weights, weights), weights))
    return step.op("Div", squares, step.op("Add", values, np.finfo(np.float32).tiny))


@converts("Pooling")
def pooling(step: Step, layer: Pooling) -> str | list[str]:
    shape, size = step.bottoms[0], step.tops[0][2:]
    if len(step.tops) == 2:
        step.jumps()
        y, places = _pool(step, step.x, layer.window(shape), size, average=False, outputs=2)
        return [y, step.op("Cast", step.op("Mod", places, math.prod(shape[2:])), to=FLOAT)]
    if layer.is_global and layer.method != PoolingParameter.STOCHASTIC:
        return step.op("GlobalAveragePool" if layer.method == PoolingParameter.AVE else "GlobalMaxPool", step.x)
    return _pooled(step, layer, layer.window(shape), size)


@converts("SPP")
def spp(step: Step, layer: SPP) -> str:
    levels = [step.op("Flatten", _pooled(step, layer, *level)) for level in layer.levels(step.bottoms[0])]
    return step.as_top(step.op("Concat", *levels, axis=1))


@converts("Upsample")
def upsample(step: Step, layer: BaseLayer) -> str:
    zeros = step.op("Expand", 0.0, step.sized_like(step.x, 2, math.prod(step.tops[0][2:])))
    places, values = (step.reshape(x, 0, 0, -1) for x in (step.indices(1), step.x))
    return step.as_top(step.op("ScatterElements", zeros, places, values, axis=2))


@converts("Interp")
def interp(step: Step, layer: Interp) -> str:
    x, spans = step.x, [layer.cropped(length) for length in step.bottoms[0][2:]]
    if tuple(map(len, spans)) != step.bottoms[0][2:]:
        x = step.op("Slice", x, [span.start for span in spans], [span.stop for span in spans], [2, 3])
    sizes = step.sized_like(x, 2, *step.tops[0][2:])
    return step.op("Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode="align_corners")


@converts("ROIPooling")
def roi_pooling(step: Step, layer: ROIPooling) -> str:
    step.graph.indices.add(step.inputs[1])
    step.jumps()
    regions = step.reshape(step.inputs[1], -1, 5)
    return step.op("MaxRoiPool", step.x, regions, pooled_shape=layer.size, spatial_scale=layer.scale)
