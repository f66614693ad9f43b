"""Initial values for parameters."""

from __future__ import annotations

import math

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import CaffeError, require, suggestion
from caffelite.proto.caffe_pb2 import FillerParameter
from caffelite.support.seeds import new_seed

TYPES = ("constant", "uniform", "gaussian", "positive_unitball", "xavier", "msra", "bilinear")


class Filler:
    """A checked filler with a random stream of its own. Calling it fills an array of its shape."""

    def __init__(self, message: FillerParameter, shape: Shape, spelled_out: bool = True) -> None:
        kind = message.type
        if kind not in TYPES:
            raise CaffeError(f'the filler type "{kind}" is unknown.{suggestion(kind, TYPES)}')
        require(message.sparse == -1 or kind == "gaussian", "only the gaussian filler takes sparse")
        require(message.sparse >= -1, f"the filler's sparse is {message.sparse}; it must be at least 0")
        require(kind != "gaussian" or message.std > 0, f"the filler's std is {message.std:g}; it must be above 0")
        require(kind != "uniform" or message.min <= message.max, "the filler's min is above its max")
        if kind == "bilinear":
            require(len(shape) == 4, f"the bilinear filler is for 2-d filters, whose weights have 4 axes, not {shape}")
            require(shape[2] == shape[3], f"the bilinear filler needs square filters, not {shape}")
        self.message, self.seed = message, new_seed()
        self.is_random = kind not in ("constant", "bilinear")
        self.is_deliberate = spelled_out and not self.is_random  # such values need no weights file

    def __call__(self, array: Array, draw: int = 0) -> None:
        """Fill a C-contiguous float32 array. Each `draw` gives other random values."""
        if array.size:
            getattr(self, f"_{self.message.type}")(np.atleast_1d(array), np.random.default_rng([self.seed, draw]))

    def _constant(self, array: Array, rng: np.random.Generator) -> None:
        array.fill(self.message.value)

    def _uniform(self, array: Array, rng: np.random.Generator) -> None:
        _draw_uniform(array, rng, self.message.min, self.message.max)

    def _gaussian(self, array: Array, rng: np.random.Generator) -> None:
        _draw_normal(array, rng, self.message.mean, self.message.std)
        if self.message.sparse >= 0:
            array *= rng.random(array.shape, np.float32) < self.message.sparse / len(array)

    def _positive_unitball(self, array: Array, rng: np.random.Generator) -> None:
        _draw_uniform(array, rng, 0, 1)
        rows = array.reshape(len(array), -1)
        rows /= rows.sum(1, keepdims=True)

    def _xavier(self, array: Array, rng: np.random.Generator) -> None:
        bound = math.sqrt(3 / self._fan(array))
        _draw_uniform(array, rng, -bound, bound)

    def _msra(self, array: Array, rng: np.random.Generator) -> None:
        _draw_normal(array, rng, 0, math.sqrt(2 / self._fan(array)))

    def _bilinear(self, array: Array, rng: np.random.Generator) -> None:
        size = array.shape[3]
        ramp = 1 - np.abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2)
        array[...] = np.outer(ramp, ramp)

    def _fan(self, array: Array) -> float:
        fan_in = array.size / len(array)
        fan_out = array.size / array.shape[1] if array.ndim > 1 else array.size
        by_norm = {FillerParameter.FAN_IN: fan_in, FillerParameter.FAN_OUT: fan_out}
        return by_norm.get(self.message.variance_norm, (fan_in + fan_out) / 2)


def _draw_uniform(array: Array, rng: np.random.Generator, low: float, high: float) -> None:
    rng.random(dtype=np.float32, out=array)
    array *= high - low
    array += low


def _draw_normal(array: Array, rng: np.random.Generator, mean: float, std: float) -> None:
    rng.standard_normal(dtype=np.float32, out=array)
    array *= std
    array += mean
