"""Converters of the operators that sum or compare along axes, and of those that normalise by such sums."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.errors import require
from caffelite.onnx.importing import moving
from caffelite.onnx.importing.arithmetic import add, divide, multiply, power, subtract
from caffelite.onnx.importing.draft import Draft, Top, resized, unless
from caffelite.onnx.importing.nodes import Node, converts


def _maxima(draft: Draft, x: Top, axis: int) -> Top:
    shape = x.shape
    leading = (shape[0], math.prod(shape[1:axis])) if axis else (1, 1)
    image = moving.reshape(draft, x, (*leading, shape[axis], math.prod(shape[axis + 1 :])))
    y = draft.add("Pooling", [image], resized(image.shape, 2, 1), pool="MAX", kernel_h=shape[axis], kernel_w=1)
    return moving.reshape(draft, y, resized(shape, axis, 1))


def reduced(draft: Draft, x: Top, axes: Sequence[int], operation: str) -> Top:
    """The SUM, MEAN or MAX over some axes, which stay with a length of 1."""
    axes, shape = sorted(axes), [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if x.ndim == 4 and axes == [2, 3] and operation != "SUM":
        return draft.add("Pooling", [x], shape, pool="MAX" if operation == "MAX" else "AVE", global_pooling=True)
    trailing = next((axis + 1 for axis in reversed(range(x.ndim)) if axis not in axes), 0)
    if trailing < x.ndim and operation != "MAX":
        y = draft.add("Reduction", [x], x.shape[:trailing], operation=operation, axis=trailing)
        x = moving.reshape(draft, y, y.shape + (1,) * (x.ndim - trailing))
    for axis in axes:
        if (length := x.shape[axis]) > 1:
            weights = np.full((1, length), 1 / length if operation == "MEAN" else 1)
            x = _maxima(draft, x, axis) if operation == "MAX" else moving.mix(draft, x, axis, weights)
    return x


def _log_sum_exp(draft: Draft, x: Top, axes: Sequence[int]) -> Top:
    largest = reduced(draft, x, axes, "MAX")
    total = reduced(draft, draft.add("Exp", [subtract(draft, x, largest)]), axes, "SUM")
    return add(draft, draft.add("Log", [total]), largest)


REDUCTIONS = {
    "ReduceSum": lambda draft, x, axes: reduced(draft, x, axes, "SUM"),
    "ReduceMean": lambda draft, x, axes: reduced(draft, x, axes, "MEAN"),
    "ReduceMax": lambda draft, x, axes: reduced(draft, x, axes, "MAX"),
    "ReduceMin": lambda draft, x, axes: draft.affine(reduced(draft, draft.affine(x, -1), axes, "MAX"), -1),
    "ReduceL1": lambda draft, x, axes: reduced(draft, draft.add("AbsVal", [x]), axes, "SUM"),
    "ReduceSumSquare": lambda draft, x, axes: reduced(draft, power(draft, x, 2), axes, "SUM"),
    "ReduceL2": lambda draft, x, axes: power(draft, reduced(draft, power(draft, x, 2), axes, "SUM"), 0.5),
    "ReduceLogSumExp": _log_sum_exp,
}


@converts(*REDUCTIONS)
def reduce_(draft: Draft, node: Node) -> Top:
    axes = node.axes(1, () if node.get("noop_with_empty_axes") else range(node.x.ndim))
    y = REDUCTIONS[node.operator](draft, node.x, axes)
    if node.get("keepdims", 1):
        return y
    return moving.reshape(draft, y, [size for axis, size in enumerate(y.shape) if axis not in axes])


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(draft: Draft, node: Node) -> Top:
    return reduced(draft, node.x, range(2, node.x.ndim), "MAX" if node.operator == "GlobalMaxPool" else "MEAN")


@converts("Softmax", "LogSoftmax")
def softmax(draft: Draft, node: Node) -> Top:
    x, axis = node.x, node.axis(1 if node.opset < 13 else -1)
    if node.opset < 13:  # which takes all later axes as one
        x = moving.reshape(draft, x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    if node.operator == "Softmax":
        return moving.reshape(draft, draft.add("Softmax", [x], axis=unless(1, axis)), node.x.shape)
    return moving.reshape(draft, subtract(draft, x, _log_sum_exp(draft, x, [axis])), node.x.shape)


@converts("BatchNormalization")
def batch_normalization(draft: Draft, node: Node) -> Top:
    require(not node.get("training_mode"), "it uses the batch's statistics; export the model in evaluation mode")
    (scale, bias, mean, variance), eps = node.constants(1, "statistics"), np.float32(node.get("epsilon", 1e-5))
    y = draft.add("BatchNorm", [node.x], None, [mean, variance, np.ones(1)], True, eps=unless(np.float32(1e-5), eps))
    return _by_channel(draft, y, scale, bias)


def _by_channel(draft: Draft, x: Top, *weights: np.ndarray) -> Top:
    scale, bias = (own.reshape(-1, *[1] * (x.ndim - 2)) for own in weights)
    return draft.affine(x, scale, bias, learns=True)


def _standardised(draft: Draft, node: Node, x: Top, start: int) -> Top:
    """Over the axes from `start` on. MVN will not do, since it adds its eps after the root."""
    axes = range(start, x.ndim)
    centred = subtract(draft, x, reduced(draft, x, axes, "MEAN"))
    variance = reduced(draft, power(draft, centred, 2), axes, "MEAN")
    return multiply(draft, centred, power(draft, draft.affine(variance, 1, node.get("epsilon", 1e-5)), -0.5))


@converts("InstanceNormalization")
def instance_normalization(draft: Draft, node: Node) -> Top:
    return _by_channel(draft, _standardised(draft, node, node.x, 2), *node.constants(1, "weights"))


@converts("GroupNormalization")
def group_normalization(draft: Draft, node: Node) -> Top:
    (count, channels, *size), groups = node.x.shape, node.get("num_groups")
    y = _standardised(draft, node, moving.reshape(draft, node.x, (count, groups, channels // groups, *size)), 2)
    weights = (np.repeat(own, channels // own.size) for own in node.constants(1, "weights"))
    return _by_channel(draft, moving.reshape(draft, y, node.x.shape), *weights)


@converts("LayerNormalization")
def layer_normalization(draft: Draft, node: Node) -> Top:
    scale, *bias = node.constants(1, "weights")
    return draft.affine(_standardised(draft, node, node.x, node.axis(-1)), scale, bias[0] if bias else 0, learns=True)


@converts("LpNormalization")
def lp_normalization(draft: Draft, node: Node) -> Top:
    norm = REDUCTIONS[f"ReduceL{node.get('p', 2)}"](draft, node.x, [node.axis(-1)])
    return divide(draft, node.x, draft.affine(norm, 1, 1e-30))  # so that zeros stay zeros


@converts("LRN")
def lrn(draft: Draft, node: Node) -> Top:
    require(node.x.ndim == 4 and node.get("size") % 2, "Caffe's LRN takes only images, and an odd size")
    settings = {"alpha": node.get("alpha", 1e-4), "beta": node.get("beta", 0.75), "k": unless(1, node.get("bias", 1))}
    return draft.add("LRN", [node.x], local_size=node.get("size"), **settings)
