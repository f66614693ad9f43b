import copy
import csv

import numpy as np
import pytest

import caffelite
from caffelite.cli import main
from caffelite.data.writer import write_images
from caffelite.errors import CaffeError
from caffelite.methods.dropout.study import VARIANTS, variant_of
from caffelite.methods.experiment import Experiment, Runs
from caffelite.methods.feeding import score, shuffled_rows
from caffelite.methods.surgery import weighted_layers
from caffelite.methods.transfer.study import only_classes
from caffelite.proto.caffe_pb2 import LayerParameter

pytest.importorskip("matplotlib")

NET = """
layer { name: "data" type: "Data" top: "data" top: "label" transform_param { scale: 0.004 }
        data_param { source: "db" backend: LMDB batch_size: 16 } }
layer { name: "=<b>$a" type: "InnerProduct" bottom: "data" top: "a"
        inner_product_param { num_output: 16 weight_filler { type: "msra" } } }
layer { name: "bn" type: "BatchNorm" bottom: "a" top: "a" }
layer { name: "bn" type: "ReLU" bottom: "a" top: "a" }
layer { name: "b" type: "InnerProduct" bottom: "a" top: "b"
        inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "b" bottom: "label" top: "loss" }
"""
SOLVER = 'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 40 test_iter: 4 test_interval: 20 '


@pytest.fixture(autouse=True)
def workplace(tmp_path, in_empty_folder):
    labels = np.arange(64) % 4
    images = np.random.default_rng(0).integers(0, 60, (64, 1, 4, 4), np.uint8)
    images[np.arange(64), 0, labels] += 190
    write_images(tmp_path / "db", images, labels, "lmdb", False)
    (tmp_path / "net.prototxt").write_text(NET)
    (tmp_path / "solver.prototxt").write_text(SOLVER)


@pytest.fixture
def trained(monkeypatch):
    """Each run's solver, with copies of its weights from before and after."""
    runs, train = [], Runs.train

    def weights(solver):
        return {name: [blob.data.copy() for blob in blobs] for name, blobs in solver.net.params.items()}

    def recording(record, solver, *rest):
        before = weights(solver)
        train(record, solver, *rest)
        runs.append((solver, before, weights(solver)))

    monkeypatch.setattr(Runs, "train", recording)
    return runs


def same(first, second, *names):
    return all(np.array_equal(a, b) for name in names for a, b in zip(first[name], second[name]))


def test_each_treatment_copies_and_freezes_what_it_should(trained, tmp_path):
    study = caffelite.study_transfer("solver.prototxt", seeds=1, classes_a=[0, 3])
    assert [run.treatment for run in study.runs] == ["baseA", "baseB", "BnB", "BnB+", "AnB", "AnB+"]
    bases = {"A": trained[0][2], "B": trained[1][2]}
    for run, (_, before, after) in zip(study.runs[2:], trained[2:]):
        base = bases[run.treatment[0]]
        assert same(before, base, "=<b>$a", "bn")
        assert not same(before, base, "b")
        for name in ("=<b>$a", "bn"):
            assert same(after, base, name) != run.treatment.endswith("+")
    assert study.accuracies("baseB").tolist() == [1]
    assert "=&lt;b&gt;$a" in study.report.read_text(encoding="utf-8")
    assert len(list(csv.reader((tmp_path / "transfer-study/runs.csv").read_text().splitlines()))) == 7


def test_a_study_continues_from_its_finished_runs(trained, tmp_path):
    first = caffelite.study_transfer("solver.prototxt", seeds=1)
    next((tmp_path / "transfer-study/runs").glob("A1B+-*")).unlink()
    weights = trained[-1][2]
    trained.clear()
    assert caffelite.study_transfer("solver.prototxt", seeds=1) == first
    assert len(trained) == 1
    assert same(trained[0][2], weights, *weights)
    (tmp_path / "solver.prototxt").write_text(SOLVER + "momentum: 0.5")
    with pytest.raises(CaffeError, match="--force"):
        caffelite.study_transfer("solver.prototxt", seeds=1)


def test_the_dropout_variants_differ_as_named(trained, capsys):
    flags = "--solver solver.prototxt --seeds 1 --train_size 32 --max_norm 0.5 --samples 3"
    assert main(["study", "dropout", *flags.split()]) == 0
    assert "Run 4 of 4" in capsys.readouterr().err
    assert [solver.param.weight_decay > 0 for solver, _, _ in trained] == [False, True, False, False]
    assert [solver.net.layer_dict["b_dropout"].ratio for solver, _, _ in trained] == [0, 0, 0.5, 0.5]
    assert [np.linalg.norm(after["b"][0], axis=1).max() < 0.5001 for _, _, after in trained] == [False] * 3 + [True]
    assert all(same(before, trained[0][1], "b") for _, before, _ in trained)

    study = caffelite.study_dropout("solver.prototxt", seeds=1, train_size=32, max_norm=0.5, samples=3)
    assert len(trained) == 4
    assert study.curves("dropout", "iteration").tolist() == [[20, 40]]
    assert list(study.runs[2].averaged) == [1, 2, 3]
    ordinary = caffelite.get_solver("solver.prototxt")
    ordinary.net.share_with(trained[0][0].net)
    ordinary.test_all()
    assert study.runs[0].curve[-1].test_loss == pytest.approx(ordinary.test_scores[0]["loss"][0], rel=1e-4)
    assert {"curves.png", "curves.csv", "averaging.png", "averaging.csv"} < {
        p.name for p in study.report.parent.iterdir()
    }


def test_a_nets_own_dropout_and_limits_are_used():
    layers = [
        LayerParameter(name="a", type="InnerProduct", param=[{"max_norm": 7}]),
        LayerParameter(name="drop", type="Dropout", dropout_param={"dropout_ratio": 0.25}),
        LayerParameter(name="b", type="InnerProduct"),
    ]
    original = copy.deepcopy(layers)
    assert variant_of(layers, VARIANTS["dropout and max-norm"])[::2] == layers[::2]
    plain = variant_of(layers, VARIANTS["no dropout"])
    assert (plain[0].param[0].max_norm, plain[1].dropout_param.dropout_ratio) == (0, 0)
    assert layers == original


def test_a_half_has_its_classes_in_the_streams_order():
    stream = ({"x": np.arange(start, start + 5), "y": np.arange(start, start + 5) % 4} for start in range(0, 40, 5))
    batches = [batch["x"].tolist() for batch in only_classes(stream, "y", [1, 2], 6)]
    assert batches == [[1, 2, 5, 6, 9, 10], [13, 14, 17, 18, 21, 22], [25, 26, 29, 30, 33, 34]]


def test_each_epoch_has_each_row_once():
    batches = shuffled_rows(np.arange(6), 4, seed=0)
    rows = np.concatenate([next(batches) for _ in range(3)])
    assert sorted(rows[:6]) == sorted(rows[6:]) == list(range(6))


def test_score():
    assert score(np.array([[0.5, 0.25, 0.25]] * 2), np.array([0, 2])) == pytest.approx((0.5, 1.5 * np.log(2)))


def test_companions_count_with_their_layer():
    kinds = ["BatchNorm", "Convolution", "Scale", "ReLU", "InnerProduct", "InnerProduct"]
    layers = [LayerParameter(name=str(index), type=kind) for index, kind in enumerate(kinds)]
    assert weighted_layers(layers, set("01245")) == [["1", "0", "2"], ["4"], ["5"]]


def test_refusals(tmp_path):
    with pytest.raises(CaffeError, match="from 1 to 1"):
        caffelite.study_transfer("solver.prototxt", layers=[2])
    with pytest.raises(CaffeError, match=r"\[9\]"):
        caffelite.study_transfer("solver.prototxt", classes_a=[0, 9])
    (tmp_path / "solver.prototxt").write_text(SOLVER.replace("test_iter: 4", ""))
    with pytest.raises(CaffeError, match="needs a test net"):
        Experiment("solver.prototxt", 1)
