import json

import numpy as np
import pytest
from net_support import assert_close, build, conv, dense, layer, source
from PIL import Image, ImageDraw

from caffelite import CaffeError
from caffelite.cli import main
from caffelite.formats.blobs import write_blob
from caffelite.prediction import Prediction
from caffelite.preprocessing import Preprocessing
from caffelite.reports.boxes import draw_boxes

COLOURS = {"red": (200, 20, 0), "green": (0, 200, 20), "blue": (20, 0, 200)}


@pytest.fixture(autouse=True)
def pictures(in_empty_folder):
    for name, colour in COLOURS.items():
        Image.new("RGB", (100, 60), colour).save(f"{name}.png")


def model_flags(tmp_path, layers, weights):
    net = build(*layers)
    for name, (matrix, bias) in weights.items():
        net.params[name][0].data[...], net.params[name][1].data[...] = matrix, bias
    net.save("w.caffemodel")
    (tmp_path / "net.prototxt").write_text("".join(layers))
    return ["predict", "--model", "net.prototxt", "--weights", "w.caffemodel"]


@pytest.fixture
def command(tmp_path):
    """Its scores are the means of the channels."""
    (tmp_path / "labels.txt").write_text("blue\ngreen\nred\n", "utf-16", newline="\r\n")
    layers = source("data", 10, 3, 4, 4), layer("Dropout", "data", "thin"), dense("thin", "score", 3)
    return model_flags(tmp_path, layers, {"score": (np.eye(3).repeat(16, axis=1) / 16, 0)})


def test_table(command, capsys):
    assert main([*command, "--labels", "labels.txt", "--top", "2", "--scale", "0.01", "red.png"]) == 0
    assert capsys.readouterr() == ("red.png\n   2.0000  red\n   0.2000  green\n", "")


def test_json_in_batches(command, capsys):
    flags = ["--json", "--rgb", "--mean", "1,2,3", "--batch_size", "2", "--top", "1"]
    assert main([*command, *flags, "red.png", "green.png", "blue.png"]) == 0
    best = [record["predictions"][0] for record in json.loads(capsys.readouterr().out)]
    assert best == [{"index": i, "label": str(i), "score": 199 - i} for i in range(3)]


def test_samples(command, capsys):
    assert main([*command, "--json", "--samples", "400", "blue.png"]) == 0
    best = json.loads(capsys.readouterr().out)[0]["predictions"][0]
    assert (best["score"], best["spread"]) == (pytest.approx(200, abs=15), pytest.approx(50, abs=11))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["absent.png"], "absent.png"),
        (["--mean", "1,2"], "2 channels"),
        (["--mean", "absent.npy"], "absent.npy"),
        (["--resize", "2"], "takes 4 x 4"),
        (["--labels", "net.prototxt", "--blob", "thin"], "not a row of scores"),
        (["--output", "out"], "no DetectionOutput"),
        (["--samples", "0"], "at least 1"),
    ],
)
def test_errors(command, capsys, flags, message):
    assert main([*command, *flags, "red.png"]) == 1
    assert message in capsys.readouterr().err


def test_boxes(tmp_path, capsys):
    settings = "num_classes: 2 code_type: CENTER_SIZE keep_top_k: 5 nms_param { nms_threshold: 0.4 }"
    layers = [
        source("data", 1, 3, 4, 4),
        layer("Pooling", "data", "cell", "pooling_param { global_pooling: true }"),
        layer("PriorBox", "cell data", "priors", "prior_box_param { min_size: 2 }"),
        dense("cell", "loc", 4),
        dense("cell", "conf", 2),
        layer("DetectionOutput", "loc conf priors", "found", f"detection_output_param {{ {settings} }}"),
    ]
    command = model_flags(tmp_path, layers, {"loc": (0, 0), "conf": ([[0, 0, 0], [0, 0, 0.004]], 0)})
    command += ["--output", "drawn", "--batch_size", "2", "green.png", "red.png"]
    assert main(command) == 0
    assert (
        capsys.readouterr().out == "green.png\n  nothing found\nred.png\n   0.8000  [ 0.250  0.250  0.750  0.750]  1\n"
    )
    drawn = Image.open("drawn/red.png")
    assert drawn.getpixel((50, 30)) == COLOURS["red"] != drawn.getpixel((50, 44))
    assert main(command) == 1 and "--force" in capsys.readouterr().err


def test_resizing_crops_the_centre_of_the_image_and_of_the_mean():
    pixels = np.arange(4 * 8 * 3, dtype=np.uint8).reshape(4, 8, 3)
    Image.fromarray(pixels).save("ramp.png")
    mean = np.arange(3 * 6 * 6, dtype=np.float32).reshape(3, 6, 6)
    np.save("mean.npy", mean)
    write_blob("mean.binaryproto", mean[None])
    expected = (pixels[:, 2:6, ::-1].transpose(2, 0, 1) - mean[:, 1:5, 1:5]) * 2
    for name in ("mean.npy", "mean.binaryproto"):
        assert_close(Preprocessing(name, 2, resize=4).load("ramp.png", (3, 4, 4)), expected)
    assert Preprocessing().load("ramp.png", (1, 5, 7)).shape == (1, 5, 7)
    with pytest.raises(CaffeError, match="1 or 3 channels"):
        Preprocessing().load("ramp.png", (784,))


def test_a_numbered_class_stands_apart_from_its_score(monkeypatch):
    captions = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda pen, place, text, *style: captions.append(text))
    Image.new("RGB", (60, 60)).save("black.png")
    draw_boxes("black.png", [Prediction(1, "1", 0.62, box=(0.2, 0.2, 0.8, 0.8))], "drawn.png")
    assert captions == ["1: 0.62"]


@pytest.mark.parametrize("images", [["red.png"], ["red.png", "blue.png"]])
def test_a_per_pixel_net_is_called_one(command, capsys, images):
    assert main([*command, "--blob", "thin", *images]) == 1
    message = capsys.readouterr().err
    assert "a score for each pixel" in message and "--batch_size" not in message


def test_labels_and_file_names_send_no_control_codes(command, capsys, tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\nc\x1b[2J\n")
    (tmp_path / "red.png").rename("\u202ered.png")
    assert main([*command, "--labels", "labels.txt", "--top", "1", "\u202ered.png"]) == 0
    assert capsys.readouterr().out == "\\u202ered.png\n  200.0000  c\\x1b[2J\n"


def test_yolos_boxes_take_darknets_labels(tmp_path, capsys):
    settings = "num_classes: 2 num_box: 1 biases: [2, 1] mask: 0 anchors_scale: 4 mask_group_num: 1"
    layers = [
        source("data", 1, 3, 4, 4),
        conv("data", "grid", 7, kernel=4),
        layer("Yolov3DetectionOutput", "grid", "found", f"yolov3_detection_output_param {{ {settings} }}"),
    ]
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    command = model_flags(tmp_path, layers, {"grid": (0, [0, 0, 0, 0, 30, -30, 0])})
    assert main([*command, "--labels", "names.txt", "--batch_size", "2", "green.png", "red.png"]) == 0
    row = "\n   0.5000  [ 0.250  0.375  0.750  0.625]  dog\n"
    assert capsys.readouterr().out == f"green.png{row}red.png{row}"
    command = model_flags(tmp_path, [layers[0], conv("data", "grid", 18)], {})
    assert main([*command, "red.png"]) == 1 and "Yolov3DetectionOutput" in capsys.readouterr().err
