"""Moves a solver's whole state to its snapshots and back, on all ranks."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from caffelite.errors import CaffeError, located, require
from caffelite.formats.solver_state import SolverSnapshot
from caffelite.formats.text import PathLike
from caffelite.net import Net
from caffelite.solvers import diagnosis
from caffelite.solvers.best import BestSnapshot
from caffelite.solvers.monitor import Standing, find_criterion
from caffelite.solvers.process_group import ProcessGroup
from caffelite.solvers.resume import LayerStates, ResumeState, layer_states, set_layer_states
from caffelite.solvers.schedule import Schedule
from caffelite.solvers.scores import Scores
from caffelite.solvers.settings import Settings
from caffelite.solvers.snapshots import Contents, Pair, SnapshotFolder, history_checksum, read_pair
from caffelite.solvers.update import Updater
from caffelite.support.log import log
from caffelite.support.quoting import command_line

LATEST = "latest"


class Position(NamedTuple):
    """The training loop's part of a snapshot."""

    iter: int
    schedule: Schedule
    losses: list[float]  # those in the smoothed loss
    is_tested: bool  # whether this iteration's test is done, so that a resumed run must not repeat it


class Keeper:
    """`nets` are the training net and then the test nets."""

    def __init__(self, settings: Settings, nets: list[Net], updater: Updater, group: ProcessGroup) -> None:
        self._settings, self._nets, self._updater, self._group = settings, nets, updater, group
        self.snapshots = SnapshotFolder(settings)
        with located(settings.source):
            self.criterion = criterion = find_criterion(settings.message, nets[1:])
        self.best = BestSnapshot(self.snapshots, criterion) if criterion and not group.rank else None
        self.standing = Standing(os.urandom(8).hex(), criterion) if criterion else None
        self.owes_snapshot = False

    def prove_writable(self) -> None:
        if self._group.rank == 0:
            self.snapshots.prove_writable(self._nets[0], self._updater.history)

    def _contents(self, position: Position, other_ranks: list[list[LayerStates]]) -> Contents:
        schedule, param = position.schedule, self._settings.message
        state = SolverSnapshot(position.iter, "", schedule.steps, self._updater.history, None, schedule.plateau)
        resume = ResumeState(0, 0, position.losses, [layer_states(net) for net in self._nets], other_ranks)
        resume.standing, resume.is_tested, resume.flags = self.standing, position.is_tested, self._settings.flags
        return Contents(self._nets[0], state, resume, param.snapshot_diff)

    def write(self, position: Position, *, together: bool) -> None:
        """Rank 0 writes. Only a snapshot that all ranks take `together` has the others' states."""
        other_ranks = self._group.prepare_snapshot(self._nets, self._updater.history) if together else []
        if self._group.rank == 0:
            diagnosis.require_finite_weights(self._nets[0], position.iter)
            self.snapshots.write(self._contents(position, other_ranks))
            self.owes_snapshot = False

    def judge(self, position: Position, scores: Sequence[Scores], losses: Sequence[float]) -> None:
        """Add a test to the standing, and keep the snapshot if it is the best."""
        if not (self.criterion and self.standing):
            return
        # No class outranks a label whose score is NaN, so a ruined net can show a fine accuracy.
        is_sound = diagnosis.has_finite_weights(self._nets[0]) and not math.isnan(losses[self.criterion.net])
        score = self._group.from_leader(self.criterion.score(scores) if is_sound else math.nan)
        self.standing.add(position.iter, score, self._settings.message.min_improvement)
        other_ranks = self._group.prepare_snapshot(self._nets, self._updater.history)
        try:
            if self.best:
                self.best.offer(score, self._contents(position, other_ranks))
        except CaffeError as error:
            log.error("The best snapshot, of iteration %d, failed: %s. Training goes on.", position.iter, error)

    def restore(self, state_file: PathLike) -> Position | None:
        """None if "latest" found no snapshot."""
        group = self._group
        self._updater.settle_diffs()
        pair = None if group.rank else self._load(os.fsdecode(state_file))
        stored = (pair.state.iter, Schedule.of(pair.state), pair.resume, self.standing) if pair else None
        found = group.from_leader(stored)
        if found is None:
            return None
        group.copy_from_leader(self._nets[0], self._updater.history)
        iteration, schedule, resume, self.standing = found
        if resume is None:
            return Position(iteration, schedule, [], False)
        for net, states in zip(self._nets, resume.nets_of(group.rank, group.count)):
            set_layer_states(net, states)
        return Position(iteration, schedule, resume.losses, resume.is_tested)

    def _load(self, path: str) -> Pair | None:
        """Take a snapshot's weights, history and standing."""
        if self.best:
            self.best.repair()
        pair = self.snapshots.latest() if path == LATEST else read_pair(path)
        if pair is None and self.best:
            pair = self.best.newest(self.snapshots.inputs(self._nets[0]))
        if pair is None:
            log.warning("There is no snapshot %s_iter_* yet, so training starts afresh.", self.snapshots.prefix)
            return None
        log.info("Restoring previous solver status from %s", pair.path)
        self._check_flags(pair)
        self._check_history(pair)
        if pair.weights is not None:
            self._nets[0].copy_from(pair.weights)
        for own, stored in zip(self._updater.history, pair.state.history):
            own[...] = stored.reshape(own.shape)
        self.snapshots.continue_from(pair)
        self._continue_standing(pair)
        return pair

    def _continue_standing(self, pair: Pair) -> None:
        """A run without `keep_best` passes the standing on, for a later one that has it again."""
        self.standing = pair.resume.standing if pair.resume else None
        if not (self.best and self.criterion):
            return
        if not self.standing or self.standing.criterion != self.criterion:
            # Whoever resumes this snapshot by this criterion gets the same name, and so shares the best snapshot.
            self.standing = Standing(f"{history_checksum(pair.state)} {tuple(self.criterion)}", self.criterion)
        self.best.continue_from(self.standing)

    def _check_flags(self, pair: Pair) -> None:
        """A flag that was forgotten would change the run without a word."""
        given, param = self._settings.flags, self._settings.message
        if given is None or not (pair.resume and pair.resume.flags):
            return
        stored = type(param)(**pair.resume.flags)  # rounds the values as the settings do
        missing = [
            f"--{name}={value}"
            for name, value in pair.resume.flags.items()
            if name not in given and getattr(stored, name) != getattr(param, name)
        ]
        require(
            not missing,
            f"{pair.path} was trained with {command_line(missing)}. Give that again, with the same values or others.",
        )

    def _check_history(self, pair: Pair) -> None:
        own, stored, states = self._updater.history, pair.state.history, self._updater.states
        kind = self._settings.message.type
        remedy = "To train another net or solver type from this run, pass its .caffemodel as --weights."
        require(
            len(own) == len(stored),
            f"{pair.path} has {len(stored)} history blobs, but {kind} on this net has {len(own)}. {remedy}",
        )
        for index, (ours, theirs) in enumerate(zip(own, stored)):
            place = states[index % len(states)].parameter.place
            require(
                ours.size == theirs.size,
                f"{place} has the shape {ours.shape}, but its history in {pair.path} has {theirs.shape}. {remedy}",
            )
            require(diagnosis.all_finite(theirs), f"{place}: its history in {pair.path} is not finite")
