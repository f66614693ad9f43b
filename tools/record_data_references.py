"""Record what OpenCV and BVLC Caffe make of odd images and of windows, for the tests in tests/data.

Run it with a Python that has BVLC Caffe 1.0, OpenCV and Pillow.
"""

import io
import os
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import caffe

TESTS = Path(__file__).resolve().parents[1] / "tests"
RECORDED = TESTS / "data" / "recorded"
RESIZES = [(1, 1), (4, 6), (3, 29), (9, 5), (20, 31)]
BOXES = [(2, 3, 7, 8), (0, 0, 9, 11), (6, 0, 9, 2), (0, 5, 1, 11), (4, 4, 4, 4)]
WINDOW_SETTINGS = [
    ("", "crop_size: 7"),
    ("context_pad: 2 scale: 0.5", "crop_size: 9 mean_value: 10 mean_value: 20 mean_value: 30"),
    ('crop_mode: "square"', 'crop_size: 8 mean_file: "mean.binaryproto"'),
    ('crop_mode: "square" context_pad: 3', "crop_size: 21 mean_value: 100"),
]


def image_files():
    rng = np.random.RandomState(0)
    rgba = Image.fromarray(rng.randint(0, 256, (8, 12, 4)).astype(np.uint8))
    rgb = rgba.convert("RGB")

    def saved(image, kind, **options):
        file = io.BytesIO()
        image.save(file, kind, subsampling=0, **options)  # versions of libjpeg differ in how they enlarge chroma
        return file.getvalue()

    files = {f"{mode}.png": saved(rgba.convert(mode), "PNG") for mode in ("1", "L", "LA", "RGB", "RGBA")}
    files.update({f"{mode}.jpg": saved(rgb.convert(mode), "JPEG") for mode in ("L", "RGB", "CMYK")})
    files.update({f"RGB.{kind}": saved(rgb, kind) for kind in ("bmp", "ppm", "tiff")})
    files["palette.png"] = saved(rgb.quantize(16), "PNG")
    files["clear-palette.png"] = saved(rgb.quantize(16), "PNG", transparency=bytes(range(0, 256, 16)))
    files["progressive.jpg"] = saved(rgb, "JPEG", progressive=True)
    for channels in (1, 3):
        deep = rng.randint(0, 2**16, (8, 12, channels)).astype(np.uint16)
        files[f"16-bit-{channels}.png"] = cv2.imencode(".png", deep)[1].tobytes()
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x112] = orientation
        files[f"turned-{orientation}.jpg"] = saved(rgb, "JPEG", exif=exif.tobytes())
    return files


def record_images():
    arrays = {}
    for name, data in image_files().items():
        file = arrays[f"file {name}"] = np.frombuffer(data, np.uint8)
        for reading, flag in (("color", cv2.IMREAD_COLOR), ("gray", cv2.IMREAD_GRAYSCALE)):
            arrays[f"{reading} {name}"] = np.atleast_3d(cv2.imdecode(file, flag))
        if not name.startswith("16-bit"):
            arrays[f"stored {name}"] = np.atleast_3d(cv2.imdecode(file, cv2.IMREAD_UNCHANGED))
    for height, width in RESIZES:
        arrays[f"resized {height} {width}"] = cv2.resize(arrays["color RGB.png"], (width, height))
    np.savez_compressed(RECORDED / "opencv.npz", **arrays)


def record_windows(scratch):
    """For each setting and box, the distinct results of a mirroring layer: the window and its mirror image."""
    os.chdir(TESTS / "files")
    arrays = {}
    for settings, transform in WINDOW_SETTINGS:
        for box in BOXES:
            corners = " ".join(map(str, box))
            (scratch / "windows.txt").write_text(f"# 0\nimage0.png\n3\n12\n10\n2\n1 1 {corners}\n0 0 0 0 1 1\n")
            (scratch / "net.prototxt").write_text(
                f'layer {{ name: "d" type: "WindowData" top: "data" top: "label" window_data_param {{ {settings} '
                f'source: "{scratch}/windows.txt" batch_size: 32 fg_fraction: 1 }} '
                f"transform_param {{ {transform} mirror: true }} }}"
            )
            net = caffe.Net(str(scratch / "net.prototxt"), caffe.TEST)
            arrays[f"{settings}|{transform}|{corners}"] = np.unique(net.forward()["data"], axis=0)
            del net
    np.savez_compressed(RECORDED / "windows.npz", **arrays)


if __name__ == "__main__":
    record_images()
    with tempfile.TemporaryDirectory() as folder:
        record_windows(Path(folder))
