"""The converter of Resize. Along each axis it is a matrix, and for whole factors often a Deconvolution."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.onnx.importing import moving
from caffelite.onnx.importing.arithmetic import divide
from caffelite.onnx.importing.draft import Draft, Top, as_role
from caffelite.onnx.importing.nodes import Node, converts

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def _alignment(node: Node) -> str:
    return node.get("coordinate_transformation_mode", "half_pixel" if node.opset > 10 else "asymmetric")


def _places(alignment: str, length: int, count: int, scale: float) -> Array:
    """Where each output lies in the input. In float32, as in the runtimes, since a nearest pixel may hang on that."""
    steps, factor = np.arange(count, dtype=np.float32), np.float32(scale)
    centred = (steps + 0.5) / factor - 0.5
    places = {
        "asymmetric": steps / factor,
        "align_corners": steps * (length - 1) / max(count - 1, 1),
        "half_pixel": centred,
        "pytorch_half_pixel": centred * (count > 1),
        "half_pixel_symmetric": centred + length / 2 * (1 - count / (scale * length)),
        "tf_half_pixel_for_nn": (steps + 0.5) / factor,
    }
    require(alignment in places, f"Caffe cannot resize with the coordinates {alignment}")
    return places[alignment]


def _matrix(node: Node, length: int, count: int, scale: float) -> Array:
    """[outputs, inputs]"""
    places, mode = _places(_alignment(node), length, count, scale), node.get("mode", "nearest")
    if mode == "nearest":
        usual = "round_prefer_floor" if node.opset > 10 else "floor" if scale >= 1 else "ceil"
        return 1.0 * (
            ROUNDINGS[node.get("nearest_mode", usual)](places).clip(0, length - 1)[:, None] == np.arange(length)
        )
    width = max(1 / scale, 1) if node.get("antialias") else 1
    taps = np.arange(-int(2 * width) - 2, length + int(2 * width) + 2)
    gap = np.abs(taps - places[:, None].astype(float)) / width
    if mode == "cubic":
        a = node.get("cubic_coeff_a", -0.75)
        weights = np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2 * (gap < 2))
    else:
        weights = np.maximum(1 - gap, 0)
    if node.get("exclude_outside"):
        weights *= (taps >= 0) & (taps < length)
    return weights / weights.sum(1, keepdims=True) @ (taps.clip(0, length - 1)[:, None] == np.arange(length))


def _deconvolved(draft: Draft, x: Top, matrices: list[Array]) -> Top | None:
    """The image enlarged by a filter that repeats pixels or blends them, if one gives these matrices."""
    factors, size = [max(len(own) // own.shape[1], 1) for own in matrices], [len(own) for own in matrices]
    if any(count != length * factor for count, length, factor in zip(size, x.shape[2:], factors)):
        return None
    blending = [1 - np.abs(np.arange(n := 2 * own - own % 2) - (n - 1) / 2) / own for own in factors]
    for filters in (list(map(np.ones, factors)), blending):
        pads, sums = [(len(taps) - factor) // 2 for taps, factor in zip(filters, factors)], []
        for matrix, taps, factor, pad in zip(matrices, filters, factors, pads):
            places = np.arange(len(matrix))[:, None] + pad - factor * np.arange(matrix.shape[1])
            spread = np.interp(places, np.arange(len(taps)), taps, 0, 0)
            sums.append(spread.sum(1))  # below 1 at the edges, where a neighbour is missing
            if not np.allclose(spread / sums[-1][:, None], matrix, rtol=0, atol=2e-5):
                break
        else:
            if draft.prefers_forks and not any(pads) and factors[0] == factors[1]:
                return draft.add("Upsample", [x], (*x.shape[:2], *size), upsample_param={"scale": factors[0]})
            taps, window = np.outer(*filters), {"stride": factors, "pad": pads}
            y = moving.filter_each_channel(draft, "Deconvolution", x, taps, size, **window)
            if not (draft.has_open_size and any(pads)):
                return draft.affine(y, 1 / np.outer(*sums))
            ones = draft.affine(x, 0, 1)
            return divide(draft, y, moving.filter_each_channel(draft, "Deconvolution", ones, taps, size, **window))
    return None


@converts("Resize", "Upsample")
def resize(draft: Draft, node: Node) -> Top:
    x, sizes, shape = node.x, node.get("sizes", slot=3), list(node.x.shape)
    require(node.get("keep_aspect_ratio_policy", "stretch") == "stretch", "only the policy stretch is supported")
    axes, matrices = [axis % x.ndim for axis in node.get("axes", range(x.ndim))], {}
    scales = node.get("scales", slot=2 if node.opset > 10 else 1) or [n / shape[axis] for axis, n in zip(axes, sizes)]
    for axis, scale in zip(axes, scales):
        shape[axis] = sizes[axes.index(axis)] if sizes else int(np.float32(scale) * np.float32(shape[axis]))
        if scale != 1:
            matrices[axis] = _matrix(node, x.shape[axis], shape[axis], scale)
    if x.ndim == 4 and matrices and matrices.keys() <= {2, 3}:
        if x.shape[2:] == (1, 1):
            return moving.expand(draft, x, tuple(shape))
        if draft.prefers_forks and (node.get("mode"), _alignment(node)) == ("linear", "align_corners"):
            return draft.add("Interp", [x], shape, height=shape[2], width=shape[3])
        if y := _deconvolved(draft, x, [matrices.get(axis, np.eye(shape[axis])) for axis in (2, 3)]):
            return y
    for axis, matrix in matrices.items():
        x = as_role("resize", moving.mix(draft, x, axis, matrix))
    return x
