"""The snapshot with the best test score: PREFIX_best.caffemodel and PREFIX_best.solverstate.

Two files cannot be replaced at once. So the new state is first written under a pending name, then the weights take
their place in one step, and then the state does. Whichever weights a kill leaves, one of the states vouches for them.
"""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

from caffelite.errors import CaffeError
from caffelite.formats.atomic import atomic_path
from caffelite.solvers.monitor import Criterion, Standing
from caffelite.solvers.snapshots import STATE, WEIGHTS, Contents, Pair, SnapshotFolder, read_pair
from caffelite.support.log import log


class Best(NamedTuple):
    iter: int
    score: float
    weights: str  # the file's path


def _weights_of(state: Path) -> Path:
    return state.with_name(WEIGHTS.join(state.name.rsplit(STATE, 1)))


def _pending(state: Path) -> Path:
    return state.with_name(f".{state.name}.pending")


def _complete_pair(state: Path) -> Pair | None:
    try:
        return read_pair(state) if state.is_file() else None
    except CaffeError:
        return None


def _standing(pair: Pair) -> Standing | None:
    return pair.resume.standing if pair.resume else None


class BestSnapshot:
    """Only rank 0 has files, so only it calls the methods."""

    def __init__(self, snapshots: SnapshotFolder, criterion: Criterion) -> None:
        self._snapshots, self._criterion = snapshots, criterion
        self.kept: Best | None = None
        self._state: Path | None = None  # chosen once, so that a run has one best snapshot
        self._to_beat: float | None = None

    def _states(self) -> list[Path]:
        """The states' paths, also of those that are only pending."""
        folder = self._snapshots.folder
        pattern = rf"\.?({re.escape(self._snapshots.stem)}_best(?:\.[0-9]+)?\{STATE}(?:\.h5)?)(?:\.pending)?"
        names = os.listdir(folder) if folder.is_dir() else []
        return sorted({folder / match[1] for name in names if (match := re.fullmatch(pattern, name))})

    def repair(self) -> None:
        """Finish a replacement that was cut short after its weights were in place."""
        for state in self._states():
            if _complete_pair(_pending(state)):
                _pending(state).replace(state)

    def newest(self, inputs: set[str]) -> Pair | None:
        """The last that was written, other than one whose weights this run starts from."""
        states = [state for state in self._states() if state.is_file()]
        states = [state for state in states if os.path.realpath(_weights_of(state)) not in inputs]
        return next(filter(None, map(_complete_pair, sorted(states, key=os.path.getmtime, reverse=True))), None)

    def continue_from(self, standing: Standing) -> None:
        """Find this run's best snapshot, which may be later, and better, than the one that was resumed."""
        self.kept, self._state, self._to_beat = None, None, standing.score
        for pair in filter(None, map(_complete_pair, self._states())):
            stored = _standing(pair)
            if stored and stored.run == standing.run and stored.score is not None:
                self.kept, self._state = Best(stored.iter, stored.score, str(pair.weights)), pair.path
                if self._criterion.beats(stored.score, self._to_beat):
                    self._to_beat = stored.score
                return
        if standing.score is not None:
            log.warning(
                "The best snapshot, of iteration %d, is not complete at %s_best.*. A new one must still beat its %g.",
                *(standing.iter, self._snapshots.prefix, standing.score),
            )

    def _claim_name(self, inputs: set[str]) -> Path:
        """Weights that the run started from stay where they are. Any other run's best snapshot moves aside."""
        self.repair()
        snapshots = self._snapshots
        states = (Path(snapshots.named("best", STATE, variant)) for variant in itertools.count())
        state = next(state for state in states if os.path.realpath(_weights_of(state)) not in inputs)
        if state != Path(snapshots.named("best", STATE)):
            usual = snapshots.named("best", WEIGHTS)
            log.warning("%s is an input of this run, so the best weights go to %s", usual, _weights_of(state))
        snapshots.move_aside([path for path in (state, _weights_of(state)) if path.is_file()])
        return state

    def offer(self, score: float, contents: Contents) -> None:
        """Keep this snapshot if it is better than the one that is there."""
        if not self._criterion.beats(score, self._to_beat):
            return
        try:
            state = self._state = self._state or self._claim_name(self._snapshots.inputs(contents.net))
            weights, hdf5 = _weights_of(state), state.suffix == ".h5"
            name = self._snapshots.settings.keep_best
            log.info("Snapshotting to %s, as %s = %g is the best so far", weights, name, score)
            contents.state.learned_net = str(weights)
            with atomic_path(weights) as unpublished:
                contents.write_weights(unpublished, hdf5)
                contents.write_state(_pending(state), hdf5)
            self.kept, self._to_beat = Best(contents.state.iter, score, str(weights)), score
            _pending(state).replace(state)
        except OSError as error:
            raise CaffeError(f"cannot write {self._snapshots.prefix}_best.*: {error.strerror or error}") from error
