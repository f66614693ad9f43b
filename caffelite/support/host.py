"""What the machine gives this process: cores, memory and file systems.

A container's share is in its cgroup files, which psutil does not read. loky reads only the share of the cores.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from caffelite.errors import CaffeError

CGROUP = Path("/sys/fs/cgroup")
MOUNTS = Path("/proc/self/mountinfo")
NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "fuse.gluster")


def allowed_cores() -> set[int]:
    """The numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many cores this process can keep busy: those that it may run on, or its container's quota."""
    cores = len(allowed_cores())
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        with suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in files).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


@cache
def memory_limit() -> float:
    """The bytes that this process may use: the machine's memory, or its container's share."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, then v1
        with suppress(OSError, ValueError):
            limits.append(int((CGROUP / name).read_text()))
    return min(limits)


def require_memory(size: int, largest: Callable[[], str]) -> None:
    """Refuse work that cannot fit, before any of it is allocated. `largest` names the layer that needs the most."""
    if size > memory_limit():
        raise CaffeError(
            f"the net needs {size / 2**30:,.1f} GiB of memory, and there is {memory_limit() / 2**30:,.1f} GiB. "
            f"The largest part is at {largest()}. Use a smaller batch or input."
        )


def is_on_network(path: Path) -> bool:
    """Whether Linux lists the file's device as a file system that several machines share."""
    if not MOUNTS.exists():
        return False
    device = path.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = (line.split(" - ", 1) for line in MOUNTS.read_text(errors="replace").split("\n") if line)
    return any(place.split()[2] == number and kind.startswith(NETWORK_FILE_SYSTEMS) for place, kind in mounts)
