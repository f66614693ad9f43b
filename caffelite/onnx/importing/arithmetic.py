"""Converters of arithmetic and logic, which broadcast. A truth value is a float, 0 or 1."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np
import onnx

from caffelite.errors import require
from caffelite.onnx.importing import moving
from caffelite.onnx.importing.draft import AFFINE, Draft, Top, Value, unless
from caffelite.onnx.importing.nodes import Node, converts

# The operators that read whole numbers as positions, as Caffe's layers do with floats.
INDEXING = {"Gather", "ScatterElements", "MaxUnpool"}


def _shape(a: Value, b: Value) -> tuple[int, ...]:
    return np.broadcast_shapes(a.shape, b.shape)


def _with_constant(draft: Draft, x: Top, kind: str, constant: Value) -> Top:
    """Constants that follow weights learn with them. Others, such as an image's mean, stay as they are."""
    assert not isinstance(constant, Top)
    x = moving.expand(draft, x, _shape(x, constant))
    learns = x.layer.learns and constant.size > 1 and constant.size in (x.shape[-1], *x.shape[1:2])
    return draft.affine(x, constant, 0, learns) if kind == "Scale" else draft.affine(x, 1, constant, learns)


def _broadcast(draft: Draft, kind: str, a: Top, b: Top) -> Top:
    """A Scale or a Bias of two blobs. Its operand must match a run of axes, so it is tiled over any gaps in that."""
    shape = _shape(a, b)
    x, operand = (b, a) if b.shape == shape else (a, b)
    own = (1,) * (len(shape) - operand.ndim) + operand.shape
    matching = [axis for axis, size in enumerate(own) if size > 1 or (axis == 0 and operand.shape[:1] == shape[:1])]
    start, stop = (matching[0], matching[-1] + 1) if matching else (0, 0)
    operand = moving.expand(draft, moving.reshape(draft, operand, own[start:stop]), shape[start:stop])
    return draft.add(kind, [moving.expand(draft, x, shape), operand], axis=unless(1, start))


def add(draft: Draft, a: Value, b: Value) -> Top:
    if isinstance(a, Top) and isinstance(b, Top):
        return draft.add("Eltwise", [a, b]) if a.shape == b.shape else _broadcast(draft, "Bias", a, b)
    return _with_constant(draft, a, "Bias", b) if isinstance(a, Top) else _with_constant(draft, draft.top(b), "Bias", a)


def multiply(draft: Draft, a: Value, b: Value) -> Top:
    if not isinstance(a, Top):
        a, b = draft.top(b), a
    if not isinstance(b, Top):
        return _with_constant(draft, a, "Scale", b)
    if a is b:
        return power(draft, a, 2)
    if a.shape != b.shape:
        return _broadcast(draft, "Scale", a, b)
    for x, gate in ((a, b), (b, a)):
        if draft.prefers_forks and gate.layer.type == "Sigmoid" and gate.layer.bottoms == [x]:
            return draft.add("Swish", [x])
    return draft.add("Eltwise", [a, b], operation="PROD")


def negate(draft: Draft, x: Value) -> Value:
    return draft.affine(x, -1) if isinstance(x, Top) else -x.astype(np.float64)


def subtract(draft: Draft, a: Value, b: Value) -> Top:
    if isinstance(a, Top) and isinstance(b, Top) and a.shape == b.shape:
        return draft.add("Eltwise", [a, b], coeff=[1, -1])
    return add(draft, a, negate(draft, b))


def power(draft: Draft, x: Top, exponent: float) -> Top:
    return x if exponent == 1 else draft.add("Power", [x], power=exponent)


def divide(draft: Draft, a: Value, b: Value) -> Top:
    return multiply(draft, a, power(draft, b, -1) if isinstance(b, Top) else 1 / b.astype(np.float64))


def maximum(draft: Draft, a: Value, b: Value) -> Top:
    x, other = (a, b) if isinstance(a, Top) else (draft.top(b), a)
    x = moving.expand(draft, x, _shape(a, b))
    if not isinstance(other, Top) and not other.any():
        return draft.add("ReLU", [x])
    # Not by way of a ReLU, whose shift there and back would round away what is small beside the bound.
    other = moving.expand(draft, other, x.shape) if isinstance(other, Top) else draft.affine(x, 0, other)
    return draft.add("Eltwise", [x, other], operation="MAX")


def minimum(draft: Draft, a: Value, b: Value) -> Top:
    return draft.affine(maximum(draft, negate(draft, a), negate(draft, b)), -1)


def greater(draft: Draft, a: Value, b: Value) -> Top:
    if isinstance(a, Top) and not isinstance(b, Top) and b.size == 1 and b.ndim <= a.ndim:
        return draft.add("Threshold", [a], threshold=unless(0, float(b.item())))
    return draft.add("Threshold", [subtract(draft, a, b)])


def _not(draft: Draft, x: Top) -> Top:
    return draft.affine(x, -1, 1)


def _unequal(draft: Draft, a: Value, b: Value) -> Top:
    return draft.add("Threshold", [draft.add("AbsVal", [subtract(draft, a, b)])])


BINARY = {
    "Add": add,
    "Sum": add,
    "Sub": subtract,
    "Mul": multiply,
    "Div": divide,
    "Max": maximum,
    "Min": minimum,
    "And": multiply,
    "Or": maximum,
    "Xor": _unequal,
    "Greater": greater,
    "Less": lambda draft, a, b: greater(draft, b, a),
    "GreaterOrEqual": lambda draft, a, b: _not(draft, greater(draft, b, a)),
    "LessOrEqual": lambda draft, a, b: _not(draft, greater(draft, a, b)),
    "Equal": lambda draft, a, b: _not(draft, _unequal(draft, a, b)),
}


@converts(*BINARY)
def binary(draft: Draft, node: Node) -> Value:
    operands = node.inputs
    if node.get("broadcast") and "axis" in node.attributes:  # before opset 7
        a, b = operands
        shape = b.shape + (1,) * (a.ndim - node.axis(0) - b.ndim)
        operands = [a, moving.reshape(draft, b, shape) if isinstance(b, Top) else b.reshape(shape)]
    is_whole = any(not isinstance(own, Top) and own.dtype.kind in "iu" for own in operands)
    require(node.operator != "Div" or not is_whole, "Caffe cannot divide whole numbers")
    return reduce(partial(BINARY[node.operator], draft), operands)


@converts("Mean")
def mean(draft: Draft, node: Node) -> Top:
    return draft.affine(reduce(partial(add, draft), node.inputs), 1 / len(node.inputs))


@converts("Pow")
def pow_(draft: Draft, node: Node) -> Top:
    exponents = np.unique(node.constant(1, "exponent"))
    require(len(exponents) == 1, "Caffe takes only one exponent for all values")
    return power(draft, node.x, float(exponents[0]))


@converts("Not")
def not_(draft: Draft, node: Node) -> Top:
    return _not(draft, node.x)


@converts("Where")
def where(draft: Draft, node: Node) -> Top:
    chosen, shape = node.inputs[0], np.broadcast_shapes(*(own.shape for own in node.inputs))
    terms = []
    for value, share in zip(node.inputs[1:], (chosen, _not(draft, chosen) if isinstance(chosen, Top) else ~chosen)):
        require(isinstance(value, Top) or np.isfinite(value).all(), "Caffe cannot choose an infinite value")
        is_known = not (isinstance(value, Top) or isinstance(share, Top))
        terms.append(value * share if is_known else multiply(draft, value, share))
    return moving.expand(draft, add(draft, *terms), shape)


def _is_whole(x: Top) -> bool:
    layer = moving.unshaped(x).layer
    if layer.type == AFFINE:
        return not np.any(np.mod(layer.weights, 1)) and _is_whole(layer.bottoms[0])
    return layer.type == "Threshold" or (layer.type == "ArgMax" and "out_max_val" not in layer.settings)


@converts("Cast", "CastLike")
def cast(draft: Draft, node: Node) -> Top:
    """Blobs are floats, so a cast does nothing. It must then cut no fractions off."""
    x, target = node.x, node.get("to", onnx.TensorProto.FLOAT)
    if target == onnx.TensorProto.BOOL and x.layer.type != "Threshold":
        return _unequal(draft, x, np.zeros(()))
    if onnx.helper.tensor_dtype_to_np_dtype(target).kind in "iu" and not _is_whole(x):
        require(node.readers and node.readers <= INDEXING, "Caffe cannot round to whole numbers")
    return x
