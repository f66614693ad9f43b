"""What the kernels need to know about the processor: vector width, register tile, cache size and thread count."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import llvmlite.binding as llvm

from caffelite.errors import require
from caffelite.support.host import usable_cores


def _setting(name: str) -> int | None:
    text = os.environ.get(name, "").partition(",")[0].strip()
    require(not text or (text.isdecimal() and int(text) > 0), f'{name} is "{text}"; it must be a whole number above 0')
    return int(text) if text else None


def _level2_floats() -> int:
    with suppress(OSError, ValueError):
        kilobytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().rstrip("K"))
        return max(256, min(kilobytes, 1024)) * 256
    return 512 * 256


TRIPLE = llvm.get_process_triple()
IS_X86 = TRIPLE.startswith("x86_64")
CPU = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", "" if CPU == "generic" else llvm.get_host_cpu_features().flatten())

_flags = FEATURES.split(",")
NATIVE_LANES = 16 if "+avx512f" in _flags else 8 if "+avx" in _flags else 4
LANES = _setting("CAFFELITE_LANES") or NATIVE_LANES
require(LANES in (4, 8, 16), f"CAFFELITE_LANES is {LANES}; it must be 4, 8 or 16")
REGISTERS = 32 if LANES == 16 or not IS_X86 else 16

# A tile's sums, one row of its right operand and a broadcast value all stay in registers.
TILE_ROWS = 6
TILE_VECTORS = REGISTERS // 8
PANEL = TILE_VECTORS * LANES
LINE = 16  # floats in a cache line
LEVEL2 = _level2_floats()

CORES = usable_cores()
threads = _setting("CAFFELITE_THREADS") or min(CORES, _setting("OMP_NUM_THREADS") or CORES)


def set_threads(count: int) -> None:
    """Use this many threads in the nets built from now on."""
    global threads
    threads = max(1, count)


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def round_up(total: int, size: int) -> int:
    return ceil_div(total, size) * size


def even_size(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest equal pieces of about `most` at most, in whole units."""
    return round_up(ceil_div(total, ceil_div(total, max(most, unit))), unit)


def staggered(floats: int) -> int:
    """A pitch of an odd number of cache lines, so that rows spread over all cache sets."""
    return (ceil_div(floats, LINE) | 1) * LINE


def task_count(cycles: float, per_thread: int = 4) -> int:
    """How many tasks to cut work into: several a thread, to even out delays, but none too small to hand over."""
    worthwhile = int(cycles // 6000)
    if threads == 1 or worthwhile < 2:
        return 1
    return worthwhile if worthwhile < threads else min(worthwhile // threads, per_thread) * threads


def describe() -> str:
    return f"{CPU} CPU, vectors of {LANES} floats, {threads} thread{'s' * (threads > 1)}"
