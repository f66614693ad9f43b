"""Snapshots: pairs of a weights file and a solver state. The state is written last, and vouches for its weights."""

from __future__ import annotations

import itertools
import os
import re
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from caffelite.blob import Array
from caffelite.errors import CaffeError, located, require
from caffelite.formats.solver_state import SolverSnapshot, read_solver_state, solver_state_size, write_solver_state
from caffelite.formats.text import PathLike, open_input
from caffelite.formats.weights import MAX_MESSAGE_BYTES, weights_size, write_weights, write_weights_hdf5
from caffelite.formats.wire import piece_bytes
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers.resume import DAMAGED, LayerStates, ResumeState
from caffelite.solvers.settings import Settings
from caffelite.support.log import log

WEIGHTS, STATE = ".caffemodel", ".solverstate"
RESUME_STATE_ROOM = 2**20  # bytes


@dataclass
class Pair:
    path: Path
    state: SolverSnapshot
    weights: Path | None
    resume: ResumeState | None  # Caffe's snapshots have none


def _file_checksum(path: PathLike) -> int:
    checksum = 0
    with open_input(path) as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _history_checksum(state: SolverSnapshot) -> int:
    checksum = zlib.crc32(f"{state.iter} {state.current_step}".encode())
    for array in state.history:
        checksum = zlib.crc32(piece_bytes(array), checksum)
    return checksum


def read_pair(path: PathLike) -> Pair:
    """Read a state, and find its weights: beside it, since folders move, or else at the path that it records."""
    pair = Pair(Path(path), state := read_solver_state(path), None, None)
    if state.resume_state is not None:
        with located(str(path)):
            pair.resume = ResumeState.decode(state.resume_state)
            require(pair.resume.history_checksum == _history_checksum(state), DAMAGED)
    elif not state.learned_net:
        return pair
    recorded = pair.path.parent / PureWindowsPath(state.learned_net).name  # it knows both kinds of slash
    renamed = pair.path.with_name(WEIGHTS.join(pair.path.name.rsplit(STATE, 1)))
    places = dict.fromkeys([recorded, renamed, Path(state.learned_net)])
    found = [place for place in places if place != pair.path and os.path.isfile(place)]
    require(found, f"{path} needs its weights, {recorded}, which do not exist. Keep the two files in one folder.")
    for place in found:
        if pair.resume is None or pair.resume.weights_checksum == _file_checksum(place):
            pair.weights = place
            return pair
    raise CaffeError(
        f"{found[0]} is not the weights file that was saved with {path}: it was changed, or is another run's. "
        "To start a new run from it, pass it as --weights."
    )


class SnapshotFolder:
    """The files that carry one solver's prefix."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.prefix = settings.message, settings.snapshot_prefix
        self.source = settings.source
        folder, self.stem = os.path.split(self.prefix)
        self.folder = Path(folder)
        self.newest: int | None = None  # the iteration of this run's last pair here
        self._proved = False
        self._foreign_after: int | None = -1  # files of later iterations are not this run's; None once they are gone

    @property
    def _hdf5(self) -> bool:
        return self.settings.snapshot_format == SolverParameter.HDF5

    def path(self, iteration: int, kind: str) -> str:
        return f"{self.prefix}_iter_{iteration}{kind}{'.h5' if self._hdf5 else ''}"

    def _existing(self, kind: str) -> list[tuple[int, Path]]:
        """Iterations and files, the newest first."""
        pattern = re.compile(rf"{re.escape(self.stem)}_iter_([0-9]+){re.escape(kind)}(\.h5)?")
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        found = [(int(match[1]), self.folder / name) for name in names if (match := pattern.fullmatch(name))]
        return sorted(((iteration, path) for iteration, path in found if path.is_file()), reverse=True)

    def latest(self) -> Pair | None:
        """The newest complete pair, or None if there is no state at all."""
        states = self._existing(STATE)
        for _, path in states:
            try:
                return read_pair(path)
            except CaffeError as error:
                log.warning("Passing over a snapshot: %s", error)
        require(not states, f"none of the {len(states)} snapshots {self.prefix}_iter_* can be resumed")
        return None

    def continue_from(self, pair: Pair) -> None:
        own = any(path.samefile(pair.path) for _, path in self._existing(STATE))
        self.newest, self._foreign_after = (pair.state.iter, pair.state.iter) if own else (None, -1)

    def prove_writable(self, net: Net, history: list[Array]) -> None:
        """Find out now whatever would make a snapshot fail later."""
        if self._proved:
            return
        if not self._hdf5:
            layers = net.engine.stored_layers()
            diffs = [arrays for _, arrays in layers] if self.settings.snapshot_diff else None
            state = SolverSnapshot(0, self.prefix, 0, history)
            size = max(weights_size(layers, diffs, net.name), solver_state_size(state) + RESUME_STATE_ROOM)
            require(
                size <= MAX_MESSAGE_BYTES,
                f"{self.source}: a snapshot would have {size:,} bytes, but Caffe's binary format holds under 2 GiB; "
                "set snapshot_format: HDF5",
            )
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, prefix=f".{self.stem}_iter_{STATE}", buffering=0) as file:
                file.write(b"\0")
        except OSError as error:
            raise CaffeError(
                f"{self.source}: cannot write snapshots to {self.prefix}_iter_*: {error.strerror}. "
                "Choose another snapshot_prefix."
            ) from error
        self._proved = True

    def _move_earlier_run_aside(self) -> None:
        if self._foreign_after is None:
            return
        files = [path for kind in (STATE, WEIGHTS) for at, path in self._existing(kind) if at > self._foreign_after]
        if files:
            names = (self.folder / f"{self.stem}_earlier_{number}" for number in itertools.count(1))
            aside = next(name for name in names if not os.path.lexists(name))
            aside.mkdir()
            for path in files:
                path.rename(aside / path.name)
            log.warning("Moved %d snapshot files of an earlier run to %s", len(files), aside)
        self._foreign_after = None

    def write(self, net: Net, state: SolverSnapshot, losses: list[float], ranks: list[list[LayerStates]]) -> None:
        form = "HDF5" if self._hdf5 else "binary proto"
        state.learned_net, path = self.path(state.iter, WEIGHTS), self.path(state.iter, STATE)
        diffs = [arrays for _, arrays in net.engine.stored_layers("gradient")] if self.settings.snapshot_diff else None
        try:
            self._move_earlier_run_aside()
            log.info("Snapshotting to %s file %s", form, state.learned_net)
            write = write_weights_hdf5 if self._hdf5 else write_weights
            write(state.learned_net, net.name, net.engine.stored_layers(), diffs)
            checksums = _file_checksum(state.learned_net), _history_checksum(state)
            state.resume_state = ResumeState(*checksums, losses, ranks[0], ranks[1:]).encode()
            log.info("Snapshotting solver state to %s file %s", form, path)
            write_solver_state(path, state, self._hdf5)
        except OSError as error:
            raise CaffeError(f"cannot write {path}: {error.strerror or error}") from error
        self.newest = state.iter
