import re
from pathlib import Path

import pytest

from caffelite.errors import CaffeError
from caffelite.formats.prototxt import net_from_message, parse_net, read_net, read_solver, write_prototxt
from caffelite.proto import caffe_pb2

FILES = Path(__file__).parents[1] / "files"
NET = """name: "braces { in # text"
input: "data"  # a comment with } and "
input_shape { dim: 1 dim: 3 }
layer {
  name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
  inner_product_param { num_output: 2 }
}
layer  # the brace follows
{ name: "relu" type: "ReLU" bottom: "fc" top: "fc" }
layer: [<name: "a">,
        {name: "b"}]
"""


def test_places():
    net = parse_net(NET, "net")
    assert [layer.name for layer in net.message.layer] == ["input", "fc", "relu", "a", "b"]
    assert net.places == ["net:2", "net:4", "net:8", "net:10", "net:11"]
    assert parse_net('name: "#" layers { }', "net").places == ["net:1"]


@pytest.mark.parametrize(
    "saved",
    [
        NET.encode("utf-8-sig"),
        NET.replace("\n", "\r\n").encode("utf-16"),
        NET.replace("\n", "\r").encode(),
        NET.replace("a comment", "卷积层").encode("gbk"),
        NET.replace('"fc"', "“fc”").replace('"relu"', "‘relu’").encode(),
        NET.replace("  ", "\xa0\u200b").encode(),
        NET.encode() + b"\x1a",
    ],
    ids=["bom", "utf-16", "cr", "gbk", "curly-quotes", "odd-spaces", "ctrl-z"],
)
def test_files_as_users_save_them(tmp_path, saved):
    path = tmp_path / "net.prototxt"
    path.write_bytes(saved)
    assert read_net(path) == parse_net(NET, str(path))


def test_spellings_that_caffe_accepts():
    text = r"""layer: { name: 'a' "\?\x41\\d"; power_param < scale: - .5f, shift: 1e39 > tile_param { tiles: 010 } }"""
    layer = parse_net(text, "net").message.layer[0]
    assert (layer.name, layer.tile_param.tiles) == ("a?A\\d", 8)
    assert (layer.power_param.scale, layer.power_param.shift) == (-0.5, float("inf"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer {\n botom: 'a' }", 'net:2: LayerParameter has no field "botom". Did you mean "bottom"?'),
        ("layer { dropout_ratio: 0.5 }", "belongs inside dropout_param"),
        ("layer { relu_param { top: 'a' } }", "belongs directly inside a layer"),
        ("layer { blobs_lr: 1 }", "param { lr_mult"),
        ("layer { pooling_param {\n\n pool: AVG } }", "net:3: AVG is not a valid PoolMethod. Did you mean AVE?"),
        ("layer { pooling_param { pool: 99999999999999999999 } }", "net:1: "),
        ("layers { type: 'ReLU' }", 'belongs in a "layer" block'),
        ("layer { type: RELU }", "must be in quotes"),
        ("layer { name: 'a'\n name: 'b' }", 'net:2: "name" is given twice'),
        ("layer { pooling_param { pad: -1 } }", "whole number"),
        ("layer { power_param { scale: 0,5 } }", "decimals with a point"),
        ("\nlayer { name: 'a'\nlayer { }", 'net:2: this "layer" block is never closed'),
        ("\nlayer {\n name:", 'net:2: this "layer" block is never closed'),
        ("layer { }\n}", 'net:2: "}" closes no block'),
        ('layer {\n name: "a”\n}', 'net:2: a string has no closing "; replace the curly quote ”'),
        ("layer {\n name： 'a' }", "net:2: the character '：' (U+FF1A, fullwidth colon)"),
        (r'layer { data_param { source: "C:\data" } }', "in a path write /"),
        ("name: '" + "\\" * 1000 + "'", "net:1: a string has more than 100 backslashes"),
        ("// note\nlayer { }", "a comment starts with #"),
        ("layer { " * 1000, "nest more than 32 deep"),
        ("layer { name: 'c' clip_param { min: 0 } }", 'net:1: layer "c" needs clip_param.max'),
        ("layer { top: '\ufffd' }", "save the file as UTF-8"),
        ("layers { type: MAT_WRITE }", "MatWrite is from the DeepLab fork"),
        ("# note\nnet: 'a'\nbase_lr: 1", "net is a solver prototxt, not a net prototxt. Give it as --solver"),
        ("\n<!DOCTYPE html><html>", "is a web page"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (" \n", "is empty"),
    ],
    ids=lambda value: value[:30],
)
def test_errors(text, message):
    with pytest.raises(CaffeError, match=re.escape(message)):
        parse_net(text, "net")


@pytest.mark.parametrize(
    ("name", "message"), [("SGD_iter_8.caffemodel", "--weights"), ("SGD_iter_8.solverstate", "--snapshot")]
)
def test_a_binary_file_is_named_for_what_it_is(name, message):
    with pytest.raises(CaffeError, match=message):
        read_net(FILES / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NET, "is a net prototxt, not a solver prototxt"),
        ("solver_type: ADAM type: 'Adam'", "solver: the solver has both"),
    ],
)
def test_solver_errors(tmp_path, text, message):
    (tmp_path / "solver").write_text(text)
    with pytest.raises(CaffeError, match=message):
        read_solver(tmp_path / "solver")


def test_a_solver_is_written_read_and_upgraded(tmp_path):
    write_prototxt(caffe_pb2.SolverParameter(net="é.prototxt", solver_type="RMSPROP", base_lr=0.01), tmp_path / "s")
    assert read_solver(tmp_path / "s") == caffe_pb2.SolverParameter(net="é.prototxt", type="RMSProp", base_lr=0.01)


def test_a_message_is_upgraded_in_a_copy():
    message = caffe_pb2.NetParameter(input=["a"], input_dim=[1, 2, 3, 4], layers=[{"type": "TANH"}])
    net = net_from_message(message, "solver")
    assert ([layer.type for layer in net.message.layer], net.places) == (["Input", "TanH"], ["solver"] * 2)
    assert len(message.layers) == 1


def test_ten_thousand_layers():
    net = parse_net('layer { type: "ReLU" }\n' * 10_000, "net")
    assert (len(net.message.layer), net.places[-1]) == (10_000, "net:10000")
