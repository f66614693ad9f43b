"""The forks' layers for segmentation, faces, hard examples and text. R-FCN's are recorded from Intel's CPU code."""

import numpy as np
from forks.harness import Cases, layer

CASES = Cases()
X, ROWS = (2, 6, 7, 5), {"a": (8, 6), "b": (8,)}
PIXELS = {"a": X, "b": (2, 1, 7, 5)}


def add(name, shapes, settings="", gradients="a", tops="y", **case):
    """Each input is a bottom of the one layer, and each top is recorded."""
    body = layer(name.split("-")[1], " ".join(shapes), tops, settings)
    CASES.add(name, shapes, body, gradients, **{"outputs": tops, "phase": "TRAIN", **case})


def add_after_bias(name, shapes, settings="", tops="y", **case):
    """For a layer that refuses force_backward: a learned bias below it asks for the gradient."""
    bottoms = " ".join(["s", *list(shapes)[1:]])
    body = layer("Bias", "a", "s", "bias_param { num_axes: 0 }", "bias") + layer(
        name.split("-")[1], bottoms, tops, settings
    )
    CASES.add(name, shapes, body, "s", outputs=tops, phase="TRAIN", force=False, **case)


for settings, labels in (("ignore_label: 6 ignore_label: 2", "int7"), ("reset: false", "int4")):
    add("pspnet-SegAccuracy", PIXELS, f"seg_accuracy_param {{ {settings} }}", "", feeds={"b": labels})
FEW = {"a": (1, 9, 2, 2), "b": (1, 1, 2, 2)}  # most classes are absent, and scores tie
add("pspnet-SegAccuracy", FEW, "", "", feeds={"a": "int2", "b": "int9"})

BIAS = "label_specific_add_param { bias: -0.35 }"
ANNEALED = "label_specific_add_param { bias_base: -0.1 bias_gamma: -0.05 bias_power: 2 bias_min: -0.4 iteration: 3 }"
for settings, tops, phase in ((BIAS, "y", "TRAIN"), (BIAS, "y", "TEST"), (ANNEALED, "y z", "TRAIN")):
    add("amsoftmax-LabelSpecificAdd", ROWS, settings, tops=tops, phase=phase, feeds={"b": "int6"})
add("amsoftmax-InnerProduct", {"a": X}, "inner_product_param { num_output: 4 normalize: true }")
add("nvidia-L1Loss", {"a": X, "b": X}, gradients="a b")
for kind in ("TRIPLE", "QUADRUPLE"):  # with two features, the angles reach all the way round
    settings = f"margin_inner_product_param {{ num_output: 4 type: {kind} gamma: 0.2 iteration: 3 lambda_min: 0.52 }}"
    add("sphere-MarginInnerProduct", {"a": (40, 2), "b": (40,)}, settings, tops="y lambda", feeds={"b": "int4"})


def regions(rng, shape):
    return np.column_stack([rng.randint(0, 3, shape[0]), rng.uniform(0, 99, (shape[0], 4))])


FIXED, ZERO = "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 12 }", "loss_weight: 0 "
for settings in ("", FIXED):
    add("intel-SoftmaxWithLossOHEM", ROWS, settings, feeds={"b": "int6"})
    add("intel-SmoothL1LossOHEM", {"a": X, "b": X}, settings, "a b")
add("intel-SoftmaxWithLossOHEM", PIXELS, ZERO * 3, "", "y p each", outputs="y each", feeds={"b": "int6"})
BOXES = {"a": (9, 8), "b": (9, 8, 1, 1), "c": (9, 8, 1, 1)}
add_after_bias("intel-SmoothL1LossOHEM", BOXES, "loss_weight: 1 " + ZERO + FIXED, "y each", feeds={"c": "unit"})
for settings in ("roi_per_img: 4", "roi_per_img: 7 ignore_label: 255"):
    shapes = {"rois": (20, 5), "loss": (20, 1, 1, 1), "label": (20,), "weights": (20, 8, 1, 1)}
    settings = f"box_annotator_ohem_param {{ {settings} }}"
    add("intel-BoxAnnotatorOHEM", shapes, settings, "", "y z", feeds={"rois": regions, "label": "int5"})


def letters(rng, shape):
    return np.where(np.arange(9)[:, None] < [3, 1, 2], rng.randint(0, 4, shape), -1)


def indicators(rng, shape):
    return (np.arange(9)[:, None] > 0) & (np.arange(9)[:, None] < [9, 4, 6])


SCORES, LAST = (9, 3, 5), "ctc_loss_param { blank_index: 4 }"
add("ocr-WarpCTCLoss", {"a": SCORES, "b": (3, 4, 1, 1)}, feeds={"b": "int4"})
add("ocr-WarpCTCLoss", {"a": (40, 2, 30), "b": (2, 10)}, LAST, feeds={"b": "int9"})
for settings in ("", LAST):
    shapes = {"a": SCORES, "b": (9, 3), "c": (9, 3)}
    add_after_bias("ocr-WarpCTCLoss", shapes, settings, feeds={"b": indicators, "c": letters})
FEEDS = {"b": lambda rng, shape: [9, 5, 7], "c": lambda rng, shape: [4, 0, 2], "d": "int4"}
add_after_bias("ocr-WarpCTCLoss", {"a": SCORES, "b": (3,), "c": (3,), "d": (4, 3)}, LAST, feeds=FEEDS)
SETTINGS = "ctc_loss_param { blank_label: 4 alphabet_size: 5 time_step: 9 }"
add("warpctc-CtcLoss", {"a": SCORES, "b": (3, 4)}, SETTINGS, feeds={"b": "int5"})
SETTINGS = "labelsequence_accuracy_param { blank_label: 2 }"
add("warpctc-LabelsequenceAccuracy", {"a": (99, 3, 3), "b": (99, 2)}, SETTINGS, "", feeds={"a": "int3", "b": "int3"})
