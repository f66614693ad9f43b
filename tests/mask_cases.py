"""Data layers with masks. With a fork's Python, `mask_cases.py TYPE` records what that fork makes of them."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).resolve().parent / "data" / "recorded"
SIZES = [(9, 12), (14, 7), (6, 5)]
MEAN = "mean_value: 103.5 mean_value: 116.25 mean_value: 123 scale: 0.02"
DENSE = 'dense_image_data_param {{ source: "pairs.txt" {} }} transform_param {{ {} }}'
SEG = 'image_data_param {{ source: "{}.txt" {} }} transform_param {{ {} }}'
TRAIN = " phase: TRAIN"  # the fork scales in no other phase. A crop that covers the image leaves nothing to chance
CASES = {
    "DenseImageData": [
        DENSE.format("batch_size: 1", ""),
        DENSE.format("batch_size: 2 new_height: 10 new_width: 8", MEAN),
        DENSE.format("batch_size: 2 new_height: 10 new_width: 17 label_divide_factor: 4 is_color: false", ""),
    ],
    "ImageSegData": [
        SEG.format("pairs", "batch_size: 2 label_type: PIXEL", f"{MEAN} crop_size: 8"),
        SEG.format("pairs", "label_type: PIXEL ignore_label: 77", f"{MEAN} crop_size: 19 scale_factors: 1.3") + TRAIN,
        SEG.format("pairs", "label_type: NONE", f"{MEAN} crop_height: 4 crop_width: 9"),
        SEG.format("classes", "new_height: 7 new_width: 8", f"{MEAN} crop_size: 9"),
    ],
}
TOPS = {"DenseImageData": ["data", "label"], "ImageSegData": ["data", "label", "size"]}


def write_netpbm(path, pixels):
    head = f"P{5 if pixels.ndim == 2 else 6} {pixels.shape[1]} {pixels.shape[0]} 255\n"
    Path(path).write_bytes(head.encode() + pixels.astype(np.uint8).tobytes())


def batches(caffe, kind):
    """Three batches of each case, from files that it writes in the working folder."""
    rng, results = np.random.RandomState(0), {}
    for number, size in enumerate(SIZES):
        write_netpbm(f"{number}.ppm", rng.randint(0, 256, (*size, 3)))
        write_netpbm(f"{number}.pgm", rng.randint(0, 21, size))
    Path("pairs.txt").write_text("".join(f"{n}.ppm {n}.pgm\n" for n in range(len(SIZES))))
    Path("classes.txt").write_text("".join(f"{n}.ppm {n + 4}\n" for n in range(len(SIZES))))
    for number, settings in enumerate(CASES[kind]):
        tops = " ".join(f'top: "{top}"' for top in TOPS[kind])
        Path("net.prototxt").write_text(f'layer {{ name: "d" type: "{kind}" {tops} {settings} }}')
        net = caffe.Net("net.prototxt", caffe.TEST)
        for batch in range(3):
            net.forward()
            results.update({f"case {number}, batch {batch}: {top}": net.blobs[top].data.copy() for top in TOPS[kind]})
    return results


if __name__ == "__main__":
    import caffe

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        np.savez_compressed(RECORDED / sys.argv[1], **batches(caffe, sys.argv[1]))
