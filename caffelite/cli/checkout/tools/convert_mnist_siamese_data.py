"""Pack random pairs of images in MNIST's format into a LevelDB, as two channels. Pairs of one class get the label 1."""

from __future__ import annotations

import argparse

import numpy as np

from caffelite.cli.checkout.tools.convert_mnist_data import add_files
from caffelite.data.datasets import read_idx_pair, write_split
from caffelite.support.seeds import new_seed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)


def run(args: argparse.Namespace) -> None:
    images, labels = read_idx_pair(args.images, args.labels)
    pairs = np.random.default_rng(new_seed()).integers(len(images), size=(len(images), 2))
    are_alike = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    write_split(args.database, (images[pairs, 0], are_alike.view(np.uint8)), "leveldb", args.force)
