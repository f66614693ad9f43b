"""Converters of the operators that find positions, or use them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caffelite.errors import require
from caffelite.onnx.importing import moving
from caffelite.onnx.importing.draft import AFFINE, Draft, Top, resized
from caffelite.onnx.importing.nodes import Node, converts


def _backwards(draft: Draft, node: Node, axis: int) -> Top:
    earlier = node.behind("Slice")
    if (
        earlier
        and earlier.get("steps", slot=4) == [-1]
        and earlier.axes(3) == [axis]
        and earlier.x.shape == node.x.shape
    ):
        return earlier.x
    return moving.reverse(draft, node.x, axis)


def _best(draft: Draft, node: Node, axis: int, count: int, sign: int) -> list[Top]:
    """The largest or smallest values and their positions. Of equal ones ONNX takes the first, and Caffe the last."""
    takes_last, shape = node.get("select_last_index"), resized(node.x.shape, axis, count)
    x = draft.affine(node.x if takes_last else _backwards(draft, node, axis), sign)
    values, places = (draft.add("ArgMax", [x], shape, axis=axis, top_k=count, out_max_val=own) for own in (True, None))
    return [draft.affine(values, sign), places if takes_last else draft.affine(places, -1, x.shape[axis] - 1)]


@converts("ArgMax", "ArgMin")
def argmax(draft: Draft, node: Node) -> Top:
    axis = node.axis(0)
    y = _best(draft, node, axis, 1, 1 if node.operator == "ArgMax" else -1)[1]
    return y if node.get("keepdims", 1) else moving.reshape(draft, y, y.shape[:axis] + y.shape[axis + 1 :])


@converts("TopK")
def top_k(draft: Draft, node: Node) -> list[Top]:
    return _best(draft, node, node.axis(-1), int(node.number("k", 1, 1)), 1 if node.get("largest", 1) else -1)


@converts("Mod")
def mod(draft: Draft, node: Node) -> Top:
    """Only that which turns the positions of maxima into Caffe's, which count within each plane."""
    x, divisor = node.x, node.constant(1, "divisor").item()
    if (pool := node.behind("MaxPool")) and x.layer.type == AFFINE and divisor == math.prod(pool.x.shape[2:]):
        return x.layer.bottoms[0]
    found = node.behind("ArgMax")
    require(found and divisor >= found.x.shape[found.axis(0)], "Caffe has no remainder")
    return x


def unpool(draft: Draft, x: Top, mask: Top, size: Sequence[int]) -> Top:
    is_double = tuple(size) == (2 * x.shape[2], 2 * x.shape[3])
    settings = {"scale": 2} if is_double else {"upsample_h": size[0], "upsample_w": size[1]}
    return draft.add("Upsample", [x, mask], (*x.shape[:2], *size), upsample_param=settings)


@converts("ScatterElements")
def scatter_elements(draft: Draft, node: Node) -> Top:
    """Only unpooling, as the export writes it. The Reshape after it gives the planes their size."""
    zeros, (places, values) = node.constant(0, "target"), (moving.unshaped(draft.top(own)) for own in node.inputs[1:])
    is_unpooling = node.axis(0) == 2 == zeros.ndim - 1 and values.ndim == 4 and values.shape == places.shape
    require(
        is_unpooling and not zeros.any() and node.get("reduction", "none") == "none", "Caffe scatters only to unpool"
    )
    return moving.reshape(draft, unpool(draft, values, places, (1, zeros.shape[2])), zeros.shape)


@converts("MaxUnpool")
def max_unpool(draft: Draft, node: Node) -> Top:
    x, places, pool = node.x, node.inputs[1], node.behind("MaxPool", slot=1)
    pads = np.reshape(node.get("pads", [0] * 4), (2, 2)).sum(0)
    axes = zip(x.shape[2:], node.get("kernel_shape"), node.get("strides", [1, 1]), pads)
    size = node.get("output_shape", [(n - 1) * stride + kernel - pad for n, kernel, stride, pad in axes], 2)[-2:]
    require(pool and list(pool.x.shape[2:]) == size, "Caffe unpools only by a MaxPool's positions, to its input's size")
    return unpool(draft, x, places.layer.bottoms[0], size)


@converts("GatherElements")
def gather_elements(draft: Draft, node: Node) -> Top:
    """Only the end of a CTCGreedyDecoder, as the export writes it."""
    marking, order = node.behind("Where"), node.behind("TopK", "Where", slot=1)
    blanks = marking and (marking.behind("Equal") or marking.behind("Or", "Equal"))
    best = blanks and blanks.behind("Transpose", "Cast", "ArgMax")
    is_decoder = marking and order and order.inputs[0] is marking.inputs[0]
    require(is_decoder and best, "Caffe cannot pick a value of its own at each position")
    assert marking and blanks and best
    settings = {
        "blank_index": int(blanks.constant(1, "blank").item()),
        "ctc_merge_repeated": bool(marking.behind("Or")),
    }
    y = draft.add("CTCGreedyDecoder", [best.x], (*node.x.shape, 1, 1), ctc_decoder_param=settings)
    return moving.reshape(draft, y, node.x.shape)


@converts("MaxRoiPool")
def max_roi_pool(draft: Draft, node: Node) -> Top:
    (height, width), regions = node.get("pooled_shape"), node.inputs[1]
    settings = {"pooled_h": height, "pooled_w": width, "spatial_scale": node.get("spatial_scale", 1.0)}
    shape = (regions.shape[0], node.x.shape[1], height, width)
    return draft.add("ROIPooling", [node.x, regions], shape, roi_pooling_param=settings)
