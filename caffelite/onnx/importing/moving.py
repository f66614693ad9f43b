"""Moves values about with BVLC's layers, which have no transposition, no padding and no indexing of their own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffelite.blob import Array, Shape
from caffelite.errors import require
from caffelite.onnx.importing.draft import Draft, Top, Value, as_role, resized, unless

MOST_PARTS = 8  # that a Slice cuts to reorder them
LARGEST_MATRIX = 2**24


def unshaped(x: Top) -> Top:
    """The blob that this one is a reshaped view of."""
    return x.layer.bottoms[0] if x.layer.type in ("Reshape", "Flatten") else x


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    return next((count for count, (p, q) in enumerate(zip(a, b)) if p != q), min(len(a), len(b)))


def reshape(draft: Draft, x: Top, sizes: Sequence[int], free: int | None = None) -> Top:
    """Names only the axes that change, and leaves one of them to -1, so that the batch and the image may grow."""
    shape = tuple(map(int, sizes))
    require(math.prod(shape) == math.prod(x.shape), f"the shape {x.shape} cannot become {shape}; see --input")
    if shape == x.shape:
        return x
    x = unshaped(x)
    if shape == x.shape:
        return x
    start = _common(x.shape, shape)
    kept = _common(x.shape[start:][::-1], shape[start:][::-1]) if x.shape[-1:] != (1,) else 0
    start -= 0 < start == len(shape) - kept
    old, dims = x.shape[start : x.ndim - kept], list(shape[start : len(shape) - kept])
    if old and len(dims) == 1:
        return draft.add("Flatten", [x], shape, axis=unless(1, start), end_axis=unless(-1, -1 - kept))
    if old and dims:
        if free is None or not 0 <= free - start < len(dims):
            holding = [axis for axis, size in enumerate(dims) if size % math.prod(old[-2:]) == 0]
            free = start + (holding[-1] if start and holding else 0 if kept or not start else int(np.argmax(dims)))
        dims[free - start] = -1
    if kept:
        return draft.add("Reshape", [x], shape, reshape_param={"shape": {"dim": dims}}, axis=start, num_axes=len(old))
    return draft.add("Reshape", [x], shape, reshape_param={"shape": {"dim": [0] * start + dims}})


def with_axes(draft: Draft, x: Top, count: int) -> Top:
    return reshape(draft, x, (1,) * (count - x.ndim) + x.shape)


def tile(draft: Draft, x: Top, repeats: Sequence[int]) -> Top:
    for axis, count in enumerate(repeats):
        if count != 1:
            x = draft.add("Tile", [x], resized(x.shape, axis, x.shape[axis] * count), axis=axis, tiles=count)
    return x


def expand(draft: Draft, x: Top, shape: Shape) -> Top:
    x = with_axes(draft, x, len(shape))
    return tile(draft, x, [size // own for size, own in zip(shape, x.shape)])


def join(draft: Draft, parts: Sequence[Value], axis: int) -> Top:
    if len(parts) == 1:
        return draft.top(parts[0])
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return draft.add("Concat", parts, shape, axis=unless(1, axis))


def split(draft: Draft, x: Top, axis: int, lengths: Sequence[int]) -> list[Top]:
    require(sum(lengths) == x.shape[axis], f"axis {axis} of the shape {x.shape} has no parts of {list(lengths)}")
    if len(lengths) == 1:
        return [x]
    points = list(itertools.accumulate(lengths[:-1]))
    for layer in draft.layers:  # several nodes often take one part each
        if layer.type == "Slice" and layer.bottoms == [x] and layer.settings == {"axis": axis, "slice_point": points}:
            return layer.tops
    shapes = [resized(x.shape, axis, length) for length in lengths]
    return draft.add_many("Slice", [x], shapes, axis=axis, slice_point=points)


def narrow(draft: Draft, x: Top, axis: int, start: int, length: int) -> Top:
    lengths = [own for own in (start, length, x.shape[axis] - start - length) if own]
    return split(draft, x, axis, lengths)[start > 0]


def mix(draft: Draft, x: Top, axis: int, matrix: Array) -> Top:
    """Multiply by a constant matrix of [outputs, inputs] along an axis."""
    shape, settings = resized(x.shape, axis, len(matrix)), {"num_output": len(matrix), "axis": unless(1, axis)}
    if axis == x.ndim - 1:
        return draft.add("InnerProduct", [x], shape, [matrix], False, bias_term=False, **settings)
    filters = matrix.reshape(matrix.shape + (1,) * (x.ndim - axis - 1))
    return draft.add("Convolution", [x], shape, [filters], False, bias_term=False, kernel_size=1, **settings)


def take(draft: Draft, x: Top, axis: int, indices: Sequence[int] | Array) -> Top:
    picks, length = np.asarray(indices), x.shape[axis]
    require(picks.size, "it selects nothing, and Caffe has no empty blobs")
    runs = np.split(picks, np.flatnonzero(np.diff(picks) != 1) + 1)
    if len(runs) <= MOST_PARTS:
        points = sorted({0, length, *(int(own) for run in runs for own in (run[0], run[-1] + 1))})
        parts = dict(zip(points, split(draft, x, axis, np.diff(points).tolist())))
        return join(draft, [parts[start] for run in runs for start in points if run[0] <= start <= run[-1]], axis)
    step = length // len(picks)
    if step * len(picks) == length and (np.diff(picks) == step).all():
        blocks = reshape(draft, x, (*x.shape[:axis], len(picks), step, *x.shape[axis + 1 :]))
        return reshape(draft, narrow(draft, blocks, axis + 1, int(picks[0]), 1), resized(x.shape, axis, len(picks)))
    require(len(picks) * length <= LARGEST_MATRIX, f"it picks {len(picks)} of {length} values, too many for a matrix")
    return mix(draft, x, axis, picks[:, None] == np.arange(length))


def reverse(draft: Draft, x: Top, axis: int) -> Top:
    length = x.shape[axis]
    if length > 1 and (draft.prefers_forks or length**2 > LARGEST_MATRIX):
        return draft.add("Reverse", [x], reverse_param={"axis": axis})
    return take(draft, x, axis, np.arange(length)[::-1])


def transpose(draft: Draft, x: Top, order: Sequence[int]) -> Top:
    """Where one short axis moves, it is cut into slices, which are joined at its new place."""
    shape = tuple(x.shape[axis] for axis in order)
    if list(order) == sorted(order):
        return x
    long = [axis for axis in order if x.shape[axis] > 1 or axis == 0]
    if long == sorted(long):
        return reshape(draft, x, shape)
    for axis in () if draft.prefers_forks else sorted(long, key=x.shape.__getitem__):
        others, place = [own for own in long if own != axis], list(order).index(axis)
        is_fixed = axis > 0 and not (draft.has_open_size and axis >= x.ndim - 2 > 1)
        if is_fixed and x.shape[axis] <= MOST_PARTS and others == sorted(others):
            slices = split(draft, x, axis, [1] * x.shape[axis])
            return join(draft, [reshape(draft, own, resized(shape, place, 1)) for own in slices], place)
    return draft.add("Permute", [x], shape, order=list(order))


def shuffle(draft: Draft, x: Top, groups: int) -> Top:
    """Take one channel from each group in turn."""
    if draft.prefers_forks:
        return draft.add("ShuffleChannel", [x], shuffle_channel_param={"group": groups})
    order = np.arange(x.shape[1]).reshape(groups, -1).T.ravel()
    return as_role("shuffle", mix(draft, x, 1, np.eye(len(order), dtype=np.float32)[order]))


def window_settings(kernel: Sequence[int], stride: Sequence[int] = (1,), pad: Sequence[int] = (0,)) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, values, default in (("kernel_size", kernel, None), ("stride", stride, 1), ("pad", pad, 0)):
        if len(set(values)) == 1:
            settings[name] = unless(default, values[0])
        elif len(values) == 2:
            settings |= {f"{name.removesuffix('_size')}_{side}": own for side, own in zip("hw", values)}
        else:
            settings[name] = list(values)
    return settings


def filter_each_channel(draft: Draft, kind: str, x: Top, taps: Array, size: Sequence[int], **window: Any) -> Top:
    """A Convolution or a Deconvolution with one constant filter for all channels."""
    channels = x.shape[1]
    filters, settings = np.broadcast_to(taps, (channels, 1, *taps.shape)), window_settings(taps.shape, **window)
    settings |= {"num_output": channels, "group": unless(1, channels), "bias_term": False}
    return draft.add(kind, [x], (*x.shape[:2], *size), [filters], **settings)


def pad(draft: Draft, x: Top, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Top:
    """Pad every axis. On an image's axes, a filter with a single 1 does it."""
    widths, y = list(zip(before, after)), x
    if any(before[2:]) or any(after[2:]):
        taps = np.pad(np.ones((1,) * (x.ndim - 2)), [(max(b - a, 0), max(a - b, 0)) for a, b in widths[2:]])
        size = [length + a + b for length, (a, b) in zip(x.shape[2:], widths[2:])]
        y = as_role("pad", filter_each_channel(draft, "Convolution", x, taps, size, pad=list(map(max, widths[2:]))))
    for axis, own in enumerate(widths[:2]):
        if any(own):
            y = mix(draft, y, axis, np.pad(np.eye(x.shape[axis]), [own, (0, 0)]))
    if not fill:
        return y
    inside = np.zeros([length if any(own) else 1 for length, own in zip(x.shape, widths)])
    return draft.affine(y, shift=np.pad(inside, widths, constant_values=fill))
