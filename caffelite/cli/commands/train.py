"""Train a net as a solver file says, from scratch, from trained weights or from a snapshot.

A terminal shows a progress bar, and the log goes to a file beside the snapshots. A pipe gets Caffe's log lines, on
stderr. Ctrl-C and SIGTERM write a snapshot and stop; resuming gives exactly the weights of an unbroken run.
Under mpiexec or srun, all processes train one net together, and batch_size counts for each.

Example:
  caffelite train --solver solver.prototxt
  caffelite train --solver solver.prototxt --weights pretrained.caffemodel
  caffelite train --solver solver.prototxt --snapshot latest
  caffelite train --solver solver.prototxt --keep_best accuracy --patience 5
  caffelite train --solver solver.prototxt --type AdamW --base_lr 0.001 --lr_policy cosine --warmup_iter 500
  mpiexec -n 8 caffelite train --solver solver.prototxt
"""

from __future__ import annotations

import argparse
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from caffelite.cli.glog import logging_to
from caffelite.cli.net_flags import add_net_flags, comma_list, note_device
from caffelite.cli.terminal import TrainingDisplay, notices_only, say
from caffelite.errors import CaffeError, require
from caffelite.support.launch import launch
from caffelite.support.log import log
from caffelite.support.progress import progress_bar

if TYPE_CHECKING:
    from caffelite.proto.caffe_pb2 import SolverParameter
    from caffelite.solvers import Solver
    from caffelite.solvers.settings import Settings

EFFECTS = ("stop", "snapshot", "none")
SETTINGS: dict[str, tuple[type, str, str]] = {
    "keep_best": (str, "OUTPUT", "keep the snapshot with the best value of this test output, as PREFIX_best.*"),
    "best_is": (str, "END", "highest or lowest; accuracies and losses need none"),
    "best_test_net": (int, "N", "the test net to follow, if several have that output"),
    "patience": (int, "TESTS", "stop after this many tests in a row without improvement"),
    "min_improvement": (float, "GAIN", "what a test must gain to count as one (default: 0)"),
    "type": (str, "RULE", "the update rule, such as SGD or AdamW"),
    "base_lr": (float, "RATE", "the learning rate"),
    "weight_decay": (float, "DECAY", "AdamW's is usually 0.01 to 0.1"),
    "lr_policy": (str, "POLICY", "the schedule, such as cosine"),
    "min_lr": (float, "RATE", "the least rate, at which a cosine ends"),
    "warmup_iter": (int, "N", "iterations over which the rate first climbs to base_lr"),
    "max_iter": (int, "N", "the iteration at which training, and a cosine, ends"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--solver", required=True, help="the solver prototxt")
    parser.add_argument(
        "--weights", type=comma_list, default=[], help="weights to start from, separated by commas; later files win"
    )
    parser.add_argument("--snapshot", help='a .solverstate to resume from, or "latest" for the newest complete one')
    add_net_flags(parser)
    parser.add_argument("--sigint_effect", choices=EFFECTS, default="stop", help="what Ctrl-C does (default: stop)")
    parser.add_argument(
        "--sighup_effect", choices=EFFECTS, default="snapshot", help="what SIGHUP does (default: snapshot)"
    )
    group = parser.add_argument_group("in place of the solver file's settings; give them again to resume")
    for name, (kind, metavar, text) in SETTINGS.items():
        group.add_argument(f"--{name}", type=kind, metavar=metavar, help=text)
    for flag in ("--model", "--phase", "--iterations"):  # Caffe's commands all take one set of flags
        parser.add_argument(flag, help=argparse.SUPPRESS)


def _settings(args: argparse.Namespace) -> Settings:
    from caffelite.solvers.keeping import LATEST
    from caffelite.solvers.rules import RULES
    from caffelite.solvers.settings import load_settings

    resumes = args.snapshot and args.snapshot != LATEST
    require(not (resumes and args.weights), "give --snapshot to resume or --weights to fine-tune, but not both")
    settings = load_settings(args.solver)
    message = settings.message
    settings.flags = {name: value for name in SETTINGS if (value := getattr(args, name, None)) is not None}
    for name, value in settings.flags.items():
        try:
            setattr(message, name, value)
        except ValueError:
            raise CaffeError(f"--{name} cannot be {value}") from None
    if "type" in settings.flags and message.type in RULES and "momentum" not in RULES[message.type].decays:
        message.ClearField("momentum")
    if resumes or args.weights:
        message.weights[:] = args.weights
    if args.fork:
        message.fork = args.fork
    if args.stage:
        message.train_state.stage.extend(args.stage)
    if args.level is not None:
        message.train_state.level = args.level
    return settings


def _stand_in_for_gpus(message: SolverParameter, devices: str | None) -> None:
    """Caffe averages the gradients of a batch on each GPU, and its scripts divide their batch among them."""
    count = len(comma_list(devices or ""))
    if count > 1 and launch().ranks == 1:
        message.iter_size *= count
        if message.clip_gradients >= 0:  # the cap is on the sum over iter_size batches
            message.clip_gradients *= count
        log.warning("Each update takes a batch for each of the %d GPUs, so iter_size is %d.", count, message.iter_size)


def _keep_log(stack: ExitStack, path: Path) -> None:
    try:
        stack.enter_context(logging_to(path))
    except OSError as error:
        log.warning("No log file is kept, since %s cannot be written: %s", path, error.strerror)
    else:
        say(f"Logging to {path}")


def train(args: argparse.Namespace) -> Solver:
    from caffelite.solvers import get_solver

    settings, on_terminal = _settings(args), sys.stderr.isatty() and launch().rank == 0
    effects = {"SIGINT": args.sigint_effect, "SIGHUP": args.sighup_effect, "SIGTERM": "stop", "SIGBREAK": "stop"}
    with notices_only(), ExitStack() as stack:
        if on_terminal:
            _keep_log(stack, Path(f"{settings.snapshot_prefix}.log"))
        note_device(args)
        _stand_in_for_gpus(settings.message, args.gpu)
        solver = get_solver(settings, observable=False, precision=args.precision)
        if args.snapshot:
            solver.restore(args.snapshot)
        if on_terminal:
            TrainingDisplay(solver, stack.enter_context(progress_bar("", solver.param.max_iter, solver.iter)))
        log.info("Starting Optimization")
        solver.solve(signals={each: effects[each.name] for each in signal.Signals if each.name in effects})
    if on_terminal and solver.best:
        say(solver.describe_best())
    return solver


def run(args: argparse.Namespace) -> None:
    from caffelite.solvers.process_group import join_group

    with join_group():
        train(args)
