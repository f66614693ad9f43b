"""The training loop, with pycaffe's interface."""

from __future__ import annotations

import math
import os
import signal
from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import ClassVar

from google.protobuf import text_format

from caffelite import runtime
from caffelite.errors import CaffeError, located, require
from caffelite.formats.solver_state import SolverSnapshot
from caffelite.formats.text import PathLike
from caffelite.log import log
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TRAIN, SolverParameter
from caffelite.seeds import set_random_seed
from caffelite.solvers import diagnosis
from caffelite.solvers.nets import build_nets
from caffelite.solvers.resume import layer_states, set_layer_states
from caffelite.solvers.schedule import learning_rate, steps_taken
from caffelite.solvers.scores import Scores, Tally, describe, outputs
from caffelite.solvers.settings import SolverSource, check_settings, load_settings
from caffelite.solvers.signals import Effect, Requests
from caffelite.solvers.snapshots import Pair, SnapshotFolder, read_pair
from caffelite.solvers.update import Route, Updater

LATEST = "latest"

Callback = Callable[[], object]


class Solver:
    """Trains a net as a solver file or a SolverParameter says. A subclass has its own rule, whatever `type` says.

    With `observable=False`, blobs other than the outputs, and diffs, are not kept for reading after a step.
    """

    type: ClassVar[str] = ""

    def __init__(self, solver_file: SolverSource, *, observable: bool = True) -> None:
        settings = load_settings(solver_file)
        self.param = param = settings.message
        if self.type:
            param.type = self.type
        with located(settings.source):
            check_settings(param)
        log.info("Initializing solver from parameters: \n%s", text_format.MessageToString(param).rstrip())
        if param.solver_mode == SolverParameter.GPU:
            runtime.set_mode_gpu()
        if param.random_seed >= 0:
            set_random_seed(param.random_seed)
        self.net, self.test_nets = build_nets(settings, observable or param.debug_info)
        self.iter = 0
        self.test_scores: list[Scores] = [{} for _ in self.test_nets]  # each test net's mean outputs at its last test
        self.after_iteration: list[Callback] = []  # unlike `add_callback`, these cost the update no speed
        self.after_test: list[Callback] = []
        self.snapshots = SnapshotFolder(settings)
        self._updater = Updater(param, self.net._wiring.parameters, show_updates=observable or param.snapshot_diff)
        self._callbacks: list[tuple[Callback, Callback]] = []
        self._requests = Requests()
        self._losses: deque[float] = deque(maxlen=param.average_loss)
        self._rate_steps = 0
        self._shared = self._weights_identity()
        self._started = self._owes_snapshot = False
        self._last_display = (0, perf_counter())
        log.info("Solver scaffolding done.")

    def __repr__(self) -> str:
        return f"<{self.param.type} solver of {self.net.name!r}, iteration {self.iter} of {self.param.max_iter}>"

    @property
    def lr(self) -> float:
        """The learning rate of the next update."""
        return learning_rate(self.param, self.iter, steps_taken(self.param, self.iter, self._rate_steps))

    @property
    def smoothed_loss(self) -> float:
        """The mean loss of the last `average_loss` iterations."""
        losses = tuple(self._losses)
        return sum(losses) / len(losses) if losses else math.nan

    def add_callback(self, on_start: Callback, on_gradients_ready: Callback) -> None:
        """Call the first before each iteration, and the second when the diffs hold the gradients."""
        self._callbacks.append((on_start, on_gradients_ready))

    def share_weights(self, net: Net) -> None:
        """Make another net use the very weights that are being trained."""
        net.share_with(self.net)

    def step(self, iterations: int) -> None:
        """Run this many iterations, with the tests, log lines and snapshots that fall due."""
        with self._requests:
            self._run_until(self.iter + iterations)

    def solve(self, resume_file: PathLike | None = None, *, signals: Mapping[int, Effect] | None = None) -> None:
        """Train to `max_iter`. `signals` gives signals their effects; by default SIGTERM snapshots and stops."""
        param = self.param
        log.info("Solving %s", self.net.name)
        log.info("Learning Rate Policy: %s", param.lr_policy)
        if resume_file is not None:
            self.restore(resume_file)
        if param.snapshot_after_train:
            self.snapshots.prove_writable(self.net, self._updater.history)
        if signals is None:
            signals = {signal.SIGTERM: "stop"} if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL else {}
        self._requests.effects = signals
        try:
            with self._requests:
                self._solve()
        finally:
            self._requests.effects = {}

    def _solve(self) -> None:
        param, requests = self.param, self._requests
        self._run_until(param.max_iter)
        if requests.interrupt:
            return
        wanted = param.snapshot_after_train or requests.stop or self._owes_snapshot
        if wanted and self.snapshots.newest != self.iter:
            self.snapshot()
        if requests.stop:
            log.info("Optimization stopped early.")
            return
        if self._due(param.display):
            self._losses.append(self._forward())
            log.info("Iteration %d, loss = %g", self.iter, self.smoothed_loss)
        if self._due(param.test_interval):
            self.test_all()
        log.info("Optimization Done.")

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _run_until(self, end: int) -> None:
        param, requests = self.param, self._requests
        if param.snapshot and not self._started:
            self.snapshots.prove_writable(self.net, self._updater.history)
        if not self._started:
            diagnosis.warn_of_empty_statistics(self.net)
            self._started, self._last_display = True, (self.iter, perf_counter())
        while self.iter < end and not (requests.stop or requests.interrupt):
            if self._due(param.test_interval) and (self.iter or param.test_initialization) and not self.test_all():
                break
            self._iterate()
            if self._due(param.snapshot) or requests.snapshot:
                self._try_snapshot()
            for callback in self.after_iteration:
                callback()

    def _forward(self, aloud: bool = False) -> float:
        loss = diagnosis.forward_aloud(self.net) if aloud else self.net._forward(0, len(self.net.layers) - 1)
        if not math.isfinite(loss):
            raise diagnosis.divergence(self.net, self.iter, loss)
        return loss

    def _iterate(self) -> None:
        param, net, updater = self.param, self.net, self._updater
        display = self._due(param.display)
        aloud = display and param.debug_info
        # In another phase, the net would keep weights that it packed just before the update.
        route = updater.begin(may_fuse=net.phase == TRAIN and not (self._callbacks or net._callbacks or aloud))
        for on_start, _ in self._callbacks:
            on_start()
        loss = 0.0
        for _ in range(param.iter_size):
            loss += self._forward(aloud)
            if route.direct:
                updater.announce(self.lr, self.iter)
            if aloud:
                diagnosis.backward_aloud(net, route)
            else:
                net._backward(len(net.layers) - 1, 0, route)
        self._losses.append(loss / param.iter_size)
        if display:
            self._display()
        for _, on_gradients_ready in self._callbacks:
            on_gradients_ready()
        self._finish_update(route)

    def _finish_update(self, route: Route) -> None:
        steps = steps_taken(self.param, self.iter, self._rate_steps)
        if steps != self._rate_steps and self.param.lr_policy == "multistep":
            log.info("MultiStep Status: Iteration %d, step = %d", self.iter, steps)
        if self._due(self.param.display):
            log.info("Iteration %d, lr = %g", self.iter, self.lr)
        if not route.direct:
            self._updater.announce(self.lr, self.iter)
        self._updater.finish(route)
        self.iter, self._rate_steps = self.iter + 1, steps

    def apply_update(self) -> None:
        """Update the weights from the gradients that their diffs hold now. This counts as an iteration."""
        self._finish_update(self._updater.route(may_fuse=False))

    def _display(self) -> None:
        (then, started), now = self._last_display, perf_counter()
        self._last_display = (self.iter, now)
        speed = f"{(self.iter - then) / max(now - started, 1e-9):g} iter/s, {now - started:g}s/{self.param.display}"
        log.info("Iteration %d (%s iters), loss = %g", self.iter, speed, self.smoothed_loss)
        for index, line in enumerate(describe(self.net, outputs(self.net))):
            log.info("    Train net output #%d: %s", index, line)

    def _weights_identity(self) -> list[object]:
        return [slot.blob.values for slot in self._updater.slots]

    def test_all(self) -> bool:
        """Run every test net, and leave the results in `test_scores`. Returns False if a signal cut that short."""
        if self._shared != (weights := self._weights_identity()):
            self._shared = weights
            for net in self.test_nets:
                self.share_weights(net)
        before = [layer_states(net) for net in self.test_nets]
        for index, (net, batches) in enumerate(zip(self.test_nets, self.param.test_iter)):
            log.info("Iteration %d, Testing net (#%d)", self.iter, index)
            tally = Tally(net)
            while tally.batches < batches and not (self._requests.stop or self._requests.interrupt):
                tally.run_batch()
            if tally.batches < batches:
                log.info("Test interrupted.")
                for rewound, states in zip(self.test_nets, before):  # whoever goes on repeats the whole test
                    set_layer_states(rewound, states)
                return False
            self.test_scores[index] = tally.means
            if self.param.test_compute_loss:
                log.info("Test loss: %g", tally.loss)
            for number, line in enumerate(describe(net, self.test_scores[index])):
                log.info("    Test net output #%d: %s", number, line)
        for callback in self.after_test:
            callback()
        return True

    def snapshot(self) -> None:
        """Write the weights and the solver's state, under `snapshot_prefix`."""
        diagnosis.require_finite_weights(self.net, self.iter)
        state = SolverSnapshot(self.iter, "", self._rate_steps, self._updater.history)
        nets = [layer_states(net) for net in (self.net, *self.test_nets)]
        self.snapshots.write(self.net, state, list(self._losses), nets)
        self._owes_snapshot = False

    def _try_snapshot(self) -> None:
        self._requests.snapshot = False
        try:
            self.snapshot()
        except diagnosis.DivergenceError:
            raise
        except CaffeError as error:
            self._owes_snapshot = True
            log.error(
                "The snapshot of iteration %d failed: %s. Training goes on, and will try again.", self.iter, error
            )

    def restore(self, state_file: PathLike) -> None:
        """Continue from a .solverstate. "latest" is the newest complete snapshot, if there is any."""
        pair = self.snapshots.latest() if os.fspath(state_file) == LATEST else read_pair(state_file)
        if pair is None:
            log.warning("There is no snapshot %s_iter_* yet, so training starts afresh.", self.snapshots.prefix)
            return
        log.info("Restoring previous solver status from %s", pair.path)
        self._check_history(pair)
        if pair.weights is not None:
            self.net.copy_from(pair.weights)
        for own, stored in zip(self._updater.history, pair.state.history):
            own[...] = stored.reshape(own.shape)
        self.iter, self._rate_steps = pair.state.iter, pair.state.current_step
        self._last_display = (self.iter, perf_counter())
        self._losses.clear()
        if pair.resume is not None:
            self._losses.extend(pair.resume.losses)
            for net, states in zip((self.net, *self.test_nets), pair.resume.nets):
                set_layer_states(net, states)
        self.snapshots.continue_from(pair)

    def _check_history(self, pair: Pair) -> None:
        own, stored, slots = self._updater.history, pair.state.history, self._updater.slots
        remedy = "To train another net or solver type from this run, pass its .caffemodel as --weights."
        require(
            len(own) == len(stored),
            f"{pair.path} has {len(stored)} history blobs, but {self.param.type} on this net has {len(own)}. {remedy}",
        )
        for index, (ours, theirs) in enumerate(zip(own, stored)):
            place = slots[index % len(slots)].parameter.users[0].place
            require(
                ours.size == theirs.size,
                f"{place} has the shape {ours.shape}, but its history in {pair.path} has {theirs.shape}. {remedy}",
            )
            require(diagnosis.all_finite(theirs), f"{place}: its history in {pair.path} is not finite")
