"""Converters of the layers with weights or windows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir import Window
from caffelite.layers.base import BaseLayer
from caffelite.layers.convolution import Convolution, Im2col
from caffelite.layers.detection.regions import ROIPooling
from caffelite.layers.inner_product import InnerProduct
from caffelite.layers.pooling import SPP, Pooling, room_for_windows
from caffelite.layers.resampling import Interp
from caffelite.onnx.graph import FLOAT, LayerWriter, converts
from caffelite.proto.caffe_pb2 import PoolingParameter


def _slide(writer: LayerWriter, layer: Convolution | Im2col, x: str, groups: int, weights: Array, *bias: Array) -> str:
    window, size = layer.window, writer.bottoms[0][layer.axis + 1 :]
    is_plain = layer.axis == 1 and size
    if not size:
        window, size, weights = Window((1,), (1,), (0,), (1,)), (1,), weights[..., None]
    y = writer.op(
        "ConvTranspose" if layer.type == "Deconvolution" else "Conv",
        x if is_plain else writer.reshape(x, -1, layer.channels, *size),
        weights,
        *bias,
        kernel_shape=window.kernel,
        strides=window.stride,
        pads=window.pad * 2,
        dilations=window.dilation,
        group=groups,
    )
    return y if is_plain else writer.as_top(y)


@converts("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution")
def convolution(writer: LayerWriter, layer: Convolution) -> list[str]:
    return [_slide(writer, layer, x, layer.groups, *writer.params) for x in writer.inputs]


@converts("Im2col")
def im2col(writer: LayerWriter, layer: Im2col) -> str:
    picks = np.tile(np.eye(layer.window.taps), (layer.channels, 1))
    return _slide(writer, layer, writer.x, layer.channels, picks.reshape(len(picks), 1, *layer.window.kernel))


@converts("InnerProduct")
def inner_product(writer: LayerWriter, layer: InnerProduct) -> str:
    axis = len(writer.tops[0]) - 1
    y = writer.op("Gemm", writer.op("Flatten", writer.x, axis=axis), *writer.params, transB=int(not layer.transposed))
    return y if axis == 1 else writer.as_top(y)


@converts("Embed")
def embed(writer: LayerWriter, layer: BaseLayer) -> str:
    y = writer.op("Gather", writer.params[0], writer.indices(0))
    return writer.op("Add", y, writer.params[1]) if len(writer.params) == 2 else y


def _pool(writer: LayerWriter, x: str, window: Window, size: Shape, average: bool, outputs: int = 1) -> list[str]:
    """Caffe's rounding becomes padding at the far edges, so runtimes need not agree on `ceil_mode`."""
    shape = writer.bottoms[0]
    reach = window._replace(pad=(0, 0)).input_size(size)
    far = [max(0, end - length - pad) for end, length, pad in zip(reach, shape[2:], window.pad)]
    settings: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride, "pads": [*window.pad, *far]}
    if any(np.greater_equal(far, window.kernel)):  # a window lies wholly outside, which pooling operators refuse
        require(outputs == 1, "a window lies outside the bottom, so the mask has no index for it")
        # A plain 0.0 would let ONNX Runtime 1.23 fold the padding back into the pooling.
        x = writer.op("Pad", x, [0, 0, *window.pad, 0, 0, *far], -0.0 if average else np.finfo(np.float32).min)
        del settings["pads"]
    if not average:
        return writer.ops("MaxPool", outputs, x, **settings)
    y = writer.op("AveragePool", x, count_include_pad=1, **settings)
    rooms = room_for_windows(shape[2:], window, list(map(np.arange, size)))
    areas = np.maximum(np.outer(*map(np.minimum, rooms, window.kernel)), 1)
    return [y if (areas == window.taps).all() else writer.op("Mul", y, (window.taps / areas).astype(np.float32))]


def _pooled(writer: LayerWriter, layer: Pooling | SPP, window: Window, size: Shape) -> str:
    require(not layer.draws, "it picks values at random; remove phase: TRAIN")
    if layer.method != PoolingParameter.STOCHASTIC:
        return _pool(writer, writer.x, window, size, layer.method == PoolingParameter.AVE)[0]
    weights = writer.op("Relu", writer.x)
    squares, values = (_pool(writer, x, window, size, True)[0] for x in (writer.op("Mul", weights, weights), weights))
    return writer.op("Div", squares, writer.op("Add", values, np.finfo(np.float32).tiny))


@converts("Pooling")
def pooling(writer: LayerWriter, layer: Pooling) -> str | list[str]:
    shape, size = writer.bottoms[0], writer.tops[0][2:]
    if len(writer.tops) == 2:
        writer.jumps()
        y, places = _pool(writer, writer.x, layer.window(shape), size, average=False, outputs=2)
        return [y, writer.op("Cast", writer.op("Mod", places, math.prod(shape[2:])), to=FLOAT)]
    if layer.is_global and layer.method != PoolingParameter.STOCHASTIC:
        return writer.op("GlobalAveragePool" if layer.method == PoolingParameter.AVE else "GlobalMaxPool", writer.x)
    return _pooled(writer, layer, layer.window(shape), size)


@converts("SPP")
def spp(writer: LayerWriter, layer: SPP) -> str:
    levels = [writer.op("Flatten", _pooled(writer, layer, *level)) for level in layer.levels(writer.bottoms[0])]
    return writer.as_top(writer.op("Concat", *levels, axis=1))


@converts("Upsample")
def upsample(writer: LayerWriter, layer: BaseLayer) -> str:
    zeros = writer.op("Expand", 0.0, writer.sized_like(writer.x, 2, math.prod(writer.tops[0][2:])))
    places, values = (writer.reshape(x, 0, 0, -1) for x in (writer.indices(1), writer.x))
    return writer.as_top(writer.op("ScatterElements", zeros, places, values, axis=2))


@converts("Interp")
def interp(writer: LayerWriter, layer: Interp) -> str:
    x, spans = writer.x, [layer.cropped(length) for length in writer.bottoms[0][2:]]
    if tuple(map(len, spans)) != writer.bottoms[0][2:]:
        x = writer.op("Slice", x, [span.start for span in spans], [span.stop for span in spans], [2, 3])
    sizes = writer.sized_like(x, 2, *writer.tops[0][2:])
    return writer.op("Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode="align_corners")


@converts("ROIPooling")
def roi_pooling(writer: LayerWriter, layer: ROIPooling) -> str:
    writer.graph.indices.add(writer.inputs[1])
    writer.jumps()
    regions = writer.reshape(writer.inputs[1], -1, 5)
    return writer.op("MaxRoiPool", writer.x, regions, pooled_shape=layer.size, spatial_scale=layer.scale)
