"""Keeps an image's metadata from Pillow, which refuses or warns of oddities that OpenCV never looks at.

Only the EXIF orientation counts. Pillow would also take one from XMP.
"""

from __future__ import annotations

import re
import struct
from contextlib import suppress

PNG_SIGNATURE, JPEG_SIGNATURE, EXIF_SIGNATURE = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"Exif\0\0"
ORIENTATION_TAG = 0x112

# A marker and a length, for each kind of segment that may precede the pixels. Decoders skip junk before it.
_JPEG_SEGMENT = re.compile(rb"[^\xff]*\xff+([\xc0-\xcf\xdb-\xfe]..)", re.DOTALL)
# The two application segments that say how colours are coded, at the least lengths that libjpeg accepts.
_JPEG_COLOURS = re.compile(rb"\xe0..JFIF\0.{9}|\xee..Adobe.{7}", re.DOTALL)


def split_metadata(data: bytes) -> tuple[bytes, bytes]:
    """A PNG or JPEG file with only what decides its pixels, and its EXIF block. Other files stay whole."""
    if data.startswith(PNG_SIGNATURE):
        return _split_png(data)
    return _split_jpeg(data) if data.startswith(JPEG_SIGNATURE) else (data, b"")


def _split_png(data: bytes) -> tuple[bytes, bytes]:
    kept, exif, start = [PNG_SIGNATURE], b"", len(PNG_SIGNATURE)
    while chunk := data[start : start + 12 + int.from_bytes(data[start : start + 4], "big")]:
        kind = chunk[4:8]  # after the length; the content and a checksum follow
        if kind == b"eXIf":
            exif = exif or chunk[8:-4]
        elif kind == b"tRNS" or not kind[:1].islower():  # a small letter marks a chunk as optional
            kept.append(chunk)
        if kind == b"IEND" or not kind.isalpha():
            break
        start += len(chunk)
    return b"".join(kept), exif


def _split_jpeg(data: bytes) -> tuple[bytes, bytes]:
    kept, exif, kept_from, start = [], b"", 0, len(JPEG_SIGNATURE)
    while found := _JPEG_SEGMENT.match(data, start):
        marker, high, low = found[1]
        end = found.end() + (high << 8 | low) - 2  # the length counts its own two bytes
        if marker >= 0xE0 and not _JPEG_COLOURS.match(data, found.start(1), end):
            if marker == 0xE1 and data.startswith(EXIF_SIGNATURE, found.end()):
                exif = exif or data[found.end() + len(EXIF_SIGNATURE) : end]
            kept.append(data[kept_from:start])
            kept_from = end
        start = end
    return b"".join([*kept, data[kept_from:]]), exif


def exif_orientation(exif: bytes) -> int:
    """The orientation in the first directory of an EXIF block, or 1, which is upright, if none can be read."""
    order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        magic, directory = struct.unpack_from(f"{order}2xHI", exif)
        for entry in range(struct.unpack_from(f"{order}H", exif, directory)[0] if magic == 42 else 0):
            tag, value = struct.unpack_from(f"{order}H6xH", exif, directory + 2 + 12 * entry)
            if tag == ORIENTATION_TAG:
                return value
    return 1
