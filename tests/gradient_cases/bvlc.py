"""The layers of BVLC's Caffe."""

import numpy as np
from gradient_check import spaced

import caffelite
from gradient_cases import (
    CASES,
    CONT,
    LABELS,
    OTHER,
    PIXEL_LABELS,
    POSITIVE,
    ROWS,
    SEQUENCE,
    STATE,
    STATIC,
    WITHOUT_GRADIENT,
    X,
    case,
)

WITHOUT_GRADIENT.update({"Data", "DummyData", "HDF5Data", "ImageData", "Input", "MemoryData", "WindowData"})
WITHOUT_GRADIENT.update({"Accuracy", "ArgMax", "HDF5Output", "Silence", "Threshold"})
_FIRST = len(CASES)

for plain in ("AbsVal", "BNLL", "Sigmoid", "TanH", "Flatten"):
    case(plain)
case("ReLU", "relu_param", "", "negative_slope: -0.3")
case("PReLU", "prelu_param", "", "channel_shared: true")
case("ELU", "elu_param", "alpha: 0.3", "alpha: -0.3")
case("Swish", "swish_param", "beta: 1.5")
case("Clip", "clip_param", "min: -0.5 max: 1")
case("Exp", "exp_param", "base: 2 scale: 0.5 shift: 1")
case("Log", "log_param", "base: 10 scale: 3 shift: 1", x=POSITIVE)
case("Power", "power_param", "scale: -2", "power: 0", "power: 2 shift: -1", "power: -0.37 scale: 2", x=POSITIVE)
case("Dropout", "dropout_param", "dropout_ratio: 0.3")
case("InnerProduct", "inner_product_param", "num_output: 3", "num_output: 3 axis: 2 transpose: true")
for convolving in ("Convolution", "Deconvolution"):
    case(
        convolving,
        "convolution_param",
        "num_output: 2 kernel_size: 3 pad: 1 stride: 2",
        "num_output: 3 kernel_size: 2 group: 3",
    )
case("Im2col", "convolution_param", "kernel_size: 2 pad: 1")
for method in ("MAX", "AVE"):
    case("Pooling", "pooling_param", f"pool: {method} kernel_size: 3 stride: 2 pad: 1")
    case("SPP", "spp_param", f"pool: {method} pyramid_height: 2")
case("Pooling", "pooling_param", "pool: STOCHASTIC kernel_size: 3 stride: 2", phase=caffelite.TEST, x=POSITIVE)
case("LRN", "lrn_param", "local_size: 3 alpha: 0.5", "local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL")
case("BatchNorm")
case("MVN", "mvn_param", "", "across_channels: true", "normalize_variance: false")
case("Scale", "scale_param", "bias_term: true", "axis: 0 num_axes: -1")
case("Scale", "scale_param", "axis: 0", x=X, scale=spaced(2, 3))
case("Bias", "bias_param", "axis: 2")
case("Softmax")
case("Eltwise", "eltwise_param", "coeff: 2 coeff: -1", "operation: PROD", "operation: MAX", a=X, b=OTHER)
case("Concat", a=X, b=OTHER[:, :2])
case("Split", tops="y z")
case("Slice", "slice_param", "axis: -1 slice_point: 2", tops="y z")
case("Reshape", "reshape_param", "shape { dim: 0 dim: -1 dim: 2 }")
case("Tile", "tile_param", "tiles: 3", "axis: -1 tiles: 2")
case("Crop", "crop_param", "offset: 1", x=X, like=X[:, :, :2, :3])
case(
    "Reduction",
    "reduction_param",
    *(f"operation: {name} axis: 2 coeff: 0.5" for name in ("SUM", "ASUM", "SUMSQ", "MEAN")),
)
case("Embed", "embed_param", "input_dim: 4 num_output: 3", constant="x", x=np.array([[1, 1, 3], [1, 1, 1]]))
case("BatchReindex", constant="indices", x=X, indices=np.array([1, 1, 0, 1]))
case("Filter", constant="keep", x=ROWS, keep=LABELS)
case("LSTMUnit", tops="c h", constant="cont", before=STATE, gates=spaced(1, 2, 12), cont=CONT[:1])
for recurrent, states in (("LSTM", {"h0": STATE, "c0": -STATE}), ("RNN", {"h0": STATE})):
    case(recurrent, "recurrent_param", "num_output: 3", constant="cont", x=SEQUENCE, cont=CONT)
    case(
        recurrent,
        "recurrent_param",
        "num_output: 3 expose_hidden: true",
        tops=" ".join("yhc"[: 1 + len(states)]),
        constant="cont",
        x=SEQUENCE,
        cont=CONT,
        static=STATIC,
        **states,
    )
case("SoftmaxWithLoss", "loss_param", "", "ignore_label: 1", constant="label", x=X, label=PIXEL_LABELS)
case("InfogainLoss", "loss_param", "ignore_label: 1", constant="label gain", x=X, label=PIXEL_LABELS, gain=spaced(3, 3))
case("SigmoidCrossEntropyLoss", "loss_param", "ignore_label: 2", constant="label", x=ROWS, label=ROWS // 1 % 3)
case("EuclideanLoss", a=ROWS, b=spaced(4, 3, 1, seed=1))
case("HingeLoss", "hinge_loss_param", "", "norm: L2", constant="label", x=ROWS, label=LABELS)
case("MultinomialLogisticLoss", constant="label", x=np.abs(ROWS) + 0.2, label=LABELS)
case(
    "ContrastiveLoss",
    "contrastive_loss_param",
    "margin: 3",
    "margin: 7 legacy_version: true",
    constant="label",
    a=ROWS,
    b=spaced(4, 3, seed=1),
    label=LABELS % 2,
)
BVLC_CASES = [each for each in CASES[_FIRST:] if "num_axes: -1" not in each.id]
