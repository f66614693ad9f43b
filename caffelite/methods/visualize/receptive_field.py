"""Which pixels of the input a unit sees."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caffelite.blob import Array, Blob
from caffelite.errors import located, require
from caffelite.graph.wiring import LayerInstance
from caffelite.layers.cropping import Crop
from caffelite.layers.traits import ALIGNED, GEOMETRY, WINDOWED, Trait, missing_geometry
from caffelite.net import Net
from caffelite.support.log import log


class Field(NamedTuple):
    """The unit at `position` sees the pixels from `position * stride + first` to `position * stride + last`."""

    stride: Array  # each has a value for rows and one for columns
    first: Array
    last: Array


def receptive_box(field: Field | None, position: tuple[int, ...], image: tuple[int, ...]) -> tuple[Array, Array]:
    """The top left corner and the size of a unit's patch. It may overhang the image, but is never larger."""
    if field is None:
        return np.zeros(2, int), np.array(image)
    size = np.floor(field.last - field.first).astype(int) + 1
    corner = np.ceil(field.stride * position + field.first).astype(int)
    return np.where(size < image, corner, 0), np.minimum(size, image)


def receptive_fields(net: Net) -> dict[str, Field | None]:
    """For each blob of a net on images. None stands for the whole image, as after an InnerProduct layer."""
    fields: dict[Blob, Field | None] = {}
    for instance in net.engine.instances:
        with located(instance.place):
            makes_images = any(len(top.shape) == 4 for top in instance.tops)
            field = _through(instance, [fields[blob] for blob in instance.bottoms]) if makes_images else None
        fields.update({top: field if len(top.shape) == 4 else None for top in instance.tops})
    return {name: fields[blob] for name, blob in net.blobs.items()}


def _through(instance: LayerInstance, bottoms: list[Field | None]) -> Field | None:
    if not bottoms:
        return Field(np.ones(2), np.zeros(2), np.zeros(2))
    if isinstance(instance.layer, Crop) and (field := bottoms[0]) is not None:  # the second bottom gives only a size
        shift = field.stride * instance.layer.offsets(instance.bottoms[0].shape, instance.tops[0].shape)[2:]
        return Field(field.stride, field.first + shift, field.last + shift)
    known = [field for field in bottoms if field is not None]
    if len(known) < len(bottoms) or any((field.stride != known[0].stride).any() for field in known):
        return None
    layer, stride = instance.layer, known[0].stride
    first, last = np.min([field.first for field in known], 0), np.max([field.last for field in known], 0)
    require(layer.traits & GEOMETRY, missing_geometry(instance.message))
    if Trait.OPAQUE in layer.traits:
        log.warning('What the layer "%s" reads is unknown, so units after it get the whole image.', layer.name)
    channel_axis = instance.message.convolution_param.axis  # which reads as 1 in layers of other kinds
    if not layer.traits & WINDOWED or channel_axis % 4 != 1:
        same_size = len({blob.shape[2:] for blob in (*instance.bottoms, *instance.tops)}) == 1
        return Field(stride, first, last) if same_size and layer.traits & ALIGNED else None
    window = layer.window_for(instance.message, 2)
    before, after = np.array(window.pad), np.subtract(window.extent, 1) - window.pad
    if Trait.TRANSPOSED in layer.traits:
        stride = stride / window.stride
        return Field(stride, first - stride * after, last + stride * before)
    return Field(stride * window.stride, first - stride * before, last + stride * after)
