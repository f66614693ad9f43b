"""What a solver asks of the processes that train with it, and the answers of one that trains alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import TypeVar

from caffelite.blob import Array
from caffelite.net import Net
from caffelite.solvers.resume import LayerStates
from caffelite.solvers.scores import Tally
from caffelite.solvers.signals import Requests
from caffelite.solvers.update import NewPath, UpdatePath
from caffelite.support.launch import launch

Value = TypeVar("Value")


class ProcessGroup:
    """All ranks make the same calls in the same order. An exception that leaves a `with` block fails the job."""

    rank, count = 0, 1

    def __init__(self) -> None:
        self.requests = Requests()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        pass

    def share_seed(self) -> None:
        """Make the nets that are built next the same on all ranks."""

    def divide(self, net: Net, test_nets: list[Net]) -> None:
        """Give this rank's layers their share of the records."""

    @property
    def new_path(self) -> NewPath:
        return UpdatePath

    def agree(self, wish: bool = True) -> bool:
        """Whether all ranks have this wish. They also learn of each other's signals."""
        return wish

    def average_pass(self, loss: float) -> float:
        """Average the running statistics, and return the mean of the ranks' losses."""
        return loss

    def test_rounds(self, net: Net, batches: int) -> Iterator[bool]:
        """For each round of a test, whether this rank runs a batch in it."""
        return (True for _ in range(batches))

    def pool(self, tally: Tally) -> None:
        """Add the other ranks' batches to a test."""

    def from_leader(self, value: Value) -> Value:
        return value

    def copy_from_leader(self, net: Net, history: Iterable[Array] = ()) -> None:
        """Give all ranks the weights and the history of rank 0."""

    def prepare_snapshot(self, nets: list[Net], history: list[Array]) -> list[list[LayerStates]]:
        """For each rank after the first, and each of its nets, the layers' states that differ from rank 0's."""
        return []


def join_group() -> ProcessGroup:
    if launch().ranks <= 1:
        return ProcessGroup()
    from caffelite.solvers.mpi.ranks import Ranks

    return Ranks()
