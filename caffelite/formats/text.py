"""Opening the user's files, and decoding text: UTF-8, or the UTF-16 that a byte-order mark announces."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import webencodings

from caffelite.errors import CaffeError, suggestion

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 32 * 2**20
MAX_LINE_LENGTH = 2**20
CHUNK_BYTES = 2**16
MAX_NEIGHBOURS = 1000  # a larger folder is not searched for a similar name


@contextmanager
def open_input(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file for reading bytes. Whatever the system refuses becomes a CaffeError."""
    if "\0" in os.fspath(path):
        raise CaffeError(f"{os.fspath(path)!r} is not a valid file name")
    if os.path.isdir(path):
        raise CaffeError(f"{path} is a folder; give the path of a file")
    try:
        with open(path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise CaffeError(_not_found(os.fspath(path))) from None
    except OSError as error:
        raise CaffeError(f"cannot read {path}: {error.strerror or error}") from error


def _not_found(path: str) -> str:
    if not path:
        return "the file name is empty"
    folder, name = os.path.split(os.path.abspath(path))
    try:
        neighbours = os.listdir(folder)
    except OSError:
        neighbours = []
    start = "" if os.path.isabs(path) else f" (relative paths start from {os.getcwd()})"
    nearest = suggestion(name, neighbours) if len(neighbours) <= MAX_NEIGHBOURS else ""
    return f"{path} does not exist{start}.{nearest}"


def decode(data: bytes) -> str:
    """Bytes that are not valid become U+FFFD, so a comment in another encoding does no harm."""
    return webencodings.decode(data, "utf-8")[0]


def decode_path(name: str | bytes) -> str:
    """A path that a file records. Caffe on Windows wrote those in the system's code page."""
    try:
        return os.fsdecode(name)
    except UnicodeDecodeError as error:  # which only Windows raises
        return error.object.decode("mbcs", "replace")


def read_limited(file: BinaryIO, path: PathLike, already: int = 0) -> bytes:
    """The rest of a text file of which some bytes may have been read already."""
    data = file.read(MAX_TEXT_BYTES - already + 1)
    if already + len(data) > MAX_TEXT_BYTES:
        raise CaffeError(f"{path} is too large; such a text file holds at most {MAX_TEXT_BYTES >> 20} MiB")
    return data


def read_text(path: PathLike) -> str:
    with open_input(path) as file:
        return decode(read_limited(file, path))


def iter_lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """Each line's number, from 1, and its text without the line end. Memory does not grow with the file."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, unfinished = 1, ""
    with open_input(path) as file:
        for chunk in webencodings.iter_decode(iter(lambda: file.read(CHUNK_BYTES), b""), "utf-8")[0]:
            *lines, unfinished = (unfinished + newlines.decode(chunk)).split("\n")
            yield from enumerate(lines, number)
            number += len(lines)
            if len(unfinished) > MAX_LINE_LENGTH:
                raise CaffeError(f"{path}:{number}: the line has over {MAX_LINE_LENGTH:,} characters; is this text?")
    if last := unfinished + newlines.decode("", final=True):
        yield number, last.removesuffix("\n")
