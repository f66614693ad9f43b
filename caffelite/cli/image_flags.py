"""The flags that say how image files become a net's input."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caffelite.preprocessing import Preprocessing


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


def add_image_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("images", "Pixels from 0 to 255 become (pixel - mean) * scale.")
    group.add_argument("--mean", type=_mean, default=0.0, help="values such as 104,117,123, or a .binaryproto or .npy")
    group.add_argument("--scale", type=float, default=1.0, help="such as 0.00390625 (default: 1)")
    group.add_argument("--rgb", action="store_true", help="the net takes RGB, not Caffe's usual BGR")
    group.add_argument(
        "--resize",
        type=_size,
        metavar="SIZE",
        help="resize the shorter side to SIZE, or both to HEIGHT,WIDTH, then crop the centre (default: stretch to fit)",
    )


def preprocessing_from(args: argparse.Namespace) -> Preprocessing:
    from caffelite.preprocessing import Preprocessing

    return Preprocessing(args.mean, args.scale, args.rgb, args.resize)
