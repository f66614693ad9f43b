"""Makes the program's stdout and stderr take any text, and report a closed pipe alike on every system."""

from __future__ import annotations

import errno
import io
import os
import sys
from typing import Any


class _WindowsOutput(io.FileIO):
    """Windows calls a write to a closed pipe an invalid argument, which elsewhere in a command is a real error."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno == errno.EINVAL:
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise


def prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # as in a program without a console
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
        elif stream is getattr(sys, f"__{name}__"):
            setattr(sys, name, _prepared(stream))


def _prepared(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    stream.reconfigure(errors="backslashreplace")
    if os.name != "nt" or stream.isatty():
        return stream
    # Python would write files and pipes in the system's code page, which lacks most scripts.
    return io.TextIOWrapper(
        io.BufferedWriter(_WindowsOutput(stream.fileno(), "w", closefd=False)),
        stream.encoding if os.environ.get("PYTHONIOENCODING") else "utf-8",
        stream.errors,
        line_buffering=stream.line_buffering or stream.write_through,
    )


def discard_output() -> None:
    """Python flushes both streams again as it exits, and would report the same closed pipe."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
