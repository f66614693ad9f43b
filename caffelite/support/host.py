"""What the machine gives this process: cores, memory and file systems.

A container's share is in its cgroup files, which psutil does not read. loky reads only the share of the cores.
"""

from __future__ import annotations

import ctypes
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path, PurePosixPath

from caffelite.errors import CaffeError

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNTS = Path("/proc/self/mountinfo")
NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "fuse.gluster")


def allowed_cores() -> set[int]:
    """The numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroups and all above them, each of which may set a limit, as Slurm's and systemd's do.

    A container may have its own group at the root, while it is listed under the host's name for it.
    """
    places = {CGROUP: "/", CGROUP / controller: "/"}  # cgroup v2, then v1
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text(errors="surrogateescape").splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                places[CGROUP / controller if controllers else CGROUP] = place
    for root, place in places.items():
        own = PurePosixPath(place.lstrip("/"))
        yield from (root / group for group in (own, *own.parents) if ".." not in group.parts)


def usable_cores() -> int:
    """How many cores this process can keep busy: those that it may run on, or the least quota that it is under."""
    cores = len(allowed_cores())
    for group, files in product(_groups("cpu"), (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        with suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
            quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _installed_memory() -> float:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        return status[1] if ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status) else math.inf
    with suppress(ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


@cache
def memory_limit() -> float:
    """The bytes that this process may use: the machine's memory, or the least share that it is under."""
    limits = [_installed_memory()]
    for group, name in product(_groups("memory"), ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):
            limits.append(int((group / name).read_text()))
    return min(limits)


def require_memory(size: int, largest: Callable[[], str]) -> None:
    """Refuse work that cannot fit, before any of it is allocated. `largest` names the layer that needs the most."""
    if size > memory_limit():
        raise CaffeError(
            f"the net needs {size / 2**30:,.1f} GiB of memory, and there is {memory_limit() / 2**30:,.1f} GiB. "
            f"The largest part is at {largest()}. Use a smaller batch or input."
        )


def is_on_network(path: Path) -> bool:
    """Whether the file is on a file system that several machines share, as far as Linux and Windows tell."""
    if sys.platform == "win32":
        return path.resolve().drive.startswith("\\\\")  # a mapped drive resolves to its share
    if not MOUNTS.exists():
        return False
    device = path.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = (line.split(" - ", 1) for line in MOUNTS.read_text(errors="replace").split("\n") if line)
    return any(place.split()[2] == number and kind.startswith(NETWORK_FILE_SYSTEMS) for place, kind in mounts)
