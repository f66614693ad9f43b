"""Converters of the operators for sequences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.onnx.importing import moving
from caffelite.onnx.importing.draft import Draft, Top, Value
from caffelite.onnx.importing.nodes import Node, converts

# The operators in the body of a Scan, as the export writes it.
RNN_STEP = "MatMul Mul Add Tanh Identity"
LSTM_STEP = "MatMul Mul Add Split Sigmoid Sigmoid Sigmoid Tanh Mul Mul Mul Add Tanh Mul Identity"


def _recurrent(
    draft: Draft, kind: str, bottoms: Sequence[Value], state: Sequence[Value], weights: list[Array]
) -> list[Top]:
    """The outputs of all steps, and if there is a first `state`, the last one."""
    (steps, streams), outputs = bottoms[0].shape[:2], weights[-1].shape[1]
    shapes = [(steps, streams, outputs)] + [(1, streams, outputs)] * len(state)
    settings = {"num_output": outputs, "weight_filler": {"type": "xavier"}} | ({"expose_hidden": True} if state else {})
    return draft.add_many(kind, [*bottoms, *state], shapes, weights, True, recurrent_param=settings)


def _is_zero(value: Value | None) -> bool:
    return value is None or not (isinstance(value, Top) or value.any())


@converts("LSTM")
def lstm(draft: Draft, node: Node) -> list[Top]:
    plain = node.attributes.keys() <= {"hidden_size", "direction", "layout", "input_forget"}
    plain &= not (node.get("layout") or node.get("input_forget")) and node.input(4) is node.input(7) is None
    require(plain, "Caffe's LSTM has no peepholes, lengths, clipping, other activations or other layout")
    x, inputs, fed_back = node.x, node.constant(1, "weights"), node.constant(2, "weights")
    (steps, streams, _), outputs = x.shape, fed_back.shape[2]
    biases = np.zeros((len(inputs), 8 * outputs)) if node.input(3) is None else node.constant(3, "bias")
    # ONNX has the output gate before the forget gate.
    gates = np.arange(4 * outputs).reshape(4, -1)[[0, 2, 1, 3]].ravel()
    is_fresh, results = _is_zero(node.input(5)) and _is_zero(node.input(6)), []
    cont = np.broadcast_to(np.arange(steps)[:, None] >= is_fresh, (steps, streams))
    for index, way in enumerate({"bidirectional": ["forward", "reverse"]}.get(own := node.get("direction"), [own])):
        weights = [inputs[index][gates], biases[index].reshape(2, -1).sum(0)[gates], fed_back[index][gates]]
        given = [np.zeros((len(inputs), streams, outputs)) if own is None else own for own in map(node.input, (5, 6))]
        state = [moving.narrow(draft, own, 0, index, 1) if isinstance(own, Top) else own[index, None] for own in given]
        y, *last = _recurrent(
            draft, "LSTM", [moving.reverse(draft, x, 0) if way == "reverse" else x, cont], state, weights
        )
        y = moving.reverse(draft, y, 0) if way == "reverse" else y
        results.append([moving.reshape(draft, y, (steps, 1, streams, outputs)), *last])
    return [moving.join(draft, parts, axis) for parts, axis in zip(zip(*results), (1, 0, 0))]


@converts("Scan")
def scan(draft: Draft, node: Node) -> list[Top]:
    """Only Caffe's recurrent layers, as the export writes them: the product with the input comes before the Scan."""
    body, (*state, given, cont) = node.get("body"), node.inputs
    operators, total = " ".join(own.op_type for own in body.node), node.behind("Add", slot=len(state))
    biased = total and (total.behind("Add") or total)
    product = biased and biased.behind("MatMul")
    is_plain = node.attributes.keys() <= {"body", "num_scan_inputs"}  # others turn or move the steps' axis
    require(operators in (RNN_STEP, LSTM_STEP) and product and is_plain, "Caffe has no loops")
    assert total and biased and product
    fed_back = node.values[body.node[0].input[1]]
    assert not isinstance(fed_back, Top)
    cont = moving.reshape(draft, cont, given.shape[:2]) if isinstance(cont, Top) else cont[..., 0]
    bottoms, weights = [product.x, cont], [product.constant(1, "weights").T, biased.constant(1, "bias")]
    if static := total.behind("MatMul", slot=1):
        bottoms.append(static.x)
        weights.append(static.constant(1, "weights").T)
    state = [] if all(map(_is_zero, state)) else [moving.with_axes(draft, draft.top(own), 3) for own in state]
    weights.append(fed_back.T)
    y, *last = _recurrent(draft, "LSTM" if operators == LSTM_STEP else "RNN", bottoms, state, weights)
    unread = node.inputs[:-2]  # without a first state, the export reads no last one
    return [*([moving.reshape(draft, own, own.shape[1:]) for own in last] or unread), y]


@converts("Tanh")
def tanh(draft: Draft, node: Node) -> Top:
    """After a Scan it ends Caffe's RNN, which gets its last two blobs from the product between them."""
    biasing, product = node.behind("Add"), node.behind("Add", "MatMul")
    if biasing and product and product.behind("Scan") and product.x.layer.type == "RNN":
        product.x.layer.weights += [product.constant(1, "weights").T, biasing.constant(1, "bias")]
        return product.x
    return draft.add("TanH", [node.x])
