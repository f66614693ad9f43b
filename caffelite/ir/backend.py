"""What a back end offers. Whoever runs a net needs only this, and layers and solvers need none of it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol

from caffelite.blob import Array
from caffelite.ir.operations import Operation
from caffelite.ir.sizes import Binding, Tape
from caffelite.ir.tensor import Buffer, Tensor


class Program(Protocol):
    """Compiled operations. They run in fused groups, each of which does the work of one or more layers."""

    inputs: set[Buffer]  # that it reads, and that something else must have written

    def resize(self, binding: Binding) -> None:
        """Get ready to run at these sizes: give memory to the inputs and the kept buffers, or refuse for lack of it."""

    def refresh(self) -> None:
        """Bring whatever it caches of the parameters up to date with their buffers' versions."""

    def run(self) -> None: ...

    def run_timed(self) -> list[tuple[list[int], float]]:
        """Run, and return each group's layers and seconds."""

    def describe(self) -> list[tuple[list[int], str]]:
        """Each group's layers and its kernel calls."""

    @property
    def held_bytes(self) -> int:
        """The memory of its own that it keeps between runs."""


class Backend(Protocol):
    """One serves one net, whose programs never run at the same time."""

    def compile(self, ops: Sequence[Operation], keep: Collection[Buffer], tape: Tape, places: Sequence[str]) -> Program:
        """A program for the operations that lead to `keep` or to external buffers. `places` names layers in errors."""

    def describe(self) -> str:
        """The processor, and all else that decides how results are rounded."""

    def copy_in(self, tensor: Tensor, array: Array) -> None:
        """Give a tensor, with no open size, the values of a blob's array."""

    def copy_out(self, tensor: Tensor, array: Array) -> None: ...

    def move(self, buffer: Buffer, memory: Array) -> None:
        """From now on, find an external buffer's values in other memory."""
