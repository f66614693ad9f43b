"""The two kinds of step in a pass: one eager layer, or a run of planned layers."""

from __future__ import annotations

import copy
import itertools
import time

from caffelite.backends.cpu import Parameters
from caffelite.blob import Blob, BlobVec, SyncedArray
from caffelite.errors import CaffeError, place_error
from caffelite.execution.context import Context, Timing
from caffelite.execution.segment import Segment
from caffelite.execution.trace import GradientUse
from caffelite.graph.wiring import LayerInstance
from caffelite.layers.base import EagerLayer

MOST_PARTS = 8


class EagerStage:
    def __init__(self, context: Context, instance: LayerInstance) -> None:
        assert isinstance(instance.layer, EagerLayer)
        self.context, self.instance, self.layer = context, instance, instance.layer
        self.start, self.end = instance.index, instance.index + 1
        # Backward must see the tops as forward left them, whatever in-place layers did to them later.
        self._overwritten = [
            top for top in instance.tops if instance.needs_backward and context.last_writer[top] > instance.index
        ]
        self._tops = instance.tops

    def forward(self, start: int, end: int) -> None:
        instance, began = self.instance, time.perf_counter()
        try:
            self.layer.reshape(instance.bottoms, instance.tops)
            self.layer.forward(instance.bottoms, instance.tops)
        except CaffeError as error:
            place_error(error, instance.place)
            raise
        if self._overwritten:
            self._tops = BlobVec(_with_own_values(top) if top in self._overwritten else top for top in instance.tops)
        self._note("forward", began)

    def backward(self, start: int, end: int, sink: GradientUse) -> None:
        instance, began = self.instance, time.perf_counter()
        if instance.needs_backward:
            bottoms = BlobVec(self._tops[instance.tops.index(b)] if b in instance.tops else b for b in instance.bottoms)
            try:
                self.layer.backward(self._tops, list(instance.propagates), bottoms)
            except CaffeError as error:
                place_error(error, instance.place)
                raise
            self._note("backward", began)

    def _note(self, direction: str, began: float) -> None:
        if self.context.timings is not None:
            self.context.timings.append(Timing(direction, (self.start,), time.perf_counter() - began))


def _with_own_values(blob: Blob) -> Blob:
    twin = copy.copy(blob)
    twin.values = SyncedArray()
    twin.data[...] = blob.values.read(blob.shape)
    return twin


class PlannedStage:
    """A forward pass over part of it is a segment of its own. Backward goes through those that ran each layer last."""

    def __init__(self, context: Context, start: int, end: int) -> None:
        self.context, self.start, self.end = context, start, end
        self._parameters = Parameters(keep_derived=not context.trains)
        self._whole = self._latest = Segment(context, start, end, self._parameters)
        self._ran_last = [self._whole] * (end - start)
        self._parts: dict[tuple[int, int], Segment] = {}

    def forward(self, start: int, end: int) -> None:
        segment = self._whole if start == self.start and end == self.end else self._part(start, end)
        if segment is not self._latest:
            layers = slice(start - self.start, end - self.start)
            for other in set(self._ran_last[layers]) - {segment}:
                if other.hooks:  # its dropout masks are about to be drawn anew
                    other.settle()
            self._ran_last[layers], self._latest = [segment] * (end - start), segment
        segment.forward()

    def _part(self, start: int, end: int) -> Segment:
        segment = self._ran_last[start - self.start]
        if (segment.start, segment.end) != (start, end):
            known = self._parts.pop((start, end), None)
            segment = known or Segment(self.context, start, end, self._parameters)
            self._parts[start, end] = segment
            if len(self._parts) > MOST_PARTS:
                del self._parts[next(iter(self._parts))]
        return segment

    def backward(self, start: int, end: int, sink: GradientUse) -> None:
        if self._latest is self._whole:
            self._whole.backward(start, end, sink)
            return
        for segment, layers in itertools.groupby(reversed(self._ran_last[start - self.start : end - self.start])):
            first = end - len(list(layers))
            segment.backward(first, end, sink)
            end = first

    @property
    def segments(self) -> set[Segment]:
        return {self._whole, *self._ran_last, *self._parts.values()}

    def forget_plans(self) -> None:
        self._parameters = Parameters(self._parameters.keep_derived)
        for segment in self.segments:
            segment.use(self._parameters)
