"""The recorded operations of a run of planned layers, at one input size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from caffelite.blob import Blob, Shape
from caffelite.cpu import Parameters, Plan, Tensor
from caffelite.cpu.ops import Host
from caffelite.errors import CaffeError, located, place_error
from caffelite.graph.wiring import Parameter, Site
from caffelite.layers.planned import Node, PlannedLayer


class Sink(Protocol):
    """What becomes of the parameters' gradients. A solver can update the weights in the pass that computes them."""

    def record(
        self, plan: Plan, parameter: Parameter, gradient: Tensor, site: Site, node: Node, diffs: list[Tensor]
    ) -> None:
        """Record the use of one layer's gradient, which has the parameter's shape. Called while planning."""


class AddToDiffs:
    def record(
        self, plan: Plan, parameter: Parameter, gradient: Tensor, site: Site, node: Node, diffs: list[Tensor]
    ) -> None:
        diff = plan.parameters.tensor(parameter.blob.gradient, gradient.shape)
        if gradient in node.sparse:
            node.sparse[gradient](diff)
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


def _missing_gradient(plan: Plan, site: Site, slot: int, bottom: Tensor) -> Tensor:
    """The error comes when a backward pass runs, since a forward pass only plans one, to learn what to keep."""

    def refuse() -> None:
        name = site.message.bottom[slot]
        raise CaffeError(f'{site.message.type} has no gradient for "{name}"; give it propagate_down: false')

    plan.host(refuse, [])
    return plan.full(bottom.shape, 0)


class Trace:
    """Records the forward operations of the layers from `start` up to `end`, and their backward ones on demand."""

    def __init__(
        self, sites: list[Site], start: int, end: int, inputs: dict[Blob, Shape], parameters: Parameters
    ) -> None:
        self.start, self.end, self.parameters = start, end, parameters
        plan = Plan(parameters)
        self.forward = Span(plan.ops, {blob: Tensor.empty(shape) for blob, shape in inputs.items()})
        self.values = dict(self.forward.sources)  # the last tensor that each blob shows
        self.passes: dict[Any, Any] = {}
        self.imported: dict[Tensor, int] = {}  # the version of its blob that each source holds
        self._nodes: dict[int, tuple[Site, Node]] = {}
        for site in sites[start:end]:
            if isinstance(site.layer, PlannedLayer):
                with located(site.place):
                    self._record(plan, site, site.layer)

    def _record(self, plan: Plan, site: Site, layer: PlannedLayer) -> None:
        bottoms, first_op = [self.values[blob] for blob in site.bottoms], len(plan.ops)
        shapes = site.top_shapes([x.shape for x in bottoms])
        node = Node(bottoms, [plan.parameter(blob) for blob in layer.blobs], shapes)
        plan.owner = site.index
        node.tops = layer.forward(plan, node)
        assert [top.shape for top in node.tops] == shapes, site.place
        _locate_errors(plan.ops[first_op:], site.place)
        self._nodes[site.index] = site, node
        self.values.update(zip(site.tops, node.tops))
        self.forward.results.update(zip(site.tops, node.tops))

    def backward(self, start: int, end: int, sink: Sink) -> Span:
        """Here the sources and results are the blobs' diffs."""
        plan = Plan(self.parameters)
        span = Span(plan.ops)
        current: dict[Blob, Tensor] = {}
        for site, node in (self._nodes[index] for index in reversed(range(start, end)) if index in self._nodes):
            if not site.needs_backward:
                continue
            for blob, top in zip(site.tops, node.tops):
                if blob not in current:
                    current[blob] = span.sources[blob] = Tensor.empty(top.shape, top.order)
            plan.owner, first_op, diffs = site.index, len(plan.ops), [current[blob] for blob in site.tops]
            assert isinstance(site.layer, PlannedLayer)
            with located(site.place):
                gradients = [*site.layer.backward(plan, node, diffs), *[None] * (len(site.bottoms) + len(node.params))]
                for slot, (blob, x, dx) in enumerate(zip(site.bottoms, node.bottoms, gradients)):
                    if site.propagates[slot]:
                        current[blob] = span.results[blob] = dx or _missing_gradient(plan, site, slot, x)
                        assert current[blob].shape == x.shape, site.place
                for parameter, learns, gradient in zip(site.parameters, site.learning, gradients[len(site.bottoms) :]):
                    if learns and gradient is not None:
                        sink.record(plan, parameter, plan.reshape(gradient, parameter.blob.shape), site, node, diffs)
            _locate_errors(plan.ops[first_op:], site.place)
        return span
