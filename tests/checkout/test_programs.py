import struct
from pathlib import Path

import lmdb
import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

import caffelite
from caffelite.cli import main
from caffelite.cli.checkout import programs
from caffelite.formats.blobs import read_blob, write_blob
from caffelite.proto.caffe_pb2 import Datum, LabelMap

IMAGES = np.random.default_rng(0).integers(256, size=(40, 5, 4), dtype=np.uint8)
LABELS = np.arange(40, dtype=np.uint8) % 3 * 100
INPUT = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [10, 3, 1, 1] } } }'


def run(program, *words):
    return main([program, programs.NO_FORK, *words], programs.run_program)


def records(path):
    with lmdb.open(path, readonly=True, lock=False) as database, database.begin() as transaction:
        return dict(transaction.cursor())


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")


@pytest.fixture(autouse=True)
def idx_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").write_bytes(struct.pack(">4I", 2051, *IMAGES.shape) + IMAGES.tobytes())
    Path("labels").write_bytes(struct.pack(">2I", 2049, len(LABELS)) + LABELS.tobytes())


def test_mnist():
    assert run("convert_mnist_data", "images", "labels", "db", "--backend=lmdb") == 0
    datums = (Datum(channels=1, height=5, width=4, data=x.tobytes(), label=int(y)) for x, y in zip(IMAGES, LABELS))
    assert records("db") == {b"%08d" % number: datum.SerializeToString() for number, datum in enumerate(datums)}
    assert run("convert_mnist_data", "images", "labels", "db") == 1


def test_swapped_files_write_nothing(capsys):
    assert run("convert_mnist_data", "labels", "images", "db") == 1
    assert "labels: it is not in MNIST's format" in capsys.readouterr().err
    assert not Path("db").exists()


def test_siamese_pairs_are_labelled_by_their_classes():
    plyvel = pytest.importorskip("plyvel")
    caffelite.set_random_seed(1)
    assert run("convert_mnist_siamese_data", "images", "labels", "db") == 0
    classes = {image.tobytes(): label for image, label in zip(IMAGES, LABELS)}
    with plyvel.DB(str(Path("db").absolute())) as database:
        datums = [Datum.FromString(value) for _, value in database]
    assert (len(datums), datums[0].channels, {datum.label for datum in datums}) == (40, 2, {0, 1})
    assert all(datum.label == (classes[datum.data[:20]] == classes[datum.data[20:]]) for datum in datums)


def test_cifar_and_a_mean_that_is_written_again():
    rows = np.random.default_rng(0).integers(10, size=(6, 2, 3073), dtype=np.uint8)
    for name, batch in zip([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"], rows):
        batch.tofile(f"{name}.bin")
    assert run("convert_cifar_data", ".", "out", "lmdb") == 0
    last = Datum.FromString(records("out/cifar10_train_lmdb")[b"00009"])
    assert (last.label, last.data) == (rows[4, 1, 0], rows[4, 1, 1:].tobytes())
    for split in ("train", "test"):
        assert run("compute_image_mean", "-backend=lmdb", f"out/cifar10_{split}_lmdb", "mean") == 0
    np.testing.assert_allclose(read_blob("mean").ravel(), rows[5, :, 1:].mean(axis=0))


def test_image_sizes_are_upright(capsys):
    turned = Image.Exif()
    turned[274] = 6
    Image.new("RGB", (7, 3)).save("a b.png")
    Image.new("RGB", (7, 3)).save("c.jpg", exif=turned)
    write("list", "a b.png a.xml\nc.jpg 4\n")
    write("ids", "a b 17\nc 5\n")
    assert run("get_image_size", ".", "list", "sizes") == 0
    assert Path("sizes").read_bytes() == b"a b 3 7\nc 7 3\n"
    assert run("get_image_size", "--name_id_file=ids", ".", "list", "sizes") == 0
    write("c.jpg", "no image")
    assert run("get_image_size", ".", "list", "sizes") == 1
    assert "list:2" in capsys.readouterr().err
    assert Path("sizes").read_bytes() == b"17 3 7\n5 7 3\n"


@pytest.mark.parametrize(
    ("line", "item"), [("cat", ("cat", 1, "cat")), ("7,3", ("7", 3, "7")), ("7,3,wild cat", ("7", 3, "wild cat"))]
)
def test_label_map(line, item):
    write("classes", line)
    assert run("create_label_map", "--delimiter=,", "--include_background=true", "classes", "map") == 0
    items = text_format.Parse(Path("map").read_bytes(), LabelMap()).item
    found = [(each.name, each.label, each.display_name) for each in items]
    assert found == [("none_of_the_above", 0, "background"), item]


def deploy(layers):
    write("net", INPUT + layers)
    net = caffelite.Net("net", caffelite.TEST)
    for weights, bias in net.params.values():
        weights.data[...] = np.eye(*weights.shape)
        yield bias.data
    net.save("weights")


def test_classification(capsys):
    list(deploy('layer { name: "y" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 3 } }'))
    Image.new("RGBA", (6, 4), (30, 20, 10, 0)).save("image.png")
    write_blob("mean", np.array([0, 2, 1, 3, 20, 30]).reshape(1, 3, 1, 2))
    write("names", "blue\ngreen\nred\n")
    assert run("classification", "net", "weights", "mean", "names", "image.png") == 0
    assert capsys.readouterr().out.splitlines()[1:] == ['18.0000 - "green"', '9.0000 - "blue"', '5.0000 - "red"']


def test_ssd_detect():
    for bias in deploy(
        'layer { name: "y" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 7 } }'
    ):
        bias[:] = 0, 12, 0.75, 0.1, 0.25, 0.55, 1
    Image.new("RGB", (10, 20), (123, 117, 104)).save("image.png")
    write("list", "image.png\n")
    assert run("ssd_detect", "net", "weights", "list", "--out_file", "found") == 0
    assert Path("found").read_text(encoding="utf-8") == "image.png 12 0.75 1 5 5 20\n"


def test_early_programs_take_their_words_in_order(monkeypatch):
    lines = []
    monkeypatch.setattr(programs, "run_command", lines.append)
    run("test_net", "net", "weights", "5", "GPU", "0")
    run("finetune_net", "solver", "weights", "--logtostderr")
    assert lines == [
        ["test", "--model=net", "--weights=weights", "--iterations=5"],
        ["train", "--solver=solver", "--weights=weights", "--logtostderr"],
    ]
    assert run("train_net") == 1
