"""Drops the layers that nothing reads, merges arithmetic on constants, and leaves only the outputs unread."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from caffelite.blob import Array
from caffelite.onnx.importing.draft import AFFINE, Draft, Layer, Top, unless

PRODUCTS = ("Convolution", "Deconvolution", "InnerProduct")


def readers(layers: Iterable[Layer], outputs: Iterable[Top] = ()) -> Counter[Top]:
    return Counter([*(bottom for layer in layers for bottom in layer.bottoms), *outputs])


def _needed(layers: list[Layer], outputs: Iterable[Top]) -> list[Layer]:
    needed = {top.layer for top in outputs}
    for layer in reversed(layers):
        if layer in needed:
            needed.update(bottom.layer for bottom in layer.bottoms)
    return [layer for layer in layers if layer in needed or layer.type == "Input"]


def _with_axes(values: Array, count: int) -> Array:
    return values.reshape((1,) * (count - values.ndim) + values.shape)


def _absorbs(first: Layer, second: Layer) -> bool:
    """Try to make the first layer do the work of the second, its only reader, as well."""
    if first.type == AFFINE and second.type == "Power" and first.weights[0].size == 1 and not first.learns:
        scale, shift = (own.item() for own in first.weights)
        first.type, first.weights = "Power", []
        first.settings = {**second.settings, "scale": unless(1, scale), "shift": unless(0, shift)}
        return True
    if second.type != AFFINE:
        return False
    factor, shift = second.weights
    if first.type == AFFINE:
        if np.broadcast(factor, first.weights[0]).size > max(factor.size, first.weights[0].size):
            return False
        first.weights = [first.weights[0] * factor, first.weights[1] * factor + shift]
        first.learns |= second.learns
        return True
    if first.type in PRODUCTS and first.learns and len(first.weights) == 1 and (factor == 1).all():
        shift, outputs = _with_axes(shift, first.tops[0].ndim), first.settings["num_output"]
        if shift.size == shift.shape[first.settings.get("axis", 1)] == outputs:
            first.weights.append(shift.ravel())
            del first.settings["bias_term"]
            return True
    return False


def _does_nothing(layer: Layer) -> bool:
    if layer.type != AFFINE or layer.learns:
        return False
    factor, shift = layer.weights
    return not shift.any() and np.allclose(factor, 1, rtol=0, atol=3e-7)  # a factor times its rounded reciprocal


def _spell_out(layer: Layer) -> None:
    """Turn an affine layer into a Power, a Scale or a Bias."""
    top = layer.tops[0]
    factor, shift = (_with_axes(own, top.ndim) for own in layer.weights)
    varying = [axis for axis, size in enumerate(factor.shape) if size > 1]
    if not varying and not (layer.learns and top.ndim > 1 and top.shape[1] == 1):
        layer.type, layer.weights = "Power", []
        layer.settings = {"scale": unless(1, factor.item()), "shift": unless(0, shift.item())}
        return
    start, stop = (varying[0], varying[-1] + 1) if varying else (1, 2)
    factor, shift = (
        np.broadcast_to(own.reshape(own.shape[start:stop]), top.shape[start:stop]) for own in (factor, shift)
    )
    layer.settings = {"axis": unless(1, start), "num_axes": unless(1, stop - start)}
    if (factor == 1).all() and (shift.any() or not layer.learns):
        layer.type, layer.weights = "Bias", [shift]
    elif layer.learns or shift.any():
        layer.type, layer.weights, layer.settings["bias_term"] = "Scale", [factor, shift], True
    else:
        layer.type, layer.weights = "Scale", [factor]


def _merged(layers: list[Layer], outputs: Mapping[str, Top]) -> tuple[list[Layer], dict[str, Top]]:
    counts, kept = readers(layers, outputs.values()), []
    same: dict[Top, Top] = {}
    for layer in layers:
        layer.bottoms = [same.get(bottom, bottom) for bottom in layer.bottoms]
        x = layer.bottoms[0] if layer.bottoms else None
        if x and (_does_nothing(layer) or (counts[x] == 1 and _absorbs(x.layer, layer))):
            same[layer.tops[0]] = x
            counts[x] += counts[layer.tops[0]] - 1
        else:
            kept.append(layer)
    return kept, {name: same.get(top, top) for name, top in outputs.items()}


def tidied(
    layers: list[Layer], inputs: Mapping[str, Top], outputs: Mapping[str, Top]
) -> tuple[list[Layer], dict[str, Top]]:
    layers, results = _merged(_needed(layers, outputs.values()), outputs)
    layers, results = _merged(layers, results)  # what was merged may now do nothing
    for layer in layers:
        if layer.type == AFFINE:
            _spell_out(layer)
    ending, counts = Draft(False, False, layers), readers(layers, results.values())
    for name, top in results.items():  # in Caffe, an output is a blob that no layer reads
        if name not in inputs and (counts[top] > 1 or top.layer.type == "Input"):
            results[name] = ending.add("Split", [top])
    counts = readers(layers, results.values())
    if unread := [top for layer in layers for top in layer.tops if not counts[top]]:
        ending.add_many("Silence", unread, [])
    return layers, results
