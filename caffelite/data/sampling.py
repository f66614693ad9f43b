"""SSD's batch samplers, which choose a random part of an image that suits its objects."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array
from caffelite.data.boxes import UNIT, coverages, overlaps
from caffelite.errors import require
from caffelite.proto.caffe_pb2 import BatchSampler

MAX_TRIALS = 10_000

# In SSD's order. Each is a matrix of parts by objects.
_MEASURES = {
    "jaccard_overlap": overlaps,
    "sample_coverage": coverages,
    "object_coverage": lambda parts, objects: coverages(objects, parts).T,
}


class Sampler:
    """Each batch sampler offers its first `max_sample` trials that meet its constraint, and one offer is taken."""

    def __init__(self, messages: Sequence[BatchSampler]) -> None:
        self._messages = [message for message in messages if message.use_original_image]
        ranges = []
        for message in self._messages:
            own = message.sampler
            require(0 < own.min_scale <= own.max_scale <= 1, "a sampler needs 0 < min_scale <= max_scale <= 1")
            require(
                0 < own.min_aspect_ratio <= own.max_aspect_ratio < math.inf,
                "a sampler needs 0 < min_aspect_ratio <= max_aspect_ratio",
            )
            require(message.max_trials <= MAX_TRIALS, f"max_trials must be at most {MAX_TRIALS:,}")
            ranges.append([[own.min_scale, own.min_aspect_ratio], [own.max_scale, own.max_aspect_ratio]])
        trials = [message.max_trials for message in self._messages]
        self._least, self._most = np.reshape(ranges, (-1, 2, 2)).repeat(trials, 0).transpose(1, 2, 0)
        self._bounds = np.cumsum([0, *trials])

    def choose(self, objects: Array, random: np.random.Generator) -> Array:
        """One box. It is the whole image if no trial suits."""
        scales, aspects = random.uniform(self._least, self._most, self._least.shape)
        sides = scales * np.sqrt(aspects.clip(scales**2, scales**-2)) ** [[1], [-1]]
        corners = random.random(sides.shape) * (1 - sides)
        parts = np.concatenate([corners, corners + sides], dtype=np.float32).clip(0, 1)
        offers: list[int] = []
        for message, start, end in zip(self._messages, self._bounds, self._bounds[1:]):
            suitable = start + np.flatnonzero(_suits(message, parts[:, start:end], objects))
            offers += suitable[: message.max_sample if message.HasField("max_sample") else None].tolist()
        return parts[:, offers[random.integers(len(offers))], None] if offers else UNIT


def _suits(message: BatchSampler, parts: Array, objects: Array) -> Array:
    """Whether any object meets the constraint. As in SSD, only the first measure that has a limit decides."""
    limits = {field.name: value for field, value in message.sample_constraint.ListFields()}
    for name, measure in _MEASURES.items():
        if limits.keys() & {f"min_{name}", f"max_{name}"}:
            values = measure(parts, objects)
            return ((values >= limits.get(f"min_{name}", 0)) & (values <= limits.get(f"max_{name}", math.inf))).any(1)
    return np.ones(parts.shape[1], bool)
