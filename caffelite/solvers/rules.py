"""Each solver's rule, as formulas: it advances the history, and returns what to subtract from the weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from caffelite.ir import Expr, Plan, Tensor, sqrt
from caffelite.proto.caffe_pb2 import SolverParameter

History = Sequence[Tensor]


class Constants(NamedTuple):
    """The solver's settings of these names, as tensors, so that a script may change them with no new plan."""

    momentum: Tensor
    momentum2: Tensor
    rms_decay: Tensor
    delta: Tensor
    weight_decay: Tensor


def _sgd(plan: Plan, s: Constants, rate: Expr, gradient: Tensor, history: History) -> Expr:
    (velocity,) = history
    plan.assign(velocity, s.momentum * velocity + rate * gradient)
    return velocity


def _nesterov(plan: Plan, s: Constants, rate: Expr, gradient: Tensor, history: History) -> Expr:
    return s.momentum * _sgd(plan, s, rate, gradient, history) + rate * gradient


def _adagrad(plan: Plan, s: Constants, rate: Expr, gradient: Tensor, history: History) -> Expr:
    (squares,) = history
    plan.assign(squares, squares + gradient * gradient)
    return rate * gradient / (sqrt(squares) + s.delta)


def _average(plan: Plan, mean: Tensor, decay: Expr, value: Expr) -> None:
    plan.assign(mean, decay * mean + (1 - decay) * value)


def _rmsprop(plan: Plan, s: Constants, rate: Expr, gradient: Tensor, history: History) -> Expr:
    (squares,) = history
    _average(plan, squares, s.rms_decay, gradient * gradient)
    return rate * gradient / (sqrt(squares) + s.delta)


def _adadelta(plan: Plan, s: Constants, rate: Expr, gradient: Tensor, history: History) -> Expr:
    squares, step_squares = history
    _average(plan, squares, s.momentum, gradient * gradient)
    step = plan.compute(gradient * sqrt((step_squares + s.delta) / (squares + s.delta)))
    _average(plan, step_squares, s.momentum, step * step)
    return rate * step


def _adam(plan: Plan, s: Constants, rate: Expr, gradient: Tensor, history: History) -> Expr:
    mean, squares = history
    _average(plan, mean, s.momentum, gradient)
    _average(plan, squares, s.momentum2, gradient * gradient)
    return rate * mean / (sqrt(squares) + s.delta)


def _adam_inputs(s: SolverParameter, rate: float, update: int) -> dict[str, float]:
    return {"rate": rate * (math.sqrt(1 - s.momentum2**update) / (1 - s.momentum**update))}


def _adamw_inputs(s: SolverParameter, rate: float, update: int) -> dict[str, float]:
    """Caffe's Adam adds delta before it corrects the squares' bias. AdamW adds it afterwards, as PyTorch does."""
    delta = s.delta * math.sqrt(1 - s.momentum2**update)
    return _adam_inputs(s, rate, update) | {"delta": delta, "weight_decay": rate * s.weight_decay}


class Rule(NamedTuple):
    record: Callable[[Plan, Constants, Expr, Tensor, History], Expr]
    histories: int  # arrays for each parameter
    decays: tuple[str, ...]  # the settings that weigh old history against new
    # The rate, and the constants that differ from the settings, at the update of this number, which counts from 1.
    inputs: Callable[[SolverParameter, float, int], dict[str, float]] = lambda settings, rate, update: {"rate": rate}
    update_is_history: bool = False
    decouples_decay: bool = False  # whether weight decay joins the update, and not the gradient


RULES = {
    "SGD": Rule(_sgd, 1, ("momentum",), update_is_history=True),
    "Nesterov": Rule(_nesterov, 1, ("momentum",)),
    "AdaGrad": Rule(_adagrad, 1, ()),
    "RMSProp": Rule(_rmsprop, 1, ("rms_decay",)),
    "AdaDelta": Rule(_adadelta, 2, ("momentum",)),
    "Adam": Rule(_adam, 2, ("momentum", "momentum2"), _adam_inputs),
    "AdamW": Rule(_adam, 2, ("momentum", "momentum2"), _adamw_inputs, decouples_decay=True),
}
