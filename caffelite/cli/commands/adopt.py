"""Stand in for make in a checkout of Caffe or a fork, so that its scripts run on caffelite.

Adds the programs under build/, and lets "import caffe" work through the checkout's python/ folder.
It changes no file that git tracks. DIR may also be a project that keeps Caffe in a subfolder.

Example:
  caffelite adopt caffe && cd caffe && examples/mnist/train_lenet.sh
"""

from __future__ import annotations

import argparse
import importlib
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from caffelite.cli.checkout.build import Build
from caffelite.cli.checkout.changes import EXTENSIBLE, REPLACEABLE, changed_names
from caffelite.cli.checkout.survey import find_checkouts
from caffelite.formats.forks import fork_name
from caffelite.support.escaping import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="default: the working folder")
    parser.add_argument("--fork", help="whose meaning of ambiguous layers holds (default: what the sources show)")
    parser.add_argument(
        "--build_dir", action="append", default=[], metavar="NAME", help="one more build folder, such as cmake_build"
    )
    parser.add_argument("--force", action="store_true", help="set a real build's programs aside")
    parser.add_argument("--undo", action="store_true", help="remove what was written, and restore what was set aside")


def run(args: argparse.Namespace) -> None:
    builds = [
        Build(checkout, fork_name(args.fork) if args.fork else checkout.fork(), args.build_dir)
        for checkout in find_checkouts(Path(args.folder))
    ]
    for build in () if args.undo else builds:
        build.check(args.force)
    for build in builds:
        if args.undo:
            lines = ["Removed {} files from {root}, and restored {}.".format(*build.remove(), root=build.root)]
        else:
            lines = list(_report(build, build.write()))
        lines += [f"Left {_short(build, path)} alone: {reason}." for path, reason in build.left.items()]
        print(*map(printable, lines), sep="\n")


def _short(build: Build, path: Path) -> str:
    return path.relative_to(build.root).as_posix() if path.is_relative_to(build.root) else str(path)


def _report(build: Build, set_aside: list[Path]) -> Iterator[str]:
    short = partial(_short, build)
    yield f"Adopted {build.root}"
    yield f"Wrote these programs into {' and '.join(f'{short(each)}/' for each in build.folders)}, also as NAME.bin:"
    for folder, programs in itertools.groupby(build.programs, lambda program: program.parent):
        yield f"  {folder.as_posix()}/: {' '.join(program.name for program in programs)}"
    if build.entry:
        yield f"Wrote these modules, for scripts that have {build.package.parent} on their path or in PYTHONPATH:"
        yield from (f"  {short(path)}" for path in build.files if path.suffix == ".py")
    for name in REPLACEABLE + EXTENSIBLE:
        path = build.package / f"{name}.py"
        if path.is_file() and (changed := changed_names(path, importlib.import_module(f"caffelite.{name}"))):
            yield f"The checkout's own {', '.join(changed)} in {short(path)} will be used."
    if build.fork:
        yield f'Ambiguous layers get the meaning that the fork "{build.fork}" gives them.'
    yield from (f"Set aside {short(path)}" for path in set_aside)
    if build.unknown:
        yield f"caffelite has nothing in place of {', '.join(f'{each.as_posix()}.cpp' for each in build.unknown)}."
