"""The learning rate at each iteration."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from caffelite.errors import require, suggestion
from caffelite.formats.solver_state import Plateau, SolverSnapshot
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.support.log import log


class Policy(NamedTuple):
    needs: tuple[str, ...]
    rate: Callable[[SolverParameter, int, int], float]  # from the iteration and the steps taken


def _on_base(factor: Callable[[SolverParameter, int, int], float], *needs: str) -> Policy:
    return Policy(("base_lr", *needs), lambda s, i, steps: s.base_lr * factor(s, i, steps))


def _poly(s: SolverParameter, iteration: int, steps: int) -> float:
    return s.min_lr + (s.base_lr - s.min_lr) * math.pow(max(0.0, 1 - iteration / s.max_iter), s.power)


def _cosine(s: SolverParameter, iteration: int, steps: int) -> float:
    start = _warm_up(s)
    done = (iteration - start) / (s.max_iter - start) if iteration < s.max_iter else 1.0
    return s.min_lr + (s.base_lr - s.min_lr) * (1 + math.cos(math.pi * done)) / 2


def _multifixed(s: SolverParameter, iteration: int, steps: int) -> float:
    return next((rate for rate, last in zip(s.stagelr, s.stageiter) if iteration <= last), s.stagelr[-1])


POLICIES = {
    "fixed": _on_base(lambda s, i, steps: 1.0),
    "step": _on_base(lambda s, i, steps: s.gamma**steps, "stepsize", "gamma"),
    "multistep": _on_base(lambda s, i, steps: s.gamma**steps, "gamma"),
    "exp": _on_base(lambda s, i, steps: s.gamma**i, "gamma"),
    "inv": _on_base(lambda s, i, steps: (1 + s.gamma * i) ** -s.power, "gamma", "power"),
    "poly": Policy(("base_lr", "power", "max_iter"), _poly),
    "sigmoid": _on_base(lambda s, i, steps: 1 / (1 + math.exp(min(-s.gamma * (i - s.stepsize), 700))), "gamma"),
    "cosine": Policy(("base_lr", "max_iter"), _cosine),
    "plateau": _on_base(lambda s, i, steps: s.gamma**steps, "gamma", "plateau_winsize"),
    "multifixed": Policy(("stagelr", "stageiter"), _multifixed),
}


def check_schedule(settings: SolverParameter) -> None:
    name, names = settings.lr_policy, ", ".join(POLICIES)
    require(name, f"lr_policy is missing; give one of {names}")
    require(name in POLICIES, f'lr_policy is "{name}"; it must be one of {names}.{suggestion(name, POLICIES)}')
    given = {field.name: value for field, value in settings.ListFields()}
    for field in POLICIES[name].needs:
        require(field in given, f'{field} is missing; lr_policy "{name}" needs it')
        for value in np.ravel(given[field]).tolist():
            if field in ("stepsize", "max_iter", "plateau_winsize"):
                require(value > 0, f'{field} is {value}; lr_policy "{name}" needs it above 0')
            elif name != "sigmoid":
                require(0 <= value < math.inf, f'{field} is {value:g}; lr_policy "{name}" needs it at 0 or above')
    rates, ends = len(settings.stagelr), len(settings.stageiter)
    require(name != "multifixed" or rates == ends, f"there are {rates} stagelr and {ends} stageiter; give one for each")
    if name in ("poly", "cosine"):
        require(settings.min_lr <= settings.base_lr, f'min_lr is above base_lr, so "{name}" cannot fall')
    require(not (settings.warmup_iter and settings.rampup_interval), "give warmup_iter or rampup_interval, not both")
    require("base_lr" in given or not _warm_up(settings), "base_lr is missing; a warm-up needs it to climb to")


def _warm_up(settings: SolverParameter) -> int:
    return settings.warmup_iter or settings.rampup_interval


class Schedule(NamedTuple):
    """What the rate depends on besides the settings and the iteration."""

    steps: int = 0  # how often it has dropped
    plateau: Plateau | None = None  # None until that policy has seen a loss

    @staticmethod
    def of(snapshot: SolverSnapshot) -> Schedule:
        return Schedule(snapshot.current_step, snapshot.plateau)

    def at(self, settings: SolverParameter, iteration: int, smoothed_loss: Callable[[], float]) -> Schedule:
        """The schedule at this iteration, given that `self` is the one before."""
        policy, (steps, plateau) = settings.lr_policy, self
        if iteration < _warm_up(settings):
            return self
        if policy == "step":
            return Schedule(iteration // settings.stepsize)
        if policy == "multistep" and steps < len(settings.stepvalue):
            return Schedule(steps + (iteration >= settings.stepvalue[steps]))
        if policy == "plateau":
            loss = float(np.float32(smoothed_loss()))  # rounded as a snapshot stores it
            if loss < (plateau.minimum_loss if plateau else math.inf):
                return Schedule(steps, Plateau(loss, iteration))
            if plateau and self.awaits_loss(settings, iteration):
                return Schedule(steps + 1, Plateau(plateau.minimum_loss, iteration))
        return self

    def awaits_loss(self, settings: SolverParameter, iteration: int) -> bool:
        """Whether the rate drops at this iteration unless its loss is the lowest yet."""
        if settings.lr_policy != "plateau" or not self.plateau or self.steps >= len(settings.plateau_winsize):
            return False
        return iteration >= self.plateau.iter_last_event + settings.plateau_winsize[self.steps]

    def rate(self, settings: SolverParameter, iteration: int) -> float:
        base = settings.base_lr
        if iteration < settings.warmup_iter:
            rate = settings.warmup_start_lr + (base - settings.warmup_start_lr) * iteration / settings.warmup_iter
        elif iteration < settings.rampup_interval:
            rate = settings.rampup_lr + (base - settings.rampup_lr) * (iteration / settings.rampup_interval) ** 2
        else:
            try:
                rate = POLICIES[settings.lr_policy].rate(settings, iteration, self.steps)
            except OverflowError:
                rate = math.inf
        return max(rate, settings.min_lr)

    def log_drop(self, before: Schedule, settings: SolverParameter, iteration: int) -> None:
        title = {"multistep": "MultiStep", "plateau": "Plateau"}.get(settings.lr_policy)
        if title and self.steps != before.steps:
            log.info("%s Status: Iteration %d, step = %d", title, iteration, self.steps)
