"""Applies a solver's rule to a net's parameters.

Where nothing needs a whole gradient first, the rule is recorded on the gradient as the backward pass is planned. It
then runs inside the kernel that computes the gradient, which never reaches memory. Every other parameter gathers its
gradient in its diff, and one separate program applies the same rule to those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from caffelite.backends.cpu import Arena, Expr, Plan, Program, Tensor, sign
from caffelite.blob import Array, aligned_zeros
from caffelite.errors import CaffeError
from caffelite.execution.trace import ADD_TO_DIFFS, GradientUse
from caffelite.graph.wiring import LayerInstance, Parameter
from caffelite.layers.planned import LayerTensors, PlannedLayer
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers.constraints import capped, check_limits, record_max_norm
from caffelite.solvers.rules import RULES
from caffelite.support.host import require_memory
from caffelite.support.log import log

SUM_COLUMNS = 256  # a long vector's squares are summed as this many columns


class ParameterState:
    """A parameter and its history."""

    def __init__(self, parameter: Parameter, histories: int) -> None:
        self.parameter, self.blob, self.shape = parameter, parameter.blob, parameter.blob.shape
        self.history = [aligned_zeros(self.blob.count) for _ in range(histories)]
        self.learns = parameter.spec.lr_mult != 0 and self.blob.count > 0
        self.planned = all(isinstance(instance.layer, PlannedLayer) for instance in parameter.users)
        self.has_one_source = self.planned and len(parameter.users) == 1  # one tensor is its whole gradient

    def copy_history(self, array: Array) -> None:
        array.reshape(-1)[:] = self.history[0]


class UpdatePath:
    """A sink that says where each gradient goes: into the rule at once, into a diff, or nowhere.

    A subclass delivers the gradients of the `staged` slots itself, in those vectors.
    """

    def __init__(self, updater: Updater, may_fuse: bool, staged: dict[ParameterState, Tensor]) -> None:
        self.updater, self.staged = updater, staged
        fuse = may_fuse and updater.settings.iter_size == 1 and not updater.settings.clip_gradients >= 0
        slots = [slot for slot in updater.slots if slot not in staged]
        self.direct = {slot.parameter: slot for slot in slots if fuse and slot.learns and slot.has_one_source}
        # Under force_backward a frozen parameter has a gradient too, which counts towards the norm.
        self.gathered = [
            slot
            for slot in slots
            if slot.parameter not in self.direct and (slot.learns or not slot.planned or (not fuse and _fed(slot)))
        ]
        self._gathers = {slot.parameter for slot in self.gathered}
        self.waiting = dict(self.direct)  # those that no backward pass has given a gradient; they still decay
        self.program: Program | None = None
        self.program_key: object = None

    def next_pass(self, index: int) -> GradientUse:
        """The sink for an iteration's backward pass of this index. Call it after the forward pass."""
        return self

    def complete(self) -> None:
        """Call after the last pass, before anything reads the gradients."""

    def record(
        self,
        plan: Plan,
        parameter: Parameter,
        gradient: Tensor,
        instance: LayerInstance,
        tensors: LayerTensors,
        diffs: list[Tensor],
    ) -> None:
        if parameter in self.direct:
            self.waiting.pop(parameter, None)
            self.updater.record_rule(plan, self.direct[parameter], gradient, gradient.shape)
        elif parameter in self._gathers:
            ADD_TO_DIFFS.record(plan, parameter, gradient, instance, tensors, diffs)


def _fed(slot: ParameterState) -> bool:
    return any(
        learns and parameter is slot.parameter
        for instance in slot.parameter.users
        for parameter, learns in zip(instance.parameters, instance.learning)
    )


class Updater:
    """One iteration is `begin`, backward passes with its route as their sink, and `finish`."""

    def __init__(
        self,
        settings: SolverParameter,
        parameters: Sequence[Parameter],
        new_route: Callable[[Updater, bool], UpdatePath],
        show_updates: bool,
    ) -> None:
        self.settings, self.rule, self._new_route = settings, RULES[settings.type], new_route
        self.show_updates = show_updates  # whether a parameter's diff holds its last update afterwards
        for parameter in parameters:
            check_limits(parameter)
        floats = sum(each.blob.count * (1 + self.rule.histories * bool(each.spec.lr_mult)) for each in parameters)
        require_memory(4 * floats, lambda: max(parameters, key=lambda each: each.blob.count).users[0].place)
        self.slots = [ParameterState(parameter, self.rule.histories) for parameter in parameters]
        self.learning = [slot for slot in self.slots if slot.learns]
        self._rate, self._scale = Tensor.of(0.0), Tensor.of(1.0)
        self._rate_array = self._rate.array()
        self._routes: dict[bool, UpdatePath] = {}
        self._constants: tuple[object, ...] = ()
        self._arena = Arena()

    @property
    def history(self) -> list[Array]:
        """Views in the order of Caffe's snapshots."""
        return [slot.history[i].reshape(slot.shape) for i in range(self.rule.histories) for slot in self.slots]

    def route(self, may_fuse: bool) -> UpdatePath:
        s = self.settings
        constants = (s.momentum, s.weight_decay, s.momentum2, s.rms_decay, s.delta, s.clip_gradients, s.iter_size)
        if constants != self._constants:  # a script has edited `solver.param`
            self._constants, self._routes = constants, {}
        if may_fuse not in self._routes:
            self._routes[may_fuse] = self._new_route(self, may_fuse)
        return self._routes[may_fuse]

    def begin(self, may_fuse: bool) -> UpdatePath:
        route = self.route(may_fuse)
        for slot in route.gathered:
            slot.blob.gradient.clear(slot.blob.shape)
        return route

    def announce(self, rate: float, iteration: int) -> None:
        """Call before the weights change: before the backward pass of a route that fuses, else before `finish`."""
        self._rate_array[()] = rate * self.rule.correction(self.settings, iteration)
        for slot in self.learning:
            slot.blob.values.touch()

    def finish(self, route: UpdatePath) -> None:
        """Update whatever the backward pass did not."""
        if route.gathered or route.waiting or route.staged:
            self._separate_program(route).run()
        if self.show_updates:
            self._show_updates(route)

    def _show_updates(self, route: UpdatePath) -> None:
        for slot in self.learning:
            if self.rule.update_is_history:
                slot.blob.gradient.defer(slot.copy_history, slot.shape)
            else:
                slot.blob.gradient.pending = None
        for slot in route.gathered:
            if not slot.learns:
                slot.blob.gradient.clear(slot.blob.shape)

    def record_rule(self, plan: Plan, slot: ParameterState, gradient: Expr, shape: tuple[int, ...]) -> None:
        """Record one parameter's update, seeing all its arrays in the gradient's `shape`."""
        settings, spec, order = self.settings, slot.parameter.spec, range(len(shape))
        weights = plan.parameters.tensor(slot.blob.values, shape)
        penalty = sign(weights) if settings.regularization_type == "L1" else weights
        total = plan.compute(gradient + settings.weight_decay * spec.decay_mult * penalty, order)
        rate = self._rate.along(0, len(shape)) * spec.lr_mult
        update = self.rule.record(plan, settings, rate, total, [Tensor.over(each, shape) for each in slot.history])
        if self.show_updates and not self.rule.update_is_history:
            diff = plan.parameters.tensor(slot.blob.gradient, shape)
            plan.assign(diff, update)
            update = diff
        plan.assign(weights, capped(slot.parameter, weights - update))
        record_max_norm(plan, slot.parameter)

    def _separate_program(self, route: UpdatePath) -> Program:
        slots = [*route.gathered, *route.staged, *route.waiting.values()]
        for slot in slots:
            blob = slot.blob
            if blob.shape != slot.shape and slot.learns:
                place = slot.parameter.users[0].place
                raise CaffeError(f"{place}: a parameter was reshaped from {slot.shape} to {blob.shape}")
            if blob.values.pending is not None:
                blob.values.read(blob.shape)
            if blob.gradient.pending is not None and slot.parameter not in route.waiting and slot not in route.staged:
                blob.gradient.read(blob.shape)
        key = [(slot.blob.values, id(slot.blob.values.memory), id(slot.blob.gradient.memory)) for slot in slots]
        if route.program is None or key != route.program_key:  # `share_with` moves the weights
            route.program = Program(self._plan_separately(route).ops, (), self._arena, lambda owner: "the solver")
            route.program_key = key
        return route.program

    def _plan_separately(self, route: UpdatePath) -> Plan:
        plan = Plan()
        diffs = {slot: plan.parameters.tensor(slot.blob.gradient, (slot.blob.count,)) for slot in route.gathered}
        diffs |= route.staged
        self._scale.array()[()] = 1 / self.settings.iter_size
        if self.settings.clip_gradients >= 0:
            sums = [plan.channel_sum(part * part) for diff in diffs.values() for part in _as_columns(diff)]
            plan.host(self._clip, sums, [self._scale])
        for slot, diff in diffs.items():
            if slot.learns:
                self.record_rule(plan, slot, diff * self._scale.along(0, 1), diff.shape)
        for slot in route.waiting.values():
            self.record_rule(plan, slot, plan.full((slot.blob.count,), 0), (slot.blob.count,))
        return plan

    def _clip(self, *arrays: Array) -> None:
        *sums, scale = arrays
        norm, limit = math.sqrt(np.concatenate([(0.0,), *sums]).sum()), self.settings.clip_gradients
        factor = limit / norm if norm > limit else 1.0
        if norm > limit:
            log.info(
                "Gradient clipping: scaling down gradients (L2 norm %g > %g) by scale factor %g", norm, limit, factor
            )
        scale[()] = factor / self.settings.iter_size


def _as_columns(vector: Tensor) -> list[Tensor]:
    rows, rest = divmod(vector.size, SUM_COLUMNS)
    parts = [vector.view((rows, SUM_COLUMNS), (SUM_COLUMNS, 1)), vector.view((1, rest), (rest, 1), rows * SUM_COLUMNS)]
    return [part for part in parts if part.size]
