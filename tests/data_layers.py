"""Drives one data layer without a net, and makes small sources for it."""

from pathlib import Path

import h5py
import numpy as np
from google.protobuf import text_format
from PIL import Image

import caffelite.layers.hdf5_output
import caffelite.layers.sources.files
import caffelite.layers.sources.memory  # noqa: F401
from caffelite.blob import Blob, BlobVec
from caffelite.data.writer import create_database
from caffelite.layers.base import REGISTRY
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.support.seeds import set_random_seed

FILES = Path(__file__).parent / "files"
RECORDED = Path(__file__).parent / "data" / "recorded"


class Driven:
    def __init__(self, kind, settings, phase="TEST", tops=("data", "label"), bottom=(), seed=0):
        set_random_seed(seed)
        message = text_format.Parse(f'name: "d" type: "{kind}" phase: {phase} {settings}', LayerParameter(top=tops))
        self.layer = REGISTRY[kind](message)
        self.bottom, self.top = BlobVec(bottom), BlobVec(Blob() for _ in tops)
        self.layer.setup(self.bottom, self.top)

    def forward(self):
        self.layer.reshape(self.bottom, self.top)
        self.layer.forward(self.bottom, self.top)
        return [blob.data.copy() for blob in self.top]

    def read(self, batches):
        """Each top over several batches, joined."""
        return [np.concatenate(parts) for parts in zip(*(self.forward() for _ in range(batches)))]


def random_images(count, shape=(3, 6, 5), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def write_records(path, records, backend="lmdb"):
    with create_database(path, backend, force=True) as writer:
        for number, record in enumerate(records):
            writer.put(b"%04d" % number, record)


def write_image_list(images, name="list.txt"):
    """PNG files in the working folder, labelled with their numbers."""
    for number, image in enumerate(images):
        Image.fromarray(image.transpose(1, 2, 0)[..., ::-1]).save(f"{number}.png")
    Path(name).write_text("".join(f"{number}.png {number}\n" for number in range(len(images))))


def write_hdf5_list(sizes, **options):
    """Files whose labels count the rows, and whose data is twice and three times the label."""
    bounds = np.cumsum([0, *sizes])
    for number in range(len(sizes)):
        with h5py.File(f"{number}.h5", "w") as file:
            labels = file["label"] = np.arange(*bounds[number : number + 2])
            file.create_dataset("data", data=np.outer(labels, [2.0, 3.0]), **options)
    Path("hdf5.txt").write_text("".join(f"{number}.h5\n" for number in range(len(sizes))))
