"""`max_abs` and `max_norm`: the limits that a parameter is held to after each update."""

from __future__ import annotations

import math

from caffelite.errors import located, require
from caffelite.graph.wiring import Parameter
from caffelite.ir import Expr, Plan, Tensor, maximum, minimum, sqrt
from caffelite.layers.base import BaseLayer
from caffelite.layers.convolution import Deconvolution
from caffelite.layers.inner_product import InnerProduct
from caffelite.layers.traits import Trait


def check_limits(parameter: Parameter, owner: BaseLayer) -> None:
    spec = parameter.spec
    with located(parameter.place):
        for name in ("max_norm", "max_abs"):
            value = getattr(spec, name)
            require(value > 0 or not spec.HasField(name), f"{name} is {value:g}; it must be above 0, or left out")
        for name in ("lr_mult", "decay_mult"):
            require(math.isfinite(getattr(spec, name)), f"{name} is {getattr(spec, name)}; it must be a finite number")
        require(
            not spec.max_norm or (Trait.WEIGHTED in owner.traits and parameter.slot == 0),
            "max_norm is for the weights of InnerProduct, Convolution and other layers with Trait.WEIGHTED, "
            "in the first param block; max_abs works on any parameter",
        )


def capped(parameter: Parameter, weights: Expr) -> Expr:
    limit = parameter.spec.max_abs
    return minimum(maximum(weights, -limit), limit) if limit else weights


def record_max_norm(plan: Plan, parameter: Parameter, layer: BaseLayer, weights: Tensor) -> None:
    """Scale each unit's incoming weights back to the limit."""
    limit, shape = parameter.spec.max_norm, parameter.blob.shape
    if not limit:
        return
    matrix = plan.reshape(weights, (shape[0], math.prod(shape[1:])))
    if isinstance(layer, Deconvolution):
        inputs, taps = shape[0] // layer.groups, math.prod(shape[2:])
        if inputs == 1:  # each unit is one kernel
            plan.limit_row_norms(plan.reshape(matrix, (shape[0] * shape[1], taps)), limit)
            return
        for start in range(0, shape[0], inputs):
            _limit_column_norms(plan, matrix.narrow(0, start, inputs), taps, limit)
    elif isinstance(layer, InnerProduct) and layer.transposed:
        _limit_column_norms(plan, matrix, 1, limit)
    else:
        plan.limit_row_norms(matrix, limit)


def _limit_column_norms(plan: Plan, matrix: Tensor, width: int, limit: float) -> None:
    """A unit has `width` neighbouring columns. Both passes run along whole rows, and make no copy."""
    columns = matrix.shape[1]
    squares = plan.reshape(plan.channel_sum(matrix * matrix), (columns // width, width))
    factors = Tensor.empty(squares.shape)
    plan.assign(factors, limit / maximum(sqrt(plan.sum(squares, (1,))), limit))
    plan.assign(matrix, matrix * plan.reshape(factors, (1, columns)))
