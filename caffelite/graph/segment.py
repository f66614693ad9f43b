"""Runs consecutive planned layers as one program, and keeps the blobs that users see in step with it.

A pass keeps as little as it can. A blob that it dropped is derived on demand by running the pass again, from its
own copy of the input, and from then on the segment keeps more. A change to a parameter first settles what needs it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from weakref import WeakSet

from caffelite.blob import Array, Blob, Mirror, Shape, now
from caffelite.cpu import Arena, Buffer, Parameters, Program, Tensor, copy_in, copy_out, live_ops
from caffelite.errors import CaffeError
from caffelite.graph.trace import ADD_TO_DIFFS, Sink, Span, Trace
from caffelite.graph.wiring import Site
from caffelite.layers.planned import PlannedLayer

MOST_TRACES = 32
MOST_IDLE_FLOATS = 1 << 24  # that the traces of other input sizes may hold


class _Fetch:
    """Copies a tensor into a blob's array. One that the pass dropped is first derived again."""

    __slots__ = ("segment", "tensor")

    def __init__(self, tensor: Tensor, segment: Segment | None) -> None:
        self.tensor, self.segment = tensor, segment

    def __call__(self, array: Array) -> None:
        if self.segment is not None:
            self.segment.keep_more(named=True)
        copy_out(self.tensor, array)


@dataclass(eq=False)
class Pass:
    program: Program
    sources: list[tuple[Blob, Tensor]]
    results: list[tuple[Blob, Shape, _Fetch]]
    drops: bool = False
    diffs: list[tuple[Mirror, Shape]] = field(default_factory=list)  # of parameters, which it adds to
    weights_version: int = -1


class Segment:
    def __init__(
        self, sites: list[Site], start: int, end: int, needed: set[Blob], arena: Arena, observable: bool, trains: bool
    ) -> None:
        self.sites, self.start, self.end, self.arena = sites, start, end, arena
        self.needed = needed  # blobs that every pass keeps: outputs, losses, and those that later layers read
        self.observable, self.trains = observable, trains
        layers = [site.layer for site in sites[start:end] if isinstance(site.layer, PlannedLayer)]
        self.hooks = [site for site in sites[start:end] if _has_hook(site)]
        self.keeps_named = observable and (trains or not all(layer.repeatable for layer in layers))
        self.keeps_saved = trains or self.keeps_named
        self.inputs = self._inputs_from(start)
        self.weights = [(blob, blob.shape) for layer in layers for blob in layer.blobs]
        self.trace: Trace | None = None
        self.last: tuple[int, int] | None = None  # the layers of the last forward pass
        self.last_time = 0
        self.forget_plans()

    def forget_plans(self) -> None:
        """For when the parameters have moved to other memory."""
        self.parameters = Parameters(keep_derived=not self.trains)
        self.traces: OrderedDict[tuple[object, ...], Trace] = OrderedDict()
        self.trace = self.last = None
        self.unsettled = False
        for blob, _ in self.weights if self.observable else ():
            if blob.values.dependents is None:
                blob.values.dependents = WeakSet()
            blob.values.dependents.add(self)

    def _inputs_from(self, start: int) -> list[Blob]:
        inputs: dict[Blob, None] = {}
        written: set[Blob] = set()
        for site in self.sites[start : self.end]:
            if isinstance(site.layer, PlannedLayer):
                inputs.update({blob: None for blob in site.bottoms if blob not in written})
                written.update(site.tops)
        return list(inputs)

    def forward(self, start: int, end: int) -> None:
        if (start, end) != self.last and (start > self.start or self.last is not None):
            self.keep_more(named=True, saved=start > self.start)
        weights_version = self._poll_weights()
        trace = self._trace_for(start, end)
        work = self._forward_pass(trace, start, end)
        self.unsettled = False
        if start > trace.first:
            self._import_edits(trace, start, work.program.inputs)
        self._import_sources(work, trace.imported, diffs=False)
        for site in self.hooks:
            if start <= site.index < end:
                site.layer.before_forward()  # type: ignore[attr-defined]
        self._run(work, weights_version)
        self.trace, self.last, self.unsettled = trace, (start, end), work.drops
        for blob, shape, fetch in work.results:
            blob.resize(shape)
            blob.values.defer(fetch, shape)
        self.last_time = now()

    def backward(self, start: int, end: int, sink: Sink) -> None:
        self.keep_more(named=True, saved=True)
        weights_version = self._poll_weights()
        trace = self.trace or self._trace_for(self.start, end)
        start = max(start, trace.first)
        work = trace.passes.get((start, end, sink)) or self._backward_pass(trace, start, end, sink)
        if self.observable:
            self._import_edits(trace, end, work.program.inputs)
        self._import_sources(work, trace.imported, diffs=True)
        for mirror, shape in work.diffs:
            mirror.write(shape)
        self._run(work, weights_version)
        for blob, shape, fetch in work.results:
            if blob.shape == shape:
                blob.gradient.defer(fetch, shape)

    def settle(self) -> None:
        if self.unsettled:
            self.keep_more(named=True)

    def keep_more(self, named: bool, saved: bool = False) -> None:
        """Keep the named blobs, and what backward needs, from now on; and make up for a last pass that did not."""
        named = named and (self.observable or not saved)
        if (named and not self.keeps_named) or (saved and not self.keeps_saved):
            self.keeps_named, self.keeps_saved = self.keeps_named or named, self.keeps_saved or saved
            if self.trace and self.last:
                self._run(self._forward_pass(self.trace, *self.last), self._poll_weights())
            self.unsettled = False

    def _poll_weights(self) -> int:
        """A number that grows whenever a parameter may have changed."""
        version, buffers = 0, self.parameters.buffers
        for blob, shape in self.weights:
            mirror = blob.values
            version += mirror.poll()
            if mirror.was_held:  # its owner can write without telling, so nothing may be left to derive
                self.keeps_named = self.observable
            if blob.shape != shape:
                self._restore_shape(blob, shape)
            if mirror.pending is not None and mirror in buffers:
                mirror.read(shape)
        return version

    def _restore_shape(self, blob: Blob, shape: Shape) -> None:
        place = next(site.place for site in self.sites if any(blob is own for own in site.layer.blobs))
        if blob.count != Blob(shape).count:
            raise CaffeError(f"{place}: a parameter was reshaped to {blob.shape}, but the layer needs {shape}")
        blob.reshape(shape)
        self.forget_plans()

    def _trace_for(self, start: int, end: int) -> Trace:
        """The trace for the blobs' present shapes. A pass from the middle continues the last one if they still fit."""
        trace = self.trace
        if start > self.start and trace and trace.first <= start:
            sources = self._forward_pass(trace, start, end).sources
            if all(blob.shape == tensor.shape for blob, tensor in sources):
                return trace
        inputs = self.inputs if start == self.start else self._inputs_from(start)
        key = (start, *[blob.shape for blob in inputs])
        found = self.traces.get(key)
        if found is None:
            found = self.traces[key] = Trace(self.sites, start, {blob: blob.shape for blob in inputs}, self.parameters)
        if found is not trace:
            self.traces.move_to_end(key)
            idle = 0
            for age, (other, old) in enumerate(reversed(list(self.traces.items()))):
                idle += sum(work.program.own_floats for work in old.passes.values()) if age else 0
                if age >= MOST_TRACES or idle > MOST_IDLE_FLOATS:
                    del self.traces[other]
        return found

    def _program(self, span: Span, keep: Collection[Buffer]) -> Program:
        return Program(span.ops, keep, self.arena, lambda owner: self.sites[owner].place)

    def _forward_pass(self, trace: Trace, start: int, end: int) -> Pass:
        key = (start, end, self.keeps_named, self.keeps_saved, len(self.needed))
        if key not in trace.passes:
            span = trace.forward(start, end)
            wanted = self.needed | set(self.sites[end - 1].tops)
            keep = {x.buffer for blob, x in span.results.items() if self.keeps_named or blob in wanted}
            if self.keeps_saved:
                gradients = trace.backward(start, end, ADD_TO_DIFFS)
                ops = live_ops(gradients.ops, {dx.buffer for dx in gradients.results.values()})
                keep.update(tensor.buffer for op in ops for tensor in op.reads)
            keep.update(x.buffer for x in span.sources.values())
            results = [
                (blob, x.shape, _Fetch(x, None if x.buffer in keep else self)) for blob, x in span.results.items()
            ]
            drops = any(fetch.segment for _, _, fetch in results)
            trace.passes[key] = Pass(self._program(span, keep), list(span.sources.items()), results, drops)
        return trace.passes[key]

    def _backward_pass(self, trace: Trace, start: int, end: int, sink: Sink) -> Pass:
        trace.extend(end)
        span = trace.backward(start, end, sink)
        later = {blob for site in self.sites[:start] for blob in site.tops} | set(self.inputs)
        results = {blob: dx for blob, dx in span.results.items() if self.observable or blob in later}
        program = self._program(span, {dx.buffer for dx in results.values()})
        visible = program.inputs | {dx.buffer for dx in results.values()}
        work = trace.passes[start, end, sink] = Pass(
            program,
            [(blob, dy) for blob, dy in span.sources.items() if dy.buffer in visible],
            [(blob, dx.shape, _Fetch(dx, None)) for blob, dx in results.items()],
        )
        buffers = self.parameters.buffers
        work.diffs = [(b.gradient, shape) for b, shape in self.weights if buffers.get(b.gradient) in program.inputs]
        return work

    def _import_sources(self, work: Pass, imported: dict[Tensor, int], diffs: bool) -> None:
        for blob, tensor in work.sources:
            mirror = blob.gradient if diffs else blob.values
            version, pending = mirror.poll(), mirror.pending
            if isinstance(pending, _Fetch) and pending.tensor is tensor:
                continue
            if version != imported.get(tensor):
                if blob.shape != tensor.shape:
                    raise CaffeError(f"a blob was reshaped from {tensor.shape} to {blob.shape}; run forward() first")
                copy_in(tensor, mirror.read(tensor.shape))
                imported[tensor] = version

    def _import_edits(self, trace: Trace, end: int, read: set[Buffer]) -> None:
        """Take in what the user wrote to blobs since the last forward pass. Several blobs may show one tensor."""
        edited = [blob for blob in trace.values if blob.values.pending is None and blob.values.poll() > self.last_time]
        if not edited:
            return
        overwritten = {blob for site in self.sites[end:] if site.bottoms for blob in site.tops}
        for blob in sorted(edited, key=lambda blob: blob.values.version):
            tensor = trace.values[blob]
            if (
                blob not in overwritten
                and tensor.buffer in read
                and tensor.shape == blob.shape
                and not tensor.buffer.refresh
            ):
                copy_in(tensor, blob.values.read(tensor.shape))

    def _run(self, work: Pass, weights_version: int) -> None:
        if weights_version != work.weights_version:
            work.program.refresh()
            work.weights_version = weights_version
        work.program.run()


def _has_hook(site: Site) -> bool:
    return isinstance(site.layer, PlannedLayer) and type(site.layer).before_forward is not PlannedLayer.before_forward
