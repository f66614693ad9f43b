"""Where a position in one blob lies in another, and the crops that line two blobs up.

A map is `(axis, scale, shift)`: position x goes to `scale * x + shift`, along the axes after `axis`.
An axis of None fits any other.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError, located
from caffelite.graph.splits import Entry
from caffelite.layers import layer_class, traits_of
from caffelite.layers.traits import ALIGNED, GEOMETRY, WINDOWED, Trait, missing_geometry
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.support.log import log

CoordMap = tuple[int | None, Any, Any]
Node = TypeVar("Node")  # a blob, in whatever form the caller has its net

IDENTITY: CoordMap = (None, 1, 0)


class UndefinedMapException(CaffeError):
    """The layer does not keep positions."""


class AxisMismatchException(CaffeError):
    """Two maps work on different axes."""


class CropError(CaffeError, AssertionError):
    """No crop lines the blobs up. pycaffe asserts this, so scripts catch AssertionError."""


def compose(base_map: CoordMap, next_map: CoordMap) -> CoordMap:
    """The map that applies `next_map`, then `base_map`."""
    (axis, scale, shift), (inner_axis, inner_scale, inner_shift) = base_map, next_map
    if None not in (axis, inner_axis) and axis != inner_axis:
        raise AxisMismatchException(f"one layer has its channels on axis {axis}, another on axis {inner_axis}")
    return inner_axis if axis is None else axis, scale * inner_scale, scale * inner_shift + shift


def inverse(coord_map: CoordMap) -> CoordMap:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def window_of(message: LayerParameter) -> tuple[int, Array, Array, Array]:
    """The channel axis, stride, dilated kernel size and padding of a layer that slides a window."""
    if not traits_of(message) & GEOMETRY:
        raise UndefinedMapException(missing_geometry(message))
    if not traits_of(message) & WINDOWED:
        raise UndefinedMapException(f"a {message.type} layer does not keep positions")
    window = layer_class(message.type).window_for(message, None)
    axis = message.convolution_param.axis  # which reads as 1 in layers of other kinds
    return axis, np.array(window.stride), np.array(window.extent), np.array(window.pad)


def crop_of(message: LayerParameter) -> tuple[int, Array]:
    return message.crop_param.axis, np.array(message.crop_param.offset or [0], int)


def layer_map(message: LayerParameter) -> CoordMap:
    """The map from a layer's bottom to its top."""
    traits = traits_of(message)
    if traits & ALIGNED:
        return IDENTITY
    if message.type == "Crop":
        first_axis, offset = crop_of(message)
        return first_axis - 1, 1, -offset
    axis, stride, extent, pad = window_of(message)
    first_centre = (extent - 1) / 2 - pad
    window_to_centre = axis, stride, first_centre
    return window_to_centre if Trait.TRANSPOSED in traits else inverse(window_to_centre)


def aligned_bottoms(layer_type: str, bottoms: Sequence[Node]) -> Sequence[Node]:
    """Crop's second bottom gives only a size."""
    return bottoms[:1] if layer_type == "Crop" else bottoms


def map_between(
    source: Node, target: Node, bottoms: Callable[[Node], Sequence[Node]], step: Callable[[Node], CoordMap]
) -> CoordMap:
    """The map between two blobs, by way of one that both come from. `step` maps a blob's `bottoms` to it."""
    obstacles: set[str] = set()

    def ancestors(top: Node) -> Iterator[tuple[Node, CoordMap]]:
        """Each blob whose positions reach `top`, once and nearest first, with the map from it to `top`."""
        seen, queue = {top}, deque([(top, IDENTITY)])
        while queue:
            blob, onward = queue.popleft()
            yield blob, onward
            try:
                through = compose(onward, step(blob))
            except UndefinedMapException as error:
                obstacles.update([str(error)] if bottoms(blob) else [])
                continue
            for bottom in bottoms(blob):
                if bottom not in seen:
                    seen.add(bottom)
                    queue.append((bottom, through))

    to_source = dict(ancestors(source))
    for blob, to_target in ancestors(target):
        if blob in to_source:
            return compose(to_target, inverse(to_source[blob]))
    raise CaffeError(
        "; ".join(["the two tops share no ancestor through layers that keep positions", *sorted(obstacles)])
    )


def crop_for(coord_map: CoordMap) -> tuple[int, list[int]]:
    """The first axis and the offsets of the crop that has this map."""
    axis, scale, shift = coord_map
    offset = -np.atleast_1d(shift)
    whole = np.rint(offset).astype(int)
    if not np.allclose(scale, 1, rtol=0):
        raise CropError(f"the tops differ in scale by a factor of {scale}; resample one first")
    if not np.allclose(offset, whole, rtol=0):
        raise CropError(f"the crop would start between pixels, at {offset}; change a kernel size")
    if (whole < 0).any():
        raise CropError(f"the crop would start outside the blob, at {whole}; add padding")
    return 2 if axis is None else axis + 1, whole.tolist()


@dataclass(eq=False)
class _Top:
    layer: LayerParameter
    bottoms: Sequence[_Top]


def _aligning_crop(first: _Top, second: _Top) -> tuple[int, list[int]]:
    return crop_for(map_between(first, second, lambda top: top.bottoms, lambda top: layer_map(top.layer)))


def align_crops(entries: Sequence[Entry]) -> None:
    """Give HED's Crop layers the offsets that they leave unsaid, and warn once if a net looks like one of HED's."""
    tops: dict[str, _Top] = {}
    checks_left = 8  # each walks the whole net
    for layer, place in entries:
        bottoms = [tops[name] for name in layer.bottom]
        if layer.type == "Crop" and len(bottoms) == 2 and not layer.HasField("crop_param"):
            if layer.fork == "hed":
                with located(place):
                    layer.crop_param.axis, layer.crop_param.offset[:] = _aligning_crop(*bottoms)
            elif checks_left and not layer.fork:
                checks_left -= 1
                with suppress(CaffeError):
                    if any(offset := _aligning_crop(*bottoms)[1]):
                        checks_left = 0
                        log.warning(
                            "%s crops from the corner, as in BVLC Caffe, but its bottoms line up at the offset %s. "
                            'If the net is HED\'s or an early FCN, pass fork="hed" (--fork hed).', place, offset
                        )  # fmt: skip
        tops.update({name: _Top(layer, aligned_bottoms(layer.type, bottoms)) for name in layer.top})
