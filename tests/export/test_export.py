"""The export as a whole: names, refusals, and the command."""

import sys

import numpy as np
import onnx
import pytest
from gradient_check import layer
from onnx_runtimes import RUNTIMES

import caffelite
from caffelite.cli import main
from caffelite.onnx.exporting.model import CONVERTERS

INPUT = 'input: "x" input_shape { dim: [10, 3, 4, 4] }\n'
DENSE = layer("InnerProduct", settings='inner_product_param { num_output: 2 weight_filler { type: "xavier" } }')


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Runs the command on a net, with the weights of DENSE. Returns the status and what it printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.prototxt").write_text(INPUT + DENSE)
    caffelite.Net("net.prototxt", caffelite.TEST).save("net.caffemodel")

    def run(layers, *flags, weights="net.caffemodel"):
        (tmp_path / "net.prototxt").write_text(INPUT + layers)
        capsys.readouterr()
        status = main(
            [
                "export",
                "--model",
                "net.prototxt",
                "--output",
                "net.onnx",
                *flags,
                *["-weights", weights][: 2 * bool(weights)],
            ]
        )
        return status, "".join(capsys.readouterr())

    return run


def declared():
    graph = onnx.load("net.onnx").graph
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }


def test_names_are_the_blobs_and_the_batch_is_dynamic(export):
    status, text = export(DENSE + layer("ReLU", "y", "y"))
    assert status == 0 and "agrees within" in text
    assert 'net.prototxt:2: layer "l": this layer fixes the height and width of "x"' in text
    assert declared() == {"x": ["batch", 3, 4, 4], "y": ["batch", 2]}


def pooling(kernel, stride, bottom="x", top="y"):
    return layer("Pooling", bottom, top, f"pooling_param {{ kernel_size: {kernel} stride: {stride} }}")


def test_height_and_width_are_dynamic_unless_given(export):
    layers = layer("ReLU", "x", "r") + pooling(3, 2)
    status, text = export(layers, weights=None)
    assert status == 0 and "fixes" not in text
    image = ["batch", 3, "height", "width"]
    assert declared() == {"x": image, "r": image, "y": ["batch", 3, 0, 0]}
    assert export(layers, "--force", "--input", "x=1,3,6,9", weights=None)[0] == 0
    assert declared() == {"x": ["batch", 3, 6, 9], "r": ["batch", 3, 6, 9], "y": ["batch", 3, 3, 4]}


def test_each_axis_is_fixed_on_its_own(export):
    status, text = export(layer("Reshape", settings="reshape_param { shape { dim: [0, 12, 1, 0] } }"), weights=None)
    assert status == 0 and 'fixes the height of "x"' in text
    assert declared()["x"] == ["batch", 3, 4, "width"]


UP_AGAIN = layer("Interp", "small", "large", "interp_param { zoom_factor: 3 }") + layer("Eltwise", "x large")


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("layers", "flags", "taken", "refused"),
    [
        (pooling(2, 2), ["--input", "x=1,3,4,6"], [(2, 3, 4, 6)], [(1, 3, 6, 4), (1, 3, 4, 7), (1, 4, 4, 6)]),
        (pooling(2, 2, top="small") + layer("Reshape", "small", settings="reshape_param { shape { dim: [10, 12] } }"),
         [], [(10, 3, 4, 4)], [(10, 3, 3, 4), (10, 3, 2, 8), (5, 3, 8, 4)]),
        (pooling(4, 1), [], [(1, 3, 4, 9), (1, 3, 30, 4)], [(1, 3, 3, 9), (1, 3, 9, 3), (1, 3, 1, 1)]),
        (pooling(1, 3, top="small") + UP_AGAIN, [], [(1, 3, 1, 7), (2, 3, 10, 4)], [(1, 3, 2, 7), (1, 3, 7, 9)]),
    ],
    ids=["given", "fixed by a layer", "too small", "off the stride"],
)  # fmt: skip
def test_a_size_that_the_file_does_not_take_fails(export, layers, flags, taken, refused, runtime):
    assert export(layers, *flags, weights=None)[0] == 0
    run = runtime("net.onnx")
    for shape in refused:
        with pytest.raises(Exception, match=r"(?i)reshape|dimensions|input tensor"):
            run({"x": np.ones(shape, np.float32)}, ["y"])
    for shape in taken:
        assert len(run({"x": np.ones(shape, np.float32)}, ["y"])[0]) == shape[0]


def test_an_input_that_is_overwritten_and_resized(export):
    assert export(layer("ReLU", "x", "x"), "--input", "x=1,2,5", weights=None)[0] == 0
    assert declared() == {"x": ["batch", 2, 5], "x_out": ["batch", 2, 5]}


def test_a_net_that_takes_one_batch_size_keeps_it(export):
    status, text = export(layer("Reshape", settings="reshape_param { shape { dim: [10, 48] } }"), weights=None)
    assert status == 0 and 'fixes the batch size, height and width of "x"' in text
    assert declared() == {"x": [10, 3, 4, 4], "y": [10, 48]}


def test_a_file_is_replaced_only_with_force(export, tmp_path):
    (tmp_path / "net.onnx").write_text("mine")
    status, text = export(DENSE)
    assert status == 1 and "--force" in text and (tmp_path / "net.onnx").read_text() == "mine"
    assert export(DENSE, "--force")[0] == 0 and "y" in declared()


@pytest.mark.parametrize(
    ("layers", "weights", "message"),
    [
        (layer("EuclideanLoss", "x x"), None, 'net.prototxt:2: layer "l": the export has no ONNX form'),
        (layer("Dropout", settings="dropout_param { sample_weights_test: true }"), None, "at random"),
        (layer("SeLuDropout", settings="phase: TRAIN"), None, "at random"),
        (DENSE, None, "give its weights file"),
        (DENSE + DENSE.replace('"l"', '"new"').replace('"y"', '"z"'), "net.caffemodel", '"new" has no weights'),
    ],
)
def test_a_refusal_writes_nothing(export, tmp_path, layers, weights, message):
    status, text = export(layers, "--noverify", weights=weights)
    assert status == 1 and message in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.caffemodel", "net.prototxt"]


def test_the_check_catches_a_wrong_conversion(export, tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "TanH", lambda step, layer: step.op("Sigmoid", step.x))
    status, text = export(layer("TanH"), weights=None)
    assert status == 1 and '"y" is off by' in text and not (tmp_path / "net.onnx").exists()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, text = export(layer("TanH"), weights=None)
    assert status == 0 and "unchecked" in text


def test_the_check_runs_at_a_second_size(export, monkeypatch):
    def right_at_even_sizes(step, layer):
        return step.op("MaxPool", step.x, kernel_shape=[2, 2], strides=[2, 2])

    monkeypatch.setitem(CONVERTERS, "Pooling", right_at_even_sizes)
    status, text = export(pooling(2, 2), weights=None)
    assert status == 1 and '"y" is (1, 3, 9, 12), but (1, 3, 8, 11)' in text


def blind_detector(settings=""):
    """Its scores are all 0, and are an output too."""
    settings += " num_classes: 2 confidence_threshold: 0.5 code_type: CENTER_SIZE"
    return (
        layer("PriorBox", "x x", "priors", "prior_box_param { min_size: [2, 3, 4] }")
        + layer("Tile", "x", "offsets", "tile_param { tiles: 4 }")
        + layer("Power", "x", "zeros", "power_param { scale: 0 }")
        + layer("Tile", "zeros", "scores", "tile_param { tiles: 2 }")
        + layer("DetectionOutput", "offsets scores priors", "y", f"detection_output_param {{ {settings} }}")
        + layer("ReLU", "scores", "also")
    )


def test_the_check_saves_no_detections(export, tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "sizes.txt").write_text("photo 10 10\n")
    (tmp_path / "labels.txt").write_text('item { name: "none" label: 0 } item { name: "thing" label: 1 }')
    files = 'output_directory: "results" name_size_file: "sizes.txt" label_map_file: "labels.txt"'
    assert export(blind_detector(f'save_output_param {{ output_format: "VOC" {files} }}'), weights=None)[0] == 0
    assert not any((tmp_path / "results").iterdir())
    caffelite.Net("net.prototxt", caffelite.TEST).forward()
    assert any((tmp_path / "results").iterdir())


def test_the_check_sees_boxes_where_the_image_has_none(export, monkeypatch):
    layers = blind_detector()
    assert export(layers, weights=None)[0] == 0 and declared()["y"] == [1, 1, "detections", 7]
    convert = CONVERTERS["DetectionOutput"]

    def with_no_suppression(step, own):
        with monkeypatch.context() as patch:
            patch.setattr(own, "overlap", 1.0)
            return convert(step, own)

    monkeypatch.setitem(CONVERTERS, "DetectionOutput", with_no_suppression)
    status, text = export(layers, "--force", weights=None)
    assert status == 1 and '"y" is (1, 1, ' in text


def test_the_fork_is_passed_on(export):
    priors = layer("PriorBox", "x x", settings="prior_box_param { min_size: 2 }")
    assert export(priors, "--input", "x=1,3,4,4", "--fork", "textboxes", weights=None)[0] == 0
    assert declared()["y"] == [1, 2, 2 * 4 * 16]


def test_noverify_skips_the_check(export):
    status, text = export(DENSE, "--noverify")
    assert status == 0 and "unchecked" in text
