"""Converters of the recurrent layers. ONNX's own cannot restart a sequence where `cont` says, so these use Scan."""

from __future__ import annotations

from dataclasses import replace

import onnx

from caffelite.layers.recurrent import LSTM, RNN, LSTMUnit
from caffelite.onnx.graph import FLOAT, LayerWriter, converts


def _cell(writer: LayerWriter, memory: str, gates: str, cont: str) -> list[str]:
    """The new hidden state and memory."""
    op = writer.op
    *valves, candidate = writer.ops("Split", 4, gates, axis=-1)
    admit, keep, emit = (op("Sigmoid", valve) for valve in valves)
    memory = op("Add", op("Mul", admit, op("Tanh", candidate)), op("Mul", op("Mul", keep, cont), memory))
    return [op("Mul", emit, op("Tanh", memory)), memory]


@converts("LSTMUnit")
def lstm_unit(writer: LayerWriter, layer: LSTMUnit) -> list[str]:
    memory, gates, cont = writer.inputs
    return _cell(writer, memory, gates, writer.op("Unsqueeze", cont, [2]))[::-1]


def _one_step(outer: LayerWriter, layer: LSTM | RNN) -> onnx.GraphProto:
    """From the state, the input's share of the gates and `cont`: the next state, and its hidden part again."""
    weights = outer.constant(outer.params[2 + layer.statics].T)
    writer = replace(outer, graph=outer.graph.nested(outer.name))
    *state, given, cont = inputs = [writer.graph.fresh(f"{writer.name}/step") for _ in range(layer.state_count + 2)]
    gates = writer.op("Add", given, writer.op("Mul", writer.op("MatMul", state[0], weights), cont))
    state = _cell(writer, state[1], gates, cont) if isinstance(layer, LSTM) else [writer.op("Tanh", gates)]
    outputs, body = [*state, writer.op("Identity", state[0])], writer.graph.proto
    for declared, names in ((body.input, inputs), (body.output, outputs)):
        declared.extend(onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in names)
    return body


@converts("LSTM", "RNN")
def recurrent(writer: LayerWriter, layer: LSTM | RNN) -> list[str]:
    op, (x, cont, *rest) = writer.op, writer.inputs
    given = op("Add", op("MatMul", writer.reshape(x, 0, 0, -1), writer.params[0].T), writer.params[1])
    if layer.statics:
        given = op("Add", given, op("MatMul", op("Flatten", rest[0]), writer.params[2].T))
    state = [writer.reshape(part, -1, layer.outputs) for part in rest[layer.statics :]]
    if not state:
        state = [op("Expand", 0.0, [writer.bottoms[0][1], layer.outputs])] * layer.state_count
    inputs = [*state, given, op("Unsqueeze", cont, [2])]
    *state, y = writer.ops("Scan", len(state) + 1, *inputs, body=_one_step(writer, layer), num_scan_inputs=2)
    if isinstance(layer, RNN):
        y = op("Tanh", op("Add", op("MatMul", y, writer.params[-2].T), writer.params[-1]))
    return [y, *(op("Unsqueeze", part, [0]) for part in state[: layer.exposed])]
