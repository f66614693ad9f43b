"""Agreement with what weiliu89/caffe, and OpenCV under it, made of the same files."""

import os

import numpy as np
import pytest
from ssd import scenarios
from ssd.scenarios import FILES, RECORDED

import caffelite
from caffelite.cli import main
from caffelite.data.annotated_source import parse_annotated
from caffelite.data.database import open_database
from caffelite.data.distortion import change_hsv
from caffelite.data.resizing import interpolate
from caffelite.proto.caffe_pb2 import ResizeParameter


def recorded(case):
    with np.load(RECORDED / "results.npz") as arrays:
        return {key.removeprefix(case + "/"): arrays[key] for key in arrays if key.startswith(case + "/")}


@pytest.mark.parametrize("name", scenarios.BATCHES)
def test_batches(name):
    ours, theirs = scenarios.batches(caffelite, name), recorded(f"batches/{name}")
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        rounds_otherwise = key.startswith("data") and name in ("area", "cubic", "lanczos")
        assert ours[key].shape == values.shape
        np.testing.assert_allclose(ours[key], values, rtol=0, atol=1 if rounds_otherwise else 1e-6, err_msg=key)


@pytest.mark.parametrize("name", scenarios.AUGMENTED)
def test_random_samples_have_the_same_means(name):
    caffelite.set_random_seed(0)
    ours, theirs = scenarios.statistics(caffelite, name), recorded(f"statistics/{name}")
    error = np.hypot(ours["deviation"], theirs["deviation"]) / np.sqrt(scenarios.SAMPLES)
    error[-6:] += 0.25  # the fork compresses the image as a JPEG after each step, which shifts colours
    np.testing.assert_array_less(abs(ours["mean"] - theirs["mean"]), 4 * error)
    np.testing.assert_allclose(ours["deviation"][:-6], theirs["deviation"][:-6], rtol=0.1)


@pytest.mark.parametrize("name", scenarios.EVALUATIONS)
def test_a_solver_trains_and_logs_average_precision(name, capfd):
    ours = scenarios.precisions(caffelite, name, lambda: capfd.readouterr().err)
    theirs = recorded(f"precisions/{name}")
    assert list(ours["names"]) == list(theirs["names"]) and len(ours["names"]) == 8
    np.testing.assert_allclose(ours["scores"], theirs["scores"], rtol=1e-5)


def test_the_recordings_tell_the_versions_apart():
    assert len({recorded(f"precisions/{name}")["scores"][3] for name in scenarios.EVALUATIONS}) == 4


@pytest.mark.parametrize("name", scenarios.SAVINGS)
def test_saved_results(name):
    ours, theirs = scenarios.saved_files(caffelite, name), recorded(f"saved_files/{name}")
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        np.testing.assert_allclose(ours[key], values, rtol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", scenarios.DATABASES)
def test_convert_annoset_writes_the_same_records(name, tmp_path):
    os.chdir(FILES)
    assert main(["convert_annoset", *scenarios.DATABASES[name].split(), str(tmp_path / "db")]) == 0
    ours, theirs = (dict(open_database(path).records()) for path in (tmp_path / "db", RECORDED / name))
    assert list(ours) == list(theirs)
    for key in theirs:
        own, other = parse_annotated(ours[key]), parse_annotated(theirs[key])
        if name == "text":  # the fork samples by the unrounded factor, so only the size is the same
            own.datum.data, other.datum.data = (bytes(len(each.datum.data)) for each in (own, other))
        assert own == other


@pytest.mark.parametrize("mode", ["LINEAR", "NEAREST", "AREA", "CUBIC", "LANCZOS4"])
def test_interpolation_is_opencvs(mode):
    cv2, rng = pytest.importorskip("cv2"), np.random.default_rng(0)
    for old, new in [*rng.integers(1, 50, (40, 2, 2)).tolist(), ((40, 60), (20, 30)), ((9, 9), (18, 9))]:
        image = rng.integers(0, 256, (*old, 3), np.uint8)
        theirs = cv2.resize(image, new[::-1], interpolation=getattr(cv2, f"INTER_{mode}")).astype(int)
        assert abs(interpolate(image, *new, getattr(ResizeParameter, mode)) - theirs).max() <= (mode != "NEAREST")


@pytest.mark.parametrize(("saturation", "hue"), [(0.6, 0), (1.4, 0), (1, -17.3), (1, 12.2)])
def test_saturation_and_hue_are_opencvs(saturation, hue):
    cv2, image = pytest.importorskip("cv2"), np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
    image[0, :, 0] = image[0, :, 1]  # ties for the brightest channel
    hsv = np.rint(cv2.cvtColor(image, cv2.COLOR_BGR2HSV) * [1, saturation, 1] + [hue, 0, 0]).clip(0, 255)
    theirs = cv2.cvtColor(hsv.astype(np.uint8), cv2.COLOR_HSV2BGR).astype(int)
    assert abs(change_hsv(image, saturation, hue) - theirs).max() <= 1
