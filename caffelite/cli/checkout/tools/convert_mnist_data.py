"""Pack images and labels in MNIST's format into a database."""

from __future__ import annotations

import argparse
from pathlib import Path

from caffelite.data.datasets import read_idx_pair, write_split
from caffelite.data.writer import BACKENDS


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGE_FILE", type=Path)
    parser.add_argument("labels", metavar="LABEL_FILE", type=Path)
    parser.add_argument("database", metavar="OUTPUT_DB", help="the folder to create")
    parser.add_argument("--force", action="store_true", help="replace an existing database")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("--backend", choices=BACKENDS, default="lmdb")


def run(args: argparse.Namespace) -> None:
    write_split(args.database, read_idx_pair(args.images, args.labels), args.backend, args.force)
