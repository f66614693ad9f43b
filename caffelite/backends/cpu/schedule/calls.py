"""The operations that a plan records, and the kernel calls that they become."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from caffelite.blob import Shape
from caffelite.ir.tensor import Buffer, Expr, Tensor


class Call(NamedTuple):
    """A kernel's address and its arguments: numbers, tensors, NumPy tables, nested tuples, and lists (by address)."""

    function: int
    arguments: tuple[Any, ...]
    tasks: int
    scratch: int = 0  # floats for each thread


@dataclass(eq=False, slots=True)
class Statement:
    """`target = expr` for each element of `shape`.

    A "part" is a store that no other store to the buffer overlaps. A "sum" adds up all but axis 1, and
    "moments" gives the mean and the variance over those axes, computed in float64, as the target's two rows.
    """

    kind: Literal["store", "part", "sum", "moments"]
    target: Tensor
    expr: Expr | float
    shape: Shape
    reads: list[Tensor]
    owner: int = 0

    @property
    def writes(self) -> list[Tensor]:
        return [self.target]

    @property
    def reduces(self) -> bool:
        return self.kind in ("sum", "moments")


@dataclass(eq=False, slots=True)
class Native:
    """Kernel calls, which `lower(fused)` prepares once it is known what follows them.

    With `columns`, the first tensor written is a matrix whose columns are those axes. The kernel hands it to the fused
    block by block, and the fused applies the pointwise statements that were fused in while the block is in cache.
    """

    lower: Callable[[Any], Sequence[Call]]
    reads: list[Tensor]
    writes: list[Tensor]
    columns: Shape | None = None
    owner: int = 0


@dataclass(eq=False, slots=True)
class Host:
    """A Python function of NumPy views: those that it reads, then those that it writes."""

    function: Callable[..., None]
    reads: list[Tensor]
    writes: list[Tensor]
    owner: int = 0


Op = Statement | Native | Host


@dataclass(eq=False, slots=True)
class Group:
    """What runs as one pass over memory: an operation, the statements fused into it, or both."""

    head: Native | Host | None
    shape: Shape | None  # of the statements that may join
    statements: list[Statement] = field(default_factory=list)
    transient: set[Buffer] = field(default_factory=set)  # written here and needed nowhere else

    @property
    def ops(self) -> list[Op]:
        return [self.head, *self.statements] if self.head else [*self.statements]
