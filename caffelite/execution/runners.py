"""What a pass goes through in turn: a runner for each eager layer, and one for the planned layers between them."""

from __future__ import annotations

import copy
import itertools
import time

from caffelite.blob import Blob, BlobVec, SyncedArray
from caffelite.errors import CaffeError, place_error
from caffelite.execution.context import Context, Timing
from caffelite.execution.range_runner import RangeRunner
from caffelite.execution.trace import GradientUse
from caffelite.graph.wiring import LayerInstance
from caffelite.layers.base import EagerLayer

MOST_PARTS = 8


class EagerRunner:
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

    def backward(self, start: int, end: int, use: GradientUse) -> None:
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


class PlannedRunner:
    """A forward pass over part of it has a runner of its own. Backward goes through those that ran each layer last."""

    def __init__(self, context: Context, start: int, end: int) -> None:
        self.context, self.start, self.end = context, start, end
        self._whole = self._latest = RangeRunner(context, start, end)
        self._ran_last = [self._whole] * (end - start)
        self._parts: dict[tuple[int, int], RangeRunner] = {}

    def forward(self, start: int, end: int) -> None:
        runner = self._whole if start == self.start and end == self.end else self._part(start, end)
        if runner is not self._latest:
            layers = slice(start - self.start, end - self.start)
            for other in set(self._ran_last[layers]) - {runner}:
                if other.hooks and self.context.observable:  # its dropout masks are about to be drawn anew
                    other.last.settle()
            self._ran_last[layers], self._latest = [runner] * (end - start), runner
        runner.forward()

    def _part(self, start: int, end: int) -> RangeRunner:
        runner = self._ran_last[start - self.start]
        if (runner.start, runner.end) != (start, end):
            known = self._parts.pop((start, end), None)
            runner = self._parts[start, end] = known or RangeRunner(self.context, start, end)
            if len(self._parts) > MOST_PARTS:
                del self._parts[next(iter(self._parts))]
        return runner

    def backward(self, start: int, end: int, use: GradientUse) -> None:
        if self._latest is self._whole:
            self._whole.backward(start, end, use)
            return
        for runner, layers in itertools.groupby(reversed(self._ran_last[start - self.start : end - self.start])):
            first = end - len(list(layers))
            runner.backward(first, end, use)
            end = first

    @property
    def ran_last(self) -> list[RangeRunner]:
        return list(dict.fromkeys(self._ran_last))
