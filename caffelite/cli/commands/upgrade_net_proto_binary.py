"""Rewrite a caffemodel of any age in today's format, with the same weights.

Old files load as they are, so this is for other tools.

Example:
  caffelite upgrade_net_proto_binary old.caffemodel new.caffemodel
"""

from __future__ import annotations

import argparse

from google.protobuf.message import DecodeError

from caffelite.cli.flags import add_force
from caffelite.errors import CaffeError
from caffelite.formats.atomic import refuse_existing
from caffelite.formats.kinds import Kind
from caffelite.formats.prototxt import net_from_message
from caffelite.formats.wire import read_slim, write_pieces
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.support.log import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help="the caffemodel")
    parser.add_argument("output", help="the file to write")
    add_force(parser)


def run(args: argparse.Namespace) -> None:
    refuse_existing(args.output, args.force)
    # The slim message tells a wrong file from a damaged one, and keeps the fields that it does not know.
    wire = read_slim(args.input, "NetParameter", Kind.WEIGHTS, evidence=("layer", "layers")).SerializeToString()
    try:
        net = NetParameter.FromString(wire)
    except DecodeError:
        raise CaffeError(f"{args.input} has layer settings of a fork of Caffe; load it as it is") from None
    write_pieces(args.output, [net_from_message(net, args.input).message.SerializeToString()])
    log.info("Wrote the upgraded net to %s", args.output)
