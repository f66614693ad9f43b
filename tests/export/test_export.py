"""The export as a whole: names, refusals, and the command."""

import sys

import onnx
import pytest
from gradient_check import layer

import caffelite
from caffelite.cli import main
from caffelite.onnx.model import CONVERTERS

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
    assert declared() == {"x": ["batch", 3, 4, 4], "y": ["batch", 2]}


def test_an_input_that_is_overwritten_and_resized(export):
    assert export(layer("ReLU", "x", "x"), "--input", "x=1,2,5", weights=None)[0] == 0
    assert declared() == {"x": ["batch", 2, 5], "x_out": ["batch", 2, 5]}


def test_a_net_that_takes_one_batch_size_keeps_it(export):
    status, text = export(layer("Reshape", settings="reshape_param { shape { dim: [10, 48] } }"), weights=None)
    assert status == 0 and "batch size stays fixed" in text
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
