"""Finds out whether an LMDB file is cut short. The library maps the file, so reading past its end kills the process.

A sound file may also end before its last page, since pages that were freed at once are never written. What counts is
whether the tree of records reaches past the end.
"""

from __future__ import annotations

import struct
from pathlib import Path

SIGNATURE = struct.pack("<II", 0xBEEFC0DE, 1)  # magic number and format version
META = struct.Struct("<16x8s104xQ8xQ")  # of pages 0 and 1: signature, root page, transaction
HEADER = struct.Struct("<10xHH2x")  # of a page: flags, and the end of the nodes' offsets that follow
NODE = struct.Struct(
    "<IHH"
)  # in a leaf: the value's size, flags, the key's size. A branch has a page in the first two.
BRANCH = BIG_VALUE = 1
NO_PAGE = 2**64 - 1


def holds_all_records(file: Path, page_size: int) -> bool:
    with open(file, "rb") as stream:

        def read(number: int) -> bytes:
            stream.seek(number * page_size)
            return stream.read(page_size)

        try:
            signature, root, _ = max(META.unpack_from(read(0)), META.unpack_from(read(1)), key=lambda meta: meta[2])
            pages = file.stat().st_size // page_size
            waiting, seen = [] if root == NO_PAGE else [root], set()
            while waiting:
                if signature != SIGNATURE or (number := waiting.pop()) >= pages or number in seen:
                    return False
                seen.add(number)
                kind, end = HEADER.unpack_from(page := read(number))
                for (offset,) in struct.iter_unpack("<H", page[HEADER.size : end]):
                    size, flags, key_size = NODE.unpack_from(page, offset)
                    if kind & BRANCH:
                        waiting.append(size | flags << 32)
                    elif flags & BIG_VALUE:  # the value has pages of its own, and the node has the first one's number
                        (first,) = struct.unpack_from("<Q", page, offset + NODE.size + key_size)
                        if first * page_size + HEADER.size + size > pages * page_size:
                            return False
        except struct.error:
            return False
    return True
