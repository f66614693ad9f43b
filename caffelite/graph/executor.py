"""Runs a wired net: eager layers one by one, and each run of planned layers between them as a segment."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from caffelite.blob import Blob
from caffelite.cpu import Arena
from caffelite.errors import CaffeError, place_error
from caffelite.graph.segment import Segment
from caffelite.graph.trace import ADD_TO_DIFFS, Sink
from caffelite.graph.wiring import Site, Wiring
from caffelite.layers.base import EagerLayer


class _EagerStage:
    def __init__(self, site: Site) -> None:
        assert isinstance(site.layer, EagerLayer)
        self.site, self.layer = site, site.layer
        self.start, self.end = site.index, site.index + 1

    def forward(self, start: int, end: int) -> None:
        try:
            self.layer.reshape(self.site.bottoms, self.site.tops)
            self.layer.forward(self.site.bottoms, self.site.tops)
        except CaffeError as error:
            place_error(error, self.site.place)
            raise

    def backward(self, start: int, end: int, sink: Sink) -> None:
        try:
            if self.site.needs_backward:
                self.layer.backward(self.site.tops, list(self.site.propagates), self.site.bottoms)
        except CaffeError as error:
            place_error(error, self.site.place)
            raise


class Executor:
    """Layer ranges are half open. Unless `observable`, only outputs, losses and watched blobs are sure to be right."""

    def __init__(self, wiring: Wiring, observable: bool, trains: bool) -> None:
        sites, arena = wiring.sites, Arena()
        self.losses = [
            (site, blob, weight) for site in sites for blob, weight in zip(site.tops, site.loss_weights) if weight
        ]
        last_reader = {blob: site.index for site in sites for blob in site.bottoms}
        always = {wiring.blobs[name] for name in wiring.outputs} | {blob for _, blob, _ in self.losses}
        self.stages: list[Segment | _EagerStage] = []
        working = [site for site in sites if site.message.type != "Input"]
        for eager, group in itertools.groupby(working, lambda site: isinstance(site.layer, EagerLayer)):
            members = list(group)
            if eager:
                self.stages += map(_EagerStage, members)
            else:
                start, end = members[0].index, members[-1].index + 1
                needed = {
                    blob
                    for site in members
                    for blob in site.tops
                    if blob in always or last_reader.get(blob, end) >= end
                }
                self.stages.append(Segment(sites, start, end, needed, arena, observable, trains))
        self.segments = [stage for stage in self.stages if isinstance(stage, Segment)]

    def watch(self, blobs: Iterable[Blob]) -> None:
        """Keep these blobs in every later pass, which is cheaper than deriving them afterwards."""
        wanted = set(blobs)
        for segment in self.segments:
            segment.needed |= wanted

    def forward(self, start: int, end: int) -> None:
        for stage in self.stages:
            if stage.start < end and start < stage.end:
                stage.forward(max(start, stage.start), min(end, stage.end))

    def loss(self, start: int, end: int) -> float:
        """The weighted sum of the losses that these layers computed last."""
        return float(
            sum(w * blob.values.read(blob.shape).sum() for site, blob, w in self.losses if start <= site.index < end)
        )

    def backward(self, start: int, end: int, sink: Sink = ADD_TO_DIFFS) -> None:
        for site, blob, weight in self.losses:
            memory = blob.gradient.memory
            if start <= site.index < end and memory is not None and memory.size < blob.count:  # it grew, and lost them
                blob.diff[...] = weight
        for stage in reversed(self.stages):
            if stage.start < end and start < stage.end:
                stage.backward(max(start, stage.start), min(end, stage.end), sink)
