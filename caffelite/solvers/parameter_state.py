"""What a solver keeps for each parameter, and the recording of its rule on one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caffelite.blob import Array, Blob, Shape, aligned_zeros
from caffelite.execution.parameters import ParameterBuffers
from caffelite.graph.wiring import LayerInstance, Parameter
from caffelite.ir import Expr, Plan, Tensor, sign
from caffelite.layers.planned import PlannedLayer
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers.constraints import capped, check_limits, record_max_norm
from caffelite.solvers.rules import RULES, Constants


class ParameterState:
    """A parameter, the layers that use it, and its history."""

    def __init__(self, parameter: Parameter, instances: Sequence[LayerInstance], histories: int) -> None:
        self.parameter, self.shape = parameter, parameter.blob.shape
        self.users = [instances[index] for index in parameter.users]
        check_limits(parameter, self.users[0].layer)
        self.history = [aligned_zeros(self.blob.count) for _ in range(histories)]
        self.learns = parameter.spec.lr_mult != 0 and self.blob.count > 0
        self.is_planned = all(isinstance(instance.layer, PlannedLayer) for instance in self.users)
        self.gets_gradient = any(
            learns and own is parameter for user in self.users for own, learns in zip(user.parameters, user.learning)
        )
        self.show_history = _Copy(self.history[0])  # a provider for the diff, where the last update is the history

    @property
    def blob(self) -> Blob:
        return self.parameter.blob


class _Copy:
    def __init__(self, values: Array) -> None:
        self._values = values

    def __call__(self, array: Array) -> None:
        array.reshape(-1)[:] = self._values


class RuleRecorder:
    """Records the solver's rule. The rate and the constants are inputs of the programs, which `set_inputs` fills."""

    def __init__(self, settings: SolverParameter, shows_updates: bool) -> None:
        self.settings, self.rule = settings, RULES[settings.type]
        self.shows_updates = shows_updates  # whether a parameter's diff holds its last update afterwards
        self._inputs = Tensor.of(np.zeros(1 + len(Constants._fields)))
        self._array = self._inputs.array()

    def set_inputs(self, rate: float, iteration: int) -> None:
        constants = {name: getattr(self.settings, name) for name in Constants._fields}
        inputs = {"rate": rate} | constants | self.rule.inputs(self.settings, rate, iteration + 1)
        self._array[:] = tuple(inputs.values())

    def record(
        self, plan: Plan, buffers: ParameterBuffers, state: ParameterState, gradient: Expr, shape: Shape
    ) -> None:
        """Record one parameter's update, seeing all its arrays in the gradient's `shape`."""
        spec, weights = state.parameter.spec, buffers.values(state.blob, shape)
        rate, *others = (self._inputs.view((), (), index).along(0, len(shape)) for index in range(self._inputs.size))
        constants = Constants(*others)
        penalty = sign(weights) if self.settings.regularization_type == "L1" else weights
        decay = constants.weight_decay * spec.decay_mult * penalty
        total = plan.compute(gradient if self.rule.decouples_decay else gradient + decay, range(len(shape)))
        history = [Tensor.over(each, shape) for each in state.history]
        update = self.rule.record(plan, constants, rate * spec.lr_mult, total, history)
        if self.rule.decouples_decay:
            update = update + spec.lr_mult * decay
        if self.shows_updates and not self.rule.update_is_history:
            plan.assign(diff := buffers.diff(state.blob, shape), update)
            update = diff
        plan.assign(weights, capped(state.parameter, weights - update))
        record_max_norm(plan, state.parameter, state.users[0].layer, weights)
