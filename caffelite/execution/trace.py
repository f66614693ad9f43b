"""Has consecutive planned layers record their operations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, NamedTuple, Protocol

from caffelite.blob import Blob, Shape
from caffelite.errors import CaffeError, located, place_error
from caffelite.execution.context import Context
from caffelite.execution.parameters import ParameterBuffers
from caffelite.graph.wiring import LayerInstance, Parameter
from caffelite.ir import Buffer, Plan, Tensor
from caffelite.ir.operations import Check, Host, Operation, live
from caffelite.ir.recomputation import Recomputation
from caffelite.ir.sizes import Tape
from caffelite.layers.planned import LayerTensors, PlannedLayer


class Gradient(NamedTuple):
    """One layer's gradient for one of its parameters, with what it came from."""

    tensor: Tensor  # in the parameter's shape
    parameter: Parameter
    blob: Blob  # the layer's own, which may share the parameter's arrays
    layer: PlannedLayer
    tensors: LayerTensors[Any]
    top_diffs: list[Tensor]


class GradientUse(Protocol):
    """What becomes of the parameters' gradients. A solver can update the weights in the pass that computes them."""

    def record(self, plan: Plan, buffers: ParameterBuffers, gradient: Gradient) -> None:
        """Called while planning."""


class AddToDiffs:
    def record(self, plan: Plan, buffers: ParameterBuffers, gradient: Gradient) -> None:
        diff, add_sparsely = (
            buffers.diff(gradient.blob, gradient.tensor.shape),
            gradient.tensors.sparse.get(gradient.tensor),
        )
        if add_sparsely:
            add_sparsely(plan, diff)
        else:
            plan.assign(diff, diff + gradient.tensor)


ADD_TO_DIFFS = AddToDiffs()


@dataclass
class Recording:
    """Operations, with the tensors of the blobs that they start from and of those that they leave.

    Going forward these are the blobs' values, and going backward their diffs.
    """

    ops: list[Operation]
    sources: dict[Blob, Tensor] = field(default_factory=dict)
    results: dict[Blob, Tensor] = field(default_factory=dict)
    refusal: str = ""  # why it must not run


def _naming(place: str, function: Callable[..., Any]) -> Callable[..., None]:
    @wraps(function)
    def run(*arrays: Any) -> None:
        try:
            function(*arrays)
        except CaffeError as error:
            place_error(error, place)
            raise

    return run


def _locate_errors(ops: list[Operation], places: list[str]) -> None:
    for op in ops:
        if isinstance(op, Host):
            op.function = _naming(places[op.owner], op.function)
        elif isinstance(op, Check):
            op.explain = _naming(places[op.owner], op.explain)


class Trace:
    """The forward operations of the layers from `start` up to `end`, and their backward ones on demand.

    It serves each input size for which the guards on its tape hold.
    """

    def __init__(self, context: Context, start: int, end: int, inputs: dict[Blob, Shape], tape: Tape) -> None:
        self.start, self.end, self.tape, self._context = start, end, tape, context
        plan = Plan()
        self.forward = Recording(plan.ops, {blob: Tensor.empty(shape) for blob, shape in inputs.items()})
        self.values = dict(self.forward.sources)  # the last tensor that each blob shows
        self._layers: list[tuple[LayerInstance, PlannedLayer, LayerTensors[Any]]] = []
        for instance in context.instances[start:end]:
            if isinstance(instance.layer, PlannedLayer):
                with located(instance.place):
                    self._record(plan, instance, instance.layer)
        _locate_errors(plan.ops, context.places)

    def _record(self, plan: Plan, instance: LayerInstance, layer: PlannedLayer) -> None:
        bottoms = [self.values[blob] for blob in instance.bottoms]
        shapes = instance.top_shapes([x.shape for x in bottoms])
        tensors = LayerTensors[Any](
            bottoms, list(map(self._context.buffers.values, layer.blobs, instance.shapes)), shapes
        )
        plan.owner, plan.accuracy = instance.index, "exact" if instance.exact or self._context.is_exact else "local"
        plan.precision = self._context.precision_of(instance)
        tensors.tops = layer.forward(plan, tensors)
        assert [top.shape for top in tensors.tops] == shapes, instance.place
        self._layers.append((instance, layer, tensors))
        self.values.update(zip(instance.tops, tensors.tops))
        self.forward.results.update(zip(instance.tops, tensors.tops))

    def backward(self, start: int, end: int, use: GradientUse) -> Recording:
        plan, context = Plan(), self._context
        recording = Recording(plan.ops)
        for instance, layer, tensors in reversed(self._layers):
            if start <= instance.index < end and instance.needs_backward:
                plan.owner, plan.accuracy = instance.index, "local" if context.shows_input_gradients else "overall"
                if instance.exact or context.is_exact:
                    plan.accuracy = "exact"
                plan.precision = context.precision_of(instance)
                with located(instance.place):
                    self._record_backward(plan, recording, instance, layer, tensors, use)
        _locate_errors(plan.ops, context.places)
        return recording

    def _record_backward(
        self,
        plan: Plan,
        recording: Recording,
        instance: LayerInstance,
        layer: PlannedLayer,
        tensors: LayerTensors[Any],
        use: GradientUse,
    ) -> None:
        for blob, top in zip(instance.tops, tensors.tops):
            if blob not in recording.results and blob not in recording.sources:
                recording.sources[blob] = Tensor.empty(top.shape, top.order)
        diffs = [recording.results.get(blob) or recording.sources[blob] for blob in instance.tops]
        count = len(instance.bottoms)
        gradients = [
            *(instance.backward_rule or layer.backward)(plan, tensors, diffs),
            *[None] * (count + len(layer.blobs)),
        ]
        for slot, (blob, x, dx) in enumerate(zip(instance.bottoms, tensors.bottoms, gradients)):
            if instance.propagates[slot]:
                recording.results[blob] = dx or plan.full(x.shape, 0)
                assert recording.results[blob].shape == x.shape, instance.place
                if dx is None:  # no error yet, since a forward pass plans a backward one only to learn what to keep
                    problem = f'{layer.type} has no gradient for "{instance.message.bottom[slot]}"'
                    recording.refusal = f"{instance.place}: {problem}; give it propagate_down: false"
        for slot, gradient in enumerate(gradients[count:][: len(layer.blobs)]):
            if instance.learning[slot] and gradient is not None:
                tensor, parameter = plan.reshape(gradient, instance.shapes[slot]), instance.parameters[slot]
                use.record(
                    plan, self._context.buffers, Gradient(tensor, parameter, layer.blobs[slot], layer, tensors, diffs)
                )
        tensors.sparse.clear()  # its functions may refer to `tensors`, a cycle that would outlast the net

    @cached_property
    def _whole_backward(self) -> list[Operation]:
        recording = self.backward(self.start, self.end, ADD_TO_DIFFS)
        return live(recording.ops, {dx.buffer for dx in recording.results.values()})

    @cached_property
    def recomputation(self) -> Recomputation:
        found = Recomputation(self.forward.ops, self._whole_backward)
        self.forward.ops[:0] = found.copies
        return found

    @cached_property
    def saved(self) -> frozenset[Buffer]:
        """The buffers that the forward pass makes, and that a backward pass reads."""
        read = {tensor.buffer for op in self.recomputation.apply(self._whole_backward) for tensor in op.reads}
        return frozenset(tensor.buffer for op in self.forward.ops for tensor in op.writes if tensor.buffer in read)
