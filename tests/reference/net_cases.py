"""What BVLC Caffe 1.0 recorded for graph rules, solvers, data sources and stored files."""

from reference.cases import X, add, inputs, layer

BACK, BOTH = "force_backward: true\n", inputs(data=(4, 3, 8, 8), label=(4,))
SUPERVISED = {"inputs": {"label": "int5"}, "targets": ["label"], "phase": "TRAIN"}
LOSS = layer("loss", "SoftmaxWithLoss", "fc8 label", "loss")


def conv(name, bottom, n=4, rest=""):
    return layer(
        name, "Convolution", bottom, name, f"{rest} convolution_param {{ num_output: {n} kernel_size: 3 pad: 1 }}"
    )


def fc(name, bottom, n, rest=""):
    return layer(name, "InnerProduct", bottom, name, f"{rest} inner_product_param {{ num_output: {n} }}")


def in_place(blob, *kinds):
    return "".join(
        layer(f"{blob}_{k}", k, blob, blob, "scale_param { bias_term: true }" * (k == "Scale")) for k in kinds
    )


RESIDUAL = (
    BOTH
    + conv("c1", "data")
    + in_place("c1", "BatchNorm", "Scale", "ReLU")
    + conv("c2", "c1")
    + in_place("c2", "PReLU")
    + layer("sum", "Eltwise", "c1 c2", "sum")
    + in_place("sum", "ReLU")
    + fc("fc8", "sum", 5)
    + LOSS
)
MULTS = "param { lr_mult: 1 decay_mult: 1 } param { lr_mult: 2 decay_mult: 0 }"
HEAD = (
    BOTH
    + fc("fc6", "data", 12, MULTS)
    + in_place("fc6", "ReLU")
    + fc("fc7", "fc6", 12, MULTS)
    + in_place("fc7", "ReLU")
    + fc("fc8", "fc7", 5)
    + LOSS
)
SHARED = (
    BOTH
    + fc("fc5", "data", 6)
    + fc("fc6", "fc5", 6, 'param { name: "w" } param { name: "b" lr_mult: 2 }')
    + in_place("fc6", "TanH")
    + fc("fc7", "fc6", 6, 'param { name: "w" } param { name: "b" }')
    + fc("fc8", "fc7", 5)
    + LOSS
)
FROZEN = (
    BOTH
    + conv("c1", "data", rest="param { lr_mult: 0 } param { lr_mult: 0 }")
    + in_place("c1", "ReLU")
    + conv("c2", "c1", rest="param { lr_mult: 0 }")
    + fc("fc8", "c2", 5)
    + LOSS
)
for net in (BACK + RESIDUAL, BACK + HEAD, BACK + SHARED, FROZEN):
    add("graph", net=net, **SUPERVISED)
add("graph", net=BACK + RESIDUAL, **dict(SUPERVISED, phase="TEST"))
add(
    "graph",
    net=BOTH
    + fc("fc7", "data", 6, "loss_weight: 0.1")
    + fc("fc8", "fc7", 5)
    + fc("unused", "fc7", 2)
    + layer("hush", "Silence", "unused", "")
    + LOSS,
    **SUPERVISED,
)
add("graph", net=BOTH + fc("fc7", "data", 6) + fc("fc8", "fc7", 5, "propagate_down: false") + LOSS, **SUPERVISED)
add("graph", net=BACK + inputs(a=X) + layer("square", "Eltwise", "a a", "y", "eltwise_param { operation: PROD }"))
add(
    "graph",
    net=inputs(a=(2, 3))
    + layer("p", "Parameter", "", "p", "parameter_param { shape { dim: 2 dim: 3 } }")
    + layer("loss", "EuclideanLoss", "a p", "loss"),
    targets=["a"],
)
add(
    "graph",
    net=layer(
        "d",
        "DummyData",
        "",
        "a b",
        "dummy_data_param { shape { dim: 2 dim: 3 } shape { dim: 2 } "
        "data_filler { value: 1.5 } data_filler { value: -2 } }",
    ),
    backward=False,
)
RULES = inputs(a=(2, 3)) + "".join(
    fc(f"l{i}", "a", 2, rule)
    for i, rule in enumerate(
        (
            "include { phase: TRAIN }",
            "exclude { phase: TRAIN }",
            'include { stage: "x" stage: "y" }',
            'include { stage: "x" } include { min_level: 2 }',
            'include { not_stage: "y" max_level: 1 }',
            'exclude { stage: "x" phase: TEST }',
            "",
        )
    )
)
for phase, state in (
    ("TRAIN", {}),
    ("TEST", {}),
    ("TEST", {"stages": ["x"]}),
    ("TRAIN", {"stages": ["x", "y"]}),
    ("TEST", {"level": 2}),
):
    add("rules", net=RULES, phase=phase, state=state, backward=False)
OLD_INPUT = 'force_backward: true input: "data" input_dim: 2 input_dim: 3 input_dim: 8 input_dim: 8\n'
add("legacy", net=OLD_INPUT + conv("c", "data"))
add(
    "legacy",
    net='input: "data" input_shape { dim: 2 dim: 3 } input: "more" input_shape { dim: 2 dim: 4 }'
    + layer("c", "Concat", "data more", "c"),
    backward=False,
)
add(
    "legacy",
    net=OLD_INPUT
    + """layers { name: "c" type: CONVOLUTION bottom: "data" top: "c"
blobs_lr: 1 blobs_lr: 2 weight_decay: 1 weight_decay: 0
convolution_param { num_output: 4 kernel_size: 3 } } layers { name: "r" type: RELU bottom: "c" top: "c" }
layers { name: "f" type: INNER_PRODUCT bottom: "c" top: "f" inner_product_param { num_output: 3 } }
layers { name: "p" type: SOFTMAX bottom: "f" top: "p" }""",
)
add(
    "legacy",
    net=OLD_INPUT
    + """layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "data" top: "pad" }
layers { layer { name: "c" type: "conv" num_output: 4 kernelsize: 3 stride: 2 } bottom: "pad" top: "c" }
layers { layer { name: "p" type: "pool" pool: AVE kernelsize: 2 stride: 2 } bottom: "c" top: "p" }
layers { layer { name: "f" type: "innerproduct" num_output: 3 biasterm: false } bottom: "p" top: "f" }""",
)

STEPS = {
    "Scale": "scale_param { bias_term: true }",
    "Power": "power_param { scale: 2 shift: 1 }",
    "ReLU": "relu_param { negative_slope: -0.5 }",
    "Convolution": "convolution_param { num_output: 6 kernel_size: 3 pad: 1 }",
    "Pooling": "pooling_param { kernel_size: 3 pad: 1 }",
    "LRN": "lrn_param { alpha: 0.5 }",
    "Flatten": "flatten_param { axis: 2 }",
}


def chain(kinds, overwrite):
    """A starred layer writes to its bottom."""
    net, blob = BACK + inputs(a=X) + layer("first", "Bias", "a", "b"), "b"
    for i, kind in enumerate(kinds.split()):
        top = blob if overwrite and kind.endswith("*") else f"b{i}"
        net, blob = net + layer(f"l{i}", kind.rstrip("*"), blob, top, STEPS.get(kind.rstrip("*"), "")), top
    return net + layer("last", "Bias", blob, "y")


for kinds in (
    "Sigmoid Scale*",
    "TanH* BatchNorm*",
    "Softmax Scale*",
    "LRN Scale*",
    "Exp BatchNorm*",
    "ELU* Scale*",
    "ReLU* BatchNorm* Scale*",
    "ReLU*",
    "Power*",
    "BNLL*",
    "MVN*",
    "Convolution*",
    "Pooling*",
    "LRN*",
    "Sigmoid Flatten Scale*",
):
    add("in-place", "in_place", net=chain(kinds, True), twin=chain(kinds, False), phase="TRAIN")

SOLVERS = {
    "SGD": "momentum: 0.9",
    "Nesterov": "momentum: 0.9",
    "AdaGrad": "delta: 0.001",
    "RMSProp": "rms_decay: 0.9 delta: 0.001",
    "AdaDelta": "momentum: 0.95 delta: 0.0001",
    "Adam": "momentum: 0.9 momentum2: 0.99 delta: 0.001",
}
for kind, settings in SOLVERS.items():
    base = f'type: "{kind}" {settings} base_lr: 0.01 lr_policy: "fixed" weight_decay: 0.01 '
    for net, more in (
        (HEAD, ""),
        (RESIDUAL, ""),
        (SHARED, "iter_size: 2"),
        (FROZEN, ""),
        (HEAD, 'regularization_type: "L1" clip_gradients: 0.5'),
    ):
        add(kind, "train", net=net, solver=base + more, **SUPERVISED)
for policy in (
    '"step" gamma: 0.5 stepsize: 3',
    '"exp" gamma: 0.8',
    '"inv" gamma: 0.3 power: 0.75',
    '"poly" power: 2',
    '"multistep" gamma: 0.5 stepvalue: 2 stepvalue: 5',
    '"sigmoid" gamma: 0.7 stepsize: 4',
):
    add("policy", "train", net=HEAD, solver=f"base_lr: 0.05 momentum: 0.9 lr_policy: {policy}", **SUPERVISED)
add(
    "legacy",
    "train",
    net=HEAD,
    solver='solver_type: NESTEROV base_lr: 0.05 momentum: 0.9 lr_policy: "fixed"',
    **SUPERVISED,
)
for kind, suffix in (("SGD", ""), ("Adam", ""), ("SGD", ".h5"), ("Adam", ".h5")):
    solver = (
        f'type: "{kind}" {SOLVERS[kind]} base_lr: 0.01 lr_policy: "multistep" gamma: 0.5 stepvalue: 3 stepvalue: 11'
    )
    add(
        "resume", "train", net=RESIDUAL, solver=solver, restore=f"files/{kind}_iter_8.solverstate{suffix}", **SUPERVISED
    )
for suffix in ("", ".h5"):
    add("stored", "stored", net=RESIDUAL, weights=f"files/SGD_iter_8.caffemodel{suffix}")


def source(kind, settings, tops="data label", tolerance=None):
    add(kind, "batches", net=layer("d", kind, "", tops, settings), **({"tolerance": tolerance} if tolerance else {}))


LMDB = 'data_param { source: "files/raw-lmdb" backend: LMDB batch_size: 3 }'
for transform in (
    "",
    "scale: 0.00390625",
    "crop_size: 7 mean_value: 104 mean_value: 117 mean_value: 123",
    'crop_size: 8 mean_file: "files/mean.binaryproto" scale: 0.5',
    "mean_value: 128",
):
    source("Data", f"{LMDB} transform_param {{ {transform} }}")
source("Data", LMDB, tops="data")
source("Data", 'data_param { source: "files/png-lmdb" backend: LMDB batch_size: 3 }')
source("Data", 'data_param { source: "files/raw-leveldb" batch_size: 3 }')
source("HDF5Data", 'hdf5_data_param { source: "files/hdf5.txt" batch_size: 3 }')
IMAGES = 'source: "files/images.txt" root_folder: "files/" batch_size: 3'
source("ImageData", f"image_data_param {{ {IMAGES} }} transform_param {{ crop_size: 9 mean_value: 100 }}")
source("ImageData", f"image_data_param {{ {IMAGES} is_color: false }}", tolerance=0.01)
source(
    "ImageData", f"image_data_param {{ {IMAGES} new_height: 5 new_width: 7 }}", tolerance=0.01
)  # bilinear, not antialiased
