"""The forks' layers for additions.py. Each is a function from a size to a net of one layer, and that net's inputs."""

import numpy as np

FILLED = 'weight_filler { type: "gaussian" std: 0.02 }'
ANCHORS = "biases: [10, 13, 30, 61, 116, 90] num_box: 3 num_classes: 20"
WINDOW = "kernel_shape { dim: [3, 3, 3] } pad_shape { dim: [1, 1, 1] }"
random = np.random.default_rng(0)


def noise(*shape):
    return random.normal(size=shape)


def maps(count):
    return noise(count, 64, 28, 28)


def labels(classes, *shape):
    return random.integers(classes, size=shape)


def boxes(count, side=1.0):
    corners = random.uniform(0, 0.7, (count, 2))
    return side * np.hstack([corners, corners + random.uniform(0.05, 0.3, (count, 2))])


def regions(count):
    return np.hstack([np.zeros((count, 1)), boxes(count, 500)])


def priors(count):
    return np.array([[boxes(count).ravel(), [0.1, 0.1, 0.2, 0.2] * count]])


def objects(images, each):
    owners = np.arange(images).repeat(each)
    columns = [owners, 1 + labels(20, len(owners)), 0 * owners, *boxes(len(owners)).T, 0 * owners]
    return np.column_stack(columns)[None, None]


def detections(count):
    owners = np.arange(4).repeat(count // 4)
    return np.column_stack([owners, 1 + labels(20, count), random.random(count), boxes(count)])[None, None]


def probabilities(count, classes):
    scores = np.exp(2 * noise(count, classes) + 8 * (np.arange(classes) == 0))
    return (scores / scores.sum(1, keepdims=True)).reshape(1, -1)


def side_of(cells):
    return round(cells**0.5)


def on_maps(settings=""):
    return 2, "images", settings, lambda n: [maps(n)]


def on_faces(settings):
    return 16, "faces", settings, lambda n: [noise(n, 512), labels(1000, n)]


def on_text(settings=""):
    return 40, "steps", settings, lambda n: [noise(n, 32, 37), 1 + labels(36, 32, 8)]


def on_masks(settings=""):
    return 1, "images", settings, lambda n: [noise(n, 11, 128, 128), labels(11, n, 1, 128, 128)]


def on_grid(settings):
    return 169, "cells", settings, lambda n: [noise(1, 75, side_of(n), side_of(n)) - 2]


def proposal_inputs(cells):
    side = side_of(cells)
    return [random.random((1, 18, side, side)), 0.2 * noise(1, 36, side, side), np.array([[16 * side, 16 * side, 1]])]


# A row's first word is the layer's type. It has the small size, its unit, the settings, and the bottoms for a size.
TRAINED = {
    **{kind: on_maps() for kind in ("Mish", "HardSwish", "SeLu", "SeLuDropout", "Flip")},
    "BN SegNet": on_maps("bn_param { bn_mode: LEARN }"),
    "BN PSPNet": on_maps("bn_param { momentum: 0.9 }"),
    "BatchNorm NVIDIA": on_maps("batch_norm_param { scale_bias: true }"),
    "Normalize AMSoftmax": on_maps('normalize_param { normalize_type: "L2" }'),
    "Upsample YOLO": on_maps("upsample_param { scale: 2 }"),
    "Reorg": on_maps("reorg_param { stride: 2 }"),
    "Resample": on_maps("resample_param { type: LINEAR height: 56 width: 56 }"),
    "Transpose": on_maps("transpose_param { dim: [3, 0, 1, 2] }"),
    "Reverse": on_maps("reverse_param { axis: 0 }"),
    "DenseBlock": on_maps("denseblock_param { numTransition: 4 initChannel: 64 growthRate: 8 }"),
    "NdConvolution": (
        4,
        "frames",
        f"convolution_param {{ num_output: 32 {WINDOW} {FILLED} }}",
        lambda n: [noise(1, 16, n, 28, 28)],
    ),
    "NdPooling": (4, "frames", f"pooling_param {{ {WINDOW} }}", lambda n: [noise(1, 16, n, 28, 28)]),
    "Lstm": (20, "steps", f"lstm_param {{ num_output: 128 {FILLED} }}", lambda n: [noise(n, 16, 128)]),
    "PSROIPooling": (
        30,
        "regions",
        "psroi_pooling_param { spatial_scale: 0.0625 output_dim: 21 group_size: 7 }",
        lambda n: [noise(1, 1029, 32, 32), regions(n)],
    ),
    "CenterLoss": on_faces("center_loss_param { num_output: 1000 }"),
    "MarginInnerProduct": on_faces(f"margin_inner_product_param {{ num_output: 1000 type: QUADRUPLE {FILLED} }}"),
    "LabelSpecificAdd": (16, "faces", "", lambda n: [noise(n, 1000), labels(1000, n)]),
    "WarpCTCLoss": on_text(),
    "CtcLoss": on_text(),
    "L1Loss": (2, "images", "", lambda n: [maps(n), maps(n)]),
    "SoftmaxWithLoss weighted": on_masks(f"loss_param {{ weight_by_label_freqs: true class_weighting: {[2] * 11} }}"),
    "SoftmaxWithLossOHEM": (300, "regions", "", lambda n: [noise(n, 21, 1, 1), labels(21, n, 1, 1, 1)]),
    "SmoothL1LossOHEM": (300, "regions", "", lambda n: [noise(n, 8, 1, 1) for _ in range(3)]),
}
FORWARD_ONLY = {
    "BoxAnnotatorOHEM": (
        300,
        "regions",
        "box_annotator_ohem_param { roi_per_img: 128 } top: 'weights'",
        lambda n: [regions(n), random.random((n, 1, 1, 1)), labels(21, n, 1, 1, 1), noise(n, 8, 1, 1)],
    ),
    "CTCGreedyDecoder": (40, "steps", "", lambda n: [noise(n, 32, 37)]),
    "LabelsequenceAccuracy": (40, "steps", "", lambda n: [noise(32, n, 37), 1 + labels(36, 32, 8)]),
    "SegAccuracy": on_masks(),
    "Proposal": (256, "cells", "proposal_param { ratio: [0.5, 1, 2] scale: [2, 4, 8] }", proposal_inputs),
    "YoloDetectionOutput": on_grid(f"yolo_detection_output_param {{ {ANCHORS} }}"),
    "Yolov3DetectionOutput": on_grid(
        f"yolov3_detection_output_param {{ {ANCHORS} mask: [0, 1, 2] mask_group_num: 1 anchors_scale: 32 }}"
    ),
}
OF_SSD = {
    "MultiBoxLoss": (
        2000,
        "priors",
        "multibox_loss_param { num_classes: 21 code_type: CENTER_SIZE }",
        lambda n: [noise(4, 4 * n), noise(4, 21 * n), priors(n), objects(4, 3)],
    ),
    "DetectionOutput": (
        2000,
        "priors",
        "detection_output_param { num_classes: 21 code_type: CENTER_SIZE keep_top_k: 200 confidence_threshold: 0.01 "
        "share_location: true background_label_id: 0 nms_param { nms_threshold: 0.45 top_k: 400 } }",
        lambda n: [noise(1, 4 * n), probabilities(n, 21), priors(n)],
    ),
    "DetectionEvaluate": (
        400,
        "boxes",
        "detection_evaluate_param { num_classes: 21 }",
        lambda n: [detections(n), objects(4, n // 100)],
    ),
}
LAYERS = TRAINED | FORWARD_ONLY | OF_SSD


def net_and_inputs(row, size, backward):
    _, _, settings, make = LAYERS[row]
    inputs = {f"input{index}": np.float32(values) for index, values in enumerate(make(size))}
    text = "".join(
        f'input: "{name}" input_shape {{ {" ".join(f"dim: {n}" for n in values.shape)} }}\n'
        for name, values in inputs.items()
    )
    bottoms = " ".join(f'bottom: "{name}"' for name in inputs)
    text += f'layer {{ name: "timed" type: "{row.split()[0]}" {bottoms} top: "output" {settings} }}\n'
    return f"force_backward: {str(backward).lower()}\n{text}", inputs
