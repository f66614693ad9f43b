"""Users' layers in OpenCV's style: a class with `__init__(params, blobs)`, `getMemoryShapes` and `forward`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import Message

from caffelite.blob import BlobVec
from caffelite.errors import CaffeError, require
from caffelite.formats.blobs import array_to_blob, blob_to_array
from caffelite.formats.weights import read_weights
from caffelite.layers.base import MANY, REGISTRY, EagerLayer, overwrite
from caffelite.proto.caffe_pb2 import LayerParameter

SUFFIX = " (custom)"  # keeps these types apart from the built-in ones, which nets outside `dnn` go on using


def _params(message: Message) -> dict[str, Any]:
    """The fields that are set, from all levels, by their own names."""
    params = {}
    for field, value in message.ListFields():
        if isinstance(value, Message):
            params.update(_params(value))
        elif field.message_type is None:
            values: list[Any] = [value] if isinstance(value, (str, bytes, int, float)) else list(value)
            if field.enum_type is not None:
                values = [field.enum_type.values_by_number[number].name for number in values]
            params[field.name] = values[0] if len(values) == 1 else tuple(values)
    return params


class _Custom(EagerLayer):
    bottom_count, top_count = (0, MANY), (1, MANY)
    user_class: type

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        for values in map(blob_to_array, self.message.blobs):
            self.blobs.add_blob()
            overwrite(self.blobs[-1], values)
        params = {}
        for field, settings in self.message.ListFields():
            if field.name.endswith("_param"):
                params.update(_params(settings))
        self.user = self.user_class(params, [blob.data for blob in self.blobs])

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        shapes = self.user.getMemoryShapes([list(blob.shape) for blob in bottom])
        require(len(shapes) == len(top), f"getMemoryShapes returned {len(shapes)} shapes for {len(top)} tops")
        for blob, shape in zip(top, shapes):
            blob.reshape(*map(int, shape))

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        arrays = self.user.forward([blob.values.read(blob.shape).copy() for blob in bottom])
        sizes, shapes = [np.size(array) for array in arrays], [blob.shape for blob in top]
        if sizes != [blob.count for blob in top]:
            raise CaffeError(f"forward returned arrays of {sizes} values, but getMemoryShapes gave the shapes {shapes}")
        for blob, array in zip(top, arrays):
            overwrite(blob, np.reshape(array, blob.shape))


def registerLayer(type: str, layer_class: type) -> None:
    """Use the class for layers of this type in the nets that are read from now on, also instead of a built-in one."""

    class Custom(_Custom):
        user_class = layer_class

    REGISTRY[type + SUFFIX] = Custom


def unregisterLayer(type: str) -> None:
    REGISTRY.pop(type + SUFFIX, None)


def adopt_custom_layers(layers: Sequence[LayerParameter], weights: str | bytes | None) -> None:
    """Give the registered layers their private types, and their blobs, whose shapes only the weights file knows."""
    custom = [layer for layer in layers if layer.type + SUFFIX in REGISTRY]
    stored = {layer.name: layer.blobs for layer in read_weights(weights)} if custom and weights else {}
    for layer in custom:
        layer.type += SUFFIX
        if stored.get(layer.name):
            del layer.blobs[:]
            layer.blobs.extend(array_to_blob(blob.values) for blob in stored[layer.name])
