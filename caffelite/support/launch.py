"""What `mpiexec` or `srun` has told this process about its job. Reading it needs no MPI library."""

from __future__ import annotations

import os
from typing import NamedTuple

# Slurm comes last, since mpiexec inside an allocation starts its own helpers with srun. SLURM_NTASKS would not do:
# a batch script has it even where it starts a single process.
VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Launch(NamedTuple):
    rank: int = 0
    ranks: int = 1


def launch() -> Launch:
    for names in VARIABLES:
        rank, ranks = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks):
            return Launch(int(rank), int(ranks))
    return Launch()
