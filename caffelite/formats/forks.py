"""The forks that a net may name, and their layers and settings that caffelite lacks, so that errors can say so."""

from __future__ import annotations

from caffelite.errors import require, suggestion

FORKS = (
    "bvlc", "ssd", "refinedet", "textboxes", "faceboxes", "opencv", "hed", "segnet", "pspnet", "deeplab", "yolo",
    "nvidia", "intel",
)  # fmt: skip

SSD = "SSD (weiliu89/caffe)"

_LAYERS_BY_FORK = {
    SSD: "AnnotatedData MultiBoxLoss DetectionEvaluate VideoData",
    "SegNet (alexgkendall/caffe-segnet)": "DenseImageData",
    "SegNet (alexgkendall/caffe-segnet) or PSPNet (hszhao/PSPNet)": "BN",
    "HED (s9xie/hed)": "ImageLabelmapData",
    "DeepLab": "ImageSegData SegAccuracy DenseCRF MatRead MatWrite",
    "R-FCN (daijifeng001/caffe-rfcn)": "PSROIPooling BoxAnnotatorOHEM SmoothL1LossOHEM SoftmaxWithLossOHEM",
    "FlowNet (lmb-freiburg/flownet2)": "Correlation FlowWarp DataAugmentation Resample ChannelNorm",
    "CRF as RNN (torrvision/crfasrnn)": "MultiStageMeanfield",
    "OpenPose's training (CMU-Perceptual-Computing-Lab/caffe_train)": "CPMData",
    "C3D (facebook/C3D)": "Convolution3D Pooling3D",
    "SphereFace (wy1iu/sphereface)": "MarginInnerProduct",
    "center loss (ydwen/caffe-face)": "CenterLoss",
    "NVIDIA (NVIDIA/caffe)": "DetectNetTransformation",
}

MISSING_LAYERS: dict[str, str] = {name: fork for fork, names in _LAYERS_BY_FORK.items() for name in names.split()}

MISSING_SOLVER_FIELDS: dict[str, str] = dict.fromkeys(
    ("eval_type", "ap_version", "show_per_class_result", "plateau_winsize"), SSD
)

_BY_V1_NAME = {name.upper(): name for name in MISSING_LAYERS}


def fork_name(fork: str) -> str:
    """The name as a layer's `fork` field has it."""
    name = str(fork).lower()
    require(name in FORKS, f'fork is "{fork}"; it must be one of {", ".join(FORKS)}.{suggestion(name, FORKS)}')
    return name


def missing_layer(layer_type: str) -> str | None:
    """The reason to refuse this layer type, in today's or V1's spelling, if it is a fork's that we lack."""
    name = _BY_V1_NAME.get(layer_type.upper().replace("_", ""))
    return name and f"the layer type {name} is from the {MISSING_LAYERS[name]} fork, and caffelite does not have it"
