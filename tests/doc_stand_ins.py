"""Tiny files of the names that the manual's examples use."""

import json
import shutil
from pathlib import Path

import numpy as np
from methods.test_pretrained import SETTINGS, Reference
from PIL import Image
from safetensors.numpy import save_file

import caffelite
from caffelite.data.writer import write_images

ROOT = Path(__file__).parent.parent
TINTS = {"cardboard": (190, 0, 0), "glass": (0, 190, 0), "metal": (0, 0, 190)}  # so that there is something to learn

LAYERS = """
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
        convolution_param { num_output: 8 kernel_size: 1 weight_filler { type: "gaussian" std: 0.01 } } }
layer { name: "conv2" type: "Convolution" bottom: "conv1" top: "conv2"
        convolution_param { num_output: 8 kernel_size: 1 weight_filler { type: "xavier" } } }
layer { name: "pool" type: "Pooling" bottom: "conv2" top: "pool" pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc6" type: "InnerProduct" bottom: "pool" top: "fc6"
        inner_product_param { num_output: 8 weight_filler { type: "xavier" } } }
layer { name: "drop6" type: "Dropout" bottom: "fc6" top: "fc6" }
layer { name: "fc8" type: "InnerProduct" bottom: "fc6" top: "fc8"
        inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }
"""
FILES = {
    "deploy.prototxt": """
        layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 3 dim: 8 dim: 8 } } }
        """
    + LAYERS
    + 'layer { name: "prob" type: "Softmax" bottom: "fc8" top: "prob" }',
    "train_val.prototxt": """
        layer { name: "data" type: "Data" top: "data" top: "label" data_param { source: "tiny_lmdb" batch_size: 4 } }
        """
    + LAYERS
    + 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc8" bottom: "label" top: "loss" }',
    "solver.prototxt": """
        net: "train_val.prototxt" base_lr: 0.001 lr_policy: "fixed" random_seed: 1
        max_iter: 2 display: 2 test_iter: 2 test_interval: 2
        """,
    "labels.txt": "cat\ndog\nrose\ntulip\n",
    "train.txt": "0.jpg 0\n1.jpg 1\n",
    "val.txt": "2.jpg 0\n",
    "labelmap.prototxt": 'item { name: "background" label: 0 } item { name: "cat" label: 1 }',
    "caffe/src/caffe/proto/caffe.proto": "",
    "boxes.txt": "cat.jpg cat.xml\n",
    "cat.xml": "<annotation><object><name>cat</name>"
    "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox></object></annotation>",
}


def write_stand_ins(folder):
    random = np.random.default_rng(0)
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    _write_photos(folder, random)
    databases = {"tiny_lmdb": (3, 8, 8)} | {f"data/mnist/mnist_{part}_lmdb": (1, 28, 28) for part in ("train", "test")}
    for name, shape in databases.items():
        write_images(folder / name, random.integers(256, size=(8, *shape), dtype=np.uint8), np.arange(8) % 4)
    caffelite.set_random_seed(0)
    caffelite.Net(folder / "deploy.prototxt", caffelite.TEST).save(folder / "net.caffemodel")
    shutil.copy(ROOT / "tests/files/fc6-fragment.prototxt", folder)
    shutil.copytree(ROOT / "models", folder / "models", ignore=shutil.ignore_patterns("*_iter_*"))
    _write_checkpoint(folder / "hub")


def _write_photos(folder, random):
    albums = ["images", "train", "val", "flowers/rose", "flowers/tulip"]
    names = ["cat.jpg", "rose.jpg", "photo.jpg", "chelsea.png", *(f"{a}/{n}.jpg" for a in albums for n in range(5))]
    photos = {name: random.integers(256, size=(12, 12, 3)) for name in names}
    kinds = {"new.jpg": "glass"} | {f"photos/{kind}/{n}.jpg": kind for kind in TINTS for n in range(10)}
    photos |= {name: random.integers(64, size=(12, 12, 3)) + TINTS[kind] for name, kind in kinds.items()}
    for name, pixels in photos.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name)


def _write_checkpoint(folder):
    """A narrow ResNet-18 with random filters, in place of the download. Its biases rank the classes."""
    resnet = Reference("resnet18")
    resnet.logits(np.zeros((3, 64, 64)))
    resnet.tensors["fc.bias"][:] = 200, 198, 0
    resnet.tensors["fc.weight"][:] = 0
    settings = SETTINGS | {"input_size": [3, 224, 224], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    config = {"pretrained_cfg": settings, "label_names": ["Egyptian cat", "tabby, tabby cat", "tench"]}
    folder.mkdir()
    save_file(resnet.tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
