"""Builds the training net and the test nets that a solver names."""

from __future__ import annotations

import os

from caffelite.errors import CaffeError, located, require
from caffelite.formats.prototxt import NetFile, net_from_message, read_net, with_fork
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TEST, TRAIN, NetParameter, NetState, SolverParameter
from caffelite.solvers.settings import Settings
from caffelite.support.log import log

TRAIN_FIELDS = ("net", "net_param", "train_net", "train_net_param")

Definition = tuple[str, str | NetParameter]  # a field's name and its value


def _train_definition(message: SolverParameter) -> Definition:
    given = [(field.name, value) for field, value in message.ListFields() if field.name in TRAIN_FIELDS]
    found = " and ".join(name for name, _ in given) or "none"
    require(len(given) == 1, f"give exactly one of {', '.join(TRAIN_FIELDS)}; it has {found}")
    return given[0]


def _test_definitions(message: SolverParameter, train: Definition) -> list[Definition]:
    """Each `test_iter` beyond the nets that are named for testing makes a test net of `net` or `net_param`."""
    definitions: list[Definition] = [("test_net_param", net) for net in message.test_net_param]
    definitions += [("test_net", path) for path in message.test_net]
    count = len(message.test_iter)
    if train[0] in ("net", "net_param"):
        definitions += [train] * (count - len(definitions))
    nets = f"for {len(definitions)} test nets; give it once for each"
    require(count == len(definitions), f"test_iter is given {count} times {nets}")
    require(len(message.test_state) in (0, count), f"test_state is given {len(message.test_state)} times {nets}")
    require(min(message.test_iter, default=0) >= 0, "test_iter is negative; it counts the batches of one test")
    require(not count or message.test_interval, "test_interval is missing; a solver with test_iter needs it above 0")
    return definitions


def _read(settings: Settings, field: str, value: str | NetParameter) -> NetFile:
    if not isinstance(value, str):
        return with_fork(net_from_message(value, f"{settings.source}: {field}"), settings.message.fork)
    if not os.path.exists(value):
        raise CaffeError(
            f'{settings.source}: {field} is "{value}", which does not exist. '
            f"Paths in a solver start from the working folder, {os.getcwd()}."
        )
    return with_fork(read_net(value), settings.message.fork)


def _build(file: NetFile, phase: int, asked: NetState, observable: bool) -> Net:
    state = NetState(phase=phase)  # type: ignore[arg-type]
    state.MergeFrom(file.message.state)
    state.MergeFrom(asked)
    return Net(file, phase=state.phase, level=state.level, stages=list(asked.stage), observable=observable)


def _origin(field: str, value: str | NetParameter) -> str:
    return f"{field} file: {value}" if isinstance(value, str) else field


def build_nets(settings: Settings, observable: bool) -> tuple[Net, list[Net]]:
    """The test nets share the training net's weights, and all have those of the solver's `weights` files."""
    message = settings.message
    with located(settings.source):
        train = _train_definition(message)
        tests = _test_definitions(message, train)
    log.info("Creating training net from %s", _origin(*train))
    train_file = _read(settings, *train)
    net, test_nets = _build(train_file, TRAIN, message.train_state, observable), []
    weights = [path.strip() for paths in message.weights for path in paths.split(",") if path.strip()]
    if weights:
        log.info("Finetuning from %s", ", ".join(weights))
        net.copy_from(*weights)
    for index, test in enumerate(tests):
        log.info("Creating test net (#%d) specified by %s", index, _origin(*test))
        state = message.test_state[index] if message.test_state else NetState()
        test_net = _build(train_file if test is train else _read(settings, *test), TEST, state, observable)
        test_net.share_with(net)
        if weights and test_net.params.keys() - net.params.keys():
            test_net.copy_from(*weights)
        test_nets.append(test_net)
    return net, test_nets
