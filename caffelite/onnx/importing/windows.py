"""Sliding windows. ONNX pads each edge as it likes, and Caffe pads both alike, so a result may have to be cropped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from caffelite.blob import Shape
from caffelite.errors import require
from caffelite.ir import Window
from caffelite.layers.pooling import pooled_size
from caffelite.onnx.importing import moving
from caffelite.onnx.importing.draft import Draft, Top, as_role, unless
from caffelite.onnx.importing.nodes import Node


class Slide(NamedTuple):
    """How a window moves along one axis. It stays within the padding."""

    extent: int
    stride: int
    before: int
    after: int

    def count(self, length: int) -> int:
        return (length + self.before + self.after - self.extent) // self.stride + 1


def read_slides(node: Node, kernel: Sequence[int]) -> list[Slide]:
    axes, mode, slides = len(kernel), node.get("auto_pad", "NOTSET"), []
    require(node.x.ndim == axes + 2, f"a kernel of {list(kernel)} does not fit an input of the shape {node.x.shape}")
    pads, strides, dilations = node.get("pads", [0] * 2 * axes), node.get("strides"), node.get("dilations")
    for axis, length in enumerate(node.x.shape[2:]):
        stride, extent = strides[axis] if strides else 1, (kernel[axis] - 1) * (dilations[axis] if dilations else 1) + 1
        widths = pads[axis::axes]
        if mode.startswith("SAME"):
            widths = halves(max(extent - 1 - (length - 1) % stride, 0), mode)
        slides.append(Slide(extent, stride, *widths))
    return slides


def halves(total: int, mode: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if mode == "SAME_UPPER" else (total - total // 2, total // 2)


def padding(node: Node) -> tuple[list[int], list[int], float]:
    """What a Pad node adds before and after each axis, and with which value."""
    widths = np.zeros((2, node.x.ndim), int)
    widths[:, node.axes(3, range(node.x.ndim))] = np.reshape(node.get("pads", slot=1), (2, -1))
    return widths[0].tolist(), widths[1].tolist(), node.number("value", 0.0, 2)


def with_earlier_padding(node: Node, slides: list[Slide], accepts: Callable[[float], bool]) -> tuple[Top, list[Slide]]:
    """The node's input and slides, which take over the work of a Pad before it if they accept its value."""
    if (pad := node.behind("Pad")) and pad.get("mode", "constant") == "constant":
        before, after, fill = padding(pad)
        if accepts(fill) and min(before + after) >= 0 and not any(before[:2] + after[:2]):
            widths = zip(slides, before[2:], after[2:])
            return pad.x, [own._replace(before=own.before + a, after=own.after + b) for own, a, b in widths]
    return node.x, slides


def slid_size(x: Top, slides: Sequence[Slide]) -> Shape:
    return tuple(own.count(length) for own, length in zip(slides, x.shape[2:]))


def cropped(draft: Draft, y: Top, offsets: Sequence[int], x: Top, slides: Sequence[Slide]) -> Top:
    """Cut `y` to the size that these slides give on `x`.

    Crop takes a size only from a blob. A Pooling makes one that is right for any image, since a kernel that is longer
    by the stride less 1 turns its rounding up into rounding down.
    """
    size = slid_size(x, slides)
    kernel, stride = (
        [own.extent + own.stride - 1 - own.before - own.after for own in slides],
        [own.stride for own in slides],
    )
    pad = [max(1 - own, 0) for own in kernel]
    window = Window(tuple(own + 2 * more for own, more in zip(kernel, pad)), tuple(stride), tuple(pad), (1,) * len(pad))
    if x.ndim == 4 and pooled_size(x.shape[2:], window) == size:
        model = draft.add("Pooling", [x], x.shape[:2] + size, **moving.window_settings(*window[:3]))
        return draft.add("Crop", [y, as_role("size", model)], y.shape[:2] + size, offset=unless([0, 0], list(offsets)))
    for axis, (start, length) in enumerate(zip(offsets, size), 2):
        y = moving.narrow(draft, y, axis, start, length)
    return y
