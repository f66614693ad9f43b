"""The forks that a net may name, and their layers and settings that caffelite lacks, so that errors can say so."""

from __future__ import annotations

import re

from caffelite.errors import require, suggestion

FORKS = (
    "bvlc", "ssd", "refinedet", "textboxes", "faceboxes", "opencv", "hed", "segnet", "pspnet", "deeplab", "yolo",
    "nvidia", "intel", "amsoftmax",
)  # fmt: skip

assumed: str | None = None

_AMSOFTMAX = "AMSoftmax (happynear/caffe-windows)"
_C3D = "C3D (facebookarchive/C3D)"
_DEEPLAB = "DeepLab"
_INTEL = "Intel (intel/caffe)"
_NVIDIA = "NVIDIA (NVIDIA/caffe)"
_OCR = "OCR (senlinuc/caffe_ocr)"
_SSD = "SSD (weiliu89/caffe)"
_TSN = "TSN (yjxiong/caffe)"
_VIDEO = "video-caffe (chuckcho/video-caffe)"
_YOLO = "YOLO (eric612/MobileNet-YOLO)"

_LAYERS_BY_FORK = {
    _AMSOFTMAX: "ChannelScale GlobalLSEMargin InnerDistance LargeMarginInnerProduct Local PredictBox",
    _C3D: "Convolution3D Deconvolution3D Pooling3D VideoSegmentationData VideoWithVoxelTruthData VoxelSoftmax "
    "VoxelSoftmaxLoss",
    _DEEPLAB: "AdaptiveBiasChannel BiasChannel DenseCRF DomainTransform MatRead MatWrite Padding UniqueLabel",
    _INTEL: "BoxData EvalDetection SpatialDropout",
    _NVIDIA: "DetectNetTransformation TRT",
    _OCR: "ReverseTime SoftmaxWithLossMultiLabel",
    _TSN: "BatchReduction Gather Scatter SegData SyncBN",
    _YOLO: "AssistedExcitation GaussianYolov3 LaneData SegmentationEvaluate YoloSeg Yolov3",
    f"{_YOLO} or {_INTEL}": "RegionLoss",
    "CRF as RNN (torrvision/crfasrnn)": "MultiStageMeanfield",
    "FlowNet (lmb-freiburg/flownet2)": "Accum ChannelNorm Correlation Correlation1D CustomData DataAugmentation "
    "Downsample FLOWriter FlowAugmentation FlowWarp GenerateAugmentationParameters",
    "HED (s9xie/hed)": "ImageLabelmapData",
    "OpenPose (CMU-Perceptual-Computing-Lab/caffe_train)": "CPMData",
    "R-FCN (soeaver/py-RFCN-priv)": "DeformableConvolution DeformablePSROIPooling FocalLoss FrcnnAnchorTarget "
    "FrcnnProposal FrcnnProposalTarget MaskPooling MaskResize ROIAlign ROIMaskPooling ROIWarping ReLUX",
}

# Each of these would change the result. They are listed by their message, without its "Parameter".
_SETTINGS_BY_FORK = {
    _AMSOFTMAX: {
        "Accuracy": "min_is_better",
        "BatchNorm": "disable_mean disable_variance",
        "CenterLoss": "distance_type",
        "Dropout": "sqrt_scale",
        "ImageData": "balance_by balance_class face_mirror face_point_num face_transform label_cut_end "
        "label_cut_start max_aspect_ratio max_random_scale max_random_shift max_rotate_angle max_shear_ratio "
        "min_random_scale",
        "MemoryData": "transpose",
        "Parameter": "blob_filler",
        "Scale": "min_value max_value",
        "Softmax": "class_weight cutting_point hard_mining_label hard_ratio label_smooth_factor normalize_type",
        "Solver": "clamp_weights_lower clamp_weights_upper clip_weights",
        "Transformation": "aspect_max aspect_min center_crop erase_ratio scale_max scale_min",
    },
    _DEEPLAB: {
        "BatchNorm": "update_global_stats",
        "Convolution": "hole_h hole_w",
        "ImageData": "has_label max_labels",
        "Solver": "stepearly",
        "V1Layer": "softmaxloss_param strict_dim",
    },
    _INTEL: {
        "BatchNorm": "relu stats_batch_size",
        "Concat": "per_fla_fuse",
        "Convolution": "coeff fusion_type negative_slope relu",
        "Data": "side",
        "Filler": "scale",
        "ImageData": "min_height min_width",
        "InnerProduct": "negative_slope relu",
        "Net": "bn_stats_batch_size compile_net_state",
        "Pooling": "avg_include_pad axis kernel_size_3d pad_3d stride_3d",
        "ReLU": "fuse",
        "Reshape": "pixelshuffler",
        "ROIPooling": "pooled_size",
        "Solver": "disabled_update local_gw_ratio local_lr_auto test_offset",
        "Transformation": "bgr2rgb flow pad random_aspect_ratio_param random_resize_param",
    },
    _NVIDIA: {
        "Dropout": "random_seed",
        "ELU": "lambda",
        "ImageData": "dataset_share_per_node short_side",
        "MultiBoxLoss": "ignore_difficult_gt",
        "Solver": "larc larc_eta larc_policy larc_turbo max_momentum max_weight_decay momentum_policy momentum_power "
        "test_and_snapshot_last_epochs weight_decay_policy weight_decay_power",
        "Transformation": "allow_upscale forward_packing horizontal_stretch_lower horizontal_stretch_upper "
        "img_rand_resize_lower img_rand_resize_upper interpolation_algo_down interpolation_algo_up "
        "rand_resize_ratio_lower rand_resize_ratio_upper random_seed vertical_stretch_lower vertical_stretch_upper",
    },
    f"{_NVIDIA} or {_INTEL}": {"Loss": "label_smoothing"},
    _OCR: {
        "Data": "task_class_num",
        "ImageData": "regression task_class_num",
        "MemoryData": "label_size",
        "Transformation": "add_noise noise_ratio",
    },
    _TSN: {
        "Convolution": "dilation_h dilation_w",
        "Transformation": "fix_crop is_flow max_distort more_fix_crop multi_scale original_image scale_ratios stride "
        "upper_height upper_size upper_width",
    },
    _VIDEO: {"MemoryData": "length"},
    _YOLO: {
        "AnnotatedData": "difficult_label_warmup seg_resize_height seg_resize_width seg_scales single_class "
        "train_diffcult yolo_data_jitter yolo_data_type",
        "Transformation": "apply_probability contrast_brightness_adjustment cvt_bgr2rgb debug_params "
        "enable_classf_aug max_brightness_shift max_color_shift max_contrast max_rotation_angle max_scaling_factor "
        "max_smooth min_contrast min_scaling_factor min_side min_side_max min_side_min smooth_filtering",
    },
    "CTPN (tianzhi0549/CTPN)": {"BN": "axis decay moving_average var_eps"},
}

# The values at which such settings do nothing, by name.
_NEUTRAL_VALUES: dict[float | str, str] = {
    0: "add_noise allow_upscale balance_class bgr2rgb bn_stats_batch_size center_crop contrast_brightness_adjustment "
    "cvt_bgr2rgb debug_params difficult_label_warmup disable_mean disable_variance disabled_update enable_classf_aug "
    "erase_ratio face_mirror face_transform fix_crop flow fuse ignore_difficult_gt img_rand_resize_lower "
    "img_rand_resize_upper is_flow label_cut_end label_cut_start label_smooth_factor label_smoothing larc larc_turbo "
    "local_lr_auto max_aspect_ratio max_color_shift max_random_shift max_rotate_angle max_rotation_angle "
    "max_shear_ratio min_height min_is_better min_side min_side_max min_side_min min_width more_fix_crop multi_scale "
    "negative_slope original_image pad per_fla_fuse rand_resize_ratio_lower rand_resize_ratio_upper regression relu "
    "short_side smooth_filtering sqrt_scale stats_batch_size test_and_snapshot_last_epochs test_offset transpose "
    "yolo_data_type",
    1: "avg_include_pad dataset_share_per_node hard_ratio horizontal_stretch_lower horizontal_stretch_upper lambda "
    "length max_random_scale min_random_scale pixelshuffler scale task_class_num vertical_stretch_lower "
    "vertical_stretch_upper",
    -1: "clip_weights random_seed",
    "fixed": "momentum_policy weight_decay_policy",
    "L2": "distance_type",
    "NCHW": "forward_packing",
    "NONE_FUSION": "fusion_type",
    "Softmax": "normalize_type",
}

# VideoData's meanings, and the words in its block that tell them apart.
_VIDEO_DATA = {
    r"video_type|video_file|device_id|skip_frames": (_SSD, "a camera or a film"),
    r"num_segments|modality|name_pattern": (_TSN, "segments of a list of clips"),
    r"VIDEO_DATA|use_image|sampling_rate|use_temporal_jitter|show_data": (_C3D, "a list of clips"),
    r"source": (f"{_VIDEO} or {_C3D}", "a list of clips"),
    r"": ("SSD, C3D, video-caffe or TSN", "a camera, a film or a list of clips"),
}

# Types that caffelite has, but not in the meaning that a fork gives them.
MISSING_MEANINGS = {
    ("hed", "SigmoidCrossEntropyLoss"): "HED's SigmoidCrossEntropyLoss balances the classes in each image",
    ("faceboxes", "AnnotatedData"): "FaceBoxes' AnnotatedData samples squares, and drops small faces",
}

MISSING_LAYERS = {name: fork for fork, names in _LAYERS_BY_FORK.items() for name in names.split()}

MISSING_SETTINGS = {
    (f"{owner}Parameter", name): fork
    for fork, owners in _SETTINGS_BY_FORK.items()
    for owner, names in owners.items()
    for name in names.split()
}

NEUTRAL_VALUES = {name: value for value, names in _NEUTRAL_VALUES.items() for name in names.split()}

_BY_V1_NAME = {name.upper(): name for name in (*MISSING_LAYERS, "VideoData")}


def fork_name(fork: str) -> str:
    """The name as a layer's `fork` field has it."""
    name = str(fork).lower()
    require(name in FORKS, f'fork is "{fork}"; it must be one of {", ".join(FORKS)}.{suggestion(name, FORKS)}')
    return name


def assume(fork: str) -> None:
    """Take every net of this process to be this fork's, unless it names another. An adopted checkout does this."""
    global assumed
    assumed = fork_name(fork)


def missing_layer(layer_type: str, block: str = "") -> str | None:
    """The reason to refuse this layer type, in today's or V1's spelling, if it is a fork's. `block` is its text."""
    name = _BY_V1_NAME.get(layer_type.upper().replace("_", ""))
    if name == "VideoData":
        fork, what = next(meaning for words, meaning in _VIDEO_DATA.items() if re.search(words, block))
        return (
            f"the layer type VideoData, which reads {what}, is from the {fork} fork, and caffelite does not have it. "
            "Feed the frames through an Input layer"
        )
    return name and f"the layer type {name} is from the {MISSING_LAYERS[name]} fork, and caffelite does not have it"
