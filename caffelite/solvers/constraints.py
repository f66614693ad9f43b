"""`max_abs` and `max_norm`: the limits that a parameter is held to after each update."""

from __future__ import annotations

import math

import numpy as np

from caffelite.blob import Array
from caffelite.cpu import Expr, Plan, Tensor, maximum, minimum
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


def _by_unit(parameter: Parameter) -> tuple[int, int, int, int]:
    """The weights' shape as (groups, inputs, units, inputs): a unit's incoming weights lie along axes 1 and 3."""
    layer, shape = parameter.users[0].layer, parameter.blob.shape
    if isinstance(layer, Deconvolution):
        return layer.groups, shape[0] // layer.groups, shape[1], math.prod(shape[2:])
    if isinstance(layer, InnerProduct) and layer.transposed:
        return 1, shape[0], shape[1], 1
    return 1, 1, shape[0], math.prod(shape[1:])


def record_max_norm(plan: Plan, parameter: Parameter) -> None:
    limit = parameter.spec.max_norm

    def shrink(weights: Array) -> None:
        norms = np.sqrt(np.einsum("giuj,giuj->gu", weights, weights))
        weights *= (limit / np.maximum(norms, limit))[:, None, :, None]

    if limit:
        weights: Tensor = plan.reshape(plan.parameter(parameter.blob), _by_unit(parameter))
        plan.host(shrink, [], [weights])
