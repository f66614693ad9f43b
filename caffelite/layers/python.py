"""Layers that users write in Python. A prototxt that names one imports its module, and so runs its code."""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from caffelite.blob import BlobVec
from caffelite.errors import CaffeError, require, suggestion
from caffelite.layers.base import MANY, EagerLayer, register
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


class Phase(IntEnum):
    """Equals `caffe.TRAIN` or `caffe.TEST`, and prints as its name, which Faster R-CNN's layers rely on."""

    TRAIN = 0
    TEST = 1

    def __str__(self) -> str:
        return self.name


class Layer:
    """The base of a Python layer. `param_str` and `phase` are set before `setup`, which may call `blobs.add_blob`."""

    type = "Python"
    blobs: BlobVec
    param_str: str
    param_str_: str
    phase: int

    def __new__(cls, *arguments: Any, **settings: Any) -> Layer:
        layer = super().__new__(cls)
        layer.blobs = BlobVec()  # here, since a subclass's __init__ need not call ours
        return layer

    def __init__(self, message: LayerParameter | None = None) -> None:
        pass

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        """Runs once, when the net is built."""

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        """Give the tops their shapes. Runs after `setup`, and before every `forward`."""

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        """Fill the tops' data."""
        raise CaffeError(f"{self.__class__.__name__} has no forward(self, bottom, top) method")

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        """Overwrite the diffs of the bottoms that are asked for, and add to those of `blobs`."""
        if any(propagate_down) or self.blobs:
            raise CaffeError(f"{self.__class__.__name__} has no backward(self, top, propagate_down, bottom) method")

    def get_resume_state(self) -> Any:
        """What a snapshot must keep besides `blobs` for an exact resume, as JSON values, or None."""

    def set_resume_state(self, state: Any) -> None:
        """Continue from what `get_resume_state` returned."""


def _find_class(module_name: str, class_name: str) -> type[Layer]:
    require(all(module_name.split(".")) and class_name, "python_param needs a module and a layer, the class in it")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # the module is there, and one of its imports is not
            raise
        raise CaffeError(
            f'the module "{module_name}" was not found. Add its folder to PYTHONPATH or sys.path, '
            f"which has {', '.join(folder or '.' for folder in sys.path)}"
        ) from None
    found = getattr(module, class_name, None)
    if found is None:
        raise CaffeError(f'the module "{module_name}" has no "{class_name}".{suggestion(class_name, dir(module))}')
    if not (isinstance(found, type) and issubclass(found, Layer)):
        raise CaffeError(f"{module_name}.{class_name} must be a subclass of caffe.Layer")
    return found


@register("Python")
class Python(EagerLayer):
    """Holds the user's object instead of being it, so that none of its names can collide with ours."""

    traits = Trait.OPAQUE
    bottom_count = top_count = (0, MANY)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message)
        settings = message.python_param
        self.user = _find_class(settings.module, settings.layer)(message)
        self.user.param_str = self.user.param_str_ = settings.param_str
        self.user.phase = Phase(message.phase)
        if isinstance(self.user.blobs, BlobVec):
            self.blobs = self.user.blobs

    @property
    def public(self) -> Layer:
        return self.user

    def get_state(self) -> Any:
        state = self.user.get_resume_state()
        try:
            return json.loads(json.dumps(state))  # a copy, and just what a resume will read
        except (TypeError, ValueError) as error:
            raise CaffeError(f'get_resume_state of the layer "{self.name}" must return JSON values: {error}') from None

    def set_state(self, state: Any) -> None:
        self.user.set_resume_state(state)

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        self.user.setup(bottom, top)

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        self.user.reshape(bottom, top)

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        self.user.forward(bottom, top)

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        self.user.backward(top, propagate_down, bottom)
