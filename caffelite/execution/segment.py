"""Runs consecutive planned layers as one program, and keeps the blobs that users see in step with it.

A pass keeps as little as it can. A blob that it dropped is derived on demand by running the pass again, from its
own copy of the input, and from then on the segment keeps more. A change to a parameter first settles what needs it.
"""

from __future__ import annotations

import math
from weakref import WeakSet

from caffelite.backends.cpu import Parameters, Tensor, copy_in
from caffelite.blob import Blob, Shape, SyncedArray, now
from caffelite.errors import CaffeError, require
from caffelite.execution.context import Context, Timing
from caffelite.execution.passes import Fetch, Pass, backward_pass, forward_pass
from caffelite.execution.trace import GradientUse, Trace
from caffelite.layers.planned import PlannedLayer

FLOATS_PER_OP = 1000  # about what its Python objects take
MOST_IDLE_FLOATS = 1 << 24  # that the traces of other input sizes may hold


class Segment:
    """Forward always runs all of its layers, from `start` up to `end`. Backward may run any part of them."""

    def __init__(self, context: Context, start: int, end: int, parameters: Parameters) -> None:
        self.context, self.start, self.end = context, start, end
        instances = [instance for instance in context.instances[start:end] if isinstance(instance.layer, PlannedLayer)]
        layers = [instance.layer for instance in instances if isinstance(instance.layer, PlannedLayer)]
        self.hooks = [x.before_forward for x in layers if type(x).before_forward is not PlannedLayer.before_forward]
        self._keeps_saved = context.trains or not all(layer.repeatable for layer in layers)
        self._keeps_named = context.observable and self._keeps_saved
        self._weights = [
            (blob, p, instance.place)
            for instance in instances
            for blob, p in zip(instance.layer.blobs, instance.shapes)
        ]
        first_use: dict[Blob, bool] = {}  # whether it is a read
        for instance in instances:
            for blob in (*instance.bottoms, *instance.tops):
                first_use.setdefault(blob, blob in instance.bottoms)
        self._inputs = [blob for blob, is_read in first_use.items() if is_read]
        self._forward_time = 0
        self.use(parameters)

    def use(self, parameters: Parameters) -> None:
        """Forget every plan, as is needed when parameters have moved to other memory."""
        self._parameters = parameters
        self._traces: dict[tuple[Shape, ...], Trace] = {}  # the last used comes last
        self._trace: Trace | None = None  # of the last forward pass
        self._unsettled = False
        self._mirrors, self._weights_version = [blob.values for blob, _, _ in self._weights], -1
        for mirror in self._mirrors if self.context.observable else ():
            if mirror.dependents is None:
                mirror.dependents = WeakSet()
            mirror.dependents.add(self)

    def forward(self) -> None:
        self._poll_weights()
        trace = self._current_trace()
        work = self._forward_pass(trace)
        for blob, tensor in work.sources:
            _import(blob.values, tensor, trace.imported)
        self._unsettled = False
        for hook in self.hooks:
            hook()
        self._run(work, "forward")
        self._trace, self._unsettled = trace, work.drops
        for blob, shape, fetch in work.results:
            if blob.values.pending is not fetch or blob.shape != shape:  # otherwise nobody looked since the last pass
                blob.resize(shape)
                blob.values.defer(fetch, shape)
        for blob, shape in work.borrowers:
            blob.resize(shape)
        self._forward_time = now()

    def backward(self, start: int, end: int, sink: GradientUse) -> None:
        self._keep_more(saved=True)
        self._poll_weights()
        trace = self._trace or self._current_trace()
        work = trace.passes.get((start, end, sink))
        if work is None:
            work = trace.passes[start, end, sink] = backward_pass(self.context, trace, start, end, sink)
        if self.context.observable:
            self._import_edits(trace, work)
        for blob, tensor in work.sources:
            if blob.shape != tensor.shape and self.context.last_writer[blob] < end:  # or an in-place layer did it
                raise CaffeError(f"a blob was reshaped from {tensor.shape} to {blob.shape}; run forward() first")
            _import(blob.gradient, tensor, trace.imported)
        for mirror, shape in work.parameter_diffs:
            mirror.write(shape)
        self._run(work, "backward")
        for blob, shape, fetch in work.results:
            if blob.gradient.pending is not fetch:
                blob.gradient.defer(fetch, shape)

    def settle(self) -> None:
        """Compute what the last pass left to be derived, before something that it came from changes."""
        if self._unsettled:
            self._keep_more(named=True, saved=True)

    def _derive(self) -> None:
        self._keep_more(named=True)

    def _keep_more(self, named: bool = False, saved: bool = False) -> None:
        """Keep the named blobs, or what backward needs, from now on; and make up for a last pass that did not."""
        named, saved = named or self.context.observable, saved or self.context.observable
        if (named and not self._keeps_named) or (saved and not self._keeps_saved):
            self._keeps_named, self._keeps_saved = self._keeps_named or named, self._keeps_saved or saved
            if self._trace is not None:
                self._run(self._forward_pass(self._trace), "forward")
            self._unsettled = False

    def _poll_weights(self) -> None:
        version = sum(map(SyncedArray.poll, self._mirrors))  # it grows whenever any of them may have changed
        if version != self._weights_version:
            self._check_weights()
            self._weights_version = version

    def _check_weights(self) -> None:
        buffers, moved = self._parameters.buffers, False
        for blob, shape, place in self._weights:
            if blob.shape != shape:
                fits = blob.count == math.prod(shape)
                require(fits, f"{place}: a parameter was reshaped to {blob.shape}, but the layer needs {shape}")
                blob.reshape(shape)
            if blob.values.was_held and self.context.observable:  # a view can change it with no chance to settle
                self._keeps_named = self._keeps_saved = True
            if blob.values.pending is not None and blob.values in buffers:
                blob.values.read(shape)
            for mirror in (blob.values, blob.gradient):
                moved = moved or (mirror in buffers and buffers[mirror].memory is not mirror.memory)
        if moved:
            self.use(Parameters(self._parameters.keep_derived))

    def _current_trace(self) -> Trace:
        """The trace for the inputs' present shapes."""
        shapes = tuple([blob.shape for blob in self._inputs])
        trace = self._traces.get(shapes)
        if trace is None:
            self._drop_old_traces()
            trace = Trace(
                self.context.instances, self.start, self.end, dict(zip(self._inputs, shapes)), self._parameters
            )
        if trace is not self._trace:
            self._traces.pop(shapes, None)
            self._traces[shapes] = trace
        return trace

    def _drop_old_traces(self) -> None:
        idle = 0
        for shapes, trace in reversed(list(self._traces.items())):
            idle += FLOATS_PER_OP * (len(trace.forward.ops) + 50)
            for work in trace.passes.values():
                idle += work.program.own_floats
            if idle > MOST_IDLE_FLOATS:
                del self._traces[shapes]

    def _forward_pass(self, trace: Trace) -> Pass:
        key = (self._keeps_named, self._keeps_saved, len(self.context.watched))
        work: Pass | None = trace.passes.get(key)
        if work is None:
            work = trace.passes[key] = forward_pass(self.context, trace, *key[:2], self._derive)
        return work

    def _import_edits(self, trace: Trace, work: Pass) -> None:
        """Backward reads what was written to the blobs since the forward pass, as in Caffe."""
        edits = {
            tensor: blob.values
            for blob, tensor in trace.values.items()
            if blob.values.poll() > self._forward_time
            and tensor.buffer in work.program.inputs
            and not (tensor.buffer.refresh or tensor.buffer.external)
            and tensor.shape == blob.shape
            and self.context.last_writer[blob] < self.end
        }
        if not edits:
            return
        buffers = {tensor.buffer for tensor in edits}
        for blob, tensor in trace.values.items():  # other blobs that lie in those buffers keep their own values
            if tensor.buffer in buffers:
                blob.values.read(blob.shape)
        for tensor in trace.forward.sources.values():
            trace.imported.pop(tensor, None)
        for tensor, mirror in sorted(edits.items(), key=lambda edit: edit[1].version):
            copy_in(tensor, mirror.read(tensor.shape))

    def _run(self, work: Pass, direction: str) -> None:
        if work.weights_version != self._weights_version:
            work.program.refresh()
            work.weights_version = self._weights_version
        timings = self.context.timings
        if timings is None:
            work.program.run()
        else:
            timings += [Timing(direction, tuple(layers), seconds) for layers, seconds in work.program.run_timed()]


def _import(mirror: SyncedArray, tensor: Tensor, imported: dict[Tensor, int]) -> None:
    """Copy a blob's values to the tensor that a pass starts from, unless it has them."""
    version, pending = mirror.poll(), mirror.pending
    if version != imported.get(tensor) and not (isinstance(pending, Fetch) and pending.tensor is tensor):
        copy_in(tensor, mirror.read(tensor.shape))
        imported[tensor] = version
