"""The package's logger, which writes glog's line format to stderr so that Caffe's log parsers read it."""

from __future__ import annotations

import logging
import os
import sys
import time

LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


class GlogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        microseconds = int(record.created % 1 * 1e6)
        source = f"{record.filename}:{record.lineno}"
        return f"{record.levelname[0]}{stamp}.{microseconds:06d} {record.process:5d} {source}] {record.getMessage()}"


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def set_level(glog_level: int) -> None:
    """Show messages from this level up: 0 information, 1 warnings, 2 errors, 3 nothing."""
    stderr_handler.setLevel(LEVELS[max(0, min(glog_level, 3))])


stderr_handler = _StderrHandler()
stderr_handler.setFormatter(GlogFormatter())
log = logging.getLogger("caffelite")
log.addHandler(stderr_handler)
log.setLevel(logging.INFO)
log.propagate = False
set_level(int(os.environ.get("GLOG_minloglevel") or 0))  # noqa: SIM112
