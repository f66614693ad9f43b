"""Fits the blobs that some forks store for batch normalisation to the net's layers."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from caffelite.formats.normalisations import scales_top_of
from caffelite.formats.prototxt import NetFile
from caffelite.formats.text import PathLike
from caffelite.formats.weights import StoredLayer, read_weights
from caffelite.graph.wiring import LayerInstance


def with_stored_meanings(file: NetFile, weights: PathLike | bytes) -> NetFile:
    """The net, in which each BN that has no settings and two stored blobs is marked as SegNet's."""
    bare = [
        index
        for index, layer in enumerate(file.message.layer)
        if layer.type == "BN" and not (layer.fork or layer.bn_param.ListFields())
    ]
    if not bare:
        return file
    if isinstance(weights, bytes) and os.path.isfile(weights):
        weights = os.fsdecode(weights)
    counts, marked = {each.name: len(each.blobs) for each in read_weights(weights)}, copy.deepcopy(file)
    for layer in (marked.message.layer[index] for index in bare):
        if counts.get(layer.name) == 2:
            layer.fork = "segnet"
    return marked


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
