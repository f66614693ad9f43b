"""Finds the lowering for each kind of operation."""

from __future__ import annotations

from caffelite.backends.cpu.kernel_plan import KernelPlan
from caffelite.backends.cpu.kernels import lookup
from caffelite.backends.cpu.kernels.neighbours import sum_channel_windows
from caffelite.backends.cpu.kernels.reduction import reduce_axes
from caffelite.backends.cpu.kernels.row_norms import limit_row_norms
from caffelite.backends.cpu.kernels.sliding import slide
from caffelite.backends.cpu.lowering import convolution, unfolding
from caffelite.backends.cpu.lowering.matmul import matmul
from caffelite.ir import operations as ir


def lower(plan: KernelPlan, op: ir.Operation) -> None:
    match op:
        case ir.Statement() | ir.Host() | ir.Check():
            plan.append(op)
        case ir.MatMul():
            matmul(plan, op)
        case ir.ConvTransposed():
            convolution.convolve_transposed(plan, op)
        case ir.Conv():
            convolution.convolve(plan, op)
        case ir.ConvWeightGradient():
            convolution.weight_gradient(plan, op)
        case ir.Fold():
            unfolding.fold(plan, op.x, op.window, op.result)
        case ir.Unfold():
            unfolding.unfold(plan, op.x, op.window, op.result)
        case ir.Pool(switches=None):
            slide(plan, "sum", plan.channels_last(op.x), op.result, op.window)
        case ir.Pool():
            slide(plan, "max with switches", plan.channels_last(op.x), op.result, op.window, second=op.switches)
            plan.shared.densities[op.result.buffer] = plan.density(op.x) ** 0.5  # neighbours tend to be zero together
        case ir.Unpool():
            y = plan.channels_last(op.x)
            slide(plan, "switched" if op.switches else "sum", y, op.result, op.window, True, second=op.switches)
        case ir.ChannelWindowSum():
            sum_channel_windows(plan, op)
        case ir.Reduce():
            reduce_axes(plan, op)
        case ir.GatherAlong():
            lookup.gather_along(plan, op)
        case ir.PutAlong():
            lookup.put_along(plan, op)
        case ir.Gather():
            lookup.gather(plan, op)
        case ir.ScatterAdd():
            lookup.scatter_add(plan, op)
        case ir.LimitRowNorms():
            limit_row_norms(plan, op.result, op.limit)
        case _:
            raise NotImplementedError(f"the CPU back end has no lowering for {type(op).__name__}")
