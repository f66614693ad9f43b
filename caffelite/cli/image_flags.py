"""The flags that say how image files become a net's input."""

from __future__ import annotations

import argparse
from typing import Any


def _mean(text: str) -> list[float] | str:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        return text


def _size(text: str) -> int | tuple[int, int]:
    sizes = text.split(",")
    if len(sizes) > 2 or not all(size.strip().isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f'give the shorter side, or HEIGHT,WIDTH, not "{text}"')
    return int(sizes[0]) if len(sizes) == 1 else (int(sizes[0]), int(sizes[1]))


def _scale(text: str) -> float | list[float]:
    try:
        values = [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f'give a number, or one for each channel, not "{text}"') from None
    return values[0] if len(values) == 1 else values


def add_image_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "images",
        "Pixels from 0 to 255 become (pixel - mean) * scale. A model that remembers its preprocessing needs none of "
        "these flags, and each one replaces only its own setting.",
    )
    group.add_argument("--mean", type=_mean, help="values such as 104,117,123, or a .binaryproto or .npy")
    group.add_argument("--scale", type=_scale, help="such as 0.00390625, or one for each channel (default: 1)")
    group.add_argument("--rgb", action="store_true", default=None, help="the net takes RGB, not Caffe's usual BGR")
    group.add_argument("--bgr", dest="rgb", action="store_false", default=None, help="the net takes BGR")
    group.add_argument(
        "--resize",
        type=_size,
        metavar="SIZE",
        help="resize the shorter side to SIZE, or both to HEIGHT,WIDTH, then crop the centre (default: 0, to stretch)",
    )
    group.add_argument(
        "--interpolation",
        choices=["opencv", "bilinear", "bicubic"],
        help="Caffe's resizing, or Pillow's antialiased ones, as in PyTorch (default: opencv)",
    )


def image_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `Preprocessing.overridden`, with None for each flag that was not given."""
    return {name: getattr(args, name) for name in ("mean", "scale", "rgb", "resize", "interpolation")}
