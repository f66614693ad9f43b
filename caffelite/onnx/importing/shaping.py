"""Converters of the operators that move or select values."""

from __future__ import annotations

import math

import numpy as np

from caffelite.errors import require
from caffelite.onnx.importing import moving
from caffelite.onnx.importing.choosing import unpool
from caffelite.onnx.importing.draft import Draft, Top, resized, unless
from caffelite.onnx.importing.nodes import Node, converts
from caffelite.onnx.importing.windows import cropped, padding, read_slides, slid_size


@converts("Reshape")
def reshape(draft: Draft, node: Node) -> Top:
    x, dims = node.x, node.get("shape", slot=1)
    shape, free = [size or x.shape[axis] for axis, size in enumerate(dims)], dims.index(-1) if -1 in dims else None
    if free is not None:
        shape[free] = math.prod(x.shape) // -math.prod(shape)
    if node.behind("ScatterElements") and tuple(shape[:-2]) == x.shape[:2]:
        values, places = moving.unshaped(x).layer.bottoms
        return unpool(draft, values, places, shape[2:])
    swap, grouping = node.behind("Transpose"), node.behind("Transpose", "Reshape")
    if swap and grouping and swap.get("perm") == [0, 2, 1, *range(3, x.ndim)]:
        images, (count, groups, members) = grouping.x, swap.x.shape[:3]
        if images.shape == tuple(shape) and images.shape[:2] == (count, groups * members):
            return moving.shuffle(draft, images, groups)
    return moving.reshape(draft, x, shape, free)


@converts("Flatten")
def flatten(draft: Draft, node: Node) -> Top:
    shape, axis = node.x.shape, node.get("axis", 1)
    return moving.reshape(draft, node.x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@converts("Squeeze")
def squeeze(draft: Draft, node: Node) -> Top:
    shape = node.x.shape
    axes = node.axes(1, [axis for axis, size in enumerate(shape) if size == 1])
    return moving.reshape(draft, node.x, [size for axis, size in enumerate(shape) if axis not in axes])


@converts("Unsqueeze")
def unsqueeze(draft: Draft, node: Node) -> Top:
    axes = np.ravel(node.get("axes", slot=1)).tolist()
    return moving.reshape(draft, node.x, np.expand_dims(np.broadcast_to(0, node.x.shape), axes).shape)


@converts("Transpose")
def transpose(draft: Draft, node: Node) -> Top:
    return moving.transpose(draft, node.x, node.get("perm", range(node.x.ndim)[::-1]))


@converts("Concat")
def concat(draft: Draft, node: Node) -> Top:
    axis = node.axis(1)
    parts = [part for part in node.inputs if all(part.shape)]
    shapes = [part.shape for part in parts]
    require(len({resized(own, axis, 1) for own in shapes}) == 1, f"the shapes {shapes} cannot be joined; see --input")
    return moving.join(draft, parts, axis)


def _parts(length: int, part: int) -> list[int]:
    return [min(part, length - start) for start in range(0, length, part)]


@converts("Split")
def split(draft: Draft, node: Node) -> list[Top]:
    axis = node.axis(0)
    length = node.x.shape[axis]
    equal = _parts(length, -(-length // len(node.proto.output)))
    return moving.split(draft, node.x, axis, node.get("split", equal, 1))


@converts("SplitToSequence")
def split_to_sequence(draft: Draft, node: Node) -> Top:
    """The blob stays whole until a SequenceAt asks for a part."""
    return node.x


@converts("SequenceAt")
def sequence_at(draft: Draft, node: Node) -> Top:
    cutting = node.behind("SplitToSequence")
    require(cutting, "Caffe has no sequences")
    assert cutting
    axis, lengths = cutting.axis(0), cutting.get("split", 1, 1)
    lengths = lengths if isinstance(lengths, list) else _parts(node.x.shape[axis], lengths)
    y = moving.split(draft, node.x, axis, lengths)[node.constant(1, "position").item()]
    keeps_axis = cutting.input(1) is not None or cutting.get("keepdims", 1)
    return y if keeps_axis else moving.reshape(draft, y, y.shape[:axis] + y.shape[axis + 1 :])


def _crop(draft: Draft, node: Node, rows: range, columns: range) -> Top | None:
    """A Crop that follows the input's size. What it follows is a guess, which the check tries at other sizes."""
    x, size, offsets = node.x, (len(rows), len(columns)), [rows.start, columns.start]
    if pool := node.behind("MaxPool"):  # Caffe's pooling, cut to the size that rounding down gives
        slides = [own._replace(after=own.before) for own in read_slides(pool, pool.get("kernel_shape"))]
        if slid_size(pool.x, slides) == size:
            return cropped(draft, x, offsets, pool.x, slides)
    alike = [top for layer in draft.layers for top in layer.tops if top.shape[2:] == size and top is not x]
    return draft.add("Crop", [x, alike[-1]], x.shape[:2] + size, offset=offsets) if alike else None


@converts("Slice")
def slice_(draft: Draft, node: Node) -> Top:
    y, starts, ends = node.x, node.get("starts", slot=1), node.get("ends", slot=2)
    bounds = zip(node.axes(3, range(len(starts))), starts, ends, node.get("steps", [1] * len(starts), 4))
    picks = {axis: range(y.shape[axis])[start:end:step] for axis, start, end, step in bounds}
    is_window = y.ndim == 4 and sorted(picks) == [2, 3] and picks[2].step == picks[3].step == 1
    has_computed_ends = node.input(2) is not None and node.makers[2] and not node.behind("Constant", slot=2)
    if draft.has_open_size and is_window and has_computed_ends and (crop := _crop(draft, node, picks[2], picks[3])):
        return crop
    for axis, own in picks.items():
        is_reversal = own == range(y.shape[axis])[::-1]
        y = moving.reverse(draft, y, axis) if is_reversal else moving.take(draft, y, axis, own)
    return y


@converts("Gather")
def gather(draft: Draft, node: Node) -> Top:
    (table, indices), axis = node.inputs, node.axis(0)
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    if not isinstance(indices, Top):
        return moving.reshape(
            draft, moving.take(draft, table, axis, np.arange(table.shape[axis])[indices.ravel()]), shape
        )
    require(axis == 0, "Caffe takes computed indices only along the first axis")
    if isinstance(table, Top):
        count = math.prod(indices.shape)
        y = draft.add("BatchReindex", [table, moving.reshape(draft, indices, [count])], (count, *table.shape[1:]))
    else:
        rows = table.reshape(len(table), -1)
        settings = {"input_dim": len(rows), "num_output": rows.shape[1], "bias_term": False}
        y = draft.add("Embed", [indices], (*indices.shape, rows.shape[1]), [rows], True, **settings)
    return moving.reshape(draft, y, shape)


@converts("Tile")
def tile(draft: Draft, node: Node) -> Top:
    return moving.tile(draft, node.x, node.get("repeats", slot=1))


@converts("Expand")
def expand(draft: Draft, node: Node) -> Top:
    return moving.expand(draft, node.x, np.broadcast_shapes(node.x.shape, tuple(node.get("shape", slot=1))))


@converts("Pad")
def pad(draft: Draft, node: Node) -> Top:
    y, (before, after, fill), mode = node.x, padding(node), node.get("mode", "constant")
    for axis, (a, b) in enumerate(zip(before, after)):
        kept = np.arange(y.shape[axis])[max(-a, 0) : y.shape[axis] + min(b, 0)]
        y = moving.take(draft, y, axis, kept if mode == "constant" else np.pad(kept, (max(a, 0), max(b, 0)), mode))
    if mode != "constant":
        return y
    fill = max(fill, float(np.finfo(np.float32).min))
    return moving.pad(draft, y, [max(own, 0) for own in before], [max(own, 0) for own in after], fill)


@converts("DepthToSpace", "SpaceToDepth")
def blocks(draft: Draft, node: Node) -> Top:
    """Filters with a single 1 each, which take a block's pixel to a channel or back."""
    (count, channels, height, width), side = node.x.shape, node.get("blocksize")
    settings = {"kernel_size": side, "stride": side, "bias_term": False}
    if node.operator == "SpaceToDepth":
        kind, shape = "Convolution", (count, channels * side**2, height // side, width // side)
    else:
        channels //= side**2
        kind, shape = "Deconvolution", (count, channels, height * side, width * side)
    if node.get("mode") == "CRD":
        filters = np.tile(np.eye(side**2, dtype=np.float32), (channels, 1)).reshape(-1, 1, side, side)
        settings["group"] = unless(1, channels)
    else:
        filters = np.eye(channels * side**2, dtype=np.float32).reshape(-1, side, side, channels).transpose(0, 3, 1, 2)
    return draft.add(kind, [node.x], shape, [filters], num_output=shape[1], **settings)
