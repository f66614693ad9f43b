"""What BVLC Caffe 1.0 recorded for every deterministic layer."""

from reference.cases import X, add, inputs, layer


def one(kind, field=None, *settings, shapes=(X,), tops="y", draws=(), extra="", **case):
    """One case of a single layer per setting. Whole-number inputs and targets get no gradient."""
    named = dict(zip("abcde", shapes))
    case.setdefault("targets", [n for n, how in zip(named, draws) if how.startswith("int")])
    for setting in settings or [""]:
        rest = (f"{field} {{ {setting} }} " if field else "") + extra
        net = (
            "force_backward: true\n" * case.get("backward", True)
            + inputs(**named)
            + layer("l", kind, " ".join(named), tops, rest)
        )
        add(kind, net=net, inputs=dict(zip(named, draws)), **case)


def out(n, *settings):
    return [f"num_output: {n} {s}" for s in settings]


for kind in ("AbsVal", "BNLL", "Sigmoid", "TanH"):
    one(kind)
one("ReLU", "relu_param", "", "negative_slope: 0.1")
one("ELU", "elu_param", "", "alpha: 0.3")
one("PReLU", "prelu_param", "", "channel_shared: true")
one("PReLU", shapes=[(3, 5)])
one("Dropout", "dropout_param", "dropout_ratio: 0.3")
one("Exp", "exp_param", "", "base: 2 scale: 0.5 shift: 1")
one("Log", "log_param", "", "base: 10 scale: 3 shift: 1", draws=["positive"])
one(
    "Power",
    "power_param",
    "scale: -2 shift: 1",
    "power: 2 scale: 0.5 shift: 1",
    "power: 0",
    "power: -0.37 scale: 2",
    draws=["positive"],
)
one("Threshold", "threshold_param", "", "threshold: 0.4", backward=False)

one(
    "InnerProduct",
    "inner_product_param",
    *out(9, "", "bias_term: false", "transpose: true", "axis: 2", "axis: -1 transpose: true"),
)
one("InnerProduct", "inner_product_param", *out(67, ""), shapes=[(1, 131)], reshape={"a": (70, 131)})
CONV = out(
    12,
    "kernel_size: 1",
    "kernel_size: 3",
    "kernel_size: 3 pad: 1 bias_term: false",
    "kernel_size: 3 stride: 2 pad: 1",
    "kernel_size: 1 stride: 2",
    "kernel_size: 1 pad: 1",
    "kernel_size: 5 pad: 2 group: 2",
    "kernel_size: 3 pad: 1 group: 6",
    "kernel_size: 2 stride: 3",
    "kernel_h: 1 kernel_w: 4 pad_h: 0 pad_w: 2 stride_h: 2 stride_w: 1",
    "kernel_size: 3 kernel_size: 2 pad: 1 pad: 0 stride: 1 stride: 2",
    "kernel_size: 3 dilation: 2 pad: 2",
    "kernel_size: 4 stride: 2 pad: 1 group: 3 force_nd_im2col: true",
)
for kind in ("Convolution", "Deconvolution"):
    one(kind, "convolution_param", *CONV, reshape={"a": (1, 6, 5, 9)})
    one(kind, "convolution_param", *out(4, "kernel_size: 3 pad: 1 stride: 2"), shapes=[(2, 3, 11)])
    one(
        kind,
        "convolution_param",
        *out(4, "kernel_size: 3 pad: 1", "kernel_size: 2 stride: 2 group: 2"),
        shapes=[(2, 2, 4, 5, 4)],
    )
    one(kind, "convolution_param", *out(4, "kernel_size: 3 axis: 2"), shapes=[(2, 2, 3, 5, 4)])
    one(kind, "convolution_param", *out(4, "kernel_size: 3"), shapes=[X, X], tops="y z")
one("Convolution", "convolution_param", *out(35, "kernel_size: 3 pad: 1", "kernel_size: 1"), shapes=[(1, 33, 13, 11)])
one(
    "Convolution",
    "convolution_param",
    *out(35, "kernel_size: 3 pad: 1 group: 35", "kernel_size: 3 pad: 1 stride: 2 group: 35"),
    shapes=[(1, 35, 9, 10)],
)
one(
    "Convolution",
    "convolution_param",
    *out(20, "kernel_size: 11 stride: 4", "kernel_size: 7 stride: 2 pad: 3"),
    shapes=[(1, 3, 27, 31)],
)
one("Im2col", "convolution_param", "kernel_size: 3 stride: 2 pad: 1", "kernel_size: 2 dilation: 2")
for pool in ("MAX", "AVE"):
    one(
        "Pooling",
        "pooling_param",
        *(
            f"pool: {pool} {s}"
            for s in (
                "kernel_size: 2 stride: 2",
                "kernel_size: 3 stride: 2",
                "kernel_size: 3 stride: 2 pad: 1",
                "kernel_size: 3 pad: 1",
                "kernel_size: 2 stride: 2 pad: 1",
                "kernel_size: 3 stride: 3 pad: 2",
                "kernel_h: 3 kernel_w: 2 stride_h: 1 stride_w: 2 pad_h: 1 pad_w: 0",
                "global_pooling: true",
            )
        ),
        reshape={"a": (1, 6, 8, 6)},
    )
    one("SPP", "spp_param", f"pyramid_height: 1 pool: {pool}", f"pyramid_height: 3 pool: {pool}", shapes=[(2, 3, 9, 8)])
one("Pooling", "pooling_param", "kernel_size: 3 stride: 2", tops="y mask")
one("Pooling", "pooling_param", "kernel_size: 3 stride: 2", draws=["int3"], targets=[])  # ties
one("Pooling", "pooling_param", "kernel_size: 6 stride: 2")  # a window wider than the image
one(
    "LRN",
    "lrn_param",
    "",
    "local_size: 3 alpha: 0.5 beta: 0.6 k: 2",
    "local_size: 15",
    "local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL",
)
one("MVN", "mvn_param", "", "across_channels: true", "normalize_variance: false")
for phase in ("TRAIN", "TEST"):
    one(
        "BatchNorm",
        "batch_norm_param",
        "",
        "moving_average_fraction: 0.9 eps: 0.01",
        "use_global_stats: true",
        "use_global_stats: false",
        phase=phase,
    )
one("BatchNorm", shapes=[(5, 4)], phase="TRAIN")
one(
    "Scale",
    "scale_param",
    "",
    "bias_term: true",
    "axis: 2 num_axes: 2 bias_term: true",
    "num_axes: 0",
    "axis: 0 num_axes: -1",
)
one("Scale", "scale_param", "axis: 0", "axis: 0 bias_term: true", shapes=[X, X[:2]])
one("Bias", "bias_param", "", "axis: 2 num_axes: 2", "num_axes: 0")
one("Bias", "bias_param", "axis: 1", shapes=[X, X[1:3]])
one("Softmax", "softmax_param", "", "axis: -1", "axis: 2")
one(
    "Eltwise", "eltwise_param", "", "coeff: 1 coeff: -0.5 coeff: 2", "operation: MAX", "operation: PROD", shapes=[X] * 3
)
one("Eltwise", "eltwise_param", "operation: PROD stable_prod_grad: false", shapes=[X] * 2, draws=["positive"] * 2)
one("Eltwise", "eltwise_param", "operation: MAX", shapes=[X] * 3, draws=["int2"] * 3, targets=[])  # ties
one("Concat", "concat_param", "", "concat_dim: 1", "axis: -3", shapes=[X, (2, 3, 7, 5), (2, 1, 7, 5)])
one("Concat", "concat_param", "axis: 0", "axis: 3", shapes=[X, X])
one("Concat")
one(
    "Slice",
    "slice_param",
    "",
    "slice_point: 1 slice_point: 4",
    "axis: 2 slice_point: 2 slice_point: 3",
    "slice_dim: 1",
    tops="x y z",
)
one("Split", tops="y z")
one("Flatten", "flatten_param", "", "axis: 2", "axis: 0 end_axis: -2")
one(
    "Reshape",
    "reshape_param",
    "shape { dim: 0 dim: -1 }",
    "shape { dim: 0 dim: 2 dim: -1 dim: 0 }",
    "shape { dim: 3 dim: 2 } axis: 1 num_axes: 1",
    "shape { dim: 1 } axis: -1 num_axes: 0",
)
one("Tile", "tile_param", "tiles: 3", "axis: -1 tiles: 2")
one(
    "Crop",
    "crop_param",
    "",
    "offset: 1",
    "axis: 1 offset: 2 offset: 0 offset: 1",
    shapes=[X, (2, 3, 4, 3)],
    targets=["b"],
)
one(
    "Reduction",
    "reduction_param",
    "",
    "operation: MEAN axis: 1 coeff: 2",
    "operation: ASUM axis: 2",
    "operation: SUMSQ axis: -1",
)
one(
    "ArgMax",
    "argmax_param",
    "",
    "top_k: 3 out_max_val: true",
    "axis: 1",
    "axis: 1 top_k: 2 out_max_val: true",
    backward=False,
)
one("Filter", shapes=[(9, 3, 2, 2), (9, 1, 1, 1)], draws=["normal", "int2"], backward=False)
for kind in ("LSTM", "RNN"):
    one(kind, "recurrent_param", *out(5, ""), shapes=[(4, 3, 6), (4, 3)], draws=["normal", "int2"])
    one(kind, "recurrent_param", *out(5, ""), shapes=[(4, 3, 6), (4, 3), (3, 2)], draws=["normal", "int2"])
one(
    "LSTM",
    "recurrent_param",
    *out(5, "expose_hidden: true"),
    shapes=[(4, 3, 6), (4, 3), (1, 3, 5), (1, 3, 5)],
    draws=["normal", "int2"],
    tops="y h1 c1",
    backward=False,
)
one("LSTMUnit", shapes=[(1, 3, 5), (1, 3, 20), (1, 3)], draws=["normal", "normal", "int2"], tops="c1 h1")

LABELLED = {"shapes": [X, (2, 1, 7, 5)], "draws": ["normal", "int6"]}
NORMS = ["", "ignore_label: 1", "normalize: false"] + [
    f"ignore_label: 1 normalization: {n}" for n in ("FULL", "VALID", "BATCH_SIZE", "NONE")
]
one("SoftmaxWithLoss", "loss_param", *NORMS, **LABELLED)
one(
    "SoftmaxWithLoss",
    "softmax_param",
    "axis: 2",
    shapes=[(2, 3, 4), (2, 3)],
    draws=["normal", "int4"],
    extra="loss_weight: 0.3",
)
one("SoftmaxWithLoss", "loss_param", "ignore_label: 0", shapes=[(4, 3), (4,)], draws=["normal", "int1"])  # all ignored
one("SigmoidCrossEntropyLoss", "loss_param", *NORMS, shapes=[X, X], draws=["normal", "int2"])
one("SigmoidCrossEntropyLoss", shapes=[X, X], draws=["normal", "unit"], targets=["b"])
one("EuclideanLoss", shapes=[X, X], extra="loss_weight: 2.5")
one("HingeLoss", "hinge_loss_param", "", "norm: L2", shapes=[(8, 5), (8,)], draws=["normal", "int5"])
one(
    "ContrastiveLoss",
    "contrastive_loss_param",
    "margin: 3",
    "margin: 9 legacy_version: true",
    shapes=[(8, 4), (8, 4), (8,)],
    draws=["normal", "normal", "int2"],
)
one("MultinomialLogisticLoss", shapes=[(8, 5), (8,)], draws=["prob", "int5"])
one("Accuracy", "accuracy_param", "", "top_k: 3", "ignore_label: 2", backward=False, **LABELLED)
one("Accuracy", tops="all each", backward=False, **LABELLED)

# These three abort under force_backward, so a loss and a learned layer ask for their gradients.
SQUARES, LEARNED = (
    layer("loss", "Reduction", "y", "loss", "reduction_param { operation: SUMSQ } loss_weight: 1"),
    layer("s", "Scale", "a", "s"),
)
for setting in out(5, "input_dim: 7", "input_dim: 7 bias_term: false"):
    add(
        "Embed",
        net=inputs(a=(4, 3)) + layer("l", "Embed", "a", "y", f"embed_param {{ {setting} }}") + SQUARES,
        inputs={"a": "int7"},
        targets=["a"],
    )
add(
    "BatchReindex",
    net=inputs(a=(4, 3, 2), b=(7,)) + LEARNED + layer("l", "BatchReindex", "s b", "y") + SQUARES,
    inputs={"b": "int4"},
    targets=["a", "b"],
)
add(
    "InfogainLoss",
    net=inputs(a=(8, 5), b=(8,), c=(1, 1, 5, 5)) + LEARNED + layer("l", "InfogainLoss", "s b c", "y"),
    inputs={"b": "int5", "c": "unit"},
    targets=["a", "b", "c"],
)
