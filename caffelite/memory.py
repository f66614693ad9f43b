"""Refuses work that cannot fit in memory, before any of it is allocated."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from caffelite.errors import CaffeError


@cache
def memory_limit() -> float:
    """The bytes that this process may use: the machine's memory, or its container's share."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, then v1
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def require_memory(size: int, largest: Callable[[], str]) -> None:
    """`largest` names the layer that needs the most."""
    if size > memory_limit():
        raise CaffeError(
            f"the net needs {size / 2**30:,.1f} GiB of memory, and there is {memory_limit() / 2**30:,.1f} GiB. "
            f"The largest part is at {largest()}. Use a smaller batch or input."
        )
