"""Writing so that a crash or a full disk never leaves half a file under its final name."""

from __future__ import annotations

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from caffelite.errors import CaffeError
from caffelite.formats.text import PathLike

OUT_OF_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
IN_USE = (5, 32)  # Windows' "access denied" and "sharing violation", which an open file gives to a rename
PATIENCE_SECONDS = (0.01, 0.03, 0.1, 0.3, 0.6, 1)


def refuse_existing(path: PathLike, force: bool) -> None:
    if os.path.lexists(path) and not force:
        raise CaffeError(f"{path} exists already; choose another name, or pass --force to replace it")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """An unused path beside `path`, at which the caller makes a file or a folder that then takes `path`'s place."""
    if os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):
        yield Path(path)  # a pipe or a device is written to, never replaced
        return
    target = Path(os.path.realpath(path))
    if target.is_dir() and Path.cwd().is_relative_to(target):
        raise CaffeError(f'cannot write "{path}": it would replace the working folder; choose a new name')
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CaffeError(f"cannot make the folder {target.parent}: {error.strerror}") from error
    temporary = _unused_sibling(target, "partial")
    try:
        if os.name == "nt" and target.is_dir():
            for file in filter(Path.is_file, target.iterdir()):
                move(file, file)  # fails now, before the work, if the old folder is in use
        yield temporary
        _publish(temporary, target)
    except OSError as error:
        if _is_in_use(error) and error.filename2:
            raise CaffeError(
                f"cannot write {path}: it is read-only, or open in a net or another program. "
                "Close it, or choose another name."
            ) from error
        # The caller may also be reading files, and their errors are not about this one.
        if error.errno in OUT_OF_ROOM or temporary.name in str(error):
            raise CaffeError(f"cannot write {path}: {os.strerror(error.errno) if error.errno else error}") from error
        raise
    finally:
        _remove(temporary)


def move(source: Path, target: Path) -> Path:
    """Rename, over any file at `target`. On Windows that waits for scanners, which open each new file for a moment."""
    for seconds in PATIENCE_SECONDS:
        try:
            return source.replace(target)
        except OSError as error:
            if not _is_in_use(error):
                raise
        time.sleep(seconds)
    return source.replace(target)


def _is_in_use(error: OSError) -> bool:
    return getattr(error, "winerror", None) in IN_USE


def _unused_sibling(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name[:48]}.{os.urandom(4).hex()}.{suffix}")


def _publish(temporary: Path, target: Path) -> None:
    for entry in (*temporary.rglob("*"), temporary):
        _sync(entry)
    if temporary.is_dir() and target.exists():
        # No system call replaces a folder that has files in it.
        old = move(target, _unused_sibling(target, "old"))
        try:
            move(temporary, target)
        except BaseException:
            move(old, target)
            raise
        _remove(old)
    elif target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(temporary))
    else:
        if target.is_file() and os.name != "nt":  # where the only mode is read-only, which forbids replacing
            with suppress(OSError):  # some file systems have no permissions
                shutil.copymode(target, temporary)
        move(temporary, target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    if path.is_file():
        with open(path, "rb+") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
