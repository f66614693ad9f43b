"""What all the stages of one net share."""

from __future__ import annotations

from typing import NamedTuple

from caffelite.backends.cpu import Arena
from caffelite.graph.wiring import Wiring


class Timing(NamedTuple):
    direction: str  # "forward" or "backward"
    layers: tuple[int, ...]  # several where they are fused
    seconds: float


class Context:
    """Unless `observable`, only outputs, losses and watched blobs are sure to be right after a pass."""

    def __init__(self, wiring: Wiring, observable: bool, trains: bool) -> None:
        self.instances, self.observable, self.trains = wiring.instances, observable, trains
        self.arena = Arena()
        self.last_reader = {blob.values: instance.index for instance in self.instances for blob in instance.bottoms}
        self.last_writer = {blob: instance.index for instance in self.instances for blob in instance.tops}
        self.watched = {wiring.blobs[name].values for name in wiring.outputs}  # every pass keeps these
        self.timings: list[Timing] | None = None  # a list while profiling
