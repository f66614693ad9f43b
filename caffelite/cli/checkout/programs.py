"""The programs of Caffe's build, each as one of caffelite's commands or as a module in `tools`."""

from __future__ import annotations

import importlib

from caffelite.cli import main, run_command
from caffelite.cli.flags import Parser, is_flag, with_flag_files
from caffelite.cli.glog import logging_as_asked
from caffelite.errors import require
from caffelite.formats import forks

# The words that go before the user's. Caffe's tools replace a file, though never a database, and scripts rely on that.
_COMMANDS = {
    "caffe": [],
    "compute_image_mean": ["compute_image_mean", "--force"],
    "convert_annoset": ["convert_annoset"],
    "convert_imageset": ["convert_imageset"],
    "device_query": ["device_query"],
    "extract_features": ["extract_features"],
    "upgrade_net_proto_binary": ["upgrade_net_proto_binary", "--force"],
    "upgrade_net_proto_text": ["upgrade_net_proto_text", "--force"],
    "upgrade_solver_proto_text": ["upgrade_solver_proto_text", "--force"],
}
# From before `caffe` had commands: the command, and the flag that each word stands for.
_EARLY_PROGRAMS = {
    "train_net": ("train", "solver snapshot"),
    "finetune_net": ("train", "solver weights"),
    "test_net": ("test", "model weights iterations"),
    "net_speed_benchmark": ("time", "model iterations"),
}
_TOOLS = (
    "classification", "convert_cifar_data", "convert_mnist_data", "convert_mnist_siamese_data", "create_label_map",
    "get_image_size", "ssd_detect",
)  # fmt: skip
PROGRAMS = {*_COMMANDS, *_EARLY_PROGRAMS, *_TOOLS}
NO_FORK = "-"


def start() -> int:
    return main(dispatch=run_program)


def run_program(line: list[str]) -> None:
    """The line has the program's name, the checkout's fork, and then the user's words."""
    program, fork, *words = line
    if fork != NO_FORK:
        forks.assume(fork)
    if program in _COMMANDS:
        run_command([*_COMMANDS[program], *words])
    elif program in _EARLY_PROGRAMS:
        run_command(_as_command(program, words))
    else:
        tool = importlib.import_module(f"{__package__}.tools.{program}")
        parser = Parser(prog=program, description=tool.__doc__)
        tool.add_arguments(parser)
        args = parser.parse(with_flag_files(words))
        with logging_as_asked(args):
            tool.run(args)


def _as_command(program: str, words: list[str]) -> list[str]:
    command, names = _EARLY_PROGRAMS[program]
    values = [word for word in words if not is_flag(word)]
    for device in {"CPU", "GPU"}.intersection(values):  # its number may follow
        del values[values.index(device) :]
    require(0 < len(values) <= len(names.split()), f"usage: {program} {names.upper()}")
    return [command, *(f"--{name}={value}" for name, value in zip(names.split(), values)), *filter(is_flag, words)]
