"""What scripts written for Caffe do."""

import numpy as np
from net_support import assert_close, build, conv, dense, layer, noise, python, source
from PIL import Image

import caffe
from caffe import layers as L

TRUNK = [conv("data", "conv", 4, 3), layer("ReLU", "conv", "conv", name="relu")]
CLOUDS = python("TwoClouds", "", "data label", param="16")


def solver_for(folder, net):
    (folder / "net.prototxt").write_text(net)
    net = (folder / "net.prototxt").as_posix()
    (folder / "solver.prototxt").write_text(f'net: "{net}" base_lr: 0.05 lr_policy: "fixed"')
    caffe.set_random_seed(1)
    return caffe.SGDSolver(str(folder / "solver.prototxt"))


def losses(solver, steps):
    return [(solver.step(1), solver.net.blobs["loss"].data.item())[1] for _ in range(steps)]


def test_classify_with_a_transformer(tmp_path):
    net = build(source("data", 10, 3, 5, 5), dense("data", "fc", 3), layer("Softmax", "fc", "prob"))
    net.params["fc"][0].data[...] = np.eye(3).repeat(25, axis=1) / 2550
    net.params["fc"][1].data[...] = 0
    Image.new("RGB", (20, 12), (250, 30, 10)).save(tmp_path / "red.png")
    transformer = caffe.io.Transformer({"data": net.blobs["data"].data.shape})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_raw_scale("data", 255)
    transformer.set_channel_swap("data", (2, 1, 0))
    net.blobs["data"].reshape(1, 3, 5, 5)
    net.blobs["data"].data[...] = transformer.preprocess("data", caffe.io.load_image(str(tmp_path / "red.png")))
    odds = np.exp(np.array([[10, 30, 250]]) / 102)
    assert_close(net.forward()["prob"], odds / odds.sum())


def test_surgery_from_inner_product_to_convolution(tmp_path):
    net = build(source("data", 1, 3, 6, 6), *TRUNK, dense("conv", "fc", 5))
    net.save(str(tmp_path / "w.caffemodel"))
    sliding = build(
        source("data", 1, 3, 9, 9), *TRUNK, conv("conv", "fc-conv", 5, 4), weights=tmp_path / "w.caffemodel"
    )
    sliding.params["fc-conv"][0].data.flat = net.params["fc"][0].data.flat
    sliding.params["fc-conv"][1].data[...] = net.params["fc"][1].data
    image = noise([1, 3, 9, 9])
    assert_close(sliding.forward(data=image)["fc-conv"][..., 2, 1], net.forward(data=image[..., 2:8, 1:7])["fc"])


def test_a_deepdream_step():
    net = build("force_backward: true\n", source("data", 1, 3, 6, 6), *TRUNK, dense("conv", "fc", 5))
    src, dst = net.blobs["data"], net.blobs["conv"]
    src.reshape(1, 3, 11, 9)  # which the classifier on top could not take
    src.data[0] = noise([3, 11, 9])
    net.forward(end="relu")
    dst.diff[:] = dst.data
    net.backward(start="relu")
    expected, filters = np.zeros(src.data.shape), net.params["conv"][0].data
    for i, j in np.ndindex(3, 3):
        expected[..., i : i + 9, j : j + 7] += np.einsum("nohw,oc->nchw", dst.data, filters[..., i, j])
    assert_close(src.diff, expected)
    energy = np.sum(dst.data**2)
    src.data[:] += 0.1 * src.diff
    assert np.sum(net.forward(end="relu")["conv"] ** 2) > energy


def test_fine_tuning(tmp_path):
    base = build(source("data", 1, 4), dense("data", "fc1", 8), dense("fc1", "fc2", 5))
    base.save(str(tmp_path / "base.caffemodel"))
    frozen = dense("data", "fc1", 8, "param { lr_mult: 0 } param { lr_mult: 0 }")
    solver = solver_for(
        tmp_path, CLOUDS + frozen + dense("fc1", "new", 2) + layer("SoftmaxWithLoss", "new label", "loss")
    )
    solver.net.copy_from(str(tmp_path / "base.caffemodel"))
    history = losses(solver, 200)
    assert np.mean(history[-10:]) < 0.2
    assert np.array_equal(solver.net.params["fc1"][0].data, base.params["fc1"][0].data)


def test_python_data_and_loss_layers(tmp_path):
    solver = solver_for(
        tmp_path, CLOUDS + dense("data", "y", 1) + python("SquaredError", "y label", "loss", "loss_weight: 1")
    )
    net = solver.net
    weights, bias = (blob.data.copy() for blob in net.params["y"])
    solver.step(1)
    x, label = net.blobs["data"].data, net.blobs["label"].data
    assert_close(net.blobs["y"].data, x @ weights.T + bias)
    assert_close(net.params["y"][0].diff, 0.05 * (net.blobs["y"].data - label).T @ x / 16)
    assert_close(net.params["y"][0].data, weights - net.params["y"][0].diff)
    assert losses(solver, 100)[-1] < 0.02


def test_a_net_spec_net_trains(tmp_path):
    spec = caffe.NetSpec()
    spec.data, spec.label = L.Python(ntop=2, module="net_support", layer="TwoClouds", param_str="16")
    spec.hidden = L.InnerProduct(spec.data, num_output=8, weight_filler={"type": "xavier"})
    spec.relu = L.ReLU(spec.hidden, in_place=True)
    spec.score = L.InnerProduct(spec.relu, num_output=2, weight_filler={"type": "xavier"})
    spec.loss = L.SoftmaxWithLoss(spec.score, spec.label)
    assert losses(solver_for(tmp_path, str(spec.to_proto())), 150)[-1] < 0.1
