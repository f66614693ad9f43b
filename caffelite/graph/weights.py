"""Gives a net's layers the weights of a file or of another net, by name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from caffelite.blob import Blob
from caffelite.errors import CaffeError, require, suggestion
from caffelite.formats.blobs import blob_to_array
from caffelite.formats.weights import StoredBlob, StoredLayer
from caffelite.graph.fork_weights import rearranged
from caffelite.graph.wiring import LayerInstance
from caffelite.layers.fillers import Filler

_Source = TypeVar("_Source")


def pair_by_name(
    instances: Sequence[LayerInstance], sources: Iterable[tuple[str, _Source]]
) -> list[tuple[LayerInstance, _Source]]:
    """Layers with weights that have one name are matched in order."""
    waiting = defaultdict(list)
    for instance in reversed(instances):
        if instance.layer.blobs:
            waiting[instance.message.name].append(instance)
    return [(waiting[name].pop(), source) for name, source in sources if waiting[name]]


def _assignments(instance: LayerInstance, stored: StoredLayer, source: str) -> list[tuple[Blob, StoredBlob]]:
    blobs, slots = instance.layer.blobs, stored.slots or range(len(stored.blobs))
    owned = {slot for slot, parameter in enumerate(instance.parameters) if parameter.blob is blobs[slot]}
    fits = owned <= set(slots) <= set(range(len(blobs))) if stored.slots else len(slots) == len(blobs)
    hint = """. Two are SegNet's: pass fork="segnet" or --fork segnet""" * (
        instance.layer.type == "BN" and len(slots) == 2
    )
    require(fits, f"{instance.place} has {len(blobs)} blobs, but {source} has {len(slots)} for it{hint}")
    for slot, values in zip(slots, stored.blobs):
        require(
            values.fits(blobs[slot].shape),
            f"{instance.place}: blob {slot} has the shape {blobs[slot].shape}, but {values.values.shape} in {source}. "
            "To learn this layer afresh, rename it.",
        )
    return [(blobs[slot], values) for slot, values in zip(slots, stored.blobs)]


def load_weights(instances: Sequence[LayerInstance], stored: Sequence[StoredLayer], source: str) -> list[LayerInstance]:
    """Load all that matches or, on an error, nothing. Returns the layers that got weights, and may keep the arrays."""
    pairs = pair_by_name(instances, ((layer.name, layer) for layer in rearranged(instances, stored) if layer.blobs))
    wanted = [instance.message.name for instance in instances if instance.layer.blobs]
    if wanted and not pairs:
        offered = [layer.name for layer in stored if layer.blobs]
        raise CaffeError(
            f"{source} has weights for none of this net's layers. The net has {', '.join(wanted[:5])}; "
            f"the file has {', '.join(offered[:5]) or 'no weights'}."
        )
    for blob, values in [pair for instance, layer in pairs for pair in _assignments(instance, layer, source)]:
        array = values.values.reshape(blob.shape)
        if values.is_aligned:
            blob.values.adopt(array)
        else:
            blob.values.overwrite(blob.shape)[...] = array
        if values.diff is not None:
            blob.gradient.overwrite(blob.shape)[...] = values.diff.reshape(blob.shape)
    return [instance for instance, _ in pairs]


def inline_weights(instances: Sequence[LayerInstance]) -> list[StoredLayer]:
    """The blobs that stand in the prototxt itself."""
    return [
        StoredLayer(
            message.name, [StoredBlob(blob_to_array(blob), not blob.HasField("shape")) for blob in message.blobs]
        )
        for message in (instance.message for instance in instances)
        if message.blobs
    ]


def shared_blobs(
    instances: Sequence[LayerInstance], others: Sequence[LayerInstance]
) -> dict[LayerInstance, list[tuple[Blob, Blob]]]:
    """For each layer that has a namesake among `others`, its blobs paired with the namesake's."""
    pairs = pair_by_name(instances, ((other.message.name, other) for other in others if other.layer.blobs))
    for instance, other in pairs:
        own, theirs = ([blob.shape for blob in each.layer.blobs] for each in (instance, other))
        require(own == theirs, f"{instance.place} has blobs of shapes {own}, but in the other net it has {theirs}")
    return {instance: list(zip(instance.layer.blobs, other.layer.blobs)) for instance, other in pairs}


class Unloaded:
    """The layers that no weights file has covered. Their fillers tell whether anybody has assigned them since."""

    def __init__(self, instances: Sequence[LayerInstance]) -> None:
        self.fillers = {
            instance: [blob.values.provider for blob in instance.layer.blobs]
            for instance in instances
            if instance.layer.blobs
        }
        self.offered: set[str] = set()  # names in the files that matched no layer
        self.sources: list[str] = []  # the files that were loaded; "" for one that was expected and not given

    def cover(self, given: Iterable[LayerInstance]) -> None:
        """These layers have their weights, and so do those that share them."""
        covered = {parameter for instance in given for parameter in instance.parameters}
        self.fillers = {
            instance: own for instance, own in self.fillers.items() if not covered.issuperset(instance.parameters)
        }

    def note(self, loaded: Sequence[LayerInstance], stored: Sequence[StoredLayer], source: str) -> None:
        self.cover(loaded)
        self.offered |= {layer.name for layer in stored if layer.blobs} - {instance.message.name for instance in loaded}
        self.sources.append(source)

    def describe(self, instance: LayerInstance) -> str:
        if not any(self.sources):
            return f"{instance.place} has no weights, since no weights file was given."
        hint = suggestion(instance.message.name, self.offered)
        return f"{instance.place} has no weights in {' or '.join(self.sources)}.{hint}"

    def refuse_use(self, start: int, end: int) -> None:
        """Raise if one of these layers still has the values that it started with, and they were not spelled out."""
        for instance, fillers in list(self.fillers.items()):
            if start <= instance.index < end:
                if all(_is_as_filled(blob, filler) for blob, filler in zip(instance.layer.blobs, fillers)):
                    deliberate = isinstance(fillers[0], Filler) and fillers[0].is_deliberate
                    require(deliberate, f"{self.describe(instance)} Load or assign them before forward().")
                del self.fillers[instance]


def _is_as_filled(blob: Blob, filler: object) -> bool:
    if not isinstance(filler, Filler):
        return False
    if blob.values.provider is filler:
        return True
    first = np.empty(blob.shape, np.float32)
    filler(first)
    return np.array_equal(first, blob.values.read(blob.shape))
