"""Converters of the operators with weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.onnx.importing import moving
from caffelite.onnx.importing.arithmetic import add
from caffelite.onnx.importing.draft import Draft, Top, unless
from caffelite.onnx.importing.nodes import Node, converts
from caffelite.onnx.importing.windows import Slide, cropped, halves, read_slides, slid_size, with_earlier_padding


def _settings(node: Node, weights: list[Array], outputs: int, slides: Sequence[Slide]) -> dict[str, Any]:
    dilations = node.get("dilations", [1])
    return {
        "num_output": outputs,
        "bias_term": unless(True, len(weights) == 2),
        "group": unless(1, node.get("group", 1)),
        "dilation": unless(1, dilations[0]) if len(set(dilations)) == 1 else dilations,
        "weight_filler": {"type": "msra"} if len(slides) < 3 else None,  # beyond 4 axes, it stops Caffe 1.0
        **moving.window_settings(weights[0].shape[2:], [own.stride for own in slides], [own.before for own in slides]),
    }


@converts("Conv")
def conv(draft: Draft, node: Node) -> Top:
    """With unequal padding, whole strides are added in front until both edges have enough, and are cropped again."""
    weights = node.constants(1, "weights")
    x, slides = with_earlier_padding(node, read_slides(node, weights[0].shape[2:]), lambda fill: fill == 0)
    outputs, channels = len(weights[0]), weights[0].shape[1] * node.get("group", 1)
    require(x.shape[1] == channels, f"its weights take {channels} channels, but its input has the shape {x.shape}")
    skips, even = [], []
    for own, length in zip(slides, x.shape[2:]):
        if not draft.has_open_size and own._replace(after=own.before).count(length) == own.count(length):
            own = own._replace(after=own.before)
        skips.append(max(-((own.before - own.after) // own.stride), 0))
        pad = own.before + skips[-1] * own.stride
        even.append(own._replace(before=pad, after=pad))
    size = slid_size(x, even)
    y = draft.add(
        "Convolution", [x], (x.shape[0], outputs, *size), weights, True, **_settings(node, weights, outputs, even)
    )
    is_exact = even == slides if draft.has_open_size else size == slid_size(x, slides) and not any(skips)
    return y if is_exact else cropped(draft, y, skips, x, slides)


@converts("ConvTranspose")
def conv_transpose(draft: Draft, node: Node) -> Top:
    """Here padding is cut off the result. Where the result must instead be longer, the kernel gets taps of 0."""
    x, weights, mode = node.x, node.constants(1, "weights"), node.get("auto_pad", "NOTSET")
    slides, wanted = read_slides(node, weights[0].shape[2:]), node.get("output_shape")
    axes, even, size, margins, more_taps = len(slides), [], [], [], []
    for axis, (own, length) in enumerate(zip(slides, x.shape[2:])):
        extra, dilation = node.get("output_padding", [0] * axes)[axis], node.get("dilations", [1] * axes)[axis]
        full, (before, after) = (length - 1) * own.stride + own.extent, own[2:]
        if wanted or mode.startswith("SAME"):
            excess = full + extra - (wanted[axis - axes] if wanted else length * own.stride)
            before, after = halves(excess, mode) if excess >= 0 else (0, excess if wanted else 0)
        taps = max(-((after - extra) // dilation), 0)
        after += taps * dilation - extra
        pad = min(before, after)
        even.append(own._replace(before=pad, after=pad))
        size.append(full + taps * dilation - 2 * pad)
        margins.append((before - pad, after - pad))
        more_taps.append((0, taps))
    weights[0] = np.pad(weights[0], [(0, 0), (0, 0), *more_taps])
    outputs = weights[0].shape[1] * node.get("group", 1)
    settings = _settings(node, weights, outputs, even)
    y = draft.add("Deconvolution", [x], (x.shape[0], outputs, *size), weights, True, **settings)
    if not np.any(margins):
        return y
    return cropped(draft, y, [a for a, _ in margins], y, [Slide(a + b + 1, 1, 0, 0) for a, b in margins])


def _dense(draft: Draft, x: Top, matrix: Array) -> Top:
    """`matrix` is [outputs, inputs]. InnerProduct flattens its bottom by itself."""
    require(matrix.shape[1] == x.shape[-1], f"its weights take {matrix.shape[1]} values, not {x.shape}; see --input")
    rows, source = x.shape[:-1], moving.unshaped(x)
    x = source if source.shape[: len(rows)] == rows and source.ndim > len(rows) else x
    settings = {"num_output": len(matrix), "bias_term": False, "weight_filler": {"type": "xavier"}}
    return draft.add("InnerProduct", [x], (*rows, len(matrix)), [matrix], True, axis=unless(1, len(rows)), **settings)


@converts("Gemm")
def gemm(draft: Draft, node: Node) -> Top:
    x = moving.transpose(draft, node.x, [1, 0]) if node.get("transA") else node.x
    matrix, alpha, bias = node.constant(1, "weights"), node.get("alpha", 1), node.input(2)
    matrix = matrix if alpha == 1 else matrix * alpha
    y, beta = _dense(draft, x, matrix if node.get("transB") else matrix.T), node.get("beta", 1)
    if bias is None:
        return y
    if not isinstance(bias, Top) and bias.shape[:-1] in ((), (1,)):
        y.layer.weights.append(np.broadcast_to(bias.ravel() * beta, y.shape[1:]))
        del y.layer.settings["bias_term"]
        return y
    return add(draft, y, draft.affine(bias, beta) if isinstance(bias, Top) else bias * beta)


@converts("MatMul")
def matmul(draft: Draft, node: Node) -> Top:
    a, b = node.inputs
    require(not (isinstance(a, Top) and isinstance(b, Top)), "Caffe has no product of two computed matrices")
    x, matrix = (a, b) if isinstance(a, Top) else (b, a)
    require(matrix.ndim <= 2, f"Caffe multiplies by one matrix, not by a stack of the shape {matrix.shape}")
    if x is a:
        y = _dense(draft, x, np.atleast_2d(matrix.T))
        return y if matrix.ndim == 2 else moving.reshape(draft, y, x.shape[:-1])
    require(matrix.ndim == 2 <= x.ndim, "with constant values first, Caffe multiplies only matrices")
    return moving.mix(draft, x, x.ndim - 2, matrix)
