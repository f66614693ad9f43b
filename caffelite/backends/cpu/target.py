"""The processor that kernels are compiled for, and how work is sized for it."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from caffelite.errors import require
from caffelite.ir.sizes import ceil_div, deferred, round_up
from caffelite.support import cores


@dataclass(frozen=True)
class InstructionSet:
    """A tile's sums, one row of its right operand and a broadcast value all fit in the registers."""

    lanes: int  # floats in a vector
    registers: int
    tile_rows: int
    tile_vectors: int
    memory_cycles: float  # for a float, on one of several busy cores; machines with wider vectors have faster memory
    most_density: float  # up to which skipping zeros pays; wide vectors leave less to gain for the same branches
    most_tile_density: float  # the same for a convolution, whose weights are packed for the dense tile anyway


AVX512 = InstructionSet(
    lanes=16, registers=32, tile_rows=6, tile_vectors=4, memory_cycles=0.5, most_density=0.3, most_tile_density=0.65
)
AVX = InstructionSet(
    lanes=8, registers=16, tile_rows=6, tile_vectors=2, memory_cycles=1, most_density=0.5, most_tile_density=0.5
)
SSE = InstructionSet(
    lanes=4, registers=16, tile_rows=6, tile_vectors=2, memory_cycles=2, most_density=0.5, most_tile_density=0.4
)
NEON = InstructionSet(
    lanes=4, registers=32, tile_rows=6, tile_vectors=4, memory_cycles=2, most_density=0.5, most_tile_density=0.4
)


@dataclass(frozen=True)
class Target:
    """Each kernel carries `cpu` and `features` into LLVM, so Numba's own choice of them does not count."""

    triple: str
    cpu: str
    features: str
    native: InstructionSet
    instructions: InstructionSet  # that kernels are shaped for; LLVM emulates any other than the native one
    level2: int  # floats that a core's second cache holds

    @property
    def is_x86(self) -> bool:
        return self.native is not NEON

    @property
    def has_bf16(self) -> bool:
        if self.is_x86:
            return self.native is AVX512 and "+avx512bf16" in self.features.split(",")
        return self.cpu.startswith(("neoverse-v", "neoverse-n2", "neoverse-n3"))  # LLVM lists few of Arm's features


def _level2_floats() -> int:
    with suppress(OSError, ValueError):
        kilobytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().rstrip("K"))
        return max(256, min(kilobytes, 1024)) * 256
    return 512 * 256


def _detect() -> Target:
    triple, cpu = llvm.get_process_triple(), os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu == "generic" else llvm.get_host_cpu_features().flatten())
    flags = features.split(",")
    native = NEON if "x86_64" not in triple else AVX512 if "+avx512f" in flags else AVX if "+avx" in flags else SSE
    by_lanes, lanes = {each.lanes: each for each in (AVX512, AVX, NEON, native)}, cores.whole_setting("CAFFELITE_LANES")
    require(lanes is None or lanes in by_lanes, f"CAFFELITE_LANES is {lanes}; it must be 4, 8 or 16")
    return Target(triple, cpu, features, native, by_lanes[lanes] if lanes else native, _level2_floats())


TARGET = _detect()
LANES, TILE_ROWS, TILE_VECTORS = (
    TARGET.instructions.lanes,
    TARGET.instructions.tile_rows,
    TARGET.instructions.tile_vectors,
)
PANEL = TILE_VECTORS * LANES  # columns of a tile
LINE = 16  # floats in a cache line
LEVEL2 = TARGET.level2
# These cores issue a dot product of bfloat16 pairs as often as a multiply-add. Later Xeons do so only half as often.
PAIRS_ARE_QUICKER = TARGET.has_bf16 and TARGET.cpu.startswith(("znver", "neoverse", "cooperlake"))


@deferred
def even_size(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest equal pieces of about `most` at most, in whole units."""
    return round_up(ceil_div(total, ceil_div(total, max(most, unit))), unit)


@deferred
def staggered(floats: int) -> int:
    """A pitch of an odd number of cache lines, so that rows spread over all cache sets."""
    return ((floats + LINE - 1) // LINE | 1) * LINE


@deferred
def task_count(cycles: float, per_thread: int = 4) -> int:
    """How many tasks to cut work into: several a thread, to even out delays, but none too small to hand over."""
    worthwhile, threads = int(cycles // 6000), cores.threads
    if threads == 1 or worthwhile < 2:
        return 1
    return worthwhile if worthwhile < threads else min(worthwhile // threads, per_thread) * threads


@deferred
def tasks_for(units: int, cycles: float, per_thread: int = 4) -> int:
    """`task_count`, for work that comes in this many units which cannot be cut."""
    return min(units, task_count(cycles, per_thread))


def describe() -> str:
    return f"{TARGET.cpu} CPU, vectors of {LANES} floats, {cores.threads} thread{'s' * (cores.threads > 1)}"


def describe_bf16() -> str:
    if PAIRS_ARE_QUICKER:
        return "bf16: products use this CPU's bf16 instructions"
    reason = "its bf16 instructions are no quicker" if TARGET.has_bf16 else "caffelite uses no bf16 instructions on it"
    return f"bf16: halves the weights of layers that are bound by memory; the rest runs in float32, since {reason}"
