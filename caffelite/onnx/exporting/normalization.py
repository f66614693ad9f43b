"""Converters of the layers that normalise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.layers.batch_norm import BN, BatchNorm
from caffelite.layers.dense_block import EPS, DenseBlock
from caffelite.layers.normalization import LRN, MVN, Normalize
from caffelite.onnx.exporting.graph import LayerWriter, converts


def _moments(writer: LayerWriter, x: str, axes: Sequence[int]) -> tuple[str, str, str]:
    """A value less its mean over these axes, that mean, and its variance."""
    mean = writer.op("ReduceMean", x, axes=axes)
    centred = writer.op("Sub", x, mean)
    return centred, mean, writer.op("ReduceMean", writer.op("Mul", centred, centred), axes=axes)


def _stored_moments(layer: BatchNorm | BN, statistics: list[Array]) -> list[Array]:
    if isinstance(layer, BN):
        return statistics or [np.zeros(layer.channels), np.ones(layer.channels)]
    means, variances, (weight,) = statistics
    share = 1 if layer.averages else weight and 1 / weight
    return [means * share, variances * share]


@converts("BatchNorm", "BN")
def batch_norm(writer: LayerWriter, layer: BatchNorm | BN) -> list[str]:
    op, shape, blobs = writer.op, writer.bottoms[0], [own.ravel() for own in writer.params]
    affine = [blobs[slot] for slot in layer.affine_slots]
    moments: list[str] = []
    if layer.uses_stored:
        affine += [np.ones(layer.channels), np.zeros(layer.channels)][len(affine) :]
        stored = _stored_moments(layer, [blobs[slot] for slot in layer.statistic_slots])
        y = op("BatchNormalization", writer.x, *affine, *stored, epsilon=layer.eps)
    else:
        centred, *moments = _moments(writer, writer.x, [0, *range(2, len(shape))])
        y = op("Div", centred, op("Sqrt", writer.affine(moments[1], 1, layer.eps)))
        for kind, values in zip(("Mul", "Add"), affine):
            y = op(kind, y, writer.by_channel(values))
    return [writer.padded(y), *(writer.reshape(x, *top) for x, top in zip(moments, writer.tops[1:]))]


@converts("DenseBlock")
def dense_block(writer: LayerWriter, layer: DenseBlock) -> str:
    require(layer.repeatable, "it updates its statistics in each pass; remove phase: TRAIN")
    op, x, weight = writer.op, writer.x, writer.params[-1].item() or 1
    for units in layer.transitions:
        new = x
        for unit in units:
            filters, scale, bias, mean, variance = (writer.params[slot] for slot in unit.slots)
            vectors = map(np.ravel, (scale, bias, mean / weight, variance / weight))
            active = op("Relu", op("BatchNormalization", new, *vectors, epsilon=EPS))
            new = op(
                "Conv", active, filters[..., ::-1, ::-1], kernel_shape=unit.window.kernel, pads=unit.window.pad * 2
            )
        x = op("Concat", x, new, axis=1)
    return x


@converts("MVN")
def mvn(writer: LayerWriter, layer: MVN) -> str:
    centred, _, variance = _moments(writer, writer.padded(writer.x), list(layer.axes))
    return (
        writer.op("Div", centred, writer.affine(writer.op("Sqrt", variance), 1, layer.eps)) if layer.scales else centred
    )


@converts("LRN")
def lrn(writer: LayerWriter, layer: LRN) -> str:
    if layer.across_channels:
        return writer.op("LRN", writer.x, size=layer.size, alpha=layer.alpha, beta=layer.beta, bias=layer.k)
    squares, pads = writer.op("Mul", writer.x, writer.x), [layer.size // 2] * 4
    mean = writer.op("AveragePool", squares, kernel_shape=[layer.size] * 2, pads=pads, count_include_pad=1)
    return writer.op("Mul", writer.x, writer.op("Pow", writer.affine(mean, layer.alpha, layer.k), -layer.beta))


@converts("Normalize")
def normalize(writer: LayerWriter, layer: Normalize) -> list[str]:
    op, axes = writer.op, list(layer.axes(writer.bottoms[0]))
    total = writer.affine(op("ReduceL1" if layer.is_l1 else "ReduceSumSquare", writer.x, axes=axes), 1, layer.eps)
    norm = total if layer.is_l1 else op("Sqrt", total)
    unit = op("Div", writer.x, norm)
    if layer.has_scale:
        return [op("Mul", unit, writer.by_channel(writer.params[0]))]
    return [writer.padded(x) for x, _ in zip((unit, norm), writer.tops)]
