"""Reads the settings that several layer types spell alike."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import Message

from caffelite.errors import require
from caffelite.ir.window import Window
from caffelite.proto.caffe_pb2 import LayerParameter


def settings_with(message: LayerParameter, field: str) -> Any:
    """The layer's block of settings that has such a field, or None."""
    return next((settings for _, settings in message.ListFields() if hasattr(settings, field)), None)


def per_axis(settings: Message, field: str, *, allow_half: bool = False) -> tuple[Any, ...]:
    """The values given for a field such as `kernel_size`, or else for `kernel_h` and `kernel_w`. There may be none."""
    given = {descriptor.name: value for descriptor, value in settings.ListFields()}
    pair = [f"{field.removesuffix('_size')}_{side}" for side in "hw"]
    if given.keys().isdisjoint(pair):
        values = given.get(field, ())
        return (values,) if isinstance(values, (int, float)) else tuple(values)
    is_whole = allow_half or given.keys() >= {*pair}
    require(is_whole and field not in given, f"give either {field}, or both {pair[0]} and {pair[1]}")
    return tuple(getattr(settings, name) for name in pair)


def read_window(settings: Message, axes: int | None) -> Window:
    """The window of a `convolution_param` or a `pooling_param`. With `axes` None, it has as many as are spelled out."""
    for field, _ in settings.ListFields():
        require(not field.name.endswith("_shape"), f"only NdConvolution and NdPooling take {field.name}")
    defaults = {"kernel_size": (), "stride": (1,), "pad": (0,), "dilation": (1,)}
    fields = {name: per_axis(settings, name, allow_half=True) or default for name, default in defaults.items()}
    axes = max(map(len, fields.values())) if axes is None else axes
    for name, values in fields.items():
        require(values, f"the window needs a {name}")
        require(len(values) in (1, axes), f"{name} is given {len(values)} times for {axes} spatial axes")
        require(name == "pad" or all(values), f"{name} must be above 0 on every axis, not {list(values)}")
    return Window(*(values if len(values) == axes else values * axes for values in fields.values()))
