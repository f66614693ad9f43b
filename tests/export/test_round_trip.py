"""Each layer that the export writes, but for the detectors', is imported again."""

import numpy as np
import pytest
from export_cases import CASES, declaration, grown, random_feed, with_random_weights
from gradient_check import layer

import caffelite
from caffelite.formats.prototxt import parse_net, read_net

DETECTORS = ("Proposal", "PSROIPooling", "YoloDetectionOutput", "Yolov3DetectionOutput")


def there_and_back(text, shapes, folder, fixed=False):
    """The net and its weights, and what the import makes of their export."""
    message = parse_net(declaration(shapes) + text, "net")
    weights = with_random_weights(message, folder / "weights")
    path = folder / "net.onnx"
    caffelite.export_onnx(message, weights, path, inputs=shapes if fixed else None, verify=False, force=True)
    return message, weights, caffelite.import_onnx(path, folder, force=True)


def assert_alike(message, weights, result, feed):
    sizes = {name: values.shape for name, values in feed.items()}
    expected = caffelite.Net(message, caffelite.TEST, weights=weights, inputs=sizes).forward(**feed)
    found = caffelite.Net(result.model, caffelite.TEST, weights=result.weights, inputs=sizes).forward(**feed)
    for name, values in expected.items():
        own = found.get(name, found.get(f"{name}_out", feed.get(name)))
        assert own.shape == values.shape
        np.testing.assert_allclose(own, values, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("text", "shapes", "growth"), [own for own in CASES if own.id not in DETECTORS])
def test_layer_comes_back(text, shapes, growth, tmp_path):
    declared = {name: (4, *shape) for name, shape in shapes.items()}
    for fixed in (True, False):
        *source, result = there_and_back(text, declared, tmp_path, fixed)
        assert_alike(*source, result, random_feed(shapes, 4))
    if not result.limits:
        assert_alike(*source, result, random_feed(grown(shapes, growth[-1]), 3))


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (
            layer("LSTM", "x cont s h c", "y h1 c1", "recurrent_param { num_output: 4 expose_hidden: true }"),
            {"x": (5, 2, 3), "cont": (5, 2), "s": (2, 6), "h": (1, 2, 4), "c": (1, 2, 4)},
        ),
        (layer("LSTMUnit", "c x cont", "c1 h"), {"c": (1, 2, 3), "x": (1, 2, 12), "cont": (1, 2)}),
    ],
)
def test_recurrent_state_comes_back(text, shapes, tmp_path):
    feed = {name: random_feed({name: shape[1:]}, shape[0])[name] for name, shape in shapes.items()}
    assert_alike(*there_and_back(text, shapes, tmp_path), feed)


def test_a_plain_net_comes_back_with_its_layers_and_their_names(tmp_path):
    text = """
    layer { name: "conv1" type: "Convolution" bottom: "x" top: "c" convolution_param { num_output: 4 kernel_size: 3 } }
    layer { name: "bn1" type: "BatchNorm" bottom: "c" top: "c" }
    layer { name: "bn1/scale" type: "Scale" bottom: "c" top: "c" scale_param { bias_term: true } }
    layer { name: "relu1" type: "ReLU" bottom: "c" top: "c" }
    layer { name: "pool1" type: "Pooling" bottom: "c" top: "p" pooling_param { kernel_size: 3 stride: 2 } }
    layer { name: "pool2" type: "Pooling" bottom: "p" top: "q"
            pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 } }
    layer { name: "pool3" type: "Pooling" bottom: "q" top: "r" pooling_param { pool: AVE global_pooling: true } }
    layer { name: "fc" type: "InnerProduct" bottom: "r" top: "fc" inner_product_param { num_output: 3 } }
    layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }
    """
    message, _, result = there_and_back(text, {"x": (2, 3, 14, 18)}, tmp_path)
    before, after = (
        [(own.name, own.type) for own in net.message.layer[1:]] for net in (message, read_net(result.model))
    )
    assert after == before and not result.limits and not result.fork_layers


def test_crops_follow_the_size_after_a_round_trip(tmp_path):
    text = """
    layer { name: "a" type: "Pooling" bottom: "x" top: "a" pooling_param { kernel_size: 3 stride: 2 pad: 1 } }
    layer { name: "b" type: "Pooling" bottom: "x" top: "b" pooling_param { kernel_size: 2 stride: 2 } }
    layer { name: "c" type: "Crop" bottom: "a" bottom: "b" top: "c" }
    layer { name: "d" type: "Deconvolution" bottom: "c" top: "d"
            convolution_param { num_output: 2 kernel_size: 4 stride: 2 } }
    layer { name: "e" type: "Crop" bottom: "d" bottom: "x" top: "e" crop_param { offset: 1 } }
    """
    assert_alike(*there_and_back(text, {"x": (1, 2, 8, 10)}, tmp_path), random_feed({"x": (2, 13, 16)}, 2))
