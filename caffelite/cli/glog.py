"""What glog's `--minloglevel` and `--log_dir` do."""

from __future__ import annotations

import argparse
import logging
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from caffelite.support.launch import launch
from caffelite.support.log import GlogFormatter, log, set_level, stderr_handler


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Add every log line to this file too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(GlogFormatter())
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


def _link_as_newest(path: Path) -> None:
    """Scripts find the latest run's log through glog's `caffe.INFO` link."""
    link = path.with_name("caffe.INFO")
    with suppress(OSError):  # as for a file of that name, or a file system without links
        if link.is_symlink():
            link.unlink()
        if os.name != "nt":
            link.symlink_to(path.name)
            return
        # A symbolic link would take a privilege. A hard one outlives its log, whose text then keeps another name.
        if link.is_file() and link.stat().st_nlink > 1:
            link.unlink()
        elif link.is_file():
            link.rename(f"{path}.earlier")
        link.hardlink_to(path)


@contextmanager
def logging_as_asked(args: argparse.Namespace) -> Iterator[None]:
    with ExitStack() as stack:
        if args.minloglevel is not None:
            stack.callback(stderr_handler.setLevel, stderr_handler.level)
            set_level(args.minloglevel)
        folder = os.environ.get("GLOG_log_dir") if args.log_dir is None else args.log_dir  # noqa: SIM112
        if folder and launch().rank == 0:
            path = Path(folder, f"caffe.log.INFO.{time.strftime('%Y%m%d-%H%M%S')}.{os.getpid()}")
            try:
                stack.enter_context(logging_to(path))
            except OSError as error:
                if args.log_dir:
                    raise
                log.warning(
                    "No log file is kept, since GLOG_log_dir, %s, cannot be written: %s", folder, error.strerror
                )
            else:
                _link_as_newest(path)
        yield


def warnings_only(args: argparse.Namespace) -> AbstractContextManager[None]:
    """For a command whose result is on stdout: hide information, unless `--minloglevel` asks for it."""
    is_default = args.minloglevel is None and stderr_handler.level < logging.WARNING
    return logging_as_asked(argparse.Namespace(minloglevel=1 if is_default else None, log_dir=""))
