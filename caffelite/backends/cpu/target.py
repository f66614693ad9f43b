"""The processor that kernels are compiled for, and how work is sized for it."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import takewhile

import llvmlite.binding as llvm

from caffelite.errors import require
from caffelite.ir.sizes import ceil_div, deferred, round_up
from caffelite.support import cores, processor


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
    lanes=8, registers=16, tile_rows=6, tile_vectors=2, memory_cycles=1, most_density=0.5, most_tile_density=0.62
)
SSE = InstructionSet(
    lanes=4, registers=16, tile_rows=6, tile_vectors=2, memory_cycles=2, most_density=0.5, most_tile_density=0.4
)
NEON = InstructionSet(
    lanes=4, registers=32, tile_rows=6, tile_vectors=4, memory_cycles=2, most_density=0.5, most_tile_density=0.4
)


@dataclass(frozen=True)
class Target:
    """What machine code is made for. It says nothing of the model, so all machines that have it can share kernels."""

    name: str
    native: InstructionSet
    cpu: str  # LLVM's name for the instructions
    features: str = ""  # that `cpu` lacks
    needs: str = ""  # of the processor, besides what the targets before it need; the first one marks it
    tuning: str = ""  # the model whose timing orders the instructions, if not `cpu`
    emulated: InstructionSet | None = None
    triple: str = llvm.get_process_triple()

    @property
    def instructions(self) -> InstructionSet:
        """Those that kernels are shaped for. LLVM emulates any other than the native ones."""
        return self.emulated or self.native

    @property
    def label(self) -> str:
        return f"{self.name}-as-{self.emulated.lanes}" if self.emulated else self.name

    @property
    def is_x86(self) -> bool:
        return self.native is not NEON

    @property
    def has_bf16(self) -> bool:
        return self.name.endswith("bf16")


# The Haswell, which alone here lacks PREFETCHW, passes over it.
X86_TARGETS = (
    Target("sse2", SSE, "x86-64"),
    Target("sse4", SSE, "x86-64-v2", needs="sse4.2 sse4.1 ssse3 sse3 cx16 popcnt sahf"),
    Target("avx", AVX, "x86-64-v2", "+avx", needs="avx", tuning="sandybridge"),
    Target("avx2", AVX, "x86-64-v3", "+prfchw", needs="avx2 bmi bmi2 f16c fma lzcnt movbe", tuning="znver3"),
    Target("avx512", AVX512, "x86-64-v4", "+prfchw", needs="avx512f avx512bw avx512cd avx512dq avx512vl"),
    Target("avx512-bf16", AVX512, "x86-64-v4", "+prfchw,+avx512bf16", needs="avx512bf16", tuning="znver4"),
)
ARM_TARGETS = (
    Target("neon", NEON, "apple-m1" if sys.platform == "darwin" else "cortex-a72", "-aes,-sha2,-crc"),
    Target("neon-bf16", NEON, "neoverse-n1", "+bf16", needs="bf16"),
)
IS_X86 = Target.triple.startswith("x86_64")
TARGETS = {each.name: each for each in (X86_TARGETS if IS_X86 else ARM_TARGETS)}


def targets_of(features: Collection[str]) -> list[str]:
    """The names of the targets that a processor with these features can run, from the oldest."""
    return [each.name for each in takewhile(lambda each: {*each.needs.split()} <= {*features}, TARGETS.values())]


def best_target(cpu: str, features: Collection[str]) -> str:
    """bf16 counts only where a dot product of its pairs issues as often as a multiply-add.

    That leaves out Apple's cores, and Xeons that have AVX512-FP16. Only AMD has SSE4a.
    """
    is_quick = "sse4a" in features or "avx512fp16" not in features if IS_X86 else cpu.startswith(("neoverse", "grace"))
    best = targets_of(features)[-1]
    return best if is_quick else best.removesuffix("-bf16")


def _host_features() -> set[str]:
    if IS_X86:
        return {name for name, is_there in llvm.get_host_cpu_features().items() if is_there}
    return {"bf16"} if processor.has_arm_bf16() else set()  # LLVM lists few of Arm's


def _default_target() -> str:
    """Numba's variables may hold it down, as they do Numba's own code."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or HOST_CPU
    listed = os.environ.get("NUMBA_CPU_FEATURES", "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else None)
    if listed is None:
        return best_target(cpu, HOST_FEATURES)
    usable = targets_of(HOST_FEATURES)
    return [usable[0], *(name for name in usable[1:] if f"+{TARGETS[name].needs.split()[0]}" in listed.split(","))][-1]


def _chosen_target() -> Target:
    name = os.environ.get("CAFFELITE_TARGET", "").strip() or _default_target()
    require(name in TARGETS, f'CAFFELITE_TARGET is "{name}"; on this kind of processor it may be {", ".join(TARGETS)}')
    target, lanes = TARGETS[name], cores.whole_setting("CAFFELITE_LANES")
    by_lanes = {each.lanes: each for each in (AVX512, AVX, NEON, target.native)}
    require(lanes is None or lanes in by_lanes, f"CAFFELITE_LANES is {lanes}; it must be 4, 8 or 16")
    return replace(target, emulated=by_lanes[lanes]) if lanes and lanes != target.native.lanes else target


def require_runnable() -> None:
    """Kernels can be compiled for any target, but another's instructions would kill the process."""
    usable = targets_of(HOST_FEATURES)
    require(
        TARGET.name in usable, f'CAFFELITE_TARGET is "{TARGET.name}"; this processor can run only {", ".join(usable)}'
    )


HOST_CPU, HOST_FEATURES = llvm.get_host_cpu_name(), _host_features()
TARGET = _chosen_target()
LANES, TILE_ROWS, TILE_VECTORS = (
    TARGET.instructions.lanes,
    TARGET.instructions.tile_rows,
    TARGET.instructions.tile_vectors,
)
PANEL = TILE_VECTORS * LANES  # columns of a tile
LINE = 16  # floats in a cache line
LEVEL2 = max(256 << 10, min(processor.level2_bytes() or 512 << 10, 1 << 20)) // 4  # floats in a core's second cache
PAIRS_ARE_QUICKER = TARGET.has_bf16  # of bfloat16, than floats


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
    threads = f"{cores.threads} thread{'s' * (cores.threads > 1)}"
    return f"{HOST_CPU} CPU, {TARGET.name} kernels, vectors of {LANES} floats, {threads}"


def describe_bf16() -> str:
    if PAIRS_ARE_QUICKER:
        return "bf16: products use this CPU's bf16 instructions"
    is_slow = best_target(HOST_CPU, HOST_FEATURES) != targets_of(HOST_FEATURES)[-1]
    reason = "its bf16 instructions are no quicker" if is_slow else "caffelite uses no bf16 instructions on it"
    return f"bf16: halves the weights of layers that are bound by memory; the rest runs in float32, since {reason}"
