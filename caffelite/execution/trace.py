"""The recorded operations of a run of planned layers, at one input size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from caffelite.backends.cpu import Parameters, Plan, Tensor
from caffelite.backends.cpu.schedule.calls import Host
from caffelite.blob import Blob, Shape
from caffelite.errors import CaffeError, located, place_error
from caffelite.graph.wiring import LayerInstance, Parameter
from caffelite.layers.planned import LayerTensors, PlannedLayer


class GradientUse(Protocol):
    """What becomes of the parameters' gradients. A solver can update the weights in the pass that computes them."""

    def record(
        self,
        plan: Plan,
        parameter: Parameter,
        gradient: Tensor,
        instance: LayerInstance,
        tensors: LayerTensors,
        diffs: list[Tensor],
    ) -> None:
        """Record the use of one layer's gradient, which has the parameter's shape. Called while planning."""


class AddToDiffs:
    def record(
        self,
        plan: Plan,
        parameter: Parameter,
        gradient: Tensor,
        instance: LayerInstance,
        tensors: LayerTensors,
        diffs: list[Tensor],
    ) -> None:
        diff = plan.parameters.tensor(parameter.blob.gradient, gradient.shape)
        if gradient in tensors.sparse:
            tensors.sparse[gradient](diff)
        else:
            plan.assign(diff, diff + gradient)


ADD_TO_DIFFS = AddToDiffs()


@dataclass
class Span:
    """The operations of consecutive layers, with the blobs that they start from and those that they leave."""

    ops: list[Any]
    sources: dict[Blob, Tensor] = field(default_factory=dict)
    results: dict[Blob, Tensor] = field(default_factory=dict)


def _locate_errors(ops: list[Any], place: str) -> None:
    def wrap(function: Callable[..., None]) -> Callable[..., None]:
        def run(*arrays: Any) -> None:
            try:
                function(*arrays)
            except CaffeError as error:
                place_error(error, place)
                raise

        return run

    for op in ops:
        if isinstance(op, Host):
            op.function = wrap(op.function)


def _missing_gradient(plan: Plan, instance: LayerInstance, slot: int, bottom: Tensor) -> Tensor:
    """The error comes when a backward pass runs, since a forward pass only plans one, to learn what to keep."""

    def refuse() -> None:
        name = instance.message.bottom[slot]
        raise CaffeError(f'{instance.message.type} has no gradient for "{name}"; give it propagate_down: false')

    plan.host(refuse, [])
    return plan.full(bottom.shape, 0)


class Trace:
    """Records the forward operations of the layers from `start` up to `end`, and their backward ones on demand."""

    def __init__(
        self, instances: list[LayerInstance], start: int, end: int, inputs: dict[Blob, Shape], parameters: Parameters
    ) -> None:
        self.start, self.end, self.parameters = start, end, parameters
        plan = Plan(parameters)
        self.forward = Span(plan.ops, {blob: Tensor.empty(shape) for blob, shape in inputs.items()})
        self.values = dict(self.forward.sources)  # the last tensor that each blob shows
        self.passes: dict[Any, Any] = {}
        self.imported: dict[Tensor, int] = {}  # the version of its blob that each source holds
        self._nodes: dict[int, tuple[LayerInstance, LayerTensors]] = {}
        for instance in instances[start:end]:
            if isinstance(instance.layer, PlannedLayer):
                with located(instance.place):
                    self._record(plan, instance, instance.layer)

    def _record(self, plan: Plan, instance: LayerInstance, layer: PlannedLayer) -> None:
        bottoms, first_op = [self.values[blob] for blob in instance.bottoms], len(plan.ops)
        shapes = instance.top_shapes([x.shape for x in bottoms])
        tensors = LayerTensors(bottoms, [plan.parameter(blob) for blob in layer.blobs], shapes)
        plan.owner = instance.index
        tensors.tops = layer.forward(plan, tensors)
        assert [top.shape for top in tensors.tops] == shapes, instance.place
        _locate_errors(plan.ops[first_op:], instance.place)
        self._nodes[instance.index] = instance, tensors
        self.values.update(zip(instance.tops, tensors.tops))
        self.forward.results.update(zip(instance.tops, tensors.tops))

    def backward(self, start: int, end: int, sink: GradientUse) -> Span:
        """Here the sources and results are the blobs' diffs."""
        plan = Plan(self.parameters)
        span = Span(plan.ops)
        current: dict[Blob, Tensor] = {}
        for instance, tensors in (self._nodes[index] for index in reversed(range(start, end)) if index in self._nodes):
            if not instance.needs_backward:
                continue
            for blob, top in zip(instance.tops, tensors.tops):
                if blob not in current:
                    current[blob] = span.sources[blob] = Tensor.empty(top.shape, top.order)
            plan.owner, first_op, diffs = instance.index, len(plan.ops), [current[blob] for blob in instance.tops]
            assert isinstance(instance.layer, PlannedLayer)
            with located(instance.place):
                gradients = [
                    *instance.layer.backward(plan, tensors, diffs),
                    *[None] * (len(instance.bottoms) + len(tensors.params)),
                ]
                for slot, (blob, x, dx) in enumerate(zip(instance.bottoms, tensors.bottoms, gradients)):
                    if instance.propagates[slot]:
                        current[blob] = span.results[blob] = dx or _missing_gradient(plan, instance, slot, x)
                        assert current[blob].shape == x.shape, instance.place
                for parameter, learns, gradient in zip(
                    instance.parameters, instance.learning, gradients[len(instance.bottoms) :]
                ):
                    if learns and gradient is not None:
                        sink.record(
                            plan, parameter, plan.reshape(gradient, parameter.blob.shape), instance, tensors, diffs
                        )
            _locate_errors(plan.ops[first_op:], instance.place)
        return span
