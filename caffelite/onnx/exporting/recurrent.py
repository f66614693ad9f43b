"""Converters of the layers for sequences. ONNX's recurrent ones cannot restart where `cont` says, so these use Scan."""

from __future__ import annotations

from dataclasses import replace

import onnx

from caffelite.errors import require
from caffelite.layers.base import BaseLayer
from caffelite.layers.recurrent import LSTM, RNN, Lstm, LSTMUnit
from caffelite.onnx.exporting.graph import FLOAT, LayerWriter, converts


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
    return [y, *(op("Unsqueeze", part, [0]) for part in state[: len(writer.tops) - 1])]


def _continuation(writer: LayerWriter, steps: int, streams: int) -> str:
    return writer.op("Expand", writer.op("Min", writer.positions(steps, 1), 1.0), [steps, streams])


@converts("ContinuationIndicator")
def continuation_indicator(writer: LayerWriter, layer: BaseLayer) -> str:
    return _continuation(writer, *writer.tops[0])


@converts("Lstm")
def ctpn_lstm(writer: LayerWriter, layer: Lstm) -> list[str]:
    (weights, fed_back, bias), size = writer.params, writer.bottoms[0][:2]
    if len(writer.inputs) == 1:
        cont = _continuation(writer, *size)
    else:
        cont = writer.op("Abs", writer.op("Sign", writer.reshape(writer.inputs[1], *size)))
    return recurrent(replace(writer, inputs=[writer.x, cont], params=[weights, bias, fed_back]), layer)


@converts("CTCGreedyDecoder")
def ctc_greedy_decoder(writer: LayerWriter, layer: BaseLayer) -> str:
    require(len(writer.inputs) == 1, "with labels it gives an accuracy; remove the second bottom")
    writer.jumps()
    op, settings, (steps, _, classes, *_) = writer.op, layer.message.ctc_decoder_param, writer.bottoms[0]
    best = op("ArgMax", writer.reshape(writer.x, 0, 0, 0), axis=2, keepdims=0)
    best = op("Transpose", op("Cast", best, to=FLOAT), perm=[1, 0])  # [samples, steps]
    is_dropped = op("Equal", best, writer.real(settings.blank_index if settings.blank_index >= 0 else classes - 1))
    if settings.ctc_merge_repeated:
        before = op("Slice", op("Pad", best, [0, 1, 0, 0], -1.0), [0], [-1], [1])
        is_dropped = op("Or", is_dropped, op("Equal", best, before))
    _, order = writer.ops(
        "TopK", 2, op("Where", is_dropped, writer.real(steps), writer.positions(steps)), [steps], largest=0
    )
    return op("Unsqueeze", op("GatherElements", op("Where", is_dropped, -1.0, best), order, axis=1), [2, 3])
