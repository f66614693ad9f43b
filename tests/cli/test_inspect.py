"""The summary and time commands."""

import re
from pathlib import Path

from net_support import conv, dense, layer, source

from caffelite.cli import main
from caffelite.summary import summarize

FILES = Path(__file__).parents[1] / "files"
HEAD = dense("data", "fc", 10) + layer("SoftmaxWithLoss", "fc label", "loss")


def data_net(folder, database, extra=""):
    settings = f'data_param {{ source: "{database}" batch_size: 8 }} {extra}'
    (folder / "net.prototxt").write_text(layer("Data", "", "data label", settings) + HEAD)
    return folder / "net.prototxt"


def test_summary_of_a_fragment(capsys):
    assert main(["summary", FILES / "fc6-fragment.prototxt", "--input", "pool5=10,256,6,6"]) == 0
    table, log = capsys.readouterr()
    assert re.search(r"fc6 +InnerProduct +10 x 4096 +37,752,832 +755.0 M +144.2 MiB", table)
    assert re.search(r"Total +54,534,144 +1.1 G", table) and not log


def test_summary_without_the_data(tmp_path, capsys):
    model = data_net(tmp_path, "absent", "transform_param { crop_size: 6 }")
    assert summarize(model)[0].tops == {"data": (8, 3, 6, 6), "label": (8,)}
    model = data_net(tmp_path, "absent")
    assert main(["summary", model]) == 1
    assert "--input data=8,C,H,W" in capsys.readouterr().err
    data, fc, _ = summarize(model, inputs={"data": (2, 1, 5, 5)})
    assert (data.type, data.tops["label"], fc.parameters, fc.flops) == ("Data", (2,), 260, 1000)


def test_summary_of_layers_that_need_neither_bottoms_nor_data(tmp_path):
    cont = layer("ContinuationIndicator", "", "cont", "continuation_indicator_param { time_step: 7 batch_size: 3 }")
    learned = layer("Parameter", "", "p", "parameter_param { shape { dim: 5 } }")
    (tmp_path / "net.prototxt").write_text(cont + learned)
    first, second = summarize(tmp_path / "net.prototxt")
    assert (first.tops, second.parameters) == ({"cont": (7, 3)}, 5)


def test_summary_reads_the_data_that_is_there(tmp_path):
    assert len(summarize(data_net(tmp_path, (FILES / "raw-lmdb").as_posix()))[0].tops["data"]) == 4


def test_summary_of_a_net_too_large_to_run(tmp_path, monkeypatch):
    monkeypatch.setattr("caffelite.support.host.memory_limit", lambda: 100)
    (tmp_path / "net.prototxt").write_text(source("x", 1, 100) + dense("x", "y", 10))
    assert summarize(tmp_path / "net.prototxt")[1].memory == 4 * (1010 + 10)


def test_time(tmp_path, capsys):
    trunk = source("x", 2, 3, 8, 8) + conv("x", "data", 4, 3) + layer("ReLU", "data", "data", name="relu")
    (tmp_path / "net.prototxt").write_text(trunk + source("label", 2) + HEAD)
    assert main(["time", "-model", tmp_path / "net.prototxt", "-iterations=2", "-phase", "TEST"]) == 0
    table, log = capsys.readouterr()
    assert len(re.findall(r"\] Iteration: \d forward-backward time: \S+ ms\.", log)) == 2
    assert float(re.search(r"\]         fc\tbackward: (\S+) ms\.", log)[1]) > 0
    assert "] Average Forward-Backward: " in log
    assert re.search(r"forward +data \+ relu +[\d.]+ +[\d.]+% +[\d.]+\n", table)
