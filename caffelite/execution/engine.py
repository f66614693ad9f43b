"""Runs a wired net: eager layers one by one, and each run of planned layers between them as one program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping

from caffelite.blob import Blob, SyncedArray
from caffelite.execution.context import Context, Timing
from caffelite.execution.stages import EagerStage, PlannedStage
from caffelite.execution.trace import ADD_TO_DIFFS, GradientUse
from caffelite.graph.wiring import Wiring
from caffelite.layers.base import EagerLayer


class Executor:
    """Layer ranges are half open. Unless `observable`, only outputs, losses and watched blobs are sure to be right."""

    def __init__(self, wiring: Wiring, observable: bool, trains: bool) -> None:
        self._context = context = Context(wiring, observable, trains)
        self.losses = [
            (instance, blob, weight)
            for instance in wiring.instances
            for blob, weight in zip(instance.tops, instance.loss_weights)
            if weight
        ]
        self.watch(blob for _, blob, _ in self.losses)
        self.stages: list[PlannedStage | EagerStage] = []
        working = [instance for instance in wiring.instances if instance.message.type != "Input"]
        for eager, group in itertools.groupby(working, lambda instance: isinstance(instance.layer, EagerLayer)):
            instances = list(group)
            if eager:
                self.stages += [EagerStage(context, instance) for instance in instances]
            else:
                self.stages.append(PlannedStage(context, instances[0].index, instances[-1].index + 1))

    def watch(self, blobs: Iterable[Blob]) -> None:
        """Keep these blobs in every later pass, which is cheaper than deriving them afterwards."""
        self._context.watched.update(blob.values for blob in blobs)

    def forward(self, start: int, end: int) -> None:
        for stage in self.stages:
            if stage.start < end and start < stage.end:
                stage.forward(max(start, stage.start), min(end, stage.end))

    def loss(self, start: int, end: int) -> float:
        """The weighted sum of the losses that these layers computed last."""
        return float(
            sum(
                w * blob.values.read(blob.shape).sum()
                for instance, blob, w in self.losses
                if start <= instance.index < end
            )
        )

    def backward(self, start: int, end: int, sink: GradientUse = ADD_TO_DIFFS) -> None:
        for instance, blob, weight in self.losses:
            if blob.gradient.memory is None and start <= instance.index < end:  # it grew, and lost its weights
                blob.diff[...] = weight
        for stage in reversed(self.stages):
            if stage.start < end and start < stage.end:
                stage.backward(max(start, stage.start), min(end, stage.end), sink)

    def profile(self, work: Callable[[], object]) -> list[Timing]:
        """Call `work`, such as a solver's step, and time each eager layer and fused group that this net runs in it."""
        timings = self._context.timings = []
        try:
            work()
        finally:
            self._context.timings = None
        return timings

    def move_parameters(self, moves: Mapping[SyncedArray, SyncedArray]) -> None:
        """From now on, find these parameters' values in other places."""
        planned = [stage for stage in self.stages if isinstance(stage, PlannedStage)]
        for stage in planned:
            for segment in stage.segments:
                segment.settle()
        for instance in self._context.instances:
            for blob in instance.layer.blobs:
                blob.values = moves.get(blob.values, blob.values)
        for stage in planned:
            stage.forget_plans()
