"""What all the runners of one net share."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from caffelite.execution.parameters import ParameterBuffers
from caffelite.graph.wiring import LayerInstance, Wiring
from caffelite.ir.operations import Precision
from caffelite.layers.traits import Trait
from caffelite.support.turns import Turns


class Timing(NamedTuple):
    direction: str  # "forward" or "backward"
    layers: tuple[int, ...]  # several where they are fused
    seconds: float


class Context:
    def __init__(self, wiring: Wiring, observable: bool, trains: bool, shows_input_gradients: bool) -> None:
        self.instances, self.observable, self.trains = wiring.instances, observable, trains
        self.shows_input_gradients = shows_input_gradients
        self.is_exact = False  # whether every convolution keeps its rounding errors within each window
        self.precision: Precision = "float32"  # of the products in layers that have weights
        # An unobserved test net derives dropped blobs late, for which its old plans must still see the old weights.
        self.buffers = ParameterBuffers(self.instances, caches_weights=not trains, hands_on=observable or trains)
        self.turns = Turns()
        self.last_reader = {blob.values: instance.index for instance in self.instances for blob in instance.bottoms}
        self.last_writer = {blob: instance.index for instance in self.instances for blob in instance.tops}
        self.first_shapes = {
            blob: shape for own in self.instances[::-1] for blob, shape in zip(own.tops, own.first_shapes)
        }
        self.watched = {wiring.blobs[name].values for name in wiring.outputs}  # every pass keeps these
        self.timings: list[Timing] | None = None  # a list while profiling

    def precision_of(self, instance: LayerInstance) -> Precision:
        return self.precision if instance.layer.blobs and Trait.LOSS not in instance.layer.traits else "float32"

    @cached_property
    def places(self) -> list[str]:
        return [instance.place for instance in self.instances]
