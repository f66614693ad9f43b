"""The commands convert_imageset and compute_image_mean."""

import os
from pathlib import Path

import numpy as np
import pytest
from data_layers import FILES, random_images, write_image_list

from caffelite.cli import main
from caffelite.data.database import open_database
from caffelite.data.datum import datum_image, parse_datum
from caffelite.data.images import resize_bilinear
from caffelite.formats.blobs import read_blob

IMAGES = random_images(9)


def convert(*flags):
    return main(["convert_imageset", *flags, ".", "list.txt", "db"])


def datums(path="db"):
    return {key: parse_datum(record) for key, record in open_database(path).records()}


@pytest.mark.parametrize(("flags", "caffes"), [([], "raw-lmdb"), (["-backend", "leveldb"], "raw-leveldb")])
def test_database_and_mean_are_caffes(flags, caffes):
    assert main(["convert_imageset", *flags, FILES, FILES / "images.txt", "db"]) == 0
    ours, theirs = datums(), datums(FILES / caffes)
    assert list(ours) == list(theirs)
    for key, datum in ours.items():
        assert (datum.label, datum_image(datum).tolist()) == (theirs[key].label, datum_image(theirs[key]).tolist())
    assert main(["compute_image_mean", *flags, "db", "mean"]) == 0
    np.testing.assert_allclose(read_blob("mean"), read_blob(FILES / "mean.binaryproto"), rtol=1e-6)


def test_shuffled_resized_and_encoded():
    write_image_list(IMAGES)
    assert convert("--shuffle", "--resize_height=3", "--resize_width=4", "--encode_type=bmp") == 0
    stored = datums()
    labels = [datum.label for datum in stored.values()]
    assert labels != sorted(labels) == list(range(9))
    for number, (key, datum) in enumerate(stored.items()):
        assert (key, datum.data[:2]) == (b"%08d_%d.png" % (number, datum.label), b"BM")
        expected = resize_bilinear(IMAGES[datum.label].transpose(1, 2, 0), 3, 4)
        np.testing.assert_array_equal(datum_image(datum), expected.transpose(2, 0, 1))


def test_encoded_file_is_kept_unless_its_channels_must_change(capsys):
    write_image_list(IMAGES)
    assert convert("--encoded") == 0
    assert datums()[b"00000000_0.png"].data == Path("0.png").read_bytes()
    assert main(["compute_image_mean", "db"]) == 0
    assert f"mean_value channel [2]: {IMAGES[:, 2].mean():g}" in capsys.readouterr().err
    assert convert("--encoded", "--gray", "--force") == 0
    assert datum_image(datums()[b"00000000_0.png"]).shape == (1, 6, 5)


@pytest.mark.parametrize(
    ("damage", "cause"), [(Path.unlink, "do not exist"), (lambda path: path.write_text("?"), "not an")]
)
def test_bad_image_leaves_no_database(capsys, damage, cause):
    write_image_list(IMAGES)
    damage(Path("7.png"))
    before = set(os.listdir())
    assert convert() == 1
    message = capsys.readouterr().err
    assert f"list.txt:8: .{os.sep}7.png" in message
    assert cause in message
    assert set(os.listdir()) == before


def test_mixed_sizes_pack_but_fail_check_size_and_have_no_mean(capsys):
    write_image_list([*IMAGES[:2], *random_images(1, (3, 4, 4))])
    assert convert("--check_size") == 1
    assert "error: list.txt:3" in capsys.readouterr().err
    assert convert() == 0
    assert main(["compute_image_mean", "db", "mean"]) == 1
    assert "record '00000002_2.png': the image is 3 x 4 x 4" in capsys.readouterr().err


def test_nothing_is_replaced_unasked():
    write_image_list(IMAGES)
    Path("mean").write_text("mine")
    assert [convert(), convert(), main(["compute_image_mean", "db", "mean"])] == [0, 1, 1]
    assert Path("mean").read_text() == "mine"
    assert main(["compute_image_mean", "--force", "db", "mean"]) == 0
    np.testing.assert_allclose(read_blob("mean")[0], IMAGES.mean(axis=0), rtol=1e-6)
