"""A model's record of its preprocessing, and what it must survive."""

import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from net_support import assert_close, build, dense, source
from PIL import Image, ImageOps

import caffelite
from caffelite import CaffeError
from caffelite.cli import main
from caffelite.data.images import read_antialiased
from caffelite.formats.blobs import write_blob
from caffelite.formats.record import RECORD_LAYER
from caffelite.methods.record import Record, recall, record_of, save_model
from caffelite.prediction import predict
from caffelite.preprocessing import Preprocessing
from caffelite.proto.caffe_pb2 import NetParameter

FILES = "deploy.prototxt", "w.caffemodel"
IMAGES = Preprocessing([10, 20, 30], [1, 2, 4], rgb=True, resize=6, interpolation="bicubic")
LABELS = ["rouge", 'vert "é"\n', "bleu"]


@pytest.fixture(autouse=True)
def net(in_empty_folder):
    """Its scores are the means of the input's channels."""
    Image.new("RGB", (30, 20), (100, 50, 40)).save("photo.png")
    net = build(source("data", 1, 3, 4, 4), dense("data", "score", 3))
    net.params["score"][0].data[...], net.params["score"][1].data[...] = np.eye(3).repeat(16, axis=1) / 16, 0
    save_model(net, *FILES, Record(IMAGES, LABELS, "by someone"))
    return net


@pytest.fixture
def scores(capsys):
    def run(*flags, weights=FILES[1]):
        capsys.readouterr()
        assert main(["predict", "--model", FILES[0], "--weights", weights, "--json", *flags, "photo.png"]) == 0
        found = json.loads(capsys.readouterr().out)[0]["predictions"]
        return {each["label"]: round(each["score"]) for each in found}

    return run


def edit(pattern, replacement):
    path = Path(FILES[0])
    path.write_text(re.sub(pattern, replacement, path.read_text("utf-8")), "utf-8")


def without_record(path):
    """As Caffe saves it."""
    message = NetParameter.FromString(Path(path).read_bytes())
    assert message.layer.pop().name == RECORD_LAYER
    Path(path).write_bytes(message.SerializeToString())


def test_predict_needs_no_flags_and_each_flag_replaces_one_setting(scores):
    assert scores() == dict(zip(LABELS, (90, 60, 40)))
    assert scores("--mean", "0") == dict(zip(LABELS, (100, 100, 160)))
    assert scores("--scale", "1") == dict(zip(LABELS, (90, 30, 10)))
    assert scores("--bgr") == dict(zip(LABELS, (30, 60, 280)))


def test_python_callers_get_it_too():
    (best,) = next(predict(caffelite.Net(*FILES, caffelite.TEST), ["photo.png"], top=1))
    assert (best.label, round(best.score)) == ("rouge", 90)


@pytest.mark.parametrize("lose", [lambda: edit("(?m)^#.*", ""), lambda: without_record(FILES[1])])
@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_either_file_is_enough(scores, lose, line_end):
    lose()
    Path(FILES[0]).write_bytes(line_end.join(Path(FILES[0]).read_bytes().splitlines()))
    assert scores() == dict(zip(LABELS, (90, 60, 40)))
    assert recall(*FILES).credit == "by someone"


def test_a_mean_image_is_kept_without_its_file(net):
    mean = np.random.default_rng(0).uniform(0, 255, (1, 3, 6, 6)).astype(np.float32)
    write_blob("mean.binaryproto", mean)
    save_model(net, *FILES, Record(Preprocessing("mean.binaryproto")))
    Path("mean.binaryproto").unlink()
    caffelite.Net(*FILES, caffelite.TEST).save_hdf5("w.h5")
    assert_close(recall(FILES[0], "w.h5").preprocessing.mean_for((3, 4, 4)), mean[0, :, 1:5, 1:5])


def test_resizing_follows_the_inputs_size_unless_it_is_given():
    images = recall(*FILES).preprocessing
    assert [images.resize_for((3, side, side)) for side in (4, 8)] == [6, 12]
    assert [images.overridden(resize=side).resize_for((3, 8, 8)) for side in (9, 0)] == [9, (8, 8)]


def train(between="", classifier="score", extra=""):
    Path("list.txt").write_text("photo.png 0\n", "utf-8")
    Path("solver.prototxt").write_text(
        f"""base_lr: 0 lr_policy: "fixed" max_iter: 1 snapshot_prefix: "next" {extra} net_param {{
          layer {{ name: "images" type: "ImageData" top: "data" top: "label" transform_param {{ mean_value: 5 }}
                   image_data_param {{ source: "list.txt" batch_size: 1 new_height: 4 new_width: 4 }} }}
          {between} {dense("data", "score", 3)} {dense("score", classifier, 3) if classifier != "score" else ""}
          layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "{classifier}" bottom: "label" }} }}""",
        "utf-8",
    )
    assert main(["train", "--solver", "solver.prototxt", "--weights", FILES[1]]) == 0
    return "next_iter_1.caffemodel" + ".h5" * ("HDF5" in extra)


@pytest.mark.parametrize("extra", ["", "snapshot_diff: true", "snapshot_format: HDF5"])
def test_it_outlives_training(scores, extra):
    edit("(?m)^#.*", "")
    snapshot = train('layer { name: "own" type: "Power" bottom: "data" top: "data" }', extra=extra)
    assert scores(weights=snapshot) == dict(zip(LABELS, (90, 60, 40)))


@pytest.mark.parametrize("by_caffe", [False, True])
def test_it_follows_a_data_layer_that_feeds_the_net_otherwise(scores, by_caffe):
    snapshot = train()
    if by_caffe:
        without_record(snapshot)
    assert scores(weights=snapshot) == dict(zip(LABELS, (35, 45, 95)))


def test_labels_go_with_their_classifier():
    assert recall(FILES[0], train(classifier="new")).labels is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"RGB"', "RGB", "damaged"), ('"scale"', '"skale"', "lacks 'scale'"), ('record": 1', 'record": 2', "newer")],
)
def test_a_damaged_record_is_an_error(old, new, message):
    without_record(FILES[1])
    edit(old, new)
    with pytest.raises(CaffeError, match=f"deploy.prototxt: .*{message}"):
        recall(*FILES)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_shrink_as_in_pillow_however_they_are_turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 131, 3), np.uint8)).save("photo.jpg", exif=exif)
    upright = ImageOps.exif_transpose(Image.open("photo.jpg"))
    upright.save("photo.png")
    size, box = ((29, 20), (6, 2, 22, 18)) if orientation < 5 else ((20, 29), (2, 6, 18, 22))
    expected = np.asarray(upright.resize(size, Image.Resampling.BICUBIC).crop(box)).transpose(2, 0, 1)
    for name in ("photo.jpg", "photo.png"):
        assert np.array_equal(Preprocessing(0, 1, True, 20, "bicubic").load(name, (3, 16, 16)), expected)


def test_a_rough_reading_is_near_the_exact_one():
    Image.radial_gradient("L").convert("RGB").save("photo.jpg")
    exact, rough = (read_antialiased("photo.jpg", True, lambda _: (20, 30), "bicubic", way) for way in (False, True))
    assert 0 < np.abs(exact.astype(int) - rough).max() < 8


def trained_by_caffe(kind="ImageData", first="score", mean=(5,)):
    """The weights, with the layers that Caffe would have saved beside them."""
    message = NetParameter.FromString(Path(FILES[1]).read_bytes())
    message.layer.pop()
    message.layer[0].type, message.layer[1].name = kind, first
    message.layer[0].transform_param.mean_value.extend(mean)
    Path("other.caffemodel").write_bytes(message.SerializeToString())
    return "other.caffemodel"


@pytest.mark.parametrize(
    ("kind", "first"), [("AnnotatedData", "score"), ("ImageSegData", "score"), ("WindowData", "score"), ("Data", "new")]
)
def test_it_follows_any_layer_of_images_into_a_first_layer_of_any_name(kind, first):
    images = recall(FILES[0], trained_by_caffe(kind, first)).preprocessing
    assert (images.mean, images.scale, images.rgb) == ([5], 1, False)


def test_a_database_is_bgr_even_with_the_records_own_mean():
    assert not recall(FILES[0], trained_by_caffe("Data", mean=IMAGES.mean)).preprocessing.rgb


@pytest.mark.parametrize("loaded_first", [None, FILES[1]])
def test_it_follows_weights_that_are_copied_in_and_saved(scores, loaded_first):
    net = caffelite.Net(FILES[0], caffelite.TEST, weights=loaded_first)
    net.copy_from(trained_by_caffe())
    assert record_of(net).preprocessing.mean == [5]
    net.save("saved.caffemodel")
    assert scores(weights="saved.caffemodel") == dict(zip(LABELS, (35, 45, 95)))


def test_labels_outlive_caffes_hdf5_which_keeps_no_order():
    net = build(source("data", 1, 3, 4, 4), dense("data", "hidden", 2), dense("hidden", "fc", 3))
    save_model(net, *FILES, Record(IMAGES, LABELS))
    with h5py.File("w.h5", "w") as file:
        for name, blobs in net.params.items():
            file[f"data/{name}/0"], file[f"data/{name}/1"] = (blob.data for blob in blobs)
    assert recall(FILES[0], "w.h5").labels == LABELS


def test_a_record_that_could_never_be_used_is_not_saved(net):
    with pytest.raises(CaffeError, match="resize gives images of 3 x 3"):
        save_model(net, "new.prototxt", "new.caffemodel", Record(Preprocessing(resize=3)))
