"""Odd metadata. Each file's right picture is what OpenCV 4.14 reads from it."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from caffelite.data.images import decode_image, is_encoded_as
from caffelite.io import load_image

pytestmark = pytest.mark.filterwarnings("error")

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8))
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
LARGE = b"name\0\0" + zlib.compress(bytes(5 * 2**20))


def saved(kind, picture=PICTURE, **options):
    picture.save(file := io.BytesIO(), kind, lossless=True, **options)
    return file.getvalue()


def turned(order="<", entries=1):
    return (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIHHHIHHI", 42, 8, entries, 0x112, 3, 1, 6, 0, 0)


def jpeg(marker, content, junk=b""):
    plain = saved("JPEG")
    return plain[:20] + junk + struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content + plain[20:]


def png(kind, content, at=33, checksum=None, picture=PICTURE):
    plain, checksum = saved("PNG", picture), checksum or zlib.crc32(kind + content)
    return plain[:at] + struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum) + plain[at:]


IGNORED = {
    "JPEG XMP": jpeg(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + XMP),
    "JPEG malformed EXIF": jpeg(0xE1, b"Exif\0\0garbage!garbage!"),
    "JPEG empty EXIF": jpeg(0xE1, b"Exif\0\0"),
    "JPEG short ICC": jpeg(0xE2, b"ICC_PROFILE\0"),
    "JPEG junk, then short ICC": jpeg(0xE2, b"ICC_PROFILE\0", junk=b"ab"),
    "JPEG malformed MPF": jpeg(0xE2, b"MPF\0junk"),
    "JPEG short Photoshop": jpeg(0xED, b"Photoshop 3.0\x008BIM\4\4"),
    "JPEG short Adobe": jpeg(0xEE, b"Adobe"),
    "JPEG short JFIF": jpeg(0xE0, b"JFIF"),
    "PNG XMP": png(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
    "PNG large text": png(b"zTXt", LARGE),
    "PNG large text after the pixels": png(b"zTXt", LARGE, at=-12),
    "PNG large ICC": png(b"iCCP", LARGE),
    "PNG malformed ICC": png(b"iCCP", b"name\0\7x"),
    "PNG text with a wrong checksum": png(b"tEXt", b"name\0text", checksum=1),
    "PNG short resolution": png(b"pHYs", b"1"),
    "PNG malformed EXIF": png(b"eXIf", b"junkjunk"),
    "PNG EXIF with JPEG's prefix": png(b"eXIf", b"Exif\0\0" + turned()),
    "WEBP XMP": saved("WEBP", xmp=XMP),
    "WEBP malformed EXIF": saved("WEBP", exif=b"junkjunk"),
    "TIFF XMP": saved("TIFF", tiffinfo={700: XMP}),
}
TURNED = {
    "JPEG big-endian": jpeg(0xE1, b"Exif\0\0" + turned(">")),
    "JPEG directory cut short": jpeg(0xE1, b"Exif\0\0" + turned(entries=50)),
    "JPEG after junk": jpeg(0xE1, b"Exif\0\0" + turned(), junk=b"\0\0\xff"),
    "PNG": png(b"eXIf", turned()),
    "PNG after the pixels": png(b"eXIf", turned(), at=-12),
    "WEBP": saved("WEBP", exif=turned()),
}


@pytest.mark.parametrize("case", [*IGNORED, *TURNED])
def test_only_an_exif_orientation_changes_the_picture(case):
    data, kind, turns = (IGNORED | TURNED)[case], case.split()[0], -(case in TURNED)
    for color in (True, False):
        np.testing.assert_array_equal(decode_image(data, color), np.rot90(decode_image(saved(kind), color), turns))
    plain = load_image(io.BytesIO(saved(kind)))
    np.testing.assert_array_equal(load_image(io.BytesIO(data)), np.rot90(plain, turns))
    assert is_encoded_as(data, kind, color=True) == (case in IGNORED)


@pytest.mark.parametrize("mode", ["I;16", "RGBA"])
def test_load_image_turns_deep_and_transparent_images_alike(mode):
    picture = PICTURE.convert("L").convert(mode)
    plain, with_xmp, with_exif = (
        load_image(io.BytesIO(png(*chunk, picture=picture)), color=False)
        for chunk in [(b"tEXt", b"a\0b"), (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP), (b"eXIf", turned())]
    )
    np.testing.assert_array_equal(with_xmp, plain)
    np.testing.assert_array_equal(with_exif, np.rot90(plain, -1))
