"""Runs a range of planned layers as one program, and keeps the blobs that users see in step with it.

A pass keeps as little as it can. Once something that it dropped has been asked for, later passes keep more.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from caffelite.blob import Blob, Shape, SyncedArray, now
from caffelite.errors import CaffeError, require
from caffelite.execution.context import Context, Timing
from caffelite.execution.last_pass import Fetch, LastPass, Outcome
from caffelite.execution.passes import Pass, Passes
from caffelite.execution.plan_cache import PlanCache
from caffelite.execution.trace import GradientUse
from caffelite.ir import Buffer, Tensor
from caffelite.ir.backend import Backend
from caffelite.layers.planned import PlannedLayer


class RangeRunner:
    """Forward always runs all of its layers, from `start` up to `end`. Backward may run any part of them."""

    def __init__(self, context: Context, start: int, end: int) -> None:
        self._context, self.start, self.end = context, start, end
        instances = [each for each in context.instances[start:end] if isinstance(each.layer, PlannedLayer)]
        layers = [each.layer for each in instances if isinstance(each.layer, PlannedLayer)]
        self.hooks = [x.before_forward for x in layers if x.needs_before_forward]
        self._keeps_saved = context.trains or not all(layer.repeatable for layer in layers)
        self._keeps_named = context.observable and self._keeps_saved
        is_read_first: dict[Blob, bool] = {}
        for instance in instances:
            for blob in (*instance.bottoms, *instance.tops):
                is_read_first.setdefault(blob, blob in instance.bottoms)
        self._inputs = [blob for blob, is_read in is_read_first.items() if is_read]
        self._weighted = [instance for instance in instances if instance.layer.blobs]
        self._blob_lists = [instance.layer.blobs for instance in self._weighted]
        # A replacement in another range may end all plans, which must not happen between this one's two passes.
        others = context.instances[:start] + context.instances[end:]
        self._follows_others = any(x.needs_backward for x in instances) and any(x.layer.blobs for x in others)
        self._weights: list[SyncedArray] = []
        self._weight_versions: list[int] | None = None
        self._weights_time = 0  # when they last changed
        self.last = LastPass(context.turns, context.observable, self._keep_more)
        self._backend: Backend | None = None  # that the plans are for
        self._passes: Passes | None = None  # of the last forward pass
        self._results: list[tuple[Blob, Shape, Fetch]] = []
        self._borrowers: list[tuple[Blob, Shape]] = []  # tops that show their bottom's values
        self._is_materialised = False
        self.ran: dict[str, Pass] = {}  # the last in each direction

    def forward(self) -> None:
        if self._follows_others:
            self._context.buffers.follow_replacements()
        self._follow_weights()
        passes, work = self._prepare(self._keeps_saved)
        for blob, tensor in passes.trace.forward.sources.items():
            _import(blob.values, tensor, passes, self.last)
        for hook in self.hooks:
            hook()
        self.last.note(passes.programs, work.keep, self._weights)
        try:
            self._run(work, "forward")
        finally:  # also after a failed check, no blob may go on pointing to a tensor of another size
            for blob, shape, fetch in self._results:
                if blob.values.provider is not fetch or blob.shape != shape:  # otherwise nobody has looked since
                    blob.resize(shape)
                    blob.values.defer(fetch, shape)
            for blob, shape in self._borrowers:
                blob.resize(shape)
            self.last.time = now()
        if not (self._keeps_named or self._context.trains):
            self.last.watch_weights()

    def _prepare(self, keeps_saved: bool) -> tuple[Passes, Pass]:
        """Find the forward pass for the inputs' shapes, and get ready for that size."""
        passes, binding = self._cache.find()
        work, is_resized = passes.forward(self._keeps_named, keeps_saved), binding is not self.last.binding
        for blob in self._inputs if is_resized else ():
            blob.values.read(blob.shape)  # where a layer works in place, the values may lie in a tensor of the old size
        work.program.resize(binding)
        if is_resized:
            passes.imported.clear()
            self.last.resize(passes.programs.backend, binding)
            self._results, self._borrowers = passes.results(binding)
        self._passes, self._is_materialised = passes, False
        return passes, work

    def backward(self, start: int, end: int, use: GradientUse) -> None:
        context = self._context
        if not self._keeps_saved and context.observable:
            self.last.settle()
        self._follow_weights()
        passes = self._passes or self._without_forward()
        binding = self.last.binding
        require(passes.tape.bind(binding), "the last forward pass failed; run forward() first")
        self._keeps_saved = True
        if passes.goes_backward and not passes.trace.saved <= self.last.kept:
            self.last.extend(passes.wanted(False, True), "what backward() needs")
        edits = dict(self._edits(passes)) if context.observable else {}
        if edits and not passes.trace.recomputation.involved.isdisjoint(tensor.buffer for tensor in edits):
            self._materialise(passes)
        work = passes.backward(start, end, use, recomputes=not self._is_materialised)
        work.program.resize(binding)
        self._import_edits(passes, {x: array for x, array in edits.items() if x.buffer in work.program.inputs})
        if is_resized := work.outcome.binding is not binding:
            work.outcome.resize(passes.programs.backend, binding)
        for blob, tensor in work.sources:
            if blob.shape != (shape := work.outcome.resolved(tensor).shape) and context.last_writer[blob] < end:
                raise CaffeError(f"a blob was reshaped from {shape} to {blob.shape}; run forward() first")
            _import(blob.gradient, tensor, passes, work.outcome)
        for blobs, slot in work.parameter_diffs:
            blobs[slot].gradient.touch()
            context.buffers.sync(blobs[slot].gradient, blobs[slot].shape)
        self._run(work, "backward")
        for blob, fetch in work.results:
            if is_resized or blob.gradient.provider is not fetch:
                blob.gradient.defer(fetch, work.outcome.resolved(fetch.tensor).shape)
        for blob in work.dropped:
            blob.gradient.drop(blob.shape)

    def _without_forward(self) -> Passes:
        """As in Caffe, a backward pass may come first, and then reads what the blobs hold."""
        require(not self.last.time, "the parameters or the precision were replaced; run forward() first")
        passes, work = self._prepare(keeps_saved=True)
        self.last.kept, self._keeps_saved = work.keep, True
        return passes

    def _keep_more(self) -> frozenset[Buffer]:
        """From now on keep every blob, and in an observable net what backward needs. Returns those buffers."""
        self._keeps_named, self._keeps_saved = True, self._keeps_saved or self._context.observable
        if self._passes is None or not self._passes.tape.bind(self.last.binding):
            return self.last.kept
        return self._passes.wanted(True, self._keeps_saved)

    def _follow_weights(self) -> None:
        buffers = self._context.buffers
        versions = [blob.values.poll() for blobs in self._blob_lists for blob in blobs]
        if versions == self._weight_versions and self._backend is buffers.backend:
            return
        weights = [blob.values for blobs in self._blob_lists for blob in blobs]
        if weights != self._weights:
            buffers.follow_replacements()
            self._weights = weights
        if self._backend is not buffers.backend:
            self._backend, self._passes = buffers.backend, None
            self._cache = PlanCache(self._context, self.start, self.end, self._inputs, self.last)
        for instance in self._weighted:
            for blob, shape in zip(instance.layer.blobs, instance.shapes):
                if blob.shape != shape:
                    problem = f"a parameter was reshaped to {blob.shape}, but the layer needs {shape}"
                    require(blob.count == math.prod(shape), f"{instance.place}: {problem}")
                    blob.reshape(shape)
                buffers.sync(blob.values, shape)
                if blob.values.was_held and self._context.observable:  # a view can change it with no chance to settle
                    self._keeps_named = self._keeps_saved = True
        self._weight_versions, self._weights_time = versions, now()

    def _edits(self, passes: Passes) -> Iterator[tuple[Tensor, SyncedArray]]:
        """The blobs that may have changed since the forward pass. As in Caffe, backward reads what they hold."""
        for blob, tensor in passes.trace.values.items():
            if (
                blob.values.poll() > self.last.time
                and not tensor.buffer.external
                and blob.shape == self.last.resolved(tensor).shape
                and self._context.last_writer[blob] < self.end
            ):
                yield tensor, blob.values

    def _materialise(self, passes: Passes) -> None:
        """An edit must reach only the edited tensor, and not those that would be computed again from it."""
        if not self._is_materialised:
            passes.materialising.resize(self.last.binding)
            passes.materialising.run()
            self._is_materialised = True

    def _import_edits(self, passes: Passes, edits: dict[Tensor, SyncedArray]) -> None:
        if not edits:
            return
        buffers = {tensor.buffer for tensor in edits}
        for blob, tensor in passes.trace.values.items():  # other blobs that lie in those buffers keep their own values
            if tensor.buffer in buffers:
                blob.values.read(blob.shape)
        for tensor in passes.trace.forward.sources.values():
            passes.imported.pop(tensor, None)
        for tensor, array in sorted(edits.items(), key=lambda edit: edit[1].version):
            self.last.copy_in(tensor, array)

    def _run(self, work: Pass, direction: str) -> None:
        if work.weights_time != self._weights_time:
            work.program.refresh()
            work.weights_time = self._weights_time
        self.ran[direction], timings = work, self._context.timings
        if timings is None:
            work.program.run()
        else:
            timings += [Timing(direction, tuple(layers), seconds) for layers, seconds in work.program.run_timed()]

    def blob_buffers(self) -> dict[Blob, Buffer]:
        return {blob: tensor.buffer for blob, tensor in self._passes.trace.values.items()} if self._passes else {}


def _import(array: SyncedArray, tensor: Tensor, passes: Passes, outcome: Outcome) -> None:
    """Copy a blob's values or diff to the tensor that a pass starts from, unless it has them."""
    version, provider = array.poll(), array.provider
    if version != passes.imported.get(tensor) and not (isinstance(provider, Fetch) and provider.tensor is tensor):
        outcome.copy_in(tensor, array)
        passes.imported[tensor] = version
