"""Every layer's gradients against finite differences, and every layer on an empty batch."""

import numpy as np
import pytest
from gradient_check import build, check_gradients, layer, spaced

import caffelite
from caffelite.layers import layer_class

X = spaced(2, 3, 4, 5)
OTHER = spaced(2, 3, 4, 5, seed=1) + 0.012
POSITIVE = np.abs(X) + 0.5
ROWS, LABELS, PIXEL_LABELS = spaced(4, 3), np.array([0, 2, 1, 2]), np.arange(40).reshape(2, 4, 5) % 3
SEQUENCE, CONT = spaced(3, 2, 5), np.array([[1, 0], [1, 1], [0, 1]])
STATE, STATIC = spaced(1, 2, 3, seed=2), spaced(2, 2, 2)
CASES = []


def case(kind, field="", *settings, tops="y", constant="", phase=caffelite.TRAIN, **inputs):
    for setting in settings or [""]:
        text = layer(kind, " ".join(inputs or "x"), tops, f"{field} {{ {setting} }}" if field else "")
        CASES.append(pytest.param(text, inputs or {"x": X}, constant.split(), phase, id=f"{kind} {setting}".strip()))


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
BVLC_CASES = [each for each in CASES if "num_axes: -1" not in each.id]

WIDE = spaced(2, 6, 5, 4)
REGIONS = np.array([[0, 0, 0, 7, 9], [1, 1, 3, 5, 5], [1, 4, 4, 2, 2], [0, -3, 5, 40, 7], [1, 30, 30, 40, 40]])
MASK = np.random.default_rng(0).permuted(np.tile(np.arange(80), (2, 6, 1)), axis=2)[..., :20].reshape(WIDE.shape)
case("Permute", "permute_param", "order: [2, 0]", x=WIDE)
case("ShuffleChannel", "shuffle_channel_param", "group: 2", x=WIDE)
case("CropCenter", "crop_center_param", "crop_size: [0, 1, 2, 1]", x=WIDE)
case("ReLU6", "relu6_param", "negative_slope: 0.2", x=np.arange(-3.5, 9))
case("Normalize", x=WIDE[:, :2, :2])
case("Normalize", "norm_param", "across_spatial: false channel_shared: false", x=WIDE)
case("Axpy", a=spaced(2, 6, 1, 1), x=WIDE, b=WIDE)
case("Interp", "interp_param", "height: 7 width: 2 pad_beg: -1", x=WIDE)
case("Upsample", constant="mask", x=WIDE, mask=MASK)
case(
    "ROIPooling",
    "roi_pooling_param",
    "pooled_h: 3 pooled_w: 2 spatial_scale: 0.5",
    constant="at",
    x=WIDE[:, :1],
    at=REGIONS,
)
case("SmoothL1Loss", x=spaced(3, 4), b=spaced(3, 4, seed=1) * 0.4)
WEIGHTED = {"b": np.zeros((3, 4)), "inner": spaced(3, 4, seed=1), "outer": spaced(3, 4, seed=2)}
case("SmoothL1Loss", "smooth_l1_loss_param", "sigma: 1.5", constant="inner outer", x=spaced(3, 4), **WEIGHTED)
for depthwise in ("ConvolutionDepthwise", "DepthwiseConvolution"):
    case(depthwise, "convolution_param", "num_output: 3 kernel_size: 3 pad: 1")

SOURCES = {"Data", "DummyData", "HDF5Data", "ImageData", "Input", "MemoryData", "WindowData"}
WITHOUT_GRADIENT = {"Accuracy", "ArgMax", "DetectionOutput", "HDF5Output", "PriorBox", "Silence", "Threshold"}


def test_every_layer_type_has_a_case():
    """Parameter has a test of its own below, and a Python layer's gradient is its author's."""
    covered = {each.id.split()[0] for each in CASES} | {"Parameter", "Python"}
    built_in = {
        kind for kind in caffelite.layer_type_list() if layer_class(kind).__module__.startswith("caffelite.layers")
    }
    assert built_in - covered == SOURCES | WITHOUT_GRADIENT


@pytest.mark.parametrize(("text", "inputs", "constant", "phase"), CASES)
def test_gradients_match_finite_differences(text, inputs, constant, phase):
    check_gradients(text, inputs, constant, phase)


def test_a_parameter_layer_has_its_tops_gradient():
    check_gradients(layer("Parameter", "", "y", "parameter_param { shape { dim: 2 dim: 3 } }"), {})


@pytest.mark.parametrize(("text", "inputs", "constant", "phase"), BVLC_CASES)
def test_an_empty_batch_gives_no_values_and_no_gradient(text, inputs, constant, phase):
    net = build(text, phase, **inputs)
    for name, values in inputs.items():
        axis = int("cont" in inputs and name != "static")
        if name != "gain":
            net.blobs[name].reshape(*values.shape[:axis], 0, *values.shape[axis + 1 :])
    for y in net.forward().values():
        assert y.size == 0 or y == 0
    net.backward()
    assert not any(blob.diff.any() for blob in net.layers[-1].blobs)
