"""Converters of the layers with weights."""

from __future__ import annotations

import numpy as np

from caffelite.blob import Array
from caffelite.ir import Window
from caffelite.layers.base import BaseLayer
from caffelite.layers.convolution import Convolution, Im2col
from caffelite.layers.inner_product import InnerProduct
from caffelite.onnx.exporting.graph import LayerWriter, converts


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


@converts("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution", "NdConvolution")
def convolution(writer: LayerWriter, layer: Convolution) -> list[str]:
    return [_slide(writer, layer, x, layer.groups, *writer.params) for x in writer.inputs]


@converts("Im2col")
def im2col(writer: LayerWriter, layer: Im2col) -> str:
    picks = np.tile(np.eye(layer.window.taps), (layer.channels, 1))
    return _slide(writer, layer, writer.x, layer.channels, picks.reshape(len(picks), 1, *layer.window.kernel))


@converts("InnerProduct")
def inner_product(writer: LayerWriter, layer: InnerProduct) -> str:
    axis, (weights, *bias) = len(writer.tops[0]) - 1, writer.params
    if layer.settings.normalize:
        weights = weights / np.sqrt(np.square(weights).sum(1, keepdims=True) + 1e-6)
    y = writer.op("Gemm", writer.op("Flatten", writer.x, axis=axis), weights, *bias, transB=int(not layer.transposed))
    return y if axis == 1 else writer.as_top(y)


@converts("Embed")
def embed(writer: LayerWriter, layer: BaseLayer) -> str:
    y = writer.op("Gather", writer.params[0], writer.indices(0))
    return writer.op("Add", y, writer.params[1]) if len(writer.params) == 2 else y
