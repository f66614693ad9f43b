"""Where a position in one blob of a NetSpec lies in another, and the Crop layer that lines two blobs up.

A map is `(axis, scale, shift)`: position x goes to `scale * x + shift`, along the axes after `axis`.
An axis of None fits any other.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError
from caffelite.layers import layer_class, traits_of, types_with
from caffelite.layers.traits import ALIGNED, GEOMETRY, WINDOWED, Trait, missing_geometry
from caffelite.net_spec import Function, Top, layers
from caffelite.proto.caffe_pb2 import LayerParameter

CoordMap = tuple[int | None, Any, Any]

IDENTITY: CoordMap = (None, 1, 0)


def __getattr__(name: str) -> list[str]:
    """pycaffe's list, to which scripts add their own types. It is made on demand, since that loads every layer."""
    if name != "PASS_THROUGH_LAYERS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    types = globals()[name] = types_with(ALIGNED)
    return types


class UndefinedMapException(CaffeError):
    """The layer does not keep positions."""


class AxisMismatchException(CaffeError):
    """Two maps work on different axes."""


class CropError(CaffeError, AssertionError):
    """No crop lines the blobs up. pycaffe asserts this, so scripts catch AssertionError."""


def _message(fn: Function) -> LayerParameter:
    message = LayerParameter(type=fn.type_name, bottom=[""] * len(fn.inputs))
    fn.write_settings(message)
    return message


def conv_params(fn: Function) -> tuple[int, Array, Array, Array]:
    """The channel axis, stride, dilated kernel size and padding of a layer that slides a window."""
    message = _message(fn)
    if not traits_of(message) & GEOMETRY:
        raise UndefinedMapException(missing_geometry(message))
    if not traits_of(message) & WINDOWED:
        raise UndefinedMapException(f"a {fn.type_name} layer does not keep positions")
    window = layer_class(fn.type_name).window_for(message, None)
    axis = message.convolution_param.axis  # which reads as 1 in layers of other kinds
    return axis, np.array(window.stride), np.array(window.extent), np.array(window.pad)


def crop_params(fn: Function) -> tuple[int, Array]:
    """The first cropped axis and the offsets of a Crop layer."""
    settings = _message(fn).crop_param
    return settings.axis, np.array(settings.offset or [0], int)


def coord_map(fn: Function) -> CoordMap:
    """The map from a layer's bottom to its top."""
    traits = traits_of(_message(fn))
    if traits & ALIGNED or fn.type_name in globals().get("PASS_THROUGH_LAYERS", ()):
        return IDENTITY
    if fn.type_name == "Crop":
        first_axis, offset = crop_params(fn)
        return first_axis - 1, 1, -offset
    axis, stride, extent, pad = conv_params(fn)
    first_centre = (extent - 1) / 2 - pad
    window_to_centre = axis, stride, first_centre
    return window_to_centre if Trait.TRANSPOSED in traits else inverse(window_to_centre)


def compose(base_map: CoordMap, next_map: CoordMap) -> CoordMap:
    """The map that applies `next_map`, then `base_map`."""
    (axis, scale, shift), (inner_axis, inner_scale, inner_shift) = base_map, next_map
    if None not in (axis, inner_axis) and axis != inner_axis:
        raise AxisMismatchException(f"one layer has its channels on axis {axis}, another on axis {inner_axis}")
    return inner_axis if axis is None else axis, scale * inner_scale, scale * inner_shift + shift


def inverse(coord_map: CoordMap) -> CoordMap:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def _ancestors(top: Top, obstacles: set[str]) -> Iterator[tuple[Top, CoordMap]]:
    """Each blob whose positions reach `top`, once and nearest first, with the map from it to `top`.

    Where a layer ends the search, the reason is added to `obstacles`.
    """
    seen, queue = {top}, deque([(top, IDENTITY)])
    while queue:
        blob, onward = queue.popleft()
        yield blob, onward
        try:
            through = compose(onward, coord_map(blob.fn))
        except UndefinedMapException as error:
            obstacles.update([str(error)] if blob.fn.inputs else [])
            continue
        # Crop's second bottom gives only a size.
        for bottom in blob.fn.inputs[:1] if blob.fn.type_name == "Crop" else blob.fn.inputs:
            if bottom not in seen:
                seen.add(bottom)
                queue.append((bottom, through))


def coord_map_from_to(top_from: Top, top_to: Top) -> CoordMap:
    """The map between two blobs, by way of one that both come from."""
    obstacles: set[str] = set()
    to_source = dict(_ancestors(top_from, obstacles))
    for blob, to_target in _ancestors(top_to, obstacles):
        if blob in to_source:
            return compose(to_target, inverse(to_source[blob]))
    raise CaffeError(
        "; ".join(["the two tops share no ancestor through layers that keep positions", *sorted(obstacles)])
    )


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts `top_from` to the part that `top_to` covers."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offset = -np.atleast_1d(shift)
    whole = np.rint(offset).astype(int)
    if not np.allclose(scale, 1, rtol=0):
        raise CropError(f"the tops differ in scale by a factor of {scale}; resample one first")
    if not np.allclose(offset, whole, rtol=0):
        raise CropError(f"the crop would start between pixels, at {offset}; change a kernel size")
    if (whole < 0).any():
        raise CropError(f"the crop would start outside the blob, at {whole}; add padding")
    return layers.Crop(top_from, top_to, crop_param={"axis": 2 if axis is None else axis + 1, "offset": whole.tolist()})
