"""Recurrent layers, unrolled over [steps, streams, ...].

One product takes in all the steps' inputs. Each step then costs one product with the recurrent weights and one pass.
The second bottom, `cont`, multiplies the state that a step takes over, so 0 starts a new sequence.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.ir import Expr, Plan, Tensor, maximum, minimum, positions, sigmoid, tanh, where
from caffelite.layers.base import register
from caffelite.layers.branching import cut, join
from caffelite.layers.planned import Gradients, LayerTensors, PlannedLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter

MAX_STEPS = 20_000  # in one pass; each is planned on its own


def _merged(plan: Plan, x: Tensor, axes: int = 2) -> Tensor:
    """A matrix whose rows are the first `axes` axes."""
    return plan.reshape(x, (math.prod(x.shape[:axes]), math.prod(x.shape[axes:])))


def _quarters(gates: Tensor) -> list[Tensor]:
    return cut(gates, 1, [gates.shape[1] // 4] * 4)


class _Cell(NamedTuple):
    """One LSTM step. All are [streams, outputs] but `cont`, which is a column."""

    cont: Tensor
    before: Tensor
    admit: Tensor
    keep: Tensor
    emit: Tensor
    candidate: Tensor
    memory: Tensor
    squashed: Tensor
    hidden: Tensor

    @staticmethod
    def step(plan: Plan, gates: Sequence[Expr], before: Tensor, cont: Tensor) -> _Cell:
        admit, keep, emit, candidate = (plan.compute(f(x), (0, 1)) for f, x in zip([sigmoid] * 3 + [tanh], gates))  # type: ignore[operator]
        memory = plan.compute(admit * candidate + where(cont.equals(0), 0, cont * keep) * before)
        squashed = plan.compute(tanh(memory))
        return _Cell(cont, before, admit, keep, emit, candidate, memory, squashed, plan.compute(emit * squashed))

    def back(self, plan: Plan, d_hidden: Tensor, d_memory: Tensor, d_gates: Tensor, limit: float = 0) -> Tensor:
        """Fill `d_gates`, clipped to any `limit` above 0, and return the gradient of the memory before."""
        total = plan.compute(d_memory + d_hidden * self.emit * (1 - self.squashed * self.squashed), (0, 1))
        d_before = plan.compute(total * self.keep * self.cont)
        slopes = (
            total * self.candidate * self.admit * (1 - self.admit),
            d_before * self.before * (1 - self.keep),
            d_hidden * self.squashed * self.emit * (1 - self.emit),
            total * self.admit * (1 - self.candidate * self.candidate),
        )
        for part, slope in zip(_quarters(d_gates), slopes):
            plan.assign_part(part, maximum(minimum(slope, limit), -limit) if limit > 0 else slope)
        return d_before


@register("LSTMUnit")
class LSTMUnit(PlannedLayer):
    """One LSTM step without its products: from the memory, the gates' inputs and `cont`, the new memory and output."""

    traits = Trait.WHOLE_IMAGE
    bottom_count, top_count = (3, 3), (2, 2)

    def differentiable(self, bottom: int) -> bool:
        return bottom < 2

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        streams, size = (*bottoms[0], 0, 0, 0)[1:3]
        wanted = [(1, streams, size), (1, streams, 4 * size), (1, streams)]
        require(bottoms == wanted, f"the bottoms must be (1, N, D), (1, N, 4 * D) and (1, N), not {bottoms}")
        return bottoms[:1] * 2

    def forward(self, plan: Plan, tensors: LayerTensors[_Cell]) -> Sequence[Tensor]:
        before, gates, cont = (_merged(plan, x) for x in tensors.bottoms)
        cell = tensors.saved = _Cell.step(plan, _quarters(gates), before, cont)
        return [cell.memory.along(1, 3), cell.hidden.along(1, 3)]

    def backward(self, plan: Plan, tensors: LayerTensors[_Cell], diffs: list[Tensor]) -> Gradients:
        (d_memory, d_hidden), d_gates = (_merged(plan, dy) for dy in diffs), Tensor.empty(tensors.bottoms[1].shape[1:])
        return [tensors.saved.back(plan, d_hidden, d_memory, d_gates).along(1, 3), d_gates.along(1, 3)]


class _Unrolled(NamedTuple):
    """What the backward pass needs. Matrices have a row for each step and stream."""

    x: Tensor
    cont: Tensor
    first: Tensor  # the hidden state before the first step
    hidden: Tensor
    steps: list[Any]


class _Recurrent(PlannedLayer):
    """The bottoms are the sequence, `cont`, perhaps a static input, and with `expose_hidden` the first state."""

    traits = Trait.WHOLE_IMAGE
    bottom_count, top_count, repeatable = (2, 5), (1, 3), False
    gate_count: ClassVar[int]
    state_count: ClassVar[int]  # the hidden state comes first

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        self._read_settings(message)
        self.first = self.last = np.zeros((self.state_count, 0, self.outputs), np.float32)

    def _read_settings(self, message: LayerParameter) -> None:
        self.settings = message.recurrent_param
        self.outputs, self.exposed = self.settings.num_output, self.state_count * self.settings.expose_hidden
        require(self.outputs > 0, "recurrent_param needs a num_output above 0")
        self.statics = len(message.bottom) - 2 - self.exposed
        require(
            self.statics in (0, 1) and len(message.top) == 1 + self.exposed,
            f"with this expose_hidden, give {2 + self.exposed} or {3 + self.exposed} bottoms, {1 + self.exposed} tops",
        )

    def step(
        self, plan: Plan, given: Tensor, fed_back: Tensor, cont: Tensor, state: list[Tensor]
    ) -> tuple[list[Tensor], Any]:
        """The next state from the two products, and what `step_back` needs."""
        raise NotImplementedError

    def step_back(self, plan: Plan, saved: Any, d_state: list[Tensor], d_gates: Tensor) -> list[Tensor]:
        """Fill `d_gates`, and return the gradients of the state before, but for the hidden one."""
        raise NotImplementedError

    def differentiable(self, bottom: int) -> bool:
        return bottom != 1

    def _widths(self, bottoms: list[Shape]) -> list[int]:
        return [math.prod(bottoms[0][2:]), *(math.prod(shape[1:]) for shape in bottoms[2 : 2 + self.statics])]

    def setup(self, bottoms: list[Shape]) -> None:
        self.widths, gates = self._widths(bottoms), self.gate_count * self.outputs
        self.add_parameter([gates, self.widths[0]], self.settings.weight_filler)
        self.add_parameter([gates], self.settings.bias_filler)
        for width in (*self.widths[1:], self.outputs):
            self.add_parameter([gates, width], self.settings.weight_filler)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        x, cont, *rest = bottoms
        require(len(x) >= 2 and x[0] > 0, f"the first bottom must be (steps, streams, ...) with some steps, not {x}")
        require(
            x[0] <= MAX_STEPS,
            f"the sequence has {x[0]:,} steps, and one pass takes at most {MAX_STEPS:,}. Feed it in pieces: "
            "where the second bottom is 1, a pass goes on from the state that the last one left",
        )
        require(cont == x[:2], f"the second bottom must be (steps, streams), here {x[:2]}, not {cont}")
        state, widths = (1, x[1], self.outputs), self._widths(bottoms)
        require(all(own[:1] == x[1:2] for own in rest[: self.statics]), f"the static input must have {x[1]} streams")
        require(all(own == state for own in rest[self.statics :]), f"the first state must have the shape {state}")
        require(widths == self.widths, f"the inputs have {widths} values a stream, but the weights take {self.widths}")
        return [(*cont, self.outputs)] + [state] * self.exposed

    def flops(self, bottoms: list[Shape], tops: list[Shape]) -> int:
        return 2 * math.prod(tops[0]) * self.gate_count * (self.widths[0] + self.outputs)

    def before_forward(self) -> None:
        self.first = self.last

    def get_state(self) -> Any:
        return self.last.tolist()

    def set_state(self, state: Any) -> None:
        self.last = np.array(state, np.float32).reshape(self.state_count, -1, self.outputs)

    def _recall(self, *state: Array) -> None:
        for part, known in zip(state, self.first):
            part[: len(known)], part[len(known) :] = known[: len(part)], 0

    def _remember(self, *state: Array) -> None:
        self.last = np.array(state)

    def forward(self, plan: Plan, tensors: LayerTensors[_Unrolled]) -> Sequence[Tensor]:
        (count, streams), (weights, bias), recurrent = (
            tensors.bottoms[1].shape,
            tensors.params[:2],
            tensors.params[2 + self.statics],
        )
        x, cont, rows = _merged(plan, tensors.bottoms[0]), _merged(plan, tensors.bottoms[1]), [streams] * count
        given = plan.compute(plan.matmul(x, weights.T) + bias.along(1, 2))
        if self.statics:
            static = plan.matmul(_merged(plan, tensors.bottoms[2], 1), tensors.params[2].T)
            given = _merged(plan, plan.compute(plan.reshape(given, (count, *static.shape)) + static.along(1, 3)))
        state = [_merged(plan, part) for part in tensors.bottoms[2 + self.statics :]]
        if not self.exposed:
            state = [Tensor.empty((streams, self.outputs)) for _ in range(self.state_count)]
            plan.host(self._recall, [], state)
        hiddens, steps = state[:1], []
        for own, own_cont in zip(cut(given, 0, rows), cut(cont, 0, rows)):
            state, saved = self.step(plan, own, plan.matmul(state[0], recurrent.T), own_cont, state)
            hiddens.append(state[0])
            steps.append(saved)
        hidden = join(plan, hiddens[1:], 0)
        if not self.exposed:
            plan.host(self._remember, state)
        tensors.saved = _Unrolled(x, cont, hiddens[0], hidden, steps)
        return [plan.reshape(y, shape) for y, shape in zip([hidden, *state], tensors.top_shapes)]

    def backward(self, plan: Plan, tensors: LayerTensors[_Unrolled], diffs: list[Tensor]) -> Gradients:
        (x, cont, first, hidden, steps), (count, streams) = tensors.saved, tensors.bottoms[1].shape
        # Transposed once, the weights need no packing in any step's product.
        recurrent = plan.contiguous(tensors.params[2 + self.statics].T).T
        d_gates = Tensor.empty((count * streams, recurrent.shape[0]))
        d_state = [_merged(plan, dy) for dy in diffs[1:]] or [plan.full(first.shape, 0)] * self.state_count
        by_step = (cut(whole, 0, [streams] * count) for whole in (_merged(plan, diffs[0]), cont, d_gates))
        for saved, dy, own_cont, own in reversed(list(zip(steps, *by_step))):
            others = self.step_back(plan, saved, [plan.compute(d_state[0] + dy), *d_state[1:]], own)
            d_state = [plan.compute(plan.matmul(own, recurrent) * own_cont), *others]

        taken_over = plan.compute(join(plan, [first, hidden.narrow(0, 0, (count - 1) * streams)], 0) * cont)
        inputs: list[Tensor | None] = [plan.matmul(d_gates, tensors.params[0]), None]
        params = [plan.matmul(d_gates.T, x), plan.channel_sum(d_gates)]
        if self.statics:
            d_static = _merged(plan, plan.sum(plan.reshape(d_gates, (count, streams, d_gates.shape[1])), [0]))
            inputs.append(plan.matmul(d_static, tensors.params[2]))
            params.append(plan.matmul(d_static.T, _merged(plan, tensors.bottoms[2], 1)))
        shaped = [dx and plan.reshape(dx, own.shape) for dx, own in zip([*inputs, *d_state], tensors.bottoms)]
        return [*shaped, *params, plan.matmul(d_gates.T, taken_over)]


@register("LSTM")
class LSTM(_Recurrent):
    gate_count, state_count = 4, 2
    gradient_limit = 0.0

    def step(
        self, plan: Plan, given: Tensor, fed_back: Tensor, cont: Tensor, state: list[Tensor]
    ) -> tuple[list[Tensor], Any]:
        cell = _Cell.step(plan, [a + b * cont for a, b in zip(_quarters(given), _quarters(fed_back))], state[1], cont)
        return [cell.hidden, cell.memory], cell

    def step_back(self, plan: Plan, saved: Any, d_state: list[Tensor], d_gates: Tensor) -> list[Tensor]:
        return [saved.back(plan, d_state[0], d_state[1], d_gates, self.gradient_limit)]


def _continuation(plan: Plan, steps: int, streams: int) -> Tensor:
    """The `cont` of sequences that all start at the first step."""
    cont = Tensor.empty((steps, streams))
    plan.assign(cont, minimum(positions(steps, 0, 2), 1))
    return cont


@register("ContinuationIndicator")
class ContinuationIndicator(PlannedLayer):
    bottom_count = (0, 0)

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        return Trait.WHOLE_IMAGE  # no SOURCE: its top is a constant, not data

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        settings = self.message.continuation_indicator_param
        require(settings.time_step and settings.batch_size, "give a time_step and a batch_size above 0")
        return [(settings.time_step, settings.batch_size)]

    def forward(self, plan: Plan, tensors: LayerTensors) -> Sequence[Tensor]:
        return [_continuation(plan, *tensors.top_shapes[0])]


@register("Lstm")
class Lstm(LSTM):
    """CTPN's and caffe_ocr's LSTM. Its bias is the last blob, and without `cont` each pass starts from zeros."""

    bottom_count, top_count = (1, 2), (1, 1)

    def _read_settings(self, message: LayerParameter) -> None:
        self.outputs, self.gradient_limit = message.lstm_param.num_output, message.lstm_param.clipping_threshold
        require(self.outputs > 0, "lstm_param needs a num_output above 0")
        self.repeatable = len(message.bottom) == 1
        self.statics, self.exposed = 0, self.state_count * self.repeatable

    @property
    def needs_before_forward(self) -> bool:
        return not self.repeatable

    def get_state(self) -> Any:
        return None if self.repeatable else super().get_state()

    def set_state(self, state: Any) -> None:
        super().set_state(state or [])

    def setup(self, bottoms: list[Shape]) -> None:
        settings, shape, self.widths = self.message.lstm_param, bottoms[0], self._widths(bottoms)
        require(
            len(shape) > 2 and settings.batch_size in (1, shape[1]),
            f"the bottom must be (steps, streams, ...), with batch_size streams if that is given, not {shape}",
        )
        for width in (self.widths[0], self.outputs):
            self.add_parameter([4 * self.outputs, width], settings.weight_filler)
        self.add_parameter([4 * self.outputs], settings.bias_filler)

    def shapes(self, bottoms: list[Shape]) -> list[Shape]:
        x, cont = bottoms[0], bottoms[-1]
        fits = self.repeatable or math.prod(cont) == math.prod(x[:2])
        return super().shapes([x, x[:2] if fits else cont])[:1]

    def forward(self, plan: Plan, tensors: LayerTensors[Any]) -> Sequence[Tensor]:
        (x, *given), (weights, recurrent, bias) = tensors.bottoms, tensors.params
        if given:
            others = [plan.compute(where(plan.reshape(given[0], x.shape[:2]).equals(0), 0, 1))]
        else:
            others = [_continuation(plan, *x.shape[:2]), *[plan.full((1, x.shape[1], self.outputs), 0)] * 2]
        tensors.saved = LayerTensors([x, *others], [weights, bias, recurrent], tensors.top_shapes)
        return super().forward(plan, tensors.saved)

    def backward(self, plan: Plan, tensors: LayerTensors[Any], diffs: list[Tensor]) -> Gradients:
        dx, *_, d_weights, d_bias, d_recurrent = super().backward(plan, tensors.saved, diffs)
        return [dx, *[None] * (len(tensors.bottoms) - 1), d_weights, d_recurrent, d_bias]


@register("RNN")
class RNN(_Recurrent):
    """The hidden state is a tanh of the two products. The top is a tanh of one more product with it."""

    gate_count, state_count = 1, 1

    def setup(self, bottoms: list[Shape]) -> None:
        super().setup(bottoms)
        self.add_parameter([self.outputs, self.outputs], self.settings.weight_filler)
        self.add_parameter([self.outputs], self.settings.bias_filler)

    def flops(self, bottoms: list[Shape], tops: list[Shape]) -> int:
        return super().flops(bottoms, tops) + 2 * math.prod(tops[0]) * self.outputs

    def step(
        self, plan: Plan, given: Tensor, fed_back: Tensor, cont: Tensor, state: list[Tensor]
    ) -> tuple[list[Tensor], Any]:
        hidden = plan.compute(tanh(fed_back * cont + given))
        return [hidden], hidden

    def step_back(self, plan: Plan, saved: Any, d_state: list[Tensor], d_gates: Tensor) -> list[Tensor]:
        plan.assign_part(d_gates, d_state[0] * (1 - saved * saved))
        return []

    def forward(self, plan: Plan, tensors: LayerTensors[_Unrolled]) -> Sequence[Tensor]:
        (hidden, *state), (weights, bias) = super().forward(plan, tensors), tensors.params[-2:]
        y = plan.compute(tanh(plan.matmul(tensors.saved.hidden, weights.T) + bias.along(1, 2)))
        return [plan.reshape(y, hidden.shape), *state]

    def backward(self, plan: Plan, tensors: LayerTensors[_Unrolled], diffs: list[Tensor]) -> Gradients:
        y = _merged(plan, tensors.tops[0])
        dy = plan.compute(_merged(plan, diffs[0]) * (1 - y * y))
        d_hidden = plan.reshape(plan.matmul(dy, tensors.params[-2]), tensors.top_shapes[0])
        own = [plan.matmul(dy.T, tensors.saved.hidden), plan.channel_sum(dy)]
        return [*super().backward(plan, tensors, [d_hidden, *diffs[1:]]), *own]
