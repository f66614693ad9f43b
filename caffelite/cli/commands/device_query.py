"""Describe the processor that nets run on: its model, vector width and threads, and what bf16 does on it.

Example:
  caffelite device_query
"""

from __future__ import annotations

import argparse

from caffelite.backends.cpu.target import describe, describe_bf16
from caffelite.support.runtime import set_mode_gpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", help="accepted for Caffe's scripts; nets run on the CPU")


def run(args: argparse.Namespace) -> None:
    if args.gpu:
        set_mode_gpu()
    print(describe())
    print(describe_bf16())
