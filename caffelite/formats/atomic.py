"""Writing so that a crash or a full disk never leaves half a file under its final name."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from caffelite.errors import CaffeError
from caffelite.formats.text import PathLike

OUT_OF_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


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
        yield temporary
        _publish(temporary, target)
    except OSError as error:
        # The caller may also be reading files, and their errors are not about this one.
        if error.errno in OUT_OF_ROOM or temporary.name in str(error):
            raise CaffeError(f"cannot write {path}: {os.strerror(error.errno) if error.errno else error}") from error
        raise
    finally:
        _remove(temporary)


def _unused_sibling(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name[:48]}.{os.urandom(4).hex()}.{suffix}")


def _publish(temporary: Path, target: Path) -> None:
    for entry in (*temporary.rglob("*"), temporary):
        _sync(entry)
    if temporary.is_dir() and target.exists():
        # No system call replaces a folder that has files in it.
        old = target.rename(_unused_sibling(target, "old"))
        try:
            temporary.rename(target)
        except BaseException:
            old.rename(target)
            raise
        _remove(old)
    else:
        if target.is_file():
            with suppress(OSError):  # some file systems have no permissions
                shutil.copymode(target, temporary)
        temporary.replace(target)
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
