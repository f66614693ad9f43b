"""Turns a trace into runnable passes: decides what each one keeps, and which blobs it reads and leaves."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from caffelite.blob import Array, Blob, Mirror, Shape
from caffelite.cpu import Buffer, Program, Tensor, copy_out, live_ops
from caffelite.graph.context import Context
from caffelite.graph.trace import ADD_TO_DIFFS, Sink, Span, Trace


class Fetch:
    """Copies a tensor into a blob's array. One that the pass dropped is first derived again."""

    __slots__ = ("derive", "tensor")

    def __init__(self, tensor: Tensor, derive: Callable[[], None] | None = None) -> None:
        self.tensor, self.derive = tensor, derive

    def __call__(self, array: Array) -> None:
        if self.derive is not None:
            self.derive()
        copy_out(self.tensor, array)


@dataclass(eq=False)
class Pass:
    """Going forward, `sources` and `results` are the blobs' values, and going backward, their diffs."""

    program: Program
    sources: list[tuple[Blob, Tensor]]
    results: list[tuple[Blob, Shape, Fetch]]
    borrowers: list[tuple[Blob, Shape]] = field(default_factory=list)  # tops that show their bottom's values
    parameter_diffs: list[tuple[Mirror, Shape]] = field(default_factory=list)  # that it adds to
    drops: bool = False  # whether a later look at a blob, or a backward pass, must run it again
    weights_version: int = -1


def _program(context: Context, span: Span, keep: Collection[Buffer]) -> Program:
    sites = context.sites
    return Program(span.ops, keep, context.arena, lambda owner: sites[owner].place)


def forward_pass(context: Context, trace: Trace, named: bool, saved: bool, derive: Callable[[], None]) -> Pass:
    """It keeps what later layers and the caller need; with `named` every blob, and with `saved` what backward reads."""
    span, sites = trace.forward, context.sites[trace.start : trace.end]
    asked = {blob.values for blob in (*sites[-1].tops, *span.sources)}

    def is_needed(mirror: Mirror) -> bool:
        return named or mirror in asked or mirror in context.watched or context.last_reader.get(mirror, 0) >= trace.end

    owners = {blob: x for blob, x in span.results.items() if not blob.borrows}
    keep = {x.buffer for blob, x in owners.items() if is_needed(blob.values)}
    keep.update(x.buffer for x in span.sources.values())
    goes_backward = any(site.needs_backward for site in sites)
    if saved and goes_backward:
        gradients = trace.backward(trace.start, trace.end, ADD_TO_DIFFS)
        ops = live_ops(gradients.ops, {dx.buffer for dx in gradients.results.values()})
        keep.update(tensor.buffer for op in ops for tensor in op.reads)
    return Pass(
        _program(context, span, keep),
        list(span.sources.items()),
        [(blob, x.shape, Fetch(x, None if x.buffer in keep else derive)) for blob, x in owners.items()],
        borrowers=[(blob, x.shape) for blob, x in span.results.items() if blob.borrows],
        drops=(goes_backward and not saved) or any(x.buffer not in keep for x in owners.values()),
    )


def backward_pass(context: Context, trace: Trace, start: int, end: int, sink: Sink) -> Pass:
    span = trace.backward(start, end, sink)
    below = {blob for site in context.sites[trace.start : start] for blob in site.tops} | set(trace.forward.sources)
    results = {blob: dx for blob, dx in span.results.items() if context.observable or blob in below}
    keep = {dx.buffer for dx in results.values()}
    program = _program(context, span, keep)
    weights = [blob for site in context.sites[start:end] for blob in site.layer.blobs]
    buffers = trace.parameters.buffers
    return Pass(
        program,
        [(blob, dy) for blob, dy in span.sources.items() if dy.buffer in keep or dy.buffer in program.inputs],
        [(blob, dx.shape, Fetch(dx)) for blob, dx in results.items()],
        parameter_diffs=[(b.gradient, b.shape) for b in weights if buffers.get(b.gradient) in program.inputs],
    )
