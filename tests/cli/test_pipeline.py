"""From a folder of JPEGs to features, with Caffe's command lines."""

import re

import lmdb
import numpy as np
from net_support import assert_close, dense, layer
from PIL import Image

import caffe
from caffelite.cli import main

DATA = """data_param { source: "db" backend: LMDB batch_size: 4 }
          transform_param { mean_file: "mean.binaryproto" scale: 0.01 }"""
NET = [
    layer("Data", "", "data label", DATA),
    dense("data", "fc", 2),
    layer("Accuracy", "fc label", "accuracy", "include { phase: TEST }"),
    layer("SoftmaxWithLoss", "fc label", "loss"),
]


def test_the_tools_in_a_row(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for index in range(12):
        Image.fromarray(np.uint8(rng.integers(100, size=(20, 16 + index, 3)) + index % 2 * 150)).save(f"{index}.jpg")
    (tmp_path / "list.txt").write_text("".join(f"{index}.jpg {index % 2}\n" for index in range(12)))
    (tmp_path / "net.prototxt").write_text("".join(NET))
    (tmp_path / "solver.prototxt").write_text(
        'net: "net.prototxt" base_lr: 0.01 momentum: 0.9 lr_policy: "fixed" max_iter: 30 snapshot: 15 '
        'snapshot_prefix: "run" solver_mode: CPU random_seed: 1'
    )
    extract = "extract_features run_iter_30.caffemodel net.prototxt fc,label fc_db,label_db 2 lmdb GPU 0"
    for line in (
        "convert_imageset --resize_height=8 --resize_width=8 ./ list.txt db",
        "compute_image_mean db mean.binaryproto",
        "train -solver solver.prototxt",
        "test -model net.prototxt -weights run_iter_30.caffemodel -iterations 3",
        extract,
    ):
        assert main(line.split()) == 0, line
    assert re.search(r"\] accuracy = 1\n", capsys.readouterr().err)

    with lmdb.open("fc_db", readonly=True) as database, database.begin() as transaction:
        records = dict(transaction.cursor())
    assert list(records) == [b"%010d" % index for index in range(8)]
    features = np.array([caffe.io.datum_to_array(caffe.io.caffe_pb2.Datum.FromString(r)) for r in records.values()])
    net = caffe.Net("net.prototxt", "run_iter_30.caffemodel", caffe.TEST)
    assert_close(features, np.concatenate([net.forward(["fc"])["fc"].copy() for _ in range(2)])[..., None, None])
    assert main(extract.split()) == 1 and "--force" in capsys.readouterr().err
