"""Draw the loss, accuracy and learning rate of training logs, caffelite's or Caffe's. Needs the "plot" extra.

Several logs share one picture, a colour each. The test loss is the weighted sum of the net's losses.

Example:
  caffelite plot baseline.log dropout.log --output curves.png
"""

from __future__ import annotations

import argparse

from caffelite.cli.flags import add_force
from caffelite.formats.atomic import refuse_existing
from caffelite.reports.plots import plot_logs
from caffelite.support.escaping import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", metavar="LOG", help="what a training run wrote to stderr")
    parser.add_argument("--output", "-o", help="a .png, .svg, .pdf or .jpg (default: the first log's name, in .png)")
    parser.add_argument("--title", help="the picture's heading")
    add_force(parser)


def run(args: argparse.Namespace) -> None:
    output = args.output or f"{args.logs[0].removesuffix('.log')}.png"
    refuse_existing(output, args.force)
    plot_logs(args.logs, output, args.title)
    print(printable(f"Wrote {output}"))
