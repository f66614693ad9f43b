"""`max_abs` and `max_norm`: the limits that a parameter is held to after each update."""

from __future__ import annotations

import math

from caffelite.cpu import Expr, Plan, Tensor, maximum, minimum, sqrt
from caffelite.cpu.kernels.row_norms import limit_row_norms
from caffelite.errors import located, require
from caffelite.graph.wiring import Parameter
from caffelite.layers.convolution import Convolution, Deconvolution
from caffelite.layers.inner_product import InnerProduct


def check_limits(parameter: Parameter) -> None:
    spec, owner = parameter.spec, parameter.users[0]
    with located(owner.place):
        for name in ("max_norm", "max_abs"):
            value = getattr(spec, name)
            require(value > 0 or not spec.HasField(name), f"{name} is {value:g}; it must be above 0, or left out")
        for name in ("lr_mult", "decay_mult"):
            require(math.isfinite(getattr(spec, name)), f"{name} is {getattr(spec, name)}; it must be a finite number")
        require(
            not spec.max_norm
            or (isinstance(owner.layer, (InnerProduct, Convolution)) and parameter.blob is owner.layer.blobs[0]),
            "max_norm is for the weights of InnerProduct, Convolution and Deconvolution, in the first param block; "
            "max_abs works on any parameter",
        )


def capped(parameter: Parameter, weights: Expr) -> Expr:
    limit = parameter.spec.max_abs
    return minimum(maximum(weights, -limit), limit) if limit else weights


def record_max_norm(plan: Plan, parameter: Parameter) -> None:
    """Scale each unit's incoming weights back to the limit."""
    limit, layer, shape = parameter.spec.max_norm, parameter.users[0].layer, parameter.blob.shape
    if not limit:
        return
    weights = plan.parameter(parameter.blob)
    if isinstance(layer, Deconvolution):
        weights = plan.reshape(weights, (layer.groups, shape[0] // layer.groups, shape[1], math.prod(shape[2:])))
        _shrink(plan, weights, plan.sum(weights * weights, (1, 3)), limit)
    elif isinstance(layer, InnerProduct) and layer.transposed:
        _shrink(plan, weights, plan.channel_sum(weights * weights).along(1, 2), limit)
    else:
        limit_row_norms(plan, plan.reshape(weights, (shape[0], math.prod(shape[1:]))), limit)


def _shrink(plan: Plan, weights: Tensor, squares: Tensor, limit: float) -> None:
    plan.assign(weights, weights * plan.compute(limit / maximum(sqrt(squares), limit)))
