"""Write the demo's sample of Fashion-MNIST: the first images of each class, from the folder of the original archives.

python tools/make_demo_sample.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np

from caffelite.data.datasets import read_mnist

PER_CLASS = {"train": 600, "test": 100}
SAMPLE = Path(__file__).resolve().parents[1] / "caffelite" / "demo" / "fashion-mnist-sample.npz"


def main(folder: str) -> None:
    arrays = {}
    for split, (images, labels) in read_mnist(Path(folder)).items():
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[: PER_CLASS[split]] for label in range(10)]))
        arrays |= {f"{split}_images": images[chosen], f"{split}_labels": labels[chosen]}
    np.savez_compressed(SAMPLE, **arrays)
    print(f"{SAMPLE}: {SAMPLE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
