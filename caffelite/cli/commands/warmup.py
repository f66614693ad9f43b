"""Compile kernels ahead of time, for container images. The cache is for this processor model.

With no flags it covers the common layer chains. --model and --solver add exactly what those files need, by running one
pass; nothing is saved.

Example:
  CAFFELITE_CACHE=/opt/kernels caffelite warmup --model deploy.prototxt
"""

from __future__ import annotations

import argparse

from caffelite.backends.cpu.compiler.jit import finish_compiling
from caffelite.backends.cpu.compiler.store import cache_folder
from caffelite.cli.net_flags import add_fork_flag, add_precision_flag
from caffelite.errors import require
from caffelite.formats.prototxt import read_solver
from caffelite.methods.warmup import SIZES, warm_common_kernels, warm_model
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
    add_fork_flag(parser)
    add_precision_flag(parser)


def run(args: argparse.Namespace) -> None:
    set_level(1)
    for model in args.model:
        warm_model(Net(model, TEST, fork=args.fork, precision=args.precision))
    for path in args.solver:
        settings = read_solver(path)
        settings.snapshot, settings.test_initialization = 0, True
        settings.test_iter[:] = [1] * len(settings.test_iter)
        for observable in (False, True):
            get_solver(settings, observable=observable, fork=args.fork, precision=args.precision).step(1)
    if not (args.model or args.solver):
        for _ in track(warm_common_kernels(args.precision), "Compiling", total=4 * len(SIZES)):
            pass
    finish_compiling()
    folder = cache_folder()
    require(folder.is_dir(), f"cannot write to {folder.parent}; set CAFFELITE_CACHE to a folder that is writable")
    print(printable(f"{len(list(folder.iterdir()))} kernels are ready in {folder}"))
