"""A net's outputs, averaged over batches and worded as Caffe logs them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError
from caffelite.net import Net

Scores = dict[str, Array]
Sums = tuple[int, float, Scores]  # a count of batches, and the totals of their losses and outputs


def outputs(net: Net) -> Scores:
    """The outputs of the last pass, as flat views that the next pass overwrites."""
    return {name: net.blobs[name].values.read(net.blobs[name].shape).reshape(-1) for name in net.outputs}


class Tally:
    """Runs a net batch by batch, and keeps the means of its outputs."""

    def __init__(self, net: Net) -> None:
        self.net, self.batches, self._loss = net, 0, 0.0
        self._totals: Scores = {}

    def run_batch(self) -> Scores:
        loss = self.net.engine.forward_loss()
        scores = outputs(self.net)
        self._add(1, loss, scores)
        return scores

    def _add(self, batches: int, loss: float, scores: Scores) -> None:
        for name, values in scores.items():
            if not self.batches:
                self._totals[name] = np.zeros(values.size)
            total = self._totals[name]
            if total.size != values.size:
                raise CaffeError(f'the output "{name}" changed its size from {total.size} to {values.size} in one test')
            total += values
        self.batches, self._loss = self.batches + batches, self._loss + loss

    @property
    def sums(self) -> Sums:
        return self.batches, self._loss, self._totals

    def replace(self, parts: Iterable[Sums]) -> None:
        """Become the total of several tallies."""
        self.batches, self._loss, self._totals = 0, 0.0, {}
        for part in parts:
            self._add(*part)

    @property
    def means(self) -> Scores:
        return {name: total / self.batches for name, total in self._totals.items()}

    @property
    def loss(self) -> float:
        return self._loss / max(self.batches, 1)


def describe(net: Net, scores: Mapping[str, Array]) -> Iterator[str]:
    """One line for each value, such as `loss = 0.5 (* 2 = 1 loss)`."""
    weights = net.blob_loss_weights
    for name, values in scores.items():
        weight = weights[name]
        for value in values.tolist():
            yield f"{name} = {value:g}" + (f" (* {weight:g} = {weight * value:g} loss)" if weight else "")
