"""Telling from its first bytes what a file is, so that the wrong file gets a useful error."""

from __future__ import annotations

import re
from enum import Enum

from caffelite.errors import CaffeError
from caffelite.formats.text import decode

HEAD_BYTES = 4096
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Kind(Enum):
    """What a file is, and what to do with it."""

    NET = "a net prototxt", "Give it as --model, or as the first argument of Net."
    SOLVER = "a solver prototxt", "Give it as --solver, or to get_solver."
    WEIGHTS = "a weights file", "Give it as --weights, or as the weights argument of Net."
    STATE = "a solver state", "Give it as --snapshot to resume training; the weights are in the .caffemodel beside it."
    BLOB = "a single blob (.binaryproto)", "A mean image goes in mean_file."
    LABEL_MAP = "a label map", "Give the model's own file."
    EMPTY = "empty", "Download or copy it again."
    HTML = "a web page", "Download the file itself, through the page's raw or download link."
    LFS = "a Git LFS pointer", "Fetch the real file with: git lfs pull"
    ARCHIVE = "a compressed archive", "Unpack it first."
    HDF5 = "an HDF5 file", "Check the order of the arguments."
    TEXT = "text", "Check the order of the arguments, and that the download succeeded."
    BINARY = "binary data", "Check that it is the right file."


_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_BINARY_STARTS = {
    Kind.HDF5: re.escape(HDF5_SIGNATURE),
    Kind.ARCHIVE: rb"PK\x03\x04|\x1f\x8b|BZh\d|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a",
    Kind.STATE: rb"\x08" + _VARINT + rb"\x12.*?\.caffemodel",  # iter, then learned_net
    Kind.BLOB: rb"\x08" + _VARINT + rb"\x10|[\x2a\x3a\x42]",  # num and channels, or data, shape or double_data
    Kind.WEIGHTS: rb"\x0a|\x12|\x1a|\xa2\x06",  # name, layers, input or layer
}
_TEXT_MARKS = {
    Kind.EMPTY: r"\A\s*\Z",
    Kind.LFS: r"\Aversion https://git-lfs",
    Kind.HTML: r"\A\s*<[!?a-zA-Z]",
    Kind.SOLVER: r"^[ \t]*(net|train_net|base_lr|lr_policy|max_iter)\s*:",
    Kind.NET: r"^[ \t]*(layers?[\s:]*\{|input\s*:)",
    Kind.LABEL_MAP: r"^[ \t]*item\s*\{",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")


def identify(data: bytes) -> Kind:
    head = data[:HEAD_BYTES]
    text = decode(head)
    as_text = identify_text(text)
    if as_text in (Kind.NET, Kind.SOLVER) or not _CONTROL_CHARACTER.search(text):
        return as_text
    return next((kind for kind, start in _BINARY_STARTS.items() if re.match(start, head, re.DOTALL)), Kind.BINARY)


def identify_text(text: str) -> Kind:
    return next((kind for kind, mark in _TEXT_MARKS.items() if re.search(mark, text, re.MULTILINE)), Kind.TEXT)


def wrong_kind(source: object, found: Kind, expected: Kind) -> CaffeError:
    if found is expected:
        return CaffeError(f"{source} is cut short or damaged. Download or copy it again.")
    return CaffeError(f"{source} is {found.value[0]}, not {expected.value[0]}. {found.value[1]}")
