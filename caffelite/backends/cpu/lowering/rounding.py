"""Copies of a product's operands in bfloat16, as pairs of neighbours along the depth (see `compiler/bf16.py`).

A copy is a statement like any other, so it fuses into the kernel that makes the operand. If only products read that
operand, its float32 values are never stored.
"""

from __future__ import annotations

from caffelite.backends.cpu import target
from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.schedule.calls import Halves
from caffelite.ir.operations import Precision, Statement
from caffelite.ir.sizes import always_equal, is_open
from caffelite.ir.tensor import Formula, Tensor, dense_strides

LEAST_DEPTH = 16  # of a product, to pay for rounding its operands


def pays(precision: Precision, depth: int) -> bool:
    """Whether a product may take pairs, and is quicker for it."""
    return precision == "bf16" and target.PAIRS_ARE_QUICKER and depth >= LEAST_DEPTH


def paired(plan: KernelPlan, x: Tensor, axis: int) -> Tensor:
    """A tensor of pairs, half as long on `axis`. An odd value at the end is paired with 0."""
    copies, name = plan.rounded.setdefault(x.buffer, {}), (x.identity, axis)
    if name not in copies:
        length = x.shape[axis]
        shape = (*x.shape[:axis], (length + 1) // 2, *x.shape[axis + 1 :])
        if x.is_innermost(axis) and not is_open(length) and length % 2 == 0:
            order = (*(other for other in x.order if other != axis), axis)
            pairs = Tensor.empty(shape, order)
            _round_into(plan, Halves(pairs.buffer, x.shape, dense_strides(x.shape, order)), x)
        else:
            pairs, whole = Tensor.empty(shape, x.order), length // 2
            firsts, seconds = (x.narrow(axis, start, whole, 2) for start in (0, 1))
            plan.assign_part(pairs.narrow(axis, 0, whole), Formula("pair", firsts, seconds))
            if length % 2:
                plan.assign_part(pairs.narrow(axis, whole, 1), Formula("pair", x.narrow(axis, length - 1, 1), 0))
        copies[name] = pairs
    return copies[name]


def _round_into(plan: KernelPlan, halves: Halves, x: Tensor) -> None:
    """A tensor that is made in parts, as Concat's is, is rounded part by part, where each of them is made."""
    writers = plan.writers[x.buffer]
    parts = [op for op in writers if isinstance(op, Statement) and op.kind == "part"]
    is_whole = always_equal((x.offset, x.size, x.strides), (0, x.buffer.size, halves.strides))
    if not (is_whole and 0 < len(parts) == len(writers)):
        plan.assign(halves, x)
        return
    for part in parts:
        own = part.result
        twin = Statement(halves.view(own.shape, own.strides, own.offset), "part", part.expr, part.shape)
        twin.owner = part.owner
        plan.ops.insert(plan.ops.index(part) + 1, twin)
