"""Compile kernels ahead of time, for container images. They serve every processor with the same instruction set.

With no flags it covers the common layer chains. --model adds what that net needs at any input size, and --solver what
its training needs. Nothing is saved but the kernels.

Example:
  CAFFELITE_CACHE=/opt/kernels caffelite warmup --model deploy.prototxt
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product

from caffelite.backends.cpu.compiler.jit import finish_compiling
from caffelite.backends.cpu.compiler.store import cache_folder, remove_unused
from caffelite.backends.cpu.schedule.program import rehearsal
from caffelite.backends.cpu.target import TARGET, TARGETS
from caffelite.cli.net_flags import add_fork_flag, add_precision_flag
from caffelite.errors import require
from caffelite.formats.prototxt import read_solver
from caffelite.methods.warmup import warm_common_kernels, warm_model
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TEST
from caffelite.solvers import get_solver
from caffelite.support.escaping import printable
from caffelite.support.log import set_level
from caffelite.support.progress import track


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", action="append", default=[], help="a net to prepare for prediction; may be repeated")
    parser.add_argument(
        "--solver", action="append", default=[], help="a solver to prepare for training; may be repeated"
    )
    parser.add_argument(
        "--target",
        action="append",
        default=[],
        choices=list(TARGETS),
        help="an instruction set to compile for, in place of this processor's; may be repeated",
    )
    add_fork_flag(parser)
    add_precision_flag(parser)


def run(args: argparse.Namespace) -> None:
    set_level(1)
    for name in dict.fromkeys(args.target or [TARGET.name]):
        if name == TARGET.name:
            _compile_here(args)
        else:
            _compile_in_child(args, name)


def _compile_in_child(args: argparse.Namespace, target: str) -> None:
    """A process has one target, from its start."""
    flags = [f"--{name}={path}" for name in ("model", "solver") for path in getattr(args, name)]
    flags += [f"--{name}={value}" for name in ("fork", "precision") if (value := getattr(args, name))]
    command = [sys.executable, "-m", "caffelite", "warmup", *flags]
    status = subprocess.call(command, env=os.environ | {"CAFFELITE_TARGET": target})
    require(status == 0, f"the kernels for {target} were not compiled")


def _compile_here(args: argparse.Namespace) -> None:
    with rehearsal():
        for _ in track(_passes(args), "Compiling", total=None):
            pass
    finish_compiling()
    folder = cache_folder()
    require(folder.is_dir(), f"cannot write to {folder.parent}; set CAFFELITE_CACHE to a folder that is writable")
    with suppress(OSError):
        remove_unused(folder.parent)
    print(printable(f"{len(list(folder.iterdir()))} kernels are ready in {folder}"))


def _passes(args: argparse.Namespace) -> Iterator[None]:
    """Scripts may look at any blob, while the commands and `caffelite.dnn` may not, so their kernels differ."""
    for model, observable in product(args.model, (False, True)):
        yield from warm_model(
            partial(Net, model, TEST, observable=observable, fork=args.fork, precision=args.precision)
        )
    for path, observable in product(args.solver, (False, True)):
        settings = read_solver(path)
        settings.snapshot, settings.test_initialization = 0, True
        settings.test_iter[:] = [1] * len(settings.test_iter)
        get_solver(settings, observable=observable, fork=args.fork, precision=args.precision).step(1)
        yield
    if not (args.model or args.solver):
        yield from warm_common_kernels(args.precision)
