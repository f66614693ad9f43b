"""Resuming, ranks, scoring from the command line, and refusals."""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from data_layers import write_records
from gradient_check import build, layer
from solver_cases import weights_of
from ssd import scenarios
from ssd.scenarios import DISTORT, EXPAND, PIXELS, SIZES, USUAL, data_layer, load, resize, saving

import caffelite
from caffelite.cli import main
from caffelite.errors import CaffeError
from caffelite.proto.caffe_pb2 import AnnotatedDatum
from caffelite.reports.curves import ACCURACY, Key, read_curves

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
RANDOM = f"mirror: true scale: 0.01 {EXPAND} {DISTORT}"


def write_files(listed=True, ranks=1):
    """A test takes 3 of the 4 images, so each one starts elsewhere in the list. The loss is a mean over images."""
    train = scenarios.training_net(RANDOM, USUAL, batch=4 // ranks).replace("batch_size", "shuffle: true batch_size")
    train = train.replace("multibox_loss_param", "loss_param { normalization: FULL } multibox_loss_param")
    test = scenarios.testing_net(SIZES * listed, saving("VOC") * listed, batch=1)
    train = train.replace("stride: 4", 'stride: 4 weight_filler { type: "xavier" }')
    return scenarios.write_solver(train, test, 'test_iter: 3 max_iter: 10 random_seed: 1 snapshot_prefix: "run"')


def results():
    return {path.name: path.read_text() for path in Path("results").glob("*")}


def test_a_resumed_run_has_the_same_weights_scores_and_files():
    whole = caffelite.get_solver(write_files())
    whole.step(3)
    whole.snapshot()
    assert not results()
    whole.step(3)
    expected = results()
    shutil.rmtree("results")
    resumed = caffelite.get_solver("solver.prototxt")
    resumed.restore("run_iter_3.solverstate")
    resumed.step(3)
    assert [array.tobytes() for array in weights_of(resumed.net)] == [
        array.tobytes() for array in weights_of(whole.net)
    ]
    assert resumed.test_scores[0]["detection_eval"] == whole.test_scores[0]["detection_eval"] > 0
    assert results() == expected and len(expected) == 3


@pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")
@pytest.mark.parametrize("listed", [False, True])
def test_two_ranks_train_and_score_as_one_process(listed, capfd):
    assert main(["train", "--solver", write_files(listed)]) == 0
    alone, files = capfd.readouterr().err, {name: np.loadtxt(f"results/{name}") for name in results()}
    for path in [*Path().glob("run_iter*"), *Path("results").glob("*")]:
        path.unlink()
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "caffelite", "train", "--solver", write_files(listed, 2)]
    shared = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stderr
    scores = [[float(score) for score in re.findall(r"detection_eval = (\S+)", log)] for log in (alone, shared)]
    assert len(set(scores[0])) == 3 and len(files) == 3 * listed
    np.testing.assert_allclose(*scores, rtol=1e-5)
    for name, values in files.items():
        np.testing.assert_allclose(np.loadtxt(f"results/{name}"), values, rtol=1e-4, atol=1e-5)


def test_the_test_command_and_the_curves_show_the_solvers_score(capfd):
    solver = caffelite.get_solver(write_files(listed=False))
    solver.test_all()
    solver.net.save("net.caffemodel")
    Path("log").write_text(capfd.readouterr().err)
    (score,) = solver.test_scores[0]["detection_eval"]
    assert read_curves("log")[Key(ACCURACY, "test", "detection_eval")].values == [pytest.approx(score, 1e-5)]
    flags = ["--model=test.prototxt", "--weights=net.caffemodel", "--iterations=3", "--ap_version=Integral"]
    assert main(["test", *flags]) == 0
    log = capfd.readouterr().err
    assert f"detection_eval = {score:g}\n" in log and "class3: " in log and "Batch" not in log


def test_a_batch_without_objects_has_no_loss_and_no_gradient():
    net = load(caffelite, scenarios.training_net(PIXELS, batch=1), caffelite.TRAIN)
    assert [net.forward()["loss"] > 0 for _ in range(3)] == [True, True, False]
    net.backward()
    assert (net.blobs["label"].data == -1).all() and not net.blobs["scores_flat"].diff.any()


def test_interpolations_and_orders_of_channels_are_drawn_for_each_image():
    def variants(transform):
        return len(np.unique(load(caffelite, data_layer(transform, batch=400), 0).forward()["data"][::4], axis=0))

    caffelite.set_random_seed(0)
    assert variants(resize("interp_mode: [LINEAR, AREA, NEAREST, CUBIC, LANCZOS4]")) == 5
    assert variants("distort_param { random_order_prob: 1 }" + resize()) == 6


def test_boxes_stay_on_their_objects_on_a_canvas_too_large_to_make():
    image = np.zeros((1, 1500, 2000), np.uint8)
    image[:, :1000, 500:] = 255
    record = AnnotatedDatum(type="BBOX", datum={"channels": 1, "height": 1500, "width": 2000, "data": image.tobytes()})
    record.annotation_group.add(group_label=1).annotation.add(bbox={"xmin": 0.25, "xmax": 1, "ymax": 2 / 3})
    write_records("db", [record.SerializeToString()])
    transform = "mirror: true expand_param { max_expand_ratio: 12 }" + resize(height=200, width=200)
    caffelite.set_random_seed(0)
    tops = load(caffelite, data_layer(transform, batch=8, database=Path("db").resolve()), caffelite.TRAIN).forward()
    for pixels, row in zip(tops["data"], tops["label"][0, 0], strict=True):
        rows, columns = np.nonzero(pixels[0] > 127)
        np.testing.assert_allclose(
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], row[3:7] * 200, atol=1
        )


def test_missing_lists_do_not_stop_a_deployed_net(capfd):
    text = scenarios.testing_net(saving=saving("VOC").replace("sizes.txt", "absent.txt"), batch=4)
    load(caffelite, text, caffelite.TEST).forward()
    assert re.search("saves no results.*absent.txt does not exist", capfd.readouterr().err) and not results()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (data_layer("noise_param { inverse: true }"), "does not apply transform_param's noise_param"),
        (scenarios.BATCHES["Data"].replace("transform_param {", "transform_param {" + EXPAND), "AnnotatedData does"),
        (scenarios.BATCHES["Data"].replace('"Data"', '"AnnotatedData"'), "not an AnnotatedDatum"),
        (data_layer("").replace('"AnnotatedData"', '"Data"'), "needs an AnnotatedData layer"),
        (data_layer("resize_param { height: 5 }"), "needs a height and a width"),
        (data_layer(resize(height=10**6, width=10**6)), "out of range"),
        (data_layer("expand_param { max_expand_ratio: 1e30 }" + resize()), "max_expand_ratio must be from 1 to"),
        (data_layer("crop_h: 5"), "both crop_h and crop_w"),
        (data_layer("distort_param { contrast_prob: 1 contrast_lower: 2 }"), "contrast_lower must be"),
        (data_layer("", "batch_sampler { sampler { min_scale: 0 } }"), "0 < min_scale"),
        (data_layer("", "batch_sampler { max_trials: 4000000000 }"), "max_trials must be at most"),
        (data_layer(""), "00000001_1.png.*resize or crop them"),
        (scenarios.training_net().replace("num_classes: 4", "num_classes: 3"), "need 144 scores"),
        (scenarios.training_net().replace("code_type", "background_label_id: 2 code_type"), "has the label 2"),
        (scenarios.training_net().replace("code_type", "share_location: false code_type"), "mining_type: NONE"),
        (scenarios.testing_net(SIZES.replace("sizes.txt", "xml.list")), "xml.list:1: a line must be a name"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_refusals(text, message):
    with pytest.raises(CaffeError, match=message):
        load(caffelite, text, caffelite.TRAIN).forward()


def test_an_unknown_version_is_refused_before_training():
    with pytest.raises(CaffeError, match=r'solver\.prototxt: ap_version is "11Point"'):
        caffelite.get_solver(scenarios.write_solver("", "", 'ap_version: "11Point"'))


def test_an_image_without_detections_keeps_the_list_in_step():
    """The boxes overlap by a third, but by more than half as pixels of the second image, which is tiny."""
    Path("sizes.txt").write_text("a 900 900\nb 2 2\n")
    text = layer(
        "DetectionEvaluate", "x truth", "y", 'detection_evaluate_param { num_classes: 2 name_size_file: "sizes.txt" }'
    )
    net = build(text, x=[[[[1, 1, 0.9, 0, 0, 0.5, 1]]]], truth=[[[[1, 1, 0, 0.25, 0, 0.75, 1, 0]]]])
    assert net.forward()["y"][0, 0, 1, 3:].tolist() == [1, 0]
