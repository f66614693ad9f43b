"""The geometry of boxes, which are arrays of [left, top, right, bottom] by count."""

from __future__ import annotations

import numpy as np

from caffelite.blob import Array

UNIT = np.array([[0], [0], [1], [1]], np.float32)  # the whole image


def areas(boxes: Array, margin: int = 0) -> Array:
    """A `margin` of 1 is for boxes in pixels, which include their last row and column."""
    return (boxes[2] - boxes[0] + margin) * (boxes[3] - boxes[1] + margin)


def shared_areas(a: Array, b: Array, margin: int = 0) -> Array:
    """The area that each box of `a` has in common with each box of `b`."""
    sides = np.minimum(a[2:, :, None], b[2:, None])
    sides -= np.maximum(a[:2, :, None], b[:2, None])
    sides = np.where(sides < 0, 0, sides + margin) if margin else np.maximum(sides, 0, out=sides)
    return sides[0] * sides[1]


def overlaps(a: Array, b: Array, margin: int = 0) -> Array:
    """The intersection over the union of each box of `a` with each box of `b`."""
    shared = shared_areas(a, b, margin)
    return _ratio(shared, areas(a, margin)[:, None] + areas(b, margin) - shared)


def coverages(a: Array, b: Array) -> Array:
    """The share of each box of `a` that lies in each box of `b`."""
    return _ratio(shared_areas(a, b), areas(a)[:, None])


def _ratio(shared: Array, whole: Array) -> Array:
    return shared / np.maximum(whole, np.finfo(np.float32).tiny)  # boxes with no area share none


def seen_from(frame: Array, boxes: Array) -> Array:
    """The boxes in the units of one box, and cut to it."""
    return ((boxes.reshape(2, 2, -1) - frame[:2]) / (frame[2:] - frame[:2])).reshape(4, -1).clip(0, 1)


def sides_of(height: float, width: float) -> Array:
    """The factors from an image's units to pixels."""
    return np.array([[width], [height], [width], [height]], np.float32)
