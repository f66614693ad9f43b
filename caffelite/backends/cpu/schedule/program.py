"""A list of fused kernel calls and host calls, ready to run at any size that its plan serves."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from caffelite.backends.cpu import target
from caffelite.backends.cpu.schedule.arguments import Arguments
from caffelite.backends.cpu.schedule.calls import Call, Group
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.schedule.fusion import fuse
from caffelite.backends.cpu.schedule.placement import place
from caffelite.backends.cpu.schedule.threads import Job, Step, control_block, request_entry_points, run_job
from caffelite.blob import SLACK, Array, aligned_zeros
from caffelite.ir.formulas import POSITIONS
from caffelite.ir.operations import Check, Host, Operation
from caffelite.ir.sizes import Binding, Tape, deferred, present
from caffelite.ir.tensor import Buffer, Tensor
from caffelite.support import cores
from caffelite.support.host import require_memory

_largest = deferred(lambda *sizes: max(sizes))
is_rehearsal = False


@contextmanager
def rehearsal() -> Iterator[None]:
    """Meanwhile all programs are planned and compiled, but none runs. That works for any target, at any size."""
    global is_rehearsal
    is_rehearsal = True
    try:
        yield
    finally:
        is_rehearsal = False


class Memory:
    """What the programs of one net share: the arena for values that live within one run."""

    def __init__(self) -> None:
        self.arena = Buffer(0, np.uint8)
        self.moves = 0  # how often a buffer has got other memory, after which programs must look up their addresses

    def reserve(self, buffer: Buffer, size: int) -> None:
        if buffer.memory is None:
            buffer.memory = aligned_zeros(size, buffer.dtype)
        elif buffer.memory.size < size:  # untouched pages are free, and spare the next regrowth
            buffer.memory = aligned_zeros(size + size // 4, buffer.dtype)
            self.moves += 1


class _Batch(NamedTuple):
    """Kernel calls that run in one native call."""

    position: int  # of their `Job` among the arguments
    threads: int


class Program:
    """Runs the operations that lead to the `keep` buffers. Those, and what it reads from before, have own memory."""

    def __init__(
        self, ops: Sequence[Operation], keep: Collection[Buffer], tape: Tape, memory: Memory, places: Sequence[str]
    ) -> None:
        request_entry_points()
        self.refreshers: list[Callable[[], None]] = []
        self._memory, self._places, self._threads = memory, places, cores.threads
        self._checks = [op for op in ops if isinstance(op, Check)]
        keep = {*keep, *(tensor.buffer for check in self._checks for tensor in check.reads)}
        self.groups = fuse([op for op in ops if not isinstance(op, Check)], keep)
        self.inputs: set[Buffer] = set()
        made: set[Buffer] = set()
        for op in (op for group in self.groups for op in group.ops):
            self.inputs.update(tensor.buffer for tensor in op.reads if tensor.buffer not in made)
            made.update(tensor.buffer for tensor in op.writes)

        self._arguments = arguments = Arguments()
        overwritable: dict[Buffer, list[Buffer]] = {}
        self._steps: list[list[Step]] = []  # of each group
        self._used: list[list[Buffer]] = []
        scratch_sizes = [0]
        for group in self.groups:
            calls, first = _calls(group, overwritable), len(arguments.buffers)
            self._steps.append(self._add_steps(calls))
            host = group.head.reads + group.head.writes if isinstance(group.head, Host) else []
            self._used.append([buffer for _, buffer in arguments.buffers[first:]] + [x.buffer for x in host])
            scratch_sizes += [call.scratch for call in calls]
        scratch_size = target.staggered(_largest(*scratch_sizes) + SLACK)
        scratch, tables = Tensor.empty([self._threads * scratch_size]), list(arguments.tables.values())
        self._work: list[_Batch | Host] = []
        for is_host, members in groupby(zip(self.groups, self._steps), lambda each: isinstance(each[0].head, Host)):
            groups, steps = zip(*members)
            batch = [step for own in steps for step in own]
            self._work += [group.head for group in groups] if is_host else [self._batch(batch, scratch, scratch_size)]
        self._setup = [self._batch(self._add_steps([call for _, call in tables]), 0, 0)] if tables else []

        lasting = {*self.inputs, *keep, *(table.buffer for table, _ in tables), POSITIONS}
        lasting.update(buffer for buffers in self._used for buffer in buffers if buffer.external)
        self._homes, self._offsets, self._scratch_start = place(self._used, lasting, overwritable)
        self._offsets[scratch.buffer] = self._scratch_start
        self.arena_bytes = self._scratch_start + 4 * scratch.size
        own = [buffer for buffer in lasting if not buffer.external and buffer is not POSITIONS]
        self._own = [(buffer, tape.slot(buffer.size)) for buffer in own] + [(memory.arena, tape.slot(self.arena_bytes))]
        self._external_bytes = sum(buffer.size * buffer.dtype.itemsize for buffer in lasting if buffer.external)
        arguments.close(tape, self._offsets)
        self._control = control_block(self._threads)
        self._binding: Binding | None = None
        self._moves, self._linked_moves = -1, -1  # the memory's count when the runs, and the addresses, were made

    def _add_steps(self, calls: Sequence[Call]) -> list[Step]:
        return [Step(call.function, slice(self._arguments.add(call.arguments), None), call.tasks) for call in calls]

    def _batch(self, steps: list[Step], scratch: Tensor | int, scratch_size: int) -> _Batch:
        threads = _threads_for(self._threads, *(step.tasks for step in steps))
        return _Batch(self._arguments.add(Job(steps, len(steps), threads, scratch, scratch_size)), threads)

    @property
    def held_bytes(self) -> int:
        return sum(buffer.memory.nbytes for buffer, _ in self._own[:-1] if buffer.memory is not None)

    def resize(self, binding: Binding) -> None:
        if binding is self._binding:
            return
        sizes = [(buffer, binding.values[slot]) for buffer, slot in self._own]
        if is_rehearsal:
            sizes.pop()  # the arena
        if any(buffer.memory is None or buffer.memory.size < size for buffer, size in sizes):
            needed = self._external_bytes + sum(size * buffer.dtype.itemsize for buffer, size in sizes)
            require_memory(needed, self._largest_place)
            for buffer, size in sizes:
                self._memory.reserve(buffer, size)
        self._binding, self._moves = binding, -1

    def _largest_place(self) -> str:
        sizes = [max((present(buffer.size) for buffer in buffers), default=0) for buffers in self._used]
        return self._places[self.groups[sizes.index(max(sizes))].owners[0]] if sizes else "its inputs"

    def _memory_of(self, buffer: Buffer) -> Array:
        home = self._memory.arena if buffer in self._offsets else self._homes.get(buffer, buffer)
        assert home.memory is not None
        return home.memory

    def _link(self) -> None:
        assert self._binding is not None
        if self._linked_moves != self._memory.moves:
            self._arguments.link(lambda buffer: 0 if buffer is POSITIONS else self._memory_of(buffer).ctypes.data)
        self._arguments.resize(self._binding)
        for batch in self._setup:
            self._runnable(batch)()
        self._runs = [self._runnable(work) for work in self._work]
        self._runs += [partial(_check, check.explain, *map(self._array, check.reads)) for check in self._checks]
        self._moves = self._linked_moves = self._memory.moves

    def _runnable(self, work: _Batch | Host) -> Callable[[], None]:
        assert self._binding is not None
        if isinstance(work, Host):
            return partial(work.function, *map(self._array, work.reads + work.writes))
        return partial(run_job, self._arguments.address + 8 * work.position, self._binding(work.threads), self._control)

    def _array(self, tensor: Tensor) -> Array:
        assert self._binding is not None
        offset = self._binding(self._offsets.get(tensor.buffer, 0))
        return tensor.at(self._binding).array(self._memory_of(tensor.buffer)[offset:])

    def refresh(self) -> None:
        for refresher in self.refreshers:
            refresher()

    def run(self) -> None:
        if is_rehearsal:
            return
        if self._moves != self._memory.moves:
            self._link()
        for run in self._runs:
            run()

    def run_timed(self) -> list[tuple[list[int], float]]:
        self._link()
        times, batches = [], (work for work in self._work if isinstance(work, _Batch))
        job = None  # a copy of the present batch's, which is narrowed to one group's steps at a time
        for group, steps in zip(self.groups, self._steps):
            if isinstance(group.head, Host):
                job, run = None, self._runnable(group.head)
            else:
                if job is None:
                    job = self._arguments.words[next(batches).position :][: len(Job._fields)].copy()
                    job[1] = 0
                job[:2] = job[0] + 8 * len(Step._fields) * job[1], len(steps)
                run = partial(run_job, job.ctypes.data, int(job[2]), self._control)
            start = time.perf_counter()
            run()
            times.append((group.owners, time.perf_counter() - start))
        for check in self._runs[len(self._work) :]:
            check()
        return times

    def describe(self) -> list[tuple[list[int], str]]:
        return [
            (group.owners, ", ".join(f"{s.function.name} x{s.tasks}" for s in steps) or "Python")
            for group, steps in zip(self.groups, self._steps)
        ]


def _calls(group: Group, overwritable: dict[Buffer, list[Buffer]]) -> list[Call]:
    """The group's kernel calls. Notes what each of its results may overwrite."""
    if isinstance(group.head, Host):
        return []
    fused = FusedPointwise(group)
    calls = list(group.head.lower(fused) if group.head else fused.sweeps())
    overwritable.update(fused.overwritable())
    return fused.before + calls + fused.after


@deferred
def _threads_for(threads: int, *tasks: int) -> int:
    return threads if max(tasks) > 1 else 1


def _check(explain: Callable[..., object], faults: Array, *inputs: Array) -> None:
    if faults.item():
        explain(*inputs)
