"""Turns a trace into runnable passes: decides what each one keeps, and which blobs it reads and leaves."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

from caffelite.blob import Blob, BlobVec, Shape
from caffelite.errors import require
from caffelite.execution.context import Context
from caffelite.execution.last_pass import Fetch, ForwardPrograms, LastPass, Outcome
from caffelite.execution.trace import GradientUse, Trace
from caffelite.ir import Buffer, Tensor
from caffelite.ir.backend import Program
from caffelite.ir.operations import Operation, live
from caffelite.ir.sizes import Binding, key

BYTES_PER_OPERATION = 6000  # about what its Python objects take, up to and including its kernel calls


@dataclass(eq=False)
class Pass:
    program: Program
    ops: list[Operation]
    keep: frozenset[Buffer]
    weights_time: int = field(default=-1, init=False)  # when its caches of the weights were refreshed


@dataclass(eq=False)
class BackwardPass(Pass):
    sources: list[tuple[Blob, Tensor]]  # the diffs that it starts from
    results: list[tuple[Blob, Fetch]]
    dropped: list[Blob]  # whose diffs it does not keep
    outcome: Outcome
    parameter_diffs: list[tuple[BlobVec, int]]  # the layers' lists and slots of the blobs whose diffs it writes


class Passes:
    """All the programs of one trace."""

    def __init__(self, context: Context, trace: Trace, last: LastPass) -> None:
        self._context, self.trace, self.tape, self._backend = context, trace, trace.tape, context.buffers.backend
        self._instances = context.instances[trace.start : trace.end]
        self.goes_backward = any(instance.needs_backward for instance in self._instances)
        self.imported: dict[Tensor, int] = {}  # the version of its blob that each source holds
        results = trace.forward.results
        named = frozenset(x.buffer for blob, x in results.items() if not blob.borrows)
        self.programs = ForwardPrograms(trace.forward.ops, named, self.tape, self._backend, context.places)
        self._shape_slots = {key(x.shape): tuple(map(self.tape.slot, x.shape)) for x in results.values()}
        numbers = {shape: number for number, shape in enumerate(self._shape_slots)}
        numbered = [(blob, numbers[key(x.shape)], x) for blob, x in results.items()]  # many blobs have one shape
        self._owners = [(blob, number, Fetch(last, x)) for blob, number, x in numbered if not blob.borrows]
        self._borrowers = [(blob, number) for blob, number, _ in numbered if blob.borrows]
        self._forward: dict[tuple[bool, bool, int], Pass] = {}
        self._backward: WeakKeyDictionary[GradientUse, dict[tuple[int, int, bool], BackwardPass]] = WeakKeyDictionary()

    def results(self, binding: Binding) -> tuple[list[tuple[Blob, Shape, Fetch]], list[tuple[Blob, Shape]]]:
        """The tops with their shapes at this size: those with values of their own, and those that show a bottom's."""
        shapes = [tuple(map(binding.values.__getitem__, slots)) for slots in self._shape_slots.values()]
        owners = [(blob, shapes[number], fetch) for blob, number, fetch in self._owners]
        return owners, [(blob, shapes[number]) for blob, number in self._borrowers]

    @property
    def held_bytes(self) -> int:
        backward = [work.program for own in self._backward.values() for work in own.values()]
        forward = [program.held_bytes for program in self.programs.programs.values()]  # they share their buffers
        objects = BYTES_PER_OPERATION * (len(self.trace.forward.ops) * (1 + len(backward)) + 30)
        return objects + max(forward, default=0) + sum(program.held_bytes for program in backward)

    def wanted(self, named: bool, saved: bool) -> frozenset[Buffer]:
        """What later layers and the caller need; with `named` every blob, and with `saved` what backward reads."""
        context, recording = self._context, self.trace.forward
        asked = {blob.values for blob in (*self._instances[-1].tops, *recording.sources)} | context.watched
        keep = {
            x.buffer
            for blob, x in recording.results.items()
            if not blob.borrows
            and (named or blob.values in asked or context.last_reader.get(blob.values, 0) >= self.trace.end)
        }
        keep.update(x.buffer for x in recording.sources.values())
        return frozenset(keep | self.trace.saved if saved and self.goes_backward else keep)

    def forward(self, named: bool, saved: bool) -> Pass:
        work = self._forward.get(choice := (named, saved, len(self._context.watched)))
        if work is None:
            keep = self.wanted(named, saved)
            work = self._forward[choice] = Pass(self.programs.keeping(keep), self.trace.forward.ops, keep)
        return work

    def backward(self, start: int, end: int, use: GradientUse, recomputes: bool) -> BackwardPass:
        known = self._backward.get(use) or self._backward.setdefault(use, {})
        if (start, end, recomputes) not in known:
            known[start, end, recomputes] = self._plan_backward(start, end, use, recomputes)
        return known[start, end, recomputes]

    def _plan_backward(self, start: int, end: int, use: GradientUse, recomputes: bool) -> BackwardPass:
        context, trace = self._context, self.trace
        recording = trace.backward(start, end, use)
        require(not recording.refusal, recording.refusal)
        below = {blob for own in context.instances[trace.start : start] for blob in own.tops} | set(
            trace.forward.sources
        )
        needed = below | set(recording.sources)
        results = {blob: dx for blob, dx in recording.results.items() if context.observable or blob in needed}
        keep, outcome = frozenset(dx.buffer for dx in results.values()), Outcome()
        ops = live(trace.recomputation.apply(recording.ops) if recomputes else recording.ops, keep)
        program = self._backend.compile(ops, keep, self.tape, context.places)
        written = {tensor.buffer for op in ops for tensor in op.writes}
        return BackwardPass(
            program,
            ops,
            keep,
            [(blob, dy) for blob, dy in recording.sources.items() if dy.buffer in keep or dy.buffer in program.inputs],
            [(blob, Fetch(outcome, dx)) for blob, dx in results.items()],
            [blob for blob in recording.results if blob not in results],
            outcome,
            [
                (instance.layer.blobs, slot)
                for instance in context.instances[start:end]
                for slot, blob in enumerate(instance.layer.blobs)
                if context.buffers.buffer_of(blob.gradient) in written
            ],
        )

    @cached_property
    def materialising(self) -> Program:
        """Stores the tensors that a backward pass would otherwise compute again."""
        statements = self.trace.recomputation.statements
        keep = {statement.result.buffer for statement in statements}
        return self._backend.compile(statements, keep, self.tape, self._context.places)
