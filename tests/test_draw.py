import shutil
from xml.etree import ElementTree

import pytest
from caffe.draw import draw_net, draw_net_to_file, get_layer_label, get_pydot_graph
from caffe.proto.caffe_pb2 import NetParameter
from google.protobuf import text_format

import caffe

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")

NET = text_format.Parse(
    """
    layer { name: "data" type: "Data" top: "x" top: "label" include { phase: TRAIN } }
    layer { name: "data" type: "Data" top: "x" top: "label" exclude { phase: TRAIN } }
    layer { name: "conv" type: "Convolution" bottom: "x" top: "conv" param { lr_mult: 0.1 }
            convolution_param { num_output: 8 kernel_h: 1 kernel_w: 7 stride: 2 pad: 0 } }
    layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
    layer { name: "score" type: "Accuracy" bottom: "conv" bottom: "label" top: "score" include { phase: TEST } }
    layer { name: "late" type: "TanH" bottom: "conv" top: "conv" }
    """,
    NetParameter(),
)


def arrows(phase):
    graph = get_pydot_graph(NET, "LR", phase=phase)
    return [f"{edge.get_source()}>{edge.get_destination()}".replace("layer", "") for edge in graph.get_edges()]


def test_arrows_follow_phases_and_in_place_layers():
    assert arrows(None) == ["0>2", "1>2", "2>3", "1>3", "2>4", "0>output5", "3>output6", "4>output7"]
    assert arrows(caffe.TRAIN) == ["0>1", "0>output1", "1>output2"]


def test_labels_give_the_settings_that_matter():
    assert get_layer_label(NET.layer[2], "LR", True) == "conv\nConvolution\n1×7, stride 2\nlr_mult 0.1"
    assert get_layer_label(NET.layer[1], "TB") == "data\nData · TEST only"


@needs_graphviz
@pytest.mark.parametrize("name", ['a"b', "<b>&amp;</b>", r"\N\G\l" + "\\", "a:b|{c}", "node", "卷积", "x]; y -> z"])
def test_names_stay_text(name):
    net = NetParameter(name=name, input=[name], input_dim=[1, 1, 1, 1])
    net.layer.add(name=name, type=name, bottom=[name], top=[f"{name}2"])
    texts = [node.text.strip() for node in ElementTree.fromstring(draw_net(net, "LR", "svg")).findall(".//{*}text")]
    assert texts.count(name) == 4
    assert f"{name}2" in texts


@needs_graphviz
def test_files_take_the_format_of_their_extension(tmp_path):
    draw_net_to_file(NET, tmp_path / "net.PNG")
    assert (tmp_path / "net.PNG").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(caffe.CaffeError, match="docx"):
        draw_net_to_file(NET, tmp_path / "net.docx")
    assert not (tmp_path / "net.docx").exists()


def test_without_graphviz_only_the_source_can_be_written(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert draw_net(NET, "TB", "raw").startswith(b"digraph")
    with pytest.raises(caffe.CaffeError, match="Install graphviz"):
        draw_net(NET, "TB")
