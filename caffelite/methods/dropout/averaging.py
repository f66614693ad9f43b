"""Model averaging: the mean and the spread of a net's outputs over many thinned nets."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.layers.base import overwrite
from caffelite.net import Net


class Average(NamedTuple):
    mean: Array
    spread: Array  # the standard deviation over the thinned nets


class ThinnedNets:
    """A twin of a net, on the very same weights, whose Dropout layers draw a new mask in each pass."""

    def __init__(self, net: Net) -> None:
        types = [instance.message.type for instance in net.engine.instances]
        require(
            "Dropout" in types, f"{net.engine.file.source} has no Dropout layer, so all its thinned nets are the same"
        )
        file = copy.deepcopy(net.engine.file)
        for layer in file.message.layer:
            if layer.type == "Dropout":
                layer.dropout_param.sample_weights_test = True
        shapes = {name: net.blobs[name].shape for name in net.inputs}
        self._net = net
        self._twin = Net(
            file, net.phase, net.engine.state.level, net.engine.state.stage, inputs=shapes, observable=False
        )
        self._twin.precision = net.precision
        self._twin.share_with(net)
        instances = self._twin.engine.instances
        self._first = next(instance.index for instance in instances if instance.message.type == "Dropout")
        before, after = (
            {top for s in part for top in s.tops} for part in (instances[: self._first], instances[self._first :])
        )
        self._overwritten = before & after  # by in-place layers

    def forward(self, samples: int, blobs: Sequence[str] | None = None, **inputs: ArrayLike) -> dict[str, Average]:
        """Average the outputs, or `blobs`. Inputs may have any batch size, and default to what the net's blobs hold."""
        require(samples >= 1, f"samples is {samples}; it must be at least 1")
        self._net.engine.require_weights()
        twin = self._twin
        wanted = {name: twin.engine.blob(name) for name in blobs or twin.outputs}
        twin.engine.watch(wanted.values())
        arrays = {name: self._net.blobs[name].data for name in twin.inputs} | inputs
        for name, values in arrays.items():
            twin.engine.blob(name).reshape(np.shape(values))
        twin.engine.feed(arrays, twin.inputs, "data")
        twin.engine.forward(0, self._first)
        starts = {blob: blob.data.copy() for blob in self._overwritten}
        moments = {name: _Moments() for name in wanted}
        for _ in range(samples):
            for blob, start in starts.items():
                overwrite(blob, start)
            twin.engine.forward(self._first, len(twin.layers))
            for name, blob in wanted.items():
                moments[name].add(blob.values.read(blob.shape))
        return {name: each.average() for name, each in moments.items()}


class _Moments:
    """Welford's running mean and sum of squared deviations."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Array = np.zeros(())
        self.squares: Array = np.zeros(())

    def add(self, values: Array) -> None:
        require(not self.count or values.shape == self.mean.shape, "the output's shape differs between thinned nets")
        self.count += 1
        deviation = values.astype(np.float64) - self.mean
        self.mean = self.mean + deviation / self.count
        self.squares = self.squares + deviation * (values - self.mean)

    def average(self) -> Average:
        return Average(np.asarray(self.mean, np.float32), np.asarray(np.sqrt(self.squares / self.count), np.float32))


def average_thinned(
    net: Net, samples: int, blobs: Sequence[str] | None = None, **inputs: ArrayLike
) -> dict[str, Average]:
    """Each output's mean and spread over `samples` thinned nets. The layers before the first Dropout run once."""
    return ThinnedNets(net).forward(samples, blobs, **inputs)
