"""Converters of pooling over windows. Caffe rounds the size up, and its mean counts the padding."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.onnx.importing import moving
from caffelite.onnx.importing.draft import Draft, Top
from caffelite.onnx.importing.nodes import Node, converts
from caffelite.onnx.importing.windows import Slide, cropped, read_slides, slid_size, with_earlier_padding

LOWEST = float(np.finfo(np.float32).min)
Span = tuple[int, int]  # how much of the padding before and after an axis a mean counts


def _in_caffe(slides: Sequence[Slide], pads: Sequence[int]) -> list[Slide]:
    """The slides that Caffe makes with these pads. With any padding, no window starts beyond the image."""
    return [
        own._replace(before=pad, after=min(pad + own.stride, own.extent if any(pads) else own.stride) - 1)
        for own, pad in zip(slides, pads)
    ]


def _divisors(slide: Slide, length: int, span: Span) -> Array:
    starts = np.arange(slide.count(length)) * slide.stride - slide.before
    return np.maximum(np.minimum(starts + slide.extent, length + span[1]) - np.maximum(starts, -span[0]), 1)


def _pool(draft: Draft, x: Top, slides: list[Slide], spans: list[Span] | None, tops: int = 1) -> list[Top]:
    """Pool an image: by the maximum, or with `spans` by the mean."""
    size, lengths, pads = slid_size(x, slides), x.shape[2:], [own.before for own in slides]

    def falls_short(ours: Slide, theirs: Slide, length: int) -> bool:
        return ours.after < theirs.after if draft.has_open_size else ours.count(length) < theirs.count(length)

    skips = list(map(int, map(falls_short, _in_caffe(slides, pads), slides, lengths)))
    pads = [own.before + skip * own.stride for own, skip in zip(slides, skips)]
    ours, method = _in_caffe(slides, pads), "MAX" if spans is None else "AVE"
    if any(
        pad >= own.extent or own.count(n) - skip < m for own, pad, skip, n, m in zip(ours, pads, skips, lengths, size)
    ):
        require(tops == 1, "Caffe cannot give the maxima's positions with this padding")
        before, after = [0, 0, *(own.before for own in slides)], [0, 0, *(own.after for own in slides)]
        padded = moving.pad(draft, x, before, after, LOWEST * (spans is None))
        (y,) = _pool(draft, padded, [own._replace(before=0, after=0) for own in slides], spans and [(0, 0)] * 2)
        ys, counted = [y], [(own.before, own.after) for own in slides]
    else:
        settings = moving.window_settings([own.extent for own in ours], [own.stride for own in ours], pads)
        is_exact = ours == slides if draft.has_open_size else slid_size(x, ours) == size and not any(skips)
        if not is_exact and draft.prefers_forks and all(own.before == own.after for own in slides):
            ours, is_exact, settings["round_mode"] = slides, True, "FLOOR"
        ys = draft.add_many("Pooling", [x], [x.shape[:2] + slid_size(x, ours)] * tops, pool=method, **settings)
        ys, counted = [y if is_exact else cropped(draft, y, skips, x, slides) for y in ys], list(zip(pads, pads))
    if spans is None:
        return ys
    ratios = [_divisors(own, n, a) / _divisors(own, n, b) for own, n, a, b in zip(slides, lengths, counted, spans)]
    return [draft.affine(ys[0], np.outer(*ratios))]


def _pool_each_axis(draft: Draft, x: Top, slides: list[Slide], spans: list[Span] | None) -> Top:
    """Caffe pools only images. So each axis in turn becomes the height of one."""
    for axis, slide in enumerate(slides, 2):
        shape, span = x.shape, spans and [spans[axis - 2], (0, 0)]
        image = moving.reshape(
            draft, x, (shape[0], math.prod(shape[1:axis]), shape[axis], math.prod(shape[axis + 1 :]))
        )
        (y,) = _pool(draft, image, [slide, Slide(1, 1, 0, 0)], span)
        x = moving.reshape(draft, y, (*shape[:axis], y.shape[2], *shape[axis + 1 :]))
    return x


@converts("MaxPool", "AveragePool")
def pool(draft: Draft, node: Node) -> list[Top]:
    require(set(node.get("dilations", [1])) == {1}, "Caffe's pooling has no dilation")
    x, slides, averages = node.x, read_slides(node, node.get("kernel_shape")), node.operator == "AveragePool"
    counts_padding = node.get("count_include_pad") or not any(own.before or own.after for own in slides)
    tops = len(list(filter(None, node.proto.output)))
    if not node.get("ceil_mode") and tops == 1:
        earlier = with_earlier_padding(node, slides, lambda fill: fill == 0 if averages else fill <= LOWEST)
        # Caffe's mean of a window that lies wholly outside the image is NaN.
        if not averages or (counts_padding and all(own.after < own.extent for own in earlier[1])):
            x, slides = earlier
    spans = [(own.before, own.after) if counts_padding else (0, 0) for own in slides] if averages else None
    if node.get("ceil_mode"):
        slides = [own._replace(after=min(own.after + own.stride, own.extent) - 1) for own in slides]
    if tops == 1:
        return _pool(draft, x, slides, spans) if x.ndim == 4 else [_pool_each_axis(draft, x, slides, spans)]
    require(x.ndim == 4 and not node.get("storage_order"), "Caffe gives the maxima's positions only in images, by rows")
    y, mask = _pool(draft, x, slides, None, tops)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], 1, 1)
    return [y, draft.affine(mask, shift=planes * math.prod(x.shape[2:]))]  # Caffe counts within each plane
