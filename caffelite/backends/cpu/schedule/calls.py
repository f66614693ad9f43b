"""What operations turn into on their way to running: kernel calls, and the groups that share a pass over memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from caffelite.backends.cpu.compiler.jit import Address
from caffelite.blob import Shape
from caffelite.ir.operations import Host, Operation, Statement
from caffelite.ir.tensor import Buffer, Tensor, dense_strides


class Halves(Tensor):
    """A view of bfloat16 values, two to each float of the buffer. Only kernels and statements can use it."""

    __slots__ = ()

    @staticmethod
    def like(x: Tensor) -> Halves:
        return Halves(Buffer((x.size + 1) // 2), x.shape, dense_strides(x.shape, x.order))


def value_bytes(tensor: Tensor) -> int:
    return 2 if isinstance(tensor, Halves) else tensor.buffer.dtype.itemsize


class Call(NamedTuple):
    """A kernel's address and its arguments: sizes, tensors, tables, nested tuples, and lists (by address)."""

    function: Address
    arguments: tuple[Any, ...]
    tasks: int
    scratch: int = 0  # floats for each thread


@dataclass(frozen=True, eq=False)
class Table:
    """An argument of `size` 64-bit words. The kernel `function(table, *arguments)` fills it for each input size."""

    function: Address
    arguments: tuple[Any, ...]
    size: int


@dataclass(eq=False)
class Native(Operation):
    """Kernel calls, which `lower(fused)` prepares once it is known which pointwise statements follow them.

    With `columns`, the first output is a matrix whose columns are those axes. The kernel hands it over block by block,
    and the fused statements run on each block while it is in cache.
    """

    written = ("outputs",)

    outputs: list[Tensor]
    lower: Callable[[Any], Sequence[Call]]
    inputs: list[Tensor]
    columns: Shape | None

    @property
    def reads(self) -> list[Tensor]:
        return self.inputs

    @property
    def writes(self) -> list[Tensor]:
        return self.outputs


@dataclass(eq=False, slots=True)
class Group:
    """What runs as one pass over memory: an operation, the statements fused into it, or both."""

    head: Native | Host | None
    shape: Shape | None  # of the statements that may join
    statements: list[Statement] = field(default_factory=list)
    transient: set[Buffer] = field(default_factory=set)  # written here and needed nowhere else

    @property
    def ops(self) -> list[Operation]:
        return [self.head, *self.statements] if self.head else [*self.statements]

    @property
    def owners(self) -> list[int]:
        return list(dict.fromkeys(op.owner for op in self.ops))
