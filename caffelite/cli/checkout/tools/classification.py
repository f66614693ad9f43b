"""Print the five likeliest classes of an image."""

from __future__ import annotations

import argparse

import numpy as np

from caffelite.cli.checkout.tools.deployed import DeployedNet, channel_means
from caffelite.cli.glog import warnings_only
from caffelite.data.lists import filled_lines
from caffelite.errors import require
from caffelite.support.escaping import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the deploy prototxt")
    parser.add_argument("weights")
    parser.add_argument("mean", help="a .binaryproto, of which each channel's mean is subtracted")
    parser.add_argument("labels", help="a class's name on each line")
    parser.add_argument("image")


def run(args: argparse.Namespace) -> None:
    names = [name for _, name in filled_lines(args.labels)]
    with warnings_only(args):
        output, _ = DeployedNet(args.model, args.weights, channel_means(args.mean)).answer(args.image)
    scores = output.ravel()
    require(len(names) == len(scores), f"{args.labels} names {len(names)} classes, but the net has {len(scores)}")
    print(printable(f"---------- Prediction for {args.image} ----------"))
    for index in np.argsort(-scores, kind="stable")[:5]:
        print(printable(f'{scores[index]:.4f} - "{names[index]}"'))
