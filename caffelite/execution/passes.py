"""Turns a trace into runnable passes: decides what each one keeps, and which blobs it reads and leaves."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from caffelite.backends.cpu import Buffer, Program, Tensor, copy_out, live_ops
from caffelite.blob import Array, Blob, Shape, SyncedArray
from caffelite.execution.context import Context
from caffelite.execution.trace import ADD_TO_DIFFS, GradientUse, Span, Trace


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
    parameter_diffs: list[tuple[SyncedArray, Shape]] = field(default_factory=list)  # that it adds to
    drops: bool = False  # whether a later look at a blob, or a backward pass, must run it again
    weights_version: int = -1


def _program(context: Context, span: Span, keep: Collection[Buffer]) -> Program:
    instances = context.instances
    return Program(span.ops, keep, context.arena, lambda owner: instances[owner].place)


def forward_pass(context: Context, trace: Trace, named: bool, saved: bool, derive: Callable[[], None]) -> Pass:
    """It keeps what later layers and the caller need; with `named` every blob, and with `saved` what backward reads."""
    span, instances = trace.forward, context.instances[trace.start : trace.end]
    asked = {blob.values for blob in (*instances[-1].tops, *span.sources)}

    def is_needed(mirror: SyncedArray) -> bool:
        return named or mirror in asked or mirror in context.watched or context.last_reader.get(mirror, 0) >= trace.end

    owners = {blob: x for blob, x in span.results.items() if not blob.borrows}
    keep = {x.buffer for blob, x in owners.items() if is_needed(blob.values)}
    keep.update(x.buffer for x in span.sources.values())
    goes_backward = any(instance.needs_backward for instance in instances)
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


def backward_pass(context: Context, trace: Trace, start: int, end: int, sink: GradientUse) -> Pass:
    span = trace.backward(start, end, sink)
    below = {blob for instance in context.instances[trace.start : start] for blob in instance.tops} | set(
        trace.forward.sources
    )
    results = {blob: dx for blob, dx in span.results.items() if context.observable or blob in below}
    keep = {dx.buffer for dx in results.values()}
    program = _program(context, span, keep)
    weights = [blob for instance in context.instances[start:end] for blob in instance.layer.blobs]
    buffers = trace.parameters.buffers
    return Pass(
        program,
        [(blob, dy) for blob, dy in span.sources.items() if dy.buffer in keep or dy.buffer in program.inputs],
        [(blob, dx.shape, Fetch(dx)) for blob, dx in results.items()],
        parameter_diffs=[(b.gradient, b.shape) for b in weights if buffers.get(b.gradient) in program.inputs],
    )
