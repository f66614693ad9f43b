"""Snapshots: pairs of a weights file and a solver state. The state is written last, and vouches for its weights."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import struct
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
from caffelite.solvers.resume import DAMAGED, ResumeState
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


def history_checksum(state: SolverSnapshot) -> int:
    checksum = zlib.crc32(f"{state.iter} {state.current_step}".encode())
    if state.plateau:
        checksum = zlib.crc32(struct.pack("<fi", *state.plateau), checksum)
    for array in state.history:
        checksum = zlib.crc32(piece_bytes(array), checksum)
    return checksum


def read_pair(path: PathLike) -> Pair:
    """Read a state, and find its weights: beside it, since folders move, or else at the path that it records."""
    pair = Pair(Path(path), state := read_solver_state(path), None, None)
    if state.resume_state is not None:
        with located(str(path)):
            pair.resume = ResumeState.decode(state.resume_state)
            require(pair.resume.history_checksum == history_checksum(state), DAMAGED)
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


@dataclass
class Contents:
    """All that goes into a snapshot. The weights are written first, since the state holds their checksum."""

    net: Net
    state: SolverSnapshot
    resume: ResumeState
    has_diffs: bool

    def write_weights(self, path: PathLike, hdf5: bool) -> None:
        engine = self.net.engine
        diffs = [arrays for _, arrays in engine.stored_layers("gradient")] if self.has_diffs else None
        (write_weights_hdf5 if hdf5 else write_weights)(path, self.net.name, engine.stored_layers(), diffs)
        self.resume.weights_checksum = _file_checksum(path)

    def write_state(self, path: PathLike, hdf5: bool) -> None:
        self.resume.history_checksum = history_checksum(self.state)
        self.state.resume_state = self.resume.encode()
        write_solver_state(path, self.state, hdf5)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # some file systems have no links
        shutil.copy2(source, target)


class SnapshotFolder:
    """The files that carry one solver's prefix."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.prefix = settings.message, settings.snapshot_prefix
        self.source = settings.source
        folder, self.stem = os.path.split(self.prefix)
        self.folder = Path(folder)
        self.newest: int | None = None  # the iteration of this run's last pair here
        self._proved = False
        self._own: set[str] = set()  # real paths of the files here that this run wrote, or continues from
        self._restored: list[Path] = []  # the files that it was resumed from, wherever they lie
        self._aside: Path | None = None  # where an earlier run's files go
        self._cleared = False  # whether its states are out of the way

    @property
    def _hdf5(self) -> bool:
        return self.settings.snapshot_format == SolverParameter.HDF5

    def path(self, iteration: int, kind: str, variant: int = 0) -> str:
        return self.named(f"iter_{iteration}", kind, variant)

    def named(self, name: str, kind: str, variant: int = 0) -> str:
        return f"{self.prefix}_{name}{f'.{variant}' if variant else ''}{kind}{'.h5' if self._hdf5 else ''}"

    def _existing(self, kind: str) -> list[tuple[int, Path]]:
        """Iterations and files, the newest first."""
        pattern = re.compile(rf"{re.escape(self.stem)}_iter_([0-9]+)(?:\.[0-9]+)?{re.escape(kind)}(\.h5)?")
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
        self._restored = [pair.path, *filter(None, [pair.weights])]
        self.newest = pair.state.iter if own else None
        self._aside, self._cleared = None, False
        self._own = set(map(os.path.realpath, self._restored)) if own else set()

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

    def _path_sparing(self, inputs: set[str], iteration: int, kind: str) -> str:
        """The usual name, or one with a number added if the run started from the file of that name."""
        taken, paths = inputs - self._own, (self.path(iteration, kind, variant) for variant in itertools.count())
        path = next(path for path in paths if os.path.realpath(path) not in taken)
        if path != (usual := self.path(iteration, kind)):
            log.warning("%s is an input of this run, so it stays as it is, and the snapshot goes to %s", usual, path)
        return path

    def _make_way(self, iteration: int, weights: str, inputs: set[str]) -> None:
        """Move aside an earlier run's files that this snapshot would replace, or that `latest` would prefer to it."""
        staying = inputs | self._own
        earlier = [] if self._cleared else self._existing(STATE)
        states = {path: at for at, path in earlier if at >= iteration and os.path.realpath(path) not in staying}
        replaced = [Path(weights)] if os.path.isfile(weights) and os.path.realpath(weights) not in staying else []
        if states or replaced:
            aside = self._aside_folder()
            # A state needs its weights beside it. They also keep their place, where other programs may expect them.
            for at, path in self._existing(WEIGHTS):
                if at in states.values() and path not in replaced and not (aside / path.name).exists():
                    _link_or_copy(path, aside / path.name)
            self.move_aside([path for path in (*states, *replaced) if not (aside / path.name).exists()])
        self._cleared = True

    def move_aside(self, paths: list[Path]) -> None:
        for path in paths:
            path.rename(self._aside_folder() / path.name)
        if paths:
            log.warning("Moved %d snapshot files of an earlier run to %s", len(paths), self._aside)

    def _aside_folder(self) -> Path:
        if self._aside is None:
            names = (self.folder / f"{self.stem}_earlier_{number}" for number in itertools.count(1))
            self._aside = next(name for name in names if not os.path.lexists(name))
        self._aside.mkdir(exist_ok=True)
        return self._aside

    def inputs(self, net: Net) -> set[str]:
        """The real paths of the files that this run started from."""
        return set(map(os.path.realpath, [*map(str, self._restored), *net.engine.unloaded.sources]))

    def write(self, contents: Contents) -> None:
        form, state, inputs = "HDF5" if self._hdf5 else "binary proto", contents.state, self.inputs(contents.net)
        state.learned_net, path = (self._path_sparing(inputs, state.iter, kind) for kind in (WEIGHTS, STATE))
        try:
            self._make_way(state.iter, state.learned_net, inputs)
            log.info("Snapshotting to %s file %s", form, state.learned_net)
            contents.write_weights(state.learned_net, self._hdf5)
            self._own.add(os.path.realpath(state.learned_net))
            log.info("Snapshotting solver state to %s file %s", form, path)
            contents.write_state(path, self._hdf5)
            self._own.add(os.path.realpath(path))
        except OSError as error:
            raise CaffeError(f"cannot write {path}: {error.strerror or error}") from error
        self.newest = state.iter
