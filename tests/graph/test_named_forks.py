"""`fork` decides what a layer type means where the file does not show it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite import TEST, CaffeError, Net
from caffelite.formats.prototxt import read_net

# The 1x1 kernel copies the image into a border of 2, which a crop that lines up takes off again.
PADDED = """input: "x" input_shape { dim: [1, 1, 4, 5] }
layer { name: "pad" type: "Convolution" bottom: "x" top: "pad"
        convolution_param { num_output: 1 kernel_size: 1 pad: 2 weight_filler { value: 1 } } }
layer { name: "crop" type: "Crop" bottom: "pad" bottom: "x" top: "y" %s }"""
IMAGE = np.arange(1, 21, dtype=np.float32).reshape(1, 1, 4, 5)
FROM_CORNER = np.pad(IMAGE, [(0, 0), (0, 0), (2, 0), (2, 0)])[..., :4, :5]

DETECTOR = """input: ["map", "image", "loc", "conf"] input_shape { dim: [1, 1, 1, 1] } input_shape { dim: [1, 1, 9, 9] }
input_shape { dim: [1, %d] } input_shape { dim: [1, %d] }
layer { name: "p" type: "PriorBox" bottom: "map" bottom: "image" top: "p" prior_box_param { min_size: [32, 64, 128] } }
layer { name: "d" type: "DetectionOutput" bottom: ["loc", "conf", "p"] top: "d"
        detection_output_param { num_classes: 2 nms_param { nms_threshold: 0.3 } } }"""


def written(text):
    Path("net").write_text(text)
    return "net"


def cropped(net):
    return net.forward(x=IMAGE)["y"]


def test_bvlcs_crop_starts_at_the_corner_and_suggests_the_option(capsys):
    np.testing.assert_array_equal(cropped(Net(written(PADDED % ""), TEST)), FROM_CORNER)
    assert capsys.readouterr().err.count('pass fork="hed"') == 1
    np.testing.assert_array_equal(cropped(Net("net", TEST, fork="bvlc")), FROM_CORNER)
    assert "fork=" not in capsys.readouterr().err


@pytest.mark.parametrize(("own", "fork"), [("", "hed"), ("", "HED"), ('fork: "hed"', None), ('fork: "hed"', "ssd")])
def test_heds_crop_lines_up(own, fork):
    np.testing.assert_array_equal(cropped(Net(written(PADDED % own), TEST, fork=fork)), IMAGE)


def test_given_offsets_win():
    net = Net(written(PADDED % "crop_param { offset: 0 }"), TEST, fork="hed")
    np.testing.assert_array_equal(cropped(net), FROM_CORNER)


def test_the_older_form_lines_up_unasked():
    text = (
        (PADDED % "").replace("layer {", "layers {").replace('"Crop"', "CROP").replace('"Convolution"', "CONVOLUTION")
    )
    np.testing.assert_array_equal(cropped(Net(written(text), TEST)), IMAGE)


def test_a_crop_that_cannot_line_up_is_refused():
    with pytest.raises(CaffeError, match=r'net:4: layer "crop": the tops differ in scale'):
        Net(written((PADDED % "").replace("pad: 2", "pad: 4 stride: 2")), TEST, fork="hed")


def test_heds_own_loss_is_refused():
    loss = 'layer { name: "loss" type: "SigmoidCrossEntropyLoss" bottom: "y" bottom: "x" }'
    with pytest.raises(CaffeError, match="HED's SigmoidCrossEntropyLoss"):
        Net(written(PADDED % "" + loss), TEST, fork="hed")


def test_the_callers_net_stays_as_it_was():
    file = read_net(written(PADDED % ""))
    Net(file, TEST, fork="hed")
    assert file == read_net("net")


def test_solvers_pass_the_fork_on():
    written(PADDED % "")
    text = 'net: "net" base_lr: 1 lr_policy: "fixed" test_iter: 1 test_interval: 1'
    Path("plain").write_text(text)
    Path("marked").write_text(f'{text} fork: "hed"')
    solvers = caffelite.get_solver("marked"), caffelite.get_solver("plain", fork="hed")
    for solver in (*solvers, caffelite.SGDSolver("plain", fork="hed")):
        for net in (solver.net, *solver.test_nets):
            np.testing.assert_array_equal(cropped(net), IMAGE)


@pytest.mark.parametrize(("fork", "boxes"), [("textboxes", 6), ("faceboxes", 21)])
def test_too_few_priors_suggest_the_fork(fork, boxes):
    with pytest.raises(CaffeError, match=f'pass fork="{fork}"'):
        Net(written(DETECTOR % (4 * boxes, 2 * boxes)), TEST)
    assert Net("net", TEST, fork=fork).blobs["p"].shape == (1, 2, 4 * boxes)


def test_commands_take_the_fork():
    command = [sys.executable, "-m", "caffelite", "summary", written(DETECTOR % (84, 42))]
    assert "--fork faceboxes" in subprocess.run(command, capture_output=True, text=True).stderr
    assert subprocess.run([*command, "--fork", "faceboxes"], capture_output=True).returncode == 0


def test_an_unknown_fork_is_refused():
    with pytest.raises(CaffeError, match='Did you mean "textboxes"'):
        Net(written(PADDED % ""), TEST, fork="textbox")
