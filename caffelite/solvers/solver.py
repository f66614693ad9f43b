"""The training loop, with pycaffe's interface."""

from __future__ import annotations

import math
import signal
from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import ClassVar

from google.protobuf import text_format

from caffelite.errors import CaffeError, located
from caffelite.formats.text import PathLike
from caffelite.ir.operations import Precision
from caffelite.layers.faces import rescales_weights
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TRAIN, SolverParameter
from caffelite.solvers import diagnosis
from caffelite.solvers.best import Best
from caffelite.solvers.keeping import Keeper, Position
from caffelite.solvers.nets import build_nets
from caffelite.solvers.notebook import CellDisplay
from caffelite.solvers.precision import check_evaluation
from caffelite.solvers.process_group import join_group
from caffelite.solvers.schedule import Schedule
from caffelite.solvers.scores import Scores, describe, outputs
from caffelite.solvers.settings import SolverSource, check_settings, load_settings
from caffelite.solvers.signals import Effect
from caffelite.solvers.testing import run_tests
from caffelite.solvers.update import UpdatePath, Updater
from caffelite.support import runtime
from caffelite.support.log import log
from caffelite.support.seeds import set_random_seed
from caffelite.support.turns import Turns

Callback = Callable[[], object]


class Solver:
    """Trains a net as a solver file or a SolverParameter says. A subclass has its own rule, whatever `type` says.

    With `observable=False`, blobs other than the outputs, and diffs, are not kept for reading after a step.
    Under `mpiexec` or `srun`, the solvers of all processes train one net together.
    """

    type: ClassVar[str] = ""

    def __init__(
        self,
        solver_file: SolverSource,
        *,
        observable: bool = True,
        fork: str | None = None,
        precision: Precision = "float32",
    ) -> None:
        self._group = group = join_group()
        settings = load_settings(solver_file)
        self.param = param = settings.message
        if self.type:
            param.type = self.type
        if fork:
            param.fork = fork
        if param.type == "AdamW" and not param.HasField("momentum"):
            param.momentum = 0.9
        with located(settings.source):
            check_settings(param)
            check_evaluation(param)
        log.info("Initializing solver from parameters: \n%s", text_format.MessageToString(param).rstrip())
        if param.solver_mode == SolverParameter.GPU:
            runtime.set_mode_gpu()
        if param.random_seed >= 0:
            set_random_seed(param.random_seed)
        else:
            group.share_seed()
        self.net, self.test_nets = build_nets(settings, observable or param.debug_info)
        for net in (self.net, *self.test_nets):
            net.precision = precision
        group.divide(self.net, self.test_nets)
        self.iter = 0
        self.test_scores: list[Scores] = [{} for _ in self.test_nets]  # each test net's mean outputs at its last test
        self.after_iteration: list[Callback] = []  # unlike `add_callback`, these cost the update no speed
        self.after_test: list[Callback] = []
        self._updater = Updater(param, self.net.engine, group.new_path, observable or param.snapshot_diff)
        self._keeper = Keeper(settings, [self.net, *self.test_nets], self._updater, group)
        self.snapshots = self._keeper.snapshots
        self._tested: int | None = None  # the last iteration whose test counted towards the best snapshot
        self._cell = CellDisplay(self.net.name or param.type)
        self._callbacks: list[tuple[Callback, Callback]] = []
        self._requests = group.requests
        # Threads take turns to step or solve. Other calls, such as `snapshot`, wait only for an iteration's end.
        self._runs, self._turns = Turns(), self.net.engine.turns
        self._losses: deque[float] = deque(maxlen=param.average_loss)
        self._schedule = Schedule()
        layers = (instance.layer for instance in self.net.engine.instances)
        self._changed_by_forward = [*self.net.engine.layers_with_statistics, *filter(rescales_weights, layers)]
        self._shared = self._weights_identity()
        self._started = False
        self._last_display = (0, perf_counter())
        log.info("Solver scaffolding done.")

    def __repr__(self) -> str:
        return f"<{self.param.type} solver of {self.net.name!r}, iteration {self.iter} of {self.param.max_iter}>"

    @property
    def lr(self) -> float:
        """The learning rate of the next update."""
        return self._next_schedule.rate(self.param, self.iter)

    @property
    def _next_schedule(self) -> Schedule:
        return self._schedule.at(self.param, self.iter, lambda: self.smoothed_loss)

    @property
    def smoothed_loss(self) -> float:
        """The mean loss of the last `average_loss` iterations."""
        losses = tuple(self._losses)
        return sum(losses) / len(losses) if losses else math.nan

    @property
    def best(self) -> Best | None:
        """The iteration, score and weights file of the snapshot that `keep_best` holds. Only rank 0 knows it."""
        return self._keeper.best.kept if self._keeper.best else None

    def describe_best(self) -> str:
        if not (best := self.best):
            return f"No best snapshot by {self.param.keep_best} was written."
        return f"Best {self.param.keep_best}: {best.score:g}, at iteration {best.iter}, in {best.weights}"

    @property
    def out_of_patience(self) -> bool:
        """Whether the last `patience` tests brought no improvement. `solve` stops then, and a script's loop may."""
        standing = self._keeper.standing
        return bool(self._keeper.criterion and standing and 0 < self.param.patience <= standing.waited)

    def add_callback(self, on_start: Callback, on_gradients_ready: Callback) -> None:
        """Call the first before each iteration, and the second when the diffs hold the gradients."""
        self._callbacks.append((on_start, on_gradients_ready))

    def share_weights(self, net: Net) -> None:
        """Make another net use the very weights that are being trained."""
        net.share_with(self.net)

    def step(self, iterations: int) -> None:
        """Run this many iterations, with the tests, log lines and snapshots that fall due."""
        with self._runs.lock, self._requests, self._group:
            end = self.iter + iterations
            with self._cell.showing(self.iter, end, self.param.max_iter):
                self._run_until(lambda: end)

    def solve(self, resume_file: PathLike | None = None, *, signals: Mapping[int, Effect] | None = None) -> None:
        """Train to `max_iter`, or until the `patience` runs out.

        `signals` gives signals their effects; by default SIGTERM snapshots and stops.
        """
        param = self.param
        log.info("Solving %s", self.net.name)
        log.info("Learning Rate Policy: %s", param.lr_policy)
        if resume_file is not None:
            self.restore(resume_file)
        if param.snapshot_after_train:
            self._keeper.prove_writable()
        if signals is None:
            signals = {signal.SIGTERM: "stop"} if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL else {}
        with self._runs.lock:
            self._requests.effects = signals
            try:
                with self._requests, self._group, self._cell.showing(self.iter, param.max_iter, param.max_iter):
                    self._solve()
            finally:
                self._requests.effects = {}

    def _solve(self) -> None:
        param, requests, keeper = self.param, self._requests, self._keeper
        self._run_until(lambda: param.max_iter, heeds_patience=True)
        if requests.interrupt:
            return
        wanted = param.snapshot_after_train or requests.stop or keeper.owes_snapshot
        if self._group.from_leader(wanted and self.snapshots.newest != self.iter):
            self._snapshot_together()
        if requests.stop:
            log.info("Optimization stopped early.")
        elif self.out_of_patience and self.iter < param.max_iter:
            log.info("Optimization stopped early, at iteration %d: %s.", self.iter, self._describe_wait())
            self._cell.note_outcome(f"Stopped early: {self._describe_wait()}. {self.describe_best()}")
        else:
            if keeper.criterion:  # before the pass below, which moves the data and BatchNorm's statistics on
                self._test_on_schedule()
            if self._due(param.display):
                self._losses.append(self._group.average_pass(self._forward()))
                log.info("Iteration %d, loss = %g", self.iter, self.smoothed_loss)
            if self._due(param.test_interval):
                self._test_on_schedule()
            log.info("Optimization Done.")
        if keeper.best and self.best:
            log.info("%s", self.describe_best())
        elif keeper.best and not requests.stop:
            log.warning("%s", self.describe_best())

    def _describe_wait(self) -> str:
        return f"{self.param.keep_best} has not improved in {self.param.patience} tests"

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _run_until(self, end: Callable[[], int], heeds_patience: bool = False) -> None:
        param, requests = self.param, self._requests
        if not self._started:
            if param.snapshot or param.keep_best:
                self._keeper.prove_writable()
            self._group.copy_from_leader(self.net)
            diagnosis.warn_of_empty_statistics(self.net)
            self._started, self._last_display = True, (self.iter, perf_counter())
        while self.iter < end() and not (requests.stop or requests.interrupt):
            if self._due(param.test_interval) and (self.iter or param.test_initialization):
                was_patient = not self.out_of_patience
                if not self._test_on_schedule():
                    break
                if was_patient and self.out_of_patience and not heeds_patience:
                    log.warning("%s. solve() would stop here, but step() goes on.", self._describe_wait())
            if heeds_patience and self.out_of_patience:
                break
            with self._turns.lock:
                self._iterate()
            self._cell.advance(self.iter, self._losses)
            if self._due(param.snapshot) or requests.snapshot:
                self._try_snapshot()
            for callback in self.after_iteration:
                callback()

    def _forward(self, aloud: bool = False) -> float:
        loss = diagnosis.forward_aloud(self.net) if aloud else self.net.engine.forward_loss()
        if not math.isfinite(loss):
            raise diagnosis.divergence(self.net, self.iter, loss)
        return loss

    def _iterate(self) -> None:
        """An iteration that raises an error leaves the model as it was. No weight changes before all is safe."""
        statistics = [
            (blob, blob.values.read(blob.shape).copy()) for layer in self._changed_by_forward for blob in layer.blobs
        ]
        losses = self._losses.copy() if self._callbacks else self._losses
        try:
            path = self._run_passes()
        except BaseException:
            self._losses = losses
            for blob, values in statistics:
                blob.data[...] = values
            raise
        self._finish_update(path)

    def _run_passes(self) -> UpdatePath:
        param, net, updater = self.param, self.net, self._updater
        display = self._due(param.display)
        aloud = display and param.debug_info
        # In another phase, the net would keep weights that it packed just before the update.
        may_fuse = net.phase == TRAIN and not (self._callbacks or net.engine.callbacks or aloud)
        path = updater.begin(self._group.agree(may_fuse and not self._schedule.awaits_loss(param, self.iter)))
        for on_start, _ in self._callbacks:
            on_start()
        loss = 0.0
        for index in range(param.iter_size):
            loss += self._forward(aloud)
            use = path.next_pass(index)
            if path.direct:
                updater.announce(self.lr, self.iter)
            if aloud:
                diagnosis.backward_aloud(net, use)
            else:
                net.engine.backward(use=use)
        path.complete()
        self._losses.append(self._group.average_pass(loss) / param.iter_size)
        if display:
            self._display()
        for _, on_gradients_ready in self._callbacks:
            on_gradients_ready()
        if not path.direct:
            updater.announce(self.lr, self.iter)
        return path

    def _finish_update(self, path: UpdatePath) -> None:
        schedule = self._next_schedule
        schedule.log_drop(self._schedule, self.param, self.iter)
        if self._due(self.param.display):
            log.info("Iteration %d, lr = %g", self.iter, self.lr)
        self._updater.finish(path)
        self.iter, self._schedule = self.iter + 1, schedule

    def apply_update(self) -> None:
        """Update the weights from the gradients that their diffs hold now. This counts as an iteration."""
        with self._turns.lock:
            path = self._updater.path(self._group.agree(False))
            path.complete()
            self._group.average_pass(0.0)
            self._updater.announce(self.lr, self.iter)
            self._finish_update(path)

    def _display(self) -> None:
        (then, started), now = self._last_display, perf_counter()
        self._last_display = (self.iter, now)
        speed = f"{(self.iter - then) / max(now - started, 1e-9):g} iter/s, {now - started:g}s/{self.param.display}"
        log.info("Iteration %d (%s iters), loss = %g", self.iter, speed, self.smoothed_loss)
        for index, line in enumerate(describe(self.net, outputs(self.net))):
            log.info("    Train net output #%d: %s", index, line)

    def _weights_identity(self) -> list[object]:
        return [state.blob.values for state in self._updater.states]

    def test_all(self) -> bool:
        """Run every test net, and leave the results in `test_scores`. Returns False if a signal cut that short."""
        return self._test(is_judged=False)

    def _test_on_schedule(self) -> bool:
        if self._tested == self.iter:
            return True
        return self._test(is_judged=True) if self._keeper.criterion else self.test_all()

    def _test(self, is_judged: bool) -> bool:
        with self._turns.lock:
            if self._shared != (weights := self._weights_identity()):
                self._shared = weights
                for net in self.test_nets:
                    self.share_weights(net)
            tallies = run_tests(self.param, self.test_nets, self._group, self.iter)
            if tallies is None:
                return False
            self.test_scores[: len(tallies)] = [tally.means for tally in tallies]
            self._cell.note_tests(self.iter, self.test_scores)
            if is_judged:
                self._tested = self.iter
                self._keeper.judge(self._position, self.test_scores, [tally.loss for tally in tallies])
                self._cell.note_outcome(self.describe_best())
        for callback in self.after_test:
            callback()
        return True

    @property
    def _position(self) -> Position:
        return Position(self.iter, self._schedule, list(self._losses), self._tested == self.iter)

    def snapshot(self) -> None:
        """Write the weights and the solver's state, under `snapshot_prefix`. Only rank 0 does, and waits for none."""
        with self._turns.lock:
            self._keeper.write(self._position, together=False)

    def _snapshot_together(self) -> None:
        with self._turns.lock:
            self._keeper.write(self._position, together=True)

    def _try_snapshot(self) -> None:
        self._requests.snapshot = False
        try:
            self._snapshot_together()
        except diagnosis.DivergenceError:
            raise
        except CaffeError as error:
            self._keeper.owes_snapshot = True
            log.error(
                "The snapshot of iteration %d failed: %s. Training goes on, and will try again.", self.iter, error
            )

    def restore(self, state_file: PathLike) -> None:
        """Continue from a .solverstate. "latest" is the newest complete snapshot, if there is any."""
        with self._turns.lock:
            if position := self._keeper.restore(state_file):
                self.iter, self._schedule, losses, is_tested = position
                self._tested = self.iter if is_tested else None
                self._last_display = (self.iter, perf_counter())
                self._losses.clear()
                self._losses.extend(losses)
