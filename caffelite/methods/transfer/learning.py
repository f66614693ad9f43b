"""The rates at which a net's layers learn a new task, and the epochs in which they do."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from caffelite.blob import Array
from caffelite.layers.batch_norm import BatchNorm
from caffelite.layers.planned import PlannedLayer
from caffelite.methods.feeding import FedSolver, Samples, feed, score
from caffelite.methods.surgery import Layers
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import ParamSpec, SolverParameter
from caffelite.solvers.diagnosis import require_finite_weights
from caffelite.support.progress import progress_bar

# Adam moves each weight by about the rate, whatever its size, and trained weights differ a hundredfold between nets.
# So a kept blob's `lr_mult` is its root mean square times one of these. With 3, the default rate changes it by 0.3%.
FILTER_RATE, VECTOR_RATE = 3, 1
NORMALISED_FILTER_RATE = 8  # in a net whose batch normalisation follows the changes
# For the same reason, a score moves by up to the rate times the sum of the features' sizes. The default rate suits
# these sums. A classifier that raced ahead of other learning layers would distort their features.
SUM_ALONE, SUM_WITH_OTHERS = 2000, 500
WARM_UP = 0.1  # of all steps
SETTLING_BATCHES = 50  # after which a moving average has less than 1% of its old value left


class Epoch(NamedTuple):
    number: int
    train_loss: float
    validation_loss: float  # NaN with no validation set, like the accuracy
    validation_accuracy: float


def solver_settings(lr: float, weight_decay: float, steps_per_epoch: int, epochs: int, seed: int) -> SolverParameter:
    return SolverParameter(
        type="AdamW",
        base_lr=lr,
        lr_policy="cosine",
        warmup_iter=int(WARM_UP * steps_per_epoch * epochs),
        momentum=0.9,
        weight_decay=weight_decay,
        max_iter=steps_per_epoch * epochs,
        average_loss=steps_per_epoch,
        random_seed=seed,
        solver_mode=SolverParameter.CPU,
    )


def _gathering(net: Net) -> list[PlannedLayer]:
    return [layer for layer in net.engine.layers_with_statistics if layer.statistic_slots]


def forget_statistics(net: Net) -> bool:
    """Clear the statistics that the net gathers. Returns False if some are moving averages, which can only fade."""
    layers = _gathering(net)
    for layer in layers:
        if isinstance(layer, BatchNorm):
            layer.forget_statistics()
    return all(isinstance(layer, BatchNorm) for layer in layers)


def feature_sum(net: Net, features: str, batches: Iterator[Samples]) -> float:
    """The usual sum of a sample's absolute features while training. The net's statistics become the batches'."""
    for _ in range(1 if forget_statistics(net) else SETTLING_BATCHES):
        feed(net, next(batches))
        values = net.forward([features])[features]
    return float(np.abs(values).sum(dtype=np.float64)) / len(values)


def set_rates(layers: Layers, net: Net, kept: Collection[str], features: float) -> None:
    """Give each blob that learns its `lr_mult`, and a `decay_mult` by which only filters decay, and all alike."""
    *body, classifier = layers
    filter_rate = NORMALISED_FILTER_RATE if _gathering(net) else FILTER_RATE
    for layer in body:
        arrays = [blob.values.read(blob.shape) for blob in net.params.get(layer.name, ())]
        for spec, values in zip(layer.param, arrays):
            if spec.lr_mult:
                size = _root_mean_square(values) or _root_mean_square(arrays[0])  # a bias may be all zeros
                is_filters = sum(length > 1 for length in values.shape) > 1
                rate = size * (filter_rate if is_filters else VECTOR_RATE) if layer.name in kept and size else 1
                _set_rate(spec, rate, decays=is_filters)
    usual = SUM_WITH_OTHERS if any(spec.lr_mult for layer in body for spec in layer.param) else SUM_ALONE
    _set_rate(classifier.param.add(), usual / features if 0 < features < math.inf else 1, decays=True)
    _set_rate(classifier.param.add(), 1, decays=False)


def _root_mean_square(values: Array) -> float:
    flat = values.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat) / max(flat.size, 1))


def _set_rate(spec: ParamSpec, rate: float, decays: bool) -> None:
    spec.lr_mult, spec.decay_mult = float(f"{rate:.3g}"), float(f"{decays / rate:.3g}")


def class_accuracies(predicted: Array, labels: Array, classes: int) -> Array:
    """NaN for a class with no samples."""
    with np.errstate(invalid="ignore"):
        return np.bincount(labels, predicted == labels, classes) / np.bincount(labels, minlength=classes)


class Best(NamedTuple):
    epoch: Epoch
    merit: tuple[float, float]
    probabilities: Array  # of the validation images
    weights: list[Array]


class Training:
    """Runs the epochs, and keeps the weights of the most accurate one. Of equals, that with the least loss wins.

    `validate` gives the probabilities of the images that have these `labels`. With none, the latest epoch is the best.
    """

    def __init__(self, solver: FedSolver, validate: Callable[[], Array], labels: Array, balanced: bool) -> None:
        self._solver, self._validate, self._labels, self._balanced = solver, validate, labels, balanced
        self._blobs = [blob for blobs in solver.net.params.values() for blob in blobs]
        self.history: list[Epoch] = []
        self.best: Best | None = None

    def run(self, after_epoch: Callable[[Epoch], object]) -> None:
        solver, steps = self._solver, self._solver.param.average_loss
        epochs = solver.param.max_iter // steps
        for number in range(1, epochs + 1):
            forget_statistics(solver.net)  # those of earlier epochs belong to other weights
            with progress_bar(f"Epoch {number} of {epochs}", steps) as advance:
                solver.after_iteration[:] = [advance]
                solver.step(steps)
            require_finite_weights(solver.net, solver.iter)
            self._judge(number)
            after_epoch(self.history[-1])

    def _judge(self, number: int) -> None:
        probabilities, error, loss, merit = np.empty((0, 0)), math.nan, math.nan, (float(number), 0.0)
        if len(self._labels):
            probabilities = self._validate()
            error, loss = score(probabilities, self._labels)
            by_class = class_accuracies(probabilities.argmax(1), self._labels, probabilities.shape[1])
            merit = float(np.nanmean(by_class)) if self._balanced else 1 - error, -loss
        epoch = Epoch(number, self._solver.smoothed_loss, loss, 1 - error)
        self.history.append(epoch)
        if self.best is None or merit >= self.best.merit:
            self.best = Best(epoch, merit, probabilities, [blob.values.read(blob.shape).copy() for blob in self._blobs])

    def return_to_best(self) -> None:
        assert self.best
        for blob, values in zip(self._blobs, self.best.weights):
            blob.values.overwrite(blob.shape)[...] = values
