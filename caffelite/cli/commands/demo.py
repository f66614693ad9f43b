"""Write a small example into a folder, and train it. It needs no download.

The net has three InnerProduct layers with dropout, and learns from a sample of Fashion-MNIST. All its files are plain
Caffe files, to read and to change.

Example:
  caffelite demo
"""

from __future__ import annotations

import argparse
from pathlib import Path

from caffelite.cli import parser_for
from caffelite.cli.commands.train import train
from caffelite.cli.flags import add_force
from caffelite.cli.terminal import say
from caffelite.support.escaping import printable
from caffelite.support.quoting import command_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default="caffelite-demo", help="where to write (default: caffelite-demo)")
    add_force(parser)


def run(args: argparse.Namespace) -> None:
    from caffelite.demo import write_demo
    from caffelite.solvers.snapshots import WEIGHTS

    folder = Path(args.folder)
    solver_file = write_demo(folder, args.force)
    command = ["train", "--solver", str(solver_file)]
    say(f"Wrote the example to {folder}. Running: caffelite {command_line(command)}")
    solver = train(parser_for("train").parse(command[1:]))
    if solver.iter < solver.param.max_iter:
        print(printable(f"To go on: caffelite {command_line(command)} --snapshot latest"))
        return
    data_layer = solver.net.layers[0].message
    flags = {
        "--model": folder / "deploy.prototxt",
        "--weights": folder / Path(solver.snapshots.path(solver.iter, WEIGHTS)).name,
        "--labels": folder / "labels.txt",
        "--scale": data_layer.transform_param.scale,
    }
    words = [*(word for flag in flags.items() for word in flag), folder / "samples" / "sneaker.png"]
    print(f"accuracy = {solver.test_scores[0]['accuracy'][0]:g}")
    print(printable(f"Try next: caffelite predict {command_line(words)}"))
