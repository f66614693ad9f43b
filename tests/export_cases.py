"""A net for each layer that converts to ONNX, and inputs for it."""

import numpy as np
import pytest
from gradient_check import layer

import caffelite

IMAGE, VOLUME = (4, 7, 6), (2, 5, 7, 6)
PROPOSAL = (
    "proposal_param { ratio: [0.5, 1] scale: [1, 3] pre_nms_topn: 100 post_nms_topn: 8 min_size: 9 nms_thresh: 0.4 }"
)
YOLO = "num_classes: 3 num_box: 2 confidence_threshold: 0.3 biases: [1, 2, 3, 2.5, 4, 5]"
MASKS = "mask: [1, 2, 0, 1] anchors_scale: [2, 1]"
GROWTH, FIXED = [(0, 0), (1, 3), (5, 2), (6, 7)], [(0, 0), (0, 0)]
STEPS = {"x": (3, 5), "cont": (3,)}
WITH_MASK = 'layer { name: "p" type: "Pooling" bottom: "x" top: "p" top: "m" pooling_param { %s } }'


def case(kind, settings="", tops="y", before="", bottoms=None, growth=GROWTH, **inputs):
    """`growth` is what the runs add to the height and the width of each image."""
    inputs = inputs or {"x": IMAGE}
    return pytest.param(before + layer(kind, bottoms or " ".join(inputs), tops, settings), inputs, growth, id=kind)


CASES = [
    *map(case, ["ReLU", "ReLU6", "PReLU", "Sigmoid", "TanH", "BNLL", "AbsVal", "Softmax", "Flatten", "Dropout", "MVN"]),
    *map(case, ["BatchNorm", "Normalize", "Bias", "ArgMax", "Reduction"]),
    case("ReLU", "relu_param { negative_slope: 0.1 }"),
    case("ReLU6", "relu6_param { negative_slope: 0.1 }"),
    *map(case, ["Mish", "HardSwish", "SeLu", "SeLuDropout", "BN", "Reverse", "Flip"]),
    case("BatchNorm", "batch_norm_param { scale_bias: true }"),
    case("BatchNorm", "batch_norm_param { use_weight_bias: true bias_term: false }"),
    case("BatchNorm", "batch_norm_param { use_weight_bias: true use_global_stats: false }"),
    case("BN", "bn_param { bn_mode: INFERENCE }", x=(5,)),
    case("BN", "bn_param { bn_mode: LEARN }", "y mean variance"),
    case("Normalize", "normalize_param { }", x=(5,)),
    case("Normalize", 'normalize_param { normalize_type: "L1" }', "y norms"),
    case("InnerProduct", "inner_product_param { num_output: 3 normalize: true }", x=(5,)),
    case("DenseBlock", "denseblock_param { numTransition: 2 growthRate: 3 }"),
    case("DenseBlock", "denseblock_param { numTransition: 2 growthRate: 2 use_BC: true }"),
    case("Transpose", "transpose_param { dim: [3, 0, 2, 1] }"),
    case("Flip", "flip_param { flip_height: true }"),
    case("Reorg", "reorg_param { stride: 2 }", x=(8, 4, 6), growth=[(0, 0), (2, 4)]),
    case("Reorg", "reorg_param { stride: 2 reverse: true }", x=(8, 3, 5)),
    case("Upsample", "upsample_param { scale: 3 }"),
    case("Upsample", "upsample_param { scale_h: 2 scale_w: 7 }"),
    *(
        case("Resample", f"resample_param {{ type: {kind} {size} }}")
        for kind in ("NEAREST", "LINEAR", "CUBIC")
        for size in ("factor: 2", "factor: 0.5", "height: 8 width: 8", "height: 4 width: 8 antialias: false")
    ),
    case("Resample", x=IMAGE, b=(1, 9, 4)),
    case(
        "NdConvolution",
        "convolution_param { num_output: 2 kernel_shape { dim: [2, 3, 1] } pad_shape { dim: [1, 1, 0] } }",
        x=VOLUME,
    ),
    *(
        case("NdPooling", f"pooling_param {{ pool: {method} {window} }}", x=VOLUME)
        for method in ("MAX", "AVE")
        for window in (
            "kernel_shape { dim: [2, 3, 2] } stride_shape { dim: [2, 2, 2] } pad_shape { dim: [0, 1, 1] }",
            "kernel_shape { dim: [1, 2, 2] } stride_shape { dim: [1, 3, 2] } pad_shape { dim: [0, 0, 1] }",
            "global_pooling: true",
        )
    ),
    case(
        "PSROIPooling",
        "psroi_pooling_param { output_dim: 2 group_size: 3 spatial_scale: 0.5 }",
        x=(18, 7, 6),
        regions=(5,),
    ),
    case(
        "Proposal",
        f'fork: "opencv" {PROPOSAL.replace("topn: 8", "topn: 70")}',
        "y z",
        chances=(8, 4, 5),
        offsets=(16, 4, 5),
        info=(2,),
    ),
    case("Resample", 'fork: "opencv" resample_param { type: NEAREST factor: 2 }'),
    case("Resample", 'fork: "opencv" resample_param { height: 4 width: 9 }'),
    case("Eltwise", 'fork: "opencv" eltwise_param { operation: PROD }', x=IMAGE, a=(4, 1, 1)),
    case("Proposal", PROPOSAL, "y z", chances=(8, 4, 5), offsets=(16, 4, 5), info=(3,)),
    case("Proposal", PROPOSAL, chances=(8, 4, 5), offsets=(16, 4, 5), info=(4,)),
    case("YoloDetectionOutput", f"yolo_detection_output_param {{ {YOLO} }}", offsets=(16, 4, 5)),
    case(
        "Yolov3DetectionOutput", f"yolov3_detection_output_param {{ {YOLO} {MASKS} }}", offsets=(16, 2, 3), b=(16, 4, 5)
    ),
    case(
        "Yolov3DetectionOutput",
        f"yolov3_detection_output_param {{ {YOLO.replace('0.3', '1')} {MASKS} }}",
        x=(16, 2, 3),
        b=(16, 4, 5),
    ),
    case("PReLU", "prelu_param { channel_shared: true }", x=(5,)),
    case("ELU", "elu_param { alpha: 0.5 }"),
    case("Swish", "swish_param { beta: 2 }"),
    case("Clip", "clip_param { min: -0.2 max: 0.6 }"),
    case("Threshold", "threshold_param { threshold: 0.3 }"),
    case("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    case("Log", "log_param { base: 10 scale: 0.5 shift: 9 }"),
    case("Power", "power_param { power: 3 scale: 2 shift: -1 }"),
    case("Dropout", "dropout_param { scale_train: false }"),
    case("Softmax", "softmax_param { axis: 2 }"),
    case("Eltwise", "eltwise_param { coeff: 1 coeff: -2 coeff: 3 }", x=IMAGE, b=IMAGE, c=IMAGE),
    case("Eltwise", "eltwise_param { operation: MAX }", x=IMAGE, b=IMAGE),
    case("Eltwise", "eltwise_param { operation: PROD }", x=IMAGE, b=IMAGE),
    case("Scale", "scale_param { bias_term: true }"),
    case("Scale", "scale_param { num_axes: 0 }"),
    case("Scale", "scale_param { axis: 0 }", x=IMAGE, s=(4,)),
    case("Axpy", a=(4, 1, 1), x=IMAGE, b=IMAGE),
    case("BatchNorm", x=(5,)),
    case("BatchNorm", "batch_norm_param { use_global_stats: false }"),
    case("MVN", "mvn_param { across_channels: true normalize_variance: false }", x=(5,)),
    case("LRN", "lrn_param { local_size: 3 alpha: 2 k: 2 }"),
    case("LRN", "lrn_param { local_size: 3 alpha: 2 k: 2 norm_region: WITHIN_CHANNEL }"),
    case("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
    case("Convolution", "convolution_param { num_output: 6 group: 2 kernel_size: 3 pad_h: 2 pad_w: 1 dilation: 2 }"),
    case(
        "Convolution",
        "convolution_param { num_output: 2 kernel_size: 3 stride: 2 axis: 2 bias_term: false }",
        growth=[(0, 0), (0, 3)],
    ),
    case("Convolution", "convolution_param { num_output: 2 kernel_size: 1 }", x=(5,)),
    case("ConvolutionDepthwise", "convolution_param { num_output: 4 kernel_size: 3 }"),
    case("DepthwiseConvolution", "convolution_param { num_output: 8 kernel_size: 3 }"),
    case("Deconvolution", "convolution_param { num_output: 6 group: 2 kernel_size: 4 stride: 2 pad: 1 }"),
    case("Im2col", "convolution_param { kernel_h: 2 kernel_w: 3 pad: 1 }"),
    case("InnerProduct", "inner_product_param { num_output: 3 }", growth=FIXED),
    case(
        "InnerProduct", "inner_product_param { num_output: 3 axis: 2 transpose: true bias_term: false }", growth=FIXED
    ),
    case("Embed", "embed_param { num_output: 3 input_dim: 5 }", index=(2,)),
    *(
        case("Pooling", f"pooling_param {{ pool: {method} {window} }}")
        for method in ("MAX", "AVE")
        for window in (
            "kernel_size: 3 stride: 2",
            "kernel_size: 3 stride: 2 pad: 1",
            "kernel_size: 2 stride: 2 pad: 1",
            "kernel_size: 1 stride: 2",
            "kernel_size: 3 stride: 1 pad: 1",
            "kernel_size: 4 stride: 3 pad: 1",
            "kernel_size: 2 stride: 3 pad_h: 1 pad_w: 0",
            "kernel_size: 3 stride: 2 pad: 2 ceil_mode: false",
            "kernel_size: 2 stride: 2 ceil_mode: false",
            "global_pooling: true",
        )
    ),
    case("Pooling", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }", "y mask"),
    case("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 3 stride: 2 }"),
    case("Pooling", "pooling_param { global_pooling: true }", "y mask"),
    case("Pooling", "pooling_param { pool: STOCHASTIC global_pooling: true }"),
    case("SPP", "spp_param { pyramid_height: 2 pool: AVE }"),
    case("SPP", "spp_param { pyramid_height: 3 }"),
    case("SPP", "spp_param { pyramid_height: 1 pool: STOCHASTIC }"),
    case("Upsample", before=WITH_MASK % "kernel_size: 2 stride: 2", bottoms="p m"),
    case(
        "Upsample",
        "upsample_param { pad_out_h: true }",
        before=WITH_MASK % "kernel_size: 2 stride: 2",
        bottoms="p m",
        growth=[(0, 0), (2, 4)],
    ),
    case("Interp", "interp_param { zoom_factor: 3 pad_beg: -1 }"),
    case("Interp", "interp_param { height: 1 width: 4 }"),
    case("Interp", "interp_param { shrink_factor: 2 pad_end: -1 }"),
    case("Interp", x=IMAGE, b=(1, 9, 4)),
    case("Split", tops="y z"),
    case("Silence", tops="", x=IMAGE, b=IMAGE, bottoms="b", before=layer("ReLU")),
    case("Parameter", "parameter_param { shape { dim: 3 } }", bottoms=" ", before=layer("ReLU", "x", "z")),
    case("Reshape", "reshape_param { shape { dim: -1 dim: 6 } }", growth=[(0, 0), (2, 2)]),
    case("Reshape", "reshape_param { shape { dim: 2 dim: -1 } axis: 1 num_axes: 1 }"),
    case("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 2 } }"),
    case("Concat", "concat_param { axis: 0 }", x=IMAGE, b=IMAGE),
    case("Slice", tops="y z"),
    case("Slice", "slice_param { axis: -1 slice_point: 1 slice_point: 4 }", "a b c"),
    case("Crop", "crop_param { offset: 1 offset: 2 }", x=IMAGE, b=(1, 3, 3)),
    case("Crop", "crop_param { axis: 0 }", x=IMAGE, b=(1, 3, 3)),
    case("CropCenter", "crop_center_param { crop_size: [0, 0, 2, 1] }"),
    case("Tile", "tile_param { axis: 2 tiles: 3 }"),
    case("Permute", "permute_param { order: 2 order: 0 }"),
    case("ShuffleChannel", "shuffle_channel_param { group: 2 }", x=(6, 2, 3)),
    case("BatchReindex", x=IMAGE, index=()),
    *(
        case("Reduction", f"reduction_param {{ operation: {operation} axis: 2 coeff: 2 }}")
        for operation in ("ASUM", "SUMSQ", "MEAN")
    ),
    case("ArgMax", "argmax_param { top_k: 3 out_max_val: true }"),
    case("ArgMax", "argmax_param { top_k: 2 axis: -3 }", before=layer("ReLU", "x", "x")),
    case("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }", x=IMAGE, regions=(5,)),
    case("PriorBox", "prior_box_param { min_size: 3 aspect_ratio: 2 }", x=IMAGE, image=(3, 20, 30)),
    case("PriorBox", "prior_box_param { min_size: 3 max_size: 9 step: 4 img_size: 30 clip: true }", bottoms="x x"),
    *(
        case("PriorBox", f'fork: "{fork}" prior_box_param {{ min_size: [32.5, 64] }}', x=IMAGE, image=(3, 90, 70))
        for fork in ("textboxes", "faceboxes", "opencv")
    ),
    case(
        "PriorBox",
        "prior_box_param { width: [2, 3] height: [4, 1] offset_w: [0, 1] offset_h: [1, 0.5] }",
        bottoms="x x",
    ),
    case("LSTM", "recurrent_param { num_output: 4 }", **STEPS),
    case("Lstm", "lstm_param { num_output: 4 }", x=(3, 5)),
    case("Lstm", "lstm_param { num_output: 4 }", **STEPS),
    case(
        "ContinuationIndicator",
        "continuation_indicator_param { time_step: 3 batch_size: 2 }",
        bottoms=" ",
        before=layer("ReLU", "x", "z"),
    ),
    case("CTCGreedyDecoder", x=(6, 3)),
    case("CTCGreedyDecoder", "ctc_decoder_param { blank_index: -1 ctc_merge_repeated: false }", x=(6, 3)),
    case("RNN", "recurrent_param { num_output: 4 }", **STEPS),
]


def declaration(shapes):
    return "".join(f'input: "{name}" input_shape {{ dim: {list(shape)} }}\n' for name, shape in shapes.items())


def with_random_weights(message, path):
    """Save weights for the net. Returns their path, or None if it has none."""
    random, net = np.random.default_rng(0), caffelite.Net(message, caffelite.TEST)
    for own in net.layers:
        for slot, blob in enumerate(own.blobs):
            blob.data[...] = random.uniform(0.5 if slot in getattr(own, "statistic_slots", ()) else -0.5, 1, blob.shape)
    net.save(path)
    return path if net.params else None


def random_feed(shapes, batch):
    random = np.random.default_rng(batch)
    makers = {
        "index": lambda shape: random.integers(0, batch, shape),
        "cont": lambda shape: random.integers(0, 2, shape),
        "regions": lambda shape: np.c_[random.integers(0, batch, batch), np.sort(random.uniform(-1, 12, (batch, 4)))],
        "info": lambda shape: random.uniform(1, 1.5, shape) * [60, 70, 1, 0.5][: shape[1]],
        "chances": random.random,
        "offsets": lambda shape: random.normal(0, 0.7, shape),
    }
    return {
        name: makers.get(name, lambda shape: random.normal(0, 2, shape))((batch, *shape)).astype(np.float32)
        for name, shape in shapes.items()
    }


def grown(shapes, growth):
    return {
        name: (*shape[:-2], *np.add(shape[-2:], growth)) if len(shape) > 2 and shape[1:] != (1, 1) else shape
        for name, shape in shapes.items()
    }
