"""Caffe's flags that choose a net's layers and its device."""

from __future__ import annotations

import argparse

from caffelite import runtime


def comma_list(text: str) -> list[str]:
    return [part for part in text.split(",") if part]


def add_net_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stage", type=comma_list, default=[], help="the net's stages, separated by commas")
    parser.add_argument("--level", type=int, help="the net's level")
    parser.add_argument("--gpu", help="accepted; nets run on the CPU")


def note_device(args: argparse.Namespace) -> None:
    if args.gpu:
        runtime.set_mode_gpu()
