"""The processor's kinds of core and their caches, as Linux, Windows and macOS describe them."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

DEVICES = Path("/sys/devices")
EFFICIENCY_SPEED = 0.4  # of such a core beside a performance core: half the vector units, at a lower clock
PROCESSOR_CORE, CACHE = 0, 2  # Windows' LOGICAL_PROCESSOR_RELATIONSHIP
AT_HWCAP2, HWCAP2_BF16 = 26, 1 << 14


def worthwhile_threads(speeds: Sequence[float]) -> int:
    """How many of the quickest threads finish soonest, if each step waits for an equal share from the slowest."""
    rates = [count * speed for count, speed in enumerate(sorted(speeds, reverse=True), 1)]
    return 1 + rates.index(max(rates))


def thread_speeds(allowed: Collection[int]) -> list[float]:
    """Of each hardware thread while all are busy, in any unit. `allowed` has their numbers."""
    if sys.platform == "win32":
        return windows_speeds(_windows_records(PROCESSOR_CORE))
    if sys.platform == "darwin":
        is_mixed = _sysctl("hw.perflevel1.name").startswith(b"Efficiency")
        slow = _sysctl_number("hw.perflevel1.logicalcpu") * is_mixed
        return [1.0] * (len(allowed) - slow) + [EFFICIENCY_SPEED] * slow
    speeds = _linux_core_speeds(allowed)
    if len(set(speeds.values())) == 1:
        return [1.0] * len(allowed)
    return [speed / max(1, len(siblings(number) & {*allowed})) for number, speed in speeds.items()]


def level2_bytes() -> int:
    """A performance core's share of its second cache, or 0 if the system does not say."""
    if sys.platform == "win32":
        return windows_level2(_windows_records(PROCESSOR_CORE), _windows_records(CACHE))
    if sys.platform == "darwin":
        size = _sysctl_number("hw.perflevel0.l2cachesize") or _sysctl_number("hw.l2cachesize")
        is_apple = _sysctl_number("hw.optional.arm64")  # Intel's cores share it only between their own threads
        return size // ((is_apple and _sysctl_number("hw.perflevel0.cpusperl2")) or 1)
    speeds = _linux_core_speeds(range(os.cpu_count() or 1))
    number = max(speeds, key=speeds.__getitem__)
    for cache in (f"system/cpu/cpu{number}/cache/index{index}" for index in range(4)):
        kilobytes = _read(f"{cache}/size").removesuffix("K")
        if _read(f"{cache}/level") == "2" and kilobytes.isdecimal():
            users = len(_numbers(f"{cache}/shared_cpu_list")) // len(siblings(number))
            return 1024 * int(kilobytes) // max(1, users)
    return 0


def has_arm_bf16() -> bool:
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(AT_HWCAP2)) & HWCAP2_BF16)
    return sys.platform == "darwin" and _sysctl_number("hw.optional.arm.FEAT_BF16") > 0


def siblings(number: int) -> set[int]:
    """The hardware threads of this one's core, on Linux."""
    return _numbers(f"system/cpu/cpu{number}/topology/thread_siblings_list") or {number}


def socket_of(number: int) -> str:
    return _read(f"system/cpu/cpu{number}/topology/physical_package_id")


def _read(name: str) -> str:
    with suppress(OSError):
        return (DEVICES / name).read_text().strip()
    return ""


def _numbers(name: str) -> set[int]:
    """From a file that holds a list such as 0-3,8."""
    ranges = (part.split("-") for part in _read(name).split(",") if part)
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _linux_core_speeds(numbers: Collection[int]) -> dict[int, float]:
    if atoms := _numbers("cpu_atom/cpus"):
        return {number: EFFICIENCY_SPEED if number in atoms else 1 for number in numbers}
    return {number: int(_read(f"system/cpu/cpu{number}/cpu_capacity") or 1024) for number in numbers}


def _sysctl(name: str) -> bytes:
    """Empty if this Mac has no such setting."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def _windows_records(relationship: int) -> bytes:
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records. The first call gives their size."""
    ask, size = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_uint32()  # type: ignore[attr-defined]
    ask(relationship, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    return records.raw if ask(relationship, records, ctypes.byref(size)) else b""


def _fields(layout: str, records: bytes) -> Iterator[tuple[int, ...]]:
    """What each record holds after its kind and its size."""
    start = 0
    while start < len(records):
        size, *fields = struct.unpack_from("<4xI" + layout, records, start)
        yield tuple(fields)
        start += size


def _windows_cores(records: bytes) -> list[tuple[int, ...]]:
    """Each one's class, which is higher for quicker cores, the mask of its threads, and their group."""
    return list(_fields("xB22xQH", records))


def windows_speeds(core_records: bytes) -> list[float]:
    cores = [(kind, mask.bit_count()) for kind, mask, _ in _windows_cores(core_records)] or [(0, os.cpu_count() or 1)]
    quickest = max(cores)[0]
    return [(1 if kind == quickest else EFFICIENCY_SPEED) / threads for kind, threads in cores for _ in range(threads)]


def windows_level2(core_records: bytes, cache_records: bytes) -> int:
    _, threads, own_group = max(_windows_cores(core_records), default=(0, 0, 0))
    for level, size, users, group in _fields("B3xI24xQH", cache_records):
        if level == 2 and group == own_group and users & threads:
            return size // max(1, users.bit_count() // threads.bit_count())
    return 0
