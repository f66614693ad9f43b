"""The rarer settings of SSD's loss, and RefineDet's further bottoms."""

import numpy as np
from forks.harness import Cases, layer

CASES = Cases()
PRIORS, CLASSES = 60, 4


def priors(rng, shape):
    corners = rng.uniform(-0.1, 0.6, (PRIORS, 2))
    return [np.hstack([corners, corners + rng.uniform(0.2, 0.5, (PRIORS, 2))]), [[0.1, 0.1, 0.2, 0.2]] * PRIORS]


def objects(rng, shape, classes=CLASSES):
    """Three in each image that has any. Two of them want the same priors."""
    rows = np.zeros(shape[2:])
    rows[:, 0], rows[:, 1], rows[2::3, 7] = np.arange(len(rows)) // 3, rng.randint(1, classes, len(rows)), 1
    rows[:, 3:5] = rng.uniform(0, 0.5, (len(rows), 2))
    rows[:, 5:7] = rows[:, 3:5] + rng.uniform(0.2, 0.5, (len(rows), 2))
    rows[1, 3:7] = rows[0, 3:7] + 0.01
    return rows


def loss(settings, rest="", fork="ssd", images=3, classes=CLASSES, more=(), labels=objects):
    """The forks cannot force a backward pass through this layer, so Scale layers ask for the gradients."""
    sets = classes if "share_location" in settings else 1
    shapes = {"a": (images, 4 * sets * PRIORS), "b": (images, classes * PRIORS), "priors": (1, 2, 4 * PRIORS)}
    shapes.update(objects=(1, 1, 3 * max(images - 1, 1), 8), **{name: (images, each * PRIORS) for name, each in more})
    scales = "".join(layer("Scale", x, x + "2", "scale_param { num_axes: 0 }", name="by " + x) for x in "ab")
    rest += f" multibox_loss_param {{ num_classes: {classes} {settings} }} "
    rest += f"propagate_down: [true, true{', false' * (len(shapes) - 2)}]"
    body = scales + layer("MultiBoxLoss", " ".join(["a2", "b2", *list(shapes)[2:]]), "y", rest)
    feeds = dict(priors=priors, objects=labels, **{name: "unit" for name, each in more if each == 2})
    options = {"force": False, "phase": "TRAIN", "weights": "positive"}
    CASES.add(f"{fork}-MultiBoxLossSettings", shapes, body, "a2 b2", feeds, **options)


loss("code_type: CORNER", "loss_param { normalization: FULL }")
loss("code_type: CORNER_SIZE bp_inside: true", "loss_param { normalize: false }")
loss("code_type: CENTER_SIZE encode_variance_in_target: true", "loss_param { normalization: NONE }")
loss("code_type: CENTER_SIZE use_prior_for_matching: false bp_inside: true ignore_cross_boundary_bbox: true")
loss("share_location: false mining_type: NONE overlap_threshold: 0.3")
loss("share_location: false mining_type: NONE overlap_threshold: 0.3 use_prior_for_matching: false")
loss("conf_loss_type: LOGISTIC mining_type: NONE", images=1)
loss("mining_type: HARD_EXAMPLE sample_size: 9 code_type: CENTER_SIZE ignore_cross_boundary_bbox: true")
loss("mining_type: HARD_EXAMPLE sample_size: 9 nms_param { nms_threshold: 0.4 top_k: 30 }")
loss("nms_param { nms_threshold: 0.3 top_k: 20 } use_prior_for_nms: true")
loss("background_label_id: 3 neg_pos_ratio: 1.5", labels=lambda rng, shape: objects(rng, shape, 3))
loss("map_object_to_agnostic: true mining_type: NONE", classes=2)
REFINED = "code_type: CENTER_SIZE objectness_score: 0.4"
loss(REFINED, fork="refinedet", classes=2)
loss(REFINED, fork="refinedet", more=[("objectness", 2)])
loss(REFINED, fork="refinedet", more=[("objectness", 2), ("first", 4)])

HEADS = {"a": (2, 4 * PRIORS), "b": (2, CLASSES * PRIORS), "priors": (1, 2, 4 * PRIORS), "objectness": (2, 2 * PRIORS)}
for shapes in (HEADS, dict(HEADS, first=(2, 4 * PRIORS))):
    settings = f"num_classes: {CLASSES} {REFINED} confidence_threshold: 0.3 nms_param {{ nms_threshold: 0.45 }}"
    body = layer("DetectionOutput", " ".join(shapes), "y", f"detection_output_param {{ {settings} }}")
    CASES.add("refinedet-DetectionOutput", shapes, body, feeds={"b": "unit", "objectness": "unit", "priors": priors})
