"""What reading a fork's file accepts, and how it names what is missing."""

import re

import pytest

import caffelite
from caffelite.errors import CaffeError
from caffelite.formats.forks import MISSING_LAYERS, MISSING_SETTINGS, NEUTRAL_VALUES
from caffelite.formats.prototxt import parse_net, read_solver
from caffelite.proto import caffe_pb2

PLAIN = """%s input: "x" input_shape { dim: [1, 2, 4, 4] }
layer { name: "c" type: "Convolution" bottom: "x" top: "c" %s
        convolution_param { num_output: 2 kernel_size: 3 weight_filler { type: "gaussian" } %s } }"""
TUNED = (
    'default_forward_type: FLOAT16 engine: "MKLDNN" mem_param { optimize_test: true }',
    "forward_math: FLOAT16 quantization_param { bw_layer_in: 8 scale_in: 3.5 }",
    'engine: MKL2017 conv_algorithm: "winograd"',
)


def test_vendors_settings_change_nothing_and_take_one_line(tmp_path, capsys):
    def run(settings):
        (tmp_path / "net").write_text(PLAIN % settings)
        caffelite.set_random_seed(1)
        net = caffelite.Net("net", caffelite.TEST)
        net.blobs["x"].data[...] = 1.001
        return net.forward()["c"].tolist(), re.findall("net: .*no effect: (.*)", capsys.readouterr().err)

    plain, tuned = run(("", "", "engine: CUDNN")), run(TUNED)
    assert tuned[0] == plain[0] and not plain[1]
    assert tuned[1] == ["conv_algorithm, default_forward_type, engine, forward_math, mem_param, quantization_param"]


@pytest.mark.parametrize(
    ("net", "own", "after", "blobs"),
    [
        ('engine: "MKLDNN:CPU"', "", "", 5),
        ("", 'engine: "MKL2017"', "", 5),
        ("", "batch_norm_param { engine: MKL2017 }", "", 5),
        ('engine: "MKLDNN"', "batch_norm_param { engine: CAFFE }", "", 3),
        ('engine: "MKLDNN"', "batch_norm_param { use_weight_bias: false }", "", 3),
        ('engine: "MKLDNN"', "", 'layer { name: "s" type: "Scale" bottom: "n" top: "n" }', 3),
    ],
)
def test_intels_engines_give_batch_norm_a_scale(net, own, after, blobs):
    text = PLAIN % (net, "", "") + f'layer {{ name: "n" type: "BatchNorm" bottom: "c" top: "n" {own} }} {after}'
    assert len(caffelite.Net(parse_net(text, "net"), caffelite.TEST).params["n"]) == blobs


def test_a_solver_may_list_gpus(tmp_path, capsys):
    (tmp_path / "net").write_text(PLAIN % ("", "", ""))
    (tmp_path / "solver").write_text('net: "net" base_lr: 1 lr_policy: "fixed"\n device_id: [0, 1]\nrichness: 200')
    caffelite.get_solver("solver")
    assert re.findall("solver: .*no effect: (.*)", capsys.readouterr().err) == ["device_ids, richness"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\nlayer {\n warp_param { a: 1 }\n type: "Zoom" }', 'net:2: the layer type "Zoom" is unknown'),
        ('layer { type: "Yolov3"\n yolov3_param { } }', "net:1: the layer type Yolov3 is from the YOLO"),
        ('layer { type: "Deconvolution" deconvolution_param { } }', 'Did you mean "convolution_param"?'),
        ('layer { type: "PReLU" prelu_param { filler { type: "xavier" mena: 1 } } }', 'Did you mean "mean"?'),
        ("layer { python_param { param_str: \"{type: 'Zoom'\" } botom: 'x' }", 'Did you mean "bottom"?'),
        ('layer { type: "VideoData" video_data_param { video_type: WEBCAM } }', "a camera or a film, is from the SSD"),
        ('layer { type: "VideoData" video_data_param { source: "a" } }', "a list of clips, is from the video-caffe"),
        ('layer { type: "VideoData" video_data_param { source: "a" num_segments: 3 } }', "is from the TSN"),
        ('layers { type: VIDEO_DATA image_data_param { source: "a" } }', "a list of clips, is from the C3D"),
        (
            'layer { type: "Convolution"\n convolution_param { relu: true } }',
            'net:2: the setting "relu" is from the In',
        ),
        ("bn_stats_batch_size: 32 layer { }", '"bn_stats_batch_size" is from the Intel'),
        ('layer { name: "c" fork: "hedd" }', 'net:1: layer "c": fork is "hedd"'),
        ('layer { name: "c" convolution_param { hole: 2 dilation: 2 } }', "both hole and dilation"),
    ],
)
def test_refusals_name_their_cause(text, message):
    with pytest.raises(CaffeError, match=re.escape(message)):
        parse_net(text, "net")


def test_a_solvers_missing_setting_is_named(tmp_path):
    (tmp_path / "solver").write_text("net: 'a'\nlarc: true")
    with pytest.raises(CaffeError, match='solver:2: the setting "larc" is from the NVIDIA'):
        read_solver("solver")


def test_missing_settings_load_where_they_are_switched_off(tmp_path):
    text = """layer: [{ name: "relu: false }" convolution_param { pad: 0 %s } }, # {
                      { transform_param { scale: 1 %s } }]"""
    switched_off = text % ("relu: false, negative_slope: 0.0 fusion_type: NONE_FUSION", "pad:\n0 random_seed: -1")
    assert parse_net(switched_off, "net").message == parse_net(text % ("", ""), "net").message
    with pytest.raises(CaffeError, match='net:3: the setting "flow"'):
        parse_net(text % ("relu:\nfalse", "flow: true"), "net")
    with pytest.raises(CaffeError, match='has no field "larc"'):
        parse_net(text % ("larc: false", ""), "net")
    (tmp_path / "solver").write_text("net: 'a' larc: False momentum_policy: 'fixed' stepvalue: 3")
    assert read_solver("solver").stepvalue == [3]
    assert NEUTRAL_VALUES.keys() <= {name for _, name in MISSING_SETTINGS}


def test_nothing_that_exists_is_listed_as_missing():
    assert not MISSING_LAYERS.keys() & set(caffelite.layer_type_list())
    messages = caffe_pb2.DESCRIPTOR.message_types_by_name
    assert not [(owner, name) for owner, name in MISSING_SETTINGS if name in messages[owner].fields_by_name]


def test_deeplabs_older_form_is_upgraded():
    text = """layers { type: IMAGE_SEG_DATA image_data_param { label_type: PIXEL crop_size: 9 } }
              layers { type: CONVOLUTION convolution_param { hole: 12 } }
              layers { type: INTERP interp_param { zoom_factor: 8 } }"""
    data, convolution, interp = parse_net(text, "net").message.layer
    assert (data.type, data.transform_param.crop_size) == ("ImageSegData", 9)
    assert convolution.convolution_param == caffe_pb2.ConvolutionParameter(dilation=[12])
    assert (interp.type, interp.interp_param.zoom_factor) == ("Interp", 8)


def test_netspec_tells_the_two_lstms_apart():
    top = caffelite.layers.Lstm(caffelite.layers.LSTM(num_output=2), num_output=3)
    ours, theirs = top.to_proto().layer
    assert (ours.recurrent_param.num_output, theirs.lstm_param.num_output) == (2, 3)
