"""Each operator, imported and compared with ONNX Runtime on other inputs than the import's own check uses."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import model

import caffelite
from caffelite.onnx.importing.model import CONVERTERS

FIXED, OPEN = {"x": "1,4,9,8"}, {"x": "N,4,H,W"}
ROWS, LINES, VOLUMES, STEPS = {"x": "N,6"}, {"x": "N,4,11"}, {"x": "N,2,5,6,7"}, {"x": "5,2,3"}
SIZES = {"N": 1, "H": 9, "W": 8}
OTHER_SIZES = {"N": 3, "H": 12, "W": 13}
POSITIVE = np.linspace(0.5, 2, 4)


def case(body, inputs=None, needs=(), limited=False, **settings):
    """`needs` are the forks' layers, and `limited` says that the net does not take all the model's sizes."""
    proto = model(body, inputs, **settings)
    return pytest.param(proto, list(needs), limited, id="-".join(node.op_type for node in proto.graph.node))


def pair(shape):
    return {"x": "N,4,9,8", "z": shape}


def resize(settings, scales, inputs=None, **more):
    return case(f"y = Resize <{settings}> (x, , s)", inputs, s=[1.0, 1.0, *scales], **more)


SHUFFLE = "a = Reshape(x, s); b = Transpose <perm=[0,2,1,3,4]> (a); y = Reshape(b, t)"
CASES = [
    *(
        case(f"y = {operator}(x)", OPEN, opset=20)
        for operator in (
            *("Relu", "Sigmoid", "Tanh", "Softplus", "Abs", "Exp", "Neg", "Sign", "LeakyRelu", "ThresholdedRelu"),
            *("Elu", "Selu", "Celu <alpha=2.0>", "HardSigmoid", "HardSwish", "Mish", "Softsign", "Identity"),
            *('Gelu <approximate="tanh">', "GlobalAveragePool", "GlobalMaxPool", "LRN <size=3, alpha=0.5>", "Flatten"),
        )
    ),
    case("a = Abs(x); b = Add(a, c); d = Sqrt(b); e = Reciprocal(d); f = Log(e); y = Pow(f, p)", c=1.0, p=2.0),
    case("y = Swish <alpha=2.0> (x)", opset=24),
    case("y = Clip <min=0.0, max=6.0> (x)", opset=9),
    *(case("y = Clip(x, a, b)", a=a, b=b) for a, b in ((0.0, 6.0), (-1.0, 1.0), (-3.0, -1.0), (1e-12, 1e6))),
    case("y = Clip(x, , b)", b=0.5),
    case("a = Sigmoid(x); y = Mul(x, a)"),
    *(case("y = PRelu(x, s)", s=shape) for shape in ((4, 1, 1), (1,), (9, 8))),
    *(
        case(f"y = {operator}(x, z)", pair("N,4,9,8"))
        for operator in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Mean")
    ),
    case("y = Sum(x, z, x)", pair("N,4,9,8")),
    *(case("y = Mul(z, x)", pair(shape)) for shape in ("N,4,1,1", "N,1,9,8", "N,4,9,1", "N,1,1,1", "8", "N,4,1,8")),
    case("y = Sub(z, x)", pair("N,4,1,1")),
    case("y = Add(x, z)", {"x": "N,4,9,1", "z": "N,4,1,8"}),
    *(case("a = Sub(c, x); y = Div(a, c)", c=shape) for shape in ((), (4, 1, 1), (1, 4, 9, 8), (4, 1, 8), (8,))),
    case("y = Mul(x, c)", {"x": "N,1,9,8"}, c=(3, 1, 1)),
    case("a = Greater(x, c); b = LessOrEqual(x, z); d = Xor(a, b); y = Where(d, x, c)", pair("N,4,9,8"), c=0.5),
    case("a = Less(x, c); b = GreaterOrEqual(x, d); e = And(a, b); f = Not(e); y = Cast <to=1> (f)", c=1.0, d=-1.0),
    case("a = Relu(x); b = Equal(a, x); c = Cast <to=9> (a); d = Or(b, c); y = CastLike(d, x)"),
    case("y = Conv <group=2, dilations=[2,1], pads=[2,1,2,1]> (x, w, b)", OPEN, w=(6, 2, 3, 3), b=(6,)),
    *(
        case(f"y = Conv <strides=[2,{stride}], pads={pads}> (x, w)", inputs, w=(3, 4, 3, 2))
        for stride, pads in ((2, [0, 0, 1, 1]), (1, [2, 1, 0, 0]), (3, [0, 3, 2, 0]))
        for inputs in (FIXED, OPEN)
    ),
    *(
        case(f'y = Conv <strides=[2,2], auto_pad="{mode}"> (x, w)', w=(3, 4, 3, 3))
        for mode in ("SAME_UPPER", "SAME_LOWER")
    ),
    case("a = Pad(x, p); y = Conv <strides=[2,2]> (a, w)", OPEN, p=[0, 0, 0, 0, 0, 0, 1, 1], w=(3, 4, 3, 3)),
    case("y = Conv <pads=[2,0]> (x, w)", LINES, w=(3, 4, 3)),
    case("y = Conv <strides=[1,2,1], pads=[1,0,1,1,0,1]> (x, w)", VOLUMES, w=(3, 2, 3, 2, 3)),
    *(
        case(f"y = ConvTranspose <strides=[2,3], group=2, {settings}> (x, w, b)", inputs, w=(4, 3, 3, 4), b=(6,))
        for settings, inputs in (
            ("pads=[1,1,1,1], output_padding=[1,2]", OPEN),
            ("pads=[0,2,1,0], dilations=[2,1], output_padding=[1,1]", OPEN),
            ('auto_pad="SAME_UPPER"', None),
            ('auto_pad="SAME_LOWER"', None),
            ("output_shape=[18,23]", None),
        )
    ),
    case("a = Flatten(x); y = Gemm <transB=1, alpha=2.0, beta=3.0> (a, w, b)", w=(5, 288), b=(5,)),
    case("y = Gemm(x, w, z)", {"x": "N,6", "z": "N,5"}, w=(6, 5)),
    case("a = MatMul(x, w); y = Add(b, a)", w=(8, 5), b=(5,)),
    case("y = MatMul(w, x)", w=(5, 9)),
    case("y = MatMul(x, w)", ROWS, w=(6,)),
    *(
        case(
            f"y = {operator} <kernel_shape={kernel}, strides={strides}, pads={pads}, ceil_mode={ceil}{more}> (x)",
            FIXED,
            opset=22,
        )
        for operator, more in (("MaxPool", ""), ("AveragePool", ""), ("AveragePool", ", count_include_pad=1"))
        for kernel, strides, pads in (
            ([3, 3], [2, 2], [1, 1, 1, 1]),
            ([2, 3], [1, 2], [0, 0, 1, 1]),
            ([4, 2], [3, 3], [2, 1, 0, 0]),
        )
        for ceil in (0, 1)
    ),
    case("y = MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> (x)", OPEN),
    case("y = MaxPool <kernel_shape=[2,2], strides=[2,2]> (x)", OPEN),
    case("y = AveragePool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1> (x)", OPEN),
    case("y = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (x)", OPEN, limited=True),
    case("a = Pad(x, p); y = AveragePool <kernel_shape=[3,3]> (a)", OPEN, p=[0, 0, 1, 1, 0, 0, 1, 1]),
    case("a = Pad(x, p); y = MaxPool <kernel_shape=[3,3]> (a)", OPEN, p=[0, 0, 1, 1, 0, 0, 1, 1]),
    case("y = MaxPool <kernel_shape=[3], strides=[2], pads=[1,1]> (x)", LINES),
    case("y = AveragePool <kernel_shape=[2,3,3], strides=[2,2,2], pads=[0,1,1,0,1,1]> (x)", VOLUMES),
    case(
        "a, i = MaxPool <kernel_shape=[2,2], strides=[2,2]> (x);"
        "y = MaxUnpool <kernel_shape=[2,2], strides=[2,2]> (a, i)",
        {"x": "N,4,6,8"},
        needs=["Upsample"],
    ),
    case("y = BatchNormalization <epsilon=0.01> (x, a, b, m, v)", a=(4,), b=(4,), m=(4,), v=POSITIVE),
    case("y = InstanceNormalization(x, a, b)", OPEN, a=(4,), b=(4,)),
    case("y = GroupNormalization <num_groups=2> (x, a, b)", a=(4,), b=(4,), opset=21),
    case("y = LayerNormalization(x, a, b)", a=(8,), b=(8,)),
    case("y = LpNormalization <axis=1> (x)"),
    *(case(f"y = {kind} <axis=1> (x)", opset=opset) for kind in ("Softmax", "LogSoftmax") for opset in (11, 13)),
    *(
        case(f"y = Reduce{kind} <keepdims={len(axes) % 2}> (x, a)", a=axes, opset=18)
        for kind, axes in itertools.product(("Mean", "Max"), ([2, 3], [1], [-1], [1, 3]))
    ),
    *(
        case(f"y = Reduce{kind}(x, a)", a=[1, 2], opset=18)
        for kind in ("Sum", "Min", "L1", "L2", "SumSquare", "LogSumExp")
    ),
    case("a = Relu(x); y = ArgMax <axis=1, keepdims=0> (a)"),
    case("a = Relu(x); y = ArgMin <axis=2, select_last_index=1> (a)"),
    case("y, z = TopK <axis=2, largest=0> (x, k)", k=[3], outputs="y z"),
    case(SHUFFLE, {"x": "N,6,9,8"}, s=[-1, 2, 3, 9, 8], t=[-1, 6, 9, 8]),
    case("y = Transpose <perm=[0,2,3,1]> (x)"),
    case("y = Transpose <perm=[0,3,2,1]> (x)", needs=["Permute"]),
    case("a = Unsqueeze(x, b); y = Squeeze(a, c)", b=[1, -1], c=[1]),
    case("y = Reshape(x, s)", FIXED, s=[1, 2, -1]),
    case("s = Shape <end=1> (x); t = Concat <axis=0> (s, c); y = Reshape(x, t)", c=[-1, 8]),
    case("a, y, z = Split <axis=1> (x, s)", s=[1, 2, 1], outputs="y z"),
    case("y, z = Split <axis=2, num_outputs=2> (x)", outputs="y z", opset=18),
    case("a = SplitToSequence <axis=1> (x, s); y = SequenceAt(a, i)", s=3, i=1),
    case("a = SplitToSequence <axis=2, keepdims=0> (x); y = SequenceAt(a, i)", i=-2),
    case("y = Concat <axis=-1> (x, x)"),
    case("y = Slice <starts=[1,-3], ends=[3,99], axes=[1,3]> (x)", opset=9),
    *(
        case("y = Slice(x, a, b, c, d)", {"x": "N,2,20,3"}, a=[a], b=[b], c=[2], d=[d])
        for a, b, d in ((1, 99, 2), (-1, -99, -1))
    ),
    *(case("y = Gather <axis=1> (x, i)", i=indices) for indices in (-1, [[3, 0], [0, 1]])),
    case("y = Tile(x, r)", r=[1, 2, 1, 3]),
    case("y = Expand(x, s)", {"x": "N,4,1,1"}, s=[1, 5, 6]),
    *(case(f'y = Pad <mode="{mode}"> (x, p)', p=[0, 0, 2, 0, 0, 0, 1, 3]) for mode in ("reflect", "edge")),
    case("y = Pad(x, p, v)", p=[0, 1, 2, -1, 0, 2, 1, 3], v=1.5),
    *(case(f'y = DepthToSpace <blocksize=2, mode="{mode}"> (x)', {"x": "N,8,H,W"}) for mode in ("DCR", "CRD")),
    case("y = SpaceToDepth <blocksize=2> (x)", {"x": "N,3,4,6"}),
    *(resize(f'mode="{mode}"', scales, OPEN) for mode in ("nearest", "linear") for scales in ([2.0, 2.0], [3.0, 4.0])),
    *(
        resize(f'mode="{mode}", coordinate_transformation_mode="{alignment}"', [1.7, 0.6])
        for mode in ("nearest", "linear", "cubic")
        for alignment in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    ),
    resize('mode="linear", coordinate_transformation_mode="align_corners"', [2.0, 2.0], OPEN, limited=True),
    resize('mode="linear"', [2.0, 2.0]),
    resize('mode="linear", antialias=1', [0.4, 0.5], opset=18),
    resize('mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5', [2.0, 2.0]),
    case('y = Resize <nearest_mode="floor", axes=[2,3]> (x, , , s)', s=[13, 5], opset=18),
    case('y = Upsample <mode="linear"> (x, s)', s=[1.0, 1, 2, 2], opset=9),
    case(
        'y, h = LSTM <hidden_size=4, direction="bidirectional"> (x, w, r, b)',
        STEPS,
        limited=True,
        outputs="y h",
        w=(2, 16, 3),
        r=(2, 16, 4),
        b=(2, 32),
    ),
    case(
        "y = If (c) <then_branch = a () => (float p) { p = Relu(x) }, else_branch = b () => (float q) { q = Neg(x) }>",
        c=False,
    ),
    case("y = Relu(x); z = Sigmoid(y); w = Identity(z)", outputs="y z w"),
]


def shapes_at(proto, sizes):
    dims = {own.name: own.type.tensor_type.shape.dim for own in proto.graph.input}
    return {name: tuple(size.dim_value or sizes[size.dim_param] for size in own) for name, own in dims.items()}


def assert_agrees(proto, result, shapes):
    random = np.random.default_rng(1)
    feed = {name: random.normal(0, 4, shape).astype(np.float32) for name, shape in shapes.items()}
    found = caffelite.Net(result.model, caffelite.TEST, weights=result.weights, inputs=shapes).forward(**feed)
    names = [own.name for own in proto.graph.output]
    assert sorted(found) == sorted(names)
    for name, expected in zip(names, onnxruntime.InferenceSession(proto.SerializeToString()).run(names, feed)):
        assert found[name].shape == expected.shape
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("proto", "needs", "limited"), CASES)
def test_operator(proto, needs, limited, tmp_path):
    onnx.save(proto, tmp_path / "net.onnx")
    result = caffelite.import_onnx(tmp_path / "net.onnx", tmp_path, inputs=shapes_at(proto, SIZES))
    assert (result.fork_layers, bool(result.limits)) == (needs, limited)
    assert_agrees(proto, result, shapes_at(proto, SIZES if limited else OTHER_SIZES))


@pytest.mark.parametrize(
    ("proto", "kind"),
    [
        (model("y = Clip(x, a, b)", a=0.0, b=6.0), "ReLU6"),
        (model("y = HardSigmoid(x)"), "Clip"),
        (model("y = HardSwish(x)"), "HardSwish"),
        (model("y = Mish(x)", opset=18), "Mish"),
        (model("a = Sigmoid(x); y = Mul(a, x)"), "Swish"),
        (model(SHUFFLE, s=[-1, 2, 2, 9, 8], t=[-1, 4, 9, 8]), "ShuffleChannel"),
        (model("y = Transpose <perm=[0,2,3,1]> (x)"), "Permute"),
        (model("y = Slice(x, a, b, c, a)", a=[-1], b=[-99], c=[2]), "Reverse"),
        (model("y = MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> (x)"), "Pooling's round_mode"),
        (model("y = Resize(x, , s)", s=[1.0, 1, 2, 2]), "Upsample"),
        (
            model(
                'y = Resize <mode="linear", coordinate_transformation_mode="align_corners"> (x, , s)', s=[1.0, 1, 2, 2]
            ),
            "Interp",
        ),
    ],
)
def test_a_forks_layer_is_used_on_request(proto, kind, tmp_path):
    onnx.save(proto, tmp_path / "net.onnx")
    result = caffelite.import_onnx(tmp_path / "net.onnx", tmp_path, fork_layers=True)
    assert result.fork_layers == [kind]
    assert_agrees(proto, result, shapes_at(proto, OTHER_SIZES))


def test_every_converter_has_a_test():
    in_round_trips = {"Scan", "Mod", "ScatterElements", "GatherElements", "MaxRoiPool"}
    assert {operator for own in CASES for operator in own.id.split("-")} | in_round_trips >= set(CONVERTERS)
