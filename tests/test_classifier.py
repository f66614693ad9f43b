import numpy as np
import pytest
from PIL import Image
from pycaffe_cases import PHOTOS, PREPROCESSING, RECORDING, centre_scores, image_net, noise

import caffe


def scores(crops):
    """What the cases' net answers for 8x8 crops, in float64."""
    inputs = (np.asarray(crops, float)[..., ::-1] * 255 - PREPROCESSING["mean"]) * PREPROCESSING["input_scale"]
    return inputs.transpose(0, 3, 1, 2).reshape(len(inputs), -1) @ ((noise(5, 192).T - 0.5) / 8)


def test_centre_crops_match_pycaffe():
    np.testing.assert_allclose(centre_scores(), np.load(RECORDING)["centre_scores"], atol=1e-5)


def test_oversampling_averages_ten_crops():
    found = image_net(caffe.Classifier, image_dims=np.array([11, 13])).predict(iter(PHOTOS))
    crops = caffe.io.oversample([caffe.io.resize_image(photo, (11, 13)) for photo in PHOTOS], (8, 8))
    np.testing.assert_allclose(found, scores(crops).reshape(4, 10, 5).mean(axis=1), atol=1e-5)


@pytest.mark.parametrize(("images", "words"), [([], "at least one"), (PHOTOS[0], r"\[image\]")])
def test_predict_wants_a_list(images, words):
    with pytest.raises(caffe.CaffeError, match=words):
        image_net(caffe.Classifier).predict(images)


def test_windows_are_warped_and_scored(tmp_path):
    path = tmp_path / "photo.png"
    Image.fromarray((PHOTOS[0] * 255).astype(np.uint8)).save(path)
    windows = [(0, 0, 20, 15), (3, 4, 9, 12), (10, 2, 18, 10), (15, 10, 30, 30)]
    detector = image_net(caffe.Detector)
    found = detector.detect_windows(zip([path], [windows]))
    image = caffe.io.load_image(path)
    crops = [caffe.io.resize_image(image[top:bottom, left:right], (8, 8)) for top, left, bottom, right in windows]
    assert [(each["filename"], each["window"]) for each in found] == [(path, window) for window in windows]
    np.testing.assert_allclose([each["prediction"] for each in found], scores(crops), atol=1e-5)
    with pytest.raises(caffe.CaffeError, match=r"photo\.png: the window .* holds no pixel"):
        detector.detect_windows([(path, [(30, 0, 40, 5)])])


def test_context_beyond_the_image_is_the_mean():
    detector = image_net(caffe.Detector, context_pad=2)
    image = PHOTOS[0]
    np.testing.assert_allclose(detector.crop(image, (6, 4, 9, 7)), image[4:12, 2:10], atol=1e-6)
    corner = detector.crop(image, (0, 0, 3, 3))
    np.testing.assert_allclose(corner[2:, 2:], image[:6, :6], atol=1e-6)
    border = detector.transformer.preprocess("data", corner)
    np.testing.assert_allclose([border[:, :2], border[:, :, :2].swapaxes(1, 2)], 0, atol=1e-6)


@pytest.mark.parametrize("kind", [caffe.Classifier, caffe.Detector])
@pytest.mark.parametrize("arguments", [("net.caffemodel", caffe.TEST), (caffe.TEST, "net.caffemodel")])
def test_a_phase_among_the_arguments_is_named(kind, arguments):
    with pytest.raises(caffe.CaffeError, match=f"{kind.__name__} was given 1 in place of .* takes no phase"):
        kind("deploy.prototxt", *arguments)
