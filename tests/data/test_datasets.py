import gzip
import hashlib
import io
import os
import struct
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from data_layers import Driven, random_images
from google.protobuf import text_format

from caffelite.cli import main
from caffelite.data.datasets import CIFAR_ARCHIVE, CIFAR_BATCHES, DATASETS, build_dataset
from caffelite.demo import write_demo
from caffelite.errors import CaffeError
from caffelite.formats.blobs import read_blob
from caffelite.proto.caffe_pb2 import NetParameter, SolverParameter

MODELS = Path(__file__).parents[2] / "models"
DIGITS, PHOTOS = random_images(6, (1, 28, 28)), random_images(6, (3, 32, 32))


@pytest.fixture(autouse=True)
def archives(in_empty_folder):
    """Five training images and one test image of each data set, labelled with their numbers."""
    Path("archives").mkdir()
    for prefix, part in (("train", slice(5)), ("t10k", slice(5, 6))):
        for name, array in (("images-idx3", DIGITS[part, 0]), ("labels-idx1", np.arange(6, dtype=np.uint8)[part])):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            Path(f"archives/{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    with tarfile.open(f"archives/{CIFAR_ARCHIVE}", "w:gz") as archive:
        for number, name in reversed(list(enumerate(CIFAR_BATCHES["train"] + CIFAR_BATCHES["test"]))):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = 3073
            archive.addfile(member, io.BytesIO(bytes([number]) + PHOTOS[number].tobytes()))


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="archives")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def data_layers_of(path):
    layers = text_format.Parse(Path(path).read_text(encoding="utf-8"), NetParameter()).layer[:2]
    return [
        Driven("Data", f"data_param {{ {m.data_param} }} transform_param {{ {m.transform_param} }}") for m in layers
    ]


@pytest.mark.parametrize(
    ("name", "folder", "model", "expected"),
    [
        ("mnist", "data/mnist", "lenet", DIGITS / 256),
        ("fashion-mnist", "data/mnist", "lenet", DIGITS / 256),
        ("cifar10", "data/cifar10", "cifar10_quick", PHOTOS - PHOTOS[:5].mean(axis=0)),
    ],
)
def test_models_read_what_the_command_writes(name, folder, model, expected):
    command = ["dataset", name, folder, "--from", "archives"]
    assert [main(command), main(command), main([*command, "--force"])] == [0, 1, 0]
    for layer, numbers in zip(data_layers_of(MODELS / model / "train_val.prototxt"), (range(5), [5])):
        data, labels = layer.forward()
        np.testing.assert_array_equal(labels, np.resize(numbers, len(labels)))
        np.testing.assert_allclose(data, expected[labels.astype(int)], atol=1e-4)
    assert len(Path(folder, "labels.txt").read_text().splitlines()) == 10


def test_download_falls_back_to_the_next_mirror(mirror):
    sums = {name: hashlib.md5(Path("archives", name).read_bytes()).hexdigest() for name in DATASETS["mnist"].checksums}
    build_dataset(replace(DATASETS["mnist"], mirrors=(f"{mirror}/gone", mirror), checksums=sums), "out")
    np.testing.assert_allclose(read_blob("out/mean.binaryproto")[0], DIGITS[:5].mean(axis=0), rtol=1e-6)


def test_download_with_the_wrong_checksum_writes_nothing(mirror, capsys):
    assert main(["dataset", "cifar10", "out", "--mirror", mirror]) == 1
    assert "checksum is" in capsys.readouterr().err
    assert os.listdir() == ["archives"]


@pytest.mark.parametrize(("name", "archive"), [("mnist", "t10k-images-idx3-ubyte.gz"), ("cifar10", CIFAR_ARCHIVE)])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-200], lambda data: data[:-8] + bytes(8), lambda _: b"<html>", gzip.compress]
)
def test_damaged_archive_writes_nothing(name, archive, damage):
    path = Path("archives", archive)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CaffeError, match=archive):
        build_dataset(DATASETS[name], "out", "archives")
    assert os.listdir() == ["archives"]


def test_demo_works_from_any_folder_and_keeps_the_users_files(monkeypatch):
    solver = write_demo("my démo").absolute()
    solver.with_name("notes.txt").touch()
    with pytest.raises(CaffeError, match="--force"):
        write_demo("my démo")
    assert write_demo("my démo", force=True).absolute() == solver
    assert solver.with_name("notes.txt").exists()
    monkeypatch.chdir("archives")
    net = text_format.Parse(solver.read_text(encoding="utf-8"), SolverParameter()).net
    for layer, batches in zip(data_layers_of(net), (60, 10)):
        data, labels = layer.read(batches)
        assert data.shape == (100 * batches, 1, 28, 28)
        assert np.bincount(labels.astype(int)).tolist() == [10 * batches] * 10
