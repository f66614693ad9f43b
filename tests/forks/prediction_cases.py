"""The layers of the forks' deploy nets: activations, normalisations, sequences, volumes and detectors' outputs."""

import numpy as np
from forks.harness import Cases, layer, opencv

CASES = Cases()
X, SEQUENCE = (2, 6, 7, 5), (7, 3, 5)


def one(name, field="", *settings, shape=X, gradients="a", tops="y", **case):
    for own in settings or [""]:
        text = layer(name.split("-")[1], "a", tops, f"{field} {{ {own} }}" if field else "")
        CASES.add(name, {"a": shape}, text, gradients, outputs=tops, **case)


def wide(rng, shape):
    return rng.standard_normal(shape) ** 3 * 4


one("opencv-Mish", gradients="", feeds={"a": wide}, oracle=opencv, tolerance=1e-6)
one("opencv-HardSwish", gradients="", feeds={"a": wide}, oracle=opencv, tolerance=1e-6)
one("soeaver-SeLu", "selu_param", "", "lambda: 2 alpha: 0.5")
one("amsoftmax-Flip", "flip_param", "", "flip_height: true", "flip_width: false flip_height: true")
one("amsoftmax-Normalize", "normalize_param", "", 'normalize_type: "L1"', tops="y norm")
one("amsoftmax-Normalize", "normalize_param", 'normalize_type: "L2"', shape=(4, 9))
one("yolo-Reorg", "reorg_param", "stride: 3", "stride: 3 reverse: true", shape=(2, 18, 6, 9), gradients="")

one("pspnet-BN", "bn_param", "frozen: true eps: 0.01", "momentum: 0.5", phase="TRAIN", weights="positive")
one("pspnet-BN", "bn_param", "momentum: 0.5", shape=(5, 4), phase="TRAIN", weights="positive")
STORED = {"gradients": "", "weights": "positive", "blobs": [(6,), (6,), (1,), (6,), (6,)]}
one("opencv-BatchNorm", "batch_norm_param", "scale_bias: true eps: 0.001", oracle=opencv, **STORED)

# The fork's CPU code mixes up the streams' recurrent terms, and its GPU code does not. These come from a mended build.
LSTM = "num_output: 4 weight_filler { type: 'xavier' }"
one("ocr-Lstm", "lstm_param", LSTM, f"{LSTM} clipping_threshold: 0.05", shape=SEQUENCE)
CONTINUED = layer("Lstm", "a cont", "y", f"lstm_param {{ {LSTM} }}")
CASES.add("ocr-Lstm", {"a": (7, 1, 5), "cont": (7, 1)}, CONTINUED, feeds={"cont": "int4"})
one("ocr-Reverse", "reverse_param", "", shape=SEQUENCE)
one("ocr-Transpose", "transpose_param", "dim: [2, 0, 1]", shape=SEQUENCE)
BLOCK = "numTransition: 3 growthRate: 2"
one(
    "ocr-DenseBlock",
    "denseblock_param",
    BLOCK,
    f"{BLOCK} use_BC: true",
    gradients="",
    weights=lambda rng, shape: rng.standard_normal(shape) / 3 if shape[0] > 1 else rng.uniform(0.5, 1.5, shape),
)
DECODINGS = ("", "blank_index: -1", "blank_index: 1 ctc_merge_repeated: false")
one("ocr-CTCGreedyDecoder", "ctc_decoder_param", *DECODINGS, shape=(9, 5, 3), gradients="")
CASES.add(
    "ocr-CTCGreedyDecoder",
    {"a": (5, 200, 3), "labels": (200, 4, 1, 1)},
    layer("CTCGreedyDecoder", "a labels", "y"),
    feeds={"labels": lambda rng, shape: rng.choice([-1, 0, 0, 1, 1, 2, 2], shape)},
)
INDICATOR = layer("ContinuationIndicator", "", "cont", "continuation_indicator_param { time_step: 7 batch_size: 3 }")
CASES.add("warpctc-ContinuationIndicator", {"a": (7, 3)}, INDICATOR + layer("Eltwise", "a cont", "y", name="sum"))


def pytorch(function, **settings):
    """video-caffe's layers are calls of cuDNN, as PyTorch's are on a GPU."""

    def oracle(case, inputs, blobs):
        import torch

        return {"y": getattr(torch.nn.functional, function)(*map(torch.tensor, (inputs["a"], *blobs)), **settings)}

    return oracle


CLIP = {"shape": (2, 4, 5, 7, 7), "gradients": ""}
WINDOW = "kernel_shape { dim: [2, 3, 3] } stride_shape { dim: [1, 2, 2] } pad_shape { dim: [0, 1, 1] }"
SLIDING = {"stride": (1, 2, 2), "padding": (0, 1, 1)}
FILTERS = {"blobs": [(6, 2, 2, 3, 3), (6,)], "oracle": pytorch("conv3d", groups=2, **SLIDING)}
one("pytorch-NdConvolution", "convolution_param", f"num_output: 6 group: 2 {WINDOW}", **FILTERS, **CLIP)
for method, function in (("MAX", "max_pool3d"), ("AVE", "avg_pool3d")):
    oracle = pytorch(function, kernel_size=(2, 3, 3), **SLIDING)
    one("pytorch-NdPooling", "pooling_param", f"pool: {method} {WINDOW}", oracle=oracle, **CLIP)
HALVED = "kernel_shape { dim: [2, 2, 2] } stride_shape { dim: [2, 2, 2] }"
one("pytorch-NdPooling", "pooling_param", HALVED, oracle=pytorch("max_pool3d", kernel_size=2, ceil_mode=True), **CLIP)


def regions(rng, shape):
    """Some are empty, and some reach beyond the image."""
    corners = rng.uniform(-8, 36, (shape[0], 2))
    return np.column_stack([rng.randint(0, 2, shape[0]), corners, corners + rng.uniform(-3, 30, (shape[0], 2))])


CASES.add(
    "intel-PSROIPooling",
    {"a": (2, 18, 9, 11), "regions": (20, 5)},
    layer("PSROIPooling", "a regions", "y", "psroi_pooling_param { spatial_scale: 0.25 output_dim: 2 group_size: 3 }"),
    "a",
    {"regions": regions},
)
for settings in ("min_size: 4 pre_nms_topn: 200 post_nms_topn: 500", "post_nms_topn: 30 nms_thresh: 0.4 base_size: 12"):
    anchors = f"proposal_param {{ ratio: [0.5, 0.667, 2] scale: [2, 5] {settings} }}"
    CASES.add(
        "pvanet-Proposal",
        {"scores": (1, 12, 7, 9), "offsets": (1, 24, 7, 9), "info": (1, 6)},
        layer("Proposal", "scores offsets info", "y score", anchors),
        feeds={
            "scores": "unit",
            "offsets": lambda rng, shape: rng.standard_normal(shape) / 3,
            "info": lambda rng, shape: [110, 140, 1.5, 0.75, 73, 187],
        },
        outputs="y score",
    )

ANCHORS = "num_classes: 4 num_box: 2 biases: [1.1, 1.2, 3.4, 4.4, 2, 0.7]"
for bottoms, threshold in (("a", 0.3), ("a b", 0.4), ("a", 0.999)):
    rest = f"yolo_detection_output_param {{ {ANCHORS} confidence_threshold: {threshold} }}"
    grids = dict(zip(bottoms.split(), [(1, 18, 5, 5), (1, 18, 10, 10)]))
    CASES.add("yolo-YoloDetectionOutput", grids, layer("YoloDetectionOutput", bottoms, "y", rest))
SCALES = f"{ANCHORS} mask: [2, 1, 0, 1] anchors_scale: [2, 1] nms_threshold: 0.2"
CASES.add(
    "yolo-Yolov3DetectionOutput",
    {"a": (1, 18, 4, 7), "b": (1, 18, 8, 14)},
    layer("Yolov3DetectionOutput", "a b", "y", f"yolov3_detection_output_param {{ {SCALES} }}"),
)

CASES.add(
    "opencv-Proposal",
    {"scores": (1, 4, 3, 4), "offsets": (1, 8, 3, 4), "info": (1, 3)},
    layer(
        "Proposal", "scores offsets info", "y score", "proposal_param { ratio: [0.5, 2] scale: 2 post_nms_topn: 30 }"
    ),
    feeds={"scores": "unit", "info": lambda rng, shape: [48, 64, 1]},
    outputs="y score",
    oracle=opencv,
    fork="opencv",
)
for operation, bottoms in (("PROD", "a b"), ("SUM", "b a"), ("MAX", "b a")):
    text = layer("Eltwise", bottoms, "y", f"eltwise_param {{ operation: {operation} }}")
    CASES.add("opencv-Eltwise", {"a": (1, 6, 7, 5), "b": (1, 6, 1, 1)}, text, oracle=opencv, fork="opencv")
