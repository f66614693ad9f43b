"""Decides which gradients the backward pass computes: those on a path from a learning parameter to a loss."""

from __future__ import annotations

from caffelite.blob import Blob
from caffelite.graph.wiring import LayerInstance


def mark_gradients(instances: list[LayerInstance], force_backward: bool) -> None:
    above_learning: set[Blob] = set()
    for instance in instances:
        instance.propagates = list(instance.message.propagate_down) or [
            blob in above_learning for blob in instance.bottoms
        ]
        instance.needs_backward = any(blob in above_learning for blob in instance.bottoms) or any(instance.learning)
        if instance.needs_backward:
            above_learning.update(instance.tops)

    below_loss: set[Blob] = set()
    cut_off: set[Blob] = set()
    for instance in reversed(instances):
        contributes = any(instance.loss_weights) or any(blob in below_loss for blob in instance.tops)
        if contributes:
            below_loss.update(instance.bottoms)
        if not contributes or (instance.needs_backward and all(blob in cut_off for blob in instance.tops)):
            instance.needs_backward, instance.propagates = False, [False] * len(instance.bottoms)
        cut_off.update(blob for blob, wanted in zip(instance.bottoms, instance.propagates) if not wanted)

    for instance in instances if force_backward else ():
        instance.needs_backward, instance.learning = True, [True] * len(instance.learning)
        instance.propagates = [
            wanted or instance.layer.differentiable(slot) for slot, wanted in enumerate(instance.propagates)
        ]
