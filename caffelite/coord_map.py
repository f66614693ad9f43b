"""Where a position in one blob of a NetSpec lies in another, and the Crop layer that lines two blobs up.

A map is `(axis, scale, shift)`: position x goes to `scale * x + shift`, along the axes after `axis`.
An axis of None fits any other.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError
from caffelite.net_spec import Function, Top, layers

CoordMap = tuple[int | None, Any, Any]

IDENTITY: CoordMap = (None, 1, 0)
PASS_THROUGH_LAYERS = [
    *("AbsVal", "BNLL", "Clip", "ELU", "Exp", "Log", "Power", "PReLU", "ReLU", "ReLU6", "Sigmoid", "Swish", "TanH"),
    *("BatchNorm", "Bias", "Dropout", "Eltwise", "LRN", "MVN", "Scale", "Split", "Threshold"),
]


class UndefinedMapException(CaffeError):
    """The layer does not keep positions."""


class AxisMismatchException(CaffeError):
    """Two maps work on different axes."""


class CropError(CaffeError, AssertionError):
    """No crop lines the blobs up. pycaffe asserts this, so scripts catch AssertionError."""


def _settings(fn: Function) -> Mapping[str, Any]:
    nested = (fn.params.get(name, {}) for name in ("convolution_param", "pooling_param", "crop_param"))
    return {name: value for settings in (fn.params, *nested) for name, value in settings.items()}


def _per_axis(settings: Mapping[str, Any], name: str, default: int) -> Array:
    height, width = (f"{name.removesuffix('_size')}_{side}" for side in "hw")
    if height in settings or width in settings:
        return np.array([settings.get(height, default), settings.get(width, default)])
    return np.array(settings.get(name, default), ndmin=1)


def conv_params(fn: Function) -> tuple[int, Array, Array, Array]:
    """The channel axis, stride, dilated kernel size and padding of a layer that slides a window."""
    settings = _settings(fn)
    kernel = _per_axis(settings, "kernel_size", 0)
    if not kernel.all():
        raise UndefinedMapException(f"a {fn.type_name} layer without a kernel size does not keep positions")
    extent = _per_axis(settings, "dilation", 1) * (kernel - 1) + 1
    return settings.get("axis", 1), _per_axis(settings, "stride", 1), extent, _per_axis(settings, "pad", 0)


def crop_params(fn: Function) -> tuple[int, Array]:
    """The first cropped axis and the offsets of a Crop layer."""
    settings = _settings(fn)
    return settings.get("axis", 2), _per_axis(settings, "offset", 0)


def coord_map(fn: Function) -> CoordMap:
    """The map from a layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return IDENTITY
    if fn.type_name == "Crop":
        first_axis, offset = crop_params(fn)
        return first_axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"a {fn.type_name} layer does not keep positions")
    axis, stride, extent, pad = conv_params(fn)
    first_centre = (extent - 1) / 2 - pad
    window_to_centre = axis, stride, first_centre
    return window_to_centre if fn.type_name == "Deconvolution" else inverse(window_to_centre)


def compose(base_map: CoordMap, next_map: CoordMap) -> CoordMap:
    """The map that applies `next_map`, then `base_map`."""
    (axis, scale, shift), (inner_axis, inner_scale, inner_shift) = base_map, next_map
    if None not in (axis, inner_axis) and axis != inner_axis:
        raise AxisMismatchException(f"one layer has its channels on axis {axis}, another on axis {inner_axis}")
    return inner_axis if axis is None else axis, scale * inner_scale, scale * inner_shift + shift


def inverse(coord_map: CoordMap) -> CoordMap:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def _ancestors(top: Top) -> Iterator[tuple[Top, CoordMap]]:
    """Each blob whose positions reach `top`, once and nearest first, with the map from it to `top`."""
    seen, queue = {top}, deque([(top, IDENTITY)])
    while queue:
        blob, onward = queue.popleft()
        yield blob, onward
        try:
            through = compose(onward, coord_map(blob.fn))
        except UndefinedMapException:
            continue
        for bottom in blob.fn.inputs[:1] if blob.fn.type_name == "Crop" else blob.fn.inputs:  # the second is a size
            if bottom not in seen:
                seen.add(bottom)
                queue.append((bottom, through))


def coord_map_from_to(top_from: Top, top_to: Top) -> CoordMap:
    """The map between two blobs, by way of one that both come from."""
    to_source = dict(_ancestors(top_from))
    for blob, to_target in _ancestors(top_to):
        if blob in to_source:
            return compose(to_target, inverse(to_source[blob]))
    raise CaffeError("the two tops share no ancestor through layers that keep positions")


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
