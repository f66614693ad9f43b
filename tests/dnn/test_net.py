"""`caffelite.dnn`. The names, ids and shapes expected here are those that OpenCV 4.14 gives."""

from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite import CaffeError, dnn

MODEL = """
input: "data" input_shape { dim: [1, 3, 6, 6] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "features"
        convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "gaussian" } bias_filler { value: 1 } } }
layer { name: "step" type: "ReLU" bottom: "features" top: "features" }
layer { name: "step" type: "Power" bottom: "features" top: "doubled" power_param { scale: 2 } }
layer { name: "crop" type: "Crop" bottom: "data" bottom: "features" top: "cropped" crop_param { axis: 2 offset: 0 } }
layer { name: "prob" type: "Softmax" bottom: "features" top: "p" }
"""
DETECTOR = b"""
input: ["offsets", "scores", "image"]
input_shape { dim: [1, 8] } input_shape { dim: [1, 4] } input_shape { dim: [1, 1, 1, 2] }
layer { name: "priors" type: "PriorBox" bottom: ["image", "image"] top: "priors" prior_box_param { min_size: 1 } }
layer { name: "out" type: "DetectionOutput" bottom: ["offsets", "scores", "priors"] top: "out"
        detection_output_param { num_classes: 2 keep_top_k: 3 confidence_threshold: 0.5 } }
"""
X = np.random.default_rng(0).normal(size=(2, 3, 7, 5)).astype(np.float32)


@pytest.fixture
def files(tmp_path):
    model, weights = tmp_path / "deploy.prototxt", tmp_path / "net.caffemodel"
    model.write_text(MODEL)
    caffelite.Net(model, caffelite.TEST).save(weights)
    return str(model), str(weights)


def run(net, x=X, name=None):
    net.setInput(x)
    return net.forward(name)


def test_outputs_are_the_callers_at_any_size(files):
    net, inputs = dnn.readNetFromCaffe(*files), [X, X[:1, :, :4], -X]
    results = [run(net, x, ["prob", "step_1"]) for x in inputs]
    for x, (prob, doubled) in zip(inputs, results):
        expected = caffelite.Net(*files, caffelite.TEST, inputs={"data": x.shape}).forward(data=x)
        np.testing.assert_allclose(prob, expected["p"], rtol=1e-5)
        np.testing.assert_allclose(doubled, expected["doubled"], rtol=1e-5)
    assert np.array_equal(net.forward(), prob) and np.array_equal(net.forward("p"), prob)


def test_a_layer_shows_its_output_before_later_layers_work_in_place(files):
    before, after, again = run(dnn.readNetFromCaffe(*files), name=["features", "step", "conv"])
    assert before.min() < 0 and np.array_equal(after, np.maximum(before, 0)) and np.array_equal(before, again)


def test_names_ids_and_profile(files, capsys):
    capsys.readouterr()
    net = dnn.readNetFromCaffe(*files)
    assert not net.empty() and not capsys.readouterr().err
    assert net.getLayerNames() == ("features", "step", "step_1", "crop", "prob")
    assert net.getUnconnectedOutLayers().tolist() == [3, 4, 5]
    assert net.getUnconnectedOutLayersNames() == ("step_1", "crop", "prob")
    assert [net.getLayerId(name) for name in ("features", "conv", "step_1", "none")] == [1, 1, 3, -1]
    assert net.getLayer(2).type == "ReLU" and net.getParam("conv", 1).shape == (4, 1)
    net.setPreferableBackend(dnn.DNN_BACKEND_OPENCV)
    net.setPreferableTarget(dnn.DNN_TARGET_CPU)
    net.enableFusion(False)
    net.enableWinograd(False)
    first = run(net)
    total, parts = net.getPerfProfile()
    assert parts.shape == (5,) and parts[0] > 0 and parts.sum() == pytest.approx(total)
    assert np.array_equal(net.forward(), first)


def test_an_input_needs_no_declared_shape(files):
    net = dnn.readNetFromCaffe(MODEL.replace("input_shape { dim: [1, 3, 6, 6] }", "").encode(), files[1])
    with pytest.raises(CaffeError, match="no shape for data"):
        net.getFLOPS([])
    for x in (X, X[:1, :, :4]):
        assert np.array_equal(run(net, x), run(dnn.readNetFromCaffe(*files), x))


def test_every_way_to_read(files):
    model, weights = files
    text, stored = (np.fromfile(path, np.uint8) for path in files)
    nets = [
        dnn.readNetFromCaffe(Path(model), caffeModel=Path(weights)),
        dnn.readNetFromCaffe(text, stored),
        dnn.readNetFromCaffe(bufferProto=MODEL.encode("utf-16"), bufferModel=bytearray(stored)),
        dnn.readNet(model, weights),
        dnn.readNet(weights, config=model),
        dnn.readNet("caffe", stored, text),
        dnn.readNet(framework="Caffe", bufferModel=stored, bufferConfig=text),
    ]
    expected = run(dnn.readNetFromCaffe(*files))
    assert all(np.array_equal(run(net), expected) for net in nets)


def test_scale_mean_and_silence():
    net = dnn.readNetFromCaffe(
        b"""input: "x" input_shape { dim: [1, 3] }
        layer { name: "flat" type: "Reshape" bottom: "x" top: "y" reshape_param { shape { dim: -1 } } }
        layer { name: "end" type: "Silence" bottom: "y" }"""
    )
    net.setInput(np.ones((1, 3, 1, 1), np.uint8), "x", 2, (1, 2, 3, 0))
    assert net.forward().tolist() == [[0], [-2], [-4]]
    net.setInput(np.ones((1, 3, 1, 1)), mean=5)
    assert net.forward().tolist() == [[-4], [1], [1]]


def test_blobs_can_be_assigned_where_the_file_has_none(files):
    extra = 'layer { name: "ab" type: "Convolution" bottom: "p" top: "ab" convolution_param { %s } }'
    Path(files[0]).write_text(MODEL + extra % "num_output: 1 kernel_size: 1")
    net = dnn.readNetFromCaffe(*files)
    with pytest.raises(CaffeError, match='"ab" has no weights'):
        run(net)
    for value in (2, 3):
        net.getLayer(net.getLayerId("ab")).blobs = [np.full((1, 4), value, np.float32)]
        np.testing.assert_allclose(run(net), np.full((2, 1, 5, 3), value), rtol=1e-5)
    with pytest.raises(CaffeError, match="has blobs of the shapes"):
        net.getLayer("ab").blobs = [np.ones(5)]


def test_detections_go_by_image_and_then_by_score():
    net = dnn.readNetFromCaffe(DETECTOR.replace(b"num_classes: 2", b"num_classes: 2 background_label_id: -1"))
    net.setInput(np.zeros((2, 8)), "offsets")
    net.setInput([[0.6, 0, 0, 0.7], [0.9, 0, 0, 0.8]], "scores")
    assert net.forward()[0, 0, :4, :2].tolist() == [[0, 1], [0, 0], [1, 0], [1, 1]]


def test_detections_are_padded_with_zeros():
    net = dnn.readNetFromCaffe(DETECTOR)
    net.setInput(np.zeros((2, 8)), "offsets")
    for score, rows in ((0.75, [[1, 1, 0.75, 0.5, 0, 1, 1]]), (0.25, [])):
        net.setInput([[0, 0, 0, 0], [0, 0, 0, score]], "scores")
        assert net.forward().tolist() == [[rows + [[0] * 7] * (6 - len(rows))]]


class CentreCrop:
    def __init__(self, params, blobs):
        assert params == {"axis": 2, "offset": 0} and not blobs

    def getMemoryShapes(self, inputs):
        return [inputs[0][:2] + inputs[1][2:]]

    def forward(self, inputs):
        return [inputs[0][:, :, 1:-1, 1:-1]]


class Total:
    def __init__(self, params, blobs):
        self.total = sum(blob.sum() for blob in blobs)

    def getMemoryShapes(self, inputs):
        return [[1, 1]]

    def forward(self, inputs):
        return [self.total]


def test_custom_layers_replace_built_in_ones_only_here(files):
    dnn.registerLayer("Crop", CentreCrop)
    dnn.registerLayer("Total", Total)
    try:
        assert np.array_equal(run(dnn.readNetFromCaffe(*files), name="crop"), X[:, :, 1:-1, 1:-1])
        source = caffelite.Net(*files, caffelite.TEST, inputs={"data": X.shape})
        assert np.array_equal(source.forward(data=X)["cropped"], X[:, :, :-2, :-2])
        text = b'input: "x" input_shape { dim: 1 } layer { name: "conv" type: "Total" bottom: "x" top: "y" }'
        total = run(dnn.readNetFromCaffe(text, files[1]))
        assert total.item() == pytest.approx(4 + source.params["conv"][0].data.sum())
    finally:
        dnn.unregisterLayer("Crop")
        dnn.unregisterLayer("Total")
    assert np.array_equal(run(dnn.readNetFromCaffe(*files), name="crop"), X[:, :, :-2, :-2])


def test_mistakes(files):
    net = dnn.readNetFromCaffe(*files)
    for mistake, message in (
        (net.forward, "call setInput"),
        (lambda: run(net, name="prop"), 'Did you mean "prob"'),
        (lambda: net.setInput(X, "date"), 'Did you mean "data"'),
        (lambda: net.setInput(None), "array of numbers"),
        (lambda: run(net, X[:, :2]), '"conv".*2 channels'),
        (lambda: net.getLayer(-1), "from 0 to 5"),
        (lambda: dnn.readNet("m.onnx"), "takes a .caffemodel"),
        (lambda: dnn.readNetFromCaffe(*files[::-1]), "net.caffemodel"),
        (lambda: dnn.readNetFromCaffe(3), "path or a buffer"),
    ):
        with pytest.raises(CaffeError, match=message):
            mistake()
    assert run(net).shape == (2, 4, 5, 3)
