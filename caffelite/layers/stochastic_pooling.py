"""Pooling that draws one value of each window, in proportion to its size. Values below zero count as zero."""

from __future__ import annotations

import itertools

from caffelite.blob import Shape
from caffelite.ir import Plan, Tensor, Window, maximum, uniform, where
from caffelite.ir.sizes import most


def _covered(x: Shape, window: Window, size: Shape) -> Shape:
    """The input's shape, grown to hold the windows that hang over its edge."""
    return x[:2] + tuple(map(most, x[2:], window.input_size(size)))


def _corner(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor.view(shape, tensor.strides)


def _taps(tensor: Tensor, window: Window, size: Shape) -> list[Tensor]:
    """For each position in a window, a view of that position in all windows."""
    return [
        tensor.narrow(2, row, size[0], window.stride[0]).narrow(3, column, size[1], window.stride[1])
        for row, column in itertools.product(*map(range, window.kernel))
    ]


def draw(plan: Plan, x: Tensor, window: Window, size: Shape, key: Tensor) -> tuple[Tensor, Tensor]:
    """The drawn values, and their positions in their windows."""
    x = plan.channels_last(x)
    weights = plan.full(_covered(x.shape, window, size), 0, x.order)
    plan.assign(_corner(weights, x.shape), maximum(x, 0))
    totals = plan.sum_pool(weights, window, size)
    left = plan.compute(totals * uniform(totals, key))
    y = choice = plan.full(totals.shape, 0, totals.order)
    for index, tap in enumerate(_taps(weights, window, size)):
        reached = (left >= 0) & (tap > 0)
        y, choice = plan.compute(where(reached, tap, y)), plan.compute(where(reached, float(index), choice))
        left = plan.compute(left - tap)
    return y, choice


def draw_gradient(plan: Plan, x: Tensor, dy: Tensor, window: Window, choice: Tensor) -> Tensor:
    dx = plan.full(_covered(x.shape, window, dy.shape[2:]), 0, choice.order)
    for index, tap in enumerate(_taps(dx, window, dy.shape[2:])):
        plan.assign(tap, tap + where(choice.equals(float(index)), dy, 0))
    return _corner(dx, x.shape)


def expectation(plan: Plan, x: Tensor, window: Window, size: Shape) -> tuple[Tensor, Tensor]:
    """The mean of all draws, and one over each window's sum."""
    weights = plan.compute(maximum(plan.channels_last(x), 0))
    totals = plan.sum_pool(weights, window, size)
    shares = plan.compute(where(totals > 0, 1 / totals, 0))
    return plan.compute(plan.sum_pool(plan.compute(weights * weights), window, size) * shares), shares


def expectation_gradient(plan: Plan, x: Tensor, y: Tensor, dy: Tensor, window: Window, shares: Tensor) -> Tensor:
    direct, through_sum = (plan.unpool(plan.compute(d), window, x.shape[2:]) for d in (shares * dy, shares * dy * y))
    return plan.compute(where(x > 0, 2 * x * direct - through_sum, 0))
