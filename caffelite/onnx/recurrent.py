"""Converters of the recurrent layers. ONNX's own cannot restart a sequence where `cont` says, so these use Scan."""

from __future__ import annotations

from dataclasses import replace

import onnx

from caffelite.layers.recurrent import LSTM, RNN, LSTMUnit
from caffelite.onnx.graph import FLOAT, Step, converts


def _cell(step: Step, memory: str, gates: str, cont: str) -> list[str]:
    """The new hidden state and memory."""
    op = step.op
    *valves, candidate = step.ops("Split", 4, gates, axis=-1)
    admit, keep, emit = (op("Sigmoid", valve) for valve in valves)
    memory = op("Add", op("Mul", admit, op("Tanh", candidate)), op("Mul", op("Mul", keep, cont), memory))
    return [op("Mul", emit, op("Tanh", memory)), memory]


@converts("LSTMUnit")
def lstm_unit(step: Step, layer: LSTMUnit) -> list[str]:
    memory, gates, cont = step.inputs
    return _cell(step, memory, gates, step.op("Unsqueeze", cont, [2]))[::-1]


def _one_step(outer: Step, layer: LSTM | RNN) -> onnx.GraphProto:
    """From the state, the input's share of the gates and `cont`: the next state, and its hidden part again."""
    weights = outer.constant(outer.params[2 + layer.statics].T)
    step = replace(outer, graph=outer.graph.nested(outer.name))
    *state, given, cont = inputs = [step.graph.fresh(f"{step.name}/step") for _ in range(layer.state_count + 2)]
    gates = step.op("Add", given, step.op("Mul", step.op("MatMul", state[0], weights), cont))
    state = _cell(step, state[1], gates, cont) if isinstance(layer, LSTM) else [step.op("Tanh", gates)]
    outputs, body = [*state, step.op("Identity", state[0])], step.graph.proto
    for declared, names in ((body.input, inputs), (body.output, outputs)):
        declared.extend(onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in names)
    return body


@converts("LSTM", "RNN")
def recurrent(step: Step, layer: LSTM | RNN) -> list[str]:
    op, (x, cont, *rest) = step.op, step.inputs
    given = op("Add", op("MatMul", step.reshape(x, 0, 0, -1), step.params[0].T), step.params[1])
    if layer.statics:
        given = op("Add", given, op("MatMul", op("Flatten", rest[0]), step.params[2].T))
    state = [step.reshape(part, -1, layer.outputs) for part in rest[layer.statics :]]
    if not state:
        state = [op("Expand", 0.0, step.sized_like(op("Transpose", cont), 1, layer.outputs))] * layer.state_count
    inputs = [*state, given, op("Unsqueeze", cont, [2])]
    *state, y = step.ops("Scan", len(state) + 1, *inputs, body=_one_step(step, layer), num_scan_inputs=2)
    if isinstance(layer, RNN):
        y = op("Tanh", op("Add", op("MatMul", y, step.params[-2].T), step.params[-1]))
    return [y, *(op("Unsqueeze", part, [0]) for part in state[: layer.exposed])]
