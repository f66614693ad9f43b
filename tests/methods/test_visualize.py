"""The report on a net's units, and the receptive fields that its patches are cut by."""

import csv

import numpy as np
import pytest
from PIL import Image

import caffelite
from caffelite import NetSpec
from caffelite import layers as L
from caffelite.cli import main
from caffelite.methods.visualize import mosaics
from caffelite.methods.visualize.framing import frame
from caffelite.methods.visualize.main_path import default_layers, default_method
from caffelite.methods.visualize.receptive_field import Field, receptive_box, receptive_fields

POSITIVE = {"num_output": 2, "weight_filler": {"type": "uniform", "min": 0.1}}
ODD_NAME = "=<b>conv</b>"


def test_a_receptive_field_is_where_the_gradient_reaches():
    spec = NetSpec()
    spec.data = L.Input(shape={"dim": [1, 1, 40, 44]})
    spec.wide = L.Convolution(spec.data, kernel_h=3, kernel_w=5, stride=2, pad=1, **POSITIVE)
    spec.pool = L.Pooling(spec.wide, pool=1, kernel_size=2, stride=2)
    spec.dilated = L.Convolution(spec.pool, kernel_size=3, dilation=2, pad=2, **POSITIVE)
    spec.sum = L.Eltwise(spec.pool, spec.dilated)
    spec.cut = L.Crop(spec.sum, L.Pooling(spec.sum, kernel_size=3), offset=[1, 0])
    spec.scores = L.InnerProduct(spec.cut, **POSITIVE)
    net = caffelite.Net(spec.to_proto(), caffelite.TEST)
    net.forward(data=np.ones((1, 1, 40, 44)))
    fields = receptive_fields(net)
    for blob in ("wide", "pool", "sum", "cut", "scores"):
        position = () if blob == "scores" else (4, 5)
        reached = np.argwhere(caffelite.deconvnet(net, blob, 0, position, "gradient")[0, 0] > 1e-3)
        corner, size = receptive_box(fields[blob], position, (40, 44))
        assert [*corner, *(corner + size - 1)] == [*reached.min(0), *reached.max(0)]


@pytest.fixture
def command(tmp_path):
    spec = NetSpec()
    spec.data = L.Input(shape={"dim": [1, 3, 10, 10]})
    spec[ODD_NAME] = L.Convolution(spec.data, kernel_size=3, num_output=2, weight_filler={"type": "xavier"})
    spec.scores = L.InnerProduct(spec[ODD_NAME], **POSITIVE)
    (tmp_path / "net.prototxt").write_text(str(spec.to_proto()))
    caffelite.set_random_seed(0)
    caffelite.Net(tmp_path / "net.prototxt", caffelite.TEST).save(tmp_path / "net.caffemodel")
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (13, 10, 10, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{index:02}.png")
    files = ["--model", tmp_path / "net.prototxt", "--weights", tmp_path / "net.caffemodel"]
    return ["visualize", *files, "--output", tmp_path / "report", "--batch_size", "4", tmp_path]


def test_the_report_shows_the_strongest_patches_of_all_batches(command, tmp_path):
    assert main([*command, "--layers", f"{ODD_NAME},scores"]) == 0
    pixels = np.stack([Image.open(path) for path in sorted(tmp_path.glob("*.png"))])
    net = caffelite.Net(tmp_path / "net.prototxt", tmp_path / "net.caffemodel", caffelite.TEST)
    net.blobs["data"].reshape(13, 3, 10, 10)
    planes = net.forward([ODD_NAME], data=pixels[..., ::-1].transpose(0, 3, 1, 2))[ODD_NAME][:, 0]
    best = np.argsort(-planes.max((1, 2)))[:9]
    rows = list(csv.DictReader((tmp_path / "report/activations.csv").read_text().splitlines()))
    assert [row["image"] for row in rows[:9]] == [str(tmp_path / f"{index:02}.png") for index in best]
    assert rows[0]["layer"] == f"'{ODD_NAME}" and "<b>" not in (tmp_path / "report/index.html").read_text()

    row, column = np.unravel_index(planes[best[0]].argmax(), (8, 8))
    sheet = np.asarray(Image.open(tmp_path / "report/layer1_0.png"))[mosaics.LABEL_HEIGHT :]
    patch, reconstruction = (sheet[:48:16, left : left + 48 : 16] for left in (0, 151))
    assert np.array_equal(patch, pixels[best[0], row : row + 3, column : column + 3])
    weights = net.params[ODD_NAME][0].data[0] * np.sign(planes[best[0]].max())
    np.testing.assert_allclose(reconstruction, mosaics.signed_pixels(weights, rgb=False), atol=1)


def test_a_report_is_replaced_only_when_forced(command, tmp_path, capsys):
    assert [main(command), main(command), main([*command, "--force"])] == [0, 1, 0]
    assert "--force" in capsys.readouterr().err
    assert "among 13 images" in (tmp_path / "report/index.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--layers", "score"], 'Did you mean "scores"'), (["--channels", "-1"], "at least 0"), (["no.png"], "no.png")],
)
def test_bad_input(command, capsys, flags, message):
    assert main([*command, *flags]) == 1
    assert message in capsys.readouterr().err


def residual_net(stages, in_place):
    spec = NetSpec()
    spec.data = L.Input(shape={"dim": [1, 3, 64, 64]})
    top = spec.stem = L.Convolution(spec.data, kernel_size=3, pad=1, **POSITIVE)
    for name in (stage + block for stage in stages for block in "ab"):
        stride = 2 if name.endswith("a") else 1
        inner = spec[f"{name}_inner"] = L.Convolution(top, kernel_size=3, pad=1, stride=stride, **POSITIVE)
        outer = spec[f"{name}_outer"] = L.Convolution(inner, kernel_size=3, pad=1, **POSITIVE)
        spec[f"{name}_shortcut"] = L.Convolution(top, kernel_size=1, stride=stride, **POSITIVE)
        spec[name] = L.Eltwise(spec[f"{name}_shortcut"], outer)
        top = spec[f"{name}_relu"] = L.ReLU(spec[name], in_place=in_place)
    return caffelite.Net(spec.to_proto(), caffelite.TEST)


def test_default_layers_end_the_stages_of_the_main_path():
    assert default_layers(residual_net("1234", True)) == ["stem", "1b", "2b", "3b", "4b"]
    assert default_layers(residual_net("1", False)) == ["stem", "1a_inner", "1a_relu", "1b_inner", "1b_relu"]
    assert default_method(residual_net("1", True)) == "guided"


def test_a_net_that_pools_gets_the_deconvnet():
    spec = NetSpec()
    spec.data = L.Input(shape={"dim": [1, 3, 32, 32]})
    spec.first = L.Convolution(spec.data, kernel_size=3, stride=2, **POSITIVE)
    spec.second = L.Convolution(L.Pooling(spec.first, kernel_size=2, stride=2), kernel_size=3, **POSITIVE)
    net = caffelite.Net(spec.to_proto(), caffelite.TEST)
    assert (default_method(net), {*default_layers(net)}) == ("deconvnet", {"first", "second"})


def test_a_deep_units_tile_is_cropped_to_its_reconstruction():
    field = Field(np.full(2, 32.0), np.full(2, -200.0), np.full(2, 200.0))
    reconstruction = np.full((3, 224, 224), 0.001, np.float32)
    reconstruction[:, 50:90, 150:180] = 1
    corner, size, unit = frame(field, (2, 5), (7, 7), reconstruction)
    assert (corner <= (50, 150)).all() and (corner + size >= (90, 180)).all() and size[0] == size[1] < 60
    assert (corner + unit).tolist() == [64.5, 160.5]
    assert frame(field, (2, 5), (7, 7), 0 * reconstruction).size.tolist() == [224, 224]


def test_one_extreme_pixel_does_not_turn_a_tile_grey():
    planes = np.random.default_rng(0).normal(size=(3, 200, 200)).astype(np.float32)
    planes[0, 5, 5] = 1000
    assert mosaics.reconstruction_tile(planes, 96, rgb=True).std() > 35


def test_tiles_that_differ_by_a_rounding_share_a_grid():
    tiles = [mosaics.tile(np.zeros((*size, 1), np.uint8), 96) for size in ((25, 35), (18, 25), (50, 70), (17, 24))]
    assert len({each.shape for each in tiles}) > 1
    assert (mosaics.grid(tiles, 2, 1) == 0).sum() == sum(each.size for each in tiles)
