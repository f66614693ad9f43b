"""Converters of the functions of each value alone."""

from __future__ import annotations

import math

import numpy as np

from caffelite.errors import require
from caffelite.onnx.importing.arithmetic import add, divide, maximum, minimum, multiply, power, subtract
from caffelite.onnx.importing.draft import Draft, Top, as_role, unless
from caffelite.onnx.importing.nodes import Node, converts

SAME_FUNCTION = {
    "Relu": "ReLU",
    "Sigmoid": "Sigmoid",
    "Softplus": "BNLL",
    "Abs": "AbsVal",
    "Exp": "Exp",
    "Log": "Log",
}
UNBOUNDED = 1e38
NEAR = 64  # up to this size, a bound can be added and taken off again with little rounding


@converts(*SAME_FUNCTION)
def same_function(draft: Draft, node: Node) -> Top:
    return draft.add(SAME_FUNCTION[node.operator], [node.x])


@converts("Neg")
def neg(draft: Draft, node: Node) -> Top:
    return draft.affine(node.x, -1)


@converts("Sqrt", "Reciprocal")
def root(draft: Draft, node: Node) -> Top:
    return power(draft, node.x, 0.5 if node.operator == "Sqrt" else -1)


@converts("Sign")
def sign(draft: Draft, node: Node) -> Top:
    return subtract(draft, draft.add("Threshold", [node.x]), draft.add("Threshold", [draft.affine(node.x, -1)]))


@converts("LeakyRelu")
def leaky_relu(draft: Draft, node: Node) -> Top:
    return draft.add("ReLU", [node.x], negative_slope=node.get("alpha", 0.01))


@converts("ThresholdedRelu")
def thresholded_relu(draft: Draft, node: Node) -> Top:
    return multiply(draft, node.x, draft.add("Threshold", [node.x], threshold=node.get("alpha", 1.0)))


@converts("PRelu")
def prelu(draft: Draft, node: Node) -> Top:
    x, slopes = node.x, node.constant(1, "slope")
    by_channel = node.opset < 7 or ((1,) * (x.ndim - slopes.ndim) + slopes.shape)[1:2] == (slopes.size,)
    if x.ndim > 1 and (slopes.size == 1 or by_channel):
        shared = slopes.size == 1
        weights = slopes.reshape(() if shared else -1)
        return draft.add("PReLU", [x], None, [weights], True, prelu_param={"channel_shared": True} if shared else None)
    return add(draft, draft.add("ReLU", [x]), draft.affine(draft.add("ReLU", [draft.affine(x, -1)]), -slopes))


def _elu(draft: Draft, x: Top, alpha: float) -> Top:
    return draft.add("ELU", [x], elu_param=unless({"alpha": 1}, {"alpha": alpha}))


@converts("Elu")
def elu(draft: Draft, node: Node) -> Top:
    return _elu(draft, node.x, node.get("alpha", 1.0))


@converts("Selu")
def selu(draft: Draft, node: Node) -> Top:
    return draft.affine(_elu(draft, node.x, node.get("alpha", 1.6732632)), node.get("gamma", 1.050701))


@converts("Celu")
def celu(draft: Draft, node: Node) -> Top:
    alpha = node.get("alpha", 1.0)
    return draft.affine(_elu(draft, draft.affine(node.x, 1 / alpha), 1), alpha)


def _clipped(draft: Draft, x: Top, low: float, high: float) -> Top:
    has_low, has_high = low > -UNBOUNDED, high < UNBOUNDED
    if draft.prefers_forks and has_low and has_high:
        return draft.add("ReLU6", [x]) if (low, high) == (0, 6) else draft.add("Clip", [x], min=low, max=high)
    y = maximum(draft, x, np.array(low)) if has_low else x
    if not has_high:
        return y
    if not 0 < high <= NEAR:
        return minimum(draft, y, np.array(high))
    return subtract(draft, y, as_role("excess", draft.add("ReLU", [draft.affine(y, 1, -high)])))


@converts("Clip")
def clip(draft: Draft, node: Node) -> Top:
    return _clipped(draft, node.x, node.number("min", -math.inf, 1), node.number("max", math.inf, 2))


@converts("HardSigmoid")
def hard_sigmoid(draft: Draft, node: Node) -> Top:
    return _clipped(draft, draft.affine(node.x, node.get("alpha", 0.2), node.get("beta", 0.5)), 0, 1)


@converts("HardSwish")
def hard_swish(draft: Draft, node: Node) -> Top:
    if draft.prefers_forks:
        return draft.add("HardSwish", [node.x])
    return multiply(draft, node.x, _clipped(draft, draft.affine(node.x, 1 / 6, 0.5), 0, 1))


@converts("Swish")
def swish(draft: Draft, node: Node) -> Top:
    return multiply(draft, node.x, draft.add("Sigmoid", [draft.affine(node.x, node.get("alpha", 1.0))]))


@converts("Mish")
def mish(draft: Draft, node: Node) -> Top:
    if draft.prefers_forks:
        return draft.add("Mish", [node.x])
    return multiply(draft, node.x, draft.add("TanH", [draft.add("BNLL", [node.x])]))


@converts("Softsign")
def softsign(draft: Draft, node: Node) -> Top:
    return divide(draft, node.x, draft.affine(draft.add("AbsVal", [node.x]), 1, 1))


@converts("Gelu")
def gelu(draft: Draft, node: Node) -> Top:
    require(node.get("approximate") == "tanh", 'Caffe has no error function; export it with approximate="tanh"')
    x, gain = node.x, math.sqrt(8 / math.pi)
    inner = multiply(draft, x, draft.affine(power(draft, x, 2), 0.044715 * gain, gain))
    return multiply(draft, x, draft.add("Sigmoid", [inner]))
