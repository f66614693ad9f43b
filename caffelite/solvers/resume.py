"""What an exact resume needs beyond Caffe's solver state, and the form in which it travels inside that file.

The form is JSON: `{"version": 1, "checksum": CRC-32 of the state's JSON, "state": the fields of ResumeState}`.
"""

from __future__ import annotations

import json
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from caffelite.errors import CaffeError, located, require
from caffelite.graph.wiring import LayerInstance
from caffelite.net import Net
from caffelite.solvers.monitor import Standing

VERSION = 1
DAMAGED = "the saved state is damaged; resume from another snapshot"
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)
_OPTIONAL = ("standing", "is_tested", "flags")  # left out when unused, so that earlier versions read the rest

LayerStates = dict[str, Any]


@dataclass
class ResumeState:
    weights_checksum: int  # of the file that is this state's pair
    history_checksum: int  # of Caffe's fields
    losses: list[float]  # those in the smoothed loss
    nets: list[LayerStates]  # the training net's, then each test net's
    other_ranks: list[list[LayerStates]] = field(default_factory=list)  # where theirs differ from rank 0's
    standing: Standing | None = None
    is_tested: bool = False  # whether the snapshot was taken after its iteration's test
    flags: dict[str, Any] | None = None  # the settings that the command line gave

    def nets_of(self, rank: int, count: int) -> list[LayerStates]:
        """On another number of ranks than the snapshot's, all continue from the states of rank 0."""
        if not rank or count != len(self.other_ranks) + 1:
            return self.nets
        return [common | own for common, own in zip(self.nets, self.other_ranks[rank - 1])]

    def encode(self) -> bytes:
        state = {name: value for name, value in asdict(self).items() if value or name not in _OPTIONAL}
        return json.dumps({"version": VERSION, "checksum": _checksum(state), "state": state}).encode()

    @staticmethod
    def decode(data: bytes) -> ResumeState:
        try:
            envelope = json.loads(data)
            require(envelope["version"] <= VERSION, "a later version of caffelite wrote this snapshot; upgrade to it")
            require(envelope["checksum"] == _checksum(envelope["state"]), DAMAGED)
            state = ResumeState(**envelope["state"])
            state.losses, state.nets = list(map(float, state.losses)), list(map(dict, state.nets))
            state.other_ranks = [list(map(dict, nets)) for nets in state.other_ranks]
            state.standing = Standing(**envelope["state"]["standing"]) if state.standing else None
        except _MALFORMED:
            raise CaffeError(DAMAGED) from None
        return state


def _checksum(state: object) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _keyed_instances(net: Net) -> dict[str, LayerInstance]:
    """Keys that still match after other layers were added to the prototxt or taken out."""
    seen: Counter[str] = Counter()
    instances = {}
    for instance in net.engine.instances:
        name = f"{instance.message.type} {instance.message.name}"
        instances[f"{name} #{seen[name]}"] = instance
        seen[name] += 1
    return instances


def layer_states(net: Net) -> LayerStates:
    states = {key: instance.layer.get_state() for key, instance in _keyed_instances(net).items()}
    return {key: state for key, state in states.items() if state is not None}


def set_layer_states(net: Net, states: LayerStates) -> None:
    for key, instance in _keyed_instances(net).items():
        if key in states:
            with located(instance.place):
                try:
                    instance.layer.set_state(states[key])
                except _MALFORMED as error:
                    raise CaffeError(DAMAGED) from error
