import shutil
from pathlib import Path

import pytest
from google.protobuf import text_format

from caffelite.cli import main
from caffelite.proto.caffe_pb2 import NetParameter

FILES = Path(__file__).parents[1] / "files"
OLD_NET = """
input: "data" input_dim: [1, 1, 1, 2]
layers { name: "ip" type: INNER_PRODUCT bottom: "data" top: "ip" blobs_lr: 2 inner_product_param { num_output: 1 }
         blobs { num: 1 channels: 1 height: 1 width: 2 data: [3, 4] } }
"""
NEW_NET = """
layer { name: "input" type: "Input" top: "data" input_param { shape { dim: [1, 1, 1, 2] } } }
layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip" param { lr_mult: 2 }
        inner_product_param { num_output: 1 } blobs { num: 1 channels: 1 height: 1 width: 2 data: [3, 4] } }
"""


def parse(text):
    return text_format.Parse(text, NetParameter())


@pytest.fixture(autouse=True)
def old_files(in_empty_folder):
    Path("net").write_text(OLD_NET)
    Path("weights").write_bytes(parse(OLD_NET).SerializeToString())
    Path("solver").write_text("solver_type: ADAGRAD\nbase_lr: 0.1\n")
    shutil.copy(FILES / "pycaffe" / "bvlc-train.log", "run.log")


def test_upgrades():
    assert main(["upgrade_net_proto_text", "net", "a"]) == 0
    assert main(["upgrade_net_proto_binary", "weights", "b"]) == 0
    assert main(["upgrade_solver_proto_text", "solver", "c"]) == 0
    assert parse(Path("a").read_text()) == NetParameter.FromString(Path("b").read_bytes()) == parse(NEW_NET)
    assert Path("c").read_text() == 'base_lr: 0.1\ntype: "AdaGrad"\n'


@pytest.mark.parametrize(
    ("line", "output", "start"),
    [
        ("upgrade_net_proto_text net out", "out", b"layer"),
        ("upgrade_net_proto_binary weights out", "out", b"\xa2\x06"),
        ("upgrade_solver_proto_text solver out", "out", b"base_lr"),
        ("draw_net net out.raw -rankdir tb -phase TEST", "out.raw", b"digraph"),
        ("plot run.log", "run.png", b"\x89PNG"),
    ],
)
def test_only_force_replaces_a_file(capsys, line, output, start):
    Path(output).write_text("precious")
    assert main(line.split()) == 1
    assert "--force" in capsys.readouterr().err
    assert Path(output).read_text() == "precious"
    assert main([*line.split(), "--force"]) == 0
    assert Path(output).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("upgrade_net_proto_text weights out", "is a weights file"),
        ("upgrade_net_proto_binary net out", "is a net prototxt"),
        ("upgrade_solver_proto_text absent out", "does not exist"),
        ("draw_net net out", "needs an extension"),
    ],
)
def test_wrong_files_leave_no_output(capsys, line, words):
    assert main(line.split()) == 1
    assert words in capsys.readouterr().err
    assert not Path("out").exists()


def test_device_query(capsys):
    from caffelite.backends.cpu.target import describe

    assert main(["device_query", "-gpu", "0"]) == 0
    assert capsys.readouterr().out.startswith(f"{describe()}\nbf16: ")
