"""Net and solver definitions in protobuf's text format."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass, replace

from google.protobuf import text_format
from google.protobuf.message import Message

from caffelite.errors import CaffeError, located
from caffelite.formats.atomic import atomic_path
from caffelite.formats.forks import fork_name
from caffelite.formats.kinds import HEAD_BYTES, Kind, identify, wrong_kind
from caffelite.formats.record import record_in_comments
from caffelite.formats.syntax import parse_text
from caffelite.formats.text import PathLike, decode, open_input, read_limited
from caffelite.formats.upgrade import upgrade_net, upgrade_solver
from caffelite.formats.vendors import note_idle_settings
from caffelite.proto.caffe_pb2 import NetParameter, SolverParameter


@dataclass
class NetFile:
    """A net in today's form, and where each of its layers was written, as `file:line`."""

    message: NetParameter
    places: list[str]
    source: str
    record: str = ""  # of the preprocessing, from the comments


def read_net(path: PathLike) -> NetFile:
    return parse_net(_read(path, Kind.NET), str(path))


def parse_net(text: str, source: str) -> NetFile:
    message = NetParameter()
    blocks = parse_text(text, message, source, Kind.NET)
    places = [f"{source}:{block.first}" for block in blocks if block.field in ("layer", "layers")]
    input_place = next((f"{source}:{block.first}" for block in blocks if block.field == "input"), source)
    return replace(_upgraded(message, places, source, input_place), record=record_in_comments(text))


def net_from_message(message: NetParameter, source: str) -> NetFile:
    """The message stays as it is, and may come from any package's copy of the schema."""
    own = NetParameter.FromString(message.SerializePartialToString())
    return _upgraded(own, [source] * (len(own.layer) + len(own.layers)), source, source)


def with_fork(file: NetFile, fork: str | None) -> NetFile:
    """The net, with each layer that names no fork marked as this one's. Nets made from its layers keep the mark."""
    if not fork:
        return file
    name, marked = fork_name(fork), copy.deepcopy(file)
    for layer in marked.message.layer:
        layer.fork = layer.fork or name
    return marked


def read_solver(path: PathLike) -> SolverParameter:
    solver = SolverParameter()
    # TSN lists several GPUs in a field that holds one everywhere else.
    text = re.sub(r"(?m)^([ \t]*device_id)(?=[ \t]*:[ \t]*\[)", r"\1s", _read(path, Kind.SOLVER))
    parse_text(text, solver, str(path), Kind.SOLVER)
    with located(str(path)):
        upgrade_solver(solver)
    return solver


def write_prototxt(message: Message, path: PathLike, comments: str = "") -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes((text_format.MessageToString(message, as_utf8=True) + comments).encode())


def _read(path: PathLike, expected: Kind) -> str:
    with open_input(path) as file:
        head = file.read(HEAD_BYTES)
        found = identify(head)
        if found in (Kind.WEIGHTS, Kind.STATE, Kind.BLOB, Kind.HDF5, Kind.ARCHIVE):
            raise wrong_kind(path, found, expected)
        return decode(head + read_limited(file, path, already=len(head)))


def _upgraded(message: NetParameter, places: list[str], source: str, input_place: str) -> NetFile:
    places = upgrade_net(message, places, input_place)
    for layer, place in zip(message.layer, places, strict=True):
        if not layer.IsInitialized():
            missing = layer.FindInitializationErrors()  # type: ignore[attr-defined]
            raise CaffeError(f'{place}: layer "{layer.name}" needs {" and ".join(missing)}')
        if layer.fork:
            with located(f'{place}: layer "{layer.name}"'):
                layer.fork = fork_name(layer.fork)
        # Different names in an unknown encoding could decode alike, and would then be taken for one blob.
        if any("\ufffd" in top for top in layer.top):
            raise CaffeError(f"{place}: the name of a top is not valid UTF-8; save the file as UTF-8")
    note_idle_settings(message, source)
    return NetFile(message, places, source)
