"""Applies a solver's rule to a net's parameters.

Where nothing needs a whole gradient first, the rule is recorded on the gradient as the backward pass is planned. It
then runs on each block of the gradient while that is in cache. Every other parameter gathers its gradient in its diff,
and one separate program applies the same rule to those.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError
from caffelite.execution.engine import Engine
from caffelite.execution.parameters import ParameterBuffers
from caffelite.execution.trace import ADD_TO_DIFFS, Gradient, GradientUse
from caffelite.ir import Plan, Tensor
from caffelite.ir.backend import Program
from caffelite.ir.sizes import Tape
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers.parameter_state import ParameterState, RuleRecorder
from caffelite.support.host import require_memory
from caffelite.support.log import log

SUM_COLUMNS = 256  # a long vector's squares are summed as this many columns


class UpdatePath:
    """Says where each gradient goes: into the rule at once, into a diff, or nowhere.

    `free` are the parameters whose gradients need not stop in a diff. A subclass delivers the `staged` ones itself.
    """

    def __init__(
        self,
        recorder: RuleRecorder,
        states: Sequence[ParameterState],
        free: Collection[ParameterState],
        staged: dict[ParameterState, Tensor] | None = None,
    ) -> None:
        self._recorder, self.staged, settings = recorder, staged or {}, recorder.settings
        fuses = bool(free) and settings.iter_size == 1 and not settings.clip_gradients >= 0
        self.learning = [state for state in states if state.learns]
        states = [state for state in states if state not in self.staged]
        self.direct = {state.parameter: state for state in states if fuses and state in free}
        # Under force_backward a frozen parameter has a gradient too, which counts towards the norm.
        self.gathered = [
            state
            for state in states
            if state.parameter not in self.direct
            and (state.learns or not state.is_planned or (not fuses and state.gets_gradient))
        ]
        self._gathering = {state.blob.gradient for state in self.gathered}
        self.waiting = dict(self.direct)  # those that no backward pass has given a gradient; they still decay
        self.programs: dict[tuple[bool, str], Program] = {}  # the separate one, for each `Updater._form`

    def next_pass(self, index: int) -> GradientUse:
        """What becomes of the gradients in an iteration's pass of this index. Call it after the forward pass."""
        return self

    def complete(self) -> None:
        """Call after the last pass, before anything reads the gradients."""

    def record(self, plan: Plan, buffers: ParameterBuffers, gradient: Gradient) -> None:
        if gradient.parameter in self.direct:
            self.waiting.pop(gradient.parameter, None)
            self._recorder.record(
                plan, buffers, self.direct[gradient.parameter], gradient.tensor, gradient.tensor.shape
            )
        elif gradient.blob.gradient in self._gathering:
            ADD_TO_DIFFS.record(plan, buffers, gradient)


NewPath = Callable[[RuleRecorder, Sequence[ParameterState], Collection[ParameterState]], UpdatePath]


class Updater:
    """One iteration is `begin`, backward passes along its path, and `finish`."""

    def __init__(self, settings: SolverParameter, engine: Engine, new_path: NewPath, shows_updates: bool) -> None:
        self._settings, self._engine, self._new_path = settings, engine, new_path
        self._recorder = recorder = RuleRecorder(settings, shows_updates)
        histories, parameters = recorder.rule.histories, engine.parameters
        floats = sum(each.blob.count * (1 + histories * bool(each.spec.lr_mult)) for each in parameters)
        require_memory(4 * floats, lambda: max(parameters, key=lambda each: each.blob.count).place)
        self.states = [ParameterState(parameter, engine.instances, histories) for parameter in parameters]
        self._learning = [state for state in self.states if state.learns]
        self._scale = Tensor.of(1.0)  # of the gathered gradients
        self._paths: dict[tuple[object, ...], UpdatePath] = {}
        self._replacements = 0  # of parameters, that the paths have seen

    @property
    def history(self) -> list[Array]:
        """Views in the order of Caffe's snapshots. Call `settle_diffs` before writing to them."""
        return [
            state.history[i].reshape(state.shape) for i in range(self._recorder.rule.histories) for state in self.states
        ]

    def settle_diffs(self) -> None:
        """The diffs hold the last update, also where that has so far been left to be read from the history."""
        for state in self._learning:
            if state.blob.gradient.provider is state.show_history:
                state.blob.gradient.read(state.blob.shape)

    @property
    def _form(self) -> tuple[bool, str]:
        """The settings that shape a program. The others are its inputs."""
        return self._settings.clip_gradients >= 0, self._settings.regularization_type

    def path(self, may_fuse: bool) -> UpdatePath:
        buffers = self._engine.buffers
        buffers.follow_replacements()
        if buffers.replacements != self._replacements:
            self._replacements, self._paths = buffers.replacements, {}
        if (key := (may_fuse, self._settings.iter_size == 1, self._form)) not in self._paths:
            distinct = list({state.blob.gradient: state for state in reversed(self.states)}.values())[::-1]
            self._paths[key] = self._new_path(self._recorder, distinct, self._free() if may_fuse else ())
        return self._paths[key]

    def _free(self) -> set[ParameterState]:
        """Those whose whole gradient is one tensor, and whose update no error can follow."""
        uses = Counter(blob.values for instance in self._engine.instances for blob in instance.layer.blobs)
        last = self._engine.last_backward_range
        return {s for s in self._learning if s.is_planned and uses[s.blob.values] == 1 and s.users[0].index in last}

    def begin(self, may_fuse: bool) -> UpdatePath:
        path = self.path(may_fuse)
        for state in path.gathered:
            state.blob.gradient.clear(state.blob.shape)
        return path

    def announce(self, rate: float, iteration: int) -> None:
        """Call before the weights change: before the backward pass of a path that fuses, else before `finish`."""
        self._recorder.set_inputs(rate, iteration)
        for state in self._learning:
            state.blob.values.touch()

    def finish(self, path: UpdatePath) -> None:
        """Update whatever the backward pass did not."""
        if path.gathered or path.waiting or path.staged:
            self._run_separately(path)
        if self._recorder.rule.update_is_history:
            for state in path.learning:
                state.blob.gradient.defer(state.show_history, state.shape)
        elif not self._recorder.shows_updates:
            for state in path.learning:
                state.blob.gradient.drop(state.shape)
        for state in path.gathered:
            if not state.learns:
                state.blob.gradient.clear(state.blob.shape)

    def _run_separately(self, path: UpdatePath) -> None:
        buffers, recorder = self._engine.buffers, self._recorder
        writes_diffs = recorder.shows_updates and not recorder.rule.update_is_history
        states = *path.gathered, *path.staged, *path.waiting.values()
        for state in states:
            if state.learns and state.blob.shape != state.shape:
                raise CaffeError(
                    f"{state.parameter.place}: a parameter was reshaped from {state.shape} to {state.blob.shape}"
                )
        if (program := path.programs.get(self._form)) is None:  # a callback may have changed it since `begin`
            program = buffers.backend.compile(self._plan_separately(path).ops, (), tape := Tape(), ["the solver"])
            program.resize(tape.binding)
            path.programs[self._form] = program
        for state in states:
            blob = state.blob
            buffers.sync(blob.values, blob.shape)
            if writes_diffs or (state not in path.staged and state.parameter not in path.waiting):
                buffers.sync(blob.gradient, blob.shape)
        self._scale.array()[()] = 1 / self._settings.iter_size
        program.run()

    def _plan_separately(self, path: UpdatePath) -> Plan:
        plan, buffers = Plan(), self._engine.buffers
        diffs = {state: buffers.diff(state.blob, (state.blob.count,)) for state in path.gathered} | path.staged
        if self._settings.clip_gradients >= 0:
            sums = [plan.channel_sum(part * part) for diff in diffs.values() for part in _as_columns(diff)]
            plan.host(partial(_clip, self._settings), sums, [self._scale])
        for state, diff in diffs.items():
            if state.learns:
                self._recorder.record(plan, buffers, state, diff * self._scale.along(0, 1), diff.shape)
        for state in path.waiting.values():
            self._recorder.record(plan, buffers, state, plan.full((state.blob.count,), 0), (state.blob.count,))
        return plan


def _clip(settings: SolverParameter, *arrays: Array) -> None:
    *sums, scale = arrays
    norm, limit = math.sqrt(np.concatenate([(0.0,), *sums]).sum()), settings.clip_gradients
    factor = limit / norm if norm > limit else 1.0
    if norm > limit:
        log.info("Gradient clipping: scaling down gradients (L2 norm %g > %g) by scale factor %g", norm, limit, factor)
    scale[()] = factor / settings.iter_size


def _as_columns(vector: Tensor) -> list[Tensor]:
    rows, rest = divmod(vector.size, SUM_COLUMNS)
    parts = [vector.view((rows, SUM_COLUMNS), (SUM_COLUMNS, 1)), vector.view((1, rest), (rest, 1), rows * SUM_COLUMNS)]
    return [part for part in parts if part.size]
