"""Checks an LMDB file's tree before the library maps it: it trusts every offset, so damage would kill the process."""

from __future__ import annotations

import mmap
import struct
from pathlib import Path

import numpy as np

from caffelite.blob import Array
from caffelite.errors import require

SIGNATURE = struct.pack("<II", 0xBEEFC0DE, 1)  # magic number and format version
HEADER, NODE = 16, 8  # bytes before a page's offsets, and before a node's key
META = struct.Struct("<16x8s16xI44x4xHH32xQQQ")  # signature, page size, flags, depth, root, last page, transaction
BRANCH, LEAF = 1, 2
BIG_VALUE, NAMED_DATABASE = 1, 2
MOST_DEPTH = 32
MOST_CHECKED_BYTES = 1 << 28  # of one level of the tree; large values lie outside it, so this covers ImageNet
PAGES_AT_ONCE = 1024


def check_tree(file: Path, name: Path) -> None:
    damaged, size = f"{name}: the database is damaged; make it again", file.stat().st_size
    with open(file, "rb") as stream:
        first = stream.read(META.size)
        if len(first) < META.size or META.unpack(first)[0] != SIGNATURE:
            return  # the library refuses it, or knows a newer format
        page_size = META.unpack(first)[1]
        require(page_size >= 512 and page_size.bit_count() == 1, damaged)
        require(size >= 2 * page_size, f"{name}: the database is cut short")
        data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    metas = [META.unpack_from(data, page * page_size) for page in range(2)]
    _, own_size, flags, depth, root, last_page, _ = max(metas, key=lambda meta: meta[-1])
    needed = (last_page + 1) * page_size
    require(size >= needed, f"{name}: the database is cut short; it should have {needed:,} bytes")
    require(own_size == page_size and not flags and depth <= MOST_DEPTH, damaged)
    require(2 <= root <= last_page if depth else root == 2**64 - 1, damaged)
    pages = np.frombuffer(data, "<u2", needed // 2).reshape(last_page + 1, -1)
    level = np.array([root] if depth else [], np.int64)
    for height in reversed(range(depth)):
        level, below = level[: MOST_CHECKED_BYTES // page_size], []
        for start in range(0, len(level), PAGES_AT_ONCE):
            below.append(_children(pages, level[start : start + PAGES_AT_ONCE], height == 0, damaged))
        level = np.concatenate(below)


def _children(pages: Array, numbers: Array, are_leaves: bool, damaged: str) -> Array:
    """The pages that these branches point to, once every node is known to lie inside its page and the file."""
    page_size = 2 * pages.shape[1]
    kind, lower = pages[numbers, 5], pages[numbers, 6].astype(np.int64)
    least = HEADER + (2 if are_leaves else 4)
    require(((kind == (LEAF if are_leaves else BRANCH)) & (lower >= least) & (lower < page_size)).all(), damaged)
    counts = (lower - HEADER) // 2
    owners = numbers.repeat(counts)
    offsets = pages[owners, HEADER // 2 + np.arange(len(owners)) - (counts.cumsum() - counts).repeat(counts)]
    require(((offsets % 2 == 0) & (offsets <= page_size - NODE)).all(), damaged)
    low, high, flags, key_size = (pages[owners, offsets // 2 + field].astype(np.int64) for field in range(4))
    key_end, size = offsets + NODE + key_size, low | high << 16
    if not are_leaves:
        children = size | flags << 32
        require(((key_end <= page_size) & (children >= 2) & (children < len(pages))).all(), damaged)
        return children
    is_big = flags == BIG_VALUE
    require(((flags <= NAMED_DATABASE) & (key_end + np.where(is_big, 8, size) <= page_size)).all(), damaged)
    pointers = pages.view(np.uint8)[owners[is_big, None], key_end[is_big, None] + np.arange(8)].view("<u8").ravel()
    spans = ((size[is_big] + HEADER - 1) // page_size).astype(np.uint64)
    require(((pointers < len(pages)) & (pointers + spans < len(pages))).all(), damaged)
    return owners[:0]
