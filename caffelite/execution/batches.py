"""Cuts any number of samples into batches of a net's size, and joins the results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from caffelite.blob import Array
from caffelite.errors import require


def batches(arrays: Mapping[str, ArrayLike], size: int) -> Iterator[tuple[dict[str, Array], int]]:
    """Each batch with its number of real samples. The last one is padded with zeros."""
    whole = {name: np.asarray(values) for name, values in arrays.items()}
    counts = {array.shape[:1] for array in whole.values()}
    require(len(counts) == 1 and counts != {()}, "give the same number of samples in each array")
    (total,) = counts.pop()
    require(total and size, "there are no samples, or the net's batch size is 0")
    for first in range(0, total, size):
        missing = max(0, first + size - total)
        batch = {name: array[first : first + size] for name, array in whole.items()}
        if missing:
            batch = {name: np.pad(part, [(0, missing)] + [(0, 0)] * (part.ndim - 1)) for name, part in batch.items()}
        yield batch, size - missing


def leading(arrays: dict[str, Array], count: int) -> dict[str, Array]:
    """Copies of the first `count` samples."""
    return {name: np.atleast_1d(array)[:count].copy() for name, array in arrays.items()}


def joined(parts: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
