"""Converters of pooling and unpooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from caffelite.errors import require
from caffelite.ir import Window
from caffelite.ir.sizes import always_equal, is_open, present
from caffelite.layers.pooling import SPP, Pooling
from caffelite.layers.volumes import NdPooling
from caffelite.onnx.exporting.graph import FLOAT, LayerWriter, converts
from caffelite.proto.caffe_pb2 import PoolingParameter

LOWEST = np.finfo(np.float32).min
ZERO = -0.0  # A plain 0.0 would let ONNX Runtime 1.23 fold a Pad into the pooling after it.


def _far_padding(writer: LayerWriter, layer: Pooling | NdPooling, window: Window) -> list[int]:
    """The padding at the far edges with which rounding down gives Caffe's size. Runtimes differ on `ceil_mode`."""
    far, reach = [], window._replace(pad=(0,) * len(window.pad)).input_size(writer.tops[0][2:])
    for length, end, kernel, stride, pad in zip(writer.bottoms[0][2:], reach, *window[:3]):
        rounds_up, is_padded = (layer.rounds_up, any(window.pad)) if isinstance(layer, Pooling) else (True, pad > 0)
        enough = pad + rounds_up * (stride - 1)  # for any length
        if len(writer.tops) == 2:
            require(end - length - pad < kernel, "a window lies outside the bottom, so the mask has no index for it")
        if is_padded or len(writer.tops) == 2:  # then no window starts beyond the image
            enough = min(enough, kernel - 1)
        far.append(enough if is_open(length) else max(0, end - length - pad))
    return far


def _slide(writer: LayerWriter, layer: Pooling | NdPooling, x: str, average: bool, outputs: int = 1) -> list[str]:
    window = layer.window(writer.bottoms[0])
    far = _far_padding(writer, layer, window)
    settings: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride, "pads": [*window.pad, *far]}
    if any(np.greater_equal(far, window.kernel)):  # a window may lie wholly outside, which pooling operators refuse
        x = writer.op("Pad", x, [0, 0, *window.pad, 0, 0, *far], ZERO if average else LOWEST)
        del settings["pads"]
    if not average:
        return writer.ops("MaxPool", outputs, x, **settings)
    if isinstance(layer, Pooling) and "pads" in settings and not any(window.pad):
        return [writer.op("AveragePool", x, **settings)]
    y = writer.op("AveragePool", x, count_include_pad=1, **settings)
    for axis, (kernel, stride, pad) in enumerate(zip(*window[:3])):
        if far[axis] > pad and isinstance(layer, Pooling):  # its divisor counts the padding, but nothing beyond
            starts = writer.affine(writer.positions(writer.tops[0][2 + axis], *[1] * (1 - axis)), stride)
            room = writer.op("Sub", writer.real(writer.bottoms[0][2 + axis] + 2 * pad), starts)
            y = writer.op("Mul", y, writer.op("Div", float(kernel), writer.op("Clip", room, 1.0, float(kernel))))
    return [y]


def _pooled(writer: LayerWriter, layer: Pooling | SPP, pool: Callable[[str, bool], str]) -> str:
    """`pool` takes a value, and whether to average it."""
    require(not layer.draws, "it picks values at random; remove phase: TRAIN")
    if layer.method != PoolingParameter.STOCHASTIC:
        return pool(writer.x, layer.method == PoolingParameter.AVE)
    weights = writer.op("Relu", writer.x)
    squares, values = (pool(x, True) for x in (writer.op("Mul", weights, weights), weights))
    return writer.op("Div", squares, writer.op("Add", values, np.finfo(np.float32).tiny))


def _with_mask(writer: LayerWriter, layer: Pooling) -> list[str]:
    writer.jumps()
    plane = math.prod(writer.bottoms[0][2:])
    if layer.is_global:
        y = writer.op("GlobalMaxPool", writer.x)
        places = writer.op("ArgMax", writer.reshape(writer.x, 0, 0, 1, -1), axis=3)
    else:
        y, places = _slide(writer, layer, writer.x, average=False, outputs=2)
    mask = writer.op("Cast", writer.op("Mod", places, [plane]), to=FLOAT)
    writer.graph.planes[mask] = plane
    return [y, mask]


@converts("Pooling")
def pooling(writer: LayerWriter, layer: Pooling) -> str | list[str]:
    def pool(x: str, average: bool) -> str:
        if layer.is_global:
            return writer.op("GlobalAveragePool" if average else "GlobalMaxPool", x)
        return _slide(writer, layer, x, average)[0]

    return _with_mask(writer, layer) if len(writer.tops) == 2 else _pooled(writer, layer, pool)


@converts("NdPooling")
def nd_pooling(writer: LayerWriter, layer: NdPooling) -> str:
    if layer.settings.global_pooling:
        return writer.op("GlobalAveragePool" if layer.averages else "GlobalMaxPool", writer.x)
    return _slide(writer, layer, writer.x, layer.averages)[0]


def _binned(writer: LayerWriter, window: Window, bins: int, x: str, average: bool) -> str:
    """A pooling operator's kernel is constant. These windows tile the padded image, so each becomes an axis."""
    _, channels, *size = writer.bottoms[0]
    far = [bins * kernel - length - pad for kernel, length, pad in zip(window.kernel, size, window.pad)]
    if not always_equal(window.pad, (0, 0)):
        x = writer.op("Pad", x, [0, 0, *window.pad, 0, 0, *far], ZERO if average else LOWEST)
    kind = "ReduceMean" if average else "ReduceMax"
    rows = writer.op(kind, writer.reshape(x, 0, channels * bins, window.kernel[0], -1), axes=[2], keepdims=0)
    return writer.op(kind, writer.reshape(rows, 0, channels * bins * bins, -1), axes=[2], keepdims=0)


@converts("SPP")
def spp(writer: LayerWriter, layer: SPP) -> str:
    images, channels = writer.bottoms[0][:2]
    levels = [
        _pooled(writer, layer, partial(_binned, writer, window, 2**level))
        for level, (window, _) in enumerate(layer.levels(writer.bottoms[0]))
    ]
    writer.tops = [(images, channels * (4**layer.height // 3), *[1, 1] * (layer.height == 1))]  # whatever the size
    return writer.as_top(writer.op("Concat", *levels, axis=1))


def unpool(writer: LayerWriter) -> str:
    plane, pooled = math.prod(writer.tops[0][2:]), writer.graph.planes.get(writer.inputs[1], 0)
    if present(plane) >= present(pooled):  # then it must be so at every size, or the mask could point outside
        require(plane >= pooled, "the top is smaller than what was pooled")
    zeros = writer.op("Expand", 0.0, [*writer.tops[0][:2], plane])
    places, values = (writer.reshape(x, 0, 0, -1) for x in (writer.indices(1), writer.x))
    return writer.as_top(writer.op("ScatterElements", zeros, places, values, axis=2), writer.tops[0][:2])
