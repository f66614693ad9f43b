"""`predict` on folders, and with segmentation nets."""

import json
from pathlib import Path

import numpy as np
import pytest
from net_support import build, conv, layer, source
from PIL import Image

from caffelite.cli import main
from caffelite.methods.record import Record, save_model
from caffelite.methods.segmentation import MaskReader
from caffelite.preprocessing import Preprocessing

COMMAND = ["predict", "--model", "net.prototxt", "--weights", "w.caffemodel"]
EXPECTED = np.repeat([0, 2], 32)[None].repeat(48, 0)


@pytest.fixture(autouse=True)
def photos(in_empty_folder):
    """Red on the left, and blue on the right."""
    for name in ("photos/b.png", "photos/more/b.png", "photos/a.BMP", "photos/.hidden/c.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Image.fromarray(200 * np.eye(3, dtype=np.uint8)[EXPECTED]).save(name)
    Path("photos/notes.txt").touch()


def write_net(weights, *ending, labels=None, kernel=1):
    weights = np.array(weights)
    net = build(source("data", 1, 3, 16, 16), conv("data", "score", len(weights), kernel=kernel), *ending)
    for blob in net.params["score"]:
        blob.data[...] = 0
    net.params["score"][0].data[..., kernel // 2, kernel // 2] = weights
    save_model(net, "net.prototxt", "w.caffemodel", Record(Preprocessing(rgb=True, resize=20), labels))


def mask_at(path):
    return np.asarray(Image.open(path))


def test_a_folder_is_searched_in_order(capsys):
    write_net(np.eye(3), layer("Pooling", "score", "mean", "pooling_param { pool: AVE global_pooling: true }"))
    assert main([*COMMAND, "--json", "photos"]) == 0
    found = [Path(record["image"]).as_posix() for record in json.loads(capsys.readouterr().out)]
    assert found == ["photos/a.BMP", "photos/b.png", "photos/more/b.png"]
    Path("empty").mkdir()
    assert main([*COMMAND, "empty"]) == 1 and "no images in empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    "ending", [[], [layer("Softmax", "score", "prob")], [layer("ArgMax", "score", "best", "argmax_param { axis: 1 }")]]
)
def test_masks_have_the_images_size_and_place(capsys, ending):
    write_net(np.eye(3), *ending, labels=["red", "green", "blue"])
    command = [*COMMAND, "--json", "--batch_size", "2", "--output", "photos/out", "photos"]
    assert main(command) == 0
    classes = json.loads(capsys.readouterr().out)[0]["classes"]
    assert classes == [{"index": 0, "label": "red", "share": 0.5}, {"index": 2, "label": "blue", "share": 0.5}]
    assert np.array_equal(mask_at("photos/out/more/b_mask.png"), EXPECTED)
    overlay = Image.open("photos/out/b_overlay.png")
    assert overlay.getpixel((10, 40)) == (200, 0, 0) and overlay.getpixel((50, 40)) != (0, 0, 200)
    assert main(command) == 1 and "--force" in capsys.readouterr().err
    assert main([*command, "--force"]) == 0 and len(json.loads(capsys.readouterr().out)) == 3


@pytest.mark.parametrize("ending", [[], [layer("Sigmoid", "score", "score")]])
def test_one_channel_is_a_logit_or_a_probability(ending):
    write_net([[-0.002, 0, 0.002]], *ending)
    for threshold, expected in (("0.5", EXPECTED // 2), ("0.7", 0 * EXPECTED)):
        assert main([*COMMAND, "--threshold", threshold, "--output", f"{threshold}.png", "photos/b.png"]) == 0
        assert np.array_equal(mask_at(f"{threshold}_mask.png"), expected)


def test_the_rim_that_unpadded_convolutions_lose_has_no_class():
    write_net(np.eye(3), kernel=5)
    assert main([*COMMAND, "--output", "out", "photos/b.png"]) == 0
    assert np.array_equal(
        mask_at("out/b_mask.png"), np.pad(EXPECTED[6:-6, 8:-8], [(6, 6), (8, 8)], constant_values=255)
    )


def test_many_classes_get_sixteen_bits():
    write_net([[1, 0, 0], *np.zeros((298, 3)), [0, 0, 1]])
    assert main([*COMMAND, "--output", "out", "photos/b.png"]) == 0
    assert np.array_equal(mask_at("out/b_mask.png"), EXPECTED // 2 * 299)


def test_scores_are_enlarged_before_the_best_is_taken():
    scores = np.float32([[[1, 0]] * 2, [[0.6, 0.6]] * 2, [[0, 1]] * 2])
    reader = MaskReader(build(source("data", 1, 3, 2, 2), conv("data", "score", 3, kernel=1)), "score", 0.5)
    assert reader.mask(scores, (2, 8)).classes[0].tolist() == [0, 0, 0, 0, 2, 2, 2, 2]
    assert reader.mask(scores, (2, 5)).classes[0].tolist() == [0, 0, 1, 2, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "masks with --output"),
        (["--output", "photos/b.png", "--force"], "would be lost"),
        (["--output", "out", "--resize", "20"], "whole image"),
        (["--output", "out", "--labels", "net.prototxt"], "labels for 3 classes"),
    ],
)
def test_errors(capsys, flags, message):
    write_net(np.eye(3))
    assert main([*COMMAND, *flags, "photos/b.png"]) == 1
    assert message in capsys.readouterr().err and not Path("out").exists()


def test_images_whose_pictures_would_share_a_file_on_any_disk_are_named(capsys):
    write_net(np.eye(3))
    Path("photos/more/b.png").rename("photos/more/B.png")
    assert main([*COMMAND, "--output", "out", "photos/b.png", "photos/more/B.png"]) == 1
    assert "photos/b.png and photos/more/B.png" in capsys.readouterr().err and not Path("out").exists()


def test_an_image_is_known_under_another_name(capsys):
    write_net(np.eye(3))
    Path("same.png").hardlink_to("photos/b.png")  # as a name in another case is, on macOS and Windows
    assert main([*COMMAND, "--force", "--output", "same.png", "photos/b.png"]) == 1
    assert "would be lost" in capsys.readouterr().err
