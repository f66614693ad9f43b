"""This process's place in an MPI job, and the promise that no rank waits for one that has failed or left.

Every exchange between ranks opens with a roll call, and a process that exits answers one last. A process that fails
may be in the middle of an exchange, so it aborts the job instead.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import logging
import os
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError, import_extra, require
from caffelite.support import cores
from caffelite.support.host import allowed_cores
from caffelite.support.launch import launch
from caffelite.support.log import log

PRESENT, LEAVING = 0, 1
LAST_WORDS_SECONDS = 0.2  # for the launcher to pass on the error message, which an abort would overtake


def _load_mpi(purpose: str) -> Any:
    import_extra("mpi4py", "mpi", purpose)
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise CaffeError(
            f"{purpose} needs an MPI library, and mpi4py could load none ({str(error).partition(chr(10))[0]}). "
            "Load the module of the MPI whose launcher you use, or: pip install mpich"
        ) from error


class World:
    def __init__(self) -> None:
        expected = launch().ranks
        self.mpi = _load_mpi(f"Training on {expected} processes")
        self.comm = self.mpi.COMM_WORLD.Dup()  # the script's own messages cannot meet ours
        self.rank, self.count = self.comm.rank, self.comm.size
        require(
            self.count == expected,
            f"the launcher started {expected} processes, but MPI sees {self.count}. Use the mpiexec of the MPI "
            "library that mpi4py loads, or give srun --mpi=pmi2 or --mpi=pmix",
        )
        self.failed = False
        self._report, sys.excepthook = sys.excepthook, self._report_and_abort
        atexit.register(self._leave, os.getpid())
        if self.rank:
            log.setLevel(logging.ERROR)
        self._share_cores()

    def _share_cores(self) -> None:
        """Split the cores among the ranks of this host that the launcher has let run on them."""
        host = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED)
        own = allowed_cores()
        rivals = sum(bool(own & theirs) for theirs in host.allgather(own))
        host.Free()
        cores.share = max(1, cores.CORES // rivals)
        if not os.environ.get("CAFFELITE_THREADS"):
            cores.set_threads(min(cores.threads, cores.share))

    def roll_call(self, answer: int = 0) -> list[int]:
        """Wait for all ranks, and return each one's answer."""
        require(not self.failed, "an earlier error has put the ranks out of step; start the job again")
        states, answers = self._call(PRESENT, answer).T.tolist()
        if LEAVING in states:
            self.failed = True
            raise CaffeError(f"rank {states.index(LEAVING)} has exited, but rank {self.rank} is still training")
        return list(answers)

    def _call(self, state: int, answer: int) -> Array:
        table = np.empty((self.count, 2), np.int64)
        self.comm.Allgather(np.array([state, answer], np.int64), table)
        return table

    def start_sum(self, array: Array) -> Any:
        """Begin to replace the array by its sum over all ranks, and return the request."""
        return self.comm.Iallreduce(self.mpi.IN_PLACE, array)

    def average(self, arrays: Iterable[Array]) -> None:
        arrays = list(arrays)
        for array in arrays:
            array *= 1 / self.count
        self.mpi.Request.Waitall([self.start_sum(array) for array in arrays])

    def _report_and_abort(self, *exception: Any) -> None:
        self._report(*exception)
        self._abort()

    def _leave(self, pid: int) -> None:
        if (
            pid == os.getpid()
            and not self.mpi.Is_finalized()
            and (self.failed or PRESENT in self._call(LEAVING, 0).T[0])
        ):
            self._abort()

    def _abort(self) -> None:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(LAST_WORDS_SECONDS)
        finally:
            self.mpi.COMM_WORLD.Abort(1)


@functools.cache
def join_world() -> World:
    return World()
