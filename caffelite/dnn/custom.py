"""Users' layers in OpenCV's style: a class with `__init__(params, blobs)`, `getMemoryShapes` and `forward`."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import Message

from caffelite.blob import BlobVec
from caffelite.dnn.inputs import as_matrix
from caffelite.errors import CaffeError, require
from caffelite.formats.blobs import blob_to_array
from caffelite.layers.base import MANY, REGISTRY, EagerLayer, overwrite
from caffelite.proto.caffe_pb2 import LayerParameter

CUSTOM = " (custom "  # keeps users' types apart from the built-in ones, which nets outside `dnn` go on using

registered: dict[str, type] = {}
_numbers = itertools.count(1)


def _flattened(message: Message) -> dict[str, Any]:
    params = {}
    for field, value in message.ListFields():
        if isinstance(value, Message):
            params.update(_flattened(value))
        elif field.message_type is None:
            values: list[Any] = [value] if isinstance(value, (str, bytes, int, float)) else list(value)
            if field.enum_type is not None:
                values = [field.enum_type.values_by_number[number].name for number in values]
            params[field.name] = values[0] if len(values) == 1 else tuple(values)
    return params


def settings_of(message: LayerParameter) -> dict[str, Any]:
    """The fields that are set, from all levels of the `_param` blocks, by their own names."""
    blocks = [block for field, block in message.ListFields() if field.name.endswith("_param")]
    return {name: value for block in blocks for name, value in _flattened(block).items()}


class _Custom(EagerLayer):
    bottom_count, top_count = (0, MANY), (1, MANY)
    user_class: type
    other_settings: Mapping[str, Any]  # those that Caffe's schema has no field for

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        for values in map(blob_to_array, self.message.blobs):
            self.blobs.add_blob()
            overwrite(self.blobs[-1], values)
        params = {**settings_of(self.message), **self.other_settings}
        self.user = self.user_class(params, tuple(as_matrix(blob.data) for blob in self.blobs))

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
    registered[type] = layer_class


def unregisterLayer(type: str) -> None:
    registered.pop(type, None)


def bind(message: LayerParameter, settings: Mapping[str, Any], owner: object) -> None:
    """Give a registered layer a type of its own, which lasts as long as `owner`, whatever is unregistered meanwhile."""

    class Custom(_Custom):
        user_class, other_settings = registered[message.type], settings

    message.type += f"{CUSTOM}{next(_numbers)})"
    REGISTRY[message.type] = Custom
    weakref.finalize(owner, REGISTRY.pop, message.type, None)
