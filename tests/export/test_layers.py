"""Each layer, exported and run in each runtime at sizes that the export never saw."""

import numpy as np
import onnx
import pytest
from export_cases import CASES, declaration, grown, random_feed, with_random_weights
from gradient_check import layer
from onnx_runtimes import RUNTIMES, opencv

import caffelite
from caffelite.formats.prototxt import parse_net
from caffelite.onnx.exporting.model import CONVERTERS


def agree(text, shapes, feeds, folder, runtime, fixed=False):
    """Export with random weights, and compare both engines on each feed. Returns our last outputs."""
    message = parse_net(declaration(shapes) + text, "net")
    path, weights = folder / "net.onnx", with_random_weights(message, folder / "weights")
    assert caffelite.export_onnx(message, weights, path, inputs=shapes if fixed else None, force=True) <= 1e-4
    onnx.checker.check_model(path, full_check=True)
    run = runtime(path)
    for feed in feeds:
        sizes = {name: values.shape for name, values in feed.items()}
        ours = caffelite.Net(message, caffelite.TEST, weights=weights, inputs=sizes).forward(**feed)
        for expected, found in zip(ours.values(), run(feed, list(ours)), strict=True):
            assert found.shape == expected.shape
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)
    return ours


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(("text", "shapes", "growth"), CASES)
def test_layer(text, shapes, growth, runtime, tmp_path):
    if runtime is opencv and '"ROIPooling"' in text:
        pytest.skip("OpenCV has no MaxRoiPool")
    feeds = [random_feed(grown(shapes, own), batch) for own, batch in zip(growth, (1, 5, 2, 1))]
    declared = {name: (4, *shape) for name, shape in shapes.items()}
    agree(text, declared, feeds, tmp_path, runtime)
    agree(text, declared, feeds[:1], tmp_path, runtime, fixed=True)


def test_every_converter_has_a_test():
    tested = {own.id for own in CASES} | {"DetectionOutput", "LSTMUnit"}
    assert tested == set(CONVERTERS), "each converter needs a case in export_cases.py"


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
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_recurrent_state(text, shapes, runtime, tmp_path):
    feed = {name: random_feed({name: shape[1:]}, shape[0])[name] for name, shape in shapes.items()}
    agree(text, shapes, [feed], tmp_path, runtime)


@pytest.mark.parametrize(
    ("settings", "sets", "more", "fork"),
    [
        ("code_type: CENTER_SIZE keep_top_k: 9 nms_param { top_k: 20 }", 1, {}, "ssd"),
        ("code_type: CENTER_SIZE clip: true background_label_id: -1", 1, {}, "ssd"),
        ("code_type: CORNER_SIZE share_location: false background_label_id: 1 keep_top_k: 30", 3, {}, "ssd"),
        ("code_type: CORNER variance_encoded_in_target: true", 1, {}, "ssd"),
        ("code_type: CENTER_SIZE", 1, {}, "textboxes"),
        ("code_type: CENTER_SIZE normalized_bbox: false clip: true", 1, {"x": 1}, "ssd"),
        ("code_type: CENTER_SIZE objectness_score: 0.2", 1, {"objectness": 6}, "ssd"),
        ("code_type: CENTER_SIZE objectness_score: 0.2 keep_top_k: 20", 1, {"objectness": 6, "first": 12}, "ssd"),
    ],
)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_detections(settings, sets, more, fork, runtime, tmp_path):
    channels = {"x": 1, "offsets": 12 * sets, "scores": 9} | more
    flat = {name: name if name == "x" else f"flat_{name}" for name in channels}
    text = layer("PriorBox", "x x", "priors", "prior_box_param { min_size: 2 aspect_ratio: 2 }")
    text += "".join(layer("Flatten", name, flat[name]) for name in list(channels)[1:])
    text += layer(
        "DetectionOutput",
        " ".join(["flat_offsets flat_scores priors", *map(flat.get, more)]),
        settings=f'fork: "{fork}" detection_output_param {{ num_classes: 3 confidence_threshold: 0.5 {settings} }}',
    )
    shapes = {name: (count, 4, 5) for name, count in channels.items()}
    nothing = random_feed(shapes, 2) | {"scores": np.zeros((2, 9, 4, 5), np.float32)}
    feeds = [nothing, random_feed(grown(shapes, (-3, -4)), 1), random_feed(grown(shapes, (1, 3)), 4)]
    ours = agree(text, {name: (1, *shape) for name, shape in shapes.items()}, feeds, tmp_path, runtime)
    assert set(ours["y"][0, 0, :, 0]) == {0, 1, 2, 3} and ours["y"].shape[2] >= 10
