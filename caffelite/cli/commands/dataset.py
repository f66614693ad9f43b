"""Download a standard data set, and write its databases, its mean image and its class names.

Example:
  caffelite dataset fashion-mnist data/mnist
"""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=["mnist", "fashion-mnist", "cifar10"])
    parser.add_argument("folder", metavar="DIR", help="where to write")
    parser.add_argument("--from", dest="archives", metavar="DIR", help="read the original archives in this folder")
    parser.add_argument("--mirror", metavar="URL", help="download the archives from under this address")
    parser.add_argument("--backend", choices=["lmdb", "leveldb"], default="lmdb")
    parser.add_argument("--force", action="store_true", help="replace what an earlier run wrote")


def run(args: argparse.Namespace) -> None:
    from dataclasses import replace

    from caffelite.data.datasets import DATASETS, build_dataset

    dataset = DATASETS[args.name]
    if args.mirror:
        dataset = replace(dataset, mirrors=(args.mirror,))
    build_dataset(dataset, args.folder, args.archives, args.backend, args.force)
