"""The product of two matrices in any layout, by whichever kernel moves the least memory."""

from __future__ import annotations

from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.dots import multiply_few
from caffelite.backends.cpu.kernels.gemm import LEAST_ROWS, MOST_KEPT_ROWS, depth_parts, multiply
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.sparse import WIDTH, multiply_sparse, multiply_sparse_row
from caffelite.backends.cpu.kernels.streamed import multiply_streamed
from caffelite.backends.cpu.kernels.transposition import add_transposed
from caffelite.backends.cpu.lowering import rounding
from caffelite.backends.cpu.schedule.calls import Halves
from caffelite.backends.cpu.target import LANES, LEVEL2, TARGET
from caffelite.ir.operations import MatMul
from caffelite.ir.sizes import ceil_div
from caffelite.ir.tensor import Tensor, is_one

MOST_HALVED_ROWS = 4  # with more, widening each weight again for each row costs more than reading half as much saves


def matmul(plan: KernelPlan, op: MatMul) -> None:
    a, b, result = op.a, op.b, op.result
    (rows, depth), columns, density = a.shape, b.shape[1], plan.density(a)
    halves = op.precision == "bf16" and plan.caches(b) and b.size > LEVEL2 and rows <= MOST_HALVED_ROWS
    paired = rounding.pays(op.precision, depth) and rows > MOST_HALVED_ROWS and columns >= LANES
    if is_one(rows) and density < 1 and plan.caches(b) and b.size > 8 * LEVEL2:
        multiply_sparse_row(plan, a, b, result, halves)
    elif halves:
        multiply_few(plan, plan.contiguous(a), plan.derived("halves", b, lambda plan: _halved(plan, b)), result)
    elif b.is_innermost(0) and rows < min(LANES, 12) and not (paired and plan.caches(b)):
        multiply_few(plan, plan.contiguous(a), b, result)
    elif density <= TARGET.instructions.most_density and columns >= 2 * WIDTH and rows >= 16 and depth >= 16:
        multiply_sparse(plan, a, b, result)
    elif b.is_innermost(0) and rows < columns and not paired:  # the larger operand needs no packing on the left
        parts = depth_parts(1, columns, depth, rows, ceil_div(columns, 2 * LEAST_ROWS))
        partials = Tensor.empty((parts, columns, rows))
        multiply(plan, Matrices.single(b.T), Matrices.single(a.T), partials, (2,), parts)
        add_transposed(plan, partials.transpose(0, 2, 1), result)
    else:
        a = rounding.paired(plan, a, 1) if paired else a
        if not plan.caches(b) and rows <= MOST_KEPT_ROWS:
            multiply_streamed(plan, Matrices.single(a, paired), Matrices.single(b), result, (1,), paired=paired)
        else:  # one small copy of a transposed `a` spares each tile a cache line for every step
            a = plan.contiguous(a) if not a.is_innermost(1) and columns >= 256 else a
            multiply(plan, Matrices.single(a, paired), Matrices.single(b), result, (1,))


def _halved(plan: KernelPlan, b: Tensor) -> Tensor:
    """A copy in bfloat16 that is contiguous along the depth."""
    copy = Halves.like(Tensor.empty(b.shape, (1, 0)))
    plan.assign(copy, b)
    return copy
