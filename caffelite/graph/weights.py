"""Gives a net's layers the weights of a file or of another net, by name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from caffelite.blob import Blob
from caffelite.errors import CaffeError, require, suggestion
from caffelite.fillers import Filler
from caffelite.formats.weights import StoredBlob, StoredLayer
from caffelite.graph.wiring import Site

_Source = TypeVar("_Source")


def pair_by_name(sites: Sequence[Site], sources: Iterable[tuple[str, _Source]]) -> list[tuple[Site, _Source]]:
    """Layers with weights that have one name are matched in order."""
    waiting = defaultdict(list)
    for site in reversed(sites):
        if site.layer.blobs:
            waiting[site.message.name].append(site)
    return [(waiting[name].pop(), source) for name, source in sources if waiting[name]]


def _assignments(site: Site, stored: StoredLayer, source: str) -> list[tuple[Blob, StoredBlob]]:
    blobs, slots = site.layer.blobs, stored.slots or range(len(stored.blobs))
    owned = {slot for slot, parameter in enumerate(site.parameters) if parameter.blob is blobs[slot]}
    fits = owned <= set(slots) <= set(range(len(blobs))) if stored.slots else len(slots) == len(blobs)
    require(fits, f"{site.place} has {len(blobs)} blobs, but {source} has {len(slots)} for it")
    for slot, values in zip(slots, stored.blobs):
        require(
            values.fits(blobs[slot].shape),
            f"{site.place}: blob {slot} has the shape {blobs[slot].shape}, but {values.values.shape} in {source}. "
            "To learn this layer afresh, rename it.",
        )
    return [(blobs[slot], values) for slot, values in zip(slots, stored.blobs)]


def load_weights(sites: Sequence[Site], stored: Sequence[StoredLayer], source: str) -> list[Site]:
    """Load all that matches or, on an error, nothing. Returns the layers that got weights, and may keep the arrays."""
    pairs = pair_by_name(sites, ((layer.name, layer) for layer in stored if layer.blobs))
    wanted = [site.message.name for site in sites if site.layer.blobs]
    if wanted and not pairs:
        offered = [layer.name for layer in stored if layer.blobs]
        raise CaffeError(
            f"{source} has weights for none of this net's layers. The net has {', '.join(wanted[:5])}; "
            f"the file has {', '.join(offered[:5]) or 'no weights'}."
        )
    for blob, values in [pair for site, layer in pairs for pair in _assignments(site, layer, source)]:
        blob.values.assign(values.values.reshape(blob.shape), values.is_aligned)
    return [site for site, _ in pairs]


class Unloaded:
    """The layers that no weights file has covered. Their fillers tell whether anybody has assigned them since."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.fillers = {site: [blob.values.pending for blob in site.layer.blobs] for site in sites if site.layer.blobs}
        self.offered: set[str] = set()  # names in the files that matched no layer
        self.sources: list[str] = []

    def note(self, loaded: Iterable[Site], stored: Sequence[StoredLayer], source: str) -> None:
        loaded = set(loaded)
        covered = {parameter for site in loaded for parameter in site.parameters}
        self.fillers = {site: own for site, own in self.fillers.items() if not covered.issuperset(site.parameters)}
        self.offered |= {layer.name for layer in stored if layer.blobs} - {site.message.name for site in loaded}
        self.sources.append(source)

    def describe(self, site: Site) -> str:
        return (
            f"{site.place} has no weights in {' or '.join(self.sources)}.{suggestion(site.message.name, self.offered)}"
        )

    def refuse_use(self, start: int, end: int) -> None:
        """Raise if one of these layers still has the values that it started with, and they were not spelled out."""
        for site, fillers in list(self.fillers.items()):
            if start <= site.index < end:
                if all(_is_as_filled(blob, filler) for blob, filler in zip(site.layer.blobs, fillers)):
                    deliberate = isinstance(fillers[0], Filler) and fillers[0].is_deliberate
                    require(deliberate, f"{self.describe(site)} Load or assign them before forward().")
                del self.fillers[site]


def _is_as_filled(blob: Blob, filler: object) -> bool:
    if not isinstance(filler, Filler):
        return False
    if blob.values.pending is filler:
        return True
    first = np.empty(blob.shape, np.float32)
    filler(first)
    return np.array_equal(first, blob.values.read(blob.shape))
