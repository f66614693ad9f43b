"""pycaffe's process-wide switches, its log calls and its timer."""

from __future__ import annotations

import functools
from time import perf_counter

from caffelite.errors import CaffeError, require
from caffelite.support.launch import launch
from caffelite.support.log import log as logger
from caffelite.support.log import set_level

_solvers = {"count": launch().ranks, "rank": launch().rank}


def set_mode_cpu() -> None:
    """Nets always run on the CPU."""


@functools.cache
def set_mode_gpu() -> None:
    """Say, once, that nets run on the CPU. Scripts call this whatever the machine, so it is no error."""
    logger.warning("A GPU was asked for; caffelite runs on the CPU, with the same results.")


def set_device(device: int) -> None:
    """Accept a GPU's number, which has no effect on the CPU."""


def has_nccl() -> bool:
    return False


class NCCL:
    """Caffe's link between GPUs. `has_nccl()` is false, so making one is an error."""

    def __init__(self, *arguments: object) -> None:
        self.new_uid()

    @staticmethod
    def new_uid() -> str:
        raise CaffeError("NCCL links GPUs, and caffelite runs on the CPU; for several processes, use mpiexec")


def solver_count() -> int:
    """How many processes `mpiexec` or `srun` has started; otherwise 1."""
    return _solvers["count"]


def set_solver_count(count: int) -> None:
    """Record how many solvers share the work, for Python layers that split their data."""
    require(count >= 1, f"the solver count is {count}; it must be at least 1")
    _solvers["count"] = count


def solver_rank() -> int:
    """Which of those processes this is, from 0."""
    return _solvers["rank"]


def set_solver_rank(rank: int) -> None:
    """Record which of the solvers this process is, for Python layers that split their data."""
    require(rank >= 0, f"the solver rank is {rank}; it must be at least 0")
    _solvers["rank"] = rank


def set_multiprocess(enabled: bool) -> None:
    """Accept Caffe's promise of one solver per process, which Python layers do not need here."""


def init_log(level: int = 0, stderr: bool = True) -> None:
    """Show messages from glog's `level` up. Without `stderr`, show errors alone, as glog does."""
    set_level(level if stderr else max(level, 2))


def log(message: object) -> None:
    """Write one line to the training log."""
    logger.info("%s", message, stacklevel=2)


class Timer:
    """A stopwatch: `start()`, `stop()`, then `ms`. It is a context manager too."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        if self._started is None:
            self._started = perf_counter()

    def stop(self) -> None:
        if self._started is not None:
            self._seconds, self._started = perf_counter() - self._started, None

    @property
    def ms(self) -> float:
        """The length of the last run in milliseconds. Reading it stops the timer, as in Caffe."""
        self.stop()
        return self._seconds * 1000

    def __enter__(self) -> Timer:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
