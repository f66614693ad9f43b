"""What the recordings of the forks' training layers do not reach."""

import itertools

import numpy as np
import pytest
from gradient_check import build, layer, spaced
from net_support import assert_close, noise
from solver_cases import logged

from caffelite.errors import CaffeError

MARGIN = 'margin_inner_product_param { num_output: 3 type: QUADRUPLE weight_filler { type: "xavier" } }'
CENTER = "center_loss_param { num_output: 3 }"


def ctc_by_listing_paths(scores, text):
    """The loss and its gradient in float64, for scores of [time, classes] whose blank is 0."""
    powers = np.exp(scores.astype(np.float64) - scores.max(1, keepdims=True))
    probabilities, emitted = powers / powers.sum(1, keepdims=True), np.zeros(scores.shape)
    for path in itertools.product(range(scores.shape[1]), repeat=len(scores)):
        if [letter for letter, _ in itertools.groupby(path) if letter] == text:
            emitted[range(len(path)), path] += probabilities[range(len(path)), path].prod()
    total = emitted[0].sum()
    return (-np.log(total), probabilities - emitted / total) if total else (0, emitted)


@pytest.mark.parametrize("scale", [1, 40])
def test_ctc_with_empty_tight_and_impossible_texts(scale):
    labels, scores = np.array([[0, 0, 0, 0], [1, 1, 1, 0], [2, 2, 1, 1], [1, 0, 2, 1]]), noise((5, 4, 3)) * scale
    net = build(layer("WarpCTCLoss", "x t", settings="loss_weight: 0.5"), x=scores, t=labels)
    losses, slopes = zip(*(ctc_by_listing_paths(scores[:, n], row[row > 0].tolist()) for n, row in enumerate(labels)))
    assert losses[2] == 0
    assert_close(net.forward()["y"], np.mean(losses))
    assert_close(net.backward()["x"], 0.5 * np.stack(slopes, 1))


def test_ctc_follows_a_change_of_length_and_batch():
    net = build(layer("CtcLoss", "x t"), x=noise((5, 2, 3)), t=np.ones((2, 2)))
    for steps, samples in ((5, 2), (4, 3), (3, 1), (4, 4)):
        scores = noise((steps, samples, 3))
        for name, values in (("x", scores), ("t", np.tile([1, 2], (samples, 1)))):
            net.blobs[name].reshape(*values.shape)
            net.blobs[name].data[...] = values
        losses, slopes = zip(*(ctc_by_listing_paths(scores[:, n], [1, 2]) for n in range(samples)))
        assert_close(net.forward()["y"], np.mean(losses))
        assert_close(net.backward()["x"], np.stack(slopes, 1))


def test_mining_follows_a_changing_number_of_regions():
    text = layer("SoftmaxWithLossOHEM", "x t", "y p each", "loss_param { ignore_label: -1 } " + "loss_weight: 0 " * 3)
    text += layer("BoxAnnotatorOHEM", "rois each t w", "hard kept", "box_annotator_ohem_param { roi_per_img: 2 }")
    net = build(text, x=np.zeros((1, 3)), t=[0], rois=np.zeros((1, 5)), w=np.zeros((1, 4)))
    for count in (7, 5, 9):
        x, t = noise((count, 3), count), np.arange(count) % 4 - 1
        for name, values in {"x": x, "t": t, "rois": np.zeros((count, 5)), "w": np.ones((count, 4))}.items():
            net.blobs[name].reshape(*values.shape)
            net.blobs[name].data[...] = values
        losses = np.where(t < 0, 0, np.log(np.exp(x).sum(1)) - x[range(count), t])
        tops = net.forward()
        assert_close(net.blobs["each"].data, losses)
        assert tops["hard"].ravel().tolist() == np.where(losses >= np.sort(losses)[-2], t, -1).tolist()


def test_a_margin_takes_features_of_zeros_and_looking_does_not_anneal_it():
    settings = MARGIN.replace("type: Q", "gamma: 1 type: Q")
    net = build(layer("MarginInnerProduct", "x t", "y lambda", settings), x=np.zeros((2, 4)), t=[0, 2])
    assert_close(net.forward()["y"], np.zeros((2, 3)))
    assert np.isfinite(net.backward(**{"y": np.ones((2, 3)), "lambda": np.zeros(1)})["x"]).all()
    weights = net.params["l"][0].data.copy()
    assert net.blobs["lambda"].data == 1 / 2
    assert net.forward()["lambda"] == np.float32(1 / 3)
    assert net.params["l"][0].data.tobytes() == weights.tobytes()


def test_accuracy_counts_a_masks_void_pixels_as_misses_and_says_so_once():
    net = build(layer("Accuracy", "x t", "y each"), x=[[[[1, 0, 1, 1]], [[0, 1, 0, 0]]]], t=[[[[0, 1, 1, 2]]]])
    with logged() as lines:
        tops = [net.forward(), net.forward()][-1]
    assert (tops["y"], tops["each"].tolist()) == (0.5, [1, 0.5])
    assert sum("the label 2 as a miss" in line for line in lines) == 1


@pytest.mark.parametrize(
    ("kind", "bottoms", "settings", "message"),
    [
        ("SoftmaxWithLoss", "x t", "loss_param { weight_by_label_freqs: true class_weighting: 1 }", "1 times for 3"),
        ("SigmoidCrossEntropyLoss", "x x", "loss_param { weight_by_label_freqs: true }", "only SoftmaxWithLoss"),
        ("CenterLoss", "x bad", CENTER, "found the label 3"),
        ("CenterLoss", "x x", CENTER, "2 samples need as many labels"),
        ("CenterLoss", "x t", "", "num_output must be set"),
        ("MarginInnerProduct", "x bad", MARGIN, "found the label 3"),
        ("LabelSpecificAdd", "x bad", "", "found the label 3"),
        ("SegAccuracy", "x bad", "", "found the label 3"),
        ("InnerProduct", "x", "inner_product_param { num_output: 2 normalize: true transpose: true }", "transpose"),
        ("SmoothL1LossOHEM", "x t", "", "must have one shape"),
        ("CtcLoss", "steps bad", "", "found the label 3"),
        ("CtcLoss", "x t", "", "must be time, samples, classes"),
        ("CtcLoss", "steps t", "ctc_loss_param { blank_label: 3 }", "lack the blank"),
        ("CtcLoss", "steps t", "ctc_loss_param { alphabet_size: 4 }", "alphabet_size"),
        ("CtcLoss", "steps t", "ctc_loss_param { time_step: 5 }", "time_step is 5"),
        ("WarpCTCLoss", "steps t", "ctc_loss_param { output_delay: 1 }", "output_delay"),
    ],
)
def test_what_cannot_work_is_refused(kind, bottoms, settings, message):
    inputs = {"x": spaced(2, 3), "t": [0, 1], "bad": [0, 3], "steps": spaced(4, 2, 3)}
    with pytest.raises(CaffeError, match=message):
        build(layer(kind, bottoms, "y", settings), **inputs).forward()
