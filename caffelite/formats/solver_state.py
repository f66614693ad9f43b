"""Solver state files, in protobuf's binary format or HDF5."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caffelite.blob import Array
from caffelite.errors import located, require
from caffelite.formats import hdf5 as hdf5_files
from caffelite.formats.blobs import blob_pieces, stored_blob
from caffelite.formats.kinds import Kind
from caffelite.formats.skim import Blocks
from caffelite.formats.text import PathLike, decode_path
from caffelite.formats.wire import Piece, encoded_size, is_hdf5, nested, read_slim, write_pieces
from caffelite.proto.caffe_pb2 import SolverState


class Plateau(NamedTuple):
    """The state of the "plateau" schedule, under the names that the SSD fork stores it by."""

    minimum_loss: float
    iter_last_event: int  # the iteration of that loss, or of the rate's last drop if that is later


@dataclass
class SolverSnapshot:
    iter: int
    learned_net: str  # the path of the weights file that was saved with this state
    current_step: int
    history: list[Array]  # may be read-only
    resume_state: bytes | None = None  # what exact resumption needs beyond Caffe's fields; Caffe skips it
    plateau: Plateau | None = None


def read_solver_state(path: PathLike) -> SolverSnapshot:
    snapshot = _read_hdf5(path) if is_hdf5(path) else _read_binary(path)
    require(snapshot.iter >= 0 and snapshot.current_step >= 0, f"{path} has a negative iteration; it is damaged")
    return snapshot


def write_solver_state(path: PathLike, snapshot: SolverSnapshot, hdf5: bool) -> None:
    if not hdf5:
        write_pieces(path, _pieces(snapshot))
        return
    with hdf5_files.writing(path) as file:
        file["iter"] = np.array([snapshot.iter], np.int32)
        file["current_step"] = np.array([snapshot.current_step], np.int32)
        file["learned_net"] = hdf5_files.c_string(os.fsencode(snapshot.learned_net))
        hdf5_files.write_numbered(file.create_group("history"), snapshot.history)
        if snapshot.resume_state is not None:
            file["resume_state"] = np.frombuffer(snapshot.resume_state, np.uint8)
        if snapshot.plateau:
            for name, value, dtype in zip(Plateau._fields, snapshot.plateau, (np.float32, np.int32)):
                file[name] = np.array([value], dtype)


def solver_state_size(snapshot: SolverSnapshot) -> int:
    """The bytes of the binary form. No value is read."""
    return encoded_size(_pieces(snapshot))


def _pieces(snapshot: SolverSnapshot) -> list[Piece]:
    # The resume state comes before the history, so a file that is cut short cannot pass for one that Caffe wrote.
    pieces: list[Piece] = [SolverState(iter=snapshot.iter).SerializeToString()]
    pieces += nested(SolverState, "learned_net", [os.fsencode(snapshot.learned_net)])
    rest = SolverState(current_step=snapshot.current_step, resume_state=snapshot.resume_state)
    if snapshot.plateau:
        rest.minimum_loss, rest.iter_last_event = snapshot.plateau
    pieces.append(rest.SerializeToString())
    for array in snapshot.history:
        pieces += nested(SolverState, "history", blob_pieces(array))
    return pieces


def _read_binary(path: PathLike) -> SolverSnapshot:
    blocks: Blocks = {}
    state = read_slim(path, "SolverState", Kind.STATE, evidence=("history", "current_step"), blocks=blocks)
    with located(str(path)):
        history = [stored_blob(blob, blocks).values for blob in state.history]
    resume_state = state.resume_state if state.HasField("resume_state") else None
    weights = decode_path(state.learned_net)
    for field in ("history", "learned_net", "resume_state"):
        state.ClearField(field)
    rest = SolverState.FromString(state.SerializeToString())  # the slim message has carried these fields unread
    plateau = Plateau(rest.minimum_loss, rest.iter_last_event) if rest.HasField("minimum_loss") else None
    return SolverSnapshot(state.iter, weights, state.current_step, history, resume_state, plateau)


def _read_hdf5(path: PathLike) -> SolverSnapshot:
    with hdf5_files.reading(path, Kind.STATE) as file:
        history = hdf5_files.read_numbered(file["history"])
        require(list(history) == list(range(len(history))), "part of the history is missing; the file is damaged")
        iteration, step = (hdf5_files.read_dataset(file[name], "iu").item() for name in ("iter", "current_step"))
        snapshot = SolverSnapshot(iteration, "", step, list(history.values()))
        if "learned_net" in file:
            snapshot.learned_net = decode_path(hdf5_files.read_dataset(file["learned_net"], "S").item())
        if "resume_state" in file:
            snapshot.resume_state = hdf5_files.read_dataset(file["resume_state"], "u").tobytes()
        if "minimum_loss" in file:
            snapshot.plateau = Plateau(*(hdf5_files.read_dataset(file[name], "fiu").item() for name in Plateau._fields))
        return snapshot
