"""The product of two matrices in any layout, by whichever kernel moves the least memory."""

from __future__ import annotations

from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels.dots import multiply_few
from caffelite.backends.cpu.kernels.gemm import LEAST_ROWS, MOST_KEPT_ROWS, depth_parts, multiply
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.sparse import WIDTH, multiply_sparse, multiply_sparse_row
from caffelite.backends.cpu.kernels.streamed import multiply_streamed
from caffelite.backends.cpu.kernels.transposition import add_transposed
from caffelite.backends.cpu.target import LANES, LEVEL2, TARGET
from caffelite.ir.sizes import ceil_div
from caffelite.ir.tensor import Tensor, is_one


def matmul(plan: KernelPlan, a: Tensor, b: Tensor, result: Tensor) -> None:
    """`result` is contiguous."""
    (rows, depth), columns, density = a.shape, b.shape[1], plan.density(a)
    if is_one(rows) and density < 1 and plan.caches(b) and b.size > 8 * LEVEL2:
        multiply_sparse_row(plan, a, b, result)
    elif b.is_innermost(0) and rows < min(LANES, 12):
        multiply_few(plan, plan.contiguous(a), b, result)
    elif density <= TARGET.instructions.most_density and columns >= 2 * WIDTH and rows >= 16 and depth >= 16:
        multiply_sparse(plan, a, b, result)
    elif b.is_innermost(0) and rows < columns:  # the larger operand needs no packing when it is on the left
        parts = depth_parts(1, columns, depth, rows, ceil_div(columns, 2 * LEAST_ROWS))
        partials = Tensor.empty((parts, columns, rows))
        multiply(plan, Matrices.single(b.T), Matrices.single(a.T), partials, (2,), parts)
        add_transposed(plan, partials.transpose(0, 2, 1), result)
    elif not plan.caches(b) and rows <= MOST_KEPT_ROWS:
        multiply_streamed(plan, Matrices.single(a), Matrices.single(b), result, (1,))
    else:  # one small copy of a transposed `a` spares each tile a cache line for every step
        a = plan.contiguous(a) if not a.is_innermost(1) and columns >= 256 else a
        multiply(plan, Matrices.single(a), Matrices.single(b), result, (1,))
