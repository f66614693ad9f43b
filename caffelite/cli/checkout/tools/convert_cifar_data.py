"""Pack CIFAR-10's binary batches into the databases cifar10_train_BACKEND and cifar10_test_BACKEND."""

from __future__ import annotations

import argparse
from pathlib import Path

from caffelite.data.datasets import read_cifar10_batches, write_split
from caffelite.data.writer import BACKENDS, refuse_database


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("batches", metavar="INPUT_FOLDER", type=Path)
    parser.add_argument("output", metavar="OUTPUT_FOLDER", type=Path)
    parser.add_argument("backend", choices=BACKENDS, nargs="?", default="leveldb")  # early Caffe had no other
    parser.add_argument("--force", action="store_true", help="replace existing databases")


def run(args: argparse.Namespace) -> None:
    splits = read_cifar10_batches(args.batches)
    databases = {args.output / f"cifar10_{name}_{args.backend}": split for name, split in splits.items()}
    for path in databases:
        refuse_database(path, args.force)
    for path, split in databases.items():
        write_split(path, split, args.backend, args.force, key_digits=5)
