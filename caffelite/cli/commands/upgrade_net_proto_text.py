"""Rewrite a net prototxt of any age in today's format. Comments are not kept.

Old files load as they are, so this is for editing them and for other tools.

Example:
  caffelite upgrade_net_proto_text old_deploy.prototxt deploy.prototxt
"""

from __future__ import annotations

import argparse

from caffelite.cli.flags import add_force
from caffelite.formats.atomic import refuse_existing
from caffelite.formats.prototxt import read_net, write_prototxt
from caffelite.support.log import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help="the net prototxt")
    parser.add_argument("output", help="the file to write")
    add_force(parser)


def run(args: argparse.Namespace) -> None:
    refuse_existing(args.output, args.force)
    write_prototxt(read_net(args.input).message, args.output)
    log.info("Wrote the upgraded net to %s", args.output)
