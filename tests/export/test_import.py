"""The import as a whole: names, files, refusals, and the command."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import model

import caffelite
from caffelite.cli import main
from caffelite.formats.prototxt import read_net
from caffelite.methods.record import recall
from caffelite.onnx.importing import activations
from caffelite.onnx.importing.naming import scope_of

FILES = ("net/deploy.prototxt", "net/weights.caffemodel")
WEIGHTS = {"w": (4, 3, 3, 3), "s": (4,), "b": (4,), "m": (4,), "v": [1.0, 2, 3, 4], "d": (4, 2), "e": (2,)}
CLASSIFIER = """
    c = Conv(x, w); n = BatchNormalization(c, s, b, m, v); r = Relu(n)
    p = GlobalAveragePool(r); f = Flatten(p); g = MatMul(f, d); y = Add(g, e)
"""


def classifier(shape="N,3,8,8"):
    return model(CLASSIFIER, {"x": shape}, **WEIGHTS)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command on a model or on a file's bytes. Returns the status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(proto, *flags):
        if proto is not None:
            Path("net.onnx").write_bytes(proto if isinstance(proto, bytes) else proto.SerializeToString())
        capsys.readouterr()
        return main(["import", "net.onnx", "net", *flags]), "".join(capsys.readouterr())

    return run


def layers():
    return read_net(FILES[0]).message.layer


def test_the_net_reads_as_if_written_by_hand(run):
    status, text = run(classifier())
    assert status == 0 and "only the layers of BVLC Caffe 1.0" in text and "ONNX Runtime agrees" in text
    assert [(own.name, *own.bottom, *own.top) for own in layers()] == [
        ("x", "x"),
        ("conv1", "x", "conv1"),
        ("bn1", "conv1", "conv1"),
        ("scale1", "conv1", "conv1"),
        ("relu1", "conv1", "conv1"),
        ("pool1", "conv1", "pool1"),
        ("fc1", "pool1", "y"),
    ]
    assert not any(own.param or own.batch_norm_param.HasField("use_global_stats") for own in layers())


@pytest.mark.parametrize(
    ("name", "scopes", "expected"),
    [
        ("/layer1/layer1.0/downsample/downsample.0/Conv", None, "layer1.0.downsample.0"),
        ("node_conv2d_3", "['', 'layer1', 'layer1.0.conv2', 'conv2d_3']", "layer1.0.conv2"),
        ("conv1/Conv_2", None, "conv1"),
        ("Conv_7", None, "stem"),
        ('a "b"\n', None, "a_b"),
    ],
)
def test_layers_are_named_after_their_modules(name, scopes, expected):
    node = onnx.helper.make_node("Conv", ["x", "stem.weight"], ["y"], name)
    if scopes:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    assert scope_of(node) == expected


def test_no_layer_overwrites_what_caffes_backward_pass_reads(run):
    body = "a = Sigmoid(x); b = Mul(a, s); c = Relu(b); d = Mul(c, s); e = Tanh(d); f = Add(d, e); y = Neg(f)"
    run(model(body, s=(4, 1, 1)))
    assert [own.top == own.bottom for own in layers()[1:]] == [False, False, True, False, False, False, False]


def test_only_the_models_own_weights_learn(run):
    body = "a = Sub(x, m); b = Conv(a, w); y = Resize(b, , s)"
    run(model(body, m=(4, 1, 1), w=(2, 4, 1, 1), s=[1.0, 1, 2, 2]))
    rates = {own.type: [spec.lr_mult for spec in own.param] for own in layers()[1:]}
    assert rates == {"Bias": [0], "Convolution": [], "Deconvolution": [0]}


def test_a_forks_layer_is_named(run):
    assert "lacks these layers or settings of the net: Permute" in run(model("y = Transpose <perm=[0,3,2,1]> (x)"))[1]


def test_dynamic_sizes_come_from_the_flag_or_are_announced(run):
    assert "224 x 224" in run(classifier("N,3,H,W"))[1]
    assert run(None, "--input", "x=2,3,10,12", "--force")[0] == 0
    assert layers()[0].input_param.shape[0].dim == [2, 3, 10, 12]


@pytest.mark.parametrize(
    ("proto", "limit"),
    [
        (model("y = Resize(x, , s)", {"x": "N,1,H,W"}, s=[1.0, 1, 1.5, 1.5]), "Keep the height and width"),
        (
            model('y = MaxPool <kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER"> (x)', {"x": "N,1,H,W"}),
            "of 32",
        ),
        (model("y = Softmax <axis=0> (x)", {"x": "2,3"}), "Keep the batch size"),
    ],
)
def test_limits_on_sizes_are_printed_and_head_the_prototxt(run, proto, limit):
    assert limit in run(proto)[1] and limit in Path(FILES[0]).read_text(encoding="utf-8").splitlines()[0]


@pytest.mark.parametrize(
    ("proto", "flags", "words"),
    [
        (model("a = Relu(x); y = Erf(a)"), [], 'net.onnx: node "y" (Erf): Caffe\'s layers cannot express'),
        (model("y = my.Relu(x)"), [], 'domain "my"'),
        (model("y = MatMul(x, x)", {"x": "3,3"}), [], "(MatMul): Caffe has no product of two computed"),
        (model("y = Conv(x, x)"), [], "(Conv): its weights must be constant"),
        (model("y = Conv(x, w)", w=(2, 5, 1, 1)), [], "take 5 channels"),
        (model("y = MaxPool(x)"), [], "(MaxPool): its settings do not fit"),
        (model("y = Relu(z)"), [], 'no earlier node gives "z"'),
        (model("a = Cast <to=7> (x); y = Cast <to=1> (a)"), ["--noverify"], "cannot round"),
        (model("y = Relu(x)", {"x": "N,T,5"}), [], "--input x="),
        (classifier(), ["--input", "z=1,3,8,8"], 'no input "z"'),
        (classifier(), ["--input", "x=1,3,9,9"], "any,3,8,8"),
        (classifier(), ["--mean", "1,2"], "2 channels"),
        (b"", [], "not an ONNX model"),
        (b"name: 'net'\n", [], "not an ONNX model"),
        (classifier().SerializeToString()[:300], [], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_why_and_writes_nothing(run, proto, flags, words):
    status, text = run(proto, *flags)
    assert status == 1 and words in text and not list(Path().glob("net/*"))


def test_the_check_catches_a_wrong_conversion(run, monkeypatch):
    monkeypatch.setitem(activations.SAME_FUNCTION, "Relu", "AbsVal")
    status, text = run(classifier())
    assert status == 1 and '"y" is off by' in text and not Path("net").exists()
    assert "unchecked" in run(None, "--noverify")[1]


def test_without_onnx_runtime_it_says_so(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in run(classifier())[1]


def test_files_are_replaced_only_by_force_and_others_stay(run):
    Path("net").mkdir()
    for name in ("net/notes", FILES[1]):
        Path(name).write_bytes(b"mine")
    assert "exists already" in run(classifier())[1] and Path(FILES[1]).read_bytes() == b"mine"
    assert run(None, "--force")[0] == 0 and Path("net/notes").read_bytes() == b"mine"


def test_weights_may_lie_in_another_file(run):
    onnx.save(classifier(), "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    assert "agrees" in run(None)[1]
    Path("net.data").unlink()
    assert "net.data" in run(None, "--force")[1]


def test_preprocessing_and_labels_are_remembered_and_survive_an_export(run):
    Path("labels.txt").write_text("cat\ndog\n", encoding="utf-8")
    flags = ["--rgb", "--mean", "1,2,3", "--scale", "0.5,0.25,2", "--resize", "9,10", "--labels", "labels.txt"]
    assert run(classifier("N,3,H,W"), "--input", "x=1,3,8,8", *flags)[0] == 0
    before = recall(*FILES)
    assert before.labels == ["cat", "dog"] and before.preprocessing.size == (8, 8) and before.preprocessing.rgb
    caffelite.export_onnx(*FILES, "net.onnx", force=True)
    assert run(None, "--force")[0] == 0 and recall(*FILES) == before


def test_the_net_trains(run):
    run(classifier())
    file = read_net(FILES[0])
    file.message.force_backward = True
    net = caffelite.Net(file, caffelite.TRAIN, weights=FILES[1], inputs={"x": (4, 3, 8, 8)})
    net.forward(x=np.random.default_rng(0).normal(size=(4, 3, 8, 8)))
    net.backward(y=np.eye(4, 2))
    assert all(blob.diff.any() for name in ("conv1", "scale1", "fc1") for blob in net.params[name])


@pytest.mark.parametrize("count", [0, 3])
def test_labels_must_fit_the_classes(run, count):
    Path("labels.txt").write_text("cat\n" * count, "utf-8")
    status, text = run(classifier(), "--labels", "labels.txt")
    assert status == 1 and f"{count} labels for 2 classes" in text and not Path("net").exists()
