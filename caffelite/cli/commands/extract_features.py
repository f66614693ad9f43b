"""Run a net on its own data, and write the values of named blobs to databases, one Datum for each sample.

Example:
  caffelite extract_features net.caffemodel val.prototxt fc7,fc8 fc7_lmdb,fc8_lmdb 10 lmdb
"""

from __future__ import annotations

import argparse

from caffelite.cli.flags import add_force
from caffelite.cli.net_flags import add_net_flags, comma_list, net_options, note_device
from caffelite.support.log import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS")
    parser.add_argument("model", metavar="NET", help="a prototxt with a data layer")
    parser.add_argument("blobs", metavar="BLOBS", type=comma_list, help="names, separated by commas")
    parser.add_argument("databases", metavar="DATABASES", type=comma_list, help="one for each blob")
    parser.add_argument("batches", metavar="BATCHES", type=int)
    parser.add_argument("backend", nargs="?", choices=["lmdb", "leveldb"], default="lmdb")
    parser.add_argument("mode", metavar="CPU|GPU", nargs="?", help="accepted; nets run on the CPU")
    parser.add_argument("device", metavar="DEVICE_ID", nargs="?", help="accepted too")
    add_force(parser)
    add_net_flags(parser)


def run(args: argparse.Namespace) -> None:
    from caffelite.methods.features import extract_features
    from caffelite.net import Net
    from caffelite.proto.caffe_pb2 import TEST

    args.gpu = args.gpu or args.mode == "GPU"
    note_device(args)
    net = Net(args.model, TEST, weights=args.weights, **net_options(args))
    extract_features(net, args.blobs, args.databases, args.batches, args.backend, args.force)
    log.info("Successfully extracted the features!")
