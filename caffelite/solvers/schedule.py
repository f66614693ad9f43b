"""The learning rate at each iteration."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from caffelite.errors import require, suggestion
from caffelite.proto.caffe_pb2 import SolverParameter


class Policy(NamedTuple):
    needs: tuple[str, ...]
    factor: Callable[[SolverParameter, int, int], float]  # on base_lr, from the iteration and the steps taken


POLICIES = {
    "fixed": Policy((), lambda s, i, steps: 1.0),
    "step": Policy(("stepsize", "gamma"), lambda s, i, steps: s.gamma**steps),
    "multistep": Policy(("gamma",), lambda s, i, steps: s.gamma**steps),
    "exp": Policy(("gamma",), lambda s, i, steps: s.gamma**i),
    "inv": Policy(("gamma", "power"), lambda s, i, steps: (1 + s.gamma * i) ** -s.power),
    "poly": Policy(("power", "max_iter"), lambda s, i, steps: max(0.0, 1 - i / s.max_iter) ** s.power),
    "sigmoid": Policy(("gamma",), lambda s, i, steps: 1 / (1 + math.exp(min(-s.gamma * (i - s.stepsize), 700)))),
}


def check_schedule(settings: SolverParameter) -> None:
    name, names = settings.lr_policy, ", ".join(POLICIES)
    require(name, f"lr_policy is missing; give one of {names}")
    require(name in POLICIES, f'lr_policy is "{name}"; it must be one of {names}.{suggestion(name, POLICIES)}')
    given = {field.name for field, _ in settings.ListFields()}
    for field in ("base_lr", *POLICIES[name].needs):
        require(field in given, f'{field} is missing; lr_policy "{name}" needs it')
        value = getattr(settings, field)
        if field in ("stepsize", "max_iter"):
            require(value > 0, f'{field} is {value}; lr_policy "{name}" needs it above 0')
        elif name != "sigmoid":
            require(value >= 0, f'{field} is {value:g}; lr_policy "{name}" needs it at 0 or above')


def steps_taken(settings: SolverParameter, iteration: int, before: int) -> int:
    """How often the rate has dropped at this iteration, given the count at the one before."""
    if settings.lr_policy == "step":
        return iteration // settings.stepsize
    if settings.lr_policy == "multistep" and before < len(settings.stepvalue):
        return before + (iteration >= settings.stepvalue[before])
    return before


def learning_rate(settings: SolverParameter, iteration: int, steps: int) -> float:
    try:
        return settings.base_lr * POLICIES[settings.lr_policy].factor(settings, iteration, steps)
    except OverflowError:
        return math.inf
