"""The forks' layers, against plain loops."""

import itertools
import math

import numpy as np
import pytest
from gradient_check import build, layer, spaced

from caffelite import CaffeError

X = spaced(2, 6, 5, 4)
REGIONS = np.array([[0, 0, 0, 7, 9], [1, 1, 3, 5, 5], [1, 4, 4, 2, 2], [0, -3, 5, 40, 7], [1, 30, 30, 40, 40]])
ROI = "roi_pooling_param { pooled_h: 3 pooled_w: 2 spatial_scale: 0.5 }"
MASK = np.random.default_rng(0).permuted(np.tile(np.arange(80), (2, 6, 1)), axis=2)[..., :20].reshape(X.shape)


def run(kind, settings="", **inputs):
    return build(layer(kind, " ".join(inputs), "y", settings), **inputs).forward()["y"]


def test_layers_that_move_values():
    x = X.astype(np.float32)
    assert np.array_equal(run("Permute", "permute_param { order: [2, 0] }", x=x), x.transpose(2, 0, 1, 3))
    assert np.array_equal(run("ShuffleChannel", "shuffle_channel_param { group: 2 }", x=x), x[:, [0, 3, 1, 4, 2, 5]])
    assert np.array_equal(run("CropCenter", "crop_center_param { crop_size: [0, 0, 2, 1] }", x=x), x[..., 2:3, 1:3])
    assert run("ReLU6", x=[-1, 2, 7]).tolist() == [0, 2, 6]


def test_normalize_and_axpy():
    for settings, axes in (("", (1, 2, 3)), ("across_spatial: false", 1)):
        y = run("Normalize", f"norm_param {{ {settings} scale_filler {{ value: 20 }} }}", x=X)
        np.testing.assert_allclose(y, 20 * X / np.sqrt((X * X).sum(axes, keepdims=True)), rtol=1e-5)
    a = spaced(2, 6, 1, 1)
    np.testing.assert_allclose(run("Axpy", a=a, x=X, b=X * X), a * X + X * X, atol=1e-5)


def test_smooth_l1_loss():
    x, inner, outer = [[0.1, 2], [-3, 1]], [[1, 1], [2, 0]], [[1, 2], [1, 1]]
    loss = run("SmoothL1Loss", "smooth_l1_loss_param { sigma: 2 }", x=x, b=np.zeros((2, 2)), i=inner, o=outer)
    assert loss == pytest.approx((0.02 + 2 * 1.875 + 5.875) / 2)


def test_upsample_undoes_pooling():
    pool = layer("Pooling", "x", "p mask", "pooling_param { kernel_size: 2 stride: 2 }")
    y = build(pool + layer("Upsample", "p mask", "y", "upsample_param { pad_out_h: true }"), x=X).forward()["y"]
    blocks = np.pad(X, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=-99).reshape(2, 6, 3, 2, 2, 2)
    expected = (blocks * (blocks == blocks.max((3, 5), keepdims=True))).reshape(2, 6, 6, 4)[:, :, :5]
    np.testing.assert_allclose(y, expected, rtol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 1, 4, 1), (1, 19, 1, 5), (2, 37, 30, 21)])
def test_of_equal_pooling_indices_the_last_one_wins(shape):
    random, plane = np.random.default_rng(0), 4 * shape[2] * shape[3]
    x, mask = random.standard_normal(shape, np.float32), random.integers(plane, size=shape)
    net = build(layer("Upsample", "x mask", "y"), x=x, mask=mask)
    expected, places = np.zeros((*shape[:2], plane), np.float32), mask.reshape(*shape[:2], -1)
    np.put_along_axis(expected, places, x.reshape(places.shape), 2)
    y = net.forward()["y"]
    np.testing.assert_array_equal(y.ravel(), expected.ravel())
    net.backward(y=y.copy())
    np.testing.assert_array_equal(net.blobs["x"].diff.ravel(), np.take_along_axis(expected, places, 2).ravel())


@pytest.mark.parametrize(
    ("settings", "size"),
    [("zoom_factor: 3", (13, 10)), ("shrink_factor: 2", (3, 2)), ("shrink_factor: 2 zoom_factor: 4", (9, 5))],
)
def test_interp_keeps_a_plane_and_its_corners(settings, size):
    def plane(rows, columns):
        return np.add.outer(np.linspace(0, 10, rows), np.linspace(0, 1, columns))[None, None]

    np.testing.assert_allclose(run("Interp", f"interp_param {{ {settings} }}", x=plane(5, 4)), plane(*size), atol=1e-5)


def test_roi_pooling():
    y = run("ROIPooling", ROI, x=X, regions=REGIONS)
    for (index, (image, *corners)), i, j in itertools.product(enumerate(REGIONS), range(3), range(2)):
        left, top, right, bottom = (int(c / 2 + math.copysign(0.5, c)) for c in corners)
        rows, columns = (
            slice(max(first + math.floor(k * size), 0), max(first + math.ceil((k + 1) * size), 0))
            for first, k, size in ((top, i, max(bottom - top + 1, 1) / 3), (left, j, max(right - left + 1, 1) / 2))
        )
        part = X[image, :, rows, columns]
        np.testing.assert_allclose(y[index, :, i, j], part.max((1, 2)) if part.size else 0, rtol=1e-6)
    assert run("ROIPooling", ROI, x=X, regions=np.zeros((0, 5))).shape == (0, 6, 3, 2)


def test_prior_boxes_follow_the_input_size():
    settings = "prior_box_param { min_size: 4 max_size: 9 aspect_ratio: [4, 1, 0.25] variance: [1, 2, 3, 4] }"
    net = build(layer("PriorBox", "x image", "y", settings), x=np.zeros((2, 1, 1, 2)), image=np.zeros((2, 3, 10, 20)))
    for width in (20, 40, 20):
        net.blobs["image"].reshape(2, 3, 10, width)
        boxes, variances = net.forward()["y"].reshape(2, 8, 4)
        halves = [(2, 2), (3, 3), (4, 1), (1, 4)]
        expected = [(x - w, 5 - h, x + w, 5 + h) for x in (width / 4, width * 3 / 4) for w, h in halves]
        np.testing.assert_allclose(boxes * [width, 10, width, 10], expected, atol=1e-5)
        assert (variances == [1, 2, 3, 4]).all()


def overlap(a, b):
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@pytest.mark.parametrize(("top_k", "keep", "limit", "eta"), [(-1, -1, 0.3, 1), (90, 25, 0.2, 1), (40, 60, 0.7, 0.9)])
def test_detections_are_those_of_plain_greedy_suppression(top_k, keep, limit, eta):
    random = np.random.default_rng(0)
    centres, sizes = random.random((150, 2)), random.uniform(0.1, 0.4, (150, 2))
    offsets, scores = random.normal(size=(2, 150, 4)), random.integers(0, 32, (2, 150, 3)) / 32  # with many ties
    priors = np.stack([np.hstack([centres - sizes / 2, centres + sizes / 2]), np.full((150, 4), 0.1)])
    expected = []
    for image in range(2):
        middle, half = centres + 0.1 * offsets[image, :, :2] * sizes, sizes * np.exp(0.1 * offsets[image, :, 2:]) / 2
        boxes, rows = np.hstack([middle - half, middle + half]).tolist(), []
        for label in (1, 2):
            own, kept, now = scores[image, :, label], [], limit
            for i in sorted(np.flatnonzero(own > 0.25), key=lambda i: -own[i])[: None if top_k < 0 else top_k]:
                if all(overlap(boxes[i], boxes[j]) <= now for j in kept):
                    kept.append(i)
                    now *= eta if now > 0.5 else 1
            rows += [[image, label, own[i], *boxes[i]] for i in kept]
        expected += sorted(sorted(rows, key=lambda row: -row[2])[: None if keep < 0 else keep], key=lambda row: row[1])
    settings = f"""detection_output_param {{ num_classes: 3 code_type: CENTER_SIZE confidence_threshold: 0.25
        keep_top_k: {keep} nms_param {{ nms_threshold: {limit} top_k: {top_k} eta: {eta} }} }}"""
    found = run("DetectionOutput", settings, offsets=offsets, scores=scores, priors=priors.reshape(1, 2, -1))
    np.testing.assert_allclose(found, [[expected]], atol=1e-5)
    nothing = run("DetectionOutput", settings, offsets=offsets, scores=0 * scores, priors=priors.reshape(1, 2, -1))
    assert nothing.tolist() == [[[[0] + [-1] * 6, [1] + [-1] * 6]]]


@pytest.mark.parametrize(
    ("kind", "settings", "inputs", "message"),
    [
        ("ROIPooling", ROI, {"x": X, "r": [[2, 0, 0, 1, 1]]}, "image index 2"),
        ("ROIPooling", ROI, {"x": X, "r": [[0, 0, np.nan, 1, 1]]}, "NaN"),
        ("Upsample", "", {"x": X, "mask": MASK + 80}, "from 0 to 79"),
        ("Permute", "permute_param { order: [1, 1] }", {"x": X}, "different axes"),
        ("Permute", "permute_param { order: 4 }", {"x": X}, "different axes"),
        ("ShuffleChannel", "shuffle_channel_param { group: 4 }", {"x": X}, "must divide"),
        ("CropCenter", "crop_center_param { crop_size: [0, 0, 0, 2] }", {"x": X}, "leaves nothing"),
        ("Interp", "", {"x": X}, "needs a zoom_factor"),
        ("PriorBox", "", {"x": X, "image": X}, "min_size"),
        (
            "DetectionOutput",
            "detection_output_param { num_classes: 3 }",
            {"a": np.zeros((1, 8)), "b": np.zeros((1, 4)), "c": np.zeros((1, 2, 8))},
            "need 6 scores",
        ),
    ],
)
def test_refusals_name_the_layer(kind, settings, inputs, message):
    with pytest.raises(CaffeError, match=f'layer "l".*{message}'):
        run(kind, settings, **inputs)
