"""Download a net that was trained on ImageNet, and write it as Caffe's files. Needs the "pretrained" extra.

The net remembers its preprocessing and its class names, so predict, finetune and visualize need no flags for them.

Example:
  caffelite pretrained resnet18 net
  caffelite predict --model net/deploy.prototxt --weights net/weights.caffemodel cat.jpg
"""

from __future__ import annotations

import argparse

from caffelite.cli.flags import add_force
from caffelite.cli.glog import warnings_only
from caffelite.support.escaping import printable
from caffelite.support.quoting import command_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NET", help="resnet18 or resnet50")
    parser.add_argument("output", metavar="DIR", help="the folder to write to")
    parser.add_argument(
        "--source", metavar="DIR", help="download nothing, and read this folder's model.safetensors and config.json"
    )
    add_force(parser)


def run(args: argparse.Namespace) -> None:
    from caffelite.methods.pretrained.conversion import pretrained

    with warnings_only(args):
        result = pretrained(args.name, args.output, source=args.source, force=args.force)
    lines = result.record.credit.splitlines()
    if result.record.labels is None:
        lines.append(f"{args.source} has no class names, in config.json or labels.txt, so the classes are numbered.")
    command = command_line(["caffelite", "predict", "--model", str(result.model), "--weights", str(result.weights)])
    print(*map(printable, [*lines, "To use the net:", f"  {command} IMAGE..."]), sep="\n")
