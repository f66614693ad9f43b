"""The inputs of a net that several threads use. Each thread's `forward` sees what that thread set."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from caffelite.blob import Array, Blob, Shape, checked_shape
from caffelite.errors import CaffeError
from caffelite.layers.base import overwrite


def is_umat(values: object) -> bool:
    return type(values).__name__ == "UMat"


def like(given: object, array: Array) -> Any:
    """OpenCV answers a `UMat` with a `UMat`."""
    return type(given)(array) if is_umat(given) else array  # type: ignore[call-arg]


def as_array(values: Any, taker: str) -> Array:
    """An array, a list or a `cv2.UMat`, which must hold some numbers."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not array.size or not array.ndim:
        if is_umat(values):
            return as_array(values.get(), taker)
        found = "None" if values is None else f"{array.dtype} of shape {array.shape}"
        raise CaffeError(f"{taker} takes an array of numbers, not {found}")
    return array


def as_matrix(array: Array) -> Array:
    """OpenCV 4 has no array with fewer than two axes."""
    return array if array.ndim > 1 else array.reshape(-1, 1)


class Inputs:
    """A blob holds what was set last. Another thread's values are put aside only when that would overwrite them.

    A thread that has set nothing sees the latest values. Callers hold the net's lock.
    """

    def __init__(self) -> None:
        self.blobs: dict[str, Blob] = {}  # those that have been set
        self._net_blobs: Mapping[str, Blob] = {}
        self._put_aside = threading.local()  # each thread has arrays in it, by the input's name
        self._holders: dict[str, dict[str, Array]] = {}  # for each blob, that dict of the thread whose values it has

    def attach(self, net_blobs: Mapping[str, Blob]) -> None:
        """Move into a net that has just been built."""
        self._net_blobs = net_blobs
        for name, early in self.blobs.items():
            overwrite(net_blobs[name], early.data)
            self.blobs[name] = net_blobs[name]

    def claim(self, name: str, shape: Shape) -> Array:
        """The array for this thread to fill."""
        own, blob = vars(self._put_aside), self.blobs.get(name) or self._net_blobs.get(name) or Blob()
        if shape != blob.shape:
            checked_shape(shape)
        if (holder := self._holders.get(name, own)) is not own:
            holder[name] = blob.values.read(blob.shape).copy()
        own.pop(name, None)
        self.blobs[name], self._holders[name] = blob, own
        blob.resize(shape)
        return blob.values.overwrite(shape)

    def bring_back(self) -> None:
        """Give the blobs this thread's values."""
        for name, values in list(vars(self._put_aside).items()):
            self.claim(name, values.shape)[...] = values
