"""Where a position in one blob of a NetSpec lies in another, and the Crop layer that lines two blobs up.

A map is `(axis, scale, shift)`: position x goes to `scale * x + shift`, along the axes after `axis`.
An axis of None fits any other.
"""

from __future__ import annotations

from caffelite.blob import Array
from caffelite.graph import positions
from caffelite.graph.positions import (
    IDENTITY,
    AxisMismatchException,
    CoordMap,
    CropError,
    UndefinedMapException,
    compose,
    inverse,
)
from caffelite.layers import types_with
from caffelite.layers.traits import ALIGNED
from caffelite.net_spec import Function, Top, layers
from caffelite.proto.caffe_pb2 import LayerParameter

__all__ = [
    "AxisMismatchException", "CropError", "UndefinedMapException", "compose", "conv_params", "coord_map",
    "coord_map_from_to", "crop", "crop_params", "inverse",
]  # fmt: skip


def __getattr__(name: str) -> list[str]:
    """pycaffe's list, to which scripts add their own types. It is made on demand, since that loads every layer."""
    if name != "PASS_THROUGH_LAYERS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    types = globals()[name] = types_with(ALIGNED)
    return types


def _message(fn: Function) -> LayerParameter:
    message = LayerParameter(type=fn.type_name, bottom=[""] * len(fn.inputs))
    fn.write_settings(message)
    return message


def conv_params(fn: Function) -> tuple[int, Array, Array, Array]:
    """The channel axis, stride, dilated kernel size and padding of a layer that slides a window."""
    return positions.window_of(_message(fn))


def crop_params(fn: Function) -> tuple[int, Array]:
    """The first cropped axis and the offsets of a Crop layer."""
    return positions.crop_of(_message(fn))


def coord_map(fn: Function) -> CoordMap:
    """The map from a layer's bottom to its top."""
    return IDENTITY if fn.type_name in globals().get("PASS_THROUGH_LAYERS", ()) else positions.layer_map(_message(fn))


def coord_map_from_to(top_from: Top, top_to: Top) -> CoordMap:
    """The map between two blobs, by way of one that both come from."""
    return positions.map_between(
        top_from,
        top_to,
        lambda top: positions.aligned_bottoms(top.fn.type_name, top.fn.inputs),
        lambda top: coord_map(top.fn),
    )


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts `top_from` to the part that `top_to` covers."""
    axis, offset = positions.crop_for(coord_map_from_to(top_from, top_to))
    return layers.Crop(top_from, top_to, crop_param={"axis": axis, "offset": offset})
