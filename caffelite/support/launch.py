"""What `mpiexec` or `srun` has told this process about its job, and which cores it gets. This needs no MPI library."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from caffelite.support.processor import siblings, socket_of

# Slurm comes last, since mpiexec inside an allocation starts its own helpers with srun. SLURM_NTASKS would not do:
# a batch script has it even where it starts a single process.
OPEN_MPI, MVAPICH, PMI, SLURM = VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
OPEN_MPI_ON_HOST = ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
OPEN_MPI_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted")
CHOSEN_BINDING = ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy")


class Launch(NamedTuple):
    rank: int = 0
    ranks: int = 1


def _read(names: tuple[str, str]) -> Launch | None:
    rank, ranks = (os.environ.get(name, "") for name in names)
    return Launch(int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks) else None


def launch() -> Launch:
    for names in VARIABLES:
        # srun may set PMI's variables too. MPICH's mpiexec sets one more.
        is_from_srun = names == SLURM or (names == PMI and "MPI_LOCALRANKID" not in os.environ)
        if found := _read(names):
            return Launch() if is_from_srun and found.rank == 0 and _was_typed_into_srun() else found
    return Launch()


def _was_typed_into_srun() -> bool:
    """Whether the shell of `srun --pty` started this process. It gives each command a process group of its own.

    A job that srun starts from that shell inherits the terminal's variable, but stays in its task's group.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with suppress(KeyError, ValueError, OSError):
        return os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    return True


def take_share_of_host() -> None:
    """Unasked, Open MPI binds a rank to one core. Take an equal share of the cores that the launcher has instead."""
    on_host = _read(OPEN_MPI_ON_HOST)
    if not on_host or not hasattr(os, "sched_setaffinity") or any(map(os.environ.get, CHOSEN_BINDING)):
        return
    with suppress(OSError):
        own = os.sched_getaffinity(0)
        if own <= siblings(min(own)):
            cores = sorted(_launchers_cores(), key=lambda number: (socket_of(number), min(siblings(number)), number))
            rank, ranks = on_host
            if len(cores) // ranks > len(own):
                os.sched_setaffinity(0, cores[rank * len(cores) // ranks : (rank + 1) * len(cores) // ranks])


def _launchers_cores() -> set[int]:
    """Scripts may lie between it and this process."""
    process = os.getppid()
    while process:
        name, _, rest = Path(f"/proc/{process}/stat").read_text(errors="replace").partition("(")[2].rpartition(")")
        if name.startswith(OPEN_MPI_LAUNCHERS):
            return os.sched_getaffinity(process)
        process = int(rest.split()[1])
    return set()
