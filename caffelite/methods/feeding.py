"""Samples that are kept for many epochs, and the training and scoring of nets that are fed from them."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.ir.operations import Precision
from caffelite.layers.base import overwrite
from caffelite.layers.labels import class_indices
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import NetParameter, SolverParameter
from caffelite.solvers.nets import TRAIN_FIELDS
from caffelite.solvers.solver import Solver

Samples = dict[str, Array]  # by blob, with one sample in each row

MEMORY_BYTES = 2**30  # larger arrays of samples live in a temporary file
NOT_FOR_FED_NETS = (
    *TRAIN_FIELDS,
    *("test_net", "test_net_param", "test_iter", "test_state", "test_interval", "train_state"),
    *("display", "snapshot", "snapshot_prefix"),
)


class Score(NamedTuple):
    error: float  # the share of samples whose likeliest class is wrong
    loss: float  # cross-entropy


def size_of(samples: Samples) -> int:
    return len(next(iter(samples.values())))


def rows_of(samples: Samples, rows: Array | slice) -> Samples:
    return {name: values[rows] for name, values in samples.items()}


def _allocate(shape: tuple[int, ...]) -> Array:
    size = 4 * math.prod(shape)
    if size <= MEMORY_BYTES:
        return np.empty(shape, np.float32)
    folder = tempfile.gettempdir()
    require(
        size < shutil.disk_usage(folder).free,
        f"the samples need {size / 2**30:.1f} GiB, which {folder} does not have free; set TMPDIR to a larger disk",
    )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=shape)


def collect(batches: Iterable[Samples], count: int) -> Samples:
    """The first `count` samples of the batches."""
    samples: Samples = {}
    filled = 0
    for batch in batches:
        samples = samples or {name: _allocate((count, *values.shape[1:])) for name, values in batch.items()}
        taken = min(size_of(batch), count - filled)
        for name, values in batch.items():
            require(values.shape[1:] == samples[name].shape[1:], f'the samples of "{name}" differ in shape')
            samples[name][filled : filled + taken] = values[:taken]
        filled += taken
        if filled == count:
            break
    return samples


def shuffled_rows(rows: Array, batch_size: int, seed: int) -> Iterator[Array]:
    """Endless batches of the rows, in a new order for each epoch."""
    generator, waiting = np.random.default_rng(seed), rows[:0]
    while True:
        while len(waiting) < batch_size:
            waiting = np.concatenate([waiting, generator.permutation(rows)])
        yield waiting[:batch_size]
        waiting = waiting[batch_size:]


def in_batches(samples: Samples, batch_size: int, rows: Array | None = None) -> Iterator[Samples]:
    """Each sample, or each of `rows`, once. The last batch may be smaller."""
    rows = np.arange(size_of(samples)) if rows is None else rows
    return (rows_of(samples, rows[start : start + batch_size]) for start in range(0, len(rows), batch_size))


def feed(net: Net, batch: Samples) -> None:
    for name in net.inputs:
        overwrite(net.blobs[name], batch[name])


def forward_each(net: Net, batches: Iterable[Samples], blob: str) -> Array:
    """The blob's values for all the samples."""
    results = []
    for batch in batches:
        feed(net, batch)
        results.append(net.forward()[blob].copy())
    return np.concatenate(results)


def score(probabilities: Array, labels: Array) -> Score:
    rows = probabilities.reshape(len(probabilities), -1)
    classes = class_indices(labels.reshape(-1), rows.shape[1])
    likelihoods = np.maximum(rows[np.arange(len(rows)), classes], np.finfo(np.float32).tiny)
    return Score(float(np.mean(rows.argmax(1) != classes)), float(-np.log(likelihoods, dtype=np.float64).mean()))


class FedSolver(Solver):
    """Trains a net of Input blobs on a stream of batches. It neither tests, logs losses nor writes snapshots."""

    def __init__(
        self, settings: SolverParameter, net: NetParameter, batches: Iterator[Samples], precision: Precision = "float32"
    ) -> None:
        message = SolverParameter()
        message.CopyFrom(settings)
        for field in NOT_FOR_FED_NETS:
            message.ClearField(field)  # type: ignore[arg-type]
        message.net_param.CopyFrom(net)
        super().__init__(message, observable=False, precision=precision)
        self._batches = batches

    def _forward(self, aloud: bool = False) -> float:
        feed(self.net, next(self._batches))
        return super()._forward(aloud)
