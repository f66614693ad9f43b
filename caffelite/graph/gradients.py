"""Decides which gradients the backward pass computes: those on a path from a learning parameter to a loss."""

from __future__ import annotations

from caffelite.blob import Blob
from caffelite.graph.wiring import Site


def mark_gradients(sites: list[Site], force_backward: bool) -> None:
    above_learning: set[Blob] = set()
    for site in sites:
        site.propagates = list(site.message.propagate_down) or [blob in above_learning for blob in site.bottoms]
        site.needs_backward = any(blob in above_learning for blob in site.bottoms) or any(site.learning)
        if site.needs_backward:
            above_learning.update(site.tops)

    below_loss: set[Blob] = set()
    cut_off: set[Blob] = set()
    for site in reversed(sites):
        contributes = any(site.loss_weights) or any(blob in below_loss for blob in site.tops)
        if contributes:
            below_loss.update(site.bottoms)
        if not contributes or (site.needs_backward and all(blob in cut_off for blob in site.tops)):
            site.needs_backward, site.propagates = False, [False] * len(site.bottoms)
        cut_off.update(blob for blob, wanted in zip(site.bottoms, site.propagates) if not wanted)

    for site in sites if force_backward else ():
        site.needs_backward, site.learning = True, [True] * len(site.learning)
        site.propagates = [wanted or site.layer.differentiable(slot) for slot, wanted in enumerate(site.propagates)]
