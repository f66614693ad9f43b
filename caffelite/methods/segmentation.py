"""From a segmentation net's map of scores to the class of each pixel of the image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from PIL import Image

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.layers.traits import Trait
from caffelite.methods.visualize.receptive_field import receptive_fields
from caffelite.net import Net


class Share(NamedTuple):
    index: int  # type: ignore[assignment]
    label: str  # the index as text, if there are no labels
    share: float  # of the image's pixels


class Mask(NamedTuple):
    """`classes` has the image's (height, width). Its type's largest value marks what the net's map does not cover."""

    classes: Array  # uint8, or uint16 for more than 255 classes
    class_count: int | None  # unknown after ArgMax

    def shares(self, labels: Sequence[str] | None = None) -> list[Share]:
        """The classes that occur, largest first."""
        counts = np.bincount(self.classes.ravel())[: np.iinfo(self.classes.dtype).max]
        found = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
        if labels is not None:
            labels = ["background", *labels] if (len(labels), self.class_count) == (1, 2) else labels
            needed = self.class_count or max(len(labels), max(found, default=0) + 1)
            require(len(labels) == needed, f"there are {len(labels)} labels for {needed} classes")
        return [Share(i, str(i) if labels is None else labels[i], int(counts[i]) / self.classes.size) for i in found]


class MaskReader:
    """Knows what a blob's values mean, and which part of the image its map covers."""

    def __init__(self, net: Net, blob: str, threshold: float) -> None:
        require(0 < threshold < 1, f"threshold is {threshold}; for a mask it must lie between 0 and 1")
        endings = _last_types(net, blob)
        self._blob, self._has_classes = blob, "ArgMax" in endings
        require(
            not self._has_classes or net.blobs[blob].shape[1] == 1,
            f'"{blob}" has several classes for each pixel; give its ArgMax layer axis: 1 and top_k: 1',
        )
        self._threshold = threshold if "Sigmoid" in endings else math.log(threshold / (1 - threshold))
        self._covered = _covered(net, blob)

    def mask(self, scores: Array, size: tuple[int, int]) -> Mask:
        """For a map of (channels, rows, columns), and an image of (height, width)."""
        require(np.isfinite(scores).all(), f'"{self._blob}" is not finite; check the weights, --mean and --scale')
        count = None if self._has_classes else max(len(scores), 2)
        kind = np.uint8 if (count or scores.max() + 1) <= 255 else np.uint16
        classes = np.full(size, np.iinfo(kind).max, kind)
        (top, left), (bottom, right) = np.rint(self._covered * size).astype(int)
        part = classes[top:bottom, left:right]
        if part.size and self._has_classes:
            part[...] = _resized(scores[0], part.shape, Image.Resampling.NEAREST)
        elif part.size and len(scores) == 1:
            part[...] = _resized(scores[0], part.shape) >= self._threshold
        elif part.size:
            best = np.full(part.shape, -np.inf, np.float32)
            # One at a time, since all of a photo's planes could fill the memory.
            for index in _contenders(scores, part.shape):
                plane = _resized(scores[index], part.shape)
                np.putmask(part, plane > best, index)
                np.maximum(best, plane, out=best)
        return Mask(classes, count)


def _contenders(scores: Array, size: tuple[int, ...]) -> Sequence[int]:
    """The classes that may win somewhere. An enlarged pixel lies between four of the map's, which bound its scores."""
    if np.less(size, scores.shape[1:]).any():
        return range(len(scores))
    corners = scores[:, :-1, :-1], scores[:, :-1, 1:], scores[:, 1:, :-1], scores[:, 1:, 1:]
    may_win = reduce(np.maximum, corners) >= reduce(np.minimum, corners).max(0)
    return np.flatnonzero(may_win.any((1, 2))).tolist()


def _resized(plane: Array, size: tuple[int, ...], method: Image.Resampling = Image.Resampling.BILINEAR) -> Array:
    return np.asarray(Image.fromarray(plane).resize((size[1], size[0]), method))


def _last_types(net: Net, blob: str) -> set[str]:
    """The types of the layers that lead to the blob from the last convolution. Deconvolution may only enlarge."""
    types, wanted = set(), net.blobs[blob]
    for instance in reversed(net.engine.instances):
        if wanted in instance.tops:
            if not instance.bottoms or Trait.WEIGHTED | Trait.SLIDING in instance.layer.traits:
                break
            types.add(instance.message.type)
            wanted = instance.bottoms[0]
    return types


def _covered(net: Net, blob: str) -> Array:
    """The map's top left and bottom right, as shares of the image. Unpadded convolutions, as in U-Net, leave a rim."""
    image, grid = (np.array(net.blobs[name].shape[2:]) for name in (net.inputs[0], blob))
    field = None if (image == grid).all() else receptive_fields(net)[blob]
    if field is None or ((grid + 1) * field.stride > image).all():
        return np.array([[0, 0], [1, 1]])
    start = (field.first + field.last + 1 - field.stride) / 2
    return (np.array([start, start + grid * field.stride]) / image).clip(0, 1)
