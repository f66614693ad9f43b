"""The recorded operations of a run of planned layers, at one input size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from caffelite.blob import Blob, Shape
from caffelite.cpu import Parameters, Plan, Tensor
from caffelite.cpu.ops import Host
from caffelite.errors import CaffeError, located, place_error, require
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


class Trace:
    """Layers are recorded only as far as a pass goes, since those beyond it may not accept these shapes."""

    def __init__(self, sites: list[Site], first: int, shapes: dict[Blob, Shape], parameters: Parameters) -> None:
        self.sites, self.first, self.end = sites, first, first
        self.plan = Plan(parameters)
        self.values = {blob: Tensor.empty(shape) for blob, shape in shapes.items()}
        self.nodes: dict[int, Node] = {}
        self.starts = {first: 0}  # where each layer's operations begin
        self.passes: dict[Any, Any] = {}
        self.imported: dict[Tensor, int] = {}  # the version of its blob that each source holds

    def extend(self, end: int) -> None:
        for site in self.sites[self.end : end]:
            if isinstance(site.layer, PlannedLayer):
                del self.plan.ops[self.starts[site.index] :]  # of an attempt that failed
                with located(site.place):
                    self._record(site, site.layer)
            self.end = site.index + 1
            self.starts[self.end] = len(self.plan.ops)

    def _record(self, site: Site, layer: PlannedLayer) -> None:
        plan, bottoms = self.plan, [self.values[blob] for blob in site.bottoms]
        node = Node(
            bottoms, [plan.parameter(blob) for blob in layer.blobs], site.top_shapes([x.shape for x in bottoms])
        )
        plan.owner = site.index
        node.tops = layer.forward(plan, node)
        assert [top.shape for top in node.tops] == node.top_shapes, site.place
        _locate_errors(plan.ops[self.starts[site.index] :], site.place)
        self.nodes[site.index] = node
        self.values.update(zip(site.tops, node.tops))

    def _planned(self, start: int, end: int) -> list[tuple[Site, Node]]:
        return [(site, self.nodes[site.index]) for site in self.sites[start:end] if site.index in self.nodes]

    def forward(self, start: int, end: int) -> Span:
        self.extend(end)
        span = Span(self.plan.ops[self.starts[start] : self.starts[end]])
        for site, node in self._planned(start, end):
            span.sources.update({blob: x for blob, x in zip(site.bottoms, node.bottoms) if blob not in span.results})
            span.results.update(zip(site.tops, node.tops))
        return span

    def backward(self, start: int, end: int, sink: Sink) -> Span:
        """Here the sources and results are the blobs' diffs."""
        plan = Plan(self.plan.parameters)
        span = Span(plan.ops)
        current: dict[Blob, Tensor] = {}
        for site, node in reversed(self._planned(start, end)):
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
                        name = site.message.bottom[slot]
                        require(dx, f'{site.message.type} has no gradient for "{name}"; give it propagate_down: false')
                        assert dx is not None and dx.shape == x.shape, site.place
                        current[blob] = dx
                        if dx.shape == blob.shape or blob not in site.tops:
                            span.results[blob] = dx
                for parameter, learns, gradient in zip(site.parameters, site.learning, gradients[len(site.bottoms) :]):
                    if learns and gradient is not None:
                        sink.record(plan, parameter, plan.reshape(gradient, parameter.blob.shape), site, node, diffs)
            _locate_errors(plan.ops[first_op:], site.place)
        return span
