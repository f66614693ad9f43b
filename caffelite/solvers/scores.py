"""A net's outputs, averaged over batches and worded as Caffe logs them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError
from caffelite.net import Net
from caffelite.solvers.precision import average_precisions

Scores = dict[str, Array]
Rows = dict[str, list[Array]]  # of detections, for each output that lists them
Sums = tuple[int, float, Scores, Rows]  # a count of batches, the totals of their losses and outputs, and their rows


def outputs(net: Net) -> Scores:
    """The outputs of the last pass, as flat views that the next pass overwrites."""
    return {name: net.blobs[name].values.read(net.blobs[name].shape).reshape(-1) for name in net.outputs}


class Tally:
    """Runs a net batch by batch, and keeps the means of its outputs.

    The score of a DetectionEvaluate layer is its mean average precision. With `detection`, so is that of any other
    output that has the same form.
    """

    def __init__(self, net: Net, ap_version: str = "Integral", detection: bool = False) -> None:
        self.net, self.batches, self._loss = net, 0, 0.0
        self._totals: Scores = {}
        self._rows: Rows = {}
        self._ap_version, self._detection = ap_version, detection
        messages = (instance.message for instance in net.engine.instances)
        self._evaluations = {message.top[0] for message in messages if message.type == "DetectionEvaluate"}

    def lists_detections(self, name: str) -> bool:
        return name in self._evaluations or (self._detection and self.net.blobs[name].shape[3:] == (5,))

    def run_batch(self) -> Scores:
        """Returns the batch's outputs, except for lists of detections."""
        loss = self.net.engine.forward_loss()
        scores = outputs(self.net)
        rows = {name: [scores.pop(name).reshape(-1, 5).copy()] for name in filter(self.lists_detections, list(scores))}
        self._add(1, loss, scores, rows)
        return scores

    def _add(self, batches: int, loss: float, scores: Scores, rows: Rows) -> None:
        for name, parts in rows.items():
            self._rows.setdefault(name, []).extend(parts)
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
        return self.batches, self._loss, self._totals, self._rows

    def replace(self, parts: Iterable[Sums]) -> None:
        """Become the total of several tallies."""
        self.batches, self._loss, self._totals, self._rows = 0, 0.0, {}, {}
        for part in parts:
            self._add(*part)

    @property
    def precisions(self) -> dict[str, dict[int, float]]:
        """For each list of detections, the average precision of each class."""
        return {name: average_precisions(np.concatenate(rows), self._ap_version) for name, rows in self._rows.items()}

    @property
    def means(self) -> Scores:
        means = {name: total / self.batches for name, total in self._totals.items()}
        for name, classes in self.precisions.items():
            means[name] = np.array([sum(classes.values()) / max(len(classes), 1)])
        return {name: means[name] for name in self.net.outputs if name in means}

    def describe_classes(self) -> list[str]:
        return [f"class{label}: {score:g}" for scores in self.precisions.values() for label, score in scores.items()]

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
