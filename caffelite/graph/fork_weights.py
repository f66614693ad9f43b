"""Rearranges the blobs that some forks store for batch normalisation into those of the net's layers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from caffelite.formats.normalisations import scales_top_of
from caffelite.formats.weights import StoredLayer
from caffelite.graph.wiring import LayerInstance


def rearranged(instances: Sequence[LayerInstance], stored: Sequence[StoredLayer]) -> Iterator[StoredLayer]:
    layers = {instance.message.name: instance.layer for instance in instances if instance.layer.blobs}
    pairs = itertools.pairwise(instance.message for instance in instances)
    scales = {norm.name: scale.name for norm, scale in pairs if scales_top_of(scale, norm)}
    names = {each.name for each in stored if each.blobs}
    for each in stored:
        layer, blobs = layers.get(each.name), each.blobs
        if layer and layer.type == "BN":  # TSN's are (1, C)
            blobs = [replace(blob, values=blob.values.reshape(1, -1, 1, 1)) for blob in blobs]
        elif layer and layer.type == "BatchNorm" and len(blobs) > 3:
            if len(blobs) == 5 and blobs[4].values.size == 1 < blobs[2].values.size:  # DIGITS put scale and bias first
                blobs = [replace(blob, values=blob.values.ravel(), legacy=False) for blob in blobs[2:] + blobs[:2]]
            if len(layer.blobs) == 3 and scales.get(each.name, each.name) not in names:  # Intel merged the Scale
                yield StoredLayer(scales[each.name], blobs[3:])
                each, blobs = replace(each, slots=None), blobs[:3]
        yield replace(each, blobs=blobs)
