"""Where a net's time goes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from caffelite.graph.wiring import LayerInstance
from caffelite.net import Net


@dataclass
class LayerTime:
    """The average cost of one layer's work in one direction, with that of the layers that are fused into it."""

    seconds: float = 0
    flops: int = 0  # by the direct method, so Winograd's can seem to pass the processor's limit
    fused: list[int] = field(default_factory=list)


def profile(net: Net, work: Callable[[], object], repeats: int) -> dict[tuple[int, str], LayerTime]:
    """Time `work`, which runs the net. The keys are a layer's index and "forward" or "backward"."""
    times: dict[tuple[int, str], LayerTime] = {}
    for _ in range(repeats):
        for direction, (first, *others), seconds in net._executor.profile(work):
            flops = _flops(net._wiring.instances[first], direction)
            entry = times.setdefault((first, direction), LayerTime(flops=flops))
            entry.seconds += seconds / repeats
            entry.fused += [layer for layer in others if layer not in entry.fused]
    return times


def _flops(instance: LayerInstance, direction: str) -> int:
    products = 1 if direction == "forward" else any(instance.propagates) + any(instance.learning[:1])
    return products * instance.first_flops
