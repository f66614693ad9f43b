"""bf16 through each interface that users call."""

import numpy as np
import pytest
from solver_cases import INPUTS, LOSS, assert_same_weights, dense, make_solver, weights_of, write_run

import caffelite
from caffelite import dnn
from caffelite.backends.cpu import target
from caffelite.cli import main

DEPLOY = """input: "data" input_shape { dim: 2 dim: 32 dim: 9 dim: 11 }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 32 kernel_size: 3 dilation: 2 weight_filler { type: "xavier" } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "out" type: "Convolution" bottom: "conv" top: "out"
        convolution_param { num_output: 16 kernel_size: 1 weight_filler { type: "xavier" } } }
"""
WIDE_NET = INPUTS.replace("dim: 5", "dim: 16") + dense("hidden", "data", 32) + dense("out", "hidden", 3) + LOSS


@pytest.fixture(autouse=True)
def in_a_folder_with_pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(target, "PAIRS_ARE_QUICKER", True)
    (tmp_path / "deploy.prototxt").write_text(DEPLOY)
    caffelite.Net("deploy.prototxt", caffelite.TEST).save("weights.caffemodel")


def image(*size):
    return np.random.default_rng(0).normal(size=(2, 32, *(size or (9, 11)))).astype(np.float32)


def predict(x, **options):
    net = caffelite.Net("deploy.prototxt", "weights.caffemodel", caffelite.TEST, **options)
    net.blobs["data"].reshape(*x.shape)
    return net, net.forward(data=x)["out"].copy()


def assert_rounded(got, want):
    assert 1e-4 < np.linalg.norm(got - want) / np.linalg.norm(want) < 1e-2


@pytest.mark.parametrize("size", [(9, 11), (30, 17)])
def test_a_net_rounds_only_when_asked_and_shows_float32(size):
    (exact, want), (net, got) = predict(image(*size)), predict(image(*size), precision="bf16")
    assert_rounded(got, want)
    assert_rounded(net.blobs["conv"].data, exact.blobs["conv"].data)
    assert (net.blobs["conv"].data.view(np.uint32) & 0xFFFF).any()
    assert_same_weights(net, exact)
    np.testing.assert_array_equal(net.forward()["out"], got)  # although this pass keeps "conv"
    net.precision = "float32"
    np.testing.assert_array_equal(net.forward()["out"], want)


def test_a_write_to_the_weights_reaches_their_rounded_copies():
    net, before = predict(image(), precision="bf16")
    net.params["conv"][0].data[...] *= 2
    np.testing.assert_array_equal(net.forward()["out"], 2 * before)


def test_an_unknown_precision_is_refused():
    with pytest.raises(caffelite.CaffeError, match='precision is \'fp16\'; it must be "float32" or "bf16"'):
        predict(image(), precision="fp16")


def test_opencvs_half_precision_target():
    net = dnn.readNetFromCaffe("deploy.prototxt", "weights.caffemodel")
    for chosen, precision in ((dnn.DNN_TARGET_CPU_FP16, "bf16"), (dnn.DNN_TARGET_CPU, "float32")):
        net.setPreferableTarget(chosen)
        net.setInput(image())
        np.testing.assert_array_equal(net.forward(), predict(image(), precision=precision)[1])


def test_updates_too_small_for_bf16_reach_the_weights():
    solvers = [make_solver("base_lr: 1e-4", WIDE_NET, precision=precision) for precision in ("bf16", "float32")]
    before = weights_of(solvers[0].net)[0]
    for solver in solvers:
        solver.step(3)
    got, want = (weights_of(solver.net)[0] - before for solver in solvers)
    assert np.linalg.norm(want) < 2**-9 * np.linalg.norm(before)
    assert_rounded(got, want)


@pytest.mark.parametrize("first", ["bf16", "float32"])
def test_a_snapshot_resumes_in_either_precision(first):
    path = write_run()
    with open("net.prototxt") as file:
        text = file.read().replace("num_output: 7", "num_output: 32").replace("batch_size: 4", "batch_size: 16")
    with open("net.prototxt", "w") as file:
        file.write(text)
    assert main(["train", "--solver", path, "--precision", first]) == 0
    whole = caffelite.Net("net.prototxt", "saved/tiny_iter_12.caffemodel", caffelite.TRAIN)
    for second in ("bf16", "float32"):
        solver = caffelite.SGDSolver(path, precision=second)
        solver.param.snapshot = 0
        solver.restore("saved/tiny_iter_4.solverstate")
        solver.step(8)
        if second == first:
            assert_same_weights(solver.net, whole)
        else:
            assert 0 < np.abs(weights_of(solver.net)[0] - weights_of(whole)[0]).max() < 1e-3


def test_the_plan_shows_the_precision(capsys):
    assert main(["time", "--model", "deploy.prototxt", "--precision", "bf16", "--plan", "--iterations", "1"]) == 0
    assert "precision=bf16" in capsys.readouterr().out
