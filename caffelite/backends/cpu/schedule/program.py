"""Makes recorded operations runnable: fuses them, gives temporaries a place in an arena, and links the calls."""

from __future__ import annotations

import bisect
import struct
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from caffelite.backends.cpu import target
from caffelite.backends.cpu.schedule.calls import Call, Group, Host, Op, Statement
from caffelite.backends.cpu.schedule.fused_pointwise import FusedPointwise
from caffelite.backends.cpu.schedule.fusion import fuse
from caffelite.backends.cpu.schedule.threads import Runner, Step
from caffelite.blob import SLACK, Array, aligned_zeros
from caffelite.ir.formulas import NOWHERE
from caffelite.ir.tensor import Buffer, Tensor
from caffelite.support.host import require_memory

Successors = dict[Buffer, list[Buffer]]  # for a buffer that a pass writes, those that it may overwrite

LARGE_COPY = 1 << 16  # values, above which a kernel beats NumPy at changing the layout, planning included


class Arena:
    """Memory for values that live within one run. Programs that never run at once share it."""

    def __init__(self) -> None:
        self.memory = aligned_zeros(0)
        self.generation = 0

    def reserve(self, floats: int) -> None:
        if floats > self.memory.size:
            self.memory = aligned_zeros(floats + floats // 4)  # untouched pages are free, and spare the next regrowth
            self.generation += 1


class _Words:
    """The calls' arguments as one table of 64-bit words, with the addresses to fill in later."""

    def __init__(self) -> None:
        self.values: list[int] = []
        self.tensors: list[tuple[int, Buffer]] = []
        self.inner: list[int] = []  # words that point into this table
        self.tables: list[Array] = []

    def add(self, fields: Sequence[Any]) -> int:
        start, nested = len(self.values), self._flatten(fields)
        for position, inner in nested:
            self.values[position] = 8 * self.add(inner)
            self.inner.append(position)
        return start

    def _flatten(self, fields: Sequence[Any]) -> list[tuple[int, list[Any]]]:
        values, nested = self.values, []
        for field in fields:
            if isinstance(field, int):
                values.append(field)
            elif isinstance(field, Tensor):
                self.tensors.append((len(values), field.buffer))
                values.append(4 * field.offset)
            elif isinstance(field, tuple):
                nested += self._flatten(field)
            elif isinstance(field, list):
                nested.append((len(values), field))
                values.append(0)
            elif isinstance(field, float):
                values.append(struct.unpack("<I", np.float32(field).tobytes())[0])
            else:
                self.tables.append(field)
                values.append(field.ctypes.data)
        return nested


def _homes(
    used: list[list[Buffer]], results: set[Buffer], successors: Successors, last_use: dict[Buffer, int]
) -> dict[Buffer, Buffer]:
    """Temporaries that can live in the result that they turn into, which saves the last pass a stream of memory."""
    homes: dict[Buffer, Buffer] = {}
    waiting = {buffer for buffer in results if not buffer.external}
    for index, buffers in enumerate(used):
        for result in buffers:
            if result in waiting:
                waiting.remove(result)
                dying = [b for b in successors.get(result, ()) if last_use.get(b) == index and b not in homes]
                homes.update(dict.fromkeys(dying[:1], result))
    return homes


class Program:
    """Runs the operations that lead to the `keep` buffers. Those, and what it reads from before, have own memory."""

    def __init__(self, ops: Sequence[Op], keep: Collection[Buffer], arena: Arena, place: Callable[[int], str]) -> None:
        self.arena, self.threads, self.place = arena, target.threads, place
        self.groups = [group for group in fuse(ops, keep) if group.shape is None or 0 not in group.shape]
        self.inputs: set[Buffer] = set()
        self._words = _Words()
        self._work: list[list[tuple[Call, int]] | Host] = []
        self._offsets: dict[Buffer, int] = {}

        made: set[Buffer] = set()
        used: list[list[Buffer]] = []
        successors: Successors = {}
        for group in self.groups:
            for op in group.ops:
                self.inputs.update(tensor.buffer for tensor in op.reads if tensor.buffer not in made)
                made.update(tensor.buffer for tensor in op.writes)
            used.append(self._lower(group, successors))
        self.inputs.discard(NOWHERE)
        lasting = self.inputs | {buffer for buffer in made if buffer.external or buffer in keep}
        temporaries = [
            [b for b in buffers if b not in lasting and b is not NOWHERE and not b.external] for buffers in used
        ]
        last_use = {buffer: index for index, buffers in enumerate(temporaries) for buffer in buffers}
        self._homes = _homes(used, lasting - self.inputs, successors, last_use)
        temporaries = [[buffer for buffer in buffers if buffer not in self._homes] for buffers in temporaries]
        self._scratch_start = self._place_temporaries(temporaries, successors, last_use)
        calls = [call for work in self._work if isinstance(work, list) for call, _ in work]
        self._scratch_size = target.staggered(max((call.scratch for call in calls), default=0) + SLACK)
        self._arena_size = self._scratch_start + self.threads * self._scratch_size
        self.own_floats = sum(buffer.size for buffer in lasting if not (buffer.external or buffer.refresh))
        self._check_memory(lasting, used)
        for buffer in lasting:
            buffer.own_memory()
        self.refreshers = [buffer.refresh for buffer in self.inputs if buffer.refresh]
        self._generation = -1
        self._runs: list[Callable[[], None]] = []
        self._table = np.zeros(len(self._words.values), np.int64)

    def _lower(self, group: Group, successors: Successors) -> list[Buffer]:
        """Prepare the group's calls, and return the buffers that they touch."""
        head = group.head
        if isinstance(head, Host):
            self._work.append(head)
            return [tensor.buffer for tensor in head.reads + head.writes]
        fused = FusedPointwise(group)
        calls = list(head.lower(fused) if head else fused.sweeps())
        first = len(self._words.tensors)
        self._work.append([(call, self._words.add(call.arguments)) for call in fused.before + calls + fused.after])
        loads, stores = fused.operands[: fused.loads], fused.operands[fused.loads :]
        others = [tensor.buffer for tensor in loads + (head.reads if head else [])]
        for store in stores:  # an element may overwrite the one that it was computed from
            successors[store.buffer] = [
                load.buffer
                for load in loads
                if load.identity[1:] == store.identity[1:]
                and load.buffer.size == store.buffer.size == store.size
                and others.count(load.buffer) == 1
            ]
        return [buffer for _, buffer in self._words.tensors[first:]]

    def _place_temporaries(self, used: list[list[Buffer]], successors: Successors, last_use: dict[Buffer, int]) -> int:
        """First fit from the bottom, which tends to reuse what is still in cache. Returns the floats needed."""
        occupied: list[tuple[int, int]] = []
        holding: dict[Buffer, tuple[int, int]] = {}
        top = 0
        for index, buffers in enumerate(used):
            for buffer in buffers:
                if buffer in self._offsets:
                    continue
                dying = [b for b in successors.get(buffer, ()) if b in holding and last_use[b] == index]
                if dying:
                    holding[buffer] = holding.pop(dying[0])
                else:
                    start, size = 0, target.staggered(buffer.size + SLACK)
                    for taken_start, taken_end in occupied:
                        if taken_start - start >= size:
                            break
                        start = taken_end
                    holding[buffer] = (start, start + size)
                    bisect.insort(occupied, holding[buffer])
                    top = max(top, start + size)
                self._offsets[buffer] = holding[buffer][0]
            for buffer in buffers:
                if last_use[buffer] == index and buffer in holding:
                    occupied.remove(holding.pop(buffer))
        return top

    def _check_memory(self, lasting: set[Buffer], used: list[list[Buffer]]) -> None:
        def largest() -> str:
            sizes = [max((buffer.size for buffer in buffers), default=0) for buffers in used]
            return self.place(self.groups[sizes.index(max(sizes))].ops[0].owner)

        require_memory(4 * (self._arena_size + sum(buffer.size for buffer in lasting)), largest)

    def _link(self) -> None:
        self.arena.reserve(self._arena_size)
        base, offsets, words = self.arena.memory.ctypes.data, self._offsets, self._words
        self._table[:] = words.values
        self._table[words.inner] += self._table.ctypes.data
        addresses = [base + 4 * offsets[b] if b in offsets else self._homes.get(b, b).address for _, b in words.tensors]
        self._table[[position for position, _ in words.tensors]] += np.array(addresses, np.int64)
        self._runs, self._generation = self._runnables(self._work), self.arena.generation

    def _runnables(self, works: Sequence[list[tuple[Call, int]] | Host]) -> list[Callable[[], None]]:
        runs: list[Callable[[], None]] = []
        steps: list[Step] = []
        table = self._table.ctypes.data
        for work in [*works, None]:
            if isinstance(work, list):
                steps += [Step(call.function, table + 8 * start, call.tasks) for call, start in work if call.tasks]
                continue
            if steps:
                runner = Runner(steps, self.threads)
                runner.use_scratch(self.arena.memory.ctypes.data + 4 * self._scratch_start, self._scratch_size)
                runs.append(runner)
                steps = []
            if work:
                runs.append(partial(work.function, *map(self._array, work.reads + work.writes)))
        return runs

    def _array(self, tensor: Tensor) -> Array:
        offset = self._offsets.get(tensor.buffer)
        home = self._homes.get(tensor.buffer, tensor.buffer)
        return tensor.array_in(home.own_memory() if offset is None else self.arena.memory[offset:])

    def refresh(self) -> None:
        """Bring the packed and folded parameters that this program reads up to date."""
        for refresher in self.refreshers:
            refresher()

    def run(self) -> None:
        if self._generation != self.arena.generation:
            self._link()
        for run in self._runs:
            run()

    def run_timed(self) -> list[tuple[list[int], float]]:
        """Run group by group. Returns each group's owners and seconds."""
        self._link()
        times = []
        for group, runs in zip(self.groups, [self._runnables([work]) for work in self._work]):
            start = time.perf_counter()
            for run in runs:
                run()
            times.append((list(dict.fromkeys(op.owner for op in group.ops)), time.perf_counter() - start))
        return times


def _rearranges(tensor: Tensor) -> bool:
    return tensor.size > LARGE_COPY and tensor.stride_over(range(tensor.ndim)) != 1


def _copy(destination: Tensor, source: Tensor) -> None:
    Program([Statement("store", destination, source, source.shape, [source])], {destination.buffer}, Arena(), str).run()


def copy_in(tensor: Tensor, array: Array) -> None:
    """Give a tensor the values of a blob's array."""
    if _rearranges(tensor):
        _copy(tensor, Tensor.over(array, tensor.shape))
    else:
        tensor.array()[...] = array


def copy_out(tensor: Tensor, array: Array) -> None:
    """Give a blob's array the values of a tensor."""
    if _rearranges(tensor):
        _copy(Tensor.over(array, tensor.shape), tensor)
    else:
        array[...] = tensor.array()
