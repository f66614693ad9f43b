"""What every layer has, the contract of layers that run eagerly on blobs, and the registry of layer types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from caffelite.blob import Array, Blob, BlobVec, Shape, checked_shape
from caffelite.errors import CaffeError, require
from caffelite.ir.window import Window
from caffelite.layers.fillers import Filler
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import FillerParameter, LayerParameter

MANY = 2**31  # as the upper end of a count of bottoms or tops

REGISTRY: dict[str, type[BaseLayer]] = {}
_LayerType = TypeVar("_LayerType", bound="type[BaseLayer]")


def register(*type_names: str) -> Callable[[_LayerType], _LayerType]:
    def add(layer_class: _LayerType) -> _LayerType:
        REGISTRY.update(dict.fromkeys(type_names, layer_class))
        return layer_class

    return add


def canonical_axis(axis: int, shape: Shape, field: str = "axis") -> int:
    require(-len(shape) <= axis < len(shape), f"{field} is {axis}, but the bottom's shape is {shape}")
    return axis % len(shape)


def all_equal(shapes: Sequence[Any]) -> bool:
    """A set would do this too, but would fix each open size at its present value."""
    return all(shape == shapes[0] for shape in shapes[1:])


class BaseLayer:
    """A layer's settings and parameters. The constructor reads and checks the message, whose `phase` is set."""

    bottom_count: ClassVar[tuple[int, int]] = (1, 1)  # least and most
    top_count: ClassVar[tuple[int, int]] = (1, 1)
    traits = Trait.NONE  # on the class, those that hold for any settings; on a layer, all that `traits_for` found
    learns = True  # False where the blobs are statistics that no solver may touch
    statistic_slots: Sequence[int] = ()  # of a layer that learns, the blobs that its forward pass gathers instead

    def __init__(self, message: LayerParameter) -> None:
        self.message = message
        self.name, self.type, self.phase = message.name, message.type, message.phase
        self.blobs, self.traits = BlobVec(), self.traits_for(message)

    @classmethod
    def traits_for(cls, message: LayerParameter) -> Trait:
        """Override this where traits depend on the settings, which have not been checked yet."""
        return cls.traits if message.bottom or cls.bottom_count[0] else cls.traits | Trait.SOURCE

    @classmethod
    def window_for(cls, message: LayerParameter, axes: int | None) -> Window:
        """The window of a SLIDING or TRANSPOSED layer, over `axes` spatial axes, or None if that is unknown."""
        raise CaffeError(f'the layer type "{message.type}" is SLIDING or TRANSPOSED, so its class needs `window_for`')

    @property
    def public(self) -> Any:
        """The object that `net.layers` shows."""
        return self

    def add_parameter(self, shape: Sequence[int], filler: FillerParameter | None = None, default: float = 0) -> None:
        """Append a blob. Its filler runs when the values are first needed, so loading weights skips it."""
        blob = Blob(checked_shape(shape))
        spelled_out = filler is not None and filler.ByteSize() > 0
        blob.values.defer(Filler(filler or FillerParameter(value=default), blob.shape, spelled_out), blob.shape)
        self.blobs.append(blob)

    def differentiable(self, bottom: int) -> bool:
        """Whether `force_backward` asks for this bottom's gradient. Labels and indices have none."""
        return True

    def get_state(self) -> Any:
        """What an exact resume needs besides the blobs, as JSON values, or None."""
        return None

    def set_state(self, state: Any) -> None:
        """Continue from what `get_state` returned."""

    def set_rank(self, rank: int, count: int) -> None:
        """Become one of `count` data-parallel copies: read every count-th record, and draw other random numbers."""

    def __repr__(self) -> str:
        return f"<{self.type} layer {self.name!r}>"


class EagerLayer(BaseLayer):
    """A layer that runs on blobs, as in Caffe: for data sources, users' code and shapes that depend on values.

    `setup` runs once. `reshape` runs after it and before every `forward`, which may reshape the tops again.
    """

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        pass

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        pass

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        pass

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        """Overwrite the diffs of the bottoms that are asked for, and add to those of the parameters."""


def overwrite(blob: Blob, values: Array) -> None:
    """Give a top the shape and the values of an array."""
    blob.resize(checked_shape(values.shape))
    blob.values.overwrite(blob.shape)[...] = values
