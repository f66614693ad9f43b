"""Finds the layers whose zeros must be exact, where a faster algorithm would leave rounding noise."""

from __future__ import annotations

from collections.abc import Sequence

from caffelite.blob import Blob
from caffelite.graph.wiring import LayerInstance
from caffelite.layers.traits import Trait

HIDES_ZEROS = Trait.WHOLE_IMAGE | Trait.PROBABILITIES | Trait.LOSS


def mark_exact(instances: Sequence[LayerInstance]) -> None:
    """Set `exact` on each layer whose zeros can reach one that tells them from noise.

    A layer with no traits is taken to pass zeros on, which can cost speed but never a right result.
    """
    sensitive: set[Blob] = set()
    for instance in reversed(instances):
        traits = instance.layer.traits
        instance.exact = not sensitive.isdisjoint(instance.tops)
        sensitive.difference_update(instance.tops)  # before a layer that works in place, its blob holds other values
        if Trait.TELLS_ZEROS in traits or (instance.exact and not traits & HIDES_ZEROS):
            sensitive.update(instance.bottoms)
