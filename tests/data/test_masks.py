from pathlib import Path

import mask_cases
import numpy as np
import pytest
from data_layers import Driven
from mask_cases import write_netpbm
from PIL import Image

import caffelite
import caffelite.layers.sources.masks
from caffelite.errors import CaffeError

CODES = np.arange(1, 49).reshape(6, 8)  # both the image and its mask hold these, so each shows where it came from


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    for name in ("a.pgm", "a mask.pgm", "b 1.pgm"):
        write_netpbm(name, CODES)
    write_netpbm("small.pgm", CODES[:3])
    Path("list.txt").write_text("a.pgm a.pgm\n")


def dense(settings="", transform="", phase="TRAIN"):
    settings = f'dense_image_data_param {{ source: "list.txt" batch_size: 8 is_color: false {settings} }}'
    return Driven("DenseImageData", f"{settings} transform_param {{ {transform} }}", phase)


def seg(transform):
    settings = 'image_data_param { source: "list.txt" batch_size: 8 is_color: false label_type: PIXEL }'
    return Driven("ImageSegData", f"{settings} transform_param {{ {transform} }}", "TRAIN")


@pytest.mark.parametrize("kind", mask_cases.CASES)
def test_batches_are_those_of_the_fork(kind):
    ours = mask_cases.batches(caffelite, kind)
    with np.load(mask_cases.RECORDED / f"{kind}.npz") as recorded:
        assert sorted(ours) == sorted(recorded.files)
        for name, values in ours.items():
            np.testing.assert_allclose(values, recorded[name], rtol=0, atol=1e-6, err_msg=name, strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dense("crop_height: 5 crop_width: 5 mirror: true", phase="TEST"),
        lambda: dense(transform="crop_size: 5 mirror: true"),
        lambda: seg("crop_size: 5 mirror: true"),
    ],
)
def test_a_mask_follows_its_image_through_every_crop_and_mirror(make):
    images, masks = make().read(30)
    np.testing.assert_array_equal(images, masks)
    assert len(np.unique(masks, axis=0)) == 2 * 4 * 2


def test_padding_is_the_mean_and_the_ignored_label_on_either_side():
    images, masks = seg("crop_size: 10 mirror: true mean_value: 100").read(4)
    np.testing.assert_array_equal(images, np.where(masks == 255, 0, masks - 100))
    padded = np.pad(CODES, ((0, 4), (0, 2)), constant_values=255)
    np.testing.assert_array_equal(np.unique(masks[:, 0], axis=0), [padded, padded[:, ::-1]])


def test_each_record_takes_one_of_the_scales():
    _, masks = seg("crop_size: 16 scale_factors: [0.5, 1, 2]").read(4)
    assert set((masks != 255).sum((1, 2, 3))) == {12, 48, 192}


def test_resizing_makes_up_no_label():
    write_netpbm("a.pgm", CODES % 2 * 20)
    settings = 'image_data_param { source: "list.txt" label_type: PIXEL new_height: 9 new_width: 13 }'
    assert set(Driven("ImageSegData", settings).forward()[1].flat) == {0, 20}


@pytest.mark.parametrize(
    "text", ["b 1.pgm a mask.pgm", '\ufeff\r\n"b 1.pgm"\t"a mask.pgm"\r\n\r\n', "  a.pgm   a mask.pgm \n"]
)
def test_untidy_lists_are_read(text):
    Path("list.txt").write_bytes(text.encode())
    np.testing.assert_array_equal(dense().forward()[1][0, 0], CODES)


@pytest.mark.parametrize(
    ("lines", "settings", "transform", "message"),
    [
        ("a.pgm a.pgm\na.pgm", "", "", r"list.txt:2: a line must be the paths of an image and of its mask"),
        ("a.pgm gone.pgm", "", "", r"(?s)1 of 1 masks do not exist.*list.txt:1: gone.pgm"),
        ("a.pgm small.pgm", "", "", r"list.txt:1: small.pgm: the mask is 3 x 8, but its image needs 6 x 8"),
        ("a.pgm list.txt", "", "", r"list.txt:1: list.txt: this is not an image"),
        ("a.pgm a.pgm\nsmall.pgm small.pgm", "", "", r"list.txt:2: small.pgm: the image is 1 x 3 x 8, but another"),
        ("a.pgm a.pgm", "crop_height: 7 crop_width: 7", "", "the crop is 7 x 7, but the image is only 6 x 8"),
        ("a.pgm a.pgm", "crop_height: 4", "", "give both crop_height and crop_width"),
        ("a.pgm a.pgm", "crop_height: 4 crop_width: 4", "crop_size: 4", "give the crop once"),
        ("a.pgm a.pgm", "label_divide_factor: 2", "crop_size: 4", "label_divide_factor does not go with a crop"),
        ("a.pgm a.pgm", "", "distort_param { }", "distort_param"),
    ],
)
def test_bad_input_is_named(lines, settings, transform, message):
    Path("list.txt").write_text(lines)
    with pytest.raises(CaffeError, match=message):
        dense(settings, transform).forward()


def test_labels_of_16_bits_are_not_read_as_zeros():
    Image.fromarray(CODES.astype(np.uint16)).save("deep.png")
    Path("list.txt").write_text("a.pgm deep.png")
    with pytest.raises(CaffeError, match=r"list\.txt:1: deep\.png: the mask has 16 bits"):
        dense().forward()
