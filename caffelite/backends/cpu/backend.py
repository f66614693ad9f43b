"""Compiles operations for the CPU, and copies blobs' arrays into and out of the layouts that kernels use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from caffelite.backends.cpu import target
from caffelite.backends.cpu.compiler import store
from caffelite.backends.cpu.kernel_plan import KernelPlan, Shared, WeightCache
from caffelite.backends.cpu.lowering.dispatch import lower
from caffelite.backends.cpu.schedule import program as programs
from caffelite.backends.cpu.schedule.program import Memory, Program
from caffelite.blob import Array
from caffelite.ir.operations import Operation, Statement, live
from caffelite.ir.sizes import Tape, is_open
from caffelite.ir.tensor import Buffer, Tensor

LARGE_COPY = 1 << 16  # values, above which a kernel beats NumPy at changing the layout, planning included

store.version()  # now, while the files are the ones that were imported; an upgrade may replace them later


class CpuBackend:
    def __init__(self, caches_weights: bool) -> None:
        self.shared = Shared(caches_weights)

    def compile(self, ops: Sequence[Operation], keep: Collection[Buffer], tape: Tape, places: Sequence[str]) -> Program:
        ops = live(ops, keep)
        early = _of_parameters_alone(ops)  # in their own place, these would keep a layer from joining the one before
        cached = early if self.shared.caches_weights and not any(op.result.buffer in keep for op in early) else []
        plan, moved = KernelPlan(self.shared), set(early)
        for op in (*early[len(cached) :], *(op for op in ops if op not in moved)):
            plan.owner = op.owner
            lower(plan, op)
        program = self.shared.compile(plan.ops, keep, tape, places)
        if cached:
            program.refreshers.append(WeightCache(self.shared, cached, {op.result.buffer for op in cached}).refresh)
        return program

    def describe(self) -> str:
        return target.describe()

    def copy_in(self, tensor: Tensor, array: Array) -> None:
        if array.size > LARGE_COPY and not tensor.is_contiguous(range(tensor.ndim)):
            _copy(_over_own_memory(tensor), Tensor.over(array, tensor.shape))
        elif not programs.is_rehearsal:
            tensor.array()[...] = array

    def copy_out(self, tensor: Tensor, array: Array) -> None:
        if array.size > LARGE_COPY and not tensor.is_contiguous(range(tensor.ndim)):
            _copy(Tensor.over(array, tensor.shape), _over_own_memory(tensor))
        else:
            array[...] = tensor.array()

    def move(self, buffer: Buffer, memory: Array) -> None:
        buffer.memory = memory
        self.shared.memory.moves += 1


def _of_parameters_alone(ops: Sequence[Operation]) -> list[Statement]:
    """The statements that read only parameters which the program leaves as they are, such as BatchNorm's factors."""
    writes = Counter(tensor.buffer for op in ops for tensor in op.writes)
    return [
        op
        for op in ops
        if isinstance(op, Statement)
        and op.reads
        and all(tensor.buffer.version is not None and not writes[tensor.buffer] for tensor in op.reads)
        and writes[op.result.buffer] == 1
        and not (op.result.buffer.external or any(map(is_open, op.shape)))
    ]


def _over_own_memory(tensor: Tensor) -> Tensor:
    return Tensor(Buffer(tensor.size, memory=tensor.buffer.memory), tensor.shape, tensor.strides, tensor.offset)


def _copy(destination: Tensor, source: Tensor) -> None:
    program = Program([Statement(destination, "store", source, source.shape)], (), tape := Tape(), Memory(), ["a copy"])
    program.resize(tape.binding)
    program.run()
