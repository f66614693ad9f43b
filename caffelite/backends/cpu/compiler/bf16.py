"""bfloat16 in the kernel language. It is the upper half of a float32, so it has the same range and 8 bits of precision.

A *pair* is two of them in the room of one float, the first in the lower half. Kernels move pairs around as if they were
floats, and only `dot` looks inside. Without the processor's instructions, all of this is done with shifts.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import F32, I32, Pointer, Value
from caffelite.backends.cpu.target import LANES, TARGET

I16 = ir.IntType(16)
QUIET_NAN = 0x7FC0


def _has_instructions(vector: Value) -> bool:
    return TARGET.has_bf16 and vector.width == TARGET.native.lanes


def _reinterpreted(vector: Value, element: Any, width: int) -> Value:
    return Value(dsl.builder.bitcast(vector.ir, ir.VectorType(element, width)))


def rounded(values: Value) -> Value:
    """The 16 bits of the nearest bfloat16, with ties to even."""
    if TARGET.is_x86 and _has_instructions(values):
        return dsl.intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(I16, values.width), values.ir)
    bits = values.convert("bitcast", I32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return dsl.select(values.equals(values), nearest, QUIET_NAN).convert("trunc", I16)


def _side_by_side(first: Value, second: Value) -> Value:
    if TARGET.is_x86 and _has_instructions(first):
        both = ir.VectorType(I16, 2 * first.width)
        return dsl.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", both, second.ir, first.ir)
    return dsl.shuffle(rounded(first), rounded(second), range(2 * first.width))


def pair(first: Value, second: Value) -> Value:
    """A pair in each lane, from that lane of both vectors."""
    width = max(first.width, second.width)
    first, second = first.spread(width), second.spread(width)
    if not (TARGET.is_x86 and _has_instructions(first)):
        low, high = (rounded(values).convert("zext", I32) for values in (first, second))
        return (low | high << 16).convert("bitcast", F32)
    both = _side_by_side(first, second)
    return _reinterpreted(dsl.shuffle(both, both, [i // 2 + i % 2 * width for i in range(2 * width)]), F32, width)


def load_pairs(values: Pointer) -> Value:
    """A vector of pairs, from twice as many neighbouring floats."""
    return _reinterpreted(_side_by_side(values.load(), (values + LANES).load()), F32, LANES)


def unpaired(pairs: Value) -> tuple[Value, Value]:
    bits = pairs.convert("bitcast", I32)
    return (bits << 16).convert("bitcast", F32), (bits & -0x10000).convert("bitcast", F32)


def dot(left: Value, right: Value, total: Value) -> Value:
    """In each lane, `total` plus the products of the first halves and of the second halves."""
    left = left.spread(total.width)
    if not _has_instructions(total):
        for a, b in zip(unpaired(left), unpaired(right)):
            total = dsl.fma(a, b, total)
        return total
    # llvmlite has no bfloat type. LLVM still reads these signatures from before it had one.
    if TARGET.is_x86:
        name, operands = "llvm.x86.avx512bf16.dpbf16ps.512", [_reinterpreted(x, I32, 16) for x in (left, right)]
    else:
        name = "llvm.aarch64.neon.bfdot.v4f32.v16i8"
        operands = [_reinterpreted(x, ir.IntType(8), 16) for x in (left, right)]
    return dsl.intrinsic(name, total.ir.type, total.ir, *(operand.ir for operand in operands))


class HalfPointer(Pointer):
    """Points to bfloat16 values, which it loads and stores as floats."""

    @staticmethod
    def to(place: Pointer) -> HalfPointer:
        return HalfPointer(place.address.pointer(I16).ir, I16)

    def load(self, width: int = LANES) -> Value:
        return (super().load(width).convert("zext", I32) << 16).convert("bitcast", F32)

    def store(self, value: Value) -> None:
        super().store(rounded(value))


class PairPointer(Pointer):
    """Fills pairs in two visits. An even step of the depth clears the second halves, and the next one sets them."""

    is_second: Value

    @staticmethod
    def to(pairs: Pointer, step: Value) -> PairPointer:
        pointer = PairPointer(pairs.ir, F32)
        pointer.is_second = step & 1
        return pointer

    def __add__(self, offset: Any) -> PairPointer:
        return PairPointer.to(super().__add__(offset), self.is_second)

    def store(self, value: Value) -> None:
        bits = rounded(value).convert("zext", I32)
        for is_second in dsl.either(self.is_second > 0):
            super().store(
                (self.load().convert("bitcast", I32) & 0xFFFF | bits << 16 if is_second else bits).convert(
                    "bitcast", F32
                )
            )
