"""Which part of an image a tile shows. A deep unit could see all of it, but only a part counts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.methods.visualize.receptive_field import Field, receptive_box

WHOLE_FIELD = 32  # pixels along a side; receptive fields up to this size are shown whole
SMALLEST_CROP = 24
KEPT_ENERGY = 0.9  # of the reconstruction's sum of squares, along each axis
MARGIN = 1.2


class Frame(NamedTuple):
    corner: Array  # each has a value for rows and one for columns
    size: Array
    unit: Array | None  # where the unit lies, from the corner; None if it has no place or is simply at the centre


def is_shown_whole(field: Field | None, image: Shape) -> bool:
    return bool(receptive_box(field, (0, 0), image)[1].max() <= WHOLE_FIELD)


def frame(field: Field | None, position: tuple[int, ...], grid: Shape, reconstruction: Array) -> Frame:
    """For the unit at `position` in a blob whose planes have the shape `grid`. It has the field's proportions."""
    image = np.array(reconstruction.shape[1:])
    corner, size = receptive_box(field, position, reconstruction.shape[1:])
    if is_shown_whole(field, reconstruction.shape[1:]):
        return Frame(corner, size, None)
    unit = _place(field, position, grid, image)
    energy = np.square(reconstruction, dtype=np.float64).sum(0)
    if energy.any():
        low, high = np.transpose([_span(energy.sum(1)), _span(energy.sum(0))])
        if unit is not None:
            low, high = np.minimum(low, unit), np.maximum(high, unit)
        share = np.clip(MARGIN * ((high - low) / size).max(), SMALLEST_CROP / size.max(), 1)
        size = np.ceil(size * share).astype(int).clip(1, size)
        corner = np.rint((low + high - size) / 2).astype(int).clip(0, image - size)
    return Frame(corner, size, None if unit is None else unit - corner)


def _place(field: Field | None, position: tuple[int, ...], grid: Shape, image: Array) -> Array | None:
    if len(grid) != 2 or grid == (1, 1):
        return None
    if field is None:  # the whole image has a say, yet the blob is still a map of it
        return np.add(position, 0.5) * image / grid
    return (field.stride * position + (field.first + field.last + 1) / 2).clip(0, image)


def _span(profile: Array) -> Array:
    """The start and the end of the middle part that holds `KEPT_ENERGY`."""
    tail = (1 - KEPT_ENERGY) / 2
    return np.searchsorted(profile.cumsum() / profile.sum(), [tail, 1 - tail]) + np.array([0, 1])
