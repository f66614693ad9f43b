"""The product of two matrices in any layout, by whichever kernel moves the least memory."""

from __future__ import annotations

from caffelite.backends.cpu.kernels.dots import multiply_few
from caffelite.backends.cpu.kernels.gemm import LEAST_ROWS, MOST_KEPT_ROWS, depth_parts, multiply, product_cycles
from caffelite.backends.cpu.kernels.matrices import Matrices
from caffelite.backends.cpu.kernels.sparse import MOST_DENSITY, WIDTH, multiply_sparse, multiply_sparse_row
from caffelite.backends.cpu.kernels.streamed import multiply_streamed
from caffelite.backends.cpu.kernels.transposition import add_transposed
from caffelite.backends.cpu.target import LANES, LEVEL2, ceil_div
from caffelite.ir.plan import Plan
from caffelite.ir.tensor import Tensor


def matmul(plan: Plan, a: Tensor, b: Tensor) -> Tensor:
    """[rows, depth] times [depth, columns], as a new contiguous tensor. Pass `.T` views freely."""
    (rows, depth), columns = a.shape, b.shape[1]
    assert b.shape[0] == depth
    result = Tensor.empty((rows, columns))
    if not (a.size and b.size):
        plan.assign(result, 0)
    elif rows == 1 and a.density < 1 and b.size > 8 * LEVEL2 and plan.parameters.caches(b):
        multiply_sparse_row(plan, a, b, result)
    elif b.strides[0] == 1 and rows < min(LANES, 12):
        multiply_few(plan, plan.contiguous(a), b, result)
    elif a.density <= MOST_DENSITY and min(rows, depth) >= 16 and columns >= 2 * WIDTH:
        multiply_sparse(plan, a, b, result)
    elif b.strides[0] == 1 and rows < columns:  # the larger operand needs no packing when it is on the left
        parts = depth_parts(product_cycles(1, columns, depth, rows), ceil_div(columns, 2 * LEAST_ROWS), depth)
        partials = Tensor.empty((parts, columns, rows))
        multiply(plan, Matrices.single(b.T), Matrices.single(a.T), partials, (2,), parts)
        add_transposed(plan, partials.transpose(0, 2, 1), result)
    elif rows <= MOST_KEPT_ROWS and not plan.parameters.caches(b):
        multiply_streamed(plan, Matrices.single(a), Matrices.single(b), result, (1,))
    else:  # one small copy of a transposed `a` spares each tile a cache line for every step
        a = plan.contiguous(a) if a.strides[1] != 1 and columns >= 256 else a
        multiply(plan, Matrices.single(a), Matrices.single(b), result, (1,))
    return result
