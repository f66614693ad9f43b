"""The package's logger, which writes glog's line format to stderr so that Caffe's log parsers read it."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from caffelite.support.escaping import printable
from caffelite.support.notebook import notebook_shell

LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)

_is_quiet = ContextVar("is_quiet", default=False)


class GlogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%m%d %H:%M:%S", time.localtime(record.created))
        microseconds = int(record.created % 1 * 1e6)
        source = f"{record.filename}:{record.lineno}"
        return f"{record.levelname[0]}{stamp}.{microseconds:06d} {record.process:5d} {source}] {record.getMessage()}"


def _is_routine(record: logging.LogRecord) -> bool:
    """Whether it is information from building or training a net, other than what `debug_info` asks for."""
    is_ours = Path(record.pathname).parts[-3:-1] in [("caffelite", part) for part in ("graph", "execution", "solvers")]
    return record.levelno <= logging.INFO and is_ours and record.module != "diagnosis"


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line, since notebooks and progress bars replace it."""

    is_brief = True  # until a level is chosen, a notebook is spared the routine lines

    def emit(self, record: logging.LogRecord) -> None:
        if not (self.is_brief and _is_routine(record) and notebook_shell()):
            with suppress(OSError):  # Ctrl-C also ends a `tee` that reads the log, and the snapshot is still to come
                print(self.format(record), file=sys.stderr, flush=True)


def _make_printable(record: logging.LogRecord) -> bool:
    if (safe := printable(message := record.getMessage())) != message:
        record.msg, record.args = safe, ()
    return True


@contextmanager
def quiet() -> Iterator[None]:
    """Hide information, though not warnings, while this thread is in the block."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def _glog_level(text: str) -> int:
    """A level's number or name. Anything else counts as 0, as in glog."""
    try:
        return int(text)
    except ValueError:
        return {"WARNING": 1, "ERROR": 2, "FATAL": 3}.get(text.strip().upper(), 0)


def set_level(glog_level: int) -> None:
    """Show messages from this level up: 0 information, 1 warnings, 2 errors, 3 nothing."""
    stderr_handler.is_brief = False
    stderr_handler.setLevel(LEVELS[max(0, min(glog_level, 3))])


stderr_handler = _StderrHandler()
stderr_handler.setFormatter(GlogFormatter())
log = logging.getLogger("caffelite")
log.addHandler(stderr_handler)
log.addFilter(lambda record: record.levelno >= logging.WARNING or not _is_quiet.get())
log.addFilter(_make_printable)
log.setLevel(logging.INFO)
log.propagate = False
stderr_handler.setLevel(logging.INFO)
if _chosen := os.environ.get("GLOG_minloglevel"):  # noqa: SIM112
    set_level(_glog_level(_chosen))
