"""The plan that operations are lowered into: pointwise statements as they are, and kernels in place of the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from caffelite.backends.cpu.schedule.calls import Call, Native
from caffelite.backends.cpu.schedule.program import Memory, Program
from caffelite.blob import Shape
from caffelite.ir.operations import Operation, Statement
from caffelite.ir.plan import Plan
from caffelite.ir.sizes import Tape
from caffelite.ir.tensor import Buffer, Expr, Formula, Tensor


class Shared:
    """What the programs of one net have in common."""

    def __init__(self, caches_weights: bool) -> None:
        self.caches_weights, self.memory = caches_weights, Memory()
        self.derived: dict[Hashable, Tensor] = {}
        self.caches: dict[Buffer, WeightCache] = {}  # that fill the derived tensors
        self.densities: WeakKeyDictionary[Buffer, float] = WeakKeyDictionary()

    def compile(self, ops: Sequence[Operation], keep: Collection[Buffer], tape: Tape, places: Sequence[str]) -> Program:
        program = Program(ops, keep, tape, self.memory, places)
        program.refreshers += [self.caches[buffer].refresh for buffer in program.inputs if buffer in self.caches]
        return program


class WeightCache:
    """Runs operations that read only parameters, whenever one of those has changed."""

    def __init__(self, shared: Shared, ops: Sequence[Operation], keep: Collection[Buffer]) -> None:
        self._program = shared.compile(ops, keep, tape := Tape(), ["the weights"] * (1 + max(op.owner for op in ops)))
        self._program.resize(tape.binding)
        self._versions: list[int | None] = []
        self.parameters = {buffer for buffer in self._program.inputs if buffer.version is not None}
        for buffer in self._program.inputs & shared.caches.keys():
            self.parameters |= shared.caches[buffer].parameters

    def refresh(self) -> None:
        versions = [buffer.version for buffer in self.parameters]
        if versions != self._versions:
            self._program.refresh()
            self._program.run()
            self._versions = versions


class KernelPlan(Plan):
    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self.shared = shared
        self.writers: dict[Buffer, list[Operation]] = defaultdict(list)
        self.rounded: dict[Buffer, dict[Hashable, Tensor]] = {}  # bfloat16 copies, until the buffer is written again

    def append(self, operation: Operation) -> None:
        super().append(operation)
        for tensor in operation.writes:
            self.writers[tensor.buffer].append(operation)
            self.rounded.pop(tensor.buffer, None)
        if isinstance(operation, Statement) and not operation.reduces:
            buffer, densities = operation.result.buffer, self.shared.densities
            other_parts = densities.get(buffer, 0) if operation.kind == "part" else 0
            densities[buffer] = max(other_parts, self.density(operation.expr))

    def native(
        self,
        lower: Callable[[Any], Sequence[Call]],
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        columns: Shape | None = None,
    ) -> None:
        """Record kernel calls. With `columns`, their epilogue gets the first result as a matrix whose columns are those
        axes: for an image, (1,) makes the pixels its rows and the channels its columns."""
        self.append(Native(list(writes), lower, list(reads), columns))

    def caches(self, tensor: Tensor) -> bool:
        """Whether what is derived from this tensor outlives a pass."""
        return self.shared.caches_weights and (tensor.buffer.version is not None or tensor.buffer in self.shared.caches)

    def derived(self, name: Hashable, source: Tensor, build: Callable[[KernelPlan], Tensor]) -> Tensor:
        """A new tensor made from `source` alone. From a parameter, it is made again only when that changes."""
        if not self.caches(source):
            return build(self)
        shared, key = self.shared, (name, source.identity)
        if key not in shared.derived:
            result = build(plan := KernelPlan(shared))
            shared.caches[result.buffer] = WeightCache(shared, plan.ops, {result.buffer})
            shared.derived[key] = result
        return shared.derived[key]

    def density(self, expr: Expr | float) -> float:
        """A guess at the share of values that are not zero, after rectifiers and dropout. It only guides the costs."""
        if not isinstance(expr, Formula):
            return (
                self.shared.densities.get(expr.buffer, 1.0) if isinstance(expr, Tensor) else float(not _is_zero(expr))
            )
        first, *others = expr.operands
        if expr.name == "mul":
            return self.density(first) * self.density(others[0])
        if expr.name == "minimum" and isinstance(others[0], float | int) and others[0] > 0:
            return self.density(first)
        if expr.name == "maximum" and _is_zero(others[0]):
            return 0.5
        if expr.name == "where" and _is_zero(others[1]) and isinstance(first, Formula):
            left, bound = first.operands
            if isinstance(left, Formula) and left.name == "uniform" and isinstance(bound, float):
                return 1 - bound
            return self.density(others[0]) * (0.5 if first.name == "gt" and _is_zero(bound) else 1)
        return 1.0


def _is_zero(operand: Expr | float) -> bool:
    return isinstance(operand, int) and operand == 0
