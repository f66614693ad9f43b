"""The layers that seven forks are best known for, with their usual settings."""

import numpy as np
from forks.harness import Cases, layer

CASES = Cases()
N, C, H, W, CLASSES = 2, 6, 7, 5, 4
X = (N, C, H, W)


def one(name, settings, shape=X, gradients="a", **case):
    CASES.add(name, {"a": shape}, layer(name.split("-")[1], "a", "y", settings), gradients, **case)


def truth(rng, shape):
    """Rows of image, label, instance, left, top, right, bottom, difficult. The batch's last image has no box."""
    rows = []
    for image, instance in np.ndindex(N, 3):
        corner, size = rng.uniform(0, 0.5, 2), rng.uniform(0.2, 0.5, 2)
        rows.append([image, rng.randint(1, CLASSES), instance, *corner, *(corner + size), instance == 2])
    return rows


def priors(top, sizes="min_size: 20 max_size: 36"):
    settings = f"prior_box_param {{ {sizes} aspect_ratio: 2 variance: [0.1, 0.1, 0.2, 0.2] }}"
    return layer("PriorBox", "map image", top, settings, "priors")


GRID = {"map": (N + 1, 1, H, W), "image": (N + 1, 1, 64, 48)}
HEADS = {**GRID, "loc": (N + 1, 16 * H * W), "conf": (N + 1, CLASSES * 4 * H * W), "truth": (1, 1, 3 * N, 8)}
CASES.add("ssd-PriorBox", GRID, priors("y", "min_size: 17.92 max_size: 38.4"))

# SSD's PriorBox has no backward pass, so Scale layers ask for the gradients in place of force_backward.
SCALES = "".join(layer("Scale", x, f"{x}_scaled", "scale_param { num_axes: 0 }", f"by_{x}") for x in ("loc", "conf"))
for settings in (
    "",
    "conf_loss_type: LOGISTIC",
    "loc_loss_type: L2 loc_weight: 0.5 neg_pos_ratio: 2",
    "match_type: BIPARTITE",
    "use_difficult_gt: false overlap_threshold: 0.35 neg_overlap: 0.35",
    "mining_type: NONE",
    "ignore_cross_boundary_bbox: true",
):
    rest = f"""multibox_loss_param {{ num_classes: {CLASSES} code_type: CENTER_SIZE {settings} }}
        loss_param {{ normalization: VALID }} propagate_down: [true, true, false, false]"""
    body = SCALES + priors("priors") + layer("MultiBoxLoss", "loc_scaled conf_scaled priors truth", "y", rest)
    training = {"phase": "TRAIN", "force": False, "weights": "positive"}
    CASES.add("ssd-MultiBoxLoss", HEADS, body, "loc_scaled conf_scaled", {"truth": truth}, **training)

FOUND = f"""detection_output_param {{
    num_classes: {CLASSES} code_type: CENTER_SIZE keep_top_k: 30 nms_param {{ nms_threshold: 0.45 top_k: 40 }} }}"""
for settings in ("", "evaluate_difficult_gt: false"):
    rest = f"detection_evaluate_param {{ num_classes: {CLASSES} overlap_threshold: 0.3 {settings} }}"
    body = priors("priors") + layer("DetectionOutput", "loc conf priors", "found", FOUND, "found")
    body += layer("DetectionEvaluate", "found truth", "y", rest)
    CASES.add("ssd-DetectionEvaluate", HEADS, body, feeds={"truth": truth, "conf": "unit"})

FILLERS = "scale_filler { value: 1 } shift_filler { value: 0 }"
one("enet-BN", f"bn_param {{ {FILLERS} }}", phase="TRAIN")
one("enet-BN", f"bn_param {{ bn_mode: INFERENCE {FILLERS} }}", gradients="")
rest = f"loss_param {{ weight_by_label_freqs: true ignore_label: {C} class_weighting: [0.5, 1, 1.5, 2, 2.5, 3] }}"
body = layer("SoftmaxWithLoss", "a b", "y", rest)
CASES.add("enet-SoftmaxWithLoss", {"a": X, "b": (N, 1, H, W)}, body, "a", {"b": f"int{C + 1}"})

for settings, phase in (("frozen: true", "TEST"), ("", "TEST"), ("momentum: 0.95", "TRAIN")):
    rest = f"bn_param {{ slope_filler {{ value: 1 }} bias_filler {{ value: 0 }} {settings} }}"
    one("pspnet-BN", rest, gradients="a" * (phase == "TRAIN"), phase=phase, weights="positive")

FEATURES, LABELS = {"a": (4 * N, C), "b": (4 * N,)}, {"b": f"int{CLASSES}"}
rest = f'center_loss_param {{ num_output: {CLASSES} center_filler {{ type: "xavier" }} }}'
CASES.add("face-CenterLoss", FEATURES, layer("CenterLoss", "a b", "y", rest), "a", LABELS, phase="TRAIN")
for kind in ("SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"):
    rest = f"""margin_inner_product_param {{ num_output: {CLASSES} type: {kind}
        base: 10 gamma: 0.5 power: 1 lambda_min: 2 weight_filler {{ type: "xavier" }} }}"""
    body = layer("MarginInnerProduct", "a b", "y lambda", rest)
    CASES.add("sphereface-MarginInnerProduct", FEATURES, body, "a", LABELS, phase="TRAIN")

one("yolo-Upsample", "upsample_param { scale: 2 }")
one("yolo-Upsample", "upsample_param { scale: 3 }")
one("yolo-Reorg", "reorg_param { stride: 2 }", (N, 8, 2 * H, 2 * W), gradients="")
rest = f"""yolov3_detection_output_param {{ num_classes: {CLASSES} confidence_threshold: 0.6
    biases: [10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319]
    mask: [3, 4, 5, 0, 1, 2] anchors_scale: [32, 16] mask_group_num: 2 }}"""
MAPS = {"a": (1, 3 * (5 + CLASSES), H, W), "b": (1, 3 * (5 + CLASSES), 2 * H, 2 * W)}
CASES.add("yolo-Yolov3DetectionOutput", MAPS, layer("Yolov3DetectionOutput", "a b", "y", rest))

one("ctpn-Transpose", "transpose_param { dim: [3, 0, 2, 1] }")
one("ctpn-Reverse", "reverse_param { axis: 2 }")
