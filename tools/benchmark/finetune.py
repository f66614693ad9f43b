"""Accuracy and time of `caffelite finetune` beside a PyTorch script, both from timm's ResNet-18, as whole commands.

Each set is a folder with a subfolder of images for each class, and the side of the net's input. `fashion-mnist` stands
for the test images in the folder that --fashion_mnist names. Each seed draws another split, which both engines get.
Frozen runs have no augmentation, and unfrozen ones the same random crops and flips.

Example:
  finetune.py fashion-mnist:64 trashnet/dataset-resized:96
"""

import argparse
import gzip
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

from caffelite.methods.image_folder import ImageFolder

CAFFELITE = [sys.executable, "-m", "caffelite"]
CENTRE = 0.95  # the share of the shorter side that the net was tested on


def fashion_mnist(source, folder, count):
    def read(name, offset):
        return np.frombuffer(gzip.decompress(Path(source, f"t10k-{name}-ubyte.gz").read_bytes()), "u1", offset=offset)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    for number in range(count):
        (folder / str(labels[number])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[number]).save(folder / str(labels[number]) / f"{number}.png")
    return folder


def split(images, folder, seed, sizes):
    rows = np.random.default_rng(seed).permutation(len(images.paths))
    for part, chosen in zip(("train", "val"), np.split(rows, np.cumsum(sizes))):
        shutil.rmtree(folder / part, ignore_errors=True)
        for name in images.classes:
            (folder / part / name).mkdir(parents=True)
        for row in chosen:
            path = images.paths[row]
            shutil.copy(path, folder / part / images.classes[images.labels[row]] / f"{row}{path.suffix}")


def commands(work, weights, side, seed, epochs, unfrozen):
    shared = ["--resize", int(side / CENTRE), "--epochs", epochs, "--seed", seed]
    ours = [
        *CAFFELITE,
        "finetune",
        "--model",
        work / "net/deploy.prototxt",
        "--weights",
        work / "net/weights.caffemodel",
    ]
    ours += ["--data", work / "train", "--validation", work / "val", "--output", work / "ours", "--force"]
    ours += ["--input", f"data=1,3,{side},{side}", *shared, *["--nofreeze", "--crop", "--mirror"] * unfrozen]
    peer = [harness.python_of("torch"), harness.HERE / "torch_finetune.py", weights, work / "train", work / "val"]
    return ours, [*peer, work / "peer.pt", "--size", side, *shared, *["--unfrozen"] * unfrozen]


def run(words):
    """The accuracy in percent, the seconds, and the seconds of all cores together."""
    started, before = time.perf_counter(), os.times()
    printed = subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout
    used = sum(os.times()[2:4]) - sum(before[2:4])
    return float(re.findall(r"accuracy (?:of )?([\d.]+)%", printed)[-1]), time.perf_counter() - started, used


def print_row(name, results):
    (accuracy, seconds, used), (peers_accuracy, peers_seconds, peers_used) = np.mean(results, 0)
    figures = accuracy, peers_accuracy, seconds, peers_seconds
    ratios = f"{peers_seconds / seconds:.2f}", f"{peers_used / used:.2f}"
    print("|", " | ".join([name, *(f"{figure:.1f}" for figure in figures), *ratios]), "|", flush=True)


def main():
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("sets", nargs="+", metavar="FOLDER:SIDE")
    flags.add_argument("--fashion_mnist", default="/usr/share/datasets/fashion-mnist", help="(default: Debian's)")
    flags.add_argument("--seeds", type=int, default=3)
    flags.add_argument("--train", type=int, default=640, help="images")
    flags.add_argument("--validation", type=int, default=1000, help="images")
    flags.add_argument("--epochs", type=int, nargs=2, default=(20, 3), metavar=("FROZEN", "UNFROZEN"))
    args = flags.parse_args()
    weights, sizes = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), (args.train, args.validation)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        subprocess.run([*CAFFELITE, "pretrained", "resnet18", work / "net"], check=True, stdout=subprocess.DEVNULL)
        subprocess.run([harness.python_of("torch"), "-c", "import torch"], check=True)  # reads it into the file cache
        harness.print_header(
            "run", "caffelite %", "torch %", "caffelite s", "torch s", "torch / caffelite", "in CPU time"
        )
        for name, side in (each.rsplit(":", 1) for each in args.sets):
            folder = fashion_mnist(args.fashion_mnist, work / name, sum(sizes)) if name == "fashion-mnist" else name
            images, results = ImageFolder.read(folder), {"frozen": [], "unfrozen": []}
            for seed in range(1, args.seeds + 1):
                split(images, work, seed, sizes)
                for (mode, runs), epochs in zip(results.items(), args.epochs):
                    ours, peer = commands(work, weights, int(side), seed, epochs, mode == "unfrozen")
                    if seed == 1:
                        run([*ours, "--epochs", 1])  # compiles the kernels, as only a user's first run does
                    runs.append([run(ours), run(peer)])
                    print_row(f"{Path(name).name}, {mode}, seed {seed}", runs[-1:])
            for mode, runs in results.items():
                print_row(f"**{Path(name).name}, {mode}, mean**", runs)


if __name__ == "__main__":
    main()
