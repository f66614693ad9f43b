"""Run an SSD net on listed images. For each object, print the file, the label, the score and the box in pixels."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import numpy as np

from caffelite.cli.checkout.tools.deployed import DeployedNet, channel_means
from caffelite.cli.glog import warnings_only
from caffelite.data.lists import filled_lines, unquoted
from caffelite.errors import require
from caffelite.formats.atomic import atomic_path


def numbers(text: str) -> list[float]:
    return [float(word) for word in text.split(",") if word]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the deploy prototxt")
    parser.add_argument("weights")
    parser.add_argument("list_file", help="an image's path on each line")
    parser.add_argument("--mean_file", metavar="FILE", help="a .binaryproto, in place of --mean_value")
    parser.add_argument("--mean_value", type=numbers, metavar="B,G,R", help="default 104,117,123")
    parser.add_argument("--file_type", choices=["image"], default="image", help="videos are not read")
    parser.add_argument("--out_file", metavar="FILE", help="write here instead of printing")
    parser.add_argument("--confidence_threshold", type=float, default=0.01, metavar="SCORE", help="default 0.01")


def _detections(args: argparse.Namespace) -> Iterator[str]:
    require(not (args.mean_file and args.mean_value), "give --mean_file or --mean_value, not both")
    means = channel_means(args.mean_file) if args.mean_file else np.array(args.mean_value or [104, 117, 123])
    net = DeployedNet(args.model, args.weights, means)
    require(net.output.shape[-1:] == (7,), f"{args.model}: the output must be a DetectionOutput layer's")
    for _, line in filled_lines(args.list_file):
        output, (height, width) = net.answer(path := unquoted(line))
        rows = output.reshape(-1, 7)
        rows = rows[(rows[:, 0] != -1) & (rows[:, 2] >= args.confidence_threshold)]
        boxes = (rows[:, 3:] * np.array([width, height] * 2, np.float32)).astype(int)
        for (label, score), box in zip(rows[:, 1:3].tolist(), boxes.tolist()):
            yield f"{path} {label:.0f} {score:g} {' '.join(map(str, box))}"


def run(args: argparse.Namespace) -> None:
    with warnings_only(args):
        if args.out_file:
            with atomic_path(args.out_file) as path, path.open("w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in _detections(args))
        else:
            for line in _detections(args):
                print(line)
