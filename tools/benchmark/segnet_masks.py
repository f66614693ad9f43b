"""Train SegNet-Basic on drawn masks, and print its mean intersection over union on others that it has not seen.

    segnet_masks.py MODELS [--iterations N]

MODELS is the folder of that name in github.com/alexgkendall/SegNet-Tutorial. Only paths, classes and the schedule
are changed. The training net is also what is scored, so its BN layers use the statistics of each batch.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import caffelite

HEIGHT, WIDTH, CLASSES, BATCH, TEST_IMAGES = 40, 48, 4, 4, 48
COLOURS = np.array([(210, 60, 50), (60, 200, 70), (70, 90, 220), (200, 200, 190)])


def write_set(name, count, seed):
    """Each class has the pixels that are nearest to a random point, in a noisy version of its colour."""
    random, pixels = np.random.default_rng(seed), np.indices((HEIGHT, WIDTH)).transpose(1, 2, 0)
    Path(name).mkdir()
    for number in range(count):
        centres = random.uniform(0, (HEIGHT, WIDTH), (CLASSES, 1, 1, 2))
        mask = np.linalg.norm(pixels - centres, axis=3).argmin(0)
        image = (COLOURS + random.normal(0, 6, COLOURS.shape))[mask] + random.normal(0, 10, (HEIGHT, WIDTH, 3))
        Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(f"{name}/{number}.png")
        Image.fromarray(mask.astype(np.uint8)).save(f"{name}/{number}-mask.png")
    Path(f"{name}.txt").write_text("".join(f"{name}/{n}.png {name}/{n}-mask.png\n" for n in range(count)))


def write_files(models, iterations):
    net = (models / "segnet_basic_train.prototxt").read_text().replace("num_output: 11", f"num_output: {CLASSES}")
    net = re.sub(r"(\s*class_weighting: \S+)+", f" class_weighting: {[1] * CLASSES}", net)  # all are equally common
    for name in ("train", "test"):
        Path(f"{name}.prototxt").write_text(net.replace("/SegNet/CamVid/train.txt", f"{name}.txt"))
    solver = (models / "segnet_basic_solver.prototxt").read_text()
    changes = {"net": '"train.prototxt"', "snapshot_prefix": '"segnet"', "max_iter": iterations}
    for field, value in (changes | {"gamma": 0.2, "stepsize": max(iterations * 3 // 4, 1)}).items():
        solver = re.sub(rf"(?m)^{field}:.*", f"{field}: {value}", solver)
    Path("solver.prototxt").write_text(solver)


def mean_iou(net):
    counts = np.zeros((CLASSES, CLASSES))
    for _ in range(TEST_IMAGES // BATCH):
        found = net.forward(blobs=["conv_classifier"])["conv_classifier"].argmax(1)
        np.add.at(counts, (net.blobs["label"].data.astype(int).ravel(), found.ravel()), 1)
    right = counts.diagonal()
    return float(np.mean(right / (counts.sum(0) + counts.sum(1) - right)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=lambda text: Path(text).resolve(), metavar="MODELS")
    parser.add_argument("--iterations", type=int, default=400)
    args = parser.parse_args()
    caffelite.init_log(2)
    caffelite.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_set("train", 400, seed=0)
        write_set("test", TEST_IMAGES, seed=1)
        write_files(args.models, args.iterations)
        solver, began = caffelite.get_solver("solver.prototxt", observable=False), time.perf_counter()
        unseen = caffelite.Net("test.prototxt", caffelite.TEST)
        solver.share_weights(unseen)
        for quarter in range(1, 5):
            solver.step(args.iterations * quarter // 4 - solver.iter)
            seconds = time.perf_counter() - began
            print(f"Iteration {solver.iter}, {seconds:.0f} s: mean IoU {mean_iou(unseen):.3f}", flush=True)


if __name__ == "__main__":
    main()
